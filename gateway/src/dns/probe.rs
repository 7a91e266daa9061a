//! One upstream resolver, and whether it works.
//!
//! A healthy resolver is asked for the root's name servers, which costs it nothing. But a cache can answer that for
//! hours after its own upstream has died. So once a resolver is in doubt, only an answer for a made-up name clears it.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use hickory_proto::op::Query;
use hickory_proto::rr::{Name, RecordType};

use super::exchange::{self, Failure, Reply};
use crate::lock;

/// A resolver is down once this many probes have been sent since it last showed that it works.
const PROBES_MISSED: u8 = 4;
/// A node's look-up that takes longer puts the resolver in doubt.
const DOUBT_AFTER: Duration = Duration::from_secs(1);
/// Reserved, and served by real name servers. Resolvers answer for `.invalid` and `.test` by themselves.
const PUBLIC_ZONE: &str = "example.com.";

pub struct Server {
    pub address: SocketAddr,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    has_answered: bool,
    is_doubted: bool,
    probes_missed: u8,
    last_failure: Option<Failure>,
    /// The last name for which it had an answer.
    known_zone: Option<Name>,
}

impl Server {
    pub fn new(address: SocketAddr) -> Self {
        Self {
            address,
            state: Mutex::default(),
        }
    }

    /// Asks a node's question.
    pub async fn ask(&self, question: &Query) -> Result<Reply, Failure> {
        let doubt_if_slow = async {
            tokio::time::sleep(DOUBT_AFTER).await;
            self.doubt();
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = self.exchange(question) => outcome,
            never = doubt_if_slow => never,
        };
        match &outcome {
            Ok(reply) if !reply.answers.is_empty() => {
                lock(&self.state).known_zone = Some(question.name.clone())
            }
            Ok(_) => {}
            Err(_) => self.doubt(),
        }
        outcome
    }

    /// `allowed_zones` are where a suspect is asked for made-up names, besides a public zone and one that it has known.
    pub async fn probe(&self, allowed_zones: Vec<Name>) {
        let mut zones = Vec::new();
        if self.is_suspect() {
            zones = allowed_zones;
            zones.extend(Name::from_ascii(PUBLIC_ZONE));
            zones.extend(lock(&self.state).known_zone.clone());
        }
        let root = Query::query(Name::root(), RecordType::NS);
        let _ = tokio::join!(
            self.exchange(&root),
            join_all(zones.into_iter().map(|zone| self.probe_zone(zone)))
        );
    }

    pub fn note_probe(&self) {
        let mut state = lock(&self.state);
        state.probes_missed = state.probes_missed.saturating_add(1);
    }

    pub fn doubt(&self) {
        lock(&self.state).is_doubted = true;
    }

    /// Whether the resolver is in doubt, or has left a probe unanswered.
    pub fn is_suspect(&self) -> bool {
        let state = lock(&self.state);
        state.is_doubted || state.probes_missed > 1
    }

    pub fn is_down(&self) -> bool {
        lock(&self.state).probes_missed >= PROBES_MISSED
    }

    /// Whether the resolver is down and does not even refuse queries. A resolver that refuses costs no time to ask, and
    /// may know other names.
    pub fn is_silent(&self) -> bool {
        self.is_down()
            && matches!(
                self.last_failure(),
                Failure::Silent | Failure::Unreachable(_)
            )
    }

    pub fn has_answered(&self) -> bool {
        lock(&self.state).has_answered
    }

    pub fn last_failure(&self) -> Failure {
        lock(&self.state)
            .last_failure
            .clone()
            .unwrap_or(Failure::Silent)
    }

    async fn probe_zone(&self, zone: Name) {
        let Ok(mut name) = zone.prepend_label(format!("postern-probe-{:08x}", fastrand::u32(..)))
        else {
            return;
        };
        name.set_fqdn(true);
        if self
            .exchange(&Query::query(name, RecordType::A))
            .await
            .is_ok()
        {
            let mut state = lock(&self.state);
            *state = State {
                has_answered: true,
                known_zone: Some(zone),
                ..State::default()
            };
        }
    }

    async fn exchange(&self, question: &Query) -> Result<Reply, Failure> {
        let outcome = exchange::ask(self.address, question).await;
        let mut state = lock(&self.state);
        match &outcome {
            Ok(_) if state.is_doubted => {}
            Ok(_) => {
                (state.has_answered, state.probes_missed, state.last_failure) = (true, 0, None)
            }
            // Once it is down the reason stays, or every change of it would be logged.
            Err(failure) if state.probes_missed < PROBES_MISSED => {
                state.last_failure = Some(failure.clone())
            }
            Err(_) => {}
        }
        outcome
    }
}
