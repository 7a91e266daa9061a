//! Listing the hubs, and forgetting one.

use postern_proto::v1;

use crate::Core;
use crate::error::{Error, Result};
use crate::infra;
use crate::store::{Actor, HubRecord};

impl Core {
    pub async fn list_hubs(&self) -> Result<Vec<v1::Hub>> {
        if self.store.database().is_none() {
            return Ok(vec![v1::Hub { running: true, ..self.view_hub(self.hubs.own().clone(), true) }]);
        }
        let mut tx = self.store.read().await?;
        let leader = tx.leader().await?;
        Ok(tx.hubs().await?.into_iter().map(|hub| self.view_hub(hub.clone(), Some(hub) == leader)).collect())
    }

    pub async fn remove_hub(&self, actor: &Actor, wanted: &str) -> Result<v1::Hub> {
        let names = |hub: &HubRecord| [hub.address.to_string(), hub.address.ip().to_string()];
        let mut tx = self.store.write().await?;
        let mut found = if self.store.database().is_some() { tx.hubs().await? } else { self.hubs.all() };
        found.retain(|hub| names(hub).iter().any(|name| name == wanted));
        let hub = match <[_; 1]>::try_from(found) {
            Ok([hub]) => hub,
            Err(none) if none.is_empty() => {
                return Err(Error::NotFound(format!("there is no hub {wanted:?}; `postern hubs list` shows them")));
            }
            Err(_) => return Err(Error::Conflict(format!("several hubs are at {wanted}; add the port"))),
        };
        if !tx.delete_hub(hub.address).await? {
            return Err(Error::Conflict(format!("the hub at {} is running; stop it first", hub.address)));
        }
        if let [first, others @ ..] = &tx.nodes_with_no_hub().await?[..] {
            return Err(Error::Conflict(format!(
                "{first} and {} more may know of no other hub; start one at {} until `postern health` shows the rollout \
                 done, or replace them",
                others.len(),
                hub.address
            )));
        }
        infra::note_interrupted(&mut tx, |ran_at| ran_at == Some(hub.address)).await?;
        tx.audit(actor, "hub removed", &hub.address.to_string(), "").await?;
        tx.commit().await.map(|()| self.view_hub(hub, false))
    }

    fn view_hub(&self, hub: HubRecord, leader: bool) -> v1::Hub {
        let own = self.hubs.own().address;
        let other = Some(hub.address).filter(|address| *address != own);
        let trouble = other.filter(|_| hub.term.is_some()).and_then(|hub| self.hubs.trouble_with(hub));
        v1::Hub {
            address: hub.address.to_string(),
            operator_address: hub.operator_address,
            version: hub.version,
            running: hub.term.is_some(),
            leader,
            agents: self.presence.agents.count(other) as u32,
            gateways: self.presence.gateways.count(other) as u32,
            problem: trouble.map(|why| format!("{own} does not hear from it: {why}")),
        }
    }
}
