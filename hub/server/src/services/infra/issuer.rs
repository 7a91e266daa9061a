//! The hub as an OpenID Connect issuer, so that a hub outside AWS needs no stored key to assume a role.

use anyhow::Context;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use postern_model::{Actor, ClusterName, Permission};
use postern_os::hash::sha256_hex;
use postern_os::random::new_id;
use postern_store::Setting;
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use super::InfraRuns;
use crate::base::error::{Error, Result};
use crate::shared::issuer_documents::IssuerDocuments;

const TOKEN_SECONDS: i64 = 5 * 60;
const AUDIENCE: &str = "sts.amazonaws.com";
const SUBJECT: &str = "postern:hub";

/// What AWS must find at an issuer's URL, and what a role's trust policy asks of its tokens.
pub struct PublishedIssuer {
    pub documents: IssuerDocuments,
    pub audience: &'static str,
    pub subject: &'static str,
}

impl InfraRuns {
    /// The hub's own issuer, or with `cluster`, that of its pods.
    pub async fn issuer(
        &self,
        actor: &Actor,
        cluster: Option<&ClusterName>,
    ) -> Result<PublishedIssuer> {
        actor.require_in(Permission::Read, cluster)?;
        let (documents, subject) = if let Some(name) = cluster {
            let record = self.store.read().await?.cluster(name).await?;
            let unset = || {
                Error::Conflict(format!(
                    "the file of cluster {name} has no `workloadIdentity: true`"
                ))
            };
            (
                self.setup.issuer_of(&record)?.ok_or_else(unset)?,
                "system:serviceaccount:NAMESPACE:NAME",
            )
        } else {
            let unset =
                || Error::Conflict("this hub is no issuer; start it with --oidc-issuer URL".into());
            let url = self.setup.settings.oidc_issuer.clone().ok_or_else(unset)?;
            (
                IssuerDocuments::new(url, public_key(&self.issuer_key().await?)?)?,
                SUBJECT,
            )
        };
        Ok(PublishedIssuer {
            documents,
            audience: AUDIENCE,
            subject,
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
            "iss": url, "sub": SUBJECT, "aud": AUDIENCE, "iat": now, "exp": now + TOKEN_SECONDS, "jti": new_id(),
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

    Ok(jwk)
}
