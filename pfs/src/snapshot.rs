use std::{ops::Bound, sync::Arc};

use crate::{
    Commit, CommitRef, Error, Pfs, Result, Root,
    blobs::{Hold, Source},
    glob::Glob,
    journal::View,
    tree::{self, File, Item, Tree},
};

/// The files of a commit at one moment. They stay readable even if the commit is removed.
pub struct Snapshot {
    source: Arc<dyn Source + Send>,
    pub commit: Commit,
    pub tree: Tree,
    _hold: Hold,
}

impl Pfs {
    /// As [`Self::snapshot`], but a job's unfinished commit gives way to the last finished one.
    pub fn finished_snapshot(&self, reference: &CommitRef) -> Result<Snapshot> {
        let is_awaited = |commit: &Commit| {
            commit.finished.is_none() && !commit.provenance.is_empty() && commit.parent.is_some()
        };
        let named = self.read(|view| view.resolve(reference))?;
        if !(is_awaited(&named) && self.read(|view| view.is_managed(&named.branch_key()))?) {
            return self.snapshot(reference);
        }
        let found = self
            .ancestry(named)
            .find(|commit| !commit.as_ref().is_ok_and(is_awaited))
            .transpose()?;
        self.snapshot(&found.map_or(reference.clone(), |commit| (&commit.key).into()))
    }

    pub fn snapshot(&self, reference: &CommitRef) -> Result<Snapshot> {
        let hold = self.hold();
        let keep = |view: &View, commit: Commit| {
            let tree = view.tree_of(&commit)?;
            hold.keep(Root::files(tree));
            commit.pin_write_times(&hold);
            Ok::<_, Error>((commit, tree))
        };
        let (mut commit, mut tree) = self.read(|view| keep(view, view.resolve(reference)?))?;
        if commit.logged > 0 {
            (commit, tree) = match self.fold(&commit.key, |txn, commit| keep(txn, commit.clone())) {
                // Finishing folds too, but its record may still be on its way.
                Err(Error::CommitFinished(key)) => {
                    self.transact(|txn| keep(txn, txn.commit(&key)?))?
                }
                // It was removed meanwhile, and a branch may have another head by now.
                Err(Error::CommitNotFound(_)) => {
                    // Reads show the removal only once it is durable, which it never is if the store has failed.
                    self.transact(|_| Ok::<_, Error>(()))?;
                    return self.snapshot(reference);
                }
                folded => folded?,
            };
        }
        Ok(Snapshot::new(self.blobs.clone(), commit, tree, hold))
    }
}

impl Snapshot {
    pub fn new(source: Arc<dyn Source + Send>, commit: Commit, tree: Tree, hold: Hold) -> Self {
        Self { source, commit, tree, _hold: hold }
    }

    pub fn source(&self) -> &dyn Source {
        &*self.source
    }

    pub fn not_found(&self, path: &str) -> Error {
        let path = format!("/{}", path.trim_start_matches('/'));
        Error::FileNotFound { path, commit: self.commit.key.clone().into() }
    }

    /// The file or directory at a literal path, with the path in its stored form.
    pub fn find(&self, path: &str) -> Result<Option<(String, Item)>> {
        tree::find(self.source(), self.tree, path)
    }

    pub fn item(&self, path: &str) -> Result<(String, Item)> {
        self.find(path)?.ok_or_else(|| self.not_found(path))
    }

    /// The matches in path order, from `lower` on and below `upper`. An empty bound is open.
    pub fn glob<'g>(
        &'g self,
        glob: &'g Glob,
        [lower, upper]: [&'g str; 2],
    ) -> impl Iterator<Item = Result<(String, Item)>> + 'g {
        let matches = glob.matches_in(self.source(), self.tree, lower);
        matches.take_while(move |found| {
            upper.is_empty() || !found.as_ref().is_ok_and(|(path, _)| path.as_str() >= upper)
        })
    }

    /// Calls `visit` with the item at a literal path or, failing that, with each match of the path as a
    /// glob. A directory brings all below it. Nothing comes twice, or from outside the range.
    pub fn expand<E: From<Error>>(
        &self,
        path: &str,
        [lower, upper]: [&str; 2],
        mut visit: impl FnMut(String, Item) -> Result<(), E>,
    ) -> Result<(), E> {
        let literal = self.find(path)?;
        let glob = literal
            .is_none()
            .then(|| Glob::new(path))
            .transpose()
            .map_err(|_| self.not_found(path))?;
        let mut last = None::<String>;
        for top in literal
            .map(Ok)
            .into_iter()
            .chain(glob.iter().flat_map(|glob| self.glob(glob, ["", upper])))
        {
            let (path, item) = top?;
            if last.as_ref().is_some_and(|last| last.ends_with('/') && path.starts_with(last)) {
                continue;
            }
            let below = tree::walk(self.source(), &path, item.tree()).from(Bound::Included(lower));
            for found in
                (path.as_str() >= lower).then(|| Ok((path.clone(), item))).into_iter().chain(below)
            {
                match found? {
                    (path, item) if upper.is_empty() || path.as_str() < upper => visit(path, item)?,
                    _ => break,
                }
            }
            last = Some(path);
        }
        last.map(drop).ok_or_else(|| self.not_found(path).into())
    }

    /// The file at a literal path or, failing that, the only match of the path as a glob.
    pub fn one_file(&self, path: &str, range: [&str; 2]) -> Result<(String, File)> {
        let is_in_range = |(path, _): &(String, Item)| {
            path.as_str() >= range[0] && (range[1].is_empty() || path.as_str() < range[1])
        };
        let matches = match self.find(path)? {
            Some(found) => Vec::from_iter(Some(found).filter(is_in_range)),
            None => Glob::new(path)
                .iter()
                .flat_map(|glob| self.glob(glob, range))
                .take(2)
                .collect::<Result<_>>()?,
        };
        match &matches[..] {
            [] => Err(self.not_found(path)),
            [(path, Item::File(file))] => Ok((path.clone(), *file)),
            [_] => Err(Error::Invalid(format!("{path} is a directory. Use GetFileTAR instead"))),
            _ => {
                Err(Error::Invalid(format!("{path} matches several files. Use GetFileTAR instead")))
            }
        }
    }
}
