//! The OpenTofu modules that are embedded in this release.
//!
//! A file that several clouds share is in one module's folder, and is a symbolic link in the others.

use std::collections::BTreeMap;

use hcl_edit::structure::Block;
use postern_cloud::Provider;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A module's files. The hub stores the module that each cluster was made with, so a later release runs it unchanged.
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
    /// A module's version goes up with every change to its files.
    pub fn cluster(provider: Provider) -> Self {
        let (version, files) = match provider {
            Provider::Aws => (
                2,
                embed!("cluster": "balancer.tf" "common.tf" "edge.tf" "firewall.tf" "groups.tf" "identity.tf"
                "ingress.tf" "internet.tf" "network.tf" "outputs.tf" "roles.tf" "variables.tf" "versions.tf"),
            ),
            Provider::Gcp => (
                1,
                embed!("gcp/cluster": "balancer.tf" "common.tf" "firewall.tf" "groups.tf" "identity.tf"
                "ingress.tf" "network.tf" "outputs.tf" "pools.tf" "variables.tf" "versions.tf"),
            ),
            Provider::Azure => (
                1,
                embed!("azure/cluster": "balancer.tf" "common.tf" "firewall.tf" "groups.tf" "identity.tf"
                "network.tf" "no-login.tf" "outputs.tf" "pools.tf" "variables.tf" "versions.tf"),
            ),
        };
        Self { version, files }
    }

    pub fn edge(provider: Provider) -> Self {
        let (version, files) = match provider {
            Provider::Aws => (
                4,
                embed!("edge": "boot.sh" "cloud.sh" "common.tf" "firewall.tf" "gateway.service" "hub.service"
                "instances.tf" "network.tf" "outputs.tf" "policies/infra.json" "policies/nodes.json" "roles.tf" "secrets.sh"
                "startup.tf" "storage.tf" "variables.tf" "versions.tf"),
            ),
            Provider::Gcp => (
                1,
                embed!("gcp/edge": "boot.sh" "cloud.sh" "common.tf" "gateway.service" "hub.service"
                "instances.tf" "network.tf" "outputs.tf" "places.tf" "policies/hub.json" "policies/infra.json" "roles.tf"
                "secrets.sh" "startup.tf" "variables.tf" "versions.tf"),
            ),
            Provider::Azure => (
                1,
                embed!("azure/edge": "boot.sh" "cloud.sh" "common.tf" "gateway.service" "hub.service"
                "instances.tf" "network.tf" "no-login.tf" "outputs.tf" "places.tf" "policies/edge.json" "policies/infra.json"
                "policies/quotas.json" "roles.tf" "secrets.sh" "startup.tf" "variables.tf" "versions.tf"),
            ),
        };
        Self { version, files }
    }

    /// The first of `variables` that this module does not declare. OpenTofu would ignore it with only a warning.
    pub fn lacks<'a>(&self, variables: &'a Value) -> Option<&'a String> {
        let declared = self.variables();
        variables
            .as_object()?
            .keys()
            .find(|name| !declared.contains_key(*name))
    }

    /// The module's `variable` blocks, by name. A file that is not valid HCL declares none.
    fn variables(&self) -> BTreeMap<String, Block> {
        let sources = self.files.iter().filter(|(name, _)| name.ends_with(".tf"));
        let bodies = sources.filter_map(|(_, text)| hcl_edit::parser::parse_body(text).ok());
        let blocks = bodies
            .flat_map(|body| body.into_blocks())
            .filter(|block| block.has_ident("variable"));
        blocks
            .filter_map(|block| Some((block.labels.first()?.as_str().to_owned(), block)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use postern_os::hash::fingerprint;

    use super::*;

    /// Each with its folder.
    fn all() -> Vec<(String, Module)> {
        let of = |provider: Provider| {
            let folder = if provider == Provider::Aws {
                "."
            } else {
                provider.facts().key
            };
            [
                (format!("{folder}/cluster"), Module::cluster(provider)),
                (format!("{folder}/edge"), Module::edge(provider)),
            ]
        };
        Provider::ALL.into_iter().flat_map(of).collect()
    }

    /// `tofu test` cannot see a provider's settings.
    #[test]
    fn a_new_image_or_size_reimages_no_instance_of_a_scale_set() {
        let mut body =
            hcl_edit::parser::parse_body(&Module::cluster(Provider::Azure).files["versions.tf"])
                .unwrap();
        for name in ["provider", "features", "virtual_machine_scale_set"] {
            let inner = body.get_blocks(name).next().unwrap().body.clone();
            body = inner;
        }
        for name in ["roll_instances_when_required", "reimage_on_manual_upgrade"] {
            assert_eq!(
                body.get_attribute(name).unwrap().value.as_bool(),
                Some(false)
            );
        }
    }

    #[test]
    fn a_module_changes_only_with_its_version() {
        let identity = |(folder, module): (String, Module)| {
            let hash = fingerprint(&serde_json::to_vec(&module.files).unwrap());
            format!("{folder} {} {}", module.version, &hash[..9])
        };
        assert_eq!(
            Vec::from_iter(all().into_iter().map(identity)),
            [
                "./cluster 2 04e9-3904",
                "./edge 4 a5fb-1ec6",
                "gcp/cluster 1 ecba-5e58",
                "gcp/edge 1 cc57-4c42",
                "azure/cluster 1 d905-4997",
                "azure/edge 1 6380-4d27"
            ]
        );
    }

    #[test]
    fn every_file_is_embedded_and_at_most_five_variables_are_required() {
        for (folder, module) in all() {
            for entry in
                std::fs::read_dir(format!("{}/modules/{folder}", env!("CARGO_MANIFEST_DIR")))
                    .unwrap()
                    .flatten()
            {
                let name = entry.file_name().into_string().unwrap();
                assert!(
                    entry.path().is_dir()
                        || name.starts_with('.')
                        || module.files.contains_key(&name),
                    "{name}"
                );
            }
            let required = module
                .variables()
                .into_values()
                .filter(|block| !block.body.has_attribute("default"));
            assert!((1..=5).contains(&required.count()));
        }
    }

    #[test]
    fn every_embedded_tf_file_parses() {
        let files = all().into_iter().flat_map(|(_, module)| module.files);
        for (name, text) in files.filter(|(name, _)| name.ends_with(".tf")) {
            hcl_edit::parser::parse_body(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
        }
    }

    #[test]
    fn a_variable_is_declared_by_a_block_in_any_layout_and_not_by_a_comment_or_another_file() {
        let files = [
            (
                "main.tf",
                "variable   \"spaced\"{}\nvariable bare {}\n# variable \"commented\" {}\n",
            ),
            ("notes.sh", "variable \"elsewhere\" {}\n"),
        ];
        let module = Module {
            version: 0,
            files: files.map(|(name, text)| (name.into(), text.into())).into(),
        };
        for (name, is_declared) in [
            ("spaced", true),
            ("bare", true),
            ("commented", false),
            ("elsewhere", false),
        ] {
            assert_eq!(
                module.lacks(&serde_json::json!({name: 1})).is_none(),
                is_declared,
                "{name}"
            );
        }
    }
}
