//! The hub's client at the provider of single sign-on: the code flow with PKCE, the device flow, and refresh tokens.

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use postern_model::Identity;
use postern_os::random::random;
use reqwest::{StatusCode, Url};
use ring::digest::{SHA256, digest};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::issuer::{Claims, Discovery, secure_url, send};
use super::{Issuer, OidcError, SsoSettings};

/// These are asked for if the provider has them. Some refuse a scope that they do not know.
const OPTIONAL_SCOPES: [&str; 3] = ["profile", "groups", "offline_access"];

pub struct SsoClient {
    pub issuer: Issuer,
    id: String,
    secret: Option<SecretString>,
    groups_claim: String,
}

/// What ties the end of a code flow to its start.
#[derive(Serialize, Deserialize)]
pub struct Authorization {
    pub state: String,
    pub nonce: String,
    verifier: String,
    redirect_uri: String,
}

#[derive(Deserialize)]
pub struct DeviceGrant {
    pub device_code: String,
    pub user_code: String,
    #[serde(alias = "verification_url")]
    pub verification_uri: String,
    /// In seconds.
    pub interval: Option<u32>,
}

/// The provider's answer to a poll in the device flow.
pub enum Grant {
    Given(Tokens),
    Pending { slow_down: bool },
}

#[derive(Deserialize)]
pub struct Tokens {
    id_token: Option<String>,
    access_token: String,
    pub refresh_token: Option<String>,
    /// In seconds.
    pub expires_in: Option<i64>,
}

#[derive(Deserialize)]
struct Refusal {
    error: String,
    #[serde(default)]
    error_description: String,
}

impl SsoClient {
    pub fn new(settings: &SsoSettings) -> anyhow::Result<Self> {
        let secret = settings.client_secret_file.as_ref().map(|path| {
            let text = postern_os::read_text(path)
                .with_context(|| format!("cannot read {}", path.display()))?;
            anyhow::Ok(text.trim().into())
        });
        Ok(Self {
            issuer: Issuer::new(&settings.issuer)?,
            id: settings.client_id.clone(),
            secret: secret.transpose()?,
            groups_claim: settings.groups_claim.clone(),
        })
    }

    /// Returns the address to send a browser to.
    pub async fn authorize(&self, redirect_uri: &str) -> Result<(Url, Authorization), OidcError> {
        let documents = self.issuer.documents().await?;
        let mut url = endpoint(&documents.discovery.authorization_endpoint, "code flow")?;
        let [state, nonce, verifier] = [(); 3].map(|()| BASE64_URL_SAFE_NO_PAD.encode(random()));
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, verifier.as_bytes()));
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.id),
            ("redirect_uri", redirect_uri),
            ("scope", &scopes(&documents.discovery)),
            ("state", &state),
            ("nonce", &nonce),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
            // Google's way to ask for a refresh token.
            ("access_type", "offline"),
        ]);
        // The standard wants this for a refresh token. Entra does not, and then stops whoever may not give consent.
        if url.host_str() != Some("login.microsoftonline.com") {
            url.query_pairs_mut().append_pair("prompt", "consent");
        }
        Ok((
            url,
            Authorization {
                state,
                nonce,
                verifier,
                redirect_uri: redirect_uri.into(),
            },
        ))
    }

    pub async fn redeem_code(
        &self,
        authorization: &Authorization,
        code: &str,
    ) -> Result<Tokens, OidcError> {
        let form = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &authorization.redirect_uri),
            ("code_verifier", &authorization.verifier),
        ];
        Ok(self.ask_for_tokens(&form).await??)
    }

    pub async fn authorize_device(&self) -> Result<DeviceGrant, OidcError> {
        let discovery = &self.issuer.documents().await?.discovery;
        let url = endpoint(&discovery.device_authorization_endpoint, "device flow")?;
        Ok(self
            .post(discovery, url, &[("scope", &scopes(discovery))])
            .await??)
    }

    pub async fn poll_device(&self, device_code: &str) -> Result<Grant, OidcError> {
        let form = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:device_code"),
            ("device_code", device_code),
        ];
        match self.ask_for_tokens(&form).await? {
            Err(Refusal { error, .. })
                if error == "authorization_pending" || error == "slow_down" =>
            {
                Ok(Grant::Pending {
                    slow_down: error == "slow_down",
                })
            }
            answer => Ok(Grant::Given(answer?)),
        }
    }

    pub async fn refresh(&self, token: &SecretString) -> Result<Tokens, OidcError> {
        let form = [
            ("grant_type", "refresh_token"),
            ("refresh_token", token.expose_secret()),
        ];
        Ok(self.ask_for_tokens(&form).await??)
    }

    /// Whom the first tokens of a sign-in are for. `nonce` is that of a code flow.
    pub async fn identify(
        &self,
        tokens: &Tokens,
        nonce: Option<&str>,
    ) -> Result<Identity, OidcError> {
        let claims = self
            .id_claims(tokens)
            .await?
            .ok_or_else(|| OidcError::refused("the provider sent no ID token"))?;
        if nonce.is_some() && claims.get("nonce").and_then(Value::as_str) != nonce {
            return Err(OidcError::refused(
                "the ID token has another sign-in's nonce",
            ));
        }
        self.complete(claims, tokens).await
    }

    /// Whom refreshed tokens are for. Those need not include an ID token.
    pub async fn identify_again(&self, tokens: &Tokens) -> Result<Identity, OidcError> {
        self.complete(self.id_claims(tokens).await?.unwrap_or_default(), tokens)
            .await
    }

    async fn id_claims(&self, tokens: &Tokens) -> Result<Option<Claims>, OidcError> {
        let Some(token) = &tokens.id_token else {
            return Ok(None);
        };
        let claims = self.issuer.verify(token, &self.id).await?;
        if claims.get("azp").is_some_and(|party| *party != *self.id) {
            return Err(OidcError::refused(
                "the ID token was given to another client",
            ));
        }
        Ok(Some(claims))
    }

    /// Many providers keep the email address or the groups out of the ID token, and give them as user info.
    async fn complete(&self, mut claims: Claims, tokens: &Tokens) -> Result<Identity, OidcError> {
        if (!claims.contains_key("email") || !claims.contains_key(&self.groups_claim))
            && let Some(mut info) = self.user_info(tokens).await?
        {
            if claims
                .get("sub")
                .is_some_and(|subject| info.get("sub") != Some(subject))
            {
                return Err(OidcError::refused(
                    "the user info is about someone else than the ID token",
                ));
            }
            if claims.contains_key("email") && claims.get("email") != info.get("email") {
                info.remove("email_verified");
            }
            info.append(&mut claims);
            claims = info;
        }
        let text = |name: &str| {
            let value = claims.get(name).and_then(Value::as_str);
            value.ok_or_else(|| {
                OidcError::refused(format_args!("the provider did not send the claim `{name}`"))
            })
        };
        let email = text("email")?;
        // Cognito sends a string, and Entra has a claim of its own.
        let is_true = |name| {
            claims
                .get(name)
                .is_some_and(|value| *value == true || *value == "true")
        };
        if !is_true("email_verified") && !is_true("xms_edov") {
            return Err(OidcError::refused(format_args!(
                "the provider has not verified the email address {email}"
            )));
        }
        let groups = match claims.get(&self.groups_claim) {
            Some(Value::Array(all)) => all.iter().collect(),
            one => Vec::from_iter(one),
        };
        Ok(Identity {
            issuer: self.issuer.url.clone(),
            subject: text("sub")?.into(),
            email: Some(email.to_ascii_lowercase()),
            groups: groups
                .into_iter()
                .filter_map(Value::as_str)
                .map(Into::into)
                .collect(),
        })
    }

    async fn user_info(&self, tokens: &Tokens) -> Result<Option<Claims>, OidcError> {
        let Some(url) = &self.issuer.documents().await?.discovery.userinfo_endpoint else {
            return Ok(None);
        };
        let fetch = async {
            let request = self.issuer.http.get(secure_url(url)?);
            let (status, body) = send(request.bearer_auth(&tokens.access_token)).await?;
            anyhow::ensure!(status.is_success(), "{url} answered {status}");
            serde_json::from_slice(&body).context("its user info is not JSON")
        };
        fetch.await.map(Some).map_err(OidcError::unavailable)
    }

    async fn ask_for_tokens(
        &self,
        form: &[(&str, &str)],
    ) -> Result<Result<Tokens, Refusal>, OidcError> {
        let discovery = &self.issuer.documents().await?.discovery;
        self.post(
            discovery,
            endpoint(&discovery.token_endpoint, "token endpoint")?,
            form,
        )
        .await
    }

    /// Sends a form as this client.
    async fn post<T: DeserializeOwned>(
        &self,
        discovery: &Discovery,
        url: Url,
        form: &[(&str, &str)],
    ) -> Result<Result<T, Refusal>, OidcError> {
        let methods = &discovery.token_endpoint_auth_methods_supported;
        let takes_basic =
            methods.is_empty() || methods.iter().any(|it| it == "client_secret_basic");
        let mut request = self.issuer.http.post(url);
        let mut form = [form, &[("client_id", &self.id)]].concat();
        match self.secret.as_ref().map(ExposeSecret::expose_secret) {
            Some(secret) if takes_basic => {
                let encode = |text: &str| {
                    String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()))
                };
                request = request.basic_auth(encode(&self.id), Some(encode(secret)));
                // Okta takes an id in a token request's form for a second credential.
                if form.iter().any(|(name, _)| *name == "grant_type") {
                    form.retain(|(name, _)| *name != "client_id");
                }
            }
            Some(secret) => form.push(("client_secret", secret)),
            None => {}
        }
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form)
            .finish();
        let request = request
            .header("content-type", "application/x-www-form-urlencoded")
            .body(body);
        let (status, body) = send(request).await.map_err(OidcError::unavailable)?;
        // The parser's error is dropped, since it may quote a token.
        let answer = match status {
            StatusCode::OK => serde_json::from_slice(&body).ok().map(Ok),
            StatusCode::TOO_MANY_REQUESTS => None,
            _ if status.is_client_error() => serde_json::from_slice(&body).ok().map(Err),
            _ => None,
        };
        answer
            .ok_or_else(|| OidcError::unavailable(anyhow!("it answered {status}, with no result")))
    }
}

impl From<Refusal> for OidcError {
    fn from(
        Refusal {
            error,
            error_description,
        }: Refusal,
    ) -> Self {
        let words = format!("{error} ({error_description})");
        if error == "invalid_client" {
            // That is a fault in the hub's settings, and says nothing of the user.
            Self::unavailable(anyhow!(
                "it does not take the hub's client id and secret: {words}"
            ))
        } else {
            Self::refused(format_args!("the provider refused: {words}"))
        }
    }
}

fn endpoint(url: &Option<String>, what: &str) -> Result<Url, OidcError> {
    let url = url.as_ref().with_context(|| format!("it offers no {what}"));
    url.and_then(|url| secure_url(url))
        .map_err(OidcError::unavailable)
}

fn scopes(discovery: &Discovery) -> String {
    let is_offered = |scope: &&str| discovery.scopes_supported.iter().any(|it| it == scope);
    let all = ["openid", "email"]
        .into_iter()
        .chain(OPTIONAL_SCOPES.into_iter().filter(is_offered));
    all.collect::<Vec<_>>().join(" ")
}
