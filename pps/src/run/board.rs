//! Where a pipeline's driver posts tasks, its sessions post results, and its runner posts news.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use tusk_pfs::{Pfs, journal::Watch};

use super::{
    Session,
    roster::Roster,
    work::{Context, Work},
};
use crate::{Error, JobState, Progress, job::Start};

/// What a pipeline has done since the server started.
#[derive(Clone, Default)]
pub struct Tally {
    pub jobs: HashMap<JobState, u64>,
    pub job_time: Duration,
    pub datums: Progress,
    pub workers_started: u64,
    pub workers_lost: u64,
}

#[derive(Default)]
pub struct Posted {
    /// Of the job that began to run last.
    pub start: Option<Start>,
    pub work: Option<Work>,
    pub roster: Roster,
    /// The sessions that wait for tasks. The others wait for their own workers, and need no waking.
    pub hungry: HashMap<u64, Arc<Session>>,
    /// A recent datum's time.
    pub pace: Option<Duration>,
    /// Something that the driver watches has changed.
    pub poked: bool,
    pub stopping: bool,
    /// What the driver waits for, when that is neither an input nor a worker.
    pub waiting: Option<String>,
    pub tally: Tally,
    /// Of a service's or spout's process.
    pub health: Health,
    /// The board of the process that is serving.
    pub delegate: Option<Arc<Board>>,
    /// Where a service is reached.
    pub address: String,
}

#[derive(Clone, Default, PartialEq)]
pub enum Health {
    #[default]
    Starting,
    /// With the port that it listens on.
    Ready(u16),
    /// Why it has ended. It will be started again.
    Down(String),
}

impl Posted {
    pub fn trouble(&self) -> Option<String> {
        match &self.health {
            Health::Down(why) => Some(format!("its command will be started again after: {why}")),
            _ => self.roster.trouble(),
        }
    }

    /// The work that `context` belongs to, unless that attempt is over.
    pub fn work_of(&mut self, context: &Arc<Context>) -> Option<&mut Work> {
        self.work.as_mut().filter(|work| Arc::ptr_eq(&work.context, context))
    }

    pub fn wake_hungry(&mut self) {
        self.hungry.drain().for_each(|(_, session)| _ = session.wake.notify_one());
    }

    pub fn is_busy(&self, session: u64) -> bool {
        self.work.as_ref().is_some_and(|work| work.held_by(session).next().is_some())
    }

    /// Ends a session, and takes back its tasks. The caller pokes the driver.
    pub fn dismiss(&mut self, number: u64) {
        let Some(session) = self.roster.unseat(number) else { return };
        session.over.cancel();
        session.wake.notify_one();
        self.hungry.remove(&number);
        let was_busy = self.is_busy(number);
        self.work
            .iter_mut()
            .for_each(|work| work.reclaim(number, self.roster.last_crash.as_deref()));
        if was_busy {
            self.wake_hungry();
        }
    }
}

#[derive(Default)]
pub struct Board {
    posted: Mutex<Posted>,
    pub for_driver: Condvar,
    /// Sessions wait here while the log is backed up.
    pub for_collectors: Condvar,
    /// It hears of each change of health.
    parent: Option<Weak<Board>>,
}

impl Board {
    pub fn below(parent: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { parent: Some(Arc::downgrade(parent)), ..Self::default() })
    }

    pub fn set_health(&self, health: Health) {
        self.lock().health = health;
        self.parent.iter().filter_map(Weak::upgrade).for_each(|parent| parent.poke());
    }

    pub fn lock(&self) -> MutexGuard<'_, Posted> {
        self.posted.lock()
    }

    pub fn poke(&self) {
        self.lock().poked = true;
        self.for_driver.notify_one();
    }

    /// Pokes whenever a row at or below the key changes.
    pub fn watch(self: &Arc<Self>, pfs: &Pfs, key: String) -> Watch {
        let board = self.clone();
        pfs.journal.watch(key, move || board.poke())
    }

    pub fn stop(&self) {
        self.lock().stopping = true;
        self.poke();
    }

    /// Waits for a poke, or until `deadline`.
    pub fn wait_for_poke(&self, deadline: Option<Instant>) {
        let mut posted = self.lock();
        match deadline {
            Some(deadline) => {
                _ = self.for_driver.wait_while_until(&mut posted, |posted| !posted.poked, deadline)
            }
            None => self.for_driver.wait_while(&mut posted, |posted| !posted.poked),
        }
        posted.poked = false;
    }

    pub fn dismiss(&self, session: u64) {
        self.lock().dismiss(session);
        self.poke();
    }

    /// Takes the job off the board. A worker that is still busy with it loses its session, and so
    /// stops the code.
    pub fn clear(&self) {
        let mut posted = self.lock();
        let busy: Vec<_> = posted
            .roster
            .sessions
            .keys()
            .copied()
            .filter(|&number| posted.is_busy(number))
            .collect();
        posted.work = None;
        busy.into_iter().for_each(|number| posted.dismiss(number));
        self.for_collectors.notify_all();
    }

    pub fn fail(&self, context: &Arc<Context>, error: Error) {
        if let Some(work) = self.lock().work_of(context) {
            work.failure.get_or_insert(error);
        }
        self.for_driver.notify_one();
    }
}
