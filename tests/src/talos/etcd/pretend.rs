//! etcd for labs that run none: a table of members, which answers as the gateway would and uses no network.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::Mutex;

use serde_json::{Value, json};

use super::{CLIENT_PORT, DATA};
use crate::talos::system::{HEALTHY, Phase, System};
use crate::talos::world;

static MEMBERS: Mutex<Vec<Member>> = Mutex::new(Vec::new());

#[derive(Clone)]
struct Member {
    cluster_id: u64,
    name: String,
    address: Ipv4Addr,
}

/// Enters the cluster of any healthy member that has the same CA.
pub fn join(system: &System) -> Option<Vec<String>> {
    let ca = |system: &System| system.config().text_at("cluster.etcd.ca.crt").to_owned();
    let mut others = world::control_planes().into_iter();
    let other =
        others.find(|other| other.phase("etcd") == Some(HEALTHY) && ca(other) == ca(system))?;
    let cluster_id = other.status().etcd_cluster_id?;
    add(system, cluster_id);
    Some(Vec::new())
}

pub fn start(system: &System) {
    if super::data(system).is_empty() {
        add(system, fastrand::u64(1..));
    }
}

pub fn answer(address: Ipv4Addr, method: &str) -> Result<Value, String> {
    let runs = |member: &&Member| {
        let system = world::control_planes()
            .into_iter()
            .find(|system| system.host.address == member.address);
        matches!(
            system.and_then(|system| system.phase("etcd")),
            Some(Phase::Running(_))
        )
    };
    let mut members = MEMBERS.lock().unwrap().clone();
    let asked = members
        .iter()
        .find(|member| member.address == address)
        .filter(runs);
    let cluster_id = asked
        .ok_or(format!("{address}:{CLIENT_PORT}: connection refused"))?
        .cluster_id;
    members.retain(|member| member.cluster_id == cluster_id);
    let leader = members
        .iter()
        .find(runs)
        .filter(|_| members.iter().filter(runs).count() * 2 > members.len());

    let id = |address: Ipv4Addr| address.to_bits().to_string();
    let describe = |Member { name, address, .. }: &Member| {
        let [peer, client] = [2380, CLIENT_PORT].map(|port| format!("https://{address}:{port}"));
        json!({"ID": id(*address), "name": name, "peerURLs": [peer], "clientURLs": [client]})
    };
    match (method, leader) {
        ("maintenance/status", _) => Ok(json!({
            "header": {"cluster_id": cluster_id.to_string(), "member_id": id(address)},
            "leader": leader.map(|leader| id(leader.address)),
            "errors": leader.is_none().then_some(["etcdserver: no leader"]),
        })),
        (_, None) => Err("etcdserver: no leader".into()),
        _ => Ok(json!({"members": members.iter().map(describe).collect::<Value>()})),
    }
}

fn add(system: &System, cluster_id: u64) {
    fs::create_dir_all(system.host.path(DATA).join("member")).unwrap();
    let member = Member {
        cluster_id,
        name: system.hostname(),
        address: system.host.address,
    };
    MEMBERS.lock().unwrap().push(member);
}
