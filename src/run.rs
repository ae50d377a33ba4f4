//! `tusk run`: the whole job in one command, with the server inside it.

use std::{
    collections::HashMap,
    fs,
    num::NonZeroU16,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use itertools::Itertools;
use serde_json::{Value, json};
use tusk_client::{
    Client, Error,
    mirror::Push,
    run_directories::{DirectoryRole, RunDirectories},
    unmatched_input::PipelineRun,
};
use tusk_proto::{
    DEFAULT_PROJECT, USER_REPO,
    pfs::Repo,
    pps::{Input, JobInfo, JobState},
    v1::{SubmitOptions, SubmitResponse, submit_options::Mode},
};

use crate::{
    engine::{Engine, Runner, TakeOverFlag},
    ignore_flags::{ExclusionReport, IgnoreFlags},
    local_path::{create_local_path_parser, parse_local_path},
    output,
    progress::Meter,
    run_outputs::write_outputs,
    session::Session,
    spec_file::{self, LocalSpec},
    waiting,
};

/// Another run may commit to an input while this one works out its own changes.
const CONFLICT_TRIES: usize = 5;

#[derive(Clone)]
pub struct Binding {
    pub name: String,
    pub folder: PathBuf,
}

impl FromStr for Binding {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, folder) = text
            .split_once('=')
            .filter(|(name, folder)| !name.is_empty() && !folder.is_empty())
            .context("expected NAME=FOLDER")?;
        Ok(Self { name: name.into(), folder: parse_local_path(folder.into())? })
    }
}

/// Run pipelines on local folders, with no server. A second run does only what has changed
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Run {
    #[command(subcommand)]
    other: Option<Other>,

    /// A YAML or JSON file of specs
    #[arg(short, long = "file", value_name = "SPEC", required = true)]
    files: Vec<PathBuf>,
    /// Mirror a folder into a repo
    #[arg(long = "in", value_name = "REPO=FOLDER", num_args = 1..)]
    inputs: Vec<Binding>,
    /// Write a pipeline's output to a folder, leaving other files there alone. The folder - prints it
    #[arg(long = "out", value_name = "PIPELINE=FOLDER", num_args = 1..)]
    outputs: Vec<Binding>,
    /// Let outputs replace files that Tusk did not write, or that were edited since
    #[arg(long)]
    overwrite: bool,
    /// Remove output files even if that is because a glob matches no file of a non-empty input
    #[arg(long)]
    allow_empty: bool,
    #[command(flatten)]
    ignore: IgnoreFlags,
    /// Where history and results are kept
    #[arg(long, default_value = ".tusk", value_name = "STATE", value_parser = create_local_path_parser())]
    dir: PathBuf,
    /// Workers for each spec that sets no parallelism [default: one per core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroU16>,
    /// Run every datum again
    #[arg(long)]
    reprocess: bool,
    /// Show what would change and run, and do nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    take_over: TakeOverFlag,
    #[command(flatten)]
    engine: Engine,
}

#[derive(Subcommand)]
enum Other {
    Cron(crate::pipeline::RunCron),
}

/// Returns the repos and branches that `local` reads in the default project, where `--in` writes.
fn repos_read(local: &LocalSpec) -> Vec<(&str, &str)> {
    let request = &local.spec.request;
    let own_project =
        request.pipeline.as_ref().map_or(DEFAULT_PROJECT, |pipeline| pipeline.project_name());
    let mut read = Vec::new();
    for pfs in request.input.iter().flat_map(Input::leaves).flat_map(|leaf| &leaf.pfs) {
        let project = if pfs.project.is_empty() { own_project } else { &pfs.project };
        let branch = if pfs.branch.is_empty() { "master" } else { &pfs.branch };
        if project == DEFAULT_PROJECT {
            read.push((pfs.repo.as_str(), branch));
        }
    }
    read
}

/// A run is to work on all that is there now, so each input reads the branch that its trigger watches.
fn drop_triggers(local: &mut LocalSpec) -> Result<()> {
    fn visit(input: &mut Value) {
        match input {
            Value::Array(arms) => arms.iter_mut().for_each(visit),
            Value::Object(keys) => match keys.remove("trigger") {
                Some(trigger) if trigger.as_object().is_some_and(|keys| !keys.is_empty()) => {
                    keys.insert(
                        "branch".into(),
                        trigger["branch"].as_str().unwrap_or_default().into(),
                    );
                }
                _ => keys.values_mut().for_each(visit),
            },
            _ => {}
        }
    }
    let mut written = local.spec.written.clone();
    written.get_mut("input").into_iter().for_each(visit);
    if written != local.spec.written {
        local.spec = tusk_pps::spec::parse(&written.to_string())?.remove(0);
    }
    Ok(())
}

impl Run {
    pub fn run(self, session: &Session) -> Result<()> {
        if let Some(Other::Cron(cron)) = self.other {
            return cron.run(session);
        }
        let mut specs = spec_file::load(&self.files, None)?;
        let workers = self.jobs.map_or_else(
            || std::thread::available_parallelism().map_or(1, usize::from),
            |jobs| jobs.get().into(),
        );
        for LocalSpec { spec, .. } in specs.iter_mut().filter(|local| {
            local.spec.request.parallelism_spec.is_none() && !local.spec.request.is_resident()
        }) {
            spec.written["parallelism_spec"] = json!({ "constant": workers });
        }
        specs.iter_mut().try_for_each(drop_triggers)?;
        self.check(&specs)?;
        let directories = self.resolve_directories(&specs)?;

        let store_access = self.take_over.get_store_access(self.dry_run);
        self.engine
            .with_server(&self.dir, store_access, |client| self.work(client, &specs, &directories))
    }

    /// Finds mistakes in the command before anything is changed.
    fn check(&self, specs: &[LocalSpec]) -> Result<()> {
        ensure!(
            self.engine.runner != Runner::Kubernetes,
            "`tusk run` works on this machine; for pods, use `tusk serve` and `tusk apply`"
        );
        let names = specs.iter().map(LocalSpec::name).collect_vec();
        if let Some(spec) =
            specs.iter().find(|local| local.spec.request.dry_run || local.spec.request.reprocess)
        {
            bail!(
                "the spec of {} sets `dry_run` or `reprocess`, which `tusk run` does not take from a spec; remove it",
                spec.name()
            );
        }
        for Binding { name, folder } in &self.inputs {
            fs::read_dir(folder)
                .map_err(Error::reading(folder))
                .with_context(|| format!("--in {name}"))?;
            ensure!(
                !names.contains(&name.as_str()),
                "--in {name}: that is a pipeline, and only it writes to its repo"
            );
            branch_read(specs, name)?;
        }
        if let Some(name) = self.inputs.iter().map(|input| &input.name).duplicates().next() {
            bail!("--in {name} is given twice; a repo mirrors one folder");
        }
        for Binding { name, folder } in &self.outputs {
            ensure!(
                names.contains(&name.as_str()),
                "--out {name}: no spec has that name; the pipelines are {}",
                names.join(", ")
            );
            ensure!(
                names.iter().filter(|other| **other == name).count() == 1,
                "--out {name}: several projects have a spec of that name; run each project's specs in a command of its own"
            );
            ensure!(
                !folder.exists() || folder.is_dir(),
                "--out {name}: {} is not a folder",
                folder.display()
            );
        }
        Ok(())
    }

    fn resolve_directories(&self, specs: &[LocalSpec]) -> Result<RunDirectories> {
        let mut directories = Vec::new();
        directories
            .extend(self.engine.get_store_directory().map(|store| (DirectoryRole::State, store)));
        for input in &self.inputs {
            directories.push((DirectoryRole::Input, &input.folder));
        }
        for code in specs.iter().flat_map(|spec| &spec.code) {
            directories.push((DirectoryRole::Code, code));
        }
        for output in self.outputs.iter().filter(|output| output.folder != Path::new("-")) {
            directories.push((DirectoryRole::Output, &output.folder));
        }
        let patterns = self.ignore.compile_patterns()?;
        Ok(RunDirectories::new(&self.dir, directories, patterns, self.overwrite)?)
    }

    fn work(
        &self,
        client: &Client,
        specs: &[LocalSpec],
        directories: &RunDirectories,
    ) -> Result<()> {
        let is_conflict = |error: &anyhow::Error| {
            error.downcast_ref().and_then(Error::code) == Some(tonic::Code::Aborted)
        };
        let tries = (0..CONFLICT_TRIES).map(|_| self.submit(client, specs, directories));
        let response = tries
            .take_while_inclusive(|tried| tried.as_ref().is_err_and(is_conflict))
            .last()
            .expect("there is a first try")?;
        self.report_excluded_code(directories)?;
        crate::specs::print_notes(&response.pipelines);
        if self.dry_run {
            return crate::plan::print(&Default::default(), response);
        }
        directories.save_location()?;

        let no_input = Input::default();
        let get_input = |name: &str| {
            let spec = specs.iter().find(|spec| spec.name() == name);
            spec.and_then(|spec| spec.spec.request.input.as_ref()).unwrap_or(&no_input)
        };
        let results = response.pipelines;
        let mut ended = Vec::new();
        for result in &results {
            let pipeline = result.pipeline.clone().unwrap_or_default();
            let info = waiting::for_job(client, pipeline.job(&result.job_id))?;
            let summary = summary(&info, get_input(&pipeline.name), result.job_ended);
            output::say(format_args!("{}: {summary}", pipeline.name))?;
            ended.push((pipeline.name, info));
        }

        let mut runs = HashMap::new();
        for ((name, job), result) in ended.iter().zip(&results) {
            let run = PipelineRun { input: get_input(name), job, is_new_job: !result.job_ended };
            runs.insert(name.as_str(), run);
        }
        write_outputs(client, directories, &self.outputs, &runs, self.allow_empty)?;
        waiting::check_succeeded(client, &ended.into_iter().map(|(_, info)| info).collect_vec())
    }

    fn report_excluded_code(&self, directories: &RunDirectories) -> Result<()> {
        for Binding { name, folder } in &self.outputs {
            if let Some(file) = directories.find_excluded_code_file(folder)? {
                output::note(format_args!(
                    "Excluded from the code: {}, which has {} (to upload: choose another directory \
                     for --out {name})",
                    folder.display(),
                    output::one_line(&file.to_string_lossy())
                ));
            }
        }
        Ok(())
    }

    /// Inputs and specs land together, so no job ever sees new data with old code.
    fn submit(
        &self,
        client: &Client,
        specs: &[LocalSpec],
        directories: &RunDirectories,
    ) -> Result<SubmitResponse> {
        let meter = Meter::new("read", true);
        let progress = |files, bytes| meter.add(files, bytes);
        let options = SubmitOptions {
            mode: Mode::Apply.into(),
            reprocess: self.reprocess,
            dry_run: self.dry_run,
            plan: self.dry_run,
            retry: true,
        };
        let mut submission = client.submit(options, false, &progress)?;
        let mut report = ExclusionReport::default();
        for spec in specs {
            spec.send(
                &mut submission,
                DEFAULT_PROJECT,
                |code| directories.walk_code(code),
                &mut report,
            )?;
        }

        let mut pushes = Vec::new();
        for Binding { name, folder } in &self.inputs {
            let commit = Repo::new(DEFAULT_PROJECT, name, USER_REPO)
                .branch(branch_read(specs, name)?)
                .head();
            let ledgers = directories.get_ledger_directory();
            let push = Push { commit, directory: "", create_repo: true, ledgers };
            let mut walk = directories.walk_input(folder)?;
            pushes.push(submission.mirror(push, &mut walk)?);
            report.add_source(folder, &walk.excluded);
        }
        let response = submission.finish().map_err(|error| match error.to_string() {
            message if message.starts_with("repo ") && message.ends_with(" not found") => {
                anyhow::anyhow!("{message}; give it a folder with `--in REPO=FOLDER`")
            }
            _ => error.into(),
        })?;
        drop(meter);
        report.print_notes();
        pushes.into_iter().try_for_each(|pushed| pushed.remember(&response))?;
        Ok(response)
    }
}

/// The branch of a repo that the specs read.
fn branch_read<'a>(specs: &'a [LocalSpec], repo: &str) -> Result<&'a str> {
    let read = specs.iter().flat_map(repos_read).unique().collect_vec();
    match read.iter().filter(|(name, _)| *name == repo).at_most_one() {
        Ok(Some((_, branch))) => Ok(branch),
        Ok(None) => bail!(
            "--in {repo}: no spec reads that repo; they read {} in the project {DEFAULT_PROJECT}",
            read.iter().map(|(name, _)| name).unique().join(", ")
        ),
        Err(_) => bail!(
            "--in {repo}: the specs read several of its branches, and a folder can stand for only one"
        ),
    }
}

fn summary(info: &JobInfo, input: &Input, was_up_to_date: bool) -> String {
    if info.state() == JobState::JobUnrunnable {
        return "not run".into();
    }
    if info.data_total == 0 && info.state() == JobState::JobSuccess {
        if input.leaves().iter().any(|leaf| leaf.cron.is_some()) {
            return "no datums; `tusk run` makes no ticks for a cron input, so use `tusk serve` and \
                    `tusk apply` to run it on its schedule"
                .into();
        }
        return "no datums, since its input matches no file".into();
    }
    let ran = if was_up_to_date { 0 } else { info.data_processed };
    let skipped = info.data_skipped + info.data_processed - ran;
    let troubles = [(info.data_failed, "failed"), (info.data_recovered, "recovered")]
        .into_iter()
        .filter(|(number, _)| *number > 0);
    troubles.fold(format!("{ran} ran, {skipped} skipped"), |text, (number, how)| {
        format!("{text}, {number} {how}")
    })
}
