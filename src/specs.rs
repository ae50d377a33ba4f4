//! The commands that take specs.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use itertools::Itertools;
use tusk_client::{
    ignore_rules::{ContentKind, IgnoreRules},
    walk::Walk,
};
use tusk_pps::spec;
use tusk_proto::{
    pps::*,
    v1::{
        PipelineResult, SubmitOptions, SubmitResponse, pipeline_result::Change,
        submit_options::Mode,
    },
};

use crate::{
    ignore_flags::{ExclusionReport, IgnoreFlags},
    output::{self, Encoding, pretty},
    progress::Meter,
    session::Session,
    spec_file::{self, LocalSpec, read_text},
};

#[derive(Args)]
pub struct Sources {
    /// A YAML or JSON file of specs, an http(s) URL, or - for stdin
    #[arg(short, long = "file", value_name = "SPEC", default_value = "-")]
    files: Vec<PathBuf>,
    /// A Jsonnet template that gives the specs
    #[arg(long, value_name = "FILE", conflicts_with = "files")]
    jsonnet: Option<PathBuf>,
    /// An argument of the template's function
    #[arg(long, value_name = "NAME=VALUE", requires = "jsonnet")]
    arg: Vec<String>,
    #[command(flatten)]
    ignore: IgnoreFlags,
}

impl Sources {
    /// With a session, a spec may leave to the server's defaults what it needs.
    pub fn load(&self, session: Option<&Session>) -> Result<Vec<LocalSpec>> {
        let ignore_patterns = self.ignore.compile_patterns()?;
        let mut specs = self.read_specs(session)?;
        for spec in &mut specs {
            spec.ignore_patterns = ignore_patterns.clone();
        }
        Ok(specs)
    }

    fn read_specs(&self, session: Option<&Session>) -> Result<Vec<LocalSpec>> {
        let Some(path) = &self.jsonnet else { return spec_file::load(&self.files, session) };
        let pair = |text: &String| {
            text.split_once('=')
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .with_context(|| format!("--arg {text}: expected NAME=VALUE"))
        };
        let arguments: BTreeMap<_, _> = self.arg.iter().map(pair).try_collect()?;
        let json = tusk_script::jsonnet::render(
            &path.to_string_lossy(),
            &spec_file::read_source(path)?,
            &arguments,
            path.parent(),
        );
        spec_file::parse(
            path,
            &json.with_context(|| format!("cannot render {}", path.display()))?,
            session,
        )
    }
}

#[derive(Args)]
struct Specs {
    #[command(flatten)]
    sources: Sources,
    /// Check everything, print the specs with their defaults, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// A spec can ask for `update`, `reprocess` or `dry_run` itself. All specs of a call are one change,
/// so they must agree.
fn asked_for(
    specs: &[LocalSpec],
    key: &str,
    flag: fn(&CreatePipelineRequest) -> bool,
) -> Result<bool> {
    let asking = specs.iter().filter(|local| flag(&local.spec.request)).count();
    ensure!(
        asking == 0 || asking == specs.len(),
        "only some of the specs set `{key}`; set it in all or none, or send them separately"
    );
    Ok(asking > 0)
}

pub fn send(
    session: &Session,
    specs: &[LocalSpec],
    options: SubmitOptions,
) -> Result<SubmitResponse> {
    let ((client, project), meter) = (session.open()?, Meter::new("uploaded", true));
    let progress = |files, bytes| meter.add(files, bytes);
    let mut submission = client.submit(options, false, &progress)?;
    let mut report = ExclusionReport::default();
    for spec in specs {
        let walk_code = |code: &Path| {
            Walk::new(code, IgnoreRules::new(ContentKind::Code, &spec.ignore_patterns))
        };
        spec.send(&mut submission, project, walk_code, &mut report)?;
    }
    let response = submission.finish()?;
    drop(meter);
    report.print_notes();
    print_notes(&response.pipelines);
    Ok(response)
}

/// The pipeline keeps the code that it has.
fn send_json(session: &Session, spec: &LocalSpec, update: bool, reprocess: bool) -> Result<()> {
    let (client, project) = session.open()?;
    let request = CreatePipelineV2Request {
        create_pipeline_request_json: spec.json(project),
        dry_run: false,
        update,
        reprocess,
    };
    session.queued(client.call(client.pps().create_pipeline_v2(request))).map(drop)
}

impl Specs {
    fn submit(
        &self,
        session: &Session,
        mode: Mode,
        reprocess: bool,
    ) -> Result<Vec<PipelineResult>> {
        let specs = self.sources.load(Some(session))?;
        let mode = if mode == Mode::Create && asked_for(&specs, "update", |spec| spec.update)? {
            Mode::Update
        } else {
            mode
        };
        let reprocess = reprocess || asked_for(&specs, "reprocess", |spec| spec.reprocess)?;
        let dry_run = self.dry_run || asked_for(&specs, "dry_run", |spec| spec.dry_run)?;

        if !dry_run && session.transaction()?.is_some() {
            ensure!(
                mode != Mode::Apply && specs.iter().all(|spec| spec.code.is_none()),
                "a transaction can hold neither `apply` nor `transform.code`; finish or stop it first"
            );
            return specs
                .iter()
                .try_for_each(|spec| send_json(session, spec, mode == Mode::Update, reprocess))
                .map(|()| Vec::new());
        }
        let results = send(
            session,
            &specs,
            SubmitOptions { mode: mode.into(), reprocess, dry_run, ..Default::default() },
        )?
        .pipelines;
        if dry_run {
            results
                .iter()
                .try_for_each(|result| output::say(pretty(&result.effective_spec_json)))?;
            return Ok(Vec::new());
        }
        for PipelineResult { pipeline, kept_datums, .. } in
            results.iter().filter(|result| result.kept_datums > 0)
        {
            output::note(format_args!(
                "{}: the old code's output is kept for {}, until their inputs change. To run them again, add --reprocess or use `tusk apply`.",
                pipeline.clone().unwrap_or_default().name,
                output::count(*kept_datums, "datum"),
            ));
        }
        Ok(results)
    }
}

pub fn print_notes(results: &[PipelineResult]) {
    for result in results {
        let name = result.pipeline.clone().unwrap_or_default().name;
        result.notes.iter().for_each(|note| output::note(format_args!("{name}: {note}.")));
    }
}

/// Create pipelines from a spec file
#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    specs: Specs,
}

impl Create {
    pub fn run(self, session: &Session) -> Result<()> {
        self.specs.submit(session, Mode::Create, false).map(drop)
    }
}

#[derive(Args)]
struct Changed {
    #[command(flatten)]
    specs: Specs,
    /// Run every datum again
    #[arg(long)]
    reprocess: bool,
}

/// Give pipelines a new version. Unchanged datums keep the old code's output
#[derive(Args)]
pub struct Update {
    #[command(flatten)]
    changed: Changed,
}

impl Update {
    pub fn run(self, session: &Session) -> Result<()> {
        self.changed.specs.submit(session, Mode::Update, self.changed.reprocess).map(drop)
    }
}

/// Make the server's pipelines match a spec file, and run what that needs
#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    changed: Changed,
}

impl Apply {
    pub fn run(self, session: &Session) -> Result<()> {
        for result in self.changed.specs.submit(session, Mode::Apply, self.changed.reprocess)? {
            let change = match result.change() {
                Change::Unchanged if !result.environment_changes.is_empty() => {
                    format!(
                        "environment changed ({})",
                        output::one_line(&result.environment_changes)
                    )
                }
                Change::Unchanged => "unchanged".into(),
                Change::Created => "created".into(),
                Change::Updated => format!("updated to version {}", result.version),
            };
            output::say(format_args!("{}: {change}", result.pipeline.unwrap_or_default().name))?;
        }
        Ok(())
    }
}

/// Check specs as far as that can be done with no server
#[derive(Args)]
pub struct Validate {
    #[command(flatten)]
    sources: Sources,
}

impl Validate {
    pub fn run(self, _: &Session) -> Result<()> {
        for local in self.sources.load(None)? {
            local
                .spec
                .notes
                .iter()
                .for_each(|note| output::note(format_args!("{}: {note}.", local.name())));
        }
        Ok(())
    }
}

/// Print the JSON Schema of specs, for editors
#[derive(Args)]
pub struct Schema;

impl Schema {
    pub fn run(self, _: &Session) -> Result<()> {
        output::say(format_args!("{:#}", spec::json_schema()))
    }
}

/// Change a pipeline's spec in an editor, and update the pipeline
#[derive(Args)]
pub struct Edit {
    name: String,
    /// [default: $EDITOR, or vim]
    #[arg(long, env = "EDITOR", default_value = "vim", hide_env = true, hide_default_value = true)]
    editor: String,
    /// The form to edit
    #[arg(short, long, value_enum, default_value = "json")]
    output: Encoding,
    /// Run every datum again
    #[arg(long)]
    reprocess: bool,
}

impl Edit {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let stored = client
            .call(client.pps().inspect_pipeline(InspectPipelineRequest {
                pipeline: Some(Pipeline::new(project, &self.name)),
                details: false,
            }))?
            .user_spec_json;
        let (before, suffix) = match self.output {
            Encoding::Json => (pretty(&stored) + "\n", ".json"),
            Encoding::Yaml => (
                serde_saphyr::to_string(&serde_json::from_str::<serde_json::Value>(&stored)?)?,
                ".yaml",
            ),
        };
        let mut file = tempfile::Builder::new().suffix(suffix).tempfile()?.into_temp_path();
        std::fs::write(&file, &before)?;
        let status = std::process::Command::new("sh")
            .args(["-c", &format!("{} \"$0\"", self.editor)])
            .arg(&file)
            .status()?;
        ensure!(status.success(), "the editor has failed, so the pipeline is unchanged");
        let after = read_text(&file, spec::MAX_FILE_BYTES as u64)?;
        if after == before && !self.reprocess {
            return output::say("Pipeline unchanged, no update will be performed.");
        }
        let update = || {
            let spec = spec_file::parse_specs(&after, Some(session))?
                .into_iter()
                .exactly_one()
                .ok()
                .context("the file must hold one spec")?;
            let local = LocalSpec { spec, code: None, ignore_patterns: Default::default() };
            let [old, new] = [&stored, &local.json(project)]
                .map(|json| serde_json::from_str::<serde_json::Value>(json).unwrap_or_default());
            ensure!(
                local.name() == self.name && new["pipeline"]["project"]["name"] == project,
                "a pipeline keeps its name and project; `tusk create pipeline` makes another"
            );
            send_json(session, &local, true, self.reprocess)?;
            if old["transform"] != new["transform"] && !self.reprocess {
                output::note(
                    "The old code's output is kept until its inputs change. To run all datums again, use `tusk rerun pipeline --reprocess`.",
                );
            }
            Ok(())
        };
        update().with_context(|| {
            file.disable_cleanup(true);
            format!("your edit is kept in {}", file.display())
        })
    }
}
