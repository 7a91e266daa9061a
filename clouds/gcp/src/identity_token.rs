//! Verifies the token with which an instance shows which instance it is.

use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use postern_cloud::{Error, ProvenInstance, Result};
use postern_proto::enrolment::gcp_audience;
use postern_rest::{Cache, Call, Http};
use serde::Deserialize;

const ISSUER: &str = "https://accounts.google.com";
const KEYS: &str = "https://www.googleapis.com/oauth2/v3/certs";
/// A key that Google has withdrawn is trusted for no longer.
const KEYS_KEPT: Duration = Duration::from_secs(60 * 60);
/// Anyone can send a token with an unknown key, and must not make the hub flood Google.
const BETWEEN_FETCHES: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Verifier {
    http: Http,
    keys: Cache<(), Arc<JwkSet>>,
}

#[derive(Deserialize)]
struct Claims {
    google: Option<Google>,
}

#[derive(Deserialize)]
struct Google {
    compute_engine: Option<ComputeEngine>,
}

#[derive(Deserialize)]
struct ComputeEngine {
    project_id: String,
    instance_id: String,
}

impl Verifier {
    pub async fn verify(&self, token: &str, binding: &str) -> Result<ProvenInstance> {
        let refuse = |why: &str| Error::Refused(format!("the identity token {why}"));
        let key_id = jsonwebtoken::decode_header(token)
            .ok()
            .and_then(|header| header.kid);
        let key = self
            .key(&key_id.ok_or_else(|| refuse("is malformed"))?)
            .await?;
        let key = key.ok_or_else(|| refuse("is not signed by Google"))?;

        let mut validation = Validation::new(Algorithm::RS256);
        validation.set_required_spec_claims(&["aud", "exp", "iss"]);
        validation.set_issuer(&[ISSUER]);
        validation.set_audience(&[gcp_audience(binding)]);
        let claims: Claims = jsonwebtoken::decode(token, &key, &validation)
            .map_err(|cause| match cause.kind() {
                ErrorKind::InvalidAudience => refuse("was made for another hub, challenge or key"),
                ErrorKind::ExpiredSignature => refuse("has expired"),
                _ => refuse("is not signed by Google"),
            })?
            .claims;

        // Whoever may impersonate a service account gets a token for any audience, but not these claims.
        let instance = claims.google.and_then(|google| google.compute_engine);
        let instance = instance.ok_or_else(|| refuse("names no instance"))?;
        Ok(ProvenInstance {
            account: instance.project_id,
            id: instance.instance_id.into(),
        })
    }

    async fn key(&self, id: &str) -> Result<Option<DecodingKey>> {
        let life = |keys: &Arc<JwkSet>| {
            if keys.find(id).is_some() {
                KEYS_KEPT
            } else {
                BETWEEN_FETCHES
            }
        };
        let fetch = async {
            let reply = self
                .http
                .send(&Call::get("fetch Google's keys", KEYS), None)
                .await?;
            Ok(Arc::new(reply.json().await?))
        };
        let keys = self.keys.get((), life, fetch).await?;
        Ok(keys
            .find(id)
            .and_then(|key| DecodingKey::from_jwk(key).ok()))
    }
}
