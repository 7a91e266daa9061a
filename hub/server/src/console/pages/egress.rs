//! What a cluster sends, what it is denied, and the rules that would change that.

use std::cmp::Reverse;
use std::collections::HashSet;

use axum::response::Response;
use maud::{Markup, html};
use postern_model::Timestamp;
use postern_os::clock::now;
use postern_os::text::{size, time};
use postern_policy::{HostName, Policy, Sender, explain_typed, is_search_noise};
use postern_proto::Flow;
use postern_store::FlowFilter;

use super::NO_CLUSTER;
use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, Tone, ago, copyable, empty, prose, state, table, tabs, text};
use crate::services::egress::{Remedy, remedy_for};

const FLOWS_SHOWN: u32 = 50;
/// The latest flows of each verdict, among which those of one namespace are looked for.
const FLOWS_SEARCHED: u32 = 2000;
const DENIALS_SHOWN: usize = 15;
const BARS_SHOWN: usize = 10;

pub async fn page(request: PageRequest) -> Result<Response> {
    let clusters = request.services.clusters.records(&request.actor).await?;

    let names: Vec<&str> = clusters
        .iter()
        .map(|cluster| cluster.spec.name.as_str())
        .collect();
    let Some(cluster) = &request
        .given("cluster")
        .or(names.first().map(|name| name.to_string()))
    else {
        return html::page(&request, "Egress", empty(NO_CLUSTER));
    };
    let cluster = &cluster.as_str().into();
    let log = request.services.egress.flow_log(&request.actor, cluster)?;
    let policy = Policy::new(
        request
            .services
            .egress
            .policy(&request.actor, cluster)
            .await?,
        now(),
    );
    let of = |verdict| FlowFilter {
        cluster: Some(cluster.clone()),
        verdict: Some(verdict),
        ..FlowFilter::default()
    };
    let from = Sender {
        pool: request.given("pool"),
        namespace: request.given("namespace"),
        service_account: None,
    };
    let count = if from.namespace.is_some() {
        FLOWS_SEARCHED
    } else {
        FLOWS_SHOWN
    };
    let mut flows = [
        log.latest(&of("allowed"), count).await?,
        log.latest(&of("denied"), count).await?,
    ]
    .concat();
    let mut denials = log.latest_denial_of_each_kind(cluster).await?;
    let by_namespace = [
        log.top(cluster, "allowed from").await?,
        log.top(cluster, "denied from").await?,
    ];
    let mut top_denials = log.top(cluster, "denied").await?;
    let all_denials = denials.len();
    if request.given("noise").is_none() {
        let look_ups = denials.iter().filter_map(looked_up).collect();
        let is_noise = |name: HostName| is_search_noise(&name, &policy, &look_ups);
        flows.retain(|flow| !looked_up(flow).is_some_and(is_noise));
        denials.retain(|flow| !looked_up(flow).is_some_and(is_noise));
        top_denials.retain(|(name, _)| !name.parse().is_ok_and(is_noise));
    }
    let noise = all_denials - denials.len();
    for list in [&mut flows, &mut denials] {
        list.retain(|flow| from.namespace.is_none() || flow.namespace == from.namespace);
    }
    flows.sort_by_key(|flow| Reverse(flow.last_at));
    flows.truncate(FLOWS_SHOWN as usize);

    let wanted = request.field("filter").to_lowercase();
    let mut seen = HashSet::new();
    denials.retain(|flow| {
        flow.destination().contains(&wanted)
            && seen.insert((flow.destination(), flow.namespace.clone()))
    });
    let skip = request
        .number::<usize>("skip")?
        .unwrap_or(0)
        .min(denials.len());
    let has_more = denials.len() > skip + DENIALS_SHOWN;
    let denials = &denials[skip..denials.len().min(skip + DENIALS_SHOWN)];
    let filters = [
        ("cluster", cluster.as_str()),
        ("filter", request.field("filter")),
        ("noise", request.field("noise")),
        ("namespace", request.field("namespace")),
    ];

    let body = html! {
        (tabs("/egress", &names, cluster))
        form.row {
            input type="hidden" name="cluster" value=(cluster);
            input.wide name="explain" value=(request.field("explain")) required aria-label="Destination"
                placeholder="Would it pass? A host, an address, a URL or image://REPOSITORY";
            input name="namespace" value=(request.field("namespace")) aria-label="From the namespace" placeholder="From a namespace";
            button { "Explain" }
        }
        @if let Some(destination) = request.given("explain") { (explanation(&policy, &destination, &from)) }
        h2 { "The last day" }
        div.grid #charts data-live {
            @let destination = |name: &str| html::explain_link(cluster, name, text(name));
            @let namespace = |name: &str| html::namespace_link(cluster, name, text(name));
            (chart("Top destinations", "", &log.top(cluster, "allowed").await?, &destination, size))
            (chart("Top denials", "bad", &top_denials, &destination, times))
            @if by_namespace.iter().any(|amounts| !amounts.is_empty()) {
                (chart("Traffic by namespace", "", &by_namespace[0], &namespace, size))
                (chart("Denials by namespace", "bad", &by_namespace[1], &namespace, times))
            }
        }
        h2 { "Latest denials" }
        form.row role="search" {
            (html::hidden("cluster", cluster))
            input.wide type="search" name="filter" value=(request.field("filter")) aria-label="Filter" placeholder="A part of the destination";
            input type="search" name="namespace" value=(request.field("namespace")) aria-label="Namespace" placeholder="A namespace";
            label { input type="checkbox" name="noise" value="shown" checked[request.given("noise").is_some()]; "With search domains" }
            button { "Filter" }
        }
        div #denials data-live {
            @if denials.is_empty() && all_denials > 0 { (empty("No denial matches.")) } @else if denials.is_empty() { (empty("Nothing was denied. What is, shows here with the rule that would allow it.")) } @else {
                (table(denials, ["When", "From", "Destination", "Why", "To allow it"], |flow| [
                    ago(Timestamp(flow.last_at)),
                    html::sender(flow),
                    text(flow.destination()),
                    html! { @if flow.observed { (state(flow.outcome())) " " } span.quiet { (flow.reason) } },
                    remedy(&policy, flow),
                ]))
                p.quiet { (prose("A rule goes under `egress.allow` in the cluster file. A node chose these names, so read them first.")) }
            }
            @if noise > 0 { p.quiet { "Left out: " (noise) " look-ups of names that a resolver made from a search domain." } }
            (html::pager("/egress", &filters, skip, DENIALS_SHOWN, has_more))
        }
        h2 { "Live flows" }
        div #flows data-live {
            @if flows.is_empty() { (empty("No node of this cluster has sent anything. Flows show here as they pass.")) } @else { (html::flows(&flows)) }
        }
    };
    html::page(&request, &format!("Egress of {cluster}"), body)
}

/// The name, if the flow is a denied look-up.
fn looked_up(flow: &Flow) -> Option<HostName> {
    flow.host
        .as_ref()
        .filter(|_| flow.verdict == "denied" && flow.protocol == "dns" && flow.address.is_none())?
        .parse()
        .ok()
}

fn remedy(policy: &Policy, flow: &Flow) -> Markup {
    html! {
        @match remedy_for(policy, flow) {
            Remedy::Rule { yaml, guesses_port } => {
                (copyable(&format!("- {yaml}")))
                @if guesses_port { span.quiet { "A look-up shows no port, so this rule guesses 443." } }
            }
            Remedy::Image(repository) => { (copyable(&format!("- {repository}"))) span.quiet { (prose("It goes under `egress.images`.")) } }
            Remedy::AllowedNow => (html::badge(Tone::Good, "allowed now")),
            Remedy::None => span.quiet { "No new rule would change it" },
        }
    }
}

fn explanation(policy: &Policy, destination: &str, from: &Sender) -> Markup {
    html! {
        div.card #explanation {
            @match explain_typed(policy, destination, None, from, time) {
                Err(cause) => p { "That is not a destination: " (cause) },
                Ok((judged, it)) => {
                    p { (state(if it.observed { "would deny" } else { it.verdict })) " " (prose(&it.reason)) }
                    p.quiet { "Judged as " (judged) "." }
                    @if let Some(rule) = it.suggestion { (copyable(&format!("- {rule}"))) }
                    @if let Some(remark) = it.remark { p { (remark) } }
                }
            }
        }
    }
}

fn times(count: u64) -> String {
    format!("{count}×")
}

/// `amounts` has the largest first.
fn chart(
    title: &str,
    tone: &str,
    amounts: &[(String, i64)],
    link: &(dyn Fn(&str) -> Markup + Sync),
    written: fn(u64) -> String,
) -> Markup {
    html! {
        section.card {
            h3 { (title) }
            @if amounts.is_empty() { p.quiet { "None." } }
            ul.bars.(tone) {
                @for (name, amount) in amounts.iter().take(BARS_SHOWN) {
                    li {
                        div.row { (link(name)) span.quiet.last { (written(amount.unsigned_abs())) } }
                        svg aria-hidden="true" {
                            rect width=(format!("{:.1}%", (100.0 * *amount as f64 / amounts[0].1 as f64).max(0.5))) height="6" rx="3" {}
                        }
                    }
                }
            }
        }
    }
}
