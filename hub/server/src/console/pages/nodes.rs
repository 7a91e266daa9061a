//! Every node, with those that wait at the top.

use axum::response::Response;
use maud::{Markup, html};
use postern_cluster::Role;
use postern_model::{NodeState, Permission};
use postern_os::hash::fingerprint;

use super::node::{evidence, link_state};
use crate::base::error::{Error, Result};
use crate::console::PageRequest;
use crate::console::html::{self, Tone, ago, badge, empty, node_link, state, table, text, url};
use crate::services::nodes::{DecideRequest, Decision, NodeView};

const PAGE: usize = 50;

pub async fn page(request: PageRequest) -> Result<Response> {
    let search = request.field("search");
    let skip = request.number::<usize>("skip")?.unwrap_or(0);
    let mut nodes = request.services.nodes.search(&request.actor, search, skip, PAGE + 1).await?;
    let has_more = nodes.len() > PAGE;
    nodes.truncate(PAGE);
    let (pending, others) = nodes.split_at(nodes.partition_point(|node| node.record.state == NodeState::Pending));
    let from = |skip: usize| url("/nodes", &[("search", search), ("skip", &skip.to_string())]);
    let may_decide = request.may(Permission::DecideOnNodes);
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
    html::page(&request, "Nodes", body)
}

pub async fn decide(request: PageRequest) -> Result<Response> {
    let decision = match request.field("decision") {
        "approve" => Decision::Approve,
        "reject" => Decision::Reject,
        "revoke" => Decision::Revoke,
        other => return Err(Error::Invalid(format!("{other:?} is not approve, reject or revoke"))),
    };
    let nodes: Vec<String> = request.all("node").map(str::to_owned).collect();
    if nodes.is_empty() {
        return Err(Error::Invalid("no node was selected; go back, and tick those that you mean".into()));
    }
    let decide = DecideRequest { decision, nodes, pool: None, reason: request.field("reason").into() };
    request.services.nodes.decide(&request.actor, decide).await?;
    html::go_to("/nodes")
}

fn candidate(view: &NodeView, may_decide: bool) -> Markup {
    let node = &view.record;
    html! {
        section.card {
            div.row.title {
                @if may_decide {
                    @let shown = format!("{}/{}", node.id, node.enrolment_key.map(|key| fingerprint(&key)).unwrap_or_default());
                    input type="checkbox" name="node" id=(shown) value=(shown) aria-label={ "Select " (node.name) };
                }
                strong { (node_link(&node.id, &node.name)) }
                span.quiet { (node.cluster) "/" (node.pool) }
                @if node.role == Role::ControlPlane { (badge(Tone::Waiting, "control plane: gets every key")) }
                @if !view.is_connected { (badge(Tone::Bad, "not connected")) }
                span.quiet.last { (ago(node.created_at)) }
            }
            (evidence(view))
        }
    }
}

fn list(nodes: &[NodeView]) -> Markup {
    table(nodes, ["Name", "Pool", "State", "Link", "Address", "Enrolled"], |view| {
        let node = &view.record;
        [
            node_link(&node.id, &node.name),
            html! { (node.cluster) "/" (node.pool) },
            html! { (state(node.shown_state())) @if node.alert.is_some() { " " (badge(Tone::Bad, "alert")) } },
            link_state(view),
            node.address.map_or(text("–"), text),
            ago(node.created_at),
        ]
    })
}
