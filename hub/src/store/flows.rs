//! The flow log. It has a database of its own, so that a flood of records never delays an approval.

use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use anyhow::Context;
use postern_proto::text::now;
use postern_proto::v1::Flow;
use prost::Message;
use sqlx::sqlite::SqliteSynchronous;
use sqlx::{Transaction, query, query_as, query_scalar};
use tokio::sync::watch;

use super::{Db, Pools, open, tallies};
use crate::error::Result;

const MIGRATIONS: &[&str] = &[include_str!("../../migrations/flows-0001.sql")];
/// No honest record is near this, and with it a limit on records is a limit on size.
const RECORD_LIMIT: usize = 2048;
const PAGE: u32 = 2000;

pub struct FlowStore {
    pub(super) pools: Pools,
    /// The number of the latest record.
    latest: watch::Sender<i64>,
    /// What that was when the log was last trimmed, which is each time that a twentieth of its room has been written.
    trimmed_at: AtomicI64,
    retention: Duration,
    max_records: u32,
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

/// The `+ 0` keeps the planner off the index by age, since the order is by number.
macro_rules! matching {
    ($columns:literal, $rest:literal) => {
        concat!(
            "SELECT ",
            $columns,
            " FROM flows WHERE ($1 IS NULL OR cluster = $1) AND ($2 IS NULL OR node_id = $2)",
            " AND ($3 IS NULL OR verdict = $3) AND last_at + 0 >= $4 ",
            $rest
        )
    };
}

impl FlowStore {
    pub async fn open(path: &Path, retention: Duration, max_records: u32) -> anyhow::Result<Self> {
        let pools = open(path, SqliteSynchronous::Normal, MIGRATIONS).await?;
        let latest = query_scalar("SELECT COALESCE(MAX(number), 0) FROM flows").fetch_one(&pools.readers).await?;
        Ok(Self { pools, latest: watch::Sender::new(latest), trimmed_at: 0.into(), retention, max_records })
    }

    pub async fn add(&self, flows: &[Flow]) -> Result<()> {
        let mut tx = self.pools.writer.begin().await?;
        let stored: i64 = query_scalar("SELECT COALESCE(MAX(number), 0) FROM flows").fetch_one(&mut *tx).await?;
        let mut number = stored.max(*self.latest.borrow());
        let flows: Vec<&Flow> = flows.iter().filter(|flow| flow.encoded_len() <= RECORD_LIMIT).collect();
        tallies::add(&mut tx, &flows).await?;
        for flow in flows {
            number += 1;
            let sql = "INSERT INTO flows VALUES ($1, $2, $3, $4, $5, $6, $7)
                       ON CONFLICT (id) DO UPDATE SET number = $1, verdict = $5, last_at = $6, record = $7";
            let query = query(sql).bind(number).bind(&flow.id).bind(&flow.cluster).bind(&flow.node_id);
            query.bind(&flow.verdict).bind(flow.last_at).bind(flow.encode_to_vec()).execute(&mut *tx).await?;
        }
        if number - self.trimmed_at.load(Ordering::Relaxed) > i64::from(self.max_records / 20) {
            self.trim(&mut tx).await?;
            self.trimmed_at.store(number, Ordering::Relaxed);
        }
        tx.commit().await?;
        self.latest.send_modify(|latest| *latest = number.max(*latest));
        Ok(())
    }

    /// Takes from the nodes that have the most, so that a flood erases only its own node's history.
    async fn trim(&self, tx: &mut Transaction<'_, Db>) -> Result<()> {
        let sql = "SELECT node_id, COUNT(*) FROM flows GROUP BY node_id ORDER BY 2";
        let counts: Vec<(String, i64)> = query_as(sql).fetch_all(&mut **tx).await?;
        let mut room = i64::from(self.max_records - self.max_records / 20);
        for (index, (node_id, count)) in counts.iter().enumerate() {
            let kept = (room / (counts.len() - index) as i64).min(*count);
            room -= kept;
            if kept < *count {
                let sql = "DELETE FROM flows WHERE number IN
                           (SELECT number FROM flows WHERE node_id = $1 ORDER BY number LIMIT $2)";
                query(sql).bind(node_id).bind(count - kept).execute(&mut **tx).await?;
            }
        }
        Ok(())
    }

    pub async fn drop_old(&self) -> Result<()> {
        let oldest = now().saturating_sub_unsigned(self.retention.as_secs());
        query("DELETE FROM flows WHERE last_at < $1").bind(oldest).execute(&self.pools.writer).await?;
        tallies::trim(&self.pools.writer, oldest).await
    }

    pub fn subscribe(&self) -> watch::Receiver<i64> {
        self.latest.subscribe()
    }

    /// Newest first.
    pub async fn latest_of_cluster(&self, cluster: &str, verdict: &str, limit: u32) -> Result<Vec<Flow>> {
        let sql = "SELECT record FROM flows WHERE cluster = $1 AND verdict = $2 ORDER BY number DESC LIMIT $3";
        decode(query_scalar(sql).bind(cluster).bind(verdict).bind(limit).fetch_all(&self.pools.readers).await?)
    }

    /// Newest first.
    pub async fn latest_of_node(&self, node_id: &str, limit: u32) -> Result<Vec<Flow>> {
        let sql = "SELECT record FROM flows WHERE node_id = $1 ORDER BY number DESC LIMIT $2";
        decode(query_scalar(sql).bind(node_id).bind(limit).fetch_all(&self.pools.readers).await?)
    }

    /// Newest first. A cursor would not use the index by node.
    pub async fn denials_of_node(&self, node_id: &str, since: i64, limit: u32) -> Result<Vec<Flow>> {
        let sql = "SELECT record FROM flows WHERE node_id = $1 AND verdict = 'denied' AND last_at >= $2
                   ORDER BY number DESC LIMIT $3";
        decode(query_scalar(sql).bind(node_id).bind(since).bind(limit).fetch_all(&self.pools.readers).await?)
    }

    /// Starts at the first match, or with `last`, that many before the end.
    pub async fn cursor(&self, filter: FlowFilter, last: Option<u32>) -> Result<Cursor<'_>> {
        let mut after = None;
        if let Some(last) = last {
            let query = query_scalar(matching!("number", "ORDER BY number DESC LIMIT 1 OFFSET $5"));
            let query = query.bind(&filter.cluster).bind(&filter.node_id).bind(filter.verdict).bind(filter.since);
            after = query.bind(i64::from(last)).fetch_optional(&self.pools.readers).await?;
        }
        Ok(Cursor { store: self, filter, after: after.unwrap_or(0), latest: self.latest.subscribe() })
    }
}

impl Cursor<'_> {
    /// `None` when it has caught up.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Flow>>> {
        let (latest, filter) = (*self.latest.borrow_and_update(), &self.filter);
        let query = query_as(matching!("number, record", "AND number > $5 ORDER BY number LIMIT $6"));
        let query = query.bind(&filter.cluster).bind(&filter.node_id).bind(filter.verdict).bind(filter.since);
        let rows: Vec<(i64, Vec<u8>)> = query.bind(self.after).bind(PAGE).fetch_all(&self.store.pools.readers).await?;
        self.after = rows.last().map_or(latest.max(self.after), |(number, _)| *number);
        Ok(Some(decode(rows.into_iter().map(|(_, record)| record).collect())?).filter(|flows| !flows.is_empty()))
    }

    pub async fn wait_for_more(&mut self) {
        let _ = self.latest.changed().await;
    }
}

pub(super) fn decode(records: Vec<Vec<u8>>) -> Result<Vec<Flow>> {
    let flows: Result<Vec<_>, _> = records.iter().map(|record| Flow::decode(&record[..])).collect();
    Ok(flows.context("the flow log holds a damaged record")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_log_keeps_the_latest_of_each_record_within_its_age_and_size() {
        let dir = tempfile::tempdir().unwrap();
        let store = FlowStore::open(&dir.path().join("flows.db"), Duration::from_secs(100), 3).await.unwrap();
        let flow =
            |id: &str, age: i64, count: u64| Flow { id: id.into(), last_at: now() - age, count, ..Flow::default() };
        let kept = async |last| -> Vec<_> {
            let page = store.cursor(FlowFilter::default(), last).await.unwrap().next_page().await.unwrap();
            page.unwrap().into_iter().map(|flow| format!("{}{}", flow.id, flow.count)).collect()
        };

        store
            .add(&[flow("a", 0, 1), flow("b", 0, 1), flow("old", 500, 1), flow("c", 0, 1), flow("b", 0, 2)])
            .await
            .unwrap();
        assert_eq!(kept(None).await, ["old1", "c1", "b2"]);
        assert_eq!(kept(Some(1)).await, ["b2"]);
        store.drop_old().await.unwrap();
        assert_eq!(kept(None).await, ["c1", "b2"]);

        let flood: Vec<_> =
            (0..50).map(|n| Flow { node_id: "flooder".into(), ..flow(&format!("f{n}-"), 0, 1) }).collect();
        store.add(&flood).await.unwrap();
        assert_eq!(kept(None).await, ["b2", "f48-1", "f49-1"], "another node keeps its share");
    }
}
