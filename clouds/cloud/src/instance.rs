//! A virtual machine, as its cloud describes it.

use std::net::Ipv4Addr;

use postern_os::clock::Timestamp;

use crate::GroupName;

postern_os::string_id!(
    /// The cloud never gives it to another instance.
    InstanceId
);

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub id: InstanceId,
    /// Its name as a node. Some clouds give the same name to the instance that replaces it.
    pub node_name: String,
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
