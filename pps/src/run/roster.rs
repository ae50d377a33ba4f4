//! Which workers a pipeline has, and how each of them is doing.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Board, Session};
use crate::runner::{Adopted, Ending};

/// How long a worker whose stream has ended may take to open the next.
const RETURN_PATIENCE: Duration = Duration::from_secs(10);
/// The same after a restart of the server, whose address may take a while to lead to it again.
const ADOPTION_PATIENCE: Duration = Duration::from_secs(30);
/// After a restart no task is leased for this long, or until all workers have said what they run.
const ROLL_CALL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Member {
    pub session: Option<u64>,
    pub has_connected: bool,
    /// When it counts as lost, unless it has connected again.
    pub due: Option<Instant>,
    /// What keeps it from starting.
    pub obstacle: Option<String>,
    pub ending: Option<Ending>,
    /// The roster's `false_starts` when it was started.
    pub round: u32,
}

#[derive(Default)]
pub struct Roster {
    pub members: HashMap<String, Member>,
    pub sessions: HashMap<u64, Arc<Session>>,
    /// How many rounds of workers have died since one last connected.
    pub false_starts: u32,
    pub last_crash: Option<String>,
    /// What keeps any worker from being started.
    pub obstacle: Option<String>,
    /// Adopted workers that have not said yet what they run.
    unheard: HashSet<String>,
    roll_call_end: Option<Instant>,
    /// The sessions that wait to get back the task that their worker runs.
    pub resuming: HashSet<u64>,
    /// Since when it has had members.
    pub since: Option<Instant>,
}

impl Roster {
    pub fn adopt(&mut self, Adopted { name, is_running, obstacle }: Adopted) {
        self.unheard.extend(is_running.then(|| name.clone()));
        let due = is_running.then(|| Instant::now() + ADOPTION_PATIENCE);
        self.members.insert(name, Member { due, obstacle, ..Member::default() });
    }

    pub fn seat(&mut self, session: Arc<Session>) {
        let member = self.members.get_mut(&session.name).expect("the caller found the member");
        *member =
            Member { session: Some(session.number), has_connected: true, ..Member::default() };
        self.unheard.remove(&session.name);
        self.roll_call_end.get_or_insert(Instant::now() + ROLL_CALL);
        self.false_starts = 0;
        self.sessions.insert(session.number, session);
    }

    pub fn unseat(&mut self, number: u64) -> Option<Arc<Session>> {
        let session = self.sessions.remove(&number)?;
        self.resuming.remove(&number);
        if let Some(member) = self.members.get_mut(&session.name) {
            member.session = None;
            member.due.get_or_insert(Instant::now() + RETURN_PATIENCE);
        }
        Some(session)
    }

    /// Until when tasks are held back at most, so that no worker takes one that another is running.
    pub fn hold(&self) -> Option<Instant> {
        let now = Instant::now();
        match self.resuming.len() {
            0 => self.roll_call_end.filter(|end| !self.unheard.is_empty() && *end > now),
            _ => Some(now + ROLL_CALL),
        }
    }

    /// Why some or all of the workers are not there.
    pub fn trouble(&self) -> Option<String> {
        let mut held_up = self.members.values().filter_map(|member| member.obstacle.as_ref());
        let of_members =
            held_up.next().map(|first| match (held_up.count() + 1, self.members.len()) {
                (_, 1) => format!("its worker cannot start: {first}"),
                (count, all) => format!("{count} of its {all} workers cannot start: {first}"),
            });
        let crash = self.last_crash.as_ref().filter(|_| self.false_starts > 0);
        self.obstacle
            .clone()
            .or(of_members)
            .or(crash.map(|why| format!("a worker cannot start: {why}")))
    }
}

/// How a runner tells a pipeline of its workers.
#[derive(Clone)]
pub struct News(pub(super) Arc<Board>);

impl News {
    /// Says what keeps a worker from starting, or that nothing does any more.
    pub fn held_up(&self, name: &str, obstacle: Option<String>) {
        if let Some(member) = self.0.lock().roster.members.get_mut(name) {
            member.obstacle = obstacle.filter(|_| !member.has_connected);
        }
        self.0.poke();
    }

    pub fn ended(&self, name: &str, ending: Ending) {
        if let Some(member) = self.0.lock().roster.members.get_mut(name) {
            member.ending.get_or_insert(ending);
        }
        self.0.poke();
    }
}
