//! What an enrolled node may have: its assignment at any time, and its config until it has used its credential.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use postern_cluster::{NodeConfigInputs, Role};
use postern_policy::Mode;
use postern_proto::v1::identity::Kind;
use postern_proto::v1::{Assignment, Hello, Identity, TunnelSettings};
use postern_talos::config::Instance;
use secrecy::{ExposeSecret, SecretString};

use super::claim;
use super::papers::Paper;
use crate::error::{Error, Result};
use crate::reconcile::Goal;
use crate::store::{Actor, ClusterRecord, NodeRecord, Setup, State, Tx};
use crate::{Core, blocking};

/// How a caller showed that it is a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shown {
    EnrolmentKey,
    Credential,
}

impl Core {
    /// Takes an agent's hello. The first use of a credential makes the node configured.
    pub async fn greet(&self, hello: Hello, address: IpAddr) -> Result<(NodeRecord, Shown)> {
        let (seen, shown) = self.authenticate(hello.identity, &hello.voucher, address).await?;
        let wireguard_key = hello.wireguard_public_key[..].try_into();
        let wireguard_key: [u8; 32] =
            wireguard_key.map_err(|_| Error::Invalid("a WireGuard key has 32 bytes".into()))?;

        let mut tx = self.store.write().await?;
        let mut node = current(&mut tx, &seen, shown).await?;
        if tx.node_with_wireguard_key(&wireguard_key).await?.is_some_and(|other| other.id != node.id) {
            return Err(Error::Denied(format!("node {} offered another node's WireGuard key", node.name)));
        }
        let becomes_configured = shown == Shown::Credential && node.state == State::Approved;
        if becomes_configured {
            if node.progress.setup.is_none() {
                // It got its config after the backup that this hub was restored from.
                super::papers::assume_configured(&*tx.cluster(&node.cluster).await?, &mut node);
            }
            (node.state, node.reason) = (State::Configured, "it has applied its config".into());
            tx.audit(&Actor::new("node", address), "configured", &node.id, "its credential was first used").await?;
            tracing::info!(node = node.name, cluster = node.cluster, "configured");
        }
        let said = (Some(wireguard_key), claim(&hello.agent_version));
        let is_cut_off = matches!(node.state, State::Rejected | State::Revoked | State::Gone);
        if becomes_configured || (!is_cut_off && said != (node.wireguard_key, node.agent_version.clone())) {
            if node.wireguard_key.is_some_and(|old| old != wireguard_key) {
                tx.audit(&Actor::new("node", address), "tunnel key changed", &node.id, "as at each boot of Talos")
                    .await?;
            }
            (node.wireguard_key, node.agent_version) = said;
            tx.save_node(&node).await?;
            tx.commit().await?;
        }
        Ok((seen, shown))
    }

    pub async fn assignment(&self, seen: &NodeRecord, shown: Shown) -> Result<Assignment> {
        let mut tx = self.store.read().await?;
        let node = current(&mut tx, seen, shown).await?;
        let cluster = tx.cluster(&node.cluster).await?;

        let mut tunnel = None;
        if let Some(address) =
            node.tunnel_address.filter(|_| node.state.is_admitted() && cluster.spec.egress.mode != Mode::Bypass)
        {
            tunnel = Some(TunnelSettings {
                address: address.to_string(),
                resolver: self.resolver().to_string(),
                direct: cluster.spec.direct_ranges(node.role).iter().map(ToString::to_string).collect(),
                gateways: crate::ops::gateways_for(&mut tx, &node).await?,
            });
        }
        let voucher = (node.role == Role::Host && node.state.is_admitted()).then(|| self.issue(Paper::Voucher, &node));
        let awaits_config = node.state == State::Approved && node.role != Role::Host && why_no_config(&node).is_none();
        let is_held_back = node.role != Role::Host && !node.state.is_admitted();
        Ok(Assignment {
            direct: if is_held_back { cluster.spec.direct_setting() } else { String::new() },
            node_id: node.id,
            name: node.name,
            cluster: node.cluster,
            state: node.state.to_string(),
            reason: node.reason,
            tunnel,
            voucher: voucher.transpose()?.map(|voucher| voucher.expose_secret().into()).unwrap_or_default(),
            config_revision: if awaits_config { cluster.revision.clone() } else { String::new() },
        })
    }

    pub async fn machine_config(&self, identity: Option<Identity>, address: IpAddr) -> Result<SecretString> {
        let (seen, shown) = self.authenticate(identity, "", address).await?;
        let denied = |why: &str| Error::Denied(format!("node {} gets no config: {why}", seen.name));
        if shown == Shown::Credential {
            return Err(denied("a node's credential brings back its tunnel, and never a config"));
        }
        let approved = async |tx: &mut Tx| match current(tx, &seen, shown).await? {
            node if node.state == State::Approved => why_no_config(&node).map_or(Ok(node), |why| Err(denied(why))),
            node => Err(denied(&format!("it is {} ({})", node.state, node.reason))),
        };
        let mut tx = self.store.read().await?;
        let mut node = approved(&mut tx).await?;
        let (cluster, control_planes) = (tx.cluster(&node.cluster).await?, tx.control_planes(&node.cluster).await?);
        drop(tx);
        let setup = Goal::new(&cluster, &control_planes).map(|goal| goal.setup_of(&node));
        node.progress.setup.clone_from(&setup);
        let config = self.render(node, cluster).await?.map_err(|why| denied(&why))?;

        // Asked again, since rendering is too slow to hold the store for.
        let mut tx = self.store.write().await?;
        let mut node = approved(&mut tx).await?;
        // Talos may have taken an earlier one. If it has, the rollout will mend that.
        let is_in_doubt = node.progress.setup.is_some() && node.progress.setup != setup;
        node.progress.setup =
            setup.map(|setup| if is_in_doubt { Setup { inputs: String::new(), ..setup } } else { setup });
        tx.save_node_progress(&node).await?;
        tx.audit(&Actor::new("node", address), "config released", &node.id, &format!("to {address}")).await?;
        tx.commit().await.map(|()| config)
    }

    /// The config for the node's setup, or why there is none.
    pub async fn render(&self, node: NodeRecord, cluster: Arc<ClusterRecord>) -> Result<Result<SecretString, String>> {
        let pool = cluster.spec.pool(&node.pool).filter(|pool| pool.role != Role::Host).cloned();
        let Some((pool, shape)) = pool.zip(cluster.shape) else { return Ok(Err("it is in a host pool".into())) };
        let (credential, secrets) = (self.issue(Paper::Credential, &node)?, self.secrets_of(&cluster)?);
        let hub = if cluster.hubs.is_empty() { self.hub_address() } else { self.address_of(&cluster.hubs) };
        let resolver = self.resolver();
        blocking(move || {
            let instance = node.instance.as_ref().map(|i| Instance { id: &i.id, region: &i.region, zone: &i.zone });
            let node = NodeConfigInputs {
                name: &node.name,
                credential: &credential,
                instance,
                kubelet: node.progress.setup.as_ref().map(|setup| &setup.kubelet),
                secrets: &secrets,
                shape,
                hub: &hub,
                resolver,
            };
            cluster.spec.machine_config(&pool, &node)
        })
        .await
    }

    async fn authenticate(
        &self,
        identity: Option<Identity>,
        voucher: &str,
        address: IpAddr,
    ) -> Result<(NodeRecord, Shown)> {
        let (node, shown) = match identity.and_then(|identity| identity.kind) {
            None => return Err(Error::Unknown("the caller gave no identity".into())),
            Some(Kind::Key(proof)) => {
                let key = self.check_key(&proof, address)?;
                let mut node = self.store.read().await?.node_with_enrolment_key(&key).await?;
                if let Some(claims) =
                    self.claims_of(Paper::Voucher, voucher).filter(|it| it.key == Some(hex::encode(key)))
                    && node.as_ref().is_none_or(|node| node.state == State::Pending && node.id == claims.id)
                {
                    node = self.take_back(claims, address).await?.or(node);
                }
                (node.ok_or_else(|| Error::NotFound("this key has not enrolled".into()))?, Shown::EnrolmentKey)
            }
            Some(Kind::Credential(credential)) => {
                self.attempts.count(address, Instant::now())?;
                let unknown = || {
                    Error::Unknown("the credential is no node's; if the node was forgotten, reset the machine".into())
                };
                let claims = self.claims_of(Paper::Credential, &credential).ok_or_else(unknown)?;
                let known = self.store.read().await?.node(&claims.id).await?;
                let node =
                    match known.filter(|node| node.generation == claims.generation && node.state != State::Pending) {
                        None => self.take_back(claims, address).await?,
                        known => known,
                    };
                (node.ok_or_else(unknown)?, Shown::Credential)
            }
        };
        match node.address.filter(|own| node.instance.is_some() && *own != address) {
            Some(own) => Err(Error::Denied(format!("node {} may call only from {own}, where it enrolled", node.name))),
            None => Ok((node, shown)),
        }
    }
}

/// For a node that is approved.
fn why_no_config(NodeRecord { role, progress, .. }: &NodeRecord) -> Option<&'static str> {
    match progress.departure {
        Some(_) => Some("it is leaving"),
        None => (*role == Role::ControlPlane && !progress.may_join).then_some("etcd cannot take it yet"),
    }
}

/// The node as it is now, if what it showed is still good.
async fn current(tx: &mut Tx, seen: &NodeRecord, shown: Shown) -> Result<NodeRecord> {
    let node = tx.node(&seen.id).await?.filter(|node| node.generation == seen.generation);
    let node = node.ok_or_else(|| Error::NotFound("the hub has forgotten this node".into()))?;
    if node.state == State::Configured && shown == Shown::EnrolmentKey {
        return Err(Error::Denied(format!("node {} is configured, so its enrolment key is no longer good", node.name)));
    }
    Ok(node)
}
