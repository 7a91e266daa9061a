//! The two documents that make a URL an OpenID issuer, for a cloud to verify tokens by.

use anyhow::Context;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::jwk::{Jwk, JwkSet, PublicKeyUse};
use jsonwebtoken::{Algorithm, EncodingKey};
use postern_cluster::Cluster;
use postern_talos::Secrets;
use rcgen::{PKCS_ECDSA_P256_SHA256, PublicKeyData};
use ring::digest::{SHA256, digest};
use serde_json::json;

pub struct IssuerDocuments {
    pub url: String,
    /// For `URL/.well-known/openid-configuration`.
    pub discovery: String,
    /// For `URL/.well-known/jwks.json`.
    pub keys: String,
}

impl IssuerDocuments {
    pub fn new(url: String, mut key: Jwk) -> anyhow::Result<Self> {
        let discovery = json!({
            "issuer": url,
            "jwks_uri": format!("{url}/.well-known/jwks.json"),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": [key.common.key_algorithm],
            "claims_supported": ["aud", "exp", "iat", "iss", "jti", "sub"],
        });
        key.common.public_key_use = Some(PublicKeyUse::Signature);
        let keys = serde_json::to_value(JwkSet { keys: vec![key] })?;
        Ok(Self {
            url,
            discovery: format!("{discovery:#}\n"),
            keys: format!("{keys:#}\n"),
        })
    }

    /// For the tokens of a cluster's service accounts. `None` unless its file has `workloadIdentity`.
    pub fn of_cluster(spec: &Cluster, secrets: &Secrets) -> anyhow::Result<Option<Self>> {
        let Some(url) = spec.issuer_url(secrets) else {
            return Ok(None);
        };
        let key = secrets
            .service_account_key()
            .context("the service-account key cannot be read")?;
        let pem = key.serialize_pem();
        let mut jwk = if key.algorithm() == &PKCS_ECDSA_P256_SHA256 {
            Jwk::from_encoding_key(&EncodingKey::from_ec_pem(pem.as_bytes())?, Algorithm::ES256)?
        } else {
            Jwk::from_encoding_key(
                &EncodingKey::from_rsa_pem(pem.as_bytes())?,
                Algorithm::RS256,
            )?
        };
        // The API server names its key so in each token.
        jwk.common.key_id =
            Some(BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, &key.subject_public_key_info())));
        Self::new(url, jwk).map(Some)
    }
}
