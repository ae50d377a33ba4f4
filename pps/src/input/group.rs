//! `group`: one datum for each key, with all entries that have it.
//!
//! The index's keys are the key's hash, the arm, the arm's datum and the entry's place in it, which
//! is the order that the entries have in the group.

use itertools::Itertools;
use tusk_pfs::{
    Error, Result,
    map::{self, Map},
};

use super::{
    join::bucket,
    update::{Arm, Edits, Updater},
};
use crate::datum::Entries;

/// A datum's entries are held in memory, at about 150 bytes each.
const MAX_GROUP_ENTRIES: u64 = 500_000;

impl Updater<'_> {
    pub(super) fn group(&self, arms: &[Arm], old: Map, edits: &mut Edits) -> Result<Map> {
        let mut sorter = self.pfs.sorter();
        self.arm_changes(arms, |arm, entries, gained| {
            let datum = self.inputs.row_key(&entries);
            (0u32..).zip(&entries).try_for_each(|(place, entry)| {
                let leaf = self.inputs.leaf(entry);
                let bucket = bucket(&leaf.glob.expand(&leaf.group_by, &entry.path)?, arm);
                let key = [&bucket[..], &datum, &place.to_be_bytes()].concat();
                if gained { sorter.push(&key, entry) } else { sorter.push(&key, &()) }
            })
        })?;
        let new = map::apply(self.writer, old, sorter)?;

        for key in self.changed_keys([old, new]) {
            let key = key?;
            let count = map::count(self.writer, new, &key)?;
            if count > MAX_GROUP_ENTRIES {
                return Err(Error::Refused(format!(
                    "a group has {count} entries, which is over the limit of {MAX_GROUP_ENTRIES}; \
                     use a glob that matches their directories"
                )));
            }
            let members = |index| {
                map::scan(self.writer, index, &key)
                    .map(|row| row?.decode())
                    .try_collect::<_, Entries, Error>()
            };
            Some(members(old)?)
                .filter(|entries| !entries.is_empty())
                .map_or(Ok(()), |entries| edits.remove(&entries))?;
            Some(members(new)?)
                .filter(|entries| !entries.is_empty())
                .map_or(Ok(()), |entries| edits.add(&entries))?;
        }
        Ok(new)
    }
}
