//! How a hub takes crowds of instances, and how fast it then answers people.

use std::time::Instant;

use super::agents::{GROUP, Joined, join_at_once};
use super::report::Report;
use super::report::Target::AtMost;
use super::{flows, stop_everything};
use crate::aws::Launch;
use crate::console::Console;
use crate::talos::TalosNode;
use crate::{DIR, Lab, demo, postgres, wait_until};

const NODES: u32 = 10_000;
/// At its default limit, the log is trimmed to a little under a million records.
const KEEP_EVERY_FLOW: [&str; 2] = ["--flow-max-records", "2000000"];
const PAGES: &str = "/ /nodes /nodes?skip=9950 /nodes?search=10.20.130. /egress /infra /tokens /backups /users /audit \
                     /audit?actor=admin /health?cluster=prod";

/// Where the hub keeps its records.
#[derive(Clone, Copy)]
enum Store {
    Sqlite,
    Postgres,
}

pub fn measure_on_sqlite(lab: &mut Lab, report: &mut Report) {
    Store::Sqlite.start_afresh(lab);
    let times = report.in_turns(&[()], |()| one_agent(lab));
    report.figure(
        "One instance, from its agent's start to its applied config",
        "s",
        &times[0],
        AtMost(1.0),
    );
    measure(lab, report, Store::Sqlite);
}

pub fn measure_on_postgres(lab: &mut Lab, report: &mut Report) {
    let host = postgres::machine("host all all all trust\n");
    let _server = postgres::start(&host, &[]);
    measure(lab, report, Store::Postgres);
    stop_everything(lab);
}

fn measure(lab: &mut Lab, report: &mut Report, store: Store) {
    let name = store.name();
    let connected = measure_joins(lab, report, store).apply_configs();
    let nodes = lab.list("nodes list");
    assert!(
        nodes
            .iter()
            .all(|node| node["state"] == "configured" && node["connected"] == true)
    );
    // A hub asks each worker of a large cluster once, in the background, before it can say how they are.
    wait_until("every node has been asked", || {
        !lab.cli("health prod").stdout.contains("not been asked")
    });
    flows::send(lab, &nodes);

    let command = |report: &mut Report, arguments: &str, limit: f64, says: &str| {
        let times = time_in_ms(report, || {
            assert!(lab.cli(arguments).stdout.contains(says), "{arguments}")
        });
        report.figure(
            &format!("{name}: `postern {arguments}`"),
            "ms",
            &times,
            AtMost(limit),
        );
    };
    command(
        report,
        "nodes list",
        200.0,
        nodes[0]["name"].as_str().unwrap(),
    );
    command(report, "health prod", 200.0, "of 10000");
    command(
        report,
        "egress suggest --cluster prod",
        2000.0,
        "host7.example.com",
    );
    command(report, "flows --denied", 200.0, "denied");
    command(
        report,
        &format!("flows --node {}", nodes[0]["name"].as_str().unwrap()),
        200.0,
        "host0.example.com",
    );

    let console = Console::start(lab, "console", "");
    console.sign_in();
    let node_page = format!("/nodes/show?id={}", nodes[0]["id"].as_str().unwrap());
    let time_page = |path| {
        (
            time_in_ms(report, || assert_eq!(console.get(path).status, 200)),
            path,
        )
    };
    let pages = PAGES.split(' ').chain([&*node_page]).map(time_page);
    let (times, path) = pages
        .max_by(|(a, _), (b, _)| a.iter().sum::<f64>().total_cmp(&b.iter().sum()))
        .unwrap();
    report.figure(
        &format!("{name}: the console's slowest page, `{path}`"),
        "ms",
        &times,
        AtMost(200.0),
    );

    let began = Instant::now();
    let lines = lab.cli("flows --limit 0").ok().lines().count();
    assert!(lines >= flows::RECORDS);
    let seconds = began.elapsed().as_secs_f64();
    report.figure(
        &format!("{name}: `postern flows --limit 0`"),
        "s",
        &[seconds],
        super::report::Target::None,
    );

    let began = Instant::now();
    lab.cli("nodes replace --cluster prod --pool workers --yes")
        .ok();
    let seconds = began.elapsed().as_secs_f64();
    report.figure(
        &format!("{name}: `postern nodes replace --pool`"),
        "s",
        &[seconds],
        AtMost(1.0),
    );

    let peak = lab.hub.as_ref().unwrap().peak_mib();
    report.figure(
        &format!("{name}: the hub's peak memory through all of that"),
        "MiB",
        &[peak],
        AtMost(512.0),
    );
    drop(connected);
}

/// Returns the last crowd.
fn measure_joins(lab: &mut Lab, report: &mut Report, store: Store) -> Joined {
    let (mut small, mut large, mut calls) = (Vec::new(), Vec::new(), Vec::new());
    let mut last = None;
    // The machine's speed drifts, so each large crowd is compared with the small one before it.
    for _ in 0..report.rounds.min(3) {
        drop(last.take());
        store.start_afresh(lab);
        small.push(join_at_once(lab, NODES / 10).1);
        let cloud = lab.aws.cloud();
        calls.push((cloud.lookups.len() + cloud.over_the_rate) as f64);
        drop(cloud);
        store.start_afresh(lab);
        let (joined, seconds) = join_at_once(lab, NODES);
        large.push(seconds);
        last = Some(joined);
    }
    let name = store.name();
    report.figure(
        &format!("{name}: 1,000 instances at once, until the last has its config"),
        "s",
        &small,
        AtMost(5.0),
    );
    report.figure(
        &format!("{name}: DescribeInstances for those"),
        "calls",
        &calls,
        AtMost(60.0),
    );
    report.ratio(
        &format!("{name}: 10,000 instances at once"),
        "s",
        &large,
        ("1,000", &small),
        AtMost(12.0),
    );
    last.unwrap()
}

fn one_agent(lab: &mut Lab) -> f64 {
    let user_data = lab.cli("user-data --cluster prod --pool workers").ok();
    let host = lab.machine();
    let node = TalosNode::boot(
        &lab.aws.launch(host.address, &Launch::group(GROUP)),
        host,
        &user_data,
    );
    let began = Instant::now();
    wait_until("it has its config", || node.status().config.is_some());
    began.elapsed().as_secs_f64()
}

fn time_in_ms(report: &Report, run: impl Fn()) -> Vec<f64> {
    let time = |(): &()| {
        let began = Instant::now();
        run();
        began.elapsed().as_secs_f64() * 1e3
    };
    report.in_turns(&[()], time).remove(0)
}

impl Store {
    fn name(self) -> &'static str {
        match self {
            Self::Sqlite => "SQLite",
            Self::Postgres => "PostgreSQL",
        }
    }

    /// Starts a hub with an empty store and a gateway, and applies the demo's cluster.
    fn start_afresh(self, lab: &mut Lab) {
        stop_everything(lab);
        match self {
            Self::Sqlite => lab.start_hub_with(|hub| _ = hub.args(KEEP_EVERY_FLOW)),
            Self::Postgres => {
                let database = format!("hub_{}", postern_os::random::new_id());
                let server = format!("postgres://postern@{}", postgres::ADDRESS);
                postgres::sql(
                    &format!("{server}/postgres"),
                    &format!("CREATE DATABASE {database}"),
                );
                std::fs::write(format!("{DIR}/secrets.key"), "5a".repeat(32)).unwrap();
                lab.start_hub_with(|hub| {
                    hub.args(KEEP_EVERY_FLOW);
                    hub.args(["--secrets-key-file", "../secrets.key"]);
                    hub.env(
                        "POSTERN_DATABASE_URL",
                        format!("{server}/{database}?sslmode=disable"),
                    );
                });
            }
        }
        lab.apply(demo::CLUSTER).ok();
        lab.start_gateway(&[]);
    }
}
