//! Finds the programs and files that a transform names: in `cmd`, in `stdin`, and in the shell
//! scripts that those name.
//!
//! Every word is tried as a program on `PATH` and as a file, so wrappers such as `env`, `timeout`
//! and `xargs` need no rules of their own.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use itertools::Itertools;
use tusk_pfs::{
    Result,
    blobs::Source,
    content,
    tree::{self, Item, Tree},
};
use tusk_proto::pps::Transform;

use super::{
    python_modules, python_packages,
    scan::{FileKind, FileStat, Scan},
    shell::{self, SimpleCommand},
};

/// How deep quoted commands and scripts may nest.
const MAX_DEPTH: usize = 16;
const MAX_SHEBANG_BYTES: u64 = 256;
const MAX_CODE_SCRIPT_BYTES: u64 = 1 << 20;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ksh", "zsh", "source", "."];
const SCRIPT_EXTENSIONS: [&str; 14] =
    ["py", "sh", "bash", "r", "jl", "js", "mjs", "ts", "rb", "pl", "lua", "awk", "sql", "jar"];
/// Words that may come before the name of a command.
const KEYWORDS: [&str; 10] =
    ["if", "then", "elif", "else", "while", "until", "do", "!", "{", "exec"];
/// Commands that write all the files that they name, or only the last.
const WRITES_ALL: [&str; 5] = ["tee", "touch", "truncate", "rm", "mv"];
const WRITES_LAST: [&str; 2] = ["cp", "ln"];
/// Commands that check for the files that they name, without reading them.
const TEST_COMMANDS: [&str; 3] = ["test", "[", "[["];
const SCRIPT_DIRECTORY_IDIOMS: [&str; 4] =
    [r#"$(dirname "$0")"#, "$(dirname $0)", "${0%/*}", r#"$(dirname "${BASH_SOURCE[0]}")"#];
/// A worker provides these itself, and an upgrade of Tusk changes no result.
const OWN_PROGRAMS: [&str; 2] = ["tusk", "pachctl"];
/// Data below these directories is private to a worker, or is the state of the running system.
const VOLATILE_DIRECTORIES: [&str; 6] = ["/pfs", "/tmp", "/dev", "/proc", "/sys", "/run"];
/// The scripts of the operating system are hashed, but what they name is not followed.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/bin", "/sbin", "/usr/bin", "/usr/sbin"];

pub struct CommandScanner<'a, 's> {
    scan: &'a mut Scan<'s>,
    variables: BTreeMap<String, String>,
    /// A directory of the host if it is absolute, and otherwise one of `code`.
    working_directory: PathBuf,
    code: Tree,
    source: &'a dyn Source,
    /// The files found so far, each with its component's name and its kind.
    named_files: BTreeMap<PathBuf, (String, FileKind)>,
    written_paths: BTreeSet<PathBuf>,
    /// The operands of `test`. One that is also written and read is created if missing, like a default.
    tested_paths: BTreeSet<PathBuf>,
}

fn get_file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn get_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn is_python(word: &str) -> bool {
    python_packages::is_interpreter(Path::new(word))
}

fn is_below_any(path: &Path, directories: &[&str]) -> bool {
    directories.iter().any(|directory| path.starts_with(directory))
}

/// Returns the words of the `#!` line at the start of `text`, if there is one.
fn parse_shebang(text: &str) -> Vec<String> {
    let line = text.strip_prefix("#!").and_then(|rest| rest.lines().next());
    line.unwrap_or_default().split_whitespace().map(String::from).collect()
}

fn is_shell_script(path: &Path, shebang: &[String]) -> bool {
    ["sh", "bash"].contains(&get_extension(path).as_str())
        || shebang.iter().any(|word| SHELLS.contains(&get_file_name(word)))
}

/// Replaces the usual ways in which the shell script `text`, at `path`, refers to its own directory.
fn expand_script_directory(mut text: String, path: &Path) -> String {
    let directory = Path::new(".").join(path.parent().unwrap_or(path));
    for idiom in SCRIPT_DIRECTORY_IDIOMS {
        text = text.replace(idiom, &directory.to_string_lossy());
    }
    text
}

impl<'a, 's> CommandScanner<'a, 's> {
    /// `variables` are those that the code inherits, and `source` holds the files of `code`.
    pub fn new(
        scan: &'a mut Scan<'s>,
        variables: &BTreeMap<String, String>,
        code: Tree,
        source: &'a dyn Source,
    ) -> Self {
        Self {
            scan,
            variables: variables.clone(),
            working_directory: PathBuf::new(),
            code,
            source,
            named_files: BTreeMap::new(),
            written_paths: BTreeSet::new(),
            tested_paths: BTreeSet::new(),
        }
    }

    pub fn scan_transform(mut self, transform: &Transform) -> Result<()> {
        for (name, value) in &transform.env {
            self.set_variable(name, value);
        }
        self.working_directory = transform.working_dir.clone().into();

        self.scan_active_python()?;
        self.scan_python_path();
        self.scan_variable_files(transform)?;
        let command = SimpleCommand { words: transform.cmd.clone(), output_paths: Vec::new() };
        self.scan_command(&command, 0)?;
        let stdin = transform.stdin.join("\n");
        self.scan_text(&stdin, 0)?;
        self.scan_python_argument(&stdin);
        if !stdin.is_empty() && transform.cmd.iter().any(|word| is_python(word)) {
            self.scan.python_imports.add_entry_point(&stdin);
        }

        if !self.scan.python_source_roots.is_empty() {
            self.scan_code_imports()?;
            python_modules::add_source_roots(self.scan);
        }
        for (path, (name, kind)) in self.named_files {
            if !self.written_paths.contains(&path) || self.tested_paths.contains(&path) {
                self.scan.add_file(name, &path, kind);
            }
        }
        for path in self.written_paths.difference(&self.tested_paths) {
            if path.is_absolute() && !is_below_any(path, &VOLATILE_DIRECTORIES) {
                self.scan.add_output_path(path);
            }
        }
        Ok(())
    }

    /// Adds the files whose absolute paths are values of `transform.env`.
    fn scan_variable_files(&mut self, transform: &Transform) -> Result<()> {
        for name in transform.env.keys() {
            let path = PathBuf::from(&self.variables[name]);
            if path.is_absolute() {
                self.scan_host_file(format!("file {}", path.display()), &path, false, 0)?;
            }
        }
        Ok(())
    }

    /// Adds the directories in the current value of `PYTHONPATH`.
    fn scan_python_path(&mut self) {
        for directory in self.list_search_path("PYTHONPATH") {
            python_packages::add_search_directory(self.scan, &directory);
        }
    }

    /// Collects the imports of all Python files in `transform.code`, any of which may be run.
    fn scan_code_imports(&mut self) -> Result<()> {
        for entry in tree::files(self.source, "/", Item::Directory(self.code)) {
            let (path, file) = entry?;
            if path.ends_with(".py") {
                let bytes = content::read_all(self.source, file.content)?;
                self.scan.python_imports.add_entry_point(&String::from_utf8_lossy(&bytes));
            }
        }
        Ok(())
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        let value = shell::expand_variables(value, &self.variables);
        self.variables.insert(name.into(), value);
    }

    /// Returns the absolute directories in the variable `name`, which is a list like `PATH`.
    fn list_search_path(&self, name: &str) -> Vec<PathBuf> {
        let value = self.variables.get(name).map_or("", String::as_str);
        // These idioms add a separator only if the variable was set before.
        let value = value
            .replace(&format!("${{{name}:+${name}:}}"), "")
            .replace(&format!("${{{name}:+:${name}}}"), "");
        let directories = value.split(':').filter(|directory| !directory.is_empty());
        let directories = directories.map(|directory| self.resolve_path(directory));
        directories.filter(|directory| directory.is_absolute()).collect()
    }

    fn resolve_path(&self, word: &str) -> PathBuf {
        let path = self.working_directory.join(shell::expand_variables(word, &self.variables));
        path.components().filter(|part| *part != std::path::Component::CurDir).collect()
    }

    /// An activated virtual environment counts even if no word names Python, since any program may run it.
    fn scan_active_python(&mut self) -> Result<()> {
        let Some(interpreter) = self.find_program("python") else { return Ok(()) };
        if python_packages::is_in_virtual_environment(self.scan, &interpreter) {
            self.scan_host_file("program python".into(), &interpreter, false, 0)?;
        }
        Ok(())
    }

    fn find_program(&mut self, name: &str) -> Option<PathBuf> {
        for directory in self.list_search_path("PATH") {
            // A new program shows in its directory's metadata, so a missing one is not observed itself.
            self.scan.observe_path(&directory);
            let path = directory.join(name);
            if path.is_symlink() || path.exists() {
                let stat = self.scan.observe_file(&path);
                if stat.is_some_and(|stat| stat.is_executable()) {
                    return Some(path);
                }
            }
        }
        None
    }

    fn scan_text(&mut self, text: &str, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Ok(());
        }
        let outer_directory = self.working_directory.clone();
        for command in shell::parse_commands(text) {
            self.scan_command(&command, depth + 1)?;
        }
        self.working_directory = outer_directory;
        Ok(())
    }

    fn scan_command(&mut self, command: &SimpleCommand, depth: usize) -> Result<()> {
        for word in &command.output_paths {
            self.written_paths.insert(self.resolve_path(word));
        }
        let words = command.words.iter().skip_while(|word| KEYWORDS.contains(&word.as_str()));
        let words = words.map(String::as_str).collect_vec();
        let mut operands = &words[..];
        let mut targets: &[&str] = &[];
        match words[..] {
            ["cd", directory] => {
                self.working_directory = self.resolve_path(directory);
                return Ok(());
            }
            ["mkdir", ..] => return Ok(()),
            [name, ref arguments @ ..] if TEST_COMMANDS.contains(&name) => {
                for argument in arguments {
                    self.tested_paths.insert(self.resolve_path(argument));
                }
                return Ok(());
            }
            [name, ..] if WRITES_ALL.contains(&name) => (operands, targets) = words.split_at(1),
            [name, _, ..] if WRITES_LAST.contains(&name) => {
                (operands, targets) = words.split_at(words.len() - 1);
            }
            _ => {}
        }
        for target in targets {
            self.written_paths.insert(self.resolve_path(target));
            if target.contains(['(', '`']) {
                self.scan_text(target, depth)?;
            }
        }

        let mut is_shell_argument = false;
        let mut previous_word = "";
        for &word in operands {
            self.scan.python_imports.add_command_word(word);
            if is_python(previous_word) && ["-m", "-c"].contains(&word) {
                // The next word is the module or the code.
                self.scan.python_imports.add_entry_point("");
            }
            if ["-m", "-c"].contains(&previous_word) {
                self.scan_python_argument(word);
            }
            self.scan_word(word, is_shell_argument, depth)?;
            if !word.starts_with('-') {
                is_shell_argument = SHELLS.contains(&get_file_name(word));
            }
            previous_word = word;
        }
        Ok(())
    }

    /// `python -m MODULE`, `python -c CODE` and code on stdin import from the working directory.
    fn scan_python_argument(&mut self, word: &str) {
        if self.working_directory.is_absolute() {
            let code = format!("import {word}\n{word}");
            python_modules::add_imports(self.scan, &self.working_directory, &code);
        }
    }

    fn scan_word(&mut self, word: &str, is_shell_argument: bool, depth: usize) -> Result<()> {
        // The word may be a command line of its own, as after `sh -c`.
        let is_compound =
            word.contains(|next: char| next.is_whitespace() || ";|(<>`".contains(next));
        if is_compound {
            self.scan_text(word, depth)?;
        }

        let mut value = word;
        if let Some((name, assigned)) = word.split_once('=') {
            if shell::is_identifier(name) && !is_compound {
                self.set_variable(name, assigned);
                if name == "PYTHONPATH" {
                    self.scan_python_path();
                }
            }
            if shell::is_identifier(name) || name.starts_with('-') {
                value = assigned;
            }
        }
        let value = shell::expand_variables(value, &self.variables);
        let is_unresolved = value.is_empty() || value.contains(['$', '\n']);
        if is_unresolved || OWN_PROGRAMS.contains(&get_file_name(&value)) {
            return Ok(());
        }

        if !value.contains('/')
            && let Some(program) = self.find_program(&value)
        {
            self.scan_host_file(format!("program {value}"), &program, false, depth)?;
        }
        let path = self.resolve_path(&value);
        if path.is_absolute() {
            self.scan_host_file(format!("file {}", path.display()), &path, is_shell_argument, depth)
        } else {
            self.scan_code_file(&path, is_shell_argument, depth)
        }
    }

    /// The code digest covers a file of `transform.code`, but not the programs that it runs.
    fn scan_code_file(&mut self, path: &Path, is_shell_argument: bool, depth: usize) -> Result<()> {
        if self.code.is_empty() || !self.scan.mark_visited("code", path) {
            return Ok(());
        }
        let file = tree::file(self.source, self.code, &path.to_string_lossy())?;
        let Some(file) = file.filter(|file| file.content.size <= MAX_CODE_SCRIPT_BYTES) else {
            return Ok(());
        };
        let bytes = content::read_all(self.source, file.content)?;
        let text = String::from_utf8_lossy(&bytes);

        let shebang = parse_shebang(&text);
        self.scan_shebang(&shebang, depth)?;
        if is_shell_argument || is_shell_script(path, &shebang) {
            self.scan_text(&expand_script_directory(text.into_owned(), path), depth)?;
        } else {
            // A Python script need not have the extension `.py`.
            self.scan.python_imports.add_source(&text);
        }
        Ok(())
    }

    fn scan_shebang(&mut self, shebang: &[String], depth: usize) -> Result<()> {
        self.scan_text(&shebang.join(" "), depth)
    }

    fn scan_host_file(
        &mut self,
        name: String,
        path: &Path,
        is_shell_argument: bool,
        depth: usize,
    ) -> Result<()> {
        let extension = get_extension(path);
        let is_script = is_shell_argument || SCRIPT_EXTENSIONS.contains(&extension.as_str());
        let is_volatile = is_below_any(path, &VOLATILE_DIRECTORIES);
        let is_executable_file =
            FileStat::read(path).is_some_and(|stat| stat.is_file() && stat.is_executable());
        if !is_script && !is_executable_file {
            // It is observed only at the end, when the files that the command writes are known.
            if !is_volatile && !path.is_dir() {
                self.named_files.entry(path.into()).or_insert((name, FileKind::Data));
            }
            return Ok(());
        }
        if let Some(targets) = python_packages::resolve_pyenv_shim(self.scan, path) {
            for target in targets {
                self.scan_host_file(name.clone(), &target, false, depth)?;
            }
            return Ok(());
        }
        if self.named_files.insert(path.into(), (name, FileKind::Program)).is_some() {
            return Ok(());
        }
        self.scan_program(path, is_shell_argument, depth)
    }

    /// Adds what the program at `path` needs: its interpreter, and what a script runs or imports.
    fn scan_program(&mut self, path: &Path, is_shell_argument: bool, depth: usize) -> Result<()> {
        if python_packages::is_interpreter(path) {
            let home = self.variables.get("HOME").map(PathBuf::from);
            python_packages::add_installation(self.scan, path, home.as_deref());
            self.scan_python_path();
            return Ok(());
        }
        if path.ends_with("bin/activate") {
            let directory = path.parent().unwrap_or(path);
            self.set_variable("PATH", &format!("{}:$PATH", directory.display()));
            return self.scan_active_python();
        }

        let shebang = parse_shebang(&self.scan.read_start(path, MAX_SHEBANG_BYTES));
        self.scan_shebang(&shebang, depth)?;
        if is_below_any(path, &SYSTEM_DIRECTORIES) {
            return Ok(());
        }
        let has_python_shebang = shebang.iter().any(|word| is_python(word));
        if get_extension(path) == "py" || has_python_shebang {
            python_modules::add_script_imports(self.scan, path);
        } else if is_shell_argument || is_shell_script(path, &shebang) {
            let text = self.scan.read_text(path);
            if !text.contains('\0') {
                self.scan_text(&expand_script_directory(text, path), depth)?;
            }
        }
        Ok(())
    }
}
