//! `--archive-to` and `audit --follow`.

use postern_lab::{Lab, lab_test, wait_until};
use serde_json::Value;

#[test]
fn every_flow_and_audit_record_reaches_the_archive_also_after_it_has_failed() {
    lab_test(&[], |lab| {
        let archive = lab.hub_host.path("archive");
        let start =
            |lab: &mut Lab| lab.start_hub_with(|hub| _ = hub.arg("--archive-to").arg(&archive));
        std::fs::write(&archive, "a file is in the folder's way").unwrap();
        start(lab);
        let follower = lab.start_cli("audit", "audit --follow -o json");
        lab.apply(crate::HOSTS).ok();
        follower.wait_for_log(r#""action":"cluster applied""#);
        lab.start_gateway(&[]);
        let (host, _agent) = lab.join_host("site", "hosts");
        host.curl("https://files.example.com/").ok();
        host.curl("https://other.example.net/");
        wait_until("both are logged", || lab.list("flows").len() == 2);
        lab.hub
            .as_ref()
            .unwrap()
            .wait_for_log("records are not archived");

        std::fs::remove_file(&archive).unwrap();
        let [flows, audit] = ["flows", "audit"].map(|command| lab.list(command));
        lab.kill_hub();
        start(lab);

        let archived = |kind: &str| -> Vec<Value> {
            let text = lab
                .hub_host
                .sh(&format!("zcat archive/{kind}/*/*/*/*/*.jsonl.gz"))
                .stdout;
            text.lines().map(|line| line.parse().unwrap()).collect()
        };
        wait_until("the archive has them", || {
            let found = archived("flows");
            flows.iter().all(|flow| {
                found
                    .iter()
                    .any(|it| it["id"] == flow["id"] && it["host"] == flow["host"])
            })
        });
        assert_eq!(archived("audit")[..audit.len()], audit);
    });
}
