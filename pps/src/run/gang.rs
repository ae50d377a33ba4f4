//! Runs each task on several workers at once, all or none.

use std::{
    collections::{BTreeMap, HashSet},
    net::TcpListener,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;
use tusk_pfs::{
    Error, Result,
    tree::{self, Item, Tree, TreeEditor},
};

use super::{
    variables,
    work::{Context, Lease},
};
use crate::{
    datum::Verdict,
    engine::{Finished, Task},
};

/// Below the ports that systems give to outgoing connections, and those of node ports.
const PORTS: Range<u16> = 20_000..30_000;
/// The rank that ends first is often not the one at fault, so the others get this long to say what is wrong.
const LAST_WORDS: Duration = Duration::from_secs(2);

struct Rank {
    session: u64,
    is_told: bool,
    result: Option<Finished>,
}

struct Gang {
    lease: Lease,
    ranks: Vec<Rank>,
    master: (String, u16),
    /// Set once a rank has failed.
    ends: Option<Instant>,
}

#[derive(Default)]
pub struct Gangs {
    /// The sessions that wait for a gang, with their workers' addresses.
    idle: BTreeMap<u64, String>,
    running: Vec<Gang>,
    /// Sessions whose gang has broken up. The driver dismisses them, which stops their code.
    pub doomed: HashSet<u64>,
    /// The results of each gang whose ranks all succeeded. The driver unites them.
    pub whole: Vec<Vec<Finished>>,
}

/// Each try has its own, so that nothing of the one before is in the way.
fn draw_port() -> u16 {
    let drawn = std::iter::repeat_with(|| rand::random_range(PORTS)).take(16);
    drawn
        .find_or_last(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap_or(PORTS.start)
}

impl Gangs {
    /// The places of the gang and of the rank at which the session is at work.
    fn find(&self, session: u64) -> Option<(usize, usize)> {
        let is_at_work = |rank: &Rank| rank.session == session && rank.result.is_none();
        self.running
            .iter()
            .enumerate()
            .find_map(|(at, gang)| Some((at, gang.ranks.iter().position(is_at_work)?)))
    }

    pub fn task_of(&self, session: u64) -> Option<&Arc<Task>> {
        self.find(session).map(|(gang, _)| &self.running[gang].lease.task)
    }

    pub fn lease_of(&mut self, session: u64) -> Option<&mut Lease> {
        self.find(session).map(|(gang, _)| &mut self.running[gang].lease)
    }

    pub fn unfinished(&self) -> u64 {
        (self.running.len() + self.whole.len()) as u64
    }

    /// Returns the session's task once, when it is in a gang. `next` gives the task for a new one.
    pub fn join(
        &mut self,
        session: u64,
        address: &str,
        size: usize,
        next: impl FnOnce() -> Option<Lease>,
    ) -> Option<Arc<Task>> {
        if self.find(session).is_none() && !self.doomed.contains(&session) {
            self.idle.insert(session, address.into());
            let lease = (self.idle.len() >= size).then(next)??;
            let address = self.idle.remove(&session)?;
            let others = std::iter::from_fn(|| Some(self.idle.pop_first()?.0)).take(size - 1);
            let ranks = [session]
                .into_iter()
                .chain(others)
                .map(|session| Rank { session, is_told: false, result: None })
                .collect();
            self.running.push(Gang {
                lease: Lease { is_restarted: false, ..lease },
                ranks,
                master: (address, draw_port()),
                ends: None,
            });
        }
        let (gang, rank) = self.find(session)?;
        let gang = &mut self.running[gang];
        (!std::mem::replace(&mut gang.ranks[rank].is_told, true)).then(|| gang.lease.task.clone())
    }

    pub fn variables(&self, session: u64) -> BTreeMap<String, String> {
        let Some((gang, rank)) = self.find(session) else { return BTreeMap::new() };
        let Gang { ranks, master: (address, port), .. } = &self.running[gang];
        variables::of_rank(rank, ranks.len(), address, *port)
    }

    pub fn finish(&mut self, session: u64, mut result: Finished) {
        let found =
            self.find(session).filter(|(gang, _)| self.running[*gang].lease.task.id == result.id);
        let Some((at, rank)) = found else { return };
        let gang = &mut self.running[at];
        if result.run.verdict != Verdict::Success {
            result.run.reason = format!("rank {rank}: {}", result.run.reason);
            gang.ends.get_or_insert(Instant::now() + LAST_WORDS);
        }
        gang.ranks[rank].result = Some(result);
        if gang.ranks.iter().any(|rank| rank.result.is_none()) {
            return;
        }
        match &mut gang.ends {
            Some(ends) => *ends = Instant::now(),
            None => self.whole.push(
                self.running.remove(at).ranks.into_iter().filter_map(|rank| rank.result).collect(),
            ),
        }
    }

    /// When the next gang that has a failed rank is to be broken up.
    pub fn due(&self) -> Option<Instant> {
        self.running.iter().filter_map(|gang| gang.ends).min()
    }

    /// Breaks up one that is due. Returns its lease, and a failure that has the reasons of all its ranks.
    pub fn take_failed(&mut self, now: Instant) -> Option<(Lease, Finished)> {
        let at = self.running.iter().position(|gang| gang.ends.is_some_and(|ends| ends <= now))?;
        let (lease, results) = self.break_up(at);
        let failures = results.into_iter().filter(|result| result.run.verdict != Verdict::Success);
        let failure = failures.reduce(|mut all, next| {
            all.run.reason += &format!("; {}", next.run.reason);
            if next.run.verdict == Verdict::Failed {
                all.run.verdict = Verdict::Failed;
            }
            all
        })?;
        Some((lease, failure))
    }

    fn break_up(&mut self, at: usize) -> (Lease, Vec<Finished>) {
        let Gang { lease, ranks, .. } = self.running.remove(at);
        let at_work = ranks.iter().filter(|rank| rank.is_told && rank.result.is_none());
        self.doomed.extend(at_work.map(|rank| rank.session));
        (lease, ranks.into_iter().filter_map(|rank| rank.result).collect())
    }

    /// Breaks up the session's gang and returns its lease, unless it has none or that has failed already.
    pub fn leave(&mut self, session: u64) -> Option<Lease> {
        self.idle.remove(&session);
        let (at, rank) = self.find(session)?;
        if let Gang { ends: Some(ends), ranks, .. } = &mut self.running[at] {
            ranks.remove(rank);
            *ends = Instant::now();
            return None;
        }
        let (lease, _) = self.break_up(at);
        self.doomed.remove(&session);
        Some(lease)
    }
}

fn add(context: &Context, union: Tree, output: Tree) -> Result<Tree> {
    let mut refuse = |path| Err(Error::PathCollision(path));
    let mut editor = TreeEditor::new(&context.writer, union)?.on_clash(&mut refuse);
    for file in tree::files(&context.writer, "/", Item::Directory(output)) {
        let (path, file) = file?;
        editor.update(&path, |old| match old {
            Some(old) if old != file => Err(Error::PathCollision(path.clone())),
            _ => Ok(Some(file)),
        })?;
    }
    editor.finish()
}

/// The result of the first rank, with the files of all.
pub fn unite(context: &Context, mut ranks: Vec<Finished>) -> Result<Finished> {
    let mut first = ranks.remove(0);
    match ranks
        .iter()
        .try_fold(first.run.output, |union, rank| add(context, union, rank.run.output))
    {
        Err(Error::PathCollision(path)) => {
            let advice = "let one write it, or put $RANK in the name";
            Ok(context
                .failed(first.id, format!("its ranks wrote different things to {path}; {advice}")))
        }
        union => union.map(|union| {
            first.run.output = union;
            first
        }),
    }
}
