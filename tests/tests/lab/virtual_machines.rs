//! Debian's kernel with real systemd, containerd, kubelet, kube-proxy, CNI plugins and CoreDNS, under QEMU.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use postern_lab::aws::moto::Moto;
use postern_lab::internet::guarded_registry::{self, GuardedRegistry, NAME as REGISTRY};
use postern_lab::talos::TalosNode;
use postern_lab::vm::boot::Boot;
use postern_lab::vm::registry::{self, Registry};
use postern_lab::vm::{self, PATIENCE, Vm};
use postern_lab::{DIR, GATEWAY, HUB, Lab, RESOLVER, internet, lab_test, sandbox, within};
use serde_json::json;

use crate::aws_account::Account;
use crate::clusters::*;
use crate::groups::start_real;
use crate::{HOSTS, assert_downloads, assert_has};

const GUEST_FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/guest");
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 20, 8, 50);
const DOWNLOAD: u64 = 64 << 20;

fn program(name: &str) -> std::path::PathBuf {
    sandbox::find_program(name).unwrap()
}

/// `public/busybox:index` is an index.
fn push_images(lab: &Lab) -> (Registry, GuardedRegistry) {
    let (registry, busybox) = (Registry::start(lab), program("busybox"));
    for name in ["public/busybox", "private/busybox"] {
        registry.build(name, &[(&busybox, "/bin/busybox")], &["/bin/busybox"]);
    }
    registry.build(
        "public/pause",
        &[(&busybox, "/bin/busybox")],
        &["/bin/busybox", "sleep", "infinity"],
    );
    write("Corefile", ". {\n log\n forward . /etc/resolv.conf\n}\n");
    let files = [
        (&*program("coredns"), "/coredns"),
        (&*Path::new(DIR).join("Corefile"), "/Corefile"),
    ];
    registry.build("public/coredns", &files, &["/coredns"]);
    let at = format!("{}:5000/public/busybox", internet::REGISTRIES);
    lab.internet
        .host
        .sh(&format!(
            "crane --insecure index append -m {at} -t {at}:index"
        ))
        .ok();
    let guarded = GuardedRegistry::in_front_of(&registry, lab);
    (registry, guarded)
}

fn node_name(lab: &Lab) -> String {
    let node = within(PATIENCE, "it has joined", || {
        lab.list("nodes list")
            .into_iter()
            .find(|it| it["pool"] == "vms")
    });
    node["name"].as_str().unwrap().into()
}

fn boot_node(lab: &Lab, control: &TalosNode) -> Vm {
    let mut vm = Vm::debian("guest", ADDRESS);
    vm.seed_package();
    let pool = "--cluster prod --pool vms";
    let environment = lab
        .cli(&format!("user-data {pool} --token {}", lab.token(pool)))
        .ok();
    fs::write(vm.seed("agent.env"), environment).unwrap();
    let config = control.status().config.clone().unwrap();
    let cluster = json!({
        "server": format!("https://{}:6443", control.host.address),
        "certificate-authority-data": config.text_at("cluster.ca.crt"),
    });
    let kubeconfig = json!({
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": config.text_at("cluster.token")}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    });
    fs::write(vm.seed("kubeconfig"), kubeconfig.to_string()).unwrap();
    fs::copy(internet::CA_FILE, vm.seed("ca.pem")).unwrap();
    for name in ["kubelet", "kube-proxy"] {
        fs::copy(program(name), vm.seed(name)).unwrap();
    }
    vm.start(&fs::read_to_string(format!("{GUEST_FILES}/join.sh")).unwrap());
    vm.sh("systemctl start seed.service").ok();
    let name = node_name(lab);
    vm.sh(&format!("echo {name} >/etc/hostname; hostname {name}; systemctl enable --now --no-block kubelet kube-proxy")).ok();
    vm
}

/// Runs a script in a new pod, `NAMESPACE/NAME`, whose image is pulled afresh, and returns what it printed.
fn in_a_pod(lab: &Lab, pod: &str, image: &str, script: &str) -> String {
    let (namespace, name) = pod.split_once('/').unwrap();
    let container = json!({"name": "it", "image": format!("{REGISTRY}/{image}"), "imagePullPolicy": "Always", "args": ["sh", "-c", script]});
    let spec = json!({
        "nodeName": node_name(lab), "restartPolicy": "Never", "automountServiceAccountToken": false,
        "imagePullSecrets": [{"name": "robot"}], "containers": [container],
    });
    write(
        "pod.json",
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
            .to_string(),
    );
    let kubectl = |arguments: &str| kubectl(lab, &format!("--namespace {namespace} {arguments}"));
    within(PATIENCE, "its namespace has a service account", || {
        kubectl("create -f pod.json").succeeded().then_some(())
    });
    let waited = kubectl(&format!(
        "wait pod/{name} --for jsonpath={{.status.containerStatuses[0].state.terminated}} --timeout 3m"
    ));
    assert!(
        waited.succeeded(),
        "{}",
        kubectl(&format!("describe pod {name}")).stdout
    );
    kubectl(&format!("logs {name}")).ok()
}

/// Each pod's first connection is judged by its own namespace, although there are only two addresses for them.
fn check_namespaces(lab: &Lab) {
    let index = lab
        .internet
        .host
        .sh(&format!(
            "crane --insecure digest {}:5000/public/busybox:index",
            internet::REGISTRIES
        ))
        .ok();
    let images = [
        "public/busybox:index".into(),
        format!("public/busybox@{}", index.trim()),
    ];
    kubectl(lab, "create namespace billing").ok();
    let mut addresses = std::collections::HashSet::new();
    for (number, namespace) in ["billing", "default", "default", "billing"]
        .into_iter()
        .enumerate()
    {
        let script = "busybox wget -q -O /dev/null http://pay.wild.example.com:8443/ 2>&1 | busybox grep -c refused";
        let refusals = in_a_pod(
            lab,
            &format!("{namespace}/job{number}"),
            &images[number % 2],
            script,
        );
        let flow = within(PATIENCE, "the log names it", || {
            lab.list(&format!("flows --namespace {namespace} --pod job{number}"))
                .pop()
        });
        let expected = if namespace == "billing" {
            ["0", "allowed"]
        } else {
            ["1", "denied"]
        };
        assert_eq!(
            [refusals.trim(), flow["verdict"].as_str().unwrap()],
            expected
        );
        addresses.insert(flow["source_address"].to_string());
    }
    assert!(addresses.len() <= 2, "{addresses:?}");
    assert_has(
        &lab.cli("flows").ok(),
        &format!("{REGISTRY}/public/busybox:index"),
    );
}

/// The mirror sends containerd on to a registry that host rules allow, and containerd logs in there.
fn check_pull_secret(lab: &Lab, file: &str) {
    lab.apply(&format!(
        "{file}    - {{host: '*.example.org', ports: [443, 9443]}}\n"
    ))
    .ok();
    let (user, password) = guarded_registry::LOGIN.split_once(':').unwrap();
    kubectl(lab, &format!("create secret docker-registry robot --docker-server {REGISTRY} --docker-username {user} --docker-password {password}")).ok();
    assert_eq!(
        in_a_pod(lab, "default/private", "private/busybox", "echo pulled"),
        "pulled\n"
    );
}

fn check_pods(lab: &Lab, boot: usize) {
    let from_outside = || {
        lab.internet
            .host
            .curl(&format!("--max-time 3 http://{ADDRESS}:30080/"))
    };
    let page = within(PATIENCE, "the node port answers", || {
        Some(from_outside()).filter(|it| it.succeeded())
    });
    assert_eq!(page.stdout, "from a pod\n");

    let script = format!(
        "until busybox nslookup -type=a files.example.com; do busybox sleep 2; done
         busybox wget -q -O - http://files.example.com/bytes/{DOWNLOAD} | busybox sha256sum
         busybox wget -q -O - http://other.example.net/ || echo no name
         busybox wget -q -O - http://{}/ || echo no address",
        internet::OTHER
    );
    let denials = || lab.cli("flows --denied").ok();
    let earlier = denials();
    let printed = in_a_pod(
        lab,
        &format!("default/client{boot}"),
        "public/busybox",
        &script,
    );
    for expected in [
        "10.96.0.10:53",
        &internet::digest(DOWNLOAD),
        "no name",
        "no address",
    ] {
        assert_has(&printed, expected);
    }
    assert_has(&kubectl(lab, "logs dns").ok(), "A IN files.example.com.");
    for denied in ["other.example.net".into(), internet::OTHER.to_string()] {
        let is_logged = || denials().matches(&denied).count() > earlier.matches(&denied).count();
        within(PATIENCE, "the denial is in the log", || {
            is_logged().then_some(())
        });
    }
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn real_pods_leave_only_by_the_tunnel_and_answer_on_a_node_port_also_after_a_reboot() {
    let programs = [
        "busybox",
        "coredns",
        "crane",
        "kubelet",
        "kube-proxy",
        "nft",
    ];
    lab_test(
        &[
            &KUBERNETES[..],
            &vm::PROGRAMS,
            &registry::PROGRAMS,
            &programs,
        ]
        .concat(),
        |lab| {
            let file = unattended()
                .replace(
                    "egress:",
                    &format!("  - {{name: vms, role: host, approval: auto}}\negress:\n  images: [{REGISTRY}/public/*]"),
                )
                .replace(
                    "network:\n",
                    "network:\n  direct: [10.244.0.0/16, 10.96.0.0/12]\n",
                );
            let file = file
                + "    - {host: files.example.com, ports: [80]}\n"
                + "    - {host: pay.wild.example.com, ports: [8443], from: {namespaces: [billing]}}\n";
            start_real(lab, &file);
            lab.let_the_router_out();
            let _registry = push_images(lab);
            let control = control_planes(lab, 1).remove(0);
            let mut vm = {
                wait_for_health(lab, "prod", &["API up on 1 of 1", "kubernetes  ok"]);
                control.start_controller_manager();
                boot_node(lab, &control)
            };
            let pods = fs::read_to_string(format!("{GUEST_FILES}/pods.yaml")).unwrap();
            write(
                "pods.yaml",
                pods.replace("nodeName: guest", &format!("nodeName: {}", node_name(lab))),
            );
            kubectl(lab, "create -f pods.yaml").ok();

            check_pods(lab, 1);
            check_namespaces(lab);
            let over_tls = format!(
                "curl -sS --cacert /etc/lab-ca.pem https://files.example.com/bytes/{} | sha256sum",
                1 << 20
            );
            assert_has(&vm.sh(&over_tls).ok(), &internet::digest(1 << 20));
            vm.reboot();
            check_pods(lab, 2);
            check_pull_secret(lab, &file);

            assert_eq!(
                vm.sh("systemctl show postern-agent --property NRestarts")
                    .ok(),
                "NRestarts=0\n"
            );
            let tunnel = format!("host {GATEWAY} and udp port 51820");
            assert!(vm.sent(&tunnel).lines().count() > 1000);
            let control = control.host.address;
            // While it boots or stops, the guest refuses the client and the gateway, or passes the client on to a pod that is not there yet.
            let refusals =
                format!("icmp[0:2] = 0x0303 and (dst host {GATEWAY} or icmp[30:2] = 30080)");
            let node_port = "tcp src port 30080 or (dst net 10.244.50.0/24 and tcp dst port 80)";
            let others = format!(
                "not (({tunnel}) or (host {HUB} and tcp port 7443) or host {control} or {node_port} or ({refusals}))"
            );
            assert_eq!(vm.sent(&others), "");
        },
    );
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn the_packaged_hub_and_gateway_carry_a_download_under_their_units() {
    lab_test(&vm::PROGRAMS, |lab| {
        lab.let_the_router_out();
        let mut vm = Vm::debian("servers", ADDRESS);
        vm.seed_package();
        fs::write(vm.seed("cluster.yaml"), HOSTS).unwrap();
        vm.start(&format!(
            "#!/bin/bash\necho POSTERN_ADVERTISE={ADDRESS} >/etc/postern/hub.env\nsystemctl enable --now --no-block postern-hub\n"
        ));
        let postern = |arguments: &str| {
            vm.sh(&format!(
                "postern --config /var/lib/postern-hub/admin.yaml {arguments}"
            ))
        };
        within(PATIENCE, "the hub answers", || {
            postern("apply -f /mnt/cluster.yaml")
                .succeeded()
                .then_some(())
        });
        let token = |what: &str| -> serde_json::Value {
            postern(&format!("tokens create {what} -o json"))
                .ok()
                .parse()
                .unwrap()
        };
        let pool = "--cluster site --pool hosts";
        let environment = postern(&format!(
            "user-data {pool} --token {}",
            token(pool)["token"]
        ))
        .ok();
        let hub = environment
            .lines()
            .filter(|line| line.starts_with("POSTERN_HUB"))
            .collect::<Vec<_>>()
            .join(" ");
        vm.sh(&format!(
            "printf '%s\\n' {hub} POSTERN_TOKEN={} POSTERN_ADVERTISE={ADDRESS} POSTERN_DNS_UPSTREAM={} \
             POSTERN_METRICS_LISTEN=127.0.0.1:9465 >/etc/postern/gateway.env; systemctl enable --now postern-gateway",
            token("--gateway")["token"],
            internet::DNS
        ))
        .ok();

        let host = lab.machine();
        host.set_resolver(RESOLVER);
        let mut agent = host.command(sandbox::agent());
        agent.envs(environment.lines().filter_map(|line| line.split_once('=')));
        let agent = host.start("agent", agent.env("POSTERN_STATE_DIR", host.path("agent")));
        within(PATIENCE, "its tunnel is up", || {
            agent.log().contains(" is up at ").then_some(())
        });
        assert_downloads(&host, 1 << 20);
        assert_eq!(
            host.curl("https://files.example.com/").ok(),
            ADDRESS.to_string()
        );
        postern("backups create --hub").ok();
        let units = vm
            .sh("systemctl show postern-hub postern-gateway --property NRestarts,User")
            .ok();
        assert_eq!(
            units.matches("NRestarts=0").count() + units.matches("User=postern-").count(),
            4,
            "{units}"
        );
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn an_edges_boot_script_brings_up_its_hub_and_its_gateway_under_systemd() {
    lab_test(
        &[
            &vm::PROGRAMS[..],
            &["tofu", "terraform-provider-aws", "moto_server", "aws"],
        ]
        .concat(),
        |lab| {
            let account = Account {
                lab,
                moto: Moto::start(),
            };
            let image = account.moto.talos_image();
            let [hook, key] = [("hook", "https://hooks.example.com/a?b=c"), ("key", "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")].map(|(name, value)| {
                write(name, value);
                account.moto.aws(&format!("secretsmanager create-secret --name {name} --secret-string file://{DIR}/{name} --query ARN"))
            });
            lab.hub_host
                .sh(&format!("strip -o {DIR}/postern {:?}", sandbox::postern()))
                .ok();
            let flags = format!(
                "--image {image} --zones a --binary postern --set POSTERN_FLOW_RETENTION=30d --set POSTERN_WEBHOOK_URL={} \
                 --set POSTERN_WEBHOOK_SECRET_FILE={}",
                hook.as_str().unwrap(),
                key.as_str().unwrap()
            );
            account
                .cli(&format!(
                    "edge up --operators 203.0.113.7 {flags} --wait 0s --yes"
                ))
                .ok();

            let [hub, gateway] = [&lab.hub_host, &lab.gateway_host].map(|host| {
                let mut vm = Vm::debian(&format!("{}-vm", host.name), host.address);
                fs::write(
                    vm.seed("meta-data"),
                    format!("instance-id: {}\n", account.instance_id(host)),
                )
                .unwrap();
                let user_data = account.user_data(&format!("postern-{}", host.name));
                vm.attach_volume(
                    user_data
                        .lines()
                        .find(|line| line.starts_with("vol-"))
                        .unwrap(),
                );
                let aws = account.moto.variables().join(" ");
                host.unplug();
                vm.start(&format!(
                    "#!/bin/bash\nexport {aws}\nsystemctl set-environment {aws}\n{user_data}"
                ));
                vm
            });
            for vm in [&hub, &gateway] {
                vm.sh("systemctl start seed.service").ok();
            }
            let is_ready = |vm: &Vm| {
                vm.sh("curl --silent --fail 127.0.0.1:9464/readyz")
                    .succeeded()
                    .then_some(())
            };
            within(PATIENCE, "the hub has published its secrets", || {
                hub.sh("systemctl is-active postern")
                    .succeeded()
                    .then_some(())
            });
            within(PATIENCE, "the hub is ready", || is_ready(&hub));
            let has_joined = || {
                gateway
                    .sh("test -e /var/lib/postern/data/gateway.id && ip link show postern-gw0")
                    .succeeded()
            };
            within(PATIENCE, "the gateway has joined", || {
                has_joined().then_some(())
            });

            let process = "/proc/$(systemctl show postern --property MainPID --value)";
            let environment = hub.sh(&format!("tr '\\0' '\\n' <{process}/environ")).ok();
            assert_has(&environment, "POSTERN_FLOW_RETENTION=30d\n");
            assert_has(
                &environment,
                "POSTERN_WEBHOOK_URL=https://hooks.example.com/a?b=c\n",
            );
            assert_has(
                &hub.sh(&format!("cat {process}/status")).ok(),
                "CapBnd:\t0000000000000000",
            );
            assert_has(&hub.sh("findmnt /var/lib/postern").ok(), "ext4");
        },
    );
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn the_boot_harness_passes_the_labs_own_guest() {
    lab_test(&[&vm::PROGRAMS[..], &registry::PROGRAMS].concat(), |lab| {
        let boot = Boot {
            image: program(vm::GUEST),
            talos: None,
            kubernetes: None,
            images: None,
        };
        boot.run(lab);
    });
}

#[test]
fn talosctl_accepts_the_config_that_the_boot_harness_gives_a_talos_image() {
    lab_test(&["talosctl"], |lab| {
        let [talos, kubernetes] = ["v1.12.6", "v1.34.3"].map(|version| Some(version.into()));
        write(
            "cluster.yaml",
            Boot {
                image: "nocloud-amd64.raw.zst".into(),
                talos,
                kubernetes,
                images: None,
            }
            .cluster_file(),
        );
        lab.cli("validate -f cluster.yaml").ok();
    });
}
