//! Postern's story, told in a screen. Each line is printed only once it has been seen to be true.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use crate::aws::Launch;
use crate::console::Console;
use crate::denial::{Denial, Evidence, assert_denied};
use crate::talos::TalosNode;
use crate::{DIR, Lab, console_relay, eventually, internet, sandbox, wait_until};

pub const CLUSTER: &str = include_str!("../../examples/aws.yaml");
const KUBERNETES: [&str; 3] = ["etcd", "kube-apiserver", "kubectl"];
const DOWNLOAD: u64 = 256 << 20;

pub fn run(stay: bool) {
    sandbox::prepare_inside();
    let (mut lab, began) = (Lab::new(), Instant::now());
    let missing: Vec<&str> = KUBERNETES.into_iter().filter(|program| !sandbox::has_program(program)).collect();
    if missing.is_empty() {
        lab.real_control_planes();
        lab.start_balancer();
    }
    println!("Postern's real hub, gateway and agent, with stand-ins for AWS and Talos.");

    step("An instance in the cluster's network cannot reach the internet");
    let instance = lab.machine();
    let direct = format!("--insecure https://{}/", internet::FILES);
    say(&assert_denied(&instance, &direct, Denial::Unreachable, Evidence::Control(&lab.gateway_host, &direct)));

    step("The cluster file is applied and two groups scale up. The control plane waits for a person");
    lab.start(CLUSTER);
    let control = lab.scale_up("prod", "control", &Launch::group("prod-control"), 1).remove(0);
    let workers = lab.scale_up("prod", "workers", &Launch::group("prod-workers"), 2);
    workers.iter().for_each(|worker| drop(lab.wait_for_node(&worker.id, "configured")));
    control.wait_for_console("postern nodes approve");
    show(&lab, "nodes list");

    step("An operator approves it. Nodes pull their images, and the hub bootstraps the cluster");
    show(&lab, &format!("nodes approve {}", control.id));
    lab.wait_for_node(&control.id, "configured");
    workers.iter().chain([&control]).for_each(TalosNode::wait_until_healthy);
    say("3 of 3 nodes are configured and healthy");
    wait_until("etcd has started", || control.status().etcd_cluster_id.is_some());

    step("An allowed download goes through the gateway");
    let node = &workers[0].host;
    let speed = node.curl(&format!("-o big -w '%{{speed_download}}' https://files.example.com/bytes/{DOWNLOAD}")).ok();
    assert!(node.sh("sha256sum big; rm big").ok().starts_with(&internet::digest(DOWNLOAD)));
    let speed = speed.parse::<f64>().unwrap() * 8e-9;
    say(&format!(
        "https://files.example.com: {} MiB, SHA-256 intact, {speed:.1} Gbit/s in this debug build",
        DOWNLOAD >> 20
    ));

    step("Any other host is denied, and the log says so");
    say(&assert_denied(node, "https://other.example.net/", Denial::Lookup, Evidence::FlowRecord(&lab, "no-rule")));
    let flow = eventually("the denial is logged", || lab.list("flows --denied").pop());
    let [node, host, reason] = ["node", "host", "reason"].map(|field| flow[field].as_str().unwrap());
    say(&format!("{node} asked for {host}: {reason}"));

    if missing.is_empty() {
        step("Real kubectl reaches the real API server through the hub");
        lab.cli("health prod --wait 5m").ok();
        show(&lab, "connect prod -- kubectl get nodes");
    } else {
        step(&format!("With {} installed, the story would end with `kubectl get nodes`", missing.join(", ")));
    }
    println!("\nThat took {:.0} s.", began.elapsed().as_secs_f32());

    if stay {
        let console = Console::start(&lab, "console", &format!("--listen {}", console_relay::open_inside(&demo_dir())));
        write_entry_scripts(&workers[0], &console.link);
        loop {
            std::thread::park();
        }
    }
}

/// Keeps the id of the process that holds the lab's namespaces, which is not known inside them.
pub fn note_process(id: u32) {
    if std::env::args().any(|argument| argument == "--stay") {
        fs::create_dir_all(demo_dir()).unwrap();
        fs::write(demo_dir().join("pid"), id.to_string()).unwrap();
        console_relay::open_outside(&demo_dir());
    }
}

fn demo_dir() -> PathBuf {
    sandbox::profile_dir().with_file_name("demo")
}

/// Writes two scripts that enter the lab from another terminal.
fn write_entry_scripts(node: &TalosNode, link: &str) {
    let dir = demo_dir();
    let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let environment: Vec<String> =
        sandbox::environment().iter().map(|(name, value)| quote(&format!("{name}={value}"))).collect();
    let enter = format!(
        "#!/bin/sh\npid=$(cat {pid})\n\
         grep -qs postern-lab /proc/$pid/cmdline || {{ echo 'The lab is gone; run ./dev demo --stay.' >&2; exit 1; }}\n\
         [ /proc/$pid/ns/user -ef /proc/self/ns/user ] || user='--user --preserve-credentials'\n\
         exec nsenter --target $pid $user --mount --net --pid=/proc/$pid/ns/pid_for_children --wd=\"$PWD\" env -i {}",
        environment.join(" "),
        pid = quote(&dir.join("pid").display().to_string()),
    );
    let postern = quote(&sandbox::postern().display().to_string());
    sandbox::write_script(&dir.join("postern"), &format!("{enter} {postern} \"$@\"\n"));
    let shell = format!("{enter} PS1='{}# ' {DIR}/enter {} sh \"$@\"\n", node.id, node.host.name);
    sandbox::write_script(&dir.join("node"), &shell);

    let here = std::env::current_dir().unwrap();
    let dir = dir.strip_prefix(here).unwrap_or(&dir).display();
    println!(
        "\nThe lab stays up until Ctrl-C. This opens its console, once and within 10 minutes:\n\n  {link}\n\nIn another terminal:\n\n  \
         {dir}/postern nodes list\n  \
         {dir}/postern flows\n  \
         {dir}/postern egress allow --cluster prod other.example.net --for 10m\n  \
         {dir}/node      # a shell on {}; try: curl https://other.example.net",
        node.id
    );
}

fn step(title: &str) {
    println!("\n{title}");
}

fn say(text: &str) {
    text.lines().for_each(|line| println!("    {line}"));
}

fn show(lab: &Lab, arguments: &str) {
    say(&format!("$ postern {arguments}\n{}", lab.cli(arguments).ok()));
}
