//! Auto Scaling groups: who is in them, and their lifecycle hooks.

use aws_config::SdkConfig;
use aws_sdk_autoscaling::Client;
use aws_sdk_autoscaling::error::ProvideErrorMetadata;
use aws_sdk_autoscaling::types::{AutoScalingGroup, LifecycleHook};

use crate::{Error, failed};

/// The most names that a call takes.
const BATCH: usize = 50;
const ENDED: &str = "No active Lifecycle Action";

#[derive(Clone)]
pub struct Groups(Client);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub name: String,
    pub min: usize,
    pub desired: usize,
    pub has_warm_pool: bool,
    /// By id.
    pub instances: Vec<(String, Stage)>,
}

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
    /// Where it holds an instance.
    pub stage: Stage,
    /// For how long, with no heartbeat.
    pub seconds: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// A heartbeat.
    Hold,
    Continue,
    Abandon,
}

impl Groups {
    pub(crate) fn new(config: &SdkConfig) -> Self {
        Self(Client::new(config))
    }

    /// All of those that exist, or an error: never some of them.
    pub async fn list(&self, names: &[String]) -> Result<Vec<Group>, Error> {
        let mut groups = Vec::new();
        for names in names.chunks(BATCH) {
            let call = self.0.describe_auto_scaling_groups().set_auto_scaling_group_names(Some(names.into()));
            let found = call.into_paginator().items().send().try_collect().await;
            groups.extend(found.map_err(failed("autoscaling:DescribeAutoScalingGroups"))?.iter().map(group));
        }
        Ok(groups)
    }

    /// The hub's own at each stage: one whose name starts with `postern`, or else the only one.
    pub async fn hooks(&self, group: &str) -> Result<Vec<Hook>, Error> {
        let reply = self.0.describe_lifecycle_hooks().auto_scaling_group_name(group).send().await;
        let all: Vec<Hook> = reply
            .map_err(failed("autoscaling:DescribeLifecycleHooks"))?
            .lifecycle_hooks()
            .iter()
            .filter_map(hook)
            .collect();
        let own = |stage: Stage| {
            let there: Vec<&Hook> = all.iter().filter(|hook| hook.stage == stage).collect();
            there.iter().find(|hook| hook.name.starts_with("postern") || there.len() == 1).map(|hook| (*hook).clone())
        };
        Ok([Stage::AtLaunchHook, Stage::AtTerminateHook].into_iter().filter_map(own).collect())
    }

    /// A hook that has already ended is no error.
    pub async fn answer(&self, group: &str, hook: &str, instance: &str, verdict: Verdict) -> Result<(), Error> {
        let result = match verdict {
            Verdict::Hold => {
                let call =
                    self.0.record_lifecycle_action_heartbeat().auto_scaling_group_name(group).lifecycle_hook_name(hook);
                return unless(
                    ENDED,
                    "autoscaling:RecordLifecycleActionHeartbeat",
                    call.instance_id(instance).send().await,
                );
            }
            Verdict::Continue => "CONTINUE",
            Verdict::Abandon => "ABANDON",
        };
        let call = self.0.complete_lifecycle_action().auto_scaling_group_name(group).lifecycle_hook_name(hook);
        unless(
            ENDED,
            "autoscaling:CompleteLifecycleAction",
            call.instance_id(instance).lifecycle_action_result(result).send().await,
        )
    }

    /// Unless the group `shrinks`, it launches another. An instance that is in no group is left alone.
    pub async fn terminate(&self, instance: &str, shrinks: bool) -> Result<(), Error> {
        let call = self.0.terminate_instance_in_auto_scaling_group().instance_id(instance);
        let reply = call.should_decrement_desired_capacity(shrinks).send().await;
        unless("No managed instance found", "autoscaling:TerminateInstanceInAutoScalingGroup", reply)
    }
}

impl Stage {
    pub fn is_on_its_way_out(self) -> bool {
        matches!(self, Self::Terminating | Self::AtTerminateHook)
    }
}

/// Auto Scaling tells its refusals apart by their words alone.
fn unless<T, E>(harmless: &str, call: &str, reply: Result<T, E>) -> Result<(), Error>
where
    E: ProvideErrorMetadata + std::error::Error,
{
    match reply {
        Err(cause) if !cause.message().is_some_and(|it| it.contains(harmless)) => Err(failed(call)(cause)),
        _ => Ok(()),
    }
}

fn group(found: &AutoScalingGroup) -> Group {
    let count = |number: Option<i32>| number.and_then(|number| number.try_into().ok()).unwrap_or(0);
    let instances = found.instances().iter().filter_map(|instance| {
        let stage = match instance.lifecycle_state()?.as_str() {
            "Pending:Wait" => Stage::AtLaunchHook,
            "Terminating:Wait" => Stage::AtTerminateHook,
            state if state.starts_with("Pending") => Stage::Launching,
            state if state.starts_with("Terminat") => Stage::Terminating,
            _ => Stage::InService,
        };
        Some((instance.instance_id()?.to_owned(), stage))
    });
    Group {
        name: found.auto_scaling_group_name().unwrap_or_default().into(),
        min: count(found.min_size()),
        desired: count(found.desired_capacity()),
        has_warm_pool: found.warm_pool_size().is_some_and(|size| size > 0),
        instances: instances.collect(),
    }
}

fn hook(found: &LifecycleHook) -> Option<Hook> {
    let is_launch = found.lifecycle_transition()?.ends_with("LAUNCHING");
    Some(Hook {
        name: found.lifecycle_hook_name()?.into(),
        stage: if is_launch { Stage::AtLaunchHook } else { Stage::AtTerminateHook },
        seconds: found.heartbeat_timeout().unwrap_or(3600).into(),
    })
}
