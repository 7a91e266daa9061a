//! Which cloud, and where in it.

use crate::GroupName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Provider {
    #[strum(to_string = "AWS")]
    Aws,
}

/// The part of a cloud that one cluster is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub provider: Provider,
    pub account: String,
    pub region: String,
    /// The name of a role in that account, which the hub assumes. Without one the hub calls as itself.
    pub role: Option<String>,
    /// The groups that the cluster's instances are in.
    pub groups: Vec<GroupName>,
}

impl Provider {
    /// The name of the service that runs its instances, for messages.
    pub fn compute_service(self) -> &'static str {
        match self {
            Self::Aws => "EC2",
        }
    }

    /// What it calls a scaling group, for messages.
    pub fn group_noun(self) -> &'static str {
        match self {
            Self::Aws => "Auto Scaling group",
        }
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
