//! What OpenTofu and backups need of a cloud: credentials and object storage.

use std::io::{Read, Write};

use postern_os::clock::Timestamp;
use secrecy::SecretString;

use crate::{Finding, Needs, Result, async_trait};

/// One region of one account, with credentials that have been seen to work there.
#[async_trait]
pub trait Account: Send + Sync {
    /// What makes another program act in this account with these credentials.
    fn environment(&self) -> Environment;

    async fn zones(&self) -> Result<Vec<String>>;

    /// What would stop this from being made, and what would not.
    async fn check(&self, needs: &Needs) -> Vec<Finding>;

    /// The ways out of a network that OpenTofu does not see, since no resource of its module holds them.
    async fn unmanaged_exits(&self, network: &str) -> Result<Vec<String>>;

    /// Postern's own bucket in the region. It is made if need be: private, encrypted and versioned.
    async fn state_bucket(&self) -> Result<Box<dyn Bucket>>;
}

/// Changes to a child process's environment.
pub struct Environment {
    /// Whether an inherited variable of this name must go, since it could give the child another identity.
    pub removes: fn(&str) -> bool,
    pub sets: Vec<(&'static str, SecretString)>,
}

#[async_trait]
pub trait Bucket: Send + Sync {
    fn name(&self) -> &str;

    /// The key and the size of each object whose key starts with `prefix`.
    async fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>>;

    /// `None` if there is no such object.
    async fn written_at(&self, key: &str) -> Result<Option<Timestamp>>;

    /// Returns whether there is such an object.
    async fn read(&self, key: &str, into: &mut (dyn Write + Send)) -> Result<bool>;

    /// The object appears whole or not at all.
    async fn write(&self, key: &str, source: &mut (dyn Read + Send)) -> Result<()>;

    /// A bucket with versions keeps the object as an earlier version.
    async fn delete(&self, key: &str) -> Result<()>;

    /// Deletes the object's latest version for good.
    async fn purge(&self, key: &str) -> Result<()>;
}
