//! Where a proven machine belongs, and whether it must wait for a person. Nothing here does I/O or reads a clock.

use postern_aws::{Instance, Signer};
use postern_cluster::{Approval, Cluster, Pool};

use crate::error::{Error, Result};
use crate::store::{InstanceRecord, NodeRecord};

/// An instance that has run longer than this may have run something else that can sign for it.
const FRESH_SECONDS: i64 = 15 * 60;

/// The clusters that take instances from this signer's account. Any customer of AWS can get as far as this.
pub fn clusters_for<'a>(clusters: &[&'a Cluster], signer: &Signer, region: &str) -> Result<Vec<&'a Cluster>> {
    let Signer { account, instance_id } = signer;
    let is_theirs =
        |cluster: &&Cluster| cluster.aws.as_ref().is_some_and(|aws| aws.account == *account && aws.region == region);
    match clusters.iter().copied().filter(is_theirs).collect::<Vec<_>>() {
        none if none.is_empty() => Err(Error::Denied(format!(
            "instance {instance_id} is in account {account}, and no cluster in {region} is in that account"
        ))),
        clusters => Ok(clusters),
    }
}

/// The pool is the one that names the instance's group. The node has no say.
pub fn place<'a>(
    clusters: &[&'a Cluster],
    signer: &Signer,
    region: &str,
    found: Option<&Instance>,
) -> Result<(&'a Cluster, &'a Pool, InstanceRecord)> {
    let id = &signer.instance_id;
    let not_yet = || Error::TryAgain(format!("EC2 does not show instance {id} to the hub yet"));
    let instance = found.filter(|instance| instance.account == signer.account).ok_or_else(not_yet)?;
    if !["pending", "running"].contains(&instance.state.as_str()) {
        return Err(Error::Denied(format!("instance {id} is {}", instance.state)));
    }
    let no_group = || Error::TryAgain(format!("instance {id} is in no Auto Scaling group, as far as EC2 shows"));
    let group = instance.group.clone().ok_or_else(no_group)?;
    let (cluster, pool) = clusters_for(clusters, signer, region)?
        .into_iter()
        .find_map(|cluster| Some((cluster, cluster.pools.iter().find(|pool| pool.asg.as_ref() == Some(&group))?)))
        .ok_or_else(|| Error::Denied(format!("instance {id} is in the group {group:?}, which no pool names")))?;
    let record = InstanceRecord {
        id: id.clone(),
        account: signer.account.clone(),
        region: region.into(),
        zone: instance.zone.clone(),
        group,
        image: instance.image.clone(),
        private_address: instance.private_address.ok_or_else(not_yet)?,
        launched_at: instance.first_launched_at.ok_or_else(not_yet)?,
    };
    Ok((cluster, pool, record))
}

/// What the hub's records say of a machine that is new to it.
#[derive(Default)]
pub struct Past {
    pub was_forgotten: bool,
    /// It takes the place of a node that had another key.
    pub lost_its_key: bool,
    /// A node that joined by a token from this instance's address. If it is this instance, it may have pods by now.
    pub token_node: Option<String>,
    /// The hub's, each as its start and end.
    pub outages: Vec<(i64, i64)>,
}

/// Why a new node must wait for an operator, if it must.
pub fn reason_to_wait(node: &NodeRecord, pool: &Pool, past: &Past) -> Option<String> {
    let mut doubts = Vec::new();
    if let Some(instance) = &node.instance {
        let (launch, now) = (instance.launched_at, node.created_at);
        let down: i64 = past.outages.iter().map(|&(began, ended)| (ended.min(now) - began.max(launch)).max(0)).sum();
        if now - launch - down > FRESH_SECONDS {
            doubts.push(format!("first seen {} minutes after its launch", (now - launch) / 60));
        }
        if let Some(address) = node.address.filter(|address| *address != instance.private_address) {
            doubts.push(format!("enrolled from {address}, and its own address is {}", instance.private_address));
        }
    }
    doubts.extend(past.token_node.iter().map(|name| format!("node {name} joined by a token from the same address")));
    let fixed = pool.node(&node.name).and_then(|named| Some(named.address?.addr()));
    if let Some((address, fixed)) = node.address.zip(fixed).filter(|(address, fixed)| address != fixed) {
        doubts.push(format!("enrolled from {address}, and the file gives it {fixed}"));
    }
    if past.lost_its_key {
        doubts.push("it has come back with another key, as after a failed install".into());
    }
    if past.was_forgotten {
        doubts.push("it was forgotten, and has enrolled again".into());
    }
    match pool.approval {
        _ if !doubts.is_empty() => Some(doubts.join("; ")),
        Approval::Auto => None,
        Approval::Manual => Some(format!("pool {} is approved by hand", pool.name)),
        Approval::Replacements => {
            Some(format!("pool {} approves only replacements, and it takes the place of no node", pool.name))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "{name: prod, aws: {account: 111122223333, region: eu-west-1},
                         pools: [{name: a, role: host, asg: group-a}, {name: b, role: host, asg: group-b, approval: auto}]}";

    fn instance() -> Instance {
        Instance {
            id: "i-1".into(),
            account: "111122223333".into(),
            state: "running".into(),
            group: Some("group-b".into()),
            private_address: Some([10, 0, 0, 5].into()),
            zone: "eu-west-1a".into(),
            image: "ami-1".into(),
            first_launched_at: Some(10_000),
        }
    }

    fn placed(account: &str, region: &str, found: Option<Instance>) -> Result<(Pool, InstanceRecord)> {
        let signer = Signer { account: account.into(), instance_id: "i-1".into() };
        let cluster = postern_cluster::read(FILE).unwrap();
        place(&[&cluster], &signer, region, found.as_ref()).map(|(_, pool, record)| (pool.clone(), record))
    }

    fn waits(after: i64, from: [u8; 4], was_forgotten: bool, outages: &[(i64, i64)]) -> Option<String> {
        let (pool, instance) = placed("111122223333", "eu-west-1", Some(instance())).unwrap();
        let (instance, address) = (Some(instance), Some(from.into()));
        let node = NodeRecord { instance, address, created_at: 10_000 + after, ..NodeRecord::new("prod", &pool) };
        reason_to_wait(&node, &pool, &Past { was_forgotten, outages: outages.into(), ..Past::default() })
    }

    #[test]
    fn a_group_of_the_same_name_in_another_account_or_region_is_not_the_pools() {
        let theirs = Instance { account: "999988887777".into(), ..instance() };
        assert!(matches!(placed("999988887777", "eu-west-1", Some(theirs)), Err(Error::Denied(_))));
        assert!(matches!(placed("111122223333", "us-east-1", Some(instance())), Err(Error::Denied(_))));
    }

    #[test]
    fn what_ec2_may_yet_show_is_tried_again_and_a_stopped_instance_is_refused() {
        let outcome = |found| placed("111122223333", "eu-west-1", found);
        for found in [
            None,
            Some(Instance { group: None, ..instance() }),
            Some(Instance { first_launched_at: None, ..instance() }),
        ] {
            assert!(matches!(outcome(found), Err(Error::TryAgain(_))));
        }
        assert!(matches!(outcome(Some(Instance { state: "stopped".into(), ..instance() })), Err(Error::Denied(_))));
    }

    #[test]
    fn an_instance_that_is_first_seen_late_waits_unless_the_hub_was_down() {
        assert_eq!(waits(900, [10, 0, 0, 5], false, &[]), None);
        assert_eq!(waits(901, [10, 0, 0, 5], false, &[]).unwrap(), "first seen 15 minutes after its launch");
        assert_eq!(waits(3600, [10, 0, 0, 5], false, &[(0, 12_700)]), None);
        assert!(waits(3600, [10, 0, 0, 5], false, &[(0, 12_699)]).is_some());
    }

    #[test]
    fn a_strange_address_or_a_forgotten_instance_waits_in_any_pool() {
        assert_eq!(
            waits(1, [10, 0, 0, 6], false, &[]).unwrap(),
            "enrolled from 10.0.0.6, and its own address is 10.0.0.5"
        );
        assert!(waits(1, [10, 0, 0, 5], true, &[]).unwrap().contains("forgotten"));
    }
}
