//! The examples at the end of each command's help.

use clap::Command;
use itertools::Itertools;

pub const EXAMPLES: &str = include_str!("examples.txt");

/// Without what is piped into the command.
pub fn own_part(line: &str) -> &str {
    &line[line.find("tusk ").unwrap_or_default()..]
}

/// `path` is the words that name the command.
pub fn with_examples(command: Command, path: &str) -> Command {
    let names =
        command.get_subcommands().map(|below| format!("{path} {}", below.get_name())).collect_vec();
    let is_for = |line: &str, path: &str| {
        own_part(line)
            .strip_prefix(path)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
    };
    let own = EXAMPLES
        .lines()
        .filter(|line| is_for(line, path) && !names.iter().any(|name| is_for(line, name)))
        .join("\n  ");
    let more = command.get_after_help().map(|more| format!("\n\n{more}")).unwrap_or_default();
    let command = if own.is_empty() {
        command
    } else {
        command.after_help(format!("Examples:\n  {own}{more}"))
    };
    command.mut_subcommands(|below| {
        let path = format!("{path} {}", below.get_name());
        with_examples(below, &path)
    })
}
