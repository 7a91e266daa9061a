//! The three kinds of transaction. Each can do all that the one before it can.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use postern_model::Timestamp;
use sqlx::{Any, Transaction};

use crate::audit::AuditEntry;
use crate::lease_connection::notify;
use crate::{Change, News, Result, Sealer, Shared};

/// One consistent view of the store.
pub struct ReadTx {
    pub(crate) db: Transaction<'static, Any>,
    pub(crate) shared: Arc<Shared>,
}

/// The only writer, among all hubs, for as long as it lives. Its changes are lost unless it is committed.
pub struct WriteTx {
    read: ReadTx,
    pub(crate) changes: Vec<Change>,
    /// These are written together, at the commit.
    pub(crate) audit_entries: Vec<AuditEntry>,
}

/// A write by the hub that leads. No other hub can take the lead before it ends.
pub struct LeaderTx(WriteTx);

impl ReadTx {
    pub(crate) fn new(db: Transaction<'static, Any>, shared: Arc<Shared>) -> Self {
        Self { db, shared }
    }

    pub fn now(&self) -> Timestamp {
        self.shared.clock.now()
    }

    pub(crate) fn sealer(&self) -> &Sealer {
        &self.shared.sealer
    }
}

impl WriteTx {
    pub(crate) fn new(read: ReadTx) -> Self {
        Self {
            read,
            changes: Vec::new(),
            audit_entries: Vec::new(),
        }
    }

    /// This hub has announced the changes by the time that it returns, and other hubs do so soon after.
    pub async fn commit(mut self) -> Result<()> {
        self.write_audit_entries().await?;
        let Self {
            read: ReadTx { mut db, shared },
            mut changes,
            ..
        } = self;
        changes.dedup();
        if changes.is_empty() {
            changes.push(Change::Other);
        }
        if shared.engine.is_shared() {
            // The database tells every hub, this one too, if and when the commit is made.
            let news: Vec<News> = changes.iter().cloned().map(News::Changed).collect();
            notify(&mut db, &news).await?;
        }
        // On a task of its own: a caller that hangs up just now must not leave a revocation stored and unannounced.
        let commit = tokio::spawn(async move {
            db.commit().await?;
            shared.changes.announce(&changes);
            Ok(())
        });
        commit.await.map_err(anyhow::Error::from)?
    }
}

impl LeaderTx {
    pub(crate) fn new(write: WriteTx) -> Self {
        Self(write)
    }

    pub async fn commit(self) -> Result<()> {
        self.0.commit().await
    }
}

impl Deref for WriteTx {
    type Target = ReadTx;

    fn deref(&self) -> &ReadTx {
        &self.read
    }
}

impl DerefMut for WriteTx {
    fn deref_mut(&mut self) -> &mut ReadTx {
        &mut self.read
    }
}

impl Deref for LeaderTx {
    type Target = WriteTx;

    fn deref(&self) -> &WriteTx {
        &self.0
    }
}

impl DerefMut for LeaderTx {
    fn deref_mut(&mut self) -> &mut WriteTx {
        &mut self.0
    }
}
