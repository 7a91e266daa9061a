//! Runs a control plane's real kube-apiserver, and lets a node call one.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use postern_talos_api::KUBERNETES_PORT;
use serde_json::json;

use super::https::Server;
use super::images::Pulls;
use super::pki::{self, Authority};
use super::system::{HEALTHY, System};
use super::{Config, etcd, manifests};

const PROGRAM: &str = "kube-apiserver";

/// Starts it once the kubelet and etcd are up, and again when its part of the config changes.
pub fn run(system: &Arc<System>) {
    system.spawn(manifests::create);
    let (mut pulls, mut started_as) = (Pulls::default(), None);
    while system.tick() {
        let config = system.config();
        let wanted = (
            config.text_at("cluster.apiServer.image").to_owned(),
            names(system, &config),
            Vec::from_iter(flags_that_a_config_may_replace(&config)),
        );
        if system.is_broken() || started_as.as_ref() != Some(&wanted) || !system.runs(PROGRAM) {
            system.state().api_server = None;
            system.stop(PROGRAM);
            let can_start = !system.is_broken()
                && ["kubelet", "etcd"]
                    .iter()
                    .all(|id| system.phase(id) == Some(HEALTHY));
            if can_start && pulls.get(system, &wanted.0).is_ok() {
                start(system, &config, &wanted.1);
                started_as = Some(wanted);
                system.pause(Duration::from_secs(1));
            }
        } else if system.state().api_server.is_none() && on_loopback(system).get("/readyz").is_ok()
        {
            system.state().api_server = Some(wanted.0);
        }
    }
}

pub fn on_loopback(system: &System) -> Server<'_> {
    Server {
        addresses: vec![Ipv4Addr::LOCALHOST],
        port: KUBERNETES_PORT,
        name: "localhost".into(),
        ..at_endpoint(system)
    }
}

pub fn at_endpoint(system: &System) -> Server<'_> {
    let config = system.config();
    let (name, port) = config.endpoint();
    Server {
        caller: system,
        addresses: config.resolve(&name),
        port,
        name,
        tls: Authority::of(&config, "cluster.ca").client(None).into(),
        token: Some(config.text_at("cluster.token").into()),
        as_node: None,
        patience: Duration::from_secs(10),
    }
}

pub fn start_controller_manager(system: &System) {
    crate::wait_until("its API server is ready", || {
        system.state().api_server.is_some()
    });
    let config = system.config();
    let cluster = json!({
        "server": format!("https://127.0.0.1:{KUBERNETES_PORT}"),
        "tls-server-name": "localhost",
        "certificate-authority-data": config.text_at("cluster.ca.crt"),
    });
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": config.text_at("cluster.token")}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    });
    let mut command = system.host.command("kube-controller-manager");
    command.arg(format!(
        "--kubeconfig={}",
        system.write("controller-manager.json", kubeconfig.to_string())
    ));
    command.args([
        "--controllers=clusterrole-aggregation-controller,disruption-controller,endpointslice-controller",
        "--leader-elect=false",
        "--secure-port=0",
    ]);
    system.start("kube-controller-manager", &mut command);
}

fn names(system: &System, config: &Config) -> Vec<String> {
    let usual = "kubernetes kubernetes.default kubernetes.default.svc kubernetes.default.svc.cluster.local localhost";
    let own = [
        system.host.address.to_string(),
        system.hostname(),
        config.endpoint().0,
    ];
    usual
        .split(' ')
        .map(Into::into)
        .chain(own)
        .chain(config.texts_at("cluster.apiServer.certSANs"))
        .collect()
}

fn start(system: &System, config: &Config, names: &[String]) {
    let (ca, etcd_ca) = (
        Authority::of(config, "cluster.ca"),
        Authority::of(config, "cluster.etcd.ca"),
    );
    let (server, to_kubelet, to_etcd) = (
        ca.issue("kube-master", names),
        ca.issue("system:masters", &[]),
        etcd_ca.issue("etcd", &[]),
    );
    let account_key = pki::decode(config.text_at("cluster.serviceAccount.key"));
    // No controller is there to sign a kubelet's certificate, so the stand-ins stay with the bootstrap token.
    let tokens = format!(
        "{},stand-in,stand-in,system:masters\n",
        config.text_at("cluster.token")
    );
    let files = [
        ("client-ca-file", ca.pem()),
        ("tls-cert-file", server.certificate.into()),
        ("tls-private-key-file", server.key.into()),
        ("kubelet-client-certificate", to_kubelet.certificate.into()),
        ("kubelet-client-key", to_kubelet.key.into()),
        ("etcd-cafile", etcd_ca.pem()),
        ("etcd-certfile", to_etcd.certificate.into()),
        ("etcd-keyfile", to_etcd.key.into()),
        ("service-account-key-file", account_key.clone()),
        ("service-account-signing-key-file", account_key),
        ("token-auth-file", tokens.into()),
    ];
    let mut command = system.host.command(PROGRAM);
    command
        .args(files.map(|(flag, contents)| format!("--{flag}={}", system.write(flag, contents))));
    command.args([
        format!("--advertise-address={}", system.host.address),
        format!("--etcd-servers=https://127.0.0.1:{}", etcd::CLIENT_PORT),
        format!(
            "--service-cluster-ip-range={}",
            config.texts_at("cluster.network.serviceSubnets").join(",")
        ),
    ]);
    command.args([
        "--authorization-mode=Node,RBAC",
        "--anonymous-auth=false",
        "--enable-admission-plugins=NodeRestriction",
        "--allow-privileged",
    ]);
    command.args([
        "--kubelet-preferred-address-types=InternalIP",
        "--enable-bootstrap-token-auth",
    ]);
    command.args(flags_that_a_config_may_replace(config));
    // These plugins wait for controllers that do not run.
    command.arg("--disable-admission-plugins=ServiceAccount,TaintNodesByCondition");
    // The API server would speak SPDY to the kubelet, and the stand-in has only WebSocket.
    command.arg("--feature-gates=TranslateStreamCloseWebsocketRequests=false");
    // The API servers all have the lab's host name, and would fight over one lease.
    command.arg("--feature-gates=APIServerIdentity=false");
    // Several must share two cores.
    command.args([
        "--enable-priority-and-fairness=false",
        "--watch-cache=false",
        "--profiling=false",
    ]);
    system.start(PROGRAM, &mut command);
}

/// As in Talos, each of `extraArgs` takes the place of the flag with exactly its name, and the flags are sorted.
fn flags_that_a_config_may_replace(config: &Config) -> impl Iterator<Item = String> {
    let endpoint = config.text_at("cluster.controlPlane.endpoint");
    let mut flags = BTreeMap::from([
        ("api-audiences", endpoint),
        ("service-account-issuer", endpoint),
    ]);
    let extra = config
        .at("cluster.apiServer.extraArgs")
        .and_then(|map| map.entries().ok());
    flags.extend(
        extra
            .unwrap_or_default()
            .iter()
            .map(|it| (&*it.key, it.node.text().unwrap())),
    );
    flags
        .into_iter()
        .map(|(name, value)| format!("--{name}={value}"))
}
