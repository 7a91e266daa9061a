//! Takes a step: stores what it is about to do, makes the call, and stores the answer.

use std::sync::Arc;
use std::time::Duration;

use postern_model::{
    Actor, ChangeKind, ClusterProgress, ClusterRecord, Formation, NodeChange, NodeId, NodeProgress,
    NodeRecord, NodeState, cloud_scope,
};
use postern_planner::{Action, Answer, Basis, Event, NodeError, Step};
use tokio::time::{sleep, timeout};

use super::Reconciler;
use crate::base::error::Result;
use crate::shared::node_api::{NodeCall, NodeRef};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Talos pulls an installer inside the call, and gives up after twenty minutes.
const LONG_CALL_TIMEOUT: Duration = Duration::from_secs(25 * 60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);

impl Reconciler {
    /// Stores the first half of a step, unless the step is stale. Returns the node as it is then.
    pub(super) async fn prepare(&self, basis: &Basis, step: &Step) -> Result<Option<NodeRecord>> {
        let before = |revision: &str, cluster: &mut ClusterProgress, node: &mut NodeRecord| {
            (!step.is_stale(basis, revision, cluster, node)).then(|| step.before(cluster, node))
        };
        self.amend(step, before).await
    }

    /// The rest of a step that has a call.
    pub(super) async fn carry_out(
        &self,
        basis: &Basis,
        step: &Step,
        node: &NodeRecord,
    ) -> Result<()> {
        let is_long = matches!(step.action, Action::ApplyManifests { .. })
            || basis.progress.restore.is_some()
            || installer(&node.progress).is_some();
        let limit = if is_long {
            LONG_CALL_TIMEOUT
        } else {
            CALL_TIMEOUT
        };
        let answer = match timeout(limit, self.call(basis, &step.action, node)).await {
            Ok(answer) => answer.unwrap_or_else(|why| Answer::Lost(why.to_string())),
            Err(_) => Answer::Lost("no answer came".into()),
        };
        let has_failed = answer.trouble().is_some();
        let after = |revision: &str, cluster: &mut ClusterProgress, node: &mut NodeRecord| {
            Some(step.after(basis, revision, answer, cluster, &mut node.progress))
        };
        self.amend(step, after).await?;
        if has_failed {
            sleep(PAUSE_AFTER_FAILURE).await;
        }
        Ok(())
    }

    /// Stores what `change` makes of the records. It is given the cluster's revision, and returns `None` to store nothing.
    async fn amend(
        &self,
        step: &Step,
        change: impl FnOnce(&str, &mut ClusterProgress, &mut NodeRecord) -> Option<Option<Event>>,
    ) -> Result<Option<NodeRecord>> {
        let name = &step.node.cluster;
        let mut tx = self.coordination.write_as_leader().await?;
        let Some(old_node) = tx
            .node(&step.node.id)
            .await?
            .filter(|node| node.generation == step.node.generation)
        else {
            return Ok(None);
        };
        let cluster = tx.cluster(name).await?;
        let old_progress = tx.progress(name).await?;
        let mut progress = old_progress.clone();
        let mut node = old_node.clone();
        let Some(event) = change(&cluster.revision, &mut progress, &mut node) else {
            return Ok(None);
        };
        if progress != old_progress {
            tx.save_progress(name, &progress).await?;
        }
        if old_node.state == NodeState::Pending && node.state == NodeState::Approved {
            node.tunnel_address = Some(tx.next_tunnel_address(self.tunnel_range).await?);
        }
        if node != old_node {
            tx.save_node(&node).await?;
        }
        if let Some(Event { action, detail }) = &event {
            tx.audit(&Actor::Hub, *action, &node.id, detail);
        }
        tx.commit().await?;
        if let Some(Event { action, detail }) = event {
            tracing::info!(node = node.name, cluster = %name, "{action}: {detail}");
        }
        if progress.stop.is_some() && old_progress.stop.is_none() {
            tracing::error!(node = node.name, cluster = %name, "the rollout has stopped; `postern health {name}` says why");
        }
        Ok(Some(node))
    }

    async fn call(
        &self,
        basis: &Basis,
        action: &Action,
        node: &NodeRecord,
    ) -> Result<Answer, NodeError> {
        let Basis { cluster, progress } = basis;
        let call = match action.clone() {
            Action::Terminate { shrinks } => return self.terminate(cluster, node, shrinks).await,
            Action::Sweep => {
                return self
                    .delete_nodes_that_are_gone(NodeRef::new(cluster, node))
                    .await;
            }
            Action::Drain { via, name } | Action::DrainForChange { via, name, .. } => {
                let departed = node
                    .progress
                    .departure
                    .as_ref()
                    .map(|departure| departure.since);
                let since = departed
                    .or(node.progress.change.as_ref().map(|change| change.began_at))
                    .unwrap_or_default();
                return self
                    .call_via(cluster, &via, NodeCall::Drain { name, since })
                    .await;
            }
            Action::Uncordon { via, name } => {
                return self
                    .call_via(cluster, &via, NodeCall::Uncordon { name })
                    .await;
            }
            Action::Mark {
                via, name, marks, ..
            } => {
                let (_, old) = node.progress.marked.clone().unwrap_or_default();
                return self
                    .call_via(
                        cluster,
                        &via,
                        NodeCall::Mark {
                            name,
                            old,
                            new: marks,
                        },
                    )
                    .await;
            }
            Action::DeleteNode { via, name, uid } => {
                return self
                    .call_via(cluster, &via, NodeCall::DeleteNode { name, uid })
                    .await;
            }
            Action::Bootstrap { .. } => match &progress.restore {
                None => NodeCall::Bootstrap(None),
                Some(id) => match async {
                    self.archive
                        .open(&self.archive.series_of(cluster)?, id)
                        .await
                }
                .await
                {
                    Ok(snapshot) => NodeCall::Bootstrap(Some(snapshot)),
                    Err(cause) => {
                        let why = format!("cannot send it backup {id}: {cause:#}").into();
                        return Ok(Answer::Refused {
                            why,
                            is_invalid: false,
                        });
                    }
                },
            },
            Action::LeaveEtcd => NodeCall::LeaveEtcd,
            Action::RemoveMember { id, .. } => NodeCall::RemoveMember(id),
            Action::Reset => NodeCall::Reset,
            Action::Reboot { .. } => NodeCall::Reboot,
            Action::GrantAccess => NodeCall::GrantAccess,
            Action::ApplyManifests { .. } => {
                // What an imported cluster already has is left as its owners made it.
                let at_first =
                    || (progress.formation != Formation::Imported).then(Default::default);
                NodeCall::ApplyManifests {
                    applied: progress.manifests.clone().or_else(at_first),
                }
            }
            Action::Begin(_) | Action::Repeat | Action::Proceed { .. } => {
                return self.change(cluster, node).await;
            }
            other => return Err(failed(format_args!("the step {other:?} has no call"))),
        };
        self.node_api.call(NodeRef::new(cluster, node), call).await
    }

    /// Makes the change which the node's record names, unless that would reboot a node that must be drained first.
    async fn change(
        &self,
        cluster: &Arc<ClusterRecord>,
        node: &NodeRecord,
    ) -> Result<Answer, NodeError> {
        let call = |call| self.node_api.call(NodeRef::new(cluster, node), call);

        let drains = cluster.spec.rollout.drain > 0
            && node
                .progress
                .change
                .as_ref()
                .is_some_and(NodeChange::awaits_a_drain);
        if let Some(installer) = installer(&node.progress) {
            return if drains {
                Ok(Answer::NeedsDrain)
            } else {
                call(NodeCall::Upgrade {
                    installer: installer.into(),
                })
                .await
            };
        }
        let config = self
            .renderer
            .render(cluster.clone(), node.clone(), Vec::new())
            .await
            .map_err(failed)?
            .map_err(failed)?;
        if drains && call(NodeCall::TryConfig(config.clone())).await? == Answer::Reboots {
            return Ok(Answer::NeedsDrain);
        }
        call(NodeCall::ApplyConfig(config)).await
    }

    async fn call_via(
        &self,
        cluster: &ClusterRecord,
        via: &NodeId,
        call: NodeCall,
    ) -> Result<Answer, NodeError> {
        let via = self.fleet.read().await.map_err(failed)?.node(via).cloned();
        let via = via.ok_or_else(|| failed("the control plane is gone"))?;
        self.node_api.call(NodeRef::new(cluster, &via), call).await
    }

    async fn terminate(
        &self,
        cluster: &ClusterRecord,
        node: &NodeRecord,
        shrinks: bool,
    ) -> Result<Answer, NodeError> {
        let no_cloud = || failed("the file names no cloud");
        let (scope, instance) = cloud_scope(&cluster.spec)
            .zip(node.instance.as_ref())
            .ok_or_else(no_cloud)?;
        let cloud = self.cloud.clouds.get(scope.provider).map_err(failed)?;
        cloud
            .remove(&scope, instance, shrinks)
            .await
            .map_err(failed)?;
        Ok(Answer::Done)
    }

    async fn delete_nodes_that_are_gone(&self, via: NodeRef<'_>) -> Result<Answer, NodeError> {
        let gone: Vec<_> = self
            .fleet
            .read()
            .await
            .map_err(failed)?
            .gone_nodes(Some(&via.cluster.name))
            .cloned()
            .collect();
        let known = self.node_api.kubernetes_nodes(via).await?;
        for found in gone.iter().filter_map(|gone| known.get(&gone.name)) {
            self.node_api
                .call(
                    via,
                    NodeCall::DeleteNode {
                        name: found.name.clone(),
                        uid: found.uid.clone(),
                    },
                )
                .await?;
        }
        Ok(Answer::Done)
    }
}

/// The image that the node is being upgraded to, if it is.
fn installer(progress: &NodeProgress) -> Option<&str> {
    progress
        .change
        .as_ref()
        .filter(|change| change.kind == ChangeKind::Upgrade)?;
    progress.config.as_ref()?.installer.as_deref()
}

fn failed(cause: impl ToString) -> NodeError {
    NodeError::Failed(cause.to_string())
}
