//! Verdicts and suggestions. No packet is sent, which is the only way that link-local addresses are ever tested.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_policy::presets::Context;
use postern_policy::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn egress(rules: &[&str]) -> Egress {
    let rule = |text: &&str| {
        let (destination, protocol) = text
            .split_once(' ')
            .map_or((*text, None), |(d, p)| (d, Some(p.parse().unwrap())));
        Rule::for_destination(destination, protocol).unwrap()
    };
    Egress {
        rules: rules.iter().map(rule).collect(),
        ..Egress::default()
    }
}

fn policy(rules: &[&str]) -> Policy {
    Policy::new(egress(rules), 0)
}

fn name(text: &str) -> HostName {
    text.parse().unwrap()
}

fn tcp(address: &str, port: u16) -> Destination {
    Destination {
        address: address.parse().unwrap(),
        port,
        transport: Transport::Tcp,
    }
}

fn allows(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::Allow(..))
}

#[test]
fn a_star_is_one_label_and_two_are_one_or_more_and_neither_is_the_bare_domain() {
    let policy = policy(&["*.one.example", "**.many.example", "*-docker.pkg.dev"]);
    for known in [
        "a.one.example",
        "a.many.example",
        "a.b.c.many.example",
        "eu-west4-docker.pkg.dev",
    ] {
        assert!(policy.knows(&name(known)), "{known}");
    }
    for unknown in [
        "one.example",
        "a.b.one.example",
        "many.example",
        "notmany.example",
        "a.b-docker.pkg.dev",
        "a.one.example.org",
    ] {
        assert!(!policy.knows(&name(unknown)), "{unknown}");
    }
}

#[test]
fn loopback_link_local_and_metadata_are_denied_by_any_rule_in_any_mode() {
    for mode in [Mode::Enforce, Mode::Observe] {
        let mut egress = Egress {
            mode,
            ..egress(&["0.0.0.0/0:1-65535", "100.64.0.0/10:1-65535", "a.example:80"])
        };
        egress.direct.push("169.254.0.0/16".parse().unwrap());
        // A hub of another version might send this rule.
        egress.rules.push(Rule {
            target: Target::Cidr("169.254.169.254/32".parse().unwrap()),
            ..egress.rules[0].clone()
        });
        let policy = Policy::new(egress, 0);
        for address in [
            "169.254.169.254",
            "169.254.170.2",
            "127.0.0.1",
            "0.0.0.0",
            "168.63.129.16",
            "100.100.100.200",
            "224.0.0.1",
            "255.255.255.255",
        ] {
            let to = tcp(address, 80);
            assert_eq!(
                policy.judge(Source::default(), to, [&name("a.example")]),
                Verdict::Deny(Reason::Forbidden),
                "{address}"
            );
            assert_eq!(
                policy.judge_hello(
                    Source::default(),
                    to,
                    &Hello::Name(name("a.example")),
                    |_| true
                ),
                Verdict::Deny(Reason::Forbidden)
            );
            assert!(
                !policy.may_answer_with(&name("db.example"), to.address)
                    && !policy.overlooks(Reason::Forbidden)
            );
        }
    }
}

#[test]
fn a_private_address_needs_a_cidr_rule_inside_its_range() {
    let wide = policy(&["0.0.0.0/0:5432", "8.0.0.0/5:5432", "db.example:5432"]);
    let db = name("db.example");
    assert_eq!(
        wide.judge(Source::default(), tcp("10.50.0.5", 5432), [&db]),
        Verdict::Deny(Reason::Private)
    );
    assert!(
        !wide.may_answer_with(&name("db.example"), [10, 50, 0, 5].into())
            && allows(wide.judge(Source::default(), tcp("11.0.0.1", 5432), []))
    );

    let narrow = policy(&["0.0.0.0/0:22", "10.50.0.0/24:443", "db.example:5432"]);
    assert!(
        narrow.may_answer_with(&name("db.example"), [10, 50, 0, 5].into())
            && allows(narrow.judge(Source::default(), tcp("10.50.0.5", 5432), [&db]))
    );
    assert_eq!(
        narrow.judge(Source::default(), tcp("10.50.0.5", 22), []),
        Verdict::Deny(Reason::NoGrant)
    );

    let direct = Policy::new(
        Egress {
            direct: vec!["10.50.0.0/24".parse().unwrap()],
            ..Egress::default()
        },
        0,
    );
    assert!(direct.may_answer_with(&name("db.example"), [10, 50, 0, 5].into()));
}

#[test]
fn tls_needs_the_name_to_be_allowed_and_granted_for_that_address() {
    let policy = policy(&["a.example", "b.example"]);
    let to = tcp("192.0.2.1", 443);
    assert_eq!(
        policy.judge(Source::default(), to, []),
        Verdict::Deny(Reason::NoGrant)
    );
    assert_eq!(
        policy.judge(Source::default(), to, [&name("a.example")]),
        Verdict::NeedHello
    );
    let verdict = |hello: Hello| {
        policy.judge_hello(Source::default(), to, &hello, |granted| {
            *granted == name("a.example")
        })
    };
    assert!(allows(verdict(Hello::Name(name("a.example")))));
    assert_eq!(
        verdict(Hello::Name(name("b.example"))),
        Verdict::Deny(Reason::NameNotGranted)
    );
    assert_eq!(
        verdict(Hello::Name(name("c.example"))),
        Verdict::Deny(Reason::NoRule)
    );
    assert_eq!(
        [Hello::NoName, Hello::NotTls].map(verdict),
        [Reason::NoServerName, Reason::NotTls].map(Verdict::Deny)
    );
    assert_eq!(
        policy.judge(
            Source::default(),
            Destination {
                transport: Transport::Udp,
                ..to
            },
            [&name("a.example")]
        ),
        Verdict::Deny(Reason::NoRule)
    );
}

#[test]
fn a_temporary_rule_is_gone_from_a_policy_made_at_its_end() {
    let mut egress = egress(&["a.example"]);
    egress.rules[0].until = Some(100);
    let [before, after] = [99, 100].map(|now| Policy::new(egress.clone(), now));
    assert_eq!(
        (before.knows(&name("a.example")), before.good_until),
        (true, Some(100))
    );
    assert_eq!(
        (after.knows(&name("a.example")), after.good_until),
        (false, None)
    );
}

fn suggested(policy: &Policy, connections: &[Attempt], look_ups: &[&str]) -> Vec<String> {
    let look_ups = look_ups.iter().map(|text| name(text)).collect();
    let suggestion = suggest(
        policy,
        Context::default(),
        &connections.iter().cloned().collect(),
        &look_ups,
    );
    suggestion
        .presets
        .into_iter()
        .chain(suggestion.rules.iter().map(Rule::to_yaml))
        .collect()
}

#[test]
fn a_suggestion_takes_presets_where_they_fit_and_joins_ports() {
    let connections = [
        "quay.io",
        "cdn03.quay.io",
        "storage.googleapis.com",
        "git.example.org:22",
        "git.example.org",
        "have.example",
        "192.0.2.7:5432",
    ];
    let connections = connections.map(|text| Attempt::parse(text, None).unwrap());
    assert_eq!(
        suggested(
            &policy(&["have.example"]),
            &connections,
            &["git.example.org", "asked.example"]
        ),
        [
            "quay.io",
            "{host: asked.example}",
            "{host: git.example.org, ports: [22, 443]}",
            "{host: storage.googleapis.com}",
            "{cidr: 192.0.2.7/32, ports: [5432]}"
        ]
    );
}

#[test]
fn the_noise_of_search_domains_is_kept_out_of_a_suggestion() {
    let look_ups = [
        "api.example.com.default.svc.cluster.local",
        "api.example.com.eu-west-1.compute.internal",
        "api.example.com.corp.example.org",
        "have.example.lan",
        "1.2.0.192.in-addr.arpa",
        "api.example.com",
        "api.example.com.au",
    ];
    assert_eq!(
        suggested(&policy(&["have.example"]), &[], &look_ups),
        ["{host: api.example.com}", "{host: api.example.com.au}"]
    );
}

#[test]
fn an_outside_resolver_and_an_srv_name_are_left_out_of_a_suggestion_with_a_remark() {
    let resolver = Attempt::parse("192.0.2.53:53", Some(Protocol::Udp)).unwrap();
    let look_ups = [name("_mongodb._tcp.db.example")].into();
    let Suggestion { rules, remarks, .. } = suggest(
        &policy(&[]),
        Context::default(),
        &[resolver].into(),
        &look_ups,
    );
    assert!(
        rules.is_empty() && remarks.len() == 2,
        "{rules:?} {remarks:?}"
    );
    assert!(
        remarks[0].contains("udp to 192.0.2.53, port 53")
            && remarks[0].contains("outside resolver")
    );
    assert!(remarks[1].contains("_mongodb._tcp.db.example") && remarks[1].contains("SRV"));
}

#[test]
fn a_destination_is_judged_on_the_host_port_and_protocol_that_a_client_would_use() {
    let policy = policy(&["a.example:8443 tls"]);
    for (typed, judged) in [
        ("ftp://a.example/file", "tcp to a.example, port 21"),
        ("git://a.example/repo.git", "tcp to a.example, port 9418"),
        (
            "postgres://user:secret@a.example/db",
            "tcp to a.example, port 5432",
        ),
        (
            "postgres://a.example:8443/db",
            "tcp to a.example, port 8443",
        ),
        ("http://a.example:443/", "tcp to a.example, port 443"),
        ("udp://a.example:514", "udp to a.example, port 514"),
        (
            "a.example/x?next=https://b.example/",
            "tls to a.example, port 443",
        ),
        (
            "https://a.example/x?user@b.example",
            "tls to a.example, port 443",
        ),
        ("a.example:8443", "tls to a.example, port 8443"),
        ("a.example:22", "tcp to a.example, port 22"),
        (
            "http://169.254.169.254/latest",
            "tcp to 169.254.169.254, port 80",
        ),
    ] {
        assert_eq!(
            Attempt::parse_for(&policy, typed, None, Sender::default())
                .unwrap()
                .to_string(),
            judged
        );
    }
    assert_eq!(
        Attempt::parse("gopher://a.example", None),
        Err(InvalidDestination::NoPort("gopher".into()))
    );
    assert_eq!(
        Rule::for_destination("git://a.example", None)
            .unwrap()
            .to_yaml(),
        "{host: a.example, ports: [9418]}"
    );
}

#[test]
fn explain_denies_the_gateway_and_the_service_range_whatever_the_rules_and_offers_no_rule_for_them()
{
    let mut egress = egress(&["198.18.0.0/15", "10.0.0.0/8"]);
    egress.off_limits = vec![USUAL_TUNNEL_RANGE];
    egress.subnets = vec!["10.96.0.0/12".parse().unwrap()];
    let policy = Policy::new(egress, 0);
    for (address, verdict) in [
        ("198.18.0.1", "denied"),
        ("10.96.0.10", "denied"),
        ("10.1.0.1", "allowed"),
    ] {
        let said = explain(&policy, &Attempt::parse(address, None).unwrap(), |_| {
            String::new()
        });
        assert_eq!(
            (said.verdict, said.suggestion),
            (verdict, None),
            "{address}"
        );
    }
}

/// A reference matcher that works the obvious way, rule by rule and character by character.
mod naive {
    use super::*;

    fn glob(pattern: &[u8], text: &[u8]) -> bool {
        match pattern {
            [b'*', b'*', b'.', rest @ ..] => {
                (0..text.len()).any(|at| text[at] == b'.' && glob(rest, &text[at + 1..]))
            }
            [b'*', rest @ ..] => {
                glob(rest, text)
                    || (text.first().is_some_and(|c| *c != b'.') && glob(pattern, &text[1..]))
            }
            [first, rest @ ..] => text.first() == Some(first) && glob(rest, &text[1..]),
            [] => text.is_empty(),
        }
    }

    pub fn names(rule: &Rule, name: &HostName) -> bool {
        matches!(&rule.target, Target::Host(pattern) if glob(pattern.as_str().as_bytes(), name.as_str().as_bytes()))
    }

    pub fn allows(rules: &[Rule], attempt: &Attempt) -> bool {
        rules.iter().any(|rule| {
            let (is_for_it, is_host) = match &rule.target {
                Target::Cidr(range) => (range.contains(&attempt.address.unwrap()), false),
                Target::Host(_) => (
                    attempt.host.as_ref().is_some_and(|host| names(rule, host)),
                    true,
                ),
            };
            let protocol = rule.protocol.unwrap_or(if is_host && attempt.port == 443 {
                Protocol::Tls
            } else {
                Protocol::Tcp
            });
            let speaks = protocol == attempt.protocol
                || (protocol, attempt.protocol) == (Protocol::Tcp, Protocol::Tls);
            let on_port = protocol == Protocol::Icmp
                || rule
                    .ports
                    .iter()
                    .any(|range| (range.0..=range.1).contains(&attempt.port));
            is_for_it && speaks && on_port
        })
    }
}

fn any_protocol() -> impl Strategy<Value = Protocol> {
    prop::sample::select(&[Protocol::Tls, Protocol::Tcp, Protocol::Udp, Protocol::Icmp])
}

fn any_rule() -> impl Strategy<Value = Rule> {
    let host = r"(\*\*\.)?(([ab]{1,2}|[ab]?\*[ab]?)\.){0,2}[ab]"
        .prop_map(|text| Target::Host(text.parse().unwrap()));
    let range = (any::<u8>(), 24..=32u8).prop_map(|(last, len)| {
        Target::Cidr(Ipv4Net::new_assert([192, 0, 2, last].into(), len).trunc())
    });
    let ports = vec(
        (441..446u16, 0..2u16).prop_map(|(first, more)| PortRange(first, first + more)),
        0..3,
    );
    (
        prop_oneof![4 => host, 1 => range],
        ports,
        prop::option::of(any_protocol()),
    )
        .prop_filter_map("a valid rule", |(target, ports, protocol)| {
            Rule::new(target, ports, protocol).ok()
        })
}

fn any_attempt() -> impl Strategy<Value = Attempt> {
    (
        prop::option::weighted(0.8, r"([ab]{1,2}\.){0,3}[ab]"),
        any::<u8>(),
        441..447u16,
        any_protocol(),
    )
        .prop_map(|(host, last, port, protocol)| Attempt {
            from: Sender::default(),
            host: host.map(|text| name(&text)),
            address: Some(Ipv4Addr::new(192, 0, 2, last)),
            port: if protocol == Protocol::Icmp { 0 } else { port },
            protocol,
        })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_matcher_agrees_with_a_naive_one(rules in vec(any_rule(), 0..30), attempts in vec(any_attempt(), 40)) {
        let policy = Policy::new(Egress { rules: rules.clone(), ..Egress::default() }, 0);
        for attempt in attempts {
            prop_assert_eq!(allows(policy.replay(&attempt)), naive::allows(&rules, &attempt), "{:?}", attempt);
            if let Some(host) = &attempt.host {
                prop_assert_eq!(policy.knows(host), rules.iter().any(|rule| naive::names(rule, host)), "{}", host);
            }
        }
    }

    #[test]
    fn with_the_suggested_rules_everything_passes_and_none_of_them_is_spare(rules in vec(any_rule(), 0..5), attempts in vec(any_attempt(), 20)) {
        let with = |more: &[Rule]| Policy::new(Egress { rules: [&rules[..], more].concat(), ..Egress::default() }, 0);
        let passes_all = |policy: Policy| attempts.iter().all(|attempt| allows(policy.replay(attempt)));
        let added = suggest(&with(&[]), Context::default(), &attempts.iter().cloned().collect(), &BTreeSet::new()).rules;
        prop_assert!(passes_all(with(&added)));
        for spare in 0..added.len() {
            prop_assert!(!passes_all(with(&[&added[..spare], &added[spare + 1..]].concat())), "{}", added[spare]);
        }
    }
}

#[test]
fn within_opens_a_private_address_to_its_own_name_and_port_alone_also_under_observe() {
    let within = Some("10.50.0.0/24".parse().unwrap());
    let scoped_rules = vec![Rule {
        within,
        ..egress(&["db.example"]).rules.remove(0)
    }];
    let policy = Policy::new(
        Egress {
            scoped_rules,
            mode: Mode::Observe,
            ..egress(&["a.example"])
        },
        0,
    );
    let [db, other] = ["db.example", "a.example"].map(name);
    let verdict = |to, server: &HostName| {
        policy.decide(
            (Source::default(), to),
            &OffLimits::default(),
            Some(&Hello::Name(server.clone())),
            &[&db, &other],
            |_| true,
        )
    };
    assert!(allows(verdict(tcp("10.50.0.5", 443), &db)));
    for (to, server) in [
        (tcp("10.50.0.5", 443), &other),
        (tcp("10.50.0.5", 22), &db),
        (tcp("10.50.1.5", 443), &db),
    ] {
        assert_eq!(verdict(to, server), Verdict::Deny(Reason::Private));
    }
    assert_eq!(
        verdict(tcp("192.0.2.1", 443), &db),
        Verdict::Deny(Reason::NoRule)
    );
    assert_eq!(
        [&db, &other].map(|name| policy.may_answer_with(name, [10, 50, 0, 5].into())),
        [true, false]
    );
}

#[test]
fn the_mirror_goes_nowhere_that_a_node_could_not() {
    let policy = policy(&["10.60.0.0/24:443"]);
    let within = Some("10.50.0.0/24".parse().unwrap());
    let rule = ImageRule {
        within,
        ..ImageRule::new(Repository::of_image("r.example/a").unwrap())
    };
    let off_limits = OffLimits::new(&[
        "10.50.0.9/32".parse().unwrap(),
        "203.0.113.1/32".parse().unwrap(),
    ]);
    for (address, port, expected) in [
        ("192.0.2.1", 443, Ok(())),
        ("10.50.0.5", 443, Ok(())),
        ("10.60.0.5", 443, Ok(())),
        ("10.60.0.5", 22, Err(Reason::Private)),
        ("10.70.0.5", 443, Err(Reason::Private)),
        ("10.50.0.9", 443, Err(Reason::Forbidden)),
        ("203.0.113.1", 443, Err(Reason::Forbidden)),
        ("127.0.0.1", 443, Err(Reason::Forbidden)),
        ("169.254.169.254", 443, Err(Reason::Forbidden)),
        ("168.63.129.16", 443, Err(Reason::Forbidden)),
    ] {
        assert_eq!(
            policy.check_mirror_target(&rule, tcp(address, port), &off_limits),
            expected,
            "{address}:{port}"
        );
    }
}
