//! A web server that has a certificate for any name, and sends bytes whose hash is known.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::routing::{get, put};
use axum::{Extension, Router};
use futures_util::{StreamExt, stream};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ring::digest::{Context, SHA256};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::{Host, serve};

pub const CA_FILE: &str = "/run/lab/ca.pem";
/// The number of bytes that a slow download sends, ten times a second.
const SLOW_CHUNK_LEN: u64 = 20_000;

/// The block that downloads repeat. Its length is a prime, so that misplaced bytes change the digest.
static BLOCK: LazyLock<Bytes> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    (0..262_139).map(|_| random.u8(..)).collect()
});

static CA: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "Lab CA");
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
});

/// The SHA-256 of what `/bytes/LEN` sends, in hexadecimal.
pub fn digest(len: u64) -> String {
    hash(pieces(len))
}

pub fn slow_url(seconds: u64) -> String {
    format!("https://files.example.com/slow/{seconds}")
}

pub fn slow_digest(seconds: u64) -> String {
    hash(drips(seconds))
}

pub(super) fn serve(host: &Host) {
    std::fs::write(CA_FILE, CA.pem()).unwrap();
    for port in [443, 8443] {
        serve_tls(host, port, routes());
    }
    serve_plain(host, 80);
}

pub(super) fn serve_tls(host: &Host, port: u16, routes: Router) {
    serve_any_name(listen(host, port), routes);
}

pub(crate) fn serve_any_name(listener: TcpListener, routes: Router) {
    let tls = serve::tls_builder().with_cert_resolver(Arc::new(AnyName));
    serve::http(listener, Some(tls), routes, |_| true);
}

/// A certificate and its key, as PEM.
pub(crate) fn issue(name: &str) -> (String, String) {
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([name.to_owned()])
        .unwrap()
        .signed_by(&key, &*CA)
        .unwrap();
    (certificate.pem(), key.serialize_pem())
}

/// The same pages with no TLS, on any host.
pub fn serve_plain(host: &Host, port: u16) {
    serve::http(listen(host, port), None, routes(), |_| true);
}

/// On IPv4 and IPv6.
fn listen(host: &Host, port: u16) -> TcpListener {
    host.inside(|| {
        TcpListener::bind(("::", port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))
            .unwrap()
    })
}

fn routes() -> Router {
    let slow = async |Path(seconds): Path<u64>| {
        Body::from_stream(stream::iter(drips(seconds)).then(async |drip| {
            tokio::time::sleep(Duration::from_millis(100)).await;
            Ok::<_, Infallible>(drip)
        }))
    };
    let upload = async |body: Body| {
        let (mut chunks, mut hash) = (body.into_data_stream(), Context::new(&SHA256));
        while let Some(Ok(chunk)) = chunks.next().await {
            hash.update(&chunk);
        }
        hex::encode(hash.finish())
    };
    super::images::routes()
        .route(
            "/",
            get(async |Extension(from): Extension<SocketAddr>| {
                from.ip().to_canonical().to_string()
            }),
        )
        .route(
            "/bytes/{len}",
            get(async |Path(len)| {
                Body::from_stream(stream::iter(pieces(len)).map(Ok::<_, Infallible>))
            }),
        )
        .route("/slow/{seconds}", get(slow))
        .route("/sha256", put(upload))
}

pub(super) fn pieces(len: u64) -> impl Iterator<Item = Bytes> {
    (0..len)
        .step_by(BLOCK.len())
        .map(move |sent| BLOCK.slice(..BLOCK.len().min((len - sent) as usize)))
}

fn drips(seconds: u64) -> impl Iterator<Item = Bytes> {
    (0..seconds as usize * 10).map(|start| BLOCK.slice(start..start + SLOW_CHUNK_LEN as usize))
}

fn hash(pieces: impl Iterator<Item = Bytes>) -> String {
    let mut hash = Context::new(&SHA256);
    pieces.for_each(|piece| hash.update(&piece));
    hex::encode(hash.finish())
}

#[derive(Debug)]
struct AnyName;

impl ResolvesServerCert for AnyName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (key, name) = (
            KeyPair::generate().ok()?,
            hello.server_name().unwrap_or("unnamed"),
        );
        let certificate = CertificateParams::new([name.to_owned()])
            .ok()?
            .signed_by(&key, &*CA)
            .ok()?;
        let (key, provider) = (
            PrivatePkcs8KeyDer::from(key.serialize_der()),
            rustls::crypto::aws_lc_rs::default_provider(),
        );
        CertifiedKey::from_der(vec![certificate.into()], key.into(), &provider)
            .ok()
            .map(Arc::new)
    }
}
