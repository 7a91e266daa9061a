//! The gateway's metrics. They are counted from the flow log, so they cost a packet nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hashlink::LruCache;
use postern_proto::v1::GatewayStatus;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts};
use tokio::sync::watch;

use crate::log::Reader;

/// Records that a later one may replace. One that is pushed out and then replaced counts twice.
const RECORDS_REMEMBERED: usize = 32_768;

#[derive(Clone)]
pub struct Monitor {
    is_serving: Arc<AtomicBool>,
    flows: IntCounterVec,
    bytes: IntCounterVec,
    dropped: IntCounter,
    tunnels: IntGauge,
    problem: IntGauge,
    pub(crate) hub: IntGauge,
}

impl Monitor {
    pub(crate) fn new() -> prometheus::Result<Self> {
        let named = |name: &str, help: &str| Opts::new(name, help).namespace("postern_gateway");
        Ok(Self {
            is_serving: Arc::default(),
            flows: IntCounterVec::new(named("flows_total", "Flows, and denied look-ups."), &["cluster", "verdict"])?,
            bytes: IntCounterVec::new(named("bytes_total", "Payload of nodes' flows."), &["cluster", "direction"])?,
            dropped: IntCounter::with_opts(named("dropped_records_total", "Flow records that are not counted here."))?,
            tunnels: IntGauge::with_opts(named("tunnels", "Nodes that have a WireGuard session."))?,
            problem: IntGauge::with_opts(named("has_problem", "Whether something on the host stops forwarding."))?,
            hub: IntGauge::with_opts(named("hub_connected", "Whether the hub is sending peers and policy."))?,
        })
    }

    /// It forwards, which it does without the hub too.
    pub fn is_ready(&self) -> bool {
        self.is_serving.load(Ordering::Relaxed) && self.problem.get() == 0
    }

    pub fn metrics(&self) -> Vec<MetricFamily> {
        let all: [&dyn Collector; 6] =
            [&self.flows, &self.bytes, &self.dropped, &self.tunnels, &self.problem, &self.hub];
        all.iter().flat_map(|metric| metric.collect()).filter(|family| !family.get_metric().is_empty()).collect()
    }

    pub(crate) fn note_serving(&self, is_serving: bool) {
        self.is_serving.store(is_serving, Ordering::Relaxed);
    }

    pub(crate) async fn follow(self, mut log: Reader, mut status: watch::Receiver<GatewayStatus>) {
        let mut counted: LruCache<String, [u64; 3]> = LruCache::new(RECORDS_REMEMBERED);
        loop {
            tokio::select! {
                Some(flow) = log.records.recv() => {
                    let totals = [flow.count, flow.bytes_sent, flow.bytes_received];
                    let earlier = counted.remove(&flow.id).unwrap_or_default();
                    let added = |index: usize| totals[index].saturating_sub(earlier[index]);
                    self.flows.with_label_values(&[&flow.cluster, &flow.verdict]).inc_by(added(0));
                    self.bytes.with_label_values(&[&flow.cluster, "sent"]).inc_by(added(1));
                    self.bytes.with_label_values(&[&flow.cluster, "received"]).inc_by(added(2));
                    self.dropped.inc_by(log.dropped() - self.dropped.get());
                    if flow.open || flow.verdict == "denied" {
                        counted.insert(flow.id, totals);
                    }
                }
                Ok(()) = status.changed() => {
                    let status = status.borrow_and_update();
                    self.tunnels.set(status.live_nodes.len() as i64);
                    self.problem.set((!status.problem.is_empty()).into());
                }
                else => return,
            }
        }
    }
}
