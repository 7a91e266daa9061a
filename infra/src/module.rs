//! The OpenTofu modules that are embedded in this release.

use std::collections::BTreeMap;

use hcl_edit::structure::Block;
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
    pub const CLUSTER_VERSION: u32 = 2;
    pub const EDGE_VERSION: u32 = 4;

    pub fn cluster() -> Self {
        let files = embed!("cluster":
            "balancer.tf" "edge.tf" "firewall.tf" "groups.tf" "identity.tf" "ingress.tf" "internet.tf" "network.tf" "outputs.tf"
            "roles.tf" "variables.tf" "versions.tf");
        Self {
            version: Self::CLUSTER_VERSION,
            files,
        }
    }

    pub fn edge() -> Self {
        let files = embed!("edge":
            "boot.sh" "firewall.tf" "gateway.service" "hub.service" "instances.tf" "network.tf" "outputs.tf"
            "policies/infra.json" "policies/nodes.json" "roles.tf" "secrets.sh" "storage.tf" "variables.tf"
            "versions.tf");
        Self {
            version: Self::EDGE_VERSION,
            files,
        }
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

    #[test]
    fn a_module_changes_only_with_its_version() {
        let identity = |module: Module| {
            (
                module.version,
                fingerprint(&serde_json::to_vec(&module.files).unwrap())[..9].to_owned(),
            )
        };
        assert_eq!(
            [Module::cluster(), Module::edge()].map(identity),
            [(2, "756a-0b8c".into()), (4, "4cad-e127".into())]
        );
    }

    #[test]
    fn every_file_is_embedded_and_at_most_five_variables_are_required() {
        for (folder, module) in [("cluster", Module::cluster()), ("edge", Module::edge())] {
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
        let files = Module::cluster()
            .files
            .into_iter()
            .chain(Module::edge().files);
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
