//! What is done to a running gateway and its node, each in turn, and how long allowed traffic then takes to pass.

use std::time::{Duration, Instant};

use super::loss;
use crate::disk::Disk;
use crate::pair::{Fault, Gateway, Pair};
use crate::{Host, Lab, wait_until};

#[derive(Clone, Copy)]
enum Kind {
    Flush,
    NodeFlush,
    FullDisk,
    Broken(Fault),
}

/// The faults. Those after which the node stays with its gateway come first.
const KINDS: [(&str, Kind); 9] = [
    ("`nft flush ruleset` on the gateway", Kind::Flush),
    (
        "`nft flush ruleset` and deleted rules on the node",
        Kind::NodeFlush,
    ),
    ("a full disk and a new policy", Kind::FullDisk),
    ("`ip_forward=0`", Kind::Broken(Fault::ForwardingOff)),
    ("the device is set down", Kind::Broken(Fault::DeviceDown)),
    ("its route is deleted", Kind::Broken(Fault::RouteDeleted)),
    (
        "another firewall drops calls",
        Kind::Broken(Fault::CallsDropped),
    ),
    (
        "another firewall drops replies",
        Kind::Broken(Fault::RepliesDropped),
    ),
    (
        "the DNS upstream falls silent",
        Kind::Broken(Fault::SilentUpstream),
    ),
];

pub struct Faults {
    /// The gateway's.
    disk: Disk,
    done: usize,
    gaps: [Vec<Duration>; KINDS.len()],
}

impl Faults {
    pub fn new(disk: Disk) -> Self {
        Self {
            disk,
            done: 0,
            gaps: Default::default(),
        }
    }

    /// `node` must be using `gateway`.
    pub fn next(&mut self, lab: &Lab, gateway: &mut Gateway, node: &Host) {
        let index = self.done % KINDS.len();
        self.done += 1;
        let mut began = Instant::now();
        match KINDS[index].1 {
            Kind::Flush => loss::flush_the_rest(&gateway.host),
            Kind::NodeFlush => drop(
                node.sh("nft flush ruleset; ip rule delete priority 32610")
                    .ok(),
            ),
            Kind::FullDisk => {
                self.disk.fill();
                lab.cli(&format!(
                    "egress allow --cluster soak n{}.example --for 1m",
                    self.done
                ))
                .ok();
                wait_until("the gateway says that it cannot save", || {
                    self.disk.fill();
                    lab.cli("gateways list").ok().contains("cannot save")
                });
                began = Instant::now();
            }
            Kind::Broken(fault) => gateway.inject(fault),
        }
        // No gateway has this name in its cache.
        let name = format!("fault{}.wild.example.com", self.done);
        self.gaps[index].push(Pair::first_success(node, &name, Duration::from_secs(1)) - began);
        match KINDS[index].1 {
            Kind::FullDisk => self.disk.free(),
            Kind::Broken(fault) => gateway.recover(fault),
            Kind::Flush | Kind::NodeFlush => {}
        }
    }

    pub fn has_tried_all(&self) -> bool {
        self.done >= KINDS.len()
    }

    pub fn gaps(&self) -> impl Iterator<Item = (&str, &Vec<Duration>)> {
        KINDS.iter().map(|(name, _)| *name).zip(&self.gaps)
    }
}
