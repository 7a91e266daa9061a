//! The stock WireGuard programs, as a peer to test against and to compare with.

use std::fs;

use crate::{Host, Process, wait_until};

/// A private key and its public key.
pub fn key_pair(host: &Host) -> (String, String) {
    let private = host.sh("wg genkey").ok().trim().to_owned();
    let public = host
        .sh(&format!("echo {private} | wg pubkey"))
        .ok()
        .trim()
        .into();
    (private, public)
}

/// Starts `program` on a device named after the host, from a file in `wg setconf`'s format. With none, the kernel serves.
pub fn start(program: Option<&str>, host: &Host, config: &str, address: &str) -> Option<Process> {
    let device = &host.name;
    let process = program.map(|program| {
        let mut command = host.command(program);
        command
            .arg("--foreground")
            .args((!program.ends_with("wireguard-go")).then_some("--disable-drop-privileges"));
        // Otherwise wireguard-go stands aside where the kernel has WireGuard.
        host.start(
            program,
            command.arg(device).env("WG_PROCESS_FOREGROUND", "1"),
        )
    });
    if program.is_none() {
        host.sh(&format!("ip link add {device} type wireguard"))
            .ok();
    }
    fs::write(host.path("wg.conf"), config).unwrap();
    wait_until("WireGuard is listening", || {
        host.sh(&format!("wg setconf {device} wg.conf")).succeeded()
    });
    host.sh(&format!(
        "ip address add {address} dev {device}; ip link set {device} mtu 1420 up"
    ))
    .ok();
    process
}

pub fn is_in_kernel(host: &Host) -> bool {
    host.sh("ip link add trial type wireguard; ip link delete trial")
        .succeeded()
}
