//! Which packs there are, and what may be done with each.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tusk_format::{Hash, pack};

use super::{Blobs, hold::Cycle};
use crate::{
    Error, Result,
    objects::{numbered, side_by_side},
};

pub const PACKS: &str = "packs";
pub const PACK_ROWS: &str = "pack/";

/// Drawn at random, so that no two packs share a name even across stores.
pub type PackId = u64;

pub fn pack_name(pack: PackId) -> String {
    numbered(PACKS, pack)
}

pub fn pack_key(pack: PackId) -> String {
    format!("{PACK_ROWS}{pack:016x}")
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct PackRow {
    pub is_damaged: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PackState {
    /// Its writer may yet give up and delete it.
    Staged,
    /// The record that names it seemed to fail. The next one that is written settles that.
    Doubtful,
    /// The journal names it.
    Live,
    /// It is live, but a collection is taking it apart, so no write relies on it.
    Condemned,
}

#[derive(Clone, Copy)]
pub struct Pack {
    pub state: PackState,
    /// Writes store its blobs again.
    pub is_damaged: bool,
}

impl Pack {
    pub(super) const STAGED: Self = Self { state: PackState::Staged, is_damaged: false };

    pub fn is_recorded(&self) -> bool {
        matches!(self.state, PackState::Live | PackState::Condemned)
    }

    pub fn is_reliable(&self) -> bool {
        self.state == PackState::Live && !self.is_damaged
    }
}

impl Blobs {
    pub(crate) fn packs(&self) -> HashMap<PackId, Pack> {
        self.packs.read().clone()
    }

    pub(crate) fn pack(&self, pack: PackId) -> Option<Pack> {
        self.packs.read().get(&pack).copied()
    }

    /// Takes in a durable change of a pack's row.
    pub(crate) fn note_row(&self, id: PackId, row: Option<PackRow>) {
        let mut packs = self.packs.write();
        let Some(PackRow { is_damaged }) = row else {
            packs.remove(&id);
            return;
        };
        let pack = packs.entry(id).or_insert(Pack::STAGED);
        *pack = Pack {
            state: if pack.is_recorded() { pack.state } else { PackState::Live },
            is_damaged,
        };
    }

    pub(crate) fn set_damaged(&self, pack: PackId, is_damaged: bool) {
        self.packs.write().entry(pack).and_modify(|pack| pack.is_damaged = is_damaged);
    }

    pub(super) fn doubt(&self, ids: &[PackId]) {
        for id in ids {
            if let Some(pack) = self.packs.write().get_mut(id).filter(|pack| !pack.is_recorded()) {
                pack.state = PackState::Doubtful;
            }
        }
    }

    /// Runs `write_record`, after which a pack that was doubtful and still is will never be live.
    pub(crate) fn settle_doubts(&self, write_record: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = self.packs();
        write_record()?;
        let is_doubtful = |pack: &Pack| pack.state == PackState::Doubtful;
        self.packs
            .write()
            .retain(|id, pack| !(is_doubtful(pack) && before.get(id).is_some_and(is_doubtful)));
        Ok(())
    }

    /// Condemns the packs that `choose` returns, given those that are held. No write can come to rely
    /// on one in between.
    pub(crate) fn condemn(
        &self,
        cycle: &Cycle,
        choose: impl FnOnce(HashSet<PackId>) -> HashSet<PackId>,
    ) {
        let mut packs = self.packs.write();
        let chosen = choose(cycle.packs());
        for (id, pack) in packs.iter_mut().filter(|(_, pack)| pack.is_recorded()) {
            pack.state = if chosen.contains(id) { PackState::Condemned } else { PackState::Live };
        }
    }

    /// Makes exactly these packs live, and indexes those that the server's disk does not know.
    pub(crate) fn set_live(&self, rows: Vec<(PackId, PackRow)>) -> Result<()> {
        self.packs.write().clear();
        rows.iter().for_each(|&(pack, row)| self.note_row(pack, Some(row)));
        let unknown = self.index.unknown(rows.iter().map(|(pack, _)| *pack));
        let index = |&pack: &PackId| match self.read_table(pack) {
            Ok(table) => self.index.add(pack, table),
            // The files in it will fail to read, by name. All others still work.
            Err(Error::Damaged(why)) => {
                tracing::error!("{}: {why}; `tusk fsck` names the files", pack_name(pack));
                self.set_damaged(pack, true);
                Ok(())
            }
            Err(error) => Err(error),
        };
        side_by_side(16, &unknown, index).map(drop)
    }

    fn read_table(&self, pack: PackId) -> Result<Vec<(Hash, pack::Extent)>> {
        let mut end = self.objects.get_end(&pack_name(pack), 64 << 10)?;
        let footer = pack::footer_len(&end)?;
        if footer > end.len() {
            end = self.objects.get_end(&pack_name(pack), footer)?;
        }
        Ok(pack::decode_table(&end)?)
    }
}
