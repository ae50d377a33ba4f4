//! The server's side of one worker: what it reports.

use std::{
    mem::take,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use prost::Message;
use tusk_pfs::{
    Error as StoreError, Result, Time,
    ingest::Ingest,
    path,
    tree::{File, Tree, TreeEditor},
};
use tusk_proto::{
    pps::DatumState,
    v1::{LogLine, Outcome, Piece, Reports, piece::Action, report::Body},
};

use super::{Session, board::Health, layout::Layout, turns::BULK_BYTES, work::Context};
use crate::{
    LogEntry,
    datum::Verdict,
    engine::{Finished, Task},
};

/// What a log line or a result takes in memory beyond its text.
const OVERHEAD: usize = 128;

enum Label {
    Upload { path: String, executable: bool },
    Link { path: String, file: File },
    Discard,
    End(Arc<Task>, Outcome),
}

/// Builds the output trees of one job's datums from a worker's reports.
struct Collector<'a> {
    session: &'a Session,
    context: &'a Arc<Context>,
    ingest: Ingest<'a, Label>,
    /// The file that is taking data.
    open: Option<Label>,
    /// The datum that reports are about now, and its layout once a link has needed it.
    current: Option<(Arc<Task>, Option<Layout>)>,
    /// How many of the worker's leases have an outcome in `ingest`.
    ended: usize,
    output: Option<TreeEditor<'a>>,
    /// Why the current output cannot be stored.
    fault: Option<String>,
    lines: Vec<LogEntry>,
}

impl Session {
    /// Takes the worker's reports until they end.
    pub fn collect(&self, reports: impl Iterator<Item = Reports>) {
        let board = &self.desk.board;
        let mut reports = reports
            .inspect(|reports| self.room.store(reports.room_bytes, Relaxed))
            .filter(|reports| !reports.reports.is_empty());
        while let Some(first) = reports.next() {
            let Some(context) = board.lock().work.as_ref().map(|work| work.context.clone()) else {
                break;
            };
            match Collector::new(self, &context).run([first].into_iter().chain(&mut reports)) {
                Ok(()) => continue,
                // What a worker gets wrong, or sends too late, is no reason for the job to fail.
                Err(StoreError::Invalid(_)) => {}
                Err(error) => board.fail(&context, error.into()),
            }
            break;
        }
        board.dismiss(self.number);
    }
}

impl<'a> Collector<'a> {
    fn new(session: &'a Session, context: &'a Arc<Context>) -> Self {
        let (open, current, output, fault, lines) = Default::default();
        Self {
            session,
            context,
            ingest: Ingest::new(&context.writer),
            open,
            current,
            ended: 0,
            output,
            fault,
            lines,
        }
    }

    /// Returns once no datum is half reported, since the next one may be of another job.
    fn run(mut self, messages: impl Iterator<Item = Reports>) -> Result<()> {
        for message in messages {
            let turn = (message.encoded_len() as u64 >= BULK_BYTES)
                .then(|| self.session.desk.turns.take());
            for body in message.reports.into_iter().filter_map(|report| report.body) {
                self.take(body)?;
            }
            let results =
                if self.ended > 0 || self.ingest.is_full() { self.drain()? } else { Vec::new() };
            drop(turn);
            self.post(results);
            if self.current.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn current(&mut self) -> Result<&mut (Arc<Task>, Option<Layout>)> {
        if self.current.is_none() {
            let mut posted = self.session.desk.board.lock();
            let task = posted
                .work_of(self.context)
                .and_then(|work| work.held_by(self.session.number).nth(self.ended));
            self.current = task.map(|task| (task.clone(), None));
        }
        self.current
            .as_mut()
            .ok_or(StoreError::Invalid("a worker reported on a datum that it does not hold".into()))
    }

    fn take(&mut self, body: Body) -> Result<()> {
        let task = self.current()?.0.clone();
        match body {
            Body::Log(LogLine { time, text, user }) => {
                let time = time
                    .and_then(|time| SystemTime::try_from(time).ok())
                    .map_or_else(Time::now, Time::from);
                self.lines.push(LogEntry {
                    time,
                    worker: self.session.name.clone(),
                    datum: Some(task.id),
                    user,
                    text,
                });
            }
            Body::Output(piece) if piece.action() == Action::Link => {
                let context = self.context;
                let layout =
                    self.current()?.1.get_or_insert_with(|| Layout::of(context, &task.entries));
                // A file that the code made among its inputs is not an input, and has to be empty to get here.
                let stored = layout.file(&context.writer, &piece.source)?.map(|[stored, _]| stored);
                let Piece { path, executable, .. } = piece;
                self.end(match stored {
                    Some(file) => Label::Link { path, file },
                    None => Label::Upload { path, executable },
                });
            }
            Body::Output(Piece { path, data, executable, .. }) => {
                if !path.is_empty() {
                    self.close_file();
                    self.open = Some(Label::Upload { path, executable });
                }
                self.ingest.push(data);
            }
            Body::Setback(why) => self.session.desk.board.set_health(Health::Down(why)),
            Body::Ready(port) => self.session.desk.board.set_health(Health::Ready(port as u16)),
            Body::DiscardOutput(_) => self.end(Label::Discard),
            Body::Outcome(outcome) => {
                self.end(Label::End(task, outcome));
                (self.current, self.ended) = (None, self.ended + 1);
            }
        }
        Ok(())
    }

    fn close_file(&mut self) {
        self.open.take().into_iter().for_each(|file| self.ingest.end(file));
    }

    fn end(&mut self, label: Label) {
        self.close_file();
        self.ingest.end(label);
    }

    fn drain(&mut self) -> Result<Vec<Finished>> {
        let mut results = Vec::new();
        for (label, content) in self.ingest.drain()? {
            match label {
                Label::Upload { path, executable } => {
                    self.add(&path, File { content, executable })?
                }
                Label::Link { path, file } => self.add(&path, file)?,
                Label::Discard => (self.output, self.fault) = (None, None),
                Label::End(task, outcome) => results.push(self.finish(&task, outcome)?),
            }
        }
        Ok(results)
    }

    fn add(&mut self, path: &str, file: File) -> Result<()> {
        let output = match &mut self.output {
            Some(output) => output,
            none => none.insert(TreeEditor::new(&self.context.writer, Tree::default())?),
        };
        match path::checked_file(path) {
            Ok(path) => output.set(&path, Some(file))?,
            Err(why) => _ = self.fault.get_or_insert(format!("its output cannot be stored: {why}")),
        }
        Ok(())
    }

    fn finish(&mut self, task: &Task, outcome: Outcome) -> Result<Finished> {
        let (verdict, reason) = match (outcome.state(), self.fault.take()) {
            (DatumState::Success, None)
                if self.context.version.spec.s3_out && self.output.is_some() =>
            {
                (
                    Verdict::Failed,
                    "it wrote to /pfs/out, but with `s3_out` the output is the bucket `out`".into(),
                )
            }
            (DatumState::Success, None) => (Verdict::Success, String::new()),
            (DatumState::Success, Some(fault)) => (Verdict::Failed, fault),
            (DatumState::Recovered, _) => (Verdict::Recovered, outcome.reason),
            _ => (Verdict::Failed, outcome.reason),
        };
        let output = self
            .output
            .take()
            .filter(|_| verdict == Verdict::Success)
            .map(TreeEditor::finish)
            .transpose()?;
        let outlet = self.context.outlets.lock().remove(&outcome.outlet);
        let output = output.or(outlet.filter(|_| verdict == Verdict::Success));
        let stats = outcome.stats.unwrap_or_default().into();
        Ok(self.context.finished(task.id, verdict, output.unwrap_or_default(), reason, stats))
    }

    fn post(&mut self, results: Vec<Finished>) {
        let (Session { desk, number, over, wake, .. }, lines) =
            (self.session, take(&mut self.lines));
        self.ended -= results.len();
        if results.is_empty() && lines.is_empty() {
            return;
        }
        let mut posted = desk.board.lock();
        desk.board.for_collectors.wait_while(&mut posted, |posted| {
            posted.work_of(self.context).is_some_and(|work| work.is_backed_up())
        });
        for time in results.iter().map(|result| result.run.stats.elapsed()) {
            posted.pace = Some(posted.pace.map_or(time, |pace| (pace * 3 + time) / 4));
        }
        let Some(work) = posted.work_of(self.context).filter(|_| !over.is_cancelled()) else {
            return;
        };
        work.unlogged_bytes += lines.iter().map(|line| line.text.len() + OVERHEAD).sum::<usize>()
            + results.len() * OVERHEAD;
        results.into_iter().for_each(|result| work.finish(*number, result));
        work.lines.extend(lines);
        drop(posted);
        desk.board.for_driver.notify_one();
        wake.notify_one();
    }
}
