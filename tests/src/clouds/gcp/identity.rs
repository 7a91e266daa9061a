//! The metadata service, and the keys that sign identity tokens. An instance is known by the address that it calls from.

use std::sync::LazyLock;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use postern_os::clock::now;
use postern_proto::enrolment::gcp_audience;
use serde_json::{Value, json};

use super::{PROJECT, ZONE};
use crate::clouds::request::{Answer, Request};
use crate::clouds::{Machine, State};

const KEY_ID: &str = "9b0285c31bfd8b040e03157b19c4e960bdc10c6f";
const ACCOUNT: &str = "postern-infra-nodes@acme-prod.iam.gserviceaccount.com";

static KEY: LazyLock<String> = LazyLock::new(new_rsa_key);

/// As PEM.
pub fn new_rsa_key() -> String {
    let key = KeyPair::generate(KeySize::Rsa2048).unwrap();
    pem::encode(&pem::Pem::new(
        "PRIVATE KEY",
        key.as_der().unwrap().as_ref(),
    ))
}

/// Those of the token that the machine's agent would get for `binding`.
pub fn claims(machine: &Machine, binding: &str) -> Value {
    claims_for(machine, &gcp_audience(binding), true)
}

fn claims_for(machine: &Machine, audience: &str, is_full: bool) -> Value {
    let mut claims = json!({
        "iss": "https://accounts.google.com", "aud": audience, "iat": now(), "exp": now() + 3600,
        "sub": "107517467455664443765", "azp": "107517467455664443765",
    });
    if is_full {
        claims["email"] = json!(ACCOUNT);
        claims["google"] = json!({"compute_engine": {
            "project_id": if machine.is_ours { PROJECT } else { "someone-else" }, "project_number": 123_456_789_012_u64,
            "zone": ZONE, "instance_id": machine.id, "instance_name": machine.name,
            "instance_creation_timestamp": machine.created_at,
        }});
    }
    claims
}

pub fn sign(claims: &Value) -> String {
    sign_with(&KEY, claims)
}

/// The token names Google's key, whichever signs it.
pub fn sign_with(key: &str, claims: &Value) -> String {
    let mut header = Header::new(Algorithm::RS256);
    header.kid = Some(KEY_ID.into());
    jsonwebtoken::encode(
        &header,
        claims,
        &EncodingKey::from_rsa_pem(key.as_bytes()).unwrap(),
    )
    .unwrap()
}

pub(super) fn keys(request: &Request) -> Answer {
    match &*request.path {
        "oauth2/v3/certs" => {
            let mut key = Jwk::from_encoding_key(
                &EncodingKey::from_rsa_pem(KEY.as_bytes()).unwrap(),
                Algorithm::RS256,
            )
            .unwrap();
            key.common.key_id = Some(KEY_ID.into());
            Answer::json(json!({"keys": [key]}))
        }
        "oauth2/v1/certs" => {
            let certificate = rcgen::CertificateParams::default()
                .self_signed(&rcgen::KeyPair::from_pem(&KEY).unwrap());
            Answer::json(json!({KEY_ID: certificate.unwrap().pem()}))
        }
        _ => Answer::status(404),
    }
}

pub(super) fn metadata(state: &State, request: &Request) -> Answer {
    if request.header("metadata-flavor") != "Google" {
        return Answer::status(403);
    }
    let path = request
        .path
        .trim_start_matches("computeMetadata/v1/")
        .replace(ACCOUNT, "default");
    let text = |text: &str| Answer::bytes(text).header("content-type", "application/text");
    let answer = match (
        &*path,
        request.edge_role(),
        state.machine_at(request.from.ip()),
    ) {
        ("instance/service-accounts/default/", ..) => {
            Answer::json(json!({"email": ACCOUNT, "scopes": []}))
        }
        ("instance/service-accounts/default/token", Some(role), _) => Answer::json(
            json!({"access_token": format!("fake-{role}"), "expires_in": 3599, "token_type": "Bearer"}),
        ),
        ("instance/service-accounts/default/identity", _, Some(machine)) => {
            text(&sign(&claims_for(
                machine,
                request.parameter("audience"),
                request.parameter("format") == "full",
            )))
        }
        ("instance/zone", _, Some(_)) => text(&format!("projects/123456789012/zones/{ZONE}")),
        ("instance/scheduling/preemptible", _, Some(_)) => text("TRUE"),
        ("instance/preempted", _, Some(machine)) => text(if machine.notice.is_some() {
            "TRUE"
        } else {
            "FALSE"
        }),
        _ => Answer::status(404),
    };
    answer.header("metadata-flavor", "Google")
}
