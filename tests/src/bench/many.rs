//! One gateway with ten thousand nodes, which idle or must come back after a restart.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use postern_proto::v1::GatewayUpdate;
use prost::Message;

use super::crowd::{Crowd, PEERS};
use super::load;
use super::report::Report;
use super::report::Target::{self, AtLeast, AtMost};
use crate::{Host, Lab, Process, wait_until, within};

/// The crowd's sessions all begin together, so this must hold a renewal of each, which comes after two minutes.
const IDLE_FOR: Duration = Duration::from_secs(140);

/// A gateway that starts from what it has saved, with its hub down, so that the crowd need not enrol.
struct Saved {
    host: Host,
    arguments: Vec<String>,
    alone: GatewayUpdate,
    crowded: GatewayUpdate,
}

/// Timed from the kill until the gateway's report to its hub has every node, and every ping has been answered.
pub fn measure_restarts(lab: &mut Lab, report: &mut Report) {
    let saved = Saved::new(lab);
    let (mut gateway, mut crowd, mut lost) = (saved.start(true), Crowd::start(), Vec::new());
    saved.wait_for_crowd();
    let times = report.in_turns(&[false, true], |&is_busy| {
        let saved_nodes = || {
            fs::read_to_string(saved.host.path("data/whereabouts"))
                .unwrap()
                .lines()
                .count()
        };
        wait_until("it has saved where they are", || {
            saved_nodes() >= PEERS as usize
        });
        let began = Instant::now();
        gateway.kill();
        if is_busy {
            crowd.ping(true);
        }
        gateway = saved.run();
        if is_busy {
            crowd.wait_for_echoes();
        }
        saved.wait_for_crowd();
        let time = began.elapsed().as_secs_f64();
        if !is_busy {
            crowd.ping(false);
            lost.push(crowd.wait_for_echoes());
        }
        // Wait until the probes that follow data have stopped, or they would notice the next restart for the idle
        // nodes.
        thread::sleep(Duration::from_secs(21));
        time
    });
    report.figure(
        "10,000 idle nodes are back after `kill -9`",
        "s",
        &times[0],
        AtMost(15.0),
    );
    report.figure(
        "Those whose first ping then goes unanswered",
        "nodes",
        &lost,
        AtMost(0.0),
    );
    report.figure(
        "10,000 nodes that all send at once are back after `kill -9`",
        "s",
        &times[1],
        Target::None,
    );
    report.figure(
        "The worst round of those",
        "s",
        &[times[1].iter().copied().fold(0.0, f64::max)],
        AtMost(10.0),
    );
}

pub fn measure(lab: &mut Lab, report: &mut Report) {
    let (node, _agent) = lab.join_host("bench", "hosts");
    let saved = Saved::new(lab);
    let (mut memory, mut cores, mut handshakes) = (Vec::new(), Vec::new(), Vec::new());
    let speeds = report.in_turns(&[true, false], |&is_crowded| {
        let gateway = saved.start(is_crowded);
        let download = || {
            wait_until("the node is back", || {
                node.sh(&format!("ping -c 1 -W 1 {}", crate::internet::FILES))
                    .succeeded()
            });
            load::tcp(&node, "--reverse").0
        };
        if !is_crowded {
            return download();
        }

        let (crowd, began) = (Crowd::start(), Instant::now());
        saved.wait_for_crowd();
        handshakes.push(began.elapsed().as_secs_f64());
        let before = gateway.cpu_seconds();
        thread::sleep(IDLE_FOR);
        cores.push((gateway.cpu_seconds() - before) / IDLE_FOR.as_secs_f64());
        let speed = download();
        memory.push(gateway.peak_mib());
        drop(crowd);
        speed
    });
    report.figure(
        "10,000 peers: until all have a session",
        "s",
        &handshakes,
        Target::None,
    );
    report.figure("10,000 peers: peak memory", "MiB", &memory, AtMost(256.0));
    report.figure("10,000 peers: idle", "cores", &cores, AtMost(0.1));
    report.ratio(
        "10,000 peers: one node's download",
        "Gbit/s",
        &speeds[0],
        ("without them", &speeds[1]),
        AtLeast(0.9),
    );
}

impl Saved {
    fn new(lab: &mut Lab) -> Self {
        let (host, arguments) = (lab.gateway_host.clone(), lab.gateway_arguments());
        lab.kill_hub();
        lab.gateway.take().unwrap().terminate();
        let alone =
            GatewayUpdate::decode(&fs::read(host.path("data/snapshot.pb")).unwrap()[..]).unwrap();
        let mut crowded = alone.clone();
        crowded.peers.extend(Crowd::prepare(lab));
        Self {
            host,
            arguments,
            alone,
            crowded,
        }
    }

    /// Starts a gateway that does not know any node's endpoint.
    fn start(&self, is_crowded: bool) -> Process {
        let snapshot = if is_crowded {
            &self.crowded
        } else {
            &self.alone
        };
        fs::write(self.host.path("data/snapshot.pb"), snapshot.encode_to_vec()).unwrap();
        fs::write(self.host.path("data/whereabouts"), "").unwrap();
        self.run()
    }

    fn run(&self) -> Process {
        let process = self.host.start(
            "gateway",
            self.host
                .command(crate::sandbox::postern())
                .args(&self.arguments),
        );
        process.wait_for_log("the gateway is ready");
        process
    }

    /// The metric counts what the gateway reports to its hub.
    fn wait_for_crowd(&self) {
        within(
            Duration::from_secs(180),
            "the gateway has every tunnel",
            || {
                let metrics = self.host.curl("http://127.0.0.1:9464/metrics").stdout;
                let tunnels = metrics
                    .lines()
                    .find_map(|line| line.strip_prefix("postern_gateway_tunnels "))?;
                (tunnels.parse::<u32>().unwrap() >= PEERS).then_some(())
            },
        );
    }
}
