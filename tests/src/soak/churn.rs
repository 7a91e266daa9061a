//! Hosts that join, carry traffic, have their agents restarted, and leave.

use std::collections::VecDeque;
use std::process::Command;

use super::traffic::{Tally, Traffic};
use crate::{Host, Lab, Process, internet, wait_until};

const AT_ONCE: usize = 3;
/// Few, since a gateway rightly remembers each name.
const NAMES: usize = 16;
const DOWNLOAD: u64 = 100_000;

pub struct Churn {
    /// Oldest first.
    members: VecDeque<Member>,
    tally: (usize, &'static Tally),
    pub joins: usize,
    pub departures: usize,
    pub restarts: usize,
}

struct Member {
    host: Host,
    name: String,
    command: Command,
    agent: Process,
    _traffic: Traffic,
}

impl Churn {
    pub fn new(lab: &mut Lab, tally: (usize, &'static Tally)) -> Self {
        let mut churn = Self {
            members: VecDeque::new(),
            tally,
            joins: 0,
            departures: 0,
            restarts: 0,
        };
        for _ in 0..AT_ONCE {
            let host = lab.machine();
            churn.join(lab, host);
        }
        Self { joins: 0, ..churn }
    }

    /// The oldest leaves, its machine joins as a new node, and another's agent is restarted.
    pub fn turn(&mut self, lab: &Lab, round: usize) {
        let host = self.leave(lab, round.is_multiple_of(2));
        self.join(lab, host);

        let member = &mut self.members[0];
        match round % 4 {
            0 | 1 => member.agent.kill(),
            _ => assert_eq!(member.agent.terminate(), Some(0)),
        }
        member.agent = member.host.start("agent", &mut member.command);
        member.agent.wait_for_log(" is up at ");
        download(&member.host, self.tally.1);
        self.restarts += 1;
    }

    fn join(&mut self, lab: &Lab, host: Host) {
        let mut command = lab.agent_command(&host, "soak", "hosts", &[]);
        let agent = host.start("agent", &mut command);
        let name = name_of(&agent);
        download(&host, self.tally.1);
        self.members.push_back(Member {
            _traffic: Traffic::start(&host, self.tally),
            host,
            name,
            command,
            agent,
        });
        self.joins += 1;
    }

    fn leave(&mut self, lab: &Lab, is_revoked: bool) -> Host {
        let Member {
            host,
            name,
            mut agent,
            ..
        } = self.members.pop_front().unwrap();
        if is_revoked {
            lab.cli(&format!("nodes revoke {name} --yes")).ok();
            agent.wait_for_log("is revoked");
        }
        agent.kill();
        lab.cli(&format!("nodes forget {name} --yes")).ok();
        std::fs::remove_dir_all(host.path("agent")).unwrap();
        host.power_cycle();
        self.departures += 1;
        host
    }
}

/// Once it is up.
pub fn name_of(agent: &Process) -> String {
    agent.wait_for_log(" is up at ");
    agent
        .log()
        .split_once(" is up at ")
        .unwrap()
        .0
        .rsplit([' ', '\n'])
        .next()
        .unwrap()
        .into()
}

/// Downloads by name and over TLS, which exercises the resolver, the grants and the check of the ClientHello.
fn download(host: &Host, tally: &Tally) {
    let url = format!(
        "https://n{}.wild.example.com/bytes/{DOWNLOAD}",
        fastrand::usize(..NAMES)
    );
    wait_until("a node downloads", || {
        host.curl(&format!("--connect-timeout 2 --max-time 10 -o got {url}"))
            .succeeded()
    });
    if !host
        .sh("sha256sum got")
        .ok()
        .starts_with(&internet::digest(DOWNLOAD))
    {
        tally
            .wrong
            .fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    }
}
