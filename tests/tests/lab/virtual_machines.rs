//! Debian's kernel with real systemd, containerd, kubelet, kube-proxy, CNI plugins and CoreDNS, under QEMU.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use postern_lab::aws::moto::Moto;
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

fn push_images(lab: &Lab) -> Registry {
    let (registry, busybox) = (Registry::start(lab), program("busybox"));
    registry.build("busybox", &[(&busybox, "/bin/busybox")], &["/bin/busybox"]);
    registry.build(
        "pause",
        &[(&busybox, "/bin/busybox")],
        &["/bin/busybox", "sleep", "infinity"],
    );
    write("Corefile", ". {\n log\n forward . /etc/resolv.conf\n}\n");
    let files = [
        (&*program("coredns"), "/coredns"),
        (&*Path::new(DIR).join("Corefile"), "/Corefile"),
    ];
    registry.build("coredns", &files, &["/coredns"]);
    registry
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
    vm
}

/// Runs a script in a new pod, whose image is pulled afresh, and returns what it printed.
fn in_a_pod(lab: &Lab, name: &str, script: &str) -> String {
    let container = json!({"name": "it", "image": format!("{}/busybox", registry::NAME), "args": ["sh", "-c", script]});
    let spec = json!({"nodeName": "guest", "restartPolicy": "Never", "containers": [container]});
    write(
        "pod.json",
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
            .to_string(),
    );
    kubectl(lab, "create -f pod.json").ok();
    kubectl(lab, &format!("wait pod/{name} --for jsonpath={{.status.containerStatuses[0].state.terminated}} --timeout 9m")).ok();
    kubectl(lab, &format!("logs {name}")).ok()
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
    let printed = in_a_pod(lab, &format!("client{boot}"), &script);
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
    let programs = ["busybox", "coredns", "kubelet", "kube-proxy"];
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
                    "  - {name: vms, role: host, approval: auto}\negress:",
                )
                .replace(
                    "network:\n",
                    "network:\n  direct: [10.244.0.0/16, 10.96.0.0/12]\n",
                );
            start_real(
                lab,
                &format!(
                    "{file}    - {}\n    - {{host: files.example.com, ports: [80]}}\n",
                    registry::RULE
                ),
            );
            lab.let_the_router_out();
            let _registry = push_images(lab);
            let control = control_planes(lab, 1).remove(0);
            let mut vm = {
                wait_for_health(lab, "prod", &["API up on 1 of 1", "kubernetes  ok"]);
                control.start_controller_manager();
                boot_node(lab, &control)
            };
            kubectl(lab, &format!("create -f {GUEST_FILES}/pods.yaml")).ok();

            check_pods(lab, 1);
            let over_tls = format!(
                "curl -sS --cacert /etc/lab-ca.pem https://files.example.com/bytes/{} | sha256sum",
                1 << 20
            );
            assert_has(&vm.sh(&over_tls).ok(), &internet::digest(1 << 20));
            vm.reboot();
            check_pods(lab, 2);

            assert_eq!(
                vm.sh("systemctl show postern-agent --property NRestarts")
                    .ok(),
                "NRestarts=0\n"
            );
            let tunnel = format!("host {GATEWAY} and udp port 51820");
            assert!(vm.sent(&tunnel).lines().count() > 1000);
            let control = control.host.address;
            let others = format!(
                "not (({tunnel}) or (host {HUB} and tcp port 7443) or host {control} or tcp src port 30080)"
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
            let image = account.image();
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
