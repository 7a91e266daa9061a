//! The benchmark. A machine's speed drifts, so what is compared is measured in turns, and only ratios are judged.

mod console;
mod joins;
mod policy;
mod tunnel;

use crate::{Lab, sandbox};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Egress,
    Joins,
    Console,
}

pub fn run(only: Option<Part>, rounds: usize) {
    sandbox::furnish();
    let mut lab = Lab::new();
    let cores = std::thread::available_parallelism().unwrap();
    println!("Medians of {rounds} interleaved rounds, on {cores} cores. In brackets, the lowest and highest round.\n");
    let wants = |part: Part| only.is_none_or(|only| only == part);
    if wants(Part::Egress) {
        lab.start(&cluster());
        let (node, _agent) = lab.join_host("bench", "hosts");
        tunnel::compare(&mut lab, &node, rounds);
        policy::compare_rules(&lab, &node, rounds);
        policy::compare_verdicts(rounds);
        policy::measure_dns(&node, rounds);
    }
    if wants(Part::Joins) {
        joins::measure(&mut lab, rounds);
    }
    if wants(Part::Console) {
        console::measure(&mut lab, rounds);
    }
}

fn cluster() -> String {
    let (files, iperf, by_name, by_range) = (crate::internet::FILES, tunnel::PORT, policy::TLS_PORT, policy::CIDR_PORT);
    format!(
        "{{name: bench, network: {{nodes: 10.20.0.0/16}}, pools: {{name: hosts, role: host, approval: auto}}, egress: {{allow: [
           {{host: files.example.com, ports: {by_name}, protocol: tls}}, {{cidr: {files}, ports: [{iperf}, {by_range}]}}]}}}}"
    )
}

/// Measures two things in turns, and prints their medians and the median of their ratio.
fn compare(title: &str, unit: &str, target: &str, rounds: usize, sides: [(&str, &mut dyn FnMut() -> f64); 2]) {
    let [(first_name, first), (second_name, second)] = sides;
    // Each goes first half of the time.
    let round = |round: usize| {
        let early = (round % 2 == 1).then(&mut *second);
        (first(), early.unwrap_or_else(&mut *second))
    };
    let pairs: Vec<(f64, f64)> = (0..rounds).map(round).collect();
    let [a, b] = [|pair: &(f64, f64)| pair.0, |pair: &(f64, f64)| pair.1].map(|side| spread(pairs.iter().map(side)).1);
    let (low, ratio, high) = spread(pairs.iter().map(|(a, b)| a / b));
    println!(
        "{title}\n  {first_name} {a:.2} {unit}, {second_name} {b:.2} {unit}: ratio {ratio:.2} [{low:.2} to {high:.2}]; target {target}"
    );
}

/// The lowest, the median and the highest.
fn spread(values: impl Iterator<Item = f64>) -> (f64, f64, f64) {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[0], values[values.len() / 2], values[values.len() - 1])
}
