//! Tries each pool's and each named node's config with its patches, so that a mistake shows now and not when a machine boots.

use std::collections::BTreeSet;

use ipnet::{IpNet, Ipv4Net};
use postern_talos::Secrets;
use postern_talos::additions::{Patched, find};
use postern_talos::yaml::{Error, Node};
use secrecy::ExposeSecret;

use super::included::Includer;
use super::{clashes, list, range};
use crate::machine::as_text;
use crate::secret_values::{OPENING, fill};
use crate::{Cluster, Role};

/// Adds the patches and manifests to `cluster`, and the ranges that its configs then give to pods and services.
pub fn add_to(
    cluster: &mut Cluster,
    root: &Node,
    includer: &mut Includer<'_, '_>,
) -> Result<(), Error> {
    let Some(talos) = &mut cluster.talos else {
        return Ok(());
    };
    let shared = includer.patches(root)?;
    talos.patches = shared.iter().map(|patch| patch.stored.clone()).collect();
    talos.manifests = includer.manifests(root)?;

    let secrets = Secrets::stand_in();
    let mut subnets = Vec::new();
    let mut secret_names: Option<BTreeSet<String>> = None;
    for (index, node) in list(root, "pools").iter().enumerate() {
        if cluster.pools[index].role == Role::Host {
            continue;
        }
        let own = includer.patches(node)?;
        cluster.pools[index].patches = own.iter().map(|patch| patch.stored.clone()).collect();
        let mut machines = vec![(node, None, Vec::new())];
        for (position, named) in list(node, "nodes").iter().enumerate() {
            let patches = includer.patches(named)?;
            cluster.pools[index].nodes[position].patches =
                patches.iter().map(|patch| patch.stored.clone()).collect();
            machines.push((named, Some(position), patches));
        }
        for (at, position, patches) in machines {
            let pool = &cluster.pools[index];
            let named = position.map(|position| &pool.nodes[position]);
            let base = cluster
                .example_base(pool, named, &secrets, None)
                .map_err(|why| at.error(why))?;
            let installer =
                find(&base, None).and_then(|main| main.text_at("machine.install.image"));
            let installer = installer.map(str::to_owned);
            let mut config = Patched::new(base);
            for patch in shared.iter().chain(&own).chain(&patches) {
                let whose = |fault: Error| Error {
                    message: format!("{} (for {})", fault.message, pool.title(named)),
                    ..fault
                };
                patch.apply(&mut config).map_err(whose)?;
            }
            let (mut config, _) = cluster.finish(pool, config);
            let issuer = cluster.issuer_url(&secrets);
            clashes::check(&config, installer.as_deref(), issuer.as_deref()).map_err(|why| {
                at.error(format!("in the patches of {}: {why}", pool.title(named)))
            })?;
            let text = as_text(&config, pool, named).map_err(|why| at.error(why))?;
            subnets.extend(
                subnets_of(&config)
                    .map_err(|fault| at.error(format!("after its patches, {}", fault.message)))?,
            );
            if text.expose_secret().contains(OPENING) {
                let names = secret_names.get_or_insert_default();
                let mut note = |name: &str| {
                    // Or a new value would not find this config, and the old one would stay in it.
                    if !cluster.names_secret(pool, named, name) {
                        return Err(format!(
                            "write `{OPENING}{name}}}` on one line, with no escapes"
                        ));
                    }
                    names.insert(name.into());
                    Ok(String::new())
                };
                fill(&mut config, &mut note).map_err(|why| {
                    at.error(format!(
                        "in the patches or manifests of {}: {why}",
                        pool.title(named)
                    ))
                })?;
            }
        }
    }
    check_node_ranges(root.required("network")?, &subnets)?;
    if let Some(talos) = &mut cluster.talos {
        talos.subnets = Ipv4Net::aggregate(&subnets);
        talos.secrets = secret_names;
    }
    Ok(())
}

/// The IPv4 ranges of pods and services. Where a list is unset or empty, Talos takes its usual one.
fn subnets_of(config: &[Node]) -> Result<Vec<Ipv4Net>, Error> {
    let network = config
        .iter()
        .find_map(|document| document.get("cluster")?.get("network"));
    let mut subnets = Vec::new();
    for (key, usual) in ["podSubnets", "serviceSubnets"]
        .into_iter()
        .zip(crate::spec::default_subnets())
    {
        let items = network.map_or(&[][..], |network| list(network, key));
        if items.is_empty() {
            subnets.push(usual);
        }
        for item in items {
            if let IpNet::V4(subnet) = item.parse(&format!("a range for `{key}`"))? {
                subnets.push(subnet.trunc());
            }
        }
    }
    Ok(subnets)
}

/// Talos never takes an address in the pod or service range for a node's own.
fn check_node_ranges(network: &Node, subnets: &[Ipv4Net]) -> Result<(), Error> {
    list(network, "nodes").iter().try_for_each(|node| {
        let nodes = range(node)?;
        match subnets.iter().find(|taken| taken.contains(&nodes)) {
            Some(taken) => Err(node.error(format!(
                "nodes cannot live in {nodes}, since {taken} is for pods or services; \
                 a patch of `cluster.network` can move those"
            ))),
            None => Ok(()),
        }
    })
}
