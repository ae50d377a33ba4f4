//! Users who each change one repo at random, and know what it must hold.

use std::{collections::BTreeMap, sync::LazyLock};

use bytes::Bytes;
use itertools::Itertools;
use rand::{Rng, RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tusk_pfs::{
    Changes, Commit, CommitRef, Error, Pfs, Removal, RepoKey, Result, Retention, Snapshot, Write,
    content,
    tree::{self, Item},
};

pub type Files = BTreeMap<String, Bytes>;

/// Few enough that writes keep meeting what has just become garbage. The large ones make packs.
static CONTENTS: LazyLock<Vec<Bytes>> = LazyLock::new(|| {
    let mut rng = StdRng::seed_from_u64(0);
    let noise = |len| {
        let mut bytes = vec![0; len];
        rng.fill_bytes(&mut bytes);
        bytes.into()
    };
    [0, 1, 2, 3, 40, 41, 3000, 3001, 70_000, 270_000, 270_001].map(noise).into()
});

pub fn repo(name: &str) -> RepoKey {
    RepoKey::user("default", name)
}

pub fn master(name: &str) -> CommitRef {
    CommitRef { repo: repo(name), name: "master".into() }
}

pub fn files(snapshot: &Snapshot) -> Result<Files> {
    let read = |(path, file): (String, tree::File)| {
        Ok((path, content::read_all(snapshot.source(), file.content)?))
    };
    tree::files(snapshot.source(), "/", Item::Directory(snapshot.tree))
        .map(|file| read(file?))
        .collect()
}

/// Newest first.
pub fn commits(pfs: &Pfs, name: &str) -> Result<Vec<Commit>> {
    match pfs.read(|view| view.find_branch(&repo(name).branch("master")))? {
        Some(branch) => pfs.ancestry(pfs.read(|view| view.head(&branch.key))?).collect(),
        None => Ok(Vec::new()),
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct History {
    /// Oldest first.
    pub commits: Vec<Files>,
    pub is_open: bool,
}

pub struct User {
    name: &'static str,
    /// The other repo has a retention rule, so that only its head is known, and is deleted now and then.
    is_input: bool,
    rng: StdRng,
    pub history: History,
    /// What the last step gives, if it failed and yet took effect.
    in_doubt: Option<History>,
    pub acknowledged: u64,
}

impl User {
    pub fn new(name: &'static str, is_input: bool, seed: u64) -> Self {
        // A pipeline gives its input an empty first commit.
        let history = History { commits: vec![Files::new(); is_input.into()], is_open: false };
        Self {
            name,
            is_input,
            rng: StdRng::seed_from_u64(seed),
            history,
            in_doubt: None,
            acknowledged: 0,
        }
    }

    /// Reads the whole repo back.
    pub fn verify(&mut self, pfs: &Pfs) -> Result<()> {
        pfs.journal.probe()?;
        let mut stored = commits(pfs, self.name)?;
        stored.truncate(if self.is_input { usize::MAX } else { 1 });
        let found = History {
            is_open: stored.first().is_some_and(|head| head.finished.is_none()),
            commits: stored
                .iter()
                .rev()
                .map(|commit| files(&pfs.snapshot(&(&commit.key).into())?))
                .try_collect()?,
        };
        assert!(
            found == self.history || Some(&found) == self.in_doubt.as_ref(),
            "repo {} is not as it was acknowledged",
            self.name
        );
        (self.history, self.in_doubt) = (found, None);
        Ok(())
    }

    pub fn step(&mut self, pfs: &Pfs) -> Result<()> {
        if self.in_doubt.is_some() || self.rng.random_bool(0.1) {
            self.verify(pfs)?;
        }
        let mut after = self.history.clone();
        let outcome = self.act(pfs, &mut after);
        if !self.is_input {
            after.commits.drain(..after.commits.len().saturating_sub(1));
        }
        match outcome {
            Ok(()) => (self.history, self.acknowledged) = (after, self.acknowledged + 1),
            Err(Error::Refused(_)) => return Ok(()),
            Err(_) => self.in_doubt = Some(after),
        }
        outcome
    }

    /// Changes the model first, and then the store, in one transaction.
    fn act(&mut self, pfs: &Pfs, after: &mut History) -> Result<()> {
        let (key, stored, count) = (repo(self.name), commits(pfs, self.name)?, after.commits.len());
        let remove = |commit: &Commit, removal| {
            pfs.transact(|txn| {
                txn.removable_commits(&commit.key, true)
                    .and_then(|keys| txn.remove_commits(&keys, removal))
            })
        };
        match self.rng.random_range(0..12) {
            0..3 if after.is_open => {
                after.is_open = false;
                pfs.finish_commit(&stored[0].key, "", "")
            }
            0 if count > 0 => {
                after.commits.push(after.commits[count - 1].clone());
                after.is_open = true;
                pfs.transact(|txn| txn.start_commit(&key.branch("master"), None, "").map(drop))
            }
            3 | 4 if self.is_input && count > 1 => {
                let at = self.rng.random_range(0..count - 1);
                after.commits.remove(at);
                remove(&stored[count - 1 - at], Removal::Squash)
            }
            5 if self.is_input && count > 0 => {
                after.commits.pop();
                after.commits.resize(after.commits.len().max(1), Files::new());
                after.is_open = false;
                remove(&stored[0], Removal::Drop)
            }
            3 | 4 if !self.is_input => {
                *after = History::default();
                pfs.transact(|txn| txn.delete_repos(&[key], false).map(drop))
            }
            _ => self.write(pfs, after),
        }
    }

    fn write(&mut self, pfs: &Pfs, after: &mut History) -> Result<()> {
        let (writer, mut held) = (pfs.writer(), after.commits.last().cloned().unwrap_or_default());
        let mut changes = Changes::new(pfs, &writer);
        for _ in 0..self.rng.random_range(1..4) {
            let path = *["/a", "/b", "/c", "/d/a", "/d/b", "/d/e/a"].choose(&mut self.rng).unwrap();
            let (bytes, kind) =
                (CONTENTS.choose(&mut self.rng).unwrap(), self.rng.random_range(0..8));
            if kind == 0 {
                held.remove(path);
                changes.delete(path)?;
            } else if kind < 3 && !self.is_input {
                // The source may be squashed and collected before this write lands.
                let source = pfs.snapshot(&master("a"))?;
                let copied = files(&source)?;
                if !copied.is_empty() {
                    held.extend(
                        copied.into_iter().map(|(path, bytes)| (format!("/copy{path}"), bytes)),
                    );
                    changes.copy_from(&source, "/", "/copy", false)?;
                }
            } else {
                let old = held.remove(path).filter(|_| kind == 1).unwrap_or_default();
                held.insert(path.into(), [&old[..], bytes].concat().into());
                changes.write(path, false, kind == 1)?;
                changes.data(bytes.clone())?;
            }
        }
        let write = Write { create_repo: true, ..Write::new(master(self.name), changes.finish()?) };
        // Gives a collection time to run between the choice of what to leave out and the record.
        std::thread::sleep(std::time::Duration::from_millis(
            self.rng.random_range(0..12u64).saturating_sub(6),
        ));
        after.commits.pop_if(|_| after.is_open);
        after.commits.push(held);
        let retention = Retention { commits: (!self.is_input).then_some(2), days: None };
        pfs.write(&writer, &[write], |txn, _| txn.set_retention(&repo(self.name), retention))
            .map(drop)
    }
}
