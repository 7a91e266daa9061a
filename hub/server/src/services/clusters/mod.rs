//! Makes, shows and deletes clusters.

mod apply;
mod history;
mod preview;
mod secrets;
mod validate;

use std::collections::HashMap;
use std::sync::Arc;

pub use apply::{Applied, ApplyRequest};
use postern_infra::Module;
use postern_model::{
    Actor, AuditAction, ClusterName, ClusterRecord, InfraRecord, NodeState, Permission, RunRecord,
    TemporaryRule, TunnelRange,
};
use postern_os::clock::Clock;

use postern_store::Store;
pub use preview::NodePreview;
use secrecy::SecretString;

use crate::base::error::{Error, Result};
use crate::base::presence::Presence;
use crate::shared::attempt::Attempt;
use crate::shared::cluster_secrets::ClusterSecrets;
use crate::shared::config_renderer::ConfigRenderer;
use crate::shared::fleet::Fleet;
use crate::shared::infra_setup::InfraSetup;
use crate::shared::node_api::NodeApi;
use crate::shared::policies::Policies;

pub struct Clusters {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub secrets: Arc<ClusterSecrets>,
    pub policies: Arc<Policies>,
    pub infra: Arc<InfraSetup>,
    pub presence: Arc<Presence>,
    pub renderer: Arc<ConfigRenderer>,
    pub node_api: Arc<dyn NodeApi>,
    pub clock: Arc<dyn Clock>,
    pub tunnel_range: TunnelRange,
}

pub struct ClusterView {
    pub record: Arc<ClusterRecord>,
    /// By pool.
    pub counts: HashMap<String, NodeCounts>,
    pub temporary_rules: Vec<TemporaryRule>,
    /// Set if the file has an `infra` section.
    pub infra: Option<InfraView>,
}

#[derive(Clone, Copy, Default)]
pub struct NodeCounts {
    pub admitted: u32,
    pub pending: u32,
}

pub struct InfraView {
    pub record: InfraRecord,
    /// That of the module in this release.
    pub latest_module_version: u32,
    /// Whether the file asks for something else than was last applied.
    pub file_changed: bool,
    pub last_run: Option<RunRecord>,
}

impl Clusters {
    /// In the order of their names.
    pub async fn records(&self, actor: &Actor) -> Result<Vec<Arc<ClusterRecord>>> {
        actor.require_somewhere(Permission::Read)?;
        Ok(self
            .fleet
            .read()
            .await?
            .clusters()
            .filter(|cluster| actor.sees(&cluster.record.name))
            .map(|cluster| cluster.record.clone())
            .collect())
    }

    pub async fn list(&self, actor: &Actor) -> Result<Vec<ClusterView>> {
        let mut views = Vec::new();
        for cluster in self.records(actor).await? {
            match self.get(actor, &cluster.name).await {
                Err(Error::NotFound(_)) => {}
                view => views.push(view?),
            }
        }
        Ok(views)
    }

    pub async fn get(&self, actor: &Actor, name: &ClusterName) -> Result<ClusterView> {
        actor.require_in(Permission::Read, name)?;
        let mut view = {
            let fleet = self.fleet.read().await?;
            let cluster = fleet.cluster(name)?;
            let mut counts: HashMap<String, NodeCounts> = HashMap::new();
            for node in fleet.nodes(Some(name)) {
                let counts = counts.entry(node.pool.clone()).or_default();
                counts.admitted += u32::from(node.state.is_admitted());
                counts.pending += u32::from(node.state == NodeState::Pending);
            }

            ClusterView {
                record: cluster.record.clone(),
                counts,
                temporary_rules: Vec::new(),
                infra: None,
            }
        };
        let mut tx = self.store.read().await?;
        view.temporary_rules = tx.temporary_rules(name).await?;
        if view.record.spec.infra.is_some() {
            let record = tx.infra(name).await?;
            let wanted = self.infra.variables(&view.record).ok();
            let file_changed = record.applied.is_some()
                && wanted.is_none_or(|wanted| !record.has_applied(&wanted));
            view.infra = Some(InfraView {
                record,
                latest_module_version: Module::cluster(view.record.spec.provider()).version,
                file_changed,
                last_run: tx.last_run(name).await?,
            });
        }
        Ok(view)
    }

    pub async fn delete(&self, actor: &Actor, name: &ClusterName) -> Result<()> {
        let delete = async {
            actor.require_in(Permission::ManageClusters, name)?;
            let mut tx = self.store.write().await?;
            tx.cluster(name).await?;
            if tx.infra(name).await?.applied.is_some()
                || tx
                    .last_run(name)
                    .await?
                    .is_some_and(|run| run.end.is_none())
            {
                return Err(Error::Conflict(format!(
                    "cluster {name} has infrastructure; `postern infra destroy {name}` first"
                )));
            }
            if let count @ 1.. = tx.nodes(name).await?.len() {
                let advice = "`postern nodes forget` them first";
                return Err(Error::Conflict(format!(
                    "cluster {name} still has nodes ({count}); {advice}"
                )));
            }
            tx.delete_cluster(name).await?;
            tx.audit(actor, AuditAction::ClusterDeleted, name, "");
            tx.commit().await?;
            self.infra.remove_files(name);
            self.secrets.forget(name);
            Ok(())
        };
        Attempt::new(&self.store, actor, AuditAction::ClusterDeleted, name)
            .run(delete)
            .await
    }

    /// As talosctl's `secrets.yaml`.
    pub async fn export_secrets(&self, actor: &Actor, name: &ClusterName) -> Result<SecretString> {
        let export = async {
            actor.require_in(Permission::ReadSecrets, name)?;
            let mut tx = self.store.write().await?;
            let opened = self.secrets.of(&*tx.cluster(name).await?)?;
            tx.audit(actor, AuditAction::SecretsExported, name, "");
            tx.commit().await?;
            Ok(opened.secrets.to_yaml())
        };
        Attempt::new(&self.store, actor, AuditAction::SecretsExported, name)
            .run(export)
            .await
    }
}

impl ClusterView {
    /// The file as it was applied. A patch in it may hold a secret.
    pub fn file_for(&self, actor: &Actor) -> Option<&str> {
        actor
            .may_in(Permission::ReadSecrets, &self.record.name)
            .then_some(&self.record.file)
    }
}
