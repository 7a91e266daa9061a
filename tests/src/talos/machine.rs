//! A machine's life: boots, maintenance mode, the install and the agent.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::task::JoinHandle;

use super::system::System;
use super::{
    Config, NodeEvent, Status, apid, container, etcd, images, kubelet, kubernetes, maintenance,
    world,
};
use crate::{Host, Process, wait_until};

const DEFAULT_VERSION: &str = "v1.12.6";

pub enum Event {
    /// Over the maintenance API.
    Applied(Config),
    /// The running system has another config.
    Changed,
    /// This system asks for a reboot, unless it has ended since.
    Ended(Arc<System>, Ending),
    Ordered(Order, Sender<()>),
    Dropped,
}

pub enum Ending {
    Reboot,
    /// The machine was upgraded to this image.
    Upgraded(String),
    Installed,
    InstallFailed,
    /// The machine wipes its disk, and stays off.
    Reset,
}

pub enum Order {
    Reboot,
    PowerOff,
    PowerOn,
}

pub struct Machine {
    pub host: Host,
    /// The platform's, for a config that names none.
    pub hostname: String,
    /// Nothing is on its disk yet.
    pub is_on_iso: bool,
    pub events: Sender<Event>,
    pub status: Arc<Mutex<Status>>,
    inbox: Receiver<Event>,
    user_data: Config,
    maintenance: Option<JoinHandle<()>>,
    system: Option<Arc<System>>,
    agent: Option<(Process, Vec<String>)>,
}

impl Machine {
    pub fn new(host: Host, user_data: &str) -> Self {
        let (events, inbox) = mpsc::channel();
        Self {
            hostname: host.name.clone(),
            host,
            is_on_iso: false,
            events,
            status: Arc::new(Mutex::new(Status {
                version: DEFAULT_VERSION.into(),
                ..Status::default()
            })),
            inbox,
            user_data: Config::parse(user_data)
                .expect("with other user-data Talos never reaches maintenance"),
            maintenance: None,
            system: None,
            agent: None,
        }
    }

    pub fn boot(&mut self) {
        self.status().boots += 1;
        let stored = self.status().config.clone();
        match stored {
            Some(config) => self.start_system(config, false),
            None => self.take(self.user_data.clone()),
        }
    }

    pub fn run(&mut self) {
        loop {
            match self.inbox.recv().unwrap() {
                Event::Applied(config) => {
                    let Some(api) = self.maintenance.take() else {
                        continue;
                    };
                    api.abort();
                    wait_until("the machine goes on", || !self.status().stalled);
                    self.take(config);
                }
                Event::Changed => {
                    if let Some(system) = self.system.clone() {
                        self.activate(&system.config());
                    }
                }
                Event::Ended(system, _) if system.is_over() => {}
                Event::Ended(_, Ending::Reset) => {
                    self.halt(Duration::ZERO);
                    self.host.unplug();
                    self.status().config = None;
                }
                Event::Ended(system, ending) => {
                    self.shut_down();
                    self.write_disk(&system.config(), ending);
                    self.power_on();
                }
                Event::Ordered(order, done) => {
                    match order {
                        Order::Reboot => {
                            self.shut_down();
                            self.power_on();
                        }
                        Order::PowerOff => {
                            self.host.unplug();
                            self.halt(Duration::ZERO);
                        }
                        Order::PowerOn => {
                            assert!(
                                self.system.is_none() && self.maintenance.is_none(),
                                "it is on already"
                            );
                            self.power_on();
                        }
                    }
                    done.send(()).unwrap();
                }
                Event::Dropped => return self.halt(Duration::ZERO),
            }
        }
    }

    /// A config for a machine that has no full one.
    fn take(&mut self, config: Config) {
        if !config.is_full {
            let (events, status) = (self.events.clone(), self.status.clone());
            self.maintenance = Some(maintenance::listen(
                &self.host,
                config.api_is_closed,
                events,
                status,
            ));
            return self.activate(&config);
        }
        let installs = self.is_on_iso || self.status().fails_install;
        if !installs {
            self.set_version(config.text_at("machine.install.image"));
        }
        self.status().config = Some(config.clone());
        self.start_system(config, installs);
    }

    fn start_system(&mut self, config: Config, installs: bool) {
        self.activate(&config);
        let is_control_plane = config.is_control_plane();
        let system = System::new(self, config, installs);
        self.system = Some(system.clone());
        if installs {
            return system.spawn(install);
        }
        system.spawn(apid::run);
        system.spawn(kubelet::run);
        if is_control_plane {
            world::add_control_plane(&system);
            system.spawn(etcd::run);
        }
        if world::is_real() {
            system.spawn(kubelet::register);
            if is_control_plane {
                system.spawn(kubernetes::run);
            }
        }
    }

    fn activate(&mut self, config: &Config) {
        config
            .nameserver
            .inspect(|nameserver| self.host.set_resolver(*nameserver));
        if self.agent.as_ref().map(|(_, environment)| environment)
            == config.agent_environment.as_ref()
        {
            return;
        }
        if let Some((mut old, _)) = self.agent.take() {
            assert_eq!(
                old.terminate(),
                Some(0),
                "the agent must end by itself on SIGTERM"
            );
        }
        if let Some(environment) = &config.agent_environment {
            self.agent = Some((
                container::start(&self.host, environment),
                environment.clone(),
            ));
            self.status().agent_starts += 1;
        }
    }

    fn write_disk(&mut self, config: &Config, ending: Ending) {
        match ending {
            Ending::Reboot | Ending::InstallFailed | Ending::Reset => {}
            Ending::Upgraded(image) => {
                self.set_version(&image);
                self.status().upgraded_to = image;
            }
            Ending::Installed => {
                self.set_version(config.text_at("machine.install.image"));
                (self.is_on_iso, self.status().config) = (false, Some(config.clone()));
            }
        }
    }

    fn set_version(&self, image: &str) {
        self.status().version = images::tag(image).unwrap_or(DEFAULT_VERSION).into();
    }

    fn shut_down(&mut self) {
        let hostname = self
            .system
            .as_ref()
            .map_or(self.hostname.clone(), |system| system.hostname());
        world::record(hostname, NodeEvent::Rebooted);
        self.halt(Duration::from_secs(2));
    }

    fn halt(&mut self, grace: Duration) {
        self.maintenance.take().inspect(|api| api.abort());
        if let Some(system) = self.system.take() {
            system.end(grace);
            world::remove_control_plane(&system);
            if system.is_installing {
                self.status().config = None;
            }
        }
        (self.agent, self.status().healthy) = (None, false);
    }

    fn power_on(&mut self) {
        let _ = std::fs::remove_dir_all(self.host.path("run"));
        // With no cluster to start cold, a node's health is more use as a sign that its tunnel is back.
        if !world::is_real() {
            self.status().pulled.clear();
        }
        self.host.power_cycle();
        self.boot();
    }

    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap()
    }
}

fn install(system: &Arc<System>) {
    let (config, mut pulls) = (system.config(), images::Pulls::default());
    let image = config.text_at("machine.install.image");
    while !image.is_empty()
        && pulls.get(system, image).is_err()
        && !pulls.has_given_up
        && system.tick()
    {}
    let fails = image.is_empty() || pulls.has_given_up || system.status().fails_install;
    system.reboot_soon(if fails {
        Ending::InstallFailed
    } else {
        Ending::Installed
    });
}
