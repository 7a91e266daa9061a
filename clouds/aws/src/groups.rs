//! Auto Scaling groups: who is in them, and their lifecycle hooks.

use postern_cloud::{Group, GroupName, Hook, HookVerdict, Stage};

use crate::Error;
use crate::client::{Client, Query};
use crate::endpoint::Service;
use crate::xml::Xml;

/// The most names that a call takes.
const BATCH: usize = 50;

pub struct Groups(pub Client);

impl Groups {
    /// Each of these groups that exists, or an error: never only some of them.
    pub async fn list(&self, names: &[GroupName]) -> Result<Vec<Group>, Error> {
        let mut groups = Vec::new();
        for names in names.chunks(BATCH) {
            let call =
                query("DescribeAutoScalingGroups").with_list("AutoScalingGroupNames.member", names);
            groups.extend(
                self.0
                    .list(&call, |page| {
                        page.items("AutoScalingGroups").map(group).collect()
                    })
                    .await?,
            );
        }
        for group in &mut groups {
            if group.staying().count() < group.desired {
                // A role that may not read the activities must still be told of the instances.
                let failure = self.launch_failure(&group.name).await;
                group.launch_failure =
                    failure.unwrap_or_else(|why| Some(format!("the cause is unknown: {why}")));
            }
        }
        Ok(groups)
    }

    /// Why the group's latest activity failed, if it did. Nothing else shows that a launch was refused.
    async fn launch_failure(&self, group: &str) -> Result<Option<String>, Error> {
        let call = query("DescribeScalingActivities")
            .with("AutoScalingGroupName", group)
            .with("MaxRecords", 1);
        let read = |reply: Xml<'_>| {
            let latest = reply.items("Activities").next()?;
            let has_failed = matches!(latest.text("StatusCode")?, "Failed" | "Cancelled");
            latest.parse("StatusMessage").filter(|_| has_failed)
        };
        Ok(self.0.query(&call, read).await?)
    }

    /// The hub's hook at each stage: the one whose name starts with `postern`, or else the only one.
    pub async fn hooks(&self, group: &str) -> Result<Vec<Hook>, Error> {
        let call = query("DescribeLifecycleHooks").with("AutoScalingGroupName", group);
        let all = self
            .0
            .list(&call, |page| {
                page.items("LifecycleHooks").filter_map(hook).collect()
            })
            .await?;
        let own = |stage: Stage| {
            let there: Vec<&Hook> = all.iter().filter(|hook| hook.stage == stage).collect();
            there
                .iter()
                .copied()
                .find(|hook| hook.name.starts_with("postern") || there.len() == 1)
                .cloned()
        };
        Ok([Stage::AtLaunchHook, Stage::AtTerminateHook]
            .into_iter()
            .filter_map(own)
            .collect())
    }

    /// A hook that has already ended is no error.
    pub async fn answer(
        &self,
        group: &str,
        hook: &str,
        instance: &str,
        verdict: HookVerdict,
    ) -> Result<(), Error> {
        let call = match verdict {
            HookVerdict::Hold => query("RecordLifecycleActionHeartbeat"),
            HookVerdict::Continue => {
                query("CompleteLifecycleAction").with("LifecycleActionResult", "CONTINUE")
            }
            HookVerdict::Abandon => {
                query("CompleteLifecycleAction").with("LifecycleActionResult", "ABANDON")
            }
        };
        let call = call
            .with("AutoScalingGroupName", group)
            .with("LifecycleHookName", hook)
            .with("InstanceId", instance);
        self.call_ignoring("No active Lifecycle Action", &call)
            .await
    }

    /// Unless the group `shrinks`, it launches another. An instance that is in no group is left alone.
    pub async fn terminate(&self, instance: &str, shrinks: bool) -> Result<(), Error> {
        let call = query("TerminateInstanceInAutoScalingGroup")
            .with("InstanceId", instance)
            .with("ShouldDecrementDesiredCapacity", shrinks);
        self.call_ignoring("No managed instance found", &call).await
    }

    /// Auto Scaling tells its refusals apart by their words alone.
    async fn call_ignoring(&self, harmless: &str, call: &Query) -> Result<(), Error> {
        match self.0.query(call, |_| ()).await {
            Err(error) if !error.message.contains(harmless) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn query(action: &'static str) -> Query {
    Query::new(Service::AutoScaling, action)
}

fn group(found: Xml<'_>) -> Group {
    let count = |name: &str| found.parse(name).unwrap_or(0);
    let instances = found.items("Instances").filter_map(|instance| {
        let stage = match instance.text("LifecycleState")? {
            "Pending:Wait" => Stage::AtLaunchHook,
            "Terminating:Wait" => Stage::AtTerminateHook,
            state if state.starts_with("Pending") => Stage::Launching,
            state if state.starts_with("Terminat") => Stage::Terminating,
            _ => Stage::InService,
        };
        Some((instance.text("InstanceId")?.into(), stage))
    });
    Group {
        name: found
            .text("AutoScalingGroupName")
            .unwrap_or_default()
            .into(),
        min: count("MinSize"),
        desired: count("DesiredCapacity"),
        flaw: (count("WarmPoolSize") > 0).then_some("has a warm pool"),
        is_protected: found
            .items("Instances")
            .all(|it| it.parse("ProtectedFromScaleIn") == Some(true)),
        instances: instances.collect(),
        ..Group::default()
    }
}

fn hook(found: Xml<'_>) -> Option<Hook> {
    let is_launch = found.text("LifecycleTransition")?.ends_with("LAUNCHING");
    Some(Hook {
        name: found.text("LifecycleHookName")?.into(),
        stage: if is_launch {
            Stage::AtLaunchHook
        } else {
            Stage::AtTerminateHook
        },
        seconds: found.parse("HeartbeatTimeout").unwrap_or(3600),
    })
}
