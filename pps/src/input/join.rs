//! `join`: for each key, the product of the arms' entries with that key.
//!
//! The index's keys are the key's hash, the arm, a bucket, and the entry. Its weights count the
//! arm's datums that hold the entry. The bucket `ALL` has every entry. A key that some arm lacks
//! uses `OUTER` instead, where the entries without `outer_join` are one row with no entry.

use itertools::Itertools;
use tusk_format::Hash;
use tusk_pfs::{
    Result,
    map::{self, Editor, Map},
};

use super::{
    product::{Factor, NEW, OLD},
    update::{Arm, Edits, Operators, Updater},
};
use crate::datum::{Entries, Entry};

const ALL: u8 = 0;
const OUTER: u8 = 1;
const KEY_BYTES: usize = 16;

/// The start of the index keys of one arm's entries with one key.
pub(super) fn bucket(key: &str, arm: u16) -> Vec<u8> {
    [&Hash::of_chunk(key.as_bytes()).0[..KEY_BYTES], &arm.to_be_bytes()].concat()
}

/// The buckets whose product gives a key's datums, and how many datums that is at most.
struct Shape {
    prefixes: Vec<Vec<u8>>,
    count: u128,
}

impl Updater<'_> {
    pub(super) fn join(&self, arms: &[Arm], old: &Operators, edits: &mut Edits) -> Result<Map> {
        let maps = [old.index, self.update_join_index(arms, old.index)?];
        let shapes = |key: &[u8]| {
            Ok::<_, tusk_pfs::Error>([
                self.shape(maps[OLD], key, arms.len())?,
                self.shape(maps[NEW], key, arms.len())?,
            ])
        };

        let (mut lost, mut gained) = (0u128, 0u128);
        for key in self.changed_keys(maps) {
            let [before, after] = shapes(&key?)?;
            (lost, gained) =
                (lost.saturating_add(before.count), gained.saturating_add(after.count));
        }
        self.check_count(
            "join",
            u128::from(old.datums.count).saturating_sub(lost).saturating_add(gained),
        )?;

        let factors = |shape: Shape| {
            shape.prefixes.into_iter().map(|prefix| Factor { maps, prefix }).collect_vec()
        };
        for key in self.changed_keys(maps) {
            let [before, after] = shapes(&key?)?;
            if before.prefixes == after.prefixes {
                self.product_changes(&factors(after), edits)?;
            } else {
                self.whole_product(&factors(before), OLD, edits)?;
                self.whole_product(&factors(after), NEW, edits)?;
            }
        }
        Ok(maps[NEW])
    }

    /// The hashes of the keys whose entries differ between two indexes.
    pub(super) fn changed_keys(
        &self,
        [old, new]: [Map; 2],
    ) -> impl Iterator<Item = Result<Vec<u8>>> {
        map::diff(self.writer, old, new, b"")
            .filter_ok(|change| {
                change.old.as_ref().map(|row| &row.value)
                    != change.new.as_ref().map(|row| &row.value)
            })
            .map_ok(|change| change.key()[..KEY_BYTES].to_vec())
            .dedup_by(|a, b| matches!((a, b), (Ok(a), Ok(b)) if a == b))
    }

    fn has_outer_join(&self) -> bool {
        self.inputs.leaves.iter().any(|leaf| leaf.outer_join)
    }

    fn shape(&self, index: Map, key: &[u8], arms: usize) -> Result<Shape> {
        let present = |bucket: u8| {
            let mut shape = Shape { prefixes: Vec::new(), count: 1 };
            for arm in 0..arms as u16 {
                let prefix = [key, &arm.to_be_bytes(), &[bucket]].concat();
                if let count @ 1.. = map::count(self.writer, index, &prefix)? {
                    shape.prefixes.push(prefix);
                    shape.count = shape.count.saturating_mul(count.into());
                }
            }
            Ok(if shape.prefixes.is_empty() { Shape { count: 0, ..shape } } else { shape })
        };
        match present(ALL)? {
            shape if shape.prefixes.len() == arms => Ok(shape),
            _ if self.has_outer_join() => present(OUTER),
            _ => Ok(Shape { prefixes: Vec::new(), count: 0 }),
        }
    }

    fn update_join_index(&self, arms: &[Arm], index: Map) -> Result<Map> {
        let (mut sorter, has_outer_join) = (self.pfs.sorter(), self.has_outer_join());
        self.arm_changes(arms, |arm, entries, gained| {
            entries.iter().try_for_each(|entry| {
                let leaf = self.inputs.leaf(entry);
                let bucket = bucket(&leaf.glob.expand(&leaf.join_on, &entry.path)?, arm);
                let mut push = |kind: u8, entry: Option<&Entry>| {
                    let name = entry
                        .map(|entry| [&entry.leaf.to_be_bytes(), entry.path.as_bytes()].concat());
                    sorter.push(
                        &[&bucket[..], &[kind], &name.unwrap_or_default()].concat(),
                        &(gained, entry.as_slice()),
                    )
                };
                push(ALL, Some(entry))?;
                if has_outer_join { push(OUTER, leaf.outer_join.then_some(entry)) } else { Ok(()) }
            })
        })?;

        let mut editor = Editor::new(self.writer, index)?;
        let sorted = sorter.finish()?;
        let mut changes = sorted.pairs().peekable();
        while let Some(first) = changes.next().transpose()? {
            let key = first.0.clone();
            let (mut count, mut entries) = match editor.take(&key)? {
                Some(row) => (row.weight as i64, row.decode::<Entries>()?),
                None => (0, Vec::new()),
            };
            let rest =
                changes.peeking_take_while(|next| matches!(next, Ok((next, _)) if *next == key));
            for change in [Ok(first)].into_iter().chain(rest) {
                match tusk_format::decode(&change?.1)? {
                    (true, gained) => (count, entries) = (count + 1, gained),
                    (false, _) => count -= 1,
                }
            }
            if count > 0 {
                editor.fill(&entries, count as u64)?;
            }
        }
        editor.finish()
    }
}
