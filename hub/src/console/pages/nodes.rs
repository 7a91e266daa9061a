//! Every node, with those that wait at the top.

use axum::response::Response;
use maud::{Markup, html};
use postern_proto::v1::{DecideNodesRequest, Decision, Node};

use super::node::{evidence, link_state};
use crate::console::Visit;
use crate::console::html::{self, Tone, ago, badge, empty, node_link, state, table, text, url};
use crate::error::{Error, Result};

const PAGE: u32 = 50;

pub async fn page(visit: Visit) -> Result<Response> {
    let (search, skip) = (visit.field("search"), visit.number::<u32>("skip")?.unwrap_or(0));
    let mut nodes = visit.core.search_nodes(&visit.actor, search, skip, PAGE + 1).await?;
    let has_more = nodes.len() > PAGE as usize;
    nodes.truncate(PAGE as usize);
    let (pending, others) = nodes.split_at(nodes.partition_point(|node| node.state == "pending"));
    let from = |skip: u32| url("/nodes", &[("search", search), ("skip", &skip.to_string())]);
    let may_decide = visit.may("DecideNodes");
    let body = html! {
        form.row role="search" {
            input.wide type="search" name="search" value=(search) aria-label="Search" placeholder="Name, pool, state or address";
            button { "Search" }
        }
        form method="post" action="/nodes/decide" {
            div #pending data-live {
                @if !pending.is_empty() { h2 { "Waiting for approval" } }
                @for node in pending { (candidate(node, may_decide)) }
            }
            div.row.decision {
                // The first button is the one that Enter presses, and no key alone may approve.
                button disabled hidden {}
                button type="button" data-all { "Select all" }
                input.wide name="reason" aria-label="Reason" placeholder="Reason, for the audit trail" maxlength="200";
                button.main name="decision" value="approve" { "Approve" }
                button.bad name="decision" value="reject" { "Reject" }
            }
        }
        div #others data-live {
            @if !others.is_empty() {
                @if !pending.is_empty() { h2 { "Other nodes" } }
                (list(others))
            } @else if nodes.is_empty() && search.is_empty() {
                (empty("No machine has enrolled. Boot one with `postern user-data`, and it appears here."))
            } @else if nodes.is_empty() {
                (empty("No node matches. `postern nodes list --refused` shows machines that were turned away."))
            }
            div.row.pages {
                @if skip > 0 { a href=(from(skip.saturating_sub(PAGE))) { "← Previous" } }
                @if has_more { a.last href=(from(skip.saturating_add(PAGE))) { "Next →" } }
            }
        }
    };
    html::page(&visit, "Nodes", body)
}

pub async fn decide(visit: Visit) -> Result<Response> {
    let decision = match visit.field("decision") {
        "approve" => Decision::Approve,
        "reject" => Decision::Reject,
        "revoke" => Decision::Revoke,
        other => return Err(Error::Invalid(format!("{other:?} is not approve, reject or revoke"))),
    };
    let nodes: Vec<String> = visit.all("node").map(str::to_owned).collect();
    if nodes.is_empty() {
        return Err(Error::Invalid("no node was selected; go back, and tick those that you mean".into()));
    }
    let request = DecideNodesRequest {
        nodes,
        decision: decision.into(),
        reason: visit.field("reason").into(),
        ..Default::default()
    };
    visit.core.decide(&visit.actor, &request).await?;
    html::go_to("/nodes")
}

fn candidate(node: &Node, may_decide: bool) -> Markup {
    html! {
        section.card {
            div.row.title {
                @if may_decide {
                    @let shown = format!("{}/{}", node.id, node.fingerprint.as_deref().unwrap_or_default());
                    input type="checkbox" name="node" id=(shown) value=(shown) aria-label={ "Select " (node.name) };
                }
                strong { (node_link(&node.id, &node.name)) }
                span.quiet { (node.cluster) "/" (node.pool) }
                @if node.role == "controlplane" { (badge(Tone::Waiting, "control plane: gets every key")) }
                @if !node.connected { (badge(Tone::Bad, "not connected")) }
                span.quiet.last { (ago(node.created_at)) }
            }
            (evidence(node))
        }
    }
}

fn list(nodes: &[Node]) -> Markup {
    table(nodes, ["Name", "Pool", "State", "Link", "Address", "Enrolled"], |node| {
        [
            node_link(&node.id, &node.name),
            html! { (node.cluster) "/" (node.pool) },
            html! { (state(&node.state)) @if node.alert.is_some() { " " (badge(Tone::Bad, "alert")) } },
            link_state(node),
            text(node.address.as_deref().unwrap_or("–")),
            ago(node.created_at),
        ]
    })
}
