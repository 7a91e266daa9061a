//! What policy costs: a `tls` rule against a CIDR rule, many rules against few, and DNS.

use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use postern_policy::{Destination, Egress, Hello, HostName, Policy, Rule, Transport, Verdict};

use crate::clients::{client_hello, dns_query};
use crate::internet::FILES;
use crate::{Host, Lab, RESOLVER};

pub const TLS_PORT: u16 = 5202;
pub const CIDR_PORT: u16 = 5203;
const DURATION: Duration = Duration::from_secs(2);
/// How many queries are in flight.
const WINDOW: usize = 64;

/// The same bytes on both: a real ClientHello up, and then zeroes down, so that no cipher at the ends hides the gateway.
pub fn compare_rules(lab: &Lab, node: &Host, rounds: usize) {
    for port in [TLS_PORT, CIDR_PORT] {
        let listener = lab.internet.host.inside(|| TcpListener::bind((FILES, port)).unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (mut hello, zeroes) = ([0; 4096], vec![0; 128 << 10]);
                let _ = stream.read(&mut hello);
                while stream.write_all(&zeroes).is_ok() {}
            }
        });
    }
    node.sh("getent ahostsv4 files.example.com").ok();
    let mut sides = [TLS_PORT, CIDR_PORT].map(|port| move || node.inside(|| download(port)));
    let [tls, cidr] = &mut sides;
    super::compare(
        "Download by a tls rule and by a cidr rule",
        "Gbit/s",
        "0.95 or more",
        rounds * 3,
        [("tls", tls), ("cidr", cidr)],
    );
}

fn download(port: u16) -> f64 {
    let (mut stream, mut buffer) = (TcpStream::connect((FILES, port)).unwrap(), vec![0; 128 << 10]);
    stream.write_all(&client_hello("files.example.com")).unwrap();
    let (began, mut bytes) = (Instant::now(), 0);
    while began.elapsed() < DURATION {
        bytes += stream.read(&mut buffer).unwrap();
    }
    bytes as f64 * 8e-9 / began.elapsed().as_secs_f64()
}

/// Both verdicts of a TLS flow, for 50 names spread over the rules. A fifth of the rules are of each kind.
pub fn compare_verdicts(rounds: usize) {
    let mut sides = [50_000, 50].map(|count: u32| {
        let destination = |n: u32| match n % 5 {
            0 => format!("host{n}.example.com"),
            1 => format!("*.zone{n}.example.com"),
            2 => format!("**.deep{n}.example.org"),
            3 => format!("app{n}-*.example.net"),
            _ => format!("{}/{}:5432", std::net::Ipv4Addr::from(0x2000_0000 + (n << 12)), 20 + n % 13),
        };
        let rules = (0..count).map(|n| Rule::for_destination(&destination(n), None).unwrap()).collect();
        let policy = Policy::new(Egress { rules, ..Egress::default() }, 0);
        let spread = (0..50).map(|n| n / 5 * (count / 10) + n % 4);
        let names: Vec<HostName> =
            spread.map(|n| destination(n).replace("**", "a.b").replace('*', "a").parse().unwrap()).collect();
        move || {
            let (to, began) = (Destination { address: FILES, port: 443, transport: Transport::Tcp }, Instant::now());
            for name in names.iter().cycle().take(500_000) {
                assert_eq!(policy.judge(to, [black_box(name)]), Verdict::NeedHello);
                assert!(matches!(policy.judge_hello(to, &Hello::Name(name.clone()), |_| true), Verdict::Allow(..)));
            }
            began.elapsed().as_nanos() as f64 / 500_000.0
        }
    });
    let [many, few] = &mut sides;
    super::compare("Time for a verdict", "ns", "2 or less", rounds, [("50,000 rules", many), ("50 rules", few)]);
}

pub fn measure_dns(node: &Host, rounds: usize) {
    let round = || {
        let (socket, query, mut buffer) =
            (UdpSocket::bind("0.0.0.0:0").unwrap(), dns_query("files.example.com"), [0; 512]);
        socket.connect((RESOLVER, 53)).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        (0..WINDOW).for_each(|_| _ = socket.send(&query));
        let (began, mut answers) = (Instant::now(), 0);
        while began.elapsed() < DURATION {
            answers += u32::from(socket.recv(&mut buffer).is_ok_and(|len| buffer[..len].ends_with(&FILES.octets())));
            socket.send(&query).unwrap();
        }
        f64::from(answers) / began.elapsed().as_secs_f64()
    };
    let (low, median, high) = super::spread((0..rounds).map(|_| node.inside(round)));
    println!("Cached DNS answers to one node\n  {median:.0} a second [{low:.0} to {high:.0}]; target 30000 or more");
}
