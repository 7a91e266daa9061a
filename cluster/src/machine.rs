//! The user-data of a pool, and the machine config of a node.

use std::net::Ipv4Addr;

use postern_policy::Mode;
use postern_proto::HOST_STATE_DIR;
use postern_talos::Secrets;
use postern_talos::config::{self, Instance, Machine, Shape};
use secrecy::{ExposeSecret, SecretString};

use crate::{Cluster, Pool, Role};

/// How an agent finds the hub, and knows it.
#[derive(Clone, Debug)]
pub struct HubAddress {
    /// `IP:PORT`, or several with commas.
    pub addresses: String,
    pub pin: String,
}

/// What the hub knows of the one node that a config is for.
pub struct Identity<'a> {
    pub name: &'a str,
    pub credential: &'a SecretString,
    pub instance: Option<Instance<'a>>,
}

impl HubAddress {
    fn environment(&self, proof: String) -> [String; 3] {
        [format!("POSTERN_HUB={}", self.addresses), format!("POSTERN_HUB_PIN={}", self.pin), proof]
    }
}

impl Pool {
    /// A partial Talos config; for a `host` pool, an environment file. With no token the node proves itself by AWS.
    pub fn user_data(&self, hub: &HubAddress, token: Option<&str>) -> String {
        let environment =
            hub.environment(token.map_or("POSTERN_PLATFORM=aws".into(), |t| format!("POSTERN_TOKEN={t}")));
        match self.role {
            Role::Host => format!("{}\nPOSTERN_STATE_DIR={HOST_STATE_DIR}\n", environment.join("\n")),
            _ => config::user_data(&environment),
        }
    }
}

impl Cluster {
    /// `None` for a `host` pool.
    pub fn machine_config(
        &self,
        pool: &Pool,
        node: &Identity<'_>,
        secrets: &Secrets,
        shape: Shape,
        hub: &HubAddress,
        resolver: Ipv4Addr,
    ) -> Option<SecretString> {
        let talos = self.talos.as_ref().filter(|_| pool.role != Role::Host)?;
        let machine = Machine {
            secrets,
            shape,
            cluster_name: &self.name,
            talos: &talos.version,
            kubernetes: &talos.kubernetes,
            endpoint_url: &talos.endpoint_url(),
            endpoint_host: &talos.endpoint_host,
            endpoint_addresses: &talos.endpoint_addresses,
            node_subnets: &self.network.nodes,
            control_plane: pool.role == Role::ControlPlane,
            hostname: node.name,
            labels: &pool.labels,
            install_image: talos.install_image.as_deref(),
            install_disk: pool.install_disk.as_deref(),
            resolver: (self.egress.mode != Mode::Bypass).then_some(resolver),
            instance: node.instance,
            agent_environment: &hub.environment(format!("POSTERN_CREDENTIAL={}", node.credential.expose_secret())),
        };
        Some(machine.render())
    }
}
