//! Where files come from and go, and single datums.

use tusk_auth::Permission::*;
use tusk_pps::{DatumFile, Recipe, Verified};
use tusk_proto::{pfs, pps, v1::*};

use crate::{
    calls::{Call, Sink, limit},
    failure::Outcome,
    keys,
};

fn maker(tusk_pps::Maker { datum, job, digest, environment, version }: &tusk_pps::Maker) -> Maker {
    let image = version.as_ref().and_then(|version| {
        Some((tusk_pps::runner::image_name(&version.spec).to_owned(), version.image.clone()?.id))
    });
    let (image, image_id) = image.unwrap_or_default();
    let datum = Some(pps::Datum { job: Some(keys::job(job)), id: datum.to_string() });
    Maker {
        datum,
        pipeline_version: version.as_ref().map_or(0, |version| version.number),
        code_digest: digest.to_string(),
        environment: environment.map(|fingerprint| fingerprint.to_string()).unwrap_or_default(),
        image,
        image_id,
    }
}

fn file(file: &DatumFile) -> pfs::File {
    keys::commit(&file.commit).file(&file.path)
}

pub fn why(call: &Call, request: WhyRequest, sink: &Sink<Origin>) -> Outcome<()> {
    let asked = request.file.unwrap_or_default();
    call.why(
        &call.caller,
        &call.stored_snapshot(&asked.commit)?,
        &asked.path,
        limit(request.fan_in as i64),
        &mut |node| {
            sink.send(Origin {
                depth: node.depth,
                file: node.file.as_ref().map(file),
                size_bytes: node.size,
                input: node.file.map(|file| file.input).unwrap_or_default(),
                maker: node.maker.as_ref().map(maker),
                is_repeat: node.is_repeat,
                omitted: node.omitted,
                gap: node.gap,
            })
        },
    )
}

pub fn impact(call: &Call, asked: pfs::File, sink: &Sink<Effect>) -> Outcome<()> {
    call.impact(&call.caller, &call.stored_snapshot(&asked.commit)?, &asked.path, &mut |effect| {
        sink.send(match effect {
            tusk_pps::Effect::Read { .. } => return Ok(()),
            tusk_pps::Effect::File { commit, path, size } => Effect {
                file: Some(keys::commit(&commit).file(&path)),
                size_bytes: size,
                gap: String::new(),
            },
            tusk_pps::Effect::Gap(repo, gap) => {
                Effect { file: Some(keys::repo(&repo).commit("").file("")), size_bytes: 0, gap }
            }
        })
    })
}

pub fn inspect_run(call: &Call, datum: pps::Datum) -> Outcome<DatumRun> {
    let job = call.job_in_detail(&datum.job)?;
    let Recipe { maker: made, inputs, env, paths } = call.recipe(&call.caller, &job, &datum.id)?;
    Ok(DatumRun {
        maker: Some(maker(&made)),
        code: made
            .version
            .as_ref()
            .map(|version| keys::commit(&job.repo.of_kind("spec").commit(version.spec_commit))),
        transform: made.version.and_then(|version| version.spec.transform),
        inputs: inputs
            .into_iter()
            .map(|(input, is_empty)| datum_run::Input {
                file: Some(file(&input)),
                name: input.input,
                is_empty,
            })
            .collect(),
        env,
        paths,
    })
}

pub fn rerun(call: &Call, request: RerunDatumsRequest) -> Outcome<RerunDatumsResponse> {
    let (job, datums) = call.rerun_datums(
        &call.caller,
        &call.pipeline(&request.pipeline, RepoAddPipelineWriter)?,
        &request.paths,
    )?;
    Ok(RerunDatumsResponse { job: Some(keys::job(&job)), datums: datums as u64 })
}

pub fn verify(call: &Call, request: VerifyRequest, sink: &Sink<Verdict>) -> Outcome<()> {
    call.job(&request.job, RepoAddPipelineWriter)?;
    let send = |Verified { id, inputs, differing, differing_count, failure, unchecked }| {
        _ = sink.send(Verdict {
            datum_id: id.to_string(),
            inputs,
            differing,
            differing_count,
            failure,
            unchecked,
        })
    };
    Ok(call.verify(
        &call.job_in_detail(&request.job)?,
        limit(request.sample as i64),
        &|| sink.is_open(),
        &send,
    )?)
}
