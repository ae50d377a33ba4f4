//! Keeps as many workers of one pipeline version as its backlog calls for.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;
use parking_lot::MutexGuard;
use rand::seq::IndexedRandom;
use tusk_pfs::{CommitKey, RepoKey};

use super::{
    Board, News,
    board::Posted,
    demand::Demand,
    desk::OpenDesk,
    roster::{Member, Roster},
};
use crate::{
    Error, Pps, Result, Version,
    runner::{Charter, Ending, Fleet, Place},
};

/// On the server's machine a job fails after this many. A cluster may mend itself, so there it waits.
const MAX_FALSE_STARTS: u32 = 3;
const MAX_START_DELAY: Duration = Duration::from_secs(60);
/// While a job drains, the workers that it has no more datums for stay this long at most.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);
/// A cluster does not tell who waits for a gang's GPUs, so a gang with nothing to do never stays long.
const GANG_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PATIENCE: Duration = Duration::from_secs(3);
/// Nothing tells of a file lock that another server takes or drops.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Default)]
pub struct Backlog {
    pub tasks: u64,
    /// When the running job began to hand them out.
    pub since: Option<Instant>,
}

/// Dropping it stops the workers.
pub struct Crew {
    pps: Arc<Pps>,
    pub board: Arc<Board>,
    pub post: CommitKey,
    pub version: Version,
    place: Place,
    fleet: Box<dyn Fleet>,
    demand: Demand,
    /// After a false start, no worker is started before this.
    start_after: Instant,
    /// When a gang that is not whole gives up its workers, and how long the next may wait.
    stalled: Option<Instant>,
    patience: Duration,
    _desk: OpenDesk,
}

impl Crew {
    /// `post` is the job that a service's crew is for, and otherwise the version's spec commit.
    pub fn new(
        pps: Arc<Pps>,
        board: Arc<Board>,
        post: CommitKey,
        version: Version,
    ) -> Result<Self> {
        if !version.is_by_admin && pps.runner.place(&version.spec) == Place::Host {
            return Err(Error::refused("this server would run it on the host, which only a clusterAdmin may ask for; have one apply it".into()));
        }
        let desk = OpenDesk::new(&pps, &board, &post, &version)?;
        let charter = Charter { post: &post, version: &version, token: &desk.token };
        let fleet = pps.runner.fleet(charter, News(board.clone()));
        let mut fleet =
            fleet.map_err(|why| Error::refused(format!("a worker cannot start: {why}")))?;
        let (adopted, mut demand) = (fleet.adopt(), Demand::default());
        demand.set(adopted.len() as u64, Instant::now());
        adopted.into_iter().for_each(|worker| board.lock().roster.adopt(worker));
        let place = pps.runner.place(&version.spec);
        Ok(Self {
            pps,
            board,
            post,
            version,
            place,
            fleet,
            demand,
            start_after: Instant::now(),
            stalled: None,
            patience: FIRST_PATIENCE,
            _desk: desk,
        })
    }

    /// The fewest and the most workers to have, and when that may change by itself.
    fn bounds(&mut self, backlog: Backlog, now: Instant) -> (u64, u64, Option<Instant>) {
        let limit = self.version.workers();
        let need = backlog.tasks.saturating_mul(self.version.workers_per_datum()).min(limit);
        if self.fleet.should_yield() {
            self.demand = Demand::default();
            return (need, need, None);
        }
        let is_cluster_gang = self.place == Place::Cluster && self.version.spec.gang > 0;
        let Some(idle_timeout) =
            self.version.idle_timeout().or(is_cluster_gang.then_some(GANG_IDLE_TIMEOUT))
        else {
            // A pod takes seconds to start, and a local worker is not worth keeping for nothing.
            return (if self.place == Place::Cluster { limit } else { need }, limit, None);
        };
        self.demand.set(need, now);
        // Short jobs leave the crew alone, or each would undo the scaling for the next.
        let drains_from = backlog.since.map(|since| since + DRAIN_PATIENCE);
        let is_draining = drains_from.is_some_and(|from| from <= now);
        let window = if is_draining { idle_timeout.min(DRAIN_PATIENCE) } else { idle_timeout };
        let (peak, until) = self.demand.peak(window, now);
        (need, peak, until.into_iter().chain(drains_from.filter(|_| !is_draining)).min())
    }

    /// Replaces lost workers, and starts or stops others. Returns when to call it again at the latest.
    pub fn staff(&mut self, backlog: Backlog) -> Result<Option<Instant>> {
        let (now, board) = (Instant::now(), self.board.clone());
        let (fewest, most, changes) = self.bounds(backlog, now);
        let mut posted = board.lock();
        let mut leaving = self.strike_dead(&mut posted, now);
        leaving.extend(strike_surplus(&mut posted, most).into_iter().map(|name| (name, false)));

        leaving
            .extend(self.break_stalemate(&mut posted, now).into_iter().map(|name| (name, false)));
        let roster = &mut posted.roster;
        let gives_up = self.place != Place::Cluster
            && roster.false_starts >= MAX_FALSE_STARTS
            && roster.sessions.is_empty();
        let failure = roster.trouble().filter(|_| gives_up && backlog.tasks > 0);
        let missing = fewest.saturating_sub(roster.members.len() as u64);
        let wanted = if failure.is_some() || now < self.start_after { 0 } else { missing };
        let hires = self.fleet.reserve(wanted, roster.members.len() as u64);
        roster.obstacle = (hires < wanted).then(|| self.fleet.shortage());
        let hired = (0..hires).map(|_| self.enrol(roster)).collect_vec();
        if failure.is_some() {
            (roster.false_starts, self.start_after) = (0, now);
        }
        roster.since = roster.since.or(Some(now)).filter(|_| !roster.members.is_empty());
        let due = roster.members.values().filter_map(|member| member.due);
        let next = due
            .chain(changes)
            .chain((wanted < missing).then_some(self.start_after))
            .chain(self.stalled.map(|_| now + LOOK_INTERVAL))
            .chain(
                (self.fleet.is_shared()
                    && (hires < wanted || !roster.members.is_empty() || hires > 0))
                    .then_some(now + LOOK_INTERVAL),
            )
            .min();
        posted.tally.workers_started += hires;
        drop(posted);

        leaving.iter().for_each(|(name, is_lost)| self.fleet.stop(name, *is_lost));
        hired.iter().for_each(|name| self.fleet.start(name));
        self.pps.announce_status();
        failure.map_or(Ok(next), |why| Err(Error::refused(why)))
    }

    /// Between two jobs, lets those go first who wait for what the workers hold.
    pub fn give_way(&mut self) -> Result<()> {
        if self.fleet.should_yield() {
            self.staff(Backlog::default())?;
            self.start_after = Instant::now() + 3 * LOOK_INTERVAL;
        }
        Ok(())
    }

    /// Part of a gang can do nothing, and may have what another needs to be whole. So it lets go: on
    /// one machine at once, and in a cluster ever more slowly, since a node may be on its way.
    fn break_stalemate(&mut self, posted: &mut Posted, now: Instant) -> Vec<String> {
        let (roster, size) = (&posted.roster, self.version.workers_per_datum() as usize);
        let is_short = match self.place {
            Place::Cluster => {
                roster.sessions.len() < size
                    && roster.members.values().any(|member| member.obstacle.is_some())
            }
            _ => roster.members.len() < size && roster.obstacle.is_some(),
        };
        if roster.sessions.len() >= size {
            self.patience = FIRST_PATIENCE;
        }
        self.stalled = (is_short && !roster.sessions.is_empty()).then(|| {
            self.stalled.unwrap_or(now + self.patience.mul_f64(rand::random_range(1.0..2.0)))
        });
        if self.stalled.take_if(|until| self.place != Place::Cluster || *until <= now).is_none() {
            return Vec::new();
        }
        if self.place == Place::Cluster {
            (self.start_after, self.patience) =
                (now + FIRST_PATIENCE, (self.patience * 2).min(MAX_START_DELAY));
        }
        let names = roster.sessions.values().map(|session| session.name.clone()).collect_vec();
        names.iter().for_each(|name| strike(posted, name));
        names
    }

    /// A name that Kubernetes takes as a pod's, and that no other worker has had.
    fn enrol(&self, roster: &mut Roster) -> String {
        const MAX_STEM: usize = 54;
        let RepoKey { project, name, .. } = &self.post.repo;
        let stem =
            format!("{project}-{name}-v{}", self.version.number).to_lowercase().replace('_', "-");
        let suffix = b"bcdfghjklmnpqrstvwxz2456789"
            .choose_iter(&mut rand::rng())
            .into_iter()
            .flatten()
            .take(8)
            .map(|&letter| char::from(letter))
            .join("");
        let name = format!("{}-{suffix}", &stem[..stem.len().min(MAX_STEM)]);
        roster
            .members
            .insert(name.clone(), Member { round: roster.false_starts, ..Member::default() });
        name
    }

    /// Takes off the roster the workers that have ended or are overdue, and says which are the latter.
    fn strike_dead(
        &mut self,
        posted: &mut MutexGuard<Posted>,
        now: Instant,
    ) -> Vec<(String, bool)> {
        let is_dead = |_: &String, member: &mut Member| {
            member.ending.is_some() || member.due.is_some_and(|due| due <= now)
        };
        let dead = posted.roster.members.extract_if(is_dead).collect_vec();
        for (worker, member) in &dead {
            let roster = &mut posted.roster;
            let why = match &member.ending {
                Some(Ending::Crashed(why)) => why,
                Some(Ending::Removed) => "it was removed",
                None => "it fell silent",
            };
            if member.ending.is_some()
                && !member.has_connected
                && member.round >= roster.false_starts
            {
                let delay = Duration::from_millis(125) * 4u32.saturating_pow(roster.false_starts);
                roster.false_starts += 1;
                self.start_after = now + delay.min(MAX_START_DELAY);
            }
            roster.last_crash = Some(why.into());
            posted.tally.workers_lost += 1;
            member.session.into_iter().for_each(|session| posted.dismiss(session));
            // A log that nobody reads blocks, which must not hold up the sessions.
            MutexGuard::unlocked(
                posted,
                || tracing::warn!(pipeline = %self.post.repo, worker, reason = why, "worker lost"),
            );
        }
        dead.into_iter().map(|(name, member)| (name, member.ending.is_none())).collect()
    }
}

/// Takes off the roster the workers beyond `most`, but none that holds a task.
fn strike_surplus(posted: &mut Posted, most: u64) -> Vec<String> {
    let surplus = posted.roster.members.len().saturating_sub(most as usize);
    if surplus == 0 {
        return Vec::new();
    }
    // One that is about to connect again may be running a datum too.
    let may_be_busy = |member: &Member| {
        member.due.is_some()
            || member.session.is_some_and(|session| {
                posted.is_busy(session) || posted.roster.resuming.contains(&session)
            })
    };
    let idle = posted.roster.members.iter().filter(|(_, member)| !may_be_busy(member));
    let furthest_from_work =
        idle.sorted_by_key(|(_, member)| (member.session.is_some(), member.obstacle.is_none()));
    let names = furthest_from_work.take(surplus).map(|(name, _)| name.clone()).collect_vec();
    names.iter().for_each(|name| strike(posted, name));
    names
}

fn strike(posted: &mut Posted, name: &str) {
    if let Some(Member { session: Some(session), .. }) = posted.roster.members.remove(name) {
        posted.dismiss(session);
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        let mut posted = self.board.lock();
        let names = posted.roster.members.keys().cloned().collect_vec();
        names.iter().for_each(|name| strike(&mut posted, name));
        posted.roster = Roster::default();
        drop(posted);
        names.iter().for_each(|name| self.fleet.stop(name, false));
        self.pps.announce_status();
    }
}
