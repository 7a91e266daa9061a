//! Screens handshake initiations away from the packet threads, so that only those with a peer's key reach a shard.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use boringtun::noise::handshake::parse_handshake_anon;
use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::noise::{Packet, TunnResult};

use super::Path;
use crate::{PrivateKey, PublicKey};

/// Past this many handshakes in a second, an initiator must first prove its address with a cookie.
pub const HANDSHAKES_WITHOUT_COOKIE: u32 = 250;
/// Past that limit, each address gets this many handshakes in a second.
pub const MAX_HANDSHAKES_PER_ADDRESS: u32 = 20;

/// The local key and the state that the handshake gate and every shard share. No data packet touches it.
pub struct Identity {
    pub(super) key: PrivateKey,
    /// Counts handshakes, and past the limit asks for cookies.
    pub(super) limiter: Arc<RateLimiter>,
    /// A limiter for boringtun's own check, which comes after ours and must not ask for a cookie again.
    pub(super) no_limit: Arc<RateLimiter>,
    shards: Mutex<HashMap<PublicKey, usize>>,
}

/// A handshake initiation, from anyone.
#[derive(Clone, Copy)]
pub struct Initiation {
    pub path: Path,
    pub datagram: [u8; 148],
}

/// An initiation that claims the key of a known peer.
pub struct PeerInitiation {
    pub key: PublicKey,
    pub initiation: Initiation,
}

pub struct HandshakeGate {
    identity: Arc<Identity>,
    public: x25519_dalek::PublicKey,
    window_began: Option<Instant>,
    handshakes: u32,
    by_address: HashMap<IpAddr, u32>,
}

impl Identity {
    pub fn new(key: PrivateKey) -> Self {
        let public = key.public().0.into();
        let [limiter, no_limit] = [HANDSHAKES_WITHOUT_COOKIE.into(), u64::MAX]
            .map(|limit| Arc::new(RateLimiter::new(&public, limit)));
        Self {
            key,
            limiter,
            no_limit,
            shards: Mutex::default(),
        }
    }

    /// Which shard has each key.
    pub(super) fn shards(&self) -> MutexGuard<'_, HashMap<PublicKey, usize>> {
        self.shards.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl HandshakeGate {
    pub fn new(identity: Arc<Identity>) -> Self {
        let public = identity.key.public().0.into();
        Self {
            identity,
            public,
            window_began: None,
            handshakes: 0,
            by_address: HashMap::new(),
        }
    }

    /// Returns the shard that should answer an initiation, if it passes the rate limits and claims a peer's key.
    pub fn admit(
        &mut self,
        initiation: Initiation,
        send_cookie: impl FnOnce(&[u8]),
    ) -> Option<(usize, PeerInitiation)> {
        let address = initiation.path.remote.ip();
        let parsed = match self.identity.limiter.verify_packet(
            Some(address),
            &initiation.datagram,
            &mut [0; 64],
        ) {
            Ok(Packet::HandshakeInit(parsed)) => parsed,
            Err(TunnResult::WriteToNetwork(cookie)) => {
                send_cookie(cookie);
                return None;
            }
            _ => return None,
        };
        self.handshakes += 1;
        if self.handshakes > HANDSHAKES_WITHOUT_COOKIE {
            let count = self.by_address.entry(address).or_default();
            *count += 1;
            if *count > MAX_HANDSHAKES_PER_ADDRESS {
                return None;
            }
        }
        let key = PublicKey(
            parse_handshake_anon(&self.identity.key.0, &self.public, &parsed)
                .ok()?
                .peer_static_public,
        );
        Some((
            *self.identity.shards().get(&key)?,
            PeerInitiation { key, initiation },
        ))
    }

    pub fn tick(&mut self, now: Instant) {
        self.identity.limiter.reset_count();
        if self
            .window_began
            .is_none_or(|began| now - began >= Duration::from_secs(1))
        {
            self.window_began = Some(now);
            self.handshakes = 0;
            self.by_address.clear();
        }
    }
}
