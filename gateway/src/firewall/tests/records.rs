//! What a record says of a flow that the gateway itself has ended, and of denials past counting.

use super::*;

/// The last record of a download that `end` has cut.
fn cut(mode: Mode, rules: &[&str], end: impl FnOnce(&mut Bench)) -> Record {
    let mut bench = Bench::new(&[]);
    bench.set_policy(mode, rules);
    let tcp = bench.connect_tls(tcp(1, 443), "good.example");
    assert!(bench.back(&tcp.reply(0, &[0; 1000])));
    end(&mut bench);
    let record = bench.records().pop().unwrap();
    assert!(!record.open && record.bytes_received == 1000, "{record:?}");
    record
}

#[test]
fn a_flow_that_is_cut_stays_allowed_by_its_rule_and_says_what_ended_it() {
    type EndReason = fn(&mut Bench);
    let endings: [(&str, EndReason); 4] = [
        ("policy", |bench| bench.set_policy(Mode::Enforce, &[])),
        ("node-removed", |bench| bench.change(Change::Leave(NODE))),
        ("gateway-stop", |bench| bench.change(Change::Stop)),
        ("idle", |bench| bench.wait(5 * 3600)),
    ];
    for (ending, end) in endings {
        let record = cut(Mode::Enforce, &["good.example"], end);
        assert_eq!(
            (
                record.verdict.as_str(),
                record.rule(),
                record.ended_by(),
                record.code()
            ),
            ("allowed", "{host: good.example}", ending, "")
        );
    }
}

#[test]
fn a_flow_that_observe_let_through_still_says_so_when_enforce_has_cut_it() {
    let record = cut(Mode::Observe, &[], |bench| {
        bench.set_policy(Mode::Enforce, &[])
    });
    assert_eq!((record.observed, record.ended_by()), (true, "policy"));
}

#[test]
fn the_record_of_a_connection_that_carries_only_keepalives_is_renewed_each_hour() {
    let mut bench = Bench::new(&["good.example:22"]);
    let tcp = bench.connect(tcp(1, 22));
    assert_eq!(bench.records().len(), 1);
    let mut records_after = |seconds| {
        bench.wait(seconds);
        assert!(bench.out(&tcp.data(0, b"")));
        bench.records().len()
    };
    assert_eq!([1800, 1800, 1800].map(&mut records_after), [0, 1, 0]);
}

#[test]
fn denials_past_the_limit_on_kinds_are_counted_under_a_code_of_their_own() {
    let mut bench = Bench::new(&[]);
    (1..=1100).for_each(|port| assert!(!bench.out(&udp((NODE, 9), (SERVER, port)))));
    let rest: Vec<_> = bench
        .records()
        .into_iter()
        .filter(|record| record.code() == "too-many-kinds")
        .collect();
    assert_eq!(
        rest.iter().map(|record| record.count).collect::<Vec<_>>(),
        [1100 - 1024]
    );
}
