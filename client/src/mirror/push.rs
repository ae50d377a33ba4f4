//! From a folder to a repo.

use std::{fs::Metadata, path::Path};

use tusk_format::{Hash, content::ContentHasher};
use tusk_proto::{
    pfs::{Commit, InspectCommitRequest},
    v1::{Mirror, Piece, SubmitResponse, Target},
};

use super::{
    hash_file,
    ledger::{Entry, Ledger, NewLedger},
    pair_up, to_hash,
};
use crate::{
    Client, Result, Submission,
    stable_read::read_pieces,
    stamp::Stamp,
    walk::{LocalFile, Walk, is_executable},
};

pub struct Push<'a> {
    pub commit: Commit,
    /// With no trailing slash, so the root is empty.
    pub directory: &'a str,
    pub create_repo: bool,
    /// The folder that ledgers are kept in.
    pub ledgers: &'a Path,
}

pub struct Pushed {
    /// `None` in a dry run.
    ledger: Option<NewLedger>,
    target: usize,
    pub files: u64,
    pub written: u64,
    pub removed: u64,
    /// How many of the removed files exist locally, but are excluded.
    pub removed_excluded_count: u64,
}

impl Pushed {
    /// Call it once the submission has landed.
    pub fn remember(self, response: &SubmitResponse) -> Result<()> {
        let Some(ledger) = self.ledger else { return Ok(()) };
        let hash = response.targets.get(self.target).map(|target| &target.mirror_hash[..]);
        ledger.save(to_hash(hash.unwrap_or_default())?)
    }
}

impl Client {
    /// The commit that a write to `commit` builds on, which is never an errored one.
    pub(super) fn base_of(&self, commit: &Commit) -> Result<Option<Commit>> {
        let mut next = Some(commit.clone());
        while let Some(commit) = next {
            match self.find(
                self.pfs().inspect_commit(InspectCommitRequest { commit: Some(commit), wait: 0 }),
            )? {
                Some(info) if !info.error.is_empty() => next = info.parent_commit,
                info => return Ok(info.and_then(|info| info.commit)),
            }
        }
        Ok(None)
    }
}

impl Submission<'_> {
    /// Adds the changes that make the directory equal to what the walk finds.
    pub fn mirror(&mut self, push: Push, walk: &mut Walk) -> Result<Pushed> {
        let Push { commit, directory, create_repo, ledgers } = push;
        let (client, root) = (self.client, walk.root.clone());
        let old = Ledger::open(ledgers, &root, "in")?;
        let base = client.base_of(&commit)?;
        let hash = base
            .as_ref()
            .map(|base| client.directory_hash(base, directory))
            .transpose()?
            .unwrap_or_default();
        let stored = client.listing(&base.unwrap_or_default(), directory, hash, &old)?;

        let mut pushed = Pushed {
            ledger: if self.is_dry_run { None } else { Some(old.rewrite()?) },
            target: self.targets,
            files: 0,
            written: 0,
            removed: 0,
            removed_excluded_count: 0,
        };
        let mirror = Mirror { directory: directory.into(), hash: hash.0.to_vec().into() };
        self.target(Target { commit: Some(commit), mirror: Some(mirror), create_repo })?;

        let local = pair_up(walk, old.entries(), |file, known| file.relative.cmp(&known.path));
        let local =
            itertools::Itertools::filter_map_ok(local, |(file, known)| Some((file?, known)));
        for pair in pair_up(local, stored, |(file, _), stored| file.relative.cmp(&stored.path)) {
            let (local, stored) = pair?;
            let Some((LocalFile { relative, metadata }, known)) = local else {
                let removed_path = stored.expect("a pair has a side").path;
                pushed.removed += 1;
                if root.join(&removed_path).is_file() {
                    pushed.removed_excluded_count += 1;
                }
                self.piece(Piece::delete(format!("{directory}/{removed_path}")))?;
                continue;
            };
            let (size, executable, stamp) =
                (metadata.len(), is_executable(&metadata), Stamp::of(&metadata).keep_if_reliable());
            let known = known
                .filter(|known| stamp.is_some() && known.stamp == stamp)
                .map(|known| known.hash);
            let stored = stored
                .filter(|stored| (stored.size, stored.executable) == (size, executable))
                .map(|stored| stored.hash);
            let (hash, size) = match stored {
                Some(stored)
                    if stored
                        == known.map_or_else(|| hash_file(&root.join(&relative), size), Ok)? =>
                {
                    (self.progress)(1, 0);
                    (stored, size)
                }
                _ => {
                    pushed.written += 1;
                    let first = Piece {
                        path: format!("{directory}/{relative}"),
                        executable,
                        ..Piece::default()
                    };
                    self.send_hashing(first, &root.join(&relative), &metadata)?
                }
            };
            pushed.files += 1;
            if let Some(ledger) = &mut pushed.ledger {
                ledger.differs |= known.is_none();
                ledger.push(&Entry { path: relative, size, hash, executable, stamp })?;
            }
        }
        Ok(pushed)
    }

    /// Returns the hash and size of the very bytes that were sent.
    fn send_hashing(
        &mut self,
        first: Piece,
        path: &Path,
        metadata: &Metadata,
    ) -> Result<(Hash, u64)> {
        let mut hasher = ContentHasher::default();
        read_pieces(first, path, metadata, |piece| {
            hasher.update(piece.data.clone());
            self.piece(piece)
        })?;
        let content = hasher.finish();
        Ok((content.hash, content.size))
    }
}
