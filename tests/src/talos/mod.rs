//! Stands in for a Talos node, as far as the agent can tell.
//!
//! It boots from user-data into maintenance mode, takes a config, restarts the agent when its settings change, loses
//! `/run` at a reboot, and turns healthy once it has fetched its "images".

mod config;
mod container;
mod maintenance;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use config::Config;
use tokio::task::JoinHandle;

use crate::{Host, Process, wait_until};

pub struct TalosNode {
    /// Its instance id, on AWS.
    pub id: String,
    pub host: Host,
    events: Sender<Event>,
    status: Arc<Mutex<Status>>,
}

#[derive(Default)]
pub struct Status {
    /// The full config, which outlives a reboot.
    pub config: Option<Config>,
    pub healthy: bool,
    pub agent_starts: usize,
    /// While set, a config that has been taken does not take effect yet.
    pub stalled: bool,
    /// A config with this in it is refused.
    pub refuses: Option<&'static str>,
}

enum Event {
    Applied(Config),
    Reboot(Sender<()>),
    PowerOff,
}

struct Machine {
    host: Host,
    user_data: Config,
    events: Sender<Event>,
    status: Arc<Mutex<Status>>,
    api: Option<JoinHandle<()>>,
    agent: Option<(Process, Vec<String>)>,
}

impl TalosNode {
    pub fn boot(id: &str, host: Host, user_data: &str) -> Self {
        let ((events, inbox), status) = (mpsc::channel(), Arc::<Mutex<Status>>::default());
        let user_data = Config::parse(user_data).expect("with other user-data Talos never reaches maintenance");
        let mut machine = Machine {
            host: host.clone(),
            user_data,
            events: events.clone(),
            status: status.clone(),
            api: None,
            agent: None,
        };
        machine.boot();
        std::thread::spawn(move || machine.run(&inbox));
        Self { id: id.into(), host, events, status }
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap()
    }

    pub fn wait_until_healthy(&self) {
        wait_until(&format!("{} is healthy", self.host.name), || self.status().healthy);
    }

    pub fn reboot(&self) {
        let (done, rebooted) = mpsc::channel();
        self.events.send(Event::Reboot(done)).unwrap();
        rebooted.recv().unwrap();
    }

    /// What the agent has printed, in all its runs.
    pub fn console(&self) -> String {
        std::fs::read_to_string(self.host.path("agent.log")).unwrap_or_default()
    }

    pub fn wait_for_console(&self, text: &str) {
        wait_until(&format!("{}'s console says {text:?}", self.host.name), || self.console().contains(text));
    }
}

impl Drop for TalosNode {
    fn drop(&mut self) {
        let _ = self.events.send(Event::PowerOff);
    }
}

impl Machine {
    fn run(&mut self, events: &Receiver<Event>) {
        loop {
            match events.recv_timeout(Duration::from_millis(100)) {
                Ok(Event::Applied(config)) => {
                    self.api.take().inspect(|api| api.abort());
                    wait_until("the machine goes on", || !self.status().stalled);
                    self.status().config = Some(config.clone()).filter(|config| config.is_full);
                    self.activate(&config);
                }
                Ok(Event::Reboot(done)) => {
                    self.api.take().inspect(|api| api.abort());
                    (self.agent, self.status().healthy) = (None, false);
                    let _ = std::fs::remove_dir_all(self.host.path("run"));
                    self.host.power_cycle();
                    self.boot();
                    done.send(()).unwrap();
                }
                Err(RecvTimeoutError::Timeout) => self.pull_images(),
                Ok(Event::PowerOff) | Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn boot(&mut self) {
        let stored = self.status().config.clone();
        self.activate(&stored.unwrap_or_else(|| self.user_data.clone()));
    }

    fn activate(&mut self, config: &Config) {
        if !config.is_full {
            self.api =
                Some(maintenance::listen(&self.host, config.api_is_closed, self.events.clone(), self.status.clone()));
        }
        config.nameserver.inspect(|nameserver| self.host.set_resolver(*nameserver));
        if self.agent.as_ref().map(|(_, environment)| environment) == config.agent_environment.as_ref() {
            return;
        }
        if let Some((mut old, _)) = self.agent.take() {
            assert_eq!(old.terminate(), Some(0), "the agent must end by itself on SIGTERM");
        }
        if let Some(environment) = &config.agent_environment {
            self.agent = Some((container::start(&self.host, environment), environment.clone()));
            self.status().agent_starts += 1;
        }
    }

    fn pull_images(&self) {
        let is_due = |status: MutexGuard<'_, Status>| status.config.is_some() && !status.healthy;
        if is_due(self.status()) {
            let urls = "-o /dev/null https://registry.k8s.io/bytes/1000000 -o /dev/null https://ghcr.io/bytes/1000000";
            let pulled = self.host.curl(&format!("--fail-early --connect-timeout 1 {urls}")).succeeded();
            self.status().healthy = pulled;
        }
    }

    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap()
    }
}
