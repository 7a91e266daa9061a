//! Certificates and TLS settings, from the CAs in a machine config.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_talos::Signer;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{CertificateParams, DistinguishedName, DnType};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::Config;
use crate::serve;

pub struct Authority {
    certificate: String,
    /// The CA's key, which is empty on a worker.
    key: String,
}

/// Both in PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

/// The PEM that a config holds in base64.
pub fn decode(field: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(field).unwrap()
}

impl Authority {
    /// The one at a path like `machine.ca`.
    pub fn of(config: &Config, path: &str) -> Self {
        let [certificate, key] =
            ["crt", "key"].map(|part| config.text_at(&format!("{path}.{part}")).into());
        Self { certificate, key }
    }

    pub fn pem(&self) -> Vec<u8> {
        decode(&self.certificate)
    }

    /// Issues a client certificate. With `server_names` it is a server certificate too.
    pub fn issue(&self, group: &str, server_names: &[String]) -> Identity {
        let mut params = CertificateParams::new(server_names).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params
            .distinguished_name
            .push(DnType::OrganizationName, group);
        params
            .distinguished_name
            .push(DnType::CommonName, "stand-in");
        params.extended_key_usages = if server_names.is_empty() {
            vec![ClientAuth]
        } else {
            vec![ClientAuth, ServerAuth]
        };
        let (certificate, key) = Signer::new(&self.certificate, &self.key)
            .unwrap()
            .sign(&params)
            .unwrap();
        Identity {
            certificate: certificate.pem(),
            key: key.serialize_pem(),
        }
    }

    /// Trusts only this CA's servers.
    pub fn client(&self, identity: Option<&Identity>) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let builder = builder.with_root_certificates(self.roots());
        match identity {
            Some(identity) => builder
                .with_client_auth_cert(identity.chain(), identity.private_key())
                .unwrap(),
            None => builder.with_no_client_auth(),
        }
    }

    /// Admits only this CA's clients.
    pub fn server(&self, identity: &Identity) -> ServerConfig {
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots(), provider())
            .build()
            .unwrap();
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        builder
            .with_client_cert_verifier(verifier)
            .with_single_cert(identity.chain(), identity.private_key())
            .unwrap()
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(&self.pem()).unwrap())
            .unwrap();
        roots.into()
    }
}

impl Identity {
    pub fn self_signed(name: &str) -> Self {
        let made_up = rcgen::generate_simple_self_signed([name.into()]).unwrap();
        Self {
            certificate: made_up.cert.pem(),
            key: made_up.signing_key.serialize_pem(),
        }
    }

    /// Admits anyone.
    pub fn open_server(&self) -> ServerConfig {
        serve::tls_builder()
            .with_single_cert(self.chain(), self.private_key())
            .unwrap()
    }

    fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![CertificateDer::from_pem_slice(self.certificate.as_bytes()).unwrap()]
    }

    fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap()
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}
