//! Validates a cluster's patched configs with talosctl, which knows every field of Talos. Postern knows only some.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::Context;
use postern_cluster::{Cluster, NamedNode, Pool, SecretValues};
use postern_talos::{Secrets, Version};
use secrecy::ExposeSecret;

use crate::failure::{Failure, Outcome};

/// Returns why the patches could not be checked, if talosctl is missing or too old. A config without patches needs no
/// check.
pub fn validate(cluster: &Cluster) -> Outcome<Option<String>> {
    let Some(talos) = &cluster.talos else {
        return Ok(None);
    };
    let is_patched = |(pool, node): &(&Pool, Option<&NamedNode>)| {
        talos.patches.len() + pool.patches.len() + node.map_or(0, |node| node.patches.len()) > 0
    };
    let machines: Vec<_> = cluster.machines().filter(is_patched).collect();
    if machines.is_empty() {
        return Ok(None);
    }
    let Some(version) = version() else {
        return Ok(Some(format!(
            "the patches cannot be checked, since talosctl is not on PATH; install {}",
            talos.version
        )));
    };
    // The secrets are made for this check alone, so that no real key is handed to another program.
    let secrets = Secrets::generate().map_err(anyhow::Error::from)?;
    for (pool, node) in machines {
        let config = cluster
            .trial_config(pool, node, &secrets, &SecretValues::stand_in(cluster))
            .map_err(Failure::Invalid)?;
        let mode = if pool.group.is_some() {
            "cloud"
        } else {
            "metal"
        };
        match validation_error(config.expose_secret(), mode).context("cannot run talosctl")? {
            None => {}
            Some(why) if version.minor < talos.version.minor => {
                return Ok(Some(format!(
                    "the patches cannot be checked, since talosctl {version} is older than the cluster's Talos; it says of {}: {why}",
                    pool.title(node)
                )));
            }
            Some(why) => {
                return Err(Failure::Invalid(format!(
                    "talosctl refuses the patched config of {}: {why}",
                    pool.title(node)
                )));
            }
        }
    }
    Ok(None)
}

fn version() -> Option<Version> {
    let output = Command::new("talosctl")
        .args(["version", "--client", "--short"])
        .output()
        .ok()?;
    String::from_utf8_lossy(&output.stdout)
        .split_whitespace()
        .find_map(|word| word.parse().ok())
}

fn validation_error(config: &str, mode: &str) -> std::io::Result<Option<String>> {
    let mut talosctl = Command::new("talosctl");
    talosctl.args(["validate", "--mode", mode, "--config", "/dev/stdin"]);
    let mut child = talosctl
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut input = child.stdin.take();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || {
            input
                .as_mut()
                .map(|input| input.write_all(config.as_bytes()))
        });
        child.wait_with_output()
    })?;
    let words = String::from_utf8_lossy(&output.stderr)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    Ok((!output.status.success()).then_some(words))
}
