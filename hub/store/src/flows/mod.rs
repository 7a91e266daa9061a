//! The flow log. It has a writer of its own, so that a flood of records never delays an approval.

mod archive;
mod read;
mod tallies;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use anyhow::Context;
use postern_model::{GatewayId, Timestamp};
use postern_os::clock::Clock;
use postern_proto::Flow;
use prost::Message;
pub use read::{Cursor, FlowFilter};
use ring::digest::{SHA256, digest};
use sqlx::{Any, AnyConnection, AssertSqlSafe, Transaction, query, query_as, query_scalar};
pub use tallies::{SECONDS_IN_A_BAR, SECONDS_TALLIED};
use tokio::sync::watch;

use crate::columns::{batches, placeholders};
use crate::engine::{Engine, Location, Schema};
use crate::lease_connection::notify;
use crate::{News, Result};

pub(crate) const FLOWS: Schema = Schema {
    migrations: &[
        include_str!("../../migrations/flows-0001.sql"),
        include_str!("../../migrations/flows-0002.sql"),
        include_str!("../../migrations/flows-0003.sql"),
    ],
    copied_tables: &["flows", "traffic", "destinations", "archived"],
    sqlite_setup: "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL",
    // Room for the inner pages of a full log, which one look-up after another would otherwise read again.
    sqlite_readers_cache: "PRAGMA cache_size = -2000",
    postgres_history: "_sqlx_migrations_flows",
    postgres_write: "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(2)",
};
/// No honest record is near this many bytes, and with it a limit on records is a limit on size.
const RECORD_LIMIT: usize = 3072;
const PAGE: u32 = 2000;
/// A gateway ends a flow that has been idle for four hours, and renews any other's record within an hour.
const LONGEST_SILENCE: i64 = 5 * 3600 + 600;

pub struct FlowStore {
    engine: Engine,
    clock: Arc<dyn Clock>,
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
    pub gateway: GatewayId,
    pub run: String,
}

impl FlowStore {
    pub async fn open(
        location: Location,
        retention: Duration,
        max_records: u32,
        clock: Arc<dyn Clock>,
    ) -> anyhow::Result<Self> {
        let engine = Engine::open(location, &FLOWS).await?;
        // The log may have run empty, and no number that the archive has may be given out again.
        let latest = query_scalar("SELECT COALESCE(MAX(number), 0) FROM (SELECT MAX(number) AS number FROM flows UNION SELECT number FROM archived) AS known")
            .fetch_one(&engine.readers())
            .await?;
        Ok(Self {
            engine,
            clock,
            latest: watch::Sender::new(latest),
            trimmed_at: 0.into(),
            retention,
            max_records,
        })
    }

    /// Returns how many of the records no store would take.
    pub async fn add(&self, from: &GatewayRun, flows: &[Flow]) -> Result<usize> {
        let storable: Vec<&Flow> = flows.iter().filter(|flow| can_be_stored(flow)).collect();
        let refused = flows.len() - storable.len();
        self.write(self.engine.write().await?, from, storable)
            .await?;
        Ok(refused)
    }

    /// Closes the records that a gateway has left open in any run but this one. It can never close them itself.
    pub async fn close_all_but(&self, current: &GatewayRun) -> Result<()> {
        let sql = "SELECT record FROM flows WHERE open_in <> '' AND open_in LIKE $1 AND open_in <> $2 LIMIT $3";
        loop {
            let mut tx = self.engine.write().await?;
            let select = query_scalar(sql)
                .bind(format!("{} %", current.gateway))
                .bind(current.key());
            let records: Vec<Vec<u8>> = select.bind(i64::from(PAGE)).fetch_all(&mut *tx).await?;
            if records.is_empty() {
                return Ok(());
            }
            let mut flows = self.decode_all(&records)?;
            flows.iter_mut().for_each(close_as_lost);
            self.write(tx, current, flows.iter().collect()).await?;
        }
    }

    pub async fn drop_old(&self, now: Timestamp) -> Result<()> {
        let oldest = Timestamp(now.0.saturating_sub_unsigned(self.retention.as_secs()));
        let mut tx = self.engine.write().await?;
        query("DELETE FROM flows WHERE last_at < $1 AND number <= $2")
            .bind(oldest.0)
            .bind(self.last_deletable(&mut tx).await?)
            .execute(&mut *tx)
            .await?;
        tallies::trim(&mut tx, now, oldest).await?;
        Ok(tx.commit().await?)
    }

    /// Notes that all records up to `number` have been committed, by this hub or another.
    pub fn note_latest(&self, number: i64) {
        self.latest
            .send_modify(|latest| *latest = number.max(*latest));
    }

    /// Changes whenever records are written.
    pub fn subscribe(&self) -> watch::Receiver<i64> {
        self.latest.subscribe()
    }

    pub fn reconnect(&self) {
        self.engine.reconnect();
    }

    async fn write(
        &self,
        mut tx: Transaction<'static, Any>,
        from: &GatewayRun,
        mut flows: Vec<&Flow>,
    ) -> Result<()> {
        let stored: i64 = query_scalar("SELECT COALESCE(MAX(number), 0) FROM flows")
            .fetch_one(&mut *tx)
            .await?;
        let mut number = stored.max(*self.latest.borrow());
        // Only the last record with each id is kept, since one statement may not write a row twice.
        let mut seen = HashSet::new();
        flows.reverse();
        flows.retain(|flow| seen.insert(&flow.id));
        flows.reverse();
        self.tally(&mut tx, &flows).await?;
        for flows in batches(&flows) {
            let mut insert = query(AssertSqlSafe(format!(
                "INSERT INTO flows (number, id, cluster, node_id, verdict, last_at, record, open_in, kind, times)
                 VALUES {} ON CONFLICT (id) DO UPDATE SET
                   number = excluded.number, verdict = excluded.verdict, last_at = excluded.last_at,
                   record = excluded.record, open_in = excluded.open_in, kind = excluded.kind, times = excluded.times",
                placeholders(flows.len(), 10)
            )));
            for flow in flows {
                number += 1;
                insert = insert
                    .bind(number)
                    .bind(&flow.id)
                    .bind(&flow.cluster)
                    .bind(&flow.node_id)
                    .bind(&flow.verdict)
                    .bind(flow.last_at)
                    .bind(flow.encode_to_vec())
                    .bind(if flow.open { from.key() } else { String::new() })
                    .bind(kind_of(flow))
                    .bind(i64::from(u32::try_from(flow.count).unwrap_or(u32::MAX)));
            }
            insert.execute(&mut *tx).await?;
        }
        if number - self.trimmed_at.load(Ordering::Relaxed) > i64::from(self.max_records / 20) {
            self.trim(&mut tx).await?;
            self.trimmed_at.store(number, Ordering::Relaxed);
        }
        if self.engine.is_shared() {
            notify(&mut tx, &[News::Flows(number)]).await?;
        }
        tx.commit().await?;
        self.note_latest(number);
        Ok(())
    }

    /// Takes from the nodes that have the most records, so that a flood erases only its own node's history.
    async fn trim(&self, tx: &mut AnyConnection) -> Result<()> {
        let sql = "SELECT node_id, COUNT(*) FROM flows GROUP BY node_id ORDER BY 2";
        let counts: Vec<(String, i64)> = query_as(sql).fetch_all(&mut *tx).await?;
        let deletable = self.last_deletable(tx).await?;
        let mut room = i64::from(self.max_records - self.max_records / 20);
        for (index, (node_id, count)) in counts.iter().enumerate() {
            let kept = (room / (counts.len() - index) as i64).min(*count);
            room -= kept;
            if kept < *count {
                let sql = "DELETE FROM flows WHERE number IN
                           (SELECT number FROM flows WHERE node_id = $1 AND number <= $3 ORDER BY number LIMIT $2)";
                query(sql)
                    .bind(node_id)
                    .bind(count - kept)
                    .bind(deletable)
                    .execute(&mut *tx)
                    .await?;
            }
        }
        Ok(())
    }

    /// A record that has been open and silent for longer than any flow can be has lost its gateway, and is read as closed.
    fn decode(&self, record: &[u8]) -> Result<Flow> {
        let mut flow = Flow::decode(record).context("the flow log holds a damaged record")?;
        if flow.open && self.clock.now() - Timestamp(flow.last_at) > LONGEST_SILENCE {
            close_as_lost(&mut flow);
        }
        Ok(flow)
    }

    fn decode_all(&self, records: &[Vec<u8>]) -> Result<Vec<Flow>> {
        records.iter().map(|record| self.decode(record)).collect()
    }
}

impl GatewayRun {
    fn key(&self) -> String {
        format!("{} {}", self.gateway, self.run)
    }
}

/// A hash of all in a record that says what was tried and how it was judged.
fn kind_of(flow: &Flow) -> i64 {
    let essence = Flow {
        host: flow.host.clone(),
        address: flow.address.clone(),
        port: flow.port,
        protocol: flow.protocol.clone(),
        verdict: flow.verdict.clone(),
        observed: flow.observed,
        rule: flow.rule.clone(),
        code: flow.code.clone(),
        resolved: flow.resolved,
        pool: flow.pool.clone(),
        namespace: flow.namespace.clone(),
        service_account: flow.service_account.clone(),
        image: flow.image.clone(),
        bytes_sent: flow.bytes_sent.min(1),
        ..Flow::default()
    };
    let hash = digest(&SHA256, &essence.encode_to_vec());
    i64::from_be_bytes(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

fn close_as_lost(flow: &mut Flow) {
    flow.open = false;
    flow.ended_by = Some("gateway-lost".into());
}

/// PostgreSQL takes no NUL in text, and one record must not cost a whole batch.
fn can_be_stored(flow: &Flow) -> bool {
    let texts = [&flow.id, &flow.cluster, &flow.node_id, &flow.verdict].into_iter();
    flow.encoded_len() <= RECORD_LIMIT
        && !texts
            .chain(&flow.host)
            .chain(&flow.address)
            .chain(&flow.namespace)
            .any(|text| text.contains('\0'))
}
