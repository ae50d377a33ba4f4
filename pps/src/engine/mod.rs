//! What a job does to its pipeline's stored state. Nothing here knows of workers or time.
//!
//! `plan` takes the state to a job's inputs, and leaves the datums that must run in `unresolved`.
//! `fold` takes their results in. Either gives a state that any later job can start from, so a job
//! that is killed or interrupted at any point wastes nothing that it logged.

mod cache;
mod collision;
mod egress;
mod fold;
mod output;
mod plan;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tusk_format::Hash;
use tusk_pfs::{CommitId, Pfs, RepoKey, Root, Values, blobs::Writer, map::Map, tree::Tree};

pub use self::{fold::Finished, output::owner};
use crate::{
    Version,
    datum::{DatumId, Entries},
    input::{Inputs, Operators},
    roots,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// The job that planned last.
    pub job: Option<CommitId>,
    /// The hash of the input that `operators` belongs to, and the salt in the fingerprints.
    inputs: Hash,
    salt: String,
    operators: Operators,
    /// Datum ID to `Datum`.
    pub datums: Map,
    /// The datums that have no successful run, as `Task`s in path order.
    pub unresolved: Map,
    /// Successful runs that have left `datums`, by datum ID, fingerprint and digest. One counts only
    /// while the job that made it is there, since that job is what keeps its output.
    cache: Map,
    /// The cache's size when it was last rid of those that do not count.
    pruned_cache: u64,
    /// Output path and datum ID, to the file.
    owners: Map,
    pub output: Tree,
    /// Output paths that may be in collision.
    suspects: Map,
    /// How many successful runs each result digest made, in `datums` or logged for it.
    digests: BTreeMap<Hash, u64>,
    #[serde(default)]
    pub egress: egress::Egress,
    /// The fingerprint that result digests cover. `None` if there is none, or it is the adopted one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<Hash>,
    /// Whether the next plan must replace all results of other environments.
    #[serde(skip)]
    pub is_environment_changed: bool,
}

/// What a job keeps of the state in order to tell which input made which output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trace {
    pub owners: Map,
    pub operators: Operators,
}

impl Trace {
    pub fn roots(&self) -> Vec<Root> {
        [vec![Root::Map(self.owners, Values::Nothing)], self.operators.roots()].concat()
    }
}

impl State {
    pub fn roots(&self) -> Vec<Root> {
        let plain = [self.unresolved, self.cache, self.owners, self.suspects]
            .map(|map| Root::Map(map, Values::Nothing));
        [
            &plain[..],
            &[roots::datums(self.datums), Root::files(self.output)],
            &self.operators.roots(),
            &self.egress.roots(),
        ]
        .concat()
    }

    pub fn trace(&self) -> Trace {
        Trace { owners: self.owners, operators: self.operators.clone() }
    }

    /// Returns the digest that a run of the code `code_digest` has in the state's environment.
    pub fn compute_result_digest(&self, code_digest: Hash) -> Hash {
        match self.environment {
            Some(fingerprint) => Hash::of_value(&(code_digest, fingerprint)),
            None => code_digest,
        }
    }

    /// How many datums have output that other code than `code_digest`, or another environment, made.
    pub fn made_by_other_code(&self, code_digest: Hash) -> u64 {
        let digest = self.compute_result_digest(code_digest);
        self.digests.iter().filter(|(other, _)| **other != digest).map(|(_, count)| count).sum()
    }

    pub fn count_run(&mut self, digest: Hash, change: i64) {
        let count = self.digests.entry(digest).or_default();
        *count = count.saturating_add_signed(change);
        if *count == 0 {
            self.digests.remove(&digest);
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub id: DatumId,
    pub entries: Entries,
    /// Whether the job that planned last has already run it, without success.
    pub tried: bool,
}

impl Task {
    /// Path order keeps neighbours in a pack together, and keeps a shared input in place.
    pub fn key(&self) -> Vec<u8> {
        const MAX_PATH_BYTES: usize = 256;
        let paths = self.entries.iter().flat_map(|entry| entry.path.bytes().chain([0]));
        paths.take(MAX_PATH_BYTES).chain(self.id.0[..16].iter().copied()).collect()
    }
}

pub struct Engine<'a> {
    pub pfs: &'a Pfs,
    pub writer: &'a Writer,
    pub pipeline: &'a RepoKey,
    pub version: &'a Version,
    pub inputs: &'a Inputs,
    /// Called for each datum that planning looks at. An error ends the planning.
    pub go_on: &'a dyn Fn() -> tusk_pfs::Result<()>,
}

pub fn datum_id(key: &[u8]) -> DatumId {
    Hash(*key.last_chunk().expect("the key ends in a datum ID"))
}
