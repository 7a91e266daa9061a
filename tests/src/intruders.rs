//! Machines that keep trying a denied server, by TCP and by UDP, until this is dropped.

use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crate::Host;
use crate::internet::{ECHO_PORT, OTHER};

const PAUSE: Duration = Duration::from_millis(10);

pub struct Intruders(Arc<AtomicUsize>);

impl Intruders {
    pub fn start(hosts: impl IntoIterator<Item = Host>) -> Self {
        let tries = Arc::<AtomicUsize>::default();
        for host in hosts {
            let tries = Arc::downgrade(&tries);
            let keep_trying = move || {
                let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
                while tries
                    .upgrade()
                    .map(|tries| tries.fetch_add(2, Relaxed))
                    .is_some()
                {
                    let _ = socket.send_to(b"?", (OTHER, ECHO_PORT));
                    let _ = TcpStream::connect_timeout(&(OTHER, 443).into(), PAUSE);
                    thread::sleep(PAUSE);
                }
            };
            thread::spawn(move || host.inside(keep_trying));
        }
        Self(tries)
    }

    pub fn tries(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Waits until they have tried some more.
    pub fn persist(&self) {
        let enough = self.tries() + 40;
        crate::wait_until("the intruders have tried again", || self.tries() >= enough);
    }
}
