//! The lab's networks, and the hub, gateway and CLI in them.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::Value;

use crate::aws::{Aws, Group, GroupSettings, Launch};
use crate::host::sh;
use crate::internet::{self, Internet};
use crate::talos::{NodeEvent, TalosNode, world};
use crate::{DIR, Host, Output, Process, balancer, eventually, sandbox, wait_until};

/// The router's address in the nodes' network.
pub const ROUTER: Ipv4Addr = Ipv4Addr::new(10, 20, 0, 1);
pub const HUB: Ipv4Addr = Ipv4Addr::new(10, 10, 0, 10);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 10, 0, 11);
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const ADMIN_CONFIG: &str = "/run/lab/hub/data/admin.yaml";

pub struct Lab {
    pub aws: Aws,
    pub internet: Internet,
    pub hub_host: Host,
    pub gateway_host: Host,
    pub hub: Option<Process>,
    pub gateway: Option<Process>,
}

impl Lab {
    #[expect(clippy::new_without_default, reason = "it makes networks")]
    /// Only inside the sandbox.
    pub fn new() -> Self {
        // A bridge with no MAC address of its own borrows a port's, and changes it as machines come and go.
        sh("echo 1 > /proc/sys/net/ipv4/ip_forward
            for net in 10/24 20/16 99/24; do
                ip link add net${net%/*} address 02:01:00:00:00:${net%/*} mtu 9001 up type bridge
                ip address add 10.${net%/*}.0.1/${net#*/} dev net${net%/*}
            done
            ip address add 10.20.8.1/16 dev net20
            echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects");
        let (hub_host, gateway_host) = (
            Host::new("hub", HUB).plug_in(),
            Host::new("gateway", GATEWAY).plug_in(),
        );
        let internet = Internet::behind(&gateway_host);
        Self {
            aws: Aws::start(),
            internet,
            hub_host,
            gateway_host,
            hub: None,
            gateway: None,
        }
    }

    /// Starts the hub and the gateway, and applies a cluster file.
    pub fn start(&mut self, cluster: &str) {
        self.start_hub();
        self.apply(cluster).ok();
        self.start_gateway(&[]);
    }

    pub fn start_hub(&mut self) {
        self.start_hub_with(|_| {});
    }

    /// Starts the hub after `change` has added flags or changed its environment.
    pub fn start_hub_with(&mut self, change: impl FnOnce(&mut Command)) {
        let mut command = self.hub_host.command(sandbox::postern());
        command.args([
            "hub",
            "--data-dir",
            "data",
            "--advertise",
            &HUB.to_string(),
            "--operator-listen",
            "0.0.0.0:8443",
        ]);
        change(&mut command);
        self.hub
            .insert(self.hub_host.start("hub", &mut command))
            .wait_for_log("the hub is ready");
    }

    pub fn start_gateway(&mut self, flags: &[&str]) {
        let mut command = self.gateway_host.command(sandbox::postern());
        self.start_gateway_as(command.args(self.gateway_arguments()).args(flags));
    }

    pub fn start_gateway_as(&mut self, command: &mut Command) {
        self.gateway
            .insert(self.gateway_host.start("gateway", command))
            .wait_for_log("the gateway is ready");
    }

    /// Starts one that need not become ready.
    pub fn launch_gateway(&mut self) -> &Process {
        let mut command = self.gateway_host.command(sandbox::postern());
        let process = self
            .gateway_host
            .start("gateway", command.args(self.gateway_arguments()));
        self.gateway.insert(process)
    }

    /// Makes the router lead to the internet, as that of an office does.
    pub fn let_the_router_out(&self) {
        sh("ip link add out type veth peer name office netns internet
            ip address add 203.0.115.1/24 dev out; ip link set out up
            ip -n internet address add 203.0.115.254/24 dev office; ip -n internet link set office up
            ip route add default via 203.0.115.254; ip -n internet route add 10.20.0.0/16 via 203.0.115.1");
    }

    /// A machine with no agent, beside a gateway, that takes it for its router.
    pub fn neighbour_of(&self, gateway: &Host) -> Host {
        let number = gateway.address.octets()[3] + 100;
        let host = Host::new(
            &format!("neighbour{number}"),
            Ipv4Addr::new(10, 10, 0, number),
        )
        .plug_in();
        host.sh(&format!("ip route replace default via {}", gateway.address))
            .ok();
        host
    }

    /// The gateway's arguments. They include a new token unless the gateway has registered.
    pub fn gateway_arguments(&self) -> Vec<String> {
        let mut line = format!(
            "gateway --data-dir data --advertise {GATEWAY} --hub {HUB}:7443 --hub-pin {} --dns-upstream {}",
            self.pin(),
            internet::DNS
        );
        if !self.gateway_host.path("data/gateway.id").exists() {
            line += &format!(" --token {}", self.token("--gateway"));
        }
        line.split(' ').map(str::to_owned).collect()
    }

    pub fn pin(&self) -> String {
        let config =
            postern_talos::yaml::parse_one(&fs::read_to_string(ADMIN_CONFIG).unwrap()).unwrap();
        config.required("pin").unwrap().text().unwrap().into()
    }

    /// Runs the CLI, with arguments that are split at spaces.
    pub fn cli(&self, arguments: &str) -> Output {
        Output::of(&mut self.cli_command(arguments))
    }

    /// The same in the background, with its output in the log of this name.
    pub fn start_cli(&self, log: &str, arguments: &str) -> Process {
        self.hub_host.start(log, &mut self.cli_command(arguments))
    }

    pub fn cli_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(sandbox::postern());
        command.args(arguments.split_whitespace()).current_dir(DIR);
        command
    }

    /// SIGKILL.
    pub fn kill_hub(&mut self) {
        self.hub = None;
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.cli(&format!("{arguments} -o json")).ok()).unwrap()
    }

    #[track_caller]
    pub fn list(&self, arguments: &str) -> Vec<Value> {
        serde_json::from_value(self.json(arguments)).unwrap()
    }

    /// With real control planes, a file that has no `rollout` gets one under which new nodes settle in two seconds.
    pub fn apply(&self, cluster: &str) -> Output {
        let is_hastened = world::is_real() && !cluster.contains("rollout:");
        let rollout = if is_hastened {
            "\nrollout: {settle: 2s}\n"
        } else {
            ""
        };
        fs::write(format!("{DIR}/cluster.yaml"), format!("{cluster}{rollout}")).unwrap();
        self.cli("apply -f cluster.yaml")
    }

    pub fn token(&self, arguments: &str) -> String {
        self.json(&format!("tokens create {arguments}"))["token"]
            .as_str()
            .unwrap()
            .into()
    }

    /// The node, once it is in `state` and connected.
    pub fn wait_for_node(&self, name: &str, state: &str) -> Value {
        eventually(&format!("{name} is {state}"), || {
            self.list("nodes list")
                .into_iter()
                .find(|n| n["name"] == name && n["state"] == state && n["connected"] == true)
        })
    }

    pub fn wait_for_refusal(&self, reason: &str) {
        wait_until(&format!("a refusal says {reason:?}"), || {
            self.cli("nodes list --refused").ok().contains(reason)
        });
    }

    /// A new machine in the nodes' network. Each has a subnet of its own, as in several zones.
    pub fn machine(&mut self) -> Host {
        let (name, address) = next_machine();
        Host::new(&name, address).plug_in()
    }

    /// Starts the group `prod-POOL` of cluster `prod`. Its hooks are one for launches and one for terminations.
    pub fn group(&self, name: &'static str, min: usize, desired: usize, has_hooks: bool) -> Group {
        let user_data = self
            .cli(&format!(
                "user-data --cluster prod --pool {}",
                name.trim_start_matches("prod-")
            ))
            .ok();
        Group::start(
            &self.aws,
            name,
            user_data,
            GroupSettings {
                min,
                desired,
                has_hooks,
            },
        )
    }

    /// Adds instances to an Auto Scaling group. Each boots Talos with the pool's user-data.
    pub fn scale_up(
        &mut self,
        cluster: &str,
        pool: &str,
        launch: &Launch,
        count: usize,
    ) -> Vec<TalosNode> {
        let user_data = self
            .cli(&format!("user-data --cluster {cluster} --pool {pool}"))
            .ok();
        let boot = |_| {
            let host = self.machine();
            TalosNode::boot(&self.aws.launch(host.address, launch), host, &user_data)
        };
        (0..count).map(boot).collect()
    }

    /// Boots Talos from an ISO, on a machine that has its address and user-data from the nocloud files in `dir`.
    pub fn boot_nocloud(&self, name: &str, dir: &Path) -> TalosNode {
        TalosNode::boot_nocloud(name, &Path::new(DIR).join(dir))
    }

    /// Control planes will run real etcd and kube-apiserver. It must come before any node boots.
    pub fn real_control_planes(&self) {
        world::make_real();
    }

    /// Starts the load balancer in front of the control planes, at [`crate::BALANCER`].
    pub fn start_balancer(&self) {
        balancer::start(self.aws.clone());
    }

    /// The events of the Talos nodes, each with its host name, oldest first.
    pub fn journal(&self) -> Vec<(String, NodeEvent)> {
        world::journal()
    }

    /// The agent on a plain Linux machine, set up by the user-data of a host pool with a new token.
    pub fn agent_command(
        &self,
        host: &Host,
        cluster: &str,
        pool: &str,
        wrapper: &[&str],
    ) -> Command {
        let pool = format!("--cluster {cluster} --pool {pool}");
        let user_data = self
            .cli(&format!("user-data {pool} --token {}", self.token(&pool)))
            .ok();
        let mut command = host.command("env");
        command
            .args(wrapper)
            .arg(sandbox::agent())
            .envs(user_data.lines().map(|line| line.split_once('=').unwrap()));
        command.env("POSTERN_STATE_DIR", host.path("agent"));
        host.set_resolver(RESOLVER);
        command
    }

    /// A plain Linux machine of a host pool that approves by itself, with its tunnel up.
    pub fn join_host(&mut self, cluster: &str, pool: &str) -> (Host, Process) {
        let host = self.machine();
        let agent = host.start("agent", &mut self.agent_command(&host, cluster, pool, &[]));
        agent.wait_for_log(" is up at ");
        (host, agent)
    }
}

/// A name and an address that no machine has had.
pub(crate) fn next_machine() -> (String, Ipv4Addr) {
    static NEXT: AtomicU8 = AtomicU8::new(11);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    (
        format!("node{number}"),
        Ipv4Addr::new(10, 20, number, number),
    )
}

impl Drop for Lab {
    /// Shows the end of every log when something has failed.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}",
                Output::of(
                    Command::new("sh").args(["-c", &format!("tail -v -n 15 {DIR}/*/*.log")])
                )
                .stdout
            );
        }
    }
}
