//! Waits for commits and jobs with progress shown, and explains a failure.

use std::fmt::Write;

use anyhow::{Result, bail};
use itertools::Itertools;
use tusk_client::Client;
use tusk_proto::{
    pfs::{Commit, CommitInfo, CommitState, InspectCommitRequest},
    pps::*,
};

use crate::{
    datum, job,
    output::{self, one_line},
    progress::Meter,
    reference::{commit_name, job_name},
};

const LOG_LINES: i64 = 20;

pub fn find_job(client: &Client, job: Job) -> Result<Option<JobInfo>> {
    Ok(client.find(client.pps().inspect_job(InspectJobRequest {
        job: Some(job),
        wait: false,
        details: false,
    }))?)
}

/// What the unfinished jobs with this ID are doing.
fn activity(client: &Client, id: &str) -> Option<String> {
    let (running, waiting): (Vec<_>, Vec<_>) = job::job_set(client, id)
        .ok()?
        .into_iter()
        .filter(|info| !info.state().is_final())
        .partition(|info| info.reason.is_empty());
    let shown = if running.is_empty() { waiting.get(..1)? } else { &running };
    let describe = |info: &JobInfo| {
        let name = info.job.clone().and_then(|job| job.pipeline).unwrap_or_default().name;
        if info.reason.is_empty() {
            format!("{name}: {} datums", job::progress(info))
        } else {
            format!("{name}: {}", info.reason)
        }
    };
    Some(one_line(&shown.iter().map(describe).join(", ")))
}

pub fn for_job(client: &Client, job: Job) -> Result<JobInfo> {
    let build_request = |wait| InspectJobRequest { job: Some(job.clone()), wait, details: false };
    // Only a client that has had a response reconnects, so the first call does not block.
    let info = client
        .retry_on_disconnect(|| client.call(client.pps().inspect_job(build_request(false))))?;
    if info.state().is_final() {
        return Ok(info);
    }

    let meter = Meter::new("", true);
    let show_status = || meter.show(|| activity(client, &job.id).unwrap_or_default());
    Ok(client.retry_on_disconnect(|| {
        client.call_ticking(client.pps().inspect_job(build_request(true)), show_status)
    })?)
}

pub fn for_commit(client: &Client, commit: Commit) -> Result<CommitInfo> {
    // A branch is resolved once, because it may have a newer head by the time of a reconnect.
    let request = InspectCommitRequest { commit: Some(commit.clone()), wait: 0 };
    let info = client.call(client.pfs().inspect_commit(request))?;
    if info.finished.is_some() {
        return Ok(info);
    }
    let resolved = info.commit.unwrap_or_default();
    let request =
        InspectCommitRequest { commit: Some(resolved.clone()), wait: CommitState::Finished.into() };

    let meter = Meter::new("", true);
    let get_status = || {
        activity(client, &resolved.id)
            .unwrap_or_else(|| format!("waiting for commit {} to finish", commit_name(&commit)))
    };
    Ok(client.retry_on_disconnect(|| {
        client.call_ticking(client.pfs().inspect_commit(request.clone()), || meter.show(get_status))
    })?)
}

/// One of the job's failed datums: its inputs, how it ended, and the end of its log.
pub fn describe_failed_datum(client: &Client, info: &JobInfo) -> Result<String> {
    let job = info.job.clone().unwrap_or_default();
    // The reason names one, and looking that up is quicker than a search through all.
    let named = info.reason.strip_prefix("datum ").and_then(|rest| rest.split(' ').next());
    let failed = match named {
        Some(id) => client.find(client.pps().inspect_datum(InspectDatumRequest {
            datum: Some(Datum { job: Some(job.clone()), id: id.into() }),
        }))?,
        None => None,
    };
    let Some(failed) = failed else { return Ok(String::new()) };
    let id = failed.datum.clone().unwrap_or_default().id;
    let mut text = format!(
        "  datum:  {id}\n  inputs: {}\n  ended:  {}\n",
        one_line(&datum::files(&failed)),
        one_line(&failed.reason)
    );

    let request = GetLogsRequest {
        job: Some(job),
        datum: failed.datum,
        tail: LOG_LINES,
        ..Default::default()
    };
    let lines: Vec<_> = client.stream(client.pps().get_logs(request))?.try_collect()?;
    // Each try repeats the log, so only the last is shown.
    let tries = lines.split(|line| !line.user && line.message.starts_with("try "));
    match tries.rev().nth(1).unwrap_or(&lines) {
        [] => text.push_str("  It printed nothing.\n"),
        last_try => {
            text.push_str("  last log lines:\n");
            last_try
                .iter()
                .try_for_each(|line| writeln!(text, "    {}", one_line(&line.message)))?;
        }
    }
    Ok(text)
}

/// Fails with an account of each job that did not succeed, and of what made any unrunnable.
pub fn check_succeeded(client: &Client, jobs: &[JobInfo]) -> Result<()> {
    let mut failed = Vec::new();
    for info in jobs.iter().filter(|info| info.state() != JobState::JobSuccess) {
        if info.state() == JobState::JobUnrunnable {
            let upstream = job::job_set(client, &info.job.clone().unwrap_or_default().id)?
                .into_iter()
                .take_while(|other| other.job != info.job);
            failed.extend(upstream.filter(|other| other.state() == JobState::JobFailure));
        }
        failed.push(info.clone());
    }
    let mut account = String::new();
    for info in failed.iter().unique_by(|info| &info.job) {
        let (name, state) =
            (info.job.iter().map(job_name).join(""), output::state(info.state().as_str_name()));
        write!(
            account,
            "job {name} ({state}): {}\n{}",
            one_line(&info.reason),
            describe_failed_datum(client, info)?
        )?;
    }
    if account.is_empty() { Ok(()) } else { bail!("{}", account.trim_end()) }
}
