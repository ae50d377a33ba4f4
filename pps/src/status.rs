//! What pipelines and jobs are doing now, which only the running server knows.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use tusk_pfs::{CommitKey, RepoKey, journal::Watch, tree::Item};
use tusk_proto::pps::PipelineState;

use crate::{
    Job, JobState, Jobs, Pipelines, Pps, Result, Tally, restore::find_restore_reason, run::Health,
};

/// No row has this key. Its watchers hear of changes among workers.
const WORKERS: &str = "workers";

pub struct Status {
    pub state: PipelineState,
    pub reason: String,
    pub last_job: Option<Job>,
    pub workers_requested: u64,
    pub workers_connected: u64,
    /// The running job's datums that have no result yet.
    pub backlog: u64,
    pub tally: Tally,
    /// Where a service is reached.
    pub address: String,
    pub alerts: Vec<String>,
}

/// A worker, and the inputs of the datum that it runs.
pub struct Busy {
    pub worker: String,
    pub files: Vec<(String, Item)>,
    session: u64,
}

/// Whether each filter is the path of one of the files, or its hash in hex or base64.
pub(crate) fn has_all<'a>(
    files: impl Iterator<Item = (&'a String, &'a Item)> + Clone,
    filters: &[String],
) -> bool {
    let is = |wanted: &String, path: &String, item: &Item| {
        path.trim_matches('/') == wanted.trim_matches('/')
            || item.hash().to_string() == *wanted
            || BASE64_STANDARD.encode(item.hash().0) == *wanted
    };
    filters.iter().all(|wanted| files.clone().any(|(path, item)| is(wanted, path, item)))
}

impl Status {
    pub fn state_name(&self) -> String {
        self.state.as_str_name().trim_start_matches("PIPELINE_").to_lowercase()
    }
}

impl Pps {
    pub fn status(&self, key: &RepoKey) -> Result<Status> {
        let (pipeline, version, fault, last_job) = self.pfs.read(|view| {
            let pipeline = view.pipeline(key)?;
            let version = view.version(key, pipeline.version)?;
            let fault = if pipeline.stopped {
                self.explain_lost_access(view, key, &version)?.or(find_restore_reason(view, key)?)
            } else {
                pipeline.fault(view, &version)?
            };
            Ok::<_, crate::Error>((pipeline, version, fault, view.last_job(key)?))
        })?;
        let last_job = last_job.map(|job| self.live(job)).transpose()?;
        let (tally, address, waiting) = self
            .board(key)
            .map(|board| {
                let own = board.lock();
                (own.tally.clone(), own.address.clone(), own.waiting.clone())
            })
            .unwrap_or_default();
        let board = self.working_board(key);
        let posted = board.lock();
        let (roster, trouble) =
            (&posted.roster, posted.trouble().or(waiting.filter(|_| version.spec.is_resident())));
        let limit = version
            .spec
            .maximum_expected_uptime
            .and_then(|limit| Duration::try_from(limit).ok())
            .filter(|limit| !limit.is_zero());
        let overdue =
            limit.filter(|limit| roster.since.is_some_and(|since| since.elapsed() > *limit));
        let has_job = last_job.as_ref().is_some_and(|job| !job.has_ended());
        let state = match () {
            () if pipeline.stopped => PipelineState::PipelinePaused,
            () if fault.is_some() => PipelineState::PipelineFailure,
            () if trouble.is_some()
                && (roster.sessions.is_empty() || version.spec.is_resident()) =>
            {
                PipelineState::PipelineCrashing
            }
            () if version.spec.autoscaling && roster.members.is_empty() && !has_job => {
                PipelineState::PipelineStandby
            }
            () => PipelineState::PipelineRunning,
        };
        Ok(Status {
            state,
            reason: fault.or(trouble.filter(|_| !pipeline.stopped)).unwrap_or_default(),
            last_job,
            workers_requested: if version.spec.autoscaling {
                roster.members.len() as u64
            } else {
                version.workers()
            },
            workers_connected: roster.sessions.len() as u64,
            backlog: posted.work.as_ref().map_or(0, |work| work.unfinished()),
            tally, address, alerts: Vec::from_iter(overdue.map(|limit| format!("its workers have been up for longer than its maximum_expected_uptime of {limit:?}"))),
        })
    }

    /// Calls `notify` whenever any pipeline's status may have changed.
    pub fn watch_statuses(&self, notify: impl Fn() + Clone + Send + Sync + 'static) -> [Watch; 3] {
        ["pipeline/", "job/", WORKERS].map(|key| self.pfs.journal.watch(key.into(), notify.clone()))
    }

    pub(crate) fn announce_status(&self) {
        self.pfs.journal.announce(WORKERS);
    }

    /// Adds to an unfinished job what is not stored: that it has just started, or as its reason, what
    /// it is waiting for.
    pub fn live(&self, mut job: Job) -> Result<Job> {
        if !job.has_ended() {
            let waiting = self.board(&job.key.repo).and_then(|board| board.lock().waiting.clone());
            let board = self.working_board(&job.key.repo);
            let posted = board.lock();
            if let Some(start) = posted.start.filter(|start| start.job == job.key.id) {
                job.note_start(start);
                if start.is_egressing {
                    job.state = JobState::Egressing;
                }
            }
            let lacks_workers = job.state == JobState::Running
                && posted.work.is_some()
                && posted.roster.sessions.is_empty();
            let trouble = posted.trouble().filter(|_| {
                posted.roster.sessions.is_empty() || matches!(posted.health, Health::Down(_))
            });
            let own = trouble
                .or(waiting)
                .or(lacks_workers.then(|| "waiting for a worker to start".into()));
            drop(posted);
            job.reason = self.waits_for(&job)?.or(own).unwrap_or_default();
        }
        Ok(job)
    }

    pub fn busy_workers(&self, job: &CommitKey) -> Vec<Busy> {
        let board = self.working_board(&job.repo);
        let posted = board.lock();
        let Some(work) = posted.work.as_ref().filter(|work| work.context.job == *job) else {
            return Vec::new();
        };
        let busy = posted.roster.sessions.iter().filter_map(|(&session, seat)| {
            let files = work
                .held_by(session)
                .next()?
                .entries
                .iter()
                .map(|entry| (entry.path.clone(), entry.item));
            Some(Busy { worker: seat.name.clone(), files: files.collect(), session })
        });
        busy.collect()
    }

    /// Kills the code of the running datums that pass the filters, and runs them again.
    pub fn restart_datums(&self, job: &CommitKey, filters: &[String]) -> Result<()> {
        self.pfs.read(|view| view.job(job))?;
        let (board, mut busy) = (self.working_board(&job.repo), self.busy_workers(job));
        busy.retain(|busy| has_all(busy.files.iter().map(|(path, item)| (path, item)), filters));
        if busy.is_empty() {
            return Err(crate::Error::refused(format!(
                "datum matching filter {filters:?} could not be found for job ID {}; only a running one can be restarted",
                job.id
            )));
        }
        for Busy { session, .. } in busy {
            board.lock().work.iter_mut().for_each(|work| work.restart(session));
            board.dismiss(session);
        }
        Ok(())
    }

    fn waits_for(&self, job: &Job) -> Result<Option<String>> {
        self.pfs.read(|view| {
            if let Some(first) = view.next_job(&job.key.repo)?.filter(|first| first.key != job.key)
            {
                return Ok(Some(format!("waiting for job {} to end", first.key.id)));
            }
            for pin in view.commit(&job.key)?.provenance {
                if view.find_commit(&pin.commit())?.is_some_and(|input| input.finished.is_none()) {
                    return Ok(Some(format!("waiting for commit {} to finish", pin.commit())));
                }
            }
            Ok(None)
        })
    }
}
