//! Jobs, as rows. A job is known by the key of its output commit.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tusk_format::Hash;
use tusk_pfs::{
    Commit, CommitId, CommitKey, Pfs, RepoKey, Root, Time, Transaction, Values,
    journal::{Order, View},
    map::Map,
    tree::Tree,
};

use crate::{
    DatumId, Error, Pipeline, Result, Stats, Version,
    datum::{Run, Verdict},
    engine::Trace,
    environment::JobEnvironment,
    logs::log_rows,
    pipeline::pipeline_row,
    roots,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum JobState {
    Created,
    Running,
    /// Never stored.
    Egressing,
    Success,
    Failure,
    Killed,
    Unrunnable,
}

impl JobState {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub total: u64,
    pub skipped: u64,
    pub processed: u64,
    pub failed: u64,
    pub recovered: u64,
    pub stats: Stats,
}

impl Progress {
    pub(crate) fn count(&mut self, run: &Run) {
        self.stats += run.stats;
        *match run.verdict {
            Verdict::Success => &mut self.processed,
            Verdict::Failed => &mut self.failed,
            Verdict::Recovered => &mut self.recovered,
        } += 1;
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub key: CommitKey,
    pub version: u64,
    pub state: JobState,
    pub reason: String,
    pub created: Time,
    pub started: Option<Time>,
    pub finished: Option<Time>,
    pub restarts: u64,
    pub progress: Progress,
    /// The datum map as the job left it.
    pub datums: Map,
    /// Those of them that have no successful run.
    #[serde(default)]
    pub(crate) unresolved: Map,
    /// Set when it succeeds.
    #[serde(default)]
    pub(crate) trace: Trace,
    /// The datums that a user has asked to run again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) forced: BTreeSet<DatumId>,
    /// Set once it is planned, if it runs on the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) environment: Option<JobEnvironment>,
}

/// That a job has begun to run.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub job: CommitId,
    pub time: Time,
    pub restarts: u64,
    pub is_egressing: bool,
}
impl Job {
    pub(crate) fn new(key: CommitKey, version: u64, created: Time) -> Self {
        let (reason, started, finished, restarts, progress, datums, unresolved, trace, forced) =
            Default::default();
        Self {
            key,
            version,
            state: JobState::Created,
            reason,
            created,
            started,
            finished,
            restarts,
            progress,
            datums,
            unresolved,
            trace,
            forced,
            environment: None,
        }
    }

    /// Returns the digest of the job's own runs. `version` is the job's.
    pub(crate) fn get_result_digest(&self, version: &Version) -> Hash {
        self.environment.as_ref().map_or(version.digest, |environment| environment.result_digest)
    }

    pub(crate) fn note_start(&mut self, start: Start) {
        if start.job == self.key.id {
            (self.started, self.restarts) = (Some(start.time), start.restarts);
            self.state = if self.has_ended() { self.state } else { JobState::Running };
        }
    }

    /// The journal key that changes when the job does.
    pub fn watch_key(key: &CommitKey) -> String {
        format!("job/{}/{}", key.repo.row(), key.id)
    }

    pub(crate) fn roots(&self) -> Vec<Root> {
        [
            vec![roots::datums(self.datums), Root::Map(self.unresolved, Values::Nothing)],
            self.trace.roots(),
        ]
        .concat()
    }

    pub fn has_ended(&self) -> bool {
        self.finished.is_some()
    }

    pub(crate) fn save(&self, txn: &mut Transaction) {
        txn.put(Self::watch_key(&self.key), self);
    }

    fn queue_row(&self) -> String {
        queue_rows(&self.key.repo) + &self.created.row()
    }

    /// Ends the job and finishes its commit, unless it has ended already.
    pub(crate) fn end(&mut self, txn: &mut Transaction, ending: Ending) -> Result<()> {
        if self.has_ended() {
            return Ok(());
        }
        let outcome = match ending {
            Ok(output) => {
                self.state = JobState::Success;
                Ok(output)
            }
            Err((state, reason)) => {
                (self.state, self.reason) = (state, reason.clone());
                Err(reason)
            }
        };
        txn.publish(&self.key, outcome)?;
        self.finished = Some(txn.now());
        txn.delete(self.queue_row());
        self.save(txn);
        Ok(())
    }
}

/// A final state other than success, and the reason.
pub(crate) type Unsuccessful = (JobState, String);
pub(crate) type Ending = Result<Tree, Unsuccessful>;

/// A pipeline's unfinished jobs, oldest first.
pub(crate) fn queue_rows(pipeline: &RepoKey) -> String {
    format!("queue/{}/", pipeline.row())
}

/// Reads of job rows.
pub trait Jobs {
    fn find_job(&self, key: &CommitKey) -> Result<Option<Job>>;
    fn job(&self, key: &CommitKey) -> Result<Job>;
    /// The jobs with one ID, upstream first.
    fn job_set(&self, id: CommitId) -> Result<Vec<Job>>;
    fn last_job(&self, pipeline: &RepoKey) -> Result<Option<Job>>;
    /// The oldest job that has not ended.
    fn next_job(&self, pipeline: &RepoKey) -> Result<Option<Job>>;
}

impl Jobs for View<'_> {
    fn find_job(&self, key: &CommitKey) -> Result<Option<Job>> {
        Ok(self.get(&Job::watch_key(key))?)
    }

    fn job(&self, key: &CommitKey) -> Result<Job> {
        self.find_job(key)?.ok_or_else(|| Error::JobNotFound(key.clone()))
    }

    fn job_set(&self, id: CommitId) -> Result<Vec<Job>> {
        self.commit_set(id)?
            .iter()
            .filter_map(|commit| self.find_job(&commit.key).transpose())
            .collect()
    }

    fn last_job(&self, pipeline: &RepoKey) -> Result<Option<Job>> {
        let Some(branch) = self.repo(pipeline)?.managed_branch else { return Ok(None) };
        let head = self.find_branch(&pipeline.branch(&branch))?.and_then(|branch| branch.head);
        head.map_or(Ok(None), |id| self.find_job(&pipeline.commit(id)))
    }

    fn next_job(&self, pipeline: &RepoKey) -> Result<Option<Job>> {
        self.first(&queue_rows(pipeline), Order::Ascending)?
            .map(|id| self.job(&pipeline.commit(id)))
            .transpose()
    }
}

/// Gives a job to a new commit on a pipeline's output branch. The store calls this in the
/// transaction that moved the input, so a client can wait on the job as soon as its write returns.
pub(crate) fn open(txn: &mut Transaction, commit: &Commit) -> tusk_pfs::Result<()> {
    let repo = &commit.key.repo;
    let Some(pipeline) = txn.get::<Pipeline>(&pipeline_row(repo))? else { return Ok(()) };
    if txn.repo(repo)?.managed_branch.as_ref() == Some(&commit.branch) {
        let job = Job::new(commit.key.clone(), pipeline.version, commit.started);
        txn.put(job.queue_row(), &job.key.id);
        job.save(txn);
    }
    Ok(())
}

/// A job and its logs go with its commit. If it is running, its driver sees that and stops it.
pub(crate) fn remove(txn: &mut Transaction, commit: &Commit) -> tusk_pfs::Result<()> {
    let Some(job) = txn.get::<Job>(&Job::watch_key(&commit.key))? else { return Ok(()) };
    txn.delete(job.queue_row());
    txn.delete(Job::watch_key(&job.key));
    txn.delete_below(&log_rows(&job.key))
}

/// Ends a job, unless it has ended or its pipeline is gone.
pub(crate) fn end(pfs: &Pfs, key: &CommitKey, ending: Ending) -> Result<()> {
    pfs.transact(|txn| txn.find_job(key)?.map_or(Ok(()), |mut job| job.end(txn, ending)))
}

pub(crate) fn kill_all_but(
    txn: &mut Transaction,
    pipeline: &RepoKey,
    spared: Option<CommitId>,
    reason: &str,
) -> Result<()> {
    for id in txn.values(&queue_rows(pipeline))?.into_iter().filter(|id| Some(*id) != spared) {
        txn.job(&pipeline.commit(id))?.end(txn, Err((JobState::Killed, reason.into())))?;
    }
    Ok(())
}

pub fn stop(txn: &mut Transaction, key: &CommitKey, reason: &str) -> Result<()> {
    let reason = if reason.is_empty() { "job stopped" } else { tusk_pfs::check_text(reason)? };
    txn.job(key)?.end(txn, Err((JobState::Killed, reason.into())))
}
