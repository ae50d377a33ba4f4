//! One go at one job: plan, hand out tasks, log results, and publish.

use std::{
    cell::Cell,
    collections::HashMap,
    mem::take,
    sync::Arc,
    time::{Instant, SystemTime},
};

use itertools::{Either, Itertools};
use tusk_format::Content;
use tusk_pfs::{CommitKey, Pfs, Time, Transaction, content, map, tree::Tree};

use super::{
    Board,
    crew::Crew,
    dispatch::{Dispatch, Stop},
    work::Context,
};
use crate::{
    DatumId, Error, Job, JobState, Jobs, LogEntry, Pipelines, Pps, Progress, Result,
    datum::Verdict,
    engine::{Engine, Finished, State, Task},
    environment::EnvironmentMonitor,
    job::{self, Ending, Start},
    logs::{self, batch_name, log_rows},
    pipeline::{self, result_rows, state_row},
    roots,
};

const EGRESS_TRIES: u32 = 3;
const PLANNED_BETWEEN_LOOKS: u32 = 4096;

pub struct Attempt<'a, 'm> {
    monitor: &'a mut EnvironmentMonitor<'m>,
    pfs: &'a Pfs,
    board: &'a Board,
    context: &'a Arc<Context>,
    state: State,
    start: Start,
    progress: Progress,
    /// The batches of results that `state` has not taken in.
    logged: Vec<Content>,
    next_batch: u64,
    /// The first log batch of each datum that has lines and no result yet.
    first_batches: HashMap<DatumId, u64>,
}

/// What can end a job early.
struct Halt<'a> {
    pfs: &'a Pfs,
    board: &'a Board,
    job: &'a CommitKey,
    deadline: Option<Instant>,
}

impl Halt<'_> {
    fn reason(&self) -> Result<Option<Stop>> {
        let has_ended =
            self.pfs.read(|view| view.find_job(self.job))?.is_none_or(|job| job.has_ended());
        if has_ended || self.board.lock().stopping {
            return Ok(Some(Stop::Interrupted));
        }
        Ok(self.deadline.filter(|deadline| Instant::now() >= *deadline).map(|_| Stop::TimedOut))
    }
}

fn timed_out() -> Ending {
    Err((JobState::Killed, "job timed out: it ran longer than its job_timeout".into()))
}

impl<'a, 'm> Attempt<'a, 'm> {
    pub fn run(
        pps: &'a Pps,
        board: &'a Board,
        crew: &mut Crew,
        context: &'a Arc<Context>,
        monitor: &'a mut EnvironmentMonitor<'m>,
        trees: &[Tree],
    ) -> Result<()> {
        let (pfs, key) = (&*pps.pfs, &context.job);
        let Some(job) = pfs.read(|view| view.find_job(key))?.filter(|job| !job.has_ended()) else {
            return Ok(());
        };
        // The first record of progress stores this. Until then, readers get it from the board.
        let start = Start {
            job: key.id,
            time: job.started.unwrap_or_else(Time::now).max(job.created),
            restarts: job.restarts + u64::from(job.started.is_some()),
            is_egressing: false,
        };
        board.lock().start = Some(start);
        let (state, logged, next_batch) = pfs.read(|view| {
            let (state, logged) =
                (pipeline::state(view, &key.repo)?, view.values(&result_rows(&key.repo))?);
            state
                .roots()
                .into_iter()
                .chain(logged.iter().copied().map(roots::results))
                .for_each(|root| context.writer.hold.keep(root));
            Ok::<_, Error>((state, logged, logs::next_batch(view, key)?))
        })?;
        let mut attempt = Self {
            monitor,
            pfs,
            board,
            context,
            state,
            start,
            progress: job.progress,
            logged,
            next_batch,
            first_batches: HashMap::new(),
        };

        attempt.take_in_leftovers()?;
        attempt.monitor.enter_environment(&mut attempt.state, &job);
        let halt = Halt { pfs, board, job: key, deadline: deadline(start, context) };
        let looked_at = Cell::new(0u32);
        let go_on = || {
            looked_at.update(|count| count.wrapping_add(1));
            match looked_at.get().is_multiple_of(PLANNED_BETWEEN_LOOKS)
                && !matches!(halt.reason(), Ok(None))
            {
                true => Err(tusk_pfs::Error::Storage("planning was cut short".into())),
                false => Ok(()),
            }
        };
        let engine = Engine {
            pfs,
            writer: &context.writer,
            pipeline: &key.repo,
            version: &context.version,
            inputs: &context.inputs,
            go_on: &go_on,
        };
        if attempt.state.job != Some(key.id) || attempt.state.is_environment_changed {
            if let Err(error) =
                engine.plan(&mut attempt.state, key.id, trees, &job.forced, pps.settings.max_datums)
            {
                return match halt.reason()? {
                    Some(Stop::TimedOut) => job::end(pfs, key, timed_out()),
                    Some(_) => Ok(()),
                    None => Err(error.into()),
                };
            }
            let total = attempt.state.datums.count;
            attempt.progress = Progress {
                total,
                skipped: total - attempt.state.unresolved.count,
                ..Progress::default()
            };
        }

        context.choose_streamed_inputs(&attempt.state.trace().operators);
        let (stop, mut lines) = attempt.run_tasks(&engine, crew, &halt)?;
        if matches!(stop, Stop::AllTried) {
            attempt.monitor.finish_writes();
        }
        let ending = match stop {
            Stop::AllTried => match (
                engine.fault(&mut attempt.state, attempt.progress.failed)?,
                context.version.spec.egress_url(),
            ) {
                (Some(fault), _) => Some(Err((JobState::Failure, fault))),
                (None, Some(url)) => attempt.egress(pps, url, &mut lines, &halt)?,
                (None, None) => Some(Ok(attempt.state.output)),
            },
            Stop::TimedOut => Some(timed_out()),
            Stop::Interrupted => None,
        };
        attempt.record(None, lines, ending)
    }

    /// Runs the unresolved datums and folds their results, then does the same for the datums of
    /// earlier code that these collide with. Also returns the log lines that are not recorded yet.
    fn run_tasks(
        &mut self,
        engine: &Engine,
        crew: &mut Crew,
        halt: &Halt,
    ) -> Result<(Stop, Option<Content>)> {
        loop {
            let stop = self.hand_out(crew, halt)?;
            let (results, lines) = self.take_unlogged()?;
            self.fold(&results)?;
            if self.monitor.is_interrupted() {
                return Ok((Stop::Interrupted, lines));
            }
            if !matches!(stop, Stop::AllTried) {
                return Ok((stop, lines));
            }

            let requeued_count = engine.requeue_stale_collisions(&mut self.state)?;
            if requeued_count == 0 {
                return Ok((stop, lines));
            }
            self.progress.skipped = self.progress.skipped.saturating_sub(requeued_count);
            self.record(None, lines, None)?;
        }
    }

    /// Folds the results that a job had logged when its server died, or when it was removed.
    fn take_in_leftovers(&mut self) -> Result<()> {
        let Some(id) = self.state.job.filter(|_| !self.logged.is_empty()) else { return Ok(()) };
        self.fold(&[])?;
        let Context { job: key, version, writer, .. } = &**self.context;
        let sealed = writer.seal()?;
        self.pfs.transact(|txn| {
            // Without the pipeline, its name may be another's by now.
            let spec = txn.version(&key.repo, version.number).ok();
            if spec.is_none_or(|stored| stored.spec_commit != version.spec_commit) {
                return Err(Error::PipelineNotFound(key.repo.clone()));
            }
            txn.attach(sealed);
            let mut job = txn.find_job(&key.repo.commit(id))?;
            self.save_state(txn, job.as_mut())
        })
    }

    fn fold(&mut self, fresh: &[Finished]) -> Result<()> {
        let writer = &self.context.writer;
        let results =
            Finished::gather(self.pfs, writer, &take(&mut self.logged), fresh)?.finish()?;
        Ok(self.state.fold(self.pfs, writer, &results)?)
    }

    fn save_state(&self, txn: &mut Transaction, job: Option<&mut Job>) -> Result<()> {
        let pipeline = &self.context.job.repo;
        txn.put(state_row(pipeline), &self.state);
        if self.logged.is_empty() {
            txn.delete_below(&result_rows(pipeline))?;
        }
        if let Some(job) = job {
            (job.datums, job.unresolved) = (self.state.datums, self.state.unresolved);
            job.save(txn);
        }
        Ok(())
    }

    fn hand_out(&mut self, crew: &mut Crew, halt: &Halt) -> Result<Stop> {
        let (board, context) = (self.board, self.context);
        let tasks = map::scan(&context.writer, self.state.unresolved, b"")
            .map(|row| row?.decode::<Task>())
            .filter_ok(|task| !task.tried);
        let sorted_tasks;
        let tasks = match context.streamed_inputs.get() {
            Some(streamed_inputs) if streamed_inputs.has_retained_input(&context.inputs) => {
                sorted_tasks = streamed_inputs.sort_tasks(self.pfs, tasks)?;
                Either::Left(sorted_tasks.pairs().map(|pair| Ok(tusk_format::decode(&pair?.1)?)))
            }
            _ => Either::Right(tasks),
        };
        let untried = self
            .state
            .unresolved
            .count
            .saturating_sub(self.progress.failed + self.progress.recovered);
        let is_environment_changed = Cell::new(false);
        let get_stop = || {
            if is_environment_changed.get() { Ok(Some(Stop::Interrupted)) } else { halt.reason() }
        };
        Dispatch { board, context, deadline: halt.deadline, halt: &get_stop }.run(
            crew,
            tasks,
            untried,
            || {
                let (results, lines) = self.take_unlogged()?;
                if self.monitor.is_interrupted() {
                    is_environment_changed.set(true);
                    board.poke();
                }
                self.record(Some(results), lines, None)
            },
        )
    }

    /// Sends the output, and says how the job ends.
    fn egress(
        &mut self,
        pps: &Pps,
        url: &str,
        lines: &mut Option<Content>,
        halt: &Halt,
    ) -> Result<Option<Ending>> {
        let writer = &self.context.writer;
        if self.state.egress.aim(
            self.pfs,
            writer,
            url,
            &self.context.version.salt,
            self.state.output,
        )? {
            self.record(None, lines.take(), None)?;
            self.board.lock().start = Some(Start { is_egressing: true, ..self.start });
        }
        let go_on = || {
            matches!(halt.reason(), Ok(None))
                .then_some(())
                .ok_or(tusk_pfs::Error::Refused("it was cut short".into()))
        };
        for tries in 1.. {
            let why = match self.state.egress.send(writer, &pps.settings.remote, &go_on) {
                Ok(()) => break,
                Err(
                    why @ (tusk_pfs::Error::Refused(_)
                    | tusk_pfs::Error::Denied(_)
                    | tusk_pfs::Error::Invalid(_)),
                ) => why,
                Err(error) => return Err(error.into()),
            };
            match halt.reason()? {
                Some(Stop::TimedOut) => return Ok(Some(timed_out())),
                Some(_) => return Ok(None),
                None if tries == EGRESS_TRIES => {
                    return Ok(Some(Err((
                        JobState::Failure,
                        format!("egress failed: {why}; the next job sends what is missing"),
                    ))));
                }
                None => self
                    .board
                    .wait_for_poke(Some(Instant::now() + pps.settings.retry_delay * tries)),
            }
        }
        Ok(Some(Ok(self.state.output)))
    }

    /// Takes results and lines off the board, and stores the lines as the next batch.
    fn take_unlogged(&mut self) -> Result<(Vec<Finished>, Option<Content>)> {
        let (mut results, lines): (Vec<Finished>, Vec<LogEntry>) =
            match self.board.lock().work_of(self.context) {
                Some(work) => {
                    work.unlogged_bytes = 0;
                    self.first_batches.extend(work.resumed.drain(..).map(|id| (id, 0)));
                    (take(&mut work.results), take(&mut work.lines))
                }
                None => Default::default(),
            };
        self.board.for_collectors.notify_all();
        if !self.state.unresolved.is_empty() {
            self.monitor.check_environment()?;
        }
        if self.monitor.is_interrupted() {
            // Any of them may have run in the new environment.
            results.clear();
        }
        let digest = self.state.compute_result_digest(self.context.version.digest);
        for id in lines.iter().filter_map(|line| line.datum).dedup() {
            self.first_batches.entry(id).or_insert(self.next_batch);
        }
        for Finished { id, run } in &mut results {
            run.log_batches = self.first_batches.remove(id).map(|first| [first, self.next_batch]);
            run.digest = digest;
            self.progress.count(run);
            self.state.count_run(run.digest, (run.verdict == Verdict::Success).into());
        }
        let mut posted = self.board.lock();
        results.iter().for_each(|result| posted.tally.datums.count(&result.run));
        drop(posted);
        Ok((results, self.store(&lines)?))
    }

    fn store<T: serde::Serialize>(&self, batch: &[T]) -> Result<Option<Content>> {
        let write = || content::write_all(&self.context.writer, tusk_format::encode(batch).into());
        Ok((!batch.is_empty()).then(write).transpose()?)
    }

    /// Makes the job's progress durable: its state, a batch of results that is not folded yet, a
    /// batch of log lines, and perhaps its end.
    fn record(
        &mut self,
        results: Option<Vec<Finished>>,
        lines: Option<Content>,
        ending: Option<Ending>,
    ) -> Result<()> {
        let key = &self.context.job;
        let results = self.store(&results.unwrap_or_default())?;
        self.logged.extend(results);
        let sealed = self.context.writer.seal()?;
        self.pfs.transact(|txn| {
            // It was removed, perhaps with its pipeline, whose name may be another's by now.
            let mut job = txn.job(key)?;
            txn.attach(sealed);
            if let Some(results) = results {
                txn.put(result_rows(&key.repo) + &batch_name(self.logged.len() as u64), &results);
            }
            if let Some(lines) = lines {
                txn.put(log_rows(key) + &batch_name(self.next_batch), &lines);
            }
            job.progress = self.progress;
            if matches!(ending, Some(Ok(_))) {
                job.trace = self.state.trace();
            }
            job.note_start(self.start);
            self.monitor.save(txn, &mut job);
            self.save_state(txn, Some(&mut job))?;
            ending.map_or(Ok(()), |ending| job.end(txn, ending))
        })?;
        self.monitor.mark_saved();
        self.next_batch += u64::from(lines.is_some());
        Ok(())
    }
}

fn deadline(start: Start, context: &Context) -> Option<Instant> {
    let spent = SystemTime::from(start.time).elapsed().unwrap_or_default();
    Instant::now().checked_add(context.version.job_timeout()?.saturating_sub(spent))
}
