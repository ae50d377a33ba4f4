//! Keeps the ancestry of the remaining commits exact when a commit is removed.
//!
//! A commit's direct ancestors are its `parent` and the IDs in its `merged` list. The row
//! `merged/REPO/ANCESTOR/ID` indexes each entry of that list by the ancestor.
//!
//! Invariants:
//! 1. Removing a commit does not change which remaining commit is an ancestor of which.
//! 2. A removed commit that is a merge base of two remaining commits stays in the `merged` lists of
//!    its direct descendants, so that a merge fails instead of using an older base.

use std::collections::HashSet;

use itertools::Itertools;

use crate::{
    Commit, CommitId, CommitKey, Repo, RepoKey, Result, Time, Transaction,
    commit::child_row,
    journal::{Order, View},
};

/// Length at which a store without the merge index truncated a commit's `merged` list.
const UNINDEXED_MERGED_LIMIT: usize = 64;
/// Number of commits that are in memory at once while the merge index is built.
const INDEX_PAGE_SIZE: usize = 1024;

fn get_merge_index_prefix(ancestor: &CommitKey) -> String {
    format!("merged/{}/", ancestor.row())
}

pub(crate) fn get_merge_index_key(ancestor: CommitId, descendant: &CommitKey) -> String {
    let prefix = get_merge_index_prefix(&descendant.repo.commit(ancestor));
    format!("{prefix}{}", descendant.id)
}

impl Commit {
    /// Returns the IDs of the parent and of the merged commits. The latter may have been removed.
    pub(crate) fn list_direct_ancestors(&self) -> Vec<CommitId> {
        self.parent.iter().chain(&self.merged).copied().collect()
    }
}

impl View<'_> {
    /// Returns the commits that have `key` as their parent or in their `merged` list.
    pub(crate) fn list_direct_descendants(&self, key: &CommitKey) -> Result<Vec<CommitId>> {
        let mut descendants = self.children(key)?;
        descendants.extend(self.values::<CommitId>(&get_merge_index_prefix(key))?);
        Ok(descendants.into_iter().unique().collect())
    }

    /// Returns the one of `ids` that is an ancestor of all the others, if there is one.
    ///
    /// A commit whose direct descendants have such a root is the merge base of no other two commits,
    /// because the root is a newer common ancestor.
    pub(crate) fn find_root_among(
        &self,
        repo: &RepoKey,
        ids: &[CommitId],
    ) -> Result<Option<CommitId>> {
        if let [only_id] = ids {
            return Ok(Some(*only_id));
        }
        let commits: Vec<Commit> =
            ids.iter().map(|id| self.commit(&repo.commit(*id))).try_collect()?;
        let Some(oldest) = commits.iter().min_by_key(|commit| commit.started) else {
            return Ok(None);
        };
        for commit in &commits {
            if !self.is_ancestor(oldest, commit.key.id)? {
                return Ok(None);
            }
        }
        Ok(Some(oldest.key.id))
    }

    /// Returns whether `ancestor` is `descendant` or one of its ancestors.
    fn is_ancestor(&self, ancestor: &Commit, descendant: CommitId) -> Result<bool> {
        let mut pending_ids = vec![descendant];
        let mut visited_ids = HashSet::new();
        while let Some(id) = pending_ids.pop() {
            if id == ancestor.key.id {
                return Ok(true);
            }
            if visited_ids.insert(id)
                && let Some(commit) = self.find_commit(&ancestor.key.repo.commit(id))?
                && commit.started > ancestor.started
            {
                pending_ids.extend(commit.list_direct_ancestors());
            }
        }
        Ok(false)
    }

    /// Returns the time before which `commit`, written without the merge index, may have ancestors
    /// that no row records.
    fn find_unknown_ancestry(&self, commit: &Commit) -> Result<Option<Time>> {
        if commit.has_absorbed && commit.merged.len() >= UNINDEXED_MERGED_LIMIT {
            return Ok(Some(commit.started));
        }
        let mut unknown_before = None;
        for &id in &commit.merged {
            if self.find_commit(&commit.key.repo.commit(id))?.is_none() {
                // The time in an ID is rounded down to a millisecond.
                unknown_before = unknown_before.max(Some(Time(id.time().0 + 1000)));
            }
        }
        Ok(unknown_before)
    }
}

impl Transaction<'_, '_> {
    /// Builds the merge index of `key` if the repo was created without one.
    pub(crate) fn ensure_merge_index(&mut self, key: &RepoKey) -> Result<()> {
        let repo = self.repo(key)?;
        if repo.has_merge_index {
            return Ok(());
        }

        let mut last_id = None::<String>;
        loop {
            let page = self.page::<Commit>(
                &key.watch_key(),
                last_id.as_deref(),
                Order::Ascending,
                INDEX_PAGE_SIZE,
            )?;
            let Some((id, _)) = page.last() else { break };
            last_id = Some(id.clone());

            for (_, mut commit) in page {
                for &ancestor in &commit.merged {
                    self.put(get_merge_index_key(ancestor, &commit.key), &commit.key.id);
                }
                commit.unknown_ancestors_before = self.find_unknown_ancestry(&commit)?;
                if commit.unknown_ancestors_before.is_some() {
                    self.put_commit(&commit);
                }
            }
        }
        self.put_repo(&Repo { has_merge_index: true, ..repo });
        Ok(())
    }

    /// Adds `ancestor` to `commit.merged` and to the merge index. The caller stores `commit`.
    pub(crate) fn add_merged_ancestor(&mut self, commit: &mut Commit, ancestor: CommitId) {
        if commit.parent != Some(ancestor) && !commit.merged.contains(&ancestor) {
            commit.merged.push(ancestor);
            self.put(get_merge_index_key(ancestor, &commit.key), &commit.key.id);
        }
    }

    /// Removes `ancestor` from `commit.merged` and from the merge index. The caller stores `commit`.
    fn remove_merged_ancestor(&mut self, commit: &mut Commit, ancestor: CommitId) {
        if commit.merged.contains(&ancestor) {
            commit.merged.retain(|id| *id != ancestor);
            self.delete(get_merge_index_key(ancestor, &commit.key));
        }
    }

    /// Deletes the rows of commit `key`, and links its direct descendants to its direct ancestors.
    pub(crate) fn remove_from_ancestry(&mut self, key: &CommitKey) -> Result<()> {
        self.ensure_merge_index(&key.repo)?;
        let commit = self.commit(key)?;
        let descendant_ids = self.list_direct_descendants(key)?;
        let root_id = self.find_root_among(&key.repo, &descendant_ids)?;
        let is_merge_base = root_id.is_none();

        for id in descendant_ids {
            let mut descendant = self.commit(&key.repo.commit(id))?;
            if descendant.parent == Some(key.id) {
                self.replace_parent(&mut descendant, &commit);
            }
            if is_merge_base {
                self.add_merged_ancestor(&mut descendant, key.id);
            } else {
                self.remove_merged_ancestor(&mut descendant, key.id);
            }
            // The descendants of the root reach the ancestors through it.
            if is_merge_base || root_id == Some(id) {
                for ancestor in commit.list_direct_ancestors() {
                    self.add_merged_ancestor(&mut descendant, ancestor);
                }
                descendant.unknown_ancestors_before =
                    descendant.unknown_ancestors_before.max(commit.unknown_ancestors_before);
            }
            self.put_commit(&descendant);
        }
        self.delete_commit(&commit)?;

        for &ancestor in &commit.merged {
            self.prune_removed_ancestor(&key.repo.commit(ancestor))?;
        }
        Ok(())
    }

    /// Makes the parent of `old_parent` the parent of `child`. The caller stores `child`.
    fn replace_parent(&mut self, child: &mut Commit, old_parent: &Commit) {
        child.parent = old_parent.parent;
        child.has_absorbed = true;
        self.delete(child_row(&old_parent.key, child.key.id));
        if let Some(new_parent) = old_parent.parent_key() {
            self.put(child_row(&new_parent, child.key.id), &child.key.id);
            self.remove_merged_ancestor(child, new_parent.id);
        }
    }

    /// Removes `key` from all `merged` lists if that commit is gone and is no longer a merge base.
    fn prune_removed_ancestor(&mut self, key: &CommitKey) -> Result<()> {
        if self.find_commit(key)?.is_some() {
            return Ok(());
        }
        let descendant_ids = self.list_direct_descendants(key)?;
        if self.find_root_among(&key.repo, &descendant_ids)?.is_none() {
            return Ok(());
        }
        for id in descendant_ids {
            let mut descendant = self.commit(&key.repo.commit(id))?;
            self.remove_merged_ancestor(&mut descendant, key.id);
            self.put_commit(&descendant);
        }
        Ok(())
    }
}
