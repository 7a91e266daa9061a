//! The benchmark. A machine's speed drifts, so what is compared is measured in turns, and only ratios are judged.

mod connections;
mod console;
mod crowd;
mod failover;
mod joins;
mod load;
mod many;
mod policy;
mod report;
mod routes;
mod tunnel;

use self::report::Report;
use crate::{Lab, sandbox};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// The tunnel, against other WireGuards and against none
    Tunnel,
    /// A gateway with many nodes
    Many,
    /// How fast ten thousand nodes are back after a gateway's restart
    Restart,
    /// What policy costs
    Policy,
    /// How fast a node leaves a lost gateway
    Failover,
    /// Five minutes of 5,000 short connections a second, beside a quiet node
    Connections,
    /// The six above
    Egress,
    /// Crowds of instances
    Joins,
    /// A large hub's pages
    Console,
}

type Measure = fn(&mut Lab, &mut Report);

pub fn run(only: Option<Part>, rounds: usize) {
    sandbox::prepare_inside();
    let (mut lab, mut report) = (Lab::new(), Report::begin(rounds));
    let _server = load::serve_iperf(&lab);
    let of_egress: [(Part, Measure); 6] = [
        (Part::Tunnel, tunnel::compare),
        (Part::Many, many::measure),
        (Part::Restart, many::measure_restarts),
        (Part::Policy, policy::measure),
        (Part::Failover, failover::measure),
        (Part::Connections, connections::measure),
    ];
    for (part, measure) in of_egress {
        if only.is_none_or(|only| only == part || only == Part::Egress) {
            start_afresh(&mut lab, &cluster());
            measure(&mut lab, &mut report);
        }
    }
    if only.is_none_or(|only| only == Part::Joins) {
        joins::measure(&mut lab, &mut report);
    }
    if only.is_none_or(|only| only == Part::Console) {
        console::measure(&mut lab, &mut report);
    }
    report.save(&sandbox::profile_dir().with_file_name("bench.json"));
}

fn start_afresh(lab: &mut Lab, cluster: &str) {
    (lab.hub, lab.gateway) = (None, None);
    [&lab.hub_host, &lab.gateway_host].iter().for_each(|host| drop(std::fs::remove_dir_all(host.path("data"))));
    *lab.aws.cloud() = Default::default();
    lab.start(cluster);
}

fn cluster() -> String {
    let (files, iperf, sink) = (crate::internet::FILES, load::IPERF_PORT, load::SINK_PORT);
    let (by_name, by_range) = (policy::TLS_PORT, policy::CIDR_PORT);
    let short = crate::short_calls::PORT;
    format!(
        "{{name: bench, network: {{nodes: 10.20.0.0/16}}, pools: {{name: hosts, role: host, approval: auto}}, egress: {{allow: [
           {{host: files.example.com, ports: [443, {by_name}], protocol: tls}}, {{cidr: {files}, ports: [{iperf}, {sink}, {by_range}, {short}]}},
           {{cidr: {files}, ports: {iperf}, protocol: udp}}, {{cidr: {files}, protocol: icmp}}]}}}}"
    )
}
