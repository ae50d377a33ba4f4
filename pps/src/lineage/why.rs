use std::{collections::HashSet, sync::Arc};

use itertools::Itertools;
use tusk_auth::Caller;
use tusk_pfs::{
    Commit, CommitKey, Root, Snapshot,
    blobs::Hold,
    tree::{self, Item},
};

use super::Maker;
use crate::{DatumFile, DatumId, Error, Pps, Result, engine};

/// A node of the tree from a file back to its sources.
#[derive(Default)]
pub struct Origin {
    pub depth: u32,
    /// `None` if it stands for siblings that are left out.
    pub file: Option<DatumFile>,
    pub size: u64,
    pub maker: Option<Maker>,
    pub is_repeat: bool,
    /// Of a directory's files only the size is known.
    pub omitted: u64,
    pub gap: String,
}

struct Walk<'a, E> {
    pps: &'a Arc<Pps>,
    caller: &'a Caller,
    fan_in: usize,
    hold: Hold,
    datums: HashSet<(CommitKey, DatumId)>,
    directories: HashSet<(CommitKey, String)>,
    emit: &'a mut dyn FnMut(Origin) -> Result<(), E>,
}

/// Where a commit's files come from.
enum Source {
    Users,
    Job(CommitKey),
    Lost,
}

impl Pps {
    /// Follows at most `fan_in` of a datum's inputs, or of a directory's files.
    pub fn why<E: From<Error>>(
        self: &Arc<Self>,
        caller: &Caller,
        snapshot: &Snapshot,
        path: &str,
        fan_in: usize,
        emit: &mut dyn FnMut(Origin) -> Result<(), E>,
    ) -> Result<(), E> {
        let (path, item) = snapshot.item(path).map_err(Error::Store)?;
        let file =
            DatumFile { input: String::new(), commit: snapshot.commit.key.clone(), path, item };
        Walk {
            pps: self,
            caller,
            fan_in,
            hold: self.pfs.hold(),
            datums: HashSet::new(),
            directories: HashSet::new(),
            emit,
        }
        .visit(file, 0)
    }
}

impl<E: From<Error>> Walk<'_, E> {
    /// A user's commit in a pipeline's repo stands on a job's. Returns that one if it has the file too.
    fn inherited(&self, file: &DatumFile) -> Result<Option<CommitKey>> {
        let (pfs, key) = (&self.pps.pfs, &file.commit);
        let own = pfs.read(|view| {
            let has_jobs = view
                .find_repo(&key.repo)?
                .is_some_and(|repo| repo.managed_branch.is_some() && !repo.is_fed);
            Ok::<_, Error>(
                view.find_commit(key)?.filter(|commit| has_jobs && commit.provenance.is_empty()),
            )
        })?;
        let Some(own) = own.filter(|_| file.item.file().is_some()) else {
            return Ok(Some(key.clone()));
        };
        let made = pfs.ancestry(own).filter_ok(|commit| commit.is_output).next().transpose()?;
        let Some(made) = made else { return Ok(None) };
        let found = pfs.snapshot(&(&made.key).into())?.find(&file.path)?;
        Ok(found.filter(|(_, item)| *item == file.item).map(|_| made.key))
    }

    /// A commit whose job is running or has failed holds the output of an earlier one.
    fn source(&self, file: &DatumFile) -> Result<Source> {
        let Some(key) = self.inherited(file)? else { return Ok(Source::Users) };
        self.pps.pfs.read(|view| {
            let Some(mut commit) = view.find_commit(&key)? else { return Ok(Source::Lost) };
            let is_output = |commit: &Commit| {
                commit.is_output
                    || (commit.tree.is_none()
                        && commit.provenance.iter().any(|pin| !pin.branch.repo.is_user()))
            };
            commit.tree.into_iter().for_each(|tree| self.hold.keep(Root::names(tree)));
            if !is_output(&commit) {
                return Ok(Source::Users);
            }
            let mut held = None;
            loop {
                held = held.or(commit.tree);
                match commit.parent_key() {
                    _ if commit.finished.is_some() && commit.error.is_empty() => {
                        return Ok(if commit.tree == held {
                            Source::Job(commit.key)
                        } else {
                            Source::Lost
                        });
                    }
                    Some(parent) => commit = view.commit(&parent)?,
                    None => return Ok(Source::Lost),
                }
            }
        })
    }

    /// Fills in the node's maker, and returns the inputs that are to follow it.
    fn explain(
        &mut self,
        file: &DatumFile,
        job: &CommitKey,
        node: &mut Origin,
    ) -> Result<Vec<DatumFile>> {
        let Some(datums) = self.pps.find_datums(job)? else {
            node.gap = format!("job {job} was deleted");
            return Ok(Vec::new());
        };
        if self.pps.authorize_details(self.caller, job).is_err() {
            node.gap = format!("you may not read all inputs of {}", job.repo);
            return Ok(Vec::new());
        }
        let owners = datums.job.as_ref().map(|job| job.trace.owners).unwrap_or_default();
        let id = engine::owner(&*datums.writer, owners, &file.path)?
            .ok_or_else(|| Error::refused(format!("job {job} has no record of {}", file.path)))?;
        let now = datums.get(&id.to_string())?;
        let (maker, then) = self.pps.maker(job, &now)?;
        node.is_repeat = !self.datums.insert((maker.job.clone(), id));
        let then = then.filter(|_| self.pps.authorize_details(self.caller, &maker.job).is_ok());
        if then.is_none() {
            node.gap = format!(
                "job {}, which ran it, was squashed or deleted, or is closed to you; below are the equal inputs of job {}",
                maker.job.id, job.id
            );
        }
        node.maker = Some(maker);
        Ok(if node.is_repeat { Vec::new() } else { then.map_or(now.files, |(then, _)| then.files) })
    }

    fn visit(&mut self, file: DatumFile, depth: u32) -> Result<(), E> {
        let mut node = Origin { depth, size: file.item.size(), ..Origin::default() };
        let (mut below, source) = (Vec::new(), self.source(&file)?);
        let mut rest = Origin { depth: depth + 1, ..Origin::default() };
        match (source, file.item) {
            (Source::Lost, _) => {
                node.gap = "the commit that made it was squashed, or has expired".into()
            }
            (_, Item::Directory(_))
                if !self.directories.insert((file.commit.clone(), file.path.clone())) =>
            {
                node.is_repeat = true
            }
            (_, Item::Directory(_)) => {
                let (pps, path, commit, item) =
                    (self.pps, file.path.clone(), file.commit.clone(), file.item);
                (self.emit)(Origin { file: Some(file), ..node })?;
                rest.size = item.size();
                for (count, found) in tree::files(&*pps.pfs.blobs, &path, item).enumerate() {
                    let (path, inside) = found.map_err(Error::Store)?;
                    if count == self.fan_in {
                        return (self.emit)(rest);
                    }
                    rest.size -= inside.content.size;
                    self.visit(
                        DatumFile {
                            input: String::new(),
                            commit: commit.clone(),
                            path,
                            item: Item::File(inside),
                        },
                        depth + 1,
                    )?;
                }
                return Ok(());
            }
            (Source::Job(job), _) => below = self.explain(&file, &job, &mut node)?,
            (Source::Users, _) => {}
        }
        (self.emit)(Origin { file: Some(file), ..node })?;
        let omitted = below.split_off(self.fan_in.min(below.len()));
        below.into_iter().try_for_each(|input| self.visit(input, depth + 1))?;
        (rest.omitted, rest.size) =
            (omitted.len() as u64, omitted.iter().map(|file| file.item.size()).sum());
        if omitted.is_empty() { Ok(()) } else { (self.emit)(rest) }
    }
}
