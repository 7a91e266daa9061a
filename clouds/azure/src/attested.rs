//! Verifies the document with which a virtual machine shows which machine it is.
//!
//! The signature, the name and the chain are all checked on one and the same certificate.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_cloud::{Error, ProvenInstance, Result};
use postern_os::clock::Timestamp;
use postern_rest::{Call, Http};
use ring::digest::{SHA256, digest};
use rustls::pki_types::{CertificateDer, UnixTime};
use serde::Deserialize;
use tokio::sync::Mutex;
use webpki::ring::RSA_PKCS1_2048_8192_SHA256;
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage, anchor_from_trusted_cert};
use x509_parser::prelude::{GeneralName, ParsedExtension, parse_x509_certificate};

use crate::envelope::Envelope;

const SIGNER: &str = "metadata.azure.com";
/// Any CA that a browser trusts could issue that name. So only these keys are roots, each by the SHA-256 of its
/// SubjectPublicKeyInfo: Microsoft TLS RSA Root G2, and DigiCert Global Root G2.
const ROOT_KEYS: [&str; 2] = [
    "4b03c9966c863b2c008a95a5ed9254070448c7b219d283102f6a6c5b6e8e2acd",
    "8bb593a93be1d0e8a822bb887c547890c3e706aad2dab76254f97fb36b82fc26",
];
/// A certificate names the URL of its issuer's. That is a stranger's word, so the hub fetches only from here.
const ISSUERS: &str = "www.microsoft.com/pkiops/certs/";
const LONGEST_CHAIN: usize = 3;
const CERTIFICATE_LIMIT: usize = 16 << 10;

const BETWEEN_FETCHES: Duration = Duration::from_millis(250);

type Certificate = CertificateDer<'static>;

#[derive(Default)]
pub struct Verifier {
    more_roots: Vec<Certificate>,
    /// Those of the machine's CA certificates whose keys are roots.
    own_roots: OnceLock<Vec<Certificate>>,
    http: Http,
    /// By the names of their files. Only those of a chain that held are kept, so a stranger can neither add nor evict one.
    issuers: parking_lot::Mutex<HashMap<String, Certificate>>,
    fetching: Mutex<()>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    nonce: String,
    subscription_id: String,
    vm_id: String,
}

impl Verifier {
    pub fn new(more_roots: Vec<Certificate>) -> Self {
        Self {
            more_roots,
            ..Self::default()
        }
    }

    /// `document` is in base64. Its own expiry is not checked, since the nonce is younger.
    pub async fn verify(
        &self,
        document: &str,
        nonce: &str,
        now: Timestamp,
    ) -> Result<ProvenInstance> {
        let der = BASE64_STANDARD.decode(document).unwrap_or_default();
        let envelope = Envelope::parse(&der).ok_or_else(|| refusal("is malformed"))?;
        let has_signed = |der: &CertificateDer<'_>| {
            let certificate = EndEntityCert::try_from(der);
            certificate
                .and_then(|it| {
                    it.verify_signature(
                        RSA_PKCS1_2048_8192_SHA256,
                        envelope.content,
                        envelope.signature,
                    )
                })
                .is_ok()
        };
        let signer = envelope
            .certificates
            .iter()
            .copied()
            .map(CertificateDer::from)
            .find(has_signed);
        self.check_signer(
            &signer.ok_or_else(|| refusal("is not signed by any of its certificates"))?,
            now,
        )
        .await?;

        let document: Document =
            serde_json::from_slice(envelope.content).map_err(|_| refusal("names no machine"))?;
        if document.nonce != nonce {
            return Err(refusal("was made for another hub, challenge or key"));
        }
        Ok(ProvenInstance {
            account: document.subscription_id.to_lowercase(),
            id: document.vm_id.to_lowercase().into(),
        })
    }

    async fn check_signer(&self, der: &CertificateDer<'_>, now: Timestamp) -> Result<()> {
        let signer = EndEntityCert::try_from(der).map_err(|_| refusal("is malformed"))?;
        let is_azures = |name: &str| {
            name.strip_suffix(SIGNER)
                .is_some_and(|start| start.is_empty() || start.ends_with('.'))
        };
        if !signer.valid_dns_names().any(is_azures) {
            return Err(refusal(
                "is signed by someone other than Azure's metadata service",
            ));
        }
        let (files, issuers): (Vec<_>, Vec<_>) = self.issuers_of(der).await?.into_iter().unzip();
        let own_roots = self.own_roots.get_or_init(|| {
            rustls_native_certs::load_native_certs()
                .certs
                .into_iter()
                .filter(|it| has_root_key(it))
                .collect()
        });
        let roots = issuers
            .iter()
            .filter(|it| has_root_key(it))
            .chain(own_roots)
            .chain(&self.more_roots);
        let anchors: Vec<_> = roots
            .filter_map(|root| anchor_from_trusted_cert(root).ok())
            .collect();
        let now = UnixTime::since_unix_epoch(Duration::from_secs(now.0.unsigned_abs()));
        match signer.verify_for_usage(
            ALL_VERIFICATION_ALGS,
            &anchors,
            &issuers,
            now,
            KeyUsage::server_auth(),
            None,
            None,
        ) {
            Ok(_) => {
                self.issuers
                    .lock()
                    .extend(files.into_iter().zip(issuers.iter().cloned()));
                Ok(())
            }
            Err(cause) => Err(refusal(&format!(
                "has no valid chain to a root of Azure's ({cause}); a new root goes into --azure-roots"
            ))),
        }
    }

    /// The certificates that lead up from `signer`, as far as Microsoft publishes them, each with its file.
    async fn issuers_of(&self, signer: &[u8]) -> Result<Vec<(String, Certificate)>> {
        let mut issuers = Vec::new();
        let mut next = issuer_file(signer);
        while let Some(file) = next.filter(|_| issuers.len() < LONGEST_CHAIN) {
            let known = self.issuers.lock().get(&file).cloned();
            let issuer = match known {
                Some(issuer) => issuer,
                None => self.fetch(&file).await?,
            };
            next = issuer_file(&issuer).filter(|_| !has_root_key(&issuer));
            issuers.push((file, issuer));
        }
        Ok(issuers)
    }

    async fn fetch(&self, file: &str) -> Result<Certificate> {
        let busy = |_| {
            Error::Unavailable("the hub is fetching another of Microsoft's certificates".into())
        };
        let _turn = self.fetching.try_lock().map_err(busy)?;
        tokio::time::sleep(BETWEEN_FETCHES).await;
        let call = Call::get(
            "fetch a certificate from www.microsoft.com",
            format!("https://{ISSUERS}{file}"),
        );
        Ok(self
            .http
            .send(&call, None)
            .await?
            .bytes(CERTIFICATE_LIMIT)
            .await?
            .into())
    }
}

fn refusal(why: &str) -> Error {
    Error::Refused(format!("the attested document {why}"))
}

fn has_root_key(der: &[u8]) -> bool {
    let key = parse_x509_certificate(der)
        .map(|(_, it)| hex::encode(digest(&SHA256, it.public_key().raw)));
    key.is_ok_and(|key| ROOT_KEYS.contains(&key.as_str()))
}

/// The name of the file at Microsoft that holds the certificate's issuer.
fn issuer_file(der: &[u8]) -> Option<String> {
    let (_, certificate) = parse_x509_certificate(der).ok()?;
    let places =
        certificate
            .extensions()
            .iter()
            .flat_map(|extension| match extension.parsed_extension() {
                ParsedExtension::AuthorityInfoAccess(access) => &access.accessdescs[..],
                _ => &[],
            });
    places
        .into_iter()
        .find_map(|place| match place.access_location {
            GeneralName::URI(url) => file_in(url).map(Into::into),
            _ => None,
        })
}

fn file_in(url: &str) -> Option<&str> {
    let file = url
        .strip_prefix("http://")
        .or(url.strip_prefix("https://"))?
        .strip_prefix(ISSUERS)?;
    let stem = file.strip_suffix(".crt")?.replace("%20", "");
    (file.len() <= 128
        && stem
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)))
    .then_some(file)
}

#[cfg(test)]
#[test]
fn an_issuer_is_fetched_only_from_one_folder_of_microsofts() {
    let file = "Microsoft%20TLS%20RSA%20Root%20G2%20-%20xsign.crt";
    assert_eq!(file_in(&format!("http://{ISSUERS}{file}")), Some(file));
    for url in [
        "http://169.254.169.254/a.crt",
        "http://www.microsoft.com.example.net/pkiops/certs/a.crt",
        "http://www.microsoft.com/pkiops/certs/../../a.crt",
        "http://www.microsoft.com/pkiops/certs/%2e%2e%2fa.crt",
        "http://www.microsoft.com/pkiops/certs/a?b=.crt",
    ] {
        assert_eq!(file_in(url), None, "{url}");
    }
}
