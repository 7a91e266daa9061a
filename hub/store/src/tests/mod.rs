//! The store, on SQLite and on PostgreSQL.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use postern_model::*;
use postern_os::clock::{SystemClock, now};
use postern_proto::Flow;
use secrecy::ExposeSecret;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, query, query_scalar};

use super::*;

mod users;

const FILE: &str =
    "{name: c, pools: [{name: p, role: host}], egress: {allow: [{host: a.example.com}]}}";
const LONG: Duration = Duration::from_secs(3600);

/// A new one, on the server that `./dev test` starts.
async fn database() -> Option<Database> {
    let Ok(sockets) = std::env::var("TEST_POSTGRES_SOCKETS") else {
        assert!(
            std::env::var("CI").as_deref() != Ok("true"),
            "PostgreSQL must be running in CI"
        );
        std::io::Write::write_all(
            &mut std::io::stderr(),
            b"SKIPPED on PostgreSQL: `./dev test` starts it\n",
        )
        .unwrap();
        return None;
    };
    let (options, name) = (
        PgConnectOptions::new().socket(&sockets).username("postern"),
        format!("test{}", new_id()),
    );
    let mut server = options.database("postgres").connect().await.unwrap();
    query(AssertSqlSafe(format!("CREATE DATABASE {name}")))
        .execute(&mut server)
        .await
        .unwrap();
    Some(Database::parse(&format!("postgres:///{name}?user=postern&host={sockets}")).unwrap())
}

async fn on_both(test: impl AsyncFn(Location)) {
    let dir = tempfile::Builder::new()
        .prefix("odd ?#% name")
        .tempdir()
        .unwrap();
    test(Location::File(dir.path().join("store.db"))).await;
    if let Some(database) = database().await {
        test(Location::Postgres(database)).await;
    }
}

async fn open(location: &Location) -> Store {
    Store::open(
        location.clone(),
        Sealer::new(&[1; 32]),
        Arc::new(SystemClock),
    )
    .await
    .unwrap()
}

fn hub(number: u8) -> HubRecord {
    let address = SocketAddr::from(([10, 0, 0, number], 7443));
    HubRecord {
        address,
        operator_address: "hub:8443".into(),
        version: "1".into(),
        lease: None,
    }
}

async fn flow_log(location: Location, seconds: u64, max_records: u32) -> FlowStore {
    FlowStore::open(
        location,
        Duration::from_secs(seconds),
        max_records,
        Arc::new(SystemClock),
    )
    .await
    .unwrap()
}

fn user() -> UserRecord {
    UserRecord::new(
        "u",
        UserKind::Token {
            role: UserRole::Viewer,
            cluster: Some("c".into()),
        },
        "uh".into(),
        Timestamp(1),
    )
}

fn token() -> TokenRecord {
    let purpose = TokenPurpose::Node {
        cluster: "c".into(),
        pool: "p".into(),
        name: Some("n".into()),
    };
    let expires_at = Timestamp(9);
    TokenRecord {
        id: "t".into(),
        hash: "h".into(),
        purpose,
        uses: 1,
        used: 0,
        expires_at,
        revoked_at: None,
        created_by: Some("u".into()),
    }
}

/// Puts something into every table that is copied.
async fn fill(store: &Store) -> Result<NodeRecord> {
    let mut tx = store.write().await?;
    let cluster = ClusterRecord::new(
        postern_cluster::read(FILE).unwrap(),
        FILE.into(),
        Timestamp(1),
    );
    let c = &cluster.name;
    tx.save_cluster(&cluster).await?;
    tx.save_progress(
        c,
        &ClusterProgress {
            formation: Formation::Formed,
            ..Default::default()
        },
    )
    .await?;
    let rule = postern_policy::Rule {
        until: Some(i64::MAX),
        ..cluster.spec.egress.allow[0].clone()
    };
    tx.save_temporary_rule(
        c,
        &TemporaryRule {
            rule,
            created_by: None,
            reason: None,
        },
    )
    .await?;
    let mut node = NodeRecord::new(c, &cluster.spec.pools[0], tx.now());
    let other = NodeRecord {
        id: "other".into(),
        name: "other".into(),
        state: NodeState::Gone,
        ..node.clone()
    };
    tx.save_node(&other).await?;
    tx.forget_node(&NodeRecord {
        id: "lost".into(),
        ..other
    })
    .await?;
    node.tunnel_address = Some(
        tx.next_tunnel_address(TunnelRange("198.18.0.0/24".parse().unwrap()))
            .await?,
    );
    tx.save_node(&node).await?;
    node.progress.was_healthy = true;
    tx.save_progress_of(&[&node]).await?;
    tx.save_token(&token()).await?;
    tx.save_gateway(&GatewayRecord {
        id: "g".into(),
        sibling_key: Some(vec![0, 1]),
        ..Default::default()
    })
    .await?;
    tx.save_user(&user()).await?;
    tx.delete_user("former").await?;
    tx.add_role_binding(&RoleBinding {
        id: "b".into(),
        role: UserRole::Planner,
        cluster: None,
        issuer: "i".into(),
        holder: RoleHolder::Group("g".into()),
        created_by: "u".into(),
        created_at: Timestamp(1),
    })
    .await?;
    for _ in 0..150 {
        tx.audit(
            &Actor::User(Principal::of(user(), Roles::default())),
            AuditAction::Approved,
            &node.id,
            "ünï",
        );
    }
    assert!(tx.count_refusal([10, 0, 0, 1].into(), "no", 2).await?);
    assert!(!tx.count_refusal([10, 0, 0, 1].into(), "no", 3).await?);
    tx.note_alive().await?;
    tx.note_start().await?;
    tx.save_infra(
        c,
        &InfraRecord {
            checked_at: Timestamp(5),
            ..Default::default()
        },
    )
    .await?;
    let (user, started_at, changes, replaces, end, hub, cancelled_by) = Default::default();
    tx.save_run(
        c,
        &RunRecord {
            number: 1,
            kind: RunKind::Plan,
            user,
            started_at,
            end,
            changes,
            replaces,
            hub,
            cancelled_by,
        },
    )
    .await?;
    for _ in 0..2 {
        tx.raise(&Alert::new(AlertKind::BackupFailed, c, ""), "it failed")
            .await?;
    }
    let revision = Revision {
        number: 1,
        at: Timestamp(2),
        user: None,
        changes: 3,
    };
    tx.add_revision(
        c,
        &revision,
        &Bundle {
            text: FILE.into(),
            files: None,
        },
    )
    .await?;
    tx.note_latest_backup(Some(c), Timestamp(7)).await?;
    tx.save_secret(c, "ghcr", &"me:hunter2".into()).await?;
    tx.prune_refusals().await?;
    tx.commit().await?;
    Ok(node)
}

async fn assert_filled(store: &Store, node: &NodeRecord) -> Result<()> {
    let mut tx = store.read().await?;
    let c = &node.cluster;
    assert_eq!(
        (
            &*tx.clusters().await?[0].file,
            tx.progress(c).await?.formation
        ),
        (FILE, Formation::Formed)
    );
    assert_eq!(tx.temporary_rules(c).await?[0].rule.until, Some(i64::MAX));
    let ids = [node.id.clone(), "lost".into(), "none".into()];
    for found in [
        tx.nodes(c).await?,
        tx.nodes_of_pool(c, "p").await?,
        tx.nodes_with_ids(&ids).await?,
    ] {
        assert_eq!(found, std::slice::from_ref(node));
    }
    assert_eq!(
        (
            tx.gone_nodes().await?.len(),
            tx.all_nodes().await?.len(),
            tx.count_pending_nodes(c).await?
        ),
        (1, 2, 1)
    );
    assert!(
        tx.was_node_forgotten(&"lost".into()).await?
            && tx.is_tunnel_address_taken([198, 18, 0, 2].into()).await?
    );
    let stored = tx.token_with_hash("h").await?.unwrap();
    assert_eq!(
        (stored.state(tx.now()), stored.purpose),
        (TokenState::Expired, token().purpose)
    );
    assert_eq!(tx.gateways().await?[0].sibling_key, Some(vec![0, 1]));
    assert_eq!(tx.user_with_token("uh").await?.unwrap().kind, user().kind);
    assert_eq!(
        tx.role_bindings().await?[0].to_string(),
        "planner to group g of i"
    );
    let filter = |subject: &str| AuditFilter {
        actor: Some("u".into()),
        action: Some("prove".into()),
        subject: Some(subject.into()),
        clusters: Some(vec!["other".into(), c.clone()]),
        before: Some(150),
        limit: 1000,
        ..Default::default()
    };
    let records = tx.audit_records(&filter(&node.name)).await?;
    assert_eq!(
        (records.len(), &*records[0].subject, &*records[0].detail),
        (149, &*node.name, "ünï")
    );
    assert!(tx.audit_records(&filter("nobody")).await?.is_empty());
    assert_eq!(
        tx.audit_records(&AuditFilter {
            limit: 7,
            ..Default::default()
        })
        .await?
        .len(),
        7
    );
    assert_eq!(
        (
            tx.history(&node.id).await?.len(),
            tx.refusals().await?[0].count
        ),
        (100, 5)
    );
    assert_eq!(tx.outages_since(Timestamp(0)).await?.len(), 1);
    assert_eq!(
        (tx.infra(c).await?.checked_at, tx.runs(c, 5).await?.len()),
        (Timestamp(5), 1)
    );
    assert_eq!(
        (
            tx.revisions(c).await?[0].changes,
            &*tx.bundle(c, 1).await?.unwrap().text
        ),
        (3, FILE)
    );
    assert_eq!(
        (
            tx.latest_backup(Some(c)).await?,
            tx.latest_backup(None).await?
        ),
        (Some(Timestamp(7)), None)
    );
    let secret = tx.secret(c, "ghcr").await?.unwrap();
    assert_eq!(secret.expose_secret(), "me:hunter2");
    for (only, count) in [
        (None, 1),
        (Some(vec![c.clone()]), 1),
        (Some(vec!["other".into()]), 0),
        (Some(Vec::new()), 0),
    ] {
        assert_eq!(
            tx.open_alerts(Timestamp(0), only.as_deref()).await?.len(),
            count
        );
    }
    assert_eq!(tx.count_open_alerts().await?, [("backup_failed".into(), 1)]);
    assert_eq!(
        tx.unsent_alert(Timestamp(0)).await?.unwrap().message,
        "it failed"
    );
    Ok(())
}

#[tokio::test]
async fn a_copy_takes_every_table_but_those_about_running_processes() {
    let dir = tempfile::tempdir().unwrap();
    for (schema, left_behind) in [
        (&STATE, &["hubs", "sessions", "sign_ins"][..]),
        (&flows::FLOWS, &[]),
    ] {
        let engine = Engine::open(
            Location::File(dir.path().join(schema.postgres_history)),
            schema,
        )
        .await
        .unwrap();
        let sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name <> '_sqlx_migrations' ORDER BY name";
        let tables: Vec<String> = query_scalar(sql)
            .fetch_all(&engine.readers())
            .await
            .unwrap();
        let mut known = [schema.copied_tables, left_behind].concat();
        known.sort_unstable();
        assert_eq!(tables, known);
    }
}

#[tokio::test]
async fn every_kind_of_record_is_read_back_and_is_in_a_copy() {
    on_both(async |location| {
        let store = open(&location).await;
        let node = fill(&store).await.unwrap();
        assert_filled(&open(&location).await, &node).await.unwrap();
        for table in STATE.copied_tables {
            let count =
                query_scalar::<_, i64>(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")));
            assert!(
                count.fetch_one(&store.0.engine.readers()).await.unwrap() > 0,
                "this test leaves {table} empty"
            );
        }

        let file = tempfile::NamedTempFile::new().unwrap();
        store.copy_to(file.path()).await.unwrap();
        let alone = tempfile::tempdir().unwrap();
        std::fs::copy(file.path(), alone.path().join("copy")).unwrap();
        assert_filled(
            &open(&Location::File(alone.path().join("copy"))).await,
            &node,
        )
        .await
        .unwrap();

        let Some(database) = database().await else {
            return;
        };
        let moved = open(&Location::Postgres(database)).await;
        let (mut from, mut to) = (store.read().await.unwrap(), moved.write().await.unwrap());
        copy::copy(&STATE, &mut from.db, &mut to.db).await.unwrap();
        to.commit().await.unwrap();
        assert_filled(&moved, &node).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn writers_take_turns_a_dropped_one_leaves_nothing_and_a_reader_keeps_its_view() {
    on_both(async |location| {
        let first = open(&location).await;
        // A file has one hub.
        let second = if first.database().is_some() {
            open(&location).await
        } else {
            first.clone()
        };
        let mut before = first.read().await.unwrap();
        assert!(!before.has_setting(Setting::AliveAt).await.unwrap());
        let add_one = async |(store, commits): (Store, bool)| {
            let mut tx = store.write().await.unwrap();
            let so_far: u32 = tx.setting(Setting::AliveAt).await.unwrap().unwrap_or(0);
            tx.set_setting(Setting::AliveAt, &(so_far + 1).to_string())
                .await
                .unwrap();
            if commits {
                tx.commit().await.unwrap();
            }
        };
        let writers = (0..60).map(|n| ([&first, &second][n % 2].clone(), n % 3 > 0));
        futures_util::future::join_all(writers.map(add_one)).await;
        assert!(!before.has_setting(Setting::AliveAt).await.unwrap());
        assert_eq!(
            second
                .read()
                .await
                .unwrap()
                .setting(Setting::AliveAt)
                .await
                .unwrap(),
            Some(40)
        );
    })
    .await;
}

#[tokio::test]
async fn a_newer_store_is_refused() {
    on_both(async |location| {
        let store = open(&location).await;
        let sql =
            "INSERT INTO _sqlx_migrations SELECT 999, description, installed_on, success, checksum, execution_time
                   FROM _sqlx_migrations WHERE version = 1";
        query(sql).execute(&store.0.engine.writer()).await.unwrap();
        let refusal = Store::open(location, Sealer::new(&[1; 32]), Arc::new(SystemClock)).await.err().unwrap();
        assert!(format!("{refusal:#}").contains("a newer Postern wrote it"), "{refusal:#}");
    })
    .await;
}

#[tokio::test]
async fn the_log_keeps_the_latest_of_each_record_within_its_age_and_size() {
    on_both(async |location| {
        let store = flow_log(location, 100, 3).await;
        let flow = |id: &str, age: i64, count: u64| Flow {
            id: id.into(),
            last_at: now() - age,
            count,
            ..Flow::default()
        };
        let kept = async |last| -> Vec<_> {
            let page = store
                .cursor(FlowFilter::default(), last)
                .await
                .unwrap()
                .next_page()
                .await
                .unwrap();
            page.unwrap()
                .into_iter()
                .map(|flow| format!("{}{}", flow.id, flow.count))
                .collect()
        };

        let first = [
            flow("a", 0, 1),
            flow("b", 0, 1),
            flow("old", 500, 1),
            flow("c", 0, 1),
            flow("b", 0, 2),
        ];
        store
            .add(
                &GatewayRun::default(),
                &[&first[..], &[flow("\0", 0, 1)]].concat(),
            )
            .await
            .unwrap();
        assert_eq!(kept(None).await, ["old1", "c1", "b2"]);
        assert_eq!(kept(Some(1)).await, ["b2"]);
        store.drop_old(Timestamp(now())).await.unwrap();
        assert_eq!(kept(None).await, ["c1", "b2"]);

        let flood: Vec<_> = (0..50)
            .map(|n| Flow {
                node_id: "flooder".into(),
                ..flow(&format!("f{n}-"), 0, 1)
            })
            .collect();
        store.add(&GatewayRun::default(), &flood).await.unwrap();
        assert_eq!(
            kept(None).await,
            ["b2", "f48-1", "f49-1"],
            "another node keeps its share"
        );
        let own = FlowFilter {
            cluster: Some("".into()),
            node_id: Some("flooder".into()),
            verdict: Some(""),
            since: Timestamp(1),
            ..FlowFilter::default()
        };
        assert_eq!(
            store.latest(&own, 5).await.unwrap(),
            [flood[49].clone(), flood[48].clone()]
        );
    })
    .await;
}

#[tokio::test]
async fn like_records_are_read_as_one_kind_and_a_cursor_misses_none_across_pages() {
    on_both(async |location| {
        let store = flow_log(location, 86_400, 100_000).await;
        let flow = |number: u32| Flow {
            id: number.to_string(),
            cluster: "c".into(),
            node_id: (number % 7).to_string(),
            host: Some(format!("{}.example", number % 3)),
            bytes_sent: 1 + u64::from(number),
            last_at: i64::from(number),
            count: 2,
            ..Flow::default()
        };
        store
            .add(&GatewayRun::default(), &Vec::from_iter((0..4500).map(flow)))
            .await
            .unwrap();
        let mut kinds = Vec::new();
        store
            .each_kind(&"c".into(), Timestamp(1500), |flow| {
                kinds.push((flow.id, flow.count))
            })
            .await
            .unwrap();
        assert_eq!(
            kinds,
            ["4497", "4498", "4499"].map(|id| (id.to_owned(), 2000))
        );

        for (last, first) in [(None, 100), (Some(2500), 2000), (Some(9000), 100)] {
            let filter = FlowFilter {
                cluster: Some("c".into()),
                since: Timestamp(100),
                ..FlowFilter::default()
            };
            let mut cursor = store.cursor(filter, last).await.unwrap();
            let mut times = Vec::new();
            while let Some(page) = cursor.next_page().await.unwrap() {
                times.extend(page.iter().map(|flow| flow.last_at));
            }
            assert_eq!(times, Vec::from_iter(first..4500));
        }
    })
    .await;
}

#[tokio::test]
async fn open_records_are_closed_when_their_gateway_has_restarted_or_has_been_silent_for_hours() {
    on_both(async |location| {
        let store = flow_log(location, 86_400, 100).await;
        let run = |gateway: &str, run: &str| GatewayRun {
            gateway: gateway.into(),
            run: run.into(),
        };
        for (from, id, age) in [
            (run("a", "1"), "of an earlier run", 0),
            (run("a", "2"), "of this run", 4 * 3600),
            (run("ab", "1"), "of another gateway", 0),
            (run("ab", "1"), "forgotten", 6 * 3600),
        ] {
            let flow = Flow {
                id: id.into(),
                open: true,
                last_at: now() - age,
                ..Flow::default()
            };
            store.add(&from, &[flow]).await.unwrap();
        }
        store.close_all_but(&run("a", "2")).await.unwrap();
        let mut flows = store.latest(&FlowFilter::default(), 9).await.unwrap();
        flows.retain(|flow| !flow.open);
        let closed: Vec<_> = flows
            .iter()
            .map(|flow| (flow.id.as_str(), flow.ended_by()))
            .collect();
        assert_eq!(
            closed,
            [
                ("of an earlier run", "gateway-lost"),
                ("forgotten", "gateway-lost")
            ]
        );
    })
    .await;
}

#[tokio::test]
async fn a_record_that_replaces_another_counts_for_what_it_adds() {
    on_both(async |location| {
        let store = flow_log(location, 86_400, 100).await;
        let flow = |verdict: &str, bytes_sent: u64, count: u64| {
            let (id, host) = (verdict.to_owned(), Some("a.example".into()));
            Flow {
                id,
                host,
                verdict: verdict.into(),
                bytes_sent,
                count,
                ..Flow::default()
            }
        };
        store
            .add(
                &GatewayRun::default(),
                &[
                    flow("allowed", 10, 1),
                    flow("denied", 0, 2),
                    flow("allowed", 30, 1),
                ],
            )
            .await
            .unwrap();
        store
            .add(
                &GatewayRun::default(),
                &[flow("allowed", 70, 1), flow("denied", 0, 5)],
            )
            .await
            .unwrap();
        store.drop_old(Timestamp(now())).await.unwrap();

        assert_eq!(
            store.traffic(|_| true).await.unwrap().values().sum::<i64>(),
            70
        );
        assert_eq!(
            store.top(&"".into(), "allowed").await.unwrap(),
            [("a.example".into(), 70)]
        );
        assert_eq!(
            store.top(&"".into(), "denied").await.unwrap(),
            [("a.example".into(), 5)]
        );
    })
    .await;
}

/// Only PostgreSQL has several hubs.
#[tokio::test]
async fn a_hub_that_is_overdue_loses_its_lease_and_the_write_that_it_was_in() {
    let Some(database) = database().await else {
        return;
    };
    let start = async |number: u8, lease: &str| {
        let own = database.for_hub(hub(number).address);
        let store = open(&Location::Postgres(own.clone())).await;
        flow_log(Location::Postgres(own.clone()), 1, 1).await;
        let mut tx = store.write().await.unwrap();
        assert!(tx.save_hub(&hub(number)).await.unwrap());
        tx.commit().await.unwrap();
        let mut connection = LeaseConnection::open(&own).await.unwrap();
        assert!(
            connection
                .replace_lease(hub(number).address, "", Some(lease), LONG)
                .await
                .unwrap()
        );
        (store, connection)
    };
    let takes = async |store: &Store, lease: &str| {
        let mut tx = store.write().await.unwrap();
        let is_taken = tx.take_the_lead(lease).await.unwrap();
        tx.commit().await.map(|()| is_taken).unwrap()
    };
    let ((frozen, mut its_connection), (other, mut connection)) =
        (start(1, "a").await, start(2, "b").await);
    assert!(takes(&frozen, "a").await && !takes(&other, "b").await);
    assert!(connection.end_overdue_leases().await.unwrap().is_empty());
    assert!(
        !connection
            .replace_lease(hub(1).address, "", Some("thief"), LONG)
            .await
            .unwrap()
    );
    assert!(
        !other
            .write()
            .await
            .unwrap()
            .delete_hub(hub(1).address)
            .await
            .unwrap()
    );

    its_connection.renew("a", Duration::ZERO).await.unwrap();
    let mut stale = frozen.write().await.unwrap();
    assert!(stale.leads("a").await.unwrap());
    stale.set_setting(Setting::MovedAt, "1").await.unwrap();
    let mut successor = LeaseConnection::open(&database.for_hub(hub(1).address))
        .await
        .unwrap();
    while connection.end_overdue_leases().await.unwrap().is_empty() {}
    assert!(
        successor
            .replace_lease(hub(1).address, "", Some("c"), LONG)
            .await
            .unwrap()
    );
    assert!(takes(&other, "b").await);

    assert!(stale.commit().await.is_err());
    assert!(
        !other
            .read()
            .await
            .unwrap()
            .has_setting(Setting::MovedAt)
            .await
            .unwrap()
    );
    assert!(matches!(
        frozen.write_as_leader("a").await,
        Err(Error::NotTheLeader)
    ));
    assert!(matches!(
        connection.renew("a", LONG).await,
        Err(LeaseError::Overdue)
    ));

    let mut tx = frozen.write().await.unwrap();
    tx.delete_user("nobody").await.unwrap();
    tx.commit().await.unwrap();
    let heard = async {
        while !connection
            .next_news()
            .await
            .unwrap()
            .contains(&News::Changed(Change::Users))
        {}
    };
    tokio::time::timeout(Duration::from_secs(60), heard)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_node_has_a_hub_while_any_that_its_config_names_is_left() {
    on_both(async |location| {
        let store = open(&location).await;
        let mut node = NodeRecord {
            state: NodeState::Configured,
            ..fill(&store).await.unwrap()
        };
        let mut tx = store.write().await.unwrap();
        let mut inputs = vec![tx.cluster(&node.cluster).await.unwrap().inputs_of("p", "")];
        for number in [1, 2] {
            tx.save_hub(&hub(number)).await.unwrap();
            inputs.push(tx.cluster(&node.cluster).await.unwrap().inputs_of("p", ""));
        }
        tx.delete_hub(hub(1).address).await.unwrap();
        inputs.push(tx.cluster(&node.cluster).await.unwrap().inputs_of("p", ""));
        assert_eq!(
            inputs,
            ["", "", " 10.0.0.1:7443 10.0.0.2:7443", " 10.0.0.2:7443"]
        );

        for (inputs, stranded) in inputs.into_iter().zip([1, 1, 0, 0]) {
            let [kubernetes, kubelet, talos] =
                ["v1.34.3", "v1.34.3", "v1.12.6"].map(|it| it.parse().unwrap());
            node.progress.config = Some(AppliedConfig {
                has_mirror: true,
                inputs,
                kubernetes,
                kubelet,
                talos,
                installer: None,
            });
            tx.save_node(&node).await.unwrap();
            assert_eq!(tx.nodes_with_no_hub().await.unwrap().len(), stranded);
        }
    })
    .await;
}

#[tokio::test]
async fn a_refusal_of_any_length_is_stored() {
    on_both(async |location| {
        let mut tx = open(&location).await.write().await.unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let reason: String = (0..9000)
            .map(|_| random.char('\u{20000}'..'\u{2a000}'))
            .collect();
        tx.count_refusal([10, 0, 0, 1].into(), &reason, 1)
            .await
            .unwrap();
        assert_eq!(
            tx.refusals().await.unwrap()[0].reason.chars().count(),
            LONGEST_REFUSAL
        );
    })
    .await;
}

#[test]
fn a_url_with_a_slip_is_refused_and_not_quoted() {
    for (options, expected) in [
        ("sslmod=verify-full", "did you mean `sslmode`?"),
        ("sslmode=verify", "not valid"),
        ("pasword=hunter2", "did you mean `password`?"),
        (
            "sslrootcert=/absent.pem",
            "cannot read \"/absent.pem\", the sslrootcert",
        ),
    ] {
        let refusal = format!(
            "{:#}",
            Database::parse(&format!("postgres://u:hunter2@db/name?{options}")).unwrap_err()
        );
        assert!(
            refusal.contains(expected) && !refusal.contains("hunter2"),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn a_clock_that_leaps_ahead_moves_the_time_of_deletion_only_a_little() {
    struct Leaping(std::sync::atomic::AtomicI64);
    impl postern_os::clock::Clock for Leaping {
        fn now(&self) -> Timestamp {
            Timestamp(self.0.load(std::sync::atomic::Ordering::Relaxed))
        }
    }
    on_both(async |location| {
        let clock = Arc::new(Leaping(0.into()));
        let store = Store::open(location, Sealer::new(&[1; 32]), clock.clone())
            .await
            .unwrap();
        for (time, steady) in [
            (1000, 1000),
            (1060, 1060),
            (1060 + 8 * 86_400, 1660),
            (1180, 1180),
            (1700, 1700),
        ] {
            clock.0.store(time, std::sync::atomic::Ordering::Relaxed);
            let mut tx = store.write().await.unwrap();
            assert_eq!(
                tx.advance_steady_time(600).await.unwrap(),
                Timestamp(steady)
            );
            tx.commit().await.unwrap();
        }
    })
    .await;
}
