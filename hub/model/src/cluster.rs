//! A cluster, as it was last applied.

use postern_talos::marks::NodeMarks;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::OnceLock;

use postern_cloud::{GroupName, Scope};
use postern_cluster::{CloudSection, Cluster, Inputs, Pool, Role, SecretValues};
use postern_policy::Rule;
use postern_talos::config::Shape;

use crate::{NodeRecord, Timestamp};

postern_os::string_id!(ClusterName);

pub struct ClusterRecord {
    pub name: ClusterName,
    pub spec: Cluster,
    /// Random, and new whenever the file, `secret_values` or `hubs` changes.
    pub revision: String,
    /// The file's text.
    pub file: String,
    pub shape: Option<Shape>,
    pub sealed_secrets: Option<String>,
    /// The stored secrets that its patches and manifests name.
    pub secret_values: SecretValues,
    pub updated_at: Timestamp,
    /// The hubs that its nodes' configs name. Empty while the first hub is alone.
    pub hubs: Vec<SocketAddr>,
    /// Slow to work out, and so kept from the first use.
    inputs: OnceLock<Inputs>,
    marks: OnceLock<MarksByPool>,
}

pub struct TemporaryRule {
    /// With its `until`.
    pub rule: Rule,
    /// Unset for a rule that release 0.2.0 stored.
    pub created_by: Option<String>,
    pub reason: Option<String>,
}

/// For each pool of workers, by the name of each named node. Any other node of the pool has the empty name.
type MarksByPool = HashMap<String, HashMap<String, NodeMarks>>;

impl ClusterRecord {
    /// A new revision, with no secrets yet.
    pub fn new(spec: Cluster, file: String, now: Timestamp) -> Self {
        Self {
            name: spec.name.as_str().into(),
            spec,
            revision: postern_os::random::new_id(),
            file,
            shape: None,
            sealed_secrets: None,
            secret_values: SecretValues::default(),
            updated_at: now,
            hubs: Vec::new(),
            inputs: OnceLock::new(),
            marks: OnceLock::new(),
        }
    }

    /// The labels and taints that the hub must put on a worker's Node.
    pub fn marks_of(&self, pool: &str, node: &str) -> Option<&NodeMarks> {
        let all = self.marks.get_or_init(|| {
            let mut all = MarksByPool::new();
            for (pool, named) in self
                .spec
                .machines()
                .filter(|(pool, _)| pool.role == Role::Worker)
            {
                if let Ok(marks) = self.spec.marks(pool, named, self.shape) {
                    let name = named.map(|named| named.name.clone()).unwrap_or_default();
                    all.entry(pool.name.clone())
                        .or_default()
                        .insert(name, marks);
                }
            }
            all
        });
        let of_pool = all.get(pool)?;
        of_pool.get(node).or_else(|| of_pool.get(""))
    }

    /// Whether the node may run a config with a secret's value that the hub no longer has.
    pub fn may_hold_earlier_secret(&self, node: &NodeRecord) -> bool {
        let current = self.inputs_of(&node.pool, &node.name);
        let mut held = node
            .progress
            .configs()
            .filter_map(|config| Inputs::secrets_in(&config.inputs));
        held.any(|secrets| Some(secrets) != Inputs::secrets_in(&current))
    }

    /// A short name for all that goes into a node's config. It changes when a hub comes or goes for good.
    pub fn inputs_of(&self, pool: &str, node: &str) -> String {
        let from_the_file = self
            .inputs
            .get_or_init(|| Inputs::new(&self.spec, &self.secret_values))
            .of(pool, node);
        self.hubs.iter().fold(from_the_file.into(), |inputs, hub| {
            format!("{inputs} {hub}")
        })
    }
}

/// Where a cluster's instances are, if it is in a cloud.
pub fn cloud_scope(spec: &Cluster) -> Option<Scope> {
    let CloudSection {
        provider,
        account,
        region,
        resource_group,
        role,
    } = spec.cloud.clone()?;
    Some(Scope {
        provider,
        account,
        region,
        resource_group,
        role,
        groups: spec.pools.iter().filter_map(group_of).collect(),
    })
}

/// The scaling group whose instances are the pool's nodes, if it has one.
pub fn group_of(pool: &Pool) -> Option<GroupName> {
    pool.group.as_deref().map(Into::into)
}

pub fn pool_of_group<'a>(spec: &'a Cluster, group: &GroupName) -> Option<&'a Pool> {
    spec.pools
        .iter()
        .find(|pool| pool.group.as_deref() == Some(group))
}

#[cfg(test)]
mod tests {
    use postern_cluster::SecretValue;

    use super::*;
    use crate::AppliedConfig;

    fn cluster(patch: &str, version: &str) -> ClusterRecord {
        let file = format!(
            "{{name: c, talos: v1.12.6, kubernetes: v1.34.3, endpoint: 'https://10.0.0.1', network: {{nodes: 10.0.0.0/16}},
              pools: {{name: p, role: worker}}, patches: {{machine: {{env: {patch}}}}}}}"
        );
        let mut cluster =
            ClusterRecord::new(postern_cluster::read(&file).unwrap(), file, Timestamp(0));
        let secret = SecretValue {
            value: "v".into(),
            version: version.into(),
        };
        cluster.secret_values = [("a".into(), secret)].into_iter().collect();
        cluster
    }

    #[test]
    fn a_node_holds_an_earlier_secret_once_its_value_or_its_reference_has_gone() {
        let first = cluster("{A: '${secret:a}'}", "1");
        let mut node = NodeRecord::new(&first.name, &first.spec.pools[0], Timestamp(0));
        let version: postern_talos::Version = "v1.12.6".parse().unwrap();
        node.progress.config = Some(AppliedConfig {
            inputs: first.inputs_of("p", &node.name),
            kubernetes: version.clone(),
            kubelet: version.clone(),
            talos: version,
            installer: None,
            has_mirror: true,
        });
        assert!(!cluster("{A: '${secret:a}', B: b}", "1").may_hold_earlier_secret(&node));
        assert!(cluster("{A: '${secret:a}'}", "2").may_hold_earlier_secret(&node));
        assert!(cluster("{B: b}", "1").may_hold_earlier_secret(&node));
    }
}
