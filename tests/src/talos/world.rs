//! What all of a lab's nodes share. Each lab is a process of its own, so these are statics.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::system::System;
use crate::host::sh;

static IS_REAL: AtomicBool = AtomicBool::new(false);
static JOURNAL: Mutex<Vec<(String, NodeEvent)>> = Mutex::new(Vec::new());
static CONTROL_PLANES: Mutex<Vec<Arc<System>>> = Mutex::new(Vec::new());
/// Talos holds an election in etcd for this.
static VIP_HOLDERS: Mutex<Vec<(Ipv4Addr, Arc<System>)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeEvent {
    /// The node took a config over the configured API.
    Applied,
    /// The node agreed to an upgrade. The reboot follows.
    Upgraded,
    /// The node went down to boot again, for whatever reason.
    Rebooted,
    Bootstrapped,
    /// [`super::Status::healthy`] turned true.
    Healthy,
}

pub fn make_real() {
    IS_REAL.store(true, Ordering::Relaxed);
}

pub fn is_real() -> bool {
    IS_REAL.load(Ordering::Relaxed)
}

pub fn record(hostname: String, happening: NodeEvent) {
    JOURNAL.lock().unwrap().push((hostname, happening));
}

pub fn journal() -> Vec<(String, NodeEvent)> {
    JOURNAL.lock().unwrap().clone()
}

/// The control planes that are powered on.
pub fn control_planes() -> Vec<Arc<System>> {
    CONTROL_PLANES.lock().unwrap().clone()
}

pub fn add_control_plane(system: &Arc<System>) {
    CONTROL_PLANES.lock().unwrap().push(system.clone());
}

pub fn remove_control_plane(system: &Arc<System>) {
    CONTROL_PLANES
        .lock()
        .unwrap()
        .retain(|other| !Arc::ptr_eq(other, system));
    release_vip(system);
}

/// Takes its config's virtual IP, if nobody has it.
pub fn claim_vip(system: &Arc<System>) {
    let Some(vip) = system.config().vip() else {
        return;
    };
    let mut holders = VIP_HOLDERS.lock().unwrap();
    if !system.is_over() && holders.iter().all(|(held, _)| *held != vip) {
        // Everyone forgets the last holder, as a gratuitous ARP would make them.
        sh(&format!(
            "ip -n {} address add {vip}/32 dev eth0; ip neighbour flush to {vip}
             for name in $(ls /run/netns); do ip -n $name neighbour flush to {vip} || true; done",
            system.host.name
        ));
        holders.push((vip, system.clone()));
    }
}

pub fn release_vip(system: &Arc<System>) {
    for (vip, _) in VIP_HOLDERS
        .lock()
        .unwrap()
        .extract_if(.., |(_, holder)| Arc::ptr_eq(holder, system))
    {
        // A machine that lost power has no link.
        sh(&format!(
            "ip -n {} address delete {vip}/32 dev eth0 || true",
            system.host.name
        ));
    }
}
