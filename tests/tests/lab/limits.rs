//! Input past each limit, given to the shipped binaries under a cap on their memory.
//!
//! `trust` has a stranger's rate and time, and `floods` what a node at its limits does to the others.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use postern_lab::denial::{Denial, Evidence, assert_denied, with_name_at};
use postern_lab::internet::FILES;
use postern_lab::{DIR, HUB, Host, Lab, Output, lab_test, sandbox, wait_until};
use postern_os::random::random;
use postern_proto::enrolment::EnrolmentKey;
use postern_proto::v1::gateway_service_client::GatewayServiceClient;
use postern_proto::v1::node_service_client::NodeServiceClient;
use postern_proto::v1::operator_service_client::OperatorServiceClient;
use postern_proto::v1::*;
use postern_proto::{Bearer, Pin, connect};
use postern_talos::yaml;
use tonic::transport::Channel;

use crate::{AWS, HOSTS, assert_downloads, assert_has, hosts_with};

const MIB: usize = 1 << 20;
/// Half as much again as an alias bomb takes before it is known for one.
const FILE_MEMORY_LIMIT: usize = 400 * MIB;
const SERVER_MEMORY_LIMIT: usize = 160 * MIB;

/// An allocation past `bytes` ends the program. Each thread's stack counts, so their number is fixed.
fn capped(host: &Host, bytes: usize) -> Command {
    let mut command = host.command("prlimit");
    command
        .arg(format!("--data={bytes}"))
        .arg(sandbox::postern())
        .env("TOKIO_WORKER_THREADS", "2");
    command
}

fn start_hub(lab: &mut Lab, bytes: usize) {
    let mut hub = capped(&lab.hub_host, bytes);
    lab.start_hub_with(|usual| {
        hub.args(
            usual
                .get_args()
                .skip_while(|it| *it != sandbox::postern())
                .skip(1),
        );
        *usual = hub;
    });
}

fn start_gateway(lab: &mut Lab, rules: &[&str], flags: &[&str]) {
    lab.start_hub();
    lab.apply(&hosts_with(rules)).ok();
    let mut gateway = capped(&lab.gateway_host, SERVER_MEMORY_LIMIT);
    lab.start_gateway_as(
        gateway
            .args(lab.gateway_arguments())
            .args(flags)
            .env("POSTERN_THREADS", "1"),
    );
}

fn call<T: Send, F: Future<Output = T> + Send>(
    lab: &Lab,
    port: u16,
    call: impl FnOnce(Channel) -> F + Send,
) -> T {
    let pin: Pin = lab.pin().parse().unwrap();
    lab.hub_host
        .block_on(async { call(connect(&format!("{HUB}:{port}"), pin).await.unwrap()).await })
}

fn wait_for_denial(lab: &Lab, reason: &str) {
    wait_until(reason, || {
        lab.list("flows --denied")
            .iter()
            .any(|flow| flow["reason"] == reason)
    });
}

/// Each cluster file, the text of every file that it names, and the limit that it is past.
fn files_past_a_limit() -> Vec<(String, String, &'static str)> {
    let lines =
        |count: usize, line: &dyn Fn(usize) -> String| (0..count).map(line).collect::<String>();
    let doubling = |times| {
        format!(
            "a0: &a0 {{a: b}}\n{}",
            lines(times, &|n| format!("a{}: &a{0} [*a{n}, *a{n}]\n", n + 1))
        )
    };
    let nested =
        |depth: usize, inner: &str| format!("{}{inner}{}", "[".repeat(depth), "]".repeat(depth));
    let with = |key: &str, count: usize| {
        format!(
            "{AWS}{key}:\n{}",
            lines(count, &|n| format!("  - {n}.yaml\n"))
        )
    };
    let manifest = |rest: &str| format!("apiVersion: v1\nkind: A\n{rest}");
    let comment = |len: usize| format!("#{}", "x".repeat(len - 1));
    let aliases = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(100));
    let keys = lines(150_000, &|n| format!("    k{n:025}: a\n"));
    let documents = lines(80_000, &|n| {
        format!("---\napiVersion: v1alpha1\nkind: UserVolumeConfig\nname: v{n}\n")
    });
    let mirrors = lines(50_000, &|n| format!("      m{n:030}: {{endpoints: [a]}}\n"));
    let copies = "- {op: copy, from: /machine/env, path: /machine/env/-}\n".repeat(40);
    let additions = lines(40_000, &|n| {
        format!("- {{op: add, path: /machine/kubelet/k{n:0100}, value: a}}\n")
    });
    let (size, depth, config) = ("limit of 16 MiB", "limit of 64", "limit of 4 MiB");
    vec![
        (
            format!("{HOSTS}{}", comment(16 * MIB + 1 - HOSTS.len())),
            String::new(),
            size,
        ),
        (with("manifests", 2), manifest(&comment(8 * MIB)), size),
        (doubling(60), String::new(), size),
        (with("manifests", 100), manifest(&aliases), size),
        (
            with("patches", 1),
            format!("- {{op: add, path: /machine/env, value: ['']}}\n{copies}"),
            size,
        ),
        // Short as it is typed, and long once each item has its own indented line.
        (
            with("patches", 1),
            format!("machine:\n  env: {}", nested(60, &"a,".repeat(200_000))),
            size,
        ),
        (nested(65, ""), String::new(), depth),
        ("- ".repeat(MIB), String::new(), depth),
        ("[".repeat(MIB), String::new(), depth),
        (with("manifests", 1), manifest(&comment(4 * MIB)), config),
        (
            with("patches", 1),
            format!("machine:\n  kubelet:\n{keys}"),
            config,
        ),
        (with("patches", 1), documents, config),
        (with("patches", 1), additions, config),
        (
            with("patches", 2),
            format!("machine:\n  registries:\n    mirrors:\n{mirrors}"),
            config,
        ),
        (
            hosts_with(&[]) + &"    - host: a.example\n".repeat(50_000),
            String::new(),
            "limit of 50,000",
        ),
    ]
}

/// The names in a file of [`files_past_a_limit`].
fn named_by(file: &str) -> impl Iterator<Item = &str> {
    file.lines()
        .filter(|line| line.ends_with(".yaml"))
        .filter_map(|line| line.strip_prefix("  - "))
}

#[test]
fn the_cli_refuses_a_file_past_a_limit_and_names_the_limit() {
    lab_test(&[], |lab| {
        let host = &lab.hub_host;
        for (file, named, limit) in files_past_a_limit() {
            named_by(&file).for_each(|name| fs::write(host.path(name), &named).unwrap());
            fs::write(host.path("cluster.yaml"), file).unwrap();
            let output = Output::of(capped(host, FILE_MEMORY_LIMIT).args([
                "validate",
                "-f",
                "cluster.yaml",
            ]));
            assert_eq!(output.code, Some(2), "{limit}: {}", output.stderr);
            assert_has(&output.stderr, limit);
        }
    });
}

#[test]
fn so_does_the_hub_when_no_cli_has_checked_the_file() {
    lab_test(&[], |lab| {
        start_hub(lab, FILE_MEMORY_LIMIT + SERVER_MEMORY_LIMIT);
        let admin =
            yaml::parse_one(&fs::read_to_string(format!("{DIR}/hub/data/admin.yaml")).unwrap())
                .unwrap();
        for (text, named, limit) in files_past_a_limit() {
            let file = |name: &str| IncludedFile {
                path: name.into(),
                name: name.into(),
                text: named.clone(),
            };
            let request = ApplyClusterRequest {
                files: named_by(&text).map(file).collect(),
                text,
                ..Default::default()
            };
            let bearer = Bearer(admin.text_at("token").unwrap().into());
            let apply = async |hub| {
                OperatorServiceClient::with_interceptor(hub, bearer)
                    .apply_cluster(request)
                    .await
            };
            assert_has(call(lab, 8443, apply).unwrap_err().message(), limit);
        }
        assert!(lab.list("clusters list").is_empty());
    });
}

#[test]
fn a_strangers_message_is_refused_by_its_length_before_it_is_read() {
    lab_test(&[], |lab| {
        start_hub(lab, SERVER_MEMORY_LIMIT);
        let long = || "x".repeat(SERVER_MEMORY_LIMIT);
        let enrol = async |hub| {
            NodeServiceClient::new(hub)
                .enrol(EnrolRequest {
                    hostname: long(),
                    ..Default::default()
                })
                .await
        };
        assert_has(
            call(lab, 7443, enrol).unwrap_err().message(),
            "the limit is: 65536 bytes",
        );
        let request = RegisterRequest {
            token: long(),
            ..Default::default()
        };
        let register = async |hub| GatewayServiceClient::new(hub).register(request).await;
        assert_has(
            call(lab, 7443, register).unwrap_err().message(),
            "the limit is: 65536 bytes",
        );
        lab.apply(HOSTS).ok();
    });
}

/// Ten thousand enrolments would take minutes, so the one node in the store is copied. The copies are dated ahead, or
/// the hub would be busy with an alert for each one that has waited too long.
const COPY_THE_NODE: &str = "import sqlite3
with sqlite3.connect('data/hub.db') as store:
    rows = store.execute('SELECT * FROM nodes')
    [node] = [dict(zip([column[0] for column in rows.description], row)) for row in rows.fetchall()]
    node['created_at'] += 3600
    for n in range(9998):
        copy = {**node, 'id': f'{n:012x}', 'name': f'copy-{n}', 'enrolment_key': f'{n:064x}'}
        store.execute(f'INSERT INTO nodes VALUES ({\",\".join(\"?\" * len(copy))})', list(copy.values()))";

#[test]
fn the_node_after_ten_thousand_pending_is_refused_until_one_is_decided() {
    lab_test(&["python3"], |lab| {
        start_hub(lab, SERVER_MEMORY_LIMIT);
        lab.apply(&HOSTS.replace("approval: auto", "approval: manual"))
            .ok();
        let (token, pin) = (
            lab.token("--cluster site --pool hosts --uses 3"),
            lab.pin().parse().unwrap(),
        );
        let enrol = |lab: &Lab| {
            call(lab, 7443, async |hub| {
                let mut hub = NodeServiceClient::new(hub);
                let nonce = hub
                    .challenge(ChallengeRequest::default())
                    .await?
                    .into_inner()
                    .nonce;
                let key = Some(EnrolmentKey::from_seed(&random()).prove(&pin, &nonce));
                let proof = Some(enrol_request::Proof::Token(token.clone()));
                hub.enrol(EnrolRequest {
                    key,
                    proof,
                    ..Default::default()
                })
                .await
                .map(|it| it.into_inner().node_id)
            })
        };
        let first = enrol(lab).unwrap();
        lab.hub.take().unwrap().terminate();
        Output::of(lab.hub_host.command("python3").args(["-c", COPY_THE_NODE])).ok();
        start_hub(lab, SERVER_MEMORY_LIMIT);

        enrol(lab).unwrap();
        let reason = "cluster site is at the limit of 10,000 pending nodes";
        assert_has(enrol(lab).unwrap_err().message(), reason);
        lab.wait_for_refusal(reason);
        lab.cli(&format!("nodes approve {first}")).ok();
        enrol(lab).expect("the refusal did not use up the token");
    });
}

#[test]
fn a_hello_past_its_length_or_its_time_is_reset_and_logged_with_the_limit() {
    lab_test(&[], |lab| {
        start_gateway(lab, &[], &[]);
        let (host, _agent) = lab.join_host("site", "hosts");
        assert_downloads(&host, 1);
        for (len, reason) in [
            (16 * 1024 + 1, "the ClientHello is over the limit of 16 KiB"),
            (16 * 1024, "no ClientHello came within the limit of 10 s"),
        ] {
            let mut tcp = host.inside(|| TcpStream::connect((FILES, 443))).unwrap();
            tcp.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            // A record with the start of a hello, which says how long it will be.
            tcp.write_all(&[[22, 3, 1, 0, 4, 1, 0].as_slice(), &u16::to_be_bytes(len)].concat())
                .unwrap();
            assert_eq!(
                tcp.read(&mut [0]).unwrap_err().kind(),
                ErrorKind::ConnectionReset
            );
            wait_for_denial(lab, reason);
        }
    });
}

#[test]
fn a_node_fits_its_usual_limit_on_flows_under_the_cap_and_is_refused_past_it() {
    lab_test(&[], |lab| {
        start_gateway(
            lab,
            &["{cidr: 198.51.100.10, ports: 1000-65535, protocol: udp}"],
            &[],
        );
        let (host, _agent) = lab.join_host("site", "hosts");
        let sockets = [(); 2].map(|()| host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
        // Again and again, since a burst loses packets.
        wait_until("a flow is refused", || {
            for port in 1000..41_000 {
                sockets
                    .iter()
                    .for_each(|socket| _ = socket.send_to(b"?", (FILES, port)));
            }
            lab.list("flows --denied")
                .iter()
                .any(|flow| flow["reason"] == "the limit on open flows is reached")
        });
        assert!(lab.gateway.as_mut().unwrap().is_running());
    });
}

#[test]
fn past_the_limit_on_grants_the_idlest_goes() {
    lab_test(&[], |lab| {
        start_gateway(
            lab,
            &["host: \"*.wild.example.com\""],
            &["--max-grants", "2"],
        );
        let (host, _agent) = lab.join_host("site", "hosts");
        let resolve = |name: &str| host.curl(&format!("https://{name}.wild.example.com/")).ok();
        let without_lookup = |name: &str| with_name_at(&format!("{name}.wild.example.com"), FILES);
        resolve("busy");
        resolve("idle");
        host.curl(&without_lookup("busy")).ok();
        resolve("new");
        host.curl(&without_lookup("busy")).ok();
        assert_denied(
            &host,
            &without_lookup("idle"),
            Denial::Hello,
            Evidence::FlowRecord(lab, "name-not-granted"),
        );
        host.curl(&without_lookup("new")).ok();
    });
}
