//! How an instance shows which instance it is.

use secrecy::SecretString;

use crate::{InstanceId, Provider};

pub enum Proof {
    Aws(AwsProof),
    /// An identity token, or an attested document. Its cloud has signed it.
    Signed {
        provider: Provider,
        region: String,
        document: String,
    },
}

/// The parts of a signed `sts:GetCallerIdentity` that the hub cannot make for itself.
pub struct AwsProof {
    pub region: String,
    pub date: String,
    pub access_key_id: String,
    pub session_token: SecretString,
    pub signature: String,
}

/// What a valid proof shows, and no more.
#[derive(Clone, Debug, PartialEq)]
pub struct ProvenInstance {
    pub account: String,
    pub id: InstanceId,
}

impl Proof {
    pub fn provider(&self) -> Provider {
        match self {
            Self::Aws(_) => Provider::Aws,
            Self::Signed { provider, .. } => *provider,
        }
    }

    /// The region that the instance claims to be in.
    pub fn region(&self) -> &str {
        match self {
            Self::Aws(AwsProof { region, .. }) | Self::Signed { region, .. } => region,
        }
    }
}
