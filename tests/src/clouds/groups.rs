//! Managed instance groups and scale sets, which boot and end Talos nodes by themselves. Both use names again.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use postern_cloud::Provider;
use postern_os::clock::now;

use super::{ScalingGroup, Shared, State};
use crate::talos::TalosNode;
use crate::{Host, lab};

const SPOT_NOTICE: Duration = Duration::from_secs(30);
/// Longer than any story waits, so an agent must release it.
const TERMINATE_NOTICE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Machine {
    pub id: String,
    pub name: String,
    /// Its group, and its place there.
    pub place: Option<(String, usize)>,
    pub is_ours: bool,
    pub address: Ipv4Addr,
    pub created_at: i64,
    pub is_gone: bool,
    /// `Preempt` or `Terminate`.
    pub notice: Option<&'static str>,
    /// When it will be ended, if it is on its way out.
    pub ends_at: Option<Instant>,
}

#[derive(Default)]
pub struct GroupState {
    pub size: usize,
    pub min: usize,
    /// A group of control planes does not repair itself, and its maximum is its minimum.
    pub is_control: bool,
    pub places: Vec<Place>,
    /// Goes up with each change.
    pub version: usize,
    /// When the hub has read the group itself.
    pub reads: Vec<Instant>,
}

pub struct Place {
    pub number: usize,
    /// An index of the cloud's machines.
    pub machine: Option<usize>,
    /// In Compute Engine's words.
    pub action: &'static str,
}

#[derive(Clone)]
pub struct Group {
    state: Shared,
    name: &'static str,
    running: Arc<Mutex<Vec<Arc<TalosNode>>>>,
}

impl GroupState {
    pub fn max(&self) -> usize {
        if self.is_control { self.min } else { 10 }
    }

    pub fn resize(&mut self, size: usize) {
        self.size = size;
        self.version += 1;
    }
}

impl State {
    /// The latest with this id.
    pub fn machine(&self, id: &str) -> &Machine {
        self.machines
            .iter()
            .rfind(|machine| machine.id == id)
            .unwrap()
    }

    pub fn machine_at(&self, address: std::net::IpAddr) -> Option<&Machine> {
        self.machines
            .iter()
            .rfind(|machine| address == machine.address && !machine.is_gone)
    }

    pub fn name_of(&self, group: &str, number: usize) -> String {
        match self.provider {
            Provider::Gcp => format!("{group}-x{number:03}"),
            _ => format!(
                "{group}00000{}",
                char::from_digit(number as u32, 36)
                    .unwrap()
                    .to_ascii_uppercase()
            ),
        }
    }

    /// Gives a group one more place, with a machine that the caller runs. Returns the machine's id.
    pub(super) fn add(&mut self, address: Ipv4Addr, group: Option<&str>, is_ours: bool) -> String {
        let place = group.map(|name| {
            let group = self.groups.entry(name.into()).or_default();
            group.size += 1;
            (name.to_owned(), group.add_place())
        });
        self.launch(address, place, is_ours).id.clone()
    }

    fn launch(
        &mut self,
        address: Ipv4Addr,
        place: Option<(String, usize)>,
        is_ours: bool,
    ) -> &Machine {
        let index = self.machines.len();
        let earlier = self
            .machines
            .iter()
            .find(|it| self.keeps_ids && it.place == place);
        let id = earlier
            .map(|it| it.id.clone())
            .unwrap_or(match self.provider {
                Provider::Gcp => (u64::MAX - index as u64).to_string(),
                _ => format!("b1310a36-d400-46f6-82cb-{index:012x}"),
            });
        let name = place
            .as_ref()
            .map_or(format!("lone{index}"), |(group, number)| {
                self.name_of(group, *number)
            });
        if let Some((group, number)) = &place {
            let place = self.place(group, *number).unwrap();
            (place.machine, place.action) = (Some(index), "NONE");
        }
        self.machines.push(Machine {
            id,
            name,
            place,
            is_ours,
            address,
            created_at: now(),
            is_gone: false,
            notice: None,
            ends_at: None,
        });
        &self.machines[index]
    }

    pub fn place(&mut self, group: &str, number: usize) -> Option<&mut Place> {
        self.groups
            .get_mut(group)?
            .places
            .iter_mut()
            .find(|place| place.number == number)
    }

    /// `action` is `DELETING`, which shrinks the group, or `RECREATING`.
    pub fn remove(&mut self, group: &str, number: usize, action: &'static str) {
        let place = self.place(group, number).unwrap();
        let (earlier, machine) = (std::mem::replace(&mut place.action, action), place.machine);
        if action == "DELETING" && earlier != action {
            let group = self.groups.get_mut(group).unwrap();
            group.resize(group.size - 1);
        }
        if let Some(machine) = machine.map(|index| &mut self.machines[index]) {
            let waits = self.provider == Provider::Azure
                && *machine.notice.get_or_insert("Terminate") == "Terminate";
            machine.ends_at = Some(
                Instant::now()
                    + if waits {
                        TERMINATE_NOTICE
                    } else {
                        Duration::from_secs(1)
                    },
            );
        }
    }

    fn end(&mut self, index: usize) {
        self.machines[index].is_gone = true;
        let (name, number) = self.machines[index].place.clone().unwrap();
        let group = self.groups.get_mut(&name).unwrap();
        let at = group
            .places
            .iter()
            .position(|place| place.number == number)
            .unwrap();
        match (group.places[at].action, self.provider) {
            ("DELETING", _) => drop(group.places.remove(at)),
            (_, Provider::Azure) => {
                group.places.remove(at);
                group.resize(group.size - 1);
            }
            ("NONE", _) if group.is_control => group.places[at].machine = None,
            _ => {
                group.places[at] = Place {
                    number,
                    machine: None,
                    action: "RECREATING",
                }
            }
        }
    }
}

impl GroupState {
    fn add_place(&mut self) -> usize {
        let number = (0..)
            .find(|number| self.places.iter().all(|place| place.number != *number))
            .unwrap();
        self.places.push(Place {
            number,
            machine: None,
            action: "CREATING",
        });
        number
    }
}

impl Group {
    pub(super) fn start(
        state: &Shared,
        name: &'static str,
        user_data: String,
        settings: GroupState,
    ) -> Self {
        state.lock().groups.insert(name.into(), settings);
        let group = Self {
            state: state.clone(),
            name,
            running: Arc::default(),
        };
        let own = group.clone();
        std::thread::spawn(move || {
            loop {
                own.tend(&user_data);
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        group
    }

    fn tend(&self, user_data: &str) {
        for node in self.nodes() {
            if self.with_machine(&node, |machine| {
                machine.ends_at.is_some_and(|at| at <= Instant::now())
            }) == Some(true)
            {
                self.kill(&node);
            }
        }
        let mut state = self.state.lock();
        let group = state.groups.get_mut(self.name).unwrap();
        let held = group
            .places
            .iter()
            .filter(|place| place.action != "DELETING")
            .count();
        assert!(
            held <= group.size,
            "{} was told to shrink, and would choose who goes",
            self.name
        );
        if held < group.size {
            group.add_place();
        }
        let Some(place) = group
            .places
            .iter()
            .find(|place| place.machine.is_none() && place.action != "NONE")
        else {
            return;
        };
        let place = Some((self.name.to_owned(), place.number));
        let (name, address) = lab::next_machine();
        let node_name = state.launch(address, place, true).name.to_lowercase();
        let mtu = if state.provider == Provider::Gcp {
            1460
        } else {
            1400
        };
        drop(state);
        let host = Host::new(&name, address).plug_in();
        crate::on_router(&format!(
            "ip -n {name} link set eth0 mtu {mtu}; ip link set {} mtu {mtu}",
            host.port()
        ));
        let node = TalosNode::boot(&node_name, host, user_data);
        self.running.lock().unwrap().push(node.into());
    }

    fn with_machine<T>(&self, node: &TalosNode, work: impl FnOnce(&mut Machine) -> T) -> Option<T> {
        self.state
            .lock()
            .machines
            .iter_mut()
            .find(|machine| machine.address == node.host.address)
            .map(work)
    }
}

impl ScalingGroup for Group {
    fn nodes(&self) -> Vec<Arc<TalosNode>> {
        self.running.lock().unwrap().clone()
    }

    fn resize(&self, size: usize) {
        self.state
            .lock()
            .groups
            .get_mut(self.name)
            .unwrap()
            .resize(size);
    }

    fn kill(&self, node: &TalosNode) {
        let address = node.host.address;
        if self
            .running
            .lock()
            .unwrap()
            .extract_if(.., |it| it.host.address == address)
            .count()
            > 0
        {
            node.power_off();
            let mut state = self.state.lock();
            let index = state
                .machines
                .iter()
                .position(|machine| machine.address == address)
                .unwrap();
            state.end(index);
        }
    }

    fn delete(&self, node: &TalosNode) {
        let (_, number) = self
            .with_machine(node, |machine| machine.place.clone())
            .flatten()
            .unwrap();
        self.state.lock().remove(self.name, number, "DELETING");
    }

    fn give_spot_notice(&self, node: &TalosNode) {
        self.with_machine(node, |machine| {
            machine.notice = Some("Preempt");
            machine.ends_at = Some(Instant::now() + SPOT_NOTICE);
        });
    }
}
