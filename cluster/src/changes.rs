//! What applying a file would change.

use std::collections::HashSet;

use postern_cloud::Facts;

use crate::{Backups, CloudSection, Cluster, Infra, NamedNode, RolloutSettings};

impl Cluster {
    /// A line for each setting that goes (`-`) or comes (`+`), from `before` to this.
    pub fn changes_from(&self, before: Option<&Self>) -> Vec<String> {
        let old = before.map(Self::settings).unwrap_or_default();
        let new = self.settings();
        let only_in = |these: &[String], those: &[String], sign: char| -> Vec<String> {
            let those: HashSet<&String> = those.iter().collect();
            these
                .iter()
                .filter(|line| !those.contains(line))
                .map(|line| format!("{sign} {line}"))
                .collect()
        };
        [only_in(&old, &new, '-'), only_in(&new, &old, '+')].concat()
    }

    /// Each setting as it was understood, a line each.
    pub fn settings(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(talos) = &self.talos {
            lines.push(format!("talos: {}", talos.version));
            lines.push(format!("kubernetes: {}", talos.kubernetes));
            lines.push(format!("endpoint: {}", talos.endpoint_url()));
            lines.extend(
                talos
                    .endpoint_addresses
                    .iter()
                    .map(|address| format!("endpointAddresses: {address}")),
            );
            lines.extend(
                talos
                    .install_image
                    .iter()
                    .map(|image| format!("installImage: {image}")),
            );
            lines.extend(
                (1..)
                    .zip(&talos.patches)
                    .map(|(number, patch)| format!("patch {number}: {patch:?}")),
            );
            lines.extend(
                talos
                    .manifests
                    .iter()
                    .map(|manifest| format!("manifest {manifest:?}")),
            );
        }
        lines.extend(
            self.network
                .nodes
                .iter()
                .map(|range| format!("network.nodes: {range}")),
        );
        lines.extend(
            self.network
                .direct
                .iter()
                .map(|range| format!("network.direct: {range}")),
        );
        if let Some(CloudSection {
            provider,
            account,
            region,
            resource_group,
            role,
        }) = &self.cloud
        {
            let Facts {
                key, account_noun, ..
            } = provider.facts();
            lines.push(format!("{key}: {account_noun} {account} in {region}"));
            lines.extend(
                resource_group
                    .iter()
                    .map(|name| format!("{key}: resource group {name}")),
            );
            lines.extend(role.iter().map(|role| format!("{key}: role {role}")));
        }
        for pool in &self.pools {
            let name = &pool.name;
            let group = pool
                .group
                .as_ref()
                .map(|group| format!(", {} {group}", self.provider().facts().group_key))
                .unwrap_or_default();
            lines.push(format!(
                "pool {name}: {}, approval {}{group}",
                pool.role, pool.approval
            ));
            lines.extend(
                pool.labels
                    .iter()
                    .map(|(key, value)| format!("pool {name}: label {key}={value}")),
            );
            lines.extend(
                pool.taints
                    .iter()
                    .map(|(key, taint)| format!("pool {name}: taint {key}={taint}")),
            );
            lines.extend(
                pool.install_disk
                    .iter()
                    .map(|disk| format!("pool {name}: installDisk {disk}")),
            );
            lines.extend(
                (1..)
                    .zip(&pool.patches)
                    .map(|(number, patch)| format!("pool {name}: patch {number}: {patch:?}")),
            );
            lines.extend(
                pool.interface
                    .iter()
                    .map(|interface| format!("pool {name}: interface {interface}")),
            );
            lines.extend(pool.vip.iter().map(|vip| format!("pool {name}: vip {vip}")));
            lines.extend(pool.nodes.iter().flat_map(|node| node_settings(name, node)));
        }
        lines.extend(self.infra.iter().flat_map(Infra::settings));
        if self.workload_identity {
            lines.push("workloadIdentity: true".into());
        }
        if self.rollout != RolloutSettings::default() {
            let RolloutSettings {
                workers,
                settle,
                timeout,
                drain,
            } = self.rollout;
            lines.push(format!(
                "rollout: {workers} workers at a time, settle {settle}s, timeout {timeout}s, drain {drain}s"
            ));
        }
        if self.backups != Backups::default() {
            let every = self
                .backups
                .every
                .map_or("never".into(), |every| format!("every {every}s"));
            lines.push(format!("backups: {every}, keep {}", self.backups.keep));
        }
        lines.push(format!("egress.mode: {}", self.egress.mode));
        lines.extend(
            self.presets()
                .map(|preset| format!("egress.presets: {}", preset.name)),
        );
        lines.extend(
            self.egress
                .allow
                .iter()
                .map(|rule| format!("egress.allow: {rule}")),
        );
        lines.extend(
            self.egress
                .images
                .iter()
                .flatten()
                .map(|rule| format!("egress.images: {rule}")),
        );
        lines
    }
}

fn node_settings(pool: &str, node: &NamedNode) -> impl Iterator<Item = String> {
    let address = node
        .address
        .map(|address| format!(" at {address}"))
        .unwrap_or_default();
    let gateway = node
        .gateway
        .map(|gateway| format!(" via {gateway}"))
        .unwrap_or_default();
    let mut lines = vec![format!("in pool {pool}{address}{gateway}")];
    lines.extend(
        node.interface
            .iter()
            .map(|interface| format!("interface {interface}")),
    );
    lines.extend(
        node.install_disk
            .iter()
            .map(|disk| format!("installDisk {disk}")),
    );
    lines.extend(
        node.labels
            .iter()
            .map(|(key, value)| format!("label {key}={value}")),
    );
    lines.extend(
        (1..)
            .zip(&node.patches)
            .map(|(number, patch)| format!("patch {number}: {patch:?}")),
    );
    lines
        .into_iter()
        .map(|line| format!("node {}: {line}", node.name))
}
