//! A cluster's module, its drift, and OpenTofu's runs.

use axum::response::Response;
use futures_util::StreamExt;
use maud::{Markup, html};
use postern_infra::Module;
use postern_model::{ClusterName, Permission, RunKind, RunRecord, RunState, Timestamp};

use crate::base::error::{Error, Result};
use crate::console::PageRequest;
use crate::console::html::{self, Tone, ago, badge, empty, facts, prose, state, table, tabs, text, url};
use crate::services::clusters::InfraView;
use crate::services::infra::RunList;
use crate::shared::peer_hubs::{RunId, RunRequest};

pub async fn page(request: PageRequest) -> Result<Response> {
    let clusters = request.services.clusters.list(&request.actor).await?;
    let all: Vec<(&str, &InfraView)> =
        clusters.iter().filter_map(|it| Some((&*it.record.name, it.infra.as_ref()?))).collect();
    let Some(&(cluster, infra)) = all.iter().find(|(name, _)| ["", name].contains(&request.field("cluster"))) else {
        let advice =
            "With an `infra` section in a cluster's file, the hub makes its VPC and its groups, and shows them here.";
        return html::page(&request, "Infrastructure", empty(advice));
    };
    let RunList { runs, plan } = request.services.infra.list(&request.actor, &cluster.into()).await?;
    let wanted: Option<u32> = request.number("run")?;
    let shown = runs.iter().find(|run| wanted.is_none_or(|number| number == run.number));
    let may_run = request.may(Permission::RunInfra) && runs.iter().all(|run| run.end.is_some());
    let of_run = |path: &str, run: &RunRecord| url(path, &[("cluster", cluster), ("run", &run.number.to_string())]);
    let body = html! {
        (tabs("/infra", &all.iter().map(|(name, _)| *name).collect::<Vec<_>>(), cluster))
        div #summary data-live {
            (summary(cluster, infra, may_run))
            @if let Some(run) = shown {
                h2 { "Run " (run.number) ": " (run.kind) " " (state(&run.state().to_string())) }
                @if let Some(error) = run.end.as_ref().and_then(|end| end.error.as_ref()) { p.warning.bad.sentence { (prose(error)) } }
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
                    state(&run.state().to_string()),
                    text(&run.user),
                    ago(run.started_at),
                ]))
            }
        }
    };
    html::page(&request, &format!("Infrastructure of {cluster}"), body)
}

pub async fn run(request: PageRequest) -> Result<Response> {
    let cluster = ClusterName::from(request.field("cluster"));
    let kind = match request.field("kind").parse() {
        Ok(RunKind::Destroy) => return Err(Error::Invalid("only `postern infra destroy` does that".into())),
        Ok(kind) => kind,
        Err(_) => return Err(Error::Invalid(format!("there is no run of the kind {:?}", request.field("kind")))),
    };
    let start = RunRequest { plan: request.number("plan")?.unwrap_or(0), ..RunRequest::new(&cluster, kind) };
    let back = url("/infra", &[("cluster", &cluster)]);
    let infra = request.services.clusters.get(&request.actor, &cluster).await?.infra;
    let has_other_changes = infra.is_none_or(|it| it.file_changed || !it.record.drift.is_empty());
    let plan = request.services.infra.start(&request.actor, start).await?.number;
    if kind == RunKind::Upgrade && !has_other_changes {
        tokio::spawn(async move {
            if let Err(cause) = apply_when_planned(request, cluster, plan).await {
                tracing::error!("plan {plan} of an upgrade was not applied: {cause}");
            }
        });
    }
    html::go_to(&back)
}

/// The second half of an upgrade. A plan that would replace what runs is left for a person.
async fn apply_when_planned(request: PageRequest, cluster: ClusterName, plan: u32) -> Result<()> {
    let PageRequest { services, auth, actor, .. } = request;
    let mut pages = services.infra.follow(&actor, RunId { cluster: cluster.clone(), number: plan })?;
    while let Some(page) = pages.next().await.transpose()? {
        if page.ended.is_some_and(|run| run.state() == RunState::Succeeded && run.replaces.is_empty()) {
            // The user may have been revoked while the plan was made.
            let actor = auth.actor_named(actor.name(), actor.address()).await?;
            services.infra.start(&actor, RunRequest { plan, ..RunRequest::new(&cluster, RunKind::Apply) }).await?;
        }
    }
    Ok(())
}

fn summary(cluster: &str, InfraView { record: infra, file_changed, .. }: &InfraView, may_run: bool) -> Markup {
    let latest = Module::CLUSTER_VERSION;
    let version = infra.applied.as_ref().map(|applied| applied.module.version);
    let is_behind = version.is_some_and(|version| version < latest);
    let module = html! {
        @if let Some(version) = version { "version " (version) } @else { "not made yet" }
        @if is_behind { " " (badge(Tone::Waiting, &format!("version {latest} is available"))) }
        @if *file_changed { " " (badge(Tone::Waiting, "the file has changed")) }
    };
    let drift = html! {
        @if infra.drift.is_empty() { (badge(Tone::Good, "none")) } @else { (badge(Tone::Bad, "drift")) }
        " " span.quiet { "checked " (ago(infra.checked_at)) }
        @if !infra.drift.is_empty() { ul { @for change in &infra.drift { li { code { (change) } } } } }
    };
    html! {
        section.card {
            (facts([("Module", Some(module)), ("Drift", (infra.checked_at > Timestamp(0)).then_some(drift))]))
            @if may_run {
                form.row method="post" action="/infra/run" {
                    input type="hidden" name="cluster" value=(cluster);
                    button name="kind" value="plan" { "Plan" }
                    @if version.is_some() { button name="kind" value="drift" { "Check for drift" } }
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
fn offer(cluster: &str, plan: &RunRecord) -> Markup {
    html! {
        @if plan.kind == RunKind::Destroy || !plan.replaces.is_empty() {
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
