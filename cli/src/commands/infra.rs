//! `infra`. OpenTofu runs on the hub. The CLI only starts runs and shows their output.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use postern_os::text::time;
use postern_proto::v1::{
    ClusterName, GetIssuerRequest, Infra, InfraRun, InfraRunId, StartInfraRunRequest,
};

use crate::failure::{Failure, Outcome};
use crate::output::{Column, Format, lines, note, or_dash, print};
use crate::{Global, hub};

#[derive(Subcommand)]
pub enum Command {
    /// Show the changes that would make the cloud match the cluster file, and save them as a plan
    Plan {
        /// The name of the cluster
        cluster: String,
    },
    /// Apply your last saved plan. If you have none, make a plan first
    Apply {
        #[command(flatten)]
        target: Target,
        /// Apply the plan of this run number instead, even if another user made it
        #[arg(long, value_name = "RUN")]
        plan: Option<u32>,
    },
    /// Check for changes made to the cluster's cloud resources outside Postern. Exits with 1 if there are any
    Drift {
        /// The name of the cluster
        cluster: String,
    },
    /// Upgrade a cluster's cloud resources to this hub's version of the OpenTofu module
    Upgrade(Target),
    /// Delete all cloud resources that Postern created for a cluster, including its instances
    Destroy {
        /// The name of the cluster
        cluster: String,
    },
    /// Print the output of an OpenTofu run, and follow it until the run ends
    Logs {
        /// The name of the cluster
        cluster: String,
        /// The run's number, from `postern infra runs` [default: the latest run]
        run: Option<u32>,
    },
    /// Stop the OpenTofu run that is under way, and wait until it has saved what it has done
    Cancel {
        /// The name of the cluster
        cluster: String,
    },
    /// List a cluster's OpenTofu runs
    Runs {
        /// The name of the cluster
        cluster: String,
    },
    /// Print the least rights that the hub needs to run OpenTofu in a cloud, and how the cloud is to trust the hub
    #[cfg(feature = "clouds")]
    Role(super::role::Role),
    /// Write the two OIDC files to publish at the URL of the hub's --oidc-issuer, or of a cluster's workload identity
    Issuer {
        /// Write the files for the pods of this cluster
        #[arg(long)]
        cluster: Option<String>,
        /// The folder to write the files to, which you then serve at that URL
        #[arg(long = "output", value_name = "DIR")]
        dir: PathBuf,
    },
}

#[derive(Args)]
pub struct Target {
    /// The name of the cluster
    cluster: String,
    /// Apply the plan even if it replaces the VPC or the control planes
    #[arg(long)]
    allow_replace: bool,
}

const RUNS: &[Column<InfraRun>] = &[
    ("RUN", |run| run.number.to_string()),
    ("KIND", |run| run.kind.clone()),
    ("USER", |run| run.user.clone()),
    ("STARTED", |run| time(run.started_at)),
    ("STATE", |run| run.state.clone()),
    ("CHANGES", |run| {
        if run.kind == "apply" {
            "-".into()
        } else {
            run.changes.len().to_string()
        }
    }),
    ("ERROR", |run| or_dash(&run.error)),
];

/// One cluster's runs.
struct Runs<'a> {
    global: &'a Global,
    hub: hub::Client,
    cluster: &'a str,
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let runs_of = async |cluster| {
            global.hub().await.map(|hub| Runs {
                global,
                hub,
                cluster,
            })
        };
        let ended = match &self {
            Self::Plan { cluster } => {
                let plan = runs_of(cluster).await?.start("plan", 0, false).await?;
                if !plan.changes.is_empty() {
                    note(&format!(
                        "`postern infra apply {cluster}` applies exactly this plan, which is run {}.",
                        plan.number
                    ));
                }
                plan
            }
            Self::Apply {
                target:
                    Target {
                        cluster,
                        allow_replace,
                    },
                plan,
            } => {
                let mut runs = runs_of(cluster).await?;
                let plan = match runs.saved_plan(*plan).await? {
                    Some(number) => runs.follow(number).await?,
                    None => runs.start("plan", 0, false).await?,
                };
                runs.apply(plan, *allow_replace).await?
            }
            Self::Upgrade(Target {
                cluster,
                allow_replace,
            }) => {
                let mut runs = runs_of(cluster).await?;
                let plan = runs.start("upgrade", 0, false).await?;
                runs.apply(plan, *allow_replace).await?
            }
            Self::Destroy { cluster } => {
                let mut runs = runs_of(cluster).await?;
                let plan = runs.start("destroy", 0, false).await?;
                runs.apply(plan, false).await?
            }
            Self::Drift { cluster } => {
                let run = runs_of(cluster).await?.start("drift", 0, false).await?;
                global.show(&run, || {
                    lines(run.changes.iter().map(|change| format!("drift: {change}")))
                })?;
                return run.changes.is_empty().then_some(()).ok_or(Failure::No);
            }
            Self::Logs { cluster, run } => {
                let mut runs = runs_of(cluster).await?;
                let none = || Failure::Failed(format!("cluster {cluster} has had no run"));
                let number = run
                    .or(runs.list().await?.runs.first().map(|run| run.number))
                    .ok_or_else(none)?;
                runs.follow(number).await?
            }
            Self::Cancel { cluster } => {
                let mut runs = runs_of(cluster).await?;
                let run = runs
                    .hub
                    .cancel_infra_run(ClusterName {
                        name: cluster.clone(),
                    })
                    .await?
                    .into_inner();
                let run = runs.wait_for_end(run.number).await?;
                return global.show(&run, || {
                    lines([format!("run {} has ended: {}", run.number, run.state)])
                });
            }
            Self::Runs { cluster } => {
                let if_empty =
                    format!("There has been no run; `postern infra apply {cluster}` starts one.");
                return global.list(&runs_of(cluster).await?.list().await?.runs, RUNS, &if_empty);
            }
            #[cfg(feature = "clouds")]
            Self::Role(role) => return role.run(global).await,
            Self::Issuer { cluster, dir } => {
                return write_issuer(global, cluster.clone(), dir.join(".well-known")).await;
            }
        };
        global.show(&ended, String::new)
    }
}

impl Runs<'_> {
    async fn list(&mut self) -> Outcome<postern_proto::v1::ListInfraRunsReply> {
        Ok(self
            .hub
            .list_infra_runs(ClusterName {
                name: self.cluster.into(),
            })
            .await?
            .into_inner())
    }

    /// The number of the plan to apply: `named` if given, or else the caller's last plan if it has not been applied.
    async fn saved_plan(&mut self, named: Option<u32>) -> Outcome<Option<u32>> {
        let all = self.list().await?;
        let is_own = |run: &&InfraRun| run.user == all.user && run.kind != "drift";
        let own = all
            .runs
            .iter()
            .find(is_own)
            .filter(|run| run.kind == "plan" && run.state == "succeeded");
        // If another user has planned since, the hub refuses this plan. It never applies one that the caller
        // has not seen.
        Ok(named.or(own.map(|run| run.number)))
    }

    async fn apply(&mut self, plan: InfraRun, allow_replace: bool) -> Outcome<InfraRun> {
        // Do not ask for confirmation of a plan that the hub will refuse.
        if !plan.changes.is_empty() && (plan.replaces.is_empty() || allow_replace) {
            let (count, cluster, number) = (plan.changes.len(), self.cluster, plan.number);
            let deletions: Vec<&str> = plan
                .changes
                .iter()
                .filter_map(|it| Some(it.strip_prefix('-')?.split_once(' ')?.1))
                .collect();
            self.global.confirm(&match plan.kind.as_str() {
                "destroy" => format!("delete {count} resources of cluster {cluster}, with every instance and its etcd"),
                _ if deletions.is_empty() => format!("make the {count} changes of plan {number} to cluster {cluster}"),
                _ => format!(
                    "make the {count} changes of plan {number} to cluster {cluster}, and so delete {}",
                    deletions.join(", ")
                ),
            })?;
        }
        self.start("apply", plan.number, allow_replace).await
    }

    async fn start(&mut self, kind: &str, plan: u32, allow_replace: bool) -> Outcome<InfraRun> {
        let request = StartInfraRunRequest {
            cluster: self.cluster.into(),
            kind: kind.into(),
            plan,
            allow_replace,
        };
        let run = self.hub.start_infra_run(request).await?.into_inner();
        note(&format!(
            "Run {} ({kind}) has started on the hub, and goes on if you leave.",
            run.number
        ));
        self.follow(run.number).await
    }

    /// Prints a run's output until it ends, and returns the run if it succeeded.
    async fn follow(&mut self, number: u32) -> Outcome<InfraRun> {
        let run = self.wait_for_end(number).await?;
        match run.state.as_str() {
            "succeeded" | "planned" => Ok(run),
            state @ ("interrupted" | "cancelled") => Err(Failure::Failed(format!(
                "run {number} was {state}; run its command again, which plans what is left"
            ))),
            _ => Err(Failure::Failed(format!(
                "run {number}: {}",
                run.error.unwrap_or_default()
            ))),
        }
    }

    /// The same, however the run ends.
    async fn wait_for_end(&mut self, number: u32) -> Outcome<InfraRun> {
        let cluster = self.cluster;
        let mut pages = self
            .hub
            .follow_infra_run(InfraRunId {
                cluster: cluster.into(),
                number,
            })
            .await?
            .into_inner();
        loop {
            let lost = || {
                Failure::Failed(format!(
                    "lost the hub; `postern infra logs {cluster} {number}` shows how the run went on"
                ))
            };
            let page = match pages.message().await {
                Err(status) if status.code() == tonic::Code::NotFound => return Err(status.into()),
                other => other.ok().flatten().ok_or_else(lost)?,
            };
            match self.global.output {
                Format::Text => print(&lines(&page.lines))?,
                Format::Json => page.lines.iter().for_each(|line| note(line)),
            }
            if let Some(run) = page.ended {
                return Ok(run);
            }
        }
    }
}

async fn write_issuer(global: &Global, cluster: Option<String>, dir: PathBuf) -> Outcome {
    let issuer = global
        .hub()
        .await?
        .get_issuer(GetIssuerRequest { cluster })
        .await?
        .into_inner();
    let files = [
        ("openid-configuration", issuer.discovery),
        ("jwks.json", issuer.keys),
    ]
    .map(|(name, text)| (dir.join(name), text));
    for (path, text) in &files {
        fs::create_dir_all(&dir)
            .and_then(|()| fs::write(path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    note(&format!(
        "Anyone must be able to read these under {}/.well-known/, and only you to change them.",
        issuer.url
    ));
    let paths = files.map(|(path, _)| path.display().to_string());
    global.show(&paths, || lines(&paths))
}

/// The state of a cluster's infrastructure in one line, for a table cell.
pub fn summary(infra: &Infra) -> String {
    let mut parts = vec![
        infra
            .module_version
            .map_or("not made".into(), |version| format!("v{version}")),
    ];
    if infra
        .module_version
        .is_some_and(|version| version < infra.latest_module_version)
    {
        parts.push(format!("v{} is available", infra.latest_module_version));
    }
    parts.extend(infra.file_changed.then(|| "file changed".into()));
    parts.extend(infra.unfinished.then(|| "only partly applied".into()));
    let unsettled = infra.last_run.iter().filter(|run| run.state != "succeeded");
    parts.extend(unsettled.map(|run| format!("{} {}", run.kind, run.state)));
    if !infra.drift.is_empty() {
        let more = if infra.drift.len() > 5 {
            format!(" and {} more", infra.drift.len() - 5)
        } else {
            String::new()
        };
        parts.push(format!(
            "DRIFT: {}{more}",
            infra.drift[..infra.drift.len().min(5)].join(", ")
        ));
    }
    parts.join("; ")
}
