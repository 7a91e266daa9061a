//! An Auto Scaling group that boots and terminates Talos nodes by itself.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use postern_os::clock::now;

use super::scaling::HOOK_SECONDS;
use super::{Aws, GroupSettings, Instance, Launch, Lifecycle};
use crate::clouds::ScalingGroup;
use crate::talos::TalosNode;
use crate::{Host, lab};

#[derive(Clone)]
pub struct Group {
    aws: Aws,
    name: &'static str,
    machines: Arc<Mutex<Machines>>,
}

#[derive(Default)]
struct Machines {
    user_data: String,
    running: Vec<Arc<TalosNode>>,
    /// The addresses of ended instances. As on AWS, the next instance may get one of them.
    free_addresses: Vec<std::net::Ipv4Addr>,
}

impl Group {
    pub(crate) fn start(
        aws: &Aws,
        name: &'static str,
        user_data: String,
        settings: GroupSettings,
    ) -> Self {
        aws.cloud().groups.insert(name, settings);
        let group = Self {
            aws: aws.clone(),
            name,
            machines: Arc::new(Mutex::new(Machines {
                user_data,
                ..Machines::default()
            })),
        };
        let own = group.clone();
        std::thread::spawn(move || {
            loop {
                own.tend();
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        group
    }

    pub fn set_desired(&self, desired: usize) {
        self.aws.cloud().groups.get_mut(self.name).unwrap().desired = desired;
    }

    /// Sets the user-data of the instances that the group launches from now on.
    pub fn set_user_data(&self, user_data: &str) {
        self.machines().user_data = user_data.into();
    }

    /// The running nodes, oldest first. A scale-in takes the oldest.
    pub fn nodes(&self) -> Vec<Arc<TalosNode>> {
        self.machines().running.clone()
    }

    /// Every one that it has ever had, oldest first.
    pub fn instances(&self) -> Vec<Instance> {
        self.aws
            .cloud()
            .instances
            .iter()
            .filter(|instance| instance.launch.group == Some(self.name))
            .cloned()
            .collect()
    }

    /// Terminates an instance with no hook and no warning.
    pub fn kill(&self, id: &str) {
        let mut machines = self.machines();
        let Some(node) = machines.running.extract_if(.., |node| node.id == id).next() else {
            return;
        };
        node.power_off();
        self.aws.terminate(id);
        machines.free_addresses.push(node.host.address);
    }

    fn tend(&self) {
        let (mut cloud, name) = (self.aws.cloud(), Some(self.name));
        let GroupSettings {
            desired, has_hooks, ..
        } = cloud.groups[self.name];
        let mut own: Vec<&mut Instance> = cloud
            .instances
            .iter_mut()
            .filter(|instance| instance.launch.group == name)
            .collect();
        let count = own.iter().filter(|instance| instance.counts()).count();
        own.iter_mut()
            .filter(|it| it.counts())
            .take(count.saturating_sub(desired))
            .for_each(|it| it.begin_to_terminate(has_hooks));
        let has_ended = |instance: &&mut Instance| match instance.lifecycle {
            Lifecycle::PendingWait | Lifecycle::TerminatingWait => {
                now() - instance.heard_at > HOOK_SECONDS
            }
            lifecycle => lifecycle == Lifecycle::Terminating,
        };
        let ended: Vec<String> = own
            .into_iter()
            .filter(has_ended)
            .map(|instance| instance.id.clone())
            .collect();
        let can_launch = cloud.launch_failure.is_none();
        drop(cloud);

        ended.iter().for_each(|id| self.kill(id));
        if count < desired && can_launch {
            let (mut machines, (name, fresh)) = (self.machines(), lab::next_machine());
            let host = Host::new(&name, machines.free_addresses.pop().unwrap_or(fresh)).plug_in();
            let node = TalosNode::boot(
                &self.aws.launch(host.address, &Launch::group(self.name)),
                host,
                &machines.user_data,
            );
            machines.running.push(node.into());
        }
    }

    fn machines(&self) -> MutexGuard<'_, Machines> {
        self.machines.lock().unwrap()
    }
}

impl ScalingGroup for Group {
    fn nodes(&self) -> Vec<Arc<TalosNode>> {
        Group::nodes(self)
    }

    fn resize(&self, size: usize) {
        self.set_desired(size);
    }

    fn kill(&self, node: &TalosNode) {
        Group::kill(self, &node.id);
    }

    fn delete(&self, node: &TalosNode) {
        let mut cloud = self.aws.cloud();
        cloud.groups.get_mut(self.name).unwrap().desired -= 1;
        cloud.instance(&node.id).begin_to_terminate(true);
    }

    fn give_spot_notice(&self, node: &TalosNode) {
        self.aws.cloud().instance(&node.id).has_spot_notice = true;
    }
}
