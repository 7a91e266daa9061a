//! Rules with `from` and `within`, with pods that a real Kubernetes has placed.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use postern_lab::aws::Launch;
use postern_lab::internet::{ECHO_PORT, FILES, PRIVATE};
use postern_lab::pods::{Pod, Runtime};
use postern_lab::{Lab, eventually, lab_test, wait_until};
use serde_json::{Value, json};

use crate::clusters::*;
use crate::groups::start_real;
use crate::{assert_has, one_host};

const RULES: &str = "    - {host: other.example.net, ports: [80, 443], from: {namespaces: [billing]}, description: Card payments}
    - {host: files.example.com, ports: [7], protocol: udp, from: {serviceAccounts: [billing/default]}}
";
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 244, 9, 2);

/// Creates each pod as `(NAMESPACE, NAME, NODE)`, and returns their UIDs by name.
fn place(lab: &Lab, pods: &[(&str, String, &str)]) -> HashMap<String, String> {
    let mut items = Vec::new();
    for (namespace, name, node) in pods {
        let mut metadata = json!({"name": name, "namespace": namespace});
        let mut spec = json!({"nodeName": node, "serviceAccountName": "default", "containers": [{"name": "it", "image": "it"}]});
        if name == "static" {
            metadata["annotations"] = json!({"kubernetes.io/config.mirror": "1"});
            spec["serviceAccountName"] = Value::Null;
        }
        items.push(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    }
    write(
        "pods.json",
        json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
    );
    let created = kubectl(
        lab,
        "create -f pods.json -o jsonpath={.metadata.name}={.metadata.uid},",
    )
    .ok();
    created
        .split(',')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, uid)| (name.into(), uid.into()))
        .collect()
}

/// Whether the pod's very first connection passes. A dead tunnel is no refusal.
fn passes(pod: &Pod) -> bool {
    let output = pod.host.curl("http://other.example.net/");
    assert!(matches!(output.code, Some(0 | 7)), "{output:?}");
    output.succeeded()
}

fn flow_of(lab: &Lab, filter: &str) -> Value {
    eventually("the flow is logged", || {
        lab.list(&format!("flows {filter}")).pop()
    })
}

#[test]
fn a_pod_has_the_rights_of_its_namespace_and_never_those_of_the_last_pod_at_its_address() {
    lab_test(&KUBERNETES, |lab| {
        start_real(lab, &(unattended() + RULES));
        let control = control_planes(lab, 1).remove(0);
        let worker = lab
            .scale_up("prod", "workers", &Launch::group("prod-workers"), 1)
            .remove(0);
        let runtime = Runtime::serve(
            &worker.host,
            &worker.host.path("run/containerd/containerd.sock"),
        );
        wait_for_health(
            lab,
            "prod",
            &["2 of 2 configured and healthy", "kubernetes  ok"],
        );
        for namespace in ["billing", "shop"] {
            kubectl(lab, &format!("create namespace {namespace}")).ok();
            kubectl(
                lab,
                &format!("create serviceaccount default --namespace {namespace}"),
            )
            .ok();
        }
        let mut random = fastrand::Rng::with_seed(1);
        let mut pods: Vec<_> = (0..200)
            .map(|n| {
                (
                    ["billing", "shop"][random.usize(..2)],
                    format!("job{n}"),
                    &*worker.id,
                )
            })
            .collect();
        let jobs = pods.clone();
        pods.extend(
            [
                ("billing", "payer", &*worker.id),
                ("shop", "cart", &worker.id),
                ("billing", "static", &worker.id),
                ("billing", "far", &control.id),
            ]
            .map(|(a, b, c)| (a, b.to_owned(), c)),
        );
        let uids = place(lab, &pods);
        let run = |name: &str| runtime.run(&uids[name], ADDRESS);
        wait_until("the gateway knows the pods", || passes(&run("payer")));

        for (namespace, name, _) in &jobs {
            assert_eq!(passes(&run(name)), *namespace == "billing", "{name}");
        }
        wait_until("each has one record, with its own verdict", || {
            let flows = lab.list("flows --host other.example.net");
            jobs.iter().all(|(namespace, name, _)| {
                let own = flows
                    .iter()
                    .filter(|flow| flow["pod"] == *name && flow["namespace"] == *namespace);
                own.map(|flow| flow["verdict"] == "allowed")
                    .eq([*namespace == "billing"])
            })
        });
        let flow = flow_of(lab, "--namespace billing --pod payer");
        assert_eq!(
            [&flow["service_account"], &flow["source_address"]],
            ["default", "10.244.9.2"]
        );
        assert!(
            flow["source_port"].is_u64() && flow["gateway"].is_string(),
            "{flow}"
        );
        assert_has(flow["rule"].as_str().unwrap(), "(Card payments)");
        assert_has(
            &lab.cli("egress suggest --cluster prod").ok(),
            "{host: other.example.net, ports: [80], from: {namespaces: [shop]}}",
        );
        let explain = |from: &str| {
            lab.cli(&format!(
                "egress explain --cluster prod other.example.net {from}"
            ))
        };
        assert_eq!(
            [
                explain("--namespace billing").code,
                explain("--namespace shop").code
            ],
            [Some(0), Some(1)]
        );

        // Both send from one port, so the kernel takes the second pod's packets for the first one's flow.
        let echoes = |name: &str| {
            let pod = run(name);
            pod.host.sh("getent ahostsv4 files.example.com").ok();
            let socket = pod
                .host
                .inside(|| std::net::UdpSocket::bind("0.0.0.0:4000").unwrap());
            socket
                .set_read_timeout(Some(std::time::Duration::from_secs(10)))
                .unwrap();
            socket.connect((FILES, ECHO_PORT)).unwrap();
            socket.send(b"hello").unwrap();
            socket.recv(&mut [0; 9]).map_err(|cause| cause.kind())
        };
        assert_eq!(echoes("payer"), Ok(5));
        assert_eq!(echoes("cart"), Err(std::io::ErrorKind::HostUnreachable));

        let ping_mirror = "--connect-timeout 2 http://198.18.0.1:5000/v2/";
        worker.host.curl("http://198.18.0.1:5000/v2/").ok();
        assert_eq!(run("payer").host.curl(ping_mirror).code, Some(28));

        assert!(!passes(&run("far")) && !passes(&run("static")));
        wait_for_output("has placed on another node", || lab.cli("flows --denied"));
        assert_has(
            &worker.host.curl("http://other.example.net/").stderr,
            "connect",
        );

        // With no hub, the gateway knows the pods that it knew, also after a restart.
        lab.kill_hub();
        lab.gateway.take().unwrap().terminate();
        lab.start_gateway(&[]);
        wait_until("the tunnel is back", || {
            worker
                .host
                .curl("--connect-timeout 2 https://files.example.com/")
                .succeeded()
        });
        assert!(passes(&run("payer")) && !passes(&run("cart")));
    });
}

#[test]
fn a_rule_may_be_for_one_pool_and_may_lead_to_a_private_name_without_opening_its_range() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        let rules = "    - {host: db.example.com, within: 10.50.0.0/24, from: {pools: [hosts]}}\n    - host: sly.example.com\n";
        let pools = "  - {name: others, role: host, approval: auto}\negress:";
        lab.apply(&(crate::HOSTS.replace("egress:", pools) + rules))
            .ok();
        let (other, _others) = lab.join_host("site", "others");
        for name in ["db.example.com", "sly.example.com"] {
            lab.internet.zone.point(name, &[PRIVATE]);
        }

        host.curl("https://db.example.com/").ok();
        for (from, arguments) in [
            (&other, "https://db.example.com/"),
            (&host, "http://db.example.com/"),
            (
                &host,
                &format!("--resolve sly.example.com:443:{PRIVATE} https://sly.example.com/"),
            ),
        ] {
            assert!(
                matches!(from.curl(arguments).code, Some(7 | 35)),
                "{arguments}"
            );
        }
        assert_has(
            &host.curl("https://sly.example.com/").stderr,
            "Could not resolve",
        );
        wait_for_output("a private address needs", || {
            lab.cli("flows --denied --host 10.50.0.5")
        });
        assert!(
            lab.list("flows --until 2020-01-01T00:00:00+01:00")
                .is_empty()
        );
    });
}
