//! The stock WireGuard programs, as a peer to test against and to compare with.

use std::fs;

use crate::{Host, Process, wait_until};

/// A private key and its public key.
pub fn key_pair(host: &Host) -> (String, String) {
    let private = host.sh("wg genkey").ok().trim().to_owned();
    let public = host.sh(&format!("echo {private} | wg pubkey")).ok().trim().into();
    (private, public)
}

/// Starts wireguard-go on a device named after the host, from a file in `wg setconf`'s format.
pub fn start(host: &Host, config: &str, address: &str) -> Process {
    let device = &host.name;
    let mut command = host.command("wireguard-go");
    // Otherwise it stands aside where the kernel has WireGuard.
    let process = host.start("wireguard-go", command.args(["--foreground", device]).env("WG_PROCESS_FOREGROUND", "1"));
    fs::write(host.path("wg.conf"), config).unwrap();
    wait_until("wireguard-go is listening", || host.sh(&format!("wg setconf {device} wg.conf")).succeeded());
    host.sh(&format!("ip address add {address} dev {device}; ip link set {device} mtu 1420 up")).ok();
    process
}
