//! Stock WireGuard clients as nodes of a `host` pool.

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_cluster::{Role, check_name};
use postern_policy::Mode;
use postern_proto::v1::{AddPeerReply, AddPeerRequest};

use super::{gateways_for, pool_of};
use crate::Core;
use crate::error::{Error, Result};
use crate::store::{Actor, NodeRecord};

impl Core {
    /// Asked again for the same name and key, it changes nothing and gives the file again.
    pub async fn add_peer(&self, actor: &Actor, request: AddPeerRequest) -> Result<AddPeerReply> {
        let AddPeerRequest { name, cluster, pool, public_key } = request;
        check_name(&name).map_err(Error::Invalid)?;
        if name.starts_with("i-") {
            return Err(Error::Invalid("names that start with `i-` are kept for instances".into()));
        }
        let key: [u8; 32] =
            public_key[..].try_into().map_err(|_| Error::Invalid("a WireGuard key has 32 bytes".into()))?;

        let mut tx = self.store.write().await?;
        let record = tx.cluster(&cluster).await?;
        let pool = pool_of(&record.spec, &pool)?;
        if pool.role != Role::Host {
            return Err(Error::Conflict(format!(
                "pool {} has role {}; a peer joins a `host` pool",
                pool.name, pool.role
            )));
        }
        if record.spec.egress.mode == Mode::Bypass {
            return Err(Error::Conflict(format!("cluster {cluster} has `egress.mode: bypass`, and so no tunnel")));
        }
        if record.spec.named_node(&name).is_some() {
            return Err(Error::Conflict(format!("the cluster file gives the name {name} to a Talos node")));
        }
        let named = tx.node_named(&cluster, &name).await?;
        let node = match (named, tx.node_with_wireguard_key(&key).await?) {
            (Some(a), Some(b)) if a.id == b.id && a.pool == pool.name && a.state.is_admitted() => a,
            (Some(other), _) | (_, Some(other)) => {
                let other = other.name;
                return Err(Error::Conflict(format!(
                    "node {other} has this name or key; `postern nodes forget {other}` frees them"
                )));
            }
            (None, None) => {
                let mut node = NodeRecord { name, wireguard_key: Some(key), ..NodeRecord::new(&cluster, pool) };
                self.approve(&mut tx, &mut node, actor, format!("added as a peer by {}", actor.name)).await?;
                node
            }
        };
        let gateway = gateways_for(&mut tx, &node).await?.into_iter().next();
        let gateway = gateway
            .ok_or_else(|| Error::Conflict("no gateway has connected yet, so a peer has none to call".into()))?;
        tx.commit().await?;

        let node = self.view(actor, node);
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
            address = node.tunnel_address(),
            resolver = self.resolver(),
            gateway_key = BASE64_STANDARD.encode(gateway.public_key),
            endpoint = gateway.endpoint,
        );
        Ok(AddPeerReply { node: Some(node), wg_quick })
    }
}
