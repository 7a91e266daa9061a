//! The console: pages that the hub renders, over the same operations and roles as the CLI.
//!
//! `routes` names each with the method that it stands for, and `guard` lets no other request through. A page is whole
//! without its script, which fetches it again whenever the hub says that something has changed.

mod guard;
mod html;
mod pages;
mod routes;
mod sign_in;
mod streams;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
pub use routes::routes;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::Core;
use crate::error::{Error, Result};
use crate::store::Actor;

/// On a request that came through `postern console`.
#[derive(Clone)]
pub struct Forwarded;

/// A request from a user who is signed in, and may make it.
pub struct Visit {
    core: Arc<Core>,
    actor: Actor,
    path: &'static str,
    /// Of the query, or of the form that was sent.
    fields: Vec<(String, String)>,
}

impl Visit {
    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.trim())
    }

    /// Empty if there is none.
    fn field(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_default()
    }

    fn given(&self, name: &str) -> Option<String> {
        Some(self.field(name).to_owned()).filter(|value| !value.is_empty())
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>> {
        let wrong = |_| Error::Invalid(format!("`{name}` must be a whole number, not {:?}", self.field(name)));
        self.given(name).map(|text| text.parse().map_err(wrong)).transpose()
    }

    /// For what to offer. What is done is checked again.
    fn may(&self, method: &str) -> bool {
        self.actor.may_call(method).is_ok()
    }
}

/// With a team's own certificate.
pub fn tls(chain: &Path, key: &Path) -> anyhow::Result<Arc<ServerConfig>> {
    let read = |path: &Path| {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::Ok(text.trim_start_matches('\u{feff}').as_bytes().to_owned())
    };
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(chain)?).collect();
    let certificates =
        certificates.ok().filter(|all| !all.is_empty()).context("--tls-cert holds no certificate as PEM")?;
    let key = PrivateKeyDer::from_pem_slice(&read(key)?).context("--tls-key holds no unencrypted key as PEM")?;
    let builder = ServerConfig::builder_with_provider(postern_proto::crypto());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13])?.with_no_client_auth();
    let mut config = builder.with_single_cert(certificates, key).context("--tls-cert and --tls-key are not a pair")?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(config.into())
}
