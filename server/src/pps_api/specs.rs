//! The calls that take a spec.

use tusk_pps::{ApplyOptions, Proposal, Submitted};
use tusk_proto::{
    json::{self, Keys},
    pps::*,
    transaction::TransactionRequest,
    v1::submit_options::Mode,
};
use tusk_script::Helper;

use crate::{
    calls::Call,
    failure::{Failure, Outcome},
    submit::effective_json,
    transactions::perform,
};

/// Without the keys that are about the request.
fn spec_json(request: CreatePipelineRequest) -> Outcome<String> {
    let spec = CreatePipelineRequest { update: false, reprocess: false, dry_run: false, ..request };
    Ok(json::to_json(&spec, Keys::Camel)
        .map_err(|why| Failure::invalid(why.to_string()))?
        .to_string())
}

pub fn proposal(
    call: &Call,
    queued: &CreatePipelineTransaction,
) -> Outcome<(Proposal, ApplyOptions)> {
    let request = queued.create_pipeline_request.clone().unwrap_or_default();
    let options = ApplyOptions {
        mode: if request.update { Mode::Update } else { Mode::Create }.into(),
        reprocess: request.reprocess,
        ..Default::default()
    };
    Ok((
        call.propose(if queued.user_json.is_empty() {
            spec_json(request)?
        } else {
            queued.user_json.clone()
        })?,
        options,
    ))
}

pub fn create(call: &Call, mut request: CreatePipelineRequest) -> Outcome<()> {
    // The SDK sends nothing at all for `Spout()`.
    if request.input.is_none() {
        request.spout.get_or_insert_default();
    }
    let CreatePipelineRequest { update, reprocess, dry_run, .. } = request;
    create_from_json(
        call,
        CreatePipelineV2Request {
            create_pipeline_request_json: spec_json(request)?,
            dry_run,
            update,
            reprocess,
        },
    )
    .map(drop)
}

pub fn create_from_json(
    call: &Call,
    request: CreatePipelineV2Request,
) -> Outcome<CreatePipelineV2Response> {
    let CreatePipelineV2Request {
        create_pipeline_request_json: user_json,
        dry_run,
        update,
        reprocess,
    } = request;
    let mut queued = CreatePipelineTransaction {
        user_json,
        created_by: call.caller.name(),
        create_pipeline_request: Some(CreatePipelineRequest {
            update,
            reprocess,
            ..Default::default()
        }),
        ..Default::default()
    };
    if queued.user_json.is_empty() {
        return Err(Failure::invalid("the request holds no spec"));
    }
    let (proposal, options) = proposal(call, &queued)?;
    if dry_run || call.transaction.is_none() {
        let Submitted { applied, .. } = call.submit(
            &call.caller,
            &call.pfs.writer(),
            &[],
            vec![proposal],
            &ApplyOptions { dry_run, ..options },
        )?;
        return Ok(CreatePipelineV2Response {
            effective_create_pipeline_request_json: effective_json(&applied[0].version)?,
        });
    }
    let effective = spec_json(proposal.spec.request.clone())?;
    (queued.effective_json, queued.create_pipeline_request) = (
        effective.clone(),
        Some(CreatePipelineRequest { update, reprocess, ..proposal.spec.request }),
    );
    perform(call, TransactionRequest { create_pipeline_v2: Some(queued), ..Default::default() })?;
    Ok(CreatePipelineV2Response { effective_create_pipeline_request_json: effective })
}

pub fn render(_: &Call, request: RenderTemplateRequest) -> Outcome<RenderTemplateResponse> {
    let json = Helper::render(&request.template, &request.args)
        .map_err(|why| Failure::invalid(format!("cannot render the template: {why}")))?;
    Ok(RenderTemplateResponse {
        specs: tusk_pps::spec::parse_unchecked(&json).map_err(tusk_pps::Error::from)?,
        json,
    })
}
