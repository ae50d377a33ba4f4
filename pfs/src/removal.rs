//! Squashing and dropping commits.

use std::collections::{BTreeSet, HashSet};

use itertools::Itertools;

use crate::{
    BranchKey, Commit, CommitId, CommitKey, Error, Origin, Result, Transaction, journal::View,
    transaction::post_order, tree::Tree,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    /// The commit's changes live on in its children.
    Squash,
    /// They are lost.
    Drop,
}

impl View<'_> {
    /// Why the commit cannot be removed in this way, if it cannot, leaving aside what was made from it.
    fn obstacle(&self, commit: &Commit, removal: Removal) -> Result<Option<String>> {
        let (key, children) = (&commit.key, self.children(&commit.key)?);
        if !key.repo.is_user() {
            return Ok(Some(format!(
                "commit set {} created or updated the pipeline {}, which needs its commit; remove single commits instead",
                key.id, key.repo.name
            )));
        }
        match (removal, children.is_empty()) {
            (Removal::Drop, true) => return Ok(None),
            (Removal::Drop, false) => {
                return Ok(Some(format!(
                    "cannot drop a commit that has children: {key}; squash it, or drop those first"
                )));
            }
            (Removal::Squash, true) => {
                return Ok(Some(format!(
                    "cannot squash a commit that has no children, as its data would be lost: {key}; delete it instead"
                )));
            }
            (Removal::Squash, false) => {}
        }
        if let Some(branch) =
            self.branches(&key.repo)?.iter().find(|branch| branch.head == Some(key.id))
        {
            return Ok(Some(format!(
                "cannot squash {key}, which is the head of {}; move or delete that branch first",
                branch.key
            )));
        }
        self.find_blocking_child(key, &children)
    }

    /// Returns the reason why one of `children` prevents squashing commit `key`, if one does.
    pub(crate) fn find_blocking_child(
        &self,
        key: &CommitKey,
        children: &[CommitId],
    ) -> Result<Option<String>> {
        for &child in children {
            let child = self.commit(&key.repo.commit(child))?;
            // A job's output is whole by itself. Any other such child still stands on its parent.
            if (child.finished.is_none() || !(child.error.is_empty() || child.is_output))
                && !self.is_managed(&child.branch_key())?
            {
                return Ok(Some(format!(
                    "cannot squash {key} while its child {} is open or has an error; finish that, or remove it first",
                    child.key.id
                )));
            }
        }
        Ok(None)
    }

    fn all_readers(&self, key: &CommitKey) -> Result<Vec<CommitKey>> {
        self.readers(key, usize::MAX)
    }

    /// The commits of a set, unless another set was made from one.
    pub fn removable_set(&self, id: CommitId) -> Result<Vec<CommitKey>> {
        let keys = self.commit_set(id)?.into_iter().map(|commit| commit.key).collect_vec();
        let readers: Vec<_> = keys
            .iter()
            .filter(|key| key.repo.is_user())
            .map(|key| self.all_readers(key))
            .flatten_ok()
            .try_collect()?;
        let others = readers
            .iter()
            .map(|reader| reader.id)
            .filter(|other| *other != id)
            .unique()
            .take(20)
            .join(", ");
        match () {
            () if keys.is_empty() => Err(Error::CommitSetNotFound(id)),
            () if others.is_empty() => Ok(keys),
            () => Err(Error::Refused(format!(
                "commit set {id} cannot be dropped because it has subvenant commit sets: {others}; remove those first"
            ))),
        }
    }

    /// A commit and, if that is asked for, all that was made from it.
    pub fn removable_commits(&self, key: &CommitKey, recursive: bool) -> Result<Vec<CommitKey>> {
        match self.readers(key, 1)?.first() {
            Some(reader) if !recursive => Err(Error::Refused(format!(
                "commit {key} has subvenant commits such as {reader}; add --recursive to remove those too"
            ))),
            _ => post_order([key.clone()], |key| self.all_readers(key)),
        }
    }
}

impl Transaction<'_, '_> {
    /// Removes all the commits or none. A branch whose head goes moves to the parent.
    pub fn remove_commits(&mut self, keys: &[CommitKey], removal: Removal) -> Result<()> {
        let mut commits: Vec<_> = keys.iter().map(|key| self.commit(key)).try_collect()?;
        // Children go before their parents, and a pipeline's own commit gives the clearest refusal.
        commits
            .sort_by_key(|commit| (commit.key.repo.is_user(), std::cmp::Reverse(commit.started)));
        let mut rewound = BTreeSet::new();
        for commit in commits {
            self.obstacle(&commit, removal)?.map_or(Ok(()), |why| Err(Error::Refused(why)))?;
            self.unlink(&commit)?;
            for branch in self
                .branches(&commit.key.repo)?
                .iter()
                .filter(|branch| branch.head == Some(commit.key.id))
            {
                self.edit_branch(&branch.key, |branch| branch.head = commit.parent)?;
                rewound.insert(branch.key.clone());
            }
        }
        rewound.iter().try_for_each(|key| self.settle_head(key))?;
        self.refresh_outdated(&rewound)
    }

    /// Takes a commit out of the history, and gives its children to its parent.
    pub(crate) fn unlink(&mut self, commit: &Commit) -> Result<()> {
        self.delete_below(&format!("reader/{}/", commit.key.row()))?;
        self.remove_from_ancestry(&commit.key)?;
        (self.hooks.removed)(self, commit)
    }

    fn settle_head(&mut self, key: &BranchKey) -> Result<()> {
        let branch = self.branch(key)?;
        // A running job whose parents were squashed still has their output to fall back on.
        let published = self
            .find_good_tree(&key.repo, branch.head)?
            .or(branch.head.is_none().then(Tree::default));
        if let Some(published) = published
            && self.is_managed(key)?
        {
            self.edit_branch(key, |branch| branch.published = published)?;
        }
        match branch.head {
            Some(_) => Ok(()),
            None if !branch.provenance.is_empty() => {
                self.refresh(key.clone());
                Ok(())
            }
            // Two branches that had the one commit share the one that replaces it.
            None if self.find_commit(&key.repo.commit(self.id))?.is_some() => {
                let id = self.id;
                self.edit_branch(key, |branch| branch.head = Some(id))
            }
            None => self
                .add_commit(key, None, Origin::Auto, |commit| {
                    commit.finish_with(Tree::default(), commit.started)
                })
                .map(drop),
        }
    }

    /// Asks for a new commit wherever a head was not made from the heads that are now upstream of it.
    fn refresh_outdated(&mut self, rewound: &BTreeSet<BranchKey>) -> Result<()> {
        let mut affected: HashSet<_> = rewound.iter().cloned().collect();
        for key in rewound {
            affected.extend(self.branch(key)?.subvenance);
        }
        for key in affected {
            let branch = self.branch(&key)?;
            let Some(head) = branch.head.filter(|_| !branch.provenance.is_empty()) else {
                continue;
            };
            let pins = self.commit(&key.repo.commit(head))?.provenance;
            let wanted: Vec<_> =
                branch.provenance.iter().map(|upstream| self.branch(upstream)).try_collect()?;
            if !pins
                .iter()
                .map(|pin| (&pin.branch, Some(pin.id)))
                .eq(wanted.iter().map(|upstream| (&upstream.key, upstream.head)))
            {
                self.refresh(key);
            }
        }
        Ok(())
    }
}
