//! Scaling groups, and their lifecycle hooks.

use crate::{InstanceId, Result, Scope, async_trait};

postern_os::string_id!(GroupName);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub name: GroupName,
    pub min: usize,
    /// Set only if it is the hub that must keep it.
    pub max: Option<usize>,
    pub desired: usize,
    /// What it does that would take nodes away unasked, such as "has a warm pool". Its instances are then refused.
    pub flaw: Option<&'static str>,
    /// Whether every instance is protected from scale-in, so that the group terminates none when it shrinks.
    pub is_protected: bool,
    /// Whether it is above its maximum, and leaves it to the hub to remove instances.
    pub is_oversized: bool,
    /// Whether it lacks instances that it will not launch unless it is [refilled](crate::Cloud::refill).
    pub is_stalled: bool,
    /// Whether it wants one instance fewer each time that it loses one.
    pub shrinks_on_loss: bool,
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

impl Group {
    /// A group of `size` whose cloud keeps no limits, so that its owner has written them on it for the hub to keep.
    pub fn within_limits(
        name: GroupName,
        size: usize,
        min: Option<usize>,
        max: Option<usize>,
    ) -> Self {
        let min = min.unwrap_or(0);
        let desired = size.min(max.unwrap_or(size)).max(min);
        Self {
            name,
            min,
            max,
            desired,
            is_oversized: size > desired,
            is_stalled: size < desired,
            ..Self::default()
        }
    }

    /// Its instances that are not on their way out.
    pub fn staying(&self) -> impl Iterator<Item = &InstanceId> {
        self.instances
            .iter()
            .filter(|(_, stage)| !stage.is_terminating())
            .map(|(id, _)| id)
    }
}

impl Stage {
    pub fn is_terminating(self) -> bool {
        matches!(self, Self::Terminating | Self::AtTerminateHook)
    }

    pub fn is_at_a_hook(self) -> bool {
        matches!(self, Self::AtLaunchHook | Self::AtTerminateHook)
    }
}
