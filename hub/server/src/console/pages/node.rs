//! One node: what is known of it, its tunnel, its timeline and its flows.

use axum::response::Response;
use maud::{Markup, html};
use postern_model::{NodeKind, NodeRecord, NodeState, Permission};
use postern_os::hash::fingerprint;
use postern_os::text::age;
use postern_store::FlowFilter;

use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{
    self, Tone, ago, badge, empty, facts, hidden, moment, prose, state, table, text,
};
use crate::services::nodes::{Link, NodeDetails, NodeView};

const FLOWS_SHOWN: u32 = 50;
pub const DECIDED_SHOWN: usize = 50;

pub async fn page(request: PageRequest) -> Result<Response> {
    let NodeDetails {
        node: view,
        stop,
        history,
    } = request
        .services
        .nodes
        .get(&request.actor, request.field("id"))
        .await?;
    let node = &view.record;
    let own = FlowFilter {
        node_id: Some(node.id.clone()),
        ..FlowFilter::default()
    };
    let flows = request
        .services
        .egress
        .flow_log(&request.actor, &node.cluster)?
        .latest(&own, FLOWS_SHOWN)
        .await?;
    let body = html! {
        (decided(&request).await)
        div #node data-live {
            section.card {
                div.row.title { (standing(&view)) (link_state(&view)) span.quiet { (node.cluster) "/" (node.pool) " · " (node.role) } }
                @if node.state.is_admitted() && !view.is_connected {
                    p.warning.bad { "It is offline." @if let Some(at) = view.last_seen_at { " It was last seen " (ago(at)) "." } }
                }
                @if let Some(why) = &stop { p.warning.bad { "A rollout stopped here: " (prose(why)) } }
                (actions(&request, node))
                (evidence(&view))
            }
            h2 { "Tunnel" }
            div.card {
                (facts([
                    ("State", Some(link_state(&view))),
                    ("Address", node.tunnel_address.as_ref().map(text)),
                    ("Agent", Some(text(if view.is_connected { "connected to the hub" } else { "not connected" }))),
                ]))
            }
            h2 { "Timeline" }
            (table(&history, ["When", "Event", "By", "Detail"], |event| [
                moment(event.at),
                html! { span.whole { (event.action) } @if let Some(outcome @ ("refused" | "failed")) = event.outcome.as_deref() { " " (state(outcome)) } },
                html! { span.whole { (event.actor) } },
                html! { span.quiet { (prose(&event.detail)) } },
            ]))
        }
        h2 { "Latest flows" }
        div #flows data-live {
            @if flows.is_empty() { (empty("It has sent nothing through a gateway.")) } @else { (html::flows(&flows)) }
        }
    };
    html::page(&request, &node.name, body)
}

/// The decisions that fit the node's state, and that this user may take.
fn actions(request: &PageRequest, node: &NodeRecord) -> Markup {
    let is_pending = node.state == NodeState::Pending;
    let may_revoke = node.state.is_admitted() && node.progress.departure.is_none();
    html! {
        @if may_decide_on(request, node) && (is_pending || may_revoke) {
            form.row #actions method="post" action="/nodes/decide" {
                // The first button is the one that Enter presses, and no key alone may decide.
                button disabled hidden {}
                (hidden("node", &as_shown(node)))
                (hidden("from", "node"))
                input.wide #reason name="reason" aria-label="Reason" placeholder="Reason, for the audit trail" maxlength="200";
                @if is_pending {
                    button.main name="decision" value="approve" { "Approve" }
                    button.bad name="decision" value="reject" { "Reject" }
                } @else {
                    button.bad name="decision" value="revoke" data-confirm={ "End all egress of " (node.name) " for good?" } { "Revoke" }
                }
            }
        }
    }
}

pub fn may_decide_on(request: &PageRequest, node: &NodeRecord) -> bool {
    let kind = NodeKind::of(node);
    request.may(Permission::Approve(kind), &node.cluster)
        && request.may(Permission::CutOff(kind), &node.cluster)
}

/// Names a node together with its key, so that a decision is about the machine that was on the screen.
pub fn as_shown(node: &NodeRecord) -> String {
    format!(
        "{}/{}",
        node.id,
        node.enrolment_key
            .map(|key| fingerprint(&key))
            .unwrap_or_default()
    )
}

/// Confirms a decision by what its nodes are now, so that no link can make the page say something untrue.
pub async fn decided(request: &PageRequest) -> Markup {
    let mut lines = Vec::new();
    for id in request.all("decided").take(DECIDED_SHOWN) {
        if let Ok(NodeDetails { node, .. }) = request.services.nodes.get(&request.actor, id).await {
            lines.push(format!("{} is {}.", node.record.name, node.record.state));
        }
    }
    html! { @if !lines.is_empty() { p.warning.good #decided role="status" { (lines.join(" ")) } } }
}

/// The node's state, which is not green while the node is offline. For a new node, the stage that it is in.
pub fn standing(view: &NodeView) -> Markup {
    let name = view.record.shown_state();
    if let Some(start) = view.record.first_start() {
        let tone = if start.cause.is_some() {
            Tone::Bad
        } else {
            Tone::Waiting
        };
        html! {
            (badge(tone, &format!("{} for {}", start.stage, age(start.since.0))))
            @if let Some(cause) = &start.cause { " " small { (cause) } }
        }
    } else if view.record.state.is_admitted() && !view.is_connected {
        badge(Tone::Plain, name)
    } else {
        state(name)
    }
}

/// What the hub checked, apart from what the machine could have made up.
pub fn evidence(
    NodeView {
        record: node,
        activity,
        ..
    }: &NodeView,
) -> Markup {
    let instance = node.instance.as_ref();
    let proof = match (instance, node.enrolment_key) {
        (Some(instance), _) => &format!("its {} identity", instance.provider),
        (None, Some(_)) => "a join token, which anyone may have copied",
        (None, None) => "none: an admin added its key",
    };
    html! {
        @if let Some(alert) = &node.alert { p.warning.bad.sentence { (prose(alert)) } }
        p.sentence.warning[node.state == NodeState::Pending] { (prose(&node.shown_reason())) }
        div.grid {
            div.verified {
                h3 { "Verified by the hub" }
                (facts([
                    ("Proof", Some(text(proof))),
                    ("Account", instance.map(|it| text(&it.account))),
                    ("Instance", instance.map(|it| html! { (it.id) " in " (it.zone) })),
                    ("Group", instance.map(|it| text(&it.group))),
                    ("Image", instance.map(|it| text(&it.image))),
                    ("Launched", instance.map(|it| ago(it.launched_at))),
                    ("Address", node.address.as_ref().map(|address| html! {
                        (address)
                        @if let Some(own) = instance.map(|it| it.private_address).filter(|own| own != address) {
                            " " (badge(Tone::Bad, &format!("its cloud says {own}")))
                        }
                    })),
                    ("Fingerprint", node.enrolment_key.map(|key| html! { code { (fingerprint(&key)) } })),
                ]))
            }
            div.claimed {
                h3 { "Claimed by the node, and not checked" }
                (facts([
                    ("Host name", node.hostname.as_ref().map(text)),
                    ("Agent", node.agent_version.as_ref().map(text)),
                    ("It says", activity.as_ref().map(text)),
                ]))
            }
        }
    }
}

pub fn link_state(node: &NodeView) -> Markup {
    let link = Link::of(node.is_connected, node.has_tunnel);
    let tone = match link {
        Link::TunnelUp => Tone::Good,
        Link::NoTunnel => Tone::Waiting,
        Link::Offline if node.record.state.is_admitted() => Tone::Bad,
        Link::Offline => Tone::Plain,
    };
    badge(tone, &link.to_string())
}
