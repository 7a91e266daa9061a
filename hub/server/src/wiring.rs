//! Makes each part of the hub, and hands it the parts that it needs. This is the only file that knows them all.

use std::sync::Arc;

use axum::Extension;
use postern_os::StateDir;
use postern_proto::{CONSOLE_NAME, HUB_NAME, KUBERNETES_NAME};
use postern_store::{FlowStore, Store};
use rustls::ServerConfig;

use crate::base::certificates;
use crate::base::coordination::Coordination;
use crate::base::hub_directory::HubDirectory;
use crate::base::keys::Keys;
use crate::base::presence::Presence;
use crate::console::{self, Console};
use crate::grpc::{Api, PeerHubClient};
use crate::listener::{Port, Site};
use crate::monitor::Monitor;
use crate::proxy::Proxy;
use crate::services::reconciler::Reconciler;
use crate::services::{
    Services, agents, archive, audit, backups, clusters, egress, enrolment, gateways, health, hubs,
    infra, logins, nodes, roles, sign_ins, tokens, users,
};
use crate::settings::{Dependencies, Settings};
use crate::shared::admission::AdmissionQueue;
use crate::shared::auth::Auth;
use crate::shared::backups::{Archive, BackupFiles, BackupTarget};
use crate::shared::cloud_cache::CloudCache;
use crate::shared::cluster_secrets::ClusterSecrets;
use crate::shared::config_renderer::ConfigRenderer;
use crate::shared::fleet::Fleet;
use crate::shared::hub_issuer::HubIssuer;
use crate::shared::infra_setup::InfraSetup;
use crate::shared::node_api::NodeClient;
use crate::shared::node_auth::NodeAuth;
use crate::shared::observer::Observer;
use crate::shared::oidc::Issuers;
use crate::shared::placements::Placements;
use crate::shared::policies::Policies;
use crate::shared::rate_limit::RateLimit;
use crate::shared::refusals::Refusals;
use crate::shared::relays::Relays;
use crate::shared::tasks::Tasks;
use crate::start::Opened;

const CALLS_OF_A_NODE: u32 = 32;
/// `talosctl dashboard` alone holds 18 calls for each node, on one connection.
const CALLS_OF_AN_OPERATOR: u32 = 1024;

/// The parts that a running hub drives itself.
pub struct Parts {
    /// The folder is locked for as long as this is held.
    pub _dir: StateDir,
    pub store: Store,
    pub flows: Arc<FlowStore>,
    pub keys: Arc<Keys>,
    pub hubs: Arc<HubDirectory>,
    pub coordination: Arc<Coordination>,
    pub peers: Arc<PeerHubClient>,
    pub auth: Arc<Auth>,
    pub refusals: Arc<Refusals>,
    pub node_client: Arc<NodeClient>,
    pub observer: Arc<Observer>,
    pub placements: Arc<Placements>,
    pub tasks: Arc<Tasks>,
    pub services: Arc<Services>,
    pub reconciler: Arc<Reconciler>,
    pub monitor: Monitor,
}

pub struct Ports {
    pub nodes: Port,
    pub operators: Port,
}

/// `team_tls` is the team's own certificate for browsers, if it has one.
pub fn wire(
    settings: &Settings,
    opened: Opened,
    Dependencies {
        clouds,
        clock,
        node_api,
    }: Dependencies,
    team_tls: Option<Arc<ServerConfig>>,
) -> anyhow::Result<(Parts, Ports)> {
    let Opened {
        dir,
        store,
        flows,
        keys,
        backup_key,
        hubs,
        tunnel_range,
        gateways_served_from,
    } = opened;
    let presence = Arc::new(Presence::default());
    let coordination = Arc::new(Coordination::new(
        store.clone(),
        flows.clone(),
        hubs.clone(),
    ));
    let peers = Arc::new(PeerHubClient {
        store: store.clone(),
        keys: keys.clone(),
        coordination: coordination.clone(),
        hubs: hubs.clone(),
        presence: presence.clone(),
    });

    let fleet = Arc::new(Fleet::new(store.clone()));
    let issuers = Arc::new(Issuers::new(&settings.logins)?);
    let auth = Arc::new(Auth {
        store: store.clone(),
        keys: keys.clone(),
        issuers: issuers.clone(),
        last_uses: Default::default(),
    });
    let node_auth = Arc::new(NodeAuth::new(keys.pin));
    let refusals = Arc::new(Refusals::new(store.clone()));
    let tasks = Arc::new(Tasks::default());
    let secrets = Arc::new(ClusterSecrets::new(store.sealer().clone()));
    let own_issuer = settings.infra.oidc_issuer.clone().map(|url| {
        Arc::new(HubIssuer {
            url,
            store: store.clone(),
            clock: clock.clone(),
        })
    });
    if let Some(issuer) = &own_issuer {
        clouds.use_issuer(issuer.clone());
    }
    let cloud = Arc::new(CloudCache::new(
        clouds.clone(),
        presence.clone(),
        clock.clone(),
    ));
    let relays = Arc::new(Relays::new(presence.clone(), peers.clone()));
    let node_client = Arc::new(NodeClient::new(
        relays.clone(),
        presence.clone(),
        secrets.clone(),
    ));
    let node_api = node_api.unwrap_or_else(|| node_client.clone());
    let infra_setup = Arc::new(InfraSetup::new(
        &settings.infra,
        dir.join("infra"),
        hubs.clone(),
        secrets.clone(),
    )?);
    let renderer = Arc::new(ConfigRenderer {
        keys: keys.clone(),
        hubs: hubs.clone(),
        secrets: secrets.clone(),
        tunnel_range,
    });
    let own_folder = BackupTarget::default_for(&settings.data_dir)?;
    let target = settings.backup_to.clone().unwrap_or(own_folder);
    let data_dir = std::path::absolute(&settings.data_dir)?;
    let backups_are_in = matches!(&target, BackupTarget::Folder(it) if it.starts_with(&data_dir))
        .then_some(data_dir);
    let archive = Arc::new(Archive {
        files: BackupFiles {
            target,
            clouds: clouds.clone(),
            clock: clock.clone(),
        },
        key: backup_key,
        scratch: settings.data_dir.clone(),
        secrets: secrets.clone(),
    });
    let policies = Arc::new(Policies {
        fleet: fleet.clone(),
        flows: flows.clone(),
        presence: presence.clone(),
        clock: clock.clone(),
        tunnel_range,
    });
    let observer = Arc::new(Observer {
        fleet: fleet.clone(),
        presence: presence.clone(),
        hubs: hubs.clone(),
        cloud: cloud.clone(),
        policies: policies.clone(),
        node_api: node_api.clone(),
        clock: clock.clone(),
        memory: Default::default(),
    });

    let placements = Arc::new(Placements::new(
        fleet.clone(),
        presence.clone(),
        node_api.clone(),
    ));
    let services = Arc::new(Services {
        archive: Arc::new(archive::RecordArchive {
            store: store.clone(),
            flows: flows.clone(),
            files: settings.archive_to.clone().map(|target| BackupFiles {
                target,
                clouds: clouds.clone(),
                clock: clock.clone(),
            }),
        }),
        agents: agents::Agents {
            store: store.clone(),
            fleet: fleet.clone(),
            keys: keys.clone(),
            auth: node_auth.clone(),
            presence: presence.clone(),
            relays: relays.clone(),
            renderer: renderer.clone(),
            tunnel_range,
            queue: AdmissionQueue::new(agents::AGENT_CALLS_AT_ONCE),
        },
        audit: audit::Audit {
            store: store.clone(),
            refusals: refusals.clone(),
        },
        backups: Arc::new(backups::Backups {
            store: store.clone(),
            archive: archive.clone(),
            nodes: node_api.clone(),
            keys: keys.clone(),
            clock: clock.clone(),
            schedule: settings.backups,
            turn: Default::default(),
        }),
        clusters: clusters::Clusters {
            store: store.clone(),
            fleet: fleet.clone(),
            secrets,
            policies: policies.clone(),
            infra: infra_setup.clone(),
            presence: presence.clone(),
            renderer: renderer.clone(),
            node_api: node_api.clone(),
            clock: clock.clone(),
            tunnel_range,
        },
        egress: egress::Egress {
            store: store.clone(),
            fleet: fleet.clone(),
            flows: flows.clone(),
            policies,
            clock: clock.clone(),
        },
        enrolment: enrolment::Enrolment {
            store: store.clone(),
            fleet: fleet.clone(),
            auth: node_auth.clone(),
            cloud: cloud.clone(),
            presence: presence.clone(),
            coordination: coordination.clone(),
            clock: clock.clone(),
            tunnel_range,
            queue: AdmissionQueue::new(enrolment::ENROLMENTS_AT_ONCE),
        },
        gateways: gateways::Gateways {
            store: store.clone(),
            fleet: fleet.clone(),
            flows: flows.clone(),
            auth: node_auth,
            placements: placements.clone(),
            presence: presence.clone(),
            clock: clock.clone(),
            tunnel_range,
            served_from: gateways_served_from,
            lost_records: Default::default(),
            raised_alerts: Default::default(),
            sightings: Default::default(),
        },
        health: health::HealthChecks {
            store: store.clone(),
            fleet: fleet.clone(),
            presence: presence.clone(),
            observer: observer.clone(),
            hub_backups_every: settings.backups.every,
            backups_are_in,
            verdicts: Default::default(),
        },
        hubs: hubs::Hubs {
            store: store.clone(),
            directory: hubs.clone(),
            presence: presence.clone(),
        },
        infra: Arc::new(infra::InfraRuns {
            store: store.clone(),
            setup: infra_setup,
            hubs: hubs.clone(),
            peers: peers.clone(),
            keys: keys.clone(),
            clouds,
            own_issuer,
            clock: clock.clone(),
            stop: Default::default(),
        }),
        logins: logins::Logins {
            store: store.clone(),
            issuers: issuers.clone(),
            pin: keys.pin,
            clock: clock.clone(),
            attempts: RateLimit::new(10, "sign-ins"),
        },
        nodes: nodes::Nodes {
            store: store.clone(),
            fleet: fleet.clone(),
            presence: presence.clone(),
            relays: relays.clone(),
            cloud: cloud.clone(),
            coordination: coordination.clone(),
            observer: observer.clone(),
            clock,
            tunnel_range,
            attendance: Default::default(),
        },
        roles: roles::RoleBindings {
            store: store.clone(),
            issuers,
        },
        sign_ins: sign_ins::SignIns {
            store: store.clone(),
            serves_browsers: team_tls.is_some(),
        },
        tokens: tokens::Tokens {
            store: store.clone(),
            hubs: hubs.clone(),
        },
        users: users::Users {
            store: store.clone(),
            auth: auth.clone(),
            keys: keys.clone(),
            hubs: hubs.clone(),
        },
    });
    let reconciler = Arc::new(Reconciler {
        store: store.clone(),
        fleet: fleet.clone(),
        coordination: coordination.clone(),
        observer: observer.clone(),
        cloud,
        node_api,
        renderer,
        archive,
        tunnel_range,
    });

    let proxy = Arc::new(Proxy {
        store: store.clone(),
        fleet: fleet.clone(),
        auth: auth.clone(),
        nodes: node_client.clone(),
        refusals: refusals.clone(),
    });
    let console = Console {
        services: services.clone(),
        auth: auth.clone(),
        refusals: refusals.clone(),
        submissions: Arc::default(),
    };
    let api = Api {
        services: services.clone(),
        auth: auth.clone(),
        refusals: refusals.clone(),
        presence: presence.clone(),
        relays,
        proxy,
    };
    let ports = ports(&api, console, &keys, &hubs, team_tls)?;
    let monitor = Monitor {
        store: store.clone(),
        fleet,
        presence,
        coordination: coordination.clone(),
        tasks: tasks.clone(),
        services: services.clone(),
    };
    let parts = Parts {
        _dir: dir,
        store,
        flows,
        keys,
        hubs,
        coordination,
        peers,
        auth,
        refusals,
        node_client,
        observer,
        placements,
        tasks,
        services,
        reconciler,
        monitor,
    };
    Ok((parts, ports))
}

fn ports(
    api: &Api,
    console: Console,
    keys: &Arc<Keys>,
    hubs: &HubDirectory,
    team_tls: Option<Arc<ServerConfig>>,
) -> anyhow::Result<Ports> {
    let site = |names: Vec<String>, protocol: &[u8], routes| {
        anyhow::Ok(Site {
            tls: certificates::own(keys, names, protocol)?,
            routes,
        })
    };
    let nodes = Port {
        grpc: site(vec![HUB_NAME.into()], b"h2", api.routes_for_nodes())?,
        calls_on_a_connection: CALLS_OF_A_NODE,
        named: Vec::new(),
        for_browsers: None,
        auth: api.auth.clone(),
    };
    let pages = console.routes();
    // kubectl gets HTTP/1.1, since `exec` and `port-forward` take over a connection.
    let kubernetes = site(
        vec![KUBERNETES_NAME.into()],
        b"http/1.1",
        api.proxy.kubectl_routes(),
    )?;
    let forwarded = site(
        vec![CONSOLE_NAME.into()],
        b"http/1.1",
        pages.clone().layer(Extension(console::Forwarded)),
    )?;
    let for_browsers = match team_tls {
        Some(tls) => Site { tls, routes: pages },
        None => site(hubs.operator_names(), b"http/1.1", console::directions())?,
    };
    let operators = Port {
        grpc: site(hubs.operator_names(), b"h2", api.routes_for_operators())?,
        calls_on_a_connection: CALLS_OF_AN_OPERATOR,
        named: vec![(KUBERNETES_NAME, kubernetes), (CONSOLE_NAME, forwarded)],
        for_browsers: Some(for_browsers),
        auth: api.auth.clone(),
    };
    Ok(Ports { nodes, operators })
}
