//! Postern's story, told in a screen. Each line is printed only once it has been seen to be true.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use crate::aws::Group;
use crate::console::Console;
use crate::denial::{Denial, Evidence, assert_denied};
use crate::talos::TalosNode;
use crate::{DIR, Lab, Output, console_relay, eventually, internet, sandbox, wait_until};

pub const CLUSTER: &str = include_str!("../../examples/aws.yaml");
const KUBERNETES: [&str; 3] = ["etcd", "kube-apiserver", "kubectl"];
const DOWNLOAD: u64 = 256 << 20;
/// Each control plane is a real etcd and a real API server.
const LARGEST_GROUP: usize = 7;
/// Two named pipes, between the script `cloud` and the lab.
const ORDERS: &str = "cloud.orders";
const ANSWERS: &str = "cloud.answers";

/// The Auto Scaling groups of the story's cluster.
pub struct Groups {
    pub control: Group,
    pub workers: Group,
}

pub fn run(stay: bool) {
    sandbox::prepare_inside();
    let mut lab = Lab::new();
    let groups = tell(&mut lab);
    if stay {
        let console = Console::start(
            &lab,
            "console",
            &format!("--listen {}", console_relay::open_inside(&demo_dir())),
        );
        write_entry_scripts(&groups.workers.nodes()[0], &console.link);
        loop {
            let order = fs::read_to_string(demo_dir().join(ORDERS)).unwrap();
            let answer = groups
                .obey(&order)
                .unwrap_or_else(|why| format!("error: {why}"));
            fs::write(demo_dir().join(ANSWERS), answer + "\n").unwrap();
        }
    }
}

pub fn tell(lab: &mut Lab) -> Groups {
    let began = Instant::now();
    let missing: Vec<&str> = KUBERNETES
        .into_iter()
        .filter(|program| !sandbox::has_program(program))
        .collect();
    if missing.is_empty() {
        lab.real_control_planes();
        lab.start_balancer();
    }
    println!("Postern's real hub, gateway and agent, with stand-ins for AWS and Talos.");

    step("An instance in the cluster's network cannot reach the internet");
    let instance = lab.machine();
    let direct = format!("--insecure https://{}/", internet::FILES);
    say(&assert_denied(
        &instance,
        &direct,
        Denial::Unreachable,
        Evidence::Control(&lab.gateway_host, &direct),
    ));

    step(
        "The cluster file is applied and two groups scale up. The control plane waits for a person",
    );
    lab.start(CLUSTER);
    let groups = Groups {
        control: lab.group("prod-control", 1, 1, false),
        workers: lab.group("prod-workers", 0, 2, false),
    };
    wait_until("they are launched", || {
        groups.control.nodes().len() + groups.workers.nodes().len() == 3
    });
    let (control, workers) = (groups.control.nodes().remove(0), groups.workers.nodes());
    workers
        .iter()
        .for_each(|worker| drop(lab.wait_for_node(&worker.id, "configured")));
    control.wait_for_console("postern nodes approve");
    let list = lab.cli("nodes list").ok();
    let cut: String = list.lines().map(|line| format!("{line:.85}\n")).collect();
    say(&format!("$ postern nodes list | cut -c-85\n{cut}"));

    step("An operator approves it. Nodes pull their images, and the hub bootstraps the cluster");
    show(lab, &format!("nodes approve {}", control.id));
    lab.wait_for_node(&control.id, "configured");
    workers
        .iter()
        .chain([&control])
        .for_each(|node| node.wait_until_healthy());
    say("3 of 3 nodes are configured and healthy");
    wait_until("etcd has started", || {
        control.status().etcd_cluster_id.is_some()
    });

    step("An allowed download goes through the gateway");
    let node = &workers[0].host;
    let speed = node
        .curl(&format!(
            "-o big -w '%{{speed_download}}' https://files.example.com/bytes/{DOWNLOAD}"
        ))
        .ok();
    assert!(
        node.sh("sha256sum big; rm big")
            .ok()
            .starts_with(&internet::digest(DOWNLOAD))
    );
    let speed = speed.parse::<f64>().unwrap() * 8e-9;
    say(&format!(
        "https://files.example.com: {} MiB, SHA-256 intact, {speed:.1} Gbit/s in this debug build",
        DOWNLOAD >> 20
    ));

    step("Any other host is denied, and the log says so");
    say(&assert_denied(
        node,
        "https://other.example.net/",
        Denial::Lookup,
        Evidence::FlowRecord(lab, "no-rule"),
    ));
    let flow = eventually("the denial is logged", || lab.list("flows --denied").pop());
    let [node, host, reason] =
        ["node", "host", "reason"].map(|field| flow[field].as_str().unwrap());
    say(&format!("{node} asked for {host}: {reason}"));

    if missing.is_empty() {
        step("Real kubectl reaches the real API server through the hub");
        lab.cli("health prod --wait 5m").ok();
        show(lab, "connect prod -- kubectl get nodes");
    } else {
        step(&format!(
            "With {} installed, the story would end with `kubectl get nodes`",
            missing.join(", ")
        ));
    }
    println!("\nThat took {:.0} s.", began.elapsed().as_secs_f32());

    groups
}

impl Groups {
    /// Does what someone would do in the cloud's own console, and says what that was.
    pub fn obey(&self, order: &str) -> Result<String, String> {
        match order.split_whitespace().collect::<Vec<_>>()[..] {
            ["scale", pool @ ("control" | "workers"), size] => {
                let size = size.parse().ok().filter(|size| *size <= LARGEST_GROUP);
                let size = size.ok_or(format!("a size is a number up to {LARGEST_GROUP}"))?;
                if pool == "control" {
                    &self.control
                } else {
                    &self.workers
                }
                .set_desired(size);
                Ok(format!("the group prod-{pool} now has the size {size}"))
            }
            ["kill", id] => {
                let has_it = |group: &&Group| group.nodes().iter().any(|node| node.id == id);
                [&self.control, &self.workers]
                    .into_iter()
                    .find(has_it)
                    .ok_or(format!("no instance {id:?} runs"))?
                    .kill(id);
                Ok(format!(
                    "{id} is terminated, and its group launches another"
                ))
            }
            _ => Err("say `scale control|workers SIZE` or `kill INSTANCE`".into()),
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

/// Writes the scripts that reach the lab from another terminal.
fn write_entry_scripts(node: &TalosNode, link: &str) {
    let dir = demo_dir();
    let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let environment: Vec<String> = sandbox::environment()
        .iter()
        .map(|(name, value)| quote(&format!("{name}={value}")))
        .collect();
    let [pid, orders, answers] =
        ["pid", ORDERS, ANSWERS].map(|name| quote(&dir.join(name).display().to_string()));
    let find_lab = format!(
        "#!/bin/sh\npid=$(cat {pid})\n\
         grep -qs postern-lab /proc/$pid/cmdline || {{ echo 'The lab is gone; run ./dev demo --stay.' >&2; exit 1; }}\n"
    );
    Output::of(Command::new("sh").args([
        "-c",
        &format!("rm -f {orders} {answers}; mkfifo {orders} {answers}"),
    ]))
    .ok();
    let ask = format!(
        "echo \"$*\" > {orders}\nanswer=$(cat {answers})\necho \"$answer\"\n[ \"${{answer%%:*}}\" != error ]\n"
    );
    sandbox::write_script(&dir.join("cloud"), &format!("{find_lab}{ask}"));
    let enter = format!(
        "{find_lab}[ /proc/$pid/ns/user -ef /proc/self/ns/user ] || user='--user --preserve-credentials'\n\
         exec nsenter --target $pid $user --mount --net --pid=/proc/$pid/ns/pid_for_children --wd=\"$PWD\" env -i {}",
        environment.join(" "),
    );
    let postern = quote(&sandbox::postern().display().to_string());
    sandbox::write_script(&dir.join("postern"), &format!("{enter} {postern} \"$@\"\n"));
    let shell = format!(
        "{enter} PS1='{}# ' {DIR}/enter {} sh \"$@\"\n",
        node.id, node.host.name
    );
    sandbox::write_script(&dir.join("node"), &shell);

    let here = std::env::current_dir().unwrap();
    let dir = dir.strip_prefix(here).unwrap_or(&dir).display();
    println!(
        "\nThe lab stays up until Ctrl-C. This opens its console, once and within 10 minutes:\n\n  {link}\n\nIn another terminal:\n\n  \
         {dir}/postern nodes list\n  \
         {dir}/postern flows\n  \
         {dir}/postern egress allow --cluster prod other.example.net --for 10m\n  \
         {dir}/node      # a shell on {}; try: curl https://other.example.net\n  \
         {dir}/cloud scale workers 4\n  \
         {dir}/cloud kill INSTANCE\n  \
         {dir}/postern nodes replace INSTANCE\n\n\
         To lose the cluster and get it back: `postern backups create prod`, kill the control plane,\n\
         `postern backups restore prod latest`, and approve the control plane that takes its place.",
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
    say(&format!(
        "$ postern {arguments}\n{}",
        lab.cli(arguments).ok()
    ));
}
