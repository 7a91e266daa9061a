//! Nodes, and their tunnel addresses.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use futures_util::{StreamExt, TryStreamExt};
use ipnet::Ipv4Net;
use postern_cluster::Role;
use serde::{Deserialize, Serialize};
use sqlx::{Row as _, query, query_as, query_scalar};

use super::{NodeProgress, Row, Topic, Tx, decoded, from_hex, from_json, required, to_json};
use crate::error::{Error, Result};

/// The setting that holds the tunnel address that was given out last.
const LAST: &str = "last_tunnel_address";

#[derive(Clone, Debug)]
pub struct NodeRecord {
    pub id: String,
    pub name: String,
    pub cluster: String,
    pub pool: String,
    pub role: Role,
    pub state: State,
    pub reason: String,
    pub enrolment_key: Option<[u8; 32]>,
    /// Where it enrolled from.
    pub address: Option<IpAddr>,
    pub instance: Option<InstanceRecord>,
    /// Of its credential.
    pub generation: i64,
    pub wireguard_key: Option<[u8; 32]>,
    pub tunnel_address: Option<Ipv4Addr>,
    pub hostname: Option<String>,
    pub agent_version: Option<String>,
    pub alert: Option<String>,
    pub created_at: i64,
    pub token_id: Option<String>,
    pub progress: NodeProgress,
}

/// What AWS vouched for when the node enrolled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstanceRecord {
    pub id: String,
    pub account: String,
    pub region: String,
    pub zone: String,
    pub group: String,
    pub image: String,
    pub private_address: Ipv4Addr,
    pub launched_at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending,
    Approved,
    /// It has used its credential, so it has its config and gets no other this way.
    Configured,
    Rejected,
    Revoked,
    /// Out of the cluster. Its record is kept for a while, for its history and for what it may have left behind.
    Gone,
}

impl State {
    const NAMES: [(&str, Self); 6] = [
        ("pending", Self::Pending),
        ("approved", Self::Approved),
        ("configured", Self::Configured),
        ("rejected", Self::Rejected),
        ("revoked", Self::Revoked),
        ("gone", Self::Gone),
    ];

    pub fn is_admitted(self) -> bool {
        matches!(self, Self::Approved | Self::Configured)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].0)
    }
}

impl NodeRecord {
    /// A pending node with nothing else known of it.
    pub fn new(cluster: &str, pool: &postern_cluster::Pool) -> Self {
        let id = crate::keys::new_id();
        Self {
            name: format!("{}-{id}", pool.name),
            id,
            cluster: cluster.into(),
            pool: pool.name.clone(),
            role: pool.role,
            state: State::Pending,
            reason: String::new(),
            enrolment_key: None,
            address: None,
            instance: None,
            generation: 1,
            wireguard_key: None,
            tunnel_address: None,
            hostname: None,
            agent_version: None,
            alert: None,
            created_at: postern_os::clock::now(),
            token_id: None,
            progress: NodeProgress::default(),
        }
    }

    pub fn instance_id(&self) -> Option<&str> {
        self.instance.as_ref().map(|instance| instance.id.as_str())
    }

    /// As operators see it. To all else a node that is leaving is what it was, since it keeps its tunnel to the end.
    pub fn shown_state(&self) -> String {
        if self.progress.departure.is_some() && self.state != State::Gone {
            "leaving".into()
        } else {
            self.state.to_string()
        }
    }

    /// What it would be known by again, were it to enrol again.
    fn identities(&self) -> impl Iterator<Item = String> {
        self.instance_id().map(str::to_owned).into_iter().chain(self.enrolment_key.map(hex::encode))
    }
}

impl Tx {
    pub async fn node(&mut self, id: &str) -> Result<Option<NodeRecord>> {
        self.one_node("SELECT * FROM nodes WHERE id = $1", id).await
    }

    pub async fn node_with_enrolment_key(&mut self, key: &[u8]) -> Result<Option<NodeRecord>> {
        self.one_node("SELECT * FROM nodes WHERE enrolment_key = $1", &hex::encode(key)).await
    }

    pub async fn node_with_wireguard_key(&mut self, key: &[u8]) -> Result<Option<NodeRecord>> {
        self.one_node("SELECT * FROM nodes WHERE wireguard_key = $1", &hex::encode(key)).await
    }

    pub async fn node_on_instance(&mut self, instance_id: &str) -> Result<Option<NodeRecord>> {
        self.one_node("SELECT * FROM nodes WHERE instance_id = $1", instance_id).await
    }

    pub async fn token_node_at(&mut self, address: Ipv4Addr) -> Result<Option<NodeRecord>> {
        self.one_node(
            "SELECT * FROM nodes WHERE address = $1 AND instance_id IS NULL AND state <> 'gone'",
            &address.to_string(),
        )
        .await
    }

    /// All but those that are gone.
    pub async fn nodes(&mut self, cluster: Option<&str>) -> Result<Vec<NodeRecord>> {
        self.nodes_where(cluster, false).await
    }

    pub async fn gone_nodes(&mut self, cluster: Option<&str>) -> Result<Vec<NodeRecord>> {
        self.nodes_where(cluster, true).await
    }

    pub async fn control_planes(&mut self, cluster: &str) -> Result<Vec<NodeRecord>> {
        let sql = "SELECT * FROM nodes WHERE cluster = $1 AND role = 'controlplane' AND state <> 'gone' ORDER BY created_at, name";
        query(sql).bind(cluster).fetch_all(&mut *self.db).await?.iter().map(read).collect()
    }

    pub async fn nodes_of_token(&mut self, token_id: &str) -> Result<Vec<NodeRecord>> {
        let sql = "SELECT * FROM nodes WHERE token_id = $1";
        query(sql).bind(token_id).fetch_all(&mut *self.db).await?.iter().map(read).collect()
    }

    pub async fn node_named(&mut self, cluster: &str, name: &str) -> Result<Option<NodeRecord>> {
        let query = query("SELECT * FROM nodes WHERE cluster = $1 AND name = $2").bind(cluster).bind(name);
        query.fetch_optional(&mut *self.db).await?.as_ref().map(read).transpose()
    }

    /// Those in which `text` is found, pending ones first and the longest waiting at the top.
    pub async fn search_nodes(&mut self, text: &str, skip: u32, limit: u32) -> Result<Vec<NodeRecord>> {
        let sql = "SELECT * FROM nodes WHERE id IN (SELECT id FROM nodes WHERE state <> 'gone' AND
                     LOWER(id || ' ' || name || ' ' || cluster || '/' || pool || ' ' || state || ' '
                           || COALESCE(address, '') || ' ' || COALESCE(tunnel_address, '')) LIKE $1 ESCAPE '!'
                     ORDER BY state <> 'pending', created_at, name LIMIT $2 OFFSET $3)
                   ORDER BY state <> 'pending', created_at, name";
        let literal = text.to_lowercase().replace('!', "!!").replace('%', "!%").replace('_', "!_");
        let query = query(sql).bind(format!("%{literal}%")).bind(i64::from(limit)).bind(i64::from(skip));
        query.fetch_all(&mut *self.db).await?.iter().map(read).collect()
    }

    /// By pool and state.
    pub async fn count_nodes(&mut self, cluster: &str) -> Result<Vec<(String, String, i64)>> {
        let sql = "SELECT pool, state, COUNT(*) FROM nodes WHERE cluster = $1 GROUP BY pool, state";
        Ok(query_as(sql).bind(cluster).fetch_all(&mut *self.db).await?)
    }

    pub async fn pending_count(&mut self, cluster: &str) -> Result<i64> {
        let sql = "SELECT COUNT(*) FROM nodes WHERE cluster = $1 AND state = 'pending'";
        Ok(query_scalar(sql).bind(cluster).fetch_one(&mut *self.db).await?)
    }

    /// Adds a node, or writes what can change of one.
    pub async fn save_node(&mut self, node: &NodeRecord) -> Result<()> {
        let sql = "INSERT INTO nodes
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20)
                   ON CONFLICT (id) DO UPDATE SET state = $6, reason = $7, enrolment_key = $8, address = $9,
                   generation = $12, wireguard_key = $13, tunnel_address = $14, hostname = $15, agent_version = $16,
                   alert = $17, token_id = $19, progress = $20";
        query(sql)
            .bind(&node.id)
            .bind(&node.name)
            .bind(&node.cluster)
            .bind(&node.pool)
            .bind(node.role.to_string())
            .bind(node.state.to_string())
            .bind(&node.reason)
            .bind(node.enrolment_key.map(hex::encode))
            .bind(node.address.map(|address| address.to_string()))
            .bind(node.instance_id())
            .bind(node.instance.as_ref().map(to_json).transpose()?)
            .bind(node.generation)
            .bind(node.wireguard_key.map(hex::encode))
            .bind(node.tunnel_address.map(|address| address.to_string()))
            .bind(&node.hostname)
            .bind(&node.agent_version)
            .bind(&node.alert)
            .bind(node.created_at)
            .bind(&node.token_id)
            .bind(to_json(&node.progress)?)
            .execute(&mut *self.db)
            .await?;
        self.touch(node);
        Ok(())
    }

    pub async fn forget_node(&mut self, node: &NodeRecord) -> Result<()> {
        query("DELETE FROM nodes WHERE id = $1").bind(&node.id).execute(&mut *self.db).await?;
        for identity in node.identities().chain([node.id.clone()]) {
            query("INSERT INTO forgotten VALUES ($1) ON CONFLICT DO NOTHING")
                .bind(identity)
                .execute(&mut *self.db)
                .await?;
        }
        self.touch(node);
        Ok(())
    }

    pub async fn was_forgotten(&mut self, node: &NodeRecord) -> Result<bool> {
        for identity in node.identities() {
            if self.has_forgotten(&identity).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub async fn has_forgotten(&mut self, identity: &str) -> Result<bool> {
        let found = query("SELECT identity FROM forgotten WHERE identity = $1").bind(identity);
        Ok(found.fetch_optional(&mut *self.db).await?.is_some())
    }

    pub async fn is_taken(&mut self, tunnel_address: Ipv4Addr) -> Result<bool> {
        Ok(self.one_node("SELECT * FROM nodes WHERE tunnel_address = $1", &tunnel_address.to_string()).await?.is_some())
    }

    /// Goes round the range, so that an address is reused as late as can be. The first is the resolver's.
    pub async fn free_tunnel_address(&mut self, range: Ipv4Net) -> Result<Ipv4Addr> {
        let last = self.setting(LAST).await?.and_then(|text| text.parse::<Ipv4Addr>().ok());
        let done = last.map_or(0, |last| last.to_bits().saturating_sub(range.network().to_bits() + 1)) as usize;
        let all = range.hosts().skip(1);
        for address in all.clone().skip(done).chain(all.take(done)) {
            if !self.is_taken(address).await? {
                self.set_setting(LAST, &address.to_string()).await?;
                return Ok(address);
            }
        }
        Err(Error::OverLimit(format!("the tunnel range {range} is full; forget the nodes that are gone")))
    }

    /// Has the next addresses come from well after the last. Past the end of the range they start again.
    pub async fn skip_tunnel_addresses(&mut self) -> Result<()> {
        let Some(range) = self.setting("tunnel_range").await?.and_then(|text| text.parse::<Ipv4Net>().ok()) else {
            return Ok(());
        };
        let last = self.setting(LAST).await?.and_then(|text| text.parse().ok()).unwrap_or(range.network()).to_bits();
        let next = range.network().to_bits()
            | (last.wrapping_add(range.hostmask().to_bits() / 4) & range.hostmask().to_bits());
        self.set_setting(LAST, &Ipv4Addr::from(next).to_string()).await
    }

    fn touch(&mut self, node: &NodeRecord) {
        self.touched.extend([Topic::Node(node.id.clone()), Topic::Cluster(node.cluster.clone())]);
        // One that has gone or begun again has lost an address, which gateways must hear of too.
        let had_address = node.tunnel_address.is_some() || node.generation > 1 || node.state == State::Gone;
        self.touched.extend(had_address.then_some(Topic::Gateways));
    }

    async fn nodes_where(&mut self, cluster: Option<&str>, are_gone: bool) -> Result<Vec<NodeRecord>> {
        let sql = "SELECT * FROM nodes WHERE ($1 IS NULL OR cluster = $1) AND (state = 'gone') = $2
                   ORDER BY cluster, pool, created_at, name";
        // Row by row, since the driver's form of ten thousand is slow to hold and to free.
        query(sql).bind(cluster).bind(are_gone).fetch(&mut *self.db).map(|row| read(&row?)).try_collect().await
    }

    async fn one_node(&mut self, sql: &'static str, value: &str) -> Result<Option<NodeRecord>> {
        query(sql).bind(value).fetch_optional(&mut *self.db).await?.as_ref().map(read).transpose()
    }
}

fn read(row: &Row) -> Result<NodeRecord> {
    fn named<T: Copy>(names: &[(&str, T)], text: &str) -> Option<T> {
        names.iter().find(|(name, _)| *name == text).map(|(_, value)| *value)
    }
    Ok(NodeRecord {
        id: row.try_get("id")?,
        name: row.try_get("name")?,
        cluster: row.try_get("cluster")?,
        pool: row.try_get("pool")?,
        role: required(row, "role", |text| named(&Role::NAMES, text))?,
        state: required(row, "state", |text| named(&State::NAMES, text))?,
        reason: row.try_get("reason")?,
        enrolment_key: decoded(row, "enrolment_key", from_hex)?,
        address: decoded(row, "address", |text| text.parse().ok())?,
        instance: decoded(row, "instance", from_json)?,
        generation: row.try_get("generation")?,
        wireguard_key: decoded(row, "wireguard_key", from_hex)?,
        tunnel_address: decoded(row, "tunnel_address", |text| text.parse().ok())?,
        hostname: row.try_get("hostname")?,
        agent_version: row.try_get("agent_version")?,
        alert: row.try_get("alert")?,
        created_at: row.try_get("created_at")?,
        token_id: row.try_get("token_id")?,
        progress: required(row, "progress", from_json)?,
    })
}
