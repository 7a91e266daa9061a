//! Makes a node's machine config.

use std::net::Ipv4Addr;
use std::sync::Arc;

use postern_cluster::{NodeConfigInputs, Role};
use postern_model::{ClusterRecord, InstanceRecord, NodeRecord, NodeState, TunnelRange};
use postern_talos::config::Instance;
use secrecy::SecretString;
use tokio::task::spawn_blocking;

use crate::base::error::Result;
use crate::base::hub_directory::HubDirectory;
use crate::base::keys::{Keys, Purpose};
use crate::shared::cluster_secrets::ClusterSecrets;
use crate::shared::signed_claims::SignedClaims;

pub struct ConfigRenderer {
    pub keys: Arc<Keys>,
    pub hubs: Arc<HubDirectory>,
    pub secrets: Arc<ClusterSecrets>,
    pub tunnel_range: TunnelRange,
}

impl ConfigRenderer {
    /// The config that the node's progress names, or why the node can have none.
    ///
    /// The node tries the addresses of `detour` for the endpoint's name, before the endpoint's own.
    pub async fn render(
        &self,
        cluster: Arc<ClusterRecord>,
        node: NodeRecord,
        detour: Vec<Ipv4Addr>,
    ) -> Result<Result<SecretString, String>> {
        let Some(shape) = cluster.shape.filter(|_| node.role != Role::Host) else {
            return Ok(Err("it is in a host pool".into()));
        };
        let credential = SignedClaims::of(&node).sign(&self.keys, Purpose::Credential)?;
        let opened = self.secrets.of(&cluster)?;
        let hub = if cluster.hubs.is_empty() {
            self.hubs.address()
        } else {
            self.hubs.address_of(&cluster.hubs)
        };
        let resolver = self.tunnel_range.resolver();
        let render = move || {
            let provider_id = node
                .instance
                .as_ref()
                .map(InstanceRecord::provider_id)
                .unwrap_or_default();
            let inputs = NodeConfigInputs {
                name: &node.name,
                credential: &credential,
                instance: node.instance.as_ref().map(|it| Instance {
                    provider_id: &provider_id,
                    region: &it.region,
                    zone: &it.zone,
                    machine_type: it.machine_type.as_deref(),
                }),
                kubelet: node.progress.config.as_ref().map(|config| &config.kubelet),
                secrets: &opened.secrets,
                secret_values: &cluster.secret_values,
                shape,
                hub: &hub,
                resolver,
                detour: &detour,
                // The hub has no record of the boot for a node that 0.2.0 configured, which let a patch drop the name.
                may_have_own_name: node.state == NodeState::Configured
                    && node.progress.configured_in.is_none(),
            };
            cluster.spec.machine_config(
                cluster.spec.pool(&node.pool).ok_or("its pool is gone")?,
                &inputs,
            )
        };
        Ok(spawn_blocking(render).await?)
    }
}
