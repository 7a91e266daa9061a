//! Stands in for GCP and Azure, and gives a story one way to use either of them or AWS.
//!
//! Their APIs answer under their real names, with certificates of the lab's CA. They check tokens and rights, give one
//! item on each page, and throttle when told to.

pub mod azure;
pub mod gcp;
mod groups;
mod request;

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

pub use groups::{Group, GroupState, Machine};
use postern_cloud::Provider;
use postern_proto::v1::SignedProof;
use postern_proto::v1::enrol_request::Proof;
use serde_json::Value;

use crate::aws::{self, Aws, Launch};
use crate::talos::TalosNode;
use crate::{DIR, Lab, Process, internet, on_router, sandbox, serve};

const API_ADDRESS: &str = "10.10.0.2";

/// What a story does to a group, in any cloud.
pub trait ScalingGroup {
    /// The running nodes, oldest first.
    fn nodes(&self) -> Vec<Arc<TalosNode>>;
    /// As an autoscaler would.
    fn resize(&self, size: usize);
    /// Ends an instance with no warning, and behind the group's back.
    fn kill(&self, node: &TalosNode);
    /// Has the group delete an instance and shrink, as an autoscaler would.
    fn delete(&self, node: &TalosNode);
    fn give_spot_notice(&self, node: &TalosNode);
}

pub struct Cloud {
    pub provider: Provider,
    aws: Aws,
    state: Shared,
    _storage: Option<Process>,
}

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    pub provider: Provider,
    pub machines: Vec<Machine>,
    pub groups: BTreeMap<String, GroupState>,
    /// While set, the second page of a group's list is throttled.
    pub breaks_listings: bool,
    /// How many calls have been throttled, and how many came before the pause that they were told of had passed.
    pub throttled: usize,
    pub too_soon: usize,
    paused_until: Option<Instant>,
    /// While set, every call for a group or an instance is told that there is no such thing.
    pub denies_all: bool,
    /// A machine that every list leaves out.
    pub unlisted: Option<String>,
    /// Whether an instance that is made anew keeps its id.
    pub keeps_ids: bool,
    /// The quota of vCPUs, if it is lower than any test needs.
    pub vcpu_quota: Option<u32>,
    /// Whatever else has been made, by its path.
    pub resources: BTreeMap<String, Value>,
    /// Cloud Storage's objects, and Azure's disks.
    pub objects: BTreeMap<String, Vec<u8>>,
    pub secrets: HashMap<String, String>,
    /// Each call to an API, as `METHOD HOST/PATH`.
    pub calls: Vec<String>,
    /// While set, a write with this in it fails.
    pub fails: Option<&'static str>,
}

/// The path of a script for `cloud-python`, which is Python with both clouds' own clients.
pub fn script(name: &str) -> String {
    format!("{}/python/{name}", env!("CARGO_MANIFEST_DIR"))
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Cloud {
    pub fn start(lab: &Lab, provider: Provider) -> Self {
        let state = Shared::default();
        state.lock().provider = provider;
        let (hosts, metadata, answer): (&[&str], _, request::Handler) = match provider {
            Provider::Aws => {
                return Self {
                    provider,
                    aws: lab.aws.clone(),
                    state,
                    _storage: None,
                };
            }
            Provider::Gcp => (&gcp::HOSTS, gcp::METADATA, gcp::answer),
            Provider::Azure => (
                &azure::HOSTS,
                azure::METADATA_URL.trim_start_matches("http://"),
                azure::answer,
            ),
        };
        on_router(&format!("ip address add {API_ADDRESS}/24 dev net10"));
        sandbox::add_hosts(API_ADDRESS, hosts);
        let routes = request::routes(state.clone(), answer);
        internet::serve_any_name(
            TcpListener::bind((API_ADDRESS, 443)).unwrap(),
            routes.clone(),
        );
        serve::http(TcpListener::bind(metadata).unwrap(), None, routes, |_| true);
        match provider {
            Provider::Gcp => gcp::log_in(),
            _ => azure::log_in(),
        }
        Self {
            provider,
            aws: lab.aws.clone(),
            state,
            _storage: None,
        }
    }

    /// On Azure, also starts Azurite. Returns a place for backups.
    pub fn with_storage(mut self) -> (Self, String) {
        if self.provider == Provider::Gcp {
            self.state()
                .resources
                .insert("b/acme-backups".into(), Value::Null);
            return (self, "gs://acme-backups/hub one".into());
        }
        self._storage = Some(azure::storage::start());
        azure::storage::make_container("acme", "backups");
        (self, "az://acme/backups/hub one".into())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Gives a program the cloud's CLI, and OpenTofu its providers. A hub gets the root of the lab's attested documents.
    pub fn direct<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let path = format!("{DIR}/bin:{}", std::env::var("PATH").unwrap());
        if self.provider == Provider::Azure {
            command.env("POSTERN_AZURE_ROOTS", azure::attestation::ROOT_FILE);
        }
        command
            .env("PATH", path)
            .env("TF_CLI_CONFIG_FILE", aws::moto::tofu_config())
    }

    /// The cloud's section of a cluster file.
    pub fn section(&self) -> String {
        match self.provider {
            Provider::Aws => format!(
                "aws: {{account: '{}', region: {}}}",
                aws::ACCOUNT,
                aws::REGION
            ),
            Provider::Gcp => format!(
                "gcp: {{project: {}, region: {}}}",
                gcp::PROJECT,
                gcp::REGION
            ),
            Provider::Azure => format!(
                "azure: {{subscription: {}, resourceGroup: prod, region: {}}}",
                azure::SUBSCRIPTION,
                azure::REGION
            ),
        }
    }

    /// Starts the group `prod-POOL` of cluster `prod`, as that cloud's module would make it.
    pub fn group(
        &self,
        lab: &Lab,
        name: &'static str,
        min: usize,
        size: usize,
    ) -> Box<dyn ScalingGroup> {
        if self.provider == Provider::Aws {
            return Box::new(lab.group(name, min, size, true));
        }
        let pool = name.trim_start_matches("prod-");
        let user_data = lab
            .cli(&format!("user-data --cluster prod --pool {pool}"))
            .ok();
        let settings = GroupState {
            size,
            min,
            is_control: pool == "control",
            ..GroupState::default()
        };
        Box::new(Group::start(&self.state, name, user_data, settings))
    }

    /// Makes the machine at `address` an instance that runs no agent, and returns its id.
    pub fn launch(&self, address: Ipv4Addr, group: Option<&'static str>, is_ours: bool) -> String {
        if self.provider == Provider::Aws {
            let account = if is_ours {
                aws::ACCOUNT
            } else {
                "999988887777"
            };
            return self.aws.launch(
                address,
                &Launch {
                    account,
                    group,
                    ..Launch::group("")
                },
            );
        }
        self.state()
            .add(address, group.filter(|_| is_ours), is_ours)
    }

    /// What that instance's agent would send.
    pub fn proof(&self, id: &str, binding: &str) -> Proof {
        let machine = || self.state().machine(id).clone();
        match self.provider {
            Provider::Aws => Proof::Aws(aws::proof(id, binding)),
            Provider::Gcp => self.as_proof(gcp::identity::sign(&gcp::identity::claims(
                &machine(),
                binding,
            ))),
            Provider::Azure => self.as_proof(azure::attestation::document(
                &machine(),
                binding,
                azure::attestation::Signer::Azure,
            )),
        }
    }

    pub fn as_proof(&self, document: String) -> Proof {
        match self.provider {
            Provider::Gcp => Proof::Gcp(SignedProof {
                region: gcp::REGION.into(),
                document,
            }),
            _ => Proof::Azure(SignedProof {
                region: azure::REGION.into(),
                document,
            }),
        }
    }

    pub fn break_listings(&self, is_broken: bool) {
        self.aws.cloud().breaks_listings = is_broken;
        self.aws.cloud().throttle = if is_broken { usize::MAX } else { 0 };
        self.state().breaks_listings = is_broken;
    }
}

impl State {
    /// Whether a list's later page is refused now. The caller is told to pause for five seconds.
    fn throttles_listing(&mut self) -> bool {
        self.too_soon += usize::from(
            self.paused_until
                .is_some_and(|until| Instant::now() < until),
        );
        if self.breaks_listings {
            self.throttled += 1;
            self.paused_until = Some(Instant::now() + std::time::Duration::from_secs(4));
        }
        self.breaks_listings
    }
}
