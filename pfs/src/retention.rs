//! A repo's rule for how much history to keep.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    Commit, CommitId, CommitKey, Error, Origin, Pfs, Repo, RepoKey, Result, Time, Transaction,
    journal::{Order, View},
};

const DAY_MICROS: u64 = 86_400_000_000;
/// Bounds the size of a record, and how long other transactions wait.
const COMMITS_AT_ONCE: usize = 256;

/// A commit stays while either limit covers it. With neither, all do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub commits: Option<u64>,
    pub days: Option<u64>,
}

/// For each commit that a dry run would have removed, the remaining descendant that would have
/// inherited its ancestors, if any.
type Replacements = HashMap<CommitId, Option<CommitId>>;

impl View<'_> {
    /// Returns whether only finished work depends on `commit`.
    fn is_settled(&self, commit: &Commit) -> Result<bool> {
        let key = &commit.key;
        if commit.finished.is_none() {
            return Ok(false);
        }
        let child_ids = self.children(key)?;
        let children = child_ids.iter().map(|child| key.repo.commit(*child));
        for dependent in children.chain(self.readers(key, usize::MAX)?) {
            if self.commit(&dependent)?.finished.is_none() {
                return Ok(false);
            }
        }
        Ok(self.find_blocking_child(key, &child_ids)?.is_none())
    }
}

impl Transaction<'_, '_> {
    pub fn set_retention(&mut self, key: &RepoKey, retention: Retention) -> Result<()> {
        if !key.is_user() {
            return Err(Error::Invalid(format!(
                "{key} holds a pipeline's versions, and keeps them all"
            )));
        }
        let repo = Repo { retention, ..self.repo(key)? };
        self.put_repo(&repo);
        Ok(())
    }

    /// Removes those of `keys` that are neither a branch head, nor a merge base of two remaining
    /// commits, nor needed by unfinished work, and returns them.
    ///
    /// `keys` must be ordered newest first, so that a commit's descendants are decided before it. A
    /// dry run passes `replacements`, and removes nothing.
    fn expire_commits(
        &mut self,
        repo: &RepoKey,
        keys: Vec<CommitKey>,
        mut replacements: Option<&mut Replacements>,
    ) -> Result<Vec<CommitKey>> {
        self.ensure_merge_index(repo)?;
        let head_ids: HashSet<_> =
            self.branches(repo)?.into_iter().filter_map(|branch| branch.head).collect();

        let mut expired = Vec::new();
        for key in keys {
            let Some(commit) = self.find_commit(&key)? else { continue };
            if head_ids.contains(&key.id) || !self.is_settled(&commit)? {
                continue;
            }

            let mut descendant_ids = self.list_direct_descendants(&key)?;
            if let Some(replacements) = &replacements {
                descendant_ids = descendant_ids
                    .into_iter()
                    .filter_map(|id| replacements.get(&id).copied().unwrap_or(Some(id)))
                    .unique()
                    .collect();
            }
            let root_id = self.find_root_among(repo, &descendant_ids)?;
            let is_merge_base = root_id.is_none() && !descendant_ids.is_empty();
            if is_merge_base {
                continue;
            }

            match &mut replacements {
                Some(replacements) => _ = replacements.insert(key.id, root_id),
                None => self.unlink(&commit)?,
            }
            expired.push(key);
        }
        Ok(expired)
    }
}

impl Pfs {
    /// The commits that the repo's rule does not cover, newest first.
    fn uncovered(&self, repo: &Repo) -> impl Iterator<Item = Result<CommitKey>> + use<'_> {
        let Retention { commits, days } = repo.retention;
        let cutoff =
            Time(Time::now().0.saturating_sub(days.unwrap_or(0).saturating_mul(DAY_MICROS)));
        let mut places = commits.unwrap_or(0);
        let older = self.history(&repo.key, None, Order::Descending).filter_ok(move |commit| {
            // Whoever may read a repo can cause these, and must not push real commits out.
            let is_placeholder = commit.origin == Origin::Auto
                && commit.parent.is_none()
                && commit.provenance.is_empty();
            let is_covered = places > 0;
            places -= u64::from(is_covered && !is_placeholder);
            !is_covered
        });
        older.filter_map_ok(move |commit| {
            commit.finished.filter(|time| days.is_none() || *time < cutoff).map(|_| commit.key)
        })
    }

    /// Runs [`Transaction::expire_commits`], unless `repo` has since been deleted or got another rule.
    fn apply_retention(
        &self,
        repo: &Repo,
        keys: Vec<CommitKey>,
        replacements: Option<&mut Replacements>,
    ) -> Result<Vec<CommitKey>> {
        self.transact(|txn| {
            let current_repo = txn.find_repo(&repo.key)?;
            if current_repo.is_none_or(|current| current.retention != repo.retention) {
                return Ok(Vec::new());
            }
            txn.expire_commits(&repo.key, keys, replacements)
        })
    }

    /// Removes the commits that have expired, unless it is a dry run, and tells `note` of each.
    pub(crate) fn expire(&self, is_dry_run: bool, mut note: impl FnMut(CommitKey)) -> Result<()> {
        self.transact(|txn| {
            txn.delete_expired_file_sets().and_then(|()| txn.delete_expired_uploads())
        })?;
        for repo in self
            .read(|view| view.repos())?
            .iter()
            .filter(|repo| repo.retention != Retention::default())
        {
            let mut replacements = is_dry_run.then(Replacements::new);
            for keys in &self.uncovered(repo).chunks(COMMITS_AT_ONCE) {
                let mut keys: Vec<_> = keys.try_collect()?;
                if !is_dry_run {
                    // A trial finds the commits that will go, and so the children that will stay.
                    keys = self.apply_retention(repo, keys, Some(&mut Replacements::new()))?;
                    self.preserve_file_times(&keys)?;
                }
                let expired = self.apply_retention(repo, keys, replacements.as_mut())?;
                expired.into_iter().for_each(&mut note);
            }
        }
        Ok(())
    }
}
