//! One node: what is known of it, its tunnel, its timeline and its flows.

use axum::response::Response;
use maud::{Markup, html};
use postern_model::{NodeState, Permission};
use postern_os::hash::fingerprint;
use postern_store::FlowFilter;

use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, Tone, ago, badge, empty, facts, moment, prose, state, table, text};
use crate::services::nodes::{NodeDetails, NodeView};

const FLOWS_SHOWN: u32 = 50;

pub async fn page(request: PageRequest) -> Result<Response> {
    let NodeDetails { node: view, stop, history } =
        request.services.nodes.get(&request.actor, request.field("id")).await?;
    let node = &view.record;
    let own = FlowFilter { node_id: Some(node.id.clone()), ..FlowFilter::default() };
    let flows = request.services.egress.flow_log(&request.actor)?.latest(&own, FLOWS_SHOWN).await?;
    let body = html! {
        div #node data-live {
            section.card {
                div.row.title { (state(node.shown_state())) span.quiet { (node.cluster) "/" (node.pool) " · " (node.role) } }
                @if let Some(why) = &stop { p.warning.bad { "A rollout stopped here: " (prose(why)) } }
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
                html! { span.whole { (event.action) } },
                html! { span.whole { (event.actor) } },
                html! { span.quiet { (prose(&event.detail)) } },
            ]))
        }
        h2 { "Latest flows" }
        div #flows data-live {
            @if flows.is_empty() { (empty("It has sent nothing through a gateway.")) } @else { (html::flows(&flows)) }
        }
        @if request.may(Permission::RemoveNodes) && node.state.is_admitted() && node.progress.departure.is_none() {
            h2 { "Cut it off" }
            form.row method="post" action="/nodes/decide" {
                input type="hidden" name="node" value=(node.id);
                input.wide name="reason" aria-label="Reason" placeholder="Reason, for the audit trail" maxlength="200";
                button.bad name="decision" value="revoke" data-confirm={ "End all egress of " (node.name) " for good?" } { "Revoke" }
            }
        }
    };
    html::page(&request, &node.name, body)
}

/// What the hub checked, apart from what the machine could have made up.
pub fn evidence(NodeView { record: node, activity, .. }: &NodeView) -> Markup {
    let instance = node.instance.as_ref();
    let proof = match (instance, node.enrolment_key) {
        (Some(_), _) => "its AWS identity",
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
                            " " (badge(Tone::Bad, &format!("EC2 says {own}")))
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
    match (node.has_tunnel, node.is_connected) {
        (true, _) => badge(Tone::Good, "tunnel up"),
        (false, true) => badge(Tone::Waiting, "no tunnel"),
        (false, false) => badge(Tone::Plain, "offline"),
    }
}
