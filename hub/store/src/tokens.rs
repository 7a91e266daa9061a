//! Join tokens, by their hashes.

use postern_model::{TokenPurpose, TokenRecord};
use sqlx::{Row as _, query};

use crate::columns::{Columns, Row};
use crate::{ReadTx, Result, WriteTx};

impl ReadTx {
    pub async fn token_with_hash(&mut self, hash: &str) -> Result<Option<TokenRecord>> {
        let row = query("SELECT * FROM tokens WHERE hash = $1")
            .bind(hash)
            .fetch_optional(&mut *self.db)
            .await?;
        row.as_ref().map(read).transpose()
    }

    pub async fn tokens(&mut self) -> Result<Vec<TokenRecord>> {
        query("SELECT * FROM tokens ORDER BY expires_at, id")
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }
}

impl WriteTx {
    pub async fn save_token(&mut self, token: &TokenRecord) -> Result<()> {
        let sql = "INSERT INTO tokens (id, hash, cluster, pool, node, uses, used, expires_at, revoked_at, created_by)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
                   ON CONFLICT (id) DO UPDATE SET used = excluded.used, revoked_at = excluded.revoked_at";
        let (cluster, pool, node) = match &token.purpose {
            TokenPurpose::Gateway => (None, None, None),
            TokenPurpose::Node {
                cluster,
                pool,
                name,
            } => (Some(cluster.as_str()), Some(pool), name.as_ref()),
        };
        query(sql)
            .bind(&token.id)
            .bind(&token.hash)
            .bind(cluster)
            .bind(pool)
            .bind(node)
            .bind(i64::from(token.uses))
            .bind(i64::from(token.used))
            .bind(token.expires_at.0)
            .bind(token.revoked_at.map(|time| time.0))
            .bind(&token.created_by)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }
}

fn read(row: &Row) -> Result<TokenRecord> {
    let count = |column: &str| row.try_get::<i64, _>(column).map(|count| count as u32);
    let purpose = match row.optional_id("cluster")? {
        Some(cluster) => TokenPurpose::Node {
            cluster,
            pool: row.try_get("pool")?,
            name: row.try_get("node")?,
        },
        None => TokenPurpose::Gateway,
    };
    Ok(TokenRecord {
        id: row.try_get("id")?,
        hash: row.try_get("hash")?,
        purpose,
        uses: count("uses")?,
        used: count("used")?,
        expires_at: row.time("expires_at")?,
        revoked_at: row.optional_time("revoked_at")?,
        created_by: row.try_get("created_by")?,
    })
}
