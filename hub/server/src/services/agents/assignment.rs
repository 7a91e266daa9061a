//! What the hub wants of a node. It is sent again whenever it changes.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_cluster::Role;
use postern_model::{ClusterName, NodeId, NodeState, TunnelEndpoint, gateways_for_node};
use postern_policy::Mode;
use postern_store::Topic;
use secrecy::ExposeSecret;

use super::identify::Authenticated;
use super::machine_config::why_no_config;
use super::{Agents, ToAgent};
use crate::base::error::Result;
use crate::base::keys::Purpose;
use crate::shared::outbox::Outbox;
use crate::shared::signed_claims::SignedClaims;

#[derive(Clone, PartialEq)]
pub struct Assignment {
    pub id: NodeId,
    pub name: String,
    pub cluster: ClusterName,
    pub state: NodeState,
    pub reason: String,
    pub tunnel: Option<TunnelSettings>,
    /// Set while a machine config waits for the node. It changes when the config does.
    pub config_revision: Option<String>,
    /// For a plain host to keep.
    pub voucher: Option<String>,
    /// For a Talos node that is not admitted: what it may reach until it is.
    pub direct: Option<String>,
}

#[derive(Clone, PartialEq)]
pub struct TunnelSettings {
    pub address: Ipv4Addr,
    pub resolver: Ipv4Addr,
    pub direct: Vec<Ipv4Net>,
    /// Empty for a plain host.
    pub nodes: Vec<Ipv4Net>,
    /// Best first.
    pub gateways: Vec<TunnelEndpoint>,
}

impl Agents {
    pub(super) async fn send_assignments(
        &self,
        node: &Authenticated,
        outbox: &Outbox<ToAgent>,
    ) -> Result<()> {
        let topics = [
            Topic::Node(node.id.clone()),
            Topic::Cluster(node.cluster.clone()),
            Topic::Gateways,
        ];
        let [mut own, mut cluster, mut gateways] =
            topics.map(|topic| self.store.changes().subscribe(topic));
        let mut sent = None;
        loop {
            let assignment = self.assignment(node).await?;
            if sent.as_ref() != Some(&assignment) {
                sent = Some(assignment.clone());
                outbox.send(ToAgent::Assignment(assignment.into())).await;
            }
            tokio::select! { _ = own.changed() => {}, _ = cluster.changed() => {}, _ = gateways.changed() => {} }
        }
    }

    async fn assignment(&self, seen: &Authenticated) -> Result<Assignment> {
        let fleet = self.fleet.read().await?;
        let node = seen.check(fleet.node(&seen.id).cloned())?;
        let cluster = &fleet.cluster(&node.cluster)?.record;
        let is_admitted = node.state.is_admitted();
        let is_talos = node.role != Role::Host;
        let has_tunnel = is_admitted && cluster.spec.egress.mode != Mode::Bypass;
        let tunnel = node
            .tunnel_address
            .filter(|_| has_tunnel)
            .map(|address| TunnelSettings {
                address,
                resolver: self.tunnel_range.resolver(),
                direct: cluster.spec.direct_ranges(node.role),
                nodes: if is_talos {
                    cluster.spec.node_ranges()
                } else {
                    Vec::new()
                },
                gateways: gateways_for_node(fleet.gateways(), &node),
            });
        let voucher = (is_admitted && !is_talos)
            .then(|| SignedClaims::of(&node).sign(&self.keys, Purpose::Voucher));
        let awaits_config =
            is_talos && node.state == NodeState::Approved && why_no_config(&node).is_none();
        Ok(Assignment {
            id: node.id.clone(),
            name: node.name.clone(),
            cluster: node.cluster.clone(),
            state: node.state,
            reason: node.reason.clone(),
            tunnel,
            config_revision: awaits_config.then(|| cluster.revision.clone()),
            voucher: voucher
                .transpose()?
                .map(|voucher| voucher.expose_secret().into()),
            direct: (is_talos && !is_admitted).then(|| cluster.spec.direct_setting()),
        })
    }
}
