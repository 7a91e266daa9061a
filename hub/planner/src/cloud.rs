//! What the cloud has said of one cluster's groups and instances.

use std::collections::{HashMap, HashSet};

use postern_cloud::{Group, GroupName, InstanceId, Stage};
use postern_model::{NodeRecord, Timestamp};

#[derive(Clone)]
pub struct CloudState {
    pub at: Timestamp,
    pub groups: postern_cloud::Result<Vec<Group>>,
    /// Each listed instance's stage, and when the hub first saw it at that stage.
    pub stages: HashMap<InstanceId, (Stage, Timestamp)>,
    /// Instances that the cloud has reported as terminated. To be missing from a listing is not enough.
    pub terminated: HashSet<InstanceId>,
}

impl Default for CloudState {
    fn default() -> Self {
        Self {
            at: Timestamp(0),
            groups: Ok(Vec::new()),
            stages: HashMap::new(),
            terminated: HashSet::new(),
        }
    }
}

impl CloudState {
    pub fn group(&self, name: &GroupName) -> Option<&Group> {
        self.groups
            .iter()
            .flatten()
            .find(|group| group.name == *name)
    }

    pub fn stage(&self, node: &NodeRecord) -> Option<Stage> {
        self.stages
            .get(node.instance_id()?)
            .map(|(stage, _)| *stage)
    }

    pub fn is_terminated(&self, node: &NodeRecord) -> bool {
        node.instance_id()
            .is_some_and(|id| self.terminated.contains(id))
    }

    /// Fails, with the cause, if the groups could not be listed.
    pub(crate) fn check_listed(&self) -> Result<(), String> {
        self.groups.as_ref().map(drop).map_err(ToString::to_string)
    }
}
