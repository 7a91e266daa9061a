//! Stock WireGuard clients as nodes of a `host` pool.

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use postern_cluster::{Role, check_name};
use postern_model::{Actor, AuditAction, ClusterName, NodeRecord, Permission, gateways_for_node};
use postern_policy::Mode;

use super::{NodeView, Nodes};
use crate::base::error::{Error, Result};
use crate::shared::approval::approve;
use crate::shared::attempt::Attempt;
use crate::shared::pick::pick_pool;

pub struct NewPeer {
    pub name: String,
    pub cluster: ClusterName,
    pub pool: String,
    pub public_key: Vec<u8>,
}

impl Nodes {
    /// Returns the node, and its file for wg-quick. Asked again for the same name and key, it changes nothing.
    pub async fn add_peer(&self, actor: &Actor, peer: NewPeer) -> Result<(NodeView, String)> {
        let attempt = Attempt::new(&self.store, actor, AuditAction::Approved, &peer.name)
            .asking_for([format!("as a peer of {}/{}", peer.cluster, peer.pool)]);
        let add = async {
            actor.require_in(Permission::ManageTokens, &peer.cluster)?;
            let NewPeer {
                name,
                cluster,
                pool,
                public_key,
            } = peer;
            check_name(&name).map_err(Error::Invalid)?;
            if name.starts_with("i-") {
                return Err(Error::Invalid(
                    "names that start with `i-` are kept for instances".into(),
                ));
            }
            let key = public_key
                .try_into()
                .map_err(|_| Error::Invalid("a WireGuard key has 32 bytes".into()))?;

            let mut tx = self.store.write().await?;
            let record = tx.cluster(&cluster).await?;
            let pool = pick_pool(&record.spec, &pool)?;
            if pool.role != Role::Host {
                return Err(Error::Conflict(format!(
                    "pool {} has role {}; a peer joins a `host` pool",
                    pool.name, pool.role
                )));
            }
            if record.spec.egress.mode == Mode::Bypass {
                return Err(Error::Conflict(format!(
                    "cluster {cluster} has `egress.mode: bypass`, and so no tunnel"
                )));
            }
            if record.spec.named_node(&name).is_some() {
                return Err(Error::Conflict(format!(
                    "the cluster file gives the name {name} to a Talos node"
                )));
            }
            let named = tx.node_named(&cluster, &name).await?;
            let node = match (named, tx.node_with_wireguard_key(&key).await?) {
                (Some(a), Some(b))
                    if a.id == b.id && a.pool == pool.name && a.state.is_admitted() =>
                {
                    a
                }
                (None, Some(other)) if other.cluster != cluster => {
                    return Err(Error::Conflict(
                        "a node of another cluster has this key".into(),
                    ));
                }
                (Some(NodeRecord { name: other, .. }), _)
                | (_, Some(NodeRecord { name: other, .. })) => {
                    let advice = format!("`postern nodes forget {other}` frees them");
                    return Err(Error::Conflict(format!(
                        "node {other} has this name or key; {advice}"
                    )));
                }
                (None, None) => {
                    let mut node = NodeRecord {
                        name,
                        wireguard_key: Some(key),
                        ..NodeRecord::new(&cluster, pool, tx.now())
                    };
                    let reason = format!("added as a peer by {}", actor.name());
                    approve(&mut tx, &mut node, self.tunnel_range, actor, reason).await?;
                    node
                }
            };
            let no_gateway = || {
                Error::Conflict("no gateway has connected yet, so a peer has none to call".into())
            };
            let gateway = *gateways_for_node(&tx.gateways().await?, &node)
                .first()
                .ok_or_else(no_gateway)?;
            tx.commit().await?;

            let wg_quick = format!(
                "[Interface]\n\
             # The private key never left its machine. Put it here:\n\
             # PrivateKey = ...\n\
             Address = {address}/32\n\
             DNS = {resolver}\n\
             MTU = 1420\n\
             \n\
             [Peer]\n\
             PublicKey = {gateway_key}\n\
             Endpoint = {endpoint}\n\
             AllowedIPs = 0.0.0.0/0\n\
             PersistentKeepalive = 25\n",
                address = node
                    .tunnel_address
                    .context("an admitted node has no tunnel address")?,
                resolver = self.tunnel_range.resolver(),
                gateway_key = BASE64_STANDARD.encode(gateway.public_key),
                endpoint = gateway.address,
            );
            Ok((self.view(actor, node.into(), None), wg_quick))
        };
        attempt.run(add).await
    }
}
