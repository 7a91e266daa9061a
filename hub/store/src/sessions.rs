//! The console's one-time links and its cookies, by their hashes.

use postern_model::UserRecord;
use sqlx::{query, query_scalar};

use crate::{ReadTx, Result, WriteTx};

/// Of each kind, for one user. The oldest makes way.
const MOST_AT_ONCE: i64 = 32;

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum SessionToken {
    Link,
    Cookie,
}

impl ReadTx {
    /// `None` if the token has ended, or if its user was revoked.
    pub async fn user_with_session(
        &mut self,
        kind: SessionToken,
        hash: &str,
    ) -> Result<Option<UserRecord>> {
        let sql = "SELECT user_hash FROM sign_ins WHERE hash = $1 AND kind = $2 AND ends_at > $3";
        let select = query_scalar(sql)
            .bind(hash)
            .bind(kind.to_string())
            .bind(self.now().0);
        let Some::<String>(owner) = select.fetch_optional(&mut *self.db).await? else {
            return Ok(None);
        };
        self.user_with_token(&owner).await
    }
}

impl WriteTx {
    pub async fn add_session(
        &mut self,
        kind: SessionToken,
        hash: &str,
        user: &UserRecord,
        seconds: i64,
    ) -> Result<()> {
        let now = self.now();
        let sql = "DELETE FROM sign_ins WHERE ends_at <= $1 OR (kind = $2 AND user_hash = $3 AND hash NOT IN
                   (SELECT hash FROM sign_ins WHERE kind = $2 AND user_hash = $3 ORDER BY ends_at DESC LIMIT $4))";
        let delete = query(sql)
            .bind(now.0)
            .bind(kind.to_string())
            .bind(&user.token_hash)
            .bind(MOST_AT_ONCE - 1);
        delete.execute(&mut *self.db).await?;
        query("INSERT INTO sign_ins (hash, kind, user_hash, ends_at) VALUES ($1, $2, $3, $4)")
            .bind(hash)
            .bind(kind.to_string())
            .bind(&user.token_hash)
            .bind((now + seconds).0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn delete_session(&mut self, hash: &str) -> Result<()> {
        query("DELETE FROM sign_ins WHERE hash = $1")
            .bind(hash)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn delete_all_sessions(&mut self) -> Result<()> {
        query("DELETE FROM sign_ins").execute(&mut *self.db).await?;
        Ok(())
    }
}
