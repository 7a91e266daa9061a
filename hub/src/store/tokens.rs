//! Join tokens, by their hashes.

use sqlx::{Row as _, query};

use super::{Row, Tx};
use crate::error::Result;

#[derive(Clone, Debug)]
pub struct TokenRecord {
    pub id: String,
    pub hash: String,
    /// The cluster and the pool, or none for a gateway's token.
    pub pool: Option<(String, String)>,
    /// The one named node that it is for.
    pub node: Option<String>,
    pub uses: i64,
    pub used: i64,
    pub expires_at: i64,
    pub revoked_at: Option<i64>,
}

impl TokenRecord {
    /// `revoked`, `used` or `expired`, if it is any of these.
    pub fn fault(&self, now: i64) -> Option<&'static str> {
        match self {
            Self { revoked_at: Some(_), .. } => Some("revoked"),
            _ if self.used >= self.uses => Some("used"),
            _ if now >= self.expires_at => Some("expired"),
            _ => None,
        }
    }
}

impl Tx {
    pub async fn token_with(&mut self, hash: &str) -> Result<Option<TokenRecord>> {
        let row = query("SELECT * FROM tokens WHERE hash = $1").bind(hash).fetch_optional(&mut *self.db).await?;
        row.as_ref().map(read).transpose()
    }

    pub async fn tokens(&mut self) -> Result<Vec<TokenRecord>> {
        query("SELECT * FROM tokens ORDER BY expires_at, id").fetch_all(&mut *self.db).await?.iter().map(read).collect()
    }

    pub async fn save_token(&mut self, token: &TokenRecord) -> Result<()> {
        let sql = "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
                   ON CONFLICT (id) DO UPDATE SET used = $6, revoked_at = $8";
        let (cluster, pool) = token.pool.clone().unzip();
        query(sql)
            .bind(&token.id)
            .bind(&token.hash)
            .bind(cluster)
            .bind(pool)
            .bind(token.uses)
            .bind(token.used)
            .bind(token.expires_at)
            .bind(token.revoked_at)
            .bind(&token.node)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }
}

fn read(row: &Row) -> Result<TokenRecord> {
    Ok(TokenRecord {
        id: row.try_get("id")?,
        hash: row.try_get("hash")?,
        pool: Option::zip(row.try_get("cluster")?, row.try_get("pool")?),
        node: row.try_get("node")?,
        uses: row.try_get("uses")?,
        used: row.try_get("used")?,
        expires_at: row.try_get("expires_at")?,
        revoked_at: row.try_get("revoked_at")?,
    })
}
