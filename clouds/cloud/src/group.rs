//! Scaling groups, and their lifecycle hooks.

use crate::{InstanceId, Result, Scope, async_trait};

postern_os::string_id!(GroupName);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub name: GroupName,
    pub min: usize,
    pub desired: usize,
    /// Whether it keeps stopped instances in reserve.
    pub has_warm_pool: bool,
    /// Whether every instance is protected from scale-in, so that the group terminates none when it shrinks.
    pub is_protected: bool,
    /// Why its last launch failed, while it has fewer instances than it wants.
    pub launch_failure: Option<String>,
    pub instances: Vec<(InstanceId, Stage)>,
}

/// Where an instance is in its life in a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Launching,
    AtLaunchHook,
    /// Also on standby, or being detached.
    InService,
    Terminating,
    AtTerminateHook,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub name: String,
    /// The stage at which the hook holds an instance.
    pub stage: Stage,
    /// How long the hook holds an instance with no heartbeat.
    pub seconds: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HookVerdict {
    /// A heartbeat.
    Hold,
    Continue,
    Abandon,
}

#[async_trait]
pub trait LifecycleHooks: Send + Sync {
    /// The hook that is the hub's to answer, for each stage that has one.
    async fn list(&self, scope: &Scope, group: &GroupName) -> Result<Vec<Hook>>;

    /// A hook that has already ended is no error.
    async fn answer(
        &self,
        scope: &Scope,
        group: &GroupName,
        hook: &Hook,
        instance: &InstanceId,
        verdict: HookVerdict,
    ) -> Result<()>;
}

impl Stage {
    pub fn is_terminating(self) -> bool {
        matches!(self, Self::Terminating | Self::AtTerminateHook)
    }

    pub fn is_at_a_hook(self) -> bool {
        matches!(self, Self::AtLaunchHook | Self::AtTerminateHook)
    }
}
