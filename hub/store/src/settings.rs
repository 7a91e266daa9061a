//! The hub's own settings and keys, and the times when no hub ran.

use std::ops::Range;
use std::str::FromStr;

use anyhow::Context;
use postern_model::Timestamp;
use secrecy::SecretSlice;
use sqlx::{query, query_as, query_scalar};

use crate::{ReadTx, Result, WriteTx};

/// The names are stored.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Setting {
    /// When a hub last ran.
    AliveAt,
    /// The number of the last audit record that the archive has.
    ArchivedAudit,
    /// The certificate of the hub's CA, in hexadecimal.
    Ca,
    /// Sealed.
    CaKey,
    /// Sealed. It signs nodes' credentials, and all else that the hub gives out and does not store.
    CredentialKey,
    /// The address of the hub that was there before any other.
    FirstHub,
    /// After a restore, when gateways are first served.
    GatewaysWaitUntil,
    /// Sealed. It signs OpenID Connect tokens.
    IssuerKey,
    LastTunnelAddress,
    /// The id of the leader's lease.
    Lease,
    /// Marks a SQLite file whose records were moved to PostgreSQL, so that no hub runs on it again.
    MovedAt,
    /// Set from a restore until the hub's next start.
    RestoredAt,
    /// When the backup was taken that the hub was last restored from.
    RestoredFrom,
    /// See [`ReadTx::steady_time`].
    SteadyTime,
    /// After this, a node that a restored hub does not know is more likely revoked than only turned off.
    TakesBackUntil,
    TunnelRange,
}

impl Setting {
    fn name(self) -> &'static str {
        self.into()
    }
}

impl ReadTx {
    pub async fn setting<T: FromStr>(&mut self, setting: Setting) -> Result<Option<T>> {
        let name = setting.name();
        let select = query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        let Some::<String>(text) = select.fetch_optional(&mut *self.db).await? else {
            return Ok(None);
        };
        Ok(Some(text.parse().ok().with_context(|| {
            format!("the store holds a damaged setting `{name}`")
        })?))
    }

    /// The time by which old records are deleted. It follows the clock, but gains only so fast, so that a clock which
    /// is far ahead for a while erases nothing.
    pub async fn steady_time(&mut self) -> Result<Timestamp> {
        let now = self.now();
        Ok(self
            .time_setting(Setting::SteadyTime)
            .await?
            .map_or(now, |steady| steady.min(now)))
    }

    pub async fn has_setting(&mut self, setting: Setting) -> Result<bool> {
        Ok(self.setting::<String>(setting).await?.is_some())
    }

    pub async fn time_setting(&mut self, setting: Setting) -> Result<Option<Timestamp>> {
        Ok(self.setting(setting).await?.map(Timestamp))
    }

    pub async fn sealed_setting(&mut self, setting: Setting) -> Result<Option<SecretSlice<u8>>> {
        let sealed: Option<String> = self.setting(setting).await?;
        Ok(sealed
            .map(|sealed| self.sealer().open(setting.name(), &sealed))
            .transpose()?)
    }

    /// Fails unless a hub has run on this store, with the secrets key that it was opened with now.
    pub async fn check_secrets_key(&mut self) -> Result<()> {
        self.sealed_setting(Setting::CaKey)
            .await?
            .context("the store has no ca")?;
        Ok(())
    }

    /// The outages that ended after `time`.
    pub async fn outages_since(&mut self, time: Timestamp) -> Result<Vec<Range<Timestamp>>> {
        let select =
            query_as("SELECT began_at, ended_at FROM outages WHERE ended_at > $1").bind(time.0);
        let rows = select.fetch_all(&mut *self.db).await?;
        Ok(rows
            .into_iter()
            .map(|(began, ended)| Timestamp(began)..Timestamp(ended))
            .collect())
    }
}

impl WriteTx {
    pub async fn set_setting(&mut self, setting: Setting, value: &str) -> Result<()> {
        let sql = "INSERT INTO settings (name, value) VALUES ($1, $2)
                   ON CONFLICT (name) DO UPDATE SET value = excluded.value";
        query(sql)
            .bind(setting.name())
            .bind(value)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn set_time_setting(&mut self, setting: Setting, time: Timestamp) -> Result<()> {
        self.set_setting(setting, &time.0.to_string()).await
    }

    pub async fn set_sealed_setting(&mut self, setting: Setting, secret: &[u8]) -> Result<()> {
        let sealed = self.sealer().seal(setting.name(), secret)?;
        self.set_setting(setting, &sealed).await
    }

    /// Returns whether it was there.
    pub async fn remove_setting(&mut self, setting: Setting) -> Result<bool> {
        let delete = query("DELETE FROM settings WHERE name = $1").bind(setting.name());
        Ok(delete.execute(&mut *self.db).await?.rows_affected() > 0)
    }

    /// Moves [`ReadTx::steady_time`] toward the clock, by `seconds` at most.
    pub async fn advance_steady_time(&mut self, seconds: i64) -> Result<Timestamp> {
        let now = self.now();
        // It never goes back, or it would take years to recover from a boot with no time set.
        let steady = self
            .time_setting(Setting::SteadyTime)
            .await?
            .map_or(now, |old| now.clamp(old, old + seconds));
        self.set_time_setting(Setting::SteadyTime, steady).await?;
        Ok(steady.min(now))
    }

    pub async fn note_alive(&mut self) -> Result<()> {
        self.set_time_setting(Setting::AliveAt, self.now()).await
    }

    /// For a start when no other hub runs. Records the time since a hub was last alive as an outage.
    pub async fn note_start(&mut self) -> Result<()> {
        if let Some(began) = self.time_setting(Setting::AliveAt).await? {
            let insert = query("INSERT INTO outages (began_at, ended_at) VALUES ($1, $2)");
            insert
                .bind(began.0)
                .bind(self.now().0)
                .execute(&mut *self.db)
                .await?;
        }
        self.note_alive().await
    }
}
