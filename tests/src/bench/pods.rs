//! A pod under rules for its namespace, among ten thousand pods, against a pod that nobody names under rules for all.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::connections::BUSY_PORTS;
use super::load::{self, IPERF_PORT};
use super::report::Report;
use super::report::Target::{AtLeast, AtMost};
use crate::aws::Launch;
use crate::internet::FILES;
use crate::pods::Runtime;
use crate::{DIR, Host, Lab, sandbox, short_calls, wait_until};

const PODS: usize = 10_000;
/// As many as a kubelet takes.
const PODS_ON_THE_NODE: usize = 110;
const NAMESPACES: usize = 100;
const PORTS: std::ops::RangeInclusive<u16> = *BUSY_PORTS.end() + 1..=*BUSY_PORTS.end() + 63;

pub fn measure(lab: &mut Lab, report: &mut Report) {
    let ports = format!("[{IPERF_PORT}, '{}-{}']", PORTS.start(), PORTS.end());
    let for_one = |n| format!("{{cidr: {FILES}, ports: {ports}, from: {{namespaces: team{n}}}}}");
    let others = (1..NAMESPACES)
        .map(|n| format!("{{host: team{n}.example.com, from: {{namespaces: team{n}}}}}"));
    let rules = Vec::from_iter(others.chain([for_one(0)])).join(", ");
    lab.apply(&super::cluster().replace(
        "ports: [80,",
        &format!("ports: ['{}-{}', 80,", PORTS.start(), PORTS.end()),
    ))
    .ok();
    lab.real_control_planes();
    lab.start_balancer();
    lab.apply(&format!(
        "name: prod\ntalos: v1.12.6\nkubernetes: v1.34.3\nendpoint: https://{}:6443\nnetwork: {{nodes: 10.20.0.0/16}}\n\
         aws: {{account: '{}', region: {}}}\negress: {{allow: [{rules}]}}\n\
         pools: [{{name: control, role: controlplane, asg: prod-control, approval: auto}}, {{name: hosts, role: host, approval: auto}}]\n",
        crate::BALANCER, crate::aws::ACCOUNT, crate::aws::REGION
    ))
    .ok();
    let _control = lab.scale_up("prod", "control", &Launch::group("prod-control"), 1);
    lab.cli("health prod --no-cni --wait 5m").ok();

    let node = lab.machine();
    let socket = node.path("cri.sock");
    let runtime = Runtime::serve(&node, &socket);
    let agent = node.start(
        "agent",
        lab.agent_command(&node, "prod", "hosts", &[])
            .env("POSTERN_CRI_SOCKET", &socket),
    );
    agent.wait_for_log(" is up at ");
    let uids = place_pods(lab);
    let address = |number: usize| [10, 244, 9, number as u8 + 2].into();
    let pods: Vec<_> = uids
        .iter()
        .take(PODS_ON_THE_NODE)
        .enumerate()
        .map(|(number, uid)| runtime.run(uid, address(number)))
        .collect();
    let (plain, _agent) = lab.join_host("bench", "hosts");
    let sides = [pods[0].host.clone(), plain.add_pod()];
    PORTS.for_each(|port| short_calls::serve(&lab.internet.host, port, Duration::from_secs(1)));
    wait_until("the gateway knows the pod", || connections(&sides[0]) > 0.0);

    let against = "no such rules";
    let speeds = report.in_turns(&sides, |pod| load::tcp(pod, "--reverse").0);
    report.ratio(
        "Download under a `from` rule, among 10,000 pods",
        "Gbit/s",
        &speeds[0],
        (against, &speeds[1]),
        AtLeast(0.95),
    );
    let rates = report.in_turns(&sides, connections);
    report.ratio(
        "New connections under it",
        "a second",
        &rates[0],
        (against, &rates[1]),
        AtLeast(0.95),
    );
    report.figure(
        "The agent's peak memory, with 110 pods",
        "MiB",
        &[agent.peak_mib()],
        AtMost(16.0),
    );
    let size = fs::metadata(sandbox::agent()).unwrap().len() as f64 / f64::from(1 << 20);
    report.figure("The agent on disk", "MiB", &[size], AtMost(6.0));
}

/// Returns the UIDs, of which the first are on the node that has joined.
fn place_pods(lab: &Lab) -> Vec<String> {
    let node = lab
        .list("nodes list --cluster prod")
        .into_iter()
        .find(|it| it["pool"] == "hosts")
        .unwrap();
    let create = |file: &str, items: Vec<Value>| {
        fs::write(
            format!("{DIR}/{file}"),
            json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
        )
        .unwrap();
        let created = lab.cli(&format!("connect prod -- kubectl create --validate=false -f {file} -o jsonpath={{.metadata.uid}},")).ok();
        created
            .split_terminator(',')
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    let of_team = |n| {
        [
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": format!("team{n}")}}),
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": format!("team{n}")}}),
        ]
    };
    create("teams.json", (0..NAMESPACES).flat_map(of_team).collect());
    let pod = |n: usize| {
        let on = if n < PODS_ON_THE_NODE {
            node["name"].clone()
        } else {
            json!(format!("node{}", n / PODS_ON_THE_NODE))
        };
        let metadata =
            json!({"name": format!("pod{n}"), "namespace": format!("team{}", n % NAMESPACES)});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"nodeName": on, "containers": [{"name": "it", "image": "it"}]}})
    };
    // One kubectl limits its own rate.
    std::thread::scope(|scope| {
        let share = PODS / 10;
        let parts: Vec<_> = (0..10)
            .map(|part| {
                scope.spawn(move || {
                    create(
                        &format!("pods{part}.json"),
                        (part * share..(part + 1) * share).map(pod).collect(),
                    )
                })
            })
            .collect();
        parts
            .into_iter()
            .flat_map(|part| part.join().unwrap())
            .collect()
    })
}

/// How many a second complete, when they are made as fast as they can be.
fn connections(pod: &Host) -> f64 {
    let (began, longest) = (Instant::now(), Duration::from_secs(3));
    let load = short_calls::Load {
        ports: PORTS.collect(),
        count: 1 << 30,
        a_second: 12_000,
        timeout: Duration::from_secs(1),
        longest,
    };
    short_calls::make(pod, &load).completed as f64 / began.elapsed().as_secs_f64()
}
