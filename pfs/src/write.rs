//! Lands staged changes on commits.
//!
//! New trees are built outside any transaction, so that a large write holds up only its own repo.
//! The transaction then checks that each base is still the one that was built on.

use std::collections::BTreeMap;

use itertools::Itertools;
use tusk_format::Hash;

use crate::{
    BranchKey, Changes, Commit, CommitId, CommitKey, CommitRef, Error, Pfs, Result, Root, Staged,
    Transaction,
    blobs::Writer,
    changes::edit,
    journal::{Order, View},
    map::Map,
    path,
    tree::{self, File, Tree},
    write_times::LoggedFile,
};

/// A write of at most this many operations to an open commit goes to its edit log, which costs a
/// row where editing the tree costs a node per level.
const MAX_LOGGED_OPERATIONS: u64 = 8;
const MAX_LOGGED_WRITES: u32 = 1024;

pub struct Write {
    pub target: CommitRef,
    pub changes: Staged,
    pub create_repo: bool,
    pub author: String,
    /// The directory that the changes were worked out against, and the hash that it must still have.
    /// Such a write never goes to an edit log.
    pub mirror: Option<(String, Hash)>,
    /// Whether it makes no commit if it changes nothing.
    pub is_optional: bool,
}

impl Write {
    pub fn new(target: CommitRef, changes: Staged) -> Self {
        Self {
            target,
            changes,
            create_repo: false,
            author: String::new(),
            mirror: None,
            is_optional: false,
        }
    }

    /// Returns `tree` with the changes. Fails if the mirrored directory has changed meanwhile.
    fn apply_to(&self, writer: &Writer, tree: Tree) -> Result<Tree> {
        if let Some((directory, hash)) = &self.mirror
            && tree::directory(writer, tree, directory)?.hash != *hash
        {
            return Err(Error::Conflict(self.target.clone()));
        }
        self.changes.apply(writer, tree)
    }
}

#[derive(PartialEq)]
enum Base {
    Open(Box<Commit>, Tree),
    Head(BranchKey, Option<CommitId>, Tree),
}

enum Built {
    Tree(Tree),
    OpenTree { tree: Tree, write_times: Map },
    Log(BTreeMap<String, Option<File>>),
}

impl View<'_> {
    fn base(&self, target: &CommitRef, create_repo: bool) -> Result<Base> {
        let branch = target.plain_branch().map(|name| target.repo.branch(name));
        if let Some(branch) = &branch
            && self.find_branch(branch)?.is_none()
            && (create_repo || self.repo(&target.repo).is_ok())
        {
            if self.find_repo(&target.repo)?.is_some() {
                self.check_takes_commits(branch)?;
            }
            return Ok(Base::Head(branch.clone(), None, Tree::default()));
        }
        let commit = self.resolve(target)?;
        match branch {
            _ if commit.finished.is_none() && self.is_managed(&commit.branch_key())? => {
                Err(Error::OutputBranch(commit.branch_key()))
            }
            _ if commit.finished.is_none() => {
                let tree = self.tree_of(&commit)?;
                Ok(Base::Open(commit.into(), tree))
            }
            Some(branch) => {
                self.check_takes_commits(&branch)?;
                let tree = self.last_good_tree(&target.repo, Some(commit.key.id))?;
                Ok(Base::Head(branch, Some(commit.key.id), tree))
            }
            None => Err(Error::CommitFinished(commit.key)),
        }
    }
}

impl Pfs {
    /// Refuses now a target that `write` would refuse after the whole upload.
    pub fn check_writable(&self, target: &CommitRef, create_repo: bool) -> Result<()> {
        self.read(|view| view.base(target, create_repo).map(drop))
    }

    /// Applies the writes, then `also`, in one transaction. `writer` holds their content.
    pub fn write<T, E: From<Error>>(
        &self,
        writer: &Writer,
        writes: &[Write],
        mut also: impl FnMut(&mut Transaction, &[Commit]) -> Result<T, E>,
    ) -> Result<(Vec<Commit>, T), E> {
        if let Some(repo) = writes.iter().map(|write| &write.target.repo).duplicates().next() {
            return Err(
                Error::Invalid(format!("one change can write to repo {repo} only once")).into()
            );
        }
        let lock = self.lock(writes.iter().map(|write| write.target.repo.clone()).collect());
        let bases = |view: &View| {
            writes
                .iter()
                .map(|write| view.base(&write.target, write.create_repo))
                .collect::<Result<Vec<_>>>()
        };
        let mut sealed = Vec::new();
        loop {
            let seen = self.journal.peek(|view| {
                let seen = bases(view)?;
                for base @ (Base::Open(_, tree) | Base::Head(.., tree)) in &seen {
                    writer.hold.keep(Root::files(*tree));
                    if let Base::Open(commit, _) = base {
                        commit.pin_write_times(&writer.hold);
                    }
                }
                Ok::<_, Error>(seen)
            })?;
            let built: Vec<_> = writes
                .iter()
                .zip(&seen)
                .map(|(write, base)| self.build(writer, write, base))
                .try_collect()?;
            sealed.push(writer.seal()?);
            let (landed, ticket) = self.submit(|txn| {
                if bases(txn)? != seen {
                    return Ok::<_, E>(None);
                }
                sealed.iter().for_each(|sealed| txn.attach(sealed.clone()));
                let written: Vec<_> = itertools::izip!(writes, seen, built)
                    .map(|(write, base, built)| txn.land(write, base, built))
                    .try_collect()?;
                let value = also(txn, &written)?;
                Ok(Some((written, value)))
            })?;
            if let Some(landed) = landed {
                // The next writer of these repos can go ahead, and share the record.
                drop(lock);
                ticket.wait()?;
                return Ok(landed);
            }
        }
    }

    fn build(&self, writer: &Writer, write: &Write, base: &Base) -> Result<Built> {
        let (commit, tree) = match base {
            Base::Head(.., tree) => return Ok(Built::Tree(write.apply_to(writer, *tree)?)),
            Base::Open(commit, tree) => (commit, *tree),
        };
        if write.mirror.is_none()
            && let Some(rows) = self.as_log_rows(writer, &write.changes, commit, tree)?
        {
            return Ok(Built::Log(rows));
        }

        let log: Vec<(String, Option<LoggedFile>)> =
            self.journal.peek(|view| view.all(&commit.edit_rows()))?;
        let folded_tree = edit(writer, tree, |editor| {
            for (path, logged) in &log {
                editor.set(path, logged.as_ref().map(|logged| logged.file))?;
            }
            Ok(())
        })?;
        let tree = write.apply_to(writer, folded_tree)?;
        let write_times = self.update_write_times(writer, commit, &log, folded_tree, tree)?;
        Ok(Built::OpenTree { tree, write_times })
    }

    /// The log rows for a small write, unless it might collide, which only the tree can settle.
    fn as_log_rows(
        &self,
        writer: &Writer,
        changes: &Staged,
        commit: &Commit,
        tree: Tree,
    ) -> Result<Option<BTreeMap<String, Option<File>>>> {
        let is_small = (1..=MAX_LOGGED_OPERATIONS).contains(&changes.count());
        if !is_small || changes.touches_directories || commit.logged >= MAX_LOGGED_WRITES {
            return Ok(None);
        }
        let log = commit.edit_rows();
        let mut rows = BTreeMap::new();
        let file_at = |rows: &BTreeMap<String, Option<File>>, path: &str| match rows.get(path) {
            Some(file) => Ok(*file),
            None => match self.journal.peek(|view| view.get(&format!("{log}{path}")))? {
                Some(logged) => Ok(logged),
                None => tree::file(writer, tree, path),
            },
        };
        for operation in changes.operations() {
            let (_, path, operation) = operation?;
            let below = format!("{log}{path}/");
            let mut may_collide = !tree::directory(writer, tree, &path)?.is_empty()
                || self
                    .journal
                    .peek(|view| view.first::<Option<File>>(&below, Order::Ascending))?
                    .is_some();
            for ancestor in path::ancestors(&path) {
                may_collide |= file_at(&rows, ancestor)?.is_some();
            }
            if may_collide {
                return Ok(None);
            }
            let file = operation.on_file(writer, file_at(&rows, &path)?)?;
            rows.insert(path, file);
        }
        Ok(Some(rows))
    }

    /// Moves an open commit's edit log into its tree, and lets `then` change the commit in the same
    /// transaction.
    pub(crate) fn fold<T>(
        &self,
        key: &CommitKey,
        then: impl Fn(&mut Transaction, &Commit) -> Result<T>,
    ) -> Result<T> {
        let writer = self.writer();
        let nothing = Write::new(key.into(), Changes::new(self, &writer).finish()?);
        self.write(&writer, &[nothing], |txn, written| then(txn, &written[0]))
            .map(|(_, value)| value)
    }

    /// Under the repo's lock, since a write could not tell a cleared log from the one that it read.
    pub fn clear_commit(&self, key: &CommitKey) -> Result<()> {
        let _lock = self.lock(vec![key.repo.clone()]);
        self.transact(|txn| txn.clear_commit(key))
    }

    /// See [`Transaction::finish_commit`].
    pub fn finish_commit(&self, key: &CommitKey, description: &str, error: &str) -> Result<()> {
        self.fold(key, |txn, _| txn.finish_commit(key, description, error))
    }
}

impl Transaction<'_, '_> {
    fn land(&mut self, write: &Write, base: Base, built: Built) -> Result<Commit> {
        self.actor.clone_from(&write.author);
        match (base, built) {
            (Base::Open(mut commit, _), built) => {
                let log = commit.edit_rows();
                match built {
                    Built::Log(rows) => {
                        let written = Some(self.now());
                        for (path, file) in rows {
                            let logged = file.map(|file| LoggedFile { file, written });
                            self.put(format!("{log}{path}"), &logged);
                        }
                        commit.logged += 1;
                    }
                    Built::OpenTree { tree, write_times } => {
                        self.delete_below(&format!("{log}/"))?;
                        (commit.tree, commit.logged) = (Some(tree), 0);
                        commit.write_times = Some(write_times).filter(|times| !times.is_empty());
                    }
                    Built::Tree(_) => unreachable!("an open commit's tree has write times"),
                }
                self.put_commit(&commit);
                Ok(*commit)
            }
            (Base::Head(branch, head, before), Built::Tree(tree)) => {
                if self.find_repo(&branch.repo)?.is_none() {
                    self.create_repo(&branch.repo, "")?;
                }
                let unchanged = head.filter(|_| write.is_optional && tree == before);
                match unchanged.map(|id| self.commit(&branch.repo.commit(id))).transpose()? {
                    Some(head) if head.error.is_empty() => Ok(head),
                    _ => self.commit_tree(&branch, tree),
                }
            }
            (Base::Head(..), _) => {
                unreachable!("only an open commit has an edit log or write times")
            }
        }
    }
}
