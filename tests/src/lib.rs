//! The lab: a small world of network namespaces with no link to the machine's own network.
//!
//! ```text
//!  nodes 10.20.0.0/16 ── router ── edge 10.10.0.0/24: hub, gateway ── internet 198.51.100.0/24: DNS, web
//!                          ├────── office 10.99.0.0/24
//!                          └────── stand-ins for AWS, GCP and Azure
//! ```
//!
//! The router has no default route, so only the gateway reaches the internet. The hub, the gateway and the agent are
//! the shipped binaries. The clouds and Talos are stand-ins, which run inside this process.

pub mod aws;
mod balancer;
pub mod bench;
pub mod browser;
pub mod clients;
pub mod clouds;
pub mod console;
mod console_relay;
pub mod demo;
pub mod denial;
pub mod disk;
pub mod fixture;
mod host;
pub mod internet;
pub mod intruders;
pub mod jwt;
mod lab;
pub mod pair;
pub mod pods;
pub mod postgres;
mod process;
pub mod provider;
pub mod sandbox;
mod serve;
pub mod short_calls;
pub mod soak;
pub mod talos;
pub mod vm;
pub mod wireguard;

use std::time::{Duration, Instant};

pub use balancer::BALANCER;
pub use host::{Host, Output, sh as on_router};
pub use lab::{GATEWAY, HUB, Lab, RESOLVER, ROUTER};
pub use process::Process;
pub use sandbox::lab_test;

/// Inside the lab's own `/run`, so it goes when the lab does.
pub const DIR: &str = "/run/lab";

/// Calls `probe` until it returns a value. The deadline is generous, since the machine may be busy.
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    within(Duration::from_secs(60), what, probe)
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

pub fn within<T>(timeout: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(
            began.elapsed() < timeout,
            "gave up after {timeout:?} waiting until {what}"
        );
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)),
        );
    }
}
