//! What each node should run just now.

use postern_cluster::{Role, Talos};
use postern_model::{AppliedConfig, ChangeKind, ClusterRecord, NodeRecord, NodeState};
use postern_talos::Version;

pub struct Goal<'a> {
    cluster: &'a ClusterRecord,
    talos: &'a Talos,
    /// The oldest API server, while it is a minor version behind the file. No kubelet may be newer.
    held_at: Option<Version>,
}

impl<'a> Goal<'a> {
    /// `nodes` has at least the cluster's control planes. There is no goal without Talos pools.
    pub fn new<'n>(
        cluster: &'a ClusterRecord,
        nodes: impl IntoIterator<Item = &'n NodeRecord>,
    ) -> Option<Self> {
        let talos = cluster.spec.talos.as_ref()?;
        let held_at =
            oldest_api_server(nodes).filter(|oldest| oldest.minor < talos.kubernetes.minor);
        Some(Self {
            cluster,
            talos,
            held_at: held_at.cloned(),
        })
    }

    pub fn config_for(&self, node: &NodeRecord) -> AppliedConfig {
        let Talos {
            version,
            kubernetes,
            install_image,
            ..
        } = self.talos;
        let own = node.progress.config.as_ref().map(|config| &config.kubelet);
        let kubelet = match &self.held_at {
            Some(oldest) => own
                .filter(|own| own.minor <= oldest.minor)
                .unwrap_or(oldest),
            None => kubernetes,
        };
        AppliedConfig {
            inputs: self.cluster.inputs_of(&node.pool, &node.name),
            kubernetes: if node.role == Role::ControlPlane {
                kubernetes
            } else {
                kubelet
            }
            .clone(),
            kubelet: kubelet.clone(),
            talos: version.clone(),
            installer: install_image.clone(),
            has_mirror: true,
        }
    }

    /// The next change for a configured node, and what it leads to. A new Talos comes before a config that may need it.
    pub fn next_change(&self, node: &NodeRecord) -> Option<(ChangeKind, AppliedConfig)> {
        let has = node
            .progress
            .config
            .as_ref()
            .filter(|_| node.state == NodeState::Configured)?;
        let wanted = self.config_for(node);
        if node.instance.is_none()
            && self.talos.has_own_installer()
            && wanted.installer != has.installer
        {
            return Some((
                ChangeKind::Upgrade,
                AppliedConfig {
                    talos: wanted.talos,
                    installer: wanted.installer,
                    ..has.clone()
                },
            ));
        }
        let config = AppliedConfig {
            talos: has.talos.clone(),
            installer: has.installer.clone(),
            ..wanted
        };
        (config != *has).then_some((ChangeKind::Config, config))
    }
}

pub fn oldest_api_server<'n>(
    nodes: impl IntoIterator<Item = &'n NodeRecord>,
) -> Option<&'n Version> {
    let control_planes = nodes
        .into_iter()
        .filter(|node| node.role == Role::ControlPlane && node.state.is_admitted());
    let versions = control_planes
        .flat_map(|node| node.progress.configs())
        .map(|config| &config.kubernetes);
    versions.min_by_key(|version| version.minor)
}
