//! Where a proven machine belongs, and whether it must wait for a person. Nothing here does I/O or reads a clock.

use std::ops::Range;
use std::sync::Arc;

use postern_cloud::{Instance, Power, ProvenInstance, Provider, Scope};
use postern_cluster::{Approval, Pool};
use postern_model::{
    ClusterRecord, InstanceRecord, NodeRecord, Timestamp, cloud_scope, pool_of_group,
};

use crate::base::error::{Error, Result};

/// An instance that has run longer than this may have run something else that can sign for it.
const FRESH_SECONDS: i64 = 15 * 60;

/// Where an instance belongs.
pub struct Placement {
    pub cluster: Arc<ClusterRecord>,
    pub pool: Pool,
    /// Its name as a node.
    pub name: String,
    pub instance: InstanceRecord,
}

/// The clusters that take instances from the proof's account. Any customer of the cloud can get as far as this.
pub fn clusters_for(
    clusters: &[Arc<ClusterRecord>],
    ProvenInstance { account, id }: &ProvenInstance,
    provider: Provider,
    region: &str,
) -> Result<Vec<Arc<ClusterRecord>>> {
    let is_theirs = |scope: Scope| {
        scope.provider == provider && scope.account == *account && scope.region == region
    };
    let theirs: Vec<_> = clusters
        .iter()
        .filter(|it| cloud_scope(&it.spec).is_some_and(is_theirs))
        .cloned()
        .collect();
    if theirs.is_empty() {
        let noun = provider.facts().account_noun;
        let why = format!(
            "instance {id} is in {noun} {account}, and no cluster in {region} is in that {noun}"
        );
        return Err(Error::Denied(why));
    }
    Ok(theirs)
}

/// The pool is the one that names the instance's group. The node has no say.
pub fn place(
    clusters: &[Arc<ClusterRecord>],
    proven: &ProvenInstance,
    provider: Provider,
    region: &str,
    found: Option<Instance>,
) -> Result<Placement> {
    let id = &proven.id;
    let service = provider.facts().compute_service;
    let not_yet = || {
        Error::TryAgain(format!(
            "{service} does not show instance {id} to the hub yet, or it is in no pool's group"
        ))
    };
    let found = found
        .filter(|found| found.account == proven.account)
        .ok_or_else(not_yet)?;
    if found.power != Power::Running {
        return Err(Error::Denied(format!("instance {id} is {}", found.power)));
    }
    let no_group = || {
        Error::TryAgain(format!(
            "instance {id} is in no {}, as far as {service} shows",
            provider.facts().group_noun
        ))
    };
    let group = found.group.ok_or_else(no_group)?;
    let no_pool = || {
        Error::Denied(format!(
            "instance {id} is in the group {:?}, which no pool names",
            group.as_str()
        ))
    };
    let with_pool = |cluster: Arc<ClusterRecord>| {
        pool_of_group(&cluster.spec, &group)
            .cloned()
            .map(|pool| (cluster, pool))
    };
    let (cluster, pool) = clusters_for(clusters, proven, provider, region)?
        .into_iter()
        .find_map(with_pool)
        .ok_or_else(no_pool)?;
    let instance = InstanceRecord {
        provider,
        id: id.clone(),
        provider_id: Some(found.provider_id),
        account: found.account,
        region: region.into(),
        zone: found.zone,
        group,
        image: found.image,
        machine_type: found.machine_type,
        private_address: found.private_address.ok_or_else(not_yet)?,
        launched_at: found.first_launched_at.ok_or_else(not_yet)?,
    };
    Ok(Placement {
        cluster,
        pool,
        name: found.node_name,
        instance,
    })
}

/// What the hub's records say of a machine that is new to it.
#[derive(Default)]
pub struct Past {
    pub was_forgotten: bool,
    /// Whether it takes the place of a node that had another key.
    pub lost_its_key: bool,
    /// A node that joined by a token from this instance's address. If it is this instance, it may have pods by now.
    pub token_node: Option<String>,
    /// When no hub was running.
    pub outages: Vec<Range<Timestamp>>,
}

/// Why a new node must wait for an operator, if it must.
pub fn reason_to_wait(node: &NodeRecord, pool: &Pool, past: &Past) -> Option<String> {
    let mut doubts = Vec::new();
    if let Some(instance) = &node.instance {
        let launch = instance.launched_at;
        let now = node.created_at;
        let down: i64 = past
            .outages
            .iter()
            .map(|outage| (outage.end.min(now) - outage.start.max(launch)).max(0))
            .sum();
        if now - launch - down > FRESH_SECONDS {
            doubts.push(format!(
                "first seen {} minutes after its launch",
                (now - launch) / 60
            ));
        }
        if let Some(address) = node
            .address
            .filter(|address| *address != instance.private_address)
        {
            doubts.push(format!(
                "enrolled from {address}, and its own address is {}",
                instance.private_address
            ));
        }
    }
    doubts.extend(
        past.token_node
            .iter()
            .map(|name| format!("node {name} joined by a token from the same address")),
    );
    let fixed = pool
        .node(&node.name)
        .and_then(|named| Some(named.address?.addr()));
    if let Some((address, fixed)) = node
        .address
        .zip(fixed)
        .filter(|(address, fixed)| address != fixed)
    {
        doubts.push(format!(
            "enrolled from {address}, and the file gives it {fixed}"
        ));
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
        Approval::Replacements => Some(format!(
            "pool {} approves only replacements, and it takes the place of no node",
            pool.name
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "{name: prod, aws: {account: 111122223333, region: eu-west-1},
                         pools: [{name: a, role: host, asg: group-a}, {name: b, role: host, asg: group-b, approval: auto}]}";

    fn instance() -> Instance {
        Instance {
            machine_type: None,
            id: "i-1".into(),
            account: "111122223333".into(),
            node_name: "i-1".into(),
            provider_id: String::new(),
            power: Power::Running,
            group: Some("group-b".into()),
            private_address: Some([10, 0, 0, 5].into()),
            zone: "eu-west-1a".into(),
            image: "ami-1".into(),
            first_launched_at: Some(Timestamp(10_000)),
        }
    }

    fn placed(
        account: &str,
        region: &str,
        found: Option<Instance>,
    ) -> Result<(Pool, InstanceRecord)> {
        let proven = ProvenInstance {
            account: account.into(),
            id: "i-1".into(),
        };
        let cluster = ClusterRecord::new(
            postern_cluster::read(FILE).unwrap(),
            String::new(),
            Timestamp(0),
        );
        place(&[cluster.into()], &proven, Provider::Aws, region, found)
            .map(|it| (it.pool, it.instance))
    }

    fn waits(
        after: i64,
        from: [u8; 4],
        was_forgotten: bool,
        outages: &[(i64, i64)],
    ) -> Option<String> {
        let (pool, instance) = placed("111122223333", "eu-west-1", Some(instance())).unwrap();
        let node = NodeRecord::new(&"prod".into(), &pool, Timestamp(10_000 + after));
        let node = NodeRecord {
            instance: Some(instance),
            address: Some(from.into()),
            ..node
        };
        let outages = outages
            .iter()
            .map(|(began, ended)| Timestamp(*began)..Timestamp(*ended))
            .collect();
        reason_to_wait(
            &node,
            &pool,
            &Past {
                was_forgotten,
                outages,
                ..Past::default()
            },
        )
    }

    #[test]
    fn a_group_of_the_same_name_in_another_account_or_region_is_not_the_pools() {
        let theirs = Instance {
            account: "999988887777".into(),
            ..instance()
        };
        assert!(matches!(
            placed("999988887777", "eu-west-1", Some(theirs)),
            Err(Error::Denied(_))
        ));
        assert!(matches!(
            placed("111122223333", "us-east-1", Some(instance())),
            Err(Error::Denied(_))
        ));
    }

    #[test]
    fn what_ec2_may_yet_show_is_tried_again_and_a_stopped_instance_is_refused() {
        let outcome = |found| placed("111122223333", "eu-west-1", found);
        for found in [
            None,
            Some(Instance {
                group: None,
                ..instance()
            }),
            Some(Instance {
                first_launched_at: None,
                ..instance()
            }),
        ] {
            assert!(matches!(outcome(found), Err(Error::TryAgain(_))));
        }
        assert!(matches!(
            outcome(Some(Instance {
                power: Power::Stopped,
                ..instance()
            })),
            Err(Error::Denied(_))
        ));
    }

    #[test]
    fn an_instance_that_is_first_seen_late_waits_unless_the_hub_was_down() {
        assert_eq!(waits(900, [10, 0, 0, 5], false, &[]), None);
        assert_eq!(
            waits(901, [10, 0, 0, 5], false, &[]).unwrap(),
            "first seen 15 minutes after its launch"
        );
        assert_eq!(waits(3600, [10, 0, 0, 5], false, &[(0, 12_700)]), None);
        assert!(waits(3600, [10, 0, 0, 5], false, &[(0, 12_699)]).is_some());
    }

    #[test]
    fn a_strange_address_or_a_forgotten_instance_waits_in_any_pool() {
        assert_eq!(
            waits(1, [10, 0, 0, 6], false, &[]).unwrap(),
            "enrolled from 10.0.0.6, and its own address is 10.0.0.5"
        );
        assert!(
            waits(1, [10, 0, 0, 5], true, &[])
                .unwrap()
                .contains("forgotten")
        );
    }
}
