//! The paths that a project directory has had. That is the parent of the state directory.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{Error, Result};

/// A file among the ledgers, with canonical paths that each end in a NUL byte.
const FILE_NAME: &str = "locations";

#[derive(Clone)]
pub struct ProjectLocations {
    current: PathBuf,
    recorded: Vec<PathBuf>,
}

impl ProjectLocations {
    /// A missing file lists no location.
    pub fn load(state_directory: &Path, ledger_directory: &Path) -> Self {
        let bytes = fs::read(ledger_directory.join(FILE_NAME)).unwrap_or_default();
        let paths = bytes.split(|byte| *byte == 0).filter(|path| !path.is_empty());
        Self {
            current: state_directory.parent().unwrap_or(state_directory).into(),
            recorded: paths.map(|path| OsStr::from_bytes(path).into()).collect(),
        }
    }

    /// Adds the current location to the file, unless it is there.
    pub fn save(&self, ledger_directory: &Path) -> Result<()> {
        if self.recorded.contains(&self.current) {
            return Ok(());
        }
        let mut bytes = Vec::new();
        for location in self.recorded.iter().chain([&self.current]) {
            bytes.extend(location.as_os_str().as_bytes());
            bytes.push(0);
        }
        let path = ledger_directory.join(FILE_NAME);
        fs::create_dir_all(ledger_directory)
            .and_then(|()| fs::write(&path, bytes))
            .map_err(Error::writing(&path))
    }

    /// Returns the canonical path `directory`, and its paths in the project's other locations.
    pub fn list_aliases(&self, directory: &Path) -> Vec<PathBuf> {
        let mut aliases = vec![directory.to_path_buf()];
        if let Ok(relative_path) = directory.strip_prefix(&self.current) {
            let other_locations = self.recorded.iter().filter(|path| **path != self.current);
            aliases.extend(other_locations.map(|location| location.join(relative_path)));
        }
        aliases
    }
}
