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
        let found = self.find_instance(&likely, &proven.id).await?;
        if !self.coordination.leads() {
            self.cloud.refresh(&likely).await;
        }

        let mut tx = self.store.write().await?;
        match tx.node_on_instance(&proven.id).await? {
            Some(bound) if bound.enrolment_key == Some(applicant.key) => return Ok(bound.id),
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
        if self
            .cloud
            .last_seen(&cluster.name)
            .group(&instance.group)
            .is_some_and(|group| group.has_warm_pool)
        {
            return Err(Error::Denied(format!(
                "the group {:?} has a warm pool, which would stop instances that have joined",
                instance.group.as_str()
            )));
        }
        let words = format!("as instance {} of group {}", instance.id, instance.group);
        let node = NodeRecord {
            name,
            instance: Some(instance),
            ..NodeRecord::new(&cluster.name, &pool, tx.now())
        };
        free_the_name(&mut tx, &node).await?;
        self.add_node(tx, node, &pool, applicant, &words).await
    }

    /// Which cluster an instance belongs to shows only in the answer, so each cluster's role is tried in turn.
    async fn find_instance(
        &self,
        clusters: &[Arc<ClusterRecord>],
        id: &InstanceId,
    ) -> Result<Option<Instance>> {
        let mut outcome = Ok(None);
        let mut tried = Vec::new();
        for scope in clusters
            .iter()
            .filter_map(|cluster| cloud_scope(&cluster.spec))
        {
            if tried.contains(&scope.role) {
                continue;
            }
            outcome = self
                .cloud
                .clouds
                .get(scope.provider)?
                .instance(&scope, id)
                .await;
            if outcome.is_ok() {
                break;
            }
            tried.push(scope.role);
        }
        Ok(outcome?)
    }
}

/// Some clouds give an instance the name of the one that it replaces. That one must have left the cluster first, or the
/// hub would take the new node's etcd member and Node object for the old one's.
async fn free_the_name(tx: &mut WriteTx, node: &NodeRecord) -> Result<()> {
    match tx.node_named(&node.cluster, &node.name).await? {
        Some(earlier) if earlier.state == NodeState::Gone => Ok(tx.forget_node(&earlier).await?),
        Some(earlier) => Err(Error::TryAgain(format!(
            "an earlier node named {} has not left yet",
            earlier.name
        ))),
        None => Ok(()),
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
