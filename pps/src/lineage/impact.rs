//! The datums that depend on some files are those that would change if the files were taken away.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use tusk_auth::{Caller, Permission};
use tusk_pfs::{
    Branch, BranchKey, Changes, CommitKey, RepoKey, Root, Snapshot, Time,
    blobs::Writer,
    journal::View,
    tree::{self, Item, Tree},
};

use crate::{
    DatumId, DatumView, Datums, Error, Jobs, Pipelines, Pps, Result,
    datum::Entry,
    input::{Inputs, Leaf, Updater},
};

pub enum Effect {
    File {
        commit: CommitKey,
        path: String,
        size: u64,
    },
    /// A job has read this path of a commit, where some of what was asked about or made from it is.
    Read {
        job: CommitKey,
        input: CommitKey,
        path: String,
    },
    /// Why a pipeline's files are missing from the answer.
    Gap(RepoKey, String),
}

/// The pipelines, stopped or not, that a branch's commits come to, each with the start of the last that does, if there is one.
type Subscriptions = HashMap<BranchKey, Vec<(RepoKey, Option<Time>)>>;

fn subscriptions(view: &View) -> Result<Subscriptions> {
    let mut all = Subscriptions::new();
    for pipeline in view.pipelines()? {
        let mut add =
            |branch, until| all.entry(branch).or_default().push((pipeline.key.clone(), until));
        for Leaf { branch, .. } in
            Inputs::compile(&view.version(&pipeline.key, pipeline.version)?.spec)?.leaves
        {
            let mut next = view.find_branch(&branch)?;
            while let Some(Branch { key, trigger, .. }) = next {
                // A user may have moved it to another branch's commit.
                let head = view.head(&key)?;
                add(head.branch_key(), Some(head.started));
                next = trigger
                    .map(|trigger| view.find_branch(&key.repo.branch(&trigger.branch)))
                    .transpose()?
                    .flatten();
                add(key, None);
            }
        }
    }
    Ok(all)
}

pub(super) fn without(
    pps: &Pps,
    writer: &Writer,
    tree: Tree,
    path: &str,
) -> tusk_pfs::Result<Tree> {
    let mut changes = Changes::new(&pps.pfs, writer);
    tree::find(writer, tree, path)?.map_or(Ok(()), |(path, _)| changes.delete(&path))?;
    changes.finish()?.apply(writer, tree)
}

impl Pps {
    /// The datums of a job that succeeded whose inputs lose something to `take_away`. `writer` must hold the inputs.
    pub(super) fn dependents(
        &self,
        datums: &Datums,
        writer: &Writer,
        take_away: impl Fn(&Leaf, Tree) -> tusk_pfs::Result<Tree>,
    ) -> Result<(BTreeSet<DatumId>, Vec<Tree>)> {
        let (inputs, before) = (
            &datums.inputs,
            datums.job.as_ref().map(|job| job.trace.operators.clone()).unwrap_or_default(),
        );
        let trees = inputs
            .leaves
            .iter()
            .zip(before.trees())
            .map(|(leaf, tree)| take_away(leaf, tree))
            .collect::<tusk_pfs::Result<Vec<_>>>()?;
        let updater = Updater {
            pfs: &self.pfs,
            writer,
            inputs,
            trees: &trees,
            max_datums: u64::MAX,
            go_on: &|| Ok(()),
        };
        let mut changed = BTreeSet::new();
        updater.changed_datums(&before, &updater.update(&before)?, |id, _| {
            changed.insert(id);
            Ok(())
        })?;
        // A join's other datums can come and go too, when it loses or regains a partner.
        let mut kept = BTreeSet::new();
        for id in changed {
            kept.extend(
                datums
                    .find(id)?
                    .map(|datum| losing(writer, &trees, &datum))
                    .transpose()?
                    .filter(|lost| !lost.is_empty())
                    .map(|_| id),
            );
        }
        Ok((kept, trees))
    }

    /// A `reference` input may have changed since the datum ran.
    fn has_read(
        self: &Arc<Self>,
        job: &CommitKey,
        datums: &Datums,
        datum: &DatumView,
        lost: &[Entry],
    ) -> Result<bool> {
        if lost
            .iter()
            .any(|entry| !datums.inputs.leaf(entry).is_reference || entry.item.file().is_none())
        {
            return Ok(true);
        }
        Ok(self.maker(job, datum)?.1.is_none_or(|(then, _)| {
            then.entries.iter().any(|old| {
                lost.iter().any(|entry| (&entry.path, entry.item) == (&old.path, old.item))
            })
        }))
    }

    /// Of each pipeline, the newest job counts that read the commit and succeeded.
    pub fn impact<E: From<Error>>(
        self: &Arc<Self>,
        caller: &Caller,
        snapshot: &Snapshot,
        path: &str,
        emit: &mut dyn FnMut(Effect) -> Result<(), E>,
    ) -> Result<(), E> {
        let writer = self.pfs.writer();
        let start = snapshot
            .item(path)
            .and_then(|_| without(self, &writer, snapshot.tree, path))
            .map_err(Error::Store)?;
        let (mut queue, mut seen, mut gaps) = (
            VecDeque::from([(snapshot.commit.key.clone(), start)]),
            HashSet::new(),
            HashSet::new(),
        );
        let subscriptions = self.pfs.read(subscriptions)?;
        while let Some((input, rest)) = queue.pop_front() {
            let (jobs, missing) = self.readers(caller, &input, &subscriptions, &writer)?;
            for (repo, why) in missing.into_iter().filter(|gap| gaps.insert(gap.clone())) {
                emit(Effect::Gap(repo, why))?;
            }
            for (job, output) in jobs {
                let datums = self.datums(&job)?;
                let reads = |leaf: &Leaf| {
                    datums.pins.iter().any(|pin| pin.branch == leaf.branch && pin.commit() == input)
                };
                let (ids, trees) = self.dependents(&datums, &writer, |leaf, tree| {
                    Ok(if reads(leaf) { rest } else { tree })
                })?;
                let mut made = Changes::new(&self.pfs, &writer);
                for id in ids {
                    let datum = datums.get(&id.to_string())?;
                    let lost = losing(&writer, &trees, &datum)?;
                    if !self.has_read(&job, &datums, &datum, &lost)? {
                        continue;
                    }
                    for Entry { path, .. } in lost {
                        emit(Effect::Read { job: job.clone(), input: input.clone(), path })?;
                    }
                    if !seen.insert((job.clone(), id)) {
                        continue;
                    }
                    for file in tree::files(
                        &writer,
                        "/",
                        Item::Directory(datum.run.map(|run| run.output).unwrap_or_default()),
                    ) {
                        let (path, file) = file
                            .and_then(|(path, file)| made.delete(&path).map(|()| (path, file)))
                            .map_err(Error::Store)?;
                        emit(Effect::File { commit: job.clone(), path, size: file.content.size })?;
                    }
                }
                let rest = made
                    .finish()
                    .and_then(|made| made.apply(&writer, output))
                    .map_err(Error::Store)?;
                queue.extend((rest != output).then_some((job, rest)));
            }
        }
        Ok(())
    }

    /// The jobs to follow, each with its output, and the pipelines that cannot be followed.
    #[allow(clippy::type_complexity, reason = "two plain lists")]
    fn readers(
        &self,
        caller: &Caller,
        input: &CommitKey,
        subscriptions: &Subscriptions,
        writer: &Writer,
    ) -> Result<(Vec<(CommitKey, Tree)>, Vec<(RepoKey, String)>)> {
        let (found, expected) = self.pfs.read(|view| {
            let found =
                view.last_readers(input, |commit| commit.is_output && commit.error.is_empty())?;
            found
                .iter()
                .filter_map(|commit| commit.tree)
                .for_each(|tree| writer.hold.keep(Root::names(tree)));
            let commit = view.commit(input)?;
            let subscribers = subscriptions.get(&commit.branch_key()).into_iter().flatten();
            let reached =
                subscribers.filter(|(_, until)| until.is_none_or(|until| commit.started <= until));
            Ok::<_, Error>((found, reached.map(|(repo, _)| repo).collect::<BTreeSet<_>>()))
        })?;
        let why = format!(
            "it has no successful job that read {input}: that may be running, have failed, have been squashed, or never have been opened"
        );
        let mut gaps: Vec<_> = expected
            .into_iter()
            .filter(|repo| found.iter().all(|commit| commit.key.repo != **repo))
            .map(|repo| (repo.clone(), why.clone()))
            .collect();
        let mut jobs = Vec::new();
        for commit in found.into_iter().rev() {
            match self.pfs.read(|view| view.find_job(&commit.key))? {
                None => {
                    gaps.push((commit.key.repo, format!("its job {} was deleted", commit.key.id)))
                }
                Some(_) if self.authorize_details(caller, &commit.key).is_err() => {
                    gaps.push((commit.key.repo, "you may not read it, or all its inputs".into()))
                }
                Some(_) => jobs.push((commit.key, commit.tree.unwrap_or_default())),
            }
        }
        // Not even its name is for someone who cannot read it.
        for (repo, why) in &mut gaps {
            if !self.pfs.read(|view| caller.can(view, &*repo, Permission::RepoRead))? {
                (*repo, *why) = (
                    input.repo.clone(),
                    "a pipeline that you may not read has it as an input".into(),
                );
            }
        }
        Ok((jobs, gaps))
    }
}

/// The datum's entries that are not as they were in the trees.
fn losing(writer: &Writer, trees: &[Tree], datum: &DatumView) -> Result<Vec<Entry>> {
    let mut lost = Vec::new();
    for entry in &datum.entries {
        let now = tree::find(writer, trees[usize::from(entry.leaf)], &entry.path)?;
        lost.extend(now.is_none_or(|(_, item)| item != entry.item).then(|| entry.clone()));
    }
    Ok(lost)
}
