//! Two hubs and their PostgreSQL, each on a machine of its own, and the ways in which one fails.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use postern_lab::{HUB, Host, Lab, Process, eventually, postgres, sandbox, wait_until};

use crate::clusters::write;

pub const ADDRESSES: [Ipv4Addr; 2] = [HUB, Ipv4Addr::new(10, 10, 0, 13)];
pub const BOTH: &str = "10.10.0.10:7443,10.10.0.13:7443";
pub const URL: &str = "postgres://postern:hunter2@10.10.0.20/postgres?sslmode=disable";

pub struct Team {
    pub hosts: [Host; 2],
    pub hubs: [Option<Process>; 2],
    /// Is given each hub's command before it starts.
    pub change: Box<dyn Fn(&mut Command)>,
    database: (Host, Process),
}

impl Team {
    /// Starts the database, and no hub yet.
    pub fn new(lab: &Lab) -> Self {
        let host = postgres::machine("host all all all trust\n");
        write("secrets.key", "5a".repeat(32));
        let hosts = [
            lab.hub_host.clone(),
            Host::new("other", ADDRESSES[1]).plug_in(),
        ];
        Self {
            hosts,
            hubs: [None, None],
            change: Box::new(|_| {}),
            database: (host.clone(), postgres::start(&host, &[])),
        }
    }

    /// Starts both hubs and a gateway, and applies a cluster file. The first hub leads.
    pub fn start(lab: &mut Lab, cluster: &str) -> Self {
        let mut team = Self::new(lab);
        team.start_both(lab);
        lab.apply(cluster).ok();
        start_gateway(lab, BOTH);
        team
    }

    /// The CLI's usual config then names both, and `0.yaml` and `1.yaml` one each.
    pub fn start_both(&mut self, lab: &Lab) {
        self.start_hub(0);
        self.hub(0).wait_for_log("this hub leads");
        self.start_hub(1);
        let path = lab.hub_host.path("data/admin.yaml");
        let admin = fs::read_to_string(&path).unwrap();
        write("0.yaml", &admin);
        write(
            "1.yaml",
            admin.replace("10.10.0.10:8443", "10.10.0.13:8443"),
        );
        fs::write(
            path,
            admin.replace("10.10.0.10:8443", "10.10.0.10:8443, 10.10.0.13:8443"),
        )
        .unwrap();
        self.wait_until_whole(lab);
    }

    pub fn command(&self, hub: usize) -> Command {
        let mut command = self.hosts[hub].command("sh");
        command
            .args(["-c", "echo $$ > pid; exec \"$@\"", "sh"])
            .arg(sandbox::postern());
        command.args([
            "hub",
            "--data-dir",
            "data",
            "--advertise",
            &ADDRESSES[hub].to_string(),
        ]);
        command.args([
            "--operator-listen",
            "0.0.0.0:8443",
            "--secrets-key-file",
            "../secrets.key",
        ]);
        (self.change)(
            command
                .args(["--backup-to", "../backups"])
                .env("POSTERN_DATABASE_URL", URL),
        );
        command
    }

    pub fn start_hub(&mut self, hub: usize) {
        let process = self.hosts[hub].start("hub", &mut self.command(hub));
        self.hubs[hub]
            .insert(process)
            .wait_for_log("the hub is ready");
    }

    pub fn hub(&self, hub: usize) -> &Process {
        self.hubs[hub].as_ref().unwrap()
    }

    /// Sends a hub a signal, named as `kill` names it.
    pub fn signal(&self, hub: usize, signal: &str) {
        self.hosts[hub]
            .sh(&format!("kill -{signal} $(cat pid)"))
            .ok();
    }

    /// Restarts the database with no checkpoint, so that it must recover as after a crash.
    pub fn restart_database(&mut self) {
        let (host, process) = &mut self.database;
        host.sh("kill -QUIT $(head -n 1 data/postmaster.pid)").ok();
        process.finish();
        *process = postgres::start(host, &[]);
    }

    pub fn sql(&self, statement: &str) -> String {
        postgres::sql(URL, statement)
    }

    /// Silently drops all that `hub` sends to `address`, until it is mended.
    pub fn cut(&self, hub: usize, address: &str) {
        let chain =
            format!("chain out {{ type filter hook output priority 0; ip daddr {address} drop; }}");
        self.hosts[hub]
            .sh(&format!("nft 'table ip fault {{ {chain}; }}'"))
            .ok();
    }

    pub fn mend(&self, hub: usize) {
        self.hosts[hub].sh("nft delete table ip fault").ok();
    }

    /// Waits until each hub hears from the other. Returns the leader.
    pub fn wait_until_whole(&self, lab: &Lab) -> usize {
        eventually("both hubs run, and one leads", || {
            let view = |hub: usize| -> Option<usize> {
                let list = lab
                    .cli(&format!("--config {hub}.yaml hubs list -o json"))
                    .stdout;
                let hubs: Vec<serde_json::Value> = serde_json::from_str(&list).ok()?;
                let well = hubs
                    .iter()
                    .filter(|hub| hub["running"] == true && hub["problem"].is_null());
                hubs.iter()
                    .position(|hub| hub["leader"] == true)
                    .filter(|_| well.count() == 2)
            };
            view(0).filter(|leader| view(1) == Some(*leader))
        })
    }

    /// Waits until the other hub has evicted `hub`, and leads.
    pub fn wait_until_out(&self, lab: &Lab, hub: usize) {
        wait_until("the other hub is alone", || {
            let hubs = lab.list(&format!("--config {}.yaml hubs list", 1 - hub));
            hubs[hub]["running"] == false && hubs[1 - hub]["leader"] == true
        });
    }
}

pub fn start_gateway(lab: &mut Lab, hubs: &str) {
    let arguments = lab
        .gateway_arguments()
        .into_iter()
        .map(|it| it.replace("10.10.0.10:7443", hubs));
    lab.start_gateway_as(lab.gateway_host.command(sandbox::postern()).args(arguments));
}
