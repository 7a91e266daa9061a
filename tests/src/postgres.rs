//! A real PostgreSQL server, on a machine of its own beside the hub.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use crate::{Host, Output, Process, sandbox};

pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 10, 0, 20);

/// `admits` is the text of its `pg_hba.conf`.
pub fn machine(admits: &str) -> Host {
    let host = Host::new("database", ADDRESS).plug_in();
    fs::write(host.path("hba.conf"), admits).unwrap();
    host
}

/// Starts PostgreSQL with its data and its socket in the machine's folder.
pub fn start(host: &Host, options: &[String]) -> Process {
    let mut command = host.command(concat!(env!("CARGO_MANIFEST_DIR"), "/programs/postgres-in"));
    command.arg(host.path("")).arg("--listen_addresses=*");
    command.arg(format!("--hba_file={}", host.path("hba.conf").display()));
    let process = host.start("postgres", command.args(options));
    process.wait_for_log("ready to accept connections");
    process
}

/// The rows, a line each. `database` is a URL, or whatever else psql takes for one.
pub fn sql(database: &str, statement: &str) -> String {
    let mut psql = Command::new(programs().unwrap().join("psql"));
    Output::of(psql.args([
        database,
        "--tuples-only",
        "--no-align",
        "--command",
        statement,
    ]))
    .ok()
}

/// The folder of the server and its clients. Only the server is on PATH.
pub fn programs() -> Option<PathBuf> {
    Some(
        sandbox::find_program("postgres")?
            .canonicalize()
            .ok()?
            .parent()?
            .into(),
    )
}
