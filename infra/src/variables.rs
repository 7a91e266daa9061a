//! From a cluster file to the cluster module's variables.

use ipnet::Ipv4Net;
use postern_cloud::Provider;
use postern_cluster::{Cluster, Group, Infra, Role, WayOut, overlap};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// The edge module's output of this name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Edge {
    #[serde(skip_serializing)]
    pub account: String,
    #[serde(skip_serializing)]
    pub region: String,
    pub range: Ipv4Net,
    /// What only the cluster module reads.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Edge {
    pub fn network(&self) -> Option<&str> {
        network_in(|name| self.rest.get(name))
    }

    pub fn has_one_gateway(&self) -> bool {
        self.rest
            .get("gateway_addresses")
            .and_then(Value::as_array)
            .is_some_and(|all| all.len() == 1)
    }
}

/// The id of a module's network, among its outputs or in the `edge` output.
pub fn network_in<'a>(output: impl Fn(&str) -> Option<&'a Value>) -> Option<&'a str> {
    output("vpc_id").or_else(|| output("network_id"))?.as_str()
}

/// Only what the file sets, so that an older module takes it too. The error says why the file does not fit this hub.
pub fn cluster_variables(
    cluster: &Cluster,
    edge: Option<&Edge>,
    user_data: &str,
    role: &str,
) -> Result<Value, String> {
    let (infra, cloud) = cluster
        .infra
        .as_ref()
        .zip(cluster.cloud.as_ref())
        .ok_or("its file has no `infra` section")?;
    let edge = edge.filter(|edge| (&edge.account, &edge.region) == (&cloud.account, &cloud.region));
    match edge {
        None if infra.egress == WayOut::Tunnel || !infra.ingress.is_empty() => {
            return Err(format!(
                "the tunnel and `ingress` need an edge in {} {} and {}, and this hub is in none there; \
                 `postern edge up` makes one with its own hub",
                cloud.provider.facts().account_noun,
                cloud.account,
                cloud.region
            ));
        }
        Some(edge) if overlap(edge.range, infra.range) => {
            return Err(format!(
                "`infra.range` {} overlaps the edge's {}",
                infra.range, edge.range
            ));
        }
        _ => {}
    }

    let (mut control, mut workers) = (Value::Null, Map::new());
    for (
        name,
        Group {
            size,
            instance_types,
            spot,
            disk_size,
            image,
        },
    ) in &infra.groups
    {
        let mut pool =
            json!({"instance_types": instance_types, "disk_size": disk_size, "image": image});
        let (min, max) = size.unzip();
        if is_control(cluster, name) {
            (pool["name"], pool["size"]) = (json!(name), json!(min));
            control = without_empty(pool);
        } else {
            (pool["min"], pool["max"], pool["spot"]) = (json!(min), json!(max), json!(spot));
            if let Some(own) = cluster.pool(name) {
                (pool["labels"], pool["taints"]) = (json!(own.labels), json!(own.taints));
            }
            workers.insert(name.clone(), without_empty(pool));
        }
    }
    let Infra {
        zones,
        range,
        image,
        egress,
        ingress,
        routes,
        ..
    } = infra;
    let mut variables = without_empty(json!({
        "name": cluster.name, "zones": zones, "range": range, "image": image, "user_data": user_data, "edge": edge,
        "egress": egress, "control": control, "direct": cluster.network.direct, "routes": routes, "ingress": ingress,

    }));
    let account = &cloud.account;
    match cloud.provider {
        Provider::Aws => {
            let partition = postern_cloud::aws_partition(&cloud.region);
            variables["permissions_boundary"] = json!(format!(
                "arn:{partition}:iam::{account}:policy/{role}-nodes"
            ));
        }
        Provider::Gcp => {
            variables["service_account"] =
                json!(format!("{role}-nodes@{account}.iam.gserviceaccount.com"))
        }
        Provider::Azure => variables["resource_group"] = json!(cloud.resource_group),
    }
    // Also when there are none: the module's default is one pool.
    variables["workers"] = workers.into();
    Ok(variables)
}

fn is_control(cluster: &Cluster, pool: &str) -> bool {
    cluster
        .pool(pool)
        .is_some_and(|pool| pool.role == Role::ControlPlane)
}

fn without_empty(mut map: Value) -> Value {
    map.as_object_mut().into_iter().for_each(|map| {
        map.retain(|_, value| ![Value::Null, json!([]), json!({})].contains(value))
    });
    map
}
