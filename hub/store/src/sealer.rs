//! Encrypts the secrets that are stored, under the hub's secrets key.

use anyhow::{Context, anyhow};
use postern_model::ClusterName;
use postern_os::random::random;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use secrecy::{ExposeSecret, SecretBox, SecretSlice, SecretString};

/// Starts each sealed value, so that another scheme or key can follow.
pub(crate) const SEALED_V1: &str = "v1:";

#[derive(Clone)]
pub struct Sealer(LessSafeKey);

impl Sealer {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(LessSafeKey::new(
            UnboundKey::new(&AES_256_GCM, key).expect("AES-256 takes 32 bytes"),
        ))
    }

    /// For [`postern_model::ClusterRecord::sealed_secrets`].
    pub fn seal_secrets(
        &self,
        cluster: &ClusterName,
        yaml: &SecretString,
    ) -> anyhow::Result<String> {
        self.seal(&place(cluster, "secrets"), yaml.expose_secret().as_bytes())
    }

    pub fn open_secrets(
        &self,
        cluster: &ClusterName,
        sealed: &str,
    ) -> anyhow::Result<SecretString> {
        self.open_text(&place(cluster, "secrets"), sealed)
    }

    /// `place` is where the value belongs. It opens nowhere else, so rows cannot be swapped.
    /// For what a caller carries from the start of a sign-in to its end, and must neither read nor change.
    pub fn seal_login(&self, json: &str) -> anyhow::Result<String> {
        self.seal("login", json.as_bytes())
    }

    pub fn open_login(&self, sealed: &str) -> anyhow::Result<SecretString> {
        self.open_text("login", sealed)
    }

    pub(crate) fn seal(&self, place: &str, secret: &[u8]) -> anyhow::Result<String> {
        let nonce = &random()[..NONCE_LEN];
        let mut sealed = secret.to_vec();
        Nonce::try_assume_unique_for_key(nonce)
            .and_then(|nonce| {
                self.0
                    .seal_in_place_append_tag(nonce, Aad::from(place), &mut sealed)
            })
            .map_err(|_| anyhow!("cannot seal {place}"))?;
        Ok(format!(
            "{SEALED_V1}{}{}",
            hex::encode(nonce),
            hex::encode(sealed)
        ))
    }

    pub(crate) fn open(&self, place: &str, sealed: &str) -> anyhow::Result<SecretSlice<u8>> {
        let open = || {
            let mut bytes = hex::decode(sealed.strip_prefix(SEALED_V1)?).ok()?;
            let (nonce, sealed) = bytes.split_first_chunk_mut()?;
            let secret = self
                .0
                .open_in_place(
                    Nonce::assume_unique_for_key(*nonce),
                    Aad::from(place),
                    sealed,
                )
                .ok()?;
            Some(SecretBox::new(Box::from(&*secret)))
        };
        open().with_context(|| {
            format!("the secrets key does not open {place}; it is not the key that this store was made with")
        })
    }

    pub(crate) fn open_text(&self, place: &str, sealed: &str) -> anyhow::Result<SecretString> {
        let bytes = self.open(place, sealed)?;
        Ok(str::from_utf8(bytes.expose_secret())
            .with_context(|| format!("{place} is damaged"))?
            .into())
    }
}

/// What a sealed column of a cluster is bound to.
pub(crate) fn place(cluster: &str, column: &str) -> String {
    format!("clusters/{cluster}/{column}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_in_its_place_and_with_its_key() {
        let sealer = Sealer::new(&[1; 32]);
        let sealed = sealer.seal("a", b"secret").unwrap();
        assert_eq!(
            sealer.open("a", &sealed).unwrap().expose_secret(),
            b"secret"
        );
        assert!(
            sealer.open("b", &sealed).is_err() && Sealer::new(&[2; 32]).open("a", &sealed).is_err()
        );
        assert_ne!(sealed, sealer.seal("a", b"secret").unwrap());
    }
}
