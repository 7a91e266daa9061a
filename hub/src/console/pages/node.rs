//! One node: what is known of it, its tunnel, its timeline and its flows.

use axum::response::Response;
use maud::{Markup, html};
use postern_proto::v1::{GetNodeReply, Node};

use crate::console::Visit;
use crate::console::html::{self, Tone, ago, badge, empty, facts, moment, prose, state, table, text};
use crate::error::Result;
use crate::roles::UserRole;
use crate::store::FlowFilter;

const FLOWS_SHOWN: u32 = 50;

pub async fn page(visit: Visit) -> Result<Response> {
    let GetNodeReply { node, events } = visit.core.get_node(&visit.actor, visit.field("id")).await?;
    let node = node.unwrap_or_default();
    let own = FlowFilter { node_id: Some(node.id.clone()), ..FlowFilter::default() };
    let flows = visit.core.flows.latest(&own, FLOWS_SHOWN).await?;
    let body = html! {
        div #node data-live {
            section.card {
                div.row.title { (state(&node.state)) span.quiet { (node.cluster) "/" (node.pool) " · " (node.role) } }
                @if let Some(why) = &node.stop { p.warning.bad { "A rollout stopped here: " (prose(why)) } }
                (evidence(&node))
            }
            h2 { "Tunnel" }
            div.card {
                (facts([
                    ("State", Some(link_state(&node))),
                    ("Address", node.tunnel_address.as_ref().map(text)),
                    ("Agent", Some(text(if node.connected { "connected to the hub" } else { "not connected" }))),
                ]))
            }
            h2 { "Timeline" }
            (table(&events, ["When", "Event", "By", "Detail"], |event| [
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
        @if visit.actor.role == Some(UserRole::Admin) && ["approved", "configured"].contains(&node.state.as_str()) {
            h2 { "Cut it off" }
            form.row method="post" action="/nodes/decide" {
                input type="hidden" name="node" value=(node.id);
                input.wide name="reason" aria-label="Reason" placeholder="Reason, for the audit trail" maxlength="200";
                button.bad name="decision" value="revoke" data-confirm={ "End all egress of " (node.name) " for good?" } { "Revoke" }
            }
        }
    };
    html::page(&visit, &node.name, body)
}

/// What the hub checked, apart from what the machine could have made up.
pub fn evidence(node: &Node) -> Markup {
    let (instance, claims) = (node.instance.as_ref(), node.claims.clone().unwrap_or_default());
    let proof = match (instance, &node.fingerprint) {
        (Some(_), _) => "its AWS identity",
        (None, Some(_)) => "a join token, which anyone may have copied",
        (None, None) => "none: an admin added its key",
    };
    html! {
        @if let Some(alert) = &node.alert { p.warning.bad.sentence { (prose(alert)) } }
        p.sentence.warning[node.state == "pending"] { (prose(&node.reason)) }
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
                        @if let Some(own) = instance.map(|it| &it.private_address).filter(|own| *own != address) {
                            " " (badge(Tone::Bad, &format!("EC2 says {own}")))
                        }
                    })),
                    ("Fingerprint", node.fingerprint.as_ref().map(|it| html! { code { (it) } })),
                ]))
            }
            div.claimed {
                h3 { "Claimed by the node, and not checked" }
                (facts([
                    ("Host name", claims.hostname.map(text)),
                    ("Agent", claims.agent_version.map(text)),
                    ("It says", claims.status.map(text)),
                ]))
            }
        }
    }
}

pub fn link_state(node: &Node) -> Markup {
    match (node.tunnel_up, node.connected) {
        (true, _) => badge(Tone::Good, "tunnel up"),
        (false, true) => badge(Tone::Waiting, "no tunnel"),
        (false, false) => badge(Tone::Plain, "offline"),
    }
}
