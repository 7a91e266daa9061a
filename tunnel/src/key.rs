//! WireGuard's Curve25519 keys.

use std::fmt;

use ring::rand::{self, SystemRandom};
use x25519_dalek::StaticSecret;

#[derive(Clone)]
pub struct PrivateKey(pub(crate) StaticSecret);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PublicKey(pub [u8; 32]);

impl PrivateKey {
    pub fn generate() -> Self {
        Self::from_bytes(random())
    }

    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes.into())
    }

    pub fn expose(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(x25519_dalek::PublicKey::from(&self.0).to_bytes())
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(..)")
    }
}

pub(crate) fn random<T: rand::RandomlyConstructable>() -> T {
    rand::generate(&SystemRandom::new())
        .expect("the kernel supplies random bytes")
        .expose()
}
