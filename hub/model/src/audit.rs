//! The audit trail, and the calls that were turned away.

use crate::{ClusterName, RunKind, Timestamp};

/// The words are stored, and users filter by them.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum AuditAction {
    #[strum(to_string = "enrolled")]
    Enrolled,
    #[strum(to_string = "approved")]
    Approved,
    #[strum(to_string = "configured")]
    Configured,
    #[strum(to_string = "rejected")]
    Rejected,
    #[strum(to_string = "revoked")]
    Revoked,
    #[strum(to_string = "forgotten")]
    Forgotten,
    #[strum(to_string = "gone")]
    Gone,
    #[strum(to_string = "alert")]
    Alert,
    #[strum(to_string = "config released")]
    ConfigReleased,
    #[strum(to_string = "tunnel key changed")]
    TunnelKeyChanged,
    #[strum(to_string = "taken back")]
    TakenBack,
    #[strum(to_string = "in line to leave")]
    InLineToLeave,
    #[strum(to_string = "kept")]
    Kept,
    #[strum(to_string = "leaving")]
    Leaving,
    #[strum(to_string = "drained")]
    Drained,
    #[strum(to_string = "left etcd")]
    LeftEtcd,
    #[strum(to_string = "removed a member")]
    RemovedAMember,
    #[strum(to_string = "terminating")]
    Terminating,
    #[strum(to_string = "group refilled")]
    GroupRefilled,
    #[strum(to_string = "reset")]
    Reset,
    #[strum(to_string = "Node deleted")]
    NodeDeleted,
    #[strum(to_string = "chosen")]
    Chosen,
    #[strum(to_string = "bootstrapped")]
    Bootstrapped,
    #[strum(to_string = "may join")]
    MayJoin,
    #[strum(to_string = "healthy")]
    Healthy,
    #[strum(to_string = "rebooted")]
    Rebooted,
    #[strum(to_string = "change begun")]
    ChangeBegun,
    #[strum(to_string = "uncordoned")]
    Uncordoned,
    #[strum(to_string = "change done")]
    ChangeDone,
    #[strum(to_string = "change failed")]
    ChangeFailed,
    #[strum(to_string = "launch hook completed")]
    LaunchHookCompleted,
    #[strum(to_string = "launch abandoned")]
    LaunchAbandoned,
    #[strum(to_string = "terminate hook completed")]
    TerminateHookCompleted,
    #[strum(to_string = "cluster applied")]
    ClusterApplied,
    #[strum(to_string = "cluster deleted")]
    ClusterDeleted,
    #[strum(to_string = "cluster formed")]
    ClusterFormed,
    #[strum(to_string = "rollout stopped")]
    RolloutStopped,
    #[strum(to_string = "rollout resumed")]
    RolloutResumed,
    #[strum(to_string = "secrets exported")]
    SecretsExported,
    #[strum(to_string = "files exported")]
    FilesExported,
    #[strum(to_string = "user-data given")]
    UserDataGiven,
    #[strum(to_string = "allowed for a while")]
    AllowedForAWhile,
    #[strum(to_string = "infra {0}")]
    Infra(RunKind),
    /// The first half of an upgrade or a destroy, which changes nothing.
    #[strum(to_string = "infra {0} planned")]
    InfraPlanned(RunKind),
    #[strum(to_string = "infra run cancelled")]
    RunCancelled,
    #[strum(to_string = "apply ended")]
    ApplyEnded,
    #[strum(to_string = "backup taken")]
    BackupTaken,
    #[strum(to_string = "restore begun")]
    RestoreBegun,
    #[strum(to_string = "token created")]
    TokenCreated,
    #[strum(to_string = "token revoked")]
    TokenRevoked,
    #[strum(to_string = "gateway registered")]
    GatewayRegistered,
    #[strum(to_string = "gateway changed")]
    GatewayChanged,
    #[strum(to_string = "gateway drained")]
    GatewayDrained,
    #[strum(to_string = "gateway back in use")]
    GatewayBackInUse,
    #[strum(to_string = "gateway removed")]
    GatewayRemoved,
    #[strum(to_string = "user created")]
    UserCreated,
    #[strum(to_string = "user revoked")]
    UserRevoked,
    #[strum(to_string = "user renewed")]
    UserRenewed,
    #[strum(to_string = "role granted")]
    RoleGranted,
    #[strum(to_string = "role revoked")]
    RoleRevoked,
    #[strum(to_string = "session ended")]
    SessionEnded,
    #[strum(to_string = "secret set")]
    SecretSet,
    #[strum(to_string = "secret deleted")]
    SecretDeleted,
    #[strum(to_string = "access given")]
    AccessGiven,
    #[strum(to_string = "console link given")]
    ConsoleLinkGiven,
    #[strum(to_string = "signed in")]
    SignedIn,
    #[strum(to_string = "kubectl used")]
    KubectlUsed,
    #[strum(to_string = "talosctl used")]
    TalosctlUsed,
    #[strum(to_string = "hub added")]
    HubAdded,
    #[strum(to_string = "hub removed")]
    HubRemoved,
    #[strum(to_string = "restored")]
    Restored,
    #[strum(to_string = "store moved")]
    StoreMoved,
    #[strum(to_string = "secrets key rotated")]
    SecretsKeyRotated,
}

/// The words are stored.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum AuditOutcome {
    Succeeded,
    /// A later record says how it ended.
    Started,
    /// It was not allowed or not possible, and nothing was changed.
    Refused,
    Failed,
}

impl AuditAction {
    /// The subject of a backup of the hub's own store.
    pub const OF_THE_HUB: &str = "hub";

    /// The outcome that the action has unless another is given.
    pub fn outcome(self) -> AuditOutcome {
        match self {
            Self::ChangeBegun | Self::RestoreBegun | Self::Leaving => AuditOutcome::Started,
            Self::ChangeFailed | Self::RolloutStopped | Self::LaunchAbandoned => {
                AuditOutcome::Failed
            }
            _ => AuditOutcome::Succeeded,
        }
    }

    /// Whether the subject of such a record is a cluster's name.
    pub fn is_about_a_cluster(self) -> bool {
        use AuditAction::*;
        matches!(
            self,
            AccessGiven
                | AllowedForAWhile
                | ApplyEnded
                | BackupTaken
                | ClusterApplied
                | ClusterDeleted
                | FilesExported
                | Infra(_)
                | InfraPlanned(_)
                | KubectlUsed
                | RestoreBegun
                | RolloutResumed
                | RunCancelled
                | SecretDeleted
                | SecretSet
                | SecretsExported
                | TalosctlUsed
                | UserDataGiven
        )
    }

    pub fn of_run(kind: RunKind) -> Self {
        if kind.only_plans_it() {
            Self::InfraPlanned(kind)
        } else {
            Self::Infra(kind)
        }
    }
}

#[derive(Clone, Debug)]
pub struct AuditRecord {
    pub number: u64,
    pub at: Timestamp,
    pub actor: String,
    pub address: Option<String>,
    /// An [`AuditAction`] of the release that wrote it.
    pub action: String,
    /// An [`AuditOutcome`]. Unset in a record of release 0.2.0.
    pub outcome: Option<String>,
    /// The name or id of what was acted on.
    pub subject: String,
    pub detail: String,
    /// The cluster that the subject is, or belongs to.
    pub cluster: Option<ClusterName>,
}

#[derive(Clone, Debug, Default)]
pub struct AuditFilter {
    /// Only records about one of these clusters.
    pub clusters: Option<Vec<ClusterName>>,
    pub actor: Option<String>,
    /// A part of the action's words.
    pub action: Option<String>,
    pub subject: Option<String>,
    pub since: Timestamp,
    /// Only records with a lower number.
    pub before: Option<u64>,
    /// Only records with a higher number. They then come oldest first.
    pub after: Option<u64>,
    pub limit: u32,
}

/// Refused calls, counted together by address and reason.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub address: String,
    pub reason: String,
    pub count: u64,
    pub first_at: Timestamp,
    pub last_at: Timestamp,
}
