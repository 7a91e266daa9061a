//! Lets gateways in, lists them, and drains or removes one.

mod alerts;
mod pods;
mod session;
mod updates;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
pub use pods::PodUpdate;
use postern_model::{
    Actor, Alert, AuditAction, GatewayId, GatewayRecord, Permission, Timestamp, TokenPurpose,
    TunnelRange,
};
use postern_os::clock::Clock;
use postern_os::hash::sha256_hex;
use postern_os::random::new_id;
use postern_proto::token::Kind;
use postern_store::{FlowStore, GatewayRun, Store};
pub use session::{FromGateway, GatewayHello, SelfReport};
pub use updates::{ClusterPolicy, GatewayUpdate, Peer, Sibling};

use crate::base::error::{Error, Result};
use crate::base::presence::{GatewayStatus, Presence};
use crate::shared::attempt::Attempt;
use crate::shared::fleet::Fleet;
use crate::shared::join_tokens::use_token;
use crate::shared::node_auth::NodeAuth;
use crate::shared::pick::pick;
use crate::shared::placements::Placements;

pub struct Gateways {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub flows: Arc<FlowStore>,
    pub auth: Arc<NodeAuth>,
    pub presence: Arc<Presence>,
    pub placements: Arc<Placements>,
    pub clock: Arc<dyn Clock>,
    pub tunnel_range: TunnelRange,
    /// Until then gateways keep the peers that they have, which may be more than a restored store knows.
    pub served_from: Timestamp,
    /// By gateway, how many flow records this hub was sent and could not store.
    pub lost_records: Mutex<HashMap<GatewayId, u64>>,
    /// The alerts about denied registries that have been raised, so that a flood of denials writes nothing.
    pub raised_alerts: Mutex<HashSet<Alert>>,
    pub sightings: Mutex<alerts::Sightings>,
}

pub struct GatewayView {
    pub record: GatewayRecord,
    /// Unset if the gateway is not connected.
    pub status: Option<Arc<GatewayStatus>>,
}

impl Gateways {
    /// Trades a join token for the right to use a credential that the gateway made. It is safe to repeat.
    pub async fn register(
        &self,
        address: IpAddr,
        token: &str,
        credential: &str,
    ) -> Result<GatewayId> {
        self.auth.count_attempt(address)?;
        if Kind::of(credential) != Some(Kind::Gateway) {
            return Err(Error::Invalid("that is not a gateway's credential".into()));
        }
        let credential_hash = sha256_hex(credential);
        let mut tx = self.store.write().await?;
        if let Some(known) = tx.gateway_with_credential(&credential_hash).await? {
            return Ok(known.id);
        }
        let token = use_token(&mut tx, token).await?;
        if token.purpose != TokenPurpose::Gateway {
            return Err(Error::Denied(format!(
                "join token {} is for a node, not a gateway",
                token.id
            )));
        }
        let gateway = GatewayRecord {
            id: new_id().into(),
            credential_hash,
            created_at: tx.now(),
            ..Default::default()
        };
        tx.save_gateway(&gateway).await?;
        let detail = format!("by join token {}", token.id);
        tx.audit(
            &Actor::Gateway(address),
            AuditAction::GatewayRegistered,
            &gateway.id,
            &detail,
        );
        tx.commit().await?;
        Ok(gateway.id)
    }

    /// Oldest first.
    pub async fn list(&self, actor: &Actor) -> Result<Vec<GatewayView>> {
        actor.require(Permission::Read)?;
        Ok(self
            .fleet
            .read()
            .await?
            .gateways()
            .iter()
            .map(|gateway| self.view(gateway.clone()))
            .collect())
    }

    /// Makes nodes prefer every other gateway, or with `undo`, stops that.
    pub async fn drain(&self, actor: &Actor, wanted: &str, undo: bool) -> Result<GatewayView> {
        let action = if undo {
            AuditAction::GatewayBackInUse
        } else {
            AuditAction::GatewayDrained
        };
        let drain = async {
            actor.require(Permission::ManageGateways)?;
            let mut tx = self.store.write().await?;
            let all = tx.gateways().await?;
            let mut gateway = pick_gateway(&all, wanted)?;
            if gateway.drained_at.is_some() != undo {
                return Ok(self.view(gateway));
            }
            let can_take_over = |other: &GatewayRecord| {
                let is_ready = self
                    .presence
                    .gateways
                    .get(&other.id)
                    .is_some_and(|status| status.is_ready);
                other.id != gateway.id && other.drained_at.is_none() && is_ready
            };
            if !undo && !all.iter().any(can_take_over) {
                return Err(Error::Conflict(
                    "no other gateway is connected and well, so its nodes could not move".into(),
                ));
            }
            gateway.drained_at = (!undo).then(|| tx.now());
            tx.save_gateway(&gateway).await?;
            tx.audit(actor, action, &gateway.id, "");
            tx.commit().await?;
            Ok(self.view(gateway))
        };
        Attempt::new(&self.store, actor, action, wanted)
            .run(drain)
            .await
    }

    pub async fn remove(&self, actor: &Actor, wanted: &str) -> Result<GatewayView> {
        let remove = async {
            actor.require(Permission::ManageGateways)?;
            let mut tx = self.store.write().await?;
            let gateway = pick_gateway(&tx.gateways().await?, wanted)?;
            tx.delete_gateway(&gateway.id).await?;
            tx.resolve(&alerts::gateway_lost(&gateway.id)).await?;
            tx.audit(actor, AuditAction::GatewayRemoved, &gateway.id, "");
            tx.commit().await?;
            // No run has this name.
            self.close_flows_outside(&GatewayRun {
                gateway: gateway.id.clone(),
                run: "removed".into(),
            })
            .await;
            Ok(self.view(gateway))
        };
        Attempt::new(&self.store, actor, AuditAction::GatewayRemoved, wanted)
            .run(remove)
            .await
    }

    async fn close_flows_outside(&self, run: &GatewayRun) {
        if let Err(cause) = self.flows.close_all_but(run).await {
            tracing::error!(
                "cannot close the flow records that gateway {} left open: {cause}",
                run.gateway
            );
        }
    }

    fn view(&self, record: GatewayRecord) -> GatewayView {
        GatewayView {
            status: self.presence.gateways.get(&record.id),
            record,
        }
    }
}

fn pick_gateway(gateways: &[GatewayRecord], wanted: &str) -> Result<GatewayRecord> {
    pick(gateways.iter(), "gateway", wanted, |gateway| [&gateway.id]).cloned()
}
