//! What applying a file would change.

use std::collections::HashSet;

use crate::Cluster;

impl Cluster {
    /// A line for each setting that goes (`-`) or comes (`+`), from `before` to this.
    pub fn changes_from(&self, before: Option<&Self>) -> Vec<String> {
        let (old, new) = (before.map(Self::settings).unwrap_or_default(), self.settings());
        let only_in = |these: &[String], those: &[String], sign: char| -> Vec<String> {
            let those: HashSet<&String> = those.iter().collect();
            these.iter().filter(|line| !those.contains(line)).map(|line| format!("{sign} {line}")).collect()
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
            lines.extend(talos.endpoint_addresses.iter().map(|address| format!("endpointAddresses: {address}")));
            lines.extend(talos.install_image.iter().map(|image| format!("installImage: {image}")));
            lines.extend((1..).zip(&talos.patches).map(|(number, patch)| format!("patch {number}: {patch:?}")));
            lines.extend(talos.manifests.iter().map(|manifest| format!("manifest {manifest:?}")));
        }
        lines.extend(self.network.nodes.iter().map(|range| format!("network.nodes: {range}")));
        lines.extend(self.network.direct.iter().map(|range| format!("network.direct: {range}")));
        lines.extend(self.aws.iter().map(|aws| format!("aws: account {} in {}", aws.account, aws.region)));
        for pool in &self.pools {
            let name = &pool.name;
            let group = pool.asg.as_ref().map(|asg| format!(", asg {asg}")).unwrap_or_default();
            lines.push(format!("pool {name}: {}, approval {}{group}", pool.role, pool.approval));
            lines.extend(pool.labels.iter().map(|(key, value)| format!("pool {name}: label {key}={value}")));
            lines.extend(pool.install_disk.iter().map(|disk| format!("pool {name}: installDisk {disk}")));
            lines.extend(
                (1..).zip(&pool.patches).map(|(number, patch)| format!("pool {name}: patch {number}: {patch:?}")),
            );
        }
        lines.push(format!("egress.mode: {}", self.egress.mode));
        lines.extend(self.egress.presets.iter().map(|preset| format!("egress.presets: {preset}")));
        lines.extend(self.egress.allow.iter().map(|rule| format!("egress.allow: {rule}")));
        lines
    }
}
