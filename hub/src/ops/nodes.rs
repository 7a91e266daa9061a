//! Showing nodes, and deciding on them.

use postern_os::hash::fingerprint;
use postern_os::text::printable;
use postern_proto::v1::{self, Claims, DecideNodesRequest, Decision, GetNodeReply, ListNodesRequest, RelayTarget};
use tokio::io::AsyncReadExt;

use super::pick;
use crate::Core;
use crate::enrol::claim;
use crate::error::{Error, Result};
use crate::reach::in_time;
use crate::roles::UserRole;
use crate::store::{Actor, Formation, NodeRecord, State, Tx};

const LOG_LIMIT: u64 = 256 << 10;

impl Core {
    pub async fn list_nodes(
        &self,
        actor: &Actor,
        ListNodesRequest { cluster, pending, gone }: ListNodesRequest,
    ) -> Result<Vec<v1::Node>> {
        let mut tx = self.store.read().await?;
        if let Some(cluster) = &cluster {
            tx.cluster(cluster).await?;
        }
        let nodes = if gone { tx.gone_nodes(cluster.as_deref()).await? } else { tx.nodes(cluster.as_deref()).await? }
            .into_iter();
        Ok(nodes.filter(|node| !pending || node.state == State::Pending).map(|node| self.view(actor, node)).collect())
    }

    pub async fn search_nodes(&self, actor: &Actor, text: &str, skip: u32, limit: u32) -> Result<Vec<v1::Node>> {
        let nodes = self.store.read().await?.search_nodes(text, skip, limit).await?;
        Ok(nodes.into_iter().map(|node| self.view(actor, node)).collect())
    }

    pub async fn get_node(&self, actor: &Actor, wanted: &str) -> Result<GetNodeReply> {
        let mut tx = self.store.read().await?;
        let node = match tx.node(wanted).await? {
            Some(node) => node,
            None => match pick_node(&tx.nodes(None).await?, wanted) {
                Err(Error::NotFound(_)) => pick_node(&tx.gone_nodes(None).await?, wanted)?,
                other => other?,
            },
        };
        let mut stop =
            tx.progress(&node.cluster).await?.stop.filter(|stop| stop.node == node.name).map(|stop| stop.why);
        stop.iter_mut().for_each(|why| actor.redact(why));
        let launch = node.instance.as_ref().map(|instance| v1::Event {
            at: instance.launched_at,
            actor: "aws".into(),
            action: "launched".into(),
            detail: format!("from {} in {}", instance.image, instance.zone),
        });
        let events = launch.into_iter().chain(tx.events(&node.id).await?).collect();
        Ok(GetNodeReply { events, node: Some(v1::Node { stop, ..self.view(actor, node) }) })
    }

    /// The agent's, which it keeps itself.
    pub async fn node_log(&self, actor: &Actor, wanted: &str) -> Result<Vec<String>> {
        let node = pick_node(&self.store.read().await?.nodes(None).await?, wanted)?;
        let mut log = Vec::new();
        let read = async {
            in_time(self.open_relay(&node.id, RelayTarget::Log).await?.take(LOG_LIMIT).read_to_end(&mut log)).await
        };
        read.await.map_err(|why| Error::TryAgain(format!("cannot read the log of {}: {why}", node.name)))?;
        let mut lines: Vec<String> = String::from_utf8_lossy(&log).lines().map(printable).collect();
        lines.iter_mut().for_each(|line| actor.redact(line));
        Ok(lines)
    }

    /// Changes every named node, or none. To repeat a decision changes nothing.
    pub async fn decide(&self, actor: &Actor, request: &DecideNodesRequest) -> Result<Vec<v1::Node>> {
        let (DecideNodesRequest { nodes: wanted, reason: note, cluster, pool, .. }, decision) =
            (request, request.decision());
        if decision == Decision::Remove {
            let clusters = self.store.read().await?.clusters().await?;
            self.catch_up_on_groups(clusters.iter().map(|cluster| &cluster.spec).collect()).await;
        }
        let mut tx = self.store.write().await?;
        let all = tx.nodes(None).await?;
        let gone = if decision == Decision::Forget { tx.gone_nodes(None).await? } else { Vec::new() };
        // A machine that enrols again keeps its id, so a name may end with the fingerprint that was looked at.
        let pick = |wanted: &String| {
            let (name, shown) = wanted.split_once('/').unwrap_or((wanted, ""));
            let node = match pick_node(&all, name) {
                Err(Error::NotFound(_)) => pick_node(&gone, name)?,
                other => other?,
            };
            match shown.is_empty() || node.enrolment_key.is_some_and(|key| fingerprint(&key) == shown) {
                true => Ok(node),
                false => Err(Error::Conflict(format!("node {} has another key than {shown}; look again", node.name))),
            }
        };
        let mut nodes = wanted.iter().map(pick).collect::<Result<Vec<_>>>()?;
        if !pool.is_empty() {
            super::pool_of(&tx.cluster(cluster).await?.spec, pool)?;
            let is_of_it = |node: &&NodeRecord| {
                (&node.cluster, &node.pool) == (cluster, pool) && node.progress.departure.is_none()
            };
            nodes.extend(all.iter().filter(is_of_it).cloned());
        }
        nodes.sort_by(|a, b| (&a.name, &a.id).cmp(&(&b.name, &b.id)));
        nodes.dedup_by(|a, b| a.id == b.id);

        let note = claim(note).map(|note| format!(": {note}")).unwrap_or_default();
        let reason = |verb: &str| format!("{verb} by {}{note}", actor.name);
        for node in &mut nodes {
            let (name, state) = (&node.name, node.state);
            let verb = decision.as_str_name().trim_start_matches("DECISION_").to_lowercase();
            actor.require(UserRole::for_decision(decision, node), format_args!("{verb} {} {name}", node.role))?;
            let wrong = |advice: &str| Err(Error::Conflict(format!("node {name} is {state}; {advice}")));
            match (decision, state) {
                (Decision::Approve, State::Pending) => self.approve(&mut tx, node, actor, reason("approved")).await?,
                (Decision::Reject, State::Pending) => {
                    enter(&mut tx, node, State::Rejected, actor, reason("rejected")).await?
                }
                (Decision::Revoke, State::Approved | State::Configured) => {
                    enter(&mut tx, node, State::Revoked, actor, reason("revoked")).await?;
                }
                (Decision::Remove | Decision::Replace | Decision::Keep, _) => {
                    self.queue(&mut tx, node, decision, actor, reason(&format!("`nodes {verb}`"))).await?;
                }
                (Decision::Forget, _) => {
                    self.check_can_be_gone(&mut tx, node).await?;
                    tx.audit(actor, "forgotten", &node.id, &reason("forgotten")).await?;
                    tx.forget_node(node).await?;
                }
                (Decision::Approve, State::Approved | State::Configured)
                | (Decision::Reject | Decision::Revoke, State::Rejected | State::Revoked) => {}
                (Decision::Approve, _) => return wrong("`postern nodes forget` lets it enrol again, pending"),
                (Decision::Reject, _) => return wrong("`postern nodes revoke` cuts it off"),
                (Decision::Revoke, _) => return wrong("`postern nodes reject` refuses it"),
                (Decision::Unspecified, _) => return Err(Error::Invalid("the request holds no decision".into())),
            }
        }
        tx.commit().await?;
        nodes.iter().for_each(|node| tracing::info!(node = node.name, by = actor.name, ?decision, "decided"));
        Ok(nodes.into_iter().map(|node| self.view(actor, node)).collect())
    }

    pub async fn approve(&self, tx: &mut Tx, node: &mut NodeRecord, actor: &Actor, reason: String) -> Result<()> {
        node.tunnel_address = Some(tx.free_tunnel_address(self.tunnel_range).await?);
        let mut progress = tx.progress(&node.cluster).await?;
        if let Some(filled) = progress.vacancies.iter().position(|vacancy| vacancy.pool == node.pool) {
            progress.vacancies.remove(filled);
            tx.save_progress(&node.cluster, &progress).await?;
        }
        enter(tx, node, State::Approved, actor, reason).await
    }

    /// To forget the node that was asked to start etcd is to say that it is gone, and another will be asked.
    async fn check_can_be_gone(&self, tx: &mut Tx, node: &NodeRecord) -> Result<()> {
        let was_asked = matches!(tx.progress(&node.cluster).await?.formation, Formation::Chosen(it) if it.was_asked && it.node_id == node.id);
        match was_asked && node.state != State::Pending && self.presence.agents.get(&node.id).is_some() {
            true => Err(Error::Conflict(format!(
                "node {} may be starting etcd, and a second node would start a second cluster; turn it off for good first",
                node.name
            ))),
            false => Ok(()),
        }
    }

    pub(super) fn view(&self, actor: &Actor, node: NodeRecord) -> v1::Node {
        let (agent, tunnel_up) = (self.presence.agents.get(&node.id), self.presence.has_tunnel(&node.id));
        let mut status = agent.as_ref().and_then(|agent| agent.status.clone());
        status.iter_mut().for_each(|line| actor.redact(line));
        let (state, progress) = (node.shown_state(), &node.progress);
        let in_line = progress.removal.as_ref().map(|(_, why)| format!("it is in line to leave: {why}"));
        let reason = progress.departure.as_ref().map(|it| it.why.clone()).or(in_line).unwrap_or(node.reason);
        v1::Node {
            connected: if node.enrolment_key.is_some() { agent.is_some() } else { tunnel_up },
            id: node.id,
            name: node.name,
            cluster: node.cluster,
            pool: node.pool,
            role: node.role.to_string(),
            state,
            reason,
            tunnel_address: node.tunnel_address.map(|address| address.to_string()),
            tunnel_up: tunnel_up && node.state.is_admitted(),
            fingerprint: node.enrolment_key.map(|key| fingerprint(&key)),
            address: node.address.map(|address| address.to_string()),
            instance: node.instance.map(|instance| v1::Instance {
                id: instance.id,
                account: instance.account,
                zone: instance.zone,
                group: instance.group,
                image: instance.image,
                private_address: instance.private_address.to_string(),
                launched_at: instance.launched_at,
            }),
            claims: Some(Claims { hostname: node.hostname, agent_version: node.agent_version, status }),
            alert: node.alert,
            created_at: node.created_at,
            stop: None,
        }
    }
}

pub fn pick_node(nodes: &[NodeRecord], wanted: &str) -> Result<NodeRecord> {
    pick(nodes, "node", wanted, |node| [node.id.as_str(), &node.name].into_iter().chain(node.instance_id()).collect())
        .cloned()
}

async fn enter(tx: &mut Tx, node: &mut NodeRecord, state: State, actor: &Actor, reason: String) -> Result<()> {
    tx.audit(actor, &state.to_string(), &node.id, &reason).await?;
    (node.state, node.reason) = (state, reason);
    tx.save_node(node).await
}
