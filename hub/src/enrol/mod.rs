//! How a machine becomes a node: it proves itself once, and is bound to its key before anything is released.

mod attempts;
mod challenge;
mod decide;
mod papers;
mod release;
mod token;

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Instant;

pub use attempts::Attempts;
pub use challenge::Challenges;
pub use papers::{RESTORED_FROM, TAKES_BACK_UNTIL};
use postern_cluster::{Approval, Cluster, Pool};
use postern_os::clock::now;
use postern_os::hash::fingerprint;
use postern_os::text::printable;
use postern_proto::enrolment::binding;
use postern_proto::v1::enrol_request::Proof;
use postern_proto::v1::{AwsProof, ChallengeReply, EnrolRequest, KeyProof};

use crate::Core;
use crate::error::{Error, Result};
use crate::store::{Actor, Alert, ClusterRecord, NodeRecord, Tx};

const PENDING_LIMIT: i64 = 10_000;

/// A machine that has shown that it holds a key, and nothing more yet.
struct Applicant {
    key: [u8; 32],
    address: IpAddr,
    hostname: Option<String>,
}

impl Core {
    pub async fn challenge(&self, aws_region: &str) -> Result<ChallengeReply> {
        let mut sts_host = String::new();
        if !aws_region.is_empty() {
            self.check_region(aws_region).await?;
            sts_host = self.aws.sts_host(aws_region).await?;
        }
        Ok(ChallengeReply { nonce: self.challenges.issue(Instant::now()), unix_time: now(), sts_host })
    }

    /// Returns the node's id.
    pub async fn enrol(&self, request: EnrolRequest, address: IpAddr) -> Result<String> {
        let proof = request.key.unwrap_or_default();
        let applicant =
            Applicant { key: self.check_key(&proof, address)?, address, hostname: claim(&request.hostname) };
        if let Some(known) = self.store.read().await?.node_with_enrolment_key(&applicant.key).await? {
            return Ok(known.id);
        }
        match request.proof {
            Some(Proof::Aws(aws)) => {
                self.enrol_instance(applicant, &aws, &binding(&self.pin, &proof.nonce, &proof.public_key)).await
            }
            Some(Proof::Token(token)) => self.enrol_by_token(applicant, &token).await,
            None => Err(Error::Invalid("the request has neither an AWS proof nor a token".into())),
        }
    }

    fn check_key(&self, proof: &KeyProof, address: IpAddr) -> Result<[u8; 32]> {
        self.attempts.count(address, Instant::now())?;
        let key = proof.public_key[..].try_into().ok().filter(|_| proof.is_valid_for(&self.pin));
        let key =
            key.ok_or_else(|| Error::Unknown("the key's signature was not made for this hub and this key".into()))?;
        self.challenges.redeem(&proof.nonce, Instant::now()).map(|()| key)
    }

    /// The hub calls AWS only in a region that a cluster names.
    async fn check_region(&self, region: &str) -> Result<()> {
        let clusters = self.store.read().await?.clusters().await?;
        match clusters.iter().filter_map(|cluster| cluster.spec.aws.as_ref()).any(|aws| aws.region == region) {
            true => Ok(()),
            false => {
                Err(Error::Denied(format!("no cluster is in the AWS region {:?}", claim(region).unwrap_or_default())))
            }
        }
    }

    async fn enrol_instance(&self, applicant: Applicant, proof: &AwsProof, binding: &str) -> Result<String> {
        let region = &proof.region;
        self.check_region(region).await?;
        let signer = self.aws.identify(proof, binding).await?;
        let clusters = self.store.read().await?.clusters().await?;
        let likely = decide::clusters_for(&specs(&clusters), &signer, region)?;
        let found = self.find_instance(&likely, &signer.instance_id).await?;
        self.catch_up_on_groups(likely).await;

        let mut tx = self.store.write().await?;
        match tx.node_on_instance(&signer.instance_id).await? {
            Some(bound) if bound.enrolment_key == Some(applicant.key) => return Ok(bound.id),
            Some(bound) => return Err(second_key(tx, bound, &applicant).await.unwrap_or_else(|failure| failure)),
            None => {}
        }
        let clusters = tx.clusters().await?;
        let (cluster, pool, instance) = decide::place(&specs(&clusters), &signer, region, found.as_ref())?;
        if self.clouds.group(&cluster.name, &instance.group).is_some_and(|group| group.has_warm_pool) {
            return Err(Error::Denied(format!(
                "the group {:?} has a warm pool, which would stop instances that have joined",
                instance.group
            )));
        }
        let proof = format!("as instance {} of group {}", instance.id, instance.group);
        let node =
            NodeRecord { name: instance.id.clone(), instance: Some(instance), ..NodeRecord::new(&cluster.name, pool) };
        self.add_node(tx, node, pool, applicant, &proof).await
    }

    /// Which cluster's it is shows only in the answer, so the role of each that it may be is tried.
    async fn find_instance(&self, clusters: &[&Cluster], id: &str) -> Result<Option<postern_aws::Instance>> {
        let mut outcome = Ok(None);
        for access in clusters.iter().filter_map(|cluster| crate::cloud::access(cluster)).collect::<HashSet<_>>() {
            outcome = self.aws.describe(&access, id).await;
            if outcome.is_ok() {
                break;
            }
        }
        Ok(outcome?)
    }

    async fn add_node(
        &self,
        mut tx: Tx,
        node: NodeRecord,
        pool: &Pool,
        applicant: Applicant,
        proof: &str,
    ) -> Result<String> {
        let Applicant { key, address, hostname } = applicant;
        let mut node = NodeRecord { enrolment_key: Some(key), address: Some(address), hostname, ..node };
        let detail = format!("{proof}, from {address}, with key {}", fingerprint(&key));
        tx.audit(&Actor::new("node", address), "enrolled", &node.id, &detail).await?;

        let (was_forgotten, lost_its_key) = (tx.was_forgotten(&node).await?, node.generation > 1);
        let mut past = decide::Past { was_forgotten, lost_its_key, ..Default::default() };
        if let Some(instance) = &node.instance {
            past.outages = tx.outages_since(instance.launched_at).await?;
            past.token_node = tx.token_node_at(instance.private_address).await?.map(|node| node.name);
        }
        match decide::reason_to_wait(&node, pool, &past) {
            None => {
                let reason = format!("pool {} approves by itself", pool.name);
                self.approve(&mut tx, &mut node, &Actor::new("hub", None), reason).await?;
            }
            Some(_) if tx.pending_count(&node.cluster).await? >= PENDING_LIMIT => {
                return Err(Error::OverLimit(format!(
                    "cluster {} is at the limit of 10,000 pending nodes",
                    node.cluster
                )));
            }
            Some(reason) => {
                node.progress.may_replace =
                    decide::reason_to_wait(&node, &Pool { approval: Approval::Auto, ..pool.clone() }, &past).is_none();
                node.reason = reason;
                tx.save_node(&node).await?;
            }
        }
        tx.commit().await?;
        tracing::info!(node = node.name, cluster = node.cluster, state = %node.state, "enrolled: {}", node.reason);
        Ok(node.id)
    }
}

/// Raises the alert, and returns the refusal.
async fn second_key(mut tx: Tx, mut bound: NodeRecord, applicant: &Applicant) -> Result<Error> {
    let (name, address) = (bound.name.clone(), applicant.address);
    // Once, since whoever does this can do it ten times a second.
    if bound.alert.is_none() {
        let alert =
            format!("a second key, {}, tried to enrol as this instance from {address}", fingerprint(&applicant.key));
        tx.audit(&Actor::new("node", address), "alert", &bound.id, &alert).await?;
        tx.raise(&Alert::new("second_key", &bound.cluster, &bound.id), &format!("{name}: {alert}")).await?;
        bound.alert = Some(alert);
        tx.save_node(&bound).await?;
        tx.commit().await?;
    }
    Ok(Error::Denied(format!(
        "instance {name} is already bound to another key; \
         if it rebooted before it had its config, run `postern nodes forget {name}`"
    )))
}

fn specs(clusters: &[std::sync::Arc<ClusterRecord>]) -> Vec<&Cluster> {
    clusters.iter().map(|cluster| &cluster.spec).collect()
}

/// What a caller says of itself, cut short and made safe to show.
pub fn claim(text: &str) -> Option<String> {
    Some(printable(&text.chars().take(500).collect::<String>())).filter(|text| !text.is_empty())
}
