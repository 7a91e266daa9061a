//! A cloud that is unlike AWS where clouds differ: its groups have no hooks, and they use names again.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::Mutex;
use postern_cloud::{
    Account, Bucket, Cloud, Error, Fate, Group, GroupName, Instance, InstanceId, InstanceRecord,
    Power, Proof, ProvenInstance, Result, Scope, Stage, TokenIssuer, async_trait,
};
use postern_os::clock::Clock;
use postern_proto::v1;

use super::TestClock;

const ACCOUNT: &str = "111122223333";
pub const REGION: &str = "eu-west-1";
/// Each instance has an address of loopback, so that it can call from its own.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 1, 0, 1);

pub struct FakeCloud {
    clock: Arc<TestClock>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    instances: Vec<Instance>,
    desired: BTreeMap<GroupName, usize>,
}

impl FakeCloud {
    pub fn new(clock: Arc<TestClock>) -> Self {
        let desired = [("control".into(), 0), ("workers".into(), 0)].into();
        Self {
            clock,
            state: Mutex::new(State {
                instances: Vec::new(),
                desired,
            }),
        }
    }

    pub fn scale_up(&self, group: &str, count: usize) -> Vec<Instance> {
        *self
            .state
            .lock()
            .desired
            .get_mut(&GroupName::from(group))
            .unwrap() += count;
        self.refill(group)
    }

    /// Launches what the group lacks. Each instance takes the lowest name that no running one has.
    pub fn refill(&self, group: &str) -> Vec<Instance> {
        let group = GroupName::from(group);
        let mut state = self.state.lock();
        let mut launched = Vec::new();
        while state.running(&group).count() < state.desired[&group] {
            let is_free =
                |name: &String| state.running(&group).all(|other| other.node_name != *name);
            let number = state.instances.len() as u32;
            let instance = Instance {
                id: format!("i-{number:017x}").into(),
                node_name: (0..)
                    .map(|index| format!("{group}-{index}"))
                    .find(is_free)
                    .unwrap(),
                provider_id: format!("aws:///{REGION}a/{number}"),
                account: ACCOUNT.into(),
                power: Power::Running,
                group: Some(group.clone()),
                private_address: Some(Ipv4Addr::from(FIRST_ADDRESS.to_bits() + number)),
                zone: format!("{REGION}a"),
                image: "talos".into(),
                machine_type: None,
                first_launched_at: Some(self.clock.now()),
            };
            state.instances.push(instance.clone());
            launched.push(instance);
        }
        launched
    }

    /// Deletes an instance with no warning.
    pub fn terminate(&self, id: &InstanceId) {
        self.state
            .lock()
            .instances
            .iter_mut()
            .find(|it| it.id == *id)
            .unwrap()
            .power = Power::Terminated;
    }

    pub fn is_running(&self, id: &InstanceId) -> bool {
        self.state
            .lock()
            .instances
            .iter()
            .any(|it| it.id == *id && it.power == Power::Running)
    }

    /// What only that instance can make. Its signature is the binding itself.
    pub fn proof(id: &InstanceId, binding: String) -> v1::enrol_request::Proof {
        let (region, access_key_id) = (REGION.into(), id.to_string());
        v1::enrol_request::Proof::Aws(v1::AwsProof {
            region,
            access_key_id,
            signature: binding,
            ..Default::default()
        })
    }
}

impl State {
    fn running<'a>(&'a self, group: &'a GroupName) -> impl Iterator<Item = &'a Instance> {
        self.instances
            .iter()
            .filter(move |it| it.group.as_ref() == Some(group) && it.power == Power::Running)
    }
}

#[async_trait]
impl Cloud for FakeCloud {
    async fn verify(&self, proof: &Proof, binding: &str) -> Result<ProvenInstance> {
        let Proof::Aws(proof) = proof else {
            panic!("the harness makes no other proof")
        };
        let id = InstanceId::from(proof.access_key_id.as_str());
        if proof.signature != binding || !self.is_running(&id) {
            return Err(Error::Refused("the proof is no running instance's".into()));
        }
        Ok(ProvenInstance {
            account: ACCOUNT.into(),
            id,
        })
    }

    async fn instance(&self, _: &Scope, id: &InstanceId) -> Result<Option<Instance>> {
        Ok(self
            .state
            .lock()
            .instances
            .iter()
            .find(|it| it.id == *id)
            .cloned())
    }

    async fn groups(&self, scope: &Scope) -> Result<Vec<Group>> {
        let state = self.state.lock();
        let group = |name: &GroupName| {
            let instances = state
                .running(name)
                .map(|it| (it.id.clone(), Stage::InService))
                .collect();
            Some(Group {
                name: name.clone(),
                desired: *state.desired.get(name)?,
                instances,
                ..Group::default()
            })
        };
        Ok(scope.groups.iter().filter_map(group).collect())
    }

    async fn fate(&self, _: &Scope, instance: &InstanceRecord) -> Result<Fate> {
        Ok(if self.is_running(&instance.id) {
            Fate::Exists
        } else {
            Fate::Ended
        })
    }

    async fn remove(&self, _: &Scope, instance: &InstanceRecord, shrink: bool) -> Result<()> {
        if self.is_running(&instance.id) {
            self.terminate(&instance.id);
            *self.state.lock().desired.get_mut(&instance.group).unwrap() -= usize::from(shrink);
        }
        Ok(())
    }

    async fn refill(&self, _: &Scope, _: &GroupName, _: usize) -> Result<()> {
        Err(Error::Refused("this cloud's groups keep their size".into()))
    }

    fn use_issuer(&self, _: Arc<dyn TokenIssuer>) {}

    async fn assume(&self, _: &Scope, _: &str, _: &str) -> Result<Box<dyn Account>> {
        Err(Error::Refused("this cloud has no roles".into()))
    }

    async fn bucket(&self, _: &str) -> Result<Box<dyn Bucket>> {
        Err(Error::Refused("this cloud has no buckets".into()))
    }
}
