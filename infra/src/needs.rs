//! What each module will ask of an account, so that it can be checked before anything is made.

use postern_cloud::{GroupNeeds, Needs, Provider};
use postern_cluster::{Cluster, Infra, Role};
use serde_json::Value;

// These are the modules' own defaults.
const EDGE_RANGE: &str = "10.10.0.0/24";
const CONTROL_PLANES: u32 = 3;
const WORKERS: u32 = 2;

fn node_type(provider: Provider) -> &'static str {
    match provider {
        Provider::Aws => "m6i.large",
        Provider::Gcp => "e2-standard-2",
        Provider::Azure => "Standard_D2s_v5",
    }
}

/// The hub's and the gateway's.
fn edge_types(provider: Provider, is_arm: bool) -> [&'static str; 2] {
    match (provider, is_arm) {
        (Provider::Aws, false) => ["t3.medium", "c6i.large"],
        (Provider::Aws, true) => ["t4g.medium", "c7g.large"],
        (Provider::Gcp, false) => ["e2-medium", "n2-highcpu-2"],
        (Provider::Gcp, true) => ["t2a-standard-1", "t2a-standard-2"],
        (Provider::Azure, false) => ["Standard_D2ls_v5", "Standard_D2ls_v5"],
        (Provider::Azure, true) => ["Standard_D2pls_v5", "Standard_D2pls_v5"],
    }
}

/// `is_new` says which groups are yet to be made. `None` for a file with no `infra`.
pub fn cluster_needs(cluster: &Cluster, is_new: impl Fn(&str) -> bool) -> Option<Needs> {
    let infra = cluster.infra.as_ref()?;
    let mut groups = Vec::new();
    for (pool, group) in &infra.groups {
        let name = Infra::group_name(cluster.provider(), &cluster.name, pool);
        let usual = if cluster.pool(pool)?.role == Role::ControlPlane {
            CONTROL_PLANES
        } else {
            WORKERS
        };
        groups.push(GroupNeeds {
            is_new: is_new(&name),
            name,
            machine_types: group
                .instance_types
                .clone()
                .unwrap_or(vec![node_type(cluster.provider()).into()]),
            image: Some(group.image.as_ref().unwrap_or(&infra.image).clone()),
            size: group.size.map_or(usual, |(min, _)| min),
            is_spot: group.spot,
        });
    }
    Some(Needs {
        cluster: Some(cluster.name.clone()),
        range: Some(infra.range),
        zones: infra.zones.clone(),
        groups,
        ..Needs::default()
    })
}

/// `variables` are the edge module's, and `zones` all that the edge is in, with its first zone first.
pub fn edge_needs(
    provider: Provider,
    variables: &Value,
    zones: Vec<String>,
    is_new: bool,
) -> Needs {
    let types = edge_types(provider, variables["arch"] == "arm64");
    let mut groups = Vec::new();
    for (role, usual) in ["hub", "gateway"].into_iter().zip(types) {
        let is_in_each_zone = role == "gateway" || variables["database_secret"].is_string();
        for (place, zone) in zones
            .iter()
            .enumerate()
            .filter(|(place, _)| *place == 0 || is_in_each_zone)
        {
            let letter = zone.chars().last().filter(|_| place > 0);
            let ending = letter
                .map(|letter| format!("-{letter}"))
                .unwrap_or_default();
            groups.push(GroupNeeds {
                name: format!(
                    "{}-{role}{ending}",
                    variables["name"].as_str().unwrap_or_default()
                ),
                is_new,
                machine_types: vec![
                    variables["instance_types"][role]
                        .as_str()
                        .unwrap_or(usual)
                        .into(),
                ],
                image: variables["image"].as_str().map(Into::into),
                size: 1,
                is_spot: false,
            });
        }
    }
    Needs {
        range: variables["range"]
            .as_str()
            .unwrap_or(EDGE_RANGE)
            .parse()
            .ok(),
        zones,
        groups,
        ..Needs::default()
    }
}

#[cfg(test)]
#[test]
fn the_defaults_are_those_of_the_modules() {
    for provider in Provider::ALL {
        let [cluster, edge] = [crate::Module::cluster, crate::Module::edge]
            .map(|module| String::from_iter(module(provider).files.into_values()));
        for default in [
            format!("[\"{}\"]", node_type(provider)),
            format!("number, {CONTROL_PLANES})"),
            format!("number, {WORKERS})"),
        ] {
            assert!(cluster.contains(&default), "{default}");
        }
        assert!(edge.contains(&format!("= \"{EDGE_RANGE}\"")));
        for arch in ["amd64", "arm64"] {
            let [hub, gateway] = edge_types(provider, arch == "arm64");
            let line = format!("{arch} = {{ hub = \"{hub}\", gateway = \"{gateway}\" }}");
            assert!(edge.contains(&line), "{line}");
        }
    }
}
