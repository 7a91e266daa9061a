//! The gateway's metrics and readiness. Flows are counted from the flow log, so they cost a packet nothing.

use std::sync::{Arc, Mutex};

use hashlink::LruCache;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
};

use crate::health::Health;
use crate::lock;
use crate::log::{FlowLog, Losses, Reader};

/// How many records are remembered, since a later record may replace them. A record that is forgotten and then replaced
/// counts twice.
const RECORDS_REMEMBERED: usize = 32_768;

#[derive(Clone)]
pub struct Monitor {
    health: Arc<Mutex<Health>>,
    /// The losses of each reader of the flow log, by its name.
    losses: Arc<Mutex<Vec<(&'static str, Losses)>>>,
    flows: IntCounterVec,
    bytes: IntCounterVec,
    dropped: IntCounter,
    lost: IntCounterVec,
    ready: IntGauge,
    problem: IntGauge,
    pub(crate) tunnels: IntGauge,
    pub(crate) hub: IntGauge,
    pub(crate) dns: DnsMetrics,
}

#[derive(Clone)]
pub struct DnsMetrics {
    pub queries: IntCounterVec,
    pub upstream_up: IntGaugeVec,
    pub upstream_seconds: Histogram,
}

impl Monitor {
    pub(crate) fn new() -> prometheus::Result<Self> {
        let named = |name: &str, help: &str| Opts::new(name, help).namespace("postern_gateway");
        let latency = HistogramOpts::from(named(
            "dns_upstream_seconds",
            "How long look-ups upstream took.",
        ));
        Ok(Self {
            health: Mutex::new(Health {
                is_starting: true,
                ..Health::default()
            })
            .into(),
            losses: Arc::default(),
            flows: IntCounterVec::new(
                named("flows_total", "Flows, and denied look-ups."),
                &["cluster", "verdict"],
            )?,
            bytes: IntCounterVec::new(
                named("bytes_total", "Payload of nodes' flows."),
                &["cluster", "direction"],
            )?,
            dropped: IntCounter::with_opts(named(
                "dropped_records_total",
                "Flow records that are not counted here.",
            ))?,
            lost: IntCounterVec::new(
                named(
                    "lost_records_total",
                    "Flow records that were not passed on.",
                ),
                &["to"],
            )?,
            ready: IntGauge::with_opts(named(
                "ready",
                "Whether it forwards and resolves, by its own tests.",
            ))?,
            problem: IntGauge::with_opts(named(
                "has_problem",
                "Whether it has something for an operator to fix.",
            ))?,
            tunnels: IntGauge::with_opts(named(
                "tunnels",
                "Nodes that were heard through the tunnel lately.",
            ))?,
            hub: IntGauge::with_opts(named(
                "hub_connected",
                "Whether the hub is sending peers and policy.",
            ))?,
            dns: DnsMetrics {
                queries: IntCounterVec::new(
                    named("dns_queries_total", "Nodes' DNS queries."),
                    &["outcome"],
                )?,
                upstream_up: IntGaugeVec::new(
                    named("dns_upstream_up", "Whether a resolver answers."),
                    &["upstream"],
                )?,
                upstream_seconds: Histogram::with_opts(latency)?,
            },
        })
    }

    /// Why nodes should not use the gateway, if they should not. A gateway needs no hub to be ready.
    pub fn why_unready(&self) -> Option<String> {
        let health = lock(&self.health);
        (!health.is_ready()).then(|| {
            health
                .faults
                .first()
                .cloned()
                .unwrap_or("it is starting".into())
        })
    }

    pub fn metrics(&self) -> Vec<MetricFamily> {
        for (reader, losses) in lock(&self.losses).iter() {
            let counter = if *reader == "metrics" {
                self.dropped.clone()
            } else {
                self.lost.with_label_values(&[reader])
            };
            counter.inc_by(losses.total() - counter.get());
        }
        let DnsMetrics {
            queries,
            upstream_up,
            upstream_seconds,
        } = &self.dns;
        let all: [&dyn Collector; 11] = [
            &self.flows,
            &self.bytes,
            &self.dropped,
            &self.lost,
            &self.ready,
            &self.problem,
            &self.tunnels,
            &self.hub,
            queries,
            upstream_up,
            upstream_seconds,
        ];
        all.iter()
            .flat_map(|metric| metric.collect())
            .filter(|family| !family.get_metric().is_empty())
            .collect()
    }

    pub(crate) fn note_health(&self, health: &Health) {
        self.ready.set(health.is_ready().into());
        self.problem.set((!health.problem().is_empty()).into());
        *lock(&self.health) = health.clone();
    }

    /// Adds a reader to `log`, whose losses show under `name`.
    pub(crate) fn reader(&self, log: &mut FlowLog, name: &'static str) -> Reader {
        let reader = log.add_reader();
        lock(&self.losses).push((name, reader.losses.clone()));
        reader
    }

    pub(crate) async fn follow(self, mut log: Reader) {
        let mut counted: LruCache<String, [u64; 3]> = LruCache::new(RECORDS_REMEMBERED);
        while let Some(flow) = log.records.recv().await {
            // This is a look-up that failed, which the DNS metrics count.
            if flow.verdict == "allowed" && flow.code.is_some() {
                continue;
            }
            let totals = [flow.count, flow.bytes_sent, flow.bytes_received];
            let earlier = counted.remove(&flow.id).unwrap_or_default();
            let added = |index: usize| totals[index].saturating_sub(earlier[index]);
            self.flows
                .with_label_values(&[&flow.cluster, &flow.verdict])
                .inc_by(added(0));
            self.bytes
                .with_label_values(&[&flow.cluster, "sent"])
                .inc_by(added(1));
            self.bytes
                .with_label_values(&[&flow.cluster, "received"])
                .inc_by(added(2));
            if flow.open || flow.verdict == "denied" {
                counted.insert(flow.id, totals);
            }
        }
    }
}
