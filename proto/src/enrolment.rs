//! What a node signs to enrol. The agent and the hub each build these bytes, and they must match.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use postern_os::hash::sha256_hex;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::Pin;
use crate::v1::KeyProof;

/// The one request that a node signs with its AWS identity: a POST of this body to `/`.
pub const STS_BODY: &str = "Action=GetCallerIdentity&Version=2011-06-15";
pub const STS_CONTENT_TYPE: &str = "application/x-www-form-urlencoded; charset=utf-8";
/// The signed header that holds the [`binding`].
pub const BINDING_HEADER: &str = "x-postern-binding";
pub const STS_SIGNED_HEADERS: &str =
    "content-type;host;x-amz-date;x-amz-security-token;x-postern-binding";

/// Ties a proof to one hub, one challenge and one key, so that it is no use for any other.
pub fn binding(pin: &Pin, nonce: &[u8], public_key: &[u8]) -> String {
    let [nonce, key] = [nonce, public_key].map(|bytes| BASE64_URL_SAFE_NO_PAD.encode(bytes));
    format!("postern-v1;hub={pin};nonce={nonce};key={key}")
}

/// The audience of the identity token that GCP is asked for.
pub fn gcp_audience(binding: &str) -> String {
    format!("postern:{}", sha256_hex(binding))
}

/// The nonce of the document that Azure is asked for. It takes 32 letters and digits.
pub fn azure_nonce(binding: &str) -> String {
    sha256_hex(binding)[..32].into()
}

/// The key that a node is known by until it has a credential.
pub struct EnrolmentKey(Ed25519KeyPair);

impl EnrolmentKey {
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed"))
    }

    pub fn public(&self) -> &[u8] {
        self.0.public_key().as_ref()
    }

    pub fn prove(&self, pin: &Pin, nonce: &[u8]) -> KeyProof {
        let signature = self.0.sign(binding(pin, nonce, self.public()).as_bytes());
        KeyProof {
            public_key: self.public().into(),
            nonce: nonce.into(),
            signature: signature.as_ref().into(),
        }
    }
}

/// Whether `public_key` made `signature` over a [`binding`]. The nonce's freshness is the hub's to check.
pub fn is_signed(binding: &str, public_key: &[u8], signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&ED25519, public_key)
        .verify(binding.as_bytes(), signature)
        .is_ok()
}
