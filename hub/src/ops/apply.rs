//! Making or changing a cluster from its file.

use std::sync::Arc;

use postern_cluster::{Cluster, Included};
use postern_os::clock::now;
use postern_os::text::printable;
use postern_proto::v1::{ApplyClusterReply, ApplyClusterRequest};
use postern_talos::Secrets;
use postern_talos::config::Shape;
use secrecy::ExposeSecret;

use super::fit;
use crate::error::{Error, Result};
use crate::keys::new_id;
use crate::reconcile::Goal;
use crate::store::{Actor, ClusterRecord, Derived, Formation, Tx, place};
use crate::{Core, blocking};

impl Core {
    pub async fn apply(&self, actor: &Actor, mut request: ApplyClusterRequest) -> Result<ApplyClusterReply> {
        // What takes a while is done before the transaction.
        let (dry_run, is_new, given) = (request.dry_run, request.new, read_secrets(&mut request)?);
        let (file, spec) = blocking(move || read(request)).await??;
        let old = self.store.read().await?.find_cluster(&spec.name).await?;
        let formation = self.formation(&spec, old.as_deref(), given.as_ref(), is_new)?;
        let sealed_secrets = match old.as_ref().and_then(|old| old.sealed_secrets.clone()) {
            None if spec.talos.is_some() && !dry_run => Some(self.seal_secrets(&spec.name, given).await?),
            kept => kept,
        };
        let shape =
            old.as_ref().and_then(|old| old.shape).or(spec.talos.as_ref().map(|talos| Shape::of(&talos.version)));
        let new = ClusterRecord {
            spec,
            revision: new_id(),
            file,
            shape,
            sealed_secrets,
            updated_at: now(),
            hubs: old.as_ref().map(|old| old.hubs.clone()).unwrap_or_default(),
            derived: Derived::default(),
        };
        let before = old.clone();
        let (new, mut reply) = blocking(move || compare(before.as_deref(), &new).map(|reply| (new, reply))).await??;

        let (mut tx, name) =
            (if dry_run { self.store.read().await? } else { self.store.write().await? }, &new.spec.name);
        let revision = |cluster: &Option<Arc<ClusterRecord>>| cluster.as_ref().map(|cluster| cluster.revision.clone());
        if revision(&tx.find_cluster(name).await?) != revision(&old) {
            return Err(Error::TryAgain(format!("cluster {name} was changed while this was applied; apply it again")));
        }
        let (old_spec, nodes) = (old.as_ref().map(|old| &old.spec), tx.nodes(Some(name)).await?);
        fit::check_on_hub(&new.spec, self.tunnel_range, &tx.clusters().await?)?;
        let gateways = self.gateway_addresses(&mut tx).await?;
        for rule in &new.spec.egress.allow {
            let refusal = |why: String| Error::Conflict(format!("the rule {rule} can never work: {why}"));
            fit::check_rule(rule, &new.spec, &gateways).map_err(refusal)?;
        }
        let made = tx.infra(name).await?.applied;
        fit::check_on_infra(old_spec.filter(|_| made.is_some()), &new.spec, &nodes).map_err(Error::Conflict)?;
        let variables = new.spec.infra.as_ref().map(|_| self.infra_variables(&new.spec)).transpose()?;
        reply.infra_is_due = variables.is_some() && variables != made.map(|made| made.variables);
        reply.warnings.extend(fit::check_on_nodes(old_spec, &new, &nodes).map_err(Error::Conflict)?);
        if !nodes.is_empty() && reply.config_changes.iter().any(|line| line.contains(": cluster.etcd.")) {
            reply
                .warnings
                .push("Talos reads `cluster.etcd` only at boot; reboot the control planes one at a time".into());
        }
        let goal = Goal::new(&new, &nodes);
        reply.nodes_to_change = nodes.iter().filter_map(|node| goal.as_ref()?.next_change(node)).count() as u32;
        if formation == Some(Formation::Imported) {
            reply.changes.push("+ secrets: imported; the cluster already runs, and is never bootstrapped".into());
        }
        if dry_run {
            reply.broken_flows = self.broken_flows(tx, old_spec, &new.spec).await?;
            return Ok(reply);
        }

        if old.as_ref().is_none_or(|old| old.file != new.file || old.spec != new.spec) {
            self.revoke_tokens_of_changed_pools(&mut tx, actor, old_spec, &new.spec).await?;
            let (shown, rest) = reply.changes.split_at(reply.changes.len().min(10));
            let rest = if rest.is_empty() { String::new() } else { format!("; and {} more", rest.len()) };
            tx.audit(actor, "cluster applied", name, &(shown.join("; ") + &rest)).await?;
            tx.save_cluster(&new).await?;
        }
        reply.warnings.extend(set_going(&mut tx, actor, name, formation, is_new).await?);
        tx.commit().await.map(|()| reply)
    }

    /// How a cluster that gets its secrets now starts out.
    fn formation(
        &self,
        spec: &Cluster,
        old: Option<&ClusterRecord>,
        given: Option<&Secrets>,
        is_new: bool,
    ) -> Result<Option<Formation>> {
        let name = &spec.name;
        match (old.filter(|old| old.sealed_secrets.is_some()), given) {
            (_, Some(_)) if spec.talos.is_none() => {
                Err(Error::Invalid(format!("cluster {name} has no Talos pool, and takes no secrets")))
            }
            (Some(old), Some(given)) if self.secrets_of(old)? != *given => {
                Err(Error::Conflict(format!("cluster {name} already has other secrets, and they cannot be replaced")))
            }
            (Some(_), _) => Ok(None),
            (None, Some(_)) if !is_new => Ok(Some(Formation::Imported)),
            (None, _) => Ok(Some(Formation::Unformed)),
        }
    }

    async fn seal_secrets(&self, cluster: &str, given: Option<Secrets>) -> Result<String> {
        let secrets = blocking(|| given.map_or_else(Secrets::generate, Ok)).await?.map_err(anyhow::Error::from)?;
        Ok(self.keys.sealer.seal(&place(cluster, "secrets"), secrets.to_yaml().expose_secret().as_bytes())?)
    }
}

/// Has the reconciler look at everything again. Returns what the operator should hear of that.
async fn set_going(
    tx: &mut Tx,
    actor: &Actor,
    name: &str,
    formation: Option<Formation>,
    is_new: bool,
) -> Result<Option<String>> {
    let mut progress = tx.progress(name).await?;
    (progress.access_is_granted, progress.manifests_are_current) = (false, false);
    progress.refused_since = None;
    let mut note = None;
    match formation {
        Some(formation) => progress.formation = formation,
        // A script may pass the flag each time, so it never makes a second cluster of one that might be running.
        None if is_new && progress.formation == Formation::Imported => {
            note =
                Some(format!("--new is too late: {name} was imported as running; to start it anew, delete it first"));
        }
        None => {}
    }
    if let Some(stop) = progress.stop.take() {
        progress.resumed_at = now();
        tx.audit(actor, "rollout resumed", name, &format!("at {}", stop.node)).await?;
        note = Some(format!("the rollout had stopped at {}, and goes on from there", stop.node));
    }
    tx.save_progress(name, &progress).await.map(|()| note)
}

fn read_secrets(request: &mut ApplyClusterRequest) -> Result<Option<Secrets>> {
    let secrets = request.secrets.take().map(|text| Secrets::from_yaml(&text)).transpose();
    secrets.map_err(|fault| Error::Invalid(printable(&fault.in_file("the secrets"))))
}

fn read(ApplyClusterRequest { file_name, text, files, .. }: ApplyClusterRequest) -> Result<(String, Cluster)> {
    let mut load = |path: &str| {
        let found = files.iter().filter(|file| file.path == path);
        let found: Vec<_> = found.map(|file| Included { name: file.name.clone(), text: file.text.clone() }).collect();
        if found.is_empty() { Err(format!("the request holds no file for {path:?}")) } else { Ok(found) }
    };
    let spec = postern_cluster::read_with(&text, &mut load);
    Ok((text, spec.map_err(|fault| Error::Invalid(printable(&fault.in_file(file_name))))?))
}

/// All of the reply that the two files alone decide.
fn compare(
    old: Option<&ClusterRecord>,
    ClusterRecord { spec, shape, .. }: &ClusterRecord,
) -> Result<ApplyClusterReply> {
    // The file was tried in the shape of a new cluster, and this one may keep an older.
    if *shape != spec.talos.as_ref().map(|talos| Shape::of(&talos.version)) {
        for (pool, node) in spec.machines() {
            spec.example_config_of(pool, node, &Secrets::stand_in(), *shape).map_err(Error::Conflict)?;
        }
    }
    let old = old.map(|old| &old.spec);
    Ok(ApplyClusterReply {
        cluster: spec.name.clone(),
        created: old.is_none(),
        changes: spec.changes_from(old),
        config_changes: old
            .filter(|old| *old != spec)
            .map(|old| spec.config_changes_from(old, *shape))
            .unwrap_or_default(),
        warnings: spec.warnings(),
        ..ApplyClusterReply::default()
    })
}
