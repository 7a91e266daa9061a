//! The hub's own keys: its CA, and the one that signs all that the hub gives out and does not store.

use std::ops::Range;
use std::time::SystemTime;

use anyhow::Context;
use postern_model::{ClusterName, Principal};
use postern_os::random::random;
use postern_proto::token::{self, Kind};
use postern_proto::{HUB_NAME, Pin};
use postern_store::{Setting, WriteTx};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::{digest, hmac};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::CertifiedKey;
use secrecy::{ExposeSecret, SecretString};

const TAG_LEN: usize = digest::SHA256_OUTPUT_LEN;
/// No user who has a token has a colon in their name.
const SESSION_PREFIX: &str = "session:";

pub struct Keys {
    pub pin: Pin,
    signing_key: hmac::Key,
    ca: CertificateDer<'static>,
    ca_key: KeyPair,
}

/// What a signature is good for. The words are part of what is signed.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Purpose {
    /// A Talos node's credential, which is in its config.
    Credential,
    /// A plain host's signed record. It is good only beside the host's enrolment key.
    Voucher,
    /// A hub's lease, which it shows to other hubs.
    Hub,
}

/// An API of a cluster, which users reach through the hub. The words are part of what is signed.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum ClusterApi {
    #[strum(to_string = "API_KUBERNETES")]
    Kubernetes,
    #[strum(to_string = "API_TALOS")]
    Talos,
}

/// Whose credential an access token is derived from.
pub enum AccessHolder {
    User(String),
    /// By the hash of its token.
    Session(String),
}

impl Keys {
    /// Reads the keys from the store, and makes them at a first start.
    pub async fn load(tx: &mut WriteTx) -> anyhow::Result<Self> {
        if !tx.has_setting(Setting::Ca).await? {
            let key = new_key()?;
            tx.set_setting(
                Setting::Ca,
                &hex::encode(ca_params().self_signed(&key)?.der()),
            )
            .await?;
            tx.set_sealed_setting(Setting::CaKey, key.serialized_der())
                .await?;
            tx.set_sealed_setting(Setting::CredentialKey, &random())
                .await?;
        }
        let ca: String = tx
            .setting(Setting::Ca)
            .await?
            .context("the store has no ca")?;
        let ca = CertificateDer::from(hex::decode(ca)?);
        let ca_key = tx
            .sealed_setting(Setting::CaKey)
            .await?
            .context("the store has no ca_key")?;
        let signing_key = tx
            .sealed_setting(Setting::CredentialKey)
            .await?
            .context("the store has no credential_key")?;
        Ok(Self {
            pin: Pin::of(&ca)?,
            signing_key: hmac::Key::new(hmac::HMAC_SHA256, signing_key.expose_secret()),
            ca,
            ca_key: KeyPair::try_from(ca_key.expose_secret())?,
        })
    }

    /// The first hexadecimal digits of the pin. They tell this hub's files from another hub's.
    pub fn short_pin(&self, digits: usize) -> String {
        self.pin.to_string()["sha256:".len()..][..digits].into()
    }

    pub fn ca_pem(&self) -> String {
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", &*self.ca), config)
    }

    /// A new server certificate, whose key is never stored.
    pub fn certify(
        &self,
        names: &[String],
        life: Range<SystemTime>,
    ) -> anyhow::Result<CertifiedKey> {
        let key = new_key()?;
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, HUB_NAME);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.not_before = life.start.into();
        params.not_after = life.end.into();
        let leaf = params.signed_by(&key, &Issuer::new(ca_params(), &self.ca_key))?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        Ok(CertifiedKey::from_der(
            vec![leaf.into(), self.ca.clone()],
            key.into(),
            &postern_proto::crypto(),
        )?)
    }

    /// `claims`, with a tag that only this hub can make, and only for `purpose`.
    pub fn sign(&self, purpose: Purpose, claims: &[u8]) -> SecretString {
        let tag = hmac::sign(&self.signing_key, &signed_bytes(purpose, claims));
        token::format(Kind::Node, &[tag.as_ref(), claims].concat())
    }

    /// The claims of what [`Self::sign`] made.
    pub fn verify(&self, purpose: Purpose, signed: &str) -> Option<Vec<u8>> {
        let secret = token::secret(Kind::Node, signed)?;
        let (tag, claims) = secret.split_at_checked(TAG_LEN)?;
        hmac::verify(&self.signing_key, &signed_bytes(purpose, claims), tag).ok()?;
        Some(claims.into())
    }

    /// Opens one API of one cluster, and not the hub's. It is derived from the user's credential, and ends with that.
    pub fn access_token(
        &self,
        api: ClusterApi,
        cluster: &ClusterName,
        user: &Principal,
    ) -> SecretString {
        let tag = hmac::sign(
            &self.signing_key,
            access(api, cluster, &user.credential).as_bytes(),
        );
        let holder = if user.is_session {
            format!("{SESSION_PREFIX}{}", user.credential)
        } else {
            user.name.clone()
        };
        token::format(
            Kind::Access,
            &[tag.as_ref(), cluster.as_bytes(), b"/", holder.as_bytes()].concat(),
        )
    }

    /// The cluster and the holder that an access token claims to be for.
    pub fn holder_of(token: &str) -> Option<(ClusterName, AccessHolder)> {
        let secret = token::secret(Kind::Access, token)?;
        let (cluster, holder) = str::from_utf8(secret.get(TAG_LEN..)?)
            .ok()?
            .split_once('/')?;
        let holder = match holder.strip_prefix(SESSION_PREFIX) {
            Some(hash) => AccessHolder::Session(hash.into()),
            None => AccessHolder::User(holder.into()),
        };
        Some((cluster.into(), holder))
    }

    pub fn is_access_token_of(
        &self,
        token: &str,
        api: ClusterApi,
        cluster: &ClusterName,
        credential: &str,
    ) -> bool {
        let secret = token::secret(Kind::Access, token).unwrap_or_default();
        let message = access(api, cluster, credential);
        secret
            .get(..TAG_LEN)
            .is_some_and(|tag| hmac::verify(&self.signing_key, message.as_bytes(), tag).is_ok())
    }
}

fn signed_bytes(purpose: Purpose, claims: &[u8]) -> Vec<u8> {
    [format!("{purpose}/").as_bytes(), claims].concat()
}

fn access(api: ClusterApi, cluster: &ClusterName, credential: &str) -> String {
    format!("access/{api}/{cluster}/{credential}")
}

/// P-256, since a handshake with rcgen's default of P-384 costs each side several times as much.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn ca_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "Postern CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}
