//! Pipelines and their versions, as rows. A pipeline is known by the key of its output repo.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tusk_auth::{Caller, Permission};
use tusk_format::Hash;
use tusk_pfs::{
    BranchKey, CommitId, Metadata, Repo, RepoKey, Time, Transaction, Trigger, Upstream,
    journal::View, tree::Tree,
};
use tusk_proto::pps::{CreatePipelineRequest, Input, Transform};

use crate::{
    Error, Result,
    engine::State,
    input::{Inputs, Leaf},
    job,
    restore::format_restore_reason_row,
    runner::Image,
    spec::EVERY_JOB,
};

const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pipeline {
    pub key: RepoKey,
    pub version: u64,
    pub stopped: bool,
    pub created: Time,
    /// Those that it made for its cron inputs, and when. They go with it.
    #[serde(default)]
    pub cron_repos: Vec<(RepoKey, Time)>,
    #[serde(default)]
    pub metadata: Metadata,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Version {
    pub number: u64,
    pub created: Time,
    #[serde(with = "as_proto_json")]
    pub spec: CreatePipelineRequest,
    /// The spec as it was sent.
    pub user_json: String,
    /// The commit of the spec repo that holds `code`.
    pub spec_commit: CommitId,
    pub code: Tree,
    pub salt: String,
    /// None on the host, and until it is resolved.
    pub image: Option<Image>,
    /// Covers all of the spec and code that can change a result.
    pub digest: Hash,
    /// Whether output that other code made is replaced even if its inputs are unchanged.
    pub declarative: bool,
    pub created_by: String,
    /// Only such a version may run on the host.
    pub is_by_admin: bool,
}

mod as_proto_json {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use tusk_proto::{json, pps::CreatePipelineRequest};

    pub fn serialize<S: Serializer>(
        spec: &CreatePipelineRequest,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        json::to_json(spec, json::Keys::Snake).map_err(serde::ser::Error::custom)?.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<CreatePipelineRequest, D::Error> {
        json::from_json(&Deserialize::deserialize(from)?).map_err(serde::de::Error::custom)
    }
}

impl Version {
    pub fn transform(&self) -> &Transform {
        self.spec.transform.as_ref().expect("a checked spec has a transform")
    }

    pub fn workers(&self) -> u64 {
        self.spec.parallelism_spec.map_or(1, |parallelism| parallelism.constant.max(1))
            * self.workers_per_datum()
    }

    pub fn workers_per_datum(&self) -> u64 {
        self.spec.gang.max(1)
    }

    /// The input with its defaults filled in.
    pub fn complete_input(&self) -> Result<Input> {
        Ok(Inputs::compile(&self.spec)?.complete)
    }

    pub fn input_repos(&self) -> Result<Vec<RepoKey>> {
        Ok(Inputs::compile(&self.spec)?.leaves.into_iter().map(|leaf| leaf.branch.repo).collect())
    }

    pub(crate) fn job_timeout(&self) -> Option<Duration> {
        self.spec.job_timeout?.try_into().ok()
    }

    /// How long workers stay once they are not needed. `None` if they always stay.
    pub(crate) fn idle_timeout(&self) -> Option<Duration> {
        let given = self.spec.idle_timeout.and_then(|timeout| timeout.try_into().ok());
        self.spec.autoscaling.then(|| given.unwrap_or(DEFAULT_IDLE_TIMEOUT))
    }

    pub(crate) fn runs_every_job(&self) -> bool {
        self.spec.reprocess_spec == EVERY_JOB || self.spec.s3_out
    }

    pub(crate) fn caches(&self) -> bool {
        self.spec.cache != Some(false) && !self.runs_every_job()
    }
}

impl Pipeline {
    pub fn spec_repo(&self) -> RepoKey {
        self.key.of_kind("spec")
    }

    /// Why a pipeline that is not stopped gets no jobs, if it does not. `version` is its current one.
    pub fn fault(&self, view: &View, version: &Version) -> Result<Option<String>> {
        if self.stopped {
            return Ok(None);
        }
        let connected = view.branch(&self.key.branch(&version.spec.output_branch))?.provenance;
        let lost = Inputs::compile(&version.spec)?
            .leaves
            .into_iter()
            .find(|leaf| !connected.contains(&leaf.branch));
        Ok(lost.map(|leaf| lost_input(&leaf.branch)))
    }

    pub fn save(&self, txn: &mut Transaction) {
        txn.put(pipeline_row(&self.key), self);
    }

    pub(crate) fn spec_branch(&self) -> BranchKey {
        self.spec_repo().branch("master")
    }
}

pub(crate) fn lost_input(branch: &BranchKey) -> String {
    format!("its input {branch} was deleted; create it again, and apply the spec")
}

pub(crate) fn pipeline_row(key: &RepoKey) -> String {
    format!("pipeline/{}", key.row())
}

pub(crate) fn version_row(key: &RepoKey, number: u64) -> String {
    format!("version/{}/{number:016x}", key.row())
}

pub(crate) fn state_row(key: &RepoKey) -> String {
    format!("state/{}/current", key.row())
}

/// The batches of results that the pipeline's state has not taken in yet.
pub(crate) fn result_rows(key: &RepoKey) -> String {
    format!("result/{}/", key.row())
}

pub(crate) fn state(view: &View, key: &RepoKey) -> Result<State> {
    Ok(view.get(&state_row(key))?.unwrap_or_default())
}

/// Reads of pipeline rows.
pub trait Pipelines {
    fn find_pipeline(&self, key: &RepoKey) -> Result<Option<Pipeline>>;
    fn pipeline(&self, key: &RepoKey) -> Result<Pipeline>;
    fn pipelines(&self) -> Result<Vec<Pipeline>>;
    fn version(&self, key: &RepoKey, number: u64) -> Result<Version>;
}

impl Pipelines for View<'_> {
    fn find_pipeline(&self, key: &RepoKey) -> Result<Option<Pipeline>> {
        Ok(self.get(&pipeline_row(key))?)
    }

    fn pipeline(&self, key: &RepoKey) -> Result<Pipeline> {
        self.find_pipeline(key)?.ok_or_else(|| Error::PipelineNotFound(key.clone()))
    }

    fn pipelines(&self) -> Result<Vec<Pipeline>> {
        Ok(self.values("pipeline/")?)
    }

    fn version(&self, key: &RepoKey, number: u64) -> Result<Version> {
        self.get(&version_row(key, number))?.ok_or_else(|| Error::PipelineNotFound(key.clone()))
    }
}

/// Puts the output branch downstream of the inputs, which opens a job over their heads.
pub(crate) fn connect(txn: &mut Transaction, pipeline: &Pipeline, version: &Version) -> Result<()> {
    let output = pipeline.key.branch(&version.spec.output_branch);
    if version.spec.spout.is_some() {
        return Ok(txn.ensure_branch(&output)?);
    }
    let mut upstream = vec![Upstream { branch: pipeline.spec_branch(), is_followed: true }];
    for Leaf { branch, is_followed, trigger, .. } in Inputs::compile(&version.spec)?.leaves {
        if let Some(trigger) = trigger {
            check_trigger_is_unshared(txn, &pipeline.key, &branch, &trigger)?;
            txn.ensure_branch(&branch.repo.branch(&trigger.branch))?;
            txn.ensure_branch(&branch)?;
            txn.set_trigger(&branch, Some(trigger))?;
        }
        upstream.push(Upstream { branch, is_followed });
    }
    Ok(txn.set_provenance(&output, &upstream)?)
}

/// Refuses to replace the trigger that a pipeline of the same name in another project relies on.
/// The default branch `PIPELINE-trigger-N` has no project in its name.
fn check_trigger_is_unshared(
    view: &View,
    pipeline: &RepoKey,
    branch: &BranchKey,
    trigger: &Trigger,
) -> Result<()> {
    let Some(existing) = view.find_branch(branch)? else { return Ok(()) };
    let has_default_name = branch.name.starts_with(&format!("{}-trigger-", pipeline.name));
    let is_replaced = existing.trigger.is_some_and(|old| old != *trigger);
    let is_shared = existing
        .subvenance
        .iter()
        .any(|reader| reader.repo.name == pipeline.name && reader.repo != *pipeline);
    if has_default_name && is_replaced && is_shared {
        return Err(Error::refused(format!(
            "branch {branch} has the trigger of another project's pipeline {}; \
             give this input its own `branch`, and name the watched one in `trigger.branch`",
            pipeline.name
        )));
    }
    Ok(())
}

/// Kills the unfinished jobs, and keeps new ones from opening.
pub(crate) fn disconnect(txn: &mut Transaction, pipeline: &Pipeline, because: &str) -> Result<()> {
    job::kill_all_but(
        txn,
        &pipeline.key,
        None,
        &format!("all jobs killed because pipeline was {because}"),
    )?;
    let version = txn.version(&pipeline.key, pipeline.version)?;
    Ok(txn.set_provenance(&pipeline.key.branch(&version.spec.output_branch), &[])?)
}

pub(crate) fn set_stopped(txn: &mut Transaction, key: &RepoKey, stopped: bool) -> Result<()> {
    let pipeline = txn.pipeline(key)?;
    if pipeline.stopped == stopped {
        return Ok(());
    }
    if stopped {
        disconnect(txn, &pipeline, "stopped")?;
    } else {
        let version = txn.version(key, pipeline.version)?;
        connect(txn, &pipeline, &version)?;
        txn.delete(format_restore_reason_row(key));
    }
    Pipeline { stopped, ..pipeline }.save(txn);
    Ok(())
}

pub(crate) fn delete_chosen(
    txn: &mut Transaction,
    caller: &Caller,
    selects: impl Fn(&RepoKey) -> bool,
    force: bool,
    keep_repo: bool,
) -> Result<Vec<Pipeline>> {
    let mut pipelines = txn.pipelines()?;
    pipelines.retain(|pipeline| selects(&pipeline.key));
    pipelines
        .iter()
        .try_for_each(|pipeline| caller.require(txn, &pipeline.key, Permission::RepoDelete))?;
    delete(txn, &pipelines, force, keep_repo).map(|()| pipelines)
}

/// Deletes pipelines, which may read each other. With `keep_repo`, outputs become plain repos.
pub(crate) fn delete(
    txn: &mut Transaction,
    pipelines: &[Pipeline],
    force: bool,
    keep_repo: bool,
) -> Result<()> {
    let mut doomed = Vec::new();
    for pipeline in pipelines {
        let key = &pipeline.key;
        disconnect(txn, pipeline, "deleted")?;
        txn.delete(pipeline_row(key));
        for table in ["version", "state", "result", "job", "log", "cron", "restored", "environment"]
        {
            txn.delete_below(&format!("{table}/{}/", key.row()))?;
        }
        for repo in [key.clone(), pipeline.spec_repo()] {
            let released = Repo { managed_branch: None, is_fed: false, ..txn.repo(&repo)? };
            txn.put_repo(&released);
            doomed.extend((!keep_repo || repo != *key).then_some(repo));
        }
    }
    // One that another pipeline has come to read, or that was made again meanwhile, stays.
    for (key, created) in
        pipelines.iter().filter(|_| !keep_repo).flat_map(|pipeline| &pipeline.cron_repos)
    {
        let is_unread = txn.branches(key)?.iter().all(|branch| branch.subvenance.is_empty());
        doomed.extend(
            txn.find_repo(key)?
                .filter(|repo| repo.created == *created && is_unread)
                .map(|repo| repo.key),
        );
    }
    txn.delete_repos(&doomed, force)?;
    Ok(())
}
