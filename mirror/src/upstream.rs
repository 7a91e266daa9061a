//! Asks a registry, and follows its redirects and its challenges.
//!
//! Each request has a connection of its own, to an address that its [`Permit`] has just allowed. A pool would let one
//! tenant use a connection that only another may make.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hashlink::LruCache;
use http::header::{ACCEPT, AUTHORIZATION, HOST, LOCATION, USER_AGENT, WWW_AUTHENTICATE};
use http::{HeaderMap, Method, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use url::{Origin, Position, Url};

use crate::{Digest, Error, Permit, Pull, unavailable};

pub const MANIFEST_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// For the head of an answer with all its redirects and tokens, and for each piece of its body.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const LARGEST_TOKEN_REPLY: usize = 64 << 10;
const TOKENS_KEPT: usize = 1024;

pub struct Upstream {
    tls: TlsConnector,
    /// Values of the `Authorization` header, by the hash of who may use each and by where it may go.
    authorizations: Mutex<LruCache<(Digest, Origin), SecretString>>,
}

impl Upstream {
    /// Trusts the host's roots, or those of `SSL_CERT_FILE`.
    pub fn new() -> Result<Self, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let config = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
        Ok(Self {
            tls: Arc::new(config).into(),
            authorizations: Mutex::new(LruCache::new(TOKENS_KEPT)),
        })
    }

    /// The registry's answer, if it is a 200.
    pub async fn ask(
        &self,
        permit: &dyn Permit,
        method: &Method,
        pull: &Pull,
    ) -> Result<Response<Incoming>, Error> {
        let ask = async {
            let mut url = Url::parse(&pull.url()).map_err(unavailable)?;
            let registry = url.origin();
            let login = permit.login().map(ExposeSecret::expose_secret);
            let holder =
                Digest::of(format!("{:?}", (permit.tenant(), login, &pull.repository)).as_bytes());
            let known = |url: &Url| {
                self.authorizations
                    .lock()
                    .get(&(holder, url.origin()))
                    .cloned()
            };
            // The registry may challenge, and so may a second one that it redirects to.
            let mut challengers = Vec::new();
            loop {
                let response = self.follow(permit, method, &mut url, known).await?;
                if response.status() != StatusCode::UNAUTHORIZED
                    || challengers.contains(&url.origin())
                    || challengers.len() == 2
                {
                    return only_success(response);
                }
                challengers.push(url.origin());
                let own = (url.origin() == registry).then_some(pull);
                let authorization = self.meet_challenge(permit, &response, own).await?;
                self.authorizations
                    .lock()
                    .insert((holder, url.origin()), authorization);
            }
        };
        in_time(ANSWER_TIMEOUT, ask).await
    }

    /// `own` is set if the challenge is the registry's own. Only then is the login used.
    async fn meet_challenge(
        &self,
        permit: &dyn Permit,
        response: &Response<Incoming>,
        own: Option<&Pull>,
    ) -> Result<SecretString, Error> {
        let login = permit.login().filter(|_| own.is_some());
        let basic: Option<SecretString> = login
            .map(|login| format!("Basic {}", BASE64_STANDARD.encode(login.expose_secret())).into());
        let Some(mut url) = token_url(response.headers(), own) else {
            return basic.ok_or(Error::Unauthorized);
        };
        let realm = url.origin();
        let only_there = |url: &Url| basic.clone().filter(|_| url.origin() == realm);
        let reply = only_success(
            self.follow(permit, &Method::GET, &mut url, only_there)
                .await?,
        )?;
        let reply: serde_json::Value =
            serde_json::from_slice(&read_whole(reply, LARGEST_TOKEN_REPLY).await?)
                .unwrap_or_default();
        let token = reply["token"].as_str().or(reply["access_token"].as_str());
        Ok(format!(
            "Bearer {}",
            token.ok_or(unavailable("its token service gave no token"))?
        )
        .into())
    }

    /// The first answer that is no redirect. `url` is left at where that came from.
    async fn follow(
        &self,
        permit: &dyn Permit,
        method: &Method,
        url: &mut Url,
        authorization: impl Fn(&Url) -> Option<SecretString>,
    ) -> Result<Response<Incoming>, Error> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(permit, method, url, authorization(url)).await?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|it| url.join(it.to_str().ok()?).ok());
            *url = location.ok_or(unavailable("it redirects to nowhere"))?;
        }
        Err(unavailable("its redirects are over the limit of 10"))
    }

    async fn send(
        &self,
        permit: &dyn Permit,
        method: &Method,
        url: &Url,
        authorization: Option<SecretString>,
    ) -> Result<Response<Incoming>, Error> {
        let server = url.host_str().zip(url.port_or_known_default());
        let (host, port) = server.ok_or(unavailable("it leads to no host"))?;
        let addresses = permit.addresses(host, port).await?;
        if url.scheme() != "https" {
            return Err(unavailable("it leads to a URL that is not HTTPS"));
        }
        let mut connected = Err(unavailable(format!("{host} has no IPv4 address")));
        for address in addresses {
            let connect = async {
                TcpStream::connect((address, port))
                    .await
                    .map_err(|cause| unavailable(format!("{host}: {cause}")))
            };
            connected = in_time(CONNECT_TIMEOUT, connect).await;
            if connected.is_ok() {
                break;
            }
        }
        let name = ServerName::try_from(host.to_owned()).map_err(unavailable)?;
        let stream = self.tls.connect(name, connected?).await;
        let stream =
            stream.map_err(|cause| unavailable(format!("TLS with {host} failed: {cause}")))?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
            .await
            .map_err(unavailable)?;
        tokio::spawn(connection);

        let mut request = http::Request::builder()
            .method(method)
            .uri(&url[Position::BeforePath..Position::AfterQuery])
            .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
            .header(USER_AGENT, concat!("postern/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, format!("{}, */*", MANIFEST_TYPES.join(", ")));
        if let Some(value) = authorization {
            request = request.header(AUTHORIZATION, value.expose_secret());
        }
        sender
            .send_request(request.body(Empty::<Bytes>::new()).map_err(unavailable)?)
            .await
            .map_err(unavailable)
    }
}

/// Where to get a token, if the challenge is for one. The registry's own token is only ever asked for a pull.
fn token_url(headers: &HeaderMap, own: Option<&Pull>) -> Option<Url> {
    let headers = headers.get_all(WWW_AUTHENTICATE).iter();
    let mut challenges = headers
        .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
        .flatten();
    let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
    let parameter = |name: &str| {
        let found = bearer
            .params
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.to_unescaped())
    };
    let mut url = Url::parse(&parameter("realm")?).ok()?;
    let scope = own
        .map(|pull| format!("repository:{}:pull", pull.repository.path()))
        .or(parameter("scope"));
    let query = [("service", parameter("service")), ("scope", scope)];
    url.query_pairs_mut().extend_pairs(
        query
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?))),
    );
    Some(url)
}

pub async fn read_whole(response: Response<Incoming>, limit: usize) -> Result<Bytes, Error> {
    let read = async {
        Limited::new(response.into_body(), limit)
            .collect()
            .await
            .map_err(unavailable)
    };
    Ok(in_time(ANSWER_TIMEOUT, read).await?.to_bytes())
}

pub async fn in_time<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    timeout(limit, work)
        .await
        .unwrap_or_else(|_| Err(unavailable(format!("no answer in {} s", limit.as_secs()))))
}

fn only_success(response: Response<Incoming>) -> Result<Response<Incoming>, Error> {
    match response.status() {
        StatusCode::OK => Ok(response),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Error::Unauthorized),
        StatusCode::NOT_FOUND => Err(Error::NotFound),
        StatusCode::TOO_MANY_REQUESTS => Err(Error::RateLimited),
        other => Err(unavailable(format!("it answers {other}"))),
    }
}
