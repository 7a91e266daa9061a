//! Enrolment of an instance that its cloud vouches for.

use std::sync::Arc;

use postern_cloud::{Instance, InstanceId, Proof, Provider, Scope};
use postern_model::{
    Actor, Alert, AlertKind, AuditAction, ClusterRecord, NodeId, NodeRecord, NodeState, cloud_scope,
};
use postern_os::hash::fingerprint;
use postern_os::text::sanitize;
use postern_store::WriteTx;

use super::decide::{self, Placement};
use super::{Applicant, Enrolment};
use crate::base::error::{Error, Result};

impl Enrolment {
    /// The clusters in a region. There is at least one, so the hub calls a cloud only where a cluster file says.
    pub(super) async fn clusters_in(
        &self,
        provider: Provider,
        region: &str,
    ) -> Result<Vec<Arc<ClusterRecord>>> {
        let is_there = |scope: Scope| scope.provider == provider && scope.region == region;
        let fleet = self.fleet.read().await?;
        let all = fleet.clusters().map(|cluster| &cluster.record);
        let clusters: Vec<_> = all
            .filter(|cluster| cloud_scope(&cluster.spec).is_some_and(is_there))
            .cloned()
            .collect();
        if clusters.is_empty() {
            let region = sanitize(region).unwrap_or_default();
            return Err(Error::Denied(format!(
                "no cluster is in the {provider} region {region:?}"
            )));
        }
        Ok(clusters)
    }

    pub(super) async fn enrol_instance(
        &self,
        applicant: Applicant,
        proof: &Proof,
        binding: &str,
    ) -> Result<NodeId> {
        let provider = proof.provider();
        let region = proof.region();
        let in_region = self.clusters_in(provider, region).await?;
        let proven = self
            .cloud
            .clouds
            .get(provider)?
            .verify(proof, binding)
            .await?;
        let likely = decide::clusters_for(&in_region, &proven, provider, region)?;
        let (found, likely) = self.find_instance(likely, &proven.id).await?;
        if !self.coordination.leads() {
            self.cloud.refresh(&likely).await;
        }

        let mut tx = self.store.write().await?;
        match tx.node_on_instance(&proven.id).await? {
            Some(bound) if bound.enrolment_key == Some(applicant.key) => return Ok(bound.id),
            // An instance that was made anew under the same id is another machine.
            Some(earlier) if is_earlier_than(&earlier, found.as_ref()) => {
                make_way(&mut tx, &earlier).await?
            }
            Some(bound) => return Err(refuse_second_key(tx, bound, &applicant).await?),
            None => {}
        }
        // A file may have changed since, so the pool is found in what is stored now.
        let mut clusters = Vec::new();
        for cluster in &likely {
            clusters.extend(tx.find_cluster(&cluster.name).await?);
        }
        let Placement {
            cluster,
            pool,
            name,
            instance,
        } = decide::place(&clusters, &proven, provider, region, found)?;
        if let Some(flaw) = self
            .cloud
            .last_seen(&cluster.name)
            .group(&instance.group)
            .and_then(|group| group.flaw)
        {
            let group = instance.group.as_str();
            return Err(Error::Denied(format!(
                "the group {group:?} {flaw}, which would stop instances that have joined"
            )));
        }
        let words = format!("as instance {} of group {}", instance.id, instance.group);
        let node = NodeRecord {
            name,
            instance: Some(instance),
            ..NodeRecord::new(&cluster.name, &pool, tx.now())
        };
        if let Some(namesake) = tx.node_named(&node.cluster, &node.name).await? {
            make_way(&mut tx, &namesake).await?;
        }
        self.add_node(tx, node, &pool, applicant, &words).await
    }

    /// Which cluster an instance belongs to shows only in the answer, so each cluster's scope is tried in turn. Also
    /// returns the clusters of the place where it was found.
    async fn find_instance(
        &self,
        mut clusters: Vec<Arc<ClusterRecord>>,
        id: &InstanceId,
    ) -> Result<(Option<Instance>, Vec<Arc<ClusterRecord>>)> {
        let mut outcome = Ok(());
        for scope in Vec::from_iter(
            clusters
                .iter()
                .filter_map(|cluster| cloud_scope(&cluster.spec)),
        ) {
            match self
                .cloud
                .clouds
                .get(scope.provider)?
                .instance(&scope, id)
                .await
            {
                Ok(Some(found)) => {
                    clusters.retain(|cluster| {
                        cloud_scope(&cluster.spec).is_some_and(|it| it.is_same_place(&scope))
                    });
                    return Ok((Some(found), clusters));
                }
                Ok(None) => {}
                Err(cause) => outcome = Err(cause),
            }
        }
        Ok(outcome.map(|()| (None, clusters))?)
    }
}

fn is_earlier_than(node: &NodeRecord, found: Option<&Instance>) -> bool {
    let launches = node
        .instance
        .as_ref()
        .zip(found.and_then(|found| found.first_launched_at));
    launches.is_some_and(|(own, other)| own.launched_at < other)
}

/// Some clouds give an instance the name of the one that it replaces. That one must have left the cluster first, or the
/// hub would take the new node's etcd member and Node object for the old one's.
async fn make_way(tx: &mut WriteTx, earlier: &NodeRecord) -> Result<()> {
    match earlier.state {
        NodeState::Gone => Ok(tx.forget_node(earlier).await?),
        _ => Err(Error::TryAgain(format!(
            "an earlier node named {} has not left yet",
            earlier.name
        ))),
    }
}

/// Raises the alert, and returns the refusal.
async fn refuse_second_key(
    mut tx: WriteTx,
    mut bound: NodeRecord,
    applicant: &Applicant,
) -> Result<Error> {
    let name = bound.name.clone();
    let Applicant { key, address, .. } = applicant;
    // Only once, since whoever does this can do it ten times a second.
    if bound.alert.is_none() {
        let alert = format!(
            "a second key, {}, tried to enrol as this instance from {address}",
            fingerprint(key)
        );
        tx.audit(
            &Actor::Node(Some(*address)),
            AuditAction::Alert,
            &bound.id,
            &alert,
        );
        tx.raise(
            &Alert::new(AlertKind::SecondKey, &bound.cluster, &bound.id),
            &format!("{name}: {alert}"),
        )
        .await?;
        bound.alert = Some(alert);
        tx.save_node(&bound).await?;
        tx.commit().await?;
    }
    Ok(Error::Denied(format!(
        "instance {name} is already bound to another key; \
         if it rebooted before it had its config, run `postern nodes forget {name}`"
    )))
}
