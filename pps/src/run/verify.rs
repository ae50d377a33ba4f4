//! Runs a job's datums again with workers of their own, and compares instead of publishing.

use std::{
    cell::RefCell,
    collections::HashMap,
    mem::take,
    sync::{Arc, mpsc},
    time::Duration,
};

use itertools::Itertools;
use tusk_format::Hash;
use tusk_pfs::{
    CommitId, CommitKey,
    journal::Order,
    tree::{self, Tree},
};

use super::{
    Board,
    crew::Crew,
    dispatch::{Dispatch, Stop},
    work::Context,
};
use crate::{
    DatumId, DatumView, Error, JobState, Pipelines, Pps, Result, datum::Verdict, engine::Task,
    image,
};

const LISTED_PATHS: usize = 100;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Verified {
    pub id: DatumId,
    pub inputs: String,
    pub differing: Vec<String>,
    pub differing_count: u64,
    pub failure: String,
    /// If not empty, why it was not run.
    pub unchecked: String,
}

impl Pps {
    /// Draws at most `sample` of the datums that succeeded.
    pub fn verify(
        self: &Arc<Self>,
        key: &CommitKey,
        sample: usize,
        is_wanted: &(dyn Fn() -> bool + Sync),
        emit: &dyn Fn(Verified),
    ) -> Result<()> {
        let (pfs, datums) = (&*self.pfs, self.datums(key)?);
        let job =
            datums.job.as_ref().filter(|job| job.state == JobState::Success).ok_or_else(|| {
                Error::refused(format!(
                    "job {key} has not succeeded, so it has no output to compare with"
                ))
            })?;
        let mut version = pfs.read(|view| view.version(&key.repo, job.version))?;
        if version.spec.is_resident() || !image::is_pinned(self, &version) {
            return Err(Error::refused(format!(
                "job {key} is a service's, never started, or ran on another kind of runner than this server has"
            )));
        }
        pfs.read(|view| self.require_author_access(view, &key.repo, &version))?;
        // So that it has no more workers than datums.
        version.spec.autoscaling = true;
        let context =
            Arc::new(Context::new(pfs, key.clone(), version.clone(), datums.pins.clone())?);
        if let Some(Err((_, why))) = context.input_trees(pfs)? {
            return Err(Error::refused(format!("job {key} cannot run again: {why}")));
        }

        context.choose_streamed_inputs(&job.trace.operators);

        // IDs are hashes, so those that follow a random one are a fair sample.
        let start = Hash(rand::random());
        let before = datums
            .list(None, Order::Ascending)
            .take_while(|datum| datum.as_ref().map_or(true, |datum| datum.id < start));
        let drawn = datums
            .list(Some(start), Order::Ascending)
            .chain(before)
            .filter_ok(|datum| {
                datum.run.as_ref().is_some_and(|run| run.verdict == Verdict::Success)
            })
            .take(sample);
        let expected = RefCell::new(HashMap::<DatumId, (String, Tree)>::new());
        let task = |DatumView { id, entries, run, .. }| {
            let (inputs, run) = (context.inputs.describe(&entries), run?);
            let has_reference = entries.iter().any(|entry| context.inputs.leaf(entry).is_reference);
            if run.digest != job.get_result_digest(&version) || (has_reference && run.job != key.id)
            {
                emit(Verified {
                    id,
                    inputs,
                    unchecked: format!(
                        "it ran with other code or references; verify job {}",
                        run.job
                    ),
                    ..Verified::default()
                });
                return None;
            }
            expected.borrow_mut().insert(id, (inputs, run.output));
            Some(Task { id, entries, tried: false })
        };
        let tasks = drawn
            .filter_map_ok(task)
            .map(|task| task.map_err(|error| tusk_pfs::Error::Refused(error.to_string())));

        let board = Arc::new(Board::default());
        let compare = || {
            let results = board.lock().work_of(&context).map(|work| {
                (work.unlogged_bytes, work.lines) = Default::default();
                take(&mut work.results)
            });
            board.for_collectors.notify_all();
            for result in results.unwrap_or_default() {
                let (inputs, output) = expected.borrow_mut().remove(&result.id).unwrap_or_default();
                let mut verified = Verified {
                    id: result.id,
                    inputs,
                    failure: result.run.reason,
                    ..Verified::default()
                };
                for change in tree::diff(&context.writer, "/", output, result.run.output).filter_ok(
                    |change| !change.is_directory() && result.run.verdict == Verdict::Success,
                ) {
                    verified.differing_count += 1;
                    verified.differing.extend(
                        Some(change?.path)
                            .filter(|_| verified.differing_count <= LISTED_PATHS as u64),
                    );
                }
                emit(verified);
            }
            Ok(())
        };
        let mut crew = Crew::new(
            self.clone(),
            board.clone(),
            key.repo.commit(CommitId::generate()),
            version.clone(),
        )?;
        let halt = || Ok((self.is_stopping() || !is_wanted()).then_some(Stop::Interrupted));
        let stop = std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            let board = &*board;
            scope.spawn(move || {
                while ended.recv_timeout(LOOK_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    board.poke()
                }
            });
            Dispatch { board, context: &context, deadline: None, halt: &halt }.run(
                &mut crew,
                tasks,
                datums.map.count.min(sample as u64),
                compare,
            )
        });
        let compared = compare();
        board.clear();
        match stop? {
            Stop::AllTried => compared,
            _ => Err(Error::refused("the check was cut short".into())),
        }
    }
}
