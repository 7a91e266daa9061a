//! The hub as an OpenID Connect issuer, so that one which is not on AWS needs no stored key to assume a role.

use anyhow::Context;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use postern_os::clock::now;
use postern_proto::v1::Issuer;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use crate::Core;
use crate::error::{Error, Result};
use crate::keys::{hash, new_id};

const KEY: &str = "issuer_key";
const AUDIENCE: &str = "sts.amazonaws.com";
const SUBJECT: &str = "postern:hub";
const TOKEN_LIFE: i64 = 5 * 60;

impl Core {
    pub async fn issuer(&self) -> Result<Issuer> {
        let unset = || Error::Conflict("this hub is no issuer; start it with --oidc-issuer URL".into());
        let url = self.infra.settings.oidc_issuer.clone().ok_or_else(unset)?;
        let discovery = json!({
            "issuer": url,
            "jwks_uri": format!("{url}/.well-known/jwks.json"),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["RS256"],
            "claims_supported": ["aud", "exp", "iat", "iss", "jti", "sub"],
        });
        let keys = json!({"keys": [public(&self.issuer_key().await?)]});
        let (audience, subject) = (AUDIENCE.into(), SUBJECT.into());
        Ok(Issuer { url, audience, subject, discovery: format!("{discovery:#}\n"), keys: format!("{keys:#}\n") })
    }

    /// `None` unless the hub is an issuer.
    pub(super) async fn web_identity_token(&self) -> Result<Option<SecretString>> {
        let Some(url) = &self.infra.settings.oidc_issuer else { return Ok(None) };
        let key = self.issuer_key().await?;
        let header = json!({"typ": "JWT", "alg": "RS256", "kid": public(&key)["kid"]});
        let claims = json!({"iss": url, "sub": SUBJECT, "aud": AUDIENCE, "iat": now(), "exp": now() + TOKEN_LIFE, "jti": new_id()});
        let signed = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; key.public_modulus_len()];
        key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
            .context("cannot sign a token")?;
        Ok(Some(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)).into()))
    }

    /// RSA, since AWS refuses Ed25519. It is made at its first use.
    async fn issuer_key(&self) -> Result<KeyPair> {
        let (mut tx, sealer) = (self.store.write().await?, &self.keys.sealer);
        if let Some(sealed) = tx.setting(KEY).await? {
            return Ok(KeyPair::from_pkcs8(sealer.open(KEY, &sealed)?.expose_secret())
                .context("the issuer's key is damaged")?);
        }
        let key = KeyPair::generate(KeySize::Rsa2048).context("cannot make the issuer's key")?;
        tx.set_setting(KEY, &sealer.seal(KEY, key.as_der().context("cannot store the issuer's key")?.as_ref())?)
            .await?;
        tx.commit().await.map(|()| key)
    }
}

/// As a JSON Web Key.
fn public(key: &KeyPair) -> Value {
    let key = key.public_key();
    let modulus = BASE64_URL_SAFE_NO_PAD.encode(key.modulus().big_endian_without_leading_zero());
    let exponent = BASE64_URL_SAFE_NO_PAD.encode(key.exponent().big_endian_without_leading_zero());
    json!({"kty": "RSA", "use": "sig", "alg": "RS256", "kid": hash(&modulus)[..16], "n": modulus, "e": exponent})
}
