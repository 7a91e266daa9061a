//! `explain` and the firewall, asked about the same connections under any rules.

use postern_policy::{Attempt, HostName, Protocol, explain};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

const HOSTS: &[&str] = &["a.example", "b.example", "x.a.example"];
/// Addresses of each kind: public, private, the tunnel's, the gateway's own and link-local.
const ADDRESSES: &[&str] = &[
    "192.0.2.1",
    "10.1.2.3",
    "198.18.0.1",
    "198.18.0.3",
    "203.0.113.1",
    "169.254.169.254",
];
/// Where a name leads if `explain` is not told. It is public, and in no narrow range of a rule.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
const PORTS: &[&str] = &["", ":22", ":443", ":8443"];

fn protocol() -> impl Strategy<Value = Option<Protocol>> {
    proptest::option::of(select(
        &[Protocol::Tls, Protocol::Tcp, Protocol::Udp, Protocol::Icmp][..],
    ))
}

fn rule() -> impl Strategy<Value = Option<Rule>> {
    let ranges = [
        "*.a.example",
        "0.0.0.0/0",
        "10.0.0.0/8",
        "192.0.2.0/24",
        "198.18.0.0/15",
        "203.0.113.1",
    ];
    (
        select([HOSTS, &ranges].concat()),
        select([PORTS, &[":1-65535"]].concat()),
        protocol(),
    )
        .prop_map(|(target, ports, protocol)| {
            Rule::for_destination(&format!("{target}{ports}"), protocol).ok()
        })
}

/// A destination as it is typed, with its `--protocol`.
fn question() -> impl Strategy<Value = (String, Option<Protocol>)> {
    let schemes = select(&["", "https://", "http://", "postgres://"][..]);
    (
        schemes,
        select([HOSTS, ADDRESSES].concat()),
        select(PORTS),
        protocol(),
    )
        .prop_map(|(scheme, target, port, protocol)| (format!("{scheme}{target}{port}"), protocol))
}

impl Bench {
    /// Does what a client would, and returns the record of that if it got through.
    fn try_out(&mut self, attempt: &Attempt, policy: &Policy) -> Option<Record> {
        let resolves = |name: &HostName| policy.knows(name) || policy.mode == Mode::Observe;
        let to = SocketAddrV4::new(attempt.address.unwrap_or(ELSEWHERE), attempt.port);
        if let Some(name) = &attempt.host {
            resolves(name).then(|| lock(&self.grants).insert(*to.ip(), name, now() + 100))?;
        }
        let tcp = Tcp { to, ..tcp(1, 0) };
        let opening = match (attempt.protocol, &attempt.host) {
            (Protocol::Tls, Some(name)) => hello(name.as_str()),
            _ => b"SSH-2.0-client\r\n".into(),
        };
        let passes = match attempt.protocol {
            Protocol::Udp => self.out(&udp((NODE, 9), (*to.ip(), to.port()))),
            Protocol::Icmp => self.out(&ping(NODE, *to.ip())),
            Protocol::Tcp | Protocol::Tls => {
                self.out(&tcp.syn(b""))
                    && self.back(&tcp.syn_ack())
                    && self.out(&tcp.data(0, &opening))
            }
        };
        passes.then(|| self.records().remove(0))
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn explain_and_the_firewall_agree(
        rules in vec(rule(), 0..8),
        mode in select(&[Mode::Enforce, Mode::Observe][..]),
        (destination, protocol) in question(),
        resolved_to in proptest::option::of(select(ADDRESSES)),
    ) {
        let egress = Egress { mode, rules: rules.into_iter().flatten().collect(), ..Egress::default() };
        let asked = Policy::new(Egress { off_limits: off_limits(), ..egress.clone() }, 0);
        // Some questions are invalid, such as ICMP with a port.
        let Ok(mut attempt) = Attempt::parse_for(&asked, &destination, protocol, Default::default()) else { return Ok(()) };
        // This is how the console asks about a flow in the log.
        if attempt.host.as_ref().is_some_and(|name| asked.knows(name)) {
            attempt.address = resolved_to.map(|address| address.parse().unwrap());
        }
        let said = explain(&asked, &attempt, |_| String::new());

        let mut bench = Bench::new(&[]);
        *lock(&bench.grants) = Grants::new(9);
        let cluster = Arc::new(Cluster { name: "c".into(), policy: Policy::new(egress, 0), grants: bench.grants.clone() });
        bench.change(Change::Policy(cluster.clone()));
        let seen = bench.try_out(&attempt, &cluster.policy);
        prop_assert_eq!(seen.is_some(), said.verdict == "allowed" || said.observed, "{}", said.reason);
        // Under `observe` a name that `enforce` would not resolve can still meet a cidr rule.
        if let Some(record) = seen.filter(|_| attempt.host.as_ref().is_none_or(|name| asked.knows(name))) {
            prop_assert_eq!((record.verdict.as_str(), record.rule), (said.verdict, said.rule));
        }
    }
}
