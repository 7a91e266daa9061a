//! Nodes, and the identities of those that were forgotten.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use futures_util::{StreamExt, TryStreamExt};
use postern_cloud::InstanceId;
use postern_cluster::Role;
use postern_model::{Actor, ClusterName, NodeId, NodeRecord, Permission, Timestamp};
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe, Row as _, query, query_as, query_scalar};

use crate::columns::{Columns, Row, batches, from_hex, from_json, parse, placeholders, to_json};
use crate::{Change, ReadTx, Result, WriteTx};

type Select<'a> = Query<'a, Any, AnyArguments>;

impl ReadTx {
    pub async fn node(&mut self, id: &NodeId) -> Result<Option<NodeRecord>> {
        self.one_node(query("SELECT * FROM nodes WHERE id = $1").bind(id.as_str()))
            .await
    }

    pub async fn node_named(
        &mut self,
        cluster: &ClusterName,
        name: &str,
    ) -> Result<Option<NodeRecord>> {
        let select = query("SELECT * FROM nodes WHERE cluster = $1 AND name = $2");
        self.one_node(select.bind(cluster.as_str()).bind(name))
            .await
    }

    pub async fn node_with_enrolment_key(&mut self, key: &[u8; 32]) -> Result<Option<NodeRecord>> {
        self.one_node(query("SELECT * FROM nodes WHERE enrolment_key = $1").bind(hex::encode(key)))
            .await
    }

    pub async fn node_with_wireguard_key(&mut self, key: &[u8; 32]) -> Result<Option<NodeRecord>> {
        self.one_node(query("SELECT * FROM nodes WHERE wireguard_key = $1").bind(hex::encode(key)))
            .await
    }

    pub async fn node_on_instance(&mut self, id: &InstanceId) -> Result<Option<NodeRecord>> {
        self.one_node(query("SELECT * FROM nodes WHERE instance_id = $1").bind(id.as_str()))
            .await
    }

    /// A node that joined by a token from this address.
    pub async fn token_node_at(&mut self, address: Ipv4Addr) -> Result<Option<NodeRecord>> {
        let select = query(
            "SELECT * FROM nodes WHERE address = $1 AND instance IS NULL AND state <> 'gone'",
        );
        self.one_node(select.bind(address.to_string())).await
    }

    /// Those of `ids` that exist, in any order.
    pub async fn nodes_with_ids(&mut self, ids: &[NodeId]) -> Result<Vec<NodeRecord>> {
        let mut nodes = Vec::new();
        for ids in batches(ids) {
            let select = query(AssertSqlSafe(format!(
                "SELECT * FROM nodes WHERE id IN {}",
                placeholders(1, ids.len())
            )));
            nodes.extend(
                self.many_nodes(
                    ids.iter()
                        .fold(select, |select, id| select.bind(id.as_str())),
                )
                .await?,
            );
        }
        Ok(nodes)
    }

    /// The nodes of every cluster in any order, with those that are gone.
    pub async fn all_nodes(&mut self) -> Result<Vec<NodeRecord>> {
        self.many_nodes(query("SELECT * FROM nodes")).await
    }

    /// A cluster's nodes, without those that are gone.
    pub async fn nodes(&mut self, cluster: &ClusterName) -> Result<Vec<NodeRecord>> {
        let sql = "SELECT * FROM nodes WHERE cluster = $1 AND state <> 'gone' ORDER BY pool, created_at, name";
        self.many_nodes(query(sql).bind(cluster.as_str())).await
    }

    /// In any order, without those that are gone.
    pub async fn nodes_of_pool(
        &mut self,
        cluster: &ClusterName,
        pool: &str,
    ) -> Result<Vec<NodeRecord>> {
        let sql = "SELECT * FROM nodes WHERE cluster = $1 AND pool = $2 AND state <> 'gone'";
        self.many_nodes(query(sql).bind(cluster.as_str()).bind(pool))
            .await
    }

    /// Oldest first, without those that are gone.
    pub async fn control_planes(&mut self, cluster: &ClusterName) -> Result<Vec<NodeRecord>> {
        let sql =
            "SELECT * FROM nodes WHERE cluster = $1 AND role = 'controlplane' AND state <> 'gone'
                   ORDER BY created_at, name";
        self.many_nodes(query(sql).bind(cluster.as_str())).await
    }

    /// Of every cluster.
    pub async fn gone_nodes(&mut self) -> Result<Vec<NodeRecord>> {
        self.many_nodes(query("SELECT * FROM nodes WHERE state = 'gone'"))
            .await
    }

    pub async fn nodes_of_token(&mut self, token_id: &str) -> Result<Vec<NodeRecord>> {
        self.many_nodes(query("SELECT * FROM nodes WHERE token_id = $1").bind(token_id))
            .await
    }

    pub async fn count_pending_nodes(&mut self, cluster: &ClusterName) -> Result<i64> {
        let sql = "SELECT COUNT(*) FROM nodes WHERE cluster = $1 AND state = 'pending'";
        Ok(query_scalar(sql)
            .bind(cluster.as_str())
            .fetch_one(&mut *self.db)
            .await?)
    }

    /// Whether a node with this one's instance or enrolment key was forgotten.
    pub async fn was_machine_forgotten(&mut self, node: &NodeRecord) -> Result<bool> {
        // Release 0.2.0 kept only an instance's id.
        for identity in machine_identities(node).chain(node.instance_id().map(ToString::to_string))
        {
            if self.has_forgotten(&identity).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub async fn was_node_forgotten(&mut self, id: &NodeId) -> Result<bool> {
        self.has_forgotten(id).await
    }

    /// The ids of the nodes that were forgotten at `time` or later.
    pub async fn forgotten_since(&mut self, time: Timestamp) -> Result<Vec<NodeId>> {
        let ids = query_scalar("SELECT id FROM forgotten_nodes WHERE at >= $1").bind(time.0);
        Ok(ids
            .fetch_all(&mut *self.db)
            .await?
            .into_iter()
            .map(|id: String| id.into())
            .collect())
    }

    /// The id of the node that was last forgotten under this name or id.
    pub async fn forgotten_node(&mut self, wanted: &str, reader: &Actor) -> Result<Option<NodeId>> {
        let select =
            query("SELECT * FROM forgotten_nodes WHERE name = $1 OR id = $1 ORDER BY at DESC");
        for row in select.bind(wanted).fetch_all(&mut *self.db).await? {
            if reader.may_in(Permission::Read, row.optional_id("cluster")?.as_ref()) {
                return row.id("id").map(Some);
            }
        }
        Ok(None)
    }

    /// When each of these nodes was last known to be connected, if it ever was.
    pub async fn last_seen(&mut self, ids: &[&NodeId]) -> Result<HashMap<NodeId, Timestamp>> {
        let mut times = HashMap::new();
        for ids in batches(ids) {
            let select = query_as::<_, (String, i64)>(AssertSqlSafe(format!(
                "SELECT id, last_seen_at FROM nodes WHERE last_seen_at IS NOT NULL AND id IN {}",
                placeholders(1, ids.len())
            )));
            let rows = ids
                .iter()
                .fold(select, |select, id| select.bind(id.as_str()))
                .fetch_all(&mut *self.db)
                .await?;
            times.extend(rows.into_iter().map(|(id, at)| (id.into(), Timestamp(at))));
        }
        Ok(times)
    }

    async fn has_forgotten(&mut self, identity: &str) -> Result<bool> {
        let select = query("SELECT identity FROM forgotten WHERE identity = $1").bind(identity);
        Ok(select.fetch_optional(&mut *self.db).await?.is_some())
    }

    async fn one_node(&mut self, select: Select<'_>) -> Result<Option<NodeRecord>> {
        select
            .fetch_optional(&mut *self.db)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }

    /// Row by row, since the driver's form of ten thousand rows is slow to hold and to free.
    async fn many_nodes(&mut self, select: Select<'_>) -> Result<Vec<NodeRecord>> {
        select
            .fetch(&mut *self.db)
            .map(|row| read(&row?))
            .try_collect()
            .await
    }
}

impl WriteTx {
    /// Adds a node, or writes what can change of one.
    pub async fn save_node(&mut self, node: &NodeRecord) -> Result<()> {
        let sql =
            "INSERT INTO nodes (id, name, cluster, pool, role, state, reason, enrolment_key, address, instance_id,
                                      instance, generation, wireguard_key, tunnel_address, hostname, agent_version,
                                      alert, created_at, token_id, progress)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20)
                   ON CONFLICT (id) DO UPDATE SET
                     state = excluded.state, reason = excluded.reason, enrolment_key = excluded.enrolment_key,
                     address = excluded.address, generation = excluded.generation,
                     wireguard_key = excluded.wireguard_key, tunnel_address = excluded.tunnel_address,
                     hostname = excluded.hostname, agent_version = excluded.agent_version, alert = excluded.alert,
                     token_id = excluded.token_id, progress = excluded.progress";
        query(sql)
            .bind(node.id.as_str())
            .bind(&node.name)
            .bind(node.cluster.as_str())
            .bind(&node.pool)
            .bind(node.role.to_string())
            .bind(node.state.to_string())
            .bind(&node.reason)
            .bind(node.enrolment_key.map(hex::encode))
            .bind(node.address.map(|address| address.to_string()))
            .bind(node.instance_id().map(InstanceId::as_str))
            .bind(node.instance.as_ref().map(to_json).transpose()?)
            .bind(node.generation)
            .bind(node.wireguard_key.map(hex::encode))
            .bind(node.tunnel_address.map(|address| address.to_string()))
            .bind(&node.hostname)
            .bind(&node.agent_version)
            .bind(&node.alert)
            .bind(node.created_at.0)
            .bind(&node.token_id)
            .bind(to_json(&node.progress)?)
            .execute(&mut *self.db)
            .await?;
        self.note_change_to(node);
        Ok(())
    }

    /// Writes the progress of these nodes, and nothing else of them.
    pub async fn save_progress_of(&mut self, nodes: &[&NodeRecord]) -> Result<()> {
        for nodes in batches(nodes) {
            let mut update = query(AssertSqlSafe(format!(
                "WITH changed (id, progress) AS (VALUES {})
                 UPDATE nodes SET progress = changed.progress FROM changed WHERE nodes.id = changed.id",
                placeholders(nodes.len(), 2)
            )));
            for node in nodes {
                update = update.bind(node.id.as_str()).bind(to_json(&node.progress)?);
                self.note_change_to(node);
            }
            update.execute(&mut *self.db).await?;
        }
        Ok(())
    }

    /// Deletes a node. Should its machine enrol again, it waits for an operator.
    pub async fn forget_node(&mut self, node: &NodeRecord) -> Result<()> {
        query("DELETE FROM nodes WHERE id = $1")
            .bind(node.id.as_str())
            .execute(&mut *self.db)
            .await?;
        for identity in machine_identities(node).chain([node.id.to_string()]) {
            let insert =
                query("INSERT INTO forgotten (identity) VALUES ($1) ON CONFLICT DO NOTHING");
            insert.bind(identity).execute(&mut *self.db).await?;
        }
        let insert = query(
            "INSERT INTO forgotten_nodes (id, name, at, cluster) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        );
        insert
            .bind(node.id.as_str())
            .bind(&node.name)
            .bind(self.now().0)
            .bind(node.cluster.as_str())
            .execute(&mut *self.db)
            .await?;
        self.note_change_to(node);
        Ok(())
    }

    /// This is no part of a [`NodeRecord`], so no change is announced.
    pub async fn note_seen(&mut self, ids: &[&NodeId], Timestamp(at): Timestamp) -> Result<()> {
        for ids in batches(ids) {
            let sql = format!(
                "UPDATE nodes SET last_seen_at = {at} WHERE id IN {}",
                placeholders(1, ids.len())
            );
            let update = ids.iter().fold(query(AssertSqlSafe(sql)), |update, id| {
                update.bind(id.as_str())
            });
            update.execute(&mut *self.db).await?;
        }
        Ok(())
    }

    fn note_change_to(&mut self, node: &NodeRecord) {
        self.changes.push(Change::Node {
            id: node.id.clone(),
            cluster: node.cluster.clone(),
        });
    }
}

/// What the node's machine would be known by, were it to enrol again.
fn machine_identities(node: &NodeRecord) -> impl Iterator<Item = String> + use<> {
    let instance = node
        .instance
        .as_ref()
        .map(|it| format!("{}@{}", it.id, it.launched_at.0));
    instance
        .into_iter()
        .chain(node.enrolment_key.map(hex::encode))
}

fn read(row: &Row) -> Result<NodeRecord> {
    let role = |text: &str| {
        Role::NAMES
            .into_iter()
            .find(|(name, _)| *name == text)
            .map(|(_, role)| role)
    };
    Ok(NodeRecord {
        id: row.id("id")?,
        name: row.try_get("name")?,
        cluster: row.id("cluster")?,
        pool: row.try_get("pool")?,
        role: row.required("role", role)?,
        state: row.required("state", parse)?,
        reason: row.try_get("reason")?,
        enrolment_key: row.decoded("enrolment_key", from_hex)?,
        address: row.decoded("address", parse)?,
        instance: row.decoded("instance", from_json)?,
        generation: row.try_get("generation")?,
        wireguard_key: row.decoded("wireguard_key", from_hex)?,
        tunnel_address: row.decoded("tunnel_address", parse)?,
        hostname: row.try_get("hostname")?,
        agent_version: row.try_get("agent_version")?,
        alert: row.try_get("alert")?,
        created_at: row.time("created_at")?,
        token_id: row.try_get("token_id")?,
        progress: row.required("progress", from_json)?,
    })
}
