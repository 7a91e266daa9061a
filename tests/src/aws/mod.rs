//! Stands in for AWS: instance metadata, STS, EC2 and Auto Scaling, on the router's addresses.
//!
//! The stand-in checks every signature, pages its answers, shows a new instance late, and throttles when told to.

mod api;
mod group;
mod metadata;
pub mod moto;
mod scaling;
mod sigv4;

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Instant, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
pub use group::Group;
use postern_os::clock::now;
use postern_proto::enrolment::{BINDING_HEADER, STS_BODY, STS_CONTENT_TYPE};
use postern_proto::v1::AwsProof;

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
    /// The number of calls for an instance's identity, which only enrolment makes.
    pub identity_calls: usize,
    /// The groups that launch their own instances. Any other name is a group with no hook, which a test fills.
    pub groups: HashMap<&'static str, GroupSettings>,
    /// While set, a listing of groups fails at its second page.
    pub breaks_listings: bool,
    /// While set, every launch fails with this message.
    pub launch_failure: Option<&'static str>,
    /// The role that the hub must have assumed, if it must.
    pub role: Option<&'static str>,
    /// How many of EC2's calls have been refused for their rate.
    pub over_the_rate: usize,
    /// How much of EC2's allowance is used, and as of when.
    allowance_used: Option<(f64, Instant)>,
    moto: Option<Arc<Mutex<moto::Front>>>,
    /// Places in `instances`, by the id of each one's key.
    by_key_id: HashMap<String, usize>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct GroupSettings {
    pub min: usize,
    pub desired: usize,
    pub has_hooks: bool,
}

/// An instance's lifecycle states, as Auto Scaling names them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifecycle {
    PendingWait,
    InService,
    TerminatingWait,
    Terminating,
    Terminated,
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
    pub lifecycle: Lifecycle,
    pub heartbeats: usize,
    /// How each of its hooks was completed, in order.
    pub completions: Vec<String>,
    pub has_spot_notice: bool,
    /// When its hook began, or last had a heartbeat.
    heard_at: i64,
    launched_at: i64,
    misses_left: usize,
}

impl Launch {
    pub fn group(name: &'static str) -> Self {
        Self {
            account: ACCOUNT,
            group: Some(name),
            seconds_ago: 0,
            role: "aws:ec2-instance",
        }
    }
}

impl Aws {
    pub(crate) fn start() -> Self {
        let aws = Self::default();
        let listen = |url: &str| TcpListener::bind(url.trim_start_matches("http://")).unwrap();
        serve::http(listen(API_URL), None, api::routes(aws.clone()), |_| true);
        serve::http(
            listen(METADATA_URL),
            None,
            metadata::routes(aws.clone()),
            |from| from.ip() != ROUTER,
        );
        aws
    }

    /// Has an instance's group terminate it, as after a failed health check.
    pub fn condemn(&self, id: &str) {
        self.cloud().instance(id).begin_to_terminate(true);
    }

    pub fn cloud(&self) -> MutexGuard<'_, Cloud> {
        self.0.lock().unwrap()
    }

    /// Makes the machine at `address` an instance, and returns its id.
    pub fn launch(&self, address: Ipv4Addr, launch: &Launch) -> String {
        let mut cloud = self.cloud();
        let id = format!(
            "i-0{:016x}",
            fastrand::Rng::with_seed(cloud.instances.len() as u64 + 1).u64(..)
        );
        let (launched_at, misses_left) = (now() - launch.seconds_ago, cloud.misses_at_first);
        let has_hooks = launch
            .group
            .and_then(|name| cloud.groups.get(name))
            .is_some_and(|group| group.has_hooks);
        let place = cloud.instances.len();
        cloud.by_key_id.insert(credentials(&id).0, place);
        cloud.instances.push(Instance {
            id: id.clone(),
            address,
            launch: launch.clone(),
            lifecycle: if has_hooks {
                Lifecycle::PendingWait
            } else {
                Lifecycle::InService
            },
            heartbeats: 0,
            completions: Vec::new(),
            has_spot_notice: false,
            heard_at: now(),
            launched_at,
            misses_left,
        });
        id
    }

    /// Makes moto answer at the stand-in's address from now on.
    pub fn hand_over_to(&self, moto: &moto::Moto) {
        self.cloud().moto = Some(moto.front.clone());
    }

    /// Changes only what EC2 says. The machine runs until it is powered off.
    pub fn terminate(&self, id: &str) {
        self.cloud().instance(id).lifecycle = Lifecycle::Terminated;
    }
}

impl Cloud {
    pub fn instance(&mut self, id: &str) -> &mut Instance {
        &mut self.instances[self.by_key_id[&credentials(id).0]]
    }

    /// The one that has the address now.
    pub fn instance_at(&self, address: Ipv4Addr) -> Option<&Instance> {
        self.instances
            .iter()
            .rfind(|instance| instance.address == address)
    }
}

/// The proof that an instance's agent signs over `binding`.
pub fn proof(instance_id: &str, binding: &str) -> AwsProof {
    let (access_key_id, session_token) = credentials(instance_id);
    let identity = Credentials::new(
        &access_key_id,
        SECRET_KEY,
        Some(session_token.clone()),
        None,
        "",
    )
    .into();
    let params = SigningParams::builder()
        .identity(&identity)
        .region(REGION)
        .name("sts");
    let params = params
        .time(SystemTime::now())
        .settings(SigningSettings::default())
        .build()
        .unwrap();
    let headers = [
        ("content-type", STS_CONTENT_TYPE),
        (BINDING_HEADER, binding),
    ]
    .into_iter();
    let request = SignableRequest::new(
        "POST",
        API_URL,
        headers,
        SignableBody::Bytes(STS_BODY.as_bytes()),
    )
    .unwrap();
    let (added, signature) = sign(request, &params.into()).unwrap().into_parts();
    let date = added
        .headers()
        .find(|(name, _)| *name == "x-amz-date")
        .unwrap()
        .1
        .into();
    AwsProof {
        region: REGION.into(),
        date,
        access_key_id,
        session_token,
        signature,
    }
}

/// The key id and the session token of an instance's own identity.
pub fn credentials(instance_id: &str) -> (String, String) {
    (
        format!("FAKE{}", &instance_id[2..]),
        format!("fake+session/{instance_id}=="),
    )
}
