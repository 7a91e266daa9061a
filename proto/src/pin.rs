//! Trusting a hub by the hash of its CA's public key, and by nothing else.

use std::fmt;
use std::str::FromStr;

use ring::digest::{SHA256, digest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// The name in every hub's certificate. Whatever else the CA may sign cannot pass for a hub.
pub const HUB_NAME: &str = "hub.postern.internal";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pin([u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error("a pin is `sha256:` and 64 hexadecimal digits, as `postern tokens create` prints it")]
pub struct InvalidPin;

impl Pin {
    pub fn of(ca: &CertificateDer<'_>) -> Result<Self, Error> {
        let hash = digest(
            &SHA256,
            &ParsedCertificate::try_from(ca)?.subject_public_key_info(),
        );
        Ok(Self(std::array::from_fn(|index| hash.as_ref()[index])))
    }

    pub(crate) fn verifier(self) -> impl ServerCertVerifier {
        Verifier {
            pin: self,
            algorithms: crate::crypto().signature_verification_algorithms,
        }
    }
}

impl FromStr for Pin {
    type Err = InvalidPin;

    fn from_str(text: &str) -> Result<Self, InvalidPin> {
        let digits = text.trim().strip_prefix("sha256:").ok_or(InvalidPin)?;
        hex::FromHex::from_hex(digits)
            .map(Self)
            .map_err(|_| InvalidPin)
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(self.0))
    }
}

#[derive(Debug)]
struct Verifier {
    pin: Pin,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = chain
            .iter()
            .find(|ca| Pin::of(ca) == Ok(self.pin))
            .ok_or(CertificateError::UnknownIssuer)?;
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone())?;

        let leaf = ParsedCertificate::try_from(leaf)?;
        let verify_at = |time| {
            verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &[], time, self.algorithms.all)
        };
        // A node's clock may be wrong until it has a tunnel to set it through, so any time in the leaf's life will do.
        match verify_at(now) {
            Err(Error::InvalidCertificate(
                CertificateError::ExpiredContext {
                    not_after: time, ..
                }
                | CertificateError::NotValidYetContext {
                    not_before: time, ..
                },
            )) => verify_at(time),
            verdict => verdict,
        }?;
        verify_server_name(&leaf, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("a hub speaks TLS 1.3".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd,
    };

    use super::*;

    fn ca() -> CertifiedIssuer<'static, KeyPair> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    }

    fn accepts(
        pinned: &CertificateDer<'_>,
        signer: &CertifiedIssuer<'_, KeyPair>,
        name: &str,
        year: u64,
    ) -> bool {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.not_before = date_time_ymd(2020, 1, 1);
        params.not_after = date_time_ymd(2030, 1, 1);
        let leaf = params
            .signed_by(&KeyPair::generate().unwrap(), signer)
            .unwrap();
        let chain = [signer.der().clone(), pinned.clone()];
        let now = UnixTime::since_unix_epoch(Duration::from_secs((year - 1970) * 365 * 86_400));
        let verifier = Pin::of(pinned).unwrap().verifier();
        verifier
            .verify_server_cert(leaf.der(), &chain, &HUB_NAME.try_into().unwrap(), &[], now)
            .is_ok()
    }

    #[test]
    fn the_pinned_hub_is_trusted_whatever_the_clock_says() {
        let ca = ca();
        assert!(
            [1970, 2025, 2090]
                .into_iter()
                .all(|year| accepts(ca.der(), &ca, HUB_NAME, year))
        );
    }

    #[test]
    fn showing_the_pinned_certificate_is_not_enough() {
        assert!([1970, 2025, 2090].into_iter().all(|year| !accepts(
            ca().der(),
            &ca(),
            HUB_NAME,
            year
        )));
    }

    #[test]
    fn another_certificate_of_the_same_ca_is_no_hub() {
        let ca = ca();
        assert!(!accepts(ca.der(), &ca, "gateway.postern.internal", 2025));
    }
}
