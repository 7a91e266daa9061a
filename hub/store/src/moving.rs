//! Moves a stopped hub's store from SQLite to PostgreSQL.

use std::path::Path;

use anyhow::ensure;
use postern_model::{Actor, AuditAction, Timestamp};

use crate::copy::copy;
use crate::engine::Engine;
use crate::flows::FLOWS;
use crate::{Database, Location, ReadTx, Result, STATE, Setting, Store};

/// Whose store it is, and when a hub last ran on it.
#[derive(PartialEq)]
struct Identity {
    ca: Option<String>,
    alive_at: Option<Timestamp>,
}

impl Store {
    /// Safe to repeat, wherever it was cut short. Returns false if it had been done already.
    pub async fn move_to(self, database: &Database, flow_log: &Path) -> anyhow::Result<bool> {
        let mut from = self.write().await?;
        from.check_secrets_key().await?;
        let target = Location::Postgres(database.clone());
        let shared =
            Store::open(target.clone(), self.0.sealer.clone(), self.0.clock.clone()).await?;
        let ours = identity(&mut from).await?;
        let theirs = identity(&mut shared.read().await?).await?;
        if from.has_setting(Setting::MovedAt).await? {
            ensure!(
                ours.ca == theirs.ca,
                "this store was moved to another database, and is out of date; restore a backup"
            );
            return Ok(false);
        }
        // They are equal if an earlier attempt got as far as its commit.
        if ours != theirs {
            let taken = format!("{target} holds a hub's store already; name an empty database");
            ensure!(theirs.ca.is_none(), taken);
            move_flows(flow_log, &target).await?;
            let mut to = shared.write().await?;
            ensure!(identity(&mut to).await? == theirs, taken);
            copy(&STATE, &mut from.db, &mut to.db).await?;
            to.audit(
                &Actor::Hub,
                AuditAction::StoreMoved,
                "hub",
                &format!("to {target}"),
            );
            to.commit().await?;
        }
        from.set_time_setting(Setting::MovedAt, from.now()).await?;
        from.commit().await?;
        self.close().await;
        Ok(true)
    }
}

async fn identity(tx: &mut ReadTx) -> Result<Identity> {
    Ok(Identity {
        ca: tx.setting(Setting::Ca).await?,
        alive_at: tx.time_setting(Setting::AliveAt).await?,
    })
}

async fn move_flows(flow_log: &Path, target: &Location) -> anyhow::Result<()> {
    let file = Engine::open(Location::File(flow_log.into()), &FLOWS).await?;
    let shared = Engine::open(target.clone(), &FLOWS).await?;
    let mut from = file.read().await?;
    let mut to = shared.write().await?;
    copy(&FLOWS, &mut from, &mut to).await?;
    Ok(to.commit().await?)
}
