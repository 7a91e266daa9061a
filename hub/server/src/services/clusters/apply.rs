//! Makes or changes a cluster from its file.

use std::sync::Arc;

use postern_cluster::{Cluster, Included};
use postern_model::{
    Actor, AuditAction, AuditOutcome, Bundle, ClusterName, ClusterRecord, Formation, IncludedFile,
    Permission, TemporaryRule, TokenPurpose,
};
use postern_os::text::printable;
use postern_proto::Flow;
use postern_store::{ReadTx, WriteTx};
use postern_talos::config::Shape;
use postern_talos::{Secrets, yaml};
use tokio::task::spawn_blocking;

use super::secrets::check_secrets_of;
use super::{Clusters, NodePreview, history, preview, validate};
use crate::base::error::{Error, Result};
use crate::shared::attempt::Attempt;
use crate::shared::join_tokens::revoke_token;

pub struct ApplyRequest {
    /// For error messages.
    pub file_name: String,
    pub text: String,
    pub files: Vec<IncludedFile>,
    /// talosctl's `secrets.yaml`. Secrets mean a cluster that already runs, unless `is_new` is set.
    pub secrets: Option<String>,
    pub is_new: bool,
    pub dry_run: bool,
    /// Whether the user has agreed to what cannot be undone.
    pub is_confirmed: bool,
}

/// What an apply did, or would do.
#[derive(Default)]
pub struct Applied {
    pub cluster: ClusterName,
    pub created: bool,
    pub changes: Vec<String>,
    /// How each pool's machine config changes, with secrets hidden.
    pub config_changes: Vec<String>,
    pub warnings: Vec<String>,
    /// For a dry run: what passed in the last day, and would now be denied.
    pub broken_flows: Vec<Flow>,
    pub nodes: Vec<NodePreview>,
    /// What the file no longer puts into Kubernetes.
    pub left_behind: Vec<String>,
    /// They are in force beside the file's rules, and no apply ends them.
    pub temporary_rules: Vec<TemporaryRule>,
    /// What cannot be undone, each in the words that follow "this would".
    pub irreversible: Vec<String>,
    /// The number that the files are kept under.
    pub revision: Option<u32>,
    /// Whether the file begins an upgrade, before which etcd is backed up.
    begins_an_upgrade: bool,
    /// Whether the `infra` section asks for something that has not been made yet.
    pub infra_is_due: bool,
}

impl Clusters {
    pub async fn apply(&self, actor: &Actor, request: ApplyRequest) -> Result<Applied> {
        let dry_run = request.dry_run;
        let mut applied = Applied::default();
        let Err(error) = self.try_to_apply(actor, request, &mut applied).await else {
            return Ok(applied);
        };
        if !dry_run || matches!(error, Error::Denied(_)) {
            let attempt = Attempt::new(
                &self.store,
                actor,
                AuditAction::ClusterApplied,
                &applied.cluster,
            );
            attempt.asking_for(&applied.changes).record(&error).await;
        }
        Err(error)
    }

    /// Fills in `applied` as far as it gets.
    async fn try_to_apply(
        &self,
        actor: &Actor,
        request: ApplyRequest,
        applied: &mut Applied,
    ) -> Result<()> {
        let ApplyRequest {
            file_name,
            text,
            files,
            secrets,
            is_new,
            dry_run,
            is_confirmed,
        } = request;
        let permission = if dry_run {
            Permission::Plan
        } else {
            Permission::ManageClusters
        };
        if let Err(denied) = actor.require_somewhere(permission) {
            let name = spawn_blocking(move || name_in(&text)).await?;
            applied.cluster = name.clone().unwrap_or_default();
            actor.require_in(permission, name.as_ref())?;
            return Err(denied.into());
        }
        // All that takes a while is done before the transaction.
        let given = secrets.map(|text| Secrets::from_yaml(&text)).transpose();
        let given =
            given.map_err(|fault| Error::InvalidFile(printable(&fault.in_file("the secrets"))))?;
        let read = move || {
            read_file(&file_name, &text, &files).map(|spec| {
                (
                    spec,
                    Bundle {
                        text,
                        files: Some(files),
                    },
                )
            })
        };
        let (spec, bundle) = spawn_blocking(read).await??;
        let mut new = ClusterRecord::new(spec, bundle.text.clone(), self.clock.now());
        applied.cluster = new.name.clone();
        actor.require_in(permission, &new.name)?;
        let reads_secrets = actor.may_in(Permission::ReadSecrets, &new.name);
        let mut tx = self.store.read().await?;
        let old = tx.find_cluster(&new.name).await?;
        new.secret_values = tx.secret_values(&new.name, &new.spec).await?;
        drop(tx);
        let formation = self.first_formation(&new.spec, old.as_deref(), given.as_ref(), is_new)?;
        if let Some(old) = &old {
            new.sealed_secrets.clone_from(&old.sealed_secrets);
            new.shape = old.shape;
            new.hubs.clone_from(&old.hubs);
        }
        new.shape = new.shape.or(newest_shape(&new.spec));
        if new.sealed_secrets.is_none() && new.spec.talos.is_some() && !dry_run {
            let secrets = spawn_blocking(|| given.map_or_else(Secrets::generate, Ok))
                .await?
                .map_err(anyhow::Error::from)?;
            new.sealed_secrets = Some(
                self.store
                    .sealer()
                    .seal_secrets(&new.name, &secrets.to_yaml())?,
            );
        }
        let new = Arc::new(new);
        let files = (old.clone(), new.clone());
        *applied =
            spawn_blocking(move || compare(files.0.as_deref(), &files.1, reads_secrets)).await??;
        if formation == Some(Formation::Imported) {
            applied.changes.push(
                "+ secrets: imported; the cluster already runs, and is never bootstrapped".into(),
            );
        }

        let old = old.as_deref();
        if dry_run {
            self.check(&mut self.store.read().await?, actor, old, &new, applied)
                .await?;
            // That renders configs with the real keys. A crafted patch could test them, or make Talos quote them.
            if reads_secrets {
                applied
                    .warnings
                    .extend(self.ask_about_reboots(&new, &mut applied.nodes).await);
            }
            if let Some(old) = old {
                applied.broken_flows = self.policies.broken_flows(&old.spec, &new.spec).await?;
            }
            return Ok(());
        }

        let mut tx = self.store.write().await?;
        self.check(&mut tx, actor, old, &new, applied).await?;
        if !applied.irreversible.is_empty() && !is_confirmed {
            return Err(Error::Unconfirmed(applied.irreversible.join(", and ")));
        }
        let is_changed = old.is_none_or(|old| old.file != new.file || old.spec != new.spec);
        if is_changed {
            revoke_tokens_of_changed_pools(&mut tx, actor, old, &new).await?;
            tx.save_cluster(&new).await?;
        }
        let revision = history::keep(
            &mut tx,
            actor,
            &new.name,
            old,
            &bundle,
            applied.changes.len(),
        )
        .await?;
        if is_changed || !applied.irreversible.is_empty() {
            let agreed = applied
                .irreversible
                .iter()
                .map(|what| format!("confirmed: {what}"));
            let lines: Vec<String> = applied.changes.iter().cloned().chain(agreed).collect();
            let heading = format!("revision {revision}");
            tx.audit_lines(
                AuditOutcome::Succeeded,
                actor,
                AuditAction::ClusterApplied,
                &new.name,
                &heading,
                &lines,
            );
        }
        applied.revision = Some(revision);
        restart_reconciling(&mut tx, actor, &new, formation, is_new, applied).await?;
        Ok(tx.commit().await?)
    }

    /// Checks the file against all else that is stored, and adds to `applied` what follows from that.
    async fn check(
        &self,
        tx: &mut ReadTx,
        actor: &Actor,
        old: Option<&ClusterRecord>,
        new: &ClusterRecord,
        applied: &mut Applied,
    ) -> Result<()> {
        let name = &new.name;
        if tx.find_cluster(name).await?.as_ref().map(|it| &it.revision)
            != old.map(|it| &it.revision)
        {
            return Err(Error::TryAgain(format!(
                "cluster {name} was changed while this was applied; apply it again"
            )));
        }
        let old = old.map(|old| &old.spec);
        let clusters = tx.clusters().await?;
        validate::check_on_hub(&new.spec, self.tunnel_range.0, &clusters)?;
        if !actor.may(Permission::ManageClusters) {
            validate::check_harms_no_other(old, &new.spec, &clusters)?;
        }
        let gateways = tx.gateways().await?;
        for rule in &new.spec.egress.allow {
            let refusal =
                |why: String| Error::Conflict(format!("the rule {rule} can never work: {why}"));
            self.policies
                .check_rule(rule, &new.spec, &gateways)
                .map_err(refusal)?;
        }
        check_secrets_of(tx, actor, new).await?;
        applied.temporary_rules = tx.temporary_rules(name).await?;
        let nodes = tx.nodes(name).await?;
        let infra = tx.infra(name).await?;
        validate::check_on_infra(old.filter(|_| infra.applied.is_some()), &new.spec, &nodes)
            .map_err(Error::Conflict)?;
        if new.spec.infra.is_some() {
            applied.infra_is_due = !infra.has_applied(&self.infra.variables(new)?);
        }
        applied
            .warnings
            .extend(validate::check_on_nodes(old, &new.spec, &nodes).map_err(Error::Conflict)?);
        if !nodes.is_empty()
            && applied
                .config_changes
                .iter()
                .any(|line| line.contains(": cluster.etcd."))
        {
            applied.warnings.push(
                "Talos reads `cluster.etcd` only at boot; reboot the control planes one at a time"
                    .into(),
            );
        }
        if tx.progress(name).await?.restored_from.is_some() {
            applied
                .irreversible
                .extend(self.readmission(&new.spec, &nodes, &gateways));
        }
        applied
            .irreversible
            .extend(old.and_then(|old| validate::unseen_cut_off(old, &new.spec, &nodes)));
        let talos = |spec: &Cluster| spec.talos.as_ref().map(|talos| talos.version.clone());
        // An instance gets a new Talos by being replaced, and it is that which asks first.
        let upgrades_instances = old.is_some_and(|old| talos(old) != talos(&new.spec))
            && nodes
                .iter()
                .any(|node| node.instance.is_some() && node.progress.config.is_some());
        applied.nodes = preview::nodes_to_change(new, nodes);
        let upgrades = old
            .map(|old| preview::upgrades(old, &new.spec, &applied.nodes))
            .unwrap_or_default();
        applied.begins_an_upgrade = upgrades_instances || !upgrades.is_empty();
        applied.irreversible.extend(upgrades);
        Ok(())
    }

    /// How a cluster that gets its secrets now starts out. `None` if it has secrets already.
    fn first_formation(
        &self,
        spec: &Cluster,
        old: Option<&ClusterRecord>,
        given: Option<&Secrets>,
        is_new: bool,
    ) -> Result<Option<Formation>> {
        let name = &spec.name;
        match (old.filter(|old| old.sealed_secrets.is_some()), given) {
            (_, Some(_)) if spec.talos.is_none() => Err(Error::Invalid(format!(
                "cluster {name} has no Talos pool, and takes no secrets"
            ))),
            (Some(old), Some(given)) if self.secrets.of(old)?.secrets != *given => {
                Err(Error::Conflict(format!(
                    "cluster {name} already has other secrets, and they cannot be replaced"
                )))
            }
            (Some(_), _) => Ok(None),
            (None, Some(_)) if !is_new => Ok(Some(Formation::Imported)),
            (None, _) => Ok(Some(Formation::Unformed)),
        }
    }
}

fn read_file(file_name: &str, text: &str, files: &[IncludedFile]) -> Result<Cluster> {
    let mut load = |path: &str| {
        let found = files.iter().filter(|file| file.path == path);
        let found: Vec<_> = found
            .map(|file| Included {
                name: file.name.clone(),
                text: file.text.clone(),
            })
            .collect();
        if found.is_empty() {
            Err(format!("the request holds no file for {path:?}"))
        } else {
            Ok(found)
        }
    };
    postern_cluster::read_with(text, &mut load)
        .map_err(|fault| Error::InvalidFile(printable(&fault.in_file(file_name))))
}

fn name_in(text: &str) -> Option<ClusterName> {
    Some(yaml::parse(text).ok()?.first()?.text_at("name")?.into())
}

fn newest_shape(spec: &Cluster) -> Option<Shape> {
    spec.talos.as_ref().map(|talos| Shape::of(&talos.version))
}

/// All of the outcome that the two files alone decide.
fn compare(
    old: Option<&ClusterRecord>,
    ClusterRecord {
        name, spec, shape, ..
    }: &ClusterRecord,
    reads_secrets: bool,
) -> Result<Applied> {
    // The file was tried in the shape of a new cluster, and this cluster may keep an older shape.
    if *shape != newest_shape(spec) {
        for (pool, node) in spec.machines() {
            spec.example_config_of(pool, node, &Secrets::stand_in(), *shape)
                .map_err(Error::InvalidFile)?;
        }
    }
    let old = old.map(|old| &old.spec);
    let changed = old.filter(|old| *old != spec);
    Ok(Applied {
        cluster: name.clone(),
        created: old.is_none(),
        changes: spec.changes_from(old),
        config_changes: changed
            .map(|old| spec.config_changes_from(old, *shape, reads_secrets))
            .unwrap_or_default(),
        left_behind: changed
            .map(|old| spec.left_behind_by(old, *shape))
            .unwrap_or_default(),
        warnings: spec.warnings(),
        ..Applied::default()
    })
}

/// A token for workers must not come to admit control planes because a pool's name was used again.
async fn revoke_tokens_of_changed_pools(
    tx: &mut WriteTx,
    actor: &Actor,
    old: Option<&ClusterRecord>,
    new: &ClusterRecord,
) -> Result<()> {
    let role = |cluster: Option<&ClusterRecord>, pool: &str| Some(cluster?.spec.pool(pool)?.role);
    for mut token in tx.tokens().await? {
        if let TokenPurpose::Node { cluster, pool, .. } = &token.purpose
            && *cluster == new.name
            && role(old, pool) != role(Some(new), pool)
        {
            revoke_token(
                tx,
                actor,
                &mut token,
                "its pool is gone or has another role",
            )
            .await?;
        }
    }
    Ok(())
}

/// Makes the reconciler look at everything again, and adds to `applied` what the user should hear of that.
async fn restart_reconciling(
    tx: &mut WriteTx,
    actor: &Actor,
    ClusterRecord { name, revision, .. }: &ClusterRecord,
    formation: Option<Formation>,
    is_new: bool,
    applied: &mut Applied,
) -> Result<()> {
    let mut progress = tx.progress(name).await?;
    progress.access_is_granted = false;
    progress.manifests_are_current = false;
    progress.refused_since = None;
    progress.restored_from = None;
    if applied.begins_an_upgrade && progress.formation.is_done() {
        progress.backup_due = Some(revision.clone());
    } else if !applied.nodes.iter().any(NodePreview::is_upgraded) {
        progress.backup_due = None;
    }
    let warnings = &mut applied.warnings;
    match formation {
        Some(formation) => progress.formation = formation,
        // A script may pass the flag each time, so it never makes a second cluster of one that might be running.
        None if is_new && progress.formation == Formation::Imported => {
            warnings
                .push(format!("--new is too late: {name} was imported as running; to start it anew, delete it first"));
        }
        None => {}
    }
    if let Some(stop) = progress.stop.take() {
        progress.resumed_at = tx.now();
        tx.audit(
            actor,
            AuditAction::RolloutResumed,
            name,
            &format!("at {}", stop.node),
        );
        warnings.push(format!(
            "the rollout had stopped at {}, and goes on from there",
            stop.node
        ));
    }
    Ok(tx.save_progress(name, &progress).await?)
}
