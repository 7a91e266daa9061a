//! Puts every sealed value under another secrets key.

use anyhow::{Context, bail, ensure};
use postern_model::{Actor, AuditAction};
use secrecy::ExposeSecret;
use sqlx::{AssertSqlSafe, query, query_as, query_scalar, raw_sql};

use crate::revisions::place_of_bundle;
use crate::sealer::{SEALED_V1, place};
use crate::secrets::place_of_secret;
use crate::{LeaseConnection, Sealer, Setting, Store};

const SEALED_COLUMNS: [&str; 4] = ["file", "spec", "secrets", "progress"];

impl Store {
    /// Every hub must be stopped. It is one transaction, so after a crash one of the two keys opens it all.
    pub async fn rotate_key(self, new: &Sealer) -> anyhow::Result<()> {
        let reseal = |place: &str, sealed: &str| {
            new.seal(place, self.sealer().open(place, sealed)?.expose_secret())
        };
        self.read().await?.check_secrets_key().await?;
        if let Some(database) = self.database() {
            LeaseConnection::open(database)
                .await?
                .end_overdue_leases()
                .await?;
        }
        let mut tx = self.write().await?;
        ensure!(
            !tx.has_setting(Setting::MovedAt).await?,
            "this store was moved to PostgreSQL; pass --database-url"
        );
        if let Some(hub) = tx.hubs().await?.iter().find(|hub| hub.lease.is_some()) {
            bail!(
                "the hub at {} is running; stop every hub first",
                hub.address
            );
        }
        let settings: Vec<(String, String)> = query_as("SELECT name, value FROM settings")
            .fetch_all(&mut *tx.db)
            .await?;
        for (name, sealed) in settings
            .iter()
            .filter(|(_, value)| value.starts_with(SEALED_V1))
        {
            let update = query("UPDATE settings SET value = $2 WHERE name = $1");
            update
                .bind(name)
                .bind(reseal(name, sealed)?)
                .execute(&mut *tx.db)
                .await?;
        }
        for column in SEALED_COLUMNS {
            let select = AssertSqlSafe(format!(
                "SELECT name, {column} FROM clusters WHERE {column} IS NOT NULL"
            ));
            for (name, sealed) in query_as::<_, (String, String)>(select)
                .fetch_all(&mut *tx.db)
                .await?
            {
                let update =
                    AssertSqlSafe(format!("UPDATE clusters SET {column} = $2 WHERE name = $1"));
                query(update)
                    .bind(&name)
                    .bind(reseal(&place(&name, column), &sealed)?)
                    .execute(&mut *tx.db)
                    .await?;
            }
        }
        // One at a time, since each may be large.
        let revisions: Vec<(String, i64)> = query_as("SELECT cluster, number FROM revisions")
            .fetch_all(&mut *tx.db)
            .await?;
        for (cluster, number) in &revisions {
            let select =
                query_scalar("SELECT bundle FROM revisions WHERE cluster = $1 AND number = $2");
            let sealed: String = select
                .bind(cluster)
                .bind(number)
                .fetch_one(&mut *tx.db)
                .await?;
            let update =
                query("UPDATE revisions SET bundle = $3 WHERE cluster = $1 AND number = $2");
            let resealed = reseal(&place_of_bundle(cluster, *number), &sealed)?;
            update
                .bind(cluster)
                .bind(number)
                .bind(resealed)
                .execute(&mut *tx.db)
                .await?;
        }
        let secrets: Vec<(String, String, String)> =
            query_as("SELECT cluster, name, value FROM secrets")
                .fetch_all(&mut *tx.db)
                .await?;
        for (cluster, name, sealed) in &secrets {
            let update = query("UPDATE secrets SET value = $3 WHERE cluster = $1 AND name = $2");
            let resealed = reseal(&place_of_secret(cluster, name), sealed)?;
            update
                .bind(cluster)
                .bind(name)
                .bind(resealed)
                .execute(&mut *tx.db)
                .await?;
        }
        tx.delete_all_sessions().await?;
        tx.audit(&Actor::Hub, AuditAction::SecretsKeyRotated, "hub", "");
        tx.commit().await?;
        // Free pages still hold what the old key opens.
        let wipe = raw_sql(if self.database().is_some() {
            "VACUUM FULL settings, clusters, revisions, secrets, sessions"
        } else {
            "VACUUM"
        });
        let wiped = wipe.execute(&self.0.engine.writer()).await;
        wiped.context("the store is under the new key, but what the old one opens was not wiped from its files")?;
        self.close().await;
        Ok(())
    }
}
