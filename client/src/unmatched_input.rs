//! Finds pipelines whose input has files but yields no datums, which usually means a wrong glob.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use tusk_proto::{
    USER_REPO,
    pfs::{Commit, GlobFileRequest, InspectCommitRequest, ListFileRequest},
    pps::{Input, JobInfo},
};

use crate::{Client, Result};

/// A pipeline's input, and its newest job.
pub struct PipelineRun<'a> {
    pub input: &'a Input,
    pub job: &'a JobInfo,
    /// Whether `job` had yet to end when the run began.
    pub is_new_job: bool,
}

impl Client {
    /// Searches `pipeline` and those upstream of it in `runs`, which is indexed by pipeline name.
    /// Returns a description of the first that ignores a non-empty input entirely.
    pub fn find_unmatched_input(
        &self,
        pipeline: &str,
        runs: &HashMap<&str, PipelineRun>,
    ) -> Result<Option<String>> {
        let mut pending = vec![pipeline];
        let mut visited = HashSet::new();
        while let Some(name) = pending.pop() {
            let Some(run) = runs.get(name) else { continue };
            if !visited.insert(name) {
                continue;
            }
            if let Some(reason) = self.describe_unmatched_input(run)? {
                return Ok(Some(format!("pipeline {name}: {reason}")));
            }
            let inputs = run.input.leaves().into_iter().flat_map(|leaf| &leaf.pfs);
            pending.extend(inputs.map(|input| input.repo.as_str()));
        }
        Ok(None)
    }

    fn describe_unmatched_input(&self, run: &PipelineRun) -> Result<Option<String>> {
        let request = InspectCommitRequest { commit: run.job.output_commit.clone(), wait: 0 };
        let provenance = self.call(self.pfs().inspect_commit(request))?.direct_provenance;
        let inputs = run.input.leaves().into_iter().flat_map(|leaf| &leaf.pfs).collect_vec();

        let mut has_empty_input = false;
        for repo_name in inputs.iter().map(|input| &input.repo).unique() {
            let repo_inputs = inputs.iter().filter(|input| input.repo == *repo_name);
            let globs = repo_inputs.map(|input| input.glob.as_str()).collect_vec();
            let is_of_repo = |commit: &&Commit| {
                let repo = commit.repo.as_ref();
                repo.is_some_and(|repo| repo.name == *repo_name && repo.kind() == USER_REPO)
            };

            let (mut has_files, mut has_match) = (false, false);
            for commit in provenance.iter().filter(is_of_repo) {
                has_files = has_files || self.has_files(commit)?;
                for glob in &globs {
                    has_match = has_match || self.has_glob_match(commit, glob)?;
                }
            }
            if has_files && !has_match {
                let globs = globs.join(" or ");
                return Ok(Some(format!(
                    "the glob {globs} matches no file of the input {repo_name}"
                )));
            }
            has_empty_input |= !has_files;
        }

        if run.job.data_total == 0 && !has_empty_input && !inputs.is_empty() {
            return Ok(Some("its inputs have files, but they form no datum".into()));
        }
        Ok(None)
    }

    fn has_files(&self, commit: &Commit) -> Result<bool> {
        let request =
            ListFileRequest { file: Some(commit.file("/")), number: 1, ..Default::default() };
        Ok(self.stream(self.pfs().list_file(request))?.next().transpose()?.is_some())
    }

    fn has_glob_match(&self, commit: &Commit, glob: &str) -> Result<bool> {
        let request = GlobFileRequest {
            commit: Some(commit.clone()),
            pattern: glob.into(),
            path_range: None,
        };
        Ok(self.stream(self.pfs().glob_file(request))?.next().transpose()?.is_some())
    }
}
