//! Takes a step: stores what it is about to do, makes the call, and stores the answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use postern_talos::yaml;
use postern_talos_api::client;
use secrecy::ExposeSecret;
use tonic::Code;

use super::step::{Action, Answer, Event, Step};
use crate::enrol::claim;
use crate::error::Result;
use crate::keys::hash;
use crate::store::{Actor, ChangeKind, ClusterProgress, ClusterRecord, Formation, NodeProgress, NodeRecord, State};
use crate::{Core, cloud, kube};

const ACCESS: &str = include_str!("access.yaml");
const CALL_PATIENCE: Duration = Duration::from_secs(60);
/// Talos pulls an installer inside the call, and gives up after twenty minutes.
const LONG_CALL_PATIENCE: Duration = Duration::from_secs(25 * 60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// What a plan rested on.
pub struct Basis {
    pub cluster: Arc<ClusterRecord>,
    pub progress: ClusterProgress,
}

impl Core {
    /// Stores the first half of a step, unless the records have moved since it was planned. Returns the node as it is then.
    pub(super) async fn prepare(&self, basis: &Basis, step: &Step) -> Result<Option<NodeRecord>> {
        self.amend(step, |revision, cluster, node| {
            let is_same = revision == basis.cluster.revision
                && (&cluster.formation, &cluster.stop) == (&basis.progress.formation, &basis.progress.stop)
                && (step.state() != Some(State::Approved) || cluster.vacancies == basis.progress.vacancies)
                && (node.state, &node.progress) == (step.node.state, &step.node.progress);
            is_same.then(|| step.before(cluster, &mut node.progress))
        })
        .await
    }

    /// The rest of a step that has a call.
    pub(super) async fn carry_out(&self, basis: &Basis, step: &Step, node: &NodeRecord) -> Result<()> {
        let is_long = matches!(step.action, Action::ApplyManifests { .. })
            || basis.progress.restore.is_some()
            || installer(&node.progress).is_some();
        let call = tokio::time::timeout(
            if is_long { LONG_CALL_PATIENCE } else { CALL_PATIENCE },
            self.call(basis, step, node),
        );
        let answer = call.await.unwrap_or_else(|_| Err("no answer came".into())).unwrap_or_else(Answer::Lost);
        let has_failed = answer.trouble().is_some();
        self.amend(step, |revision, cluster, node| {
            let event = step.after(answer, cluster, &mut node.progress);
            cluster.manifests_are_current &= revision == basis.cluster.revision;
            Some(event)
        })
        .await?;
        if has_failed {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
        }
        Ok(())
    }

    /// `change` is given the cluster's revision, and returns nothing to have nothing stored.
    async fn amend(
        &self,
        step: &Step,
        change: impl FnOnce(&str, &mut ClusterProgress, &mut NodeRecord) -> Option<Event>,
    ) -> Result<Option<NodeRecord>> {
        let (mut tx, name) = (self.write_as_leader().await?, &step.node.cluster);
        let Some(old_node) = tx.node(&step.node.id).await?.filter(|node| node.generation == step.node.generation)
        else {
            return Ok(None);
        };
        let (cluster, old_progress) = (tx.cluster(name).await?, tx.progress(name).await?);
        let (mut progress, mut node) = (old_progress.clone(), old_node.clone());
        let Some(event) = change(&cluster.revision, &mut progress, &mut node) else { return Ok(None) };
        if progress != old_progress {
            tx.save_progress(name, &progress).await?;
        }
        if let Some((state, (_, reason))) = step.state().zip(event.clone()) {
            (node.state, node.reason) = (state, reason);
            node.wireguard_key.take_if(|_| state == State::Gone);
            node.tunnel_address =
                if state == State::Gone { None } else { Some(tx.free_tunnel_address(self.tunnel_range).await?) };
            tx.save_node(&node).await?;
        } else if node.progress != old_node.progress {
            tx.save_node_progress(&node).await?;
        }
        if let Some((action, detail)) = &event {
            tx.audit(&Actor::new("hub", None), action, &node.id, detail).await?;
        }
        tx.commit().await?;
        if let Some((action, detail)) = event {
            tracing::info!(node = node.name, cluster = name, "{action}: {detail}");
        }
        if progress.stop.is_some() && old_progress.stop.is_none() {
            tracing::error!(
                node = node.name,
                cluster = name,
                "the rollout has stopped; `postern health {name}` says why"
            );
        }
        Ok(Some(node))
    }

    async fn call(&self, basis: &Basis, step: &Step, node: &NodeRecord) -> Result<Answer, String> {
        if let Some(answer) = self.call_about(&basis.cluster, &step.action, node).await? {
            return Ok(answer);
        }
        let reach = self.reach(&basis.cluster, node);
        let (talos, _) = reach.talos().await?;
        let outcome = match (&step.action, installer(&node.progress)) {
            (Action::Bootstrap { .. }, _) => {
                if let Some(id) = &basis.progress.restore
                    && let Err(cause) = self.send_backup(&basis.cluster, id, &talos).await
                {
                    return Ok(Answer::Refused {
                        why: format!("cannot send it backup {id}: {cause:#}"),
                        is_invalid: false,
                    });
                }
                talos.bootstrap(basis.progress.restore.is_some()).await.map(|()| Answer::Done)
            }
            (Action::LeaveEtcd, _) => talos.leave_etcd().await.map(|()| Answer::Done),
            (Action::RemoveMember { id, .. }, _) => talos.remove_etcd_member(*id).await.map(|()| Answer::Done),
            (Action::Reset, _) => talos.reset().await.map(|()| Answer::Done),
            (Action::Reboot { .. }, _) => talos.reboot().await.map(|()| Answer::Reboots),
            (Action::GrantAccess, _) => {
                let kube = reach.kubernetes().await?;
                for (_, object) in kube::objects(ACCESS)? {
                    kube.apply(&object).await.map_err(|cause| format!("cannot bind users' roles: {cause}"))?;
                }
                return Ok(Answer::Done);
            }
            (Action::ApplyManifests { .. }, _) => return self.apply_manifests(basis, node, &talos).await,
            (_, Some(image)) => talos.upgrade(image).await.map(|()| Answer::Reboots),
            (_, None) => {
                let config =
                    self.render(node.clone(), basis.cluster.clone()).await.map_err(|cause| cause.to_string())??;
                talos
                    .apply(config.expose_secret())
                    .await
                    .map(|reboots| if reboots { Answer::Reboots } else { Answer::Done })
            }
        };
        Ok(outcome.unwrap_or_else(|error| match error {
            client::Error::NoAnswer(_) => Answer::Lost(error.to_string()),
            client::Error::Refused { code: Code::AlreadyExists, .. }
                if matches!(step.action, Action::Bootstrap { .. }) =>
            {
                Answer::Done
            }
            client::Error::Refused { code, message } => {
                // A config is checked whole before any of it is taken, so to ask again cannot help.
                let is_invalid = code == Code::InvalidArgument || installer(&node.progress).is_none();
                Answer::Refused { why: claim(&message).unwrap_or_default(), is_invalid }
            }
        }))
    }

    /// The calls that go to Kubernetes or to AWS, and so need no answer from the node. `None` for any other.
    async fn call_about(
        &self,
        cluster: &ClusterRecord,
        action: &Action,
        node: &NodeRecord,
    ) -> Result<Option<Answer>, String> {
        let kube = async |via: &str| {
            let record = async { self.store.read().await?.node(via).await }.await.map_err(|cause| cause.to_string())?;
            self.reach(cluster, &record.ok_or("the control plane is gone")?).kubernetes().await
        };
        let in_words = |cause: kube::Error| claim(&cause.to_string()).unwrap_or_default();
        match action {
            Action::Drain { via, name } => {
                if let Some(why) = kube(via).await?.drain(name).await.map_err(in_words)? {
                    return Ok(Some(Answer::Refused { why: claim(&why).unwrap_or_default(), is_invalid: false }));
                }
            }
            Action::DeleteNode { via, name, uid } => kube(via).await?.delete_node(name, uid).await.map_err(in_words)?,
            Action::Sweep => {
                let gone = async { self.store.read().await?.gone_nodes(Some(&node.cluster)).await }.await;
                let kube = kube(&node.id).await?;
                let known = kube.nodes().await.map_err(in_words)?;
                for found in gone.map_err(|cause| cause.to_string())?.iter().filter_map(|gone| known.get(&gone.name)) {
                    kube.delete_node(&found.name, &found.uid).await.map_err(in_words)?;
                }
            }
            Action::Terminate { shrinks } => {
                let (access, id) =
                    cloud::access(&cluster.spec).zip(node.instance_id()).ok_or("the file has no `aws` section")?;
                async { self.aws.groups(&access).await?.terminate(id, *shrinks).await }
                    .await
                    .map_err(|cause| cause.to_string())?;
            }
            _ => return Ok(None),
        }
        Ok(Some(Answer::Done))
    }

    /// Talos creates the objects of its manifests and never updates them, so the hub applies each that has changed.
    async fn apply_manifests(
        &self,
        basis: &Basis,
        node: &NodeRecord,
        talos: &client::Client,
    ) -> Result<Answer, String> {
        let manifests = talos.manifests().await.map_err(|cause| format!("cannot list its manifests: {cause}"))?;
        let kube = self.reach(&basis.cluster, node).kubernetes().await?;
        let (mut applied, mut trouble) = (BTreeMap::new(), None);
        for (id, manifest) in manifests {
            // One that is refused holds up no other: a later one may be what it needs.
            for (title, object) in kube::objects(&manifest)? {
                let (key, hash) = (format!("{id}: {title}"), hash(&yaml::emit(std::slice::from_ref(&object))));
                let is_as_wanted = match &basis.progress.manifests {
                    Some(known) => known.get(&key) == Some(&hash),
                    // What an imported cluster already has is left as its owners made it.
                    None => basis.progress.formation == Formation::Imported,
                };
                match if is_as_wanted { Ok(()) } else { kube.apply(&object).await } {
                    Ok(()) => drop(applied.insert(key, hash)),
                    Err(kube::Error::NoAnswer(why)) => return Err(why),
                    Err(why) => trouble = trouble.or(claim(&format!("{key}: Kubernetes refused the object: {why}"))),
                }
            }
        }
        Ok(Answer::Manifests(applied, trouble))
    }
}

/// The image that the node is being upgraded to, if it is.
fn installer(progress: &NodeProgress) -> Option<&str> {
    progress.change.as_ref().filter(|change| change.kind == ChangeKind::Upgrade)?;
    progress.setup.as_ref()?.installer.as_deref()
}
