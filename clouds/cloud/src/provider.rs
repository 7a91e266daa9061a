//! Which cloud, and where in it.

use serde::{Deserialize, Serialize};

use crate::GroupName;

/// What release 0.2.0 stored names no provider, and is on AWS.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    #[default]
    #[strum(to_string = "AWS")]
    Aws,
    #[strum(to_string = "GCP")]
    Gcp,
    Azure,
}

/// What differs between clouds, and takes no call to find out.
pub struct Facts {
    /// Its section of a cluster file, and its value of `--cloud` and of `POSTERN_PLATFORM`.
    pub key: &'static str,
    /// The key of a pool that names its scaling group.
    pub group_key: &'static str,
    /// These three are for messages.
    pub account_noun: &'static str,
    pub group_noun: &'static str,
    pub compute_service: &'static str,
    /// How much of a Spot notice a drain may take.
    pub spot_drain_seconds: i64,
    /// Where a node gets the time with no way out, if Talos's own choice would need one.
    pub time_source: Option<&'static str>,
    /// The `aud` of the OpenID Connect tokens that it trades for its own credentials.
    pub token_audience: &'static str,
    /// What the URL of a bucket starts with, before `://`.
    pub bucket_scheme: &'static str,
    /// How many parts of that URL name the bucket.
    pub bucket_name_parts: usize,
}

/// The part of a cloud that one cluster is in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub provider: Provider,
    /// An AWS account, a GCP project or an Azure subscription.
    pub account: String,
    pub region: String,
    /// Only Azure has these.
    pub resource_group: Option<String>,
    /// The identity that the hub takes on there. Without one the hub calls as itself.
    pub role: Option<String>,
    /// The groups that the cluster's instances are in.
    pub groups: Vec<GroupName>,
}

impl Provider {
    pub const ALL: [Self; 3] = [Self::Aws, Self::Gcp, Self::Azure];

    /// Whether two names are those of one group, in the same place.
    pub fn is_same_group(self, one: &str, other: &str) -> bool {
        one == other || (self == Self::Azure && one.eq_ignore_ascii_case(other))
    }

    pub const fn facts(self) -> &'static Facts {
        match self {
            Self::Aws => &Facts {
                key: "aws",
                group_key: "asg",
                account_noun: "account",
                group_noun: "Auto Scaling group",
                compute_service: "EC2",
                spot_drain_seconds: 90,
                time_source: None,
                token_audience: "sts.amazonaws.com",
                bucket_scheme: "s3",
                bucket_name_parts: 1,
            },
            Self::Gcp => &Facts {
                key: "gcp",
                group_key: "mig",
                account_noun: "project",
                group_noun: "managed instance group",
                compute_service: "Compute Engine",
                spot_drain_seconds: 20,
                // Talos would ask for this by a name that the gateway cannot resolve.
                time_source: Some("169.254.169.254"),
                token_audience: "sts.googleapis.com",
                bucket_scheme: "gs",
                bucket_name_parts: 1,
            },
            Self::Azure => &Facts {
                key: "azure",
                group_key: "vmss",
                account_noun: "subscription",
                group_noun: "scale set",
                compute_service: "Azure",
                spot_drain_seconds: 20,
                // The host's clock. `/dev/ptp0` may be the network card's.
                time_source: Some("/dev/ptp_hyperv"),
                token_audience: "api://AzureADTokenExchange",
                bucket_scheme: "az",
                bucket_name_parts: 2,
            },
        }
    }
}

impl std::str::FromStr for Provider {
    type Err = &'static str;

    fn from_str(key: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|it| it.facts().key == key)
            .ok_or("give aws, gcp or azure")
    }
}

impl Scope {
    /// Whether a group's name means the same group in both.
    pub fn is_same_place(&self, other: &Self) -> bool {
        self.provider == other.provider
            && self.account == other.account
            && self.region == other.region
            && self.resource_group == other.resource_group
    }
}

/// The second part of the ARNs of an AWS region.
pub fn aws_partition(region: &str) -> &'static str {
    let others = [
        ("cn-", "aws-cn"),
        ("us-gov-", "aws-us-gov"),
        ("eusc-", "aws-eusc"),
    ];
    others
        .into_iter()
        .find(|(start, _)| region.starts_with(start))
        .map_or("aws", |(_, partition)| partition)
}
