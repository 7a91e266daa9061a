//! The hub as an OpenID Connect issuer, so that a hub outside AWS needs no stored key to assume a role.

use anyhow::Context;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, JwkSet, PublicKeyUse};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use postern_model::{Actor, Permission};
use postern_os::hash::sha256_hex;
use postern_os::random::new_id;
use postern_store::Setting;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::InfraRuns;
use crate::base::error::{Error, Result};

const TOKEN_SECONDS: i64 = 5 * 60;

/// What AWS must find at the issuer's URL.
pub struct Issuer {
    pub url: String,
    /// For `URL/.well-known/openid-configuration`.
    pub discovery: Value,
    /// For `URL/.well-known/jwks.json`.
    pub keys: Value,
}

impl Issuer {
    pub const AUDIENCE: &str = "sts.amazonaws.com";
    pub const SUBJECT: &str = "postern:hub";
}

impl InfraRuns {
    pub async fn issuer(&self, actor: &Actor) -> Result<Issuer> {
        actor.require(Permission::Read)?;
        let unset =
            || Error::Conflict("this hub is no issuer; start it with --oidc-issuer URL".into());
        let url = self.setup.settings.oidc_issuer.clone().ok_or_else(unset)?;
        let discovery = json!({
            "issuer": url,
            "jwks_uri": format!("{url}/.well-known/jwks.json"),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["RS256"],
            "claims_supported": ["aud", "exp", "iat", "iss", "jti", "sub"],
        });
        let keys = JwkSet {
            keys: vec![public_key(&self.issuer_key().await?)?],
        };
        Ok(Issuer {
            url,
            discovery,
            keys: serde_json::to_value(keys)?,
        })
    }

    /// `None` unless the hub is an issuer.
    pub(super) async fn web_identity_token(&self) -> anyhow::Result<Option<SecretString>> {
        let Some(url) = &self.setup.settings.oidc_issuer else {
            return Ok(None);
        };
        let key = self.issuer_key().await?;
        let mut header = Header::new(Algorithm::RS256);
        header.kid = public_key(&key)?.common.key_id;
        let now = self.clock.now();
        let claims = json!({
            "iss": url, "sub": Issuer::SUBJECT, "aud": Issuer::AUDIENCE, "iat": now, "exp": now + TOKEN_SECONDS, "jti": new_id(),
        });
        Ok(Some(
            jsonwebtoken::encode(&header, &claims, &key)
                .context("cannot sign a token")?
                .into(),
        ))
    }

    /// It is RSA, since AWS refuses Ed25519. It is made at its first use, and stored as PKCS #8.
    async fn issuer_key(&self) -> Result<EncodingKey> {
        let mut tx = self.store.write().await?;
        let der = match tx.sealed_setting(Setting::IssuerKey).await? {
            Some(der) => der.expose_secret().to_vec(),
            None => {
                let key =
                    KeyPair::generate(KeySize::Rsa2048).context("cannot make the issuer's key")?;
                let der = key
                    .as_der()
                    .context("cannot store the issuer's key")?
                    .as_ref()
                    .to_vec();
                tx.set_sealed_setting(Setting::IssuerKey, &der).await?;
                tx.commit().await?;
                der
            }
        };
        let pem = pem::encode(&pem::Pem::new("PRIVATE KEY", der));
        Ok(EncodingKey::from_rsa_pem(pem.as_bytes()).context("the issuer's key is damaged")?)
    }
}

/// Users have published this key under its id, so how the id is made cannot change.
fn public_key(key: &EncodingKey) -> anyhow::Result<Jwk> {
    let mut jwk = Jwk::from_encoding_key(key, Algorithm::RS256)?;
    let AlgorithmParameters::RSA(rsa) = &jwk.algorithm else {
        anyhow::bail!("the issuer's key is not RSA")
    };
    jwk.common.key_id = Some(sha256_hex(&rsa.n)[..16].into());
    jwk.common.public_key_use = Some(PublicKeyUse::Signature);
    Ok(jwk)
}
