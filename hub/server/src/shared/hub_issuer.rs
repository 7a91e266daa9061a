//! The hub as an OpenID Connect issuer, so that a hub outside a cloud needs no stored key for it.

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use postern_cloud::TokenIssuer;
use postern_os::clock::Clock;
use postern_os::hash::sha256_hex;
use postern_os::random::new_id;
use postern_store::{Setting, Store};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use crate::base::error::Result;
use crate::shared::issuer_documents::IssuerDocuments;

pub const SUBJECT: &str = "postern:hub";

pub struct HubIssuer {
    pub url: String,
    pub store: Store,
    pub clock: Arc<dyn Clock>,
}

#[async_trait]
impl TokenIssuer for HubIssuer {
    async fn token(&self, audience: &str, seconds: i64) -> postern_cloud::Result<SecretString> {
        let outcome = self.sign(audience, seconds).await;
        outcome.map_err(|cause| {
            postern_cloud::Error::Unavailable(format!("the hub cannot sign a token: {cause:#}"))
        })
    }
}

impl HubIssuer {
    pub async fn documents(&self) -> Result<IssuerDocuments> {
        Ok(IssuerDocuments::new(
            self.url.clone(),
            public_key(&self.key().await?)?,
        )?)
    }

    async fn sign(&self, audience: &str, seconds: i64) -> anyhow::Result<SecretString> {
        let key = self.key().await?;
        let mut header = Header::new(Algorithm::RS256);
        header.kid = public_key(&key)?.common.key_id;
        let now = self.clock.now();
        let claims = json!({"iss": self.url, "sub": SUBJECT, "aud": audience, "iat": now, "exp": now + seconds, "jti": new_id()});
        Ok(jsonwebtoken::encode(&header, &claims, &key)?.into())
    }

    /// It is RSA, since AWS refuses Ed25519. It is made at its first use, and stored as PKCS #8.
    async fn key(&self) -> Result<EncodingKey> {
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

    Ok(jwk)
}
