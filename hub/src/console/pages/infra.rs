//! A cluster's module, its drift, and OpenTofu's runs.

use axum::response::Response;
use maud::{Markup, html};
use postern_proto::v1::{Infra, InfraRun, InfraRunId, ListInfraRunsReply, StartInfraRunRequest};

use crate::console::Visit;
use crate::console::html::{self, Tone, ago, badge, empty, facts, prose, state, table, tabs, text, url};
use crate::error::{Error, Result};

pub async fn page(visit: Visit) -> Result<Response> {
    let clusters = visit.core.list_clusters().await?;
    let all: Vec<(&str, &Infra)> = clusters.iter().filter_map(|it| Some((&*it.name, it.infra.as_ref()?))).collect();
    let Some(&(cluster, infra)) = all.iter().find(|(name, _)| ["", name].contains(&visit.field("cluster"))) else {
        let advice =
            "With an `infra` section in a cluster's file, the hub makes its VPC and its groups, and shows them here.";
        return html::page(&visit, "Infrastructure", empty(advice));
    };
    let ListInfraRunsReply { runs, plan, .. } = visit.core.list_infra_runs(&visit.actor, cluster).await?;
    let wanted: Option<u32> = visit.number("run")?;
    let shown = runs.iter().find(|run| wanted.is_none_or(|number| number == run.number));
    let may_run = visit.may("StartInfraRun") && runs.iter().all(|run| run.state != "running");
    let of_run = |path: &str, run: &InfraRun| url(path, &[("cluster", cluster), ("run", &run.number.to_string())]);
    let body = html! {
        (tabs("/infra", &all.iter().map(|(name, _)| *name).collect::<Vec<_>>(), cluster))
        div #summary data-live {
            (summary(cluster, infra, may_run))
            @if let Some(run) = shown {
                h2 { "Run " (run.number) ": " (run.kind) " " (state(&run.state)) }
                @if let Some(error) = &run.error { p.warning.bad.sentence { (prose(error)) } }
                @if may_run && plan == Some(run.number) { (offer(cluster, run)) }
            }
        }
        div #output data-live {
            @if let Some(run) = shown {
                pre.terminal tabindex="0" aria-label="Output" data-stream=(of_run("/infra/output", run)) {}
            }
        }
        h2 { "Runs" }
        div #runs data-live {
            @if runs.is_empty() { (empty("Nothing has run. Plan shows what would be made, and changes nothing.")) } @else {
                (table(&runs, ["Run", "State", "By", "Started"], |run| [
                    html! { a href=(of_run("/infra", run)) { (run.number) ": " (run.kind) } },
                    state(&run.state),
                    text(&run.user),
                    ago(run.started_at),
                ]))
            }
        }
    };
    html::page(&visit, &format!("Infrastructure of {cluster}"), body)
}

pub async fn run(visit: Visit) -> Result<Response> {
    let request = StartInfraRunRequest {
        cluster: visit.field("cluster").into(),
        kind: visit.field("kind").into(),
        plan: visit.number("plan")?.unwrap_or(0),
        allow_replace: false,
    };
    if request.kind == "destroy" {
        return Err(Error::Invalid("only `postern infra destroy` does that".into()));
    }
    let back = url("/infra", &[("cluster", &request.cluster)]);
    let cluster = visit.core.get_cluster(&visit.actor, &request.cluster).await?.cluster;
    let has_other_changes = cluster.and_then(|it| it.infra).is_none_or(|it| it.file_changed || !it.drift.is_empty());
    let run = visit.core.start_infra_run(visit.actor.clone(), request.clone()).await?;
    if request.kind == "upgrade" && !has_other_changes {
        tokio::spawn(apply_when_planned(visit, request.cluster, run.number));
    }
    html::go_to(&back)
}

/// The second half of an upgrade. A plan that would replace what runs is left for a person.
async fn apply_when_planned(Visit { core, actor, .. }: Visit, cluster: String, plan: u32) {
    let mut follower = core.follow_infra_run(InfraRunId { cluster: cluster.clone(), number: plan });
    let apply = async {
        let ended = loop {
            if let Some(ended) = follower.next().await?.ended {
                break ended;
            }
        };
        let is_a_user = core.store.read().await?.user(&actor.name).await?.is_some();
        if is_a_user && ended.state == "succeeded" && ended.replaces.is_empty() {
            let request = StartInfraRunRequest { cluster, kind: "apply".into(), plan, allow_replace: false };
            core.start_infra_run(actor, request).await?;
        }
        Ok::<_, Error>(())
    };
    if let Err(cause) = apply.await {
        tracing::error!("plan {plan} of an upgrade was not applied: {cause}");
    }
}

fn summary(cluster: &str, infra: &Infra, may_run: bool) -> Markup {
    let (latest, is_made) = (infra.latest_module_version, infra.module_version.is_some());
    let is_behind = infra.module_version.is_some_and(|version| version < latest);
    let module = html! {
        @if let Some(version) = infra.module_version { "version " (version) } @else { "not made yet" }
        @if is_behind { " " (badge(Tone::Waiting, &format!("version {latest} is available"))) }
        @if infra.file_changed { " " (badge(Tone::Waiting, "the file has changed")) }
    };
    let drift = html! {
        @if infra.drift.is_empty() { (badge(Tone::Good, "none")) } @else { (badge(Tone::Bad, "drift")) }
        " " span.quiet { "checked " (ago(infra.checked_at)) }
        @if !infra.drift.is_empty() { ul { @for change in &infra.drift { li { code { (change) } } } } }
    };
    html! {
        section.card {
            (facts([("Module", Some(module)), ("Drift", (infra.checked_at > 0).then_some(drift))]))
            @if may_run {
                form.row method="post" action="/infra/run" {
                    input type="hidden" name="cluster" value=(cluster);
                    button name="kind" value="plan" { "Plan" }
                    @if is_made { button name="kind" value="drift" { "Check for drift" } }
                    @if is_behind {
                        button.main name="kind" value="upgrade"
                            data-confirm="Upgrade now? It stops at the plan if the file has changed, there is drift, or the VPC or the control planes would be replaced." {
                            "Upgrade to version " (latest)
                        }
                    }
                }
            }
        }
    }
}

/// What ends a cluster takes the CLI.
fn offer(cluster: &str, plan: &InfraRun) -> Markup {
    html! {
        @if plan.kind == "destroy" || !plan.replaces.is_empty() {
            p.warning.bad { (prose("This plan deletes what the cluster runs on, so only `postern infra` applies it.")) }
        } @else {
            form.row method="post" action="/infra/run" {
                input type="hidden" name="cluster" value=(cluster);
                input type="hidden" name="plan" value=(plan.number);
                button.main name="kind" value="apply" { "Apply this plan" }
                span.quiet { "Changes: " (plan.changes.len()) }
            }
        }
    }
}
