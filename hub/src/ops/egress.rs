//! The flow log put to use: reading it, suggesting rules from it, and trying a new policy on it.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;
use postern_cluster::Cluster;
use postern_os::clock::now;
use postern_os::text::time;
use postern_policy::{
    Attempt, Egress, MAX_RULES, Mode, Policy, Protocol, Reason, Rule, Target, Verdict, explain, suggest,
};
use postern_proto::v1::{AllowForAWhileRequest, Flow, ListFlowsRequest, SuggestRulesReply, TemporaryRule};

use super::fit;
use super::nodes::pick_node;
use crate::Core;
use crate::error::{Error, Result};
use crate::roles::UserRole;
use crate::store::{Actor, ClusterRecord, FlowFilter, Tx};

const RECENT_SECONDS: u64 = 86_400;
/// Of one node, to explain why it is stuck.
const LATEST_DENIALS: u32 = 100;
const LONGEST_TEMPORARY_SECONDS: u64 = 30 * 86_400;

impl Core {
    pub async fn flow_filter(&self, request: &ListFlowsRequest) -> Result<FlowFilter> {
        let mut tx = self.store.read().await?;
        if let Some(cluster) = &request.cluster {
            tx.cluster(cluster).await?;
        }
        let mut node_id = None;
        if let Some(wanted) = &request.node {
            node_id = Some(pick_node(&tx.nodes(request.cluster.as_deref()).await?, wanted)?.id);
        }
        let (cluster, verdict) = (request.cluster.clone(), request.denied.then_some("denied"));
        Ok(FlowFilter { cluster, node_id, verdict, since: ago(request.since_seconds) })
    }

    pub async fn policy(&self, cluster: &str) -> Result<String> {
        Ok(serde_json::to_string(&self.egress_in_force(cluster).await?).map_err(anyhow::Error::from)?)
    }

    pub async fn policy_in_force(&self, cluster: &str) -> Result<Policy> {
        Ok(Policy::new(self.egress_in_force(cluster).await?, now()))
    }

    /// With what the gateways add of their own, so that its verdicts are theirs.
    async fn egress_in_force(&self, cluster: &str) -> Result<Egress> {
        let mut tx = self.store.read().await?;
        let mut egress = egress(&tx.cluster(cluster).await?.spec, &tx.temporary_rules(cluster).await?);
        egress.off_limits.push(self.tunnel_range);
        egress.off_limits.extend(self.gateway_addresses(&mut tx).await?.into_iter().map(Ipv4Net::from));
        egress.off_limits.extend(tx.clusters().await?.iter().flat_map(|other| &other.spec.network.nodes));
        Ok(egress)
    }

    pub async fn suggest_rules(&self, cluster: &str, since_seconds: u64) -> Result<SuggestRulesReply> {
        let record = self.store.read().await?.cluster(cluster).await?;
        let (mut connections, mut look_ups) = (BTreeSet::new(), BTreeSet::new());
        let mut unnamed = 0;
        // What a temporary rule let through needs a lasting one too, so allowed flows are read as well.
        self.each_flow(cluster, since_seconds, |flow| {
            let is_hopeless = flow.code.as_deref() == Some(Reason::Forbidden.code());
            let carried_nothing = flow.verdict == "allowed" && flow.rule.is_none();
            match flow.protocol.as_str() {
                _ if is_hopeless || carried_nothing => {}
                _ if flow.code.as_deref() == Some(Flow::TOO_MANY_KINDS) => unnamed += flow.count,
                "dns" if flow.address.is_none() => look_ups.extend(flow.host.and_then(|host| host.parse().ok())),
                _ => connections.extend(attempt(&flow)),
            }
        })
        .await?;
        let suggestion =
            suggest(&Policy::new(record.spec.policy(), now()), record.spec.preset_context(), &connections, &look_ups);
        let mut remarks = suggestion.remarks;
        if unnamed > 0 {
            remarks
                .push(format!("Left out: {unnamed} denials with no name, past a node's limit on kinds in a minute."));
        }
        Ok(SuggestRulesReply {
            remarks,
            presets: suggestion.presets,
            rules: suggestion.rules.iter().map(Rule::to_yaml).collect(),
        })
    }

    /// What passed lately, would pass under `old`, and would not under `new`.
    pub(super) async fn broken_flows(&self, mut tx: Tx, old: Option<&Cluster>, new: &Cluster) -> Result<Vec<Flow>> {
        let Some(old) = old.filter(|_| new.egress.mode != Mode::Bypass) else { return Ok(Vec::new()) };
        let temporary = tx.temporary_rules(&new.name).await?;
        drop(tx);
        let [old_policy, new_policy] = [old, new].map(|spec| Policy::new(egress(spec, &temporary), now()));
        let denial = |policy: &Policy, attempt: &Attempt| match policy.replay(attempt) {
            Verdict::Deny(reason) if !policy.overlooks(reason) && !policy.is_direct(attempt) => Some(reason),
            _ => None,
        };

        let mut broken: BTreeMap<Attempt, Flow> = BTreeMap::new();
        self.each_flow(&new.name, RECENT_SECONDS, |flow| {
            let passed = flow.protocol != "dns" && (flow.rule.is_some() || flow.observed);
            let Some(attempt) = attempt(&flow).filter(|a| passed && denial(&old_policy, a).is_none()) else { return };
            let Some(reason) = denial(&new_policy, &attempt) else { return };
            let kind = Attempt { address: attempt.address.filter(|_| attempt.host.is_none()), ..attempt };
            let count = broken.get(&kind).map_or(0, |earlier| earlier.count) + flow.count;
            let (verdict, code, reason) = ("denied".into(), Some(reason.code().into()), reason.to_string());
            broken.insert(kind, Flow { count, verdict, code, reason, observed: false, ..flow });
        })
        .await?;
        Ok(broken.into_values().collect())
    }

    /// For each node, the hosts that it was denied lately and would be denied again, latest first.
    pub async fn still_denied(&self, cluster: &ClusterRecord, node_ids: &[&str]) -> Result<Vec<Vec<String>>> {
        let temporary = self.store.read().await?.temporary_rules(&cluster.spec.name).await?;
        let (policy, mut all) =
            (std::sync::LazyLock::new(|| Policy::new(egress(&cluster.spec, &temporary), now())), Vec::new());
        for id in node_ids {
            let (node_id, since) = (Some((*id).into()), ago(RECENT_SECONDS));
            let denials = FlowFilter { cluster: None, node_id, verdict: Some("denied"), since };
            let flows = self.flows.latest(&denials, LATEST_DENIALS).await?;
            let mut hosts = Vec::new();
            for flow in &flows {
                let Some(host) = flow.host.as_ref().filter(|host| !hosts.contains(*host)) else { continue };
                let denial = match attempt(flow).map(|attempt| policy.replay(&attempt)) {
                    Some(Verdict::Deny(reason)) => Some(reason),
                    Some(_) => None,
                    None => host.parse().is_ok_and(|name| !policy.knows(&name)).then_some(Reason::NoRule),
                };
                hosts.extend(denial.filter(|reason| !policy.overlooks(*reason)).map(|_| host.clone()));
            }
            all.push(hosts);
        }
        Ok(all)
    }

    pub async fn allow_for_a_while(&self, actor: &Actor, request: AllowForAWhileRequest) -> Result<TemporaryRule> {
        let AllowForAWhileRequest { cluster, destination, protocol, seconds } = request;
        let invalid = |cause: &dyn std::fmt::Display| Error::Invalid(format!("cannot allow {destination:?}: {cause}"));
        let protocol = protocol.map(|text| text.parse::<Protocol>()).transpose().map_err(|cause| invalid(&cause))?;
        let rule = Rule::for_destination(&destination, protocol).map_err(|cause| invalid(&cause))?;
        if matches!(&rule.target, Target::Host(pattern) if pattern.public_suffix().is_some()) {
            return Err(invalid(&"anyone can get a name that matches; only a cluster file can allow that"));
        }
        actor.require(UserRole::for_temporary_rule(&rule), "allow more than one host by its name")?;
        if seconds > LONGEST_TEMPORARY_SECONDS {
            return Err(invalid(&"a temporary rule lasts 30 days at most; put a lasting one in the cluster file"));
        }
        let mut tx = self.store.write().await?;
        let (record, temporary) = (tx.cluster(&cluster).await?, tx.temporary_rules(&cluster).await?);
        let lasting = record.spec.egress.allow.len();
        if seconds > 0 {
            let gateways = self.gateway_addresses(&mut tx).await?;
            fit::check_rule(&rule, &record.spec, &gateways).map_err(|why| invalid(&why))?;
        }
        match temporary.iter().any(|known| known.to_yaml() == rule.to_yaml()) {
            false if seconds == 0 => {
                return Err(Error::NotFound(format!("cluster {cluster} has no temporary rule {rule}")));
            }
            false if lasting + temporary.len() >= MAX_RULES => {
                return Err(Error::OverLimit(format!("cluster {cluster} is at the limit of 50,000 rules")));
            }
            _ => {}
        }
        let expires_at = now() + seconds as i64;
        tx.save_temporary_rule(&cluster, &rule, expires_at).await?;
        tx.audit(actor, "allowed for a while", &cluster, &format!("{rule} for {seconds} s")).await?;
        tx.commit().await.map(|()| TemporaryRule { rule: rule.to_yaml(), expires_at })
    }

    async fn each_flow(&self, cluster: &str, since_seconds: u64, mut each: impl FnMut(Flow)) -> Result<()> {
        let filter = FlowFilter { cluster: Some(cluster.into()), since: ago(since_seconds), ..FlowFilter::default() };
        let mut cursor = self.flows.cursor(filter, None).await?;
        while let Some(page) = cursor.next_page().await? {
            page.into_iter().for_each(&mut each);
        }
        Ok(())
    }
}

pub fn policy_json(spec: &Cluster, temporary: &[Rule]) -> Result<String> {
    Ok(serde_json::to_string(&egress(spec, temporary)).map_err(anyhow::Error::from)?)
}

fn egress(spec: &Cluster, temporary: &[Rule]) -> Egress {
    let mut egress = spec.policy();
    egress.rules.extend_from_slice(temporary);
    egress
}

fn ago(seconds: u64) -> i64 {
    now().saturating_sub_unsigned(seconds)
}

/// The rule that would allow what `flow` was denied, unless none can, one does by now, or it needs a warning.
pub fn rule_for(policy: &Policy, flow: &Flow) -> Option<String> {
    let attempt = attempt(flow).or_else(|| Attempt::parse(flow.host.as_ref()?, None).ok());
    let is_hopeless = flow.code.as_deref() == Some(Reason::Forbidden.code());
    let explanation = explain(policy, &attempt.filter(|_| !is_hopeless)?, time);
    explanation.suggestion.filter(|_| explanation.remark.is_none())
}

fn attempt(flow: &Flow) -> Option<Attempt> {
    let port = flow.port.map_or(if flow.protocol == "dns" { 443 } else { 0 }, |port| port as u16);
    let protocol = match flow.protocol.as_str() {
        // An answer that was removed, or a connection that sent nothing: on this port, TLS is the narrower guess.
        "dns" => Protocol::Tls,
        "tcp"
            if port == 443
                && flow.bytes_sent == 0
                && !flow.observed
                && flow.code.as_deref() == Some(Reason::NoRule.code()) =>
        {
            Protocol::Tls
        }
        other => other.parse().ok()?,
    };
    let host = flow.host.as_ref().filter(|_| flow.resolved).and_then(|host| host.parse().ok());
    Some(Attempt { host, address: Some(flow.address.as_ref()?.parse().ok()?), port, protocol })
}
