//! The sessions of users who sign in at an issuer, by the hashes of their tokens.

use postern_model::SessionRecord;
use secrecy::{ExposeSecret, SecretString};
use sqlx::{Row as _, query};

use crate::columns::{Columns, Row};
use crate::{Change, ReadTx, Result, WriteTx};

/// For one user. The oldest makes way.
const MOST_AT_ONCE: i64 = 64;

impl ReadTx {
    /// It may have lapsed.
    pub async fn session(&mut self, hash: &str) -> Result<Option<SessionRecord>> {
        let select = query("SELECT * FROM sessions WHERE hash = $1").bind(hash);
        select
            .fetch_optional(&mut *self.db)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }

    /// Each session that is due for renewal, with its refresh token.
    pub async fn sessions_to_renew(&mut self) -> Result<Vec<(SessionRecord, SecretString)>> {
        let sql = "SELECT * FROM sessions WHERE refresh_token IS NOT NULL AND renew_at <= $1 AND ends_at > $1
                   ORDER BY renew_at";
        let select = query(sql).bind(self.now().0);
        let rows = select.fetch_all(&mut *self.db).await?;
        let with_token = |row: &Row| {
            let session = read(row)?;
            let token = self.sealer().open_text(
                &place_of(&session.token_hash),
                row.try_get("refresh_token")?,
            )?;
            Ok((session, token))
        };
        rows.iter().map(with_token).collect()
    }
}

impl WriteTx {
    pub async fn add_session(&mut self, session: &SessionRecord) -> Result<()> {
        let sql = "DELETE FROM sessions WHERE ends_at <= $1 OR (user_name = $2 AND hash NOT IN
                   (SELECT hash FROM sessions WHERE user_name = $2 ORDER BY ends_at DESC LIMIT $3))";
        let delete = query(sql)
            .bind(self.now().0)
            .bind(&session.user)
            .bind(MOST_AT_ONCE - 1);
        delete.execute(&mut *self.db).await?;
        query("INSERT INTO sessions (hash, user_name, renew_at, valid_until, ends_at) VALUES ($1, $2, $3, $4, $5)")
            .bind(&session.token_hash)
            .bind(&session.user).bind(session.renew_at.0).bind(session.valid_until.0)
            .bind(session.ends_at.0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn set_refresh_token(&mut self, hash: &str, token: &SecretString) -> Result<()> {
        let sealed = self
            .sealer()
            .seal(&place_of(hash), token.expose_secret().as_bytes())?;
        let update = query("UPDATE sessions SET refresh_token = $2 WHERE hash = $1");
        update
            .bind(hash)
            .bind(sealed)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    /// Writes its times, unless it has been deleted.
    pub async fn update_session(&mut self, session: &SessionRecord) -> Result<()> {
        query("UPDATE sessions SET renew_at = $2, valid_until = $3 WHERE hash = $1")
            .bind(&session.token_hash)
            .bind(session.renew_at.0)
            .bind(session.valid_until.0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    /// Returns whether it was there.
    pub async fn delete_session(&mut self, hash: &str) -> Result<bool> {
        let delete = query("DELETE FROM sessions WHERE hash = $1").bind(hash);
        self.changes.push(Change::Users);
        Ok(delete.execute(&mut *self.db).await?.rows_affected() > 0)
    }

    pub async fn delete_all_sessions(&mut self) -> Result<()> {
        query("DELETE FROM sessions").execute(&mut *self.db).await?;
        Ok(())
    }
}

fn place_of(hash: &str) -> String {
    format!("session {hash}")
}

fn read(row: &Row) -> Result<SessionRecord> {
    Ok(SessionRecord {
        token_hash: row.try_get("hash")?,
        user: row.try_get("user_name")?,
        renew_at: row.time("renew_at")?,
        valid_until: row.time("valid_until")?,
        ends_at: row.time("ends_at")?,
    })
}
