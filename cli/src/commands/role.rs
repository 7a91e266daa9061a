//! `infra role`.

use clap::Args;
use postern_infra::{Trusted, role_documents};
use postern_proto::v1::GetIssuerRequest;

use super::Region;
use crate::Global;
use crate::failure::Outcome;

pub const DEFAULT_ROLE: &str = "postern-infra";

#[derive(Args)]
pub struct Role {
    /// The id of the AWS account in which the clusters run
    #[arg(long, value_parser = account)]
    account: String,
    #[command(flatten)]
    region: Region,
    /// The ARN of the hub's own IAM role, which may then assume this role [default: trust the hub as an OIDC issuer]
    #[arg(long, value_name = "ARN")]
    hub_role: Option<String>,
    /// The name of the role, which must match the hub's --infra-role
    #[arg(long, default_value = DEFAULT_ROLE, value_parser = super::label)]
    name: String,
}

impl Role {
    pub async fn run(&self, global: &Global) -> Outcome {
        let issuer;
        let trusted = match &self.hub_role {
            Some(arn) => Trusted::Role(arn),
            None => {
                issuer = global
                    .hub()
                    .await?
                    .get_issuer(GetIssuerRequest::default())
                    .await?
                    .into_inner();
                Trusted::WebIdentity {
                    issuer: &issuer.url,
                    audience: &issuer.audience,
                    subject: &issuer.subject,
                }
            }
        };
        let documents = role_documents(&self.region.region, &self.account, &self.name, trusted)?;
        global.show(&documents, || format!("{documents:#}\n"))
    }
}

fn account(text: &str) -> Result<String, &'static str> {
    let is_one =
        |digits: &String| digits.len() == 12 && digits.bytes().all(|byte| byte.is_ascii_digit());
    Some(text.replace('-', ""))
        .filter(is_one)
        .ok_or("give its 12 digits")
}
