//! Finds the merge bases of two histories: the common ancestors that are ancestors of no other.

use std::collections::BTreeMap;

use crate::{Commit, CommitId, RepoKey, Result, Time, journal::View};

/// Flags for the side from which a commit was reached.
const SIDE_FLAGS: [u8; 2] = [1, 2];
const BOTH_SIDES: u8 = 3;
/// Flag for an ancestor of a merge base.
const BEHIND_BASE: u8 = 4;

pub(crate) struct MergeBases {
    /// Newest first. An ID can be that of a removed commit.
    pub ids: Vec<CommitId>,
    /// Whether ancestors that no row records could include another merge base.
    pub may_be_incomplete: bool,
}

struct QueueEntry {
    flags: u8,
    /// `None` for a removed commit.
    commit: Option<Commit>,
}

/// Ordered by start time, so that a commit is visited after all of its descendants.
type Queue = BTreeMap<(Time, CommitId), QueueEntry>;

/// Time bounds of the ancestors that only one side is known to have.
#[derive(Default)]
struct ExclusiveHistory {
    /// None of these ancestors, whether removed or not, started earlier.
    earliest_start: Option<Time>,
    /// The side may have unrecorded ancestors that started before this time.
    unknown_before: Option<Time>,
}

impl ExclusiveHistory {
    /// Adds a commit that started at `started`, and whose direct ancestors started at or after
    /// `earliest_ancestor_start`.
    fn add_commit(
        &mut self,
        commit: Option<&Commit>,
        started: Time,
        earliest_ancestor_start: Time,
    ) {
        let mut earliest_start = started;
        if let Some(commit) = commit {
            self.unknown_before = self.unknown_before.max(commit.unknown_ancestors_before);
            let has_removed_root = commit.has_absorbed && commit.parent.is_none();
            if has_removed_root || commit.unknown_ancestors_before.is_some() {
                earliest_start = Time::default();
            } else if commit.has_absorbed || !commit.merged.is_empty() {
                earliest_start = earliest_ancestor_start;
            }
        }
        self.earliest_start = Some(earliest_start.min(self.earliest_start.unwrap_or(started)));
    }

    /// Returns whether an unrecorded ancestor of this side could be in `other`.
    fn may_overlap(&self, other: &Self) -> bool {
        match (self.unknown_before, other.earliest_start) {
            (Some(unknown_before), Some(earliest_start)) => earliest_start < unknown_before,
            _ => false,
        }
    }
}

impl View<'_> {
    /// Returns the merge bases of two `sides`, each of which is a set of commits.
    pub(crate) fn find_merge_bases(
        &self,
        repo: &RepoKey,
        sides: [&[CommitId]; 2],
    ) -> Result<MergeBases> {
        let mut queue = Queue::new();
        for (side, flag) in sides.into_iter().zip(SIDE_FLAGS) {
            for &id in side {
                self.enqueue_commit(&mut queue, repo, id, flag)?;
            }
        }

        let mut ids = Vec::new();
        let mut histories: [ExclusiveHistory; 2] = Default::default();
        while queue.values().any(|entry| entry.flags & BEHIND_BASE == 0)
            && let Some(((started, id), QueueEntry { mut flags, commit })) = queue.pop_last()
        {
            if flags == BOTH_SIDES {
                ids.push(id);
                flags |= BEHIND_BASE;
            }
            let mut earliest_ancestor_start = started;
            for ancestor in commit.iter().flat_map(Commit::list_direct_ancestors) {
                let ancestor_start = self.enqueue_commit(&mut queue, repo, ancestor, flags)?;
                earliest_ancestor_start = earliest_ancestor_start.min(ancestor_start);
            }
            if let Some(side_index) = SIDE_FLAGS.iter().position(|flag| *flag == flags) {
                histories[side_index].add_commit(commit.as_ref(), started, earliest_ancestor_start);
            }
        }

        let [ours, theirs] = &histories;
        let may_be_incomplete = ours.may_overlap(theirs) || theirs.may_overlap(ours);
        Ok(MergeBases { ids, may_be_incomplete })
    }

    /// Adds `flags` to the queue entry of commit `id`, and returns the commit's start time.
    fn enqueue_commit(
        &self,
        queue: &mut Queue,
        repo: &RepoKey,
        id: CommitId,
        flags: u8,
    ) -> Result<Time> {
        let commit = self.find_commit(&repo.commit(id))?;
        let started = commit.as_ref().map_or(id.time(), |commit| commit.started);
        queue.entry((started, id)).or_insert(QueueEntry { flags: 0, commit }).flags |= flags;
        Ok(started)
    }
}
