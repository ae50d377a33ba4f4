//! Decides which files below a local directory are uploaded.
//!
//! The first of these that matches a path decides: `--include`, `--exclude`, `.tuskignore` files,
//! `.gitignore` files (for code only), and the list of tool state. Git's global excludes and
//! `.git/info/exclude` are not read, so that the same working tree gives the same code everywhere.

use std::{fs, io::ErrorKind, path::Path};

use ignore::{
    Match,
    gitignore::{Gitignore, GitignoreBuilder, Glob},
};

use crate::{Error, Result, credential_paths::is_credential_name, tool_state::is_tool_state_name};

pub const TUSKIGNORE: &str = ".tuskignore";
const GITIGNORE: &str = ".gitignore";
const MAX_REPORTED_PATHS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum ContentKind {
    Code,
    /// Does not honour `.gitignore`, since data is what projects list there.
    Data,
}

/// The patterns of a command line, in gitignore syntax and relative to each uploaded directory.
#[derive(Clone)]
pub struct IgnorePatterns {
    include: Gitignore,
    exclude: Gitignore,
}

impl Default for IgnorePatterns {
    fn default() -> Self {
        Self { include: Gitignore::empty(), exclude: Gitignore::empty() }
    }
}

impl IgnorePatterns {
    pub fn new(include: &[String], exclude: &[String]) -> Result<Self> {
        let compile = |flag: &str, patterns: &[String]| {
            let lines = patterns.iter().map(|pattern| {
                // Shell completion writes `./name` for what gitignore syntax calls `/name`.
                let anchored = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/'));
                (format!("{flag} {pattern}"), anchored.unwrap_or(pattern))
            });
            compile_patterns(lines)
        };
        Ok(Self {
            include: compile("--include", include)?,
            exclude: compile("--exclude", exclude)?,
        })
    }
}

/// Compiles patterns, each of which comes with its location for error messages.
fn compile_patterns<'a>(lines: impl Iterator<Item = (String, &'a str)>) -> Result<Gitignore> {
    let mut builder = GitignoreBuilder::new(".");
    for (location, line) in lines {
        if !line.starts_with('#') && line.contains([char::REPLACEMENT_CHARACTER, '\0']) {
            return Err(Error::Invalid(format!("{location} is not UTF-8 text; save it as UTF-8")));
        }
        builder
            .add_line(None, line)
            .map_err(|error| Error::Invalid(format!("{location}: {error}")))?;
    }
    builder.build().map_err(|error| Error::Invalid(format!("invalid ignore pattern: {error}")))
}

/// Returns `None` if there is no file at `path`.
fn read_ignore_file(path: &Path) -> Result<Option<Gitignore>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.map_err(Error::reading(path))?,
    };
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    // Within a line a carriage return is literal, as in the common macOS pattern `Icon[\r]`.
    let line_ending = if text.contains('\n') { '\n' } else { '\r' };
    let lines = text.split(line_ending).enumerate().map(|(index, line)| {
        (format!("{}, line {}", path.display(), index + 1), line.trim_end_matches('\r'))
    });
    compile_patterns(lines).map(Some)
}

/// Returns whether `glob` matches every name in a directory, like `*`, `*/` and `data/**`.
fn is_catch_all(glob: &Glob) -> bool {
    let last_component = glob.original().trim_end_matches('/').rsplit(['/', '!']).next();
    matches!(last_component, Some("*" | "**"))
}

struct IgnoreFile {
    patterns: Gitignore,
    /// For a file above the root: the root's path from the file's directory, ending in `/`.
    root_prefix: String,
    /// For a file at or below the root: the length of its directory's path from the root.
    directory_length: usize,
}

/// Returns the match of the innermost of `files` that has a pattern for `path`.
fn find_match<'a>(files: &'a [IgnoreFile], path: &str, is_directory: bool) -> Match<&'a Glob> {
    for file in files.iter().rev() {
        let path = [&file.root_prefix, &path[file.directory_length..]].concat();
        let found = file.patterns.matched(path, is_directory);
        if !found.is_none() {
            return found;
        }
    }
    Match::None
}

#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    /// A pattern asks for the path, even if it is tool state.
    Included,
    Excluded,
    /// No rule matches the path. A directory can still be excluded because of its entries.
    Unmatched,
}

/// The rules in effect at one position of a depth-first walk.
pub struct IgnoreRules {
    kind: ContentKind,
    patterns: IgnorePatterns,
    /// Outermost first, as is `git_files`.
    tusk_files: Vec<IgnoreFile>,
    git_files: Vec<IgnoreFile>,
}

impl IgnoreRules {
    pub fn new(kind: ContentKind, patterns: &IgnorePatterns) -> Self {
        Self { kind, patterns: patterns.clone(), tusk_files: Vec::new(), git_files: Vec::new() }
    }

    /// Reads the ignore files of the directories above `root`, which is a canonical path, up to the
    /// root of its git repository. Outside a repository, only `.tuskignore` files are read.
    pub(crate) fn load_parent_files(&mut self, root: &Path) -> Result<()> {
        let repository_depth = root.ancestors().position(|parent| parent.join(".git").exists());
        let parents = root.ancestors().skip(1).take(repository_depth.unwrap_or(usize::MAX));
        let reads_gitignore = self.kind == ContentKind::Code && repository_depth.is_some();

        for parent in parents {
            if let Some(file) = read_parent_file(parent, TUSKIGNORE, root)? {
                self.tusk_files.insert(0, file);
            }
            if reads_gitignore && let Some(file) = read_parent_file(parent, GITIGNORE, root)? {
                self.git_files.insert(0, file);
            }
        }
        Ok(())
    }

    /// Reads the ignore files of `directory`, whose path from the root is `prefix`.
    pub(crate) fn enter_directory(
        &mut self,
        directory: &Path,
        prefix: &str,
        has_entry: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let read_file = |name| {
            if !has_entry(name) {
                return Ok(None);
            }
            let patterns = read_ignore_file(&directory.join(name))?;
            Ok::<_, Error>(patterns.map(|patterns| IgnoreFile {
                patterns,
                root_prefix: String::new(),
                directory_length: prefix.len(),
            }))
        };
        self.tusk_files.extend(read_file(TUSKIGNORE)?);
        if self.kind == ContentKind::Code {
            self.git_files.extend(read_file(GITIGNORE)?);
        }
        Ok(())
    }

    /// Drops the ignore files of the directory whose path from the root is `prefix`.
    pub(crate) fn leave_directory(&mut self, prefix: &str) {
        self.tusk_files.retain(|file| file.directory_length < prefix.len());
        self.git_files.retain(|file| file.directory_length < prefix.len());
    }

    /// Applies the rules to `relative_path`, which is from the root and ends in `/` for a directory.
    pub(crate) fn select(&self, relative_path: &str) -> Selection {
        let path = relative_path.trim_end_matches('/');
        let is_directory = path.len() < relative_path.len();
        if self.patterns.include.matched(path, is_directory).is_ignore() {
            return Selection::Included;
        }
        if self.patterns.exclude.matched(path, is_directory).is_ignore() {
            return Selection::Excluded;
        }

        let is_ignored = match find_match(&self.tusk_files, path, is_directory) {
            Match::Ignore(_) => true,
            // An allowlist has lines like `!*/`, which do not ask for `.git` or `.env`.
            Match::Whitelist(glob) if is_catch_all(glob) => false,
            Match::Whitelist(_) => return Selection::Included,
            Match::None => find_match(&self.git_files, path, is_directory).is_ignore(),
        };
        let mut names = path.rsplit('/');
        let name = names.next().unwrap_or(path);
        let is_credential = is_credential_name(names.next().unwrap_or_default(), name);
        if is_ignored || is_credential || name == TUSKIGNORE || is_tool_state_name(name) {
            Selection::Excluded
        } else {
            Selection::Unmatched
        }
    }

    /// Returns the outermost excluded part of an archive member's `path`, if there is one.
    pub fn find_excluded_prefix<'a>(&self, path: &'a str) -> Option<&'a str> {
        let directories = path.match_indices('/').map(|(index, _)| &path[..=index]);
        directories.chain([path]).find(|prefix| self.select(prefix) == Selection::Excluded)
    }
}

fn read_parent_file(parent: &Path, name: &str, root: &Path) -> Result<Option<IgnoreFile>> {
    let Some(patterns) = read_ignore_file(&parent.join(name))? else { return Ok(None) };
    let root_path = root.strip_prefix(parent).expect("parent is an ancestor of root");

    // The user has named the root, so a file that ignores everything, the root too, does not apply.
    if matches!(patterns.matched(root_path, true), Match::Ignore(glob) if is_catch_all(glob)) {
        return Ok(None);
    }
    let root_prefix = format!("{}/", root_path.display());
    Ok(Some(IgnoreFile { patterns, root_prefix, directory_length: 0 }))
}

/// What was excluded from an upload. An excluded directory counts once.
#[derive(Clone, Default)]
pub struct ExcludedPaths {
    /// The first few, in the order of the upload.
    pub examples: Vec<String>,
    pub count: usize,
    last_path: String,
}

impl ExcludedPaths {
    /// Records `path`, unless it repeats the previous call's or is a `.tuskignore` file.
    pub fn record(&mut self, path: &str) {
        if path == self.last_path || path.rsplit('/').next() == Some(TUSKIGNORE) {
            return;
        }
        path.clone_into(&mut self.last_path);
        self.count += 1;
        if self.examples.len() < MAX_REPORTED_PATHS {
            self.examples.push(path.into());
        }
    }
}
