//! Says how a cluster is.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use postern_model::{Actor, Alert, ClusterName, GatewayRecord, Permission};
use postern_planner::{
    BackupReport, Check, CheckKind, GatewayReport, Health, World, check_backups, check_egress,
    health,
};
use postern_store::Store;

use crate::base::error::Result;
use crate::base::presence::Presence;
use crate::shared::backups::{backup_failed, backups_not_pruned};
use crate::shared::fleet::Fleet;
use crate::shared::observer::{Observer, Purpose};

pub struct HealthChecks {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub presence: Arc<Presence>,
    pub observer: Arc<Observer>,
    /// The seconds between two backups of the hub's own store, if it has a schedule.
    pub hub_backups_every: Option<i64>,
    /// The hub's data folder, if its backups are inside that.
    pub backups_are_in: Option<PathBuf>,
    /// Whether each check passed when it was last made.
    pub verdicts: Mutex<Verdicts>,
}

pub type Verdicts = BTreeMap<ClusterName, Vec<(CheckKind, bool)>>;

impl HealthChecks {
    /// This asks the nodes, and takes some seconds if one does not answer.
    pub async fn check(&self, actor: &Actor, cluster: &ClusterName) -> Result<Health> {
        actor.require_in(Permission::Read, cluster)?;
        let mut world = self
            .observer
            .load_world(cluster, Purpose::Reporting)
            .await?;
        let remembered = self
            .observer
            .observe(&mut world, Purpose::Reporting)
            .await?;
        let mut health = health(&world);
        if let Some(oldest) = remembered.values().flatten().min()
            && let Some(nodes) = health
                .checks
                .iter_mut()
                .find(|check| check.kind == CheckKind::Nodes)
        {
            nodes.summary += &format!(
                " ({} as they were up to {} s ago)",
                remembered.len(),
                world.now - *oldest
            );
        }
        let gateways: Vec<_> = self
            .fleet
            .read()
            .await?
            .gateways()
            .iter()
            .filter_map(|it| self.report(it))
            .collect();
        health.checks.extend(check_egress(&world, &gateways));
        health.checks.push(self.check_backups(&world).await?);
        self.verdicts.lock().insert(
            cluster.clone(),
            health
                .checks
                .iter()
                .map(|check| (check.kind, check.ok))
                .collect(),
        );
        Ok(health)
    }

    /// Checks every cluster, for the metrics. One that cannot be checked has no verdict.
    pub async fn check_all(&self) -> Result<()> {
        let names = self.store.read().await?.cluster_names().await?;
        self.verdicts.lock().retain(|name, _| names.contains(name));
        let mut outcome = Ok(());
        for name in names {
            if let Err(cause) = self.check(&Actor::Hub, &name).await {
                self.verdicts.lock().remove(&name);
                outcome = Err(cause);
            }
        }
        outcome
    }

    /// Says so if one lost disk would take the store and its backups.
    pub fn backup_warning(&self) -> Option<String> {
        Some(format!(
            "backups are in the hub's own folder {}, and would be lost with it; \
             set `--backup-to`, and keep a copy of the secrets key somewhere else",
            self.backups_are_in.as_ref()?.display()
        ))
    }

    /// `None` for a gateway that nodes are not told of.
    fn report(&self, gateway: &GatewayRecord) -> Option<GatewayReport> {
        let status = self.presence.gateways.get(&gateway.id);
        let problem = status
            .as_ref()
            .map_or(Some("it is not connected".into()), |status| {
                status.problem.clone()
            });
        let status = status.unwrap_or_default();
        Some(GatewayReport {
            name: format!("{} at {}", gateway.id, gateway.endpoint?),
            is_draining: gateway.drained_at.is_some(),
            problem,
            is_ready: status.is_ready,
            withheld_nodes: status.withheld_nodes.clone(),
        })
    }

    async fn check_backups(&self, world: &World) -> Result<Check> {
        let cluster = &world.cluster;
        let of_etcd = world
            .control_planes()
            .next()
            .map(|_| ("etcd", Some(&cluster.name), cluster.spec.backups.every));
        let mut tx = self.store.read().await?;
        let mut reports = Vec::new();
        let mut warnings = Vec::from_iter(self.backup_warning());
        for (of, name, every) in
            of_etcd
                .into_iter()
                .chain([("the hub", None, self.hub_backups_every)])
        {
            let [failed, not_pruned]: [Alert; 2] = [backup_failed(name), backups_not_pruned(name)];
            let latest = tx.latest_backup(name).await?;
            reports.push(BackupReport {
                of,
                every,
                latest,
                failure: tx.open_alert(&failed).await?,
            });
            warnings.extend(tx.open_alert(&not_pruned).await?);
        }
        Ok(Check {
            warnings,
            ..check_backups(&reports, world.now, world.watched_since)
        })
    }
}
