//! Stored logs. A job's lines are kept in numbered batches, written together with its results.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tusk_auth::{Caller, Permission};
use tusk_format::Content;
use tusk_pfs::{
    CommitKey, RepoKey, Root, Time, content,
    journal::{Order, View},
};

use crate::{
    DatumId, DatumView, Datums, Error, Job, Jobs, Pipelines, Pps, Result, Version, status::has_all,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct LogEntry {
    pub time: Time,
    /// Empty for the server's own lines about the job.
    pub worker: String,
    pub datum: Option<DatumId>,
    /// Whether the user's code wrote it.
    pub user: bool,
    pub text: String,
}

#[derive(Clone, Default)]
pub struct LogFilter {
    /// Selects the server's lines instead of the workers'.
    pub master: bool,
    pub datum: Option<String>,
    /// Each must be the path, or the hash, of one of the datum's inputs.
    pub inputs: Vec<String>,
    pub since: Time,
}

pub(crate) fn log_rows(job: &CommitKey) -> String {
    format!("log/{}/{}/", job.repo.row(), job.id)
}

pub(crate) fn batch_name(number: u64) -> String {
    format!("{number:016x}")
}

pub(crate) fn next_batch(view: &View, job: &CommitKey) -> Result<u64> {
    let last = view.page::<Content>(&log_rows(job), None, Order::Descending, 1)?.pop();
    Ok(last.and_then(|(name, _)| u64::from_str_radix(&name, 16).ok()).map_or(0, |last| last + 1))
}

fn master_lines(job: &Job) -> impl Iterator<Item = LogEntry> {
    let progress = job.progress;
    let ending = format!(
        "job ended: {:?}, with {} datums processed, {} skipped, {} recovered and {} failed. {}",
        job.state,
        progress.processed,
        progress.skipped,
        progress.recovered,
        progress.failed,
        job.reason
    );
    let events = [
        (Some(job.created), format!("job created for version {}", job.version)),
        (job.started, "job started".into()),
        (job.finished, ending.trim_end().into()),
    ];
    events.into_iter().filter_map(|(time, text)| {
        Some(LogEntry { time: time?, worker: String::new(), datum: None, user: false, text })
    })
}

/// Reads the lines of a job or a pipeline, and on each later call those that have come since.
pub struct LogReader {
    pps: Arc<Pps>,
    caller: Caller,
    pipeline: RepoKey,
    filter: LogFilter,
    /// When the last job that it has come to was created. `None` if it reads only one job.
    reached: Option<Time>,
    /// The jobs that may have more lines, each with the number of its next batch or server line.
    open: Vec<(CommitKey, u64)>,
}

/// Hears of a line, with its job and its datum.
type Emit<'a, E> = &'a mut dyn FnMut(&CommitKey, LogEntry, Option<&DatumView>) -> Result<(), E>;

impl Pps {
    pub fn job_logs(
        self: &Arc<Self>,
        caller: &Caller,
        job: &CommitKey,
        filter: LogFilter,
    ) -> Result<LogReader> {
        self.authorize_details(caller, job)?;
        filter.datum.as_ref().map(|id| self.datums(job)?.get(id)).transpose()?;
        Ok(LogReader {
            pps: self.clone(),
            caller: caller.clone(),
            pipeline: job.repo.clone(),
            filter,
            reached: None,
            open: vec![(job.clone(), 0)],
        })
    }

    pub fn pipeline_logs(
        self: &Arc<Self>,
        caller: &Caller,
        pipeline: &RepoKey,
        filter: LogFilter,
    ) -> Result<LogReader> {
        self.pfs.read(|view| caller.require(view, pipeline, Permission::RepoRead))?;
        // Jobs end in order, but for those that are killed or replace no service, so the search can stop early.
        let mut jobs = self
            .jobs_of(pipeline, None, Order::Descending)?
            .filter_ok(|job| job.started.is_some() && job.reason.is_empty());
        let before = (filter.since.0 > 0)
            .then(|| {
                jobs.find(|job| {
                    job.as_ref()
                        .map_or(true, |job| job.finished.is_some_and(|end| end < filter.since))
                })
            })
            .flatten()
            .transpose()?;
        Ok(LogReader {
            pps: self.clone(),
            caller: caller.clone(),
            pipeline: pipeline.clone(),
            filter,
            reached: Some(before.map(|job| job.created).unwrap_or_default()),
            open: Vec::new(),
        })
    }

    /// It is empty if the job has been removed meanwhile.
    pub(crate) fn log_batch(&self, job: &CommitKey, name: &str) -> tusk_pfs::Result<Vec<LogEntry>> {
        let hold = self.pfs.hold();
        let keep = |batch: &Option<Content>| {
            batch.iter().for_each(|batch| hold.keep(Root::Content(*batch)))
        };
        match self.pfs.read(|view| view.get(&(log_rows(job) + name)).inspect(keep))? {
            Some(batch) => Ok(tusk_format::decode(&content::read_all(&*self.pfs.blobs, batch)?)?),
            None => Ok(Vec::new()),
        }
    }
}

impl LogReader {
    /// The journal keys that change when there may be more to read.
    pub fn watch_keys(&self) -> [String; 3] {
        ["job", "log", "version"].map(|table| format!("{table}/{}/", self.pipeline.row()))
    }

    /// Returns whether more lines can come.
    pub fn read<E: From<Error>>(&mut self, emit: Emit<E>) -> Result<bool, E> {
        for (key, next) in std::mem::take(&mut self.open) {
            self.read_job(key, next, emit)?;
        }
        let (Some(reached), pps) = (self.reached, self.pps.clone()) else {
            return Ok(!self.open.is_empty());
        };
        for job in pps.jobs_of(&self.pipeline, Some(reached), Order::Ascending)? {
            let job = job?;
            self.reached = Some(job.created);
            self.read_job(job.key, 0, emit)?;
        }
        // A spout has no jobs, so its lines are kept under each version's spec commit.
        for version in self
            .versions()?
            .into_iter()
            .filter(|version| version.spec.spout.is_some() && version.created > reached)
        {
            self.reached = Some(version.created);
            self.read_job(self.pipeline.commit(version.spec_commit), 0, emit)?;
        }
        Ok(true)
    }

    fn versions(&self) -> Result<Vec<Version>> {
        self.pps.pfs.read(|view| match view.repo(&self.pipeline)?.is_fed {
            true => (1..=view.pipeline(&self.pipeline)?.version)
                .map(|number| view.version(&self.pipeline, number))
                .collect(),
            false => Ok(Vec::new()),
        })
    }

    fn read_job<E: From<Error>>(
        &mut self,
        key: CommitKey,
        mut next: u64,
        emit: Emit<E>,
    ) -> Result<(), E> {
        let (job, is_spout) = self.pps.pfs.read(|view| {
            self.caller.require(view, &key.repo, Permission::RepoRead)?;
            Ok::<_, Error>((view.find_job(&key)?, view.repo(&key.repo)?.is_fed))
        })?;
        match &job {
            None if is_spout && !self.filter.master => {
                next = self.read_batches(&key, [next, u64::MAX], None, None, emit)?
            }
            None => return Ok(()),
            Some(job) if self.filter.master => {
                self.pps.authorize_details(&self.caller, &key)?;
                for line in master_lines(job).skip(next as usize) {
                    next += 1;
                    if line.time >= self.filter.since {
                        emit(&key, line, None)?;
                    }
                }
            }
            Some(_) => {
                self.pps.authorize_details(&self.caller, &key)?;
                let datums = self.pps.datums(&key)?;
                let only = self
                    .filter
                    .datum
                    .as_ref()
                    .map(|id| id.parse().ok().map_or(Ok(None), |id| datums.find(id)))
                    .transpose()?;
                // Asked for in one job, a skipped datum has the lines of the run that made its output.
                let source = match &only {
                    Some(Some(DatumView { run: Some(run), .. })) => run
                        .log_batches
                        .map(|range| (key.repo.commit(run.job), range))
                        .filter(|_| run.job == key.id || self.reached.is_none()),
                    Some(None) => None,
                    _ => Some((key.clone(), [0, u64::MAX])),
                };
                if let Some((source, [first, last])) = source {
                    next = self.read_batches(
                        &source,
                        [first.max(next), last],
                        Some(&datums),
                        only.flatten().map(|datum| datum.id),
                        emit,
                    )?;
                }
            }
        }
        self.open.extend(job.is_none_or(|job| !job.has_ended()).then_some((key, next)));
        Ok(())
    }

    /// Returns the number after the last that it has read.
    fn read_batches<E: From<Error>>(
        &self,
        job: &CommitKey,
        [mut next, last]: [u64; 2],
        datums: Option<&Datums>,
        only: Option<DatumId>,
        emit: Emit<E>,
    ) -> Result<u64, E> {
        let mut datum: Option<DatumView> = None;
        for batch in self.pps.pfs.journal.scan::<Content>(
            log_rows(job),
            next.checked_sub(1).map(batch_name),
            Order::Ascending,
        ) {
            let (name, _) = batch.map_err(Error::Store)?;
            let Some(number) = u64::from_str_radix(&name, 16).ok().filter(|number| *number <= last)
            else {
                break;
            };
            next = number + 1;
            for mut line in self.pps.log_batch(job, &name).map_err(Error::Store)? {
                line.datum = line.datum.filter(|_| datums.is_some());
                if line.time < self.filter.since
                    || only.is_some_and(|only| line.datum != Some(only))
                {
                    continue;
                }
                if line.datum != datum.as_ref().map(|datum| datum.id) {
                    datum = line
                        .datum
                        .zip(datums)
                        .map(|(id, datums)| datums.find(id))
                        .transpose()?
                        .flatten();
                }
                if has_all(
                    datum
                        .iter()
                        .flat_map(|datum| &datum.files)
                        .map(|file| (&file.path, &file.item)),
                    &self.filter.inputs,
                ) {
                    emit(job, line, datum.as_ref())?;
                }
            }
        }
        Ok(next)
    }
}
