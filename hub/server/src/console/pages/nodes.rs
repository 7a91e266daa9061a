//! Every node, with those that wait at the top.

use axum::response::Response;
use maud::{Markup, html};
use postern_cluster::Role;
use postern_model::{ClusterName, NodeState, Permission};

use super::node::{
    DECIDED_SHOWN, as_shown, decided, evidence, link_state, may_decide_on, standing,
};
use crate::base::error::{Error, Result};
use crate::console::PageRequest;
use crate::console::html::{self, Tone, ago, badge, empty, hidden, node_link, table, text, url};
use crate::services::nodes::{DecideRequest, Decision, NodeView};

const PAGE: usize = 50;
const FILTERS: [&str; 2] = ["cluster", "search"];

pub async fn page(request: PageRequest) -> Result<Response> {
    let search = request.field("search");
    let skip = request.number::<usize>("skip")?.unwrap_or(0);
    let cluster = request.given("cluster").map(ClusterName::from);
    let page = skip..skip.saturating_add(PAGE + 1);
    let mut nodes = request
        .services
        .nodes
        .search(&request.actor, cluster.as_ref(), search, page)
        .await?;
    let has_more = nodes.len() > PAGE;
    nodes.truncate(PAGE);
    let (pending, others) =
        nodes.split_at(nodes.partition_point(|node| node.record.state == NodeState::Pending));
    let filters = FILTERS.map(|name| (name, request.field(name)));
    let body = html! {
        (decided(&request).await)
        form.row role="search" {
            @if let Some(cluster) = &cluster { (hidden("cluster", cluster)) }
            input.wide type="search" name="search" value=(search) aria-label="Search" placeholder="Name, pool, state, address or fingerprint";
            button { "Search" }
            @if cluster.is_some() { a href=(url("/nodes", &[("search", search)])) { "All clusters" } }
        }
        form method="post" action="/nodes/decide" {
            @for (name, value) in filters { (hidden(name, value)) }
            div #pending data-live {
                @if !pending.is_empty() { h2 { "Waiting for approval" } }
                @for node in pending { (candidate(&request, node)) }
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
            } @else if nodes.is_empty() && search.is_empty() && skip == 0 {
                (empty("No machine has enrolled. Boot one with `postern user-data`, and it appears here."))
            } @else if nodes.is_empty() {
                (empty("No node matches. `postern nodes list --refused` shows machines that were turned away."))
            }
            (html::pager("/nodes", &filters, skip, PAGE, has_more))
        }
    };
    html::page(
        &request,
        &cluster.map_or("Nodes".into(), |cluster| format!("Nodes of {cluster}")),
        body,
    )
}

pub async fn decide(request: PageRequest) -> Result<Response> {
    let decision = match request.field("decision") {
        "approve" => Decision::Approve,
        "reject" => Decision::Reject,
        "revoke" => Decision::Revoke,
        other => {
            return Err(Error::Invalid(format!(
                "{other:?} is not approve, reject or revoke"
            )));
        }
    };
    let nodes: Vec<String> = request.all("node").map(str::to_owned).collect();
    if nodes.is_empty() {
        return Err(Error::Invalid(
            "no node was selected; go back, and tick those that you mean".into(),
        ));
    }
    let filters = FILTERS.map(|name| (name, request.field(name)));
    if decision != Decision::Approve
        && nodes.len() > 1
        && !request.is_confirmed()
        && request.actor.may_somewhere(Permission::DecideOnNodes)
    {
        let mut names = Vec::new();
        for node in &nodes {
            let id = node.split('/').next().unwrap_or(node);
            names.push(
                request
                    .services
                    .nodes
                    .get(&request.actor, id)
                    .await?
                    .node
                    .record
                    .name
                    .clone(),
            );
        }
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let question = format!("Do you want to {decision} these {} nodes?", names.len());
        return html::ask(
            &request,
            &question,
            &names,
            &format!("Yes, {decision} them"),
            &url("/nodes", &filters),
        );
    }
    let decide = DecideRequest {
        decision,
        nodes,
        pool: None,
        reason: request.field("reason").into(),
    };
    let nodes = request
        .services
        .nodes
        .decide(&request.actor, decide)
        .await?;
    let ids = nodes
        .iter()
        .take(DECIDED_SHOWN)
        .map(|node| ("decided", node.record.id.as_str()));
    html::go_to(&match (request.field("from"), ids.collect::<Vec<_>>()) {
        ("node", ids) if ids.len() == 1 => url("/nodes/show", &[("id", ids[0].1), ids[0]]),
        (_, ids) => url("/nodes", &[&filters[..], &ids].concat()),
    })
}

fn candidate(request: &PageRequest, view: &NodeView) -> Markup {
    let node = &view.record;
    html! {
        section.card {
            div.row.title {
                @if may_decide_on(request, node) {
                    @let shown = as_shown(node);
                    input type="checkbox" name="node" id=(shown) value=(shown) aria-label={ "Select " (node.name) };
                }
                strong { (node_link(&node.id, &node.name)) }
                span.quiet { (node.cluster) "/" (node.pool) }
                @if node.role == Role::ControlPlane { (badge(Tone::Waiting, "control plane: gets every key")) }
                @if request.may(Permission::DecideOnNodes, &node.cluster) && !may_decide_on(request, node) { (badge(Tone::Plain, "an admin decides")) }
                @if !view.is_connected { (badge(Tone::Bad, "not connected")) }
                span.quiet.last { (ago(node.created_at)) }
            }
            (evidence(view))
        }
    }
}

fn list(nodes: &[NodeView]) -> Markup {
    table(
        nodes,
        ["Name", "Pool", "State", "Link", "Address", "Enrolled"],
        |view| {
            let node = &view.record;
            [
                node_link(&node.id, &node.name),
                html! { (node.cluster) "/" (node.pool) },
                html! { (standing(view)) @if node.alert.is_some() { " " (badge(Tone::Bad, "alert")) } },
                link_state(view),
                node.address.map_or(text("–"), text),
                ago(node.created_at),
            ]
        },
    )
}
