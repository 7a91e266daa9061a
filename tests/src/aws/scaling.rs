//! Auto Scaling's API.

use std::collections::{BTreeSet, HashMap};

use axum::http::StatusCode;
use postern_os::clock::now;

use super::api::Reply;
use super::{Cloud, GroupSettings, Instance, Lifecycle};

/// With no heartbeat for this long, a hook ends as if abandoned.
pub const HOOK_SECONDS: i64 = 60;

pub fn call(cloud: &mut Cloud, action: &str, form: &HashMap<String, String>) -> Reply {
    let result = match action {
        "DescribeAutoScalingGroups" => describe_groups(cloud, form)?,
        "DescribeScalingActivities" => {
            let failed = cloud.launch_failure.map(|why| {
                format!("<member><StatusCode>Failed</StatusCode><StatusMessage>{why}</StatusMessage></member>")
            });
            format!("<Activities>{}</Activities>", failed.unwrap_or_default())
        }
        "DescribeLifecycleHooks" => {
            let hook = |(name, transition)| {
                format!(
                    "<member><LifecycleHookName>{name}</LifecycleHookName><HeartbeatTimeout>{HOOK_SECONDS}</HeartbeatTimeout>\
                     <LifecycleTransition>autoscaling:EC2_INSTANCE_{transition}</LifecycleTransition></member>"
                )
            };
            let hooks = [
                ("anothers", "LAUNCHING"),
                ("postern-launch", "LAUNCHING"),
                ("drain", "TERMINATING"),
            ]
            .map(hook);
            format!("<LifecycleHooks>{}</LifecycleHooks>", hooks.concat())
        }
        "RecordLifecycleActionHeartbeat" => {
            let instance = at_hook(cloud, form)?;
            (instance.heartbeats, instance.heard_at) = (instance.heartbeats + 1, now());
            String::new()
        }
        "CompleteLifecycleAction" => {
            let (instance, result) = (at_hook(cloud, form)?, &form["LifecycleActionResult"]);
            let goes_on = instance.lifecycle == Lifecycle::PendingWait && result == "CONTINUE";
            instance.lifecycle = if goes_on {
                Lifecycle::InService
            } else {
                Lifecycle::Terminating
            };
            instance.completions.push(result.clone());
            String::new()
        }
        "TerminateInstanceInAutoScalingGroup" => terminate(
            cloud,
            &form["InstanceId"],
            form["ShouldDecrementDesiredCapacity"] == "true",
        )?,
        _ => return Err(refusal("InvalidAction", action)),
    };
    Ok(format!(
        "<{action}Response><{action}Result>{result}</{action}Result></{action}Response>"
    ))
}

impl Instance {
    /// Whether the instance counts towards its group's desired capacity.
    pub fn counts(&self) -> bool {
        matches!(
            self.lifecycle,
            Lifecycle::PendingWait | Lifecycle::InService
        )
    }

    pub(super) fn begin_to_terminate(&mut self, has_hooks: bool) {
        (self.lifecycle, self.heard_at) = (
            if has_hooks {
                Lifecycle::TerminatingWait
            } else {
                Lifecycle::Terminating
            },
            now(),
        );
    }
}

/// Answers DescribeAutoScalingGroups, with one group on each page.
fn describe_groups(cloud: &Cloud, form: &HashMap<String, String>) -> Reply {
    let names: BTreeSet<&String> = form
        .iter()
        .filter(|(key, _)| key.starts_with("AutoScalingGroupNames."))
        .map(|(_, name)| name)
        .collect();
    let page: usize = form
        .get("NextToken")
        .map_or(0, |token| token.parse().unwrap());
    if page > 0 && cloud.breaks_listings {
        return Err(refusal("Throttling", "Rate exceeded"));
    }
    let name = *names.iter().nth(page).unwrap();
    let all = cloud
        .instances
        .iter()
        .filter(|it| it.launch.group == Some(name) && it.lifecycle != Lifecycle::Terminated);
    let as_filled = GroupSettings {
        desired: all.clone().filter(|it| it.counts()).count(),
        ..GroupSettings::default()
    };
    let GroupSettings { min, desired, .. } = cloud.groups.get(name.as_str()).unwrap_or(&as_filled);
    let member = |Instance { id, lifecycle, .. }: &Instance| {
        let state = format!("{lifecycle:?}").replace("Wait", ":Wait");
        format!(
            "<member><InstanceId>{id}</InstanceId><LifecycleState>{state}</LifecycleState></member>"
        )
    };
    let next = if page + 1 < names.len() {
        format!("<NextToken>{}</NextToken>", page + 1)
    } else {
        String::new()
    };
    Ok(format!(
        "<AutoScalingGroups><member><AutoScalingGroupName>{name}</AutoScalingGroupName><MinSize>{min}</MinSize>\
         <DesiredCapacity>{desired}</DesiredCapacity><Instances>{}</Instances></member></AutoScalingGroups>{next}",
        all.map(member).collect::<String>()
    ))
}

fn terminate(cloud: &mut Cloud, id: &str, shrinks: bool) -> Reply {
    let instance = cloud.instance(id).clone();
    let group = cloud
        .groups
        .get_mut(instance.launch.group.unwrap())
        .unwrap();
    if !instance.counts() || (shrinks && group.desired == group.min) {
        return Err(refusal(
            "ValidationError",
            "It is terminating already, or the group is at its minimum",
        ));
    }
    group.desired -= usize::from(shrinks);
    let has_hooks = group.has_hooks;
    cloud.instance(id).begin_to_terminate(has_hooks);
    Ok(String::new())
}

fn at_hook<'a>(
    cloud: &'a mut Cloud,
    form: &HashMap<String, String>,
) -> Result<&'a mut Instance, (StatusCode, String)> {
    let instance = cloud.instance(&form["InstanceId"]);
    match (instance.lifecycle, form["LifecycleHookName"].as_str()) {
        (Lifecycle::PendingWait, "postern-launch") | (Lifecycle::TerminatingWait, "drain") => {
            Ok(instance)
        }
        _ => Err(refusal(
            "ValidationError",
            "No active Lifecycle Action found",
        )),
    }
}

fn refusal(code: &str, message: &str) -> (StatusCode, String) {
    (
        StatusCode::BAD_REQUEST,
        format!(
            "<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
        ),
    )
}
