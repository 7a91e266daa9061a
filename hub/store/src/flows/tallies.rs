//! Sums of the last day's flow records, kept as they come, so that a chart never reads the log.

use std::collections::HashMap;

use postern_model::{ClusterName, Timestamp};
use postern_proto::Flow;
use sqlx::{AnyConnection, AssertSqlSafe, query, query_as, query_scalar};

use super::FlowStore;
use crate::Result;
use crate::columns::{batches, placeholders};

pub const SECONDS_TALLIED: i64 = 24 * 60 * 60;
pub const SECONDS_IN_A_BAR: i64 = 15 * 60;
/// For each cluster, verdict and hour. A node can ask for names without end.
const NAMES_KEPT: i64 = 200;

impl FlowStore {
    /// The bytes in each bar of the chart that has any, by the bar's start.
    pub async fn traffic(
        &self,
        includes: impl Fn(&ClusterName) -> bool,
    ) -> Result<HashMap<Timestamp, i64>> {
        let select = query_as("SELECT at, cluster, bytes FROM traffic");
        let rows: Vec<(i64, String, i64)> = select.fetch_all(&self.engine.readers()).await?;
        let mut bars = HashMap::new();
        for (at, cluster, bytes) in rows {
            if includes(&cluster.into()) {
                *bars.entry(Timestamp(at)).or_default() += bytes;
            }
        }
        Ok(bars)
    }

    /// The hundred destinations with the most bytes if allowed, or the most attempts if denied.
    ///
    /// With `allowed from` or `denied from`, the same for namespaces.
    pub async fn top(&self, cluster: &ClusterName, verdict: &str) -> Result<Vec<(String, i64)>> {
        let sql = "SELECT name, CAST(SUM(amount) AS BIGINT) FROM destinations WHERE cluster = $1 AND verdict = $2
                   GROUP BY name ORDER BY 2 DESC, 1 LIMIT 100";
        Ok(query_as(sql)
            .bind(cluster.as_str())
            .bind(verdict)
            .fetch_all(&self.engine.readers())
            .await?)
    }

    /// Adds `flows`, whose ids differ, before they are stored. A record that replaces another counts for what it adds.
    pub(super) async fn tally(&self, tx: &mut AnyConnection, flows: &[&Flow]) -> Result<()> {
        let mut counted: HashMap<String, Amounts> = HashMap::new();
        for flows in batches(flows) {
            let sql = format!(
                "SELECT record FROM flows WHERE id IN {}",
                placeholders(1, flows.len())
            );
            let select = flows
                .iter()
                .fold(query_scalar(AssertSqlSafe(sql)), |select, flow| {
                    select.bind(&flow.id)
                });
            let earlier = self.decode_all(&select.fetch_all(&mut *tx).await?)?;
            counted.extend(
                earlier
                    .iter()
                    .map(|flow| (flow.id.clone(), Amounts::of(flow))),
            );
        }

        let mut traffic: HashMap<&String, i64> = HashMap::new();
        let mut destinations: HashMap<[&str; 3], i64> = HashMap::new();
        for flow in flows {
            let new = Amounts::of(flow);
            let old = counted.get(&flow.id).copied().unwrap_or_default();
            let bytes = (new.bytes - old.bytes).max(0);
            *traffic.entry(&flow.cluster).or_default() += bytes;
            let Some(name) = flow.host.as_ref().or(flow.address.as_ref()) else {
                continue;
            };
            let mut add = |verdicts: [&'static str; 2], amount: i64| {
                for (verdict, name) in verdicts
                    .into_iter()
                    .zip([Some(name), flow.namespace.as_ref()])
                {
                    if let Some(name) = name.filter(|_| amount > 0) {
                        *destinations
                            .entry([&flow.cluster, verdict, name])
                            .or_default() += amount;
                    }
                }
            };
            // Under `observe`, what would be denied passes too, and its connection counts in place of its look-up.
            if flow.verdict != "denied" || flow.observed {
                add(["allowed", "allowed from"], bytes);
            }
            if flow.verdict == "denied" && !(flow.observed && flow.protocol == "dns") {
                add(["denied", "denied from"], new.times - old.times);
            }
        }

        let Timestamp(now) = self.clock.now();
        for (cluster, bytes) in traffic {
            let sql = "INSERT INTO traffic (at, cluster, bytes) VALUES ($1, $2, $3)
                       ON CONFLICT (at, cluster) DO UPDATE SET bytes = traffic.bytes + excluded.bytes";
            query(sql)
                .bind(now - now % SECONDS_IN_A_BAR)
                .bind(cluster)
                .bind(bytes)
                .execute(&mut *tx)
                .await?;
        }
        for destinations in batches(&Vec::from_iter(destinations)) {
            let mut insert = query(AssertSqlSafe(format!(
                "INSERT INTO destinations (cluster, verdict, name, at, amount) VALUES {}
                 ON CONFLICT (cluster, verdict, name, at) DO UPDATE SET amount = destinations.amount + excluded.amount",
                placeholders(destinations.len(), 5)
            )));
            for ([cluster, verdict, name], amount) in destinations {
                insert = insert
                    .bind(cluster)
                    .bind(verdict)
                    .bind(name)
                    .bind(now - now % 3600)
                    .bind(amount);
            }
            insert.execute(&mut *tx).await?;
        }
        Ok(())
    }
}

/// Names are kept no longer than their records, the `oldest` of which may be less than a day old.
pub(super) async fn trim(
    tx: &mut AnyConnection,
    now: Timestamp,
    Timestamp(oldest): Timestamp,
) -> Result<()> {
    let Timestamp(start) = now - SECONDS_TALLIED;
    query("DELETE FROM traffic WHERE at < $1")
        .bind(start)
        .execute(&mut *tx)
        .await?;
    let sql = "DELETE FROM destinations WHERE at < $1 OR (cluster, verdict, name, at) IN
               (SELECT cluster, verdict, name, at FROM
                 (SELECT *, ROW_NUMBER() OVER (PARTITION BY cluster, verdict, at ORDER BY amount DESC) AS place
                  FROM destinations) AS ranked
                WHERE place > $2)";
    query(sql)
        .bind(start.max(oldest - oldest % 3600))
        .bind(NAMES_KEPT)
        .execute(&mut *tx)
        .await?;
    Ok(())
}

#[derive(Clone, Copy, Default)]
struct Amounts {
    bytes: i64,
    times: i64,
}

impl Amounts {
    /// Each is capped far above any that is true, so that no sum overflows.
    fn of(flow: &Flow) -> Self {
        let capped = |amount: u64| amount.min(1 << 44) as i64;
        Self {
            bytes: capped(flow.bytes_sent) + capped(flow.bytes_received),
            times: capped(flow.count),
        }
    }
}
