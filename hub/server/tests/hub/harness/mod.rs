//! [`TestHub`], and the fakes that it runs on.

mod agent;
mod cloud;
mod nodes;
mod provider;

use std::fmt::Debug;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

pub use agent::{Agent, Caller};
pub use cloud::FakeCloud;
pub use nodes::FakeNodes;
use postern_cloud::{Clouds, Provider};
use postern_hub::{Dependencies, Hub, InfraSettings, Listeners, Settings};
use postern_os::clock::{Clock, SystemClock, Timestamp};
use postern_proto::v1::operator_service_client::OperatorServiceClient;
use postern_proto::{Bearer, Pin, connect, v1};
use postern_talos::yaml;
pub use provider::{CLIENT_ID, FakeProvider};
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tonic::Status;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

/// A cluster whose two groups approve their instances by themselves.
pub const CLUSTER: &str = "
name: prod
talos: v1.12.6
kubernetes: v1.34.3
endpoint: https://api.prod.internal:6443
endpointAddresses: [10.20.0.10]
network: {nodes: [10.20.0.0/16]}
aws: {account: '111122223333', region: eu-west-1}
pools:
  - {name: control, role: controlplane, asg: control, approval: auto}
  - {name: workers, role: worker, asg: workers, approval: auto}
";

/// Far longer than anything takes, so that it ends only a test that has failed.
const PATIENCE: Duration = Duration::from_secs(120);

pub type Operator = OperatorServiceClient<InterceptedService<Channel, Bearer>>;

pub struct TestHub {
    pub node_address: SocketAddr,
    pub operator_address: String,
    pub pin: Pin,
    pub clock: Arc<TestClock>,
    pub cloud: Arc<FakeCloud>,
    pub nodes: Arc<FakeNodes>,
    admin: Operator,
    _running: JoinSet<()>,
    _data: TempDir,
}

/// Runs with the machine's clock, and can be moved ahead of it.
#[derive(Default)]
pub struct TestClock(AtomicI64);

impl TestClock {
    pub fn advance(&self, seconds: i64) {
        self.0.fetch_add(seconds, Ordering::Relaxed);
    }
}

impl Clock for TestClock {
    fn now(&self) -> Timestamp {
        SystemClock.now() + self.0.load(Ordering::Relaxed)
    }
}

impl TestHub {
    pub async fn start() -> Self {
        Self::start_with(|_| {}).await
    }

    pub async fn start_with(change: impl FnOnce(&mut Settings)) -> Self {
        let data = TempDir::new().unwrap();
        let clock = Arc::new(TestClock::default());
        let cloud = Arc::new(FakeCloud::new(clock.clone()));
        let nodes = Arc::new(FakeNodes::new(cloud.clone()));
        let dependencies = Dependencies {
            clouds: Clouds::default().with(Provider::Aws, cloud.clone()),
            clock: clock.clone(),
            node_api: Some(nodes.clone()),
        };
        let mut settings = settings(&data);
        change(&mut settings);
        let hub = Hub::open(&settings, Listeners::bind(&settings).unwrap(), dependencies)
            .await
            .unwrap();
        let (node_address, pin) = hub.local_access().unwrap();
        let mut running = JoinSet::new();
        running.spawn(async { hub.run(std::future::pending()).await.unwrap() });

        let config = std::fs::read_to_string(settings.data_dir.join("admin.yaml")).unwrap();
        let config = yaml::parse(&config).unwrap().remove(0);
        let operator_address = config.text_at("hub").unwrap().to_string();
        let channel = connect(&operator_address, pin).await.unwrap();
        let admin = OperatorServiceClient::with_interceptor(
            channel,
            Bearer(config.text_at("token").unwrap().into()),
        );
        Self {
            node_address,
            operator_address,
            pin,
            clock,
            cloud,
            nodes,
            admin,
            _running: running,
            _data: data,
        }
    }

    pub async fn with_cluster(file: &str) -> Self {
        let hub = Self::start().await;
        hub.apply(file).await;
        hub
    }

    pub fn admin(&self) -> Operator {
        self.admin.clone()
    }

    pub async fn new_user(&self, name: &str, role: &str) -> Operator {
        self.client(&self.new_token(name, role, None).await).await
    }

    pub async fn new_token(&self, name: &str, role: &str, cluster: Option<&str>) -> String {
        let user = v1::User {
            name: name.into(),
            role: role.into(),
            cluster: cluster.map(Into::into),
            ..Default::default()
        };
        self.admin()
            .create_user(user)
            .await
            .unwrap()
            .into_inner()
            .token
    }

    /// On a connection of its own.
    pub async fn client(&self, token: &str) -> Operator {
        let channel = connect(&self.operator_address, self.pin).await.unwrap();
        OperatorServiceClient::with_interceptor(channel, Bearer(token.into()))
    }

    pub async fn whoami(&self, token: &str) -> Result<v1::Caller, Status> {
        Ok(self
            .client(token)
            .await
            .who_am_i(v1::WhoAmIRequest {})
            .await?
            .into_inner())
    }

    /// A file that has no `rollout` gets one under which new nodes settle in a second.
    pub async fn apply(&self, file: &str) {
        let rollout = if file.contains("rollout:") || !file.contains("talos:") {
            ""
        } else {
            "\nrollout: {settle: 1s}\n"
        };
        let request = v1::ApplyClusterRequest {
            text: format!("{file}{rollout}"),
            ..Default::default()
        };
        self.admin().apply_cluster(request).await.unwrap();
    }

    /// Adds instances to a group, and returns their agents once each has applied its config.
    pub async fn scale_up(&self, group: &str, count: usize) -> Vec<Agent> {
        let joining = self
            .cloud
            .scale_up(group, count)
            .into_iter()
            .map(|instance| Agent::join(self, instance));
        futures_util::future::join_all(joining).await
    }

    pub async fn list_nodes(&self) -> Vec<v1::Node> {
        self.admin()
            .list_nodes(v1::ListNodesRequest::default())
            .await
            .unwrap()
            .into_inner()
            .nodes
    }

    pub async fn decide(&self, node: &str, decision: v1::Decision) {
        let request = v1::DecideNodesRequest {
            nodes: vec![node.into()],
            decision: decision.into(),
            ..Default::default()
        };
        self.admin().decide_nodes(request).await.unwrap();
    }

    /// A token for one node of `pool`, or for a gateway if there is no pool. It lasts an hour.
    pub async fn token(&self, pool: Option<&str>) -> v1::NewToken {
        let request = v1::CreateTokenRequest {
            cluster: pool.map_or("", |_| "prod").into(),
            pool: pool.unwrap_or_default().into(),
            gateway: pool.is_none(),
            uses: 1,
            ttl_seconds: 3600,
            node: None,
        };
        self.admin()
            .create_token(request)
            .await
            .unwrap()
            .into_inner()
    }

    pub async fn health(&self) -> v1::Health {
        self.admin()
            .get_health(v1::ClusterName {
                name: "prod".into(),
            })
            .await
            .unwrap()
            .into_inner()
    }

    /// No packet passes here, so the check of egress does not count.
    pub async fn check_healthy(&self) -> Result<(), v1::Health> {
        let health = self.health().await;
        if health
            .checks
            .iter()
            .all(|check| check.ok || check.name == "egress")
        {
            Ok(())
        } else {
            Err(health)
        }
    }

    pub async fn wait_until_healthy(&self) {
        wait_for(async || self.check_healthy().await).await;
    }

    /// Checks that the caller and the operator are both told why.
    pub async fn assert_refused<T: Debug>(&self, outcome: Result<T, Status>, reason: &str) {
        let refusal = outcome.unwrap_err();
        assert!(
            refusal.message().contains(reason),
            "{refusal:?} does not say {reason:?}"
        );
        wait_for(async || {
            let listed = self
                .admin()
                .list_refusals(v1::ListRefusalsRequest {})
                .await
                .unwrap()
                .into_inner()
                .refusals;
            if listed.iter().any(|it| it.reason.contains(reason)) {
                Ok(())
            } else {
                Err(listed)
            }
        })
        .await;
    }
}

/// Repeats `attempt` until it succeeds. If it never does, the test fails with the last error.
pub async fn wait_for<T, E: Debug>(mut attempt: impl AsyncFnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(last) => assert!(Instant::now() < deadline, "still {last:#?}"),
        }
        // Slowly enough for the hub's limit of ten attempts a second.
        sleep(Duration::from_millis(200)).await;
    }
}

fn settings(data: &TempDir) -> Settings {
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    Settings {
        data_dir: data.path().join("hub"),
        database: None,
        advertise: any_port.ip(),
        node_listen: any_port,
        operator_listen: any_port,
        operator_advertise: None,
        tunnel_range: None,
        secrets_key_file: None,
        new_admin: false,
        flow_retention: Duration::from_secs(24 * 60 * 60),
        flow_max_records: 10_000,
        infra: InfraSettings {
            tofu: data.path().join("no-tofu"),
            role: "postern-infra".into(),
            edge_file: None,
            oidc_issuer: None,
            drift_interval: Duration::ZERO,
        },
        logins: Default::default(),
        backup_to: None,
        archive_to: None,
        backups: postern_cluster::Backups {
            every: None,
            keep: 1,
        },
        webhook: None,
        tls: None,
    }
}
