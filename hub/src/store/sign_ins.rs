//! The console's links and cookies, by their hashes.

use postern_os::clock::now;
use sqlx::{query, query_scalar};

use super::{Tx, UserRecord};
use crate::error::Result;

/// Of each kind, for one user. The oldest makes way.
const MOST_AT_ONCE: i64 = 32;

#[derive(Clone, Copy)]
pub enum Pass {
    Link,
    Cookie,
}

impl Pass {
    fn name(self) -> &'static str {
        ["link", "cookie"][self as usize]
    }
}

impl Tx {
    pub async fn add_pass(&mut self, kind: Pass, hash: &str, user: &UserRecord, seconds: i64) -> Result<()> {
        let sql = "DELETE FROM sign_ins WHERE ends_at <= $1 OR (kind = $2 AND user_hash = $3 AND hash NOT IN
                   (SELECT hash FROM sign_ins WHERE kind = $2 AND user_hash = $3 ORDER BY ends_at DESC LIMIT $4))";
        query(sql).bind(now()).bind(kind.name()).bind(&user.hash).bind(MOST_AT_ONCE - 1).execute(&mut *self.db).await?;
        let insert = query("INSERT INTO sign_ins VALUES ($1, $2, $3, $4)").bind(hash).bind(kind.name());
        insert.bind(&user.hash).bind(now() + seconds).execute(&mut *self.db).await?;
        Ok(())
    }

    /// If the pass has not ended, and its user is still one.
    pub async fn user_with_pass(&mut self, kind: Pass, hash: &str) -> Result<Option<UserRecord>> {
        let sql = "SELECT user_hash FROM sign_ins WHERE hash = $1 AND kind = $2 AND ends_at > $3";
        let owner = query_scalar(sql).bind(hash).bind(kind.name()).bind(now()).fetch_optional(&mut *self.db).await?;
        let Some::<String>(owner) = owner else { return Ok(None) };
        self.user_with(&owner).await
    }

    pub async fn delete_pass(&mut self, hash: &str) -> Result<()> {
        query("DELETE FROM sign_ins WHERE hash = $1").bind(hash).execute(&mut *self.db).await?;
        Ok(())
    }

    pub async fn delete_passes(&mut self) -> Result<()> {
        query("DELETE FROM sign_ins").execute(&mut *self.db).await?;
        Ok(())
    }
}
