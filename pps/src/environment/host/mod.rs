//! The environment of code that runs on the server's machine.
//!
//! A scan finds and hashes the programs, files and Python libraries that a command uses. It runs
//! none of them. It also notes the metadata of every path that it looked at, so that one `stat`
//! for each of those shows whether the result still holds.

mod command;
mod python_imports;
mod python_modules;
mod python_packages;
mod scan;
mod shell;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::Serialize;
use tusk_format::Hash;
use tusk_pfs::{RepoKey, Result, blobs::Source};
use tusk_proto::is_inherited;

pub(super) use self::scan::FileStat;
use self::{
    command::CommandScanner,
    scan::{Scan, Snapshot},
};
use super::{Environment, written_files::WrittenFileRegistry};
use crate::Version;

/// Caches each pipeline's last scan, in memory and on disk, since `tusk run` is a new process each time.
pub struct HostInspector {
    cache_directory: PathBuf,
    /// The server's variables that code on the host inherits.
    variables: BTreeMap<String, String>,
    snapshots: Mutex<HashMap<RepoKey, Arc<Snapshot>>>,
    pub(super) written_files: WrittenFileRegistry,
}

impl HostInspector {
    pub fn new(cache_directory: PathBuf) -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, _)| is_inherited(name))
            .collect();
        let written_files = WrittenFileRegistry::load(cache_directory.join(".written-files"));
        Self { cache_directory, variables, snapshots: Mutex::default(), written_files }
    }

    /// Returns the environment of `version`, without the components in `ignored_names`.
    pub(super) fn inspect(
        &self,
        pipeline: &RepoKey,
        version: &Version,
        ignored_names: &BTreeSet<String>,
        source: &dyn Source,
    ) -> Result<Environment> {
        let request_hash = Hash::of_value(&(
            env!("CARGO_PKG_VERSION"),
            version.digest,
            &self.variables,
            ignored_names,
        ));
        let previous = self.load_snapshot(pipeline);
        if previous.is_current(request_hash) {
            return Ok(previous.environment.clone());
        }

        let mut scan = Scan::new(request_hash, &previous, ignored_names);
        CommandScanner::new(&mut scan, &self.variables, version.code, source)
            .scan_transform(version.transform())?;
        let snapshot = Arc::new(scan.finish());
        if let Err(error) = write_json_atomically(&self.get_cache_path(pipeline), &*snapshot) {
            tracing::warn!(%pipeline, %error, "cannot cache the fingerprint of the host");
        }
        self.snapshots.lock().insert(pipeline.clone(), snapshot.clone());
        Ok(snapshot.environment.clone())
    }

    /// A missing or unreadable cache file gives an empty snapshot, which is never current.
    fn load_snapshot(&self, pipeline: &RepoKey) -> Arc<Snapshot> {
        if let Some(snapshot) = self.snapshots.lock().get(pipeline) {
            return snapshot.clone();
        }
        let json = fs::read(self.get_cache_path(pipeline)).unwrap_or_default();
        let snapshot = Arc::new(serde_json::from_slice::<Snapshot>(&json).unwrap_or_default());
        self.snapshots.lock().insert(pipeline.clone(), snapshot.clone());
        snapshot
    }

    fn get_cache_path(&self, pipeline: &RepoKey) -> PathBuf {
        self.cache_directory.join(pipeline.row())
    }
}

/// Hashes the first `max_bytes` of the file at `path`.
fn hash_file(path: &Path, max_bytes: u64) -> io::Result<Hash> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(fs::File::open(path)?.take(max_bytes))?;
    Ok(Hash(hasher.finalize().into()))
}

/// Replaces the file at `path` with `value`, and creates its directory if that is missing.
pub(super) fn write_json_atomically(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.persist(path)?;
    Ok(())
}
