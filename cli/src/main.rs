//! `postern`: the operator's commands, and the servers.

mod commands;
mod examples;
mod failure;
mod files;
mod hub;
#[cfg(feature = "server")]
mod logs;
mod output;
#[cfg(feature = "server")]
mod probes;
#[cfg(feature = "server")]
mod servers;
mod talosctl;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use postern_proto::v1::Api;

use crate::commands::{
    access, apply, audit, backups, clusters, console, egress, flows, gateways, health, hubs, image, infra, local,
    nodes, tokens, users,
};
use crate::failure::Outcome;

/// Runs Talos Kubernetes clusters in networks with no route out.
#[derive(Parser)]
#[command(name = "postern", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Operator options")]
struct Global {
    /// How to reach the hub: its admin.yaml [default: ~/.config/postern/config.yaml]
    #[arg(long, global = true, env = "POSTERN_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The form of the result
    #[arg(id = "format", short = 'o', long, global = true, value_enum, default_value_t)]
    output: output::Format,
    /// Do not ask before a destructive command
    #[arg(short, long, global = true)]
    yes: bool,
    #[arg(skip)]
    hub_config: std::cell::OnceCell<hub::Config>,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "server")]
    #[command(flatten)]
    Server(Box<servers::Command>),
    /// Make or change a cluster from its file, and show what changes
    Apply(apply::Apply),
    /// Check a cluster file, with no hub
    Validate(local::Validate),
    /// Print a pool's or a node's machine config, with stand-in values for what only a hub knows
    Render(local::Render),
    /// List, show and delete clusters
    #[command(subcommand)]
    Clusters(clusters::Command),
    /// Show whether a cluster's nodes, etcd and Kubernetes are well, and what is in the way
    Health(health::Command),
    /// Print a kubeconfig that reaches a cluster through the hub, as you
    Kubeconfig(access::File),
    /// Print a talosconfig that does the same
    Talosconfig(access::File),
    /// Run a command, or a shell, in which kubectl and talosctl reach a cluster
    Connect(access::Connect),
    /// Back up and restore a cluster's etcd, or the hub's own state
    #[command(subcommand)]
    Backups(backups::Command),
    /// Put a stopped hub's secrets under a new key
    #[cfg(feature = "server")]
    RotateKey(commands::store::RotateKey),
    /// Move a stopped hub's store to PostgreSQL, so that several hubs can share it
    #[cfg(feature = "server")]
    MoveStore(commands::store::MoveStore),
    /// List the hubs, and remove one
    #[command(subcommand)]
    Hubs(hubs::Command),
    /// Open the console in a browser, signed in as you
    Console(console::Command),
    /// Show who changed what, and who was given a secret
    Audit(audit::Command),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Make, list and revoke users
    #[command(subcommand)]
    Users(users::Command),
    /// See nodes, and decide which join and which leave
    #[command(subcommand)]
    Nodes(nodes::Command),
    /// Make and revoke join tokens
    #[command(subcommand)]
    Tokens(tokens::Command),
    /// Print what a pool's machines boot with
    UserData(tokens::UserData),
    /// Add stock WireGuard clients to a host pool
    #[command(subcommand)]
    Peers(nodes::Peers),
    /// List, drain and remove gateways
    #[command(subcommand)]
    Gateways(gateways::Command),
    /// Show what left, and what was denied
    Flows(flows::Flows),
    /// Explain, suggest and bend egress rules
    #[command(subcommand)]
    Egress(egress::Command),
    /// Make a cluster's network and groups in AWS, with OpenTofu on the hub
    #[command(subcommand)]
    Infra(infra::Command),
    /// Build Talos images that hold the agent
    #[command(subcommand)]
    Image(image::Command),
    /// Make the first hub and gateway, on AWS
    #[cfg(feature = "aws")]
    #[command(subcommand)]
    Edge(commands::edge::Command),
}

fn main() -> ExitCode {
    let Cli { command, global } =
        Cli::from_arg_matches(&examples::add(Cli::command()).get_matches()).unwrap_or_else(|error| error.exit());
    #[cfg(feature = "server")]
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    #[cfg(not(feature = "server"))]
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let outcome =
        runtime.enable_all().build().map_err(Into::into).and_then(|runtime| runtime.block_on(run(command, &global)));
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}

async fn run(command: Command, global: &Global) -> Outcome {
    match command {
        #[cfg(feature = "server")]
        Command::Server(server) => server.run().await,
        Command::Apply(command) => command.run(global).await,
        Command::Validate(command) => command.run(global),
        Command::Render(command) => command.run(),
        Command::Clusters(command) => command.run(global).await,
        Command::Health(command) => command.run(global).await,
        Command::Kubeconfig(command) => command.run(global, Api::Kubernetes).await,
        Command::Talosconfig(command) => command.run(global, Api::Talos).await,
        Command::Connect(command) => command.run(global).await,
        Command::Backups(command) => command.run(global).await,
        #[cfg(feature = "server")]
        Command::RotateKey(command) => command.run().await,
        #[cfg(feature = "server")]
        Command::MoveStore(command) => command.run().await,
        Command::Hubs(command) => command.run(global).await,
        Command::Console(command) => command.run(global).await,
        Command::Audit(command) => command.run(global).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "postern", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
        Command::Users(command) => command.run(global).await,
        Command::Nodes(command) => command.run(global).await,
        Command::Tokens(command) => command.run(global).await,
        Command::UserData(command) => command.run(global).await,
        Command::Peers(command) => command.run(global).await,
        Command::Gateways(command) => command.run(global).await,
        Command::Flows(command) => command.run(global).await,
        Command::Egress(command) => command.run(global).await,
        Command::Infra(command) => command.run(global).await,
        Command::Image(command) => command.run(global).await,
        #[cfg(feature = "aws")]
        Command::Edge(command) => command.run(global).await,
    }
}

#[cfg(test)]
#[test]
fn the_commands_and_flags_do_not_clash() {
    Cli::command().debug_assert();
}
