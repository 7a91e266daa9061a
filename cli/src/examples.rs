//! Ends each command's help with the lines of `examples.txt` that use it.

use clap::Command;

const EXAMPLES: &str = include_str!("examples.txt");
const MAX_EXAMPLES: usize = 4;

pub fn add(program: Command) -> Command {
    add_under("", program)
}

fn add_under(parents: &str, command: Command) -> Command {
    let words = format!("{parents}{} ", command.get_name());
    let own = EXAMPLES
        .lines()
        .filter(|line| format!("{line} ").starts_with(&words))
        .take(MAX_EXAMPLES);
    let help = own.fold("Examples:".to_owned(), |help, line| {
        format!("{help}\n  {line}")
    });
    command
        .after_help(help)
        .mut_subcommands(|command| add_under(&words, command))
}

#[cfg(all(test, feature = "server"))]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::Cli;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        let (mut commands, mut problems) = (vec![add(Cli::command())], Vec::new());
        while let Some(command) = commands.pop() {
            if !command
                .get_after_help()
                .unwrap()
                .to_string()
                .contains("postern")
            {
                problems.push(format!("{} has none", command.get_name()));
            }
            commands.extend(command.get_subcommands().cloned());
        }
        let pin = format!("sha256:{}", "0".repeat(64));
        for line in EXAMPLES.lines() {
            let words = line
                .split(['<', '>'])
                .next()
                .unwrap()
                .split_whitespace()
                .map(|word| if word == "PIN" { &pin } else { word });
            problems.extend(
                Cli::try_parse_from(words)
                    .err()
                    .map(|error| format!("{line}: {error}")),
            );
        }
        assert!(problems.is_empty(), "{}", problems.join("\n"));
    }
}
