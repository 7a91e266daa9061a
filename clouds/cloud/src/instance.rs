//! A virtual machine, as its cloud describes it.

use std::net::Ipv4Addr;

use postern_os::clock::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{GroupName, Provider};

postern_os::string_id!(
    /// With the time of its launch, it tells an instance from every other.
    InstanceId
);

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub id: InstanceId,
    /// Its name as a node. Some clouds give the same name to the instance that replaces it.
    pub node_name: String,
    /// What a cloud controller finds it by.
    pub provider_id: String,
    pub account: String,
    pub power: Power,
    /// From a source that the instance's owner cannot edit. It may be unset for a moment after the launch.
    pub group: Option<GroupName>,
    pub private_address: Option<Ipv4Addr>,
    pub zone: String,
    pub image: String,
    pub machine_type: Option<String>,
    /// This does not move when the instance is stopped and started.
    pub first_launched_at: Option<Timestamp>,
}

/// What the cloud vouched for when the node enrolled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstanceRecord {
    #[serde(default)]
    pub provider: Provider,
    pub id: InstanceId,
    /// Unset for an instance that release 0.2.0 enrolled.
    #[serde(default)]
    pub provider_id: Option<String>,
    pub account: String,
    pub region: String,
    pub zone: String,
    pub group: GroupName,
    pub image: String,
    #[serde(default)]
    pub machine_type: Option<String>,
    pub private_address: Ipv4Addr,
    pub launched_at: Timestamp,
}

/// What has become of an instance that once ran.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Exists,
    Ended,
    /// The cloud says that there is no such instance. For a moment it may say so of one that runs.
    Missing,
    /// The cloud does not show it, and that may only be a delay.
    NotShown,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Power {
    /// Also while it starts.
    Running,
    /// It keeps its disk, and may run again.
    Stopped,
    /// It is deleted, or is being deleted.
    Terminated,
}

impl InstanceRecord {
    /// What a cloud controller finds the instance by.
    pub fn provider_id(&self) -> String {
        self.provider_id
            .clone()
            .unwrap_or_else(|| format!("aws:///{}/{}", self.zone, self.id))
    }
}
