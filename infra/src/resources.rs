//! The parts that each cloud's resources play in its two modules.

use postern_cloud::Provider;

pub struct Resources {
    /// The type of a pool's scaling group.
    pub group: &'static str,
    /// Other types whose change reaches new instances.
    pub templates: &'static [&'static str],
    /// The addresses, or their starts, of the network that the nodes are in.
    pub node_network: [&'static str; 2],
    /// The address of an edge's instances, each of which has its name as a key.
    pub instance: &'static str,
    /// The other resources that are replaced with an instance, under the same keys.
    pub with_instance: &'static [&'static str],
    /// What is applied before any instance is replaced. A quota may refuse a new address, and the firewall must admit
    /// the caller, who waits for the new instances.
    pub prerequisites: &'static [&'static str],
    /// The types that hold a hub's state, its pin and its addresses. An upgrade must never delete one.
    pub persistent: &'static [&'static str],
}

impl Resources {
    pub const fn of(provider: Provider) -> &'static Self {
        match provider {
            Provider::Aws => &Self {
                group: "aws_autoscaling_group",
                templates: &["aws_launch_template"],
                node_network: ["aws_vpc.", "aws_subnet.nodes"],
                instance: "aws_autoscaling_group.this",
                with_instance: &["terraform_data.release", "aws_launch_template.this"],
                prerequisites: &[
                    "aws_eip.this",
                    "aws_ebs_volume.data",
                    "aws_vpc_security_group_ingress_rule.operators",
                ],
                persistent: &[
                    "aws_ebs_volume",
                    "aws_eip",
                    "aws_network_interface",
                    "aws_secretsmanager_secret",
                    "aws_subnet",
                    "aws_vpc",
                ],
            },
            Provider::Gcp => &Self {
                group: "google_compute_region_instance_group_manager",
                templates: &["google_compute_instance_template"],
                node_network: ["google_compute_network.", "google_compute_subnetwork.nodes"],
                instance: "google_compute_instance.this",
                with_instance: &["terraform_data.release"],
                prerequisites: &[
                    "google_compute_address.public",
                    "google_compute_disk.data",
                    "google_compute_firewall.operators",
                ],
                persistent: &[
                    "google_compute_address",
                    "google_compute_disk",
                    "google_compute_network",
                    "google_compute_subnetwork",
                    "google_secret_manager_secret",
                ],
            },
            Provider::Azure => &Self {
                group: "azurerm_linux_virtual_machine_scale_set",
                templates: &[],
                node_network: ["azurerm_virtual_network.", "azurerm_subnet.nodes"],
                instance: "azurerm_linux_virtual_machine.this",
                with_instance: &[
                    "terraform_data.release",
                    "azurerm_virtual_machine_data_disk_attachment.data",
                ],
                prerequisites: &[
                    "azurerm_public_ip.this",
                    "azurerm_managed_disk.data",
                    "azurerm_network_security_group.this",
                ],
                persistent: &[
                    "azurerm_key_vault",
                    "azurerm_managed_disk",
                    "azurerm_network_interface",
                    "azurerm_public_ip",
                    "azurerm_subnet",
                    "azurerm_virtual_network",
                ],
            },
        }
    }

    /// Those of the cloud that a resource's type is of.
    pub(crate) fn with_type(kind: &str) -> &'static Self {
        Self::of(match kind.split('_').next() {
            Some("google") => Provider::Gcp,
            Some("azurerm") => Provider::Azure,
            _ => Provider::Aws,
        })
    }
}

#[cfg(test)]
#[test]
fn each_is_in_its_module() {
    use crate::Module;

    let addresses = |module: Module| {
        let bodies = module
            .files
            .into_values()
            .filter_map(|text| hcl_edit::parser::parse_body(&text).ok());
        let blocks = bodies
            .flat_map(|body| body.into_blocks())
            .filter(|block| block.has_ident("resource"));
        Vec::from_iter(
            blocks
                .map(|block| format!("{}.{}", block.labels[0].as_str(), block.labels[1].as_str())),
        )
    };
    for provider in Provider::ALL {
        let it = Resources::of(provider);
        for (module, names) in [
            (
                Module::cluster(provider),
                [&[it.group], it.templates, &it.node_network].concat(),
            ),
            (
                Module::edge(provider),
                [
                    &[it.instance],
                    it.with_instance,
                    it.prerequisites,
                    it.persistent,
                ]
                .concat(),
            ),
        ] {
            let addresses = addresses(module);
            for name in names {
                assert!(
                    addresses.iter().any(|address| address.starts_with(name)),
                    "{name}"
                );
            }
        }
    }
}
