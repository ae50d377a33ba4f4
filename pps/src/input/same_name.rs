//! Inputs that have the same name, which the operands of a `union` may have.
//!
//! A datum ID covers names, repos, branches and paths, but no project, as in Pachyderm. Two
//! projects' repos of the same name can therefore give different datums with one such *base ID*.
//! The first of them in the order of project names keeps it, and each other gets an ID that also
//! covers its projects. A datum that shares its base ID with no other always has Pachyderm's ID.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use tusk_format::Hash;
use tusk_pfs::{
    Error, Result,
    blobs::Source,
    map::{self, Map},
};

use super::Inputs;
use crate::datum::{DatumId, Entries, Entry};

impl Inputs {
    /// Returns whether two leaves can give datums with the same base ID.
    pub(super) fn can_share_ids(&self) -> bool {
        let mut identities =
            self.leaves.iter().map(|leaf| (&leaf.name, &leaf.branch.repo.name, &leaf.branch.name));
        !identities.all_unique()
    }

    /// Returns whether leaves named `name` read repos of more than one project.
    pub(super) fn spans_projects(&self, name: &str) -> bool {
        let leaves = self.leaves.iter().filter(|leaf| leaf.name == name);
        !leaves.map(|leaf| &leaf.branch.repo.project).all_equal()
    }

    /// Returns the datums of the operator map `datums` that have `base_id`, each under its own ID.
    /// Rows that read the same projects count as one datum.
    pub(super) fn list_datums_with_base_id(
        &self,
        source: &dyn Source,
        datums: Map,
        base_id: DatumId,
    ) -> Result<BTreeMap<DatumId, Entries>> {
        let mut by_projects = BTreeMap::new();
        for row in map::scan(source, datums, &base_id.0) {
            let entries: Entries = row?.decode()?;
            let projects =
                entries.iter().map(|entry| &self.leaf(entry).branch.repo.project).collect_vec();
            by_projects.entry(projects).or_insert(entries);
        }

        let mut by_id = BTreeMap::new();
        for (projects, entries) in by_projects {
            let id = if by_id.is_empty() { base_id } else { Hash::of_value(&(base_id, projects)) };
            by_id.insert(id, entries);
        }
        Ok(by_id)
    }

    /// Refuses a datum in which the files of one input would hide those of another with the same
    /// name. Only a `group` over a `union` can give such a datum.
    pub fn check_no_overlap(&self, entries: &[Entry]) -> Result<()> {
        if entries.len() < 2 || self.leaves.iter().map(|leaf| &leaf.name).all_unique() {
            return Ok(());
        }
        let by_path: HashMap<_, Vec<&Entry>> = entries
            .iter()
            .into_group_map_by(|entry| (&self.leaf(entry).name, entry.path.trim_end_matches('/')));

        for entry in entries {
            let leaf = self.leaf(entry);
            let path = entry.path.trim_end_matches('/');
            let ancestors = path.match_indices('/').map(|(index, _)| &path[..index]);
            for outer_path in ancestors.chain([path]) {
                let Some(outer_entries) = by_path.get(&(&leaf.name, outer_path)) else { continue };
                // A worker gets the first entry at a path, and nothing that lies below it.
                let outer = outer_entries[0];
                let is_included = outer_entries.iter().any(|other| {
                    self.leaf(other).branch == leaf.branch && other.item == outer.item
                });
                if !is_included {
                    return Err(Error::Refused(format!(
                        "{}:{} and {}:{} are in one datum, and overlap in $PFS/{}; \
                         give one of these inputs another `name`",
                        self.leaf(outer).branch,
                        outer.path,
                        leaf.branch,
                        entry.path,
                        leaf.name
                    )));
                }
            }
        }
        Ok(())
    }
}
