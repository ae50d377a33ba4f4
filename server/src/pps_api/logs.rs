use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use tonic::Code;
use tusk_auth::Permission::*;
use tusk_pfs::{CommitKey, Time, tree::Item};
use tusk_pps::{DatumView, LogEntry, LogFilter};
use tusk_proto::pps::*;

use crate::{
    calls::{Call, Sink},
    failure::{Failure, Outcome},
    keys,
};

const MAX_TAIL: i64 = 10_000;

/// Each line repeats its datum's inputs, so a large group names only its first.
pub fn input_files<'a>(files: impl Iterator<Item = (&'a String, &'a Item)>) -> Vec<InputFile> {
    const MAX_INPUTS: usize = 16;
    files
        .take(MAX_INPUTS)
        .map(|(path, item)| InputFile { path: path.clone(), hash: item.hash().0.into() })
        .collect()
}

pub fn log_message(job: &CommitKey, line: LogEntry, datum: Option<&DatumView>) -> LogMessage {
    LogMessage {
        project_name: job.repo.project.clone(),
        pipeline_name: job.repo.name.clone(),
        job_id: job.id.to_string(),
        master: line.worker.is_empty(),
        worker_id: line.worker,
        datum_id: line.datum.map(|id| id.to_string()).unwrap_or_default(),
        data: input_files(
            datum.iter().flat_map(|datum| &datum.files).map(|file| (&file.path, &file.item)),
        ),
        user: line.user,
        ts: keys::timestamp(line.time),
        message: line.text,
    }
}

pub fn get(call: &Call, request: GetLogsRequest, sink: &Sink<LogMessage>) -> Outcome<()> {
    if request.tail > MAX_TAIL {
        return Err(Failure::invalid(format!("tail can be at most {MAX_TAIL}")));
    }
    let window = request
        .since
        .and_then(|since| Duration::try_from(since).ok())
        .filter(|since| !since.is_zero());
    let since = window
        .and_then(|window| SystemTime::now().checked_sub(window))
        .map(Time::from)
        .unwrap_or_default();
    let datum = request.datum.unwrap_or_default();
    let job = [request.job, datum.job].into_iter().flatten().find(|job| !job.id.is_empty());
    let filter = LogFilter {
        master: request.master,
        datum: Some(datum.id).filter(|id| !id.is_empty()),
        inputs: request.data_filters,
        since,
    };
    let reader = match job {
        Some(_) => call
            .job(&job, RepoRead)
            .and_then(|key| Ok(call.job_logs(&call.caller, &key, filter)?)),
        None if request.pipeline.as_ref().is_none_or(|pipeline| pipeline.name.is_empty()) => {
            Err(Failure::invalid(
                "must specify a pipeline or a job; the server's own log is on its stderr",
            ))
        }
        None => call
            .pipeline(&request.pipeline, RepoRead)
            .and_then(|key| Ok(call.pipeline_logs(&call.caller, &key, filter)?)),
    };
    let mut reader = reader.map_err(|failure| {
        if failure.code() == Code::NotFound {
            failure.within("could not get logs")
        } else {
            failure
        }
    })?;
    let mut tail = request.tail.max(0) as usize;
    call.follow(reader.watch_keys(), sink, || {
        let (mut last, kept) = (VecDeque::new(), std::mem::take(&mut tail));
        let has_more = reader.read(&mut |job, line, datum| {
            last.push_back(log_message(job, line, datum));
            let oldest = (last.len() > kept).then(|| last.pop_front()).flatten();
            oldest.filter(|_| kept == 0).map_or(Ok(()), |message| sink.send(message))
        })?;
        last.into_iter()
            .try_for_each(|message| sink.send(message))
            .map(|()| has_more && request.follow)
    })
}
