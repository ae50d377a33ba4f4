//! File sets: changes that are stored for a while, apart from any commit.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    Changes, Commit, CommitId, DEFAULT_PROJECT, Error, Origin, Pfs, RepoKey, Result, Root,
    Snapshot, Staged, Time, Transaction, Values,
    blobs::{Hold, Writer},
    changes::Operation,
    journal::View,
    map::{self, Editor, Map},
    tree::{self, Item, Tree},
};

/// The name of the repo whose commits stand for file sets in reads.
pub const FILE_SETS: &str = "__filesets__";
const ROWS: &str = "fileset/";
const LIFETIME: Duration = Duration::from_secs(600);
const MAX_LIFETIME: Duration = Duration::from_secs(1800);

#[derive(Clone, Serialize, Deserialize)]
pub struct FileSet {
    id: CommitId,
    pub owner: String,
    pub created: Time,
    expires: Time,
    /// From a number and a path to what is done there, in the order in which to do it.
    operations: Map,
    /// What those make of an empty commit.
    files: Tree,
}

impl FileSet {
    pub(crate) fn roots(&self) -> impl Iterator<Item = Root> + use<> {
        [Root::Map(self.operations, Values::Operations), Root::files(self.files)].into_iter()
    }
}

fn expiry(lifetime: Option<Duration>) -> Result<Time> {
    match lifetime.unwrap_or(LIFETIME) {
        lifetime if lifetime.is_zero() || lifetime > MAX_LIFETIME => Err(Error::Invalid(format!(
            "a file set can live from 1 to {} seconds",
            MAX_LIFETIME.as_secs()
        ))),
        lifetime => Ok((SystemTime::now() + lifetime).into()),
    }
}

impl View<'_> {
    /// The hold keeps it from here on.
    pub fn file_set(&self, id: &str, hold: &Hold) -> Result<FileSet> {
        let set =
            self.get::<FileSet>(&format!("{ROWS}{id}"))?.filter(|set| set.expires > Time::now());
        let set = set
            .ok_or_else(|| Error::NotFound(format!("file set {id:?}, which may have expired,")))?;
        set.roots().for_each(|root| hold.keep(root));
        Ok(set)
    }
}

impl Transaction<'_, '_> {
    pub fn renew_file_set(&mut self, set: FileSet, lifetime: Duration) -> Result<()> {
        self.put(format!("{ROWS}{}", set.id), &FileSet { expires: expiry(Some(lifetime))?, ..set });
        Ok(())
    }

    pub(crate) fn delete_expired_file_sets(&mut self) -> Result<()> {
        let expired =
            self.all::<FileSet>(ROWS)?.into_iter().filter(|(_, set)| set.expires <= Time::now());
        expired.for_each(|(id, _)| self.delete(format!("{ROWS}{id}")));
        Ok(())
    }
}

impl Changes<'_> {
    /// The writer must hold the set.
    pub fn add_file_set(&mut self, set: &FileSet) -> Result<()> {
        map::scan(self.writer, set.operations, b"").try_for_each(|row| {
            let row = row?;
            self.add(String::from_utf8_lossy(&row.key[size_of::<u64>()..]).into(), row.decode()?)
        })
    }

    /// Adds what leads from the commit's base to the commit.
    pub fn add_difference(&mut self, pfs: &Pfs, snapshot: &Snapshot) -> Result<()> {
        let Commit { key, parent, .. } = &snapshot.commit;
        let base = pfs.read(|view| {
            view.last_good_tree(&key.repo, *parent)
                .inspect(|base| self.writer.hold.keep(Root::names(*base)))
        })?;
        self.writer.hold.keep(Root::files(snapshot.tree));
        tree::diff(self.writer, "/", base, snapshot.tree).try_for_each(|change| match change? {
            change if change.is_directory() => Ok(()),
            tree::Change { path, new: Some(Item::File(file)), .. } => {
                self.add(path, Operation::Write { file, append: false })
            }
            change => self.add(change.path, Operation::Delete),
        })
    }
}

impl Pfs {
    pub fn create_file_set(
        &self,
        writer: &Writer,
        changes: &Staged,
        owner: String,
        lifetime: Option<Duration>,
    ) -> Result<CommitId> {
        let mut operations = Editor::new(writer, Map::default())?;
        for (number, operation) in (0u64..).zip(changes.operations()) {
            let (_, path, operation) = operation?;
            operations.take(&[&number.to_be_bytes(), path.as_bytes()].concat())?;
            operations.fill(&operation, 0)?;
        }
        let (operations, files) = (operations.finish()?, changes.apply(writer, Tree::default())?);
        let sealed = writer.seal()?;
        self.transact(|txn| {
            let set = FileSet {
                id: txn.id,
                owner,
                created: txn.now(),
                expires: expiry(lifetime)?,
                operations,
                files,
            };
            txn.attach(sealed);
            txn.put(format!("{ROWS}{}", set.id), &set);
            Ok(set.id)
        })
    }

    /// `hold` keeps the set.
    pub fn file_set_snapshot(&self, set: FileSet, hold: Hold) -> Snapshot {
        let key = RepoKey::user(DEFAULT_PROJECT, FILE_SETS).commit(set.id);
        let commit = Commit {
            finished: Some(set.created),
            ..Commit::new(key, "", Origin::User, set.created, set.owner)
        };
        Snapshot::new(self.blobs.clone(), commit, set.files, hold)
    }
}
