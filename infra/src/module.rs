//! The modules that this release holds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The hub stores the one that a cluster was made with, so a later release runs it unchanged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    pub version: u32,
    pub files: BTreeMap<String, String>,
}

macro_rules! embed {
    ($folder:literal: $($name:literal)*) => {
        [$(($name.into(), include_str!(concat!("../modules/", $folder, "/", $name)).into())),*].into()
    };
}

impl Module {
    /// It goes up with every change to the files.
    pub const CLUSTER_VERSION: u32 = 1;
    pub const EDGE_VERSION: u32 = 2;

    pub fn cluster() -> Self {
        let files = embed!("cluster":
            "balancer.tf" "edge.tf" "firewall.tf" "groups.tf" "ingress.tf" "internet.tf" "network.tf" "outputs.tf"
            "roles.tf" "variables.tf" "versions.tf");
        Self { version: Self::CLUSTER_VERSION, files }
    }

    pub fn edge() -> Self {
        let files = embed!("edge":
            "boot.sh" "firewall.tf" "gateway.service" "hub.service" "instances.tf" "network.tf" "outputs.tf"
            "policies/infra.json" "policies/nodes.json" "roles.tf" "secrets.sh" "storage.tf" "variables.tf"
            "versions.tf");
        Self { version: Self::EDGE_VERSION, files }
    }

    /// One of `variables` that this version does not have. OpenTofu would only warn of it, and go on without.
    pub fn lacks<'a>(&self, variables: &'a Value) -> Option<&'a String> {
        let has = |name: &str| self.files.values().any(|text| text.contains(&format!("variable \"{name}\" {{")));
        variables.as_object()?.keys().find(|name| !has(name))
    }
}

#[cfg(test)]
mod tests {
    use postern_os::hash::fingerprint;

    use super::*;

    #[test]
    fn a_module_changes_only_with_its_version() {
        let identity =
            |module: Module| (module.version, fingerprint(&serde_json::to_vec(&module.files).unwrap())[..9].to_owned());
        assert_eq!(
            [Module::cluster(), Module::edge()].map(identity),
            [(1, "3fae-e335".into()), (2, "ed39-aeae".into())]
        );
    }

    #[test]
    fn every_file_is_embedded_and_at_most_five_variables_are_required() {
        for (folder, module) in [("cluster", Module::cluster()), ("edge", Module::edge())] {
            for entry in
                std::fs::read_dir(format!("{}/modules/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap().flatten()
            {
                let name = entry.file_name().into_string().unwrap();
                assert!(entry.path().is_dir() || name.starts_with('.') || module.files.contains_key(&name), "{name}");
            }
            let variables = module.files["variables.tf"].split("variable \"").skip(1);
            assert!((1..=5).contains(&variables.filter(|text| !text.contains("\n  default ")).count()));
        }
    }
}
