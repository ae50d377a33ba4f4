//! `logs.API`

use std::collections::BTreeMap;

use itertools::Itertools;
use regex::Regex;
use tusk_pfs::{RepoKey, Time};
use tusk_pps::{Jobs, LogReader, Pipelines};
use tusk_proto::{
    json::{Keys, to_json},
    logs::{
        admin_log_query::AdminType, get_logs_response::ResponseType, log_query::QueryType,
        user_log_query::UserType, *,
    },
    pps,
};

use crate::{
    calls::{Call, Replies, Sink, serve},
    failure::{Failure, Outcome},
    keys,
    pps_api::logs::log_message,
};

/// Lines that have to be sorted are held in memory.
const MAX_SORTED: u64 = 100_000;

serve!(api_server::Api {
    rows get_logs(GetLogsRequest) -> Replies<GetLogsResponse> as GetLogsStream = get;
});

fn pipeline_key(query: Option<PipelineLogQuery>) -> Outcome<RepoKey> {
    keys::pipeline_key(&query.map(|query| pps::Pipeline::new(&query.project, &query.pipeline)))
}

fn readers(call: &Call, query: Option<LogQuery>, since: Time) -> Outcome<Vec<LogReader>> {
    let (query, master) = match query.and_then(|query| query.query_type) {
        Some(
            QueryType::User(query)
            | QueryType::Admin(AdminLogQuery { admin_type: Some(AdminType::User(query)) }),
        ) => (query.user_type, false),
        Some(QueryType::Admin(AdminLogQuery { admin_type: Some(AdminType::Master(pipeline)) })) => {
            (Some(UserType::Pipeline(pipeline)), true)
        }
        _ => {
            return Err(Failure::unsupported(
                "a query that names no project, pipeline, job or datum",
            ));
        }
    };
    let filter = |datum: &Option<String>| tusk_pps::LogFilter {
        master,
        datum: datum.clone(),
        inputs: Vec::new(),
        since,
    };
    let of_pipelines = |keys: Vec<RepoKey>, datum| {
        Ok(keys
            .iter()
            .map(|key| call.pipeline_logs(&call.caller, key, filter(&datum)))
            .try_collect()?)
    };
    let readable = |project: Option<&str>| {
        Ok::<_, Failure>(
            call.pfs
                .read(|view| view.pipelines())?
                .into_iter()
                .map(|pipeline| pipeline.key)
                .filter(|key| {
                    project.is_none_or(|project| project == key.project) && call.reads(key)
                })
                .collect(),
        )
    };
    let of_set = |id: &str, datum| {
        let id = keys::commit_id(id)?;
        let opened = call
            .pfs
            .read(|view| view.job_set(id))?
            .into_iter()
            .filter(|job| call.reads(&job.key.repo))
            .map(|job| call.job_logs(&call.caller, &job.key, filter(&datum)));
        Ok(opened
            .filter(|reader| !matches!(reader, Err(tusk_pps::Error::DatumNotFound(..))))
            .try_collect()?)
    };
    match query
        .ok_or_else(|| Failure::invalid("the query must name a project, pipeline, job or datum"))?
    {
        UserType::Project(project) => of_pipelines(readable(Some(&project))?, None),
        UserType::Datum(datum) => of_pipelines(readable(None)?, Some(datum)),
        UserType::Pipeline(pipeline) => of_pipelines(vec![pipeline_key(Some(pipeline))?], None),
        UserType::PipelineDatum(query) => {
            of_pipelines(vec![pipeline_key(query.pipeline)?], Some(query.datum))
        }
        UserType::Job(id) => of_set(&id, None),
        UserType::JobDatum(query) => of_set(&query.job, Some(query.datum)),
        UserType::PipelineJob(query) => Ok(vec![call.job_logs(
            &call.caller,
            &pipeline_key(query.pipeline)?.commit(keys::commit_id(&query.job)?),
            filter(&None),
        )?]),
    }
}

fn response(message: pps::LogMessage) -> GetLogsResponse {
    let json = to_json(&message, Keys::Camel).unwrap_or_default();
    let text = |(key, value): (&String, &serde_json::Value)| {
        Some((key.clone(), value.as_str()?.to_owned().into()))
    };
    let object = prost_types::Struct {
        fields: json.as_object().into_iter().flatten().filter_map(text).collect(),
    };
    let verbatim = VerbatimLogMessage { line: json.to_string().into(), timestamp: message.ts };
    GetLogsResponse {
        response_type: Some(ResponseType::Log(LogMessage {
            verbatim: Some(verbatim),
            object: Some(object),
            native_timestamp: message.ts,
            pps_log_message: Some(message),
        })),
    }
}

fn get(call: &Call, request: GetLogsRequest, sink: &Sink<GetLogsResponse>) -> Outcome<()> {
    let filter = request.filter.clone().unwrap_or_default();
    let range = filter.time_range.unwrap_or_default();
    let (from, until) = (
        keys::time(range.from).unwrap_or_default(),
        keys::time(range.until).unwrap_or(Time(u64::MAX)),
    );
    let (is_backwards, times) = (from > until, from.min(until)..=from.max(until));
    let pattern = filter
        .regex
        .as_ref()
        .map(|regex| Regex::new(&regex.pattern).map(|pattern| (pattern, regex.negate)))
        .transpose()
        .map_err(|why| Failure::invalid(why.to_string()))?;
    let passes = |line: &tusk_pps::LogEntry| {
        times.contains(&line.time)
            && (line.user || !filter.user_logs_only)
            && pattern
                .as_ref()
                .is_none_or(|(pattern, negate)| pattern.is_match(&line.text) != *negate)
    };
    let mut readers = readers(call, request.query.clone(), *times.start())?;
    if request.tail {
        let watched = readers.iter().flat_map(LogReader::watch_keys).collect_vec();
        return call.follow(watched, sink, || {
            readers.iter_mut().try_fold(false, |more, reader| {
                Ok(more
                    | reader.read(&mut |job, line, datum| {
                        if passes(&line) {
                            sink.send(response(log_message(job, line, datum)))
                        } else {
                            Ok(())
                        }
                    })?)
            })
        });
    }

    let wanted =
        if filter.limit == 0 { u64::MAX } else { filter.limit.saturating_add(range.offset) };
    let (mut lines, mut count) = (BTreeMap::new(), 0u64);
    for reader in &mut readers {
        reader.read(&mut |job, line, datum| {
            count += 1;
            if passes(&line) {
                lines.insert(
                    if is_backwards { (!line.time.0, !count) } else { (line.time.0, count) },
                    log_message(job, line, datum),
                );
            }
            if lines.len() as u64 > wanted {
                lines.pop_last();
            }
            if lines.len() as u64 <= MAX_SORTED {
                Ok(())
            } else {
                Err(Failure::invalid(format!(
                    "more than {MAX_SORTED} lines match; give a limit or a time range"
                )))
            }
        })?;
    }
    let page = lines.into_values().skip(range.offset as usize).collect_vec();
    let (count, first) = (page.len() as u64, page.first().and_then(|line| keys::time(line.ts)));
    page.into_iter().try_for_each(|line| sink.send(response(line)))?;
    if !request.want_paging_hint {
        return Ok(());
    }
    let with = |range| {
        Some(GetLogsRequest {
            filter: Some(LogFilter { time_range: Some(range), ..filter.clone() }),
            ..request.clone()
        })
    };
    let onward = with(TimeRangeLogFilter { offset: range.offset + count, ..range });
    let back = first.and_then(|Time(first)| {
        with(match is_backwards {
            true => TimeRangeLogFilter {
                from: keys::timestamp(Time(first + 1)),
                until: None,
                offset: 0,
            },
            false => TimeRangeLogFilter {
                from: keys::timestamp(Time(first - 1)),
                until: keys::timestamp(Time(1)),
                offset: 0,
            },
        })
    });
    let (older, newer) = if is_backwards { (onward, back) } else { (back, onward) };
    sink.send(GetLogsResponse {
        response_type: Some(ResponseType::PagingHint(PagingHint { older, newer })),
    })
}
