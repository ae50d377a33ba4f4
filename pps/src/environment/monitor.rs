//! Keeps one execution of a job within one environment.
//!
//! Invariant: a result is recorded only if the environment was the same before its datum started
//! and after it ended. Otherwise the result is dropped, and the job is planned again.

use std::time::{Duration, Instant};

use tusk_format::Hash;
use tusk_pfs::{CommitKey, Transaction, blobs::Writer};

use super::{
    Environment, EnvironmentRecord, JobEnvironment, format_changes, written_files::WriteGuard,
};
use crate::{Error, Job, Pps, Result, Version, engine::State, run::Board};

/// A job fails once a change of a program or a library has interrupted it this often.
const MAX_PROGRAM_INTERRUPTIONS: usize = 5;
/// The same for any change. Each data file that the code writes takes a few interruptions to detect.
const MAX_INTERRUPTIONS: usize = 20;
/// An installation takes a while, so a job starts again only after this long without a change.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const MAX_QUIET_PERIODS: usize = 60;

pub struct EnvironmentMonitor<'a> {
    pps: &'a Pps,
    job: &'a CommitKey,
    version: &'a Version,
    /// Holds the version's code.
    writer: &'a Writer,
    record: EnvironmentRecord,
    /// The record as it was loaded.
    stored_record: EnvironmentRecord,
    environment: Option<Environment>,
    job_environment: Option<JobEnvironment>,
    is_interrupted: bool,
    write_guard: WriteGuard<'a>,
}

impl<'a> EnvironmentMonitor<'a> {
    /// Inspects the environment. Fails if it has interrupted the job too often.
    pub fn new(
        pps: &'a Pps,
        job: &'a CommitKey,
        version: &'a Version,
        writer: &'a Writer,
    ) -> Result<Self> {
        let mut record = pps.pfs.read(|view| EnvironmentRecord::load(view, &job.repo))?;
        let interruptions = record.get_interruptions(job.id);
        let interruption_count = interruptions.len();
        if let Some(changes) = interruptions.last()
            && (interruption_count >= MAX_INTERRUPTIONS
                || record.get_program_interruption_count(job.id) >= MAX_PROGRAM_INTERRUPTIONS)
        {
            return Err(Error::refused(format!(
                "the host environment changed {interruption_count} times while the job ran, last in \
                 {}; let the code write no programs or libraries outside $TMPDIR, and rerun the pipeline",
                format_changes(changes)
            )));
        }

        let stored_record = record.clone();
        let environment = pps.inspect_environment(&job.repo, version, &mut record, writer)?;

        let registry = &pps.host_inspector.written_files;
        let mut write_guard = WriteGuard::new(registry);
        if let Some(environment) = &environment {
            // Other pipelines must see an edit from before this job, which may overwrite it. After
            // an interruption, the change may be this job's own.
            if interruption_count == 0 {
                for path in environment.list_data_paths() {
                    registry.refresh_generation(path);
                }
            }
            for path in &environment.output_paths {
                registry.refresh_generation(path);
                write_guard.add_path(path);
            }
        }
        for file in record.written_files.values() {
            write_guard.add_path(&file.path);
        }

        Ok(Self {
            pps,
            job,
            version,
            writer,
            record,
            stored_record,
            environment,
            job_environment: None,
            is_interrupted: false,
            write_guard,
        })
    }

    fn inspect_environment(&self) -> Result<Option<Environment>> {
        self.pps.reinspect_environment(&self.job.repo, self.version, &self.record, self.writer)
    }

    pub fn compute_fingerprint(&self) -> Option<Hash> {
        self.environment.as_ref().map(Environment::compute_fingerprint)
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    /// Makes the inspected environment that of `state`, before `job` is planned.
    pub fn enter_environment(&mut self, state: &mut State, job: &Job) {
        let version = self.version;
        let changes = self.record.enter_environment(state, version, self.environment.clone());
        let changes = match &job.environment {
            Some(earlier_execution) if changes.is_empty() => earlier_execution.changes.clone(),
            _ => format_changes(&changes),
        };
        let result_digest = state.compute_result_digest(version.digest);
        self.job_environment = self.compute_fingerprint().map(|fingerprint| JobEnvironment {
            fingerprint,
            result_digest,
            changes,
        });
    }

    /// Inspects the environment again, after datums have run. See [`Self::is_interrupted`].
    pub fn check_environment(&mut self) -> Result<()> {
        if !self.is_interrupted
            && let Some(observed) = self.inspect_environment()?
        {
            self.is_interrupted =
                self.record.check_during_job(self.job.id, &observed, &mut self.write_guard);
        }
        Ok(())
    }

    /// Called once all datums have ended. A later change of a file that they write is someone else's.
    pub fn finish_writes(&mut self) {
        self.write_guard.finish_writes();
    }

    /// Stores what has changed. `txn` must also store the pipeline's state, and `job`.
    pub fn save(&self, txn: &mut Transaction, job: &mut Job) {
        job.environment.clone_from(&self.job_environment);
        if self.record != self.stored_record {
            self.record.save(txn, &job.key.repo);
        }
    }

    /// Called once the transaction of [`Self::save`] has succeeded.
    pub fn mark_saved(&mut self) {
        self.stored_record.clone_from(&self.record);
    }

    /// Waits until the environment has stopped changing, or the server is stopping. It does not wait
    /// for files that running jobs write.
    pub fn wait_until_stable(&self, board: &Board) -> Result<()> {
        let registry = &self.pps.host_inspector.written_files;
        let mut previous = self.inspect_environment()?.unwrap_or_default();
        for _ in 0..MAX_QUIET_PERIODS {
            let deadline = Instant::now() + QUIET_PERIOD;
            while Instant::now() < deadline && !board.lock().stopping {
                board.wait_for_poke(Some(deadline));
            }
            let current = self.inspect_environment()?.unwrap_or_default();
            let is_stable = previous.list_differences(&current).iter().all(|name| {
                let data_path = previous.get_data_path(&current, name);
                data_path.is_some_and(|path| registry.has_running_writer(path))
            });
            if is_stable {
                break;
            }
            previous = current;
        }
        Ok(())
    }
}
