//! Copies blobs out of packs that are about to go, or that are damaged.

use std::collections::HashMap;

use itertools::Itertools;
use tusk_format::{
    Hash,
    blob::{self, Encoded},
    pack::{ROW_BYTES, TRAILER_BYTES},
};

use super::census::Census;
use crate::{
    Error, Pfs, Result,
    blobs::{
        Source, Writer,
        packs::{PackId, PackRow, pack_key, pack_name},
        run::Location,
    },
};

/// A record follows once this much is copied, which bounds the extra space that repacking takes.
const STEP_BYTES: u64 = 128 << 20;
const STEP_PACKS: usize = 4096;

pub struct Repacker<'a> {
    pfs: &'a Pfs,
    writer: Writer,
    unrecorded_bytes: u64,
    /// Packs that go with the next record.
    emptied: Vec<PackId>,
    pub retired: Vec<PackId>,
    pub written_bytes: u64,
}

impl<'a> Repacker<'a> {
    pub fn new(pfs: &'a Pfs) -> Self {
        Self {
            pfs,
            writer: pfs.writer(),
            unrecorded_bytes: 0,
            emptied: Vec::new(),
            retired: Vec::new(),
            written_bytes: 0,
        }
    }

    /// Retires packs of which nothing is needed.
    pub fn retire(&mut self, packs: &[PackId]) -> Result<()> {
        packs.chunks(STEP_PACKS).try_for_each(|packs| {
            self.emptied.extend(packs);
            self.record()
        })
    }

    /// Copies out the marked blobs of each pack in turn, and retires it unless one cannot be read.
    pub fn empty(&mut self, census: &Census, packs: &[PackId]) -> Result<()> {
        self.each_pack(census, packs, true)
    }

    /// Copies out all that can still be read of these packs, and leaves them as they are.
    pub fn rescue(&mut self, census: &Census, packs: &[PackId]) -> Result<()> {
        self.each_pack(census, packs, false)
    }

    fn each_pack(&mut self, census: &Census, packs: &[PackId], retires: bool) -> Result<()> {
        if packs.is_empty() {
            return Ok(());
        }
        let (turns, mut sorter): (HashMap<_, _>, _) =
            (packs.iter().zip(0u32..).collect(), self.pfs.sorter());
        census.each_blob(|hash, is_marked, locations| {
            for Location { pack, offset, len } in locations.iter().filter(|_| is_marked || !retires)
            {
                if let Some(turn) = turns.get(pack) {
                    sorter.push(
                        &[turn.to_be_bytes(), offset.to_be_bytes()].concat(),
                        &(hash, pack, offset, len),
                    )?;
                }
            }
            Ok(())
        })?;
        let sorted = sorter.finish()?;
        let mut rows = sorted
            .pairs()
            .map(|pair| {
                let (hash, pack, offset, len) = tusk_format::decode(&pair?.1)?;
                Ok::<_, Error>((hash, Location { pack, offset, len }))
            })
            .peekable();

        for &pack in packs {
            let blobs: Vec<_> = rows
                .peeking_take_while(|row| {
                    row.as_ref().map_or(true, |(_, location)| location.pack == pack)
                })
                .try_collect()?;
            let is_whole = self.copy(&blobs)?;
            self.emptied.extend((is_whole && retires).then_some(pack));
            if self.unrecorded_bytes >= STEP_BYTES || self.emptied.len() >= STEP_PACKS {
                self.record()?;
            }
        }
        self.record()
    }

    /// Returns whether each blob now has a sound copy elsewhere.
    fn copy(&mut self, wanted: &[(Hash, Location)]) -> Result<bool> {
        self.pfs.journal.closed().map_or(Ok(()), Err)?;
        let blobs = &*self.pfs.blobs;
        // A copy is checked before it is left as the only one.
        let is_elsewhere = |hash: &Hash| {
            let is_safe = |other: &Location| {
                blobs.pack(other.pack).is_some_and(|pack| pack.is_reliable())
                    && blobs.read_at(hash, *other).is_ok()
            };
            blobs.locate(hash).iter().any(is_safe) || self.writer.has_unsealed(hash)
        };
        let wanted = wanted.iter().filter(|(hash, _)| !is_elsewhere(hash)).collect_vec();
        let mut is_whole = true;
        for ((hash, _), stored) in
            wanted.iter().zip(blobs.fetch_stored(wanted.iter().map(|(_, location)| *location)))
        {
            let sound = stored
                .filter(|stored| blob::decode(hash, stored).is_ok())
                .and_then(|stored| Encoded::stored(&stored));
            let encoded = match sound.map_or_else(
                || <dyn Source>::read(blobs, hash).map(|bytes| encode(hash, bytes)),
                Ok,
            ) {
                Err(Error::Damaged(_)) => {
                    is_whole = false;
                    continue;
                }
                encoded => encoded?,
            };
            self.unrecorded_bytes += (1 + encoded.bytes.len() + ROW_BYTES) as u64;
            self.writer.add_encoded(*hash, encoded);
        }
        self.writer.check().map(|()| is_whole)
    }

    /// One record names the new packs and retires the old. Only then are those deleted.
    fn record(&mut self) -> Result<()> {
        let (sealed, emptied) = (self.writer.seal_inlining(0)?, std::mem::take(&mut self.emptied));
        let trailers = (sealed.packs.len() * TRAILER_BYTES) as u64;
        self.pfs.transact(|txn| {
            txn.attach(sealed);
            emptied.iter().for_each(|&pack| txn.delete(pack_key(pack)));
            Ok::<_, Error>(())
        })?;
        self.written_bytes += std::mem::take(&mut self.unrecorded_bytes) + trailers;
        self.retired.extend(&emptied);
        self.pfs.blobs.objects.delete(emptied.into_iter().map(pack_name).collect())
    }
}

fn encode(hash: &Hash, bytes: bytes::Bytes) -> Encoded {
    if Hash::of_node(&bytes) == *hash { Encoded::node(bytes) } else { Encoded::chunk(bytes) }
}

impl Pfs {
    /// Makes the packs' rows say whether each is damaged, so that a restart does not forget it.
    pub(super) fn record_damage(&self, packs: impl Iterator<Item = (PackId, bool)>) -> Result<()> {
        self.transact(|txn| {
            for (pack, is_damaged) in packs {
                if txn
                    .get::<PackRow>(&pack_key(pack))?
                    .is_some_and(|row| is_damaged != row.is_damaged)
                {
                    txn.put(pack_key(pack), &PackRow { is_damaged });
                }
            }
            Ok(())
        })
    }

    pub(super) fn damaged_packs(&self) -> Vec<PackId> {
        self.blobs
            .packs()
            .into_iter()
            .filter(|(_, pack)| pack.is_recorded() && pack.is_damaged)
            .map(|(id, _)| id)
            .sorted()
            .collect()
    }
}
