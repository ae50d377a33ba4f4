//! A pipeline's `input`, as a tree of operators that are kept up to date by their differences.
//!
//! Each operator keeps its datums in a map. Its parent reads the diff of that map from one job to
//! the next, so work follows the change and nothing has to fit in memory.

mod compile;
mod group;
mod join;
mod product;
mod same_name;
mod streamed;
mod update;

use blake2::{Blake2b256, Digest};
use itertools::Itertools;
use tusk_format::Hash;
use tusk_pfs::{
    BranchKey, Result, Trigger,
    glob::Glob,
    tree::{Item, Tree},
};
use tusk_proto::pps;

pub use self::{
    streamed::StreamedInputs,
    update::{Operators, Updater},
};
use crate::datum::{DatumId, Entry};

/// A `pfs` input.
pub struct Leaf {
    pub name: String,
    pub branch: BranchKey,
    pub glob: Glob,
    pub join_on: String,
    pub group_by: String,
    pub outer_join: bool,
    pub mode: Mode,
    /// Whether its content is left out of a datum's fingerprint.
    pub is_reference: bool,
    /// Whether its commits open jobs.
    pub is_followed: bool,
    pub trigger: Option<Trigger>,
    pub cron: Option<pps::CronInput>,
}

/// How an input's files come to a worker's disk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Whole,
    Empty,
    Lazy,
    /// They do not: the code reads them through the S3 gateway.
    Bucket,
}

pub fn trigger(
    tusk_proto::pfs::Trigger { branch, all, rate_limit_spec, size, commits, cron_spec }: tusk_proto::pfs::Trigger,
) -> Trigger {
    Trigger { branch, all, size, commits: commits.max(0) as u64, rate_limit_spec, cron_spec }
}

#[derive(Clone, Copy, PartialEq)]
enum Combinator {
    Union,
    Cross,
    Join,
    Group,
}

enum Node {
    Leaf(u16),
    Combined(Combinator, Vec<Node>),
}

pub struct Inputs {
    pub leaves: Vec<Leaf>,
    root: Node,
    /// The spec's input with its arms in order and its defaults filled in.
    pub complete: pps::Input,
}

impl Inputs {
    pub fn leaf(&self, entry: &Entry) -> &Leaf {
        &self.leaves[usize::from(entry.leaf)]
    }

    /// Changes when stored operators no longer fit the spec.
    pub fn hash(&self) -> Hash {
        let hash = Hash::of_chunk(&prost::Message::encode_to_vec(&self.complete));
        if self.can_share_ids() && self.leaves.iter().any(|leaf| self.spans_projects(&leaf.name)) {
            // Version 0.1.0 lost datums of such inputs, so the state that it stored is planned again.
            return Hash::of_value(&(hash, "several projects"));
        }
        hash
    }

    /// Returns the base ID, which is the datum's ID unless another has it too. See [`same_name`].
    pub fn datum_id(&self, entries: &[Entry]) -> DatumId {
        let mut hasher = Blake2b256::new();
        for entry in entries {
            let Leaf { name, branch, .. } = self.leaf(entry);
            for part in [name, &branch.repo.name, &branch.name, &entry.path] {
                hasher.update(part);
                hasher.update((part.len() as u64).to_be_bytes());
            }
        }
        Hash(hasher.finalize().into())
    }

    /// The entry's `join_on` and `group_by` keys.
    pub fn keys(&self, entry: &Entry) -> Result<[String; 2]> {
        let Leaf { glob, join_on, group_by, .. } = self.leaf(entry);
        Ok([glob.expand(join_on, &entry.path)?, glob.expand(group_by, &entry.path)?])
    }

    pub fn fingerprint(&self, salt: &str, entries: &[Entry]) -> Result<Hash> {
        let content = |entry: &Entry| {
            if self.leaf(entry).is_reference {
                Item::Directory(Tree::default())
            } else {
                entry.item
            }
        };
        let seen: Vec<_> = entries
            .iter()
            .map(|entry| self.keys(entry).map(|keys| (content(entry), keys)))
            .try_collect()?;
        Ok(Hash::of_value(&(salt, seen)))
    }

    /// Names a datum's inputs for a person, as in `images:/a.png, model:/`.
    pub fn describe(&self, entries: &[Entry]) -> String {
        const SHOWN: usize = 4;
        let shown = entries.iter().take(SHOWN).map(|entry| {
            let Leaf { name, branch, .. } = self.leaf(entry);
            if self.spans_projects(name) {
                format!("{name}:{} of {}", entry.path, branch.repo)
            } else {
                format!("{name}:{}", entry.path)
            }
        });
        shown
            .chain((entries.len() > SHOWN).then(|| format!("and {} more", entries.len() - SHOWN)))
            .join(", ")
    }

    /// A combinator's key for a datum. Two arms can give the same ID, so the leaves follow it.
    fn row_key(&self, entries: &[Entry]) -> Vec<u8> {
        let leaves = Hash::of_value(&entries.iter().map(|entry| entry.leaf).collect_vec());
        [&self.datum_id(entries).0[..], &leaves.0[..8]].concat()
    }
}
