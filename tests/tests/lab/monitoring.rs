//! Metrics, probes and logs, and the CLI's manners in a shell.

use postern_lab::denial::{Denial, Evidence, assert_denied};
use postern_lab::{lab_test, sandbox, wait_until};
use serde_json::Value;

use crate::clusters::{wait_for_output, write};
use crate::{HOSTS, assert_downloads, assert_has};

const RULES: &str = include_str!("../../../examples/prometheus/rules.yaml");

#[test]
fn promtool_takes_the_metrics_and_the_rules_and_the_counts_are_right() {
    lab_test(&["promtool"], |lab| {
        lab.start_hub_with(|command| {
            _ = command.args(["--log-format", "json", "--backup-to", "/dev/null/backups"])
        });
        lab.apply(HOSTS).ok();
        lab.start_gateway(&[]);
        let (host, _agent) = lab.join_host("site", "hosts");
        assert_downloads(&host, 3_000_000);
        assert_denied(
            &host,
            "https://other.example.net/",
            Denial::Lookup,
            Evidence::FlowRecord(lab, "no-rule"),
        );
        assert!(!lab.cli("backups create --hub").succeeded());

        let scrape = || lab.gateway_host.curl("http://127.0.0.1:9464/metrics");
        let value = |series: &str| {
            scrape()
                .ok()
                .lines()
                .find_map(|line| line.strip_prefix(series)?.trim().parse::<u64>().ok())
        };
        let received = r#"postern_gateway_bytes_total{cluster="site",direction="received"}"#;
        wait_until("it is counted once", || {
            value(received).is_some_and(|bytes| (3_000_000..3_100_000).contains(&bytes))
        });
        wait_for_output(
            r#"postern_gateway_flows_total{cluster="site",verdict="denied"}"#,
            scrape,
        );
        wait_for_output("postern_gateway_tunnels 1", scrape);

        let scrape_hub = || lab.hub_host.curl("http://127.0.0.1:9464/metrics");
        wait_for_output(
            r#"postern_hub_check_ok{check="backups",cluster="site"} 0"#,
            scrape_hub,
        );
        assert_has(
            &scrape_hub().ok(),
            r#"postern_hub_cluster_healthy{cluster="site"} 0"#,
        );
        let mut all = String::new();
        for server in [&lab.hub_host, &lab.gateway_host] {
            all += &server
                .curl("http://127.0.0.1:9464/metrics | tee metrics")
                .ok();
            server.sh("promtool check metrics < metrics").ok();
            assert_eq!(
                server
                    .curl("http://127.0.0.1:9464/healthz http://127.0.0.1:9464/readyz")
                    .ok(),
                "ok\nok\n"
            );
        }
        assert_has(
            &all,
            r#"postern_hub_nodes{cluster="site",state="approved"} 1"#,
        );
        assert_has(&all, r#"postern_hub_open_alerts{kind="backup_failed"} 1"#);
        write("hub/rules.yaml", RULES);
        lab.hub_host.sh("promtool check rules rules.yaml").ok();
        for name in RULES
            .split([' ', '{'])
            .filter(|word| word.starts_with("postern_"))
        {
            assert_has(&all, &format!("# TYPE {name} "));
        }

        let log: Vec<Value> = lab
            .hub
            .as_ref()
            .unwrap()
            .log()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        assert!(
            log.iter()
                .any(|line| line["level"] == "warn" && line["alert"] == "backup_failed"),
            "{log:?}"
        );
        lab.kill_hub();
        wait_for_output("postern_gateway_hub_connected 0", || {
            lab.gateway_host.curl("http://127.0.0.1:9464/metrics")
        });
        lab.gateway_host.curl("http://127.0.0.1:9464/readyz").ok();
    });
}

#[test]
fn in_a_terminal_tables_fit_and_no_color_is_heeded_and_bash_takes_the_completions() {
    lab_test(&["script", "bash"], |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        let postern = sandbox::postern().display().to_string();
        let in_terminal = |line: &str| {
            lab.hub_host
                .sh(&format!(
                    "TERM=xterm script -qec 'stty cols 60 rows 20; {line}' /dev/null"
                ))
                .ok()
        };
        let widest = |text: &str| text.lines().map(|line| line.chars().count()).max().unwrap();
        assert!(
            widest(&lab.cli("audit").ok()) > 60
                && widest(&in_terminal(&format!("{postern} audit"))) <= 60
        );
        assert_has(&in_terminal(&format!("{postern} audit --help")), "\x1b[");
        let help = in_terminal(&format!("NO_COLOR=1 {postern} audit --help"));
        assert!(
            !help.contains('\x1b') && help.contains("postern audit --action"),
            "{help}"
        );

        write("hub/completions", lab.cli("completions bash").ok());
        let complete = "COMP_WORDS=(postern nodes app) COMP_CWORD=2; _postern postern app nodes; echo $COMPREPLY";
        assert_eq!(
            lab.hub_host
                .sh(&format!("bash -c '. ./completions; {complete}'"))
                .ok(),
            "approve\n"
        );
    });
}
