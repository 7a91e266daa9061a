//! `./dev boot`: boots a disk image in the lab, and checks that it joins, turns healthy, and comes back after a reboot.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::registry::{self, Registry};
use super::{PATIENCE, Vm};
use crate::{GATEWAY, HUB, Lab, within};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 20, 8, 50);
const POOL: &str = "--cluster boot --pool booted";

#[derive(clap::Args)]
pub struct Boot {
    /// A nocloud or a metal disk image
    pub image: PathBuf,
    /// The version of Talos in it. Without this, the image is the lab's own guest, and gets the package
    #[arg(long, requires_all = ["kubernetes", "images"])]
    pub talos: Option<String>,
    #[arg(long)]
    pub kubernetes: Option<String>,
    /// An OCI layout with the images that Talos pulls, each under its repository and tag
    #[arg(long)]
    pub images: Option<PathBuf>,
}

impl Boot {
    /// One control plane that pulls all from the lab's registry, or one plain host.
    pub fn cluster_file(&self) -> String {
        let egress = format!("egress: {{allow: [{}]}}", registry::RULE);
        let (Some(talos), Some(kubernetes)) = (&self.talos, &self.kubernetes) else {
            return format!(
                "name: boot\npools: [{{name: booted, role: host, approval: auto}}]\n{egress}\n"
            );
        };
        let mirror = format!(
            "{{endpoints: ['http://{}'], skipFallback: true}}",
            registry::NAME
        );
        // The lab has no time server.
        format!(
            "name: boot\ntalos: {talos}\nkubernetes: {kubernetes}\nendpoint: https://{ADDRESS}:6443\n\
             network: {{nodes: [10.20.0.0/16]}}\npools: [{{name: booted, role: controlplane, approval: auto}}]\n\
             patches: [{{machine: {{time: {{disabled: true}}, registries: {{mirrors: {{'*': {mirror}}}}}}}}}]\n{egress}\n"
        )
    }

    /// Panics at the first check that fails.
    pub fn run(&self, lab: &mut Lab) {
        let began = Instant::now();
        let passed = |check: &str| println!("{:>5} s  ok  {check}", began.elapsed().as_secs());
        let registry = Registry::start(lab);
        if let Some(layout) = &self.images {
            for name in names_in(layout) {
                registry.push(&format!("oci:{}:{name}", layout.display()), &name);
            }
        }
        // So that whatever goes past the tunnel gets an answer, and goes on.
        lab.let_the_router_out();
        lab.start(&self.cluster_file());
        let mut vm = self.start_machine(lab);

        let node = || lab.list("nodes list").pop();
        within(PATIENCE, "it has enrolled", node);
        passed("join");
        if self.talos.is_some() {
            within(PATIENCE, "it has its config", || {
                node().filter(|it| it["state"] == "configured")
            });
            passed("config");
        }
        for boot in ["", " after a reboot"] {
            if !boot.is_empty() {
                vm.reboot();
            }
            within(PATIENCE, "its tunnel is up", || {
                node().filter(|it| it["tunnel_up"] == true)
            });
            lab.cli("health boot --wait 40m").ok();
            passed(&format!("health{boot}"));
            self.check_egress(lab, &vm);
            passed(&format!("egress{boot}"));
        }
    }

    fn start_machine(&self, lab: &Lab) -> Vm {
        let user_data = lab
            .cli(&format!("user-data {POOL} --token {}", lab.token(POOL)))
            .ok();
        let mut vm = Vm::new("booted", ADDRESS, &self.image);
        if self.talos.is_none() {
            vm.seed_package();
        }
        if self
            .image
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"metal"))
        {
            fs::write(vm.seed("config.yaml"), user_data).unwrap();
            vm.start_with_label("metal-iso");
        } else {
            vm.start(&user_data);
        }
        vm
    }

    /// The machine has reached the registry through the gateway, and has sent nothing by another way.
    fn check_egress(&self, lab: &Lab, vm: &Vm) {
        if self.talos.is_none() {
            vm.sh(&format!(
                "curl --silent --show-error --fail http://{}/v2/",
                registry::NAME
            ))
            .ok();
        }
        let is_a_pull =
            |flow: &serde_json::Value| flow["verdict"] == "allowed" && flow["port"] == 5000;
        within(PATIENCE, "the log has its pull", || {
            lab.list("flows").into_iter().find(is_a_pull)
        });
        // Talos asks for a name and for the time before any extension starts.
        let early = if self.talos.is_some() {
            "or udp port 53 or udp port 123"
        } else {
            ""
        };
        let others = format!(
            "not ((host {HUB} and tcp port 7443) or (host {GATEWAY} and udp port 51820) {early})"
        );
        assert_ne!(vm.sent("udp port 51820"), "", "the capture is unreadable");
        assert_eq!(vm.sent(&others), "");
    }
}

fn names_in(layout: &Path) -> Vec<String> {
    let index: serde_json::Value = fs::read_to_string(layout.join("index.json"))
        .unwrap()
        .parse()
        .unwrap();
    let name = |it: &serde_json::Value| {
        Some(
            it["annotations"]["org.opencontainers.image.ref.name"]
                .as_str()?
                .to_owned(),
        )
    };
    index["manifests"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(name)
        .collect()
}
