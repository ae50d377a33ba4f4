//! Keeps a local folder and a directory of a repo equal, at the cost of their difference.
//!
//! A ledger remembers each file's hash with the `stat` that it had, so an unchanged file is not read.
//! It also remembers the hash of the directory that those files make. While the repo's directory has
//! that hash, the ledger is its listing too.

mod conflict;
mod earlier_outputs;
mod ledger;
mod ledger_store;
mod project_locations;
mod pull;
mod push;

use std::{cmp::Ordering, fs::File, path::Path};

use itertools::{EitherOrBoth, Itertools};
use tusk_format::{Hash, content::ContentHasher};
use tusk_proto::{
    pfs::{Commit, InspectFileRequest},
    v1::{ManifestEntry, Piece},
};

use self::ledger::{Entry, Ledger};
pub use self::{
    ledger_store::{KnownDirectories, LedgerStore, get_cache_directory},
    pull::{NestedSource, Pull, PullPlan, Pulled, ReservedDirectory},
    push::{Push, Pushed},
};
use crate::{Client, Error, Result, pieces};

type Entries<'a> = Box<dyn Iterator<Item = Result<Entry>> + 'a>;

fn to_hash(bytes: &[u8]) -> Result<Hash> {
    bytes
        .try_into()
        .map(Hash)
        .map_err(|_| Error::Invalid("the server sent a malformed hash".into()))
}

pub fn hash_file(path: &Path, size: u64) -> Result<Hash> {
    let mut hasher = ContentHasher::default();
    for piece in pieces(Piece::default(), File::open(path).map_err(Error::reading(path))?, size) {
        hasher.update(piece.map_err(Error::reading(path))?.data);
    }
    Ok(hasher.finish().hash)
}

/// Pairs up two lists that are in path order.
fn pair_up<A, B>(
    left: impl Iterator<Item = Result<A>>,
    right: impl Iterator<Item = Result<B>>,
    order: impl Fn(&A, &B) -> Ordering,
) -> impl Iterator<Item = Result<(Option<A>, Option<B>)>> {
    let pairs = left.merge_join_by(right, move |a, b| match (a, b) {
        (Ok(a), Ok(b)) => order(a, b),
        _ => Ordering::Equal,
    });
    pairs.map(EitherOrBoth::left_and_right).map(|(a, b)| Ok((a.transpose()?, b.transpose()?)))
}

impl Client {
    /// The default hash stands for a directory that is not there.
    fn directory_hash(&self, commit: &Commit, directory: &str) -> Result<Hash> {
        let info = self.find(
            self.pfs().inspect_file(InspectFileRequest { file: Some(commit.file(directory)) }),
        )?;
        info.filter(|info| info.path().ends_with('/'))
            .map_or(Ok(Hash::default()), |info| to_hash(&info.hash))
    }

    fn listing(
        &self,
        commit: &Commit,
        directory: &str,
        hash: Hash,
        ledger: &Ledger,
    ) -> Result<Entries<'_>> {
        if hash == Hash::default() {
            return Ok(Box::new(std::iter::empty()));
        }
        if hash == ledger.directory {
            return Ok(Box::new(ledger.entries()));
        }
        let entries = self
            .stream(self.tusk().manifest(commit.file(directory)))?
            .map_ok(|page| page.entries)
            .flatten_ok();
        Ok(Box::new(entries.map(|entry| {
            let ManifestEntry { path, size, hash, executable } = entry?;
            Ok(Entry { path, size, hash: to_hash(&hash)?, executable, stamp: None })
        })))
    }
}
