//! Recognizes output files that a directory's ledger does not list, because they were written
//! before the directory was moved or copied to its path.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    path::Path,
};

use tusk_format::Hash;
use tusk_proto::pfs::{Commit, DiffFileRequest, InspectCommitRequest};

use super::{hash_file, ledger::Entry, to_hash};
use crate::{Client, Error, Result, stamp::Stamp, walk::is_executable};

/// The hashes that earlier outputs had at each relative path, of those versions that have the size
/// of the local file.
pub type EarlierVersions = BTreeMap<String, HashSet<Hash>>;

/// Returns an entry for the regular file at `path` below `root`, if it has one of `hashes`.
pub fn match_local_file(root: &Path, path: &str, hashes: &HashSet<Hash>) -> Result<Option<Entry>> {
    let local_path = root.join(path);
    let metadata = fs::symlink_metadata(&local_path).map_err(Error::reading(&local_path))?;
    let entry = Entry {
        path: path.into(),
        size: metadata.len(),
        stamp: Stamp::of(&metadata).keep_if_reliable(),
        hash: hash_file(&local_path, metadata.len())?,
        executable: is_executable(&metadata),
    };
    Ok(hashes.contains(&entry.hash).then_some(entry))
}

impl Client {
    /// Returns the nearest ancestor of `commit` that has no error.
    pub(super) fn find_previous_commit(&self, commit: &Commit) -> Result<Option<Commit>> {
        let request = InspectCommitRequest { commit: Some(commit.clone()), wait: 0 };
        match self.call(self.pfs().inspect_commit(request))?.parent_commit {
            Some(parent) => self.base_of(&parent),
            None => Ok(None),
        }
    }

    /// Lists the file versions that the ancestors of `commit` had and that were since replaced or
    /// removed. The search ends at the ancestor with `ledger_hash`, whose files the ledger lists.
    pub(super) fn list_earlier_versions(
        &self,
        commit: &Commit,
        root: &Path,
        ledger_hash: Hash,
    ) -> Result<EarlierVersions> {
        let mut versions = EarlierVersions::new();
        let mut child = commit.clone();
        while let Some(parent) = self.find_previous_commit(&child)? {
            let parent_hash = self.directory_hash(&parent, "/")?;
            if parent_hash == ledger_hash && ledger_hash != Hash::default() {
                break;
            }
            let request = DiffFileRequest {
                new_file: Some(child.file("/")),
                old_file: Some(parent.file("/")),
                shallow: false,
            };
            for change in self.stream(self.pfs().diff_file(request))? {
                let Some(old_file) = change?.old_file else { continue };
                let path = old_file.path().trim_start_matches('/');
                let has_same_size = fs::symlink_metadata(root.join(path)).is_ok_and(|metadata| {
                    metadata.is_file() && metadata.len() == old_file.size_bytes as u64
                });
                if has_same_size {
                    versions.entry(path.into()).or_default().insert(to_hash(&old_file.hash)?);
                }
            }
            child = parent;
        }
        Ok(versions)
    }
}
