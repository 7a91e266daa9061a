//! All that Postern asks of AWS. [`Aws`] is what the hub calls. An [`Account`] is for OpenTofu, the edge and images.
//!
//! The SDK finds credentials and speaks to S3, and no type of it leaves this crate. `client` calls the other services.

mod account;
mod admin;
mod bucket;
mod checks;
mod client;
mod cloud;
mod ec2;
mod endpoint;
mod groups;
mod import;
mod login;
mod sts;
mod transport;
mod xml;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use account::Account;
use aws_config::sts::AssumeRoleProvider;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, ConfigLoader, Region};
use aws_sdk_s3::error::ProvideErrorMetadata;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
pub use bucket::{Bucket, Object};

use postern_cloud::{Error, Scope, TokenIssuer, aws_partition};
use tokio::sync::Mutex;

/// Short enough that an agent hears why before its own call ends.
const TIMEOUT: Duration = Duration::from_secs(8);

/// From the start of a request to that of its answer. It has room for the upload of one part of an object.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// Makes no call until it is asked something.
#[derive(Default)]
pub struct Aws {
    known: Mutex<HashMap<Access, Arc<Clients>>>,
    issuer: OnceLock<Arc<dyn TokenIssuer>>,
}

/// Where calls go, and as whom.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Access {
    region: String,
    /// The ARN of a role to assume. Without it, the default credential chain's identity is used as it is.
    role: Option<String>,
}

impl Access {
    fn to(scope: &Scope) -> Self {
        let arn = |role| {
            format!(
                "arn:{}:iam::{}:role/{role}",
                aws_partition(&scope.region),
                scope.account
            )
        };
        Self {
            region: scope.region.clone(),
            role: scope.role.as_ref().map(arn),
        }
    }

    fn as_the_hub(region: &str) -> Self {
        Self {
            region: region.into(),
            role: None,
        }
    }
}

struct Clients {
    sts: sts::Sts,
    ec2: ec2::Ec2,
    groups: groups::Groups,
}

impl Aws {
    async fn clients(&self, access: &Access) -> Result<Arc<Clients>, Error> {
        let mut known = self.known.lock().await;
        if let Some(clients) = known.get(access) {
            return Ok(clients.clone());
        }
        let loader = || {
            loader(&access.region)
                .timeout_config(TimeoutConfig::builder().operation_timeout(TIMEOUT).build())
        };
        let mut config = loader().load().await;
        if let Some(role) = &access.role {
            let role = AssumeRoleProvider::builder(role)
                .session_name("postern-hub")
                .configure(&config)
                .build()
                .await;
            config = loader().credentials_provider(role).load().await;
        }
        let client = client::Client::new(&config)?;
        let clients = Arc::new(Clients {
            sts: sts::Sts::new(&config)?,
            ec2: ec2::Ec2::new(client.clone()),
            groups: groups::Groups(client),
        });
        known.insert(access.clone(), clients.clone());
        Ok(clients)
    }
}

fn loader(region: &str) -> ConfigLoader {
    let client = aws_smithy_http_client::Builder::new()
        .tls_provider(Provider::Rustls(CryptoMode::Ring))
        .build_https();
    let limits = TimeoutConfig::builder()
        .read_timeout(LONGEST_SILENCE)
        .build();
    aws_config::defaults(BehaviorVersion::latest())
        .region(Region::new(region.to_owned()))
        .http_client(client)
        .timeout_config(limits)
}

/// Says which call failed, in AWS's words where it had any.
fn failed<E: ProvideErrorMetadata + std::error::Error>(call: &str) -> impl FnOnce(E) -> Error {
    move |cause| {
        let words: Vec<&str> = cause.code().into_iter().chain(cause.message()).collect();
        Error::Unavailable(format!(
            "{call} failed: {}",
            if words.is_empty() {
                root_cause(&cause)
            } else {
                words.join(": ")
            }
        ))
    }
}

/// The innermost cause, which is the one that says something.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
