//! Posts tasks on a board, and keeps workers at them until each has a result.

use std::{
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Board,
    crew::{Backlog, Crew},
    gang,
    work::{Context, Lease, READY_ENTRIES, Work},
};
use crate::{Result, engine::Task};

/// Results are logged as they arrive, but not more often than this. A job that is quicker writes
/// only its last record.
const LOG_INTERVAL: Duration = Duration::from_millis(250);

/// Why tasks are no longer handed out.
pub enum Stop {
    AllTried,
    TimedOut,
    /// The job was killed, or the server is stopping.
    Interrupted,
}

pub struct Dispatch<'a> {
    pub board: &'a Board,
    pub context: &'a Arc<Context>,
    pub deadline: Option<Instant>,
    /// Asked after each poke, and at the deadline.
    pub halt: &'a dyn Fn() -> Result<Option<Stop>>,
}

impl Dispatch<'_> {
    /// `log` takes results and lines off the board, and makes them durable.
    pub fn run(
        &self,
        crew: &mut Crew,
        mut tasks: impl Iterator<Item = tusk_pfs::Result<Task>>,
        count: u64,
        mut log: impl FnMut() -> Result<()>,
    ) -> Result<Stop> {
        let Self { board, context, deadline, halt } = *self;
        board.lock().work = Some(Work::new(context.clone(), count));
        let (mut log_at, mut is_plan_saved) = (Instant::now() + LOG_INTERVAL, false);
        let (mut must_look, since) = (true, Some(Instant::now()));
        let (mut staffed_for, mut staff_at) = (None, None::<Instant>);
        loop {
            let mut posted = board.lock();
            must_look |= take(&mut posted.poked)
                || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let work = posted.work.as_mut().expect("only the driver clears the board");
            let (unfinished, gang_due, now) = (work.unfinished(), work.gangs.due(), Instant::now());
            let need = Some(unfinished.min(context.version.workers()));
            let has_news = !is_plan_saved || !work.results.is_empty() || !work.lines.is_empty();
            if let Some(error) = work.failure.take() {
                return Err(error);
            } else if gang_due.is_some_and(|due| due <= now) {
                work.settle_gangs(now);
                posted.wake_hungry();
            } else if !work.gangs.doomed.is_empty() {
                take(&mut work.gangs.doomed)
                    .into_iter()
                    .for_each(|session| posted.dismiss(session));
                must_look = true;
            } else if let Some(ranks) = work.gangs.whole.pop() {
                drop(posted);
                let result = gang::unite(context, ranks)?;
                board
                    .lock()
                    .work_of(context)
                    .into_iter()
                    .zip([result])
                    .for_each(|(work, result)| work.results.push(result));
            } else if unfinished == 0 {
                return Ok(Stop::AllTried);
            } else if work.wants_tasks() {
                drop(posted);
                self.post(&mut tasks)?;
            } else if take(&mut must_look) {
                drop(posted);
                if let Some(stop) = halt()? {
                    return Ok(stop);
                }
                staffed_for = None;
            } else if staffed_for != need || staff_at.is_some_and(|at| at <= now) {
                drop(posted);
                (staffed_for, staff_at) = (need, crew.staff(Backlog { tasks: unfinished, since })?);
            } else if work.is_backed_up() || (has_news && now >= log_at) {
                drop(posted);
                log()?;
                (log_at, is_plan_saved) = (Instant::now() + LOG_INTERVAL, true);
            } else {
                match [deadline, staff_at, gang_due, has_news.then_some(log_at)]
                    .into_iter()
                    .flatten()
                    .min()
                {
                    Some(until) => _ = board.for_driver.wait_until(&mut posted, until),
                    None => board.for_driver.wait(&mut posted),
                }
            }
        }
    }

    fn post(&self, tasks: &mut impl Iterator<Item = tusk_pfs::Result<Task>>) -> Result<()> {
        let (mut batch, mut entries, mut is_last) = (Vec::new(), 0, false);
        while entries < READY_ENTRIES && !is_last {
            let task = tasks.next().transpose()?;
            (entries, is_last) =
                (entries + task.as_ref().map_or(0, |task| task.entries.len()), task.is_none());
            batch.extend(task.map(|task| Lease {
                task: task.into(),
                deaths: None,
                is_restarted: false,
                failures: 0,
            }));
        }
        let mut posted = self.board.lock();
        if let Some(work) = posted.work_of(self.context) {
            work.unposted =
                if is_last { 0 } else { work.unposted.saturating_sub(batch.len() as u64) };
            work.ready.extend(batch);
        }
        posted.wake_hungry();
        Ok(())
    }
}
