//! One boot of a configured machine: what its services share, and what ends with it.
//!
//! Each service is a thread. One may outlive the boot by a slow call, but can then change and start nothing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, UNIX_EPOCH};

use axum::Router;
use nix::sched::{CloneFlags, setns};
use postern_talos_api::messages::{self, Service, ServiceEvent, ServiceHealth, ServiceHistory};
use rustls::ServerConfig;
use tokio::task::JoinHandle;

use super::machine::{Ending, Event, Machine};
use super::{Config, NodeEvent, Status, world};
use crate::{Host, Process, eventually, serve};

const TICK: Duration = Duration::from_millis(200);
/// Talos goes on answering, and looking healthy, for a while after it has agreed to reboot.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(1);

pub struct System {
    pub host: Host,
    pub status: Arc<Mutex<Status>>,
    pub began: Instant,
    /// Whether Talos is installing. It then runs no service, and its config is not on the disk.
    pub is_installing: bool,
    default_hostname: String,
    /// The host's name leads to another namespace after a reboot.
    network: File,
    events: Sender<Event>,
    /// Taken before `status`, never after.
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub is_rebooting: bool,
    pub is_asked_to_bootstrap: bool,
    /// Whether etcd starts from the snapshot that the node was sent.
    pub recovers: bool,
    pub has_left_etcd: bool,
    /// The image of the API server, once that is ready.
    pub api_server: Option<String>,
    is_over: bool,
    config: Arc<Config>,
    services: BTreeMap<&'static str, ServiceState>,
    programs: BTreeMap<&'static str, Process>,
    servers: Vec<JoinHandle<()>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Waiting,
    Preparing,
    /// The service runs. The value is the outcome of its health check, if it has had one.
    Running(Option<bool>),
    Failed,
    Finished,
}

struct ServiceState {
    phase: Phase,
    events: Vec<ServiceEvent>,
    health_changed_at: messages::Instant,
}

impl ServiceState {
    fn new(phase: Phase, message: impl Into<String>) -> Self {
        let mut state = Self {
            phase,
            events: Vec::new(),
            health_changed_at: clock(),
        };
        state.report(phase, message.into());
        state
    }

    /// As in Talos, a check that gives the same result as the last makes no event.
    fn report(&mut self, phase: Phase, message: String) {
        if (phase == HEALTHY) != (self.phase == HEALTHY) {
            self.health_changed_at = clock();
        }
        if phase != self.phase
            || self
                .events
                .last()
                .is_none_or(|last| last.message != message)
        {
            self.events
                .drain(..self.events.len().saturating_sub(EVENTS_KEPT - 1));
            self.events.push(ServiceEvent {
                message,
                at: Some(clock()),
            });
        }
        self.phase = phase;
    }
}

fn clock() -> messages::Instant {
    let now = UNIX_EPOCH.elapsed().unwrap();
    messages::Instant {
        seconds: now.as_secs() as i64,
        nanos: now.subsec_nanos() as i32,
    }
}

const EVENTS_KEPT: usize = 64;
pub const HEALTHY: Phase = Phase::Running(Some(true));

impl System {
    pub fn new(machine: &Machine, config: Config, is_installing: bool) -> Arc<Self> {
        let mut services = BTreeMap::from([(
            "kubelet",
            ServiceState::new(Phase::Waiting, "Waiting for service \"cri\""),
        )]);
        if config.is_control_plane() {
            services.insert(
                "etcd",
                ServiceState::new(Phase::Waiting, "Waiting for volume \"ETCD\" to be mounted"),
            );
        }
        Arc::new(Self {
            host: machine.host.clone(),
            status: machine.status.clone(),
            began: Instant::now(),
            is_installing,
            default_hostname: machine.hostname.clone(),
            network: File::open(format!("/run/netns/{}", machine.host.name)).unwrap(),
            events: machine.events.clone(),
            state: Mutex::new(State {
                config: config.into(),
                services,
                ..State::default()
            }),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap()
    }

    pub fn config(&self) -> Arc<Config> {
        self.state().config.clone()
    }

    pub fn change_config(&self, config: Config) {
        self.state().config = config.into();
        let _ = self.events.send(Event::Changed);
    }

    pub fn hostname(&self) -> String {
        self.config()
            .hostname
            .clone()
            .unwrap_or(self.default_hostname.clone())
    }

    pub fn is_broken(&self) -> bool {
        let (config, status) = (self.config(), self.status());
        status
            .breaks_on
            .is_some_and(|text| config.text.contains(text) || status.upgraded_to.contains(text))
    }

    pub fn is_over(&self) -> bool {
        self.state().is_over
    }

    pub fn spawn(self: &Arc<Self>, service: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let system = self.clone();
        std::thread::spawn(move || service(&system));
    }

    /// Paces a service's loop, and says whether it should go on.
    pub fn tick(&self) -> bool {
        self.pause(TICK)
    }

    pub fn pause(&self, time: Duration) -> bool {
        std::thread::sleep(time);
        !self.is_over()
    }

    pub fn phase(&self, id: &str) -> Option<Phase> {
        self.state().services.get(id).map(|service| service.phase)
    }

    /// The journal has a node's turn to health before any caller can see it.
    pub fn report(&self, id: &'static str, phase: Phase, event: impl Into<String>) {
        let (hostname, mut state) = (self.hostname(), self.state());
        if state.is_over {
            return;
        }
        let event = event.into();
        state
            .services
            .entry(id)
            .or_insert_with(|| ServiceState::new(phase, &event))
            .report(phase, event);
        let is_healthy = |id| {
            state
                .services
                .get(id)
                .is_none_or(|service| service.phase == HEALTHY)
        };
        let healthy = is_healthy("kubelet") && (is_healthy("etcd") || !world::is_real());
        if !std::mem::replace(&mut self.status().healthy, healthy) && healthy {
            world::record(hostname, NodeEvent::Healthy);
        }
    }

    pub fn services(&self) -> Vec<Service> {
        let state = self.state();
        // An extension has no health check.
        let agent = match state.config.agent_environment {
            Some(_) => ServiceState::new(Phase::Running(None), "Started task ext-postern"),
            None => ServiceState::new(Phase::Waiting, "Waiting for extension service config"),
        };
        let service = |(
            id,
            ServiceState {
                phase,
                events,
                health_changed_at,
            },
        ): (&&str, &ServiceState)| Service {
            id: (*id).into(),
            state: if let Phase::Running(_) = phase {
                "Running".into()
            } else {
                format!("{phase:?}")
            },
            history: Some(ServiceHistory {
                events: events.clone(),
            }),
            health: Some(ServiceHealth {
                unknown: !matches!(phase, Phase::Running(Some(_))),
                healthy: *phase == HEALTHY,
                last_change: Some(*health_changed_at),
            }),
        };
        state
            .services
            .iter()
            .chain([(&"ext-postern", &agent)])
            .map(service)
            .collect()
    }

    /// Writes a file for a program, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.host.path(name);
        fs::write(&path, contents).unwrap();
        path.display().to_string()
    }

    pub fn start(&self, name: &'static str, command: &mut Command) {
        let mut state = self.state();
        if !state.is_over {
            // Go's collector is most of what they spend while they start.
            state
                .programs
                .insert(name, self.host.start(name, command.env("GOGC", "400")));
        }
    }

    pub fn runs(&self, name: &str) -> bool {
        self.state()
            .programs
            .get_mut(name)
            .is_some_and(Process::is_running)
    }

    pub fn stop(&self, name: &str) {
        self.state().programs.remove(name);
    }

    pub fn serve(
        &self,
        port: u16,
        tls: ServerConfig,
        routes: Router,
        admits: impl Fn(SocketAddr) -> bool + Send + 'static,
    ) {
        let bind = || TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).ok();
        let listener = self.inside(|| eventually("the last listener has closed", bind));
        let mut state = self.state();
        if !state.is_over {
            state
                .servers
                .push(serve::http(listener, Some(tls), routes, admits));
        }
    }

    pub fn connect(&self, address: SocketAddr) -> std::io::Result<TcpStream> {
        let stream =
            self.inside(|| TcpStream::connect_timeout(&address, Duration::from_secs(2)))?;
        stream.set_nodelay(true).map(|()| stream)
    }

    pub fn reboot_soon(self: &Arc<Self>, ending: Ending) {
        self.state().is_rebooting = true;
        self.spawn(|system| {
            system.pause(SHUTDOWN_DELAY);
            let _ = system.events.send(Event::Ended(system.clone(), ending));
        });
    }

    pub fn end(&self, grace: Duration) {
        let mut state = self.state();
        state.is_over = true;
        state.servers.drain(..).for_each(|server| server.abort());
        let etcd = state.programs.remove("etcd");
        state.programs.clear();
        drop(state);
        // On SIGTERM a leader hands over first, which spares the others an election.
        if let Some(etcd) = etcd {
            etcd.stop_within(grace);
        }
    }

    /// Whether the main table has one. flannel finds its link by it.
    pub fn has_default_route(&self) -> bool {
        let routes = self.inside(|| fs::read_to_string("/proc/thread-self/net/route").unwrap());
        routes
            .lines()
            .any(|line| line.split_whitespace().nth(7) == Some("00000000"))
    }

    fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let entered = || {
            setns(&self.network, CloneFlags::CLONE_NEWNET)
                .map(|()| work())
                .unwrap()
        };
        std::thread::scope(|scope| scope.spawn(entered).join().unwrap())
    }
}
