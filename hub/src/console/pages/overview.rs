//! What needs a person, and how each cluster and gateway is.

use std::collections::HashMap;

use axum::response::Response;
use maud::{Markup, html};
use postern_os::clock::now;
use postern_os::text::{size, time};
use postern_proto::v1::{Cluster, Gateway};

use super::NO_CLUSTER;
use crate::console::Visit;
use crate::console::html::{self, Tone, ago, badge, empty, prose, table, text, url};
use crate::error::Result;
use crate::store::{SECONDS_IN_A_BAR, SECONDS_TALLIED};

pub async fn page(visit: Visit) -> Result<Response> {
    let core = &visit.core;
    let (clusters, gateways) = (core.list_clusters().await?, core.list_gateways().await?);
    let alerts = core.store.read().await?.open_alerts(now() - SECONDS_TALLIED).await?;
    let pending: u32 = clusters.iter().flat_map(|cluster| &cluster.pools).map(|pool| pool.pending).sum();
    let body = html! {
        div #attention data-live {
            @if pending > 0 {
                p.warning.row {
                    strong { (pending) @if pending == 1 { " node waits" } @else { " nodes wait" } " for approval" }
                    a.last href="/nodes" { "Review" }
                }
            }
            @for (at, message) in &alerts { p.warning.bad.sentence { (prose(message)) " " span.quiet { (ago(*at)) } } }
        }
        div.grid #clusters data-live {
            @for it in &clusters { (cluster(it)) }
            @if clusters.is_empty() { (empty(NO_CLUSTER)) }
        }
        h2 { "Traffic in the last day" }
        div #traffic data-live { (traffic(core.flows.traffic().await?.into_iter().collect())) }
        h2 { "Gateways" }
        div #gateways data-live { (gateway_list(&gateways)) }
    };
    html::page(&visit, "Overview", body)
}

/// A part of the page above, which does not wait for it.
pub async fn health(visit: Visit) -> Result<Response> {
    let health = visit.core.health(&visit.actor, visit.field("cluster")).await?;
    Ok(html::render(html! {
        dl {
            @for check in &health.checks {
                dt { (badge(if check.ok { Tone::Good } else { Tone::Bad }, &format!("{} {}", check.name, if check.ok { "ok" } else { "not ok" }))) }
                dd {
                    (check.summary)
                    @if !check.problems.is_empty() { ul { @for line in check.problems.iter().take(3) { li { (prose(line)) } } } }
                }
            }
        }
    }))
}

fn cluster(cluster: &Cluster) -> Markup {
    let nodes: u32 = cluster.pools.iter().map(|pool| pool.nodes).sum();
    html! {
        section.card {
            div.row.title {
                h2 { (cluster.name) }
                @if let Some((talos, kubernetes)) = cluster.talos.as_ref().zip(cluster.kubernetes.as_ref()) {
                    span.quiet { "Talos " (talos) " · Kubernetes " (kubernetes) }
                }
                @if cluster.egress_mode != "enforce" { (badge(Tone::Waiting, &format!("egress: {}", cluster.egress_mode))) }
                @if cluster.infra.as_ref().is_some_and(|infra| !infra.drift.is_empty()) { (badge(Tone::Bad, "drift")) }
                a.last href=(url("/nodes", &[("search", &format!("{}/", cluster.name))])) {
                    (nodes) @if nodes == 1 { " node" } @else { " nodes" }
                }
            }
            div data-load=(url("/health", &[("cluster", &cluster.name)])) { span.quiet { "Asking its nodes…" } }
        }
    }
}

fn traffic(bytes: HashMap<i64, i64>) -> Markup {
    let (bars, latest) = (SECONDS_TALLIED / SECONDS_IN_A_BAR, now() - now() % SECONDS_IN_A_BAR);
    let (total, most) = (size(bytes.values().sum::<i64>().unsigned_abs()), bytes.values().copied().max().unwrap_or(0));
    if most == 0 {
        return empty("Nothing has passed a gateway. Traffic shows here once a node is approved.");
    }
    let bar = |index: i64| {
        let at = latest - (bars - 1 - index) * SECONDS_IN_A_BAR;
        bytes.get(&at).filter(|bytes| **bytes > 0).map(|bytes| (index, at, *bytes, (bytes / (most / 100 + 1)).max(1)))
    };
    html! {
        div.card {
            div.row.title { strong { (total) } span.quiet.last { "at most " (size(most.unsigned_abs())) " in 15 minutes" } }
            svg.traffic viewBox={ "0 0 " (bars) " 100" } preserveAspectRatio="none" role="img" aria-label="Bytes in each 15 minutes" {
                @for (index, at, bytes, height) in (0..bars).filter_map(bar) {
                    rect x=(index) y=(100 - height) width="0.8" height=(height) {
                        title { (time(at)) ": " (size(bytes.unsigned_abs())) }
                    }
                }
            }
            div.row.quiet { "24 hours ago" span.last { "now" } }
        }
    }
}

fn gateway_list(gateways: &[Gateway]) -> Markup {
    if gateways.is_empty() {
        return empty("With no gateway, nodes have no way out. `postern tokens create --gateway` starts one off.");
    }
    table(gateways, ["Address", "State", "Zone", "Tunnels", "Version"], |gateway| {
        let state = match (&gateway.problem, gateway.connected) {
            (Some(problem), _) => html! { (badge(Tone::Bad, "problem")) " " (prose(problem)) },
            (None, true) if !gateway.ready => badge(Tone::Waiting, "starting"),
            (None, true) if gateway.draining => badge(Tone::Waiting, "draining"),
            (None, true) => badge(Tone::Good, "connected"),
            (None, false) => badge(Tone::Bad, "not connected"),
        };
        let [zone, version] = [&gateway.zone, &gateway.version].map(|value| text(value.as_deref().unwrap_or("–")));
        [text(gateway.endpoint.as_ref().unwrap_or(&gateway.id)), state, zone, text(gateway.nodes), version]
    })
}
