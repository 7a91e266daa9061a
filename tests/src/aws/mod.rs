//! Stands in for AWS: instance metadata, STS and EC2, on the router's addresses.
//!
//! It checks every signature, pages its answers, shows a new instance late, and throttles when told to.

mod api;
mod metadata;
pub mod moto;
mod sigv4;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard};

use postern_proto::text::now;

use crate::{ROUTER, serve};

pub const API_URL: &str = "http://10.10.0.1:4566";
pub const METADATA_URL: &str = "http://10.20.0.1:8169";
pub const ACCOUNT: &str = "111122223333";
pub const REGION: &str = "eu-west-1";
pub const HUB_KEY_ID: &str = "FAKEHUB";
/// Every identity has this one. What tells them apart is the key id, which is signed too.
pub const SECRET_KEY: &str = "fake-secret";

#[derive(Clone, Default)]
pub struct Aws(Arc<Mutex<Cloud>>);

#[derive(Default)]
pub struct Cloud {
    pub instances: Vec<Instance>,
    /// How many of the next EC2 calls are throttled.
    pub throttle: usize,
    /// How many instances each answered call of DescribeInstances asked for.
    pub lookups: Vec<usize>,
    /// How many calls of DescribeInstances miss a new instance.
    pub misses_at_first: usize,
    pub metadata_calls: usize,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub account: &'static str,
    pub group: Option<&'static str>,
    pub seconds_ago: i64,
    /// The role of the credentials that its metadata gives. On AWS it is always the same.
    pub role: &'static str,
}

#[derive(Clone, Debug)]
pub struct Instance {
    pub id: String,
    pub address: Ipv4Addr,
    pub launch: Launch,
    is_terminated: bool,
    launched_at: i64,
    misses_left: usize,
}

impl Launch {
    pub fn group(name: &'static str) -> Self {
        Self { account: ACCOUNT, group: Some(name), seconds_ago: 0, role: "aws:ec2-instance" }
    }
}

impl Aws {
    pub(crate) fn start() -> Self {
        let aws = Self::default();
        let listen = |url: &str| TcpListener::bind(url.trim_start_matches("http://")).unwrap();
        serve::http(listen(API_URL), None, api::routes(aws.clone()), |_| true);
        serve::http(listen(METADATA_URL), None, metadata::routes(aws.clone()), |from| from.ip() != ROUTER);
        aws
    }

    pub fn cloud(&self) -> MutexGuard<'_, Cloud> {
        self.0.lock().unwrap()
    }

    /// Makes the machine at `address` an instance, and returns its id.
    pub fn launch(&self, address: Ipv4Addr, launch: &Launch) -> String {
        let mut cloud = self.cloud();
        let id = format!("i-0{:016x}", fastrand::Rng::with_seed(cloud.instances.len() as u64 + 1).u64(..));
        let (launched_at, misses_left) = (now() - launch.seconds_ago, cloud.misses_at_first);
        let (launch, is_terminated) = (launch.clone(), false);
        cloud.instances.push(Instance { id: id.clone(), address, launch, is_terminated, launched_at, misses_left });
        id
    }

    /// Changes only what EC2 says. The machine runs until it is powered off.
    pub fn terminate(&self, id: &str) {
        self.cloud().instances.iter_mut().find(|instance| instance.id == id).unwrap().is_terminated = true;
    }
}

/// The key id and the session token of an instance's own identity.
pub fn credentials(instance_id: &str) -> (String, String) {
    (format!("FAKE{}", &instance_id[2..]), format!("fake+session/{instance_id}=="))
}
