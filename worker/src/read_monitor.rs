//! Detects a persistent process that answers from an input which it loaded for an earlier datum.
//!
//! Without `transform.streamed_inputs`, the server only assumes which inputs the process reads for
//! each datum. The assumption is wrong if such an input changes and the process reads less of it
//! than it did before. The worker then repeats the datum in a new process.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File, FileTimes, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::SystemTime,
};

use bytes::Bytes;
use tusk_proto::v1::RunDatum;

use crate::disk::BACKDATING;

/// How many of an input's files the code has read since they were laid out.
#[derive(Clone, Copy, Default)]
pub struct ReadCounts {
    pub read_count: usize,
    pub unread_count: usize,
}

impl ReadCounts {
    pub fn add_file(&mut self, is_read: bool) {
        if is_read {
            self.read_count += 1;
        } else {
            self.unread_count += 1;
        }
    }
}

/// One input of one datum.
#[derive(Clone, PartialEq)]
struct InputMatch {
    path: String,
    /// Covers the paths and contents of all its files.
    hash: Bytes,
}

struct Observation {
    input_match: InputMatch,
    counts: ReadCounts,
}

#[derive(Default)]
pub struct ReadMonitor {
    /// The current datum's inputs that are only assumed to be streamed, by name.
    inputs: BTreeMap<String, InputMatch>,
    /// The running process's latest use of each such input, by name.
    observations: HashMap<String, Observation>,
}

impl ReadMonitor {
    pub fn set_datum(&mut self, datum: &RunDatum) {
        self.inputs.clear();
        for (name, hash) in &datum.monitored_inputs {
            let path = datum.paths.get(name).cloned().unwrap_or_default();
            self.inputs.insert(name.clone(), InputMatch { path, hash: hash.clone() });
        }
    }

    pub fn forget_process(&mut self) {
        self.observations.clear();
    }

    /// Returns the name of an input that differs from the one which the process last had.
    pub fn find_changed_input(&self) -> Option<&str> {
        let (name, _) = self.inputs.iter().find(|(name, input_match)| {
            self.observations.get(*name).is_some_and(|last| last.input_match != **input_match)
        })?;
        Some(name)
    }

    /// Records what the process read for the current datum. Returns the name of an input of which
    /// it may have used an earlier version.
    pub fn find_stale_input(&mut self, count_reads: impl Fn(&str) -> ReadCounts) -> Option<String> {
        for (name, input_match) in &self.inputs {
            let current =
                Observation { input_match: input_match.clone(), counts: count_reads(name) };
            if let Some(last) = self.observations.get(name) {
                let is_changed = last.input_match != current.input_match;
                if is_changed && may_reuse(last, &current) {
                    return Some(name.clone());
                }
                if !is_changed && last.counts.read_count >= current.counts.read_count {
                    continue;
                }
            }
            self.observations.insert(name.clone(), current);
        }
        None
    }
}

/// Returns whether the process may have used what it read in `last` for another match, `current`.
fn may_reuse(last: &Observation, current: &Observation) -> bool {
    let (before, after) = (last.counts, current.counts);
    if before.read_count == 0 {
        return false;
    }

    // The unchanged files of a directory stay on the disk, and still count as read.
    let has_several_files = before.read_count + before.unread_count > 1;
    if has_several_files && last.input_match.path == current.input_match.path {
        return true;
    }
    after.unread_count > 0
        && (after.read_count < before.read_count || after.unread_count > before.unread_count)
}

/// Sets the times of a new input file, so that both a read and a write show in them.
pub fn backdate_file(file: &File) -> io::Result<()> {
    let time = SystemTime::now() - BACKDATING;
    file.set_times(FileTimes::new().set_accessed(time).set_modified(time))
}

/// Returns whether a file was read after [`backdate_file`].
pub fn is_read(metadata: &Metadata) -> bool {
    metadata.atime() > metadata.mtime()
}

/// Returns whether the file system of `directory` updates access times, which `noatime` disables.
pub fn probe_access_times(directory: &Path) -> io::Result<bool> {
    let path = directory.join(".tusk-probe");
    fs::write(&path, "probe")?;
    backdate_file(&File::open(&path)?)?;
    fs::read(&path)?;

    let metadata = fs::metadata(&path)?;
    fs::remove_file(path)?;
    Ok(is_read(&metadata))
}
