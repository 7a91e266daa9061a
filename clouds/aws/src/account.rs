//! One region of one account, with credentials that have been seen to work there.

use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_sdk_ec2::config::Credentials;
use aws_sdk_ec2::types::Filter;
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, failed, loader};

pub struct Account {
    pub id: String,
    pub region: String,
    pub(crate) config: SdkConfig,
    /// Set if a role was assumed.
    credentials: Option<Credentials>,
}

/// The second part of a region's ARNs.
pub fn partition(region: &str) -> &'static str {
    let others = [("cn-", "aws-cn"), ("us-gov-", "aws-us-gov"), ("eusc-", "aws-eusc")];
    others.into_iter().find(|(start, _)| region.starts_with(start)).map_or("aws", |(_, partition)| partition)
}

impl Account {
    /// That of the default credential chain.
    pub async fn of_caller(region: &str) -> Result<Self, Error> {
        let config = loader(region).retry_config(RetryConfig::standard().with_max_attempts(5)).load().await;
        let caller = aws_sdk_sts::Client::new(&config).get_caller_identity().send().await;
        let id = caller.map_err(failed("sts:GetCallerIdentity"))?.account.unwrap_or_default();
        Ok(Self { id, region: region.into(), config, credentials: None })
    }

    /// As a role, for an hour: by a web identity's `token`, or else from the default credential chain.
    pub async fn assume(
        id: &str,
        region: &str,
        role: &str,
        session: &str,
        token: Option<SecretString>,
    ) -> Result<Self, Error> {
        let arn = format!("arn:{}:iam::{id}:role/{role}", partition(region));
        let granted = match token {
            Some(token) => {
                let sts = aws_sdk_sts::Client::new(&loader(region).no_credentials().load().await);
                let call = sts.assume_role_with_web_identity().role_arn(&arn).role_session_name(session);
                let reply = call.web_identity_token(token.expose_secret()).send().await;
                reply.map_err(failed(&format!("sts:AssumeRoleWithWebIdentity of {arn}")))?.credentials
            }
            None => {
                let sts = aws_sdk_sts::Client::new(&loader(region).load().await);
                let reply = sts.assume_role().role_arn(&arn).role_session_name(session).send().await;
                reply.map_err(failed(&format!("sts:AssumeRole of {arn}")))?.credentials
            }
        };
        let granted = granted.ok_or_else(|| Error::Unavailable(format!("STS gave no credentials for {arn}")))?;
        let credentials = Credentials::new(
            granted.access_key_id,
            granted.secret_access_key,
            Some(granted.session_token),
            None,
            "role",
        );
        let config = loader(region).credentials_provider(credentials.clone()).load().await;
        Ok(Self { id: id.into(), region: region.into(), config, credentials: Some(credentials) })
    }

    /// What makes another program act as the role that was assumed. Without one, it finds credentials as this did.
    pub fn role_environment(&self) -> Option<[(&'static str, SecretString); 3]> {
        let credentials = self.credentials.as_ref()?;
        Some([
            ("AWS_ACCESS_KEY_ID", credentials.access_key_id().into()),
            ("AWS_SECRET_ACCESS_KEY", credentials.secret_access_key().into()),
            ("AWS_SESSION_TOKEN", credentials.session_token()?.into()),
        ])
    }

    pub async fn zones(&self) -> Result<Vec<String>, Error> {
        let reply =
            self.ec2().describe_availability_zones().send().await.map_err(failed("ec2:DescribeAvailabilityZones"))?;
        Ok(reply.availability_zones.into_iter().flatten().filter_map(|zone| zone.zone_name).collect())
    }

    /// The ranges of the VPCs that are peered to this one.
    pub async fn peers_of(&self, vpc_id: &str) -> Result<Vec<String>, Error> {
        let call = self.ec2().describe_vpc_peering_connections().filters(filter("status-code", "active"));
        let all = call
            .into_paginator()
            .items()
            .send()
            .try_collect()
            .await
            .map_err(failed("ec2:DescribeVpcPeeringConnections"))?;
        let is_live = |peering: &aws_sdk_ec2::types::VpcPeeringConnection| {
            peering.accepter_vpc_info().and_then(|vpc| vpc.vpc_id()) == Some(vpc_id)
                && peering.status().and_then(|status| status.code()).is_some_and(|code| code.as_str() == "active")
        };
        Ok(all.into_iter().filter(is_live).filter_map(|peering| peering.requester_vpc_info?.cidr_block).collect())
    }

    /// `None` while it has no value.
    pub async fn secret(&self, arn: &str) -> Result<Option<SecretString>, Error> {
        match aws_sdk_secretsmanager::Client::new(&self.config).get_secret_value().secret_id(arn).send().await {
            Ok(secret) => Ok(secret.secret_string.map(Into::into)),
            Err(cause) if cause.as_service_error().is_some_and(|it| it.is_resource_not_found_exception()) => Ok(None),
            Err(cause) => Err(failed("secretsmanager:GetSecretValue")(cause)),
        }
    }

    pub(crate) fn ec2(&self) -> aws_sdk_ec2::Client {
        aws_sdk_ec2::Client::new(&self.config)
    }
}

pub(crate) fn filter(name: &str, value: &str) -> Filter {
    Filter::builder().name(name).values(value).build()
}
