//! Gateways, by the hashes of their credentials.

use std::net::SocketAddr;

use sqlx::{Row as _, query};

use super::{Row, Topic, Tx, decoded, from_hex};
use crate::error::Result;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GatewayRecord {
    pub id: String,
    pub hash: String,
    /// These five are known once it has connected.
    pub wireguard_key: Option<[u8; 32]>,
    pub endpoint: Option<SocketAddr>,
    pub zone: Option<String>,
    pub version: Option<String>,
    pub sibling_key: Option<Vec<u8>>,
    pub created_at: i64,
    pub drained_at: Option<i64>,
}

impl Tx {
    /// Oldest first.
    pub async fn gateways(&mut self) -> Result<Vec<GatewayRecord>> {
        query("SELECT * FROM gateways ORDER BY created_at, id")
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    pub async fn gateway_with(&mut self, hash: &str) -> Result<Option<GatewayRecord>> {
        Ok(self.gateways().await?.into_iter().find(|gateway| gateway.hash == hash))
    }

    pub async fn save_gateway(&mut self, gateway: &GatewayRecord) -> Result<()> {
        let sql = "INSERT INTO gateways VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
                   ON CONFLICT (id) DO UPDATE SET wireguard_key = $3, endpoint = $4, zone = $5, version = $6,
                                                  sibling_key = $8, drained_at = $9";
        query(sql)
            .bind(&gateway.id)
            .bind(&gateway.hash)
            .bind(gateway.wireguard_key.map(hex::encode))
            .bind(gateway.endpoint.map(|endpoint| endpoint.to_string()))
            .bind(&gateway.zone)
            .bind(&gateway.version)
            .bind(gateway.created_at)
            .bind(gateway.sibling_key.as_ref().map(hex::encode))
            .bind(gateway.drained_at)
            .execute(&mut *self.db)
            .await?;
        self.touched.extend([Topic::Assignments, Topic::Gateways]);
        Ok(())
    }

    pub async fn delete_gateway(&mut self, id: &str) -> Result<()> {
        query("DELETE FROM gateways WHERE id = $1").bind(id).execute(&mut *self.db).await?;
        self.touched.extend([Topic::Assignments, Topic::Gateways]);
        Ok(())
    }
}

fn read(row: &Row) -> Result<GatewayRecord> {
    Ok(GatewayRecord {
        id: row.try_get("id")?,
        hash: row.try_get("hash")?,
        wireguard_key: decoded(row, "wireguard_key", from_hex)?,
        endpoint: decoded(row, "endpoint", |text| text.parse().ok())?,
        zone: row.try_get("zone")?,
        version: row.try_get("version")?,
        sibling_key: decoded(row, "sibling_key", |text| hex::decode(text).ok())?,
        drained_at: row.try_get("drained_at")?,
        created_at: row.try_get("created_at")?,
    })
}
