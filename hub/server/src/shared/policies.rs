//! Clusters' egress policies as the gateways apply them, and what those say of recorded flows.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ipnet::Ipv4Net;
use postern_cluster::Cluster;
use postern_model::{Actor, Alert, AlertKind, ClusterName, GatewayRecord, NodeId, TunnelRange};
use postern_os::clock::Clock;
use postern_os::text::printable;
use postern_policy::{
    Attempt, Egress, Mode, Policy, Protocol, PullVerdict, Reason, Repository, Rule, Sender, Verdict,
};
use postern_proto::Flow;
use postern_store::{FlowFilter, FlowStore};

use crate::base::error::Result;
use crate::base::presence::Presence;
use crate::shared::fleet::Fleet;

/// How far back "lately" goes.
const RECENT_SECONDS: i64 = 86_400;
/// How many of a node's flows are read, to explain why it is stuck.
const LATEST_FLOWS: u32 = 100;

pub struct Policies {
    pub fleet: Arc<Fleet>,
    pub flows: Arc<FlowStore>,
    pub presence: Arc<Presence>,
    pub clock: Arc<dyn Clock>,
    pub tunnel_range: TunnelRange,
}

impl Policies {
    /// With what the gateways add of their own, so that its verdicts are theirs. The ranges of clusters that `actor`
    /// may not see are left out.
    pub async fn in_force(&self, actor: &Actor, cluster: &ClusterName) -> Result<Egress> {
        let fleet = self.fleet.read().await?;
        let cluster = fleet.cluster(cluster)?;
        let mut egress = egress_of(
            &cluster.record.spec,
            &fleet.added_rules(cluster, self.clock.now()),
        );
        egress.off_limits.push(self.tunnel_range.0);
        egress.off_limits.extend(
            self.addresses_of(fleet.gateways())
                .into_iter()
                .map(Ipv4Net::from),
        );
        egress.off_limits.extend(
            fleet
                .clusters()
                .filter(|other| actor.sees(&other.record.name))
                .flat_map(|other| &other.record.spec.network.nodes),
        );
        Ok(egress)
    }

    /// Says why a rule can never work, if it names a gateway itself or lies among the cluster's pods or services.
    pub fn check_rule(
        &self,
        rule: &Rule,
        spec: &Cluster,
        gateways: &[GatewayRecord],
    ) -> Result<(), String> {
        let Some(range) = rule.range() else {
            return Ok(());
        };
        let is_direct = spec
            .network
            .nodes
            .iter()
            .chain(&spec.network.direct)
            .any(|direct| direct.contains(&range));
        if !is_direct
            && range.prefix_len() == 32
            && self.addresses_of(gateways).contains(&range.addr())
        {
            return Err(format!(
                "{} is a gateway's own address, which no rule can open",
                range.addr()
            ));
        }
        spec.check_range(range)
    }

    /// For each node, the hosts and repositories that it was denied lately and would be denied again, latest first.
    pub async fn still_denied(
        &self,
        cluster: &ClusterName,
        nodes: &[NodeId],
    ) -> Result<Vec<Vec<String>>> {
        let now = self.clock.now();
        let (record, temporary) = {
            let fleet = self.fleet.read().await?;
            let cluster = fleet.cluster(cluster)?;
            (cluster.record.clone(), fleet.added_rules(cluster, now))
        };
        let policy =
            std::sync::LazyLock::new(|| Policy::new(egress_of(&record.spec, &temporary), now.0));
        let mut all = Vec::new();
        for id in nodes {
            let since = now - RECENT_SECONDS;
            let denials = FlowFilter {
                cluster: None,
                node_id: Some(id.clone()),
                verdict: Some("denied"),
                since,
                ..FlowFilter::default()
            };
            let mut hosts = Vec::new();
            for flow in self.flows.latest(&denials, LATEST_FLOWS).await? {
                let name = repository_in(&flow)
                    .map(|it| it.to_string())
                    .or(flow.host.clone());
                hosts.extend(
                    name.filter(|name| {
                        !hosts.contains(name) && is_still_denied(&policy, &flow, name)
                    }),
                );
            }
            all.push(hosts);
        }
        Ok(all)
    }

    /// The host from which a node has lately received the most, and how many bytes.
    pub async fn largest_download(&self, node: &NodeId) -> Result<Option<(String, u64)>> {
        let allowed = FlowFilter {
            cluster: None,
            node_id: Some(node.clone()),
            verdict: Some("allowed"),
            since: self.clock.now() - RECENT_SECONDS,
            ..FlowFilter::default()
        };
        let mut by_host = BTreeMap::new();
        for flow in self.flows.latest(&allowed, LATEST_FLOWS).await? {
            if let Some(host) = flow
                .host
                .filter(|_| flow.protocol != "dns" && flow.protocol != "udp")
            {
                *by_host.entry(host).or_default() += flow.bytes_received;
            }
        }
        Ok(by_host.into_iter().max_by_key(|(_, bytes)| *bytes))
    }

    /// What passed lately, would pass under `old`, and would not under `new`. Like flows are counted together.
    pub async fn broken_flows(&self, old: &Cluster, new: &Cluster) -> Result<Vec<Flow>> {
        if new.egress.mode == Mode::Bypass {
            return Ok(Vec::new());
        }
        let name = new.name.as_str().into();
        let now = self.clock.now();
        let temporary = {
            let fleet = self.fleet.read().await?;
            fleet.added_rules(fleet.cluster(&name)?, now)
        };
        let [old_policy, new_policy] =
            [old, new].map(|spec| Policy::new(egress_of(spec, &temporary), now.0));
        let denial = |policy: &Policy, attempt: &Attempt| match policy.replay(attempt) {
            Verdict::Deny(reason) if !policy.overlooks(reason) && !policy.is_direct(attempt) => {
                Some(reason)
            }
            _ => None,
        };

        let mut broken: BTreeMap<Attempt, Flow> = BTreeMap::new();
        let mut broken_pulls: BTreeMap<Repository, Flow> = BTreeMap::new();
        let note = |flow: Flow| {
            if let Some(repository) = repository_in(&flow) {
                let from = sender_in(&flow);
                let is_denied = |policy: &Policy| {
                    policy.judge_pull(&repository, from.as_source()) == PullVerdict::Denied
                };
                if (flow.verdict == "allowed" || flow.observed)
                    && !is_denied(&old_policy)
                    && is_denied(&new_policy)
                {
                    let count = broken_pulls
                        .get(&repository)
                        .map_or(0, |earlier| earlier.count);
                    broken_pulls.insert(repository, as_denied(flow, Reason::NoRule, count));
                }
                return;
            }
            let passed = flow.protocol != "dns" && (flow.rule.is_some() || flow.observed);
            let Some(attempt) =
                attempt_in(&flow).filter(|it| passed && denial(&old_policy, it).is_none())
            else {
                return;
            };
            let Some(reason) = denial(&new_policy, &attempt) else {
                return;
            };
            let from = Sender {
                namespace: attempt.from.namespace.clone(),
                ..Sender::default()
            };
            let kind = Attempt {
                address: attempt.address.filter(|_| attempt.host.is_none()),
                from,
                ..attempt
            };
            let count = broken.get(&kind).map_or(0, |earlier| earlier.count);
            broken.insert(kind, as_denied(flow, reason, count));
        };
        self.flows
            .each_kind(&name, now - RECENT_SECONDS, note)
            .await?;
        Ok(broken
            .into_values()
            .chain(broken_pulls.into_values())
            .collect())
    }

    /// The addresses of the gateways themselves, as far as the hub knows them.
    fn addresses_of(&self, gateways: &[GatewayRecord]) -> Vec<Ipv4Addr> {
        let mut addresses = vec![self.tunnel_range.resolver()];
        for gateway in gateways {
            if let Some(SocketAddr::V4(endpoint)) = gateway.endpoint {
                addresses.push(*endpoint.ip());
            }
            addresses.extend(
                &self
                    .presence
                    .gateways
                    .get(&gateway.id)
                    .unwrap_or_default()
                    .addresses,
            );
        }
        addresses
    }
}

pub fn egress_of(spec: &Cluster, temporary: &[Rule]) -> Egress {
    let mut egress = spec.policy();
    egress.rules.extend_from_slice(temporary);
    egress
}

/// `earlier` is how many flows of its kind came before it.
fn as_denied(flow: Flow, reason: Reason, earlier: u64) -> Flow {
    Flow {
        count: earlier + flow.count,
        verdict: "denied".into(),
        code: Some(reason.code().into()),
        reason: reason.to_string(),
        observed: false,
        ..flow
    }
}

pub fn repository_in(flow: &Flow) -> Option<Repository> {
    Repository::of_image(flow.image.as_ref()?).ok()
}

pub fn sender_in(flow: &Flow) -> Sender {
    let service_account = flow.namespace.as_ref().zip(flow.service_account.as_ref());
    Sender {
        pool: flow.pool.clone(),
        namespace: flow.namespace.clone(),
        service_account: service_account.map(|(namespace, name)| format!("{namespace}/{name}")),
    }
}

/// What a node tried to do in `flow`. `None` for a look-up that gave no address.
pub fn attempt_in(flow: &Flow) -> Option<Attempt> {
    let port = flow
        .port
        .map_or(if flow.protocol == "dns" { 443 } else { 0 }, |port| {
            port as u16
        });
    let was_stopped_at_once = flow.bytes_sent == 0
        && !flow.observed
        && flow.code.as_deref() == Some(Reason::NoRule.code());
    let protocol = match flow.protocol.as_str() {
        // An answer that was removed, or a connection that sent nothing: on this port, TLS is the narrower guess.
        "dns" => Protocol::Tls,
        "tcp" if port == 443 && was_stopped_at_once => Protocol::Tls,
        other => other.parse().ok()?,
    };
    let host = flow
        .host
        .as_ref()
        .filter(|_| flow.resolved)
        .and_then(|host| host.parse().ok());
    Some(Attempt {
        host,
        address: Some(flow.address.as_ref()?.parse().ok()?),
        port,
        protocol,
        from: sender_in(flow),
    })
}

/// The alert, and its message.
pub fn registry_denied(
    cluster: &ClusterName,
    host: &str,
    node: &str,
    image: Option<&str>,
) -> (Alert, String) {
    let what = image.map_or_else(
        || format!("the registry {host}"),
        |image| format!("the image {image}"),
    );
    let message = format!("the egress policy denies node {node} {what}");
    (
        Alert::new(AlertKind::RegistryDenied, cluster, host),
        printable(&message),
    )
}

fn is_still_denied(policy: &Policy, flow: &Flow, host: &str) -> bool {
    if let Some(repository) = repository_in(flow) {
        return policy.judge_pull(&repository, sender_in(flow).as_source()) == PullVerdict::Denied;
    }
    let denial = match attempt_in(flow).map(|attempt| policy.replay(&attempt)) {
        Some(Verdict::Deny(reason)) => Some(reason),
        Some(_) => None,
        None => host
            .parse()
            .is_ok_and(|name| !policy.knows(&name))
            .then_some(Reason::NoRule),
    };
    denial.is_some_and(|reason| !policy.overlooks(reason))
}
