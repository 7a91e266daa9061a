//! The hubs that share a database, and which of them leads.
//!
//! Each running hub has a lease, whose id is in the column `term`. The leader's id is in [`Setting::Lease`] too.

use std::net::SocketAddr;

use postern_model::{AppliedConfig, HubRecord, NodeState};
use sqlx::{Row as _, query};

use crate::columns::{Columns, Row, parse};
use crate::{Change, ReadTx, Result, Setting, WriteTx};

impl ReadTx {
    /// In the order of their addresses.
    pub async fn hubs(&mut self) -> Result<Vec<HubRecord>> {
        let rows = query("SELECT * FROM hubs").fetch_all(&mut *self.db).await?;
        let mut hubs = rows.iter().map(read).collect::<Result<Vec<_>>>()?;
        hubs.sort_by_key(|hub| hub.address);
        Ok(hubs)
    }

    /// A hub leads until its lease ends.
    pub async fn leader(&mut self) -> Result<Option<HubRecord>> {
        let sql =
            "SELECT * FROM hubs WHERE term = (SELECT value FROM settings WHERE name = 'lease')";
        query(sql)
            .fetch_optional(&mut *self.db)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }

    /// The names of the nodes whose configs may name none of the hubs that there are.
    pub async fn nodes_with_no_hub(&mut self) -> Result<Vec<String>> {
        let hubs: Vec<String> = self
            .hubs()
            .await?
            .iter()
            .map(|hub| hub.address.to_string())
            .collect();
        let first: String = self.setting(Setting::FirstHub).await?.unwrap_or_default();
        let names_a_hub = |config: &AppliedConfig| {
            let named = config
                .inputs
                .split_once(' ')
                .map_or(&*first, |(_, named)| named);
            named
                .split(' ')
                .any(|named| hubs.iter().any(|hub| hub == named))
        };
        let mut nodes = self.all_nodes().await?;
        nodes.retain(|node| {
            node.state == NodeState::Configured && !node.progress.configs().all(names_a_hub)
        });
        let mut names: Vec<String> = nodes.into_iter().map(|node| node.name).collect();
        names.sort();
        Ok(names)
    }

    pub(crate) async fn leads(&mut self, lease: &str) -> Result<bool> {
        Ok(self
            .leader()
            .await?
            .is_some_and(|leader| leader.lease.as_deref() == Some(lease)))
    }

    /// Empty while the first hub is alone, so that a move from SQLite rolls nothing out.
    pub(crate) async fn hubs_in_configs(&mut self) -> Result<Vec<SocketAddr>> {
        let first = self.setting(Setting::FirstHub).await?;
        Ok(match &self.hubs().await?[..] {
            [only] if Some(only.address) == first => Vec::new(),
            all => all.iter().map(|hub| hub.address).collect(),
        })
    }
}

impl WriteTx {
    /// Writes all of a hub but its lease. Returns whether the hub is new.
    pub async fn save_hub(&mut self, hub: &HubRecord) -> Result<bool> {
        let all = self.hubs().await?;
        if all.is_empty() {
            self.set_setting(Setting::FirstHub, &hub.address.to_string())
                .await?;
        }
        let known = all.into_iter().find(|known| known.address == hub.address);
        let is_current = |it: &HubRecord| {
            it.operator_address == hub.operator_address && it.version == hub.version
        };
        // Its row is left alone if it can be, since a lock on that would keep others from ending the hub's lease.
        if !known.as_ref().is_some_and(is_current) {
            let sql = "INSERT INTO hubs (address, operator_address, version, due_at) VALUES ($1, $2, $3, 0)
                       ON CONFLICT (address) DO UPDATE SET
                         operator_address = excluded.operator_address, version = excluded.version";
            let insert = query(sql)
                .bind(hub.address.to_string())
                .bind(&hub.operator_address)
                .bind(&hub.version);
            insert.execute(&mut *self.db).await?;
            self.changes.push(Change::Hubs);
        }
        if known.is_none() {
            self.revise_clusters().await?;
        }
        Ok(known.is_none())
    }

    /// Returns false if the hub is running.
    pub async fn delete_hub(&mut self, address: SocketAddr) -> Result<bool> {
        let delete =
            query("DELETE FROM hubs WHERE address = $1 AND term IS NULL").bind(address.to_string());
        let is_deleted = delete.execute(&mut *self.db).await?.rows_affected() > 0;
        self.changes.push(Change::Hubs);
        self.revise_clusters().await?;
        Ok(is_deleted)
    }

    /// Makes the hub with this lease the leader, unless another is. Returns whether it leads now.
    pub async fn take_the_lead(&mut self, lease: &str) -> Result<bool> {
        if self.leader().await?.is_none() {
            self.set_setting(Setting::Lease, lease).await?;
        }
        self.leads(lease).await
    }

    /// Gives each cluster a new revision, since machine configs name the hubs.
    async fn revise_clusters(&mut self) -> Result<()> {
        for name in self.cluster_names().await? {
            self.revise_cluster(&name).await?;
        }
        Ok(())
    }
}

fn read(row: &Row) -> Result<HubRecord> {
    Ok(HubRecord {
        address: row.required("address", parse)?,
        operator_address: row.try_get("operator_address")?,
        version: row.try_get("version")?,
        lease: row.try_get("term")?,
    })
}
