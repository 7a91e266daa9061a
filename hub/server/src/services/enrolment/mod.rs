//! How a machine becomes a node. It proves itself once, and is bound to its key before anything is released.

mod decide;
mod instance;
mod token;

use std::net::IpAddr;
use std::sync::Arc;

use postern_cloud::{Proof, Provider};
use postern_cluster::{Approval, Pool};
use postern_model::{Actor, AuditAction, NodeId, NodeRecord, Timestamp, TunnelRange};
use postern_os::clock::Clock;
use postern_os::hash::fingerprint;
use postern_os::text::sanitize;
use postern_store::{Store, WriteTx};

use crate::base::coordination::Coordination;
use crate::base::error::{Error, Result};
use crate::base::presence::Presence;
use crate::shared::admission::AdmissionQueue;
use crate::shared::approval::approve;
use crate::shared::cloud_cache::CloudCache;
use crate::shared::fleet::Fleet;
use crate::shared::node_auth::{KeyProof, NodeAuth};

/// Enough to fill the next batch of look-ups at the cloud while the last batch is being stored.
pub const ENROLMENTS_AT_ONCE: usize = 400;
const PENDING_LIMIT: i64 = 10_000;

pub struct Enrolment {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub auth: Arc<NodeAuth>,
    pub cloud: Arc<CloudCache>,
    pub presence: Arc<Presence>,
    pub coordination: Arc<Coordination>,
    pub clock: Arc<dyn Clock>,
    pub tunnel_range: TunnelRange,
    pub queue: AdmissionQueue,
}

pub struct Challenge {
    pub nonce: Vec<u8>,
    /// The hub's clock, for the node to sign with. The node's own may be wrong.
    pub now: Timestamp,
    /// The host that the node must sign its cloud's proof for.
    pub proof_host: String,
}

/// Why a machine may join.
pub enum Evidence {
    Cloud(Proof),
    Token(String),
}

/// A machine that has shown that it holds a key, and nothing more yet.
struct Applicant {
    key: [u8; 32],
    address: IpAddr,
    hostname: Option<String>,
}

impl Enrolment {
    /// `region` is set by a machine that means to prove itself through its cloud.
    pub async fn challenge(
        &self,
        address: IpAddr,
        region: Option<(Provider, &str)>,
    ) -> Result<Challenge> {
        let nonce = self.auth.challenge(address)?;
        let mut proof_host = String::new();
        if let Some((provider, region)) = region {
            self.clusters_in(provider, region).await?;
            proof_host = self.cloud.clouds.get(provider)?.proof_host(region).await?;
        }
        Ok(Challenge {
            nonce,
            now: self.clock.now(),
            proof_host,
        })
    }

    /// It is safe to repeat with the same key.
    pub async fn enrol(
        &self,
        address: IpAddr,
        proof: KeyProof,
        evidence: Option<Evidence>,
        hostname: &str,
    ) -> Result<NodeId> {
        // Before the queue, in which the challenge could expire.
        let key = self.auth.check_key(&proof, address)?;
        let applicant = Applicant {
            key,
            address,
            hostname: sanitize(hostname),
        };
        let enrol = || async {
            if let Some(known) = self
                .store
                .read()
                .await?
                .node_with_enrolment_key(&key)
                .await?
            {
                return Ok(known.id);
            }
            match evidence {
                Some(Evidence::Cloud(signed)) => {
                    self.enrol_instance(applicant, &signed, &self.auth.binding(&proof))
                        .await
                }
                Some(Evidence::Token(token)) => self.enrol_by_token(applicant, &token).await,
                None => Err(Error::Invalid(
                    "the request has neither a cloud's proof nor a token".into(),
                )),
            }
        };
        self.queue.run(enrol).await
    }

    /// Stores a new node, approved if nothing speaks against that. `proof` says in words how it enrolled.
    async fn add_node(
        &self,
        mut tx: WriteTx,
        node: NodeRecord,
        pool: &Pool,
        applicant: Applicant,
        proof: &str,
    ) -> Result<NodeId> {
        let Applicant {
            key,
            address,
            hostname,
        } = applicant;
        let mut node = NodeRecord {
            enrolment_key: Some(key),
            address: Some(address),
            hostname,
            ..node
        };
        let detail = format!("{proof}, from {address}, with key {}", fingerprint(&key));
        tx.audit(
            &Actor::Node(Some(address)),
            AuditAction::Enrolled,
            &node.id,
            &detail,
        );

        let mut past = decide::Past {
            was_forgotten: tx.was_machine_forgotten(&node).await?,
            lost_its_key: node.generation > 1,
            ..Default::default()
        };
        if let Some(instance) = &node.instance {
            past.outages = tx.outages_since(instance.launched_at).await?;
            past.token_node = tx
                .token_node_at(instance.private_address)
                .await?
                .map(|other| match other.cluster == node.cluster {
                    true => other.name,
                    false => "of another cluster".into(),
                });
        }
        match decide::reason_to_wait(&node, pool, &past) {
            None => {
                let reason = format!("pool {} approves by itself", pool.name);
                approve(&mut tx, &mut node, self.tunnel_range, &Actor::Hub, reason).await?;
            }
            Some(_) if tx.count_pending_nodes(&node.cluster).await? >= PENDING_LIMIT => {
                let cluster = &node.cluster;
                return Err(Error::OverLimit(format!(
                    "cluster {cluster} is at the limit of 10,000 pending nodes"
                )));
            }
            Some(reason) => {
                let approving = Pool {
                    approval: Approval::Auto,
                    ..pool.clone()
                };
                node.progress.may_replace =
                    decide::reason_to_wait(&node, &approving, &past).is_none();
                node.reason = reason;
                tx.save_node(&node).await?;
            }
        }
        tx.commit().await?;
        tracing::info!(node = node.name, cluster = %node.cluster, state = %node.state, "enrolled: {}", node.reason);
        Ok(node.id)
    }
}
