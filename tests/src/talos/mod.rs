//! Stands in for a Talos node, as far as the agent and the hub can tell.
//!
//! It boots from user-data into maintenance mode, takes a config, restarts the agent when its settings change, loses
//! `/run` at a reboot, fetches its "images" and serves the Talos API. By default it only pretends to run etcd, and has
//! no Kubernetes. After [`crate::Lab::real_control_planes`] a control plane runs the real etcd and kube-apiserver.

mod api;
mod apid;
mod config;
mod container;
mod etcd;
mod forward;
mod https;
mod images;
mod kubelet;
mod kubelet_api;
mod kubernetes;
mod machine;
mod maintenance;
mod manifests;
mod pki;
mod system;
pub(crate) mod world;

use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard};

pub(crate) use apid::TRUSTD_PORT;
pub use config::Config;
use machine::{Event, Machine, Order};
use postern_talos::yaml;
pub use world::NodeEvent;

use crate::{Host, wait_until};

pub struct TalosNode {
    /// The node's instance id, on AWS.
    pub id: String,
    pub host: Host,
    events: Sender<Event>,
    status: Arc<Mutex<Status>>,
}

/// What a test may read of a node, and the faults that it may set.
#[derive(Default)]
pub struct Status {
    /// The full config, which outlives a reboot.
    pub config: Option<Config>,
    /// Whether the kubelet is healthy, and on a real control plane etcd too.
    pub healthy: bool,
    pub agent_starts: usize,
    /// The first one counts.
    pub boots: usize,
    pub version: String,
    /// Received.
    pub bootstrap_calls: usize,
    /// Carried out.
    pub bootstraps: usize,
    pub etcd_cluster_id: Option<u64>,

    /// While set, a config that has been taken does not take effect yet.
    pub stalled: bool,
    /// A config with this in it is refused.
    pub refuses: Option<&'static str>,
    /// While set, a first config ends in a reboot with no config and no key.
    pub fails_install: bool,
    /// The kubelet and etcd fail while this is in the config, or in the image of the last upgrade.
    pub breaks_on: Option<&'static str>,
    /// While set, a service whose pulls have failed for a few seconds stays failed until a reboot.
    pub gives_up: bool,
    /// While set, the kubelet crashes each time that it has passed its check.
    pub flaps: bool,
    pub holds_bootstrap: Option<Hold>,
    /// While set, nothing needs to be pulled.
    pub has_images: bool,

    pulled: Vec<String>,
    upgraded_to: String,
}

/// Where a Bootstrap call blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    /// Before it is carried out. It is dropped if the caller goes away.
    Before,
    /// Before its reply.
    After,
}

impl TalosNode {
    /// Boots a node from a disk image.
    pub fn boot(id: &str, host: Host, user_data: &str) -> Self {
        Self::start(id, Machine::new(host, user_data))
    }

    pub(crate) fn boot_nocloud(name: &str, dir: &Path) -> Self {
        let read = |file: &str| {
            fs::read_to_string(dir.join(file)).unwrap_or_else(|cause| panic!("{file}: {cause}"))
        };
        let [meta_data, network] =
            ["meta-data", "network-config"].map(|file| yaml::parse_one(&read(file)).unwrap());
        assert_eq!(network.text_at("version"), Some("2"));
        let link = network
            .at("ethernets.eth0")
            .expect("the machine's only link is eth0");
        let address = link.required("addresses").unwrap().items()[0]
            .parse("an address with its subnet")
            .unwrap();
        let gateway = link
            .get("gateway4")
            .map(|gateway| gateway.parse("an address").unwrap());

        let mut machine = Machine::new(
            Host::with_link(name, address, gateway).plug_in(),
            &read("user-data"),
        );
        machine.hostname = meta_data.text_at("local-hostname").unwrap_or(name).into();
        machine.is_on_iso = true;
        Self::start(
            meta_data.text_at("instance-id").unwrap_or_default(),
            machine,
        )
    }

    fn start(id: &str, mut machine: Machine) -> Self {
        let (host, events, status) = (
            machine.host.clone(),
            machine.events.clone(),
            machine.status.clone(),
        );
        machine.boot();
        std::thread::spawn(move || machine.run());
        Self {
            id: id.into(),
            host,
            events,
            status,
        }
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap()
    }

    pub fn wait_until_healthy(&self) {
        wait_until(&format!("{} is healthy", self.host.name), || {
            self.status().healthy
        });
    }

    pub fn reboot(&self) {
        self.order(Order::Reboot);
    }

    /// Pulls the plug, so no connection is closed. The disk is kept.
    pub fn power_off(&self) {
        self.order(Order::PowerOff);
    }

    pub fn power_on(&self) {
        self.order(Order::PowerOn);
    }

    /// Fills in aggregated roles such as `view`, and keeps disruption budgets and endpoints, until the next reboot. Only for a real control plane.
    pub fn start_controller_manager(&self) {
        let system = world::control_planes()
            .into_iter()
            .find(|system| system.host.name == self.host.name);
        kubernetes::start_controller_manager(&system.expect("it is a control plane that runs"));
    }

    /// What the agent has printed, in all its runs.
    pub fn console(&self) -> String {
        fs::read_to_string(self.host.path("agent.log")).unwrap_or_default()
    }

    pub fn wait_for_console(&self, text: &str) {
        wait_until(
            &format!("{}'s console says {text:?}", self.host.name),
            || self.console().contains(text),
        );
    }

    fn order(&self, order: Order) {
        let (done, is_done) = mpsc::channel();
        self.events.send(Event::Ordered(order, done)).unwrap();
        is_done.recv().unwrap();
    }
}

impl Drop for TalosNode {
    fn drop(&mut self) {
        let _ = self.events.send(Event::Dropped);
    }
}
