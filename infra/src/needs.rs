//! What each module will ask of an account, so that it can be checked before anything is made.

use postern_cloud::{GroupNeeds, Needs};
use postern_cluster::{Cluster, Infra, Role};
use serde_json::Value;

// These are the modules' own defaults.
const NODE_TYPE: &str = "m6i.large";
const EDGE_RANGE: &str = "10.10.0.0/24";
const CONTROL_PLANES: u32 = 3;
const WORKERS: u32 = 2;
/// By architecture, the hub's and the gateway's.
const EDGE_TYPES: [(&str, [&str; 2]); 2] = [
    ("amd64", ["t3.medium", "c6i.large"]),
    ("arm64", ["t4g.medium", "c7g.large"]),
];

/// `is_new` says which groups are yet to be made. `None` for a file with no `infra`.
pub fn cluster_needs(cluster: &Cluster, is_new: impl Fn(&str) -> bool) -> Option<Needs> {
    let infra = cluster.infra.as_ref()?;
    let mut groups = Vec::new();
    for (pool, group) in &infra.groups {
        let name = Infra::group_name(&cluster.name, pool);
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
                .unwrap_or(vec![NODE_TYPE.into()]),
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
pub fn edge_needs(variables: &Value, zones: Vec<String>, is_new: bool) -> Needs {
    let types = EDGE_TYPES
        .iter()
        .find(|(arch, _)| variables["arch"] == *arch)
        .unwrap_or(&EDGE_TYPES[0])
        .1;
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
    let variables = &crate::Module::cluster().files["variables.tf"];
    for default in [
        format!("[\"{NODE_TYPE}\"]"),
        format!("number, {CONTROL_PLANES})"),
        format!("number, {WORKERS})"),
    ] {
        assert!(variables.contains(&default), "{default}");
    }
    assert!(crate::Module::edge().files["variables.tf"].contains(&format!("= \"{EDGE_RANGE}\"")));
    for (arch, [hub, gateway]) in EDGE_TYPES {
        let line = format!("{arch} = {{ hub = \"{hub}\", gateway = \"{gateway}\" }}");
        assert!(
            crate::Module::edge().files["instances.tf"].contains(&line),
            "{line}"
        );
    }
}
