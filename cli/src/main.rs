//! `postern`: the operator's commands, and the servers.

mod browser;
mod commands;
mod examples;
mod failure;
mod files;
mod help;
mod hub;
#[cfg(feature = "server")]
mod logs;
mod output;
#[cfg(feature = "server")]
mod probes;
mod revision;
#[cfg(feature = "server")]
mod servers;
mod talosctl;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use postern_proto::v1::Api;

use crate::commands::{
    access, apply, audit, backups, clusters, console, doctor, egress, flows, gateways, health,
    hubs, image, infra, local, login, nodes, roles, secrets, tokens, users,
};
use crate::failure::Outcome;

/// Postern runs Talos Kubernetes clusters in networks that have no route to the internet.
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
    /// The file with the hub's address and your token, such as the hub's admin.yaml
    /// [default: ~/.config/postern/config.yaml]
    #[arg(long, global = true, env = "POSTERN_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The output format
    #[arg(
        id = "format",
        short = 'o',
        long,
        global = true,
        value_enum,
        default_value_t
    )]
    output: output::Format,
    /// Do not ask for confirmation before a destructive change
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
    /// Create or update a cluster from a cluster file, and show what changes
    Apply(apply::Apply),
    /// Check a cluster file for mistakes, without contacting a hub
    Validate(local::Validate),
    /// Check this machine, a cloud account and a cluster file for anything that would stop a cluster from being made
    Doctor(doctor::Doctor),
    /// Print a Talos machine config, with placeholders for the values that a hub fills in
    Render(local::Render),
    /// List, show and delete clusters, or get their files, history and secrets
    #[command(subcommand)]
    Clusters(clusters::Command),
    /// Set, list and delete the secrets that a cluster file names, such as passwords
    #[command(subcommand)]
    Secrets(secrets::Command),
    /// Check the health of a cluster's nodes, etcd and Kubernetes, and list any problems
    Health(health::Command),
    /// Print a kubeconfig with which kubectl reaches a cluster through the hub, as your user
    Kubeconfig(access::ClientConfig),
    /// Print a talosconfig with which talosctl reaches a cluster through the hub, as your user
    Talosconfig(access::ClientConfig),
    /// Run a command or a shell with kubectl and talosctl set up for a cluster
    Connect(access::Connect),
    /// Back up and restore a cluster's etcd, or the hub's own database
    #[command(subcommand)]
    Backups(backups::Command),
    /// Encrypt the secrets in a stopped hub's database with a new key
    #[cfg(feature = "server")]
    RotateKey(commands::store::RotateKey),
    /// Move a stopped hub's database from SQLite to PostgreSQL, which several hubs can share
    #[cfg(feature = "server")]
    MoveStore(commands::store::MoveStore),
    /// List the hubs that share a database, or remove one
    #[command(subcommand)]
    Hubs(hubs::Command),
    /// Open the web console in a browser, signed in as your user
    Console(console::Command),
    /// Show the audit log: who changed what, and who was given a secret
    Audit(audit::Command),
    /// Print a tab-completion script for your shell
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    /// Sign in through single sign-on, or as a CI job
    Login(login::Login),
    /// End the session that `login` began
    Logout,
    /// Show who you are to the hub, and your roles
    Whoami,
    /// Give roles to the groups and people of single sign-on, and to CI jobs
    #[command(subcommand)]
    Roles(roles::Command),
    /// Create, renew, list and revoke users
    #[command(subcommand)]
    Users(users::Command),
    /// List and inspect nodes, and approve, reject, replace or remove them
    #[command(subcommand)]
    Nodes(nodes::Command),
    /// Create, list and revoke the tokens with which nodes and gateways join
    #[command(subcommand)]
    Tokens(tokens::Command),
    /// Print the user-data (boot settings) that makes a machine join a pool
    UserData(tokens::UserData),
    /// Add a standard WireGuard client, which runs no Postern agent, to a host pool
    #[command(subcommand)]
    Peers(nodes::Peers),
    /// List, drain and remove gateways
    #[command(subcommand)]
    Gateways(gateways::Command),
    /// Show the log of outbound connections, both allowed and denied
    Flows(flows::Flows),
    /// Test a destination against the policy, suggest rules, or add a temporary rule
    #[command(subcommand)]
    Egress(egress::Command),
    /// Manage a cluster's cloud network and scaling groups, by running OpenTofu on the hub
    #[command(subcommand)]
    Infra(infra::Command),
    /// Build Talos images that include the Postern agent
    #[command(subcommand)]
    Image(image::Command),
    /// Create, upgrade or delete an edge: a cloud network that runs your hubs and gateways
    #[cfg(feature = "clouds")]
    #[command(subcommand)]
    Edge(commands::edge::Command),
}

fn main() -> ExitCode {
    let matches = help::group_commands(examples::add(Cli::command())).get_matches();
    let Cli { command, global } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    #[cfg(feature = "server")]
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    #[cfg(not(feature = "server"))]
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let outcome = runtime
        .enable_all()
        .build()
        .map_err(Into::into)
        .and_then(|runtime| runtime.block_on(run(command, &global)));
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}

async fn run(command: Command, global: &Global) -> Outcome {
    match command {
        #[cfg(feature = "server")]
        Command::Server(server) => server.run().await,
        Command::Apply(command) => command.run(global).await,
        Command::Validate(command) => command.run(global),
        Command::Doctor(command) => command.run(global).await,
        Command::Render(command) => command.run(),
        Command::Clusters(command) => command.run(global).await,
        Command::Secrets(command) => command.run(global).await,
        Command::Health(command) => command.run(global).await,
        Command::Kubeconfig(command) => command.run(global, Api::Kubernetes).await,
        Command::Talosconfig(command) => command.run(global, Api::Talos).await,
        Command::Connect(command) => command.run(global).await,
        Command::Backups(command) => command.run(global).await,
        #[cfg(feature = "server")]
        Command::RotateKey(command) => command.run(global).await,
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
        Command::Login(command) => command.run(global).await,
        Command::Logout => login::logout(global).await,
        Command::Whoami => login::whoami(global).await,
        Command::Roles(command) => command.run(global).await,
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
        #[cfg(feature = "clouds")]
        Command::Edge(command) => command.run(global).await,
    }
}

#[cfg(test)]
#[test]
fn the_commands_and_flags_do_not_clash() {
    Cli::command().debug_assert();
}
