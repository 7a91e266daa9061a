//! Repairs and tests the host's forwarding. That can take seconds on a busy machine, so it has a thread of its own,
//! apart from the loop that applies revocations.

use std::net::Ipv4Addr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use postern_tunnel::Error;
use postern_tunnel::net::gateway::Forwarding;

use crate::lock;
use crate::uplink::Uplink;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long a test packet is given: at first, and again before an obstacle is believed.
const FIRST_TEST_TIMEOUT: Duration = Duration::from_millis(10);
const SECOND_TEST_TIMEOUT: Duration = Duration::from_millis(300);

/// Dropping the watchdog undoes the forwarding.
pub struct Watchdog {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
    findings: Arc<Mutex<Findings>>,
}

#[derive(Clone, Default)]
pub struct Findings {
    pub is_tested: bool,
    pub obstacle: Option<String>,
    pub host_addresses: Vec<Ipv4Addr>,
}

impl Watchdog {
    pub fn start(mut forwarding: Forwarding, uplink: Arc<Uplink>) -> anyhow::Result<Self> {
        let findings = Findings {
            host_addresses: forwarding.host_addresses()?,
            ..Findings::default()
        };
        let findings = Arc::new(Mutex::new(findings));
        let (stop, stopped) = mpsc::channel();
        let shared = findings.clone();
        let keep_up = move || {
            loop {
                let mut check = |timeout| {
                    check(&mut forwarding, &uplink, timeout)
                        .unwrap_or_else(|it| Some(it.to_string()))
                };
                let obstacle = check(FIRST_TEST_TIMEOUT).and_then(|_| check(SECOND_TEST_TIMEOUT));
                let host_addresses = forwarding
                    .host_addresses()
                    .unwrap_or_else(|_| lock(&shared).host_addresses.clone());
                *lock(&shared) = Findings {
                    is_tested: true,
                    obstacle,
                    host_addresses,
                };
                if stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        let thread = std::thread::Builder::new()
            .name("upkeep".into())
            .spawn(keep_up)?;
        Ok(Self {
            stop,
            thread: Some(thread),
            findings,
        })
    }

    pub fn findings(&self) -> Findings {
        lock(&self.findings).clone()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn check(
    forwarding: &mut Forwarding,
    uplink: &Uplink,
    timeout: Duration,
) -> Result<Option<String>, Error> {
    for what in forwarding.mend()? {
        tracing::warn!("another program undid {what}; it is back now");
    }
    forwarding.send_tests(uplink.last_answered(), uplink.last_called())?;
    std::thread::sleep(timeout);
    forwarding.obstacle()
}
