//! The tunnel over minutes. Tests start in the order of their names, and others should run while this one waits.

use postern_lab::lab_test;

use crate::tunnel::status;
use crate::{assert_downloads, assert_slow_download_completes, one_host};

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_download_outlasts_a_rekey_and_an_idle_node_sends_keepalives() {
    lab_test(&["nft"], |lab| {
        // WireGuard renews its keys after 120 s.
        const SECONDS: u64 = 130;
        let (busy, _agent) = one_host(lab, &[]);
        let (idle, _other) = lab.join_host("site", "hosts");
        idle.sh("nft 'table ip t { chain out { type filter hook output priority 0; udp dport 51820 udp length 40 counter; }; }'").ok();
        assert_slow_download_completes(&busy, busy.start_slow_download(SECONDS, ""), SECONDS);

        let status = status(&busy);
        assert!(
            status["seconds_since_handshake"].as_u64().unwrap() < 100,
            "{status}"
        );
        let counter = idle.sh("nft list table ip t").ok();
        let keepalives: u64 = counter
            .split_once("packets ")
            .unwrap()
            .1
            .split(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        assert!(keepalives >= SECONDS / 25, "{counter}");
        assert_downloads(&idle, 1000);
    });
}
