//! The flags that name a region of a cloud's account, and the credentials for it.

use clap::Args;
use postern_azure::ResourceGroup;
use postern_cloud::{Admin, Provider};
use postern_gcp::Project;

use super::label;
use crate::failure::{Failure, Outcome};
use crate::files;

#[derive(Args)]
pub struct Place {
    /// The cloud: aws, gcp or azure. Credentials are those of its own CLI: aws, gcloud or az [default: aws, or the one in an image's name]
    #[arg(long, env = "POSTERN_CLOUD")]
    pub cloud: Option<Provider>,
    /// The region [default on AWS: AWS_REGION]
    #[arg(long, value_parser = label)]
    pub region: Option<String>,
    /// The GCP project, the Azure subscription or the AWS account [default: the one that the cloud's CLI is set to]
    #[arg(long, value_name = "ID", value_parser = account)]
    pub account: Option<String>,
}

impl Place {
    pub fn provider(&self) -> Provider {
        self.cloud.unwrap_or_default()
    }

    pub fn region_if_known(&self) -> Option<String> {
        let usual = std::env::var("AWS_REGION")
            .ok()
            .filter(|_| self.provider() == Provider::Aws);
        self.region
            .clone()
            .or(usual.filter(|region| label(region).is_ok()))
    }

    pub fn region(&self) -> Outcome<String> {
        self.region_if_known().ok_or(Failure::Invalid(format!(
            "pass --region with a region of {}",
            self.provider()
        )))
    }

    pub async fn open(&self) -> Outcome<Box<dyn Admin>> {
        let account = open(
            self.provider(),
            self.account.as_deref(),
            &self.region()?,
            None,
        )
        .await?;
        match &self.account {
            Some(wanted) if wanted.replace('-', "") != account.id().replace('-', "") => {
                Err(Failure::Failed(format!(
                    "the credentials are for {}, and not for {wanted}",
                    account.id()
                )))
            }
            _ => Ok(account),
        }
    }
}

/// With a person's credentials. On AWS it is those that decide the account, so the caller must check it.
pub async fn open(
    provider: Provider,
    account: Option<&str>,
    region: &str,
    resource_group: Option<&str>,
) -> Outcome<Box<dyn Admin>> {
    Ok(match provider {
        Provider::Aws => Box::new(postern_aws::Account::of_user(region, &files::cache()?).await?),
        Provider::Gcp => Box::new(Project::of_user(account, region).await?),
        Provider::Azure => Box::new(ResourceGroup::of_user(account, resource_group, region).await?),
    })
}

fn account(text: &str) -> Result<String, &'static str> {
    label(&text.to_ascii_lowercase()).or(Err("give its id, and not its name"))
}
