//! What needs a person, and how each cluster and gateway is.

use crate::services::nodes::NodeFilter;
use std::collections::HashMap;

use axum::response::Response;
use maud::{Markup, html};
use postern_model::{Permission, Timestamp};
use postern_os::clock::now;
use postern_os::text::{size, time};
use postern_policy::Mode;
use postern_store::{SECONDS_IN_A_BAR, SECONDS_TALLIED};

use super::NO_CLUSTER;
use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, Tone, ago, badge, empty, prose, table, text, url};
use crate::services::clusters::ClusterView;
use crate::services::gateways::GatewayView;

pub async fn page(request: PageRequest) -> Result<Response> {
    let PageRequest {
        services, actor, ..
    } = &request;
    let clusters = services.clusters.list(actor).await?;
    let sees_the_hub = request.may(Permission::Read, None);
    let gateways = if sees_the_hub {
        services.gateways.list(actor).await?
    } else {
        Vec::new()
    };
    let alerts = services.audit.open_alerts(actor).await?;
    let bytes = services.egress.traffic(actor).await?;
    let pending: u32 = clusters
        .iter()
        .flat_map(|cluster| cluster.counts.values())
        .map(|pool| pool.pending)
        .sum();
    let body = html! {
        div #attention data-live {
            @if pending > 0 {
                p.warning.row {
                    strong { (pending) @if pending == 1 { " node waits" } @else { " nodes wait" } " for approval" }
                    a.last href="/nodes" { "Review" }
                }
            }
            @if let Some(warning) = services.health.backup_warning() { p.warning.sentence { (prose(&warning)) } }
            @for alert in &alerts { p.warning.bad.sentence { (prose(&alert.message)) " " span.quiet { (ago(alert.at)) } } }
        }
        div.grid #clusters data-live {
            @for it in &clusters { (cluster(it)) }
            @if clusters.is_empty() { (empty(NO_CLUSTER)) }
        }
        h2 { "Traffic in the last day" }
        div #traffic data-live { (traffic(bytes)) }
        @if sees_the_hub {
            h2 { "Gateways" }
            div #gateways data-live { (gateway_list(&gateways)) }
        }
    };
    html::page(&request, "Overview", body)
}

/// A part of the page above, which does not wait for it.
pub async fn health(request: PageRequest) -> Result<Response> {
    let PageRequest {
        services, actor, ..
    } = &request;
    let cluster = request.field("cluster").into();
    let health = services.health.check(actor, &cluster).await?;
    let nodes = services
        .nodes
        .list(
            actor,
            NodeFilter {
                cluster: Some(cluster.clone()),
                only_pending: false,
                gone: false,
            },
        )
        .await?;
    let ids: HashMap<&str, &str> = nodes
        .iter()
        .map(|node| (&*node.record.name, &*node.record.id))
        .collect();
    let shown_above = services.health.backup_warning();
    Ok(html::render(html! {
        dl {
            @for check in &health.checks {
                dt { (badge(if check.ok { Tone::Good } else { Tone::Bad }, &format!("{} {}", check.kind, if check.ok { "ok" } else { "not ok" }))) }
                dd {
                    (check.summary)
                    @if !check.problems.is_empty() { ul { @for line in &check.problems { li { (with_links(&line.shown_to(actor, &cluster), &ids)) } } } }
                    @for warning in check.warnings.iter().filter(|it| Some(*it) != shown_above.as_ref()) { p.warning.sentence { (prose(warning)) } }
                }
            }
        }
    }))
}

/// The same as [`prose`], with a link on each name in `ids`.
fn with_links(text: &str, ids: &HashMap<&str, &str>) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else {
                @for word in part.split_inclusive(' ') {
                    @let name = word.trim_end_matches([' ', ':', ',', ';', '.']);
                    @if let Some(id) = ids.get(name) { (html::node_link(id, name)) (word[name.len()..]) } @else { (word) }
                }
            }
        }
    }
}

fn cluster(view: &ClusterView) -> Markup {
    let cluster = &view.record.spec;
    let nodes: u32 = view.counts.values().map(|pool| pool.admitted).sum();
    html! {
        section.card {
            div.row.title {
                h2 { (cluster.name) }
                @if let Some(talos) = &cluster.talos {
                    span.quiet { "Talos " (talos.version) " · Kubernetes " (talos.kubernetes) }
                }
                @if cluster.egress.mode != Mode::Enforce { (badge(Tone::Waiting, &format!("egress: {}", cluster.egress.mode))) }
                @if view.infra.as_ref().is_some_and(|infra| !infra.record.drift.is_empty()) { (badge(Tone::Bad, "drift")) }
                a.last href=(url("/nodes", &[("cluster", &cluster.name)])) {
                    (nodes) @if nodes == 1 { " node" } @else { " nodes" }
                }
            }
            div data-load=(url("/health", &[("cluster", &cluster.name)])) { span.quiet { "Asking its nodes…" } }
        }
    }
}

fn traffic(bytes: HashMap<Timestamp, i64>) -> Markup {
    let bars = SECONDS_TALLIED / SECONDS_IN_A_BAR;
    let latest = now() / SECONDS_IN_A_BAR * SECONDS_IN_A_BAR;
    let total = size(bytes.values().sum::<i64>().unsigned_abs());
    let most = bytes.values().copied().max().unwrap_or(0);
    if most == 0 {
        return empty("Nothing has passed a gateway. Traffic shows here once a node is approved.");
    }
    let bar = |index: i64| {
        let at = latest - (bars - 1 - index) * SECONDS_IN_A_BAR;
        bytes
            .get(&Timestamp(at))
            .filter(|bytes| **bytes > 0)
            .map(|bytes| (index, at, *bytes, (bytes / (most / 100 + 1)).max(1)))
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

fn gateway_list(gateways: &[GatewayView]) -> Markup {
    if gateways.is_empty() {
        return empty(
            "With no gateway, nodes have no way out. `postern tokens create --gateway` starts one off.",
        );
    }
    table(
        gateways,
        ["Address", "State", "Zone", "Tunnels", "Version"],
        |GatewayView { record, status }| {
            let state = match status {
                None => badge(Tone::Bad, "not connected"),
                Some(status) if let Some(problem) = &status.problem => {
                    html! { (badge(Tone::Bad, "problem")) " " (prose(problem)) }
                }
                Some(status) if !status.is_ready => badge(Tone::Waiting, "starting"),
                Some(_) if record.drained_at.is_some() => badge(Tone::Waiting, "draining"),
                Some(_) => badge(Tone::Good, "connected"),
            };
            let [zone, version] =
                [&record.zone, &record.version].map(|value| text(value.as_deref().unwrap_or("–")));
            let tunnels = status.as_ref().map_or(0, |status| status.live_nodes.len());
            [
                record.endpoint.map_or(text(&record.id), text),
                state,
                zone,
                text(tunnels),
                version,
            ]
        },
    )
}
