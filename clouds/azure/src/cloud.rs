//! Azure as a [`Cloud`].

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use postern_cloud::{
    Account, Bucket, Cloud, Error, Fate, Group, GroupName, Instance, InstanceId, InstanceRecord,
    Proof, ProvenInstance, Result, Scope, TokenIssuer, async_trait,
};
use postern_os::clock::{Timestamp, now};
use postern_proto::enrolment::azure_nonce;
use postern_rest::{Cache, Client, Patience};

use crate::container::Container;
use crate::credentials::{Credentials, MANAGEMENT};
use crate::scale_sets::{self, Machine, ScaleSet};
use crate::{ResourceGroup, Verifier};

const LISTINGS_KEPT: Duration = Duration::from_secs(3);
/// A set may be read 12 times a minute, by all its users together. It is read sooner while its list disagrees with it.
const SETS_KEPT: Duration = Duration::from_secs(30);
const DOUBTED_SETS_KEPT: Duration = Duration::from_secs(10);

/// A refill that is still wanted is tried again well within this.
const REFUSALS_SHOWN: Duration = Duration::from_secs(60);

/// Makes no call until it is asked something.
#[derive(Default)]
pub struct Azure {
    verifier: Verifier,
    issuer: OnceLock<Arc<dyn TokenIssuer>>,
    /// By the subscription, and the identity that calls it.
    clients: Mutex<HashMap<Key, Arc<Client>>>,
    /// These two are by the set's id, and the identity that asked.
    sets: Cache<Key, Option<Arc<ScaleSet>>>,
    listings: Cache<Key, Arc<Vec<Machine>>>,
    /// Why the last refill of each set was refused, if it was.
    refusals: Mutex<HashMap<String, (Instant, String)>>,
}

type Key = (String, Option<String>);
type Listing = (Arc<ScaleSet>, Arc<Vec<Machine>>);

impl Azure {
    pub fn new(verifier: Verifier) -> Self {
        Self {
            verifier,
            ..Self::default()
        }
    }

    fn credentials(&self, scope: &Scope) -> Credentials {
        match &scope.role {
            Some(identity) => Credentials::Federated(identity.clone(), self.issuer.get().cloned()),
            None => Credentials::Ambient,
        }
    }

    fn client(&self, scope: &Scope) -> Arc<Client> {
        let new = || Arc::new(self.credentials(scope).client(MANAGEMENT, Patience::Brief));
        self.clients
            .lock()
            .entry((scope.account.clone(), scope.role.clone()))
            .or_insert_with(new)
            .clone()
    }

    /// `None` if there is no such set.
    async fn listing(&self, scope: &Scope, name: &str) -> Result<Option<Listing>> {
        let client = self.client(scope);
        let id = scale_sets::id(scope, name);
        let key = (id.clone(), scope.role.clone());
        let read = async |life: Duration| {
            let fetch = async { Ok(scale_sets::read(&client, &id).await?.map(Arc::new)) };
            self.sets
                .get(
                    key.clone(),
                    |set| {
                        if set.is_some() {
                            life
                        } else {
                            DOUBTED_SETS_KEPT
                        }
                    },
                    fetch,
                )
                .await
        };
        let Some(mut set) = read(SETS_KEPT).await? else {
            return Ok(None);
        };
        set.check(name, &scope.region)?;
        let fetch = async { Ok(Arc::new(scale_sets::machines(&client, &id).await?)) };
        let machines = self
            .listings
            .get(key.clone(), |_| LISTINGS_KEPT, fetch)
            .await?;
        if scale_sets::count(&machines) != set.capacity() {
            set = read(DOUBTED_SETS_KEPT).await?.unwrap_or(set);
        }
        Ok(Some((set, machines)))
    }

    async fn group(&self, scope: &Scope, name: &GroupName) -> Result<Option<Group>> {
        let Some((set, machines)) = self.listing(scope, name).await? else {
            return Ok(None);
        };
        let mut group = set.group(name, &machines);
        let refusal = self
            .refusals
            .lock()
            .get(&scale_sets::id(scope, name))
            .cloned();
        let refusal = refusal
            .filter(|(at, _)| at.elapsed() < REFUSALS_SHOWN)
            .map(|(_, why)| why);
        group.launch_failure = group.launch_failure.or(refusal);
        Ok(Some(group))
    }

    /// The machine as it is now, and its resource id. `None` if it has been deleted.
    async fn find(
        &self,
        scope: &Scope,
        instance: &InstanceRecord,
    ) -> Result<Option<(Machine, String)>> {
        let id = instance
            .provider_id()
            .trim_start_matches("azure://")
            .to_owned();
        Ok(scale_sets::machine(&self.client(scope), &id, &instance.id)
            .await?
            .map(|machine| (machine, id)))
    }

    fn forget(&self, scope: &Scope, set: &str) {
        let key = (scale_sets::id(scope, set), scope.role.clone());
        self.sets.forget(&key);
        self.listings.forget(&key);
    }
}

#[async_trait]
impl Cloud for Azure {
    async fn verify(&self, proof: &Proof, binding: &str) -> Result<ProvenInstance> {
        match proof {
            Proof::Signed { document, .. } => {
                self.verifier
                    .verify(document, &azure_nonce(binding), Timestamp(now()))
                    .await
            }
            Proof::Aws(_) => Err(Error::Refused("that is no proof of Azure's".into())),
        }
    }

    async fn instance(&self, scope: &Scope, id: &InstanceId) -> Result<Option<Instance>> {
        for name in &scope.groups {
            let Some((_, machines)) = self.listing(scope, name).await? else {
                continue;
            };
            if let Some(machine) = machines
                .iter()
                .find(|machine| machine.vm_id().as_ref() == Some(id))
            {
                return machine.describe(&self.client(scope), scope, name).await;
            }
        }
        Ok(None)
    }

    async fn groups(&self, scope: &Scope) -> Result<Vec<Group>> {
        let groups = try_join_all(scope.groups.iter().map(|name| self.group(scope, name))).await?;
        Ok(groups.into_iter().flatten().collect())
    }

    async fn fate(&self, scope: &Scope, instance: &InstanceRecord) -> Result<Fate> {
        let listing = self.listing(scope, &instance.group).await?;
        let is_listed = listing.is_some_and(|(_, machines)| {
            machines
                .iter()
                .any(|it| it.vm_id().as_ref() == Some(&instance.id))
        });
        let exists = is_listed || self.find(scope, instance).await?.is_some();
        Ok(if exists { Fate::Exists } else { Fate::Missing })
    }

    /// It never reimages: the machine would keep its id, and be refused for its new key.
    async fn remove(&self, scope: &Scope, instance: &InstanceRecord, _shrink: bool) -> Result<()> {
        // The call takes a number, which may be another machine's by now.
        if let Some((machine, id)) = self.find(scope, instance).await?
            && machine.vm_id().is_some()
            && !machine.stage().is_terminating()
        {
            scale_sets::delete(&self.client(scope), &id).await?;
            self.forget(scope, &instance.group);
        }
        Ok(())
    }

    async fn refill(&self, scope: &Scope, group: &GroupName, size: usize) -> Result<()> {
        self.forget(scope, group);
        let Some((set, machines)) = self.listing(scope, group).await? else {
            return Ok(());
        };
        let id = scale_sets::id(scope, group);
        let outcome = set.raise(&self.client(scope), &id, &machines, size).await;
        self.forget(scope, group);
        match &outcome {
            Ok(()) => self.refusals.lock().remove(&id),
            Err(refusal) => self
                .refusals
                .lock()
                .insert(id, (Instant::now(), refusal.message.clone())),
        };
        Ok(outcome?)
    }

    fn use_issuer(&self, issuer: Arc<dyn TokenIssuer>) {
        let _ = self.issuer.set(issuer);
    }

    /// Azure has no roles to take on, so OpenTofu runs as the hub does.
    async fn assume(&self, scope: &Scope, _role: &str, _session: &str) -> Result<Box<dyn Account>> {
        let name = scope.resource_group.as_deref().unwrap_or_default();
        Ok(Box::new(
            ResourceGroup::new(&scope.account, name, &scope.region, self.credentials(scope))
                .await?,
        ))
    }

    async fn bucket(&self, name: &str) -> Result<Box<dyn Bucket>> {
        let (account, container) = name.split_once('/').unwrap_or((name, ""));
        Ok(Box::new(Container::new(
            &Credentials::Ambient,
            account,
            container,
        )?))
    }
}
