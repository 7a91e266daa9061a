//! An OpenID provider that can be made to lie, which no real one can. The lab has the real one.

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::{Mutex, MutexGuard};
use postern_os::clock::now;
use postern_os::random::new_id;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub const CLIENT_ID: &str = "postern";

pub struct FakeProvider {
    pub url: String,
    directory: Arc<Mutex<Directory>>,
    _server: JoinSet<()>,
}

pub struct Directory {
    url: String,
    /// The claims of each person, by `sub`.
    pub people: HashMap<String, Value>,
    pub is_down: bool,
    /// Makes the ID token from its claims, in place of the provider.
    pub forger: Option<Box<dyn Fn(Value) -> String + Send>>,
    pub key: SigningKey,
    /// Each code or refresh token is good once. It has its `sub`, and the request that it came from.
    grants: HashMap<String, (String, HashMap<String, String>)>,
}

#[derive(Clone)]
pub struct SigningKey {
    id: String,
    key: EncodingKey,
}

impl FakeProvider {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let directory = Arc::new(Mutex::new(Directory {
            url: url.clone(),
            people: HashMap::new(),
            is_down: false,
            forger: None,
            key: SigningKey::new(),
            grants: HashMap::new(),
        }));
        let routes = Router::new().fallback(answer).with_state(directory.clone());
        let mut server = JoinSet::new();
        server.spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self {
            url,
            directory,
            _server: server,
        }
    }

    pub fn directory(&self) -> MutexGuard<'_, Directory> {
        self.directory.lock()
    }

    pub fn add(&self, subject: &str, email: &str, groups: &[&str]) {
        let claims =
            json!({"sub": subject, "email": email, "email_verified": true, "groups": groups});
        self.directory().people.insert(subject.into(), claims);
    }

    /// Signs `subject` in at `url`, and returns the query that the browser goes back with.
    pub fn authorize(&self, url: &str, subject: &str) -> String {
        let request = fields(url.split_once('?').unwrap().1);
        assert_eq!(request["code_challenge_method"], "S256");
        let callback = format!("code={}&state={}", request["nonce"], request["state"]);
        self.directory()
            .grants
            .insert(request["nonce"].clone(), (subject.into(), request));
        callback
    }
}

impl Directory {
    pub fn rotate_key(&mut self) {
        self.key = SigningKey::new();
    }

    fn redeem(&mut self, form: &HashMap<String, String>) -> Option<Value> {
        let (subject, request) = self
            .grants
            .remove(form.get("code").or(form.get("refresh_token"))?)?;
        let mut claims = self.people.get(&subject)?.clone();
        if form["grant_type"] == "authorization_code" {
            let digest =
                ring::digest::digest(&ring::digest::SHA256, form["code_verifier"].as_bytes());
            if BASE64_URL_SAFE_NO_PAD.encode(digest) != request["code_challenge"]
                || form["redirect_uri"] != request["redirect_uri"]
            {
                return None;
            }
            claims["nonce"] = json!(request["nonce"]);
        }
        claims["iss"] = json!(self.url);
        claims["aud"] = json!(CLIENT_ID);
        claims["exp"] = json!(now() + 3600);
        let id_token = match &self.forger {
            Some(forge) => forge(claims),
            None => self.key.sign(&claims),
        };
        let refresh_token = new_id();
        self.grants
            .insert(refresh_token.clone(), (subject, request));
        Some(
            json!({"id_token": id_token, "access_token": "a", "refresh_token": refresh_token, "expires_in": 3600}),
        )
    }
}

impl SigningKey {
    fn new() -> Self {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        Self {
            id: new_id(),
            key: EncodingKey::from_ec_der(key.to_pkcs8v1().unwrap().as_ref()),
        }
    }

    /// Another key under the same id.
    pub fn impostor(&self) -> Self {
        Self {
            id: self.id.clone(),
            ..Self::new()
        }
    }

    pub fn sign(&self, claims: &Value) -> String {
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(self.id.clone());
        jsonwebtoken::encode(&header, claims, &self.key).unwrap()
    }
}

async fn answer(
    State(directory): State<Arc<Mutex<Directory>>>,
    uri: Uri,
    body: String,
) -> (StatusCode, String) {
    let mut directory = directory.lock();
    let url = &directory.url;
    let document = match uri.path() {
        _ if directory.is_down => return (StatusCode::BAD_GATEWAY, "<html>".into()),
        "/.well-known/openid-configuration" => Some(json!({
            "issuer": url, "jwks_uri": format!("{url}/keys"),
            "authorization_endpoint": format!("{url}/authorize"), "token_endpoint": format!("{url}/token"),
        })),
        "/keys" => {
            let mut key = Jwk::from_encoding_key(&directory.key.key, Algorithm::ES256).unwrap();
            key.common.key_id = Some(directory.key.id.clone());
            Some(json!({"keys": [{"kty": "unheard-of"}, key]}))
        }
        _ => directory.redeem(&fields(&body)),
    };
    match document {
        Some(document) => (StatusCode::OK, document.to_string()),
        None => (
            StatusCode::BAD_REQUEST,
            json!({"error": "invalid_grant"}).to_string(),
        ),
    }
}

fn fields(form: &str) -> HashMap<String, String> {
    form_urlencoded::parse(form.as_bytes())
        .into_owned()
        .collect()
}
