//! Turns the ways to name a commit into the commit.

use std::fmt;

use crate::{Commit, CommitId, CommitKey, Error, RepoKey, Result, check_name, journal::View};

/// A branch name or commit ID, with an optional ancestry suffix: `^`, `^N`, `~N`, `.N` or `.N^M`.
#[derive(Clone, Debug)]
pub struct CommitRef {
    pub repo: RepoKey,
    pub name: String,
}

impl fmt::Display for CommitRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.repo, self.name)
    }
}

impl From<&CommitKey> for CommitRef {
    fn from(key: &CommitKey) -> Self {
        Self { repo: key.repo.clone(), name: key.id.to_string() }
    }
}

struct Parsed<'a> {
    base: &'a str,
    /// Counts from the root, which is 1.
    from_root: Option<u64>,
    back: u64,
}

fn parse_count(digits: &str) -> Option<u64> {
    digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok())?
}

impl CommitRef {
    fn parse(&self) -> Option<Parsed<'_>> {
        let (rest, carets) =
            self.name.split_at(self.name.find(['^', '~']).unwrap_or(self.name.len()));
        let back = if carets.bytes().all(|byte| byte == carets.as_bytes()[0]) {
            carets.len() as u64
        } else {
            parse_count(&carets[1..])?
        };
        let (base, from_root) = match rest.split_once('.') {
            Some((base, count)) if CommitId::parse(base).is_none() => {
                (base, Some(parse_count(count)?))
            }
            _ => (rest, None),
        };
        check_name(base).ok().map(|()| Parsed { base, from_root, back })
    }

    /// The branch, if that is all there is to the reference.
    pub(crate) fn plain_branch(&self) -> Option<&str> {
        (check_name(&self.name).is_ok() && CommitId::parse(&self.name).is_none())
            .then_some(&self.name)
    }
}

impl View<'_> {
    pub fn resolve(&self, reference: &CommitRef) -> Result<Commit> {
        let repo = &reference.repo;
        self.repo(repo)?;
        let Parsed { base, from_root, mut back } = reference.parse().ok_or_else(|| {
            Error::Invalid(format!(
                "{reference} is not a commit reference; write a branch or an ID after the @, \
                 with ^ or ^N for an ancestor, or .N for a branch's Nth commit"
            ))
        })?;
        let mut commit = match CommitId::parse(base) {
            Some(id) => self.commit_in_set(repo.commit(id))?,
            None => self.head(&repo.branch(base))?,
        };
        let beyond = || Error::AncestorNotFound(reference.to_string());
        if let Some(position) = from_root {
            let (mut length, mut parent) = (1u64, commit.parent_key());
            while let Some(key) = parent {
                (length, parent) = (length + 1, self.commit(&key)?.parent_key());
            }
            back = back.saturating_add(length.checked_sub(position).ok_or_else(beyond)?);
        }
        for _ in 0..back {
            commit = self.commit(&commit.parent_key().ok_or_else(beyond)?)?;
        }
        Ok(commit)
    }

    /// A repo that did not move in a set is at the commit that the set was made from.
    fn commit_in_set(&self, key: CommitKey) -> Result<Commit> {
        if let Some(commit) = self.find_commit(&key)? {
            return Ok(commit);
        }
        let mut used = self.commit_set_with_provenance(key.id)?;
        used.retain(|commit| commit.key.repo == key.repo);
        used.pop().ok_or(Error::CommitNotFound(key))
    }
}
