//! `infra role`.

use clap::Args;
use postern_cloud::Provider;
use postern_infra::{Trusted, WebIdentity, azure_roles, gcp_roles, role_documents};
use postern_proto::v1::GetIssuerRequest;

use super::place::Place;
use crate::Global;
use crate::failure::{Failure, Outcome};

pub const DEFAULT_ROLE: &str = "postern-infra";

#[derive(Args)]
#[command(mut_arg("account", |flag| flag.required(true).help("The AWS account, the GCP project or the Azure subscription in which the clusters run")))]
pub struct Role {
    #[command(flatten)]
    place: Place,
    /// On Azure, the resource group in which the clusters run
    #[arg(long, value_name = "NAME", required_if_eq("cloud", "azure"))]
    resource_group: Option<String>,
    /// The hub's own identity in that cloud, such as the ARN of its IAM role [default: trust the hub as an OIDC issuer]
    #[arg(long, value_name = "ID")]
    hub_role: Option<String>,
    /// The name of the role, which must match the hub's --infra-role
    #[arg(long, default_value = DEFAULT_ROLE, value_parser = super::label)]
    name: String,
}

impl Role {
    pub async fn run(&self, global: &Global) -> Outcome {
        let provider = self.place.provider();
        let mut account = self.place.account.clone().unwrap_or_default();
        if provider == Provider::Aws {
            account.retain(|c| c != '-');
            if account.len() != 12 || !account.bytes().all(|byte| byte.is_ascii_digit()) {
                return Err(Failure::Invalid(
                    "--account takes the account's 12 digits".into(),
                ));
            }
        }
        let issuer = match self.hub_role {
            Some(_) => None,
            None => Some(
                global
                    .hub()
                    .await?
                    .get_issuer(GetIssuerRequest::default())
                    .await?
                    .into_inner(),
            ),
        };
        let hub = issuer.as_ref().map(|it| WebIdentity {
            issuer: &it.url,
            subject: &it.subject,
        });
        let documents = match provider {
            Provider::Aws => {
                let trusted = hub.map_or(
                    Trusted::Role(self.hub_role.as_deref().unwrap_or_default()),
                    Trusted::WebIdentity,
                );
                role_documents(&self.place.region()?, &account, &self.name, trusted)
            }
            Provider::Gcp => gcp_roles(&account, &self.name, hub),
            Provider::Azure => azure_roles(
                &account,
                self.resource_group.as_deref().unwrap_or_default(),
                &self.name,
                hub,
            ),
        }?;
        global.show(&documents, || format!("{documents:#}\n"))
    }
}
