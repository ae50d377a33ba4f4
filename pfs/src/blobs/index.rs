//! Finds the packs that hold a hash. It lives on the server's disk, and the packs can rebuild it.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
use tusk_format::{Hash, pack::Extent};

use super::{
    packs::PackId,
    run::{Location, Row, Run},
};
use crate::Result;

/// About 80 bytes each in memory.
const MAX_RECENT_ROWS: usize = 128 << 10;

pub struct PackIndex {
    folder: PathBuf,
    state: RwLock<State>,
    flushing: Mutex<()>,
}

#[derive(Default)]
struct State {
    recent: BTreeSet<Row>,
    recent_packs: Vec<PackId>,
    /// Largest first. Each is over twice the size of the next, so there are few.
    runs: Vec<Arc<Run>>,
}

impl PackIndex {
    pub fn open(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let mut state = State::default();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            match Run::open(path.clone()) {
                Ok(run) if path.extension() == Some("run".as_ref()) => state.runs.push(run.into()),
                _ => fs::remove_file(path)?,
            }
        }
        state.runs.sort_by_key(|run| Reverse(run.len()));
        Ok(Self { folder: folder.into(), state: state.into(), flushing: Mutex::default() })
    }

    /// Every known location, in dead packs too.
    pub fn find(&self, hash: &Hash) -> Vec<Location> {
        let state = self.state.read();
        let recent = state.recent.range((*hash, Location::default())..);
        let recent = recent.map_while(|(found, location)| (found == hash).then_some(*location));
        recent
            .chain(state.runs.iter().flat_map(|run| run.find(hash)).map(|(_, location)| location))
            .collect()
    }

    pub fn unknown(&self, packs: impl Iterator<Item = PackId>) -> Vec<PackId> {
        let state = self.state.read();
        let known: HashSet<_> = state
            .runs
            .iter()
            .flat_map(|run| run.packs())
            .chain(state.recent_packs.iter().copied())
            .collect();
        packs.filter(|pack| !known.contains(pack)).collect()
    }

    pub fn add(&self, pack: PackId, table: Vec<(Hash, Extent)>) -> Result<()> {
        let mut state = self.state.write();
        state.recent.extend(
            table
                .into_iter()
                .map(|(hash, Extent { offset, len })| (hash, Location { pack, offset, len })),
        );
        state.recent_packs.push(pack);
        let full = state.recent.len() >= MAX_RECENT_ROWS;
        drop(state);
        if full { self.flush() } else { Ok(()) }
    }

    /// All rows as they are now. It writes nothing, since the disk may be full.
    pub fn freeze(&self) -> Vec<Arc<Run>> {
        let state = self.state.read();
        state
            .runs
            .iter()
            .cloned()
            .chain([Run::in_memory(state.recent.iter().copied()).into()])
            .collect()
    }

    /// Moves the recent rows into a run, merged with all runs that are not much larger.
    pub fn flush(&self) -> Result<()> {
        self.merge(None)
    }

    /// Merges everything into one run, without the rows of these packs.
    pub fn compact(&self, dead: &HashSet<PackId>) -> Result<()> {
        self.merge(Some(dead))
    }

    fn merge(&self, dead: Option<&HashSet<PackId>>) -> Result<()> {
        let _alone = self.flushing.lock();
        let state = self.state.read();
        let recent: Vec<Row> = state.recent.iter().copied().collect();
        let recent_packs = state.recent_packs.clone();
        let mut runs = state.runs.clone();
        drop(state);
        if recent_packs.is_empty() && dead.is_none() {
            return Ok(());
        }

        let mut merged = Vec::new();
        let mut size = recent.len();
        while let Some(run) = runs.pop_if(|run| dead.is_some() || run.len() <= 2 * size) {
            size += run.len();
            merged.push(run);
        }
        let stays = |pack: &PackId| dead.is_none_or(|dead| !dead.contains(pack));
        let rows = merged
            .iter()
            .map(|run| run.rows())
            .kmerge()
            .merge(recent.iter().copied())
            .dedup()
            .filter(|(_, location)| stays(&location.pack));
        let packs = merged
            .iter()
            .flat_map(|run| run.packs())
            .chain(recent_packs.iter().copied())
            .filter(stays);
        runs.push(Run::write(&self.folder, rows, &packs.unique().collect_vec())?.into());

        let mut state = self.state.write();
        state.runs = runs;
        state.recent_packs.drain(..recent_packs.len());
        let State { recent: rows, recent_packs: newer, .. } = &mut *state;
        *rows =
            rows.iter().filter(|(_, location)| newer.contains(&location.pack)).copied().collect();
        drop(state);
        merged.iter().try_for_each(|run| Ok(fs::remove_file(&run.path)?))
    }
}
