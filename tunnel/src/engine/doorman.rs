//! Keeps a flood of handshakes from taking the thread.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use boringtun::noise::handshake::parse_handshake_anon;
use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::noise::{Packet, TunnResult};

use super::{Path, Wire};
use crate::{PrivateKey, PublicKey};

/// Past this many handshakes in a second, a caller must first prove its address by a cookie.
pub const HANDSHAKES_WITHOUT_COOKIE: u32 = 250;
/// And then each address gets this many.
pub const HANDSHAKES_FOR_AN_ADDRESS: u32 = 20;

pub struct Doorman {
    pub key: PrivateKey,
    public: x25519_dalek::PublicKey,
    /// Shared with every peer, so that a cookie is good for both checks that a handshake passes.
    pub limiter: Arc<RateLimiter>,
    second_began: Option<Instant>,
    handshakes: u32,
    by_address: HashMap<IpAddr, u32>,
}

impl Doorman {
    pub fn new(key: PrivateKey) -> Self {
        let public = key.public().0.into();
        // Those two checks each count.
        let limiter = Arc::new(RateLimiter::new(&public, u64::from(2 * HANDSHAKES_WITHOUT_COOKIE)));
        Self { key, public, limiter, second_began: None, handshakes: 0, by_address: HashMap::new() }
    }

    /// The key that a handshake initiation claims, if it is worth the arithmetic to find out.
    pub fn caller(&mut self, path: Path, datagram: &[u8], wire: &mut impl Wire) -> Option<PublicKey> {
        let initiation = match self.limiter.verify_packet(Some(path.remote.ip()), datagram, &mut [0; 64]) {
            Ok(Packet::HandshakeInit(initiation)) => initiation,
            Err(TunnResult::WriteToNetwork(cookie)) => {
                wire.send(path, cookie, cookie.len());
                return None;
            }
            _ => return None,
        };
        self.handshakes += 1;
        if self.handshakes > HANDSHAKES_WITHOUT_COOKIE {
            let count = self.by_address.entry(path.remote.ip()).or_default();
            *count += 1;
            if *count > HANDSHAKES_FOR_AN_ADDRESS {
                return None;
            }
        }
        parse_handshake_anon(&self.key.0, &self.public, &initiation).ok().map(|half| PublicKey(half.peer_static_public))
    }

    pub fn tick(&mut self, now: Instant) {
        self.limiter.reset_count();
        if self.second_began.is_none_or(|began| now - began >= Duration::from_secs(1)) {
            (self.second_began, self.handshakes) = (Some(now), 0);
            self.by_address.clear();
        }
    }
}
