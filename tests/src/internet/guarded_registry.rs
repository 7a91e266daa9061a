//! A real registry as the public ones are run: behind TLS, with a token service, and with its blobs on a CDN.
//!
//! It serves what was pushed to the lab's plain [`Registry`]. The repositories under `private/` need [`LOGIN`].

use std::fs;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::extract::{Path, RawQuery};
use axum::response::{IntoResponse, Redirect};
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, StatusCode};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::json;

use super::web;
use crate::vm::registry::Registry;
use crate::{Host, Lab, Process};

pub const NAME: &str = "registry.example.org";
pub const LOGIN: &str = "robot:hunter2";
const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 40);
const SIDE_PORT: u16 = 9443;

pub struct GuardedRegistry {
    pub server: Process,
    cdn: Arc<Mutex<Cdn>>,
}

#[derive(Default)]
pub struct Cdn {
    /// The path and the headers of each request.
    pub requests: Vec<(String, HeaderMap)>,
    /// Whether it changes a byte of each blob.
    pub corrupts: bool,
    /// Where it sends each request on to.
    pub redirects_to: Option<String>,
}

impl GuardedRegistry {
    pub fn in_front_of(_: &Registry, lab: &Lab) -> Self {
        let host = &lab.internet.host;
        for name in [NAME, "auth.example.org", "cdn.example.org"] {
            lab.internet.zone.point(name, &[ADDRESS]);
        }
        // The lab's web server has port 443 of every address.
        host.sh(&format!(
            "ip address add {ADDRESS} dev lo
             nft 'table ip registry {{ chain in {{ type nat hook prerouting priority -100; ip daddr {ADDRESS} tcp dport 443 dnat to :5443; }}; }}'"
        ))
        .ok();
        let (certificate, key) = web::issue(NAME);
        let signer = rcgen::generate_simple_self_signed(["tokens".to_owned()]).unwrap();
        let config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": "registry"}},
            "http": {"addr": format!("{ADDRESS}:5443"), "tls": {"certificate": "guarded.crt", "key": "guarded.key"}},
            "auth": {"token": {
                "realm": format!("https://auth.example.org:{SIDE_PORT}/token"), "service": NAME, "issuer": "lab", "rootcertbundle": "tokens.crt",
            }},
            "middleware": {"storage": [{"name": "redirect", "options": {"baseurl": format!("https://cdn.example.org:{SIDE_PORT}")}}]},
        });
        for (name, text) in [
            ("guarded.crt", certificate),
            ("guarded.key", key),
            ("tokens.crt", signer.cert.pem()),
            ("guarded.yaml", config.to_string()),
        ] {
            fs::write(host.path(name), text).unwrap();
        }
        let cdn = Arc::<Mutex<Cdn>>::default();
        web::serve_tls(
            host,
            SIDE_PORT,
            tokens(&signer).merge(blobs(host, cdn.clone())),
        );
        let server = host.start(
            "guarded",
            host.command("docker-registry")
                .args(["serve", "guarded.yaml"]),
        );
        server.wait_for_log("listening on");
        Self { server, cdn }
    }

    pub fn cdn(&self) -> MutexGuard<'_, Cdn> {
        self.cdn.lock().unwrap()
    }
}

fn tokens(signer: &rcgen::CertifiedKey<rcgen::KeyPair>) -> Router {
    let key = EncodingKey::from_ec_der(&signer.signing_key.serialize_der());
    let mut header = Header::new(Algorithm::ES384);
    header.x5c = Some(vec![BASE64_STANDARD.encode(signer.cert.der())]);
    let issue = async move |RawQuery(query): RawQuery, headers: HeaderMap| {
        let has_login = headers
            .get("authorization")
            .is_some_and(|it| *it == format!("Basic {}", BASE64_STANDARD.encode(LOGIN)));
        let query = query.unwrap_or_default();
        let scopes = form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == "scope");
        let names = scopes.filter_map(|(_, scope)| Some(scope.split(':').nth(1)?.to_owned()));
        let granted = names.filter(|name| has_login || !name.starts_with("private/"));
        let access: Vec<_> = granted
            .map(|name| json!({"type": "repository", "name": name, "actions": ["pull"]}))
            .collect();
        let now = postern_os::clock::now();
        let claims = json!({"iss": "lab", "aud": NAME, "exp": now + 3600, "nbf": now - 60, "iat": now, "access": access});
        json!({"token": jsonwebtoken::encode(&header, &claims, &key).unwrap()}).to_string()
    };
    Router::new().route("/token", get(issue))
}

fn blobs(host: &Host, cdn: Arc<Mutex<Cdn>>) -> Router {
    let root = host.path("registry/docker");
    let send = async move |Path(path): Path<String>, headers: HeaderMap| {
        let mut cdn = cdn.lock().unwrap();
        cdn.requests.push((path.clone(), headers));
        match (&cdn.redirects_to, fs::read(root.join(path))) {
            (Some(url), _) => Redirect::temporary(url).into_response(),
            (None, Ok(mut bytes)) => {
                bytes[0] ^= u8::from(cdn.corrupts);
                bytes.into_response()
            }
            (None, Err(_)) => StatusCode::NOT_FOUND.into_response(),
        }
    };
    Router::new().route("/docker/{*path}", get(send))
}
