//! Reads the flow log.

use futures_util::TryStreamExt;
use postern_model::{ClusterName, NodeId, Timestamp};
use postern_proto::Flow;
use sqlx::{AssertSqlSafe, Row, query, query_as, query_scalar};
use tokio::sync::watch;

use super::{FlowStore, PAGE};
use crate::Result;
use crate::columns::{batches, one_of, placeholders};

#[derive(Clone, Debug, Default)]
pub struct FlowFilter {
    pub cluster: Option<ClusterName>,
    /// The clusters that the reader is confined to.
    pub only_clusters: Option<Vec<ClusterName>>,
    pub node_id: Option<NodeId>,
    pub verdict: Option<&'static str>,
    pub since: Timestamp,
    /// This and the rest have no column, so a search for them reads each record.
    pub until: Option<Timestamp>,
    /// A name or an address.
    pub host: Option<String>,
    pub namespace: Option<String>,
    pub pod: Option<String>,
}

impl FlowFilter {
    fn reads_records(&self) -> bool {
        self.until.is_some()
            || self.host.is_some()
            || self.namespace.is_some()
            || self.pod.is_some()
    }

    fn takes(&self, flow: &Flow) -> bool {
        let is =
            |wanted: &Option<String>, found: &Option<String>| wanted.is_none() || wanted == found;
        self.until.is_none_or(|until| flow.started_at <= until.0)
            && (is(&self.host, &flow.host) || is(&self.host, &flow.address))
            && is(&self.namespace, &flow.namespace)
            && is(&self.pod, &flow.pod)
    }
}

/// Reads the records that match a filter, oldest first, a page at a time.
pub struct Cursor<'a> {
    store: &'a FlowStore,
    filter: FlowFilter,
    /// The numbers of the matches that were found and are not read yet, oldest first.
    found: Vec<i64>,
    /// No match up to this number is still to be found.
    searched: i64,
    latest: watch::Receiver<i64>,
}

#[derive(Clone, Copy, strum::Display)]
enum Order {
    #[strum(to_string = "ASC")]
    OldestFirst,
    #[strum(to_string = "DESC")]
    NewestFirst,
}

impl FlowStore {
    /// Newest first.
    pub async fn latest(&self, filter: &FlowFilter, limit: u32) -> Result<Vec<Flow>> {
        let mut numbers = self.search(filter, 0, Order::NewestFirst, limit).await?;
        numbers.reverse();
        let mut flows = self.fetch(&numbers).await?;
        flows.reverse();
        Ok(flows)
    }

    /// Newest first, from the last 20,000 denials. What one node repeats thus hides nothing that another was denied.
    pub async fn latest_denial_of_each_kind(&self, cluster: &ClusterName) -> Result<Vec<Flow>> {
        let sql = "SELECT MAX(number) FROM
            (SELECT number, kind FROM flows WHERE cluster = $1 AND verdict = 'denied' ORDER BY number DESC LIMIT 20000) AS recent
            GROUP BY kind ORDER BY 1";
        let numbers: Vec<i64> = query_scalar(sql)
            .bind(cluster.as_str())
            .fetch_all(&self.engine.readers())
            .await?;
        let mut flows = self.fetch(&numbers).await?;
        flows.reverse();
        Ok(flows)
    }

    /// Starts at the first match, or with `last`, that many matches before the end.
    pub async fn cursor(&self, filter: FlowFilter, last: Option<u32>) -> Result<Cursor<'_>> {
        let mut cursor = Cursor {
            store: self,
            filter,
            found: Vec::new(),
            searched: 0,
            latest: self.latest.subscribe(),
        };
        if let Some(last) = last {
            cursor.search(Order::NewestFirst, last).await?;
        }
        Ok(cursor)
    }

    /// Gives `each` the latest record of every kind of flow, oldest first. Its `count` is that of the whole kind.
    ///
    /// Records are of one kind if they differ only in their node, their times and their amounts.
    pub async fn each_kind(
        &self,
        cluster: &ClusterName,
        since: Timestamp,
        mut each: impl FnMut(Flow),
    ) -> Result<()> {
        let sql = "SELECT record, total FROM flows JOIN
                     (SELECT MAX(number) AS latest, CAST(SUM(times) AS BIGINT) AS total FROM flows
                      WHERE cluster = $1 AND last_at + 0 >= $2 GROUP BY kind) AS kinds
                   ON number = latest ORDER BY latest";
        let readers = self.engine.readers();
        let mut rows = query_as::<_, (Vec<u8>, i64)>(sql)
            .bind(cluster.as_str())
            .bind(since.0)
            .fetch(&readers);
        while let Some((record, total)) = rows.try_next().await? {
            let flow = self.decode(&record)?;
            each(Flow {
                count: flow.count.max(total.unsigned_abs()),
                ..flow
            });
        }
        Ok(())
    }

    /// The numbers of the matches after the number `after`.
    async fn search(
        &self,
        filter: &FlowFilter,
        after: i64,
        order: Order,
        limit: u32,
    ) -> Result<Vec<i64>> {
        // Only the filters that are set go into the statement. `|| ''` and `+ 0` keep the planner off a column's index:
        // that by verdict is of use only alone, and that by age never, since the order is by number.
        let is_by_verdict =
            filter.verdict.is_some() && filter.node_id.is_none() && filter.since == Timestamp(0);
        let filters = [
            (
                if is_by_verdict {
                    "cluster"
                } else {
                    "cluster || ''"
                },
                filter.cluster.as_deref(),
            ),
            ("node_id", filter.node_id.as_deref()),
            ("verdict", filter.verdict),
        ];
        let given: Vec<_> = filters
            .into_iter()
            .filter_map(|(column, value)| Some((column, value?)))
            .collect();
        let mut tests: String = given
            .iter()
            .zip(4..)
            .map(|((column, _), n)| format!(" AND {column} = ${n}"))
            .collect();
        if let Some(clusters) = &filter.only_clusters {
            tests += &one_of("cluster || ''", clusters.len(), 4 + given.len());
        }
        let (columns, rows) = match filter.reads_records() {
            true => ("number, record", i64::MAX),
            false => ("number", limit.into()),
        };
        let select = query(AssertSqlSafe(format!(
            "SELECT {columns} FROM flows WHERE number > $1 AND last_at + 0 >= $2{tests} ORDER BY number {order} LIMIT $3"
        )));
        let select = select.bind(after).bind(filter.since.0).bind(rows);
        let clusters = filter
            .only_clusters
            .iter()
            .flatten()
            .map(ClusterName::as_str);
        let values = given.into_iter().map(|(_, value)| value).chain(clusters);
        let select = values.fold(select, |select, value| select.bind(value));
        let readers = self.engine.readers();
        let mut rows = select.fetch(&readers);
        let mut numbers = Vec::new();
        while numbers.len() < limit as usize
            && let Some(row) = rows.try_next().await?
        {
            if !filter.reads_records()
                || filter.takes(&self.decode(&row.try_get::<Vec<u8>, _>(1)?)?)
            {
                numbers.push(row.try_get(0)?);
            }
        }
        Ok(numbers)
    }

    /// The records with these ascending numbers. One that was replaced since has a later number, and is left out.
    async fn fetch(&self, numbers: &[i64]) -> Result<Vec<Flow>> {
        let mut connection = self.engine.readers().acquire().await?;
        let mut flows = Vec::new();
        for numbers in batches(numbers) {
            let sql = format!(
                "SELECT record FROM flows WHERE number IN {} ORDER BY number",
                placeholders(1, numbers.len())
            );
            let select = numbers
                .iter()
                .fold(query_scalar(AssertSqlSafe(sql)), |select, number| {
                    select.bind(number)
                });
            flows.extend(self.decode_all(&select.fetch_all(&mut *connection).await?)?);
        }
        Ok(flows)
    }
}

impl Cursor<'_> {
    /// `None` when the cursor has caught up.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Flow>>> {
        if self.found.is_empty() {
            self.search(Order::OldestFirst, PAGE).await?;
        }
        if self.found.is_empty() {
            return Ok(None);
        }
        let page: Vec<i64> = self
            .found
            .drain(..self.found.len().min(PAGE as usize))
            .collect();
        Ok(Some(self.store.fetch(&page).await?))
    }

    pub async fn wait_for_more(&mut self) {
        let _ = self.latest.changed().await;
    }

    async fn search(&mut self, order: Order, limit: u32) -> Result<()> {
        let committed = *self.latest.borrow_and_update();
        self.found = self
            .store
            .search(&self.filter, self.searched, order, limit)
            .await?;
        self.found.sort_unstable();
        let has_reached_the_end =
            matches!(order, Order::NewestFirst) || self.found.len() < limit as usize;
        self.searched = self.found.last().map_or(self.searched, |number| *number);
        if has_reached_the_end {
            self.searched = self.searched.max(committed);
        }
        Ok(())
    }
}
