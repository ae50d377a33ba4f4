//! The pack index at one moment, with a byte of marks for each of its rows.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;
use tusk_format::Hash;

use crate::{
    Result,
    blobs::{
        Blobs,
        packs::{Pack, PackId},
        run::{Location, Run},
    },
};

pub struct Census {
    /// Rows of any other pack do not count.
    pub packs: HashMap<PackId, Pack>,
    runs: Vec<(Arc<Run>, Vec<u8>)>,
}

pub enum Marked {
    Newly(Location),
    Before,
    /// No pack holds it.
    Nowhere,
}

impl Census {
    pub fn take(blobs: &Blobs) -> Self {
        // A pack is recorded only after it is indexed, so in this order each recorded one has its rows.
        let packs = blobs.packs();
        let with_marks = |run: Arc<Run>| (run.clone(), vec![0; run.len()]);
        Self { packs, runs: blobs.index.freeze().into_iter().map(with_marks).collect() }
    }

    /// A hash's marks are on the first of its rows.
    pub fn mark(&mut self, hash: &Hash, bit: u8) -> Marked {
        for (run, marks) in &mut self.runs {
            if let Some((row, location)) =
                run.find(hash).find(|(_, location)| self.packs.contains_key(&location.pack))
            {
                let is_new = marks[row] & bit == 0;
                marks[row] |= bit;
                return if is_new { Marked::Newly(location) } else { Marked::Before };
            }
        }
        Marked::Nowhere
    }

    /// Calls `visit` with each hash, whether it is marked, and all of its rows.
    pub fn each_blob(
        &self,
        mut visit: impl FnMut(Hash, bool, &[Location]) -> Result<()>,
    ) -> Result<()> {
        let mut rows =
            self.runs.iter().map(|(run, marks)| run.rows().zip(marks)).kmerge().peekable();
        let mut locations = Vec::new();
        while let Some(&((hash, _), _)) = rows.peek() {
            let mut is_marked = false;
            for ((_, location), marks) in rows.peeking_take_while(|((next, _), _)| *next == hash) {
                is_marked |= *marks != 0;
                locations.push(location);
            }
            locations.dedup();
            visit(hash, is_marked, &locations)?;
            locations.clear();
        }
        Ok(())
    }
}
