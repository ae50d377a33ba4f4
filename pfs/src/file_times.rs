//! When each file last changed.
//!
//! A tree stores no times, so they are derived from the differences between a commit and its
//! parent. Some commits store the result as an index: a map from paths to [`ChangeTime`]s. A file
//! without an entry has that of the nearest directory above it, so a new directory costs one entry.
//!
//! Writes never update an index. A read starts from the nearest indexed ancestor, and stores a new
//! index if that is more than a few changes behind. So each change is indexed once, and a read's
//! cost does not depend on the length of the history.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    Commit, CommitId, CommitKey, Error, Pfs, RepoKey, Result, Root, Snapshot, Time, Values,
    attached_row,
    blobs::{Hold, Source},
    journal::Order,
    map::{self, Map},
    sorter::Sorter,
    tree::{self, File, Tree},
    write_times::{apply_write_times, find_write_time},
};

/// A read that is at most this far from an index applies the differences in memory.
const MAX_UNINDEXED_COMMITS: usize = 16;
const MAX_UNINDEXED_CHANGES: usize = 256;
/// While a long history is indexed, one commit in this many stores an index, which bounds the cost
/// of reading an old commit afterwards.
const INDEX_INTERVAL: usize = 256;

/// The interval in which a change became visible. It is an instant, except for a write to an open
/// commit whose time was not recorded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangeTime {
    pub earliest: Time,
    /// `None` while the commit is open.
    pub latest: Option<Time>,
}

impl ChangeTime {
    pub(crate) fn at(instant: Time) -> Self {
        Self { earliest: instant, latest: Some(instant) }
    }

    fn from_commit(commit: &Commit) -> Self {
        // A job's output appears all at once, when the job ends.
        let earliest = match commit.finished {
            Some(finished) if commit.is_output => finished,
            _ => commit.started,
        };
        Self { earliest, latest: commit.finished }
    }
}

/// A tree, and the index of its files.
#[derive(Clone, Copy, Default)]
struct IndexedTree {
    tree: Tree,
    index: Map,
}

/// The part of a commit's ancestry that no index covers.
struct UnindexedHistory {
    base: IndexedTree,
    /// Oldest first.
    commit_ids: Vec<CommitId>,
}

/// Index entries to set, or with `None` to delete.
pub(crate) type IndexEdits<'a> =
    Box<dyn Iterator<Item = Result<(String, Option<ChangeTime>)>> + 'a>;

/// The change times of one snapshot's files.
pub struct FileTimes<'a> {
    snapshot: &'a Snapshot,
    /// The tree that `index` and `edits` describe together. It differs from the snapshot's if that
    /// is of an open commit.
    finished_tree: Tree,
    index: Map,
    edits: HashMap<String, Option<ChangeTime>>,
    /// The last directory that was looked up, since listings come in path order.
    last_directory: Option<(String, Option<ChangeTime>)>,
    _hold: Hold,
}

impl<'a> FileTimes<'a> {
    /// Gives every file the time of the snapshot's own commit.
    fn without_history(snapshot: &'a Snapshot, hold: Hold) -> Self {
        Self {
            snapshot,
            finished_tree: snapshot.tree,
            index: Map::default(),
            edits: HashMap::new(),
            last_directory: None,
            _hold: hold,
        }
    }

    /// Returns when `file`, which the snapshot has at `path`, last changed.
    pub fn get(&mut self, path: &str, file: File) -> Result<ChangeTime> {
        let commit_time = ChangeTime::from_commit(&self.snapshot.commit);
        if self.finished_tree != self.snapshot.tree
            && tree::file(self.snapshot.source(), self.finished_tree, path)? != Some(file)
        {
            let write_times = self.snapshot.commit.write_times.unwrap_or_default();
            let write_time = find_write_time(self.snapshot.source(), write_times, path)?;
            return Ok(write_time.unwrap_or(commit_time));
        }
        if let Some(time) = self.find_entry(path)? {
            return Ok(time);
        }
        let directory = &path[..path.rfind('/').map_or(0, |index| index + 1)];
        Ok(self.find_inherited_entry(directory)?.unwrap_or(commit_time))
    }

    fn find_entry(&self, path: &str) -> Result<Option<ChangeTime>> {
        if let Some(edit) = self.edits.get(path) {
            return Ok(*edit);
        }
        let row = map::get(self.snapshot.source(), self.index, path.as_bytes())?;
        row.map(|row| row.decode()).transpose()
    }

    /// Returns the entry of `directory`, or else of the nearest directory above it that has one.
    fn find_inherited_entry(&mut self, directory: &str) -> Result<Option<ChangeTime>> {
        if let Some((last_directory, time)) = &self.last_directory
            && last_directory == directory
        {
            return Ok(*time);
        }
        let mut time = None;
        for (slash_index, _) in directory.rmatch_indices('/') {
            time = self.find_entry(&directory[..=slash_index])?;
            if time.is_some() {
                break;
            }
        }
        self.last_directory = Some((directory.into(), time));
        Ok(time)
    }
}

pub(crate) fn push_index_edit(
    edits: &mut Sorter,
    path: &str,
    time: Option<ChangeTime>,
) -> Result<()> {
    match time {
        Some(time) => edits.push(path.as_bytes(), &time),
        None => edits.push(path.as_bytes(), &()),
    }
}

/// Returns the edits that turn the index of `old_tree` into that of `new_tree`.
pub(crate) fn list_index_edits(
    source: &dyn Source,
    old_tree: Tree,
    new_tree: Tree,
    time: ChangeTime,
) -> IndexEdits<'_> {
    if old_tree.is_empty() {
        return Box::new(std::iter::once(Ok(("/".into(), Some(time)))));
    }
    let is_new_directory =
        move |path: &str| tree::directory(source, old_tree, path).is_ok_and(|tree| tree.is_empty());
    let changes =
        tree::diff(source, "/", old_tree, new_tree).entering(move |path| !is_new_directory(path));
    Box::new(changes.filter_map_ok(move |change| match (change.old, change.new) {
        (Some(_), Some(_)) if change.is_directory() => None,
        (_, Some(_)) => Some((change.path, Some(time))),
        (_, None) => Some((change.path, None)),
    }))
}

impl Pfs {
    /// Returns the change times of the files of `snapshot`.
    pub fn load_file_times<'a>(&self, snapshot: &'a Snapshot) -> Result<FileTimes<'a>> {
        if let Ok(Some(times)) = self.replay_history(snapshot, true) {
            return Ok(times);
        }
        self.index_if_possible(&snapshot.commit.key)?;
        match self.replay_history(snapshot, false) {
            // Damage to an old commit must not make the snapshot unreadable.
            Err(Error::Damaged(_)) => Ok(FileTimes::without_history(snapshot, self.hold())),
            times => Ok(times?.expect("only a bounded replay gives up")),
        }
    }

    /// Indexes the commit `key`. A full disk or a damaged pack only logs a warning, because reads
    /// and garbage collection are how users recover from those.
    fn index_if_possible(&self, key: &CommitKey) -> Result<()> {
        match self.index_file_times(key) {
            Err(error @ (Error::Storage(_) | Error::Damaged(_))) => {
                tracing::warn!(%error, commit = %key, "cannot index file times");
                Ok(())
            }
            result => result,
        }
    }

    /// Applies the unindexed history of `snapshot` in memory. If `is_bounded`, returns `None` when
    /// that history is long enough to deserve an index.
    fn replay_history<'a>(
        &self,
        snapshot: &'a Snapshot,
        is_bounded: bool,
    ) -> Result<Option<FileTimes<'a>>> {
        let hold = self.hold();
        let key = &snapshot.commit.key;
        let max_commit_count = if is_bounded { MAX_UNINDEXED_COMMITS } else { usize::MAX };
        let Some(history) = self.find_unindexed_history(key, max_commit_count, &hold)? else {
            return Ok(None);
        };

        let mut finished_tree = history.base.tree;
        let mut edits = HashMap::new();
        for id in history.commit_ids {
            let Some((commit, tree)) = self.pin_finished_commit(&key.repo, id, &hold)? else {
                continue;
            };
            if is_bounded && has_lost_ancestry(&commit) {
                return Ok(None);
            }
            for edit in self.list_commit_edits(&commit, finished_tree, tree) {
                let (path, time) = edit?;
                edits.insert(path, time);
                if is_bounded && edits.len() > MAX_UNINDEXED_CHANGES {
                    return Ok(None);
                }
            }
            finished_tree = tree;
        }
        let index = history.base.index;
        Ok(Some(FileTimes {
            snapshot,
            finished_tree,
            index,
            edits,
            last_directory: None,
            _hold: hold,
        }))
    }

    /// Stores an index for the commit `key` or, if that is open, for its nearest finished ancestor.
    pub fn index_file_times(&self, key: &CommitKey) -> Result<()> {
        // Concurrent readers wait for one of them to do the work. Writers use another lock.
        let _lock = self.lock(vec![key.repo.of_kind("file-times")]);
        let writer = self.writer();
        let UnindexedHistory { mut base, commit_ids } = self
            .find_unindexed_history(key, usize::MAX, &writer.hold)?
            .expect("the search has no limit");

        for ids in commit_ids.chunks(INDEX_INTERVAL) {
            let hold = self.hold();
            let mut edits = self.sorter();
            let mut last_key = None;
            for id in ids {
                let Some((commit, tree)) = self.pin_finished_commit(&key.repo, *id, &hold)? else {
                    continue;
                };
                for edit in self.list_commit_edits(&commit, base.tree, tree) {
                    let (path, time) = edit?;
                    push_index_edit(&mut edits, &path, time)?;
                }
                base.tree = tree;
                last_key = Some(commit.key);
            }
            let Some(last_key) = last_key else { continue };

            base.index = map::apply(&writer, base.index, edits)?;
            writer.hold.keep(Root::names(base.tree));
            writer.hold.keep(Root::Map(base.index, Values::Nothing));
            let sealed = writer.seal()?;
            self.transact(|txn| {
                txn.attach(sealed);
                if let Some(commit) = txn.find_commit(&last_key)? {
                    txn.put_commit(&Commit { file_times: Some(base.index), ..commit });
                }
                Ok::<_, Error>(())
            })?;
        }
        Ok(())
    }

    /// Indexes the children that will remain once the commits `removed_keys` are squashed, so that
    /// the changes which they absorb keep their times.
    pub fn preserve_file_times(&self, removed_keys: &[CommitKey]) -> Result<()> {
        let removed: HashSet<_> = removed_keys.iter().collect();
        let mut remaining_children = Vec::new();
        for key in removed_keys {
            let child_ids = self.read(|view| view.children(key))?;
            let children = child_ids.into_iter().map(|id| key.repo.commit(id));
            remaining_children.extend(children.filter(|child| !removed.contains(child)));
        }
        // IDs start with their time, so each index can build on the one before.
        remaining_children.sort();
        remaining_children.iter().try_for_each(|child| self.index_if_possible(child))
    }

    /// Follows the parents of `key` to the nearest indexed commit, whose tree and index it pins in
    /// `hold`. Returns `None` if more than `max_commit_count` commits lie on the way.
    fn find_unindexed_history(
        &self,
        key: &CommitKey,
        max_commit_count: usize,
        hold: &Hold,
    ) -> Result<Option<UnindexedHistory>> {
        let mut base = IndexedTree::default();
        let mut commit_ids = Vec::new();
        let mut next_id = Some(key.id);
        while let Some(id) = next_id {
            if commit_ids.len() > max_commit_count {
                return Ok(None);
            }
            next_id = self.read(|view| {
                let Some(commit) = view.find_commit(&key.repo.commit(id))? else {
                    // It has just been squashed, so its child has another parent now.
                    return Ok::<_, Error>(commit_ids.pop());
                };
                if let (Some(tree), Some(index)) = (commit.tree, commit.file_times) {
                    hold.keep(Root::names(tree));
                    hold.keep(Root::Map(index, Values::Nothing));
                    base = IndexedTree { tree, index };
                    return Ok(None);
                }
                commit_ids.push(id);
                Ok(commit.parent)
            })?;
        }
        commit_ids.reverse();
        Ok(Some(UnindexedHistory { base, commit_ids }))
    }

    /// Returns a commit and its tree, which it pins in `hold`, unless the commit is open or gone.
    fn pin_finished_commit(
        &self,
        repo: &RepoKey,
        id: CommitId,
        hold: &Hold,
    ) -> Result<Option<(Commit, Tree)>> {
        self.read(|view| {
            let Some(commit) = view.find_commit(&repo.commit(id))? else { return Ok(None) };
            let (Some(_), Some(tree)) = (commit.finished, commit.tree) else { return Ok(None) };
            hold.keep(Root::names(tree));
            commit.pin_write_times(hold);
            Ok(Some((commit, tree)))
        })
    }

    /// Returns the index edits of `commit`, which changes `old_tree` into `new_tree`.
    fn list_commit_edits(&self, commit: &Commit, old_tree: Tree, new_tree: Tree) -> IndexEdits<'_> {
        let time = ChangeTime::from_commit(commit);
        let mut edits = list_index_edits(&*self.blobs, old_tree, new_tree, time);
        if let Some(write_times) = commit.write_times {
            edits = apply_write_times(&*self.blobs, write_times, edits);
        }
        if has_lost_ancestry(commit) {
            return Box::new(edits.chain(self.list_recorded_puts(commit, new_tree)));
        }
        edits
    }

    /// Returns the times of the files in `tree` that version 0.1 of the S3 gateway recorded before
    /// `commit` started.
    fn list_recorded_puts(&self, commit: &Commit, tree: Tree) -> IndexEdits<'_> {
        let prefix = attached_row(&commit.key.repo, &format!("put/{}/", commit.branch));
        let started = commit.started;
        let convert_row = move |row: Result<(String, (u64, Time))>| {
            let (relative_path, (hash_prefix, time)) = row?;
            let path = format!("/{relative_path}");
            let is_same_content = tree::file(&*self.blobs, tree, &path)?
                .is_some_and(|file| file.content.hash.0.starts_with(&hash_prefix.to_le_bytes()));
            if !is_same_content || time > started {
                return Ok(None);
            }
            Ok(Some((path, Some(ChangeTime::at(time)))))
        };
        let rows = self.journal.scan(prefix, None, Order::Ascending);
        Box::new(rows.filter_map(move |row| convert_row(row).transpose()))
    }
}

/// Returns whether all the ancestors of `commit`, which has no index, were removed.
fn has_lost_ancestry(commit: &Commit) -> bool {
    commit.has_absorbed && commit.parent.is_none()
}
