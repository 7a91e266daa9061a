//! `kubeconfig`, `talosconfig` and `connect`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use postern_proto::ANY_CONTROL_PLANE;
use postern_proto::v1::{Access, Api, GetAccessRequest};
use postern_talos::yaml;
use serde_json::{Value, json};

use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{make_private, note};

#[derive(Args)]
pub struct ClientConfig {
    /// The name of the cluster
    cluster: String,
}

#[derive(Args)]
pub struct Connect {
    /// The name of the cluster
    cluster: String,
    /// The command to run, with its arguments [default: your shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl ClientConfig {
    pub async fn run(self, global: &Global, api: Api) -> Outcome {
        make_private()?;
        let file = client_file(global, &self.cluster, api, true).await?;
        global.show(&file, || yaml::emit(&[file.clone().into()]))
    }
}

impl Connect {
    pub async fn run(self, global: &Global) -> Outcome {
        let shell = || vec![std::env::var_os("SHELL").unwrap_or("sh".into())];
        let words = if self.command.is_empty() {
            shell()
        } else {
            self.command.clone()
        };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);

        // Each temporary file is readable only by its owner, and is deleted when it is dropped.
        let mut files = Vec::new();
        for (api, variable) in [(Api::Kubernetes, "KUBECONFIG"), (Api::Talos, "TALOSCONFIG")] {
            let content = client_file(
                global,
                &self.cluster,
                api,
                !words[0].to_string_lossy().ends_with("kubectl"),
            )
            .await?;
            let file = tempfile::Builder::new()
                .prefix("postern-")
                .tempfile()
                .context("cannot make a temporary file")?;
            std::fs::write(&file, yaml::emit(&[content.into()]))?;
            command.env(variable, file.path());
            files.push(file);
        }
        if self.command.is_empty() {
            note(&format!(
                "In this shell kubectl and talosctl reach cluster {}. `exit` leaves it.",
                self.cluster
            ));
        }
        let mut child = tokio::process::Command::from(command)
            .kill_on_drop(true)
            .spawn();
        let child = child
            .as_mut()
            .map_err(|cause| Failure::Failed(format!("cannot run {:?}: {cause}", words[0])))?;
        let mut termination_signal = std::pin::pin!(termination_signal());
        let status = loop {
            tokio::select! {
                status = child.wait() => break status?.code(),
                // The terminal sends Ctrl-C to the child too, and the child decides whether to exit.
                _ = tokio::signal::ctrl_c() => {}
                Ok(()) = &mut termination_signal => break None,
            }
        };
        match status {
            Some(0) => Ok(()),
            other => Err(Failure::Status(
                other.and_then(|code| code.try_into().ok()).unwrap_or(1),
            )),
        }
    }
}

#[cfg(unix)]
async fn termination_signal() -> std::io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut hang_up) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::hangup())?,
    );
    tokio::select! { _ = terminate.recv() => Ok(()), _ = hang_up.recv() => Ok(()) }
}

#[cfg(not(unix))]
async fn termination_signal() -> std::io::Result<()> {
    std::future::pending().await
}

/// A kubeconfig or a talosconfig. It uses the hub address from the CLI's config, which is known to work from here.
async fn client_file(
    global: &Global,
    cluster: &str,
    api: Api,
    warn_if_untrusted: bool,
) -> Outcome<Value> {
    let request = GetAccessRequest {
        cluster: cluster.into(),
        api: api.into(),
    };
    let Access {
        user,
        token,
        ca,
        server_names,
    } = global.hub().await?.get_access(request).await?.into_inner();
    let (hub, ca) = (
        global.hub_config()?.address().to_owned(),
        BASE64_STANDARD.encode(ca),
    );
    if api == Api::Kubernetes {
        let name = format!("{user}@{cluster}");
        // The token says which cluster. The path is for kubectl, which keeps one cache for each URL.
        let server = json!({"server": format!("https://{hub}/clusters/{cluster}"), "tls-server-name": server_names.first(), "certificate-authority-data": ca});
        return Ok(json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": cluster, "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": cluster, "user": name}}],
            "current-context": name,
        }));
    }
    let host = hub
        .rsplit_once(':')
        .map_or("", |(host, _)| host.trim_matches(['[', ']']));
    if warn_if_untrusted
        && !server_names
            .iter()
            .any(|name| name.eq_ignore_ascii_case(host))
    {
        note(&format!(
            "warning: talosctl will not trust the hub as {host}; start the hub with --operator-advertise {host}"
        ));
    }
    let auth = json!({"basic": {"username": user, "password": token}});
    let context = json!({"endpoints": [hub], "nodes": [ANY_CONTROL_PLANE], "ca": ca, "auth": auth});
    Ok(json!({"context": cluster, "contexts": {cluster: context}}))
}
