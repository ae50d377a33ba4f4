//! The change of a product of sets, from the changes of the sets.

use itertools::Itertools;
use tusk_pfs::{
    Result,
    map::{self, Map, Row},
};

use super::update::{Edits, Updater};
use crate::datum::Entries;

/// One set of a product: the rows with a prefix, in a map before and after.
pub struct Factor {
    pub maps: [Map; 2],
    pub prefix: Vec<u8>,
}

/// Index the two sides of [`Factor::maps`].
pub const OLD: usize = 0;
pub const NEW: usize = 1;

#[derive(Clone, Copy)]
enum Part {
    All,
    Changed,
    Unchanged,
}

impl Updater<'_> {
    /// Removes each old product that has a changed member, and adds each new one that has.
    pub(super) fn product_changes(&self, factors: &[Factor], edits: &mut Edits) -> Result<()> {
        for side in [OLD, NEW] {
            // Sorting the products by their first changed member lists each exactly once.
            for first in 0..factors.len() {
                let parts = (0..factors.len()).map(|at| match at.cmp(&first) {
                    std::cmp::Ordering::Less => Part::Unchanged,
                    std::cmp::Ordering::Equal => Part::Changed,
                    std::cmp::Ordering::Greater => Part::All,
                });
                self.edit_products(&factors.iter().zip(parts).collect_vec(), side, edits)?;
            }
        }
        Ok(())
    }

    /// Removes every old product, or adds every new one.
    pub(super) fn whole_product(
        &self,
        factors: &[Factor],
        side: usize,
        edits: &mut Edits,
    ) -> Result<()> {
        self.edit_products(
            &factors.iter().map(|factor| (factor, Part::All)).collect_vec(),
            side,
            edits,
        )
    }

    fn edit_products(
        &self,
        parts: &[(&Factor, Part)],
        side: usize,
        edits: &mut Edits,
    ) -> Result<()> {
        // An empty part makes the product empty. The changed one is the likeliest to be.
        for &(factor, part) in parts.iter().rev() {
            if self.members(factor, part, side).next().transpose()?.is_none() {
                return Ok(());
            }
        }
        self.each_product(parts, side, &mut Vec::new(), &mut |entries| match side {
            _ if entries.is_empty() => Ok(()),
            OLD => edits.remove(entries),
            _ => edits.add(entries),
        })
    }

    fn each_product(
        &self,
        parts: &[(&Factor, Part)],
        side: usize,
        entries: &mut Entries,
        visit: &mut dyn FnMut(&Entries) -> Result<()>,
    ) -> Result<()> {
        let Some((&(factor, part), rest)) = parts.split_first() else { return visit(entries) };
        let before = entries.len();
        for row in self.members(factor, part, side) {
            entries.extend(row?.decode::<Entries>()?);
            self.each_product(rest, side, entries, visit)?;
            entries.truncate(before);
        }
        Ok(())
    }

    fn members<'s>(
        &'s self,
        factor: &'s Factor,
        part: Part,
        side: usize,
    ) -> Box<dyn Iterator<Item = Result<Row>> + 's> {
        let (own, other) = (factor.maps[side], factor.maps[1 - side]);
        // A join's rows also carry a count, whose change alone changes no datum.
        let is_same =
            |own: &Row, other: Option<Row>| other.is_some_and(|other| other.value == own.value);
        match part {
            Part::Changed => {
                Box::new(map::diff(self.writer, other, own, &factor.prefix).filter_map_ok(
                    move |change| change.new.filter(|own| !is_same(own, change.old)),
                ))
            }
            Part::Unchanged if other.is_empty() => Box::new(std::iter::empty()),
            Part::Unchanged if own != other => {
                Box::new(map::scan(self.writer, own, &factor.prefix).filter_map(move |row| {
                    row.and_then(|row| {
                        Ok(is_same(&row, map::get(self.writer, other, &row.key)?).then_some(row))
                    })
                    .transpose()
                }))
            }
            _ => Box::new(map::scan(self.writer, own, &factor.prefix)),
        }
    }
}
