//! Decides which inputs a persistent process streams, and which it may retain.
//!
//! A streamed input is read for each datum. A retained one, such as a model, may be loaded once, so
//! the process is restarted whenever it differs from the previous datum's.
//!
//! Without `transform.streamed_inputs`, the largest operand of each `cross` is assumed to be
//! streamed. The worker checks that assumption for each datum, so datum counts affect only speed.

use std::collections::BTreeSet;

use itertools::Itertools;
use tusk_format::Hash;
use tusk_pfs::{Pfs, Result, sorter::Sorted};
use tusk_proto::v1::RunDatum;

use super::{Combinator, Inputs, Mode, Node, Operators};
use crate::{datum::Entry, engine::Task};

pub struct StreamedInputs {
    /// Indexes into `Inputs::leaves`.
    leaves: BTreeSet<u16>,
    /// Whether the spec names them.
    is_declared: bool,
}

impl StreamedInputs {
    /// `declared_names` is `transform.streamed_inputs`, and `operators` are those of a planned job.
    pub fn choose(inputs: &Inputs, operators: &Operators, declared_names: &[String]) -> Self {
        if declared_names.is_empty() {
            let leaves = assume_streamed_leaves(inputs, &inputs.root, operators);
            return Self { leaves, is_declared: false };
        }

        let leaves = inputs.leaves.iter().positions(|leaf| declared_names.contains(&leaf.name));
        Self { leaves: leaves.map(|index| index as u16).collect(), is_declared: true }
    }

    pub fn has_retained_input(&self, inputs: &Inputs) -> bool {
        self.leaves.len() < inputs.leaves.len()
    }

    /// Sorts `tasks` so that those with equal retained inputs are adjacent, and otherwise by path.
    pub fn sort_tasks(
        &self,
        pfs: &Pfs,
        tasks: impl Iterator<Item = Result<Task>>,
    ) -> Result<Sorted> {
        let mut sorter = pfs.sorter();
        for task in tasks {
            let task = task?;
            let key = [&self.hash_retained_entries(&task.entries).0[..], &task.key()].concat();
            sorter.push(&key, &task)?;
        }
        sorter.finish()
    }

    /// Returns a hash that is equal for the datums that one process can run.
    fn hash_retained_entries(&self, entries: &[Entry]) -> Hash {
        let retained_entries = entries.iter().filter(|entry| !self.leaves.contains(&entry.leaf));
        Hash::of_value(&retained_entries.collect_vec())
    }

    /// Adds to `command` what the worker needs to decide whether its process can run the datum.
    pub fn describe_datum(&self, inputs: &Inputs, entries: &[Entry], command: &mut RunDatum) {
        command.retained_inputs_hash = self.hash_retained_entries(entries).0.to_vec().into();
        // A datum's only input is what the process was given to work on.
        if self.is_declared || entries.iter().map(|entry| entry.leaf).all_equal() {
            return;
        }

        let streamed_entries = entries.iter().filter(|entry| self.leaves.contains(&entry.leaf));
        for (name, entries) in streamed_entries.into_group_map_by(|entry| &inputs.leaf(entry).name)
        {
            let hash = Hash::of_value(&entries);
            command.monitored_inputs.insert(name.clone(), hash.0.to_vec().into());
        }
    }
}

fn assume_streamed_leaves(inputs: &Inputs, node: &Node, operators: &Operators) -> BTreeSet<u16> {
    let (combinator, operands) = match node {
        Node::Leaf(leaf) => return [*leaf].into(),
        Node::Combined(combinator, nodes) => (*combinator, nodes.iter().zip(&operators.arms)),
    };
    let candidates = operands.map(|(node, operators)| {
        (assume_streamed_leaves(inputs, node, operators), operators.datums.count)
    });
    if combinator != Combinator::Cross || operators.arms.len() == 1 {
        return candidates.flat_map(|(leaves, _)| leaves).collect();
    }

    // The worker cannot tell whether a process uses an `empty_files` input, which has nothing to read.
    let is_observable = |leaf: &u16| inputs.leaves[usize::from(*leaf)].mode != Mode::Empty;
    let largest_operand = candidates
        .filter(|(leaves, datum_count)| *datum_count > 1 && leaves.iter().all(is_observable))
        .max_by_key(|(_, datum_count)| *datum_count);
    largest_operand.map(|(leaves, _)| leaves).unwrap_or_default()
}
