use anyhow::{Result, ensure};
use clap::Args;
use itertools::Itertools;
use tusk_client::Client;
use tusk_proto::pps::*;

use crate::{
    output::{self, Format},
    pipeline::{describe_input, parse_history},
    reference::Reference,
    repo::Projects,
    session::Session,
    waiting,
};

/// The jobs with one ID, upstream first.
pub fn job_set(client: &Client, id: &str) -> Result<Vec<JobInfo>> {
    let request = InspectJobSetRequest {
        job_set: Some(JobSet { id: id.into() }),
        wait: false,
        details: false,
    };
    Ok(client.stream(client.pps().inspect_job_set(request))?.try_collect()?)
}

/// One job, or all jobs with an ID.
fn jobs(client: &Client, project: &str, reference: &Reference) -> Result<Vec<Job>> {
    match reference.bare_id() {
        Some(id) => Ok(job_set(client, id)?.into_iter().filter_map(|info| info.job).collect()),
        None => Ok(vec![reference.job(project)?]),
    }
}

pub fn progress(info: &JobInfo) -> String {
    let recovered =
        if info.data_recovered > 0 { format!(" + {}", info.data_recovered) } else { String::new() };
    format!("{} + {}{recovered} / {}", info.data_processed, info.data_skipped, info.data_total)
}

fn print(format: &Format, info: &JobInfo) -> Result<()> {
    format.fields(info, |info| {
        let (job, stats) = (info.job.clone().unwrap_or_default(), info.stats.unwrap_or_default());
        let pipeline = job.pipeline.unwrap_or_default();
        vec![
            ("ID", job.id),
            ("Pipeline", pipeline.name.clone()),
            ("Project", pipeline.project_name().into()),
            ("Started", format.time(info.started)),
            ("Duration", output::duration(output::between(info.started, info.finished))),
            ("State", output::state(info.state().as_str_name())),
            ("Reason", info.reason.clone()),
            ("Processed", info.data_processed.to_string()),
            ("Failed", info.data_failed.to_string()),
            ("Skipped", info.data_skipped.to_string()),
            ("Recovered", info.data_recovered.to_string()),
            ("Total", info.data_total.to_string()),
            ("Data Downloaded", output::size(stats.download_bytes)),
            ("Data Uploaded", output::size(stats.upload_bytes)),
            ("Restarts", info.restart.to_string()),
            ("Pipeline Version", info.pipeline_version.to_string()),
            (
                "Input",
                info.details
                    .iter()
                    .flat_map(|details| &details.input)
                    .map(describe_input)
                    .collect(),
            ),
        ]
    })
}

fn print_all(
    format: &Format,
    jobs: impl Iterator<Item = tusk_client::Result<JobInfo>>,
) -> Result<()> {
    const REASON_LENGTH: usize = 25;
    let header = [
        "PROJECT", "PIPELINE", "ID", "STARTED", "DURATION", "RESTART", "PROGRESS", "DL", "UL",
        "STATE",
    ];
    format.table(header, jobs, |info| {
        let name = output::state(info.state().as_str_name());
        let state = match info.state() {
            _ if info.state().is_final() && info.reason.chars().count() > REASON_LENGTH => format!(
                "{name}: {}...",
                info.reason.chars().take(REASON_LENGTH).collect::<String>()
            ),
            _ if !info.reason.is_empty() => format!("{name}: {}", info.reason),
            JobState::JobSuccess if info.data_skipped == info.data_total => {
                format!("{name}: there were no datums to process")
            }
            JobState::JobCreated => "-".into(),
            _ => name,
        };
        let (progress, job, stats) =
            (progress(&info), info.job.unwrap_or_default(), info.stats.unwrap_or_default());
        let pipeline = job.pipeline.unwrap_or_default();
        [
            pipeline.project_name().into(),
            pipeline.name,
            job.id,
            format.time(info.started),
            output::duration(output::between(info.started, info.finished)),
            info.restart.to_string(),
            progress,
            output::size(stats.download_bytes),
            output::size(stats.upload_bytes),
            state,
        ]
    })
}

/// Describe a job
#[derive(Args)]
pub struct Inspect {
    #[arg(value_name = "PIPELINE@ID")]
    job: Reference,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let info = client.call(client.pps().inspect_job(InspectJobRequest {
            job: Some(self.job.job(project)?),
            wait: false,
            details: true,
        }))?;
        print(&self.format, &info)?;
        if !self.format.raw && info.data_failed > 0 {
            output::say(waiting::describe_failed_datum(client, &info)?.trim_end())?;
        }
        Ok(())
    }
}

/// Wait until a job, or all jobs with an ID, have ended. Fails unless they succeeded
#[derive(Args)]
pub struct Wait {
    #[arg(value_name = "PIPELINE@ID | ID")]
    job: Reference,
    #[command(flatten)]
    format: Format,
}

impl Wait {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let ended: Vec<_> = jobs(client, project, &self.job)?
            .into_iter()
            .map(|job| waiting::for_job(client, job))
            .try_collect()?;
        output::even_if_unread(match self.job.bare_id() {
            Some(_) => print_all(&self.format, ended.iter().cloned().map(Ok)),
            None => print(&self.format, &ended[0]),
        })?;
        waiting::check_succeeded(client, &ended)
    }
}

/// Kill a job, or all jobs with an ID
#[derive(Args)]
pub struct Stop {
    #[arg(value_name = "PIPELINE@ID | ID")]
    job: Reference,
}

impl Stop {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        // Downstream first, or those would end as unrunnable before they are killed.
        for job in jobs(client, project, &self.job)?.into_iter().rev() {
            session.queued(client.call(
                client.pps().stop_job(StopJobRequest { job: Some(job), reason: String::new() }),
            ))?;
        }
        Ok(())
    }
}

/// Kill a job, and delete its record and logs. Its commit stays
#[derive(Args)]
pub struct Delete {
    #[arg(value_name = "PIPELINE@ID")]
    job: Reference,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        Ok(client.call(
            client.pps().delete_job(DeleteJobRequest { job: Some(self.job.job(project)?) }),
        )?)
    }
}

fn parse_state(text: &str) -> Result<JobState> {
    let name = format!("JOB_{}", text.to_uppercase().trim_start_matches("JOB_"));
    JobState::from_str_name(&name).ok_or_else(|| {
        anyhow::anyhow!("expected created, running, success, failure, killed or unrunnable")
    })
}

/// List job sets, or the jobs of a set or a pipeline
#[derive(Args)]
pub struct List {
    #[arg(conflicts_with = "pipeline")]
    id: Option<String>,
    /// Only this pipeline's jobs
    #[arg(short, long)]
    pipeline: Option<String>,
    /// List each set's jobs
    #[arg(short = 'x', long)]
    expand: bool,
    /// Only jobs that were made from this commit
    #[arg(short, long, value_name = "REPO@REF", value_delimiter = ',')]
    input: Vec<Reference>,
    /// Only jobs in these states
    #[arg(long, value_parser = parse_state, value_delimiter = ',')]
    state: Vec<JobState>,
    /// Older pipeline versions to include: none, all or a number
    #[arg(long, default_value = "none", value_parser = parse_history)]
    history: i64,
    #[command(flatten)]
    projects: Projects,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let projects = self.projects.list(project);
        let is_wanted =
            |info: &JobInfo| self.state.is_empty() || self.state.contains(&info.state());
        if let Some(id) = &self.id {
            return print_all(
                &self.format,
                job_set(client, id)?.into_iter().filter(is_wanted).map(Ok),
            );
        }
        if self.expand || self.pipeline.is_some() || !self.input.is_empty() {
            let input_commit =
                self.input.iter().map(|input| input.commit(project)).try_collect()?;
            let pipeline = self.pipeline.as_ref().map(|name| Pipeline::new(project, name));
            let request = ListJobRequest {
                projects,
                pipeline,
                input_commit,
                history: self.history,
                ..Default::default()
            };
            return print_all(
                &self.format,
                client.stream(client.pps().list_job(request))?.filter_ok(is_wanted),
            );
        }
        ensure!(
            self.state.is_empty() && self.history == 0,
            "--state and --history select jobs, not sets; add -x or -p PIPELINE"
        );
        let sets = client.stream(
            client.pps().list_job_set(ListJobSetRequest { projects, ..Default::default() }),
        )?;
        self.format.table(
            ["ID", "SUBJOBS", "PROGRESS", "CREATED", "MODIFIED"],
            sets,
            |JobSetInfo { job_set, jobs }| {
                let succeeded =
                    jobs.iter().filter(|info| info.state() == JobState::JobSuccess).count();
                let ended = jobs.iter().filter(|info| info.state().is_final()).count();
                let modified = jobs
                    .iter()
                    .filter_map(|info| info.finished.or(info.started).or(info.created))
                    .max_by_key(|time| (time.seconds, time.nanos));
                let (bar, created) = (
                    output::bar(succeeded, ended - succeeded, jobs.len()),
                    jobs.first().and_then(|info| info.created),
                );
                [
                    job_set.unwrap_or_default().id,
                    jobs.len().to_string(),
                    bar,
                    self.format.time(created),
                    self.format.time(modified),
                ]
            },
        )
    }
}
