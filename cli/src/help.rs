//! Lists the commands in groups in `postern --help`. clap by itself can only print one flat list.

use clap::Command;

/// Each heading with its commands, in the order in which they are printed.
const GROUPS: [(&str, &[&str]); 7] = [
    (
        "Clusters",
        &[
            "apply", "validate", "render", "clusters", "secrets", "health", "backups",
        ],
    ),
    ("Nodes", &["nodes", "tokens", "user-data", "peers"]),
    ("Outbound traffic", &["egress", "flows", "gateways"]),
    (
        "Users and access",
        &[
            "login",
            "logout",
            "whoami",
            "kubeconfig",
            "talosconfig",
            "connect",
            "console",
            "users",
            "roles",
            "audit",
        ],
    ),
    (
        "Infrastructure and images",
        &["doctor", "edge", "infra", "image"],
    ),
    (
        "Hub and gateway servers",
        &[
            "serve",
            "hub",
            "gateway",
            "hubs",
            "rotate-key",
            "move-store",
        ],
    ),
    ("Shell", &["completions"]),
];

/// Replaces the flat list of commands with [`GROUPS`]. A command that this build lacks is left out.
pub fn group_commands(program: Command) -> Command {
    let header = program.get_styles().get_header();
    let literal = program.get_styles().get_literal();
    let width = program
        .get_subcommands()
        .map(|command| command.get_name().len())
        .max()
        .unwrap_or(0);

    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (heading, names) in GROUPS {
        template += &format!("\n{header}{heading}:{header:#}\n");
        for command in names
            .iter()
            .filter_map(|name| program.find_subcommand(name))
        {
            let name = command.get_name();
            let about = command.get_about().cloned().unwrap_or_default();
            template += &format!("  {literal}{name:width$}{literal:#}  {about}\n");
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}\n\n");
    template += "Run `postern COMMAND --help` to see a command's options and examples.";
    program.help_template(template)
}

#[cfg(all(test, feature = "server"))]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::Cli;

    #[test]
    fn every_command_is_in_exactly_one_group() {
        let program = Cli::command();
        let mut commands: Vec<&str> = program.get_subcommands().map(Command::get_name).collect();
        let mut grouped: Vec<&str> = GROUPS
            .iter()
            .flat_map(|(_, names)| *names)
            .copied()
            .collect();
        commands.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, commands);
    }

    #[test]
    fn every_command_and_argument_has_help() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let name = command.get_name();
            assert!(command.get_about().is_some(), "{name} has no help");
            for argument in command.get_arguments() {
                assert!(
                    argument.get_help().is_some(),
                    "{} of {name} has no help",
                    argument.get_id()
                );
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
