//! `doctor`: what would stop this machine, this account or this file, before anything is made.

use std::path::PathBuf;

use clap::Args;
use postern_cloud::{Finding, Verdict};
use postern_cluster::Cluster;

use crate::failure::{Failure, Outcome};
use crate::output::Column;
use crate::{Global, files, talosctl};

/// The programs of which any one will do, and what needs it.
const PROGRAMS: [(&[&str], &str); 4] = [
    (&["talosctl"], "checking patches, and `postern connect`"),
    (&["kubectl"], "`postern connect`"),
    (&["docker", "podman"], "`postern image build`"),
    (&["tofu"], "`postern edge`"),
];

const COLUMNS: &[Column<Finding>] = &[
    ("CHECK", |finding| finding.check.into()),
    ("RESULT", |finding| finding.verdict.to_string()),
    ("DETAIL", |finding| finding.detail.clone()),
];

#[derive(Args)]
pub struct Doctor {
    /// A cluster file to check, with the account that it names
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Where to check for an edge, if there is no file
    #[cfg(feature = "clouds")]
    #[command(flatten)]
    place: super::place::Place,
}

impl Doctor {
    pub async fn run(self, global: &Global) -> Outcome {
        let cluster = self.file.as_deref().map(files::cluster).transpose()?;
        let mut findings = Vec::from(PROGRAMS.map(check_program));
        if let Some(cluster) = &cluster {
            findings.extend(check_file(cluster)?);
        }
        #[cfg(feature = "clouds")]
        findings.extend(account::check(cluster.as_ref(), &self.place).await?);
        global.list(&findings, COLUMNS, "")?;
        let is_clear = findings.iter().all(|it| it.verdict != Verdict::Blocker);
        is_clear.then_some(()).ok_or(Failure::No)
    }
}

fn check_program((names, purpose): (&[&str], &str)) -> Finding {
    match names
        .iter()
        .find_map(|name| files::find_program(name.as_ref()))
    {
        Some(path) => Verdict::Ok.on("programs", path.display().to_string()),
        None => Verdict::Warning.on(
            "programs",
            format!("there is no {} on PATH, for {purpose}", names.join(" or ")),
        ),
    }
}

fn check_file(cluster: &Cluster) -> Outcome<Vec<Finding>> {
    let unchecked = talosctl::validate(cluster)?;
    let warnings = unchecked.into_iter().chain(cluster.warnings());
    let valid = Verdict::Ok.on("file", format!("cluster {} is valid", cluster.name));
    Ok([valid]
        .into_iter()
        .chain(warnings.map(|it| Verdict::Warning.on("file", it)))
        .collect())
}

#[cfg(feature = "clouds")]
mod account {
    use postern_cloud::{Admin, Needs, Provider};
    use postern_infra::{cluster_needs, edge_needs};
    use serde_json::json;

    use super::*;
    use crate::commands::edge::USUAL_ZONES;
    use crate::commands::place::{Place, open};

    pub async fn check(cluster: Option<&Cluster>, place: &Place) -> Outcome<Vec<Finding>> {
        let wanted = cluster.and_then(|cluster| cluster.cloud.as_ref());
        let provider = wanted.map_or(place.provider(), |it| it.provider);
        let opened = match wanted {
            Some(it) => {
                open(
                    provider,
                    Some(&it.account),
                    &it.region,
                    it.resource_group.as_deref(),
                )
                .await
            }
            None if cluster.is_none()
                && (place.cloud.is_some() || place.region_if_known().is_some()) =>
            {
                place.open().await
            }
            None => return Ok(Vec::new()),
        };
        let account = match opened {
            Err(Failure::Failed(why)) => return Ok(vec![Verdict::Blocker.on("credentials", why)]),
            other => other?,
        };
        let whose = format!(
            "they are for {} {}",
            provider.facts().account_noun,
            account.id()
        );
        if let Some(wanted) = wanted.filter(|it| it.account != account.id()) {
            let detail = format!("{whose}, and the file is for {}", wanted.account);
            return Ok(vec![Verdict::Blocker.on("credentials", detail)]);
        }
        let mut findings = vec![Verdict::Ok.on("credentials", whose)];
        if cluster.is_none_or(|cluster| cluster.infra.is_some()) {
            findings.extend(check_account(&*account, provider, cluster).await?);
        }
        Ok(findings)
    }

    /// A region with no edge needs room for one too.
    async fn check_account(
        account: &dyn Admin,
        provider: Provider,
        cluster: Option<&Cluster>,
    ) -> Outcome<Vec<Finding>> {
        let mut edges = account.networks().await?;
        edges.retain(|network| network.cluster.is_none());
        let mut zones = account.zones().await?;
        zones.sort();
        zones.truncate(USUAL_ZONES);
        let edge = edge_needs(provider, &json!({"name": "postern"}), zones, true);
        let needs = match (
            cluster.and_then(|cluster| cluster_needs(cluster, |_| true)),
            &edges[..],
        ) {
            (None, []) => edge,
            (None, _) => {
                return Ok(vec![
                    Verdict::Ok.on("edge", "the region has one; pass --file to check a cluster"),
                ]);
            }
            (Some(mut needs), []) => {
                needs.groups.extend(edge.groups);
                Needs {
                    new_edge_range: edge.range,
                    ..needs
                }
            }
            (Some(needs), [only]) => Needs {
                edge_network: Some(only.id.clone()),
                ..needs
            },
            (Some(needs), _) => Needs {
                has_unknown_edge: true,
                ..needs
            },
        };
        let mut findings = account.check(&needs).await;
        // Only the hub knows whether a group is this cluster's own.
        for finding in findings
            .iter_mut()
            .filter(|it| it.check == "names" && it.verdict == Verdict::Blocker)
        {
            finding.verdict = Verdict::Warning;
        }
        Ok(findings)
    }
}
