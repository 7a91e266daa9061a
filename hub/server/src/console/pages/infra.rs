//! A cluster's module, its drift, and OpenTofu's runs.

use crate::console::submissions::ONCE;
use axum::response::Response;
use futures_util::StreamExt;
use maud::{Markup, html};

use postern_model::{Actor, ClusterName, Permission, RunKind, RunRecord, RunState, Timestamp};

use crate::base::error::{Error, Result};
use crate::console::PageRequest;
use crate::console::html::{
    self, Tone, ago, badge, empty, facts, hidden, prose, state, table, tabs, text, url,
};
use crate::services::clusters::InfraView;
use crate::services::infra::RunList;
use crate::shared::peer_hubs::{RunId, RunRequest};

pub async fn page(request: PageRequest) -> Result<Response> {
    let clusters = request.services.clusters.list(&request.actor).await?;
    let all: Vec<(&str, &InfraView)> = clusters
        .iter()
        .filter_map(|it| Some((&*it.record.name, it.infra.as_ref()?)))
        .collect();
    let Some(&(cluster, infra)) = all
        .iter()
        .find(|(name, _)| ["", name].contains(&request.field("cluster")))
    else {
        let advice = "With an `infra` section in a cluster's file, the hub makes its VPC and its groups, and shows them here.";
        return html::page(&request, "Infrastructure", empty(advice));
    };
    let RunList { runs, plan } = request
        .services
        .infra
        .list(&request.actor, &cluster.into())
        .await?;
    let wanted: Option<u32> = request.number("run")?;
    let shown = runs
        .iter()
        .find(|run| wanted.is_none_or(|number| number == run.number));
    let name = ClusterName::from(cluster);
    let is_admin = request.may(Permission::RunInfra, &name);
    let may_plan = request.may(Permission::Plan, &name) && runs.iter().all(|run| run.end.is_some());
    let latest = runs.first().map_or(0, |run| run.number);
    let shown_number = shown.map_or(0, |run| run.number);
    // A form that is sent twice has the same latest run, and so counts once.
    let about = html! { (hidden("cluster", cluster)) (hidden(ONCE, &runs.first().map_or("0".into(), |run| format!("{latest} {}", run.started_at.0)))) };
    let of_run = |path: &str, run: &RunRecord| {
        url(
            path,
            &[("cluster", cluster), ("run", &run.number.to_string())],
        )
    };
    let body = html! {
        (tabs("/infra", &all.iter().map(|(name, _)| *name).collect::<Vec<_>>(), cluster))
        div #summary data-live data-source=(run_page(cluster, shown_number)) {
            (summary(infra, may_plan.then_some(&about), is_admin))
            @if let Some(run) = runs.first().filter(|_| latest != shown_number) {
                p.warning #newer { a href=(run_page(cluster, latest)) { "Run " (latest) ": " (run.kind) } ", by " (run.user) ", is the latest. " (state(&run.state().to_string())) }
            }
            @if let Some(run) = shown {
                h2 { "Run " (run.number) ": " (run.kind) " " (state(&run.state().to_string())) }
                @if let Some(error) = run.end.as_ref().and_then(|end| end.error.as_ref()) { p.warning.bad.sentence { (prose(error)) } }
                @if may_plan && is_admin && plan == Some(run.number) { (offer(&about, run)) }
                @if is_admin && run.end.is_none() && run.cancelled_by.is_none() {
                    form.row method="post" action="/infra/cancel" {
                        (hidden("cluster", cluster))
                        (hidden("run", &run.number.to_string()))
                        button.bad data-confirm={ "Stop run " (run.number) "? What it has done stays done." } { "Cancel this run" }
                    }
                }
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
        Ok(RunKind::Destroy) => {
            return Err(Error::Invalid(
                "only `postern infra destroy` does that".into(),
            ));
        }
        Ok(kind) => kind,
        Err(_) => {
            return Err(Error::Invalid(format!(
                "there is no run of the kind {:?}",
                request.field("kind")
            )));
        }
    };
    let start = RunRequest {
        plan: request.number("plan")?.unwrap_or(0),
        ..RunRequest::new(&cluster, kind)
    };
    if kind == RunKind::Apply && !request.is_confirmed() {
        let runs = request
            .services
            .infra
            .list(&request.actor, &cluster)
            .await?
            .runs;
        let deletions = runs
            .iter()
            .find(|run| run.number == start.plan)
            .map(RunRecord::deletions)
            .unwrap_or_default();
        if !deletions.is_empty() && request.may(Permission::RunInfra, &cluster) {
            let question = format!("Plan {} deletes these. Apply it?", start.plan);
            return html::ask(
                &request,
                &question,
                &deletions,
                "Delete them",
                &run_page(&cluster, start.plan),
            );
        }
    }
    let infra = request
        .services
        .clusters
        .get(&request.actor, &cluster)
        .await?
        .infra;
    let has_other_changes = infra.is_none_or(|it| it.file_changed || !it.record.drift.is_empty());
    let plan = request
        .services
        .infra
        .start(&request.actor, start)
        .await?
        .number;
    let back = run_page(&cluster, plan);
    if kind == RunKind::Upgrade && !has_other_changes {
        tokio::spawn(async move {
            if let Err(cause) = apply_when_planned(request, cluster, plan).await {
                tracing::error!("plan {plan} of an upgrade was not applied: {cause}");
            }
        });
    }
    html::go_to(&back)
}

pub async fn cancel(request: PageRequest) -> Result<Response> {
    let cluster = ClusterName::from(request.field("cluster"));
    let run = request
        .services
        .infra
        .cancel(&request.actor, &cluster, request.number("run")?)
        .await?;
    html::go_to(&run_page(&cluster, run.number))
}

fn run_page(cluster: &str, number: u32) -> String {
    url(
        "/infra",
        &[("cluster", cluster), ("run", &number.to_string())],
    )
}

/// The second half of an upgrade. A plan that deletes anything is left for a person.
async fn apply_when_planned(request: PageRequest, cluster: ClusterName, plan: u32) -> Result<()> {
    let PageRequest {
        services,
        auth,
        actor,
        ..
    } = request;
    let mut pages = services.infra.follow(
        &actor,
        RunId {
            cluster: cluster.clone(),
            number: plan,
        },
    )?;
    while let Some(page) = pages.next().await.transpose()? {
        if page
            .ended
            .is_some_and(|run| run.state() == RunState::Planned && run.deletions().is_empty())
        {
            // The user may have been revoked while the plan was made.
            let credential = actor.principal().map_or("", |user| &user.credential);
            let actor = Actor::user(auth.with_credential(credential).await?, actor.address());
            services
                .infra
                .start(
                    &actor,
                    RunRequest {
                        plan,
                        ..RunRequest::new(&cluster, RunKind::Apply)
                    },
                )
                .await?;
        }
    }
    Ok(())
}

/// `form` has the hidden fields, if the user may start a run now.
fn summary(
    InfraView {
        record: infra,
        latest_module_version,
        file_changed,
        ..
    }: &InfraView,
    form: Option<&Markup>,
    may_upgrade: bool,
) -> Markup {
    let latest = *latest_module_version;
    let version = infra.applied.as_ref().map(|applied| applied.module.version);
    let is_behind = version.is_some_and(|version| version < latest);
    let module = html! {
        @if let Some(version) = version { "version " (version) } @else { "not made yet" }
        @if is_behind { " " (badge(Tone::Waiting, &format!("version {latest} is available"))) }
        @if infra.is_unfinished { " " (badge(Tone::Bad, "the last apply has not finished")) }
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
            @if let Some(fields) = form {
                form.row method="post" action="/infra/run" {
                    (fields)
                    button name="kind" value="plan" { "Plan" }
                    @if version.is_some() && !infra.is_unfinished { button name="kind" value="drift" { "Check for drift" } }
                    @if is_behind && may_upgrade {
                        button.main name="kind" value="upgrade"
                            data-confirm="Upgrade now? It stops at the plan if the file has changed, there is drift, or anything would be deleted." {
                            "Upgrade to version " (latest)
                        }
                    }
                }
            }
        }
    }
}

/// What ends a cluster takes the CLI.
fn offer(fields: &Markup, plan: &RunRecord) -> Markup {
    html! {
        @if plan.kind == RunKind::Destroy || !plan.replaces.is_empty() {
            p.warning.bad { (prose("This plan deletes what the cluster runs on, so only `postern infra` applies it.")) }
        } @else {
            form.row method="post" action="/infra/run" {
                (fields)
                input type="hidden" name="plan" value=(plan.number);
                button.main name="kind" value="apply" { "Apply this plan" }
                span.quiet { "Plan " (plan.number) ", by " (plan.user) ". Changes: " (plan.changes.len()) }
            }
            @if !plan.deletions().is_empty() {
                div.warning.bad { "It deletes:" ul { @for change in plan.deletions() { li { code { (change) } } } } }
            }
        }
    }
}
