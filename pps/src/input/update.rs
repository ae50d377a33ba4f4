//! Moves the operators from one job's inputs to the next's.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tusk_pfs::{
    Error, Pfs, Result, Root, Values,
    blobs::Writer,
    map::{self, Editor, Map},
    sorter::Sorter,
    tree::Tree,
};

use super::{Combinator, Inputs, Node, product::Factor};
use crate::datum::{DatumId, Entries, Entry};

/// What an operator and those below it keep between jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Operators {
    /// The operator's datums: by path for a leaf, and otherwise by ID.
    pub(super) datums: Map,
    /// A leaf's input tree, or a join's or group's entries by key.
    pub(super) index: Map,
    pub(super) arms: Vec<Operators>,
}

impl Operators {
    /// The files of each leaf.
    pub fn trees(&self) -> Vec<Tree> {
        if self.arms.is_empty() {
            vec![self.index]
        } else {
            self.arms.iter().flat_map(Self::trees).collect()
        }
    }

    /// The next job compares a leaf's input with its own, even if that commit is gone.
    pub fn roots(&self) -> Vec<Root> {
        let index = if self.arms.is_empty() {
            Root::names(self.index)
        } else {
            Root::Map(self.index, Values::Nothing)
        };
        [Root::Map(self.datums, Values::Nothing), index]
            .into_iter()
            .chain(self.arms.iter().flat_map(Self::roots))
            .collect()
    }
}

pub struct Updater<'a> {
    pub pfs: &'a Pfs,
    pub writer: &'a Writer,
    pub inputs: &'a Inputs,
    /// The files of each leaf.
    pub trees: &'a [Tree],
    pub max_datums: u64,
    /// Called for each datum of a combinator. An error ends the update.
    pub go_on: &'a dyn Fn() -> Result<()>,
}

/// An arm's datums before and after.
pub(super) type Arm = [Map; 2];

/// Datums to add to and remove from a combinator. The last word on each counts.
pub(super) struct Edits<'a> {
    updater: &'a Updater<'a>,
    sorter: Sorter,
}

impl Edits<'_> {
    pub fn add(&mut self, entries: &[Entry]) -> Result<()> {
        (self.updater.go_on)()?;
        self.sorter.push(&self.updater.inputs.row_key(entries), entries)
    }

    pub fn remove(&mut self, entries: &[Entry]) -> Result<()> {
        (self.updater.go_on)()?;
        self.sorter.push(&self.updater.inputs.row_key(entries), &())
    }
}

impl Updater<'_> {
    pub fn update(&self, old: &Operators) -> Result<Operators> {
        let new = self.node(&self.inputs.root, old)?;
        self.check_count("input", new.datums.count.into()).map(|()| new)
    }

    /// Calls `visit` for each datum ID whose entries differ, with the new ones if it has any.
    pub fn changed_datums(
        &self,
        old: &Operators,
        new: &Operators,
        mut visit: impl FnMut(DatumId, Option<Entries>) -> Result<()>,
    ) -> Result<()> {
        let can_share_ids = self.inputs.can_share_ids();
        for change in map::diff(self.writer, old.datums, new.datums, b"") {
            let change = change?;
            let entries: Entries = change
                .new
                .as_ref()
                .or(change.old.as_ref())
                .expect("a change has a side")
                .decode()?;
            (self.go_on)()?;
            let id = self.inputs.datum_id(&entries);
            if !can_share_ids {
                visit(id, change.new.map(|_| entries))?;
                continue;
            }
            let old_datums = self.inputs.list_datums_with_base_id(self.writer, old.datums, id)?;
            let new_datums = self.inputs.list_datums_with_base_id(self.writer, new.datums, id)?;
            for removed_id in old_datums.keys().filter(|id| !new_datums.contains_key(id)) {
                visit(*removed_id, None)?;
            }
            for (id, entries) in new_datums {
                visit(id, Some(entries))?;
            }
        }
        Ok(())
    }

    fn node(&self, node: &Node, old: &Operators) -> Result<Operators> {
        let (combinator, nodes) = match node {
            Node::Leaf(leaf) => return self.leaf(*leaf, old),
            Node::Combined(combinator, nodes) => (combinator, nodes),
        };
        let unused = Operators::default();
        let old_arms = || old.arms.iter().chain(std::iter::repeat(&unused));
        let new_arms: Vec<_> =
            nodes.iter().zip(old_arms()).map(|(node, old)| self.node(node, old)).try_collect()?;
        let arms =
            old_arms().zip(&new_arms).map(|(old, new)| [old.datums, new.datums]).collect_vec();

        let mut edits = Edits { updater: self, sorter: self.pfs.sorter() };
        let index = match combinator {
            Combinator::Union => self.union(&arms, &mut edits).map(|()| old.index),
            Combinator::Cross => self.cross(&arms, &mut edits).map(|()| old.index),
            Combinator::Join => self.join(&arms, old, &mut edits),
            Combinator::Group => self.group(&arms, old.index, &mut edits),
        }?;
        let datums = map::apply(self.writer, old.datums, edits.sorter)?;
        Ok(Operators { datums, index, arms: new_arms })
    }

    fn leaf(&self, leaf: u16, old: &Operators) -> Result<Operators> {
        let tree = self.trees[usize::from(leaf)];
        let mut matches = Editor::new(self.writer, old.datums)?;
        for change in
            self.inputs.leaves[usize::from(leaf)].glob.changes(self.writer, old.index, tree)?
        {
            let change = change?;
            matches.take(change.path.as_bytes())?;
            if let Some(item) = change.new {
                matches.fill(&vec![Entry { leaf, path: change.path, item }], 0)?;
            }
        }
        Ok(Operators { datums: matches.finish()?, index: tree, arms: Vec::new() })
    }

    /// Calls `visit` with the arm's number, each datum that it lost or gained, and which of the two.
    /// A datum that changed is lost and then gained.
    pub(super) fn arm_changes(
        &self,
        arms: &[Arm],
        mut visit: impl FnMut(u16, Entries, bool) -> Result<()>,
    ) -> Result<()> {
        for (number, &[old, new]) in (0..).zip(arms) {
            for change in map::diff(self.writer, old, new, b"") {
                let change = change?;
                for (row, gained) in [(change.old, false), (change.new, true)] {
                    row.map_or(Ok(()), |row| visit(number, row.decode()?, gained))?;
                }
            }
        }
        Ok(())
    }

    fn union(&self, arms: &[Arm], edits: &mut Edits) -> Result<()> {
        self.arm_changes(
            arms,
            |_, entries, gained| if gained { edits.add(&entries) } else { edits.remove(&entries) },
        )
    }

    fn cross(&self, arms: &[Arm], edits: &mut Edits) -> Result<()> {
        self.check_count(
            "cross",
            arms.iter().fold(1, |count, [_, new]| count.saturating_mul(new.count.into())),
        )?;
        let factors = arms.iter().map(|&maps| Factor { maps, prefix: Vec::new() }).collect_vec();
        self.product_changes(&factors, edits)
    }

    pub(super) fn check_count(&self, combinator: &str, count: u128) -> Result<()> {
        if count <= self.max_datums.into() {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the {combinator} has {count} datums, which is over the limit of {}; \
             use coarser globs, or raise --max-datums",
            self.max_datums
        )))
    }
}
