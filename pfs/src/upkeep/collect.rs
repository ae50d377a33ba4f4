//! Frees the space of blobs that nothing leads to.
//!
//! A blob is needed if the rows led to it at a checkpoint taken after the start, or if a read or
//! write has held it since the start. Later rows can name nothing else, because a write has its
//! blobs from such rows, from its own packs, or from packs that it held by relying on them.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant, SystemTime},
};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tusk_format::pack::{ROW_BYTES, TRAILER_BYTES};

use super::{census::Census, mark::Marker, repack::Repacker};
use crate::{
    Error, Pfs, Result, Time,
    blobs::packs::{PACK_ROWS, PACKS, PackId},
    journal::{Basis, JOURNAL},
};

pub(super) const LAST_ROW: &str = "collection";
const SMALL_PACK_BYTES: u64 = 4 << 20;
/// Collections that start by themselves take at most one part in this many of the time.
const REST_FACTOR: u32 = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Copies little for what it frees.
    Routine,
    Thorough,
    /// Says what a thorough one would do.
    DryRun,
}

#[derive(Debug, Default)]
pub struct Collected {
    pub freed_bytes: u64,
    /// The size of the store afterwards.
    pub stored_bytes: u64,
    /// Garbage in packs that running writes rely on.
    pub held_bytes: u64,
    pub copied_bytes: u64,
    pub removed_packs: u64,
    pub damaged_packs: u64,
    pub expired_commits: u64,
}

#[derive(Serialize, Deserialize)]
struct Last {
    ended: Time,
    took: Duration,
}

#[derive(Default)]
struct Usage {
    bytes: u64,
    /// A blob with several copies is kept in one.
    kept_bytes: u64,
    is_needed: bool,
    is_damaged: bool,
}

impl Usage {
    fn garbage(&self) -> u64 {
        self.bytes - self.kept_bytes
    }
}

struct Tally {
    usage: HashMap<PackId, Usage>,
    /// The index's rows, by their pack.
    rows: HashMap<PackId, u64>,
}

fn tally(census: &Census) -> Result<Tally> {
    let recorded = census.packs.iter().filter(|(_, pack)| pack.is_recorded());
    let mut usage: HashMap<_, _> = recorded
        .map(|(id, pack)| (*id, Usage { is_damaged: pack.is_damaged, ..Usage::default() }))
        .collect();
    let mut rows = HashMap::new();
    census.each_blob(|_, is_marked, locations| {
        let keeper = locations
            .iter()
            .filter_map(|location| Some((usage.get(&location.pack)?.is_damaged, location)))
            .min();
        for location in locations {
            *rows.entry(location.pack).or_default() += 1;
            if let Some(usage) = usage.get_mut(&location.pack) {
                let bytes = u64::from(location.len) + ROW_BYTES as u64;
                usage.bytes += bytes;
                usage.is_needed |= is_marked;
                usage.kept_bytes +=
                    if is_marked && keeper.is_some_and(|(_, keeper)| keeper == location) {
                        bytes
                    } else {
                        0
                    };
            }
        }
        Ok(())
    })?;
    Ok(Tally { usage, rows })
}

/// The packs to retire as they are, and those to empty first, cheapest first.
fn choose(
    usage: &HashMap<PackId, Usage>,
    held: &HashSet<PackId>,
    effort: Effort,
) -> (Vec<PackId>, Vec<PackId>) {
    // Beyond packs with this share of garbage, so many bytes are copied to remove what is left.
    let (garbage_percent, mut spare_bytes, few_small) =
        if effort == Effort::Routine { (25, 0, 8) } else { (1, 1u64 << 30, 4) };
    let free = usage
        .iter()
        .filter(|(pack, _)| !held.contains(pack))
        .sorted_by_key(|(pack, usage)| (usage.kept_bytes, **pack));
    let (needed, dead): (Vec<_>, Vec<_>) = free.partition(|(_, usage)| usage.is_needed);
    let merges =
        needed.iter().filter(|(_, usage)| usage.bytes < SMALL_PACK_BYTES).count() >= few_small;
    let mut is_worth_it = |usage: &Usage| {
        usage.is_damaged
            || usage.garbage() * 100 >= usage.bytes * garbage_percent
            || (merges && usage.bytes < SMALL_PACK_BYTES)
            || (usage.garbage() > 0
                && spare_bytes
                    .checked_sub(usage.kept_bytes)
                    .map(|left| spare_bytes = left)
                    .is_some())
    };
    let emptied = needed.into_iter().filter(|(_, usage)| is_worth_it(usage));
    (dead.into_iter().map(|(pack, _)| *pack).collect(), emptied.map(|(pack, _)| *pack).collect())
}

impl Pfs {
    /// Applies the repos' retention rules, and frees space. It frees nothing of a store that has lost
    /// blobs, since those may have led to others.
    pub fn collect(&self, effort: Effort) -> Result<Collected> {
        self.collect_alone(effort, &mut self.upkeep.lock())
    }

    /// When the next routine collection is due.
    pub fn next_collection(&self, interval: Duration) -> Result<SystemTime> {
        let last = self
            .read(|view| view.get(LAST_ROW))?
            .unwrap_or(Last { ended: self.created(), took: Duration::ZERO });
        Ok(SystemTime::from(last.ended) + interval.max(last.took * REST_FACTOR))
    }

    fn collect_alone(&self, effort: Effort, settled_at: &mut Option<u64>) -> Result<Collected> {
        let (started, is_dry_run) = (Instant::now(), effort == Effort::DryRun);
        let (mut report, mut expiring) = (Collected::default(), HashSet::new());
        self.expire(is_dry_run, |commit| {
            report.expired_commits += 1;
            expiring.extend(is_dry_run.then(|| commit.row()));
        })?;
        if effort == Effort::Routine && *settled_at == Some(self.journal.last_record()) {
            return Ok(report);
        }

        let cycle = self.blobs.holds.begin_cycle();
        let listed = self.blobs.objects.list(PACKS, 0)?;
        let partial = self.blobs.objects.list_partial(PACKS);
        self.blobs.settle_doubts(|| self.journal.probe())?;
        let checkpoint = self.journal.checkpoint(Basis::Previous)?;

        let mut marker = Marker::new(self, Census::take(&self.blobs));
        // A commit's own row, its job's and its logs' all have its key after the table's name.
        marker.mark_rows(checkpoint.rows, |key| {
            expiring.is_empty() || !expiring.contains(&key.split('/').skip(1).take(2).join("/"))
        })?;
        if !marker.lost.is_empty() {
            return Err(Error::Damaged("some of it is missing, so nothing is collected; `tusk fsck` names what to upload again or delete".into()));
        }
        marker.mark_held(cycle.roots())?;
        let Tally { usage, rows } = tally(&marker.census)?;
        report.freed_bytes = self.sweep(&listed, partial, checkpoint.number, is_dry_run)?;

        let (mut dead, mut emptied) = Default::default();
        self.blobs.condemn(&cycle, |held| {
            report.held_bytes =
                held.iter().filter_map(|pack| usage.get(pack)).map(Usage::garbage).sum();
            (dead, emptied) = choose(&usage, &held, effort);
            dead.iter().chain(&emptied).copied().filter(|_| !is_dry_run).collect()
        });
        drop(cycle);

        let mut repacker = Repacker::new(self);
        if is_dry_run {
            repacker.written_bytes = emptied.iter().map(|pack| usage[pack].kept_bytes).sum();
            repacker.retired = [dead, emptied].concat();
        } else {
            repacker.retire(&dead)?;
            repacker.empty(&marker.census, &emptied)?;
            self.tidy_index(&rows)?;
        }
        let size = |pack: &PackId| {
            listed.get(pack).copied().unwrap_or(usage[pack].bytes + TRAILER_BYTES as u64)
        };
        report.freed_bytes = (report.freed_bytes + repacker.retired.iter().map(size).sum::<u64>())
            .saturating_sub(repacker.written_bytes);
        (report.copied_bytes, report.removed_packs) =
            (repacker.written_bytes, repacker.retired.len() as u64);

        let damaged = self.damaged_packs();
        report.damaged_packs = damaged.len() as u64;
        self.record_damage(damaged.into_iter().map(|pack| (pack, true)))?;
        if !is_dry_run {
            self.transact(|txn| {
                txn.put(LAST_ROW.into(), &Last { ended: Time::now(), took: started.elapsed() });
                Ok::<_, Error>(())
            })?;
            *settled_at = self
                .journal
                .last_record_if_only(&[LAST_ROW, PACK_ROWS], checkpoint.number)
                .filter(|_| report.held_bytes == 0);
        }
        for folder in [PACKS, JOURNAL] {
            report.stored_bytes += self.blobs.objects.list(folder, 0)?.values().sum::<u64>();
        }
        report.stored_bytes =
            report.stored_bytes.saturating_sub(if is_dry_run { report.freed_bytes } else { 0 });
        Ok(report)
    }

    /// Rewrites the pack index once a quarter of it is about packs that are gone.
    fn tidy_index(&self, rows: &HashMap<PackId, u64>) -> Result<()> {
        let gone: HashSet<_> =
            rows.keys().copied().filter(|pack| self.blobs.pack(*pack).is_none()).collect();
        if gone.iter().map(|pack| rows[pack]).sum::<u64>() * 4 > rows.values().sum() {
            self.blobs.index.compact(&gone)?;
        }
        Ok(())
    }
}
