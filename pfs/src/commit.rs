//! Commits, and the rows that link them.
//!
//! | Row | Value |
//! |---|---|
//! | `commit/REPO/ID` | the commit |
//! | `history/REPO/TIME` | its ID |
//! | `child/REPO/PARENT/ID` | its ID |
//! | `merged/REPO/ANCESTOR/ID` | its ID, if it has that ancestor in `merged` |
//! | `reader/REPO/ID/REPO/ID` | a commit that was made from the first |
//! | `set/ID/REPO` | its key |
//! | `sets/TIME` | the ID of a set, at the time of its first commit |
//! | `edit/REPO/ID/PATH` | a file that was written to it while open, and is not in its tree yet |

use serde::{Deserialize, Serialize};

use crate::{
    BranchKey, CommitId, CommitKey, Error, Metadata, Pfs, RepoKey, Result, Time, Transaction,
    ancestry::get_merge_index_key,
    journal::{Order, View},
    map::Map,
    transaction::post_order,
    tree::Tree,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    User,
    Auto,
}

/// The commit that an upstream branch stood at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    pub branch: BranchKey,
    pub id: CommitId,
}

impl Pin {
    pub fn commit(&self) -> CommitKey {
        self.branch.repo.commit(self.id)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub key: CommitKey,
    /// The branch that the commit was made on.
    pub branch: String,
    pub parent: Option<CommitId>,
    pub origin: Origin,
    pub description: String,
    pub started: Time,
    pub finished: Option<Time>,
    /// If not empty, the commit's children leave out its changes.
    pub error: String,
    /// Set when a job ends: the files are its output or else the last good one, whatever the error.
    #[serde(default)]
    pub is_output: bool,
    /// Unset while an open commit has what its parent has.
    pub tree: Option<Tree>,
    /// How many writes have gone to the edit log since it was last folded into `tree`.
    pub logged: u32,
    pub provenance: Vec<Pin>,
    /// Direct ancestors other than the parent. An ID whose commit is gone is a removed merge base.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub merged: Vec<CommitId>,
    /// Set if commits that started before this time may be ancestors although no link leads to them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown_ancestors_before: Option<Time>,
    /// Whether its parent was squashed or has expired, so that it has that one's changes too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_absorbed: bool,
    /// The index of when each file last changed, if one was built for this finished commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_times: Option<Map>,
    /// When its files were written, if it was open for writes. The edit log's are not in it yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub write_times: Option<Map>,
    #[serde(default)]
    pub created_by: String,
    #[serde(default, skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

impl Commit {
    pub(crate) fn new(
        key: CommitKey,
        branch: &str,
        origin: Origin,
        started: Time,
        created_by: String,
    ) -> Self {
        let (parent, description, finished, error, tree, logged, provenance, metadata) =
            Default::default();
        Self {
            key,
            branch: branch.into(),
            is_output: false,
            merged: Vec::new(),
            unknown_ancestors_before: None,
            has_absorbed: false,
            file_times: None,
            write_times: None,
            parent,
            origin,
            description,
            started,
            finished,
            error,
            tree,
            logged,
            provenance,
            created_by,
            metadata,
        }
    }

    pub(crate) fn finish_with(&mut self, tree: Tree, time: Time) {
        (self.tree, self.finished) = (Some(tree), Some(time));
    }

    pub fn parent_key(&self) -> Option<CommitKey> {
        self.parent.map(|id| self.key.repo.commit(id))
    }

    pub fn branch_key(&self) -> BranchKey {
        self.key.repo.branch(&self.branch)
    }

    pub(crate) fn edit_rows(&self) -> String {
        format!("edit/{}", self.key.row())
    }
}

impl RepoKey {
    /// The journal key below which something changes when any of the repo's commits does.
    pub fn watch_key(&self) -> String {
        format!("commit/{}/", self.row())
    }
}

fn history_rows(repo: &RepoKey) -> String {
    format!("history/{}/", repo.row())
}

pub(crate) fn child_row(parent: &CommitKey, child: CommitId) -> String {
    format!("child/{}/{child}", parent.row())
}

fn set_rows(id: CommitId) -> String {
    format!("set/{id}/")
}

fn reader_row(upstream: &Pin, reader: &CommitKey) -> String {
    format!("reader/{}/{}", upstream.commit().row(), reader.row())
}

/// A set's place among all sets, which outlives the commit that gave it.
fn set_time_row(id: CommitId) -> String {
    format!("set/{id}")
}

impl View<'_> {
    pub fn find_commit(&self, key: &CommitKey) -> Result<Option<Commit>> {
        self.get(&key.watch_key())
    }

    pub fn commit(&self, key: &CommitKey) -> Result<Commit> {
        self.find_commit(key)?.ok_or_else(|| Error::CommitNotFound(key.clone()))
    }

    pub fn head(&self, branch: &BranchKey) -> Result<Commit> {
        self.commit(&branch.repo.commit(self.head_id(branch)?))
    }

    pub fn children(&self, key: &CommitKey) -> Result<Vec<CommitId>> {
        self.values(&format!("child/{}/", key.row()))
    }

    /// The first commits that have this one in their direct provenance.
    pub fn readers(&self, key: &CommitKey, limit: usize) -> Result<Vec<CommitKey>> {
        let readers =
            self.page(&format!("reader/{}/", key.row()), None, Order::Ascending, limit)?;
        Ok(readers.into_iter().map(|(_, reader)| reader).collect())
    }

    /// In each repo that has any, the newest commit that was made from this one and passes the test.
    pub fn last_readers(
        &self,
        key: &CommitKey,
        test: impl Fn(&Commit) -> bool,
    ) -> Result<Vec<Commit>> {
        let (rows, mut before, mut found) =
            (format!("reader/{}/", key.row()), None::<String>, Vec::new());
        while let Some((name, reader)) =
            self.page::<CommitKey>(&rows, before.as_deref(), Order::Descending, 1)?.pop()
        {
            let commit = Some(self.commit(&reader)?).filter(&test);
            before = Some(if commit.is_some() { reader.repo.row() + "/" } else { name });
            found.extend(commit);
        }
        Ok(found)
    }

    /// The commits with this ID, in the order in which they were made, which is upstream first.
    pub fn commit_set(&self, id: CommitId) -> Result<Vec<Commit>> {
        let keys: Vec<CommitKey> = self.values(&set_rows(id))?;
        let mut commits = keys.iter().map(|key| self.commit(key)).collect::<Result<Vec<_>>>()?;
        commits.sort_by_key(|commit| commit.started);
        Ok(commits)
    }

    /// A set's commits and all that they were made from, upstream first.
    pub fn commit_set_with_provenance(&self, id: CommitId) -> Result<Vec<Commit>> {
        let mut commits = Vec::new();
        post_order(self.values::<CommitKey>(&set_rows(id))?, |key| {
            let Some(commit) = self.find_commit(key)? else { return Ok(Vec::new()) };
            let upstream = commit.provenance.iter().map(Pin::commit).collect();
            commits.push(commit);
            Ok(upstream)
        })?;
        commits.sort_by_key(|commit| commit.started);
        Ok(commits)
    }

    /// The first commit that started after `after`.
    pub fn next_commit(&self, repo: &RepoKey, after: Option<Time>) -> Result<Option<Commit>> {
        let next = self
            .page(&history_rows(repo), after.map(Time::row).as_deref(), Order::Ascending, 1)?
            .pop();
        next.map(|(_, id)| self.commit(&repo.commit(id))).transpose()
    }

    /// The files of the nearest commit, from `id` back, that finished without an error.
    pub(crate) fn find_good_tree(
        &self,
        repo: &RepoKey,
        mut id: Option<CommitId>,
    ) -> Result<Option<Tree>> {
        while let Some(commit) = id.map(|id| self.commit(&repo.commit(id))).transpose()? {
            if commit.finished.is_some() && (commit.error.is_empty() || commit.is_output) {
                return Ok(commit.tree);
            }
            id = commit.parent;
        }
        Ok(None)
    }

    pub fn last_good_tree(&self, repo: &RepoKey, id: Option<CommitId>) -> Result<Tree> {
        Ok(self.find_good_tree(repo, id)?.unwrap_or_default())
    }

    /// The commit's files, without those in its edit log.
    pub(crate) fn tree_of(&self, commit: &Commit) -> Result<Tree> {
        if let Some(tree) = commit.tree {
            return Ok(tree);
        }
        if let Some(parent) = commit.parent_key()
            && self.commit(&parent)?.finished.is_none()
        {
            return Err(Error::Refused(format!(
                "base commit {parent} for commit {} unfinished; wait for it first",
                commit.key
            )));
        }
        self.last_good_tree(&commit.key.repo, commit.parent)
    }
}

impl Pfs {
    /// A repo's commits by the time they started, beginning beyond `after`.
    pub fn history(
        &self,
        repo: &RepoKey,
        after: Option<Time>,
        order: Order,
    ) -> impl Iterator<Item = Result<Commit>> + use<'_> {
        let ids = self.journal.scan(history_rows(repo), after.map(Time::row), order);
        let repo = repo.clone();
        ids.filter_map(move |row| {
            self.read(|view| view.find_commit(&repo.commit(row?.1))).transpose()
        })
    }

    /// A commit, then each parent in turn.
    pub fn ancestry(&self, start: Commit) -> impl Iterator<Item = Result<Commit>> {
        const AT_ONCE: usize = 32;
        let older = |view: &View, child: &Commit| {
            // A squash may have given it another parent since it was read.
            let mut parent = view.find_commit(&child.key)?.as_ref().unwrap_or(child).parent_key();
            let mut page = Vec::new();
            while let Some(key) = parent.filter(|_| page.len() < AT_ONCE) {
                parent = page.push_mut(view.commit(&key)?).parent_key();
            }
            Ok(page)
        };
        let pages =
            std::iter::successors(Some(Ok(vec![start])), move |page: &Result<Vec<Commit>>| {
                let last = page.as_ref().ok()?.last()?;
                Some(self.read(|view| older(view, last)))
            });
        itertools::Itertools::flatten_ok(pages)
    }

    pub fn commit_sets(
        &self,
        after: Option<Time>,
        order: Order,
    ) -> impl Iterator<Item = Result<CommitId>> {
        self.journal.scan("sets/".into(), after.map(Time::row), order).map(|row| Ok(row?.1))
    }
}

impl Transaction<'_, '_> {
    /// Makes an open commit, lets `fill` complete it, and moves the branch to it.
    pub fn add_commit(
        &mut self,
        branch: &BranchKey,
        parent: Option<CommitId>,
        origin: Origin,
        fill: impl FnOnce(&mut Commit),
    ) -> Result<Commit> {
        let (id, repo) = (self.id, &branch.repo);
        let key = repo.commit(id);
        if self.find_commit(&key)?.is_some() {
            return Err(Error::Refused(format!(
                "one change cannot make two commits in repo {repo}"
            )));
        }
        self.edit_branch(branch, |branch| branch.head = Some(id))?;
        self.moved.insert(branch.clone());
        let mut commit = Commit {
            parent,
            ..Commit::new(key, &branch.name, origin, self.now(), self.actor.clone())
        };
        fill(&mut commit);

        self.put_commit(&commit);
        self.put(history_rows(repo) + &commit.started.row(), &id);
        if let Some(parent) = commit.parent_key() {
            self.put(child_row(&parent, id), &id);
        }
        for upstream in &commit.provenance {
            self.put(reader_row(upstream, &commit.key), &commit.key);
        }
        if self.get::<Time>(&set_time_row(id))?.is_none() {
            self.put(set_time_row(id), &commit.started);
            self.put(format!("sets/{}", commit.started.row()), &id);
        }
        self.put(set_rows(id) + &repo.row(), &commit.key);
        Ok(commit)
    }

    pub fn put_commit(&mut self, commit: &Commit) {
        self.put(commit.key.watch_key(), commit);
    }

    /// Opens a commit on top of `parent`, or of the branch's head.
    pub fn start_commit(
        &mut self,
        branch: &BranchKey,
        parent: Option<Commit>,
        description: &str,
    ) -> Result<Commit> {
        self.check_takes_commits(branch)?;
        crate::check_text(description)?;
        let parent = match parent {
            None => self.find_branch(branch)?.map(|_| self.head(branch)).transpose()?,
            given => given,
        };
        match &parent {
            Some(parent) if parent.key.repo != branch.repo => Err(Error::Invalid(format!(
                "the parent {} is not in repo {}",
                parent.key, branch.repo
            ))),
            Some(parent) if parent.finished.is_none() => Err(Error::ParentOpen(parent.key.clone())),
            _ => self.add_commit(
                branch,
                parent.map(|parent| parent.key.id),
                Origin::User,
                |commit| {
                    commit.description = description.into();
                },
            ),
        }
    }

    /// Makes a finished commit with these files on top of the branch's head.
    pub fn commit_tree(&mut self, branch: &BranchKey, tree: Tree) -> Result<Commit> {
        let parent = self.find_branch(branch)?.and_then(|branch| branch.head);
        let commit = self.add_commit(branch, parent, Origin::User, |commit| {
            commit.finish_with(tree, commit.started)
        })?;
        self.note_finish(&commit);
        Ok(commit)
    }

    fn open_commit(&self, key: &CommitKey) -> Result<Commit> {
        match self.commit(key)? {
            commit if commit.finished.is_some() => Err(Error::CommitFinished(key.clone())),
            commit if self.is_managed(&commit.branch_key())? => {
                Err(Error::OutputBranch(commit.branch_key()))
            }
            commit => Ok(commit),
        }
    }

    /// A non-empty `description` replaces the old one, and a non-empty `error` marks the commit. It is
    /// a conflict if the commit has an edit log, which only [`Pfs::finish_commit`] or a read can fold.
    pub fn finish_commit(&mut self, key: &CommitKey, description: &str, error: &str) -> Result<()> {
        let mut commit = self.open_commit(key)?;
        if commit.logged > 0 {
            return Err(Error::Conflict(key.into()));
        }
        if !description.is_empty() {
            commit.description = crate::check_text(description)?.into();
        }
        commit.error = crate::check_text(error)?.into();
        commit.finish_with(self.tree_of(&commit)?, self.now());
        self.put_commit(&commit);
        self.note_finish(&commit);
        Ok(())
    }

    /// Discards an open commit's own changes.
    pub(crate) fn clear_commit(&mut self, key: &CommitKey) -> Result<()> {
        let commit = self.open_commit(key)?;
        self.delete_below(&format!("{}/", commit.edit_rows()))?;
        self.put_commit(&Commit { tree: None, logged: 0, write_times: None, ..commit });
        Ok(())
    }

    /// Finishes a job's commit with its output, or with an error and the last good output.
    pub fn publish(&mut self, key: &CommitKey, outcome: Result<Tree, String>) -> Result<()> {
        let mut commit = self.commit(key)?;
        let tree = match outcome {
            Ok(tree) => {
                self.edit_branch(&commit.branch_key(), |branch| branch.published = tree)?;
                tree
            }
            Err(error) => {
                commit.error = error;
                self.branch(&commit.branch_key())?.published
            }
        };
        commit.finish_with(tree, self.now());
        commit.is_output = true;
        self.put_commit(&commit);
        self.note_finish(&commit);
        Ok(())
    }

    /// Deletes the commit's rows, but not those by which its children and readers name it.
    pub(crate) fn delete_commit(&mut self, commit: &Commit) -> Result<()> {
        let CommitKey { repo, id } = &commit.key;
        self.delete(commit.key.watch_key());
        self.delete(history_rows(repo) + &commit.started.row());
        commit.parent_key().into_iter().for_each(|parent| self.delete(child_row(&parent, *id)));
        for &ancestor in &commit.merged {
            self.delete(get_merge_index_key(ancestor, &commit.key));
        }
        commit
            .provenance
            .iter()
            .for_each(|upstream| self.delete(reader_row(upstream, &commit.key)));
        if commit.logged > 0 {
            self.delete_below(&format!("{}/", commit.edit_rows()))?;
        }
        self.delete(set_rows(*id) + &repo.row());
        if self.keys(&set_rows(*id))?.is_empty()
            && let Some(time) = self.get::<Time>(&set_time_row(*id))?
        {
            self.delete(set_time_row(*id));
            self.delete(format!("sets/{}", time.row()));
        }
        Ok(())
    }

    pub(crate) fn delete_commits(&mut self, repo: &RepoKey) -> Result<()> {
        for commit in self.values::<Commit>(&format!("commit/{}/", repo.row()))? {
            self.delete_commit(&commit)?;
        }
        self.delete_below(&format!("reader/{}/", repo.row()))
    }
}
