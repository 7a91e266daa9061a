//! A pool's `nodes`: the machines that the file names.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_talos::yaml::{Error, Node};

use super::{check_name, list, pools};
use crate::{Cluster, NamedNode};

pub fn read(node: &Node, pool_has_interface: bool) -> Result<NamedNode, Error> {
    node.only_keys(&[
        "name",
        "address",
        "gateway",
        "interface",
        "installDisk",
        "labels",
        "patches",
    ])?;
    let name_node = node.required("name")?;
    let name = name_node.text()?.to_ascii_lowercase();
    check_name(&name).map_err(|why| name_node.error(why))?;
    if name.starts_with("i-") {
        return Err(name_node.error("names that start with `i-` are kept for instances"));
    }
    let address = node.get("address").map(address).transpose()?;
    let interface = pools::interface(node)?;
    if address.is_some() && interface.is_none() && !pool_has_interface {
        return Err(node
            .required("address")?
            .error("an `address` needs the pool's or the node's `interface`, like eth0"));
    }
    Ok(NamedNode {
        name,
        address,
        gateway: node
            .get("gateway")
            .map(|node| gateway(node, address))
            .transpose()?,
        interface,
        install_disk: pools::install_disk(node)?,
        labels: pools::labels(node)?,
        patches: Vec::new(),
    })
}

/// Checks that no name or address is used twice, and each address is where the nodes live.
pub fn check_together(cluster: &Cluster, pools: &[Node]) -> Result<(), Error> {
    let mut names = HashSet::new();
    let mut owners = HashMap::new();
    let mut claim =
        |address: Ipv4Addr, owner: String, at: &Node| match owners.insert(address, owner.clone()) {
            Some(other) if other != owner => Err(at.error(format!("{address} is already {other}"))),
            _ if cluster
                .network
                .nodes
                .iter()
                .any(|range| range.contains(&address)) =>
            {
                Ok(())
            }
            _ => Err(at.error(format!("{address} is not in `network.nodes`"))),
        };
    for (pool, at) in cluster.pools.iter().zip(pools) {
        if let Some(vip) = pool.vip {
            claim(vip, "the `vip`".into(), at.required("vip")?)?;
        }
        for (node, at) in pool.nodes.iter().zip(list(at, "nodes")) {
            if !names.insert(&node.name) {
                return Err(at.error(format!("there is already a node named {}", node.name)));
            }
            if let Some(address) = node.address {
                claim(
                    address.addr(),
                    format!("node {}'s", node.name),
                    at.required("address")?,
                )?;
            }
        }
    }
    Ok(())
}

fn address(node: &Node) -> Result<Ipv4Net, Error> {
    let text = node.text()?;
    let is_a_hosts = |net: &Ipv4Net| {
        net.prefix_len() > 30 || ![net.network(), net.broadcast()].contains(&net.addr())
    };
    let wrong = || {
        node.error(format!(
            "{text:?} is not a machine's address with its subnet's length, like 10.20.8.21/24"
        ))
    };
    text.parse().ok().filter(is_a_hosts).ok_or_else(wrong)
}

fn gateway(node: &Node, address: Option<Ipv4Net>) -> Result<Ipv4Addr, Error> {
    let gateway: Ipv4Addr = node.parse("an IPv4 address")?;
    match address {
        None => Err(node.error("a `gateway` needs the node's `address`")),
        Some(address) if address.contains(&gateway) && address.addr() != gateway => Ok(gateway),
        Some(address) => Err(node.error(format!("{gateway} is not a neighbour of {address}"))),
    }
}
