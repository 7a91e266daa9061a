//! Finds out whether the gateway still has a way out, so that nodes can be sent to another.
//!
//! Nothing is sent while servers answer. When flows are opened or look-ups fail and nothing at all comes in, the
//! gateway itself probes the last few servers that did answer. The uplink is lost if none answers now.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddrV4;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use postern_policy::{Scope, scope};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::lock;

const STEP: Duration = Duration::from_millis(100);
const MAX_SILENT_STEPS: u8 = 4;
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// The pause after a needless check, so that a node which keeps trying a dead server does not make the gateway keep
/// probing live ones.
const FALSE_ALARM_PAUSE: Duration = Duration::from_secs(2);
/// The probe targets themselves may have gone for good, so now and then nodes' own flows get to try again.
const CHECKS_BEFORE_RETRY: u32 = 300;
const MAX_PROBE_TARGETS: usize = 4;

#[derive(Default)]
pub struct Uplink {
    /// The steps since the first flow that was opened after the last answer. Zero if there is none.
    silence: AtomicU8,
    probe_targets: Mutex<VecDeque<SocketAddrV4>>,
    is_lost: AtomicBool,
    last_called: Mutex<Option<SocketAddrV4>>,
    last_answered: Mutex<Option<SocketAddrV4>>,
}

impl Uplink {
    /// Notes a new flow, or a look-up that is slow or has failed. `server` is set for a TCP connection.
    pub fn note_call(&self, server: Option<SocketAddrV4>) {
        if let (Some(_), Ok(mut last)) = (server, self.last_called.try_lock()) {
            *last = server;
        }
        let _ = self.silence.compare_exchange(0, 1, Relaxed, Relaxed);
    }

    /// Notes an answer. This runs for every packet from outside, so it only reads unless there is something to change.
    pub fn note_answer(&self) {
        if self.silence.load(Relaxed) != 0 {
            self.silence.store(0, Relaxed);
        }
    }

    /// Notes a server that has just accepted a connection.
    pub fn note_accepted(&self, server: SocketAddrV4) {
        if let Ok(mut last) = self.last_answered.try_lock() {
            *last = Some(server);
        }
        if let (Scope::Public, Ok(mut probe_targets)) =
            (scope(*server.ip()), self.probe_targets.try_lock())
        {
            probe_targets.retain(|known| known.ip() != server.ip());
            probe_targets.truncate(MAX_PROBE_TARGETS - 1);
            probe_targets.push_front(server);
        }
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    pub fn last_called(&self) -> Option<SocketAddrV4> {
        *lock(&self.last_called)
    }

    pub fn last_answered(&self) -> Option<SocketAddrV4> {
        *lock(&self.last_answered)
    }

    pub async fn watch(&self) {
        let mut failed_checks = 0;
        loop {
            sleep(
                self.step(&mut failed_checks, self.no_probe_target_answers())
                    .await,
            )
            .await;
        }
    }

    /// Takes one step, and returns the pause before the next. `check` is run only on suspicion, and says whether the
    /// way out is lost.
    pub async fn step(
        &self,
        failed_checks: &mut u32,
        check: impl Future<Output = bool>,
    ) -> Duration {
        let silence = self.silence.fetch_update(Relaxed, Relaxed, |steps| {
            (steps > 0).then(|| steps.saturating_add(1))
        });
        let is_suspect = silence.is_ok_and(|steps| steps >= MAX_SILENT_STEPS);
        let is_lost = is_suspect && check.await && self.silence.load(Relaxed) >= MAX_SILENT_STEPS;
        *failed_checks = if is_lost {
            (*failed_checks + 1) % CHECKS_BEFORE_RETRY
        } else {
            0
        };
        let is_lost = *failed_checks > 0;
        self.is_lost.store(is_lost, Relaxed);
        match (is_suspect, is_lost) {
            (false, _) => STEP,
            (true, true) => STEP + PROBE_TIMEOUT,
            (true, false) => {
                self.note_answer();
                STEP + FALSE_ALARM_PAUSE
            }
        }
    }

    async fn no_probe_target_answers(&self) -> bool {
        let answers =
            async |server: SocketAddrV4| match timeout(PROBE_TIMEOUT, TcpStream::connect(server))
                .await
            {
                Ok(Err(cause)) => cause.kind() == ErrorKind::ConnectionRefused,
                outcome => outcome.is_ok(),
            };
        let calls: FuturesUnordered<_> = lock(&self.probe_targets)
            .iter()
            .copied()
            .map(answers)
            .collect();
        !calls.is_empty()
            && calls
                .all(|has_answered| std::future::ready(!has_answered))
                .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Steps until `is_lost` is as wanted, with no probe target answering, and returns how long that would have taken.
    async fn time_until(
        uplink: &Uplink,
        failed_checks: &mut u32,
        is_lost: bool,
    ) -> Option<Duration> {
        let mut clock = Duration::ZERO;
        while clock < Duration::from_secs(3600) {
            let pause = uplink.step(failed_checks, async { true }).await;
            if uplink.is_lost() == is_lost {
                return Some(clock);
            }
            clock += pause;
        }
        None
    }

    #[tokio::test]
    async fn a_lost_uplink_is_tried_again_after_some_minutes_and_is_lost_anew_only_if_flows_fail_again()
     {
        let uplink = Uplink::default();
        let checks = &mut 0;
        for _ in 0..2 {
            assert_eq!(time_until(&uplink, checks, true).await, None);
            uplink.note_call(None);
            assert_eq!(
                time_until(&uplink, checks, true).await,
                Some(Duration::from_millis(300))
            );
            let retrial = time_until(&uplink, checks, false).await.unwrap();
            assert!((170..=180).contains(&retrial.as_secs()), "{retrial:?}");
        }
    }

    #[tokio::test]
    async fn one_packet_from_outside_ends_the_loss_and_with_no_unanswered_call_nothing_is_checked()
    {
        let uplink = Uplink::default();
        let checks = &mut 0;
        for _ in 0..100 {
            uplink
                .step(checks, async { panic!("it probed a server") })
                .await;
        }
        uplink.note_call(None);
        time_until(&uplink, checks, true).await.unwrap();
        uplink.note_answer();
        assert_eq!(
            time_until(&uplink, checks, false).await,
            Some(Duration::ZERO)
        );
    }
}
