//! What Postern needs of any cloud, as plain types and traits. Each cloud's crate implements [`Cloud`].

mod account;
mod checks;
mod group;
mod instance;
mod proof;
mod provider;

use std::collections::HashMap;
use std::sync::Arc;

pub use account::{Account, Bucket, Environment};
pub use async_trait::async_trait;
pub use checks::{Finding, GroupNeeds, Needs, Verdict, heed};
pub use group::{Group, GroupName, Hook, HookVerdict, LifecycleHooks, Stage};
pub use instance::{Instance, InstanceId, Power};
pub use proof::{AwsProof, Proof, ProvenInstance};
pub use provider::{Provider, Scope, aws_partition};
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
    async fn proof_host(&self, region: &str) -> Result<String>;

    /// The instance that made `proof` over `binding`. It may be any customer's, so the caller checks the account.
    async fn verify(&self, proof: &Proof, binding: &str) -> Result<ProvenInstance>;

    /// `None` may only mean that the cloud does not show the instance yet. Calls made together may share a request.
    async fn instance(&self, scope: &Scope, id: &InstanceId) -> Result<Option<Instance>>;

    /// Each of the scope's groups that exists, or an error: never only some of them.
    async fn groups(&self, scope: &Scope) -> Result<Vec<Group>>;

    /// Deletes an instance. Unless its group is to `shrink`, the group launches another. It is safe to repeat.
    async fn remove(
        &self,
        scope: &Scope,
        group: &GroupName,
        id: &InstanceId,
        shrink: bool,
    ) -> Result<()>;

    /// `None` for a cloud whose groups do not wait for anyone.
    fn hooks(&self) -> Option<&dyn LifecycleHooks>;

    /// Takes on `role` for an hour: by an OpenID Connect `token` if there is one, or else by the hub's own identity.
    async fn assume(
        &self,
        scope: &Scope,
        role: &str,
        session: &str,
        token: Option<SecretString>,
    ) -> Result<Box<dyn Account>>;

    /// A bucket of the hub's own account.
    async fn bucket(&self, name: &str) -> Result<Box<dyn Bucket>>;
}

/// The clouds that a hub can call.
#[derive(Clone, Default)]
pub struct Clouds(HashMap<Provider, Arc<dyn Cloud>>);

impl Clouds {
    pub fn with(mut self, provider: Provider, cloud: Arc<dyn Cloud>) -> Self {
        self.0.insert(provider, cloud);
        self
    }

    pub fn get(&self, provider: Provider) -> Result<&dyn Cloud> {
        let missing = || Error::Refused(format!("this hub was built without {provider}"));
        self.0.get(&provider).map(Arc::as_ref).ok_or_else(missing)
    }
}
