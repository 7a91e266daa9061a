//! Postern's tunnel over veth at 1,500 bytes, with policy enforced and flows logged, against other ways to the same server.

use std::hint::black_box;
use std::time::Instant;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

use super::load;
use super::report::Report;
use super::report::Target::{self, AtLeast, AtMost};
use super::routes::{BORINGTUN, GO, GOTATUN, NO_TUNNEL, POSTERN, Route};
use crate::{Lab, sandbox};

pub const TCP: [(&str, &str); 4] = [
    ("Download, 1 stream", "--reverse"),
    ("Download, 4 streams", "--reverse --parallel 4"),
    ("Upload, 1 stream", ""),
    ("Upload, 4 streams", "--parallel 4"),
];

pub fn compare(lab: &mut Lab, report: &mut Report) {
    let mut routes = vec![Route::postern(lab)];
    routes.extend(Route::others(lab));
    routes.iter().for_each(|route| route.set_link_mtu(1500));
    let with = |other: &str| {
        [POSTERN, other].map(|name| routes.iter().find(|route| route.name == name).unwrap())
    };

    TCP.into_iter()
        .for_each(|(title, flags)| compare_tcp(report, &routes, title, flags));
    report.figure(
        "The cipher alone, on one core",
        "Gbit/s",
        &report.in_turns(&[()], |()| cipher())[0],
        Target::None,
    );

    compare_pings(report, "", with(GO));
    let rates = report.in_turns(&with(GO), |route| load::small_packets(&route.nodes[0]));
    report.ratio(
        "64-byte packets",
        "thousand/s",
        &rates[0],
        (GO, &rates[1]),
        AtLeast(3.0),
    );

    let peak = |process: usize| [routes[0].processes[process].peak_mib()];
    report.figure(
        "Gateway's peak memory, one busy node",
        "MiB",
        &peak(0),
        AtMost(48.0),
    );
    report.figure("Agent's peak memory", "MiB", &peak(1), AtMost(16.0));
    let size = sandbox::agent().metadata().unwrap().len() as f64 / f64::from(1 << 20);
    report.figure("Agent's static binary", "MiB", &[size], AtMost(6.0));

    let rates = report.in_turns(&with(NO_TUNNEL), |route| {
        routes[0].nodes[0]
            .sh("getent ahostsv4 files.example.com")
            .ok();
        load::tls_connections(&route.nodes[0])
    });
    report.ratio(
        "New TLS connections",
        "a second",
        &rates[0],
        (NO_TUNNEL, &rates[1]),
        AtLeast(0.7),
    );
    report.figure(
        "Gateway's peak memory after those",
        "MiB",
        &peak(0),
        AtMost(48.0),
    );
    routes[0].set_link_mtu(9001);
}

/// A route's figures in each round.
pub struct Runs {
    /// In Gbit/s.
    pub speeds: Vec<f64>,
    /// The gateway's seconds of CPU for a gigabyte.
    pub costs: Vec<f64>,
}

pub fn run_tcp(report: &Report, routes: &[Route], flags: &str) -> Vec<Runs> {
    let runs = report.in_turns(routes, |route| {
        let cpu = || {
            route
                .processes
                .first()
                .map_or(0.0, |gateway| gateway.cpu_seconds())
        };
        let (before, (speed, gigabytes)) = (cpu(), load::tcp(&route.nodes[0], flags));
        (speed, (cpu() - before) / gigabytes)
    });
    runs.into_iter()
        .map(|rounds| {
            let (speeds, costs) = rounds.into_iter().unzip();
            Runs { speeds, costs }
        })
        .collect()
}

/// The routes are Postern's and wireguard-go's.
pub fn compare_pings(report: &mut Report, prefix: &str, routes: [&Route; 2]) {
    let pings = report.in_turns(&routes, |route| load::pings_beside_a_download(&route.nodes));
    for (node, (from, limit)) in [("the same node", 0.5), ("another node", 0.25)]
        .into_iter()
        .enumerate()
    {
        let [ours, theirs] =
            [0, 1].map(|side| pings[side].iter().map(|it| it[node]).collect::<Vec<_>>());
        report.ratio(
            &format!("{prefix}Ping beside a download, p99, from {from}"),
            "ms",
            &ours,
            (GO, &theirs),
            AtMost(limit),
        );
    }
}

fn compare_tcp(report: &mut Report, routes: &[Route], title: &str, flags: &str) {
    let runs = run_tcp(report, routes, flags);
    for (index, route) in routes.iter().enumerate().skip(1) {
        let target = match route.name {
            GO => AtLeast(2.0),
            GOTATUN => AtLeast(6.0),
            BORINGTUN => AtLeast(10.0),
            _ => Target::None,
        };
        report.ratio(
            title,
            "Gbit/s",
            &runs[0].speeds,
            (route.name, &runs[index].speeds),
            target,
        );
        if route.name == GO {
            report.ratio(
                &format!("{title}: gateway's CPU"),
                "s/GB",
                &runs[0].costs,
                (GO, &runs[index].costs),
                AtMost(0.5),
            );
        }
    }
}

/// Sealing packets of the tunnel's MTU, which each end does or undoes once.
fn cipher() -> f64 {
    const PACKETS: u32 = 500_000;
    let key = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &[7; 32]).unwrap());
    let (mut packet, began) = ([0; 1420], Instant::now());
    for _ in 0..PACKETS {
        _ = black_box(key.seal_in_place_separate_tag(
            Nonce::assume_unique_for_key([0; 12]),
            Aad::empty(),
            &mut packet,
        ));
    }
    f64::from(PACKETS) * 1420.0 * 8e-9 / began.elapsed().as_secs_f64()
}
