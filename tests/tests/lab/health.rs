//! `postern health` fails when any part does, and names that part.

use std::fs;

use postern_lab::{Host, lab_test};

use crate::assert_has;
use crate::clusters::*;
use crate::groups::start_real;

#[derive(Clone, Copy, Debug)]
enum Part {
    Gateway,
    Resolver,
    Tunnel,
    Agent,
    Etcd,
    ApiServer,
    Backups,
}

fn block(host: &Host, hook: &str, rule: &str) {
    host.sh(&format!(
        "nft 'table ip fault {{ chain lose {{ type filter hook {hook} priority 0; {rule}; }}; }}'"
    ))
    .ok();
}

fn unblock(host: &Host) {
    host.sh("nft delete table ip fault").ok();
}

#[test]
fn each_part_is_broken_in_turn_and_is_named() {
    lab_test(&[&KUBERNETES[..], &["nft"]].concat(), |lab| {
        start_real(
            lab,
            &unattended().replace(
                "egress:",
                "  - {name: hosts, role: host, approval: auto}\negress:",
            ),
        );
        let (control, worker) = (control_planes(lab, 1).remove(0), crate::worker(lab));
        let (host, agent) = lab.join_host("prod", "hosts");
        let mut agent = Some(agent);
        let report = lab.cli("health prod --wait 5m").ok();
        assert_has(&report, "warning: backups are in the hub's own folder");
        let listed = |pool: &str| {
            lab.list("nodes list")
                .into_iter()
                .find(|node| node["pool"] == pool)
                .unwrap()
        };
        let host_name = listed("hosts")["name"].as_str().unwrap().to_owned();
        assert_eq!(
            ["talos", "kubernetes"].map(|field| listed("workers")[field].clone()),
            ["v1.12.6", "v1.34.3"]
        );
        let table = lab.cli("nodes list").ok();
        let row = table.lines().find(|row| row.contains(&host_name)).unwrap();
        assert_has(row, env!("CARGO_PKG_VERSION"));
        assert_has(row, host.sh("uname -n").ok().trim());
        let assert_named = |parts: &[&str]| {
            wait_for_health(lab, "prod", parts);
            assert_eq!(lab.cli("health prod").code, Some(1));
        };

        use Part::*;
        let mut parts = [Gateway, Resolver, Tunnel, Agent, Etcd, ApiServer, Backups];
        fastrand::Rng::with_seed(15).shuffle(&mut parts);
        for part in parts {
            eprintln!("breaking {part:?}");
            match part {
                Gateway => {
                    lab.gateway.as_ref().unwrap().freeze();
                    assert_named(&[
                        "egress      NO",
                        "10.10.0.11:51820: it has stopped answering",
                    ]);
                    lab.gateway.as_ref().unwrap().thaw();
                }
                Resolver => {
                    block(&lab.internet.host, "input", "udp dport 53 drop");
                    assert_named(&[
                        "egress      NO",
                        "resolver 198.51.100.53:53 does not answer",
                    ]);
                    unblock(&lab.internet.host);
                }
                Tunnel => {
                    block(&worker.host, "output", "udp dport 51820 drop");
                    assert_named(&[
                        "egress      NO",
                        &format!("{}: it has no tunnel", worker.id),
                    ]);
                    unblock(&worker.host);
                }
                Agent => {
                    agent.take().unwrap().terminate();
                    assert_named(&[
                        "nodes       NO",
                        &format!("{host_name}: its agent is not connected"),
                    ]);
                    assert_eq!(listed("hosts")["tunnel_up"], false);
                    postern_lab::wait_until("it was last seen", || {
                        listed("hosts")["last_seen_at"].is_string()
                    });
                    agent = Some(
                        host.start("agent", &mut lab.agent_command(&host, "prod", "hosts", &[])),
                    );
                }
                Etcd => {
                    block(
                        &control.host,
                        "input",
                        "tcp dport 2379 reject with tcp reset",
                    );
                    assert_named(&["etcd        NO"]);
                    unblock(&control.host);
                }
                ApiServer => {
                    block(
                        &control.host,
                        "input",
                        "tcp dport 6443 reject with tcp reset",
                    );
                    assert_named(&["kubernetes  NO   API up on 0 of 1"]);
                    unblock(&control.host);
                }
                Backups => {
                    let folder = lab.hub_host.path("data/backups");
                    let _ = fs::remove_dir_all(&folder);
                    fs::write(&folder, "").unwrap();
                    assert!(!lab.cli("backups create prod").succeeded());
                    assert_named(&["backups     NO", "the backup of cluster prod failed"]);
                    fs::remove_file(&folder).unwrap();
                    lab.cli("backups create prod").ok();
                }
            }
            lab.cli("health prod --wait 3m").ok();
        }
    });
}
