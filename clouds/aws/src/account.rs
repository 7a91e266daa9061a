//! One region of one account, with credentials that have been seen to work there.

use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_credential_types::Credentials;
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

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
}

impl Account {
    /// The account of the default credential chain.
    pub async fn of_caller(region: &str) -> Result<Self, Error> {
        let config = loader(region)
            .retry_config(RetryConfig::standard().with_max_attempts(5))
            .load()
            .await;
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
        let call = Query::new(Service::Ec2, "DescribeAvailabilityZones");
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
