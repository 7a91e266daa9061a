//! Where access tokens come from. None of them is a stored key.

use std::sync::Arc;

use postern_cloud::{Error, Provider, Result, TokenIssuer, async_trait};
use postern_rest::{Call, Client, Http, Method, Token, TokenSource, ask_program};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const HOUR: u64 = 60 * 60;

pub enum Credentials {
    /// The instance's service account, or off GCP, the login of whoever runs this.
    Ambient,
    /// A person's login, from gcloud.
    Person,
    /// The hub's own token, traded at the workload identity provider of this name.
    Federated(String, Option<Arc<dyn TokenIssuer>>),
}

#[async_trait]
impl TokenSource for Credentials {
    async fn fetch(&self, http: &Http) -> Result<Token> {
        match self {
            Self::Ambient => match of_instance().await {
                Err(refusal) => Ok(of_person().await.map_err(|_| refusal)?.0),
                found => found,
            },
            Self::Person => Ok(of_person().await?.0),
            Self::Federated(provider, Some(issuer)) => exchange(http, provider, &**issuer).await,
            Self::Federated(_, None) => Err(Error::Refused(
                "`gcp.identity` needs a hub with --oidc-issuer".into(),
            )),
        }
    }
}

/// The variable is the one that Google's libraries read.
async fn of_instance() -> Result<Token> {
    let host = std::env::var("GCE_METADATA_HOST").unwrap_or("169.254.169.254".into());
    let url = format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/token");
    let call = Call::get("get a token from GCP's metadata service", url)
        .header("metadata-flavor", "Google");
    Token::from_oauth(&Http::default().send(&call, None).await?.json().await?)
}

/// A token that is good for most of an hour, and the project that gcloud is set to.
pub async fn of_person() -> Result<(Token, Option<String>)> {
    const MINUTES: u64 = 50;
    let expiry = format!("--min-expiry={MINUTES}m");
    let config = ask_program(
        "gcloud",
        &["config", "config-helper", &expiry, "--format=json"],
    )
    .await?;
    let project = config["configuration"]["properties"]["core"]["project"].as_str();
    Ok((
        Token::new(&config["credential"]["access_token"], MINUTES * 60)?,
        project.map(Into::into),
    ))
}

async fn exchange(http: &Http, provider: &str, issuer: &dyn TokenIssuer) -> Result<Token> {
    let token = issuer
        .token(Provider::Gcp.facts().token_audience, HOUR as i64)
        .await?;
    let call = Call::new(
        "trade the hub's token at GCP",
        Method::POST,
        "https://sts.googleapis.com/v1/token",
    )
    .json(&json!({
        "grantType": "urn:ietf:params:oauth:grant-type:token-exchange",
        "audience": format!("//iam.googleapis.com/{provider}"),
        "scope": SCOPE,
        "requestedTokenType": "urn:ietf:params:oauth:token-type:access_token",
        "subjectTokenType": "urn:ietf:params:oauth:token-type:jwt",
        "subjectToken": token.expose_secret(),
    }));
    Token::from_oauth(&http.send(&call, None).await?.json().await?)
}

/// An hour's token of a service account that `client` may impersonate.
pub async fn impersonate(client: &Client, email: &str) -> Result<Token> {
    let url = format!(
        "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/{email}:generateAccessToken"
    );
    let call = Call::new(format!("act as {email}"), Method::POST, url)
        .json(&json!({"scope": [SCOPE], "lifetime": format!("{HOUR}s")}));
    Token::new(&client.json::<Value>(call).await?["accessToken"], HOUR)
}
