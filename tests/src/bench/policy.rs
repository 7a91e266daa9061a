//! What policy costs: a `tls` rule against a CIDR rule, many rules against few, and DNS.

use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use postern_policy::{Destination, Egress, Hello, HostName, Policy, Rule, Transport, Verdict};

use super::report::Report;
use super::report::Target::{AtLeast, AtMost};
use crate::clients::{client_hello, dns_query};
use crate::internet::FILES;
use crate::{Host, Lab, RESOLVER};

pub const TLS_PORT: u16 = 5202;
pub const CIDR_PORT: u16 = 5203;
const DURATION: Duration = Duration::from_secs(2);
/// How many queries are in flight.
const WINDOW: usize = 64;

pub fn measure(lab: &mut Lab, report: &mut Report) {
    let (node, _agent) = lab.join_host("bench", "hosts");
    compare_rules(lab, &node, report);
    compare_verdicts(report);
    measure_dns(&node, report);
}

/// The same bytes on both: a real ClientHello up, and then zeroes down, so that no cipher at the ends hides the gateway.
fn compare_rules(lab: &Lab, node: &Host, report: &mut Report) {
    for port in [TLS_PORT, CIDR_PORT] {
        let listener = lab
            .internet
            .host
            .inside(|| TcpListener::bind((FILES, port)).unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (mut hello, zeroes) = ([0; 4096], vec![0; 128 << 10]);
                let _ = stream.read(&mut hello);
                while stream.write_all(&zeroes).is_ok() {}
            }
        });
    }
    node.sh("getent ahostsv4 files.example.com").ok();
    // The difference is small, so it takes more rounds.
    let runs = [(); 3].map(|()| {
        report.in_turns(&[TLS_PORT, CIDR_PORT], |port| {
            node.inside(|| download(*port))
        })
    });
    let [tls, cidr] = [0, 1].map(|side| {
        runs.iter()
            .flat_map(|run| run[side].clone())
            .collect::<Vec<_>>()
    });
    report.ratio(
        "Download under a `tls` rule",
        "Gbit/s",
        &tls,
        ("a `cidr` rule", &cidr),
        AtLeast(0.95),
    );
}

fn download(port: u16) -> f64 {
    let (mut stream, mut buffer) = (
        TcpStream::connect((FILES, port)).unwrap(),
        vec![0; 128 << 10],
    );
    stream
        .write_all(&client_hello("files.example.com"))
        .unwrap();
    let (began, mut bytes) = (Instant::now(), 0);
    while began.elapsed() < DURATION {
        bytes += stream.read(&mut buffer).unwrap();
    }
    bytes as f64 * 8e-9 / began.elapsed().as_secs_f64()
}

/// Both verdicts of a TLS flow, for 50 names spread over the rules. A fifth of the rules are of each kind.
fn compare_verdicts(report: &mut Report) {
    let sides = [50_000, 50].map(|count: u32| {
        let destination = |n: u32| match n % 5 {
            0 => format!("host{n}.example.com"),
            1 => format!("*.zone{n}.example.com"),
            2 => format!("**.deep{n}.example.org"),
            3 => format!("app{n}-*.example.net"),
            _ => format!(
                "{}/{}:5432",
                std::net::Ipv4Addr::from(0x2000_0000 + (n << 12)),
                20 + n % 13
            ),
        };
        let rules = (0..count)
            .map(|n| Rule::for_destination(&destination(n), None).unwrap())
            .collect();
        let policy = Policy::new(
            Egress {
                rules,
                ..Egress::default()
            },
            0,
        );
        let spread = (0..50).map(|n| n / 5 * (count / 10) + n % 4);
        let names: Vec<HostName> = spread
            .map(|n| {
                destination(n)
                    .replace("**", "a.b")
                    .replace('*', "a")
                    .parse()
                    .unwrap()
            })
            .collect();
        move || {
            let (to, began) = (
                Destination {
                    address: FILES,
                    port: 443,
                    transport: Transport::Tcp,
                },
                Instant::now(),
            );
            for name in names.iter().cycle().take(500_000) {
                assert_eq!(
                    policy.judge(Default::default(), to, [black_box(name)]),
                    Verdict::NeedHello
                );
                assert!(matches!(
                    policy
                        .judge_hello(Default::default(), to, &Hello::Name(name.clone()), |_| true),
                    Verdict::Allow(..)
                ));
            }
            began.elapsed().as_nanos() as f64 / 500_000.0
        }
    });
    let times = report.in_turns(&sides, |side| side());
    report.ratio(
        "Verdicts on a TLS flow, with 50,000 rules",
        "ns",
        &times[0],
        ("50 rules", &times[1]),
        AtMost(2.0),
    );
}

fn measure_dns(node: &Host, report: &mut Report) {
    let round = || {
        let (socket, query, mut buffer) = (
            UdpSocket::bind("0.0.0.0:0").unwrap(),
            dns_query("files.example.com"),
            [0; 512],
        );
        socket.connect((RESOLVER, 53)).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(100)))
            .unwrap();
        (0..WINDOW).for_each(|_| _ = socket.send(&query));
        let (began, mut answers) = (Instant::now(), 0);
        while began.elapsed() < DURATION {
            answers += u32::from(
                socket
                    .recv(&mut buffer)
                    .is_ok_and(|len| buffer[..len].ends_with(&FILES.octets())),
            );
            socket.send(&query).unwrap();
        }
        f64::from(answers) / began.elapsed().as_secs_f64()
    };
    let rates = report.in_turns(&[node], |node| node.inside(round));
    report.figure(
        "Cached DNS answers to one node",
        "a second",
        &rates[0],
        AtLeast(30_000.0),
    );
}
