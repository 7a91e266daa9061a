//! A cluster's keys and tokens, in the form of talosctl's `secrets.yaml`.

use std::fmt;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::{self, SystemRandom};
use aws_lc_rs::rsa;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyUsagePurpose,
};
use secrecy::SecretString;
use serde_json::json;
use time::{Duration, OffsetDateTime};

use crate::signer::{KeyError, Signer, decode, key_pair};
use crate::yaml::{self, Node};

/// Every certificate and key is base64 of PEM, as a machine config has it.
#[derive(Clone, PartialEq)]
pub struct Secrets {
    pub(crate) cluster_id: String,
    pub(crate) cluster_secret: String,
    pub(crate) bootstrap_token: String,
    /// What Kubernetes' own Secrets are encrypted with. A cluster from before Talos 1.3 has the AES-CBC key, or both
    /// keys.
    pub(crate) secretbox_key: Option<String>,
    pub(crate) aescbc_key: Option<String>,
    pub(crate) trustd_token: String,
    pub(crate) etcd: Authority,
    pub(crate) kubernetes: Authority,
    pub(crate) aggregator: Authority,
    pub(crate) service_account_key: String,
    pub(crate) os: Authority,
}

#[derive(Clone, PartialEq, serde::Serialize)]
pub(crate) struct Authority {
    pub crt: String,
    pub key: String,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot generate the cluster's keys: {0}")]
pub struct GenerateError(Box<dyn std::error::Error + Send + Sync>);

type Generated<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

impl Secrets {
    pub fn cluster_id(&self) -> &str {
        &self.cluster_id
    }

    /// Takes up to a few seconds, for the RSA key.
    pub fn generate() -> Result<Self, GenerateError> {
        let generate = || -> Generated<Self> {
            Ok(Self {
                cluster_id: BASE64_URL_SAFE.encode(random::<32>()?),
                cluster_secret: BASE64_STANDARD.encode(random::<32>()?),
                bootstrap_token: token()?,
                secretbox_key: Some(BASE64_STANDARD.encode(random::<32>()?)),
                aescbc_key: None,
                trustd_token: token()?,
                etcd: Authority::p256(Some("etcd"))?,
                kubernetes: Authority::p256(Some("kubernetes"))?,
                aggregator: Authority::p256(None)?,
                service_account_key: rsa_key()?,
                os: Authority::ed25519("talos")?,
            })
        };
        generate().map_err(GenerateError)
    }

    /// Placeholder secrets to try a config with. They hold no keys, and are a little longer than real ones.
    pub fn stand_in() -> Self {
        let filler = |len: usize| "x".repeat(len);
        let authority = Authority {
            crt: filler(1024),
            key: filler(512),
        };
        Self {
            cluster_id: filler(64),
            cluster_secret: filler(64),
            bootstrap_token: filler(64),
            secretbox_key: Some(filler(64)),
            aescbc_key: None,
            trustd_token: filler(64),
            etcd: authority.clone(),
            kubernetes: authority.clone(),
            aggregator: authority.clone(),
            service_account_key: filler(4608),
            os: authority,
        }
    }

    pub fn from_yaml(text: &str) -> Result<Self, yaml::Error> {
        let root = yaml::parse_one(text)?;
        let at = |path: &[&str]| path.iter().try_fold(&root, |node, key| node.required(key));
        let value = |path: &[&str]| at(path)?.text().map(str::to_owned);
        let pem = |name: &str, part: &str| {
            let node = at(&["certs", name, part])?;
            match decode(node.text()?).is_some() {
                true => node.text().map(str::to_owned),
                false => Err(node.error(format!("`certs.{name}.{part}` is not base64 of PEM"))),
            }
        };
        let authority = |name: &str| {
            let authority = Authority {
                crt: pem(name, "crt")?,
                key: pem(name, "key")?,
            };
            let node = at(&["certs", name])?;
            authority
                .signer()
                .map_err(|why| node.error(format!("`certs.{name}` cannot sign: {why}")))?;
            Ok(authority)
        };
        let cluster_id = value(&["cluster", "id"])?;
        let optional = |key: &str| {
            value(&["secrets", key])
                .ok()
                .filter(|text| !text.is_empty())
        };
        let aescbc_key = optional("aescbcencryptionsecret");
        Ok(Self {
            cluster_id,
            cluster_secret: value(&["cluster", "secret"])?,
            bootstrap_token: value(&["secrets", "bootstraptoken"])?,
            secretbox_key: match aescbc_key {
                Some(_) => optional("secretboxencryptionsecret"),
                None => Some(value(&["secrets", "secretboxencryptionsecret"])?),
            },
            aescbc_key,
            trustd_token: value(&["trustdinfo", "token"])?,
            etcd: authority("etcd")?,
            kubernetes: authority("k8s")?,
            aggregator: authority("k8saggregator")?,
            service_account_key: pem("k8sserviceaccount", "key")?,
            os: authority("os")?,
        })
    }

    /// Signs the certificates of the Talos API.
    pub fn talos_signer(&self) -> Result<Signer, KeyError> {
        self.os.signer()
    }

    pub fn kubernetes_signer(&self) -> Result<Signer, KeyError> {
        self.kubernetes.signer()
    }

    /// The key that signs service accounts' tokens.
    pub fn service_account_key(&self) -> Option<rcgen::KeyPair> {
        key_pair(&decode(&self.service_account_key)?)
    }

    pub fn to_yaml(&self) -> SecretString {
        let mut document = json!({
            "cluster": {"id": self.cluster_id, "secret": self.cluster_secret},
            "secrets": {"bootstraptoken": self.bootstrap_token},
            "trustdinfo": {"token": self.trustd_token},
            "certs": {
                "etcd": self.etcd,
                "k8s": self.kubernetes,
                "k8saggregator": self.aggregator,
                "k8sserviceaccount": {"key": self.service_account_key},
                "os": self.os,
            },
        });
        for (field, key) in [
            ("aescbcencryptionsecret", &self.aescbc_key),
            ("secretboxencryptionsecret", &self.secretbox_key),
        ] {
            if let Some(key) = key {
                document["secrets"][field] = json!(key);
            }
        }
        yaml::emit(&[Node::from(document)]).into()
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secrets").finish_non_exhaustive()
    }
}

impl Authority {
    fn signer(&self) -> Result<Signer, KeyError> {
        Signer::new(&self.crt, &self.key)
    }

    fn p256(organisation: Option<&str>) -> Generated<Self> {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING)?;
        let crt = self_signed(key.to_pkcs8v1()?.as_ref(), organisation)?;
        Ok(Self {
            crt,
            key: encode("EC PRIVATE KEY", key.private_key().as_der()?.as_ref()),
        })
    }

    fn ed25519(organisation: &str) -> Generated<Self> {
        // Go reads only the first version of PKCS#8, and rcgen writes the second.
        let key = Ed25519KeyPair::generate()?.to_pkcs8v1()?;
        Ok(Self {
            crt: self_signed(key.as_ref(), Some(organisation))?,
            key: encode("ED25519 PRIVATE KEY", key.as_ref()),
        })
    }
}

fn self_signed(pkcs8: &[u8], organisation: Option<&str>) -> Generated<String> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    if let Some(organisation) = organisation {
        params
            .distinguished_name
            .push(DnType::OrganizationName, organisation);
    }
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![
        KeyUsagePurpose::DigitalSignature,
        KeyUsagePurpose::KeyCertSign,
    ];
    params.extended_key_usages = vec![
        ExtendedKeyUsagePurpose::ServerAuth,
        ExtendedKeyUsagePurpose::ClientAuth,
    ];
    // The certificate starts an hour early, for nodes whose clocks are a little behind the hub's.
    params.not_before = OffsetDateTime::now_utc() - Duration::HOUR;
    params.not_after = params.not_before + Duration::days(3650);
    Ok(encode(
        "CERTIFICATE",
        params.self_signed(&rcgen::KeyPair::try_from(pkcs8)?)?.der(),
    ))
}

fn rsa_key() -> Generated<String> {
    // PKCS#8 holds the PKCS#1 key last, behind a version, an algorithm and two lengths that are this long at this size.
    const WRAPPING: usize = 26;
    let pkcs8 = rsa::KeyPair::generate(rsa::KeySize::Rsa4096)?.as_der()?;
    let pkcs1 = &pkcs8.as_ref()[WRAPPING..];
    rsa::KeyPair::from_der(pkcs1)?;
    Ok(encode("RSA PRIVATE KEY", pkcs1))
}

fn encode(label: &str, der: &[u8]) -> String {
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    BASE64_STANDARD.encode(pem::encode_config(&pem::Pem::new(label, der), style))
}

/// A random token in the form of a Kubernetes bootstrap token.
fn token() -> Generated<String> {
    let mut token = String::new();
    while token.len() < 22 {
        // Taking only the bytes that already are such characters favours none of them.
        let characters = random::<64>()?
            .into_iter()
            .filter(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
        token.extend(characters.map(char::from));
    }
    Ok(format!("{}.{}", &token[..6], &token[6..22]))
}

fn random<const N: usize>() -> Generated<[u8; N]> {
    Ok(rand::generate(&SystemRandom::new())?.expose())
}
