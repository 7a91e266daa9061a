//! Rules for pods, when labels and placements come late, are lost or are false.

use postern_proto::v1::{PlacedPod, PodUpdate};
use postern_tunnel::Opening;

use super::*;

const BILLING: u128 = 1;
const SHOP: u128 = 2;

/// TCP 80 and UDP 123 of the server are for the namespace `billing`, and TCP 81 is for all.
fn bench() -> Bench {
    let mut bench = Bench::new(&[]);
    let rule = |text, protocol| Rule::for_destination(text, protocol).unwrap();
    let mut scoped_rules = vec![
        rule("good.example:80", None),
        rule("udp://good.example:123", None),
    ];
    scoped_rules
        .iter_mut()
        .for_each(|rule| _ = rule.from.namespaces.insert("billing".into()));
    let policy = Policy::new(
        Egress {
            rules: vec![rule("good.example:81", None)],
            scoped_rules,
            ..Egress::default()
        },
        0,
    );
    bench.change(Change::Policy(Arc::new(Cluster {
        name: "c".into(),
        policy,
        grants: bench.grants.clone(),
    })));
    bench
}

impl Bench {
    fn place(&mut self, uid: u128, node: &str) {
        let namespace = if uid == BILLING { "billing" } else { "shop" }.into();
        let pod = PlacedPod {
            uid: uid.to_string(),
            node: node.into(),
            namespace,
            name: "it".into(),
            ..PlacedPod::default()
        };
        self.update_pods(PodUpdate {
            placed: vec![pod],
            ..PodUpdate::default()
        });
    }

    fn update_pods(&mut self, update: PodUpdate) {
        self.firewall.placements().apply(PodUpdate {
            cluster: "c".into(),
            ..update
        });
        self.change(Change::Pods);
    }

    fn label(&mut self, packet: &[u8], pod: u128) {
        let label = Label {
            opening: Opening::of(packet).unwrap(),
            source: "10.244.0.2:9".parse().unwrap(),
            pod: Some(pod),
        };
        self.firewall
            .take_label(NODE, label, self.now, &mut self.injected);
    }

    fn out_from(&mut self, pod: u128, packet: &[u8]) -> bool {
        self.label(packet, pod);
        self.out(packet)
    }

    fn released(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.injected.to_host)
    }
}

#[test]
fn a_first_packet_waits_for_its_label_and_for_the_hub_and_is_not_refused_meanwhile() {
    let mut bench = bench();
    let syn = tcp(1, 80).syn(b"");
    assert!(!bench.out(&syn) && !bench.out_from(BILLING, &syn));
    bench.wait(2);
    assert!(bench.released().is_empty() && bench.injected.to_peers.is_empty());

    bench.place(BILLING, "node");
    assert_eq!(bench.released(), [syn]);
    assert_eq!(bench.records()[0].namespace.as_deref(), Some("billing"));
}

#[test]
fn an_unknown_pod_gets_the_rules_for_all_at_once_and_is_named_when_it_is_known() {
    let mut bench = bench();
    assert!(bench.out_from(SHOP, &tcp(1, 81).syn(b"")));
    assert!(!bench.out_from(SHOP, &tcp(2, 80).syn(b"")));
    bench.wait(4);
    assert_eq!(bench.denials(), ["other-source"]);

    bench.place(SHOP, "node");
    assert_eq!(bench.records()[0].pod_title().as_deref(), Some("shop/it"));
}

#[test]
fn a_label_is_good_only_for_its_own_syn_and_for_a_pod_on_its_own_node() {
    let mut bench = bench();
    bench.place(BILLING, "node");
    let lost = tcp(1, 80);
    bench.label(&lost.syn(b""), BILLING);
    assert!(
        !bench.out(
            &Tcp {
                first_seq: 7,
                ..lost
            }
            .syn(b"")
        )
    );

    let mut bench = self::bench();
    bench.place(BILLING, "another");
    assert!(!bench.out_from(BILLING, &tcp(1, 80).syn(b"")));
    let record = bench.records().remove(0);
    assert_eq!(
        (record.code.as_deref(), record.namespace),
        (Some("not-its-pod"), None)
    );
}

#[test]
fn a_flow_ends_with_its_pod_and_no_other_pod_goes_on_with_it() {
    let mut bench = bench();
    bench.place(BILLING, "node");
    bench.place(SHOP, "node");
    let datagram = udp((NODE, 4000), (SERVER, 123));
    assert!(bench.out_from(BILLING, &datagram) && bench.out(&datagram));
    bench.wait(4);
    assert!(
        !bench.out(&datagram),
        "the next pod's label may have been lost"
    );
    assert!(
        bench.out_from(BILLING, &datagram)
            && !bench.out_from(SHOP, &datagram)
            && !bench.out(&datagram)
    );

    let connection = tcp(1, 80);
    bench.label(&connection.syn(b""), BILLING);
    bench.connect(connection);
    bench.update_pods(PodUpdate {
        is_complete: true,
        ..PodUpdate::default()
    });
    assert!(
        bench
            .records()
            .iter()
            .any(|record| record.ended_by.as_deref() == Some("policy") && record.pod.is_some())
    );
    assert!(!bench.out(&connection.data(0, b"more")));
}
