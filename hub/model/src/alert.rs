//! What a person should hear of.

use crate::{ClusterName, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum AlertKind {
    ArchiveFailed,
    BackupFailed,
    BackupsNotPruned,
    GatewayLost,
    LaunchFailed,
    NodePending,
    NodeTakenBack,
    QuorumAtRisk,
    RegistryDenied,
    SecondKey,
}

/// While an alert is open, no equal one is raised.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Alert {
    pub kind: AlertKind,
    /// Unset for an alert about the hub itself.
    pub cluster: Option<ClusterName>,
    pub subject: String,
}

#[derive(Clone, Debug)]
pub struct RaisedAlert {
    pub id: String,
    pub at: Timestamp,
    /// An [`AlertKind`] of the release that raised it.
    pub kind: String,
    pub cluster: Option<String>,
    pub message: String,
}

impl Alert {
    pub fn new(kind: AlertKind, cluster: &ClusterName, subject: &str) -> Self {
        Self {
            kind,
            cluster: Some(cluster.clone()),
            subject: subject.into(),
        }
    }

    pub fn dedup_key(&self) -> String {
        format!(
            "{}/{}/{}",
            self.kind,
            self.cluster.as_deref().unwrap_or_default(),
            self.subject
        )
    }
}
