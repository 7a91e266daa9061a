//! What is about to be made in an account, and what would stop that.

use ipnet::Ipv4Net;
use serde::Serialize;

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
