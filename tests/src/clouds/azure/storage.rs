//! Azurite, Microsoft's own emulator of Blob Storage. It takes only bearer tokens, over TLS and under the accounts' real names.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use postern_os::hash::sha256_hex;

use super::{SUBSCRIPTION, token};
use crate::{DIR, Output, Process, internet, on_router, sandbox, wait_until};

const ADDRESS: &str = "10.10.0.3";

/// The name of Postern's storage account in a resource group.
pub fn account_in(resource_group: &str) -> String {
    format!(
        "postern{}",
        &sha256_hex(&format!(
            "/subscriptions/{SUBSCRIPTION}/resourceGroups/{resource_group}"
        ))[..16]
    )
}

pub(crate) fn start() -> Process {
    let accounts = [
        "acme".into(),
        account_in("prod"),
        account_in("postern-westeurope"),
    ];
    on_router(&format!(
        "ip address add {ADDRESS}/24 dev net10; mkdir {DIR}/azurite"
    ));
    for account in &accounts {
        sandbox::add_hosts(ADDRESS, &[&format!("{account}.blob.core.windows.net")]);
    }
    let (certificate, key) = internet::issue("*.blob.core.windows.net");
    fs::write(format!("{DIR}/azurite/cert.pem"), certificate).unwrap();
    fs::write(format!("{DIR}/azurite/key.pem"), key).unwrap();
    let flags = format!(
        "--blobHost {ADDRESS} --blobPort 443 --oauth basic --cert cert.pem --key key.pem --inMemoryPersistence --disableTelemetry \
         --skipApiVersionCheck"
    );
    let mut command = Command::new("azurite");
    command
        .args([
            "process.argv.splice(1, 0, 'azurite'); require('azurite/dist/src/blob/main.js')",
            "--",
        ])
        .args(flags.split(' '));
    command.env(
        "AZURITE_ACCOUNTS",
        accounts.map(|name| format!("{name}:ZmFrZQ==;")).concat(),
    );
    let process = Process::start(
        command.current_dir(format!("{DIR}/azurite")),
        format!("{DIR}/azurite/azurite.log").into(),
    );
    wait_until("Azurite listens", || {
        TcpStream::connect((ADDRESS, 443)).is_ok()
    });
    process
}

pub fn make_container(account: &str, name: &str) {
    call("PUT", account, &format!("{name}?restype=container"));
}

pub fn call(method: &str, account: &str, path: &str) -> String {
    let mut curl = Command::new("curl");
    curl.args([
        "--silent",
        "--show-error",
        "--fail-with-body",
        "--request",
        method,
    ]);
    curl.args([
        "--header",
        "x-ms-version: 2023-11-03",
        "--header",
        "content-length: 0",
    ]);
    curl.args([
        "--oauth2-bearer",
        &token("person", "https://storage.azure.com"),
    ]);
    Output::of(curl.arg(format!("https://{account}.blob.core.windows.net/{path}"))).ok()
}
