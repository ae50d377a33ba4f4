use itertools::Itertools;
use tusk_auth::Permission::*;
use tusk_pfs::journal::View;
use tusk_pps::{Error, Pipelines, Status, Version};
use tusk_proto::pps::{check_status_request::Context, pipeline_info::PipelineType, *};

use super::{jobs::job_state, jq::Filter};
use crate::{
    calls::{Call, Sink, limit},
    failure::{Failure, Outcome},
    keys, pickers,
    submit::effective_json,
};

fn details(
    pipeline: &tusk_pps::Pipeline,
    version: &Version,
    status: &Status,
) -> Outcome<pipeline_info::Details> {
    let spec = version.spec.clone();
    let reached = |service| Service { ip: status.address.clone(), ..service };
    let failure = status.last_job.as_ref().filter(|job| job.state == tusk_pps::JobState::Failure);
    Ok(pipeline_info::Details {
        transform: spec.transform,
        parallelism_spec: spec.parallelism_spec,
        created_at: keys::timestamp(pipeline.created),
        updated_at: keys::timestamp(version.created),
        created_by: version.created_by.clone(),
        recent_error: failure.map(|job| job.reason.clone()).unwrap_or_default(),
        workers_requested: status.workers_requested as i64,
        workers_available: status.workers_connected as i64,
        output_branch: spec.output_branch,
        resource_requests: spec.resource_requests,
        resource_limits: spec.resource_limits,
        sidecar_resource_requests: spec.sidecar_resource_requests,
        sidecar_resource_limits: spec.sidecar_resource_limits,
        input: Some(version.complete_input()?).filter(|_| spec.spout.is_none()),
        description: spec.description,
        salt: version.salt.clone(),
        datum_timeout: spec.datum_timeout,
        job_timeout: spec.job_timeout,
        datum_tries: spec.datum_tries,
        scheduling_spec: spec.scheduling_spec,
        pod_spec: spec.pod_spec,
        pod_patch: spec.pod_patch,
        metadata: spec.metadata,
        reprocess_spec: spec.reprocess_spec,
        autoscaling: spec.autoscaling,
        tolerations: spec.tolerations,
        egress: spec.egress,
        service: spec.service.map(reached),
        spout: spec.spout.map(|spout| Spout { service: spout.service.map(reached) }),
        datum_set_spec: spec.datum_set_spec,
        maximum_expected_uptime: spec.maximum_expected_uptime,
        s3_out: spec.s3_out,
        reason: status.reason.clone(),
        unclaimed_tasks: status.backlog as i64,
        ..Default::default()
    })
}

fn pipeline_info(
    call: &Call,
    pipeline: &tusk_pps::Pipeline,
    number: u64,
    wants_details: bool,
) -> Outcome<PipelineInfo> {
    let version = call.pfs.read(|view| view.version(&pipeline.key, number))?;
    let status = call.status(&pipeline.key)?;
    Ok(PipelineInfo {
        pipeline: Some(keys::pipeline(&pipeline.key)),
        version: version.number,
        spec_commit: Some(keys::commit(&pipeline.spec_repo().commit(version.spec_commit))),
        stopped: pipeline.stopped,
        state: status.state.into(),
        last_job_state: status
            .last_job
            .as_ref()
            .map(|job| job_state(job.state))
            .unwrap_or_default()
            .into(),
        parallelism: version.workers(),
        r#type: match (&version.spec.spout, &version.spec.service) {
            (Some(_), _) => PipelineType::Spout,
            (_, Some(_)) => PipelineType::Service,
            _ => PipelineType::Transform,
        }
        .into(),
        metadata: pipeline.metadata.clone(),
        details: wants_details.then(|| details(pipeline, &version, &status)).transpose()?,
        effective_spec_json: effective_json(&version)?,
        reason: status.reason,
        user_spec_json: version.user_json,
        image_id: version.image.map(|image| image.id).unwrap_or_default(),
        ..Default::default()
    })
}

/// `name^` is the version before, and `name^N` the one N before.
pub fn inspect(call: &Call, request: InspectPipelineRequest) -> Outcome<PipelineInfo> {
    let mut pipeline = request.pipeline.unwrap_or_default();
    let suffix = pipeline.name.split_off(pipeline.name.find('^').unwrap_or(pipeline.name.len()));
    let back = match suffix.trim_start_matches('^') {
        "" => suffix.len() as u64,
        _ => suffix[1..].parse().map_err(|_| {
            Failure::invalid(format!("{suffix} is not a version suffix such as ^ or ^2"))
        })?,
    };
    let key = call.pipeline(&Some(pipeline), RepoRead)?;
    let pipeline = call.pfs.read(|view| view.pipeline(&key))?;
    pipeline_info(call, &pipeline, pipeline.version.saturating_sub(back), request.details)
}

/// The oldest version that a request's `history` reaches: 0 is the current one, and -1 the first.
pub fn oldest_version(current: u64, history: i64) -> u64 {
    u64::try_from(history).map_or(1, |older| current.saturating_sub(older).max(1))
}

pub fn list(call: &Call, request: ListPipelineRequest, sink: &Sink<PipelineInfo>) -> Outcome<()> {
    let mut filter = Filter::new(&request.jq_filter)?;
    let set = request
        .commit_set
        .filter(|set| !set.id.is_empty())
        .map(|set| keys::commit_id(&set.id))
        .transpose()?;
    let mut pipelines = match request.pipeline.as_ref().filter(|pipeline| !pipeline.name.is_empty())
    {
        Some(_) => call
            .pipeline(&request.pipeline, RepoRead)
            .and_then(|key| Ok(vec![call.pfs.read(|view| view.pipeline(&key))?]))?,
        None => call.pfs.read(|view| view.pipelines())?,
    };
    pipelines.retain(|pipeline| {
        keys::in_projects(&request.projects, &pipeline.key) && call.reads(&pipeline.key)
    });
    pipelines.sort_by_key(|pipeline| std::cmp::Reverse(pipeline.created));
    let page = request.page.unwrap_or_default();
    for pipeline in
        pipelines.chunks(limit(page.page_size)).nth(page.page_index as usize).unwrap_or_default()
    {
        let numbers = match set {
            Some(id) => call.pfs.read(|view| versions_in(view, pipeline, id))?,
            None => (oldest_version(pipeline.version, request.history)..=pipeline.version)
                .rev()
                .collect(),
        };
        for number in numbers {
            let info = pipeline_info(call, pipeline, number, true)?;
            if filter.keeps(&info)? {
                sink.send(info)?;
            }
        }
    }
    Ok(())
}

/// Those that a commit set was made with.
fn versions_in(
    view: &View,
    pipeline: &tusk_pps::Pipeline,
    set: tusk_pfs::CommitId,
) -> Outcome<Vec<u64>> {
    let commits = view.commit_set_with_provenance(set)?;
    let is_used = |version: &Version| {
        commits.iter().any(|commit| commit.key == pipeline.spec_repo().commit(version.spec_commit))
    };
    Ok((1..=pipeline.version)
        .map(|number| view.version(&pipeline.key, number))
        .filter_ok(is_used)
        .map_ok(|version| version.number)
        .try_collect()?)
}

/// Of the pipelines that the caller may read, in one project or all.
fn statuses(call: &Call, project: Option<&str>) -> Outcome<Vec<(tusk_pfs::RepoKey, Status)>> {
    project.map(|project| call.pfs.read(|view| view.project(project))).transpose()?;
    let keys = call.pfs.read(|view| view.pipelines())?.into_iter().map(|pipeline| pipeline.key);
    Ok(keys
        .filter(|key| project.is_none_or(|project| project == key.project) && call.reads(key))
        .filter_map(|key| Some((key.clone(), call.status(&key).ok()?)))
        .collect())
}

pub fn check_status(
    call: &Call,
    request: CheckStatusRequest,
    sink: &Sink<CheckStatusResponse>,
) -> Outcome<()> {
    let project = if let Some(Context::Project(project)) = request.context {
        Some(keys::project_name(&Some(project))?)
    } else {
        None
    };
    for (key, Status { mut alerts, reason, .. }) in statuses(call, project.as_deref())? {
        alerts.extend(Some(reason).filter(|reason| !reason.is_empty()));
        let pipeline = keys::pipeline(&key);
        if !alerts.is_empty() {
            sink.send(CheckStatusResponse {
                project: pipeline.project.clone(),
                pipeline: Some(pipeline),
                alerts,
            })?;
        }
    }
    Ok(())
}

pub fn summarize(
    call: &Call,
    request: PipelinesSummaryRequest,
) -> Outcome<PipelinesSummaryResponse> {
    let mut summaries = Vec::new();
    for picker in &request.projects {
        let project = pickers::project(Some(picker))?;
        let all = statuses(call, Some(&project))?;
        let count = |test: &dyn Fn(&Status) -> bool| {
            all.iter().filter(|(_, status)| test(status)).count() as i64
        };
        let is_failed = |status: &Status| {
            matches!(status.state, PipelineState::PipelineFailure | PipelineState::PipelineCrashing)
        };
        let (paused, failed) =
            (count(&|status| status.state == PipelineState::PipelinePaused), count(&is_failed));
        let unhealthy = count(&|status| {
            is_failed(status)
                || status
                    .last_job
                    .as_ref()
                    .is_some_and(|job| job.state == tusk_pps::JobState::Failure)
        });
        let project = Some(tusk_proto::pfs::Project::new(&project));
        summaries.extend((!all.is_empty()).then(|| PipelinesSummary {
            project,
            active_pipelines: all.len() as i64 - paused - failed,
            paused_pipelines: paused,
            failed_pipelines: failed,
            unhealthy_pipelines: unhealthy,
        }));
    }
    Ok(PipelinesSummaryResponse { summaries })
}

pub fn delete(call: &Call, request: DeletePipelineRequest) -> Outcome<()> {
    if request.all {
        return Err(Failure::invalid("`all` is retired; use DeletePipelines"));
    }
    let key = keys::pipeline_key(&request.pipeline)?;
    let deleted =
        call.delete(&call.caller, |found| *found == key, request.force, request.keep_repo)?;
    if request.must_exist && deleted.is_empty() {
        Err(Error::PipelineNotFound(key).into())
    } else {
        Ok(())
    }
}

pub fn delete_many(
    call: &Call,
    request: DeletePipelinesRequest,
) -> Outcome<DeletePipelinesResponse> {
    let selects = |key: &_| {
        request.all || (!request.projects.is_empty() && keys::in_projects(&request.projects, key))
    };
    let deleted = call.delete(&call.caller, selects, request.force, request.keep_repo)?;
    Ok(DeletePipelinesResponse {
        pipelines: deleted.iter().map(|pipeline| keys::pipeline(&pipeline.key)).collect(),
    })
}

pub fn start(call: &Call, request: StartPipelineRequest) -> Outcome<()> {
    Ok(call.set_stopped(
        &call.caller,
        &call.pipeline(&request.pipeline, RepoAddPipelineWriter)?,
        false,
    )?)
}

pub fn stop(call: &Call, request: StopPipelineRequest) -> Outcome<()> {
    match call.set_stopped(
        &call.caller,
        &call.pipeline(&request.pipeline, RepoAddPipelineWriter)?,
        true,
    ) {
        Err(Error::PipelineNotFound(_)) if !request.must_exist => Ok(()),
        stopped => Ok(stopped?),
    }
}
