//! What a cluster sends, what it is denied, and the rules that would change that.

use std::cmp::Reverse;
use std::collections::HashSet;

use axum::response::Response;
use maud::{Markup, html};
use postern_model::Timestamp;
use postern_os::clock::now;
use postern_os::text::{size, time};
use postern_policy::{Attempt, Policy, explain};
use postern_store::FlowFilter;

use super::NO_CLUSTER;
use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, ago, copyable, empty, node_link, prose, state, table, tabs, text};
use crate::services::egress::rule_for;

const FLOWS_SHOWN: u32 = 50;
const DENIALS_SHOWN: usize = 15;

pub async fn page(request: PageRequest) -> Result<Response> {
    let clusters = request.services.clusters.records(&request.actor).await?;
    let log = request.services.egress.flow_log(&request.actor)?;
    let names: Vec<&str> = clusters.iter().map(|cluster| cluster.spec.name.as_str()).collect();
    let Some(cluster) = &request.given("cluster").or(names.first().map(|name| name.to_string())) else {
        return html::page(&request, "Egress", empty(NO_CLUSTER));
    };
    let cluster = &cluster.as_str().into();
    let policy = Policy::new(request.services.egress.policy(&request.actor, cluster).await?, now());
    let of = |verdict| FlowFilter { cluster: Some(cluster.clone()), verdict: Some(verdict), ..FlowFilter::default() };
    let mut denials = log.latest(&of("denied"), FLOWS_SHOWN * 4).await?;
    let mut flows = [log.latest(&of("allowed"), FLOWS_SHOWN).await?, denials.clone()].concat();
    flows.sort_by_key(|flow| Reverse(flow.last_at));
    flows.truncate(FLOWS_SHOWN as usize);
    let mut seen = HashSet::new();
    denials.retain(|flow| seen.len() < DENIALS_SHOWN && seen.insert(flow.destination()));

    let body = html! {
        (tabs("/egress", &names, cluster))
        form.row {
            input type="hidden" name="cluster" value=(cluster);
            input.wide name="explain" value=(request.field("explain")) required aria-label="Destination"
                placeholder="Would it pass? A host, an address or a URL";
            button { "Explain" }
        }
        @if let Some(destination) = request.given("explain") { (explanation(&policy, &destination)) }
        h2 { "The last day" }
        div.grid #charts data-live {
            (chart(cluster, "Top destinations", "", &log.top(cluster, "allowed").await?, size))
            (chart(cluster, "Top denials", "bad", &log.top(cluster, "denied").await?, |times| format!("{times}×")))
        }
        h2 { "Latest denials" }
        div #denials data-live {
            @if denials.is_empty() { (empty("Nothing was denied. What is, shows here with the rule that would allow it.")) } @else {
                (table(&denials, ["When", "Node", "Destination", "Why", "To allow it"], |flow| [
                    ago(Timestamp(flow.last_at)),
                    node_link(&flow.node_id, &flow.node),
                    text(flow.destination()),
                    html! { @if flow.observed { (state(flow.outcome())) " " } span.quiet { (flow.reason) } },
                    match rule_for(&policy, flow) {
                        Some(rule) => copyable(&format!("- {rule}")),
                        None => html! { span.quiet { "No new rule would change it" } },
                    },
                ]))
                p.quiet { (prose("A rule goes under `egress.allow` in the cluster file. A node chose these names, so read them first.")) }
            }
        }
        h2 { "Live flows" }
        div #flows data-live {
            @if flows.is_empty() { (empty("No node of this cluster has sent anything. Flows show here as they pass.")) } @else { (html::flows(&flows)) }
        }
    };
    html::page(&request, &format!("Egress of {cluster}"), body)
}

fn explanation(policy: &Policy, destination: &str) -> Markup {
    html! {
        div.card #explanation {
            @match Attempt::parse_for(policy, destination, None) {
                Err(cause) => p { "That is not a destination: " (cause) },
                Ok(attempt) => {
                    @let it = explain(policy, &attempt, time);
                    p { (state(if it.observed { "would deny" } else { it.verdict })) " " (prose(&it.reason)) }
                    p.quiet { "Judged as " (attempt) "." }
                    @if let Some(rule) = it.suggestion { (copyable(&format!("- {rule}"))) }
                    @if let Some(remark) = it.remark { p { (remark) } }
                }
            }
        }
    }
}

/// `amounts` has the largest first.
fn chart(cluster: &str, title: &str, tone: &str, amounts: &[(String, i64)], written: fn(u64) -> String) -> Markup {
    html! {
        section.card {
            h3 { (title) }
            @if amounts.is_empty() { p.quiet { "None." } }
            ul.bars.(tone) {
                @for (name, amount) in amounts {
                    li {
                        div.row { (html::explain_link(cluster, name, text(name))) span.quiet.last { (written(amount.unsigned_abs())) } }
                        svg aria-hidden="true" {
                            rect width=(format!("{:.1}%", (100.0 * *amount as f64 / amounts[0].1 as f64).max(0.5))) height="6" rx="3" {}
                        }
                    }
                }
            }
        }
    }
}
