//! The benchmark. A machine's speed drifts, so what is compared is measured in turns, and only ratios are judged.

mod agents;
mod chart;
mod cloud;
mod connections;
mod crowd;
mod failover;
mod fifty;
mod flows;
mod hub;
mod load;
mod many;
mod mirror;
mod planning;
mod pods;
mod policy;
mod report;
mod routes;
mod tunnel;

use self::report::Report;
use crate::{Lab, sandbox};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// The tunnel on a cloud's links, against wireguard-go. It also draws target/bench.svg
    Cloud,
    /// The tunnel over veth, against other WireGuards and against none
    Tunnel,
    /// Fifty nodes that all send
    Fifty,
    /// A gateway with ten thousand idle nodes
    Many,
    /// How fast ten thousand nodes are back after a gateway's restart
    Restart,
    /// What policy costs
    Policy,
    /// How fast a node leaves a lost gateway
    Failover,
    /// Five minutes of 5,000 short connections a second, beside a quiet node
    Connections,
    /// Fifty nodes pull one image through the mirror
    Mirror,
    /// What rules for namespaces cost, with ten thousand pods
    Pods,
    /// The ten above
    Egress,
    /// A hub on SQLite, with crowds of instances and a million flow records
    Sqlite,
    /// The same on PostgreSQL
    Postgres,
    /// The plan for a large rollout
    Planning,
    /// The three above
    Hub,
}

type Measure = fn(&mut Lab, &mut Report);

pub fn run(only: Option<Part>, rounds: usize) {
    sandbox::prepare_inside();
    let (mut lab, mut report) = (Lab::new(), Report::begin(rounds));
    let _server = load::serve_iperf(&lab);
    let of_egress: [(Part, Measure); 10] = [
        (Part::Cloud, cloud::compare),
        (Part::Tunnel, tunnel::compare),
        (Part::Fifty, fifty::measure),
        (Part::Many, many::measure),
        (Part::Restart, many::measure_restarts),
        (Part::Policy, policy::measure),
        (Part::Failover, failover::measure),
        (Part::Connections, connections::measure),
        (Part::Mirror, mirror::measure),
        (Part::Pods, pods::measure),
    ];
    for (part, measure) in of_egress {
        if only.is_none_or(|only| only == part || only == Part::Egress) {
            start_afresh(&mut lab, &cluster());
            measure(&mut lab, &mut report);
        }
    }
    let of_the_hub: [(Part, Measure); 3] = [
        (Part::Sqlite, hub::measure_on_sqlite),
        (Part::Postgres, hub::measure_on_postgres),
        (Part::Planning, planning::measure),
    ];
    for (part, measure) in of_the_hub {
        if only.is_none_or(|only| only == part || only == Part::Hub) {
            measure(&mut lab, &mut report);
        }
    }
    report.save(&sandbox::profile_dir().with_file_name("bench.json"));
}

fn start_afresh(lab: &mut Lab, cluster: &str) {
    stop_everything(lab);
    lab.start(cluster);
}

/// Ends the hub and the gateway, and forgets their data and the cloud's instances.
fn stop_everything(lab: &mut Lab) {
    lab.hub = None;
    lab.gateway = None;
    for host in [&lab.hub_host, &lab.gateway_host] {
        let _ = std::fs::remove_dir_all(host.path("data"));
    }
    *lab.aws.cloud() = Default::default();
}

fn cluster() -> String {
    let (files, iperf, sink) = (crate::internet::FILES, load::IPERF_PORT, load::SINK_PORT);
    let (by_name, by_range) = (policy::TLS_PORT, policy::CIDR_PORT);
    let short = format!(
        "\"{}-{}\"",
        connections::QUIET_PORT,
        connections::BUSY_PORTS.end()
    );
    format!(
        "{{name: bench, network: {{nodes: 10.20.0.0/16}}, pools: {{name: hosts, role: host, approval: auto}}, egress: {{images: quay.io/**, allow: [
           {{host: files.example.com, ports: [443, {by_name}], protocol: tls}}, {{cidr: {files}, ports: [80, {iperf}, {sink}, {by_range}, {short}]}},
           {{cidr: {files}, ports: {iperf}, protocol: udp}}, {{cidr: {files}, protocol: icmp}}]}}}}"
    )
}
