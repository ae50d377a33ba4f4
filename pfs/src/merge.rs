//! Three-way merges by path. They move no bytes, and cost what has changed since the histories met.

use std::collections::HashMap;

use itertools::Itertools;
use tusk_format::{Content, Hash};

use crate::{
    BranchKey, Changes, Commit, CommitId, CommitKey, Error, Pfs, RepoKey, Result, Root,
    blobs::Writer,
    check_text,
    merge_base::MergeBases,
    path,
    tree::{self, File, Item, Tree},
};

const LISTED_CONFLICTS: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Ours,
    Theirs,
}

pub struct MergeOptions {
    pub prefer: Option<Side>,
    pub description: String,
    pub author: String,
}

#[derive(Default)]
pub struct Merged {
    /// Unset if there was nothing to do, or a conflict was not settled.
    pub commit: Option<CommitKey>,
    pub changed_files: u64,
    pub conflict_count: u64,
    pub conflicts: Vec<String>,
}

/// What a path gets that both sides have changed.
#[derive(Clone, Copy, PartialEq)]
enum Settlement {
    Take(Side),
    /// A file that equals no other. It is for a base that is made of several.
    Mark,
}

struct Merger<'a> {
    pfs: &'a Pfs,
    writer: &'a Writer,
    repo: &'a RepoKey,
    bases: HashMap<Vec<CommitId>, Tree>,
}

impl Merger<'_> {
    /// What a commit's children build on.
    fn files_of(&self, id: Option<CommitId>) -> Result<Tree> {
        self.pfs.read(|view| {
            view.last_good_tree(self.repo, id)
                .inspect(|tree| self.writer.hold.keep(Root::files(*tree)))
        })
    }

    /// Returns the files of the merge base. Fails unless all of `bases` are known and still exist.
    fn get_base_tree(&mut self, bases: &MergeBases) -> Result<Tree> {
        for &id in &bases.ids {
            if self.pfs.read(|view| view.find_commit(&self.repo.commit(id)))?.is_none() {
                return Err(refuse_without_base(&format!(
                    "the merge base {id} was squashed or has expired"
                )));
            }
        }
        if bases.may_be_incomplete {
            return Err(refuse_without_base(
                "a commit that may be the merge base was squashed or has expired",
            ));
        }
        self.base(&bases.ids)
    }

    /// Where two branches have each merged the other, they met in several commits, and the base is their merge.
    fn base(&mut self, points: &[CommitId]) -> Result<Tree> {
        let Some((last, rest)) = points.split_last() else { return Ok(Tree::default()) };
        if let Some(known) = self.bases.get(points) {
            return Ok(*known);
        }
        let mut tree = self.files_of(Some(*last))?;
        if !rest.is_empty() {
            let older = self.pfs.read(|view| view.find_merge_bases(self.repo, [rest, &[*last]]))?;
            let [older, others] = [self.get_base_tree(&older)?, self.base(rest)?];
            tree =
                self.three_way([older, others, tree], Settlement::Mark, &mut Merged::default())?;
        }
        self.bases.insert(points.into(), tree);
        Ok(tree)
    }

    /// Applies to `ours` what leads from `base` to `theirs`.
    fn three_way(
        &self,
        [base, ours, theirs]: [Tree; 3],
        settlement: Settlement,
        report: &mut Merged,
    ) -> Result<Tree> {
        let (writer, mut tree) = (self.writer, ours);
        let marker = Item::File(File {
            content: Content { hash: Hash::of_value(&(base, ours, theirs)), ..Content::empty() },
            executable: false,
        });
        // Deletes come first, since a path may go from file to directory.
        for is_delete in [true, false] {
            let mut changes = Changes::new(self.pfs, writer);
            for change in tree::diff(writer, "/", base, theirs)
                .filter_ok(|change| !change.is_directory() && change.new.is_none() == is_delete)
            {
                let tree::Change { path, old, mut new } = change?;
                let own = tree::file(writer, tree, &path)?.map(Item::File);
                if own == new {
                    continue;
                }
                let obstacle = if own.is_none() { self.obstacle(tree, &path)? } else { None };
                if own != old || obstacle.is_some() {
                    report.conflict_count += 1;
                    report
                        .conflicts
                        .extend((report.conflicts.len() < LISTED_CONFLICTS).then(|| path.clone()));
                    match settlement {
                        Settlement::Take(Side::Ours) => continue,
                        Settlement::Take(Side::Theirs) => {}
                        Settlement::Mark => new = Some(marker),
                    }
                }
                obstacle.map_or(Ok(()), |obstacle| changes.delete(&obstacle))?;
                match new {
                    Some(file) => changes.copy(&path, file, false)?,
                    None => changes.delete(&path)?,
                }
                report.changed_files += 1;
            }
            tree = changes.finish()?.apply(writer, tree)?;
        }
        report.conflicts.sort();
        Ok(tree)
    }

    /// The directory at a path, or the file above it, that leaves no room for a file there.
    fn obstacle(&self, tree: Tree, path: &str) -> Result<Option<String>> {
        if !tree::directory(self.writer, tree, path)?.is_empty() {
            return Ok(Some(format!("{path}/")));
        }
        path::ancestors(path)
            .find_map(|above| {
                tree::file(self.writer, tree, above)
                    .map(|file| file.map(|_| above.to_owned()))
                    .transpose()
            })
            .transpose()
    }
}

fn refuse_without_base(cause: &str) -> Error {
    Error::Refused(format!(
        "{cause}, so the changes of the two sides cannot be told apart; add --no-base to merge them as unrelated, which deletes no file"
    ))
}

fn finished(commit: Commit) -> Result<Commit> {
    match commit.finished {
        Some(_) => Ok(commit),
        None => Err(Error::Refused(format!("commit {} has not been finished", commit.key))),
    }
}

impl Pfs {
    /// With `has_base` false, the histories count as unrelated.
    pub fn merge(
        &self,
        source: Commit,
        into: &BranchKey,
        has_base: bool,
        options: &MergeOptions,
    ) -> Result<Merged> {
        let source = finished(source)?.key.id;
        self.commit_merge(into, Some(source), options, |merger, head| {
            let bases =
                self.read(|view| view.find_merge_bases(&into.repo, [&[head], &[source]]))?;
            if bases.ids == [source] {
                return Ok(None);
            }
            Ok(Some([
                if has_base { merger.get_base_tree(&bases)? } else { Tree::default() },
                merger.files_of(Some(source))?,
            ]))
        })
    }

    pub fn revert(&self, commit: Commit, on: &BranchKey, options: &MergeOptions) -> Result<Merged> {
        let commit = finished(commit)?;
        if commit.has_absorbed {
            return Err(Error::Refused(format!(
                "the parent of commit {} was squashed or has expired, so its own changes cannot be told from older ones; delete or put the files instead",
                commit.key
            )));
        }
        self.commit_merge(on, None, options, |merger, _| {
            Ok(Some([merger.files_of(Some(commit.key.id))?, merger.files_of(commit.parent)?]))
        })
    }

    /// `sides` gives the base and theirs for a head, unless there is nothing to do.
    fn commit_merge(
        &self,
        into: &BranchKey,
        source: Option<CommitId>,
        options: &MergeOptions,
        sides: impl Fn(&mut Merger, CommitId) -> Result<Option<[Tree; 2]>>,
    ) -> Result<Merged> {
        let (writer, description) = (self.writer(), check_text(&options.description)?);
        let _lock = self.lock(vec![into.repo.clone()]);
        let mut merger =
            Merger { pfs: self, writer: &writer, repo: &into.repo, bases: HashMap::new() };
        loop {
            // Waits for the writes that are on their way.
            let head = finished(self.transact(|txn| {
                txn.check_takes_commits(into)?;
                txn.ensure_merge_index(&into.repo)?;
                txn.head(into)
            })?)?
            .key
            .id;
            let mut report = Merged::default();
            let Some([base, theirs]) = sides(&mut merger, head)? else { return Ok(report) };
            let tree = merger.three_way(
                [base, merger.files_of(Some(head))?, theirs],
                Settlement::Take(options.prefer.unwrap_or(Side::Ours)),
                &mut report,
            )?;
            // A merge that changes nothing still has to be remembered.
            if (report.conflict_count > 0 && options.prefer.is_none())
                || (report.changed_files == 0 && source.is_none())
            {
                return Ok(Merged { changed_files: 0, ..report });
            }
            let sealed = writer.seal()?;
            report.commit = self.transact(|txn| {
                txn.attach(sealed);
                if txn.head_id(into)? != head {
                    return Ok::<_, Error>(None);
                }
                txn.check_takes_commits(into)?;
                txn.actor.clone_from(&options.author);
                let mut commit =
                    Commit { description: description.into(), ..txn.commit_tree(into, tree)? };
                if let Some(source) = source {
                    // Fails if the source was removed while the tree was built.
                    txn.commit(&into.repo.commit(source))?;
                    txn.add_merged_ancestor(&mut commit, source);
                }
                txn.put_commit(&commit);
                Ok(Some(commit.key))
            })?;
            if report.commit.is_some() {
                return Ok(report);
            }
        }
    }
}
