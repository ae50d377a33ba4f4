//! A datum: one unit of work, and what came of it.

use std::{ops::AddAssign, time::Duration};

use serde::{Deserialize, Serialize};
use tusk_format::Hash;
use tusk_pfs::{
    CommitId,
    tree::{Item, Tree},
};
use tusk_proto::pps::ProcessStats;

/// Follows from the datum's input names and paths, as in Pachyderm, and not from their content.
pub type DatumId = Hash;

/// One match of one `pfs` input's glob.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The input's place among the spec's `pfs` inputs.
    pub leaf: u16,
    pub path: String,
    pub item: Item,
}

pub type Entries = Vec<Entry>;

/// A value of the datum map.
#[derive(Serialize, Deserialize)]
pub struct Datum {
    pub entries: Entries,
    /// Covers the salt and all that the code can see of its inputs.
    pub fingerprint: Hash,
    pub stage: Stage,
    pub cause: Cause,
}

/// Why a datum last had to run, or its result had to be found in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    New,
    /// The place of the first entry that has changed.
    Input(u32),
    Code,
    Retried,
    Reprocessed,
    EveryJob,
    Forced,
    Environment,
}

#[derive(Serialize, Deserialize)]
pub enum Stage {
    /// The output of an earlier run stays in place until the new run's replaces it, so that only
    /// their difference is edited.
    Pending {
        placed: Tree,
    },
    Ran(Run),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Success,
    Failed,
    Recovered,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub verdict: Verdict,
    pub job: CommitId,
    /// The result digest, which covers the code and the environment that it ran under.
    pub digest: Hash,
    /// Empty unless it succeeded.
    pub output: Tree,
    pub reason: String,
    pub stats: Stats,
    /// The first and last of the job's log batches that can hold its lines.
    pub log_batches: Option<[u64; 2]>,
}

impl Stage {
    /// The output that the owner map holds for the datum.
    pub fn placed(&self) -> Tree {
        match self {
            Self::Pending { placed } => *placed,
            Self::Ran(run) => run.output,
        }
    }

    pub fn success(&self) -> Option<&Run> {
        match self {
            Self::Ran(run) if run.verdict == Verdict::Success => Some(run),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    download_micros: u64,
    process_micros: u64,
    upload_micros: u64,
    pub download_bytes: u64,
    pub upload_bytes: u64,
}

impl Stats {
    pub fn elapsed(&self) -> Duration {
        Duration::from_micros(self.download_micros + self.process_micros + self.upload_micros)
    }
}

impl AddAssign for Stats {
    fn add_assign(&mut self, other: Self) {
        self.download_micros += other.download_micros;
        self.process_micros += other.process_micros;
        self.upload_micros += other.upload_micros;
        self.download_bytes += other.download_bytes;
        self.upload_bytes += other.upload_bytes;
    }
}

impl From<ProcessStats> for Stats {
    fn from(stats: ProcessStats) -> Self {
        let micros = |time: Option<prost_types::Duration>| {
            time.and_then(|time| Duration::try_from(time).ok()).unwrap_or_default().as_micros()
                as u64
        };
        Self {
            download_micros: micros(stats.download_time),
            process_micros: micros(stats.process_time),
            upload_micros: micros(stats.upload_time),
            download_bytes: stats.download_bytes.unsigned_abs(),
            upload_bytes: stats.upload_bytes.unsigned_abs(),
        }
    }
}

impl From<Stats> for ProcessStats {
    fn from(stats: Stats) -> Self {
        let time = |micros| Duration::from_micros(micros).try_into().ok();
        Self {
            download_time: time(stats.download_micros),
            process_time: time(stats.process_micros),
            upload_time: time(stats.upload_micros),
            download_bytes: stats.download_bytes as i64,
            upload_bytes: stats.upload_bytes as i64,
        }
    }
}
