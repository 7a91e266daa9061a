//! The certificates that the hub serves. Each is renewed while the hub runs, at the first handshake after it is due.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::base::keys::Keys;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A certificate is good for this long before and after its making, since kubectl and talosctl go by their own clocks.
const GOOD_FOR: Duration = DAY.saturating_mul(30);
const BETWEEN_READINGS: Duration = Duration::from_secs(5);

struct Renewing<F> {
    make: F,
    every: Duration,
    /// With the time of the last attempt.
    latest: Mutex<(Arc<CertifiedKey>, SystemTime)>,
}

/// From the hub's CA, with a new key each day. Clients trust the CA's pin, and so notice nothing.
pub fn own(
    keys: &Arc<Keys>,
    names: Vec<String>,
    protocol: &[u8],
) -> anyhow::Result<Arc<ServerConfig>> {
    let keys = keys.clone();
    Renewing::new(DAY, move |now| keys.certify(&names, life_from(now)))?.serve(protocol)
}

/// A team's own, from files that another program may replace.
pub fn from_files((chain, key): (PathBuf, PathBuf)) -> anyhow::Result<Arc<ServerConfig>> {
    Renewing::new(BETWEEN_READINGS, move |_| read_pair(&chain, &key))?.serve(b"http/1.1")
}

fn life_from(now: SystemTime) -> Range<SystemTime> {
    (now - GOOD_FOR).max(SystemTime::UNIX_EPOCH)..now + GOOD_FOR
}

fn read_pair(chain: &Path, key: &Path) -> anyhow::Result<CertifiedKey> {
    let read = |path: &Path| {
        postern_os::read_text(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read(chain)?.as_bytes()).collect();
    let certificates = certificates
        .ok()
        .filter(|all| !all.is_empty())
        .context("--tls-cert holds no certificate as PEM")?;
    let key = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes())
        .context("--tls-key holds no unencrypted key as PEM")?;
    CertifiedKey::from_der(certificates, key, &postern_proto::crypto())
        .context("--tls-cert and --tls-key are not a pair")
}

impl<F: Fn(SystemTime) -> anyhow::Result<CertifiedKey> + Send + Sync + 'static> Renewing<F> {
    fn new(every: Duration, make: F) -> anyhow::Result<Self> {
        let now = SystemTime::now();
        Ok(Self {
            latest: Mutex::new((make(now)?.into(), now)),
            make,
            every,
        })
    }

    fn serve(self, protocol: &[u8]) -> anyhow::Result<Arc<ServerConfig>> {
        let mut config = ServerConfig::builder_with_provider(postern_proto::crypto())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(self));
        config.alpn_protocols = vec![protocol.into()];
        Ok(config.into())
    }

    fn at(&self, now: SystemTime) -> Arc<CertifiedKey> {
        let (certificate, tried_at) = &mut *self.latest.lock();
        // It is also due once the clock has been set back.
        if !now
            .duration_since(*tried_at)
            .is_ok_and(|age| age < self.every)
        {
            *tried_at = now;
            match (self.make)(now) {
                Ok(new) => *certificate = new.into(),
                Err(cause) => tracing::warn!(
                    "a certificate cannot be renewed, so the last one is served: {cause:#}"
                ),
            }
        }
        certificate.clone()
    }
}

impl<F: Fn(SystemTime) -> anyhow::Result<CertifiedKey> + Send + Sync + 'static> ResolvesServerCert
    for Renewing<F>
{
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.at(SystemTime::now()))
    }
}

impl<F> fmt::Debug for Renewing<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Renewing")
            .field("every", &self.every)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use postern_os::clock::SystemClock;
    use postern_store::{Location, Sealer, Store};
    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    #[tokio::test]
    async fn a_client_that_checks_dates_is_served_for_years_and_after_the_clock_is_set_back() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(
            Location::File(dir.path().join("db")),
            Sealer::new(&[1; 32]),
            Arc::new(SystemClock),
        )
        .await
        .unwrap();
        let keys = Keys::load(&mut store.write().await.unwrap()).await.unwrap();
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(keys.ca_pem().as_bytes()).unwrap())
            .unwrap();
        let client =
            WebPkiServerVerifier::builder_with_provider(roots.into(), postern_proto::crypto())
                .build()
                .unwrap();
        let is_good = |served: &CertifiedKey, at: SystemTime| {
            let at = UnixTime::since_unix_epoch(at.duration_since(SystemTime::UNIX_EPOCH).unwrap());
            client
                .verify_server_cert(&served.cert[0], &[], &"hub".try_into().unwrap(), &[], at)
                .is_ok()
        };

        let hub = Renewing::new(DAY, move |now| {
            keys.certify(&["hub".into()], life_from(now))
        })
        .unwrap();
        let start = SystemTime::now();
        let first = hub.at(start);
        assert_eq!(hub.at(start + DAY / 2).cert, first.cert);
        assert!(!is_good(&first, start + DAY * 31));
        for day in [1, 2, 31, 4000, 100] {
            let (now, served) = (start + DAY * day, hub.at(start + DAY * day));
            assert_ne!(served.key.public_key(), first.key.public_key());
            assert!(
                [now - DAY * 28, now, now + DAY * 28]
                    .into_iter()
                    .all(|at| is_good(&served, at)),
                "{day}"
            );
        }
    }
}
