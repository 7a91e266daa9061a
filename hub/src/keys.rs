//! The hub's own keys: the one that seals secrets in the store, its CA, and the root of every node's credential.

use std::ops::Range;
use std::time::SystemTime;

use anyhow::{Context, anyhow};
use postern_os::random::random;
use postern_proto::token::{self, Kind};
use postern_proto::v1::Api;
use postern_proto::{HUB_NAME, Pin};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::{digest, hmac};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::CertifiedKey;
use secrecy::{ExposeSecret, SecretBox, SecretSlice, SecretString};

use crate::store::{Tx, UserRecord};

/// Starts each sealed value, so that another scheme or key can follow.
pub const SEALED_V1: &str = "v1:";
const ID_LEN: usize = 12;
const TAG_LEN: usize = digest::SHA256_OUTPUT_LEN;

pub struct Keys {
    pub sealer: Sealer,
    credentials: hmac::Key,
    ca: CertificateDer<'static>,
    ca_key: KeyPair,
}

#[derive(Clone)]
pub struct Sealer(LessSafeKey);

impl Keys {
    /// Reads the keys from the store, and makes them at a first start.
    pub async fn load(tx: &mut Tx, sealer: Sealer) -> anyhow::Result<Self> {
        if tx.setting("ca").await?.is_none() {
            let key = KeyPair::generate()?;
            tx.set_setting("ca", &hex::encode(ca_params().self_signed(&key)?.der())).await?;
            tx.set_setting("ca_key", &sealer.seal("ca_key", key.serialized_der())?).await?;
            tx.set_setting("credential_key", &sealer.seal("credential_key", &random())?).await?;
        }
        Self::read(tx, sealer).await
    }

    /// Fails unless `sealer` has the store's key.
    pub async fn read(tx: &mut Tx, sealer: Sealer) -> anyhow::Result<Self> {
        let mut setting =
            async |name: &str| tx.setting(name).await?.with_context(|| format!("the store has no {name}"));
        let ca = hex::decode(setting("ca").await?)?.into();
        let ca_key = KeyPair::try_from(sealer.open("ca_key", &setting("ca_key").await?)?.expose_secret())?;
        let root = sealer.open("credential_key", &setting("credential_key").await?)?;
        Ok(Self { credentials: hmac::Key::new(hmac::HMAC_SHA256, root.expose_secret()), sealer, ca, ca_key })
    }

    pub fn pin(&self) -> anyhow::Result<Pin> {
        Ok(Pin::of(&self.ca)?)
    }

    pub fn ca_pem(&self) -> String {
        pem::encode_config(
            &pem::Pem::new("CERTIFICATE", &*self.ca),
            pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
        )
    }

    /// A new server certificate, whose key is never stored.
    pub fn certify(&self, names: &[String], life: Range<SystemTime>) -> anyhow::Result<CertifiedKey> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, HUB_NAME);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        (params.not_before, params.not_after) = (life.start.into(), life.end.into());
        let leaf = params.signed_by(&key, &Issuer::new(ca_params(), &self.ca_key))?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        Ok(CertifiedKey::from_der(vec![leaf.into(), self.ca.clone()], key.into(), &postern_proto::crypto())?)
    }

    /// `claims`, with a tag that only this hub can make, and only for `purpose`.
    pub fn sign(&self, purpose: &str, claims: &[u8]) -> SecretString {
        let tag = hmac::sign(&self.credentials, &[purpose.as_bytes(), b"/", claims].concat());
        token::format(Kind::Node, &[tag.as_ref(), claims].concat())
    }

    /// The claims of what [`Self::sign`] made.
    pub fn verify(&self, purpose: &str, signed: &str) -> Option<Vec<u8>> {
        let secret = token::secret(Kind::Node, signed)?;
        let (tag, claims) = secret.split_at_checked(TAG_LEN)?;
        hmac::verify(&self.credentials, &[purpose.as_bytes(), b"/", claims].concat(), tag).ok().map(|()| claims.into())
    }

    /// Derived from the user's own token, so it ends when that does. It opens one API of one cluster, and not the hub's.
    pub fn access_token(&self, api: Api, cluster: &str, user: &UserRecord) -> SecretString {
        let tag = hmac::sign(&self.credentials, access(api, cluster, user).as_bytes());
        token::format(Kind::Access, &[tag.as_ref(), cluster.as_bytes(), b"/", user.name.as_bytes()].concat())
    }

    /// The cluster and the user that an access token claims to be for.
    pub fn holder_of(token: &str) -> Option<(String, String)> {
        let secret = token::secret(Kind::Access, token)?;
        let (cluster, user) = str::from_utf8(secret.get(TAG_LEN..)?).ok()?.split_once('/')?;
        Some((cluster.into(), user.into()))
    }

    pub fn is_access_token_of(&self, token: &str, api: Api, cluster: &str, user: &UserRecord) -> bool {
        let (secret, message) = (token::secret(Kind::Access, token).unwrap_or_default(), access(api, cluster, user));
        secret.get(..TAG_LEN).is_some_and(|tag| hmac::verify(&self.credentials, message.as_bytes(), tag).is_ok())
    }
}

fn access(api: Api, cluster: &str, user: &UserRecord) -> String {
    format!("access/{}/{cluster}/{}", api.as_str_name(), user.hash)
}

impl Sealer {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("AES-256 takes 32 bytes")))
    }

    /// `place` is where the value belongs. It opens nowhere else, so rows cannot be swapped.
    pub fn seal(&self, place: &str, secret: &[u8]) -> anyhow::Result<String> {
        let (nonce, mut sealed) = (&random()[..NONCE_LEN], secret.to_vec());
        Nonce::try_assume_unique_for_key(nonce)
            .and_then(|nonce| self.0.seal_in_place_append_tag(nonce, Aad::from(place), &mut sealed))
            .map_err(|_| anyhow!("cannot seal {place}"))?;
        Ok(format!("{SEALED_V1}{}{}", hex::encode(nonce), hex::encode(sealed)))
    }

    pub fn open(&self, place: &str, sealed: &str) -> anyhow::Result<SecretSlice<u8>> {
        let open = || {
            let mut bytes = hex::decode(sealed.strip_prefix(SEALED_V1)?).ok()?;
            let (nonce, sealed) = bytes.split_first_chunk_mut()?;
            let secret = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), sealed).ok()?;
            Some(SecretBox::new(Box::from(&*secret)))
        };
        open().with_context(|| {
            format!("the secrets key does not open {place}; it is not the key that this store was made with")
        })
    }
}

/// How tokens are stored. They are random, so a fast hash is enough.
pub fn hash(token: &str) -> String {
    hex::encode(digest::digest(&digest::SHA256, token.as_bytes()))
}

pub fn new_id() -> String {
    hex::encode(&random()[..ID_LEN / 2])
}

fn ca_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Postern CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_in_its_place_and_with_its_key() {
        let sealer = Sealer::new(&[1; 32]);
        let sealed = sealer.seal("a", b"secret").unwrap();
        assert_eq!(sealer.open("a", &sealed).unwrap().expose_secret(), b"secret");
        assert!(sealer.open("b", &sealed).is_err() && Sealer::new(&[2; 32]).open("a", &sealed).is_err());
        assert_ne!(sealed, sealer.seal("a", b"secret").unwrap());
    }
}
