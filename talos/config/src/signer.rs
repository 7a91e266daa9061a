//! A cluster's CA put to use: it signs a client's certificate, and vouches for a node's.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PKCS_ED25519, PublicKeyData,
};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use time::OffsetDateTime;

/// How much a certificate is backdated, for nodes whose clocks are a little behind.
const CLOCK_SLACK: Duration = Duration::from_secs(10 * 60);

pub struct Signer {
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

/// Why a key cannot be used. The message never quotes the key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(String);

impl Signer {
    /// The certificate and the key are base64 of PEM, as a machine config has them.
    pub fn new(certificate: &str, key: &str) -> Result<Self, KeyError> {
        let fault = |why: &str| KeyError(why.into());
        let key = decode(key).and_then(|pem| key_pair(&pem));
        let key = key.ok_or_else(|| fault("its key is not an Ed25519, P-256 or RSA key"))?;
        let certificate = decode(certificate)
            .map(pem::Pem::into_contents)
            .unwrap_or_default();
        let (_, parsed) = x509_parser::parse_x509_certificate(&certificate)
            .map_err(|_| fault("its certificate is damaged"))?;
        if parsed.public_key().subject_public_key.data != key.der_bytes() {
            return Err(fault("its key is not its certificate's"));
        }
        let certificate = CertificateDer::from(certificate);
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&certificate, key).map_err(KeyError::from_cause)?,
            certificate,
        })
    }

    /// Makes a key of the CA's own kind, and a certificate for it.
    pub fn sign(
        &self,
        params: &CertificateParams,
    ) -> Result<(rcgen::Certificate, KeyPair), KeyError> {
        let kind = if self.issuer.key().algorithm() == &PKCS_ED25519 {
            &PKCS_ED25519
        } else {
            &PKCS_ECDSA_P256_SHA256
        };
        let key = KeyPair::generate_for(kind).map_err(KeyError::from_cause)?;
        Ok((
            params
                .signed_by(&key, &self.issuer)
                .map_err(KeyError::from_cause)?,
            key,
        ))
    }

    /// A TLS client config for `name` in `group`, with a new certificate that lasts `life`. The server must have one of
    /// `server_names`.
    pub fn client(
        &self,
        (name, group): (&str, &str),
        life: Duration,
        server_names: &[String],
    ) -> Result<ClientConfig, KeyError> {
        let mut params = CertificateParams::default();
        let now = OffsetDateTime::now_utc();
        params.distinguished_name = DistinguishedName::new();
        params
            .distinguished_name
            .push(DnType::OrganizationName, group);
        params.distinguished_name.push(DnType::CommonName, name);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.not_before = now - CLOCK_SLACK;
        params.not_after = now + life;
        let (certificate, key) = self.sign(&params)?;

        let provider = Arc::new(crate::crypto());
        let mut roots = RootCertStore::empty();
        roots
            .add(self.certificate.clone())
            .map_err(KeyError::from_cause)?;
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
        let names = server_names
            .iter()
            .filter_map(|name| name.clone().try_into().ok())
            .collect();
        let verifier = AnyOf {
            names,
            verifier: verifier.map_err(KeyError::from_cause)?,
        };
        ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(KeyError::from_cause)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_auth_cert(
                vec![certificate.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )
            .map_err(KeyError::from_cause)
    }
}

impl KeyError {
    fn from_cause(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

pub(crate) fn decode(text: &str) -> Option<pem::Pem> {
    pem::parse(BASE64_STANDARD.decode(text).ok()?).ok()
}

/// Talos keeps each kind of key in that kind's own form, and rcgen reads only PKCS#8.
pub(crate) fn key_pair(pem: &pem::Pem) -> Option<KeyPair> {
    let der = pem.contents();
    let pkcs8 = match pem.tag() {
        "EC PRIVATE KEY" => {
            let key =
                EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_ASN1_SIGNING, der).ok()?;
            key.to_pkcs8v1().ok()?.as_ref().to_vec()
        }
        "RSA PRIVATE KEY" => rsa::KeyPair::from_der(der)
            .ok()?
            .as_der()
            .ok()?
            .as_ref()
            .to_vec(),
        _ => der.to_vec(),
    };
    KeyPair::try_from(pkcs8).ok()
}

/// The usual checks, for any one of several names: a patch may change a node's host name, and DHCP its address.
#[derive(Debug)]
struct AnyOf {
    names: Vec<ServerName<'static>>,
    verifier: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for AnyOf {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verdicts = self.names.iter().map(|name| {
            self.verifier
                .verify_server_cert(leaf, chain, name, ocsp, now)
        });
        verdicts
            .reduce(Result::or)
            .unwrap_or(Err(rustls::CertificateError::NotValidForName.into()))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier
            .verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier
            .verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Secrets;

    #[test]
    fn a_node_is_trusted_only_under_its_clusters_ca_and_by_one_of_its_own_names() {
        let secrets = Secrets::generate().unwrap();
        let ours = secrets.talos_signer().unwrap();
        let other = secrets.kubernetes_signer().unwrap();
        let trusts = |signer: &Signer, name: &str| {
            let (leaf, _) = signer
                .sign(&CertificateParams::new([name.to_owned()]).unwrap())
                .unwrap();
            let mut roots = RootCertStore::empty();
            roots.add(ours.certificate.clone()).unwrap();
            let verifier =
                WebPkiServerVerifier::builder_with_provider(roots.into(), crate::crypto().into());
            let names = ["10.0.0.5", "node5"]
                .map(|name| name.try_into().unwrap())
                .into();
            let verifier = AnyOf {
                names,
                verifier: verifier.build().unwrap(),
            };
            verifier
                .verify_server_cert(
                    leaf.der(),
                    &[],
                    &name.try_into().unwrap(),
                    &[],
                    UnixTime::now(),
                )
                .is_ok()
        };
        assert!(trusts(&ours, "10.0.0.5") && trusts(&ours, "node5"));
        assert!(!trusts(&ours, "10.0.0.6") && !trusts(&other, "node5"));
    }
}
