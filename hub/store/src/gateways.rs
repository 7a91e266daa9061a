//! Gateways, by the hashes of their credentials.

use postern_model::{GatewayId, GatewayRecord};
use sqlx::{Row as _, query};

use crate::columns::{Columns, Row, from_hex, parse};
use crate::{Change, ReadTx, Result, WriteTx};

impl ReadTx {
    /// Oldest first.
    pub async fn gateways(&mut self) -> Result<Vec<GatewayRecord>> {
        let select = query("SELECT * FROM gateways ORDER BY created_at, id");
        select
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    pub async fn gateway_with_credential(&mut self, hash: &str) -> Result<Option<GatewayRecord>> {
        let row = query("SELECT * FROM gateways WHERE hash = $1")
            .bind(hash)
            .fetch_optional(&mut *self.db)
            .await?;
        row.as_ref().map(read).transpose()
    }
}

impl WriteTx {
    pub async fn save_gateway(&mut self, gateway: &GatewayRecord) -> Result<()> {
        let sql = "INSERT INTO gateways (id, hash, wireguard_key, endpoint, zone, version, created_at, sibling_key,
                                         drained_at, has_mirror)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
                   ON CONFLICT (id) DO UPDATE SET
                     wireguard_key = excluded.wireguard_key, endpoint = excluded.endpoint, zone = excluded.zone,
                     version = excluded.version, sibling_key = excluded.sibling_key, drained_at = excluded.drained_at,
                     has_mirror = excluded.has_mirror";
        query(sql)
            .bind(gateway.id.as_str())
            .bind(&gateway.credential_hash)
            .bind(gateway.wireguard_key.map(hex::encode))
            .bind(gateway.endpoint.map(|endpoint| endpoint.to_string()))
            .bind(&gateway.zone)
            .bind(&gateway.version)
            .bind(gateway.created_at.0)
            .bind(gateway.sibling_key.as_ref().map(hex::encode))
            .bind(gateway.drained_at.map(|time| time.0))
            .bind(i64::from(gateway.has_mirror))
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Gateways);
        Ok(())
    }

    pub async fn delete_gateway(&mut self, id: &GatewayId) -> Result<()> {
        query("DELETE FROM gateways WHERE id = $1")
            .bind(id.as_str())
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Gateways);
        Ok(())
    }
}

fn read(row: &Row) -> Result<GatewayRecord> {
    Ok(GatewayRecord {
        id: row.id("id")?,
        credential_hash: row.try_get("hash")?,
        wireguard_key: row.decoded("wireguard_key", from_hex)?,
        endpoint: row.decoded("endpoint", parse)?,
        zone: row.try_get("zone")?,
        version: row.try_get("version")?,
        sibling_key: row.decoded("sibling_key", from_hex)?,
        drained_at: row.optional_time("drained_at")?,
        has_mirror: row.try_get::<i64, _>("has_mirror")? != 0,
        created_at: row.time("created_at")?,
    })
}
