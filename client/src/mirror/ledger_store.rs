//! The ledgers of one state directory of `tusk run`.
//!
//! Each output ledger is also copied to the user's cache. An output directory is so recognized by
//! runs with another state directory, and after its own state directory was deleted.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use super::{
    ledger::{Ledger, hash_path},
    project_locations::ProjectLocations,
};
use crate::Result;

/// Returns the directory for the client's caches, which need not exist.
pub fn get_cache_directory() -> Result<PathBuf> {
    let cache = match std::env::var_os("XDG_CACHE_HOME").filter(|cache| !cache.is_empty()) {
        Some(cache) => PathBuf::from(cache),
        None => crate::config::home()?.join(".cache"),
    };
    Ok(cache.join("tusk"))
}

/// All paths that its methods take are canonical.
pub struct LedgerStore {
    pub directory: PathBuf,
    state_hash: String,
    locations: ProjectLocations,
    /// Holds files named `OUTPUT_HASH.STATE_HASH`. `None` if the user has no home directory.
    copy_directory: Option<PathBuf>,
}

impl LedgerStore {
    pub fn new(state_directory: &Path) -> Self {
        let directory = state_directory.join("ledgers");
        Self {
            locations: ProjectLocations::load(state_directory, &directory),
            directory,
            state_hash: hash_path(state_directory),
            copy_directory: get_cache_directory().ok().map(|cache| cache.join("outputs")),
        }
    }

    /// Records where the project is, so that its directories are known after it is moved or copied.
    pub fn save_location(&self) -> Result<()> {
        self.locations.save(&self.directory)
    }

    fn get_output_ledger_path(&self, output: &Path) -> PathBuf {
        self.directory.join(format!("{}.out", hash_path(output)))
    }

    fn get_copy_path(&self, output: &Path) -> Option<PathBuf> {
        let name = format!("{}.{}", hash_path(output), self.state_hash);
        Some(self.copy_directory.as_ref()?.join(name))
    }

    pub(super) fn open_output_ledger(&self, output: &Path) -> Ledger {
        let path = self.get_output_ledger_path(output);
        if !path.exists()
            && let Some(copy_path) = self.get_copy_path(output)
        {
            fs::create_dir_all(&self.directory).and_then(|()| fs::copy(copy_path, &path)).ok();
        }
        Ledger::open_file(path)
    }

    /// Updates the cache's copy if it is missing or `has_changed`. A run also works without a
    /// writable cache, so errors are ignored.
    pub(super) fn copy_output_ledger(&self, output: &Path, has_changed: bool) {
        let Some(copy_path) = self.get_copy_path(output) else { return };
        if has_changed || !copy_path.exists() {
            fs::create_dir_all(copy_path.parent().expect("the path was joined to a directory"))
                .and_then(|()| fs::copy(self.get_output_ledger_path(output), &copy_path))
                .ok();
        }
    }

    /// Returns the directories that runs with this state directory have read as inputs.
    pub fn list_inputs(&self) -> KnownDirectories {
        let mut inputs = KnownDirectories::new(&self.locations);
        inputs.add_ledgers(&self.directory, |suffix| suffix == "in");
        inputs
    }

    /// Returns the directories that runs with any state directory have written outputs to.
    pub fn list_outputs(&self) -> KnownDirectories {
        let mut outputs = KnownDirectories::new(&self.locations);
        outputs.add_ledgers(&self.directory, |suffix| suffix == "out");
        if let Some(copy_directory) = &self.copy_directory {
            outputs.add_ledgers(copy_directory, |_| true);
        }
        outputs
    }
}

/// Directories that have a ledger, indexed by the hash of their canonical path.
pub struct KnownDirectories {
    ledger_paths: HashMap<String, Vec<PathBuf>>,
    locations: ProjectLocations,
}

impl KnownDirectories {
    fn new(locations: &ProjectLocations) -> Self {
        Self { ledger_paths: HashMap::new(), locations: locations.clone() }
    }

    fn add_ledgers(&mut self, ledger_directory: &Path, accepts_suffix: impl Fn(&str) -> bool) {
        for entry in fs::read_dir(ledger_directory).into_iter().flatten().flatten() {
            if let Some((hash, suffix)) = entry.file_name().to_string_lossy().split_once('.')
                && accepts_suffix(suffix)
            {
                self.ledger_paths.entry(hash.into()).or_default().push(entry.path());
            }
        }
    }

    /// Returns whether `directory` has a ledger, and still has a file that the ledger lists. A
    /// directory that was emptied and then reused for other files is not known.
    pub fn contains(&self, directory: &Path) -> bool {
        let aliases = self.locations.list_aliases(directory);
        let mut entries = aliases
            .iter()
            .filter_map(|alias| self.ledger_paths.get(&hash_path(alias)))
            .flatten()
            .flat_map(|path| Ledger::open_file(path.clone()).entries().map_while(Result::ok));
        entries.any(|entry| {
            let metadata = fs::metadata(directory.join(&entry.path));
            metadata.is_ok_and(|metadata| metadata.len() == entry.size)
        })
    }
}
