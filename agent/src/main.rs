//! `postern-agent`: enrols this machine, holds its tunnel, gives Talos its config, and relays for the hub.
//!
//! Its parts run side by side and share one [`state::State`]: `hub` writes what the hub wants, `network` applies that,
//! and `control` answers `status` and `down`.

mod cloud;
mod config;
mod control;
mod hub;
mod log;
mod network;
mod pods;
mod relay;
mod settings;
mod state;
mod way_out;

use std::process::ExitCode;

use postern_os::StateDir;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::network::Network;
use crate::settings::Settings;
use crate::state::State;

const USAGE: &str = "\
Joins this machine to its Postern cluster, and holds its tunnel.

Usage:
  postern-agent                    Run
  postern-agent status [-o json]   Say what the agent is doing, and why
  postern-agent down               Stop it, and undo all that it set up

Settings:
  POSTERN_HUB          IP:PORT, or several with commas
  POSTERN_HUB_PIN      sha256:...
  POSTERN_PLATFORM     `aws`, `gcp` or `azure`, to enrol as an instance there
  POSTERN_TOKEN        A join token, anywhere else
  POSTERN_CREDENTIAL   Written by the hub into a Talos machine config
  POSTERN_DIRECT       Ranges with commas: all else is closed until the hub admits the machine. `all` closes nothing
  POSTERN_NODES        Also written by the hub: which of those ranges hold nodes
  POSTERN_CRI_SOCKET   Where it asks which pod has an address. Default /run/containerd/containerd.sock
  POSTERN_STATE_DIR    Where its keys are. Default /run/postern; a plain host needs one that lasts
";

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os()
        .skip(1)
        .map(|text| text.to_string_lossy().into())
        .collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => match Settings::from_environment() {
            Ok(settings) => run(settings).await.map(|()| String::new()),
            Err(cause) => return fail(2, &cause),
        },
        ["status"] => control::status(false).await,
        ["status", "-o" | "--output", "json"] => control::status(true).await,
        ["down"] => control::down().await,
        ["-h" | "--help" | "help"] | [_, "-h" | "--help"] => Ok(USAGE.into()),
        ["-V" | "--version"] => Ok(format!("postern-agent {}\n", env!("CARGO_PKG_VERSION"))),
        _ => {
            return fail(
                2,
                &anyhow::anyhow!("unknown arguments {arguments:?}; see `postern-agent --help`"),
            );
        }
    };
    match outcome.and_then(|text| {
        Ok(std::io::Write::write_all(
            &mut std::io::stdout(),
            text.as_bytes(),
        )?)
    }) {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => fail(1, &cause),
    }
}

fn fail(code: u8, cause: &anyhow::Error) -> ExitCode {
    eprintln!("error: {cause:#}");
    code.into()
}

async fn run(settings: Settings) -> anyhow::Result<()> {
    // As a container's first process the agent is not stopped by a signal that it does not handle.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let dir = StateDir::open(&settings.state_dir)?;
    let log = log::Log::start(&dir);
    let state = watch::Sender::new(State::load(&dir, &settings)?);
    // The network starts first, so that the way out is closed before anyone is asked.
    let network = Network::start(&settings, &dir, &state).await?;
    let control = control::Server::bind(&dir)?;

    let asked_down = tokio::select! {
        // The device and the routes stay, so that connections outlive a restart and nothing leaks meanwhile.
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
        never = hub::stay_connected(&settings, &dir, &state, &log) => match never {},
        never = network.keep_up() => match never {},
        never = cloud::watch_for_notice(settings.cloud(), &state) => match never {},
        never = state::log_status(&state) => match never {},
        asked_down = control.serve(&state) => asked_down,
    };
    asked_down.answer(network::take_down(&dir)).await
}
