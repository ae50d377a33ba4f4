//! Takes one pipeline's jobs in order.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tusk_format::Hash;
use tusk_pfs::{Error as StoreError, RepoKey, journal::Watch, tree::Tree};

use super::{
    Board,
    attempt::Attempt,
    crew::{Backlog, Crew},
    residence::Residence,
    work::Context,
};
use crate::{
    Error, Job, JobState, Jobs, Pipeline, Pipelines, Pps, Result, Version,
    environment::EnvironmentMonitor,
    image,
    job::{self, queue_rows},
    pipeline::pipeline_row,
    runner::Place,
};

/// A job whose storage fails starts again this often, and then fails. An outage of the whole store
/// does not count: the job waits for its end.
const MAX_SETBACKS: u32 = 3;

pub struct Driver {
    pps: Arc<Pps>,
    key: RepoKey,
    board: Arc<Board>,
    crew: Option<Crew>,
    /// The fingerprint of the environment in which the workers of `crew` have run code.
    crew_environment: Option<Hash>,
    /// Whether results from before environments were recorded have been given one.
    is_environment_adopted: bool,
    /// In place of the crew, for a service or spout.
    residence: Option<Residence>,
    setbacks: u32,
}

enum Next {
    Continue,
    /// For a poke, or at most until then.
    Wait(Option<Instant>),
    Retire,
}

impl Driver {
    /// Takes over the pipeline's workers, if an earlier server left any.
    pub fn new(pps: Arc<Pps>, key: RepoKey, board: Arc<Board>) -> Self {
        let mut driver = Self {
            pps,
            key,
            board,
            crew: None,
            crew_environment: None,
            is_environment_adopted: false,
            residence: None,
            setbacks: 0,
        };
        if let Ok(Some((pipeline, version, job))) = driver.look()
            && !pipeline.stopped
            && version.image.as_ref().is_some_and(|image| image.place == Place::Cluster)
            && image::is_pinned(&driver.pps, &version)
        {
            // The first step meets the same error, and deals with it.
            if version.spec.is_resident() {
                driver.residence(version).and_then(|residence| residence.adopt(job.as_ref())).ok();
            } else {
                driver.crew(version).ok();
            }
        }
        driver
    }

    pub fn run(mut self) {
        let _watches = [pipeline_row(&self.key), queue_rows(&self.key)]
            .map(|key| self.board.watch(&self.pps.pfs, key));
        let mut input_watches = Vec::new();
        // Also before the loop, which a `tusk run` with nothing to do may never enter.
        self.adopt_environment().ok();
        while !self.board.lock().stopping {
            match self.step(&mut input_watches) {
                Ok(Next::Continue) => {}
                Ok(Next::Wait(until)) => self.board.wait_for_poke(until),
                Ok(Next::Retire) | Err(Error::Store(StoreError::Closed(_))) => return,
                Err(error) => self.pause(&error),
            }
        }
    }

    fn adopt_environment(&mut self) -> Result<()> {
        if !self.is_environment_adopted {
            self.pps.adopt_environment(&self.key)?;
            self.is_environment_adopted = true;
        }
        Ok(())
    }

    fn pause(&mut self, error: &Error) {
        tracing::warn!(pipeline = %self.key, %error, "will try again");
        self.board.lock().waiting = Some(format!("waiting to try again after: {error}"));
        let first_delay = self.pps.settings.retry_delay;
        let delays =
            (self.setbacks..).map(|count| first_delay * 4u32.pow(count.min(MAX_SETBACKS - 1)));
        self.setbacks += 1;
        for until in delays.map(|delay| Instant::now() + delay) {
            while Instant::now() < until && !self.board.lock().stopping {
                self.board.wait_for_poke(Some(until));
            }
            if self.board.lock().stopping
                || !matches!(self.pps.pfs.journal.probe(), Err(StoreError::Storage(_)))
            {
                break;
            }
            self.setbacks = 0;
        }
        self.board.lock().waiting = None;
    }

    /// The pipeline, its current version and its next job.
    fn look(&self) -> Result<Option<(Pipeline, Version, Option<Job>)>> {
        self.pps.pfs.read(|view| {
            let Some(pipeline) = view.find_pipeline(&self.key)? else { return Ok(None) };
            let version = view.version(&self.key, pipeline.version)?;
            Ok(Some((pipeline, version, view.next_job(&self.key)?)))
        })
    }

    fn crew(&mut self, version: Version) -> Result<&mut Crew> {
        let crew = match self.crew.take() {
            Some(crew) => crew,
            None => Crew::new(
                self.pps.clone(),
                self.board.clone(),
                self.key.commit(version.spec_commit),
                version,
            )?,
        };
        Ok(self.crew.insert(crew))
    }

    fn residence(&mut self, version: Version) -> Result<&mut Residence> {
        let residence = match self.residence.take() {
            Some(residence) => residence,
            None => {
                Residence::new(self.pps.clone(), self.board.clone(), self.key.clone(), version)?
            }
        };
        Ok(self.residence.insert(residence))
    }

    fn step(&mut self, input_watches: &mut Vec<Watch>) -> Result<Next> {
        input_watches.clear();
        self.adopt_environment()?;
        // Held, so that a pipeline that is created again finds either this driver or none.
        let mut drivers = self.pps.drivers.lock();
        let Some((pipeline, version, job)) = self.look()? else {
            // Shutdown waits only for registered drivers, so the workers are stopped first.
            if self.crew.is_some() || self.residence.is_some() {
                drop(drivers);
                self.crew = None;
                self.residence = None;
                return Ok(Next::Continue);
            }
            drivers.remove(&self.key);
            return Ok(Next::Retire);
        };
        drop(drivers);
        self.crew
            .take_if(|crew| pipeline.stopped || crew.version.spec_commit != version.spec_commit);
        self.residence.take_if(|residence| {
            pipeline.stopped || residence.version.spec_commit != version.spec_commit
        });
        if version.spec.is_resident() && !pipeline.stopped {
            if !image::is_pinned(&self.pps, &version) {
                return self.idle(version);
            }
            return Ok(Next::Wait(self.residence(version)?.step()?));
        }
        let Some(job) = job else {
            if pipeline.stopped
                || (self.crew.is_none() && self.pps.runner.place(&version.spec) != Place::Cluster)
            {
                return Ok(Next::Wait(None));
            }
            return self.idle(version);
        };
        let next = match self.take_on(&job, version, input_watches) {
            Ok(next) => next,
            Err(error @ Error::Store(StoreError::Closed(_))) => return Err(error),
            Err(error @ Error::Store(StoreError::Storage(_))) if self.setbacks < MAX_SETBACKS => {
                return Err(error);
            }
            Err(error) => {
                // If even this cannot be written the store is down, and the job waits for it.
                self.setbacks = 0;
                job::end(&self.pps.pfs, &job.key, Err((JobState::Failure, error.to_string())))?;
                Next::Continue
            }
        };
        self.setbacks = 0;
        if let Some(job) = self.pps.pfs.read(|view| view.find_job(&job.key))?.filter(Job::has_ended)
        {
            self.account_for(&job);
        }
        Ok(next)
    }

    /// Looks after the workers while there is nothing for them to do.
    fn idle(&mut self, version: Version) -> Result<Next> {
        if !image::is_pinned(&self.pps, &version) {
            return image::pin(&self.pps, &self.board, &self.key, &version)
                .map(|()| Next::Continue);
        }
        Ok(Next::Wait(self.crew(version)?.staff(Backlog::default())?))
    }

    fn take_on(
        &mut self,
        job: &Job,
        version: Version,
        input_watches: &mut Vec<Watch>,
    ) -> Result<Next> {
        let (pps, board) = (self.pps.clone(), self.board.clone());
        let Some(output) = pps.pfs.read(|view| view.find_commit(&job.key))? else {
            return Ok(Next::Continue);
        };
        input_watches.extend(
            output.provenance.iter().map(|pin| board.watch(&pps.pfs, pin.commit().watch_key())),
        );
        let context = Context::new(&pps.pfs, job.key.clone(), version, output.provenance)?;
        match context.input_trees(&pps.pfs)? {
            Some(Err(ending)) => job::end(&pps.pfs, &job.key, Err(ending))?,
            Some(Ok(trees)) if image::is_pinned(&pps, &context.version) => {
                self.run_job(&context.into(), &trees)?;
            }
            _ => return self.idle(context.version),
        }
        Ok(Next::Continue)
    }

    /// Runs the job until it ends or is interrupted. A worker may have programs and libraries
    /// loaded, so none is kept across a change of the environment.
    fn run_job(&mut self, context: &Arc<Context>, trees: &[Tree]) -> Result<()> {
        let pps = self.pps.clone();
        let board = self.board.clone();
        let mut monitor =
            EnvironmentMonitor::new(&pps, &context.job, &context.version, &context.writer)?;
        let fingerprint = monitor.compute_fingerprint();
        if self.crew_environment != fingerprint {
            self.crew = None;
            self.crew_environment = fingerprint;
        }

        let crew = self.crew(context.version.clone())?;
        let outcome = Attempt::run(&pps, &board, crew, context, &mut monitor, trees);
        board.clear();
        if monitor.is_interrupted() {
            self.crew = None;
            return outcome.and_then(|()| monitor.wait_until_stable(&board));
        }
        outcome.and_then(|()| crew.give_way())
    }

    fn account_for(&self, job: &Job) {
        let time = job
            .finished
            .zip(job.started)
            .map_or(0, |(finished, started)| finished.0.saturating_sub(started.0));
        let (time, mut posted) = (Duration::from_micros(time), self.board.lock());
        *posted.tally.jobs.entry(job.state).or_default() += 1;
        posted.tally.job_time += time;
        posted.tally.datums.skipped += job.progress.skipped;
        drop(posted);
        tracing::info!(
            pipeline = %self.key,
            job = %job.key.id,
            state = job.state.name(),
            seconds = time.as_secs_f64(),
            processed = job.progress.processed,
            skipped = job.progress.skipped,
            failed = job.progress.failed,
            reason = job.reason,
            "job ended"
        );
    }
}
