//! Keeps the inputs, code, outputs and state of `tusk run` apart when their directories are nested.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use tusk_proto::pfs::Commit;

use crate::{
    Error, Result,
    ignore_rules::{ContentKind, IgnorePatterns, IgnoreRules},
    mirror::{KnownDirectories, LedgerStore, NestedSource, Pull, ReservedDirectory},
    resolve_path::resolve_path,
    walk::Walk,
};

#[derive(Clone, Copy, PartialEq)]
pub enum DirectoryRole {
    Input,
    Code,
    Output,
    /// The state directory, or a local store.
    State,
}

impl DirectoryRole {
    fn is_read_only(self) -> bool {
        matches!(self, Self::Input | Self::Code)
    }
}

struct RunDirectory {
    role: DirectoryRole,
    given_path: PathBuf,
    canonical_path: PathBuf,
}

impl fmt::Display for DirectoryRole {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Input => "an input directory",
            Self::Code => "a code directory",
            Self::Output => "an output directory",
            Self::State => "Tusk's state",
        })
    }
}

pub struct RunDirectories {
    directories: Vec<RunDirectory>,
    patterns: IgnorePatterns,
    /// Whether output directories may hold files that Tusk did not write at the output's paths.
    overwrite: bool,
    ledgers: LedgerStore,
    earlier_inputs: Arc<KnownDirectories>,
    earlier_outputs: Arc<KnownDirectories>,
}

impl RunDirectories {
    /// Fails if the directories cannot be used together, whatever the outputs' files are.
    pub fn new(
        state_directory: &Path,
        other_directories: Vec<(DirectoryRole, &Path)>,
        patterns: IgnorePatterns,
        overwrite: bool,
    ) -> Result<Self> {
        let mut directories = Vec::new();
        for (role, path) in
            [(DirectoryRole::State, state_directory)].into_iter().chain(other_directories)
        {
            let canonical_path = resolve_path(path)?;
            directories.push(RunDirectory { role, given_path: path.into(), canonical_path });
        }
        let ledgers = LedgerStore::new(&directories[0].canonical_path);
        let run_directories = Self {
            directories,
            patterns,
            overwrite,
            earlier_inputs: ledgers.list_inputs().into(),
            earlier_outputs: ledgers.list_outputs().into(),
            ledgers,
        };
        run_directories.check_no_shared_directory()?;
        run_directories.check_outputs()?;
        Ok(run_directories)
    }

    fn check_no_shared_directory(&self) -> Result<()> {
        for (index, directory) in self.directories.iter().enumerate() {
            for other in &self.directories[..index] {
                let may_be_shared = (directory.role.is_read_only() && other.role.is_read_only())
                    || (directory.role == DirectoryRole::State
                        && other.role == DirectoryRole::State);
                if directory.canonical_path == other.canonical_path && !may_be_shared {
                    return Err(Error::Invalid(format!(
                        "{} is used as {} and as {}; give each --out, and --dir, a folder of its own",
                        directory.given_path.display(),
                        other.role,
                        directory.role
                    )));
                }
            }
        }
        Ok(())
    }

    fn check_outputs(&self) -> Result<()> {
        for output in self.directories.iter().filter(|output| output.role == DirectoryRole::Output)
        {
            let path = &output.canonical_path;
            if self.is_inside(path, DirectoryRole::State) {
                return Err(Error::Invalid(format!(
                    "the output directory {} is inside Tusk's state; choose another",
                    output.given_path.display()
                )));
            }
            if !self.overwrite
                && self.earlier_inputs.contains(path)
                && !self.earlier_outputs.contains(path)
            {
                return Err(Error::Invalid(format!(
                    "{} has the input files of an earlier run; choose another output directory, or \
                     add --overwrite",
                    output.given_path.display()
                )));
            }
        }
        Ok(())
    }

    fn is_inside(&self, canonical_path: &Path, role: DirectoryRole) -> bool {
        self.list_paths(&[role]).iter().any(|parent| canonical_path.starts_with(parent))
    }

    fn list_paths(&self, roles: &[DirectoryRole]) -> Vec<PathBuf> {
        let directories =
            self.directories.iter().filter(|directory| roles.contains(&directory.role));
        directories.map(|directory| directory.canonical_path.clone()).collect()
    }

    pub fn get_ledger_directory(&self) -> &Path {
        &self.ledgers.directory
    }

    /// Records where the project is, so that its directories are known after it is moved or copied.
    pub fn save_location(&self) -> Result<()> {
        self.ledgers.save_location()
    }

    /// Lists an input's files, without the code, the state, or the outputs of any run.
    pub fn walk_input(&self, input: &Path) -> Result<Walk> {
        let earlier_outputs = self.earlier_outputs.clone();
        let code_paths = self.list_paths(&[DirectoryRole::Code]);
        Ok(Walk::new(input, IgnoreRules::new(ContentKind::Data, &self.patterns))?
            .leaving_out(&self.list_paths(&[DirectoryRole::Output, DirectoryRole::State]))
            .exclude_directories(move |path| {
                code_paths.iter().any(|code| code == path) || earlier_outputs.contains(path)
            }))
    }

    /// Lists code files, without the state, or the inputs and outputs of this or an earlier run.
    pub fn walk_code(&self, code: &Path) -> Result<Walk> {
        let other_roles = [DirectoryRole::Input, DirectoryRole::Output, DirectoryRole::State];
        self.walk_code_without(code, &other_roles)
    }

    fn walk_code_without(&self, code: &Path, excluded_roles: &[DirectoryRole]) -> Result<Walk> {
        let earlier_inputs = self.earlier_inputs.clone();
        let earlier_outputs = self.earlier_outputs.clone();
        Ok(Walk::new(code, IgnoreRules::new(ContentKind::Code, &self.patterns))?
            .leaving_out(&self.list_paths(excluded_roles))
            .exclude_directories(move |path| {
                earlier_inputs.contains(path) || earlier_outputs.contains(path)
            }))
    }

    /// Returns a file that would be code if `output`, which no run has written to, were not an
    /// output directory.
    pub fn find_excluded_code_file(&self, output: &Path) -> Result<Option<PathBuf>> {
        let canonical_output = resolve_path(output)?;
        for code in self.list_paths(&[DirectoryRole::Code]) {
            let Ok(prefix) = canonical_output.strip_prefix(&code) else { continue };
            if !output.exists() || self.earlier_outputs.contains(&canonical_output) {
                break;
            }
            let walk =
                self.walk_code_without(&code, &[DirectoryRole::Input, DirectoryRole::State])?;
            // The upload reports the errors that concern the code.
            for file in walk.flatten() {
                // A placeholder such as `.gitkeep` is not code.
                if let Ok(path) = Path::new(&file.relative).strip_prefix(prefix)
                    && !path.to_string_lossy().starts_with('.')
                {
                    return Ok(Some(output.join(path)));
                }
            }
        }
        Ok(None)
    }

    /// Describes writing `commit` to `output`, which is one of the output directories.
    pub fn build_pull<'a>(
        &'a self,
        commit: Commit,
        is_new_commit: bool,
        output: &'a Path,
    ) -> Result<Pull<'a>> {
        let canonical_output = resolve_path(output)?;
        let mut reserved_directories = Vec::new();
        for directory in &self.directories {
            if let Ok(relative_path) = directory.canonical_path.strip_prefix(&canonical_output)
                && directory.canonical_path != canonical_output
            {
                let description = directory.role.to_string();
                reserved_directories
                    .push(ReservedDirectory { relative_path: relative_path.into(), description });
            }
        }

        let mut nested_source = None;
        if output.exists() && self.is_inside(&canonical_output, DirectoryRole::Input) {
            let walk = self.walk_input(output)?;
            nested_source = Some(NestedSource { role: DirectoryRole::Input, walk });
        } else if self.find_excluded_code_file(output)?.is_some() {
            let walk = self.walk_code(output)?;
            nested_source = Some(NestedSource { role: DirectoryRole::Code, walk });
        }
        Ok(Pull {
            commit,
            is_new_commit,
            directory: output,
            ledgers: &self.ledgers,
            reserved_directories,
            nested_source,
            overwrite: self.overwrite,
        })
    }
}
