//! Reads the flow log, suggests rules from it, and adds temporary rules.

mod temporary;

use std::collections::{BTreeSet, HashMap};

use std::sync::Arc;

use futures_util::Stream;
use postern_model::{Actor, ClusterName, NodeId, NodeRecord, Permission, Timestamp};
use postern_os::clock::Clock;
use postern_os::text::time;
use postern_policy::{
    Attempt, Policy, Reason, Suggestion, explain, explain_pull, suggest, suggest_images,
};
use postern_proto::Flow;
use postern_store::{FlowFilter, FlowStore, Store};

use crate::base::error::Result;

use crate::shared::fleet::Fleet;
use crate::shared::outbox;
use crate::shared::pick::pick_node;
use crate::shared::policies::{Policies, attempt_in, repository_in, sender_in};

pub struct Egress {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub flows: Arc<FlowStore>,
    pub policies: Arc<Policies>,
    pub clock: Arc<dyn Clock>,
}

pub struct FlowQuery {
    pub cluster: Option<ClusterName>,
    pub node: Option<String>,
    pub since_seconds: u64,
    /// It takes the place of `since_seconds`.
    pub since: Option<Timestamp>,
    /// Its cluster, node and start are set from the fields above.
    pub filter: FlowFilter,
    /// Of the records that are already there, only this many of the latest.
    pub last: Option<u32>,
    /// Whether to go on with each record as it comes.
    pub follow: bool,
}

impl Egress {
    /// The log itself, for the console's lists and charts of `cluster`.
    pub fn flow_log(&self, actor: &Actor, cluster: &ClusterName) -> Result<&FlowStore> {
        actor.require_in(Permission::Read, cluster)?;
        Ok(&self.flows)
    }

    /// The bytes of the last day, by the start of each bar of the chart.
    pub async fn traffic(&self, actor: &Actor) -> Result<HashMap<Timestamp, i64>> {
        actor.require_somewhere(Permission::Read)?;
        Ok(self.flows.traffic(|cluster| actor.sees(cluster)).await?)
    }

    /// Pages of records, oldest first. Only one page is in memory at a time.
    pub async fn flows(
        &self,
        actor: &Actor,
        query: FlowQuery,
    ) -> Result<impl Stream<Item = Result<Vec<Flow>>> + use<>> {
        actor.require_somewhere(Permission::Read)?;
        let FlowQuery {
            cluster,
            node,
            since_seconds,
            since,
            filter,
            last,
            follow,
        } = query;
        if let Some(name) = &cluster {
            actor.require_in(Permission::Read, name)?;
            self.fleet.read().await?.cluster(name)?;
        }
        let node_id = match node {
            Some(wanted) => Some(self.find_node(actor, cluster.as_ref(), &wanted).await?),
            None => None,
        };
        let filter = FlowFilter {
            cluster,
            only_clusters: actor.only_clusters(),
            node_id,
            since: since.unwrap_or(self.ago(since_seconds)),
            ..filter
        };
        let flows = self.flows.clone();
        Ok(outbox::stream(move |pages| async move {
            let mut cursor = flows.cursor(filter, last).await?;
            loop {
                match cursor.next_page().await? {
                    // Each record on the page was replaced while it was read, and comes again later.
                    Some(page) if page.is_empty() => {}
                    Some(page) => pages.send(page).await,
                    None if follow => cursor.wait_for_more().await,
                    None => return Ok(()),
                }
            }
        }))
    }

    /// The policy as the gateways apply it.
    pub async fn policy(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
    ) -> Result<postern_policy::Egress> {
        actor.require_in(Permission::Read, cluster)?;
        self.policies.in_force(actor, cluster).await
    }

    pub async fn suggest_rules(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
        since_seconds: u64,
    ) -> Result<Suggestion> {
        actor.require_in(Permission::Read, cluster)?;
        let record = self.fleet.read().await?.cluster(cluster)?.record.clone();
        let mut connections = BTreeSet::new();
        let mut look_ups = BTreeSet::new();
        let mut pulls = BTreeSet::new();
        let mut unnamed = 0;
        // What a temporary rule let through needs a lasting one too, so allowed flows are read as well.
        let note = |flow: Flow| {
            let carried_nothing = flow.verdict == "allowed" && flow.rule.is_none();
            if is_hopeless(&flow) || carried_nothing {
                return;
            }
            if flow.code.as_deref() == Some(Flow::TOO_MANY_KINDS) {
                unnamed += flow.count;
            } else if let Some(repository) = repository_in(&flow) {
                pulls.insert((repository, sender_in(&flow)));
            } else if flow.protocol == "dns" && flow.address.is_none() {
                look_ups.extend(flow.host.and_then(|host| host.parse().ok()));
            } else {
                connections.extend(attempt_in(&flow));
            }
        };
        self.flows
            .each_kind(cluster, self.ago(since_seconds), note)
            .await?;
        let policy = Policy::new(record.spec.policy(), self.clock.now().0);
        let mut suggestion = suggest(
            &policy,
            record.spec.preset_context(),
            &connections,
            &look_ups,
        );
        suggestion.images = suggest_images(&policy, &pulls);
        if unnamed > 0 {
            let remark = format!(
                "Left out: {unnamed} denials with no name, past a node's limit on kinds in a minute."
            );
            suggestion.remarks.push(remark);
        }
        Ok(suggestion)
    }

    /// A node's records outlive it, so this also finds one that has left or was forgotten.
    async fn find_node(
        &self,
        actor: &Actor,
        cluster: Option<&ClusterName>,
        wanted: &str,
    ) -> Result<NodeId> {
        let forgotten = self
            .store
            .read()
            .await?
            .forgotten_node(wanted, actor)
            .await?;
        let fleet = self.fleet.read().await?;
        let is_named = |node: &&Arc<NodeRecord>| node.name == wanted || node.id.as_str() == wanted;
        let is_seen = |node: &&Arc<NodeRecord>| actor.sees(&node.cluster);
        let present = fleet.nodes(cluster).filter(is_seen);
        let former = fleet
            .gone_nodes(cluster)
            .filter(is_seen)
            .find(is_named)
            .map(|node| node.id.clone())
            .or(forgotten);
        match former {
            Some(id) if !present.clone().any(|node| is_named(&node)) => Ok(id),
            _ => Ok(pick_node(present, wanted)?.id.clone()),
        }
    }

    fn ago(&self, seconds: u64) -> Timestamp {
        self.clock.now() - seconds.try_into().unwrap_or(i64::MAX)
    }
}

/// What would let a denied flow pass.
pub enum Remedy {
    /// `guesses_port` is set for a look-up, which does not show the port that was meant.
    Rule {
        yaml: String,
        guesses_port: bool,
    },
    /// An entry of `egress.images`.
    Image(String),
    AllowedNow,
    /// No rule can, or none should without a warning.
    None,
}

pub fn remedy_for(policy: &Policy, flow: &Flow) -> Remedy {
    if flow.protocol == "image" {
        let lacked_a_rule = flow.code.as_deref() == Some(Reason::NoRule.code());
        let explain = |it| explain_pull(policy, &it, sender_in(flow).as_source()).suggestion;
        return match repository_in(flow).filter(|_| lacked_a_rule).map(explain) {
            Some(suggestion) => suggestion.map_or(Remedy::AllowedNow, Remedy::Image),
            None => Remedy::None,
        };
    }
    let attempt = attempt_in(flow).or_else(|| Attempt::parse(flow.host.as_ref()?, None).ok());
    let Some(attempt) = attempt.filter(|_| !is_hopeless(flow)) else {
        return Remedy::None;
    };
    let explanation = explain(policy, &attempt, time);
    let resolves_now =
        flow.address.is_none() && attempt.host.is_some_and(|name| policy.knows(&name));
    // Under a rule that allows the name, what was denied is something else, such as another name in the ClientHello.
    let lacked_a_rule = [Reason::NoRule, Reason::Private, Reason::OtherSource]
        .iter()
        .any(|reason| flow.code.as_deref() == Some(reason.code()));
    match explanation
        .suggestion
        .filter(|_| explanation.remark.is_none())
    {
        _ if resolves_now
            || (explanation.verdict == "allowed" && !explanation.observed && lacked_a_rule) =>
        {
            Remedy::AllowedNow
        }
        Some(yaml) => Remedy::Rule {
            yaml,
            guesses_port: flow.port.is_none() && flow.protocol == "dns",
        },
        None => Remedy::None,
    }
}

fn is_hopeless(flow: &Flow) -> bool {
    flow.code.as_deref() == Some(Reason::Forbidden.code())
}
