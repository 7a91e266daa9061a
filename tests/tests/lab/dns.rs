//! The gateway's resolver, asked by real dig.

use std::net::Ipv4Addr;

use hickory_proto::rr::rdata::{CNAME, TXT};
use hickory_proto::rr::{Name, RData};
use postern_lab::denial::{Denial, Evidence, assert_denied, with_name_at};
use postern_lab::internet::{FILES, OTHER, PRIVATE};
use postern_lab::{Host, RESOLVER, eventually, lab_test, wait_until};

use crate::{AWS, assert_has, hosts_with, one_host, worker};

fn dig(host: &Host, question: &str) -> String {
    host.sh(&format!("dig +tries=1 +time=30 {question}")).ok()
}

/// Asserts that no server replies to dig. The caller must also show why, since a dead network has the same effect.
#[track_caller]
pub fn assert_no_dns_reply(host: &Host, question: &str) {
    let output = host.sh(&format!("dig +tries=1 +time=3 {question}"));
    assert_eq!(
        output.code,
        Some(9),
        "9 is dig's status for no reply: {output:?}"
    );
}

#[track_caller]
fn assert_empty(answer: &str, status: &str) {
    assert_has(answer, &format!("status: {status}"));
    assert_has(answer, "ANSWER: 0");
}

#[test]
fn a_denied_name_is_nxdomain_and_never_goes_upstream_for_any_type_or_transport() {
    lab_test(&["dig"], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        for transport in ["+notcp", "+tcp"] {
            assert_eq!(
                dig(&host, &format!("{transport} +short FILES.Example.com")).trim(),
                FILES.to_string()
            );
            for kind in ["A", "AAAA", "TXT", "NS", "HTTPS", "TYPE65280"] {
                assert_empty(
                    &dig(&host, &format!("{transport} {kind} other.example.net")),
                    "NXDOMAIN",
                );
            }
            for name in [
                "secret.files.example.com",
                "files.example.com.svc.cluster.local",
                r"'files\.example.com'",
                "-x 198.51.100.10",
                "NS .",
            ] {
                assert_empty(&dig(&host, &format!("{transport} {name}")), "NXDOMAIN");
            }
        }
        dig(
            &host,
            "TXT fIlEs.example.com +subnet=192.0.2.0/24 +ednsopt=65001:5ec2e7",
        );
        assert_eq!(
            lab.internet.zone.asked_names(),
            ["files.example.com"; 2],
            "once for each type, in one spelling"
        );
        assert!(
            lab.internet
                .zone
                .queries()
                .iter()
                .flat_map(|query| &query.edns)
                .all(|edns| edns.options().options.is_empty())
        );

        // The look-ups of AAAA and HTTPS go with that of A, and do not count again.
        let denied = eventually("the denials are logged", || {
            lab.list("flows --denied")
                .into_iter()
                .find(|flow| flow["host"] == "other.example.net" && flow["count"] == 8)
        });
        assert_eq!(
            (&denied["protocol"], &denied["reason"]),
            (&"dns".into(), &"no rule allows it".into())
        );
    });
}

#[test]
fn a_client_with_search_domains_gets_through_to_the_real_name() {
    lab_test(&["dig"], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        let settings = format!(
            "nameserver {RESOLVER}\nsearch default.svc.cluster.local corp.example.org\noptions ndots:5\n"
        );
        std::fs::write(host.path("resolv.conf"), settings).unwrap();
        host.curl("https://files.example.com/").ok();
        wait_until("the noise is logged", || {
            lab.list("flows --denied").len() == 2
        });
        assert_eq!(
            lab.json("egress suggest --cluster site")["rules"],
            serde_json::json!([])
        );
    });
}

#[test]
fn a_cname_chain_is_trusted_and_its_targets_are_not_allowed_by_that() {
    lab_test(&["dig"], |lab| {
        let alias = |target: &str| {
            vec![RData::CNAME(CNAME(
                Name::from_ascii(format!("{target}.")).unwrap(),
            ))]
        };
        lab.internet
            .zone
            .set("www.example.com", 86_400, alias("edge.cdn.example.org"));
        lab.internet
            .zone
            .set("edge.cdn.example.org", 86_400, alias("other.example.net"));
        let (host, _agent) = one_host(lab, &["host: www.example.com"]);

        let answer = dig(&host, "+noall +answer www.example.com");
        assert_eq!(
            answer.split_whitespace().collect::<Vec<_>>(),
            ["www.example.com.", "30", "IN", "A", &OTHER.to_string()]
        );
        host.curl("https://www.example.com/").ok();
        assert_empty(&dig(&host, "edge.cdn.example.org"), "NXDOMAIN");
        let target = with_name_at("other.example.net", OTHER);
        assert_denied(
            &host,
            &target,
            Denial::Hello,
            Evidence::FlowRecord(lab, "no-rule"),
        );
    });
}

#[test]
fn aaaa_https_and_svcb_are_empty_and_other_types_are_passed_on() {
    lab_test(&["dig"], |lab| {
        let records = vec![
            RData::AAAA("2001:db8::1".parse().unwrap()),
            RData::TXT(TXT::try_from("hello".to_owned()).unwrap()),
        ];
        lab.internet.zone.set("v6.example.com", 300, records);
        let (host, _agent) = one_host(lab, &["host: \"*.example.com\""]);
        for kind in ["AAAA", "HTTPS", "SVCB", "A"] {
            assert_empty(&dig(&host, &format!("{kind} v6.example.com")), "NOERROR");
        }
        assert_eq!(
            lab.internet.zone.queries().len(),
            1,
            "only the A went upstream"
        );
        assert_eq!(dig(&host, "+short TXT v6.example.com").trim(), "\"hello\"");
        assert_empty(&dig(&host, "missing.example.com"), "NXDOMAIN");
    });
}

#[test]
fn a_large_answer_is_truncated_properly_and_comes_whole_over_tcp() {
    lab_test(&["dig"], |lab| {
        let addresses: Vec<Ipv4Addr> = (1..=200)
            .map(|last| [192, 0, 2, last].into())
            .chain([FILES])
            .collect();
        lab.internet.zone.point("many.example.com", &addresses);
        let (host, _agent) = one_host(lab, &["host: many.example.com"]);
        for size in ["+noedns", "+bufsize=4096"] {
            assert_has(
                &dig(&host, &format!("+ignore {size} many.example.com")),
                " tc ",
            );
        }
        assert_eq!(dig(&host, "+short many.example.com").lines().count(), 201);
        host.curl(&format!(
            "--resolve many.example.com:443:{FILES} https://many.example.com/"
        ))
        .ok();
    });
}

#[test]
fn a_private_address_is_removed_from_an_answer_and_refused_until_a_rule_inside_its_range_opens_it()
{
    lab_test(&["dig"], |lab| {
        let neighbour = Ipv4Addr::new(10, 20, 5, 5);
        lab.internet
            .zone
            .point("db.example.com", &[PRIVATE, OTHER, neighbour]);
        let rules = [
            "{host: db.example.com, ports: 80}",
            "{cidr: 0.0.0.0/0, ports: 80}",
        ];
        let (host, _agent) = one_host(lab, &rules);
        assert_eq!(
            dig(&host, "+short db.example.com"),
            format!("{OTHER}\n{neighbour}\n")
        );
        assert_denied(
            &host,
            &format!("http://{PRIVATE}/"),
            Denial::Connect,
            Evidence::FlowRecord(lab, "private"),
        );
        wait_until("both are logged", || {
            lab.list("flows --denied")
                .iter()
                .filter(|flow| flow["code"] == "private")
                .count()
                == 2
        });

        lab.apply(&hosts_with(&[rules[0], "{cidr: 10.50.0.0/24, ports: 80}"]))
            .ok();
        wait_until("it is in the answer", || {
            dig(&host, "+short db.example.com").contains(&PRIVATE.to_string())
        });
        host.curl(&format!("http://{PRIVATE}/")).ok();
    });
}

#[test]
fn the_clusters_endpoint_always_resolves_and_only_nodes_can_ask() {
    lab_test(&["dig"], |lab| {
        lab.internet.zone.point("api.prod.internal", &[PRIVATE]);
        lab.start(&AWS.replace("endpointAddresses: [10.20.0.10]\n", ""));
        let node = worker(lab);
        assert_eq!(
            dig(&node.host, "+short api.prod.internal").trim(),
            PRIVATE.to_string()
        );

        let outsider = &lab.internet.host;
        outsider
            .sh(&format!(
                "ip route add {RESOLVER} via {}",
                postern_lab::internet::GATEWAY_OUTSIDE
            ))
            .ok();
        let question = format!("+short @{RESOLVER} files.example.com");
        assert_no_dns_reply(outsider, &question);
        assert_eq!(dig(&node.host, &question).trim(), FILES.to_string());
    });
}

#[test]
fn a_connection_never_beats_its_grant_and_a_grant_outlives_its_ttl_on_every_node_of_the_cluster() {
    lab_test(&[], |lab| {
        let ((host, _agent), (other, _other)) = (
            one_host(lab, &["host: \"*.wild.example.com\""]),
            lab.join_host("site", "hosts"),
        );
        // Each name is new, so each connection follows its own look-up at once.
        host.curl("--fail-early 'https://n[1-200].wild.example.com/'")
            .ok();

        lab.internet
            .zone
            .set("brief.wild.example.com", 0, vec![RData::A(OTHER.into())]);
        let cached = with_name_at("brief.wild.example.com", OTHER);
        assert_denied(
            &other,
            &cached,
            Denial::Connect,
            Evidence::FlowRecord(lab, "no-grant"),
        );
        host.curl("https://brief.wild.example.com/").ok();
        lab.internet.zone.point("brief.wild.example.com", &[FILES]);
        wait_until("the name has moved", || {
            host.sh("getent ahostsv4 brief.wild.example.com")
                .ok()
                .contains(&FILES.to_string())
        });
        other.curl(&cached).ok();
    });
}
