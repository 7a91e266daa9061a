//! Regional managed instance groups. A group's own list says who is in it, since labels and metadata can be edited.

use postern_cloud::{Error, Group, GroupName, Instance, InstanceId, Power, Result, Stage};
use postern_rest::{Call, Client, Method, last_part, timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::compute::{self, path_of};

/// Compute Engine keeps no limits for a group with no autoscaler, so they are labels of its instances.
const MIN_LABEL: &str = "postern-min";
const MAX_LABEL: &str = "postern-max";

/// A group, as it was listed.
pub struct Listing {
    path: String,
    manager: Manager,
    members: Vec<Member>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manager {
    target_size: usize,
    #[serde(default)]
    target_stopped_size: usize,
    #[serde(default)]
    target_suspended_size: usize,
    #[serde(default)]
    all_instances_config: Value,
}

/// A place in a group. It keeps its name when its instance is made anew.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The instance's URL, which ends in its name.
    #[serde(default)]
    instance: String,
    /// These two are unset while the place has no instance.
    id: Option<InstanceId>,
    instance_status: Option<String>,
    current_action: String,
    #[serde(default)]
    last_attempt: Value,
    #[serde(default)]
    version: Value,
}

pub fn path(project: &str, region: &str, group: &str) -> String {
    format!("projects/{project}/regions/{region}/instanceGroupManagers/{group}")
}

impl Listing {
    /// `None` if there is no such group.
    pub async fn fetch(client: &Client, path: &str) -> Result<Option<Self>> {
        let Some(manager) = client
            .find(Call::get(
                "read a managed instance group",
                compute::url(path),
            ))
            .await?
        else {
            return Ok(None);
        };
        let url = compute::url(&format!("{path}/listManagedInstances"));
        let members = compute::list(
            client,
            "list a managed instance group",
            Method::POST,
            &url,
            "managedInstances",
        )
        .await?;
        Ok(Some(Self {
            path: path.into(),
            manager,
            members,
        }))
    }

    pub fn group(&self) -> Group {
        let Manager {
            target_size,
            target_stopped_size,
            target_suspended_size,
            all_instances_config,
        } = &self.manager;
        let limit = |label: &str| {
            all_instances_config["properties"]["labels"][label]
                .as_str()?
                .parse()
                .ok()
        };
        let group = Group::within_limits(
            last_part(&self.path).into(),
            *target_size,
            limit(MIN_LABEL),
            limit(MAX_LABEL),
        );
        let failure = |member: &Member| {
            member.last_attempt["errors"]["errors"][0]["message"]
                .as_str()
                .map(Into::into)
        };
        Group {
            flaw: (target_stopped_size + target_suspended_size > 0).then_some("has a standby pool"),
            is_stalled: group.is_stalled || self.members.iter().any(Member::is_vacant),
            launch_failure: self
                .members
                .iter()
                .filter(|member| member.id.is_none())
                .find_map(failure),
            instances: self
                .members
                .iter()
                .filter_map(|member| Some((member.id.clone()?, member.stage())))
                .collect(),
            ..group
        }
    }

    pub fn member(&self, id: &InstanceId) -> Option<&Member> {
        self.members
            .iter()
            .find(|member| member.id.as_ref() == Some(id))
    }

    /// Deletes a member's instance. Unless the group is to shrink, it makes another of the same name.
    pub async fn remove(&self, client: &Client, member: &Member, shrink: bool) -> Result<()> {
        let instances = [path_of(&member.instance)];
        match (&*member.current_action, shrink || self.group().is_oversized) {
            ("DELETING", _) | ("RECREATING", false) => Ok(()),
            (_, true) => {
                self.act(
                    client,
                    "deleteInstances",
                    json!({"instances": instances, "skipInstancesOnValidationError": true}),
                )
                .await
            }
            (_, false) => {
                self.act(client, "recreateInstances", json!({"instances": instances}))
                    .await
            }
        }
    }

    pub async fn refill(&self, client: &Client, size: usize) -> Result<()> {
        // To make anew one that exists would wipe its disk, so the list's word is not enough.
        let mut vacant = Vec::new();
        for member in self.members.iter().filter(|member| member.is_vacant()) {
            let path = path_of(&member.instance);
            if client
                .find::<Value>(Call::get("read an instance", compute::url(path)))
                .await?
                .is_none()
            {
                vacant.push(path);
            }
        }
        if !vacant.is_empty() {
            self.act(client, "recreateInstances", json!({"instances": vacant}))
                .await?;
        }
        // The size is absolute, so one below what the group holds would delete instances.
        let held = self
            .members
            .iter()
            .filter(|member| member.current_action != "DELETING")
            .count();
        if size > self.manager.target_size.max(held) {
            self.act(client, &format!("resize?size={size}"), json!({}))
                .await?;
        }
        Ok(())
    }

    async fn act(&self, client: &Client, verb: &str, body: Value) -> Result<()> {
        compute::start(
            client,
            "change a managed instance group",
            &format!("{}/{verb}", self.path),
            &body,
        )
        .await
        .map(drop)
    }
}

impl Member {
    pub fn zone(&self) -> &str {
        self.instance.rsplit('/').nth(2).unwrap_or_default()
    }

    /// Whether its instance is gone, and its group leaves repairs to the hub.
    fn is_vacant(&self) -> bool {
        self.id.is_none() && self.current_action == "NONE"
    }

    fn stage(&self) -> Stage {
        match &*self.current_action {
            "DELETING" => Stage::Terminating,
            // The action also covers the start of the next instance, which must not pass for one that is going.
            "RECREATING"
                if power(self.instance_status.as_deref().unwrap_or_default()) != Power::Running =>
            {
                Stage::Terminating
            }
            "CREATING" | "CREATING_WITHOUT_RETRIES" | "RECREATING" | "VERIFYING" => {
                Stage::Launching
            }
            _ => Stage::InService,
        }
    }

    /// Adds what only the group knows to an instance's description.
    pub fn complete(&self, instance: Instance, group: &GroupName) -> Instance {
        let template = self.version["instanceTemplate"].as_str().map(last_part);
        Instance {
            power: if self.stage().is_terminating() {
                Power::Terminated
            } else {
                instance.power
            },
            group: Some(group.clone()),
            image: template.unwrap_or_default().into(),
            ..instance
        }
    }
}

/// `None` if the instance has been deleted. It is asked for by its id, so a namesake does not answer for it.
pub async fn describe(
    client: &Client,
    project: &str,
    zone: &str,
    id: &InstanceId,
) -> Result<Option<Instance>> {
    let url = compute::url(&format!("projects/{project}/zones/{zone}/instances/{id}"));
    let Some(found) = client
        .find::<Value>(Call::get("read an instance", url))
        .await?
    else {
        return Ok(None);
    };
    let name = found["name"]
        .as_str()
        .filter(|_| found["id"] == id.as_str());
    let name = name.ok_or_else(|| {
        Error::Unavailable(format!(
            "Compute Engine described another instance than {id}"
        ))
    })?;
    Ok(Some(Instance {
        id: id.clone(),
        node_name: name.into(),
        provider_id: format!("gce://{project}/{zone}/{name}"),
        account: project.into(),
        power: power(found["status"].as_str().unwrap_or_default()),
        group: None,
        private_address: found["networkInterfaces"][0]["networkIP"]
            .as_str()
            .and_then(|text| text.parse().ok()),
        zone: zone.into(),
        image: String::new(),
        machine_type: found["machineType"]
            .as_str()
            .map(|url| last_part(url).into()),
        first_launched_at: found["creationTimestamp"].as_str().and_then(timestamp),
    }))
}

/// Compute Engine's `TERMINATED` means stopped.
fn power(status: &str) -> Power {
    match status {
        "" | "PENDING" | "PROVISIONING" | "STAGING" | "RUNNING" => Power::Running,
        _ => Power::Stopped,
    }
}
