use itertools::Itertools;
use tonic::Streaming;
use tusk_pfs::{CommitKey, journal::Order};
use tusk_pps::{DatumFile, DatumView, META};
use tusk_proto::pps::{create_datum_request::Body, *};

use crate::{
    calls::{Call, Sink, by_name, incoming, limit},
    failure::{Failure, Outcome},
    keys,
};

const DEFAULT_BATCH: usize = 100;

fn datum_info(job: Option<&CommitKey>, datum: DatumView) -> DatumInfo {
    let file = |DatumFile { commit, path, item, .. }| {
        keys::file_info(keys::commit(&commit).file(&path), None, item)
    };
    DatumInfo {
        datum: Some(Datum { job: datum.job.as_ref().map(keys::job), id: datum.id.to_string() }),
        state: datum.state.into(),
        stats: datum.stats.map(Into::into),
        pfs_state: job.map(|job| {
            keys::commit(&job.repo.of_kind(META).commit(job.id)).file(&format!("/pfs/{}", datum.id))
        }),
        data: datum.files.into_iter().map(file).collect(),
        reason: datum.reason,
        image_id: datum.image_id,
        cause: datum.cause,
    }
}

pub fn inspect(call: &Call, request: InspectDatumRequest) -> Outcome<DatumInfo> {
    let datum = request.datum.unwrap_or_default();
    let job = call.job_in_detail(&datum.job)?;
    Ok(datum_info(Some(&job), call.datums(&job)?.get(&datum.id)?))
}

pub fn list(call: &Call, request: ListDatumRequest, sink: &Sink<DatumInfo>) -> Outcome<()> {
    let datums = match request.input.filter(|input| *input != Input::default()) {
        Some(input) => call.preview(&call.caller, input)?,
        None => call.datums(&call.job_in_detail(&request.job)?)?,
    };
    let marker = (!request.pagination_marker.is_empty())
        .then(|| request.pagination_marker.parse())
        .transpose();
    let marker = marker.map_err(|_| Failure::invalid("the pagination marker is not a datum ID"))?;
    let states = request.filter.unwrap_or_default().state;
    let wanted = datums
        .list(marker, by_name(request.reverse))
        .filter_ok(|datum| states.is_empty() || states.contains(&datum.state.into()));
    wanted.take(limit(request.number)).try_for_each(|datum| {
        sink.send(datum_info(datums.job.as_ref().map(|job| &job.key), datum?))
    })
}

pub fn create(
    call: &Call,
    requests: Streaming<CreateDatumRequest>,
    sink: &Sink<DatumInfo>,
) -> Outcome<()> {
    let mut requests = incoming(requests).map_ok(|request| request.body);
    let Some(Some(Body::Start(StartCreateDatumRequest { input, mut number }))) =
        requests.next().transpose()?
    else {
        return Err(Failure::invalid("first message must be a StartCreateDatumRequest message"));
    };
    let datums = call.preview(&call.caller, input.unwrap_or_default())?;
    let mut rest = datums.list(None, Order::Ascending).peekable();
    loop {
        rest.by_ref()
            .take(if number > 0 { number as usize } else { DEFAULT_BATCH })
            .try_for_each(|datum| sink.send(datum_info(None, datum?)))?;
        match rest.peek().and_then(|_| requests.next()).transpose()? {
            None => return Ok(()),
            Some(Some(Body::Continue(more))) => number = more.number,
            Some(_) => {
                return Err(Failure::invalid(
                    "subsequent messages must be a ContinueCreateDatumRequest message",
                ));
            }
        }
    }
}
