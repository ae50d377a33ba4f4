//! Removes what crashes and failed deletes leave in the store, and no row knows of.

use std::{collections::BTreeMap, path::PathBuf};

use itertools::Itertools;
use tusk_format::record::Record;

use crate::{
    Pfs, Result,
    blobs::packs::{PackId, pack_name},
    journal::JOURNAL,
    objects::numbered,
};

impl Pfs {
    /// Returns the bytes. `packs` and `partial` were listed before a record was written, so no other server's packs
    /// are among them. `checkpoint` is the number of the oldest record that is still needed.
    pub(super) fn sweep(
        &self,
        packs: &BTreeMap<PackId, u64>,
        mut partial: Vec<(PackId, PathBuf, u64)>,
        checkpoint: u64,
        is_dry_run: bool,
    ) -> Result<u64> {
        let objects = &self.blobs.objects;
        let orphans = packs.iter().filter(|(pack, _)| self.blobs.pack(**pack).is_none());
        let mut doomed = orphans.map(|(pack, size)| (pack_name(*pack), *size)).collect_vec();

        let old = objects
            .list(JOURNAL, 0)?
            .into_iter()
            .filter(|(number, size)| *number < checkpoint && *size > 0);
        let mut fences = Vec::new();
        for (number, size) in old {
            let list = if self.is_fence(number)? || self.is_fence(number + 1)? {
                &mut fences
            } else {
                &mut doomed
            };
            list.push((numbered(JOURNAL, number), size));
        }

        partial.retain(|(pack, ..)| self.blobs.pack(*pack).is_none_or(|pack| pack.is_recorded()));
        partial.extend(
            objects.list_partial(JOURNAL).into_iter().filter(|(number, ..)| *number < checkpoint),
        );

        let bytes = doomed
            .iter()
            .chain(&fences)
            .map(|(_, size)| size)
            .chain(partial.iter().map(|(.., size)| size))
            .sum();
        if !is_dry_run {
            partial.iter().for_each(|(_, path, _)| _ = std::fs::remove_file(path));
            objects.delete(doomed.into_iter().map(|(name, _)| name).collect())?;
            fences.iter().try_for_each(|(name, _)| objects.put(name, Vec::new()))?;
        }
        Ok(bytes)
    }

    /// One that is empty or unreadable may have been a fence.
    fn is_fence(&self, number: u64) -> Result<bool> {
        let bytes = self.blobs.objects.get(&numbered(JOURNAL, number))?;
        Ok(bytes.is_some_and(|bytes| {
            Record::decode(&bytes).map_or(true, |(record, _)| record.is_fence)
        }))
    }
}
