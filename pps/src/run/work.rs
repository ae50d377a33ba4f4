//! The running job's tasks: which are ready, who holds which, and what has come back.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use itertools::Itertools;
use parking_lot::Mutex;
use tusk_pfs::{
    Commit, CommitKey, Pfs, Pin, Root, Time,
    blobs::{Hold, Writer},
    tree::Tree,
};

use super::gang::Gangs;
use crate::{
    DatumId, Error, JobState, LogEntry, Result, Stats, Version,
    datum::{Run, Verdict},
    engine::{Finished, Task},
    input::{Inputs, Operators, StreamedInputs},
    job::Unsuccessful,
    pipeline::lost_input,
};

/// A worker is given about this much work ahead, so that it never waits for the server.
const WORK_AHEAD: Duration = Duration::from_millis(60);
const MAX_AHEAD: u64 = 256;
/// Sessions wait while this much is not logged, which holds back code that floods its log.
const MAX_UNLOGGED_BYTES: usize = 4 << 20;
/// The driver keeps tasks with between this many entries and twice as many on the board.
pub const READY_ENTRIES: usize = 2048;

/// What stays the same for one attempt at a job.
pub struct Context {
    pub job: CommitKey,
    pub version: Version,
    pub inputs: Inputs,
    pub pins: Vec<Pin>,
    pub writer: Writer,
    /// Keeps the names of the inputs and the code, for as long as a worker has them on its disk.
    pub laid_out: Arc<Hold>,
    /// With `s3_out`, the files that each try has written.
    pub outlets: Mutex<HashMap<String, Tree>>,
    /// Set once the job is planned, if the pipeline has persistent processes.
    pub streamed_inputs: OnceLock<StreamedInputs>,
}

impl Context {
    pub fn new(pfs: &Pfs, job: CommitKey, version: Version, pins: Vec<Pin>) -> Result<Self> {
        let (inputs, writer, laid_out) =
            (Inputs::compile(&version.spec)?, pfs.writer(), Arc::new(pfs.hold()));
        let context = Self {
            job,
            version,
            inputs,
            pins,
            writer,
            laid_out,
            outlets: Mutex::default(),
            streamed_inputs: OnceLock::new(),
        };
        context.keep(context.version.code);
        Ok(context)
    }

    /// Chooses the inputs that persistent processes stream, from the job's planned `operators`.
    pub fn choose_streamed_inputs(&self, operators: &Operators) {
        let transform = self.version.transform();
        if transform.datum_stream || transform.datum_batching {
            self.streamed_inputs.get_or_init(|| {
                StreamedInputs::choose(&self.inputs, operators, &transform.streamed_inputs)
            });
        }
    }

    pub fn keep(&self, input: Tree) {
        self.writer.hold.keep(Root::files(input));
        self.laid_out.keep(Root::names(input));
    }

    /// The files of each input, or why the job cannot run. `None` until all inputs have finished.
    pub fn input_trees(&self, pfs: &Pfs) -> Result<Option<Result<Vec<Tree>, Unsuccessful>>> {
        let mut commits: Vec<Commit> = Vec::new();
        for leaf in &self.inputs.leaves {
            let pin = self.pins.iter().find(|pin| pin.branch == leaf.branch);
            let keep = |commit: &Option<Commit>| {
                commit.iter().filter_map(|commit| commit.tree).for_each(|tree| self.keep(tree))
            };
            match pin
                .map(|pin| pfs.read(|view| view.find_commit(&pin.commit()).inspect(keep)))
                .transpose()?
                .flatten()
            {
                Some(commit) => commits.push(commit),
                None => {
                    let has_branch = pfs.read(|view| view.find_branch(&leaf.branch))?.is_some();
                    let why = pin.filter(|_| has_branch).map_or_else(
                        || lost_input(&leaf.branch),
                        |pin| {
                            format!(
                                "its input commit {} was squashed, deleted or has expired",
                                pin.commit()
                            )
                        },
                    );
                    return Ok(Some(Err((JobState::Unrunnable, why))));
                }
            }
        }
        let failed =
            self.inputs.leaves.iter().zip(&commits).filter(|(_, commit)| !commit.error.is_empty());
        let failed = failed.map(|(leaf, _)| &leaf.name).unique().join(", ");
        if !failed.is_empty() {
            let reason =
                format!("unrunnable because the following upstream pipelines failed: {failed}");
            return Ok(Some(Err((JobState::Unrunnable, reason))));
        }
        Ok(commits
            .iter()
            .map(|commit| commit.finished.and(commit.tree))
            .collect::<Option<_>>()
            .map(Ok))
    }

    pub fn finished(
        &self,
        id: DatumId,
        verdict: Verdict,
        output: Tree,
        reason: String,
        stats: Stats,
    ) -> Finished {
        let run = Run {
            verdict,
            job: self.job.id,
            digest: self.version.digest,
            output,
            reason,
            stats,
            log_batches: None,
        };
        Finished { id, run }
    }

    pub fn failed(&self, id: DatumId, reason: String) -> Finished {
        self.finished(id, Verdict::Failed, Tree::default(), reason, Stats::default())
    }
}

#[derive(Clone)]
pub struct Lease {
    pub task: Arc<Task>,
    /// How often a worker died with this task alone. Once set, the task runs alone, since a dead
    /// worker cannot say which of several tasks it was running.
    pub deaths: Option<u64>,
    /// A user has asked for it to start again, so its worker may not go on with it.
    pub is_restarted: bool,
    /// How often a gang has failed at it. A single worker counts its own tries.
    pub failures: i64,
}

pub struct Work {
    pub context: Arc<Context>,
    pub ready: VecDeque<Lease>,
    /// Tasks that the driver has yet to post.
    pub unposted: u64,
    /// The tasks of each session, oldest first.
    leased: HashMap<u64, VecDeque<Lease>>,
    leased_count: u64,
    /// In place of `leased`, for a spec with `gang`.
    pub gangs: Gangs,
    /// Datums that began to run in an earlier session.
    pub resumed: Vec<DatumId>,
    pub results: Vec<Finished>,
    pub lines: Vec<LogEntry>,
    pub unlogged_bytes: usize,
    pub failure: Option<Error>,
}

impl Work {
    pub fn new(context: Arc<Context>, tasks: u64) -> Self {
        let (ready, leased, leased_count, resumed, results, lines, unlogged_bytes, failure) =
            Default::default();
        Self {
            context,
            ready,
            unposted: tasks,
            leased,
            leased_count,
            gangs: Gangs::default(),
            resumed,
            results,
            lines,
            unlogged_bytes,
            failure,
        }
    }

    fn unleased(&self) -> u64 {
        self.unposted + self.ready.len() as u64
    }

    pub fn unfinished(&self) -> u64 {
        self.unleased() + self.leased_count + self.gangs.unfinished()
    }

    pub fn wants_tasks(&self) -> bool {
        let each = self.ready.back().map_or(0, |lease| lease.task.entries.len());
        self.unposted > 0 && self.ready.len() * each < READY_ENTRIES
    }

    pub fn is_backed_up(&self) -> bool {
        self.unlogged_bytes >= MAX_UNLOGGED_BYTES
    }

    /// Oldest first.
    pub fn held_by(&self, session: u64) -> impl Iterator<Item = &Arc<Task>> {
        self.leased
            .get(&session)
            .into_iter()
            .flatten()
            .map(|lease| &lease.task)
            .chain(self.gangs.task_of(session))
    }

    /// Leases the session its next tasks, if it needs more. `pace` is a recent datum's time.
    pub fn lease(&mut self, session: u64, address: &str, pace: Option<Duration>) -> Vec<Arc<Task>> {
        if let size @ 1.. = self.context.version.spec.gang {
            return Vec::from_iter(
                self.gangs.join(session, address, size as usize, || self.ready.pop_front()),
            );
        }
        // Near the end nobody queues, so that no task waits behind a slow one while a worker is idle.
        let share = self.unleased() / (2 * self.context.version.workers());
        let by_pace =
            pace.map_or(1, |pace| (WORK_AHEAD.div_duration_f64(pace) as u64).clamp(2, MAX_AHEAD));
        let window = by_pace.min(share).max(1) as usize;
        let held = self.leased.entry(session).or_default();
        let before = held.len();
        while before <= window / 2
            && held.len() < window
            && held.back().is_none_or(|last| last.deaths.is_none())
            && let Some(next) =
                self.ready.pop_front_if(|next| next.deaths.is_none() || held.is_empty())
        {
            held.push_back(Lease { is_restarted: false, ..next });
        }
        self.leased_count += (held.len() - before) as u64;
        held.range(before..).map(|lease| lease.task.clone()).collect()
    }

    /// Leases the session the task that its worker is running already, unless another has it.
    pub fn resume(&mut self, session: u64, id: &[u8]) -> Option<Arc<Task>> {
        let at =
            self.ready.iter().position(|lease| lease.task.id.0 == id && !lease.is_restarted)?;
        let mut lease = self.ready.remove(at)?;
        // The broken stream was taken for a death.
        lease.deaths = lease.deaths.map(|deaths| deaths.saturating_sub(1));
        let task = lease.task.clone();
        self.leased.entry(session).or_default().push_back(lease);
        self.leased_count += 1;
        self.resumed.push(task.id);
        Some(task)
    }

    /// The caller goes on to dismiss the session.
    pub fn restart(&mut self, session: u64) {
        self.leased
            .get_mut(&session)
            .into_iter()
            .flatten()
            .chain(self.gangs.lease_of(session))
            .for_each(|lease| lease.is_restarted = true);
    }

    /// Takes a result, unless the session does not hold its task. So no task is published twice.
    pub fn finish(&mut self, session: u64, result: Finished) {
        if let Some(held) = self.leased.get_mut(&session)
            && let Some(at) = held.iter().position(|lease| lease.task.id == result.id)
        {
            held.remove(at);
            self.leased_count -= 1;
            self.results.push(result);
        } else {
            self.gangs.finish(session, result);
        }
    }

    /// Adds a line of the server's own to the job's log.
    pub fn note(&mut self, worker: &str, datum: Option<DatumId>, text: String) {
        self.lines.push(LogEntry {
            time: Time::now(),
            worker: worker.into(),
            datum,
            user: false,
            text,
        });
    }

    /// Counts a try for each gang that has failed and had its time.
    pub fn settle_gangs(&mut self, now: Instant) {
        while let Some((mut lease, result)) = self.gangs.take_failed(now) {
            let tries = self.context.version.spec.datum_tries;
            lease.failures += 1;
            self.note(
                "",
                Some(result.id),
                format!(
                    "the gang's try {} of {tries} failed: {}",
                    lease.failures, result.run.reason
                ),
            );
            if lease.failures < tries {
                self.ready.push_front(lease)
            } else {
                self.results.push(result)
            }
        }
    }

    /// Takes back the tasks of a session that is over. `cause` is why a worker last died.
    pub fn reclaim(&mut self, session: u64, cause: Option<&str>) {
        let mut leases = self.leased.remove(&session).unwrap_or_default();
        self.leased_count -= leases.len() as u64;
        if let Some(lease) = self.gangs.leave(session) {
            self.note(
                "",
                Some(lease.task.id),
                "the gang has lost a worker, so all its ranks stop".into(),
            );
            leases.push_back(lease);
        }
        let counts = leases.len() == 1 && !self.context.version.spec.is_resident();
        for Lease { task, deaths, is_restarted, failures } in leases.into_iter().rev() {
            let deaths = deaths.unwrap_or(0) + u64::from(counts && !is_restarted);
            // A lost worker is no fault of the code, so it gets a few tries even if the spec gives one.
            if deaths < self.context.version.spec.datum_tries.max(3) as u64 {
                self.ready.push_front(Lease { task, deaths: Some(deaths), is_restarted, failures });
            } else {
                let cause = cause.unwrap_or("it may be running out of memory");
                self.results.push(self.context.failed(
                    task.id,
                    format!("its worker died in each of {deaths} tries: {cause}"),
                ));
            }
        }
    }
}
