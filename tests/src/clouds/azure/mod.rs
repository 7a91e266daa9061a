//! Stands in for Azure: the metadata service, Entra ID, Resource Manager and Key Vault. Blob Storage is Azurite.

pub mod attestation;
mod manager;
mod scale_sets;
pub mod storage;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use postern_os::clock::now;
use serde_json::{Value, json};

use super::State;
use super::request::{Answer, Request, fields};
use crate::{DIR, sandbox};

pub const METADATA_URL: &str = "http://10.20.0.1:8171";
pub const SUBSCRIPTION: &str = "11111111-2222-3333-4444-555555555555";
pub const REGION: &str = "westeurope";
/// The hub's, as a cluster file names it.
pub const IDENTITY: &str =
    "aaaaaaaa-2222-3333-4444-555555555555/bbbbbbbb-2222-3333-4444-555555555555";
pub(super) const HOSTS: [&str; 3] = [
    "login.microsoftonline.com",
    "management.azure.com",
    "www.microsoft.com",
];

/// Writes an `az` that knows one command, and the root for a hub to trust.
pub(super) fn log_in() {
    attestation::write_root();
    let case = |resource: &str| {
        let reply = json!({"accessToken": token("person", resource), "expires_on": now() + 3600, "subscription": SUBSCRIPTION});
        format!("*{resource}*) echo '{reply}' ;;")
    };
    let cases = [
        "https://management.azure.com",
        "https://storage.azure.com",
        "https://vault.azure.net",
    ]
    .map(case)
    .join("\n");
    let script = format!(
        "#!/bin/sh\n[ \"$1 $2\" = 'account get-access-token' ] || exit 2\ncase $* in\n{cases}\n*) exit 2 ;;\nesac\n"
    );
    sandbox::write_script(format!("{DIR}/bin/az").as_ref(), &script);
}

/// Lets this lab reach a vault by its name.
pub fn add_vault(name: &str) {
    sandbox::add_hosts(super::API_ADDRESS, &[&format!("{name}.vault.azure.net")]);
}

/// It has the claims that Azurite checks, and no signature.
fn token(who: &str, resource: &str) -> String {
    let (tenant, _) = IDENTITY.split_once('/').unwrap();
    let claims = json!({
        "aud": resource, "iss": format!("https://sts.windows.net/{tenant}/"), "iat": now() - 60, "nbf": now() - 60, "exp": now() + 3600,
        "oid": who, "tid": tenant,
    });
    [json!({"alg": "RS256", "typ": "JWT"}), claims, json!("fake")]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".")
}

/// Who calls, if their token is for `resource`.
fn caller(request: &Request, resource: &str) -> Result<String, Answer> {
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(request.token().split('.').nth(1).unwrap_or_default())
        .unwrap_or_default();
    let claims: Value = serde_json::from_slice(&claims).unwrap_or_default();
    match claims["aud"].as_str() {
        Some(audience) if audience.trim_end_matches('/') == resource => {
            Ok(claims["oid"].as_str().unwrap().into())
        }
        _ => Err(refusal(
            401,
            "InvalidAuthenticationTokenAudience",
            "The token is for another audience",
        )),
    }
}

pub(super) fn answer(state: &mut State, request: &Request) -> Answer {
    let outcome = match &*request.host {
        "www.microsoft.com" => Ok(attestation::issuer(request)),
        "login.microsoftonline.com" => Ok(sign_in(state, request)),
        _ if request.parameter("api-version").is_empty() => {
            Err(refusal(400, "MissingApiVersionParameter", "It is required"))
        }
        "management.azure.com" => manager::answer(state, request),
        host if host.ends_with(".vault.azure.net") => vault(state, request),
        _ => Ok(metadata(state, request)),
    };
    outcome.unwrap_or_else(|refusal| refusal)
}

fn sign_in(state: &mut State, request: &Request) -> Answer {
    let (tenant, client) = IDENTITY.split_once('/').unwrap();
    let base = format!("https://{}/{tenant}", request.host);
    let form = fields(&request.body);
    match request.path.strip_prefix(tenant) {
        Some("/v2.0/.well-known/openid-configuration") => Answer::json(json!({
            "issuer": format!("{base}/v2.0"), "token_endpoint": format!("{base}/oauth2/v2.0/token"),
            "authorization_endpoint": format!("{base}/oauth2/v2.0/authorize"),
        })),
        Some("/oauth2/v2.0/token") if form["client_id"] == client => {
            state.secrets.insert("the hub's own token".into(), form["client_assertion"].clone());
            let resource = form["scope"].split_once("/.default").unwrap().0;
            Answer::json(json!({"access_token": token("hub", resource), "expires_in": 3599, "token_type": "Bearer"}))
        }
        _ => Answer::json(json!({"error": "invalid_client", "error_description": "AADSTS700016: no such application"})).with_status(400),
    }
}

fn vault(state: &mut State, request: &Request) -> Result<Answer, Answer> {
    let name = format!("https://{}/{}", request.host, request.path);
    if caller(request, "https://vault.azure.net")? == "gateway"
        && !(request.host.starts_with("join-") && request.method == "GET")
    {
        return Err(refusal(403, "Forbidden", "The caller is not authorized"));
    } else if request.method == "PUT" {
        state.secrets.insert(
            name.clone(),
            request.json()["value"].as_str().unwrap().into(),
        );
    }
    let value = state
        .secrets
        .get(&name)
        .ok_or_else(|| refusal(404, "SecretNotFound", "It was not found"))?;
    Ok(Answer::json(json!({"value": value})))
}

/// A machine is known by the address that it calls from.
fn metadata(state: &mut State, request: &Request) -> Answer {
    if request.header("metadata") != "true" {
        return Answer::status(400);
    }
    let name_of = |machine: &super::Machine| {
        machine
            .place
            .as_ref()
            .map_or(machine.name.clone(), |(set, number)| {
                format!("{set}_{number}")
            })
    };
    let as_text = request.parameter("format") == "text";
    let nonce = request.parameter("nonce");
    match (
        &*request.method,
        &*request.path,
        request.edge_role(),
        state.machine_at(request.from.ip()),
    ) {
        ("GET", "metadata/identity/oauth2/token", Some(role), _) => {
            let resource = request.parameter("resource");
            let end = (now() + 3599).to_string();
            Answer::json(
                json!({"access_token": token(role, resource), "expires_in": "3599", "expires_on": end, "resource": resource, "token_type": "Bearer"}),
            )
        }
        ("GET", "metadata/instance/compute/location", _, Some(_)) if as_text => {
            Answer::bytes("WestEurope")
        }
        ("GET", "metadata/instance/compute/name", _, Some(machine)) if as_text => {
            Answer::bytes(name_of(machine))
        }
        ("GET", "metadata/attested/document", _, Some(machine))
            if nonce.len() <= 32 && nonce.chars().all(|c| c.is_ascii_alphanumeric()) =>
        {
            Answer::json(
                json!({"encoding": "pkcs7", "signature": attestation::with_nonce(machine, nonce, attestation::Signer::Azure)}),
            )
        }
        ("GET", "metadata/scheduledevents", _, Some(own)) => {
            // Each machine sees its neighbours' events too, and one of its own that is no reason to leave.
            let event = |machine: &super::Machine, kind: &str| json!({"EventId": machine.id, "EventType": kind, "Resources": [name_of(machine)]});
            let leaving = state
                .machines
                .iter()
                .filter(|it| !it.is_gone)
                .filter_map(|it| Some(event(it, it.notice?)));
            Answer::json(
                json!({"DocumentIncarnation": 1, "Events": Vec::from_iter([event(own, "Freeze")].into_iter().chain(leaving))}),
            )
        }
        ("POST", "metadata/scheduledevents", _, Some(_)) => {
            let id = request.json()["StartRequests"][0]["EventId"].take();
            let machine = state
                .machines
                .iter_mut()
                .find(|it| it.id == id && it.notice.is_some());
            machine.map_or(Answer::status(400), |machine| {
                machine.ends_at = Some(std::time::Instant::now());
                Answer::status(200)
            })
        }
        _ => Answer::status(404),
    }
}

/// One item of a list.
fn page(request: &Request, items: Vec<Value>) -> Answer {
    let index: usize = request.parameter("$skiptoken").parse().unwrap_or(0);
    let mut page = json!({"value": Vec::from_iter(items.get(index))});
    if index + 1 < items.len() {
        let mut query = request.query.clone();
        query.insert("$skiptoken".into(), (index + 1).to_string());
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .finish();
        page["nextLink"] = json!(format!(
            "https://{}:443/{}?{query}",
            request.host, request.path
        ));
    }
    Answer::json(page)
}

fn refusal(status: u16, code: &str, message: &str) -> Answer {
    Answer::json(json!({"error": {"code": code, "message": message}})).with_status(status)
}

fn not_found(request: &Request) -> Answer {
    refusal(
        404,
        "ResourceNotFound",
        &format!("{} was not found", request.path),
    )
}
