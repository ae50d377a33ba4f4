//! One process of a service or spout, with the worker and the thread that keep it running.

use std::{
    mem::take,
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use tusk_pfs::{CommitId, Pfs, content};

use super::{
    Board,
    board::Health,
    crew::Crew,
    dispatch::{Dispatch, Stop},
    work::Context,
};
use crate::{Error, Jobs, Pipelines, Result, datum::Verdict, engine::Task, logs};

const RETRY_DELAY: Duration = Duration::from_secs(5);
/// Its log would otherwise grow for ever.
const KEPT_BATCHES: u64 = 20_000;

/// Dropping it ends the process.
pub struct Resident {
    pub post: CommitId,
    pub board: Arc<Board>,
    pub since: Instant,
    thread: Option<JoinHandle<()>>,
}

impl Resident {
    pub fn start(pfs: Arc<Pfs>, mut crew: Crew, context: Context, task: Task) -> Self {
        let (post, board, context) = (crew.post.id, crew.board.clone(), Arc::new(context));
        let own = board.clone();
        let thread = std::thread::spawn(move || {
            while !own.lock().stopping {
                match run(&pfs, &own, &mut crew, &context, &task) {
                    Ok(()) => {
                        while !own.lock().stopping {
                            own.wait_for_poke(None)
                        }
                    }
                    Err(error) => {
                        own.set_health(Health::Down(error.to_string()));
                        own.wait_for_poke(Some(Instant::now() + RETRY_DELAY));
                    }
                }
            }
        });
        Self { post, board, since: Instant::now(), thread: Some(thread) }
    }

    pub fn trouble(&self) -> Option<String> {
        self.board.lock().trouble()
    }

    pub fn health(&self) -> Health {
        self.board.lock().health.clone()
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        self.board.stop();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Returns once the board is stopped, or a spout's command has ended well.
fn run(
    pfs: &Pfs,
    board: &Board,
    crew: &mut Crew,
    context: &Arc<Context>,
    task: &Task,
) -> Result<()> {
    let halt = || Ok(board.lock().stopping.then_some(Stop::Interrupted));
    let stop = Dispatch { board, context, deadline: None, halt: &halt }.run(
        crew,
        [Ok(task.clone())].into_iter(),
        1,
        || log(pfs, board, context),
    );
    let logged = log(pfs, board, context);
    let result = board.lock().work_of(context).and_then(|work| work.results.pop());
    board.clear();
    match result {
        Some(result) if result.run.verdict != Verdict::Success => {
            Err(Error::refused(result.run.reason))
        }
        Some(_) => {
            board.set_health(Health::Starting);
            Ok(())
        }
        None => stop.and(logged),
    }
}

fn log(pfs: &Pfs, board: &Board, context: &Arc<Context>) -> Result<()> {
    let lines = board.lock().work_of(context).map(|work| {
        work.unlogged_bytes = 0;
        take(&mut work.lines)
    });
    board.for_collectors.notify_all();
    let Some(lines) = lines.filter(|lines| !lines.is_empty()) else { return Ok(()) };
    // A writer holds all that it has written, so each batch has its own.
    let (writer, Context { job, version, .. }) = (pfs.writer(), &**context);
    let batch = content::write_all(&writer, tusk_format::encode(&lines).into())?;
    let sealed = writer.seal()?;
    pfs.transact(|txn| {
        let has_version = txn
            .version(&job.repo, version.number)
            .is_ok_and(|stored| stored.spec_commit == version.spec_commit);
        if has_version && (version.spec.spout.is_some() || txn.find_job(job)?.is_some()) {
            let (rows, number) = (logs::log_rows(job), logs::next_batch(txn, job)?);
            txn.attach(sealed);
            txn.put(rows.clone() + &logs::batch_name(number), &batch);
            number
                .checked_sub(KEPT_BATCHES)
                .into_iter()
                .for_each(|old| txn.delete(rows.clone() + &logs::batch_name(old)));
        }
        Ok(())
    })
}
