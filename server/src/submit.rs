//! Decodes a `Submit` stream into writes and proposals, and lands them together.

use itertools::Itertools;
use tonic::Status;
use tusk_auth::Permission::*;
use tusk_pfs::{Changes, Commit, Write, blobs::Writer, tree};
use tusk_pps::{Applied, Pipelines, Submitted};
use tusk_proto::{
    json::{self, Keys},
    v1::{
        Pieces, PipelineResult, SubmitOptions, SubmitRequest, SubmitResponse, Target, TargetResult,
        piece::Action, pipeline_result::Change, submit_request::Body,
    },
};

use crate::{
    calls::Call,
    failure::{Failure, Outcome},
    keys,
    pfs_api::fetch_into,
};

/// Each part of a stream holds some memory until the end.
const MAX_PARTS: usize = 2048;

pub fn submit(
    call: &Call,
    messages: impl Iterator<Item = Result<SubmitRequest, Status>>,
) -> Outcome<SubmitResponse> {
    let mut bodies = messages.filter_map_ok(|message| message.body).peekable();
    let options = match bodies.next_if(|first| matches!(first, Ok(Body::Options(_)))) {
        Some(Ok(Body::Options(options))) => options,
        _ => SubmitOptions::default(),
    };
    let writer = if options.dry_run {
        Writer::for_dry_run(call.pfs.blobs.clone())
    } else {
        call.pfs.writer()
    };
    let (mut writes, mut proposals) = (Vec::new(), Vec::new());
    let mut directories = Vec::new();

    // The end is a part too.
    for _ in 0..=MAX_PARTS {
        let part = bodies.next().ok_or_else(|| Status::cancelled("the stream was cut short"))??;
        let is_mirror = matches!(part, Body::Target(Target { mirror: Some(_), .. }));
        let mut files = || {
            let mut changes = Changes::new(&call.pfs, &writer);
            if options.dry_run && is_mirror {
                changes.discard_content();
            }
            while let Some(Ok(Body::Files(pieces))) =
                bodies.next_if(|next| matches!(next, Ok(Body::Files(_))))
            {
                stage(call, &mut changes, pieces)?;
            }
            Ok::<_, Failure>(changes.finish()?)
        };
        match part {
            Body::Options(_) => {
                return Err(Failure::invalid("options must be the first message of the stream"));
            }
            Body::Target(Target { commit, mirror, create_repo }) => {
                let target = keys::commit_ref(&commit)?;
                match create_repo {
                    true => call.pfs.read(|view| {
                        call.caller.require_or_create(view, &target.repo, RepoWrite)
                    })?,
                    false => call.require(&target.repo, RepoWrite)?,
                }
                call.pfs.check_writable(&target, create_repo)?;
                let expected = mirror.map(|mirror| {
                    let hash = mirror.hash[..]
                        .try_into()
                        .map_err(|_| Failure::invalid("a hash has 32 bytes"))?;
                    Ok::<_, Failure>((mirror.directory, tusk_format::Hash(hash)))
                });
                let mirror = expected.transpose()?;
                directories.push(mirror.as_ref().map(|(directory, _)| directory.clone()));
                writes.push(Write {
                    target,
                    changes: files()?,
                    create_repo,
                    is_optional: mirror.is_some(),
                    mirror,
                    author: call.caller.name(),
                });
            }
            Body::Spec(json) => {
                let mut proposal = call.propose(json)?;
                call.pfs.read(|view| call.authorize(view, &call.caller, &proposal))?;
                proposal.code = Some(files()?.apply(&writer, tree::Tree::default())?);
                proposals.push(proposal);
            }
            Body::Files(_) => return Err(Failure::invalid("files came before any target or spec")),
            Body::End(_) => {
                let Submitted { written, applied, forecasts } =
                    call.submit(&call.caller, &writer, &writes, proposals, &options)?;
                return Ok(SubmitResponse {
                    targets: written
                        .iter()
                        .zip(directories)
                        .map(|(written, directory)| target_result(&writer, written, directory))
                        .try_collect()?,
                    pipelines: applied
                        .iter()
                        .map(|applied| {
                            pipeline_result(call, options.plan.then_some(&writer), applied)
                        })
                        .try_collect()?,
                    forecasts,
                });
            }
        }
    }
    Err(Failure::invalid(format!("one change can have at most {MAX_PARTS} targets and specs")))
}

fn stage(call: &Call, changes: &mut Changes, Pieces { pieces }: Pieces) -> Outcome<()> {
    for piece in pieces {
        match piece.action() {
            Action::Delete => changes.delete(&piece.path)?,
            Action::Link | Action::Pipe => {
                return Err(Failure::invalid("links and pipes are for workers"));
            }
            action if !piece.source.is_empty() => fetch_into(
                call,
                changes,
                &piece.path,
                &piece.source,
                piece.recursive,
                action == Action::Append,
            )?,
            action => {
                if !piece.path.is_empty() {
                    changes.write(&piece.path, piece.executable, action == Action::Append)?;
                }
                changes.data(piece.data)?;
            }
        }
    }
    Ok(())
}

fn target_result(
    writer: &Writer,
    commit: &Commit,
    mirrored: Option<String>,
) -> Outcome<TargetResult> {
    let directory = mirrored
        .map(|path| tree::directory(writer, commit.tree.unwrap_or_default(), &path))
        .transpose()?;
    Ok(TargetResult {
        commit: Some(keys::commit(&commit.key)),
        mirror_hash: directory.map(|tree| tree.hash.0.to_vec()).unwrap_or_default().into(),
    })
}

pub fn effective_json(version: &tusk_pps::Version) -> Outcome<String> {
    let json = json::to_json(&version.spec, Keys::Camel)
        .map_err(|error| Status::internal(error.to_string()))?;
    Ok(json.to_string())
}

/// With the writer that holds its code, it also tells what an update changes.
fn pipeline_result(
    call: &Call,
    writer: Option<&Writer>,
    applied: &Applied,
) -> Outcome<PipelineResult> {
    let Applied { pipeline, version, change, kept_datums, environment_changes, last_job, notes } =
        applied;
    const LISTED_FILES: usize = 50;
    let (mut old_spec_json, mut changed_code) = Default::default();
    if let Some(writer) = writer.filter(|_| *change == Change::Updated) {
        let old = call.pfs.read(|view| view.version(&pipeline.key, version.number - 1))?;
        let changes = tree::diff(writer, "/", old.code, version.code)
            .filter_ok(|change| !change.is_directory());
        (old_spec_json, changed_code) = (
            effective_json(&old)?,
            changes.map_ok(|change| change.path).take(LISTED_FILES).try_collect()?,
        );
    }
    Ok(PipelineResult {
        old_spec_json,
        changed_code,
        pipeline: Some(keys::pipeline(&pipeline.key)),
        change: (*change).into(),
        version: version.number,
        kept_datums: *kept_datums,
        environment_changes: environment_changes.clone(),
        notes: notes.clone(),
        effective_spec_json: effective_json(version)?,
        job_id: last_job.as_ref().map(|job| job.key.id.to_string()).unwrap_or_default(),
        job_ended: last_job.as_ref().is_some_and(|job| job.has_ended()),
    })
}
