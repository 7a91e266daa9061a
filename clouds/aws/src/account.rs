//! One region of one account, with credentials that have been seen to work there.

use crate::groups::Groups;
use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_credential_types::Credentials;
use postern_cloud::GroupName;
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use std::path::PathBuf;

use crate::client::{Client, Query};
use crate::endpoint::Service;
use crate::xml::Xml;
use crate::{Error, aws_partition, failed, loader};

pub struct Account {
    pub id: String,
    pub region: String,
    pub(crate) config: SdkConfig,
    pub(crate) client: Client,
    /// Set if a role was assumed.
    credentials: Option<Credentials>,
    /// Set if the credentials come from the AWS CLI, to a config file that says so.
    pub(crate) cli_profile: Option<PathBuf>,
}

impl Account {
    /// The account of the default credential chain.
    pub async fn of_caller(region: &str) -> Result<Self, Error> {
        let config = loader(region)
            .retry_config(RetryConfig::standard().with_max_attempts(5))
            .load()
            .await;
        Self::with(config, region).await
    }

    pub(crate) async fn with(config: SdkConfig, region: &str) -> Result<Self, Error> {
        let caller = aws_sdk_sts::Client::new(&config)
            .get_caller_identity()
            .send()
            .await;
        let id = caller
            .map_err(failed("sts:GetCallerIdentity"))?
            .account
            .unwrap_or_default();
        Ok(Self {
            id,
            region: region.into(),
            client: Client::new(&config)?,
            config,
            credentials: None,
            cli_profile: None,
        })
    }

    /// Assumes a role for an hour: by a web identity's `token`, or else from the default credential chain.
    pub async fn assume(
        id: &str,
        region: &str,
        role: &str,
        session: &str,
        token: Option<SecretString>,
    ) -> Result<Self, Error> {
        let arn = format!("arn:{}:iam::{id}:role/{role}", aws_partition(region));
        let granted = match token {
            Some(token) => {
                let sts = aws_sdk_sts::Client::new(&loader(region).no_credentials().load().await);
                let call = sts
                    .assume_role_with_web_identity()
                    .role_arn(&arn)
                    .role_session_name(session);
                let reply = call.web_identity_token(token.expose_secret()).send().await;
                reply
                    .map_err(failed(&format!("sts:AssumeRoleWithWebIdentity of {arn}")))?
                    .credentials
            }
            None => {
                let sts = aws_sdk_sts::Client::new(&loader(region).load().await);
                let reply = sts
                    .assume_role()
                    .role_arn(&arn)
                    .role_session_name(session)
                    .send()
                    .await;
                reply
                    .map_err(failed(&format!("sts:AssumeRole of {arn}")))?
                    .credentials
            }
        };
        let granted = granted
            .ok_or_else(|| Error::Unavailable(format!("STS gave no credentials for {arn}")))?;
        let credentials = Credentials::new(
            granted.access_key_id,
            granted.secret_access_key,
            Some(granted.session_token),
            None,
            "role",
        );
        let config = loader(region)
            .credentials_provider(credentials.clone())
            .load()
            .await;
        Ok(Self {
            id: id.into(),
            region: region.into(),
            client: Client::new(&config)?,
            config,
            credentials: Some(credentials),
            cli_profile: None,
        })
    }

    /// The variables that make another program act as the role that was assumed, if one was.
    pub(crate) fn role_environment(&self) -> Option<[(&'static str, SecretString); 3]> {
        let credentials = self.credentials.as_ref()?;
        Some([
            ("AWS_ACCESS_KEY_ID", credentials.access_key_id().into()),
            (
                "AWS_SECRET_ACCESS_KEY",
                credentials.secret_access_key().into(),
            ),
            ("AWS_SESSION_TOKEN", credentials.session_token()?.into()),
        ])
    }

    pub async fn zones(&self) -> Result<Vec<String>, Error> {
        let call = Query::new(Service::Ec2, "DescribeAvailabilityZones")
            .filter("zone-type", ["availability-zone"]);
        let names = |page: Xml<'_>| {
            page.items("availabilityZoneInfo")
                .filter_map(|it| it.parse("zoneName"))
                .collect()
        };
        Ok(self.client.list(&call, names).await?)
    }

    /// The ranges of the VPCs that are peered to this one.
    pub async fn peers_of(&self, vpc_id: &str) -> Result<Vec<String>, Error> {
        let call = Query::new(Service::Ec2, "DescribeVpcPeeringConnections")
            .filter("status-code", ["active"]);
        let is_live = |peering: &Xml<'_>| {
            peering.text("accepterVpcInfo/vpcId") == Some(vpc_id)
                && peering.text("status/code") == Some("active")
        };
        let ranges = |page: Xml<'_>| {
            let live = page.items("vpcPeeringConnectionSet").filter(is_live);
            live.filter_map(|peering| peering.parse("requesterVpcInfo/cidrBlock"))
                .collect()
        };
        Ok(self.client.list(&call, ranges).await?)
    }

    /// The endpoints in a VPC. Each leads to a service outside it.
    pub(crate) async fn endpoints_in(&self, vpc_id: &str) -> Result<Vec<String>, Error> {
        let call = Query::new(Service::Ec2, "DescribeVpcEndpoints").filter("vpc-id", [vpc_id]);
        let describe = |found: Xml<'_>| {
            found
                .text("state")
                .filter(|state| !state.eq_ignore_ascii_case("deleted"))?;
            Some(format!(
                "VPC endpoint {} to {}",
                found.text("vpcEndpointId")?,
                found.text("serviceName")?
            ))
        };
        let read = |page: Xml<'_>| page.items("vpcEndpointSet").filter_map(describe).collect();
        Ok(self.client.list(&call, read).await?)
    }

    pub async fn has_role(&self, name: &str) -> Result<bool, Error> {
        let call = Query::new(Service::Iam, "GetRole").with("RoleName", name);
        match self.client.query(&call, |_| true).await {
            Err(error) if error.code == "NoSuchEntity" => Ok(false),
            outcome => Ok(outcome?),
        }
    }

    /// For each of these groups that cannot launch an instance, its name and the cause.
    pub async fn launch_failures(&self, groups: &[GroupName]) -> Result<Vec<String>, Error> {
        let groups = Groups(self.client.clone()).list(groups).await?;
        Ok(groups
            .into_iter()
            .filter_map(|it| Some(format!("{}: {}", it.name, it.launch_failure?)))
            .collect())
    }

    /// A value from Secrets Manager, or `None` while the secret has none.
    pub async fn secret(&self, arn: &str) -> Result<Option<SecretString>, Error> {
        match self
            .client
            .json(
                Service::SecretsManager,
                "GetSecretValue",
                &json!({"SecretId": arn}),
            )
            .await
        {
            Ok(secret) => Ok(secret["SecretString"].as_str().map(Into::into)),
            Err(error) if error.code == "ResourceNotFoundException" => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
