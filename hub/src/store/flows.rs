//! The flow log. It has a writer of its own, so that a flood of records never delays an approval.

use std::collections::HashSet;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use anyhow::Context;
use postern_os::clock::now;
use postern_proto::v1::Flow;
use prost::Message;
use sqlx::{Any, AnyConnection, AssertSqlSafe, Transaction, query, query_as, query_scalar};
use tokio::sync::watch;

use super::engine::{Engine, Location, Schema, placeholders};
use super::{News, tallies, tether};
use crate::error::Result;

pub(super) const FLOWS: Schema = Schema {
    migrations: &[include_str!("../../migrations/flows-0001.sql"), include_str!("../../migrations/flows-0002.sql")],
    sqlite_setup: "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL",
    // Room for the inner pages of a full log, which one look-up after another would otherwise read again.
    sqlite_readers_cache: "PRAGMA cache_size = -2000",
    postgres_history: "_sqlx_migrations_flows",
    postgres_write: "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(2)",
};
/// No honest record is near this, and with it a limit on records is a limit on size.
const RECORD_LIMIT: usize = 2048;
const PAGE: u32 = 2000;
/// A gateway ends a flow that has been idle for four hours, and renews any other's record within an hour.
const LONGEST_SILENCE: i64 = 5 * 3600 + 600;
/// Each size of a statement is prepared once, and a connection keeps a hundred.
pub(super) const ROWS_AT_ONCE: usize = 32;

pub struct FlowStore {
    pub(super) engine: Engine,
    /// The number of the latest record.
    latest: watch::Sender<i64>,
    /// What that was when the log was last trimmed, which is each time that a twentieth of its room has been written.
    trimmed_at: AtomicI64,
    retention: Duration,
    max_records: u32,
}

/// One run of a gateway, from its start to its end.
#[derive(Clone, Debug, Default)]
pub struct GatewayRun {
    pub gateway: String,
    pub run: String,
}

#[derive(Clone, Debug, Default)]
pub struct FlowFilter {
    pub cluster: Option<String>,
    pub node_id: Option<String>,
    pub verdict: Option<&'static str>,
    pub since: i64,
}

/// Reads the records that match a filter, oldest first, a page at a time.
pub struct Cursor<'a> {
    store: &'a FlowStore,
    filter: FlowFilter,
    after: i64,
    latest: watch::Receiver<i64>,
}

impl FlowStore {
    pub async fn open(location: Location, retention: Duration, max_records: u32) -> anyhow::Result<Self> {
        let engine = Engine::open(location, &FLOWS).await?;
        let latest = query_scalar("SELECT COALESCE(MAX(number), 0) FROM flows").fetch_one(&engine.readers()).await?;
        Ok(Self { engine, latest: watch::Sender::new(latest), trimmed_at: 0.into(), retention, max_records })
    }

    /// Returns how many of them no store would take.
    pub async fn add(&self, from: &GatewayRun, flows: &[Flow]) -> Result<usize> {
        let storable: Vec<&Flow> = flows.iter().filter(|flow| can_be_stored(flow)).collect();
        let refused = flows.len() - storable.len();
        self.write(self.engine.write().await?, from, storable).await.map(|()| refused)
    }

    /// Closes the records that a gateway has left open in any run but this one. It can never close them itself.
    pub async fn close_all_but(&self, current: &GatewayRun) -> Result<()> {
        let sql = "SELECT record FROM flows WHERE open_in <> '' AND open_in LIKE $1 AND open_in <> $2 LIMIT $3";
        loop {
            let mut tx = self.engine.write().await?;
            let select = query_scalar(sql).bind(format!("{} %", current.gateway)).bind(current.key());
            let mut flows = decode(select.bind(i64::from(PAGE)).fetch_all(&mut *tx).await?)?;
            if flows.is_empty() {
                return Ok(());
            }
            flows.iter_mut().for_each(close_as_lost);
            self.write(tx, current, flows.iter().collect()).await?;
        }
    }

    async fn write(&self, mut tx: Transaction<'static, Any>, from: &GatewayRun, mut flows: Vec<&Flow>) -> Result<()> {
        let stored: i64 = query_scalar("SELECT COALESCE(MAX(number), 0) FROM flows").fetch_one(&mut *tx).await?;
        let mut number = stored.max(*self.latest.borrow());
        // Only the last of each, since one statement may not write a row twice.
        let mut seen = HashSet::new();
        flows.reverse();
        flows.retain(|flow| seen.insert(&flow.id));
        flows.reverse();
        tallies::add(&mut tx, &flows).await?;
        for flows in flows.chunks(ROWS_AT_ONCE) {
            let mut insert = query(AssertSqlSafe(format!(
                "INSERT INTO flows VALUES {} ON CONFLICT (id) DO UPDATE SET number = excluded.number,
                 verdict = excluded.verdict, last_at = excluded.last_at, record = excluded.record,
                 open_in = excluded.open_in",
                placeholders(flows.len(), 8)
            )));
            for flow in flows {
                number += 1;
                insert = insert.bind(number).bind(&flow.id).bind(&flow.cluster).bind(&flow.node_id);
                insert = insert.bind(&flow.verdict).bind(flow.last_at).bind(flow.encode_to_vec());
                insert = insert.bind(if flow.open { from.key() } else { String::new() });
            }
            insert.execute(&mut *tx).await?;
        }
        if number - self.trimmed_at.load(Ordering::Relaxed) > i64::from(self.max_records / 20) {
            self.trim(&mut tx).await?;
            self.trimmed_at.store(number, Ordering::Relaxed);
        }
        if self.engine.is_shared() {
            tether::tell(&mut tx, [News::Flows(number)]).await?;
        }
        tx.commit().await?;
        self.note_latest(number);
        Ok(())
    }

    /// All records up to `number` have been committed, by this hub or another.
    pub fn note_latest(&self, number: i64) {
        self.latest.send_modify(|latest| *latest = number.max(*latest));
    }

    pub fn reconnect(&self) {
        self.engine.reconnect();
    }

    /// Takes from the nodes that have the most, so that a flood erases only its own node's history.
    async fn trim(&self, tx: &mut AnyConnection) -> Result<()> {
        let sql = "SELECT node_id, COUNT(*) FROM flows GROUP BY node_id ORDER BY 2";
        let counts: Vec<(String, i64)> = query_as(sql).fetch_all(&mut *tx).await?;
        let mut room = i64::from(self.max_records - self.max_records / 20);
        for (index, (node_id, count)) in counts.iter().enumerate() {
            let kept = (room / (counts.len() - index) as i64).min(*count);
            room -= kept;
            if kept < *count {
                let sql = "DELETE FROM flows WHERE number IN
                           (SELECT number FROM flows WHERE node_id = $1 ORDER BY number LIMIT $2)";
                query(sql).bind(node_id).bind(count - kept).execute(&mut *tx).await?;
            }
        }
        Ok(())
    }

    pub async fn drop_old(&self) -> Result<()> {
        let oldest = now().saturating_sub_unsigned(self.retention.as_secs());
        let mut tx = self.engine.write().await?;
        query("DELETE FROM flows WHERE last_at < $1").bind(oldest).execute(&mut *tx).await?;
        tallies::trim(&mut tx, oldest).await?;
        Ok(tx.commit().await?)
    }

    pub fn subscribe(&self) -> watch::Receiver<i64> {
        self.latest.subscribe()
    }

    /// Newest first.
    pub async fn latest(&self, filter: &FlowFilter, limit: u32) -> Result<Vec<Flow>> {
        decode(self.select(filter, 0, "DESC", limit, 0).await?.into_iter().map(|(_, record)| record).collect())
    }

    /// Starts at the first match, or with `last`, that many before the end.
    pub async fn cursor(&self, filter: FlowFilter, last: Option<u32>) -> Result<Cursor<'_>> {
        let mut after = 0;
        if let Some(last) = last {
            after = self.select(&filter, 0, "DESC", 1, last).await?.pop().map_or(0, |(number, _)| number);
        }
        Ok(Cursor { store: self, filter, after, latest: self.latest.subscribe() })
    }

    /// Numbers and records. Only the filters that are set go into the statement, so that it can use their index.
    async fn select(
        &self,
        filter: &FlowFilter,
        after: i64,
        order: &'static str,
        limit: u32,
        skip: u32,
    ) -> Result<Vec<(i64, Vec<u8>)>> {
        // `||` keeps the planner off the index by verdict where the one by node is better.
        let cluster = if filter.node_id.is_some() { "cluster || ''" } else { "cluster" };
        let given =
            [(cluster, filter.cluster.as_deref()), ("node_id", filter.node_id.as_deref()), ("verdict", filter.verdict)];
        let given: Vec<_> = given.into_iter().filter_map(|(column, value)| Some((column, value?))).collect();
        let tests: String = given.iter().zip(5..).map(|((column, _), n)| format!(" AND {column} = ${n}")).collect();
        // And `+ 0` off the one by age, since the order is by number.
        let select = query_as(AssertSqlSafe(format!(
            "SELECT number, record FROM flows WHERE number > $1 AND last_at + 0 >= $2{tests}
             ORDER BY number {order} LIMIT $3 OFFSET $4"
        )));
        let select = select.bind(after).bind(filter.since).bind(i64::from(limit)).bind(i64::from(skip));
        let select = given.into_iter().fold(select, |select, (_, value)| select.bind(value));
        Ok(select.fetch_all(&self.engine.readers()).await?)
    }
}

impl Cursor<'_> {
    /// `None` when it has caught up.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Flow>>> {
        let latest = *self.latest.borrow_and_update();
        let rows = self.store.select(&self.filter, self.after, "ASC", PAGE, 0).await?;
        self.after = rows.last().map_or(latest.max(self.after), |(number, _)| *number);
        Ok(Some(decode(rows.into_iter().map(|(_, record)| record).collect())?).filter(|flows| !flows.is_empty()))
    }

    pub async fn wait_for_more(&mut self) {
        let _ = self.latest.changed().await;
    }
}

impl GatewayRun {
    fn key(&self) -> String {
        format!("{} {}", self.gateway, self.run)
    }
}

/// A record that has been open and silent for longer than any flow can be has lost its gateway, and is read as closed.
pub(super) fn decode(records: Vec<Vec<u8>>) -> Result<Vec<Flow>> {
    let flows: Result<Vec<_>, _> = records.iter().map(|record| Flow::decode(&record[..])).collect();
    let mut flows = flows.context("the flow log holds a damaged record")?;
    let too_long_ago = now() - LONGEST_SILENCE;
    flows.iter_mut().filter(|flow| flow.open && flow.last_at < too_long_ago).for_each(close_as_lost);
    Ok(flows)
}

fn close_as_lost(flow: &mut Flow) {
    flow.open = false;
    flow.ended_by = Some("gateway-lost".into());
}

/// PostgreSQL takes no NUL in text, and one record must not cost a whole batch.
fn can_be_stored(flow: &Flow) -> bool {
    let texts = [&flow.id, &flow.cluster, &flow.node_id, &flow.verdict].into_iter();
    flow.encoded_len() <= RECORD_LIMIT && !texts.chain(&flow.host).chain(&flow.address).any(|text| text.contains('\0'))
}
