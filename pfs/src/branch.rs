//! Branches, and the provenance graph between them.

use std::collections::HashMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    BranchKey, CommitId, CommitKey, Error, Metadata, Origin, RepoKey, Result, Time, Transaction,
    Trigger, check_name, journal::View, transaction::post_order, tree::Tree,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Branch {
    pub key: BranchKey,
    /// Unset only inside the transaction that creates the branch.
    pub head: Option<CommitId>,
    /// The branches directly upstream.
    pub provenance: Vec<BranchKey>,
    /// The branches directly downstream.
    pub subvenance: Vec<BranchKey>,
    /// The output of the last job that succeeded on it.
    pub published: Tree,
    pub created: Time,
    pub updated: Time,
    /// Those of `provenance` whose commits open none here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unfollowed: Vec<BranchKey>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trigger: Option<Trigger>,
    /// The branches whose trigger watches this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub triggered: Vec<String>,
    #[serde(default)]
    pub created_by: String,
    #[serde(default, skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

/// A branch that another is made from.
pub struct Upstream {
    pub branch: BranchKey,
    /// Whether its commits open commits downstream.
    pub is_followed: bool,
}

fn rows(repo: &RepoKey) -> String {
    format!("branch/{}/", repo.row())
}

fn row(key: &BranchKey) -> String {
    rows(&key.repo) + &key.name
}

impl View<'_> {
    pub fn find_branch(&self, key: &BranchKey) -> Result<Option<Branch>> {
        self.get(&row(key))
    }

    pub fn branch(&self, key: &BranchKey) -> Result<Branch> {
        self.find_branch(key)?.ok_or_else(|| Error::BranchNotFound(key.clone()))
    }

    pub fn head_id(&self, key: &BranchKey) -> Result<CommitId> {
        self.branch(key)?.head.ok_or_else(|| Error::BranchNotFound(key.clone()))
    }

    /// Newest first.
    pub fn branches(&self, repo: &RepoKey) -> Result<Vec<Branch>> {
        let mut branches: Vec<Branch> = self.values(&rows(repo))?;
        branches.sort_by_key(|branch| std::cmp::Reverse(branch.created));
        Ok(branches)
    }

    /// Every other branch that `links` leads to from `start`, in any number of steps.
    pub fn reachable(
        &self,
        start: &BranchKey,
        links: fn(Branch) -> Vec<BranchKey>,
    ) -> Result<Vec<BranchKey>> {
        let mut reached = post_order([start.clone()], |key| Ok(links(self.branch(key)?)))?;
        reached.pop();
        Ok(reached)
    }

    pub(crate) fn is_managed(&self, key: &BranchKey) -> Result<bool> {
        let repo = self.repo(&key.repo)?;
        Ok(!repo.is_fed && repo.managed_branch.as_ref() == Some(&key.name))
    }

    /// Refuses a branch whose commits are not for users to make.
    pub(crate) fn check_takes_commits(&self, key: &BranchKey) -> Result<()> {
        let is_derived = self.find_branch(key)?.is_some_and(|branch| !branch.provenance.is_empty());
        if self.is_managed(key)? || is_derived {
            Err(Error::OutputBranch(key.clone()))
        } else {
            Ok(())
        }
    }
}

impl Transaction<'_, '_> {
    pub fn edit_branch(&mut self, key: &BranchKey, edit: impl FnOnce(&mut Branch)) -> Result<()> {
        let now = self.now();
        let mut branch = match self.find_branch(key)? {
            Some(branch) => Branch { updated: now, ..branch },
            None => {
                self.repo(&key.repo)?;
                check_name(&key.name)?;
                if CommitId::parse(&key.name).is_some() {
                    return Err(Error::Invalid(format!(
                        "branch name {} looks like a commit ID",
                        key.name
                    )));
                }
                let (provenance, subvenance, published, unfollowed, trigger, triggered, metadata) =
                    Default::default();
                Branch {
                    key: key.clone(),
                    head: None,
                    provenance,
                    subvenance,
                    published,
                    created: now,
                    updated: now,
                    unfollowed,
                    trigger,
                    triggered,
                    created_by: self.actor.clone(),
                    metadata,
                }
            }
        };
        edit(&mut branch);
        self.put(row(key), &branch);
        Ok(())
    }

    /// Creates a branch or changes one. Without `head`, an existing branch keeps its own.
    pub fn create_branch(
        &mut self,
        key: &BranchKey,
        head: Option<&CommitKey>,
        provenance: &[Upstream],
    ) -> Result<()> {
        if self.is_managed(key)? {
            return Err(Error::Refused(format!(
                "branch {key} belongs to a pipeline; update the pipeline instead"
            )));
        }
        let old_head = self.find_branch(key)?.and_then(|branch| branch.head);
        if let Some(head) = head.filter(|head| Some(head.id) != old_head || head.repo != key.repo) {
            if head.repo != key.repo {
                return Err(Error::Invalid(format!(
                    "the head of {key} must be in its own repo, and {head} is not"
                )));
            }
            self.edit_branch(key, |branch| branch.head = Some(head.id))?;
            self.moved.insert(key.clone());
        }
        if provenance.is_empty() {
            self.ensure_branch(key)?;
        }
        self.set_provenance(key, provenance)
    }

    /// Creates a missing branch with no head. The transaction must go on to give it provenance.
    pub fn declare_branch(&mut self, key: &BranchKey) -> Result<()> {
        self.edit_branch(key, |_| ())
    }

    /// Creates a missing branch with an empty, finished commit.
    pub fn ensure_branch(&mut self, key: &BranchKey) -> Result<()> {
        if self.find_branch(key)?.is_none() {
            // A set has one commit per repo. If another has that place, or a job may take it, this starts a set of its own.
            let (shared, managed) = (self.id, self.repo(&key.repo)?.managed_branch);
            if self.find_commit(&key.repo.commit(shared))?.is_some()
                || managed.is_some_and(|name| name != key.name)
            {
                self.id = CommitId::generate();
            }
            self.add_commit(key, None, Origin::Auto, |commit| {
                commit.finish_with(Tree::default(), commit.started)
            })?;
            self.id = shared;
        }
        Ok(())
    }

    /// Replaces a branch's direct provenance. New, non-empty provenance brings a new commit.
    pub fn set_provenance(&mut self, key: &BranchKey, provenance: &[Upstream]) -> Result<()> {
        let new = provenance
            .iter()
            .map(|upstream| upstream.branch.clone())
            .sorted()
            .dedup()
            .collect_vec();
        let is_followed = |key: &BranchKey| {
            provenance.iter().any(|upstream| upstream.branch == *key && upstream.is_followed)
        };
        let unfollowed = new.iter().filter(|key| !is_followed(key)).cloned().collect_vec();
        let before = self.find_branch(key)?;
        if !new.is_empty() && before.as_ref().is_some_and(|branch| branch.trigger.is_some()) {
            return Err(Error::Refused(format!(
                "branch {key} cannot have both provenance and a trigger"
            )));
        }
        let (old, was_unfollowed) =
            before.map(|branch| (branch.provenance, branch.unfollowed)).unwrap_or_default();
        if unfollowed != was_unfollowed {
            self.edit_branch(key, |branch| branch.unfollowed = unfollowed)?;
        }
        if new == old {
            return Ok(());
        }
        for upstream in old.iter().filter(|upstream| !new.contains(upstream)) {
            self.edit_branch(upstream, |branch| branch.subvenance.retain(|reader| reader != key))?;
        }
        for upstream in new.iter().filter(|upstream| !old.contains(upstream)) {
            self.ensure_branch(upstream)?;
            self.edit_branch(upstream, |branch| branch.subvenance.push(key.clone()))?;
        }
        self.edit_branch(key, |branch| branch.provenance.clone_from(&new))?;
        if new.is_empty() {
            return Ok(());
        }
        self.refresh(key.clone());
        self.check_graph(key)
    }

    fn check_graph(&self, key: &BranchKey) -> Result<()> {
        let upstream =
            post_order(self.branch(key)?.provenance, |key| Ok(self.branch(key)?.provenance))?;
        if upstream.contains(key) {
            return Err(Error::Refused(format!(
                "{key} would be upstream of itself, which is a cycle"
            )));
        }
        // One transaction could need two commits in a repo that the graph both writes and meets again.
        let mut written: HashMap<RepoKey, bool> = HashMap::new();
        post_order([key.clone()], |key| {
            let Branch { provenance, subvenance, .. } = self.branch(key)?;
            let is_written = !provenance.is_empty();
            if written.insert(key.repo.clone(), is_written).is_some_and(|other| other || is_written)
            {
                return Err(Error::Refused(format!(
                    "multiple branches from the same repo, \"{}\", cannot participate in a DAG that writes to one of them",
                    key.repo
                )));
            }
            Ok([provenance, subvenance].concat())
        })?;
        Ok(())
    }

    /// Keeps the commits. With `force`, the branches downstream lose this one from their provenance.
    pub fn delete_branch(&mut self, key: &BranchKey, force: bool) -> Result<()> {
        let branch = self.branch(key)?;
        if self.is_managed(key)? {
            return Err(Error::Refused(format!(
                "branch {key} belongs to a pipeline; delete the pipeline instead"
            )));
        }
        if !force && !branch.subvenance.is_empty() {
            return Err(Error::Refused(format!(
                "branch {key} is the input of {}; delete that first, or use --force",
                branch.subvenance.iter().join(", ")
            )));
        }
        if !force
            && let Some(other) =
                branch.triggered.first().or(branch.trigger.as_ref().map(|trigger| &trigger.branch))
        {
            return Err(Error::Refused(format!(
                "a trigger links branch {key} with {other}; use --force to cut it"
            )));
        }
        branch
            .triggered
            .iter()
            .chain([&key.name])
            .try_for_each(|name| self.set_trigger(&key.repo.branch(name), None))?;
        for reader in &branch.subvenance {
            self.edit_branch(reader, |branch| {
                branch.provenance.retain(|upstream| upstream != key)
            })?;
        }
        self.set_provenance(key, &[])?;
        self.delete(row(key));
        Ok(())
    }
}
