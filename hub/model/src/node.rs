//! A node's record, and the states that it goes through.

use std::net::{IpAddr, Ipv4Addr};

use postern_cloud::{InstanceId, InstanceRecord};
use postern_cluster::{Cluster, Pool, Role};

use crate::{AuditAction, ClusterName, FirstStart, NodeProgress, Timestamp};

postern_os::string_id!(NodeId);

#[derive(Clone, Debug, PartialEq)]
pub struct NodeRecord {
    pub id: NodeId,
    pub name: String,
    pub cluster: ClusterName,
    pub pool: String,
    pub role: Role,
    pub state: NodeState,
    /// Why the node is in that state.
    pub reason: String,
    /// Unset for a stock WireGuard peer.
    pub enrolment_key: Option<[u8; 32]>,
    /// The address that the node enrolled from.
    pub address: Option<IpAddr>,
    pub instance: Option<InstanceRecord>,
    /// Counts the node's enrolments. Only the latest one's credential is good.
    pub generation: i64,
    pub wireguard_key: Option<[u8; 32]>,
    pub tunnel_address: Option<Ipv4Addr>,
    pub hostname: Option<String>,
    pub agent_version: Option<String>,
    pub alert: Option<String>,
    pub created_at: Timestamp,
    /// The id of the join token that the node came by.
    pub token_id: Option<String>,
    pub progress: NodeProgress,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase")]
pub enum NodeState {
    Pending,
    Approved,
    /// The node has used the credential in its config, so its enrolment key gets it no other config.
    Configured,
    Rejected,
    Revoked,
    /// The node is out of its cluster. Its record stays a while, for its history and for what it may have left behind.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeEvent {
    Approve,
    Reject,
    UseCredential,
    Revoke,
    Leave,
    /// The machine has come back with another key, as after a failed install.
    EnrolAgain,
}

#[derive(Debug, thiserror::Error)]
#[error("node {node} is {state}")]
pub struct IllegalTransition {
    pub node: String,
    pub state: NodeState,
}

impl NodeState {
    /// Whether the node may have a tunnel.
    pub fn is_admitted(self) -> bool {
        matches!(self, Self::Approved | Self::Configured)
    }

    /// Whether the node will never be admitted again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Rejected | Self::Revoked | Self::Gone)
    }
}

impl NodeRecord {
    /// A pending node, with nothing else known of it.
    pub fn new(cluster: &ClusterName, pool: &Pool, now: Timestamp) -> Self {
        let id = postern_os::random::new_id();
        Self {
            name: format!("{}-{id}", pool.name),
            id: id.into(),
            cluster: cluster.clone(),
            pool: pool.name.clone(),
            role: pool.role,
            state: NodeState::Pending,
            reason: String::new(),
            enrolment_key: None,
            address: None,
            instance: None,
            generation: 1,
            wireguard_key: None,
            tunnel_address: None,
            hostname: None,
            agent_version: None,
            alert: None,
            created_at: now,
            token_id: None,
            progress: NodeProgress::default(),
        }
    }

    /// Moves the node to its next state, and returns what the audit trail calls that.
    pub fn apply(
        &mut self,
        event: NodeEvent,
        reason: String,
    ) -> Result<AuditAction, IllegalTransition> {
        use NodeState::*;
        let (state, action) = match (event, self.state) {
            (NodeEvent::Approve, Pending) => (Approved, AuditAction::Approved),
            (NodeEvent::Reject, Pending) => (Rejected, AuditAction::Rejected),
            (NodeEvent::UseCredential, Approved) => (Configured, AuditAction::Configured),
            (NodeEvent::Revoke, Approved | Configured) => (Revoked, AuditAction::Revoked),
            (NodeEvent::Leave, state) if state != Gone => (Gone, AuditAction::Gone),
            (NodeEvent::EnrolAgain, state) if !state.is_final() => (Pending, AuditAction::Enrolled),
            (_, state) => {
                return Err(IllegalTransition {
                    node: self.name.clone(),
                    state,
                });
            }
        };
        if matches!(event, NodeEvent::Leave | NodeEvent::EnrolAgain) {
            self.wireguard_key = None;
            self.tunnel_address = None;
        }
        if event == NodeEvent::EnrolAgain {
            self.generation += 1;
            self.progress = NodeProgress::default();
        }
        self.state = state;
        self.reason = reason;
        Ok(action)
    }

    /// How far the node has got, while it is on its way from its first config to health.
    pub fn first_start(&self) -> Option<&FirstStart> {
        let is_starting = self.state == NodeState::Configured && self.progress.departure.is_none();
        self.progress.first_start.as_ref().filter(|_| is_starting)
    }

    pub fn instance_id(&self) -> Option<&InstanceId> {
        self.instance.as_ref().map(|instance| &instance.id)
    }

    /// The address that the cluster file or the cloud gives the node. One from DHCP may go to another machine.
    pub fn fixed_address(&self, spec: &Cluster) -> Option<Ipv4Addr> {
        let from_the_file = spec
            .named_node(&self.name)
            .and_then(|(_, named)| Some(named.address?.addr()));
        from_the_file.or(self
            .instance
            .as_ref()
            .map(|instance| instance.private_address))
    }

    /// The addresses that the cluster may know the node by, likeliest first.
    pub fn addresses(&self, spec: &Cluster) -> impl Iterator<Item = IpAddr> + use<> {
        self.fixed_address(spec)
            .map(IpAddr::from)
            .into_iter()
            .chain(self.address)
    }

    /// The state as operators see it. A node that is leaving keeps its real state, and its tunnel, to the end.
    pub fn shown_state(&self) -> &'static str {
        if self.progress.departure.is_some() && self.state != NodeState::Gone {
            "leaving"
        } else {
            self.state.into()
        }
    }

    /// The reason that goes with [`Self::shown_state`].
    pub fn shown_reason(&self) -> String {
        match (&self.progress.departure, &self.progress.removal) {
            (Some(departure), _) => departure.why.clone(),
            (None, Some((_, why))) => format!("it is in line to leave: {why}"),
            (None, None) => self.reason.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use NodeEvent::*;

    use super::*;

    #[test]
    fn no_event_admits_a_node_that_was_rejected_revoked_or_has_left() {
        let spec = postern_cluster::read("{name: c, pools: {name: p, role: host}}").unwrap();
        for history in [
            &[Reject][..],
            &[Approve, Revoke],
            &[Approve, UseCredential, Leave],
        ] {
            let mut node = NodeRecord::new(&"c".into(), &spec.pools[0], Timestamp(0));
            for event in history {
                node.apply(*event, String::new()).unwrap();
            }
            for event in [Approve, UseCredential, EnrolAgain] {
                let before = node.clone();
                assert!(
                    node.apply(event, "again".into()).is_err() && node == before,
                    "{event:?} after {history:?}"
                );
            }
        }
    }
}
