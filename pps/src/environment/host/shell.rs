//! Splits shell text into words, as far as that is needed to find the files that it names.
//!
//! Any text is accepted, since an argument may as well be code in another language.

use std::{collections::BTreeMap, mem::take};

/// A simple command, with quotes removed and variables not yet expanded.
#[derive(Debug, Default, PartialEq)]
pub struct SimpleCommand {
    pub words: Vec<String>,
    /// The targets of `>` and `>>`.
    pub output_paths: Vec<String>,
}

#[derive(Default)]
struct Parser {
    commands: Vec<SimpleCommand>,
    command: SimpleCommand,
    word: String,
    is_output_path: bool,
}

impl Parser {
    fn end_word(&mut self) {
        if self.word.is_empty() {
            return;
        }
        if take(&mut self.is_output_path) {
            self.command.output_paths.push(take(&mut self.word));
        } else {
            self.command.words.push(take(&mut self.word));
        }
    }

    fn end_command(&mut self) {
        self.end_word();
        self.is_output_path = false;
        if self.command != SimpleCommand::default() {
            self.commands.push(take(&mut self.command));
        }
    }
}

pub fn parse_commands(text: &str) -> Vec<SimpleCommand> {
    let mut parser = Parser::default();
    let mut characters = text.chars();
    let mut open_quote = None;
    while let Some(character) = characters.next() {
        match (open_quote, character) {
            (Some(quote), _) if character == quote => open_quote = None,
            (None | Some('"'), '\\') => {
                parser.word.extend(characters.next().filter(|escaped| *escaped != '\n'));
            }
            (Some(_), _) => parser.word.push(character),
            (None, '\'' | '"') => open_quote = Some(character),
            (None, '#') if parser.word.is_empty() => {
                characters.find(|next| *next == '\n');
                parser.end_command();
            }
            (None, '\n' | ';' | '&' | '|' | '(' | ')' | '`') => parser.end_command(),
            (None, '>') => {
                parser.end_word();
                parser.is_output_path = true;
            }
            (None, '<' | ' ' | '\t' | '\r') => parser.end_word(),
            (None, _) => parser.word.push(character),
        }
    }
    parser.end_command();
    parser.commands
}

/// Returns whether `text` can be the name of a variable or of a Python module.
pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|first: char| first.is_alphabetic() || first == '_')
        && text.chars().all(|character| character.is_alphanumeric() || character == '_')
}

/// Replaces `~/`, `$NAME`, `${NAME}` and a spec's `$(NAME)` where `variables` has the name.
pub fn expand_variables(word: &str, variables: &BTreeMap<String, String>) -> String {
    let word = match word.strip_prefix("~/") {
        Some(relative_path) => format!("$HOME/{relative_path}"),
        None => word.to_owned(),
    };
    let mut parts = word.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = match part.strip_prefix(['{', '(']) {
            Some(inner) => inner.split_once(['}', ')']).unwrap_or_default(),
            None => {
                let end = part.find(|next: char| !next.is_alphanumeric() && next != '_');
                part.split_at(end.unwrap_or(part.len()))
            }
        };
        match variables.get(name) {
            // A script that doubles a variable in each line would otherwise exhaust the memory.
            Some(value) if expanded.len() < 1 << 16 => expanded.extend([value, rest]),
            _ => expanded.extend(["$", part]),
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_paths_are_separate_from_words() {
        let commands = parse_commands("a 'b c' <d >>\"e\" # f\nn=$(g h\\ i) 2>&1; j");
        let words: Vec<_> = commands.iter().map(|command| command.words.join(",")).collect();
        assert_eq!(words, ["a,b c,d", "n=$", "g,h i", "2", "1", "j"]);
        assert_eq!(commands[0].output_paths, ["e"]);
    }

    #[test]
    fn only_known_variables_are_expanded() {
        let variables = [("HOME".into(), "/h".into()), ("A".into(), "1".into())].into();
        assert_eq!(expand_variables("~/$A/${A}x/$(A)/$B/${A", &variables), "/h/1/1x/1/$B/${A");
    }
}
