//! Creates and updates pipelines, any number in one transaction.

use itertools::Itertools;
use tusk_auth::Caller;
use tusk_format::Hash;
use tusk_pfs::{Repo, RepoKey, Transaction, tree::Tree};
use tusk_proto::{
    pps::{CreatePipelineRequest, Transform},
    v1::{pipeline_result::Change, submit_options::Mode},
};

use crate::{
    Error, Job, JobState, Jobs, Pipeline, Pipelines, Result, Version, clock,
    input::{self, Inputs},
    job,
    pipeline::{self, version_row},
    runner::{Image, image_name},
    spec::{PodPatches, Spec, SpecError},
};

pub type ApplyOptions = tusk_proto::v1::SubmitOptions;

pub struct Proposal {
    pub spec: Spec,
    /// The spec as it was sent.
    pub json: String,
    /// The files of `transform.code`, if the client could send them.
    pub code: Option<Tree>,
    /// Set if it was resolved already. Otherwise the pipeline's driver does that.
    pub(crate) image: Option<Image>,
    pub(crate) runs_on_host: bool,
    /// What has changed in the environment since the pipeline's last job, or empty.
    pub(crate) environment_changes: String,
    /// Set if the spec is this stored version's, whose rights and rule for old output then carry over.
    pub(crate) renews: Option<Box<Version>>,
}

impl Proposal {
    pub fn new(spec: Spec, json: String, code: Option<Tree>) -> Self {
        Self {
            spec,
            json,
            code,
            image: None,
            runs_on_host: false,
            environment_changes: String::new(),
            renews: None,
        }
    }

    /// Without the keys that are about the request.
    pub(crate) fn stored_spec(&self) -> CreatePipelineRequest {
        CreatePipelineRequest {
            update: false,
            reprocess: false,
            dry_run: false,
            ..self.spec.request.clone()
        }
    }

    pub fn key(&self) -> RepoKey {
        let pipeline = self.spec.request.pipeline.as_ref().expect("a checked spec has a pipeline");
        RepoKey::user(pipeline.project_name(), &pipeline.name)
    }

    pub(crate) fn transform(&self) -> &Transform {
        self.spec.request.transform.as_ref().expect("a checked spec has a transform")
    }
}

pub struct Applied {
    pub pipeline: Pipeline,
    pub version: Version,
    pub change: Change,
    /// How many datums have output that other code made, and keep it.
    pub kept_datums: u64,
    /// What has changed in the environment since the pipeline's last job, or empty.
    pub environment_changes: String,
    pub last_job: Option<Job>,
    pub notes: Vec<String>,
}

pub(crate) fn code_digest(
    spec: &CreatePipelineRequest,
    code: Tree,
    image: Option<&Image>,
) -> Result<Hash> {
    let Transform { cmd, stdin, env, user, working_dir, accept_return_code, .. } =
        spec.transform.as_ref().expect("a checked spec has a transform");
    let inputs = Inputs::compile(spec)?;
    let empty_inputs = inputs
        .leaves
        .iter()
        .filter(|leaf| leaf.mode == input::Mode::Empty)
        .map(|leaf| &leaf.name)
        .sorted()
        .collect_vec();
    Ok(Hash::of_value(&(
        image.map(|image| &image.id),
        cmd,
        stdin,
        env,
        user,
        working_dir,
        accept_return_code,
        empty_inputs,
        code.hash,
        spec.gang,
    )))
}

/// The jobs open when the transaction propagates.
pub(crate) fn apply(
    txn: &mut Transaction,
    caller: &Caller,
    proposals: &[Proposal],
    options: &ApplyOptions,
) -> Result<Vec<Applied>> {
    txn.actor = caller.name();
    // Every output exists before any is connected, so the order of the specs does not matter.
    let all: Vec<Applied> =
        proposals.iter().map(|proposal| record(txn, caller, proposal, options)).try_collect()?;
    caller.own_new_repos(txn)?;
    for Applied { pipeline, version, environment_changes, .. } in &all {
        for leaf in Inputs::compile(&version.spec)?.leaves {
            txn.repo(&leaf.branch.repo)?;
        }
        // Even an unchanged pipeline may have lost an input to a forced delete.
        if !pipeline.stopped {
            pipeline::connect(txn, pipeline, version)?;
        }
        if !environment_changes.is_empty() && (!pipeline.stopped || options.retry) {
            txn.refresh(pipeline.key.branch(&version.spec.output_branch));
        }
        if options.retry {
            pipeline::set_stopped(txn, &pipeline.key, false)?;
            if txn
                .last_job(&pipeline.key)?
                .is_some_and(|job| job.has_ended() && job.state != JobState::Success)
            {
                txn.refresh(pipeline.key.branch(&version.spec.output_branch));
            }
        }
    }
    Ok(all)
}

/// With `only_newest`, a pipeline's jobs that a later one makes obsolete are killed.
pub(crate) fn open_jobs(
    txn: &mut Transaction,
    all: &mut [Applied],
    only_newest: bool,
) -> Result<()> {
    txn.propagate()?;
    for Applied { pipeline, last_job, .. } in all {
        *last_job = txn.last_job(&pipeline.key)?;
        if only_newest {
            let newest = last_job.as_ref().map(|job| job.key.id);
            job::kill_all_but(txn, &pipeline.key, newest, "a later run has replaced it")?;
        }
    }
    Ok(())
}

/// Stores the new version, if there is one, and leaves it disconnected.
fn record(
    txn: &mut Transaction,
    caller: &Caller,
    proposal: &Proposal,
    options: &ApplyOptions,
) -> Result<Applied> {
    let key = proposal.key();
    let spec = proposal.stored_spec();
    let existing = txn.find_pipeline(&key)?;
    let old = existing.as_ref().map(|pipeline| txn.version(&key, pipeline.version)).transpose()?;
    let code = code(proposal, old.as_ref())?;
    // Until the image is resolved, the digest takes its tag to stand for what it did before.
    let before = old
        .as_ref()
        .filter(|old| image_name(&old.spec) == image_name(&spec))
        .and_then(|old| old.image.as_ref());
    let digest = code_digest(&spec, code, proposal.image.as_ref().or(before))?;
    // A change of the environment leaves no output of other code.
    let other_code = if proposal.environment_changes.is_empty() {
        pipeline::state(txn, &key)?.made_by_other_code(digest)
    } else {
        0
    };
    let is_apply = options.mode() == Mode::Apply;
    let (declarative, is_by_admin) = match &proposal.renews {
        Some(renewed) if old.as_ref().is_some_and(|old| old.spec_commit == renewed.spec_commit) => {
            (renewed.declarative, renewed.is_by_admin)
        }
        Some(_) => {
            return Err(Error::refused(format!("pipeline {key} has changed meanwhile; try again")));
        }
        None => (is_apply, caller.is_admin(txn)?),
    };
    let (mut pipeline, change) = match existing.zip(old.as_ref()) {
        Some(_) if options.mode() == Mode::Create => return Err(Error::PipelineExists(key)),
        Some((_, old)) if old.spec.spout.is_some() != spec.spout.is_some() => {
            return Err(SpecError::new(
                "spout",
                "a pipeline cannot become a spout, or cease to be one; delete it first",
            )
            .into());
        }
        Some((pipeline, old)) => {
            let is_same = old.spec == spec
                && old.digest == digest
                && (old.declarative || other_code == 0)
                && (old.is_by_admin || !proposal.runs_on_host);
            if is_apply && is_same && !options.reprocess {
                return Ok(Applied {
                    pipeline,
                    version: old.clone(),
                    change: Change::Unchanged,
                    kept_datums: 0,
                    environment_changes: proposal.environment_changes.clone(),
                    last_job: None,
                    // The spec's notes were shown when it last changed.
                    notes: Vec::new(),
                });
            }
            pipeline::disconnect(txn, &pipeline, "updated")?;
            (Pipeline { version: pipeline.version + 1, ..pipeline }, Change::Updated)
        }
        None => {
            let pipeline = Pipeline {
                key: key.clone(),
                version: 1,
                stopped: false,
                created: txn.now(),
                cron_repos: Vec::new(),
                metadata: Default::default(),
            };
            txn.create_repo(&key, &format!("Output repo for pipeline {key}."))?;
            let specs = txn.create_repo(
                &pipeline.spec_repo(),
                &format!("Code of each version of pipeline {key}."),
            )?;
            txn.put_repo(&Repo { managed_branch: Some(pipeline.spec_branch().name), ..specs });
            (pipeline, Change::Created)
        }
    };
    let output = Repo {
        managed_branch: Some(spec.output_branch.clone()),
        is_fed: spec.spout.is_some(),
        ..txn.repo(&key)?
    };
    txn.put_repo(&output);
    clock::wind(txn, &mut pipeline, &spec)?;
    if !pipeline.stopped && spec.spout.is_none() {
        txn.declare_branch(&key.branch(&spec.output_branch))?;
    }

    let salt = match old {
        Some(old) if is_apply && has_other_pod_variables(&old.spec, &spec)? => generate_salt(),
        Some(old) if !options.reprocess => old.salt,
        None if !spec.salt.is_empty() => spec.salt.clone(),
        _ => generate_salt(),
    };
    let version = Version {
        number: pipeline.version,
        created: txn.now(),
        spec,
        user_json: proposal.json.clone(),
        spec_commit: txn.commit_tree(&pipeline.spec_branch(), code)?.key.id,
        code,
        salt,
        image: proposal.image.clone(),
        digest,
        declarative,
        created_by: caller.name(),
        is_by_admin,
    };
    pipeline.save(txn);
    txn.put(version_row(&key, version.number), &version);
    let keeps = !(declarative || options.reprocess || version.runs_every_job());
    Ok(Applied {
        pipeline,
        version,
        change,
        kept_datums: if keeps { other_code } else { 0 },
        environment_changes: proposal.environment_changes.clone(),
        last_job: None,
        notes: proposal.spec.notes.clone(),
    })
}

fn generate_salt() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// Returns whether `pod_patch` gives the code of `new` other variables than that of `old`. They are
/// not in the code digest, which stored results depend on, so a change needs a new salt.
fn has_other_pod_variables(
    old: &CreatePipelineRequest,
    new: &CreatePipelineRequest,
) -> Result<bool> {
    let old_patches = PodPatches::of(old)?;
    let new_patches = PodPatches::of(new)?;
    Ok(old_patches.list_variable_operations() != new_patches.list_variable_operations())
}

/// A client that cannot send code keeps the code that the pipeline has.
fn code(proposal: &Proposal, old: Option<&Version>) -> Result<Tree> {
    let folder = &proposal.transform().code;
    match (proposal.code, old) {
        _ if folder.is_empty() => Ok(Tree::default()),
        (Some(code), _) => Ok(code),
        (None, Some(old)) if old.transform().code == *folder => Ok(old.code),
        (None, _) => Err(SpecError::new(
            "transform.code",
            "only the tusk CLI can send this folder; use `tusk apply -f SPEC`",
        )
        .into()),
    }
}
