//! Checks that a machine holds the key that it shows, and limits how often any address may try.

use std::net::IpAddr;
use std::time::Instant;

use postern_proto::Pin;
use postern_proto::enrolment::{binding, is_signed};

use crate::base::error::{Error, Result};
use crate::shared::challenges::Challenges;
use crate::shared::rate_limit::RateLimit;

pub struct NodeAuth {
    pin: Pin,
    challenges: Challenges,
    challenge_limit: RateLimit,
    attempt_limit: RateLimit,
}

/// An enrolment key's signature over one of the hub's challenges.
#[derive(Default)]
pub struct KeyProof {
    pub public_key: Vec<u8>,
    pub nonce: Vec<u8>,
    pub signature: Vec<u8>,
}

impl NodeAuth {
    pub fn new(pin: Pin) -> Self {
        Self {
            pin,
            challenges: Challenges::default(),
            challenge_limit: RateLimit::new(100, "challenges"),
            attempt_limit: RateLimit::new(10, "enrolment attempts"),
        }
    }

    pub fn challenge(&self, address: IpAddr) -> Result<Vec<u8>> {
        self.challenge_limit.count(address, Instant::now())?;
        Ok(self.challenges.issue(Instant::now()))
    }

    /// For a caller that shows a credential or a token.
    pub fn count_attempt(&self, address: IpAddr) -> Result<()> {
        self.attempt_limit.count(address, Instant::now())
    }

    /// Returns the key, and spends the challenge.
    pub fn check_key(&self, proof: &KeyProof, address: IpAddr) -> Result<[u8; 32]> {
        self.count_attempt(address)?;
        let is_valid = is_signed(&self.binding(proof), &proof.public_key, &proof.signature);
        let wrong = || {
            Error::Unauthenticated(
                "the key's signature was not made for this hub and this key".into(),
            )
        };
        let key = proof.public_key[..]
            .try_into()
            .ok()
            .filter(|_| is_valid)
            .ok_or_else(wrong)?;
        self.challenges.redeem(&proof.nonce, Instant::now())?;
        Ok(key)
    }

    /// What a cloud's proof must be signed over too, so that it is good only with this key.
    pub fn binding(&self, proof: &KeyProof) -> String {
        binding(&self.pin, &proof.nonce, &proof.public_key)
    }
}
