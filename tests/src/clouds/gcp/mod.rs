//! Stands in for GCP. It records each call to an API, to be checked against Google's discovery documents.

mod compute;
pub mod identity;
mod storage;

use std::fs::OpenOptions;
use std::io::Write;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::State;
use super::request::{Answer, Request};
use crate::{DIR, Output, sandbox};

pub const METADATA: &str = "10.20.0.1:8170";
pub const PROJECT: &str = "acme-prod";
pub const REGION: &str = "europe-west1";
pub const ZONE: &str = "europe-west1-b";
pub const IDENTITY_PROVIDER: &str =
    "projects/123456789012/locations/global/workloadIdentityPools/postern/providers/hub";
pub(super) const HOSTS: [&str; 6] = [
    "compute.googleapis.com",
    "iamcredentials.googleapis.com",
    "secretmanager.googleapis.com",
    "storage.googleapis.com",
    "sts.googleapis.com",
    "www.googleapis.com",
];
const HUB_ROLE: &str = include_str!("../../../../infra/modules/gcp/edge/policies/hub.json");
const INFRA_ROLE: &str = include_str!("../../../../infra/modules/gcp/edge/policies/infra.json");

/// Writes a `gcloud` that knows one command.
pub(super) fn log_in() {
    let config = json!({"configuration": {"properties": {"core": {"project": PROJECT}}}, "credential": {"access_token": "fake-person"}});
    let script = format!(
        "#!/bin/sh\n[ \"$1 $2 $4\" = 'config config-helper --format=json' ] && echo '{config}'\n"
    );
    sandbox::write_script(format!("{DIR}/bin/gcloud").as_ref(), &script);
}

/// Checks every call so far, and its reply, against the discovery documents in Google's Python client.
pub fn assert_calls_fit_the_discovery_documents() {
    let script = super::script("fit_discovery.py");
    Output::of(Command::new("cloud-python").args([script, format!("{DIR}/gcp.jsonl")])).ok();
}

pub(super) fn answer(state: &mut State, request: &Request) -> Answer {
    if request.host == METADATA {
        return identity::metadata(state, request);
    } else if request.host == "www.googleapis.com" {
        return identity::keys(request);
    }
    let answer = match request.host.split('.').next().unwrap() {
        "sts" => exchange(state, request),
        _ if !request.token().starts_with("fake-") => {
            refusal(401, "authError", "Invalid Credentials")
        }
        "compute" => compute::answer(state, request).unwrap_or_else(|refusal| refusal),
        "storage" => storage::answer(state, request).unwrap_or_else(|refusal| refusal),
        "iamcredentials"
            if request.path.contains(&format!(
                "/postern-infra@{PROJECT}.iam.gserviceaccount.com:"
            )) =>
        {
            Answer::json(json!({"accessToken": "fake-infra"}))
        }
        "secretmanager" => secrets(state, request),
        _ => not_found(request),
    };
    let is_json = answer.status == 200
        && answer
            .headers
            .iter()
            .any(|(name, _)| *name == "content-type");
    let reply: Value = if is_json {
        serde_json::from_slice(&answer.body).unwrap()
    } else {
        Value::Null
    };
    let body = if request
        .header("content-type")
        .starts_with("application/json")
    {
        request.json()
    } else {
        Value::Null
    };
    let record = json!({"host": request.host, "method": request.method, "path": request.path, "query": request.query, "body": body, "reply": reply});
    let mut log = OpenOptions::new()
        .append(true)
        .create(true)
        .open(format!("{DIR}/gcp.jsonl"))
        .unwrap();
    log.write_all(format!("{record}\n").as_bytes()).unwrap();
    answer
}

/// The hub and OpenTofu have only the roles that the edge module gives them.
fn require(request: &Request, permission: &str) -> Result<(), Answer> {
    let role = match request.token() {
        "fake-person" => return Ok(()),
        "fake-hub" => HUB_ROLE,
        "fake-infra" => INFRA_ROLE,
        _ => "",
    };
    match role.contains(&format!("\"{permission}\"")) {
        true => Ok(()),
        false => Err(refusal(
            403,
            "forbidden",
            &format!("Required '{permission}' permission"),
        )),
    }
}

fn exchange(state: &mut State, request: &Request) -> Answer {
    let body = request.json();
    if body["audience"] != format!("//iam.googleapis.com/{IDENTITY_PROVIDER}") {
        return Answer::json(
            json!({"error": "invalid_target", "error_description": "There is no such provider"}),
        )
        .with_status(400);
    }
    state.secrets.insert(
        "the hub's own token".into(),
        body["subjectToken"].as_str().unwrap().into(),
    );
    Answer::json(json!({"access_token": "fake-hub", "expires_in": 3600, "token_type": "Bearer"}))
}

fn secrets(state: &mut State, request: &Request) -> Answer {
    let path = request.path.trim_start_matches("v1/");
    if request.token() == "fake-gateway" && !(path.contains("-join-") && request.method == "GET") {
        return refusal(403, "forbidden", "Permission denied");
    } else if let Some(name) = path.strip_suffix(":addVersion") {
        let value = BASE64_STANDARD
            .decode(request.json()["payload"]["data"].as_str().unwrap())
            .unwrap();
        state
            .secrets
            .insert(name.into(), String::from_utf8(value).unwrap());
        return Answer::json(json!({"name": format!("{name}/versions/1")}));
    }
    match path
        .strip_suffix("/versions/latest:access")
        .and_then(|name| state.secrets.get(name))
    {
        Some(value) => Answer::json(json!({"payload": {"data": BASE64_STANDARD.encode(value)}})),
        None => not_found(request),
    }
}

/// One item of a list.
fn page(request: &Request, field: &str, items: Vec<Value>) -> Answer {
    let index: usize = request
        .parameter("pageToken")
        .trim_start_matches("page/+")
        .parse()
        .unwrap_or(0);
    let mut page = json!({});
    if let Some(item) = items.get(index) {
        page[field] = json!([item]);
    }
    if index + 1 < items.len() {
        page["nextPageToken"] = json!(format!("page/+{}", index + 1));
    }
    Answer::json(page)
}

fn refusal(code: u16, reason: &str, message: &str) -> Answer {
    Answer::json(json!({"error": {"code": code, "message": message, "errors": [{"reason": reason, "message": message}]}})).with_status(code)
}

fn not_found(request: &Request) -> Answer {
    refusal(
        404,
        "notFound",
        &format!("The resource '{}' was not found", request.path),
    )
}
