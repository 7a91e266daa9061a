//! What Postern needs of any cloud, as plain types and traits. Each cloud's crate implements [`Cloud`].

mod account;
mod checks;
mod group;
mod instance;
mod proof;
mod provider;

use std::collections::HashMap;
use std::sync::Arc;

pub use account::{Account, Admin, Bucket, Disk, Environment};
pub use async_trait::async_trait;
pub use checks::{Finding, Findings, GroupNeeds, Needs, Network, Verdict, check_ranges, heed};
pub use group::{Group, GroupName, Hook, HookVerdict, LifecycleHooks, Stage};
pub use instance::{Fate, Instance, InstanceId, InstanceRecord, Power};
pub use proof::{AwsProof, Proof, ProvenInstance};
pub use provider::{Facts, Provider, Scope, aws_partition};
use secrecy::SecretString;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The request is no good, and to repeat it will not help.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

#[async_trait]
pub trait Cloud: Send + Sync {
    /// The host that an instance in `region` must sign its proof for. Empty if this cloud's proofs name none.
    async fn proof_host(&self, _region: &str) -> Result<String> {
        Ok(String::new())
    }

    /// The instance that made `proof` over `binding`. It may be any customer's, so the caller checks the account.
    async fn verify(&self, proof: &Proof, binding: &str) -> Result<ProvenInstance>;

    /// `None` may only mean that the cloud does not show the instance yet. A cloud need look only in the scope's groups.
    /// Calls made together may share a request.
    async fn instance(&self, scope: &Scope, id: &InstanceId) -> Result<Option<Instance>>;

    /// Each of the scope's groups that exists, or an error: never only some of them.
    async fn groups(&self, scope: &Scope) -> Result<Vec<Group>>;

    /// To be missing from a listing is not enough for [`Fate::Ended`].
    async fn fate(&self, scope: &Scope, instance: &InstanceRecord) -> Result<Fate>;

    /// Deletes an instance. It is safe to repeat, also once a namesake has taken its place.
    ///
    /// Unless its group is to `shrink`, or [shrinks on loss](Group::shrinks_on_loss), the group launches another.
    async fn remove(&self, scope: &Scope, instance: &InstanceRecord, shrink: bool) -> Result<()>;

    /// Has a group launch what it lacks of `size` instances. It never shrinks the group, and is safe to repeat.
    async fn refill(&self, scope: &Scope, group: &GroupName, size: usize) -> Result<()>;

    /// `None` for a cloud whose groups do not wait for anyone.
    fn hooks(&self) -> Option<&dyn LifecycleHooks> {
        None
    }

    /// Lets the cloud's clients show the hub's own tokens, where they would otherwise need a stored key.
    fn use_issuer(&self, issuer: Arc<dyn TokenIssuer>);

    /// Takes on `role` for an hour, for OpenTofu.
    async fn assume(&self, scope: &Scope, role: &str, session: &str) -> Result<Box<dyn Account>>;

    /// A bucket of the hub's own account.
    async fn bucket(&self, name: &str) -> Result<Box<dyn Bucket>>;
}

/// The hub as an OpenID Connect issuer.
#[async_trait]
pub trait TokenIssuer: Send + Sync {
    async fn token(&self, audience: &str, seconds: i64) -> Result<SecretString>;
}

/// The clouds that a hub can call.
#[derive(Clone, Default)]
pub struct Clouds(HashMap<Provider, Arc<dyn Cloud>>);

impl Clouds {
    pub fn with(mut self, provider: Provider, cloud: Arc<dyn Cloud>) -> Self {
        self.0.insert(provider, cloud);
        self
    }

    pub fn use_issuer(&self, issuer: Arc<dyn TokenIssuer>) {
        self.0
            .values()
            .for_each(|cloud| cloud.use_issuer(issuer.clone()));
    }

    pub fn get(&self, provider: Provider) -> Result<&dyn Cloud> {
        let missing = || Error::Refused(format!("this hub was built without {provider}"));
        self.0.get(&provider).map(Arc::as_ref).ok_or_else(missing)
    }
}
