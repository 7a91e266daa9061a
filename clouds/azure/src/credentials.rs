//! Where access tokens come from. None of them is a stored key.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use postern_cloud::{Error, Provider, Result, TokenIssuer, async_trait};
use postern_os::clock::now;
use postern_rest::{
    Call, Client, Http, Method, Patience, Token, TokenSource, ask_program, escape, text,
};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

/// A token is good for one of these.
pub const MANAGEMENT: &str = "https://management.azure.com/";
pub const STORAGE: &str = "https://storage.azure.com/";
pub const VAULTS: &str = "https://vault.azure.net";
/// OpenTofu trades the hub's token whenever it needs another of Azure's, so that must last a whole run.
const OWN_TOKEN_SECONDS: i64 = 60 * 60;

#[derive(Clone)]
pub enum Credentials {
    /// The machine's managed identity, or off Azure, the login of whoever runs this.
    Ambient,
    /// A person's login, from the Azure CLI, for the tenant of this subscription or else for the usual one.
    Person(Option<String>),
    /// The hub's own token, traded for those of the identity `TENANT/CLIENT`.
    Federated(String, Option<Arc<dyn TokenIssuer>>),
}

struct Source(Credentials, &'static str);

impl Credentials {
    pub fn client(&self, resource: &'static str, patience: Patience) -> Client {
        Client::new(Source(self.clone(), resource), patience)
    }

    /// The variables with which OpenTofu gets the same tokens. It cannot be handed one.
    pub async fn for_tofu(&self) -> Result<Vec<(&'static str, SecretString)>> {
        Ok(match self {
            Self::Federated(identity, issuer) => {
                let (tenant, client) = identity.split_once('/').unwrap_or_default();
                vec![
                    ("ARM_USE_OIDC", "true".into()),
                    ("ARM_TENANT_ID", tenant.into()),
                    ("ARM_CLIENT_ID", client.into()),
                    ("ARM_OIDC_TOKEN", own_token(issuer).await?),
                ]
            }
            Self::Ambient if let Ok(token) = of_machine(MANAGEMENT).await => {
                let mut variables = vec![
                    ("ARM_USE_MSI", "true".into()),
                    ("ARM_TENANT_ID", claim(&token.secret, "tid").into()),
                ];
                variables.extend(chosen_identity().map(|id| ("ARM_CLIENT_ID", id.into())));
                variables
            }
            Self::Ambient | Self::Person(_) => vec![("ARM_USE_CLI", "true".into())],
        })
    }
}

#[async_trait]
impl TokenSource for Source {
    async fn fetch(&self, http: &Http) -> Result<Token> {
        let Self(credentials, resource) = self;
        match credentials {
            Credentials::Ambient => match of_machine(resource).await {
                Err(refusal) => Ok(of_person(None, resource).await.map_err(|_| refusal)?.0),
                found => found,
            },
            Credentials::Person(subscription) => {
                Ok(of_person(subscription.as_deref(), resource).await?.0)
            }
            Credentials::Federated(identity, issuer) => {
                let (tenant, client) = identity.split_once('/').unwrap_or_default();
                let url = format!("https://login.microsoftonline.com/{tenant}/oauth2/v2.0/token");
                let call =
                    Call::new("trade the hub's token at Entra ID", Method::POST, url).form(&[
                        ("grant_type", "client_credentials"),
                        ("client_id", client),
                        (
                            "scope",
                            &format!("{}/.default", resource.trim_end_matches('/')),
                        ),
                        (
                            "client_assertion_type",
                            "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
                        ),
                        ("client_assertion", own_token(issuer).await?.expose_secret()),
                    ]);
                Token::from_oauth(&http.send(&call, None).await?.json().await?)
            }
        }
    }
}

async fn own_token(issuer: &Option<Arc<dyn TokenIssuer>>) -> Result<SecretString> {
    let issuer = issuer.as_ref().ok_or(Error::Refused(
        "`azure.identity` needs a hub with --oidc-issuer".into(),
    ))?;
    issuer
        .token(Provider::Azure.facts().token_audience, OWN_TOKEN_SECONDS)
        .await
}

/// This variable and the metadata service's are the ones that Microsoft's libraries read.
fn chosen_identity() -> Option<String> {
    std::env::var("AZURE_CLIENT_ID").ok()
}

async fn of_machine(resource: &str) -> Result<Token> {
    let service = std::env::var("AZURE_POD_IDENTITY_AUTHORITY_HOST")
        .unwrap_or("http://169.254.169.254".into());
    let identity = chosen_identity()
        .map(|id| format!("&client_id={}", escape(&id)))
        .unwrap_or_default();
    let url = format!(
        "{service}/metadata/identity/oauth2/token?api-version=2018-02-01&resource={}{identity}",
        escape(resource)
    );
    let call =
        Call::get("get a token from Azure's metadata service", url).header("metadata", "true");
    Token::from_oauth(&Http::default().send(&call, None).await?.json().await?)
}

/// A token, and the subscription that it is for.
pub async fn of_person(subscription: Option<&str>, resource: &str) -> Result<(Token, String)> {
    let mut arguments = vec![
        "account",
        "get-access-token",
        "--output",
        "json",
        "--resource",
        resource,
    ];
    arguments.extend(
        subscription
            .into_iter()
            .flat_map(|id| ["--subscription", id]),
    );
    let reply = ask_program("az", &arguments).await?;
    let seconds = reply["expires_on"]
        .as_u64()
        .unwrap_or_default()
        .saturating_sub(now().unsigned_abs());
    Ok((
        Token::new(&reply["accessToken"], seconds)?,
        text(&reply["subscription"]).into(),
    ))
}

/// A claim of the caller's own token, such as `oid`, the id by which roles are given to it.
pub fn claim(token: &SecretString, name: &str) -> String {
    let payload = token.expose_secret().split('.').nth(1).unwrap_or_default();
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).unwrap_or_default())
            .unwrap_or_default();
    text(&claims[name]).into()
}
