//! Keeps a spout running, or a service on its newest input that works.
//!
//! A service's oldest unfinished job is the one that serves. The next takes over once its process
//! listens, and fails if it ends before that.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tusk_pfs::{
    CommitId, CommitKey, Error as StoreError, RepoKey, Time,
    journal::{Order, Watch},
    map,
    tree::Tree,
};

use super::{Board, board::Health, crew::Crew, resident::Resident, work::Context};
use crate::{
    Error, Job, JobState, Jobs, Pps, Result, Version,
    engine::{Engine, State, Task},
    job::{self, Ending, queue_rows},
    runner::{Front, Place, Target},
};

/// How long a new process may take to listen, unless the spec has a `datum_timeout`.
const START_PATIENCE: Duration = Duration::from_secs(600);

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Residence {
    pps: Arc<Pps>,
    board: Arc<Board>,
    key: RepoKey,
    pub version: Version,
    front: Option<Box<dyn Front>>,
    target: Option<Target>,
    /// The workers that an earlier server left.
    adopted: Option<Crew>,
    serving: Option<Resident>,
    next: Option<Resident>,
    input_watches: Vec<Watch>,
    /// The last job whose process has listened.
    has_served: Option<CommitId>,
    /// What the old process had, from when it makes room until one listens again.
    kept: Option<Box<dyn Send>>,
}

type Launch = (Context, Task, State);

/// What is known of a job before it runs.
enum Prospect {
    Waits,
    Ends(Ending),
    Runs(Box<Launch>),
}

impl Residence {
    pub fn new(pps: Arc<Pps>, board: Arc<Board>, key: RepoKey, version: Version) -> Result<Self> {
        let front = version
            .spec
            .exposed_service()
            .map(|service| pps.runner.front(&key, &version, service))
            .transpose()
            .map_err(Error::refused)?;
        let (target, adopted, serving, next, input_watches) = Default::default();
        Ok(Self {
            pps,
            board,
            key,
            version,
            front,
            target,
            adopted,
            serving,
            next,
            input_watches,
            has_served: None,
            kept: None,
        })
    }

    pub fn adopt(&mut self, job: Option<&Job>) -> Result<()> {
        self.adopted = Some(self.crew(job.map_or(self.version.spec_commit, |job| job.key.id))?);
        Ok(())
    }

    fn crew(&mut self, post: CommitId) -> Result<Crew> {
        let adopted = self.adopted.take().filter(|crew| crew.post.id == post);
        adopted.map_or_else(
            || {
                Crew::new(
                    self.pps.clone(),
                    Board::below(&self.board),
                    self.key.commit(post),
                    self.version.clone(),
                )
            },
            Ok,
        )
    }

    /// Returns when to call it again, unless the board is poked before.
    pub fn step(&mut self) -> Result<Option<Instant>> {
        let until = if self.version.spec.spout.is_some() {
            self.keep_spout().map(|()| None)
        } else {
            self.keep_service()
        };
        self.board.lock().delegate =
            self.serving.as_ref().or(self.next.as_ref()).map(|resident| resident.board.clone());
        self.board.lock().waiting = self.next.as_ref().and_then(Resident::trouble);
        self.pps.announce_status();
        let until = until?;
        self.lead_to(self.serving.as_ref().and_then(|serving| self.target_of(serving)))?;
        Ok(until)
    }

    fn target_of(&self, resident: &Resident) -> Option<Target> {
        let port = match resident.health() {
            Health::Ready(port) => port,
            // On one machine the port may be anyone's until then.
            _ if self.pps.runner.place(&self.version.spec) != Place::Cluster => return None,
            _ => self.version.spec.exposed_service()?.internal_port as u16,
        };
        (port != 0).then_some(Target { post: resident.post, port })
    }

    fn lead_to(&mut self, target: Option<Target>) -> Result<()> {
        if let Some(front) = self.front.as_mut().filter(|_| target != self.target) {
            let address = front.lead_to(target).map_err(Error::refused)?;
            (self.board.lock().address, self.target) = (address, target);
        }
        Ok(())
    }

    fn keep_spout(&mut self) -> Result<()> {
        if self.serving.is_none() {
            let post = self.version.spec_commit;
            let context = Context::new(
                &self.pps.pfs,
                self.key.commit(post),
                self.version.clone(),
                Vec::new(),
            )?;
            let task = Task { id: context.inputs.datum_id(&[]), entries: Vec::new(), tried: false };
            self.serving =
                Some(Resident::start(self.pps.pfs.clone(), self.crew(post)?, context, task));
        }
        Ok(())
    }

    fn keep_service(&mut self) -> Result<Option<Instant>> {
        let again = Ok(Some(Instant::now()));
        self.input_watches.clear();
        let queue = self.pps.pfs.read(|view| {
            view.page::<CommitId>(&queue_rows(&self.key), None, Order::Ascending, 2)
        })?;
        let [first, second] = [0, 1].map(|at| queue.get(at).map(|(_, id)| *id));
        self.serving.take_if(|serving| Some(serving.post) != first);
        if self.serving.is_none() {
            self.serving = self.next.take_if(|next| Some(next.post) == first);
        }
        self.next.take_if(|next| Some(next.post) != second);
        let is_up = self
            .serving
            .as_ref()
            .is_some_and(|serving| matches!(serving.health(), Health::Ready(_)));
        if is_up {
            self.has_served = first;
        }
        self.kept.take_if(|_| is_up || first.is_none());
        let Some(first) = first else { return Ok(None) };

        if let Some(next) = &self.next {
            let patience = self
                .version
                .spec
                .datum_timeout
                .and_then(|timeout| timeout.try_into().ok())
                .unwrap_or(START_PATIENCE);
            let (post, deadline) = (next.post, next.since + patience);
            let why = match next.health() {
                Health::Ready(_) => {
                    self.lead_to(self.target_of(next))?;
                    return self.end(first, Ok(Tree::default())).and(again);
                }
                // With no GPU to spare, requests wait while the old process makes room.
                Health::Starting
                    if self.serving.is_some() && next.board.lock().roster.obstacle.is_some() =>
                {
                    return self.make_room().and(again);
                }
                Health::Starting if Instant::now() < deadline => {
                    return Ok(Some(deadline.min(Instant::now() + LOOK_INTERVAL)));
                }
                Health::Starting => next
                    .trouble()
                    .unwrap_or(format!("it did not listen on its port within {patience:?}")),
                Health::Down(why) => why,
            };
            self.next = None;
            return self
                .end(
                    post,
                    Err((
                        JobState::Failure,
                        format!("the service did not start, so job {first} goes on serving: {why}"),
                    )),
                )
                .and(again);
        }

        if let Some((second, serving)) = second.zip(self.serving.as_ref()) {
            // Otherwise it is one to fall back on, however long it takes to load.
            let is_hopeless =
                matches!(serving.health(), Health::Down(_)) && self.has_served != Some(first);
            match self.prospect(second)? {
                Prospect::Waits => {}

                Prospect::Ends(Err(why)) => return self.end(second, Err(why)).and(again),
                Prospect::Runs(launch) if !is_hopeless => {
                    if !self.front.as_ref().is_some_and(|front| front.allows_overlap()) {
                        self.make_room()?;
                    }
                    self.next = Some(self.start(*launch)?);
                    return again;
                }
                _ => return self.end(first, Ok(Tree::default())).and(again),
            }
        }

        if self.serving.is_some() {
            return Ok(None);
        }
        match self.prospect(first)? {
            Prospect::Waits => return Ok(None),
            Prospect::Ends(ending) => self.end(first, ending)?,
            Prospect::Runs(launch) => self.serving = Some(self.start(*launch)?),
        }
        again
    }

    fn make_room(&mut self) -> Result<()> {
        self.kept.get_or_insert_with(|| self.pps.runner.keep_resources(&self.key));
        self.lead_to(None).map(|()| self.serving = None)
    }

    fn end(&mut self, job: CommitId, ending: Ending) -> Result<()> {
        // First, so that its last lines are stored before anyone hears that it has ended.
        self.serving.take_if(|serving| serving.post == job);
        job::end(&self.pps.pfs, &self.key.commit(job), ending)
    }

    fn prospect(&mut self, id: CommitId) -> Result<Prospect> {
        let (pfs, key): (_, CommitKey) = (&*self.pps.pfs, self.key.commit(id));
        let Some(output) = pfs.read(|view| view.find_commit(&key))? else {
            return Ok(Prospect::Waits);
        };
        self.input_watches.extend(
            output.provenance.iter().map(|pin| self.board.watch(pfs, pin.commit().watch_key())),
        );
        let context = Context::new(pfs, key, self.version.clone(), output.provenance)?;
        let trees = match context.input_trees(pfs)? {
            None => return Ok(Prospect::Waits),
            Some(Err(why)) => return Ok(Prospect::Ends(Err(why))),
            Some(Ok(trees)) => trees,
        };
        let Context { writer, version, inputs, .. } = &context;
        let check_not_stopping = || {
            if self.pps.is_stopping() {
                return Err(StoreError::Storage("planning was cut short".into()));
            }
            Ok(())
        };
        let engine = Engine {
            pfs,
            writer,
            pipeline: &self.key,
            version,
            inputs,
            go_on: &check_not_stopping,
        };
        let mut state = State::default();
        // The limit also applies to nested operators, whose many rows may end up in one datum.
        let max_datums = self.pps.settings.max_datums;
        match engine.plan(&mut state, id, &trees, &Default::default(), max_datums) {
            Err(StoreError::Refused(reason)) => {
                return Ok(Prospect::Ends(Err((JobState::Failure, reason))));
            }
            planned => _ = planned?,
        }
        if state.datums.count > 1 {
            return Ok(Prospect::Ends(Err((
                JobState::Failure,
                "a service needs one datum, and its input has several; use the glob `/`".into(),
            ))));
        }
        let task =
            map::scan(writer, state.unresolved, b"").next().map(|row| row?.decode()).transpose()?;
        Ok(task.map_or(Prospect::Ends(Ok(Tree::default())), |task| {
            Prospect::Runs((context, task, state).into())
        }))
    }

    fn start(&mut self, (context, task, state): Launch) -> Result<Resident> {
        let sealed = context.writer.seal()?;
        self.pps.pfs.transact(|txn| {
            let mut job = txn.job(&context.job)?;
            if !job.has_ended() {
                txn.attach(sealed);
                (job.state, job.started) = (JobState::Running, job.started.or(Some(Time::now())));
                (job.datums, job.trace, job.progress.total, job.progress.processed) =
                    (state.datums, state.trace(), 1, 1);
                job.save(txn);
            }
            Ok::<_, Error>(())
        })?;
        Ok(Resident::start(self.pps.pfs.clone(), self.crew(context.job.id)?, context, task))
    }
}

impl Drop for Residence {
    fn drop(&mut self) {
        let mut posted = self.board.lock();
        (posted.delegate, posted.address, posted.waiting) = Default::default();
    }
}
