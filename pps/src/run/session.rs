//! The server's side of one worker: what it is told to do.
//!
//! The session knows what lies on the worker's disk, and sends only what the next datum changes. A
//! worker never asks for content by hash, so it can get nothing but its own datums' files.

use std::{
    collections::BTreeMap,
    mem::take,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::{Condvar, MutexGuard};
use tokio_util::sync::CancellationToken;
use tusk_pfs::{CommitId, Error as StoreError, content::Reader};
use tusk_proto::{
    BATCH_BYTES,
    v1::{
        Hello, JobStart, Order, Orders, Piece, RestoreRequest, Setup, Stamina, order::Body,
        piece::Action,
    },
};

use super::{
    Desk,
    board::Posted,
    layout::{Layout, Step},
    turns::{BULK_BYTES, Turn},
    variables,
    work::Context,
};
use crate::{Jobs, engine::Task};

/// How long a worker that runs a datum waits for a restarted job to post it again.
const RESUME_PATIENCE: Duration = Duration::from_secs(30);

pub struct Session {
    pub(super) desk: Arc<Desk>,
    /// Drawn at random, so that no session of an earlier server has it.
    pub(super) number: u64,
    pub(crate) name: String,
    address: String,
    /// The job and the datum that the worker was running when it connected.
    running: Option<(CommitId, Bytes)>,
    /// How large a datum the worker has room for.
    pub(super) room: AtomicU64,
    /// Set by each sign of life, and cleared by whoever looks for one.
    pub has_pulse: AtomicBool,
    pub over: CancellationToken,
    pub(super) wake: Condvar,
}

/// Some tasks, and the variables that give a worker its place in a gang.
type Assignment = (Arc<Context>, Vec<Arc<Task>>, BTreeMap<String, String>);

/// Why orders stop flowing.
enum Halt {
    WorkerGone,
    Store(StoreError),
}

impl From<StoreError> for Halt {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

/// Sends orders on, and says whether the worker is still there.
type Send<'a> = &'a mut dyn FnMut(Orders) -> bool;
type Emit<'a> = &'a mut dyn FnMut(Option<Body>, Bytes) -> Result<(), Halt>;

impl Session {
    pub(super) fn new(desk: Arc<Desk>, hello: Hello, room_bytes: u64) -> Self {
        Self {
            desk,
            number: rand::random(),
            name: hello.name,
            address: hello.address,
            running: CommitId::parse(&hello.job_id).map(|job| (job, hello.datum_id)),
            room: room_bytes.into(),
            has_pulse: true.into(),
            over: CancellationToken::new(),
            wake: Condvar::new(),
        }
    }

    /// Ends the session of a worker that has fallen silent. It is replaced without a wait for its return.
    pub fn give_up(&self) {
        let board = &self.desk.board;
        if let Some(member) = board.lock().roster.members.get_mut(&self.name)
            && member.session == Some(self.number)
        {
            member.due = Some(Instant::now());
        }
        board.dismiss(self.number);
    }

    /// Gives the worker tasks until the session is over. `send` returns false once the worker is gone.
    pub fn feed(self: &Arc<Self>, mut send: impl FnMut(Orders) -> bool) {
        let mut send_one = |body| send(Orders { orders: vec![Order { body: Some(body) }] });
        let Desk { pfs, board, setup, whereabouts, .. } = &*self.desk;
        send_one(Body::Session(self.number));
        let resumed = self.resume();
        let mut is_there =
            send_one(Body::Setup(Setup { resumed: resumed.is_some(), ..setup.clone() }));
        let (mut layout, mut job) = (resumed.unwrap_or_default(), None);
        while is_there && let Some((context, tasks, rank)) = self.next_tasks() {
            let bytes = tasks
                .iter()
                .flat_map(|task| &task.entries)
                .map(|entry| entry.item.size())
                .fold(0, u64::saturating_add);
            let mut turn = (bytes >= BULK_BYTES).then(|| self.desk.turns.take());
            let mut send_in_turn = |orders| {
                turn.iter_mut().for_each(Turn::renew);
                send(orders)
            };
            let sent = self.stream(&mut send_in_turn, |reader| {
                if job.replace(context.job.id) != Some(context.job.id) {
                    self.note(
                        &context,
                        format!("worker {} is running this job {whereabouts}", self.name),
                    );
                    let (id, env) =
                        (
                            context.job.id.to_string(),
                            context.version.spec.spout.as_ref().map_or_else(
                                || variables::of_job(context.job.id),
                                |_| BTreeMap::new(),
                            ),
                        );
                    reader.mark(Body::Job(JobStart { id, env }))?;
                }
                for task in &tasks {
                    let (next, room) = (
                        Layout::of(&context, &task.entries),
                        self.room.load(Relaxed).min(self.desk.max_room),
                    );
                    if next.size() > room {
                        self.refuse(&context, task, next.size(), room);
                        continue;
                    }
                    layout.steps_to(&next, &*pfs.blobs, |step| send_step(reader, step))?;
                    let mut order = variables::of_datum(
                        &context.inputs,
                        &context.pins,
                        task.id,
                        &task.entries,
                    )?;
                    order.env.extend(rank.clone());
                    if let Some(streamed_inputs) = context.streamed_inputs.get() {
                        streamed_inputs.describe_datum(&context.inputs, &task.entries, &mut order);
                    }
                    reader.mark(Body::Run(order))?;
                    layout = next;
                }
                Ok(())
            });
            is_there = sent.is_ok();
            if let Err(Halt::Store(error)) = sent {
                board.fail(&context, error.into());
            }
        }
        board.dismiss(self.number);
    }

    /// Gives the worker back the datum that it runs, if that is still to do. Returns what is on its disk.
    fn resume(self: &Arc<Self>) -> Option<Layout> {
        let Desk { pfs, board, pipeline, post, setup, can_resume, .. } = &*self.desk;
        let due = || match setup.stamina() {
            Stamina::ForEachTry => Some(pfs.read(|view| view.next_job(pipeline)).ok()??.key.id),
            _ => Some(*post),
        };

        let running = self.running.as_ref().filter(|(job, _)| *can_resume && due() == Some(*job));
        let (mut posted, deadline) = (board.lock(), Instant::now() + RESUME_PATIENCE);
        let resumed = running.and_then(|(job, datum)| {
            while !self.over.is_cancelled() && Instant::now() < deadline {
                // Tasks go out in order, so those that were running are among the first to be posted.
                if let Some(work) = posted.work.as_mut().filter(|work| !work.wants_tasks()) {
                    let task = (work.context.job.id == *job)
                        .then(|| work.resume(self.number, datum))??;
                    return Some((work.context.clone(), task));
                }
                self.hunger(&mut posted, Some(deadline));
            }
            None
        });
        posted.roster.resuming.remove(&self.number);
        if posted.roster.hold().is_none() && posted.work.is_some() {
            posted.wake_hungry();
        }
        drop(posted);
        resumed.map(|(context, task)| Layout::of(&context, &task.entries))
    }

    fn hunger(self: &Arc<Self>, posted: &mut MutexGuard<Posted>, until: Option<Instant>) {
        posted.hungry.insert(self.number, self.clone());
        match until {
            Some(until) => _ = self.wake.wait_until(posted, until),
            None => self.wake.wait(posted),
        }
    }

    fn next_tasks(self: &Arc<Self>) -> Option<Assignment> {
        let board = &self.desk.board;
        let mut posted = board.lock();
        while !self.over.is_cancelled() {
            let (pace, hold) = (posted.pace, posted.roster.hold());
            if let Some(work) = posted.work.as_mut().filter(|_| hold.is_none())
                && let tasks = work.lease(self.number, &self.address, pace)
                && !tasks.is_empty()
            {
                if work.wants_tasks() {
                    board.for_driver.notify_one();
                }
                let (context, rank) = (work.context.clone(), work.gangs.variables(self.number));
                if !rank.is_empty() {
                    posted.wake_hungry();
                }
                return Some((context, tasks, rank));
            }
            if posted.is_busy(self.number) {
                self.wake.wait(&mut posted);
            } else {
                self.hunger(&mut posted, hold);
            }
        }
        None
    }

    fn note(&self, context: &Arc<Context>, text: String) {
        if let Some(work) = self.desk.board.lock().work_of(context) {
            work.note(&self.name, None, text);
        }
    }

    /// Fails a task that the worker has no room for, before anything of it is sent.
    fn refuse(&self, context: &Arc<Context>, task: &Task, size: u64, room: u64) {
        if let Some(work) = self.desk.board.lock().work_of(context) {
            let reason = format!(
                "its inputs are {size} bytes, and the worker's disk has room for {room}; free some \
                 space, use a finer glob, or make the input `lazy`"
            );
            work.finish(self.number, context.failed(task.id, reason));
        }
        self.desk.board.for_driver.notify_one();
    }

    /// Sends again some files of a datum that the worker holds.
    pub fn restore(
        &self,
        request: &RestoreRequest,
        mut send: impl FnMut(Orders) -> bool,
    ) -> Result<(), StoreError> {
        let held = self.desk.board.lock().work.as_ref().and_then(|work| {
            let task = work.held_by(self.number).find(|task| task.id.0[..] == request.datum_id)?;
            Some((work.context.clone(), task.clone()))
        });
        let (context, task) =
            held.ok_or(StoreError::Refused("the worker does not hold that datum".into()))?;
        let layout = Layout::of(&context, &task.entries);
        let sent = self.stream(&mut send, |reader| {
            for path in &request.paths {
                let [_, file] = layout
                    .file(&*self.desk.pfs.blobs, path)?
                    .ok_or_else(|| StoreError::Invalid(format!("{path} is not in the datum")))?;
                send_step(reader, Step::Write(path.clone(), file))?;
            }
            Ok(())
        });
        match sent {
            Err(Halt::Store(error)) => Err(error),
            Ok(()) | Err(Halt::WorkerGone) => Ok(()),
        }
    }

    /// Sends what `fill` gives the reader, in large messages.
    fn stream(
        &self,
        send: Send,
        fill: impl FnOnce(&mut Reader<Body, Emit>) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let (mut orders, mut bytes) = (Vec::new(), 0);
        let mut flush = |orders: &mut Vec<Order>| {
            (orders.is_empty() || send(Orders { orders: take(orders) }))
                .then_some(())
                .ok_or(Halt::WorkerGone)
        };
        let mut emit = |label: Option<Body>, data: Bytes| {
            let mut body = label.unwrap_or_else(|| Body::File(Piece::default()));
            if let Body::File(piece) = &mut body {
                piece.data = data;
                bytes += piece.weight();
            }
            orders.push(Order { body: Some(body) });
            if bytes >= BATCH_BYTES {
                bytes = 0;
                flush(&mut orders)?;
            }
            Ok(())
        };
        let mut reader = Reader::new(&*self.desk.pfs.blobs, &mut emit as Emit);
        fill(&mut reader)?;
        reader.flush()?;
        drop(reader);
        flush(&mut orders)
    }
}

fn send_step(reader: &mut Reader<Body, Emit>, step: Step) -> Result<(), Halt> {
    match step {
        Step::Delete(path) => reader.mark(Body::File(Piece::delete(path))),
        Step::Pipe(path) => {
            reader.mark(Body::File(Piece { path, action: Action::Pipe.into(), ..Piece::default() }))
        }
        Step::Write(path, file) => {
            let piece =
                Piece { path: path.clone(), executable: file.executable, ..Piece::default() };
            reader.file(Body::File(piece), &path, file.content, 0)
        }
    }
}
