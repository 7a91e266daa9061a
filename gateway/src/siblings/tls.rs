//! Mutual TLS between gateways, by raw public keys (RFC 7250). The hub says which key is whose, so nothing expires.

use std::sync::Arc;

use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// What comes before the seed in an Ed25519 key's PKCS #8 form (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Clone)]
pub struct Key(Arc<CertifiedKey>);

/// The only keys that the other end may have.
#[derive(Debug)]
struct Expected(Vec<Vec<u8>>);

impl Key {
    pub fn from_seed(seed: &[u8; 32]) -> Result<Self, Error> {
        let private = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, seed].concat());
        let private = postern_proto::crypto()
            .key_provider
            .load_private_key(private.into())?;
        let public = private
            .public_key()
            .ok_or(Error::General("the key has no public half".into()))?
            .to_vec();
        Ok(Self(CertifiedKey::new(vec![public.into()], private).into()))
    }

    pub fn public(&self) -> Vec<u8> {
        self.0.cert[0].to_vec()
    }

    pub fn acceptor(&self, callers: Vec<Vec<u8>>) -> Result<TlsAcceptor, Error> {
        let config = ServerConfig::builder_with_provider(postern_proto::crypto())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(Expected(callers)))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(
                self.0.clone(),
            )));
        Ok(Arc::new(config).into())
    }

    pub fn connector(&self, called: Vec<u8>) -> Result<TlsConnector, Error> {
        let config = ClientConfig::builder_with_provider(postern_proto::crypto())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Expected(vec![called])))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                self.0.clone(),
            )));
        Ok(Arc::new(config).into())
    }
}

impl Expected {
    fn check(&self, shown: &[u8]) -> Result<(), Error> {
        self.0
            .iter()
            .any(|key| key == shown)
            .then_some(())
            .ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// What the two kinds of verifier have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("only TLS 1.3 is offered".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = postern_proto::crypto().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &key.as_ref().into(),
                signature,
                &algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Expected {
    signatures!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Expected {
    signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_connection_needs_each_end_to_have_the_key_that_the_other_expects() {
    let [server, client, stranger] = [1, 2, 3].map(|seed| Key::from_seed(&[seed; 32]).unwrap());
    let forger =
        |victim: &Key| Key(CertifiedKey::new(victim.0.cert.clone(), stranger.0.key.clone()).into());
    let false_server = forger(&server);
    let false_client = forger(&client);
    for (answers, calls, connects) in [
        (&server, &client, true),
        (&stranger, &client, false),
        (&server, &stranger, false),
        (&false_server, &client, false),
        (&server, &false_client, false),
    ] {
        let (near, far) = tokio::io::duplex(1 << 16);
        let accept = answers.acceptor(vec![client.public()]).unwrap().accept(far);
        let connect = calls
            .connector(server.public())
            .unwrap()
            .connect("gateway".try_into().unwrap(), near);
        let (accepted, connected) = tokio::join!(accept, connect);
        assert_eq!(accepted.is_ok() && connected.is_ok(), connects);
    }
}
