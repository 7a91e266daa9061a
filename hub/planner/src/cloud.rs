//! What the cloud has said of one cluster's groups and instances.

use std::collections::{HashMap, HashSet};

use postern_cloud::{Group, GroupName, InstanceId, Stage};
use postern_model::{NodeId, NodeRecord, Timestamp};

#[derive(Clone)]
pub struct CloudState {
    pub at: Timestamp,
    pub groups: postern_cloud::Result<Vec<Group>>,
    /// Each listed instance's stage, and when the hub first saw it at that stage.
    pub stages: HashMap<InstanceId, (Stage, Timestamp)>,
    /// The nodes whose instances the cloud has reported as terminated. To be missing from a listing is not enough.
    pub terminated: HashSet<NodeId>,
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
        let instance = node.instance.as_ref()?;
        let (stage, since) = *self.stages.get(&instance.id)?;
        // An old listing may tell of an earlier instance with the same id.
        (!stage.is_terminating() || since >= instance.launched_at).then_some(stage)
    }

    pub fn is_terminated(&self, node: &NodeRecord) -> bool {
        self.terminated.contains(&node.id)
    }

    /// Fails, with the cause, if the groups could not be listed.
    pub(crate) fn check_listed(&self) -> Result<(), String> {
        self.groups.as_ref().map(drop).map_err(ToString::to_string)
    }
}
