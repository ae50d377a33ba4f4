//! Tells the writes of jobs from the edits of anyone else, for files that pipelines' code writes.
//!
//! The registry has the metadata with which the last job left each such file. All pipelines share
//! it, so that two that append to one log do not invalidate each other's results. Each edit between
//! jobs starts a new generation of the file, and a pipeline ignores a file for one generation only.
//! Losing the registry therefore causes a rerun, and never a stale result.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    mem::take,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tusk_format::Hash;

use super::host::{FileStat, write_json_atomically};

/// How long the processes of an aborted job may still write, since they are stopped asynchronously.
const ABORT_GRACE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum WriterStatus {
    /// A job is running, or was when its server crashed.
    Running,
    AbortedAt(SystemTime),
    Finished,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    generation: Hash,
    stat: Option<FileStat>,
    writer_status: WriterStatus,
}

impl Entry {
    /// Takes `current_stat` as the file's metadata, in a new generation unless a job caused it.
    fn update_stat(&mut self, current_stat: Option<FileStat>) {
        let is_written_by_job = match self.writer_status {
            WriterStatus::Running => true,
            WriterStatus::AbortedAt(time) => {
                current_stat.is_some_and(|stat| stat.get_change_time() < time + ABORT_GRACE_PERIOD)
            }
            WriterStatus::Finished => false,
        };
        if !is_written_by_job {
            self.generation = Hash::of_value(&(self.generation, current_stat));
        }
        self.stat = current_stat;
    }
}

struct RegistryState {
    entries: BTreeMap<String, Entry>,
    /// The number of running jobs that write each path.
    writer_counts: HashMap<String, usize>,
}

pub struct WrittenFileRegistry {
    storage_path: PathBuf,
    state: Mutex<RegistryState>,
}

impl WrittenFileRegistry {
    /// A missing or unreadable file at `storage_path` gives an empty registry.
    pub fn load(storage_path: PathBuf) -> Self {
        let json = fs::read(&storage_path).unwrap_or_default();
        let entries = serde_json::from_slice(&json).unwrap_or_default();
        let state = RegistryState { entries, writer_counts: HashMap::new() };
        Self { storage_path, state: Mutex::new(state) }
    }

    fn save(&self, state: &RegistryState) {
        if let Err(error) = write_json_atomically(&self.storage_path, &state.entries) {
            tracing::warn!(%error, "cannot store the metadata of the files that jobs write");
        }
    }

    pub fn has_running_writer(&self, path: &str) -> bool {
        self.state.lock().writer_counts.contains_key(path)
    }

    /// Checks the file at `path` for an edit since the last job, and returns its generation. Returns
    /// `None`, without a system call, if no pipeline is known to write it.
    pub fn refresh_generation(&self, path: &str) -> Option<Hash> {
        let state = &mut *self.state.lock();
        let entry = state.entries.get_mut(path)?;
        if state.writer_counts.contains_key(path) {
            return Some(entry.generation);
        }

        let current_stat = FileStat::read(Path::new(path));
        let has_crashed = matches!(entry.writer_status, WriterStatus::Running);
        if current_stat == entry.stat && !has_crashed {
            return Some(entry.generation);
        }
        entry.update_stat(current_stat);
        if has_crashed {
            entry.writer_status = WriterStatus::Finished;
        }
        let generation = entry.generation;
        self.save(state);
        Some(generation)
    }
}

/// Attributes all changes of some files to one execution of a job, for as long as it lives.
pub struct WriteGuard<'a> {
    registry: &'a WrittenFileRegistry,
    paths: BTreeSet<String>,
}

impl<'a> WriteGuard<'a> {
    pub fn new(registry: &'a WrittenFileRegistry) -> Self {
        Self { registry, paths: BTreeSet::new() }
    }

    /// Attributes the changes of `path` to the job from now on.
    pub fn add_path(&mut self, path: &str) {
        if !self.paths.insert(path.into()) {
            return;
        }
        let state = &mut *self.registry.state.lock();
        *state.writer_counts.entry(path.into()).or_default() += 1;
        if let Some(entry) = state.entries.get_mut(path) {
            entry.writer_status = WriterStatus::Running;
            self.registry.save(state);
        }
    }

    /// Adds `path` to the registry as well as to the guard, and returns its generation.
    pub fn register_path(&mut self, path: &str) -> Hash {
        let mut state = self.registry.state.lock();
        let entry = state.entries.entry(path.into()).or_insert_with(|| Entry {
            generation: Hash::of_value(&SystemTime::now()),
            stat: None,
            writer_status: WriterStatus::Running,
        });
        let generation = entry.generation;
        drop(state);
        self.add_path(path);
        generation
    }

    /// Records how the job has left the files. All its datums must have ended.
    pub fn finish_writes(&mut self) {
        self.release_paths(WriterStatus::Finished);
    }

    fn release_paths(&mut self, writer_status: WriterStatus) {
        let state = &mut *self.registry.state.lock();
        let mut is_modified = false;
        for path in take(&mut self.paths) {
            let writer_count = state.writer_counts.remove(&path).unwrap_or_default();
            if writer_count > 1 {
                state.writer_counts.insert(path, writer_count - 1);
            } else if let Some(entry) = state.entries.get_mut(&path) {
                entry.stat = FileStat::read(Path::new(&path));
                entry.writer_status = writer_status;
                is_modified = true;
            }
        }
        if is_modified {
            self.registry.save(state);
        }
    }
}

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        self.release_paths(WriterStatus::AbortedAt(SystemTime::now()));
    }
}
