//! What is about to be made in an account, and what would stop that.

use ipnet::Ipv4Net;
use serde::Serialize;

use crate::Admin;

#[derive(Debug, Default)]
pub struct Needs {
    /// The cluster that this is for. Unset for an edge.
    pub cluster: Option<String>,
    pub range: Option<Ipv4Net>,
    /// The id of the edge's network, which the cluster's will be peered to.
    pub edge_network: Option<String>,
    /// The range of an edge that is yet to be made for the cluster.
    pub new_edge_range: Option<Ipv4Net>,
    /// Whether the cluster may be for any of several edges.
    pub has_unknown_edge: bool,
    pub zones: Vec<String>,
    pub groups: Vec<GroupNeeds>,
}

#[derive(Debug, Default)]
pub struct GroupNeeds {
    pub name: String,
    /// Whether it is yet to be made, so that its name must be free.
    pub is_new: bool,
    /// The group launches the first that it can.
    pub machine_types: Vec<String>,
    pub image: Option<String>,
    /// How many instances it starts with.
    pub size: u32,
    pub is_spot: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// It may be in the way, or could not be checked.
    Warning,
    Blocker,
}

/// A network that Postern has made.
pub struct Network {
    pub id: String,
    pub range: Ipv4Net,
    /// Unset for an edge's.
    pub cluster: Option<String>,
}

/// Gathers the outcomes of an account's checks.
#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    /// A check that cannot be made is a warning, since a role may be allowed to make what it cannot list.
    pub fn note(
        &mut self,
        check: &'static str,
        outcome: crate::Result<Vec<(Verdict, String)>>,
        if_none: &str,
    ) {
        match outcome {
            Ok(none) if none.is_empty() => self.0.push(Verdict::Ok.on(check, if_none)),
            Ok(all) => self.0.extend(
                all.into_iter()
                    .map(|(verdict, detail)| verdict.on(check, detail)),
            ),
            Err(cause) => self
                .0
                .push(Verdict::Warning.on(check, format!("not checked: {cause}"))),
        }
    }
}

impl Verdict {
    pub fn on(self, check: &'static str, detail: impl Into<String>) -> Finding {
        Finding {
            check,
            verdict: self,
            detail: detail.into(),
        }
    }
}

/// Tells `warn` of each warning, and fails with every blocker.
pub fn heed(findings: &[Finding], warn: impl Fn(&str)) -> crate::Result<()> {
    let with = |verdict| {
        let found = findings.iter().filter(move |it| it.verdict == verdict);
        found.map(|it| format!("{}: {}", it.check, it.detail))
    };
    with(Verdict::Warning).for_each(|line| warn(&format!("warning: {line}")));
    match with(Verdict::Blocker).collect::<Vec<_>>().join("; ") {
        none if none.is_empty() => Ok(()),
        blockers => Err(crate::Error::Refused(blockers)),
    }
}

/// Only the networks that meet in one edge must differ.
pub async fn check_ranges(
    account: &impl Admin,
    needs: &Needs,
) -> crate::Result<Vec<(Verdict, String)>> {
    let (Some(range), Some(_)) = (needs.range, &needs.cluster) else {
        return Ok(Vec::new());
    };
    let peers = match &needs.edge_network {
        Some(edge) => account.peers_of(edge).await?,
        None => Vec::new(),
    };
    if needs.has_unknown_edge {
        return Ok(vec![(
            Verdict::Warning,
            "not checked, since there are several edges; the hub checks its own".into(),
        )]);
    }
    if let Some(edge) = needs
        .new_edge_range
        .filter(|edge| edge.contains(&range) || range.contains(edge))
    {
        return Ok(vec![(
            Verdict::Warning,
            format!("{range} overlaps {edge}, which a new edge takes unless it is given --range"),
        )]);
    }
    let clash = |other: Network| {
        let overlaps = other.range.contains(&range) || range.contains(&other.range);
        let meets = needs.edge_network.as_ref() == Some(&other.id)
            || peers.contains(&other.range.to_string());
        let owner = other
            .cluster
            .as_ref()
            .map_or("the edge".into(), |name| format!("cluster {name}"));
        let detail = format!(
            "{range} overlaps {} of {owner}; choose another `infra.range`",
            other.range
        );
        (overlaps && meets && other.cluster != needs.cluster).then_some((Verdict::Blocker, detail))
    };
    Ok(account
        .networks()
        .await?
        .into_iter()
        .filter_map(clash)
        .collect())
}
