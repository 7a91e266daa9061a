//! The soak: churn, loss, faults and restarts under checked traffic, while some processes live on and must not grow.
//!
//! A restart would hide a leak. So one gateway and two agents are never restarted, and the hub only in the first third.

mod churn;
mod faults;
mod growth;
mod loss;
mod traffic;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use self::churn::Churn;
use self::faults::Faults;
use self::growth::Samples;
use self::traffic::{TCP_PORT, Tally, Traffic};
use crate::disk::Disk;
use crate::internet::{ECHO_PORT, FILES, OTHER};
use crate::intruders::Intruders;
use crate::pair::{Fault, Pair, SECOND_DATA};
use crate::{Host, Lab, Process, eventually, sandbox, wait_until};

/// A run is counted in rounds, so a slow machine takes longer over the same work.
const ROUND: Duration = Duration::from_secs(4);
const FEWEST_ROUNDS: usize = 10;
/// Memory takes minutes to settle, and a short run may share its machine. So that only shows memory and times.
const ROUNDS_TO_JUDGE: usize = 150;
const BACK_WITHIN: Duration = Duration::from_secs(5);
const SPARE_DESCRIPTORS: f64 = 2.0;
/// The indices of the gateways.
const STAYS: usize = 0;
const RESTARTS: usize = 1;
/// The index of the tally for all nodes that come and go. Those before it are of the two that stay.
const CHURN: usize = 2;

pub struct Outcome(Vec<Row>);

struct Row {
    measure: String,
    figure: String,
    rule: String,
    holds: bool,
}

struct Soak<'a> {
    lab: &'a mut Lab,
    pair: Pair,
    /// The two long-lived nodes, by the index of the gateway that each prefers.
    steady: [(Host, Process); 2],
    tallies: &'static [Tally; 3],
    churn: Churn,
    faults: Faults,
    intruders: Intruders,
    /// The samples of the hub, the gateway and the two agents.
    samples: [Samples; 4],
    hub_restarts: usize,
    gateway_restarts: usize,
}

/// Such as `40s`, `20m` or `2h`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let shortest = ROUND * FEWEST_ROUNDS as u32;
    let time = humantime::parse_duration(text)
        .ok()
        .filter(|time| *time >= shortest);
    time.ok_or(format!(
        "give a time such as 90s, 20m or 2h, of {shortest:?} at least"
    ))
}

/// Prints the table, and returns whether all is well.
pub fn run(time: Duration) -> bool {
    sandbox::prepare_inside();
    let outcome = run_in(&mut Lab::new(), time);
    println!("\n{outcome}");
    outcome.has_passed()
}

pub fn run_in(lab: &mut Lab, time: Duration) -> Outcome {
    let rounds = time.div_duration_f64(ROUND) as usize;
    let mut soak = Soak::new(lab);
    let _traffic =
        [0, 1].map(|index| Traffic::start(&soak.steady[index].0, (index, &soak.tallies[index])));
    let began = Instant::now();
    for round in (0..rounds).take_while(|_| began.elapsed() < 2 * time + Duration::from_secs(300)) {
        soak.round(round, rounds);
        if (round + 1).is_multiple_of(15) {
            let held = soak
                .long_lived()
                .map(|it| format!("{:.1} MiB and {}", it.own_mib(), it.descriptors()));
            let (seconds, held) = (began.elapsed().as_secs(), held.join(", "));
            println!(
                "{seconds:>5} s, round {} of {rounds}. Hub, gateway and agents hold {held} descriptors",
                round + 1
            );
        }
        std::thread::sleep((ROUND * (round as u32 + 1)).saturating_sub(began.elapsed()));
    }
    while !soak.faults.has_tried_all() {
        wait_until("its node is back", || {
            gateway_of(&soak.steady[RESTARTS].0) == Some(RESTARTS)
        });
        soak.faults.next(
            soak.lab,
            &mut soak.pair.0[RESTARTS],
            &soak.steady[RESTARTS].0,
        );
    }
    soak.outcome(rounds, began.elapsed())
}

impl<'a> Soak<'a> {
    fn new(lab: &'a mut Lab) -> Self {
        lab.start(&format!(
            "{{name: soak, network: {{nodes: 10.20.0.0/16}}, pools: {{name: hosts, role: host, approval: auto}}, egress: {{allow: [
               {{host: files.example.com}}, {{host: '*.wild.example.com'}},
               {{cidr: {FILES}, ports: {TCP_PORT}}}, {{cidr: {FILES}, ports: {ECHO_PORT}, protocol: udp}}]}}}}"
        ));
        let disk = Disk::mount(SECOND_DATA.as_ref());
        let (pair, tallies): (_, &[Tally; 3]) = (Pair::start(lab), Box::leak(Box::default()));
        let steady = [STAYS, RESTARTS].map(|gateway| join_preferring(lab, gateway));
        traffic::serve(&lab.internet.host, tallies);
        loss::start(&[&lab.hub_host, &pair.0[STAYS].host, &pair.0[RESTARTS].host]);
        let churn = Churn::new(lab, (CHURN, &tallies[CHURN]));
        lab.internet.watch_for_leaks();
        let neighbours = pair.0.iter().map(|gateway| lab.neighbour_of(&gateway.host));
        let intruders =
            Intruders::start(neighbours.chain(steady.iter().map(|(host, _)| host.clone())));
        Self {
            lab,
            pair,
            steady,
            tallies,
            churn,
            faults: Faults::new(disk),
            intruders,
            samples: Default::default(),
            hub_restarts: 0,
            gateway_restarts: 0,
        }
    }

    fn round(&mut self, round: usize, rounds: usize) {
        self.churn.turn(self.lab, round);
        // A fault shows nothing while the node is at the other gateway.
        if gateway_of(&self.steady[RESTARTS].0) == Some(RESTARTS) {
            self.faults.next(
                self.lab,
                &mut self.pair.0[RESTARTS],
                &self.steady[RESTARTS].0,
            );
        }
        if (round + 1).is_multiple_of((rounds / 4).min(10)) {
            let gateway = &mut self.pair.0[RESTARTS];
            stop(&mut gateway.process, &mut self.gateway_restarts);
            loss::flush_the_rest(&gateway.host);
            // Every other pair of restarts is slow enough for nodes to move.
            if self.gateway_restarts % 4 >= 2 {
                wait_until("its node has moved", || {
                    gateway_of(&self.steady[RESTARTS].0) == Some(STAYS)
                });
            }
            gateway.recover(Fault::Kill);
        }
        if round < rounds / 3 && (round + 1).is_multiple_of((rounds / 30).max(1)) {
            stop(self.lab.hub.as_mut().unwrap(), &mut self.hub_restarts);
            self.lab.start_hub();
            self.samples[0] = Samples::default();
            // A connection that has yet to come back would later look like growth.
            wait_until("all are back at the hub", || {
                ["nodes list", "gateways list"]
                    .iter()
                    .flat_map(|it| self.lab.list(it))
                    .all(|it| it["connected"] == true)
            });
        }

        // Left to itself the hub takes one an hour: too few to show a leak, and the memory that the first needs looks like one.
        self.lab.cli("backups create --hub").ok();

        let progress = || {
            self.tallies[..CHURN]
                .iter()
                .flat_map(|it| [&it.up, &it.down, &it.echoed].map(read))
        };
        let before: Vec<_> = progress().collect();
        wait_until("TCP and UDP pass both ways for the nodes that stay", || {
            progress().zip(&before).all(|(now, before)| now > *before)
        });
        let mut samples = std::mem::take(&mut self.samples);
        samples
            .iter_mut()
            .zip(self.long_lived())
            .for_each(|(samples, process)| samples.take(process));
        self.samples = samples;
    }

    fn long_lived(&self) -> [&Process; 4] {
        [
            self.lab.hub.as_ref().unwrap(),
            &self.pair.0[STAYS].process,
            &self.steady[0].1,
            &self.steady[1].1,
        ]
    }

    fn outcome(&self, rounds: usize, took: Duration) -> Outcome {
        let mut table = Outcome(Vec::new());
        let sum = |tallies: &[Tally], of: fn(&Tally) -> &AtomicU64| {
            tallies.iter().map(of).map(read).sum::<u64>() as usize
        };
        let (all, steady) = (&self.tallies[..], &self.tallies[..CHURN]);
        table.note("Time", format!("{} s", took.as_secs()));
        table.at_least("Hosts that joined and downloaded", self.churn.joins, rounds);
        table.at_least("Hosts revoked or forgotten", self.churn.departures, rounds);
        table.at_least("Restarts of agents", self.churn.restarts, rounds);
        table.at_least(
            "Restarts of a gateway",
            self.gateway_restarts,
            (rounds / 10).max(4),
        );
        table.at_least(
            "Restarts of the hub",
            self.hub_restarts,
            (rounds / 30).clamp(2, 10),
        );
        let lost = loss::measured();
        table.add(
            "Packets lost",
            format!("{lost:.2}%"),
            "1 to 3%",
            (lost - f64::from(loss::PERCENT)).abs() <= 1.0,
        );
        table.at_least("TCP up, MB", sum(all, |it| &it.up) / 1_000_000, rounds);
        table.at_least("TCP down, MB", sum(all, |it| &it.down) / 1_000_000, rounds);
        table.at_least(
            "UDP there and back, kB",
            sum(all, |it| &it.echoed) / 1000,
            100 * rounds,
        );
        table.at_least(
            "TCP connections completed",
            sum(all, |it| &it.connections),
            5 * rounds,
        );
        table.none("Wrong bytes", sum(all, |it| &it.wrong));
        table.none(
            "Connections broken, where node and gateway both stayed",
            sum(steady, |it| &it.broken[STAYS]),
        );
        table.note(
            "Connections broken, where only the node stayed",
            sum(steady, |it| &it.broken[RESTARTS]).to_string(),
        );

        table.at_least(
            "Packets sent to a denied server, by nodes and around them",
            self.intruders.tries(),
            50 * rounds,
        );
        let leaked = self.lab.internet.leaked_packets();
        table.none(
            "Packets that reached it, or left with an inside address",
            leaked,
        );
        self.lab.gateway_host.curl(&format!("http://{OTHER}/")).ok();
        table.at_least(
            "Packets that are counted when one is let out",
            self.lab.internet.leaked_packets() - leaked,
            1,
        );
        for (fault, gaps) in self.faults.gaps() {
            let longest = gaps.iter().max().unwrap();
            let measure = format!(
                "Allowed traffic is back after {fault}, the longest of {}",
                gaps.len()
            );
            let figure = format!("{:.1} s", longest.as_secs_f64());
            match rounds {
                ROUNDS_TO_JUDGE.. => table.add(
                    &measure,
                    figure,
                    &format!("≤ {BACK_WITHIN:?}"),
                    *longest <= BACK_WITHIN,
                ),
                _ => table.note(&measure, figure),
            }
        }

        let names = [
            "Hub",
            "Gateway",
            "Agent of that gateway",
            "Agent of the other",
        ];
        for (name, samples) in names.into_iter().zip(&self.samples) {
            let (name, [early, late]) = (
                format!("{name}, over {} rounds", samples.len()),
                samples.memory(),
            );
            let (measure, figure) = (
                format!("{name}: memory"),
                format!("{early:.1} to {late:.1} MiB"),
            );
            let limit = early * 1.05 + 0.5;
            match rounds {
                ROUNDS_TO_JUDGE.. => {
                    table.add(&measure, figure, &format!("≤ {limit:.1}"), late <= limit)
                }
                _ => table.note(&measure, figure),
            }
            let [early, late] = samples.descriptors();
            let limit = early + SPARE_DESCRIPTORS;
            table.add(
                &format!("{name}: descriptors"),
                format!("{early} to {late}"),
                &format!("≤ {limit}"),
                late <= limit,
            );
        }
        table
    }
}

impl Outcome {
    pub fn has_passed(&self) -> bool {
        self.0.iter().all(|row| row.holds)
    }

    fn add(&mut self, measure: &str, figure: String, rule: &str, holds: bool) {
        self.0.push(Row {
            measure: measure.into(),
            figure,
            rule: rule.into(),
            holds,
        });
    }

    fn note(&mut self, measure: &str, figure: String) {
        self.add(measure, figure, "", true);
    }

    fn at_least(&mut self, measure: &str, count: usize, least: usize) {
        self.add(
            measure,
            count.to_string(),
            &format!("≥ {least}"),
            count >= least,
        );
    }

    fn none(&mut self, measure: &str, count: usize) {
        self.add(measure, count.to_string(), "0", count == 0);
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "| Measure | Figure | Must be |\n|---|---|---|")?;
        self.0.iter().try_for_each(
            |Row {
                 measure,
                 figure,
                 rule,
                 holds,
             }| {
                write!(
                    f,
                    "\n| {measure} | {figure} | {rule}{} |",
                    if *holds { "" } else { ", **failed**" }
                )
            },
        )
    }
}

/// A hash decides, so hosts join until one does.
fn join_preferring(lab: &mut Lab, gateway: usize) -> (Host, Process) {
    loop {
        let (host, agent) = lab.join_host("soak", "hosts");
        host.sh("getent ahostsv4 files.example.com").ok();
        if eventually("it connects", || gateway_of(&host)) == gateway {
            return (host, agent);
        }
        let name = churn::name_of(&agent);
        drop(agent);
        lab.cli(&format!("nodes forget {name} --yes")).ok();
    }
}

fn gateway_of(node: &Host) -> Option<usize> {
    node.sh("RES_OPTIONS='timeout:1 attempts:1' getent ahostsv4 files.example.com");
    Pair::connect(node, "files.example.com", Duration::from_secs(1))
}

/// Stops a process, with SIGKILL and SIGTERM in turn.
fn stop(process: &mut Process, count: &mut usize) {
    assert!(
        process.is_running(),
        "it has ended by itself:\n{}",
        process.log()
    );
    match *count % 2 {
        0 => process.kill(),
        _ => assert_eq!(process.terminate(), Some(0)),
    }
    *count += 1;
}

fn read(count: &AtomicU64) -> u64 {
    count.load(Relaxed)
}
