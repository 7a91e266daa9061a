//! Bytes as real clients send them.

use std::sync::Arc;

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

/// A rustls client that offers only a post-quantum key share, which makes its hello longer than a segment.
pub fn tls_client(name: &str) -> ClientConnection {
    ClientConnection::new(tls_config(), name.to_owned().try_into().unwrap()).unwrap()
}

pub fn tls_config() -> Arc<ClientConfig> {
    let provider = CryptoProvider {
        kx_groups: vec![aws_lc_rs::kx_group::X25519MLKEM768],
        ..aws_lc_rs::default_provider()
    };
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file(crate::internet::CA_FILE).unwrap())
        .unwrap();
    let builder = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(&[&rustls::version::TLS13]);
    let mut config = builder
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".into()];
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config)
}

pub fn client_hello(name: &str) -> Vec<u8> {
    let mut hello = Vec::new();
    tls_client(name).write_tls(&mut hello).unwrap();
    hello
}

pub fn dns_query(name: &str) -> Vec<u8> {
    let mut message = Message::query();
    message.add_query(Query::query(
        Name::from_ascii(format!("{name}.")).unwrap(),
        RecordType::A,
    ));
    message.to_vec().unwrap()
}
