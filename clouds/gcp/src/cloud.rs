//! GCP as a [`Cloud`].

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use postern_cloud::{
    Account, Cloud, Error, Fate, Group, GroupName, Instance, InstanceId, InstanceRecord, Proof,
    ProvenInstance, Result, Scope, TokenIssuer, async_trait,
};
use postern_rest::{Cache, Client, Patience};

use crate::Project;
use crate::bucket::Bucket;
use crate::credentials::{Credentials, impersonate};
use crate::groups::{self, Listing, describe};
use crate::identity_token::Verifier;

/// A project's quota is some 1,500 reads a minute, for all its users.
const LISTINGS_KEPT: Duration = Duration::from_secs(3);
const BETWEEN_DOUBTS: Duration = Duration::from_millis(200);

/// Makes no call until it is asked something.
#[derive(Default)]
pub struct Gcp {
    verifier: Verifier,
    issuer: OnceLock<Arc<dyn TokenIssuer>>,
    clients: Mutex<HashMap<Access, Arc<Client>>>,
    /// By the identity that asked, and the group's path.
    listings: Cache<(Option<String>, String), Option<Arc<Listing>>>,
    /// When an instance that its group lists was last read all the same.
    doubted_at: Mutex<Option<Instant>>,
}

/// A project, whose quotas are its own, and the identity that calls it.
type Access = (String, Option<String>);

impl Gcp {
    fn client(&self, scope: &Scope) -> Arc<Client> {
        let new = || {
            let credentials = match &scope.role {
                Some(provider) => {
                    Credentials::Federated(provider.clone(), self.issuer.get().cloned())
                }
                None => Credentials::Ambient,
            };
            Arc::new(Client::new(credentials, Patience::Brief))
        };
        self.clients
            .lock()
            .entry((scope.account.clone(), scope.role.clone()))
            .or_insert_with(new)
            .clone()
    }

    async fn listing(
        &self,
        scope: &Scope,
        group: &str,
        max_age: Duration,
    ) -> Result<Option<Arc<Listing>>> {
        let path = groups::path(&scope.account, &scope.region, group);
        let fetch = async {
            Ok(Listing::fetch(&self.client(scope), &path)
                .await?
                .map(Arc::new))
        };
        self.listings
            .get((scope.role.clone(), path.clone()), |_| max_age, fetch)
            .await
    }

    fn may_doubt(&self) -> bool {
        let mut doubted_at = self.doubted_at.lock();
        doubted_at.take_if(|at| at.elapsed() >= BETWEEN_DOUBTS);
        let may = doubted_at.is_none();
        doubted_at.get_or_insert_with(Instant::now);
        may
    }

    /// Google does not promise that an instance which is made anew gets another id.
    async fn look_up(&self, scope: &Scope, instance: &InstanceRecord) -> Result<Fate> {
        let found = describe(
            &self.client(scope),
            &instance.account,
            &instance.zone,
            &instance.id,
        )
        .await?;
        Ok(match found.map(|found| found.first_launched_at) {
            None => Fate::Missing,
            Some(Some(at)) if at != instance.launched_at => Fate::Ended,
            Some(_) => Fate::Exists,
        })
    }
}

#[async_trait]
impl Cloud for Gcp {
    async fn verify(&self, proof: &Proof, binding: &str) -> Result<ProvenInstance> {
        match proof {
            Proof::Signed { document, .. } => self.verifier.verify(document, binding).await,
            Proof::Aws(_) => Err(Error::Refused("that is no proof of GCP's".into())),
        }
    }

    async fn instance(&self, scope: &Scope, id: &InstanceId) -> Result<Option<Instance>> {
        for group in &scope.groups {
            let listing = self.listing(scope, group, LISTINGS_KEPT).await?;
            if let Some(member) = listing.as_ref().and_then(|listing| listing.member(id)) {
                let found =
                    describe(&self.client(scope), &scope.account, member.zone(), id).await?;
                return Ok(found.map(|found| member.complete(found, group)));
            }
        }
        Ok(None)
    }

    async fn groups(&self, scope: &Scope) -> Result<Vec<Group>> {
        let listings = try_join_all(
            scope
                .groups
                .iter()
                .map(|group| self.listing(scope, group, LISTINGS_KEPT)),
        )
        .await?;
        Ok(listings
            .iter()
            .flatten()
            .map(|listing| listing.group())
            .collect())
    }

    async fn fate(&self, scope: &Scope, instance: &InstanceRecord) -> Result<Fate> {
        let listing = self.listing(scope, &instance.group, LISTINGS_KEPT).await?;
        let is_listed = listing.is_some_and(|listing| listing.member(&instance.id).is_some());
        // A thousand silent agents must not use up the quota.
        if is_listed && !self.may_doubt() {
            return Ok(Fate::Exists);
        }
        Ok(match self.look_up(scope, instance).await? {
            Fate::Missing if is_listed => Fate::Exists,
            fate => fate,
        })
    }

    async fn remove(&self, scope: &Scope, instance: &InstanceRecord, shrink: bool) -> Result<()> {
        // The call takes a name, which may be a namesake's by now.
        let listing = self.listing(scope, &instance.group, Duration::ZERO).await?;
        if self.look_up(scope, instance).await? != Fate::Exists {
            return Ok(());
        }
        match listing
            .as_ref()
            .and_then(|listing| Some((listing, listing.member(&instance.id)?)))
        {
            Some((listing, member)) => listing.remove(&self.client(scope), member, shrink).await,
            None => Err(Error::Unavailable(format!(
                "the group {} does not list instance {}; if it was abandoned, delete it yourself",
                instance.group, instance.id
            ))),
        }
    }

    async fn refill(&self, scope: &Scope, group: &GroupName, size: usize) -> Result<()> {
        match self.listing(scope, group, Duration::ZERO).await? {
            Some(listing) => listing.refill(&self.client(scope), size).await,
            None => Ok(()),
        }
    }

    fn use_issuer(&self, issuer: Arc<dyn TokenIssuer>) {
        let _ = self.issuer.set(issuer);
    }

    async fn assume(&self, scope: &Scope, role: &str, _: &str) -> Result<Box<dyn Account>> {
        let email = format!("{role}@{}.iam.gserviceaccount.com", scope.account);
        let token = impersonate(&self.client(scope), &email).await?;
        Ok(Box::new(Project::new(
            &scope.account,
            &scope.region,
            token.secret.clone(),
            token,
        )))
    }

    async fn bucket(&self, name: &str) -> Result<Box<dyn postern_cloud::Bucket>> {
        let client = Client::new(Credentials::Ambient, Patience::Persistent);
        Ok(Box::new(Bucket {
            name: name.into(),
            client: client.into(),
        }))
    }
}
