//! All that Postern asks of AWS: who signed a proof and what EC2 knows of that instance, and its group; and as an [`Account`], what
//! OpenTofu and images need.
//!
//! The SDK is slow to compile, and no type of it leaves this crate.

mod account;
mod bucket;
mod ec2;
mod groups;
mod import;
mod sts;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use account::{Account, partition};
use aws_config::sts::AssumeRoleProvider;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, ConfigLoader, Region};
use aws_sdk_ec2::error::ProvideErrorMetadata;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
pub use bucket::{Bucket, Object};
pub use ec2::Instance;
pub use groups::{Group, Groups, Hook, Stage, Verdict};
pub use import::Import;
use postern_proto::v1::AwsProof;
pub use sts::Signer;
use tokio::sync::Mutex;

/// Short enough that an agent hears why before its own call ends.
const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// What was given is no good, and never will be.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

/// Makes no call until it is asked something.
#[derive(Default)]
pub struct Aws {
    known: Mutex<HashMap<Access, Arc<Clients>>>,
}

/// Where calls go, and as whom.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub region: String,
    /// The ARN of one to assume. Without it, the default credential chain's identity is used as it is.
    pub role: Option<String>,
}

struct Clients {
    sts: sts::Sts,
    ec2: ec2::Ec2,
    groups: Groups,
}

impl Aws {
    /// The host that a node must sign its proof for.
    pub async fn sts_host(&self, region: &str) -> Result<String, Error> {
        Ok(self.clients(&Access { region: region.into(), role: None }).await?.sts.host.clone())
    }

    /// The instance that signed `proof` over `binding`. It may be anyone's: check the account.
    pub async fn identify(&self, proof: &AwsProof, binding: &str) -> Result<Signer, Error> {
        self.clients(&Access { region: proof.region.clone(), role: None }).await?.sts.identify(proof, binding).await
    }

    /// `None` may only mean that EC2 does not show it yet. Calls that come together share one request.
    pub async fn describe(&self, access: &Access, instance_id: &str) -> Result<Option<Instance>, Error> {
        self.clients(access).await?.ec2.describe(instance_id).await
    }

    pub async fn groups(&self, access: &Access) -> Result<Groups, Error> {
        Ok(self.clients(access).await?.groups.clone())
    }

    async fn clients(&self, access: &Access) -> Result<Arc<Clients>, Error> {
        let mut known = self.known.lock().await;
        if let Some(clients) = known.get(access) {
            return Ok(clients.clone());
        }
        let loader =
            || loader(&access.region).timeout_config(TimeoutConfig::builder().operation_timeout(TIMEOUT).build());
        let mut config = loader().load().await;
        if let Some(role) = &access.role {
            let role = AssumeRoleProvider::builder(role).session_name("postern-hub").configure(&config).build().await;
            config = loader().credentials_provider(role).load().await;
        }
        let endpoint = std::env::var("AWS_ENDPOINT_URL_STS").ok().or(config.endpoint_url().map(str::to_owned));
        let sts = sts::Sts::new(&access.region, endpoint)?;
        let clients = Arc::new(Clients { sts, ec2: ec2::Ec2::new(&config), groups: Groups::new(&config) });
        known.insert(access.clone(), clients.clone());
        Ok(clients)
    }
}

fn loader(region: &str) -> ConfigLoader {
    let client = aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring)).build_https();
    aws_config::defaults(BehaviorVersion::latest()).region(Region::new(region.to_owned())).http_client(client)
}

/// Says which call failed, in AWS's words where it had any.
fn failed<E: ProvideErrorMetadata + std::error::Error>(call: &str) -> impl FnOnce(E) -> Error {
    move |cause| {
        let words: Vec<&str> = cause.code().into_iter().chain(cause.message()).collect();
        Error::Unavailable(format!(
            "{call} failed: {}",
            if words.is_empty() { root_cause(&cause) } else { words.join(": ") }
        ))
    }
}

/// The innermost cause, which is the one that says something.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
