//! Nonces that are good once. Giving one out stores nothing, so asking for many costs the hub no memory.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postern_os::random::random;
use ring::hmac;

use crate::base::error::{Error, Result};

const LIFE: Duration = Duration::from_secs(60);

/// When it was made, in milliseconds from `began`, and then random bytes.
type Body = [u8; 24];

pub struct Challenges {
    /// New at each start, so no nonce outlives the memory of its use.
    key: hmac::Key,
    began: Instant,
    used: Mutex<BTreeSet<Body>>,
}

impl Default for Challenges {
    fn default() -> Self {
        Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, &random()),
            began: Instant::now(),
            used: Mutex::default(),
        }
    }
}

impl Challenges {
    pub fn issue(&self, now: Instant) -> Vec<u8> {
        let body = [&self.millis(now).to_be_bytes(), &random()[..16]].concat();
        [&body, hmac::sign(&self.key, &body).as_ref()].concat()
    }

    pub fn redeem(&self, nonce: &[u8], now: Instant) -> Result<()> {
        let refused = |why: &str| {
            Err(Error::Unauthenticated(format!(
                "the proof's challenge {why}"
            )))
        };
        let parts = nonce.split_first_chunk::<24>();
        let Some((body, _)) =
            parts.filter(|(body, tag)| hmac::verify(&self.key, *body, tag).is_ok())
        else {
            return refused("is not from this hub, or from before it restarted");
        };
        let mut oldest = Body::default();
        oldest[..8].copy_from_slice(
            &self
                .millis(now)
                .saturating_sub(LIFE.as_millis() as u64)
                .to_be_bytes(),
        );
        let mut used = self.used.lock();
        *used = used.split_off(&oldest);
        match body {
            _ if *body < oldest => refused("has expired"),
            _ if !used.insert(*body) => refused("was already used: this is a replay"),
            _ => Ok(()),
        }
    }

    fn millis(&self, now: Instant) -> u64 {
        (now - self.began).as_millis() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_is_good_once_for_a_minute_at_the_hub_that_gave_it() {
        let (challenges, now) = (Challenges::default(), Instant::now());
        let fault = |nonce: &[u8], later| {
            challenges
                .redeem(nonce, now + Duration::from_secs(later))
                .unwrap_err()
                .to_string()
        };
        let (first, second) = (challenges.issue(now), challenges.issue(now));

        challenges.redeem(&first, now).unwrap();
        assert!(fault(&first, 59).contains("replay"));
        assert!(fault(&first, 61).contains("expired") && fault(&second, 61).contains("expired"));
        assert!(fault(&Challenges::default().issue(now), 0).contains("not from this hub"));
        assert!(challenges.used.lock().is_empty());
    }
}
