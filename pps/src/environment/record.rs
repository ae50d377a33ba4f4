//! What a pipeline stores about its environment. The row is written only when it changes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tusk_format::Hash;
use tusk_pfs::{CommitId, RepoKey, Transaction, journal::View};

use super::{
    Component, Environment,
    written_files::{WriteGuard, WrittenFileRegistry},
};
use crate::{Result, Version, engine::State};

/// The operating system does not tell who changed a file. A data file is taken to be written by the
/// code if it changes again after it has interrupted this many executions of a job in a row.
const INTERRUPTIONS_BEFORE_IGNORING: usize = 3;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct EnvironmentRecord {
    /// The environment in which the pipeline's state was last planned.
    environment: Option<Environment>,
    /// The code digest and the salt of the version that planned then.
    code_digest: Hash,
    salt: String,
    /// The fingerprint that stands for results from before environments were recorded.
    adopted_fingerprint: Option<Hash>,
    /// The files that the code was seen to write, by component name.
    pub(super) written_files: BTreeMap<String, WrittenFile>,
    /// The last job that a change of the environment interrupted, and what changed each time.
    interrupted_job: Option<CommitId>,
    interruptions: Vec<Vec<String>>,
    /// How many of `interruptions` had a change in something other than a data file.
    #[serde(default)]
    program_interruption_count: usize,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct WrittenFile {
    pub path: String,
    /// The component that it had before, if any, which stays so that the fingerprint does too.
    pub frozen_component: Option<Component>,
    /// Its generation in the [`WrittenFileRegistry`] when it was found to be written by the code.
    #[serde(default)]
    generation: Hash,
}

fn format_row_key(pipeline: &RepoKey) -> String {
    format!("environment/{}/current", pipeline.row())
}

impl EnvironmentRecord {
    pub fn load(view: &View, pipeline: &RepoKey) -> Result<Self> {
        Ok(view.get(&format_row_key(pipeline))?.unwrap_or_default())
    }

    pub fn save(&self, txn: &mut Transaction, pipeline: &RepoKey) {
        txn.put(format_row_key(pipeline), self);
    }

    pub(super) fn has_environment(&self) -> bool {
        self.environment.is_some()
    }

    /// Makes written files count again that someone else has changed since the last job, or all of
    /// them after `--reprocess`, which gives `version` a new salt. Comes before a job starts.
    pub(super) fn release_edited_files(
        &mut self,
        version: &Version,
        registry: &WrittenFileRegistry,
    ) {
        if self.salt != version.salt {
            self.written_files.clear();
        }
        self.written_files
            .retain(|_, file| registry.refresh_generation(&file.path) == Some(file.generation));
    }

    /// Returns the components in which `observed` differs from the recorded environment.
    ///
    /// Other code names other programs and files. That alone is no change of the environment, or
    /// `update pipeline` could not keep the old code's output.
    pub(super) fn list_changes(
        &self,
        version: &Version,
        observed: Option<&Environment>,
    ) -> Vec<String> {
        let (Some(recorded), Some(observed)) = (&self.environment, observed) else {
            return Vec::new();
        };
        let mut names = recorded.list_differences(observed);
        if self.code_digest != version.digest {
            names.retain(|name| {
                recorded.components.contains_key(name) && observed.components.contains_key(name)
            });
        }
        names
    }

    pub(super) fn adopt(&mut self, version: &Version, environment: Environment) {
        self.adopted_fingerprint.get_or_insert(environment.compute_fingerprint());
        self.replace_environment(version, Some(environment));
    }

    fn replace_environment(&mut self, version: &Version, environment: Option<Environment>) {
        self.environment = environment;
        self.code_digest = version.digest;
        self.salt.clone_from(&version.salt);
    }

    /// Makes `observed` the environment of the next plan of `state`, and returns the components that
    /// have changed. The record and `state` must be stored together.
    pub fn enter_environment(
        &mut self,
        state: &mut State,
        version: &Version,
        observed: Option<Environment>,
    ) -> Vec<String> {
        let changes = self.list_changes(version, observed.as_ref());
        let fingerprint = observed.as_ref().map(Environment::compute_fingerprint);
        state.environment =
            if fingerprint == self.adopted_fingerprint { None } else { fingerprint };
        state.is_environment_changed |= !changes.is_empty();
        if observed.is_some() || self.has_environment() {
            self.replace_environment(version, observed);
        }
        changes
    }

    /// Returns what changed each time that a change of the environment interrupted `job`.
    pub fn get_interruptions(&self, job: CommitId) -> &[Vec<String>] {
        if self.interrupted_job == Some(job) { &self.interruptions } else { &[] }
    }

    /// Returns how often a change of a program or a library has interrupted `job`.
    pub fn get_program_interruption_count(&self, job: CommitId) -> usize {
        if self.interrupted_job == Some(job) { self.program_interruption_count } else { 0 }
    }

    fn has_changed_in_every_execution(&self, job: CommitId, name: &String) -> bool {
        let interruptions = self.get_interruptions(job).iter().rev();
        let consecutive_count = interruptions.take_while(|names| names.contains(name)).count();
        consecutive_count >= INTERRUPTIONS_BEFORE_IGNORING
    }

    /// Compares the recorded environment with one that was `observed` while `job` ran its datums.
    /// Adds the files that the code writes to `guard`, and returns whether anything else has changed.
    pub(super) fn check_during_job(
        &mut self,
        job: CommitId,
        observed: &Environment,
        guard: &mut WriteGuard,
    ) -> bool {
        let Some(recorded) = &self.environment else { return false };
        let mut changes = Vec::new();
        let mut has_program_changed = false;
        for name in recorded.list_differences(observed) {
            let data_path = recorded.get_data_path(observed, &name);
            if let Some(path) = data_path
                && self.has_changed_in_every_execution(job, &name)
            {
                let file = WrittenFile {
                    path: path.into(),
                    frozen_component: recorded.components.get(&name).cloned(),
                    generation: guard.register_path(path),
                };
                self.written_files.insert(name, file);
            } else {
                has_program_changed |= data_path.is_none();
                changes.push(name);
            }
        }
        if changes.is_empty() {
            return false;
        }

        if self.interrupted_job.replace(job) != Some(job) {
            self.interruptions.clear();
            self.program_interruption_count = 0;
        }
        self.interruptions.push(changes);
        self.program_interruption_count += usize::from(has_program_changed);
        true
    }
}
