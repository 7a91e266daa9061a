//! Lists the hubs, and forgets one that has stopped for good.

use std::sync::Arc;

use postern_model::{Actor, AuditAction, HubRecord, Permission};
use postern_store::Store;

use crate::base::error::{Error, Result};
use crate::base::hub_directory::HubDirectory;
use crate::base::presence::Presence;
use crate::shared::attempt::Attempt;

pub struct Hubs {
    pub store: Store,
    pub directory: Arc<HubDirectory>,
    pub presence: Arc<Presence>,
}

pub struct HubView {
    pub record: HubRecord,
    pub is_running: bool,
    pub leads: bool,
    /// How many are connected to it.
    pub agents: usize,
    pub gateways: usize,
    pub problem: Option<String>,
}

impl Hubs {
    pub async fn list(&self, actor: &Actor) -> Result<Vec<HubView>> {
        actor.require(Permission::Read)?;
        if self.store.database().is_none() {
            return Ok(vec![HubView {
                is_running: true,
                ..self.view(self.directory.own.clone(), true)
            }]);
        }
        let mut tx = self.store.read().await?;
        let leader = tx.leader().await?;
        Ok(tx
            .hubs()
            .await?
            .into_iter()
            .map(|hub| self.view(hub.clone(), Some(hub) == leader))
            .collect())
    }

    /// `wanted` is the hub's address, with or without its port.
    pub async fn remove(&self, actor: &Actor, wanted: &str) -> Result<HubView> {
        let remove = async {
            actor.require(Permission::ManageHubs)?;
            let mut tx = self.store.write().await?;
            let mut found = if self.store.database().is_some() {
                tx.hubs().await?
            } else {
                self.directory.all()
            };
            found.retain(|hub| {
                hub.address.to_string() == wanted || hub.address.ip().to_string() == wanted
            });
            let hub = match &found[..] {
                [hub] => hub.clone(),
                [] => {
                    return Err(Error::NotFound(format!(
                        "there is no hub {wanted:?}; `postern hubs list` shows them"
                    )));
                }
                _ => {
                    return Err(Error::Conflict(format!(
                        "several hubs are at {wanted}; add the port"
                    )));
                }
            };
            let address = hub.address;
            if !tx.delete_hub(address).await? {
                return Err(Error::Conflict(format!(
                    "the hub at {address} is running; stop it first"
                )));
            }
            if let [first, others @ ..] = &tx.nodes_with_no_hub().await?[..] {
                return Err(Error::Conflict(format!(
                    "{first} and {} more may know of no other hub; start one at {address} until `postern health` shows the \
                 rollout done, or replace them",
                    others.len(),
                )));
            }
            tx.interrupt_runs(|ran_at| ran_at == Some(address)).await?;
            tx.audit(actor, AuditAction::HubRemoved, &address.to_string(), "");
            tx.commit().await?;
            Ok(self.view(hub, false))
        };
        Attempt::new(&self.store, actor, AuditAction::HubRemoved, wanted)
            .run(remove)
            .await
    }

    fn view(&self, record: HubRecord, leads: bool) -> HubView {
        let own = self.directory.own.address;
        let other = Some(record.address).filter(|address| *address != own);
        let is_running = record.lease.is_some();
        let trouble = other
            .filter(|_| is_running)
            .and_then(|hub| self.directory.trouble_with(hub));
        HubView {
            record,
            is_running,
            leads,
            agents: self.presence.agents.count(other),
            gateways: self.presence.gateways.count(other),
            problem: trouble.map(|why| format!("{own} does not hear from it: {why}")),
        }
    }
}
