//! Jobs and their datums, as users see them.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;
use parking_lot::Mutex;
use tusk_auth::{Caller, Permission};
use tusk_format::Hash;
use tusk_pfs::{
    CommitId, CommitKey, CommitRef, Pin, RepoKey, Root, Time, Values,
    blobs::{Hold, Source, Writer},
    journal::Order,
    map::{self, Map, Row},
    tree::{Item, Tree},
};
use tusk_proto::pps::{CreatePipelineRequest, DatumState, Input};

use crate::{
    DatumId, Error, Job, JobState, Jobs, Pipelines, Pps, Result, Stats,
    datum::{Cause, Datum, Entries, Run, Stage, Verdict},
    engine::{self, Finished},
    input::{Inputs, Operators, Updater},
    pipeline, roots,
    spec::SpecError,
};

pub struct DatumView {
    pub id: DatumId,
    pub state: DatumState,
    /// The job that ran it, which for a skipped datum is an earlier one.
    pub job: Option<CommitKey>,
    pub stats: Option<Stats>,
    pub reason: String,
    /// The image that it ran in, if any.
    pub image_id: String,
    pub files: Vec<DatumFile>,

    /// Why it ran.
    pub cause: String,
    pub(crate) entries: Entries,
    pub(crate) fingerprint: Hash,
    pub(crate) run: Option<Run>,
}

#[derive(Clone)]
pub struct DatumFile {
    pub input: String,
    pub commit: CommitKey,
    pub path: String,
    pub item: Item,
}

pub struct Datums {
    pub(crate) pps: Arc<Pps>,
    /// None for a preview.
    pub job: Option<Job>,
    pub(crate) map: Map,
    pub(crate) inputs: Inputs,
    pub(crate) pins: Vec<Pin>,
    /// Results that are logged, but not in the map yet.
    logged: Map,
    /// The image of each job that has been asked about.
    images: Mutex<HashMap<CommitId, String>>,
    pub(crate) writer: Arc<Writer>,
}

/// Which datum wrote each file of a commit.
pub struct Owners {
    map: Map,
    _hold: Hold,
}

impl Owners {
    pub fn of(&self, source: &dyn Source, path: &str) -> Result<Option<DatumId>> {
        Ok(engine::owner(source, self.map, path)?)
    }
}

impl Pps {
    /// A pipeline's jobs by the time they were created, beginning beyond `after`.
    pub fn jobs_of(
        &self,
        pipeline: &RepoKey,
        after: Option<Time>,
        order: Order,
    ) -> Result<impl Iterator<Item = Result<Job>> + use<'_>> {
        self.pfs.read(|view| view.pipeline(pipeline))?;
        let commits = self.pfs.history(pipeline, after, order);
        Ok(commits
            .filter_map(|commit| self.pfs.read(|view| view.find_job(&commit?.key)).transpose()))
    }

    /// The same for all pipelines.
    pub fn all_jobs(
        &self,
        after: Option<Time>,
        order: Order,
    ) -> Result<impl Iterator<Item = Result<Job>> + use<'_>> {
        let pipelines = self.pfs.read(|view| view.pipelines())?;
        Ok(self.jobs_among(pipelines.into_iter().map(|pipeline| pipeline.key), after, order))
    }

    pub fn jobs_among<P: Iterator<Item = RepoKey>>(
        &self,
        pipelines: P,
        after: Option<Time>,
        order: Order,
    ) -> impl Iterator<Item = Result<Job>> + use<'_, P> {
        pipelines.filter_map(|key| self.jobs_of(&key, after, order).ok()).kmerge_by(
            move |a: &Result<Job>, b: &Result<Job>| match (a, b) {
                (Ok(a), Ok(b)) => (a.created < b.created) == (order == Order::Ascending),
                (a, _) => a.is_err(),
            },
        )
    }

    /// The jobs of each commit set that has any.
    pub fn job_sets(
        &self,
        after: Option<Time>,
        order: Order,
    ) -> impl Iterator<Item = Result<Vec<Job>>> {
        let sets =
            self.pfs.commit_sets(after, order).map(|id| self.pfs.read(|view| view.job_set(id?)));
        sets.filter_ok(|jobs| !jobs.is_empty())
    }

    /// `None` unless the commit is the output of a job that succeeded.
    pub fn owners(&self, commit: &CommitKey) -> Result<Option<Owners>> {
        let hold = self.pfs.hold();
        let keep = |job: Job| {
            hold.keep(Root::Map(job.trace.owners, Values::Nothing));
            job.trace.owners
        };
        let map = self.pfs.read(|view| view.find_job(commit).map(|job| job.map(keep)))?;
        Ok(map.filter(|map| !map.is_empty()).map(|map| Owners { map, _hold: hold }))
    }

    pub fn datums(self: &Arc<Self>, key: &CommitKey) -> Result<Datums> {
        let writer = self.pfs.writer();
        let (job, version, pins, batches) = self.pfs.read(|view| {
            let job = view.job(key)?;
            let is_latest = pipeline::state(view, &key.repo)?.job == Some(key.id);
            let batches = if is_latest {
                view.values(&pipeline::result_rows(&key.repo))?
            } else {
                Vec::new()
            };
            batches
                .iter()
                .copied()
                .map(roots::results)
                .chain(job.roots())
                .for_each(|root| writer.hold.keep(root));
            let version = view.version(&key.repo, job.version)?;
            Ok::<_, Error>((job, version, view.commit(key)?.provenance, batches))
        })?;
        let logged = map::apply(
            &writer,
            Map::default(),
            Finished::gather(&self.pfs, &writer, &batches, &[])?,
        )?;
        Ok(Datums {
            pps: self.clone(),
            map: job.datums,
            job: Some(job),
            inputs: Inputs::compile(&version.spec)?,
            pins,
            logged,
            images: Mutex::default(),
            writer: writer.into(),
        })
    }

    /// The datums that an input would have over the current heads.
    pub fn preview(self: &Arc<Self>, caller: &Caller, input: Input) -> Result<Datums> {
        let mut inputs =
            Inputs::compile(&CreatePipelineRequest { input: Some(input), ..Default::default() })?;
        let (pfs, writer, mut pins, mut trees) =
            (&*self.pfs, self.pfs.writer(), Vec::new(), Vec::new());
        for leaf in &mut inputs.leaves {
            if leaf.cron.is_some() {
                return Err(SpecError::new("input", "can't list datums with a cron input, since it has none before the pipeline exists").into());
            }
            let name = leaf.trigger.as_ref().map_or(&leaf.branch.name, |trigger| &trigger.branch);
            let (repo, mut tree) = (&leaf.branch.repo, Tree::default());
            pfs.read(|view| caller.require(view, repo, Permission::RepoRead).and(view.repo(repo)))?;
            if pfs.read(|view| view.find_branch(&repo.branch(name)))?.is_some() {
                let snapshot =
                    pfs.snapshot(&CommitRef { repo: repo.clone(), name: name.clone() })?;
                writer.hold.keep(Root::names(snapshot.tree));
                pins.push(Pin { branch: leaf.branch.clone(), id: snapshot.commit.key.id });
                tree = snapshot.tree;
            }
            trees.push(tree);
        }
        let updater = Updater {
            pfs,
            writer: &writer,
            inputs: &inputs,
            trees: &trees,
            max_datums: self.settings.max_datums,
            go_on: &|| Ok(()),
        };
        let (none, mut datums) = (Operators::default(), pfs.sorter());
        updater.changed_datums(&none, &updater.update(&none)?, |id, entries| {
            datums.push(
                &id.0,
                &Datum {
                    entries: entries.unwrap_or_default(),
                    fingerprint: Hash::default(),
                    stage: Stage::Pending { placed: Tree::default() },
                    cause: Cause::New,
                },
            )
        })?;
        let map = map::apply(&writer, Map::default(), datums)?;
        Ok(Datums {
            pps: self.clone(),
            job: None,
            map,
            inputs,
            pins,
            logged: Map::default(),
            images: Mutex::default(),
            writer: writer.into(),
        })
    }
}

impl Datums {
    /// In ID order, beginning beyond `after`.
    pub fn list(
        &self,
        after: Option<DatumId>,
        order: Order,
    ) -> impl Iterator<Item = Result<DatumView>> {
        let rows = map::scan_in(&*self.writer, self.map, after.as_ref().map(|id| &id.0[..]), order);
        rows.map(|row| self.view(&row?)).filter_ok(move |datum| Some(datum.id) != after)
    }

    pub fn find(&self, id: DatumId) -> Result<Option<DatumView>> {
        map::get(&*self.writer, self.map, &id.0)?.map(|row| self.view(&row)).transpose()
    }

    pub fn get(&self, id: &str) -> Result<DatumView> {
        let found = id.parse().ok().map(|id| self.find(id)).transpose()?.flatten();
        found.ok_or_else(|| match &self.job {
            Some(job) => Error::DatumNotFound(id.into(), job.key.clone().into()),
            None => tusk_pfs::Error::NotFound(format!("datum {id}")).into(),
        })
    }

    fn image_of(&self, job: CommitKey) -> String {
        let look_up = || {
            let version =
                self.pps.pfs.read(|view| view.version(&job.repo, view.job(&job)?.version));
            version.ok().and_then(|version| version.image).map(|image| image.id).unwrap_or_default()
        };
        self.images.lock().entry(job.id).or_insert_with(look_up).clone()
    }

    /// Only the job that found the change knows what it was.
    fn describe_environment_change(&self) -> String {
        match self.job.as_ref().and_then(|job| job.environment.as_ref()) {
            Some(environment) if !environment.changes.is_empty() => {
                format!("environment changed: {}", environment.changes)
            }
            _ => "environment changed".into(),
        }
    }

    fn view(&self, row: &Row) -> Result<DatumView> {
        let (id, Datum { entries, fingerprint, mut stage, cause }) =
            (Hash(*row.key.first_chunk().expect("a key is a datum ID")), row.decode()?);
        if let Some(logged) = map::get(&*self.writer, self.logged, &id.0)? {
            stage = Stage::Ran(logged.decode()?);
        }
        let cause = match cause {
            _ if self.job.is_none() => String::new(),
            Cause::New => "new".into(),
            Cause::Input(at) => {
                format!("input changed: {}", self.inputs.describe(&entries[at as usize..][..1]))
            }
            Cause::Code => "code changed".into(),
            Cause::Retried => "retried after it had failed".into(),
            Cause::Reprocessed => "reprocessed".into(),
            Cause::EveryJob => "it runs in every job".into(),
            Cause::Environment => self.describe_environment_change(),
            Cause::Forced => "rerun on request".into(),
        };
        let files = entries.iter().cloned().filter_map(|entry| {
            let leaf = self.inputs.leaf(&entry);
            let pin = self.pins.iter().find(|pin| pin.branch == leaf.branch)?;
            Some(DatumFile {
                input: leaf.name.clone(),
                commit: pin.commit(),
                path: entry.path,
                item: entry.item,
            })
        });
        let mut datum = DatumView {
            id,
            state: DatumState::Unknown,
            job: None,
            stats: None,
            reason: String::new(),
            image_id: String::new(),
            files: files.collect(),
            entries,
            cause,
            fingerprint,
            run: None,
        };
        match (&self.job, stage) {
            (None, _) => {}
            (Some(job), Stage::Pending { .. }) => {
                // A service's datum never has a result.
                (datum.job, datum.state) = (
                    Some(job.key.clone()),
                    if job.state == JobState::Success {
                        DatumState::Success
                    } else {
                        DatumState::Starting
                    },
                );
            }
            (Some(job), Stage::Ran(run)) => {
                datum.state = match run.verdict {
                    Verdict::Success if run.job != job.key.id => DatumState::Skipped,
                    Verdict::Success => DatumState::Success,
                    Verdict::Failed => DatumState::Failed,
                    Verdict::Recovered => DatumState::Recovered,
                };
                let maker = job.key.repo.commit(run.job);
                (datum.stats, datum.reason, datum.image_id) =
                    (Some(run.stats), run.reason.clone(), self.image_of(maker.clone()));
                (datum.job, datum.run) = (Some(maker), Some(run));
            }
        }
        Ok(datum)
    }
}
