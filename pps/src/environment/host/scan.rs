//! Reads the host's files for a scan, and notes the metadata of each path that it looks at.
//!
//! A path's metadata is read before its content, so a later change always shows in the metadata.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs,
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use tusk_format::Hash;

use super::{hash_file, python_imports::ImportSet};
use crate::environment::{Component, DataFile, Environment};

/// Of a text file that is parsed, only this much is read.
const MAX_TEXT_BYTES: u64 = 16 << 20;
/// Two changes this close together may get the same timestamp, from the kernel's coarse clock.
const FINE_TIMESTAMP_RESOLUTION: Duration = Duration::from_millis(20);
/// The same on a file system that stores whole seconds.
const COARSE_TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FileStat {
    inode: u64,
    mode: u32,
    size: u64,
    /// Seconds and nanoseconds.
    mtime: (i64, i64),
    ctime: (i64, i64),
}

impl FileStat {
    /// Follows symbolic links.
    pub fn read(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self {
            inode: metadata.ino(),
            mode: metadata.mode(),
            size: metadata.size(),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }

    fn get_type(&self) -> rustix::fs::FileType {
        rustix::fs::FileType::from_raw_mode(self.mode as _)
    }

    pub fn is_file(&self) -> bool {
        self.get_type().is_file()
    }

    pub fn is_executable(&self) -> bool {
        self.mode & 0o111 != 0
    }

    pub fn get_change_time(&self) -> SystemTime {
        let (seconds, nanoseconds) = self.ctime;
        UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32)
    }

    /// Returns whether the file changed so recently that another change could leave `self` as it is.
    fn is_racy(&self) -> bool {
        let (_, nanoseconds) = self.ctime;
        let resolution =
            if nanoseconds == 0 { COARSE_TIMESTAMP_RESOLUTION } else { FINE_TIMESTAMP_RESOLUTION };
        let changed = self.get_change_time();
        let distance =
            SystemTime::now().duration_since(changed).unwrap_or_else(|ahead| ahead.duration());
        distance < resolution
    }
}

#[derive(Serialize, Deserialize)]
struct Observation {
    /// `None` if nothing is at the path.
    stat: Option<FileStat>,
    is_racy: bool,
    content_hash: Option<Hash>,
}

impl Observation {
    fn matches(&self, stat: Option<FileStat>) -> bool {
        !self.is_racy && self.stat == stat
    }
}

/// The result of a scan, with all that it depends on.
#[derive(Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Covers the scan's arguments.
    request_hash: Hash,
    observations: BTreeMap<PathBuf, Observation>,
    pub environment: Environment,
}

impl Snapshot {
    /// Returns whether a new scan for `request_hash` would give the same environment.
    pub fn is_current(&self, request_hash: Hash) -> bool {
        self.request_hash == request_hash
            && self
                .observations
                .iter()
                .all(|(path, observation)| observation.matches(FileStat::read(path)))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    Program,
    Data,
}

pub struct Scan<'a> {
    snapshot: Snapshot,
    /// Has the hashes of the files that have not changed.
    previous: &'a Snapshot,
    ignored_names: &'a BTreeSet<String>,
    visited: HashSet<(&'static str, PathBuf)>,
    pub python_imports: ImportSet,
    /// The directories of sources on Python's import path. They are added once all imports are known.
    pub python_source_roots: BTreeSet<PathBuf>,
}

impl<'a> Scan<'a> {
    pub fn new(
        request_hash: Hash,
        previous: &'a Snapshot,
        ignored_names: &'a BTreeSet<String>,
    ) -> Self {
        let snapshot = Snapshot { request_hash, ..Snapshot::default() };
        Self {
            snapshot,
            previous,
            ignored_names,
            visited: HashSet::new(),
            python_imports: ImportSet::default(),
            python_source_roots: BTreeSet::new(),
        }
    }

    pub fn finish(self) -> Snapshot {
        self.snapshot
    }

    /// Returns whether this is the first time that `path` is visited as a `role`.
    pub fn mark_visited(&mut self, role: &'static str, path: &Path) -> bool {
        self.visited.insert((role, path.into()))
    }

    /// Makes the snapshot depend on the metadata of `path`, and returns that.
    pub fn observe_path(&mut self, path: &Path) -> Option<FileStat> {
        let observation = self.snapshot.observations.entry(path.into()).or_insert_with(|| {
            let stat = FileStat::read(path);
            let is_racy = stat.is_some_and(|stat| stat.is_racy());
            Observation { stat, is_racy, content_hash: None }
        });
        observation.stat
    }

    /// Returns the metadata of `path` if it is a regular file.
    pub fn observe_file(&mut self, path: &Path) -> Option<FileStat> {
        self.observe_path(path).filter(FileStat::is_file)
    }

    pub fn is_directory(&mut self, path: &Path) -> bool {
        self.observe_path(path).is_some_and(|stat| stat.get_type().is_dir())
    }

    /// Returns at most `max_count` of the names in `directory`, sorted.
    pub fn list_directory(&mut self, directory: &Path, max_count: usize) -> Vec<String> {
        self.observe_path(directory);
        let entries = fs::read_dir(directory).into_iter().flatten().map_while(Result::ok);
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .take(max_count)
            .collect();
        names.sort();
        names
    }

    /// Returns at most the first `max_bytes` of the file at `path`, or nothing if it is unreadable.
    pub fn read_start(&mut self, path: &Path, max_bytes: u64) -> String {
        let mut bytes = Vec::new();
        if self.observe_file(path).is_some() {
            fs::File::open(path).and_then(|file| file.take(max_bytes).read_to_end(&mut bytes)).ok();
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn read_text(&mut self, path: &Path) -> String {
        self.read_start(path, MAX_TEXT_BYTES)
    }

    /// Adds the content of the file at `path` as the component `name`. An empty data file, such as
    /// a lock or a marker, counts as absent.
    pub fn add_file(&mut self, name: String, path: &Path, kind: FileKind) {
        if self.ignored_names.contains(&name) {
            return;
        }
        let Some(stat) = self.observe_file(path) else { return };
        if (kind == FileKind::Data && stat.size == 0) || !self.mark_visited("file", path) {
            return;
        }

        let previous = self.previous.observations.get(path).filter(|old| old.matches(Some(stat)));
        let hash = previous.and_then(|old| old.content_hash).unwrap_or_else(|| {
            // A program may be executable without being readable.
            hash_file(path, stat.size).unwrap_or_else(|_| Hash::of_value(&(stat.size, stat.mtime)))
        });
        if let Some(observation) = self.snapshot.observations.get_mut(path) {
            observation.content_hash = Some(hash);
        }
        let data_file = match kind {
            FileKind::Data => Some(DataFile { path: path.display().to_string() }),
            FileKind::Program => None,
        };
        self.add_component(name, Component { hash, data_file });
    }

    pub fn add_output_path(&mut self, path: &Path) {
        self.snapshot.environment.output_paths.insert(path.display().to_string());
    }

    pub fn add_hash(&mut self, name: String, hash: Hash) {
        self.add_component(name, Component { hash, data_file: None });
    }

    /// Components of one name, such as a package in two virtual environments, are combined.
    fn add_component(&mut self, name: String, component: Component) {
        let components = &mut self.snapshot.environment.components;
        match components.get_mut(&name) {
            Some(existing) => existing.hash = Hash::of_value(&(existing.hash, component.hash)),
            None => _ = components.insert(name, component),
        }
    }
}
