//! One node's share of the resolver. Queries past that share wait or are dropped, so a node harms only itself.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use crate::lock;
use crate::log::Tallies;
use crate::roster::Member;

/// How many queries in progress, and how many TCP connections, a node may have.
const QUERIES: usize = 512;
const CONNECTIONS: usize = 32;
/// Upstream resolvers limit the gateway as a whole, AWS's to 1,024 packets a second. One node gets half of that.
const LOOK_UP_INTERVAL: Duration = Duration::from_millis(2);
/// How far a node may get ahead of that rate.
const BURST: Duration = Duration::from_millis(500);

pub struct Share {
    pub member: Arc<Member>,
    pub queries: Arc<Semaphore>,
    pub connections: Arc<Semaphore>,
    /// The node's denials and failures, by name and by the code of the reason.
    pub tallies: Mutex<Tallies<(String, &'static str)>>,
    /// When the node's look-ups so far would have been done at the steady rate.
    paced_until: Mutex<Instant>,
}

impl Share {
    pub fn new(member: Arc<Member>) -> Arc<Self> {
        Arc::new(Self {
            member,
            queries: Semaphore::new(QUERIES).into(),
            connections: Semaphore::new(CONNECTIONS).into(),
            tallies: Mutex::default(),
            paced_until: Instant::now().into(),
        })
    }

    /// Waits until the node may make another look-up upstream.
    pub async fn turn_upstream(&self) {
        let wait = self.book_turn(Instant::now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }

    fn book_turn(&self, now: Instant) -> Duration {
        let mut paced_until = lock(&self.paced_until);
        *paced_until = now.max(*paced_until) + LOOK_UP_INTERVAL;
        (*paced_until - now).saturating_sub(BURST)
    }
}

#[cfg(test)]
#[test]
fn a_node_makes_250_look_ups_at_once_and_then_500_a_second_and_another_waits_for_none_of_them() {
    let [greedy, quiet] =
        ["greedy", "quiet"].map(|id| Share::new(Member::new(id, id, "c", [0; 4].into()).into()));
    let now = Instant::now();
    let waits: Vec<u128> = (0..750)
        .map(|_| greedy.book_turn(now).as_millis())
        .collect();
    assert_eq!([waits[249], waits[250], waits[749]], [0, 2, 1000]);
    assert_eq!(quiet.book_turn(now), Duration::ZERO);
    assert_eq!(
        greedy.book_turn(now + Duration::from_secs(2)),
        Duration::ZERO
    );
}
