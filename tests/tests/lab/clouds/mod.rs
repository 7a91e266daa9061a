//! One suite of stories for every cloud, and what is particular to GCP or Azure.

/// Makes a test of `story` for each of these clouds.
macro_rules! on_clouds {
    ($(#[$attribute:meta])* $story:ident, $programs:expr, $first:ident $(, $others:ident)*) => {
        on_clouds!(@each [$(#[$attribute])*] $story, $programs, $first $(, $others)*);
    };
    (@each $attributes:tt $story:ident, $programs:expr, $($provider:ident),+) => {
        #[allow(non_snake_case, reason = "a test is named after its cloud")]
        mod $story {
            $(on_clouds!(@one $attributes $story, $programs, $provider);)+
        }
    };
    (@one [$($attribute:tt)*] $story:ident, $programs:expr, $provider:ident) => {
        #[test]
        $($attribute)*
        fn $provider() {
            postern_lab::lab_test(&$programs, |lab| {
                let cloud = postern_lab::clouds::Cloud::start(lab, postern_cloud::Provider::$provider);
                super::$story(lab, cloud);
            });
        }
    };
}

mod account;
mod claimants;
mod groups;
mod infra;
mod nodes;
mod stand_ins;

use postern_cloud::Provider;
use postern_lab::clouds::{Cloud, ScalingGroup};
use postern_lab::{Lab, Output, wait_until};

use crate::groups::with_replacements;

/// The AWS example, with only its cloud's section and the key of its groups changed.
fn file(cloud: &Cloud) -> String {
    let section = "aws:\n  account: \"111122223333\"\n  region: eu-west-1";
    assert!(with_replacements().contains(section));
    with_replacements()
        .replace(section, &cloud.section())
        .replace("asg:", &format!("{}:", cloud.provider.facts().group_key))
}

fn infra_file(cloud: &Cloud) -> &'static str {
    match cloud.provider {
        Provider::Gcp => include_str!("../../../../examples/gcp-infra.yaml"),
        _ => include_str!("../../../../examples/azure-infra.yaml"),
    }
}

fn start(lab: &mut Lab, cloud: &Cloud) {
    lab.start_hub_with(|hub| _ = cloud.direct(hub));
    lab.apply(&file(cloud)).ok();
    lab.start_gateway(&[]);
}

/// A group of workers, once each has its config.
fn workers(lab: &Lab, cloud: &Cloud, count: usize) -> Box<dyn ScalingGroup> {
    let group = cloud.group(lab, "prod-workers", 0, count);
    wait_until("they are launched", || group.nodes().len() == count);
    for node in group.nodes() {
        lab.wait_for_node(&node.id, "configured");
    }
    group
}

/// The CLI, for a person who is logged in to the cloud's own.
fn cli(lab: &Lab, cloud: &Cloud, arguments: &str) -> Output {
    Output::of(cloud.direct(&mut lab.cli_command(arguments)))
}
