//! Keeps every file that is applied, and gives it back.

use postern_model::{Actor, AuditAction, Bundle, ClusterName, ClusterRecord, Permission, Revision};
use postern_store::WriteTx;

use super::Clusters;
use crate::base::error::{Error, Result};
use crate::shared::attempt::Attempt;

impl Clusters {
    /// Oldest first.
    pub async fn history(&self, actor: &Actor, name: &ClusterName) -> Result<Vec<Revision>> {
        actor.require_in(Permission::Read, name)?;
        let mut tx = self.store.read().await?;
        let cluster = tx.cluster(name).await?;
        let revisions = tx.revisions(name).await?;
        Ok(if revisions.is_empty() {
            vec![unkept(&cluster).0]
        } else {
            revisions
        })
    }

    /// The files of a revision, or else of the latest. A patch among them may hold a secret.
    pub async fn files(
        &self,
        actor: &Actor,
        name: &ClusterName,
        number: Option<u32>,
    ) -> Result<Bundle> {
        let export = async {
            actor.require_in(Permission::ReadSecrets, name)?;
            let mut tx = self.store.write().await?;
            let cluster = tx.cluster(name).await?;
            let last = tx.last_revision(name).await?;
            let number = number.unwrap_or(last.max(1));
            let bundle = if (last, number) == (0, 1) {
                Some(unkept(&cluster).1)
            } else {
                tx.bundle(name, number).await?
            };
            let advice = format!("`postern clusters history {name}` shows them");
            let bundle = bundle.ok_or_else(|| {
                Error::NotFound(format!("there is no revision {number}; {advice}"))
            })?;
            tx.audit(
                actor,
                AuditAction::FilesExported,
                name,
                &format!("revision {number}"),
            );
            tx.commit().await?;
            Ok(bundle)
        };
        Attempt::new(&self.store, actor, AuditAction::FilesExported, name)
            .run(export)
            .await
    }
}

/// Keeps `bundle`, unless it is the latest revision already. Returns its number.
pub(super) async fn keep(
    tx: &mut WriteTx,
    actor: &Actor,
    name: &ClusterName,
    old: Option<&ClusterRecord>,
    bundle: &Bundle,
    changes: usize,
) -> Result<u32> {
    let mut last = tx.last_revision(name).await?;
    if let Some(old) = old.filter(|_| last == 0) {
        let (revision, bundle) = unkept(old);
        tx.add_revision(name, &revision, &bundle).await?;
        last = revision.number;
    }
    if tx.bundle(name, last).await?.as_ref() == Some(bundle) {
        return Ok(last);
    }
    let revision = Revision {
        number: last + 1,
        at: tx.now(),
        user: Some(actor.name().into()),
        changes: changes as u32,
    };
    tx.add_revision(name, &revision, bundle).await?;
    Ok(revision.number)
}

/// The first revision of a cluster that release 0.2.0 stored. That kept the file, and not the files that it names.
fn unkept(cluster: &ClusterRecord) -> (Revision, Bundle) {
    let names_none = postern_cluster::read(&cluster.file).is_ok();
    let bundle = Bundle {
        text: cluster.file.clone(),
        files: names_none.then(Vec::new),
    };
    (
        Revision {
            number: 1,
            at: cluster.updated_at,
            user: None,
            changes: 0,
        },
        bundle,
    )
}
