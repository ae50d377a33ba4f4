//! The rules that a spec must meet whatever the store holds, and its defaults.

use itertools::Itertools;
use tusk_pfs::{CommitId, check_name};
use tusk_proto::{
    pfs::Project,
    pps::{CreatePipelineRequest, Transform},
};

use super::{SpecError, resources};
use crate::input::Inputs;

pub const EVERY_JOB: &str = "every_job";
const UNTIL_SUCCESS: &str = "until_success";
const MAX_NAME_LENGTH: usize = 51;
const MAX_WORKERS: u64 = 1024;

pub fn require(holds: bool, key: &str, why: impl std::fmt::Display) -> Result<(), SpecError> {
    if holds { Ok(()) } else { Err(SpecError::new(key, why)) }
}

/// Returns notes on what has no effect, or was not read as it is written.
pub fn complete(spec: &mut CreatePipelineRequest) -> Result<Vec<String>, SpecError> {
    let pipeline = spec.pipeline.as_mut().ok_or_else(|| {
        SpecError::new("pipeline", "request.Pipeline cannot be nil; add `pipeline: {name: NAME}`")
    })?;
    pipeline.project = Some(Project::new(pipeline.project_name()));
    check_pipeline_name(&pipeline.name)?;

    let transform = spec.transform.as_ref().ok_or_else(|| {
        SpecError::new(
            "transform",
            "must specify a transform, as in `transform: {cmd: [sh, run.sh]}`",
        )
    })?;
    check_transform(transform)?;

    if spec.output_branch.is_empty() {
        spec.output_branch = "master".into();
    }
    check_name(&spec.output_branch).map_err(|why| SpecError::new("output_branch", why))?;
    require(
        CommitId::parse(&spec.output_branch).is_none(),
        "output_branch",
        "it looks like a commit ID",
    )?;
    if spec.datum_tries == 0 {
        spec.datum_tries = 3;
    }
    if spec.reprocess_spec.is_empty() {
        spec.reprocess_spec = UNTIL_SUCCESS.into();
    }
    let is_known = [UNTIL_SUCCESS, EVERY_JOB].contains(&spec.reprocess_spec.as_str());
    require(is_known, "reprocess_spec", format!("it must be `{UNTIL_SUCCESS}` or `{EVERY_JOB}`"))?;
    let workers = spec.parallelism_spec.map_or(0, |parallelism| parallelism.constant);
    require(
        workers <= MAX_WORKERS,
        "parallelism_spec.constant",
        format!("it can be at most {MAX_WORKERS}"),
    )?;
    for (key, timeout) in [("datum_timeout", spec.datum_timeout), ("job_timeout", spec.job_timeout)]
    {
        require(
            timeout != Some(Default::default()),
            key,
            "it must be above zero; leave it out for no limit",
        )?;
    }
    require(
        spec.autoscaling || spec.idle_timeout.is_none(),
        "idle_timeout",
        "it needs `autoscaling: true`",
    )?;

    check_resident(spec)?;
    check_manner(spec)?;
    require(
        spec.egress_url() != Some(""),
        "egress",
        "it needs a `URL`, such as s3://BUCKET/FOLDER",
    )?;
    check_streamed_inputs(transform, &Inputs::compile(spec)?)?;
    let unused = [
        (
            "datum_set_spec",
            spec.datum_set_spec.is_some(),
            "datums are batched by their measured time",
        ),
        (
            "autoscaling",
            spec.is_resident() && spec.autoscaling,
            "a service or spout always has one worker",
        ),
        (
            "job_timeout",
            spec.is_resident() && spec.job_timeout.is_some(),
            "a service or spout runs until it is stopped",
        ),
        (
            "transform.err_stdin",
            !transform.err_stdin.is_empty() && transform.err_cmd.is_empty(),
            "there is no `err_cmd` to read it",
        ),
        ("transform.debug", transform.debug, "the worker always logs its tries"),
        ("transform.dockerfile", !transform.dockerfile.is_empty(), "Tusk builds no images"),
    ];
    let unused = unused
        .iter()
        .filter(|(_, is_set, _)| *is_set)
        .map(|(key, _, why)| format!("`{key}` has no effect, since {why}"));
    Ok(resources::check(spec)?.into_iter().chain(unused).collect())
}

/// Each of these decides how the command is started, so a spec can have one.
fn check_manner(spec: &CreatePipelineRequest) -> Result<(), SpecError> {
    let has = |key: fn(&Transform) -> bool| spec.transform.as_ref().is_some_and(key);
    let manners = [
        ("service", spec.service.is_some()),
        ("spout", spec.spout.is_some()),
        ("s3_out", spec.s3_out),
        ("gang", spec.gang > 0),
        ("transform.datum_batching", has(|transform| transform.datum_batching)),
        ("transform.datum_stream", has(|transform| transform.datum_stream)),
    ];
    let mut chosen = manners.into_iter().filter(|(_, is_set)| *is_set);
    if let Some(((first, _), (second, _))) = chosen.next().zip(chosen.next()) {
        return Err(SpecError::new(
            second,
            format!("it cannot be combined with `{first}`; remove one of them"),
        ));
    }
    let gangs = spec.parallelism_spec.map_or(1, |parallelism| parallelism.constant.max(1));
    require(
        spec.gang.saturating_mul(gangs) <= MAX_WORKERS,
        "gang",
        format!("all gangs together can have at most {MAX_WORKERS} workers"),
    )
}

fn check_streamed_inputs(transform: &Transform, inputs: &Inputs) -> Result<(), SpecError> {
    let key = "transform.streamed_inputs";
    let input_names = || inputs.leaves.iter().map(|leaf| &leaf.name).unique();
    for name in &transform.streamed_inputs {
        require(
            transform.datum_stream || transform.datum_batching,
            key,
            "it needs `datum_stream` or `datum_batching`",
        )?;
        require(
            input_names().contains(name),
            key,
            format!("no input is named {name}; the inputs are {}", input_names().join(", ")),
        )?;
    }
    Ok(())
}

/// For services and spouts.
fn check_resident(spec: &CreatePipelineRequest) -> Result<(), SpecError> {
    if !spec.is_resident() {
        return Ok(());
    }
    require(
        spec.service.is_none() || spec.spout.is_none(),
        "service",
        "a spout's port goes in `spout.service`",
    )?;
    let kind = if spec.spout.is_some() { "spouts" } else { "services" };
    let is_single = spec.parallelism_spec.is_none_or(|parallelism| parallelism.constant <= 1);
    require(
        is_single,
        "parallelism_spec",
        format!("{kind} can only be run with a constant parallelism of 1"),
    )?;
    let unfit = [
        ("egress", spec.egress.is_some()),
        (
            "input",
            spec.spout.is_some()
                && spec.input.as_ref().is_some_and(|input| !input.leaves().is_empty()),
        ),
    ];
    unfit
        .into_iter()
        .try_for_each(|(key, is_set)| require(!is_set, key, format!("{kind} cannot have it")))?;
    let Some(service) = spec.exposed_service() else { return Ok(()) };
    let (key, ports) = (
        if spec.spout.is_some() { "spout.service" } else { "service" },
        [service.internal_port, service.external_port],
    );
    require(
        ports != [0, 0] && ports.iter().all(|port| u16::try_from(*port).is_ok()),
        key,
        "it needs an `external_port` or an `internal_port`, from 1 to 65535",
    )?;
    require(
        ["", "NodePort", "ClusterIP", "LoadBalancer"].contains(&service.r#type.as_str()),
        key,
        "its `type` must be NodePort, ClusterIP or LoadBalancer",
    )
}

fn check_pipeline_name(name: &str) -> Result<(), SpecError> {
    let key = "pipeline.name";
    require(!name.is_empty(), key, "must specify a name")?;
    let excess = name.len().saturating_sub(MAX_NAME_LENGTH);
    require(
        excess == 0,
        key,
        format!("it is {excess} characters longer than the {MAX_NAME_LENGTH} max"),
    )?;
    check_name(name).map_err(|why| SpecError::new(key, why))?;
    require(name.starts_with(char::is_alphanumeric), key, "it must start with a letter or a digit")
}

fn check_transform(transform: &Transform) -> Result<(), SpecError> {
    let Transform { image, cmd, err_cmd, env, working_dir, user, .. } = transform;
    let is_word =
        |text: &str| !text.starts_with('-') && text.chars().all(|next| next.is_ascii_graphic());
    require(
        is_word(image),
        "transform.image",
        "it is no image's name; write one such as `python:3.13`",
    )?;
    require(is_word(user), "transform.user", "write a name or a number, perhaps with `:GROUP`")?;
    require(
        cmd.first().is_some_and(|program| !program.is_empty()),
        "transform.cmd",
        "nothing to run: no transform.cmd",
    )?;
    for (name, value) in env {
        let is_valid = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
        require(
            is_valid,
            &format!("transform.env.{name}"),
            "a variable needs a name with no `=`, and can hold no NUL",
        )?;
    }
    require(
        !cmd.iter().chain(err_cmd).chain([working_dir]).any(|word| word.contains('\0')),
        "transform",
        "a command can hold no NUL",
    )
}
