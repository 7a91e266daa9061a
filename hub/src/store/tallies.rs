//! Sums of the last day's flow records, kept as they come, so that a chart never reads the log.

use std::collections::HashMap;

use postern_os::clock::now;
use postern_proto::v1::Flow;
use sqlx::{AnyConnection, AssertSqlSafe, query, query_as, query_scalar};

use super::FlowStore;
use super::engine::placeholders;
use super::flows::{ROWS_AT_ONCE, decode};
use crate::error::Result;

pub const SECONDS_TALLIED: i64 = 24 * 60 * 60;
pub const SECONDS_IN_A_BAR: i64 = 15 * 60;
/// For each cluster, verdict and hour. A node can ask for names without end.
const NAMES_KEPT: i64 = 200;

/// It must come before `flows`, whose ids differ, are stored: a record that replaces another counts only for what it adds.
pub(super) async fn add(tx: &mut AnyConnection, flows: &[&Flow]) -> Result<()> {
    let mut counted: HashMap<String, (i64, i64)> = HashMap::new();
    for flows in flows.chunks(ROWS_AT_ONCE) {
        let sql = format!("SELECT record FROM flows WHERE id IN {}", placeholders(1, flows.len()));
        let select = flows.iter().fold(query_scalar(AssertSqlSafe(sql)), |select, flow| select.bind(&flow.id));
        let earlier = decode(select.fetch_all(&mut *tx).await?)?;
        counted.extend(earlier.iter().map(|flow| (flow.id.clone(), amounts(flow))));
    }

    let (mut traffic, mut destinations, at) = (HashMap::<_, i64>::new(), HashMap::<_, i64>::new(), now());
    for flow in flows {
        let (bytes, times) = amounts(flow);
        let (old_bytes, old_times) = counted.get(&flow.id).copied().unwrap_or_default();
        let bytes = (bytes - old_bytes).max(0);
        *traffic.entry(&flow.cluster).or_default() += bytes;
        let amount = if flow.verdict == "denied" { (times - old_times).max(0) } else { bytes };
        if let Some(name) = flow.host.as_ref().or(flow.address.as_ref()).filter(|_| amount > 0) {
            *destinations.entry((&flow.cluster, &flow.verdict, name)).or_default() += amount;
        }
    }
    for (cluster, bytes) in traffic {
        let sql = "INSERT INTO traffic VALUES ($1, $2, $3)
                   ON CONFLICT (at, cluster) DO UPDATE SET bytes = traffic.bytes + $3";
        query(sql).bind(at - at % SECONDS_IN_A_BAR).bind(cluster).bind(bytes).execute(&mut *tx).await?;
    }
    for ((cluster, verdict, name), amount) in destinations {
        let sql = "INSERT INTO destinations VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (cluster, verdict, name, at) DO UPDATE SET amount = destinations.amount + $5";
        query(sql).bind(cluster).bind(verdict).bind(name).bind(at - at % 3600).bind(amount).execute(&mut *tx).await?;
    }
    Ok(())
}

/// Names are kept no longer than their records, the `oldest` of which may be less than a day old.
pub(super) async fn trim(tx: &mut AnyConnection, oldest: i64) -> Result<()> {
    let start = now() - SECONDS_TALLIED;
    query("DELETE FROM traffic WHERE at < $1").bind(start).execute(&mut *tx).await?;
    let sql = "DELETE FROM destinations WHERE at < $1 OR (cluster, verdict, name, at) IN
               (SELECT cluster, verdict, name, at FROM
                 (SELECT *, ROW_NUMBER() OVER (PARTITION BY cluster, verdict, at ORDER BY amount DESC) AS place
                  FROM destinations) AS ranked
                WHERE place > $2)";
    query(sql).bind(start.max(oldest - oldest % 3600)).bind(NAMES_KEPT).execute(&mut *tx).await?;
    Ok(())
}

/// Bytes and times. Each is capped far above any that is true, so that no sum overflows.
fn amounts(flow: &Flow) -> (i64, i64) {
    let capped = |amount: u64| amount.min(1 << 44) as i64;
    (capped(flow.bytes_sent) + capped(flow.bytes_received), capped(flow.count))
}

impl FlowStore {
    /// The start of each bar that has any, and its bytes.
    pub async fn traffic(&self) -> Result<Vec<(i64, i64)>> {
        let sql = "SELECT at, CAST(SUM(bytes) AS BIGINT) FROM traffic GROUP BY at";
        Ok(query_as(sql).fetch_all(&self.engine.readers()).await?)
    }

    /// The ten with the most bytes if allowed, or the most times if denied.
    pub async fn top(&self, cluster: &str, verdict: &str) -> Result<Vec<(String, i64)>> {
        let sql = "SELECT name, CAST(SUM(amount) AS BIGINT) FROM destinations WHERE cluster = $1 AND verdict = $2
                   GROUP BY name ORDER BY 2 DESC, 1 LIMIT 10";
        Ok(query_as(sql).bind(cluster).bind(verdict).fetch_all(&self.engine.readers()).await?)
    }
}
