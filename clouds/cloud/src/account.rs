//! What OpenTofu and backups need of a cloud: credentials and object storage.

use std::io::{Read, Write};

use postern_os::clock::Timestamp;
use secrecy::SecretString;
use serde_json::Value;

use crate::{Finding, GroupName, Needs, Network, Result, async_trait};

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

    /// Postern's own bucket in the region. It is made if need be: private, encrypted, and keeping what is overwritten.
    async fn state_bucket(&self) -> Result<Box<dyn Bucket>>;
}

/// An account as one of its administrators has it, who makes edges and images there.
#[async_trait]
pub trait Admin: Account {
    fn id(&self) -> &str;

    /// The networks that Postern has made in the region.
    async fn networks(&self) -> Result<Vec<Network>>;

    /// The ranges of the networks that are peered to this one.
    async fn peers_of(&self, network: &str) -> Result<Vec<String>>;

    /// Fails with the form of a secret's name, unless `name` has that form.
    fn check_secret_name(&self, name: &str) -> std::result::Result<(), String>;

    /// `None` while the secret has no value.
    async fn secret(&self, name: &str) -> Result<Option<SecretString>>;

    /// Makes what must outlive an edge, and adds to the edge module's `variables` what only this cloud needs.
    async fn prepare_edge(&self, variables: &mut Value, is_new: bool) -> Result<()>;

    /// What a change of an edge, whose network is `network`, would take away from its clusters.
    async fn check_edge_change(
        &self,
        _variables: &Value,
        _network: &str,
    ) -> Result<Option<Finding>> {
        Ok(None)
    }

    /// For each of an edge's groups that cannot launch, its name and the cause. Where an edge has plain instances, it
    /// is OpenTofu that fails.
    async fn launch_failures(&self, _groups: &[GroupName]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Makes an image of a disk, and returns the image's id. A second call goes on where the first ended.
    async fn import(&self, disk: Disk<'_>) -> Result<String>;
}

/// A Talos disk on its way to being an image.
pub struct Disk<'a> {
    /// The image's name, which follows from the contents.
    pub name: &'a str,
    pub is_arm: bool,
    /// In the form that the cloud takes. They are read only if they must be uploaded.
    pub contents: &'a mut (dyn Read + Send),
    /// Only Azure must know it beforehand.
    pub length: Option<u64>,
    /// Is told each step.
    pub progress: &'a (dyn Fn(&str) + Sync),
}

/// Changes to a child process's environment.
pub struct Environment {
    /// Whether an inherited variable of this name must go, since it could give the child another identity.
    pub removes: fn(&str) -> bool,
    pub sets: Vec<(&'static str, SecretString)>,
}

#[async_trait]
pub trait Bucket: Send + Sync {
    /// Such as `s3://NAME`.
    fn url(&self) -> String;

    /// The `backend` block, as JSON, with which OpenTofu keeps a state here. The state's `key` ends in `.tfstate`.
    fn backend(&self, key: &str) -> Value;

    /// When the state at `key` was locked, or last written under its lock. `None` if it is not locked.
    async fn locked_at(&self, key: &str) -> Result<Option<Timestamp>>;

    async fn unlock(&self, key: &str) -> Result<()>;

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
