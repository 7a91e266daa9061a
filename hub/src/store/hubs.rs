//! The hubs that share a database, and the lease that one of them holds.

use std::net::SocketAddr;

use sqlx::{Row as _, query, query_scalar};

use super::{Row, Setup, State, Topic, Tx, required};
use crate::error::Result;
use crate::keys::new_id;

/// The setting that holds the leader's term.
const LEASE: &str = "lease";
/// The setting that holds the address of the hub that was there before any other.
const FIRST: &str = "first_hub";

#[derive(Clone, Debug, PartialEq)]
pub struct HubRecord {
    /// For nodes, gateways and other hubs.
    pub address: SocketAddr,
    pub operator_address: String,
    pub version: String,
    /// Set while it runs.
    pub term: Option<String>,
}

impl Tx {
    /// By address.
    pub async fn hubs(&mut self) -> Result<Vec<HubRecord>> {
        let rows = query("SELECT * FROM hubs").fetch_all(&mut *self.db).await?;
        let mut hubs = rows.iter().map(read).collect::<Result<Vec<_>>>()?;
        hubs.sort_by_key(|hub| hub.address);
        Ok(hubs)
    }

    /// All but its term. Returns whether it is new.
    pub async fn save_hub(&mut self, hub: &HubRecord) -> Result<bool> {
        let all = self.hubs().await?;
        if all.is_empty() {
            self.set_setting(FIRST, &hub.address.to_string()).await?;
        }
        let known = all.into_iter().find(|known| known.address == hub.address);
        // Its row is left alone if it can be, since a lock on that would keep others from throwing the hub out.
        if known.as_ref().is_none_or(|it| (&it.operator_address, &it.version) != (&hub.operator_address, &hub.version))
        {
            let sql = "INSERT INTO hubs VALUES ($1, $2, $3, NULL, 0, NULL)
                       ON CONFLICT (address) DO UPDATE SET operator_address = $2, version = $3";
            let insert = query(sql).bind(hub.address.to_string()).bind(&hub.operator_address).bind(&hub.version);
            insert.execute(&mut *self.db).await?;
            self.touched.push(Topic::Hubs);
        }
        if known.is_none() {
            self.revise_clusters().await?;
        }
        Ok(known.is_none())
    }

    /// Returns false if it is running.
    pub async fn delete_hub(&mut self, address: SocketAddr) -> Result<bool> {
        let delete = query("DELETE FROM hubs WHERE address = $1 AND term IS NULL").bind(address.to_string());
        let is_deleted = delete.execute(&mut *self.db).await?.rows_affected() > 0;
        self.touched.push(Topic::Hubs);
        self.revise_clusters().await.map(|()| is_deleted)
    }

    /// The hub that holds the lease. That ends with its term.
    pub async fn leader(&mut self) -> Result<Option<HubRecord>> {
        let sql = "SELECT * FROM hubs WHERE term = (SELECT value FROM settings WHERE name = $1)";
        query(sql).bind(LEASE).fetch_optional(&mut *self.db).await?.as_ref().map(read).transpose()
    }

    /// Unless it is held. Returns whether `term` holds it now.
    pub async fn take_lease(&mut self, term: &str) -> Result<bool> {
        if self.leader().await?.is_none() {
            self.set_setting(LEASE, term).await?;
        }
        self.holds_lease(term).await
    }

    /// In a write, the answer stays true until the commit as far as any other writer can tell.
    pub async fn holds_lease(&mut self, term: &str) -> Result<bool> {
        Ok(self.leader().await?.is_some_and(|leader| leader.term.as_deref() == Some(term)))
    }

    /// None while the first is alone, so that a move from SQLite rolls nothing out.
    pub(super) async fn hubs_in_configs(&mut self) -> Result<Vec<SocketAddr>> {
        let (hubs, first) = (self.hubs().await?, self.setting(FIRST).await?);
        Ok(match &hubs[..] {
            [only] if Some(only.address.to_string()) == first => Vec::new(),
            all => all.iter().map(|hub| hub.address).collect(),
        })
    }

    /// The names of the nodes whose configs may name none of the hubs that there are.
    pub async fn nodes_with_no_hub(&mut self) -> Result<Vec<String>> {
        let hubs: Vec<String> = self.hubs().await?.iter().map(|hub| hub.address.to_string()).collect();
        let first = self.setting(FIRST).await?.unwrap_or_default();
        let names_a_hub = |setup: &Setup| {
            let named = setup.inputs.split_once(' ').map_or(&*first, |(_, named)| named);
            named.split(' ').any(|named| hubs.iter().any(|hub| hub == named))
        };
        let mut nodes = self.nodes(None).await?;
        nodes.retain(|node| node.state == State::Configured && !node.progress.setups().all(names_a_hub));
        Ok(nodes.into_iter().map(|node| node.name).collect())
    }

    /// Machine configs name the hubs.
    async fn revise_clusters(&mut self) -> Result<()> {
        let names: Vec<String> = query_scalar("SELECT name FROM clusters").fetch_all(&mut *self.db).await?;
        for name in names {
            let update = query("UPDATE clusters SET revision = $2 WHERE name = $1").bind(&name).bind(new_id());
            update.execute(&mut *self.db).await?;
            self.touched.extend([Topic::Assignments, Topic::Cluster(name)]);
        }
        Ok(())
    }
}

fn read(row: &Row) -> Result<HubRecord> {
    Ok(HubRecord {
        address: required(row, "address", |text| text.parse().ok())?,
        operator_address: row.try_get("operator_address")?,
        version: row.try_get("version")?,
        term: row.try_get("term")?,
    })
}
