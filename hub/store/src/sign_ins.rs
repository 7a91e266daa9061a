//! The console's one-time links and its cookies, by their hashes.

use sqlx::{query, query_scalar};

use crate::{ReadTx, Result, WriteTx};

/// Of each kind, for one user. The oldest makes way.
const MOST_AT_ONCE: i64 = 32;

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ConsoleToken {
    Link,
    Cookie,
}

impl ReadTx {
    /// The credential that the link or the cookie stands for, unless it has ended.
    pub async fn credential_of_sign_in(
        &mut self,
        kind: ConsoleToken,
        hash: &str,
    ) -> Result<Option<String>> {
        let sql = "SELECT user_hash FROM sign_ins WHERE hash = $1 AND kind = $2 AND ends_at > $3";
        let select = query_scalar(sql)
            .bind(hash)
            .bind(kind.to_string())
            .bind(self.now().0);
        Ok(select.fetch_optional(&mut *self.db).await?)
    }
}

impl WriteTx {
    pub async fn add_sign_in(
        &mut self,
        kind: ConsoleToken,
        hash: &str,
        credential: &str,
        seconds: i64,
    ) -> Result<()> {
        let now = self.now();
        let sql = "DELETE FROM sign_ins WHERE ends_at <= $1 OR (kind = $2 AND user_hash = $3 AND hash NOT IN
                   (SELECT hash FROM sign_ins WHERE kind = $2 AND user_hash = $3 ORDER BY ends_at DESC LIMIT $4))";
        let delete = query(sql)
            .bind(now.0)
            .bind(kind.to_string())
            .bind(credential)
            .bind(MOST_AT_ONCE - 1);
        delete.execute(&mut *self.db).await?;
        query("INSERT INTO sign_ins (hash, kind, user_hash, ends_at) VALUES ($1, $2, $3, $4)")
            .bind(hash)
            .bind(kind.to_string())
            .bind(credential)
            .bind((now + seconds).0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn delete_sign_in(&mut self, hash: &str) -> Result<()> {
        query("DELETE FROM sign_ins WHERE hash = $1")
            .bind(hash)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn delete_all_sign_ins(&mut self) -> Result<()> {
        query("DELETE FROM sign_ins").execute(&mut *self.db).await?;
        Ok(())
    }
}
