//! Reads the audit trail, the refused calls and the open alerts.

use std::sync::Arc;

use postern_model::{
    Actor, AuditFilter, AuditRecord, Diagnostic, Permission, RaisedAlert, Refusal,
};
use postern_store::Store;

use crate::base::error::Result;
use crate::shared::refusals::Refusals;

const LARGEST_PAGE: u32 = 1000;
const SECONDS_AN_ALERT_IS_SHOWN: i64 = 24 * 60 * 60;

pub struct Audit {
    pub store: Store,
    pub refusals: Arc<Refusals>,
}

impl Audit {
    /// Newest first. A limit of zero stands for the largest page.
    pub async fn records(
        &self,
        actor: &Actor,
        mut filter: AuditFilter,
    ) -> Result<Vec<AuditRecord>> {
        actor.require_somewhere(Permission::Read)?;
        filter.clusters = actor.only_clusters();
        filter.limit = if filter.limit == 0 {
            LARGEST_PAGE
        } else {
            filter.limit.min(LARGEST_PAGE)
        };
        let mut records = self.store.read().await?.audit_records(&filter).await?;
        for record in &mut records {
            record.detail = Diagnostic::redact(&record.detail, actor, record.cluster.as_ref());
        }
        Ok(records)
    }

    pub async fn refusals(&self, actor: &Actor) -> Result<Vec<Refusal>> {
        actor.require(Permission::Read)?;
        self.refusals.flush().await?;
        Ok(self.store.read().await?.refusals().await?)
    }

    pub async fn open_alerts(&self, actor: &Actor) -> Result<Vec<RaisedAlert>> {
        actor.require_somewhere(Permission::Read)?;
        let mut tx = self.store.read().await?;
        let since = tx.now() - SECONDS_AN_ALERT_IS_SHOWN;
        Ok(tx
            .open_alerts(since, actor.only_clusters().as_deref())
            .await?)
    }
}
