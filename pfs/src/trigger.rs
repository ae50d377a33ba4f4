//! Triggers move a branch to another's head once enough has happened there.

use serde::{Deserialize, Serialize};

use crate::{
    Branch, BranchKey, Commit, CommitId, Error, Origin, Result, Schedule, Time, Transaction,
    journal::View,
};

/// The branches whose trigger has a `cron_spec`, each with its last tick.
pub const TIMED_ROWS: &str = "timed/";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trigger {
    pub branch: String,
    pub all: bool,
    pub size: String,
    pub commits: u64,
    pub rate_limit_spec: String,
    pub cron_spec: String,
}

fn timed_row(key: &BranchKey) -> String {
    format!("{TIMED_ROWS}{}/{}", key.repo.row(), key.name)
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

impl Trigger {
    fn bytes(&self) -> Result<Option<u64>> {
        let invalid =
            |why| Error::Invalid(format!("trigger size {:?} is invalid: {why}", self.size));
        given(&self.size)
            .map(|size| size.parse::<crate::Quantity>().map(|size| size.bytes).map_err(invalid))
            .transpose()
    }

    pub fn check(&self) -> Result<()> {
        crate::check_name(&self.branch)
            .map_err(|_| Error::Invalid("a trigger must name the branch that it watches".into()))?;
        [&self.rate_limit_spec, &self.cron_spec]
            .into_iter()
            .filter_map(|spec| given(spec))
            .try_for_each(|spec| spec.parse::<Schedule>().map(drop))?;
        self.bytes().map(drop)
    }
}

impl View<'_> {
    fn is_due(&self, trigger: &Trigger, old: &Commit, new: &Commit) -> Result<bool> {
        let size = |commit: &Commit| commit.tree.unwrap_or_default().weight;
        let mut conditions = Vec::from_iter(
            trigger.bytes()?.map(|bytes| size(new).saturating_sub(size(old)) >= bytes),
        );
        if let Some(spec) = given(&trigger.rate_limit_spec) {
            let tick = spec.parse::<Schedule>()?.next_after(old.finished.unwrap_or(old.started));
            conditions.push(tick.is_some_and(|tick| Some(tick) <= new.finished));
        }
        if trigger.commits > 0 {
            let (mut count, mut next) = (0, Some(new.clone()));
            while let Some(commit) =
                next.filter(|commit| count < trigger.commits && commit.key != old.key)
            {
                count += u64::from(
                    commit.parent.is_some()
                        || commit.origin == Origin::User
                        || !commit.tree.unwrap_or_default().is_empty(),
                );
                next = commit.parent_key().map(|parent| self.commit(&parent)).transpose()?;
            }
            conditions.push(count >= trigger.commits);
        }
        Ok(if trigger.all { !conditions.contains(&false) } else { conditions.contains(&true) })
    }
}

impl Transaction<'_, '_> {
    /// Replaces an existing branch's trigger.
    pub fn set_trigger(&mut self, key: &BranchKey, trigger: Option<Trigger>) -> Result<()> {
        let Branch { trigger: old, provenance, .. } = self.branch(key)?;
        if old == trigger {
            return Ok(());
        }
        if let Some(old) = old {
            self.edit_branch(&key.repo.branch(&old.branch), |source| {
                source.triggered.retain(|name| *name != key.name)
            })?;
            self.delete(timed_row(key));
        }
        if let Some(trigger) = &trigger {
            trigger.check()?;
            if !provenance.is_empty() || self.is_managed(key)? {
                return Err(Error::Refused(format!(
                    "branch {key} cannot have both provenance and a trigger"
                )));
            }
            let mut above = Some(trigger.branch.clone());
            while let Some(name) = above {
                if name == key.name {
                    return Err(Error::Refused(format!("the trigger of {key} would make a loop")));
                }
                above = self.branch(&key.repo.branch(&name))?.trigger.map(|trigger| trigger.branch);
            }
            self.edit_branch(&key.repo.branch(&trigger.branch), |source| {
                source.triggered.push(key.name.clone())
            })?;
            if !trigger.cron_spec.is_empty() {
                let now = self.now();
                self.put(timed_row(key), &(key, now));
            }
        }
        self.edit_branch(key, |branch| branch.trigger = trigger)
    }

    /// Moves a branch with a `cron_spec` to its source's newest finished commit.
    pub fn tick_trigger(&mut self, key: &BranchKey, tick: Time) -> Result<()> {
        let Some(trigger) =
            self.branch(key)?.trigger.filter(|trigger| !trigger.cron_spec.is_empty())
        else {
            return Ok(());
        };
        self.put(timed_row(key), &(key, tick));
        let mut next = Some(self.head(&key.repo.branch(&trigger.branch))?);
        while let Some(commit) = next {
            if commit.finished.is_some() && commit.error.is_empty() {
                return self.fire(key, commit);
            }
            next = commit.parent_key().map(|parent| self.commit(&parent)).transpose()?;
        }
        Ok(())
    }

    fn fire(&mut self, key: &BranchKey, commit: Commit) -> Result<()> {
        if self.head_id(key)? != commit.key.id {
            self.edit_branch(key, |branch| branch.head = Some(commit.key.id))?;
            self.moved.insert(key.clone());
            self.arrived.push((key.clone(), commit));
        }
        Ok(())
    }

    pub(crate) fn note_finish(&mut self, commit: &Commit) {
        self.arrived.extend(commit.error.is_empty().then(|| (commit.branch_key(), commit.clone())));
    }

    /// Comes after propagation. What a trigger opens downstream is a set of its own.
    pub(crate) fn run_triggers(&mut self) -> Result<()> {
        while let Some((source, commit)) = self.arrived.pop() {
            for name in
                self.find_branch(&source)?.map(|branch| branch.triggered).unwrap_or_default()
            {
                let key = source.repo.branch(&name);
                let trigger = self.branch(&key)?.trigger.unwrap_or_default();
                if trigger.cron_spec.is_empty()
                    && self.find_commit(&commit.key)?.is_some()
                    && self.is_due(&trigger, &self.head(&key)?, &commit)?
                {
                    self.fire(&key, commit.clone())?;
                }
            }
        }
        if self.moved.is_empty() {
            return Ok(());
        }
        self.id = CommitId::generate();
        self.propagate()
    }
}
