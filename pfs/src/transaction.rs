//! One change of the store, and the commits that it opens downstream.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::Hash,
    mem::take,
    ops::{Deref, DerefMut},
};

use crate::{
    Branch, BranchKey, Commit, CommitId, Error, Origin, Pin, RepoKey, Result, Root, journal::Txn,
};

/// How the store reaches the rows that another library keeps in it.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Called inside the transaction for each commit that propagation opens, upstream first.
    pub opened: fn(&mut Transaction, &Commit) -> Result<()>,
    /// The same for each commit that is squashed or dropped.
    pub removed: fn(&mut Transaction, &Commit) -> Result<()>,
    /// Given a row's key and JSON. Whatever no row leads to is collected.
    pub roots_of_row: fn(&str, &[u8]) -> Result<Vec<Root>>,
    /// Given the number of a [`crate::Values::Hooked`], and such a value.
    pub roots_of_value: fn(u8, &[u8]) -> Result<Vec<Root>>,
}

impl Default for Hooks {
    fn default() -> Self {
        Self {
            opened: |_, _| Ok(()),
            removed: |_, _| Ok(()),
            roots_of_row: |_, _| Ok(Vec::new()),
            roots_of_value: |_, _| Ok(Vec::new()),
        }
    }
}

pub struct Transaction<'t, 'j> {
    txn: &'t mut Txn<'j>,
    /// The ID of the commits that this transaction makes.
    pub id: CommitId,
    /// Who they are by.
    pub actor: String,
    pub(crate) hooks: Hooks,
    /// The repos that it has made, until someone takes the list.
    pub created_repos: Vec<RepoKey>,
    /// Branches whose head was set.
    pub(crate) moved: BTreeSet<BranchKey>,
    /// Branches that need a new commit though nothing upstream may have moved.
    pub(crate) stale: BTreeSet<BranchKey>,
    /// Finished commits that have come to a branch, whose triggers are yet to be tested.
    pub(crate) arrived: Vec<(BranchKey, Commit)>,
}

impl<'j> Deref for Transaction<'_, 'j> {
    type Target = Txn<'j>;

    fn deref(&self) -> &Txn<'j> {
        self.txn
    }
}

impl DerefMut for Transaction<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.txn
    }
}

/// Everything that `next` reaches from `starts`, each item after all that it reaches.
pub(crate) fn post_order<K: Clone + Eq + Hash>(
    starts: impl IntoIterator<Item = K>,
    mut next: impl FnMut(&K) -> Result<Vec<K>>,
) -> Result<Vec<K>> {
    let (mut order, mut seen) = (Vec::new(), HashSet::new());
    let mut stack: Vec<_> = starts.into_iter().map(|start| (start, false)).collect();
    stack.reverse();
    while let Some((key, expanded)) = stack.pop() {
        if expanded {
            order.push(key);
        } else if seen.insert(key.clone()) {
            let reached = next(&key)?;
            stack.push((key, true));
            stack.extend(reached.into_iter().rev().map(|key| (key, false)));
        }
    }
    Ok(order)
}

impl<'t, 'j> Transaction<'t, 'j> {
    pub(crate) fn new(txn: &'t mut Txn<'j>, hooks: Hooks) -> Self {
        let (actor, created_repos, moved, stale, arrived) = Default::default();
        Self { txn, id: CommitId::generate(), actor, hooks, created_repos, moved, stale, arrived }
    }

    /// Asks for a new commit on a branch that has provenance, as if an input had moved.
    pub fn refresh(&mut self, branch: BranchKey) {
        self.stale.insert(branch);
    }

    /// The branches directly downstream that get a commit when this one moves.
    fn followers(&self, branch: &Branch) -> Result<Vec<BranchKey>> {
        let follows = |key: &BranchKey| {
            Ok((!self.branch(key)?.unfollowed.contains(&branch.key)).then(|| key.clone()))
        };
        branch.subvenance.iter().filter_map(|key| follows(key).transpose()).collect()
    }

    /// Gives one new open commit to each branch downstream of what has changed. Going upstream first
    /// means that each pins heads that are already final, which keeps a diamond consistent.
    pub fn propagate(&mut self) -> Result<()> {
        let mut starts = take(&mut self.stale);
        for key in take(&mut self.moved) {
            if let Some(branch) = self.find_branch(&key)? {
                starts.extend(self.followers(&branch)?);
            }
        }
        let mut branches = HashMap::new();
        let order = post_order(starts, |key| {
            let Some(branch) = self.find_branch(key)? else { return Ok(Vec::new()) };
            let downstream = self.followers(&branch)?;
            branches.insert(key.clone(), branch);
            Ok(downstream)
        })?;
        for branch in order.iter().rev().filter_map(|key| branches.remove(key)) {
            let pin = |key: &BranchKey| {
                Ok::<_, Error>(Pin { branch: key.clone(), id: self.head_id(key)? })
            };
            let provenance: Vec<_> = branch.provenance.iter().map(pin).collect::<Result<_>>()?;
            let commit = self.add_commit(&branch.key, branch.head, Origin::Auto, |commit| {
                commit.provenance = provenance;
            })?;
            (self.hooks.opened)(self, &commit)?;
        }
        self.moved.clear();
        Ok(())
    }
}
