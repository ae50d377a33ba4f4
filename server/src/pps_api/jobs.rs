use futures::{StreamExt, stream};
use itertools::Itertools;
use tonic::Status;
use tusk_auth::Permission::*;
use tusk_pfs::{CommitKey, Time, journal::Order};
use tusk_pps::{Busy, Jobs, Pipelines};
use tusk_proto::pps::*;

use super::{jq::Filter, logs::input_files, pipelines::oldest_version};
use crate::{
    calls::{Call, Replies, Sink, by_age, limit},
    failure::{Failure, Outcome},
    keys,
};

pub fn job_state(state: tusk_pps::JobState) -> JobState {
    match state {
        tusk_pps::JobState::Created => JobState::JobCreated,
        tusk_pps::JobState::Running => JobState::JobRunning,
        tusk_pps::JobState::Egressing => JobState::JobEgressing,
        tusk_pps::JobState::Success => JobState::JobSuccess,
        tusk_pps::JobState::Failure => JobState::JobFailure,
        tusk_pps::JobState::Killed => JobState::JobKilled,
        tusk_pps::JobState::Unrunnable => JobState::JobUnrunnable,
    }
}

fn pin_input(input: &mut Input, id: &str) {
    input.pfs.iter_mut().for_each(|pfs| pfs.commit = id.into());
    input.cron.iter_mut().for_each(|cron| cron.commit = id.into());
    [&mut input.cross, &mut input.union, &mut input.join, &mut input.group]
        .into_iter()
        .flatten()
        .for_each(|arm| pin_input(arm, id));
}

fn job_details(call: &Call, job: &tusk_pps::Job) -> Outcome<job_info::Details> {
    let version = call.pfs.read(|view| view.version(&job.key.repo, job.version))?;
    let mut input = version.complete_input()?;
    pin_input(&mut input, &job.key.id.to_string());
    let busy = (!job.has_ended() && call.authorize_details(&call.caller, &job.key).is_ok())
        .then(|| call.busy_workers(&job.key));
    let status = |busy: Busy| WorkerStatus {
        worker_id: busy.worker,
        job_id: job.key.id.to_string(),
        datum_status: Some(DatumStatus {
            started: keys::timestamp(job.started),
            data: input_files(busy.files.iter().map(|(path, item)| (path, item))),
        }),
    };
    let spec = version.spec;
    Ok(job_info::Details {
        transform: spec.transform,
        parallelism_spec: spec.parallelism_spec,
        resource_requests: spec.resource_requests,
        resource_limits: spec.resource_limits,
        input: Some(input),
        salt: version.salt,
        datum_timeout: spec.datum_timeout,
        job_timeout: spec.job_timeout,
        datum_tries: spec.datum_tries,
        scheduling_spec: spec.scheduling_spec,
        pod_spec: spec.pod_spec,
        pod_patch: spec.pod_patch,
        egress: spec.egress,
        service: spec.service,
        spout: spec.spout,
        datum_set_spec: spec.datum_set_spec,
        sidecar_resource_requests: spec.sidecar_resource_requests,
        sidecar_resource_limits: spec.sidecar_resource_limits,
        worker_status: busy.into_iter().flatten().map(status).collect(),
    })
}

fn job_info(call: &Call, job: tusk_pps::Job, details: bool) -> Outcome<JobInfo> {
    let job = call.live(job)?;
    let progress = job.progress;
    Ok(JobInfo {
        job: Some(keys::job(&job.key)),
        pipeline_version: job.version,
        output_commit: Some(keys::commit(&job.key)),
        restart: job.restarts,
        data_processed: progress.processed as i64,
        data_skipped: progress.skipped as i64,
        data_total: progress.total as i64,
        data_failed: progress.failed as i64,
        data_recovered: progress.recovered as i64,
        stats: Some(progress.stats.into()),
        state: job_state(job.state).into(),
        created: keys::timestamp(job.created),
        started: keys::timestamp(job.started),
        finished: keys::timestamp(job.finished),
        details: details.then(|| job_details(call, &job)).transpose()?,
        reason: job.reason,
        auth_token: String::new(),
    })
}

async fn describe(
    call: &Call,
    key: CommitKey,
    wait: bool,
    details: bool,
) -> Result<JobInfo, Status> {
    let job = call
        .wait_for(tusk_pps::Job::watch_key(&key), |view| {
            Ok(Some(view.job(&key)?).filter(|job| !wait || job.has_ended()))
        })
        .await?;
    call.run(move |call| job_info(call, job, details)).await
}

pub async fn inspect(call: Call, request: InspectJobRequest) -> Result<JobInfo, Status> {
    describe(&call, call.job(&request.job, PipelineListJob)?, request.wait, request.details).await
}

pub async fn inspect_set(
    call: Call,
    request: InspectJobSetRequest,
) -> Result<Replies<JobInfo>, Status> {
    let InspectJobSetRequest { job_set, wait, details } = request;
    let id = keys::commit_id(&job_set.unwrap_or_default().id)?;
    let jobs = call.run(move |call| {
        call.pfs.read(|view| match view.commit_set(id)?.is_empty() {
            true => Err(tusk_pfs::Error::CommitSetNotFound(id).into()),
            false => Ok(view
                .job_set(id)?
                .into_iter()
                .filter(|job| call.reads_in(view, &job.key.repo))
                .collect_vec()),
        })
    });
    let jobs = jobs.await?;
    Ok(stream::iter(jobs)
        .map(move |job| (call.clone(), job.key))
        .then(move |(call, key)| async move { describe(&call, key, wait, details).await })
        .boxed())
}

/// The jobs that were made from each of these commits, at any remove, oldest first.
fn made_from(call: &Call, inputs: &[tusk_proto::pfs::Commit]) -> Outcome<Vec<tusk_pps::Job>> {
    let references: Vec<_> =
        inputs.iter().map(|input| call.commit(&Some(input.clone()), RepoRead)).try_collect()?;
    call.pfs.read(|view| {
        let downstream: Vec<_> = references
            .iter()
            .map(|input| {
                view.removable_commits(&view.resolve(input)?.key, true).map(|mut keys| {
                    keys.pop();
                    keys
                })
            })
            .try_collect()?;
        let of_all = downstream
            .into_iter()
            .flatten()
            .counts()
            .into_iter()
            .filter(|(_, count)| *count == inputs.len());
        let jobs: Vec<_> =
            of_all.filter_map(|(key, _)| view.find_job(&key).transpose()).try_collect()?;
        Ok(jobs.into_iter().sorted_by_key(|job| job.created).collect())
    })
}

pub fn list(call: &Call, request: ListJobRequest, sink: &Sink<JobInfo>) -> Outcome<()> {
    let (after, order, mut filter) = (
        keys::time(request.pagination_marker),
        by_age(request.reverse),
        Filter::new(&request.jq_filter)?,
    );
    let only = request
        .pipeline
        .as_ref()
        .filter(|pipeline| !pipeline.name.is_empty())
        .map(|_| call.pipeline(&request.pipeline, PipelineListJob))
        .transpose()?;
    let jobs: Box<dyn Iterator<Item = tusk_pps::Result<_>>> = match &only {
        _ if !request.input_commit.is_empty() => {
            let mut jobs = made_from(call, &request.input_commit)?;
            jobs.retain(|job| {
                only.as_ref().is_none_or(|only| *only == job.key.repo)
                    && after.is_none_or(|after| {
                        if request.reverse { job.created > after } else { job.created < after }
                    })
            });
            if !request.reverse {
                jobs.reverse();
            }
            Box::new(jobs.into_iter().map(Ok))
        }
        Some(pipeline) => Box::new(call.jobs_of(pipeline, after, order)?),

        None => Box::new(call.all_jobs(after, order)?),
    };
    let mut wanted = limit(request.number);
    for job in jobs {
        let job = job?;
        let Some(pipeline) = call.pfs.read(|view| view.find_pipeline(&job.key.repo))? else {
            continue;
        };
        let is_too_old = job.version < oldest_version(pipeline.version, request.history);
        if is_too_old && only.is_some() && !request.reverse {
            break;
        }
        if !is_too_old
            && keys::in_projects(&request.projects, &pipeline.key)
            && call.reads(&pipeline.key)
            && let info = job_info(call, job, request.details)?
            && filter.keeps(&info)?
        {
            sink.send(info)?;
            wanted -= 1;
            if wanted == 0 {
                break;
            }
        }
    }
    Ok(())
}

/// A set passes the `jqFilter` with those of its jobs that do.
pub fn list_sets(call: &Call, request: ListJobSetRequest, sink: &Sink<JobSetInfo>) -> Outcome<()> {
    let (mut filter, mut wanted, after) = (
        Filter::new(&request.jq_filter)?,
        limit(request.number),
        keys::time(request.pagination_marker),
    );
    for set in call.job_sets(after, by_age(request.reverse)) {
        let mut set = set?;
        // The marker is a job's time, and its set is a moment older.
        let is_beyond =
            |job: &tusk_pps::Job| request.reverse || after.is_none_or(|after| job.created < after);
        set.retain(|job| call.reads(&job.key.repo));
        if !set.iter().any(|job| keys::in_projects(&request.projects, &job.key.repo))
            || !set.iter().all(is_beyond)
        {
            continue;
        }
        let (job_set, mut jobs) = (Some(JobSet { id: set[0].key.id.to_string() }), Vec::new());
        for job in set {
            let info = job_info(call, job, request.details)?;
            if filter.keeps(&info)? {
                jobs.push(info);
            }
        }
        if !jobs.is_empty() {
            sink.send(JobSetInfo { job_set, jobs })?;
            wanted -= 1;
        }
        if wanted == 0 {
            break;
        }
    }
    Ok(())
}

pub fn subscribe(call: &Call, request: SubscribeJobRequest, sink: &Sink<JobInfo>) -> Outcome<()> {
    let key = call.pipeline(&request.pipeline, PipelineListJob)?;
    let (unfinished, last) =
        call.pfs.read(|view| Ok::<_, Failure>((view.next_job(&key)?, view.last_job(&key)?)))?;
    let since = last.map(|job| job.created);
    let mut after = unfinished.map(|job| Time(job.created.0 - 1)).or(since);
    call.follow([key.watch_key(), "pipeline/".into()], sink, || {
        call.require(&key, PipelineListJob)?;
        for job in call.jobs_of(&key, after, Order::Ascending)? {
            let job = job?;
            after = Some(job.created);
            if !job.has_ended() || after > since {
                sink.send(job_info(call, job, request.details)?)?;
            }
        }
        Ok(true)
    })
}
