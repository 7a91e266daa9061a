//! Finds out whether the gateway still has a way out, so that nodes can be sent to another.
//!
//! Nothing is sent while servers answer. When flows are opened or look-ups fail and nothing at all comes in, the
//! gateway itself calls the last few servers that did answer. It has lost its way out if none does now.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddrV4;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::lock;

const STEP: Duration = Duration::from_millis(100);
const STEPS_OF_SILENCE: u8 = 4;
const PATIENCE: Duration = Duration::from_millis(500);
/// So that a node which keeps calling a dead server does not have the gateway pester live ones.
const AFTER_A_FALSE_ALARM: Duration = Duration::from_secs(2);
/// The servers themselves may have gone for good, so now and then nodes' own flows get to try again.
const CHECKS_BEFORE_A_RETRIAL: u32 = 300;
const WITNESSES: usize = 4;

#[derive(Default)]
pub struct Uplink {
    /// The steps since the first flow that was opened after the last answer. Zero if there is none.
    silence: AtomicU8,
    witnesses: Mutex<VecDeque<SocketAddrV4>>,
    is_lost: AtomicBool,
}

impl Uplink {
    pub fn note_call(&self) {
        let _ = self.silence.compare_exchange(0, 1, Relaxed, Relaxed);
    }

    /// For every packet from outside, so it only reads unless there is something to change.
    pub fn note_answer(&self) {
        if self.silence.load(Relaxed) != 0 {
            self.silence.store(0, Relaxed);
        }
    }

    /// A server that has just accepted a connection.
    pub fn note_witness(&self, server: SocketAddrV4) {
        if let Ok(mut witnesses) = self.witnesses.try_lock() {
            witnesses.retain(|known| known.ip() != server.ip());
            witnesses.truncate(WITNESSES - 1);
            witnesses.push_front(server);
        }
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    /// Looks only while `has_siblings`, since otherwise nodes have nowhere else to go.
    pub async fn watch(&self, has_siblings: impl Fn() -> bool) {
        let mut failed_checks = 0;
        loop {
            sleep(STEP).await;
            let silence =
                self.silence.fetch_update(Relaxed, Relaxed, |steps| (steps > 0).then(|| steps.saturating_add(1)));
            let is_suspect = has_siblings() && silence.is_ok_and(|steps| steps >= STEPS_OF_SILENCE);
            let is_lost =
                is_suspect && self.no_witness_answers().await && self.silence.load(Relaxed) >= STEPS_OF_SILENCE;
            failed_checks = if is_lost { (failed_checks + 1) % CHECKS_BEFORE_A_RETRIAL } else { 0 };
            let is_lost = failed_checks > 0;
            self.is_lost.store(is_lost, Relaxed);
            if is_suspect {
                if !is_lost {
                    self.note_answer();
                }
                sleep(if is_lost { PATIENCE } else { AFTER_A_FALSE_ALARM }).await;
            }
        }
    }

    async fn no_witness_answers(&self) -> bool {
        let answers = async |server: SocketAddrV4| match timeout(PATIENCE, TcpStream::connect(server)).await {
            Ok(Err(cause)) => cause.kind() == ErrorKind::ConnectionRefused,
            outcome => outcome.is_ok(),
        };
        let calls: FuturesUnordered<_> = lock(&self.witnesses).iter().copied().map(answers).collect();
        !calls.is_empty() && calls.all(|has_answered| std::future::ready(!has_answered)).await
    }
}
