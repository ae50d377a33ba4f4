//! What a result depends on besides its inputs and its code.
//!
//! An [`Environment`] is a set of named hashes, whatever they come from. [`host`] builds one from
//! the programs and libraries of the server's machine. A container or pod has none, since its
//! image ID is part of the code digest. [`EnvironmentRecord`] is what a pipeline stores about it,
//! and [`EnvironmentMonitor`] keeps a job within one.

mod host;
mod monitor;
mod record;
mod written_files;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tusk_format::Hash;
use tusk_pfs::{RepoKey, blobs::Source};

pub use self::{host::HostInspector, monitor::EnvironmentMonitor, record::EnvironmentRecord};
use crate::{Error, Pipelines, Pps, Result, Version, pipeline, runner::Place};

/// The components of an environment, by a name for users such as `Python package numpy`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    components: BTreeMap<String, Component>,
    /// The absolute paths that the command's shell syntax writes. They are no part of the fingerprint.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    output_paths: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Component {
    hash: Hash,
    /// Set for a file that is not a program, and so may turn out to be written by the code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data_file: Option<DataFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct DataFile {
    path: String,
}

/// The environment that a job ran in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobEnvironment {
    pub fingerprint: Hash,
    /// The digest that the job's own runs have.
    pub result_digest: Hash,
    /// What differs from the environment of the job before, or empty.
    pub changes: String,
}

impl Environment {
    pub fn compute_fingerprint(&self) -> Hash {
        let hashes = self.components.iter().map(|(name, component)| (name, component.hash));
        Hash::of_value(&hashes.collect_vec())
    }

    fn get_hash(&self, name: &str) -> Option<Hash> {
        self.components.get(name).map(|component| component.hash)
    }

    /// Returns the path of the component `name`, if it is a data file here or in `other`.
    fn get_data_path<'a>(&'a self, other: &'a Self, name: &str) -> Option<&'a str> {
        let component = self.components.get(name).or(other.components.get(name))?;
        Some(&component.data_file.as_ref()?.path)
    }

    fn list_data_paths(&self) -> impl Iterator<Item = &String> {
        self.components.values().filter_map(|component| Some(&component.data_file.as_ref()?.path))
    }

    /// Returns the names of the components that were added, removed or changed in `other`.
    fn list_differences(&self, other: &Self) -> Vec<String> {
        let names = self.components.keys().merge(other.components.keys()).dedup();
        names.filter(|name| self.get_hash(name) != other.get_hash(name)).cloned().collect()
    }
}

/// Joins the first few component names into one line.
pub fn format_changes(names: &[String]) -> String {
    const MAX_LISTED: usize = 5;
    let listed = names.iter().take(MAX_LISTED).join(", ");
    match names.len().saturating_sub(MAX_LISTED) {
        0 => listed,
        omitted_count => format!("{listed} and {omitted_count} more"),
    }
}

impl Pps {
    /// Returns the environment that `version` would run in now, or `None` if it has none apart from
    /// its image. `source` holds the version's code.
    pub(crate) fn inspect_environment(
        &self,
        pipeline: &RepoKey,
        version: &Version,
        record: &mut EnvironmentRecord,
        source: &dyn Source,
    ) -> Result<Option<Environment>> {
        record.release_edited_files(version, &self.host_inspector.written_files);
        self.reinspect_environment(pipeline, version, record, source)
    }

    /// The same during a job, when a change of one of the record's written files is the code's doing.
    fn reinspect_environment(
        &self,
        pipeline: &RepoKey,
        version: &Version,
        record: &EnvironmentRecord,
        source: &dyn Source,
    ) -> Result<Option<Environment>> {
        // A version that no admin made never runs on the host, and must learn nothing of its files.
        let runs_on_host = self.runner.place(&version.spec) == Place::Host && version.is_by_admin;
        if !runs_on_host || version.spec.is_resident() {
            return Ok(None);
        }
        let ignored_names = record.written_files.keys().cloned().collect();
        let mut environment =
            self.host_inspector.inspect(pipeline, version, &ignored_names, source)?;
        for (name, file) in &record.written_files {
            if let Some(component) = &file.frozen_component {
                environment.components.insert(name.clone(), component.clone());
            }
        }
        Ok(Some(environment))
    }

    /// Returns the components that have changed since the last job of `pipeline` was planned.
    pub(crate) fn list_environment_changes(&self, pipeline: &RepoKey) -> Result<Vec<String>> {
        let Some((version, mut record)) = self.load_version_and_record(pipeline)? else {
            return Ok(Vec::new());
        };
        if !record.has_environment() {
            return Ok(Vec::new());
        }
        let observed =
            self.inspect_environment(pipeline, &version, &mut record, &*self.pfs.blobs)?;
        Ok(record.list_changes(&version, observed.as_ref()))
    }

    /// If `pipeline` has results from before environments were recorded, takes the current
    /// environment to be the one that made them.
    pub(crate) fn adopt_environment(&self, pipeline: &RepoKey) -> Result<()> {
        let Some((version, mut record)) = self.load_version_and_record(pipeline)? else {
            return Ok(());
        };
        if record.has_environment()
            || self.pfs.read(|view| pipeline::state(view, pipeline))?.job.is_none()
        {
            return Ok(());
        }
        let observed =
            self.inspect_environment(pipeline, &version, &mut record, &*self.pfs.blobs)?;
        let Some(environment) = observed else { return Ok(()) };

        record.adopt(&version, environment);
        self.pfs.transact(|txn| {
            // The pipeline may have been deleted meanwhile, and its name may be another's.
            let stored = txn.version(pipeline, version.number);
            if stored.is_ok_and(|stored| stored.spec_commit == version.spec_commit) {
                record.save(txn, pipeline);
            }
            Ok(())
        })
    }

    fn load_version_and_record(
        &self,
        pipeline: &RepoKey,
    ) -> Result<Option<(Version, EnvironmentRecord)>> {
        self.pfs.read(|view| {
            let Some(found) = view.find_pipeline(pipeline)? else { return Ok(None) };
            let version = view.version(pipeline, found.version)?;
            Ok::<_, Error>(Some((version, EnvironmentRecord::load(view, pipeline)?)))
        })
    }
}
