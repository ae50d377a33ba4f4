use anyhow::Result;
use clap::Args;
use itertools::Itertools;
use tusk_proto::{pfs, pps::*};

use crate::{
    output::{self, Format, pretty},
    repo::Projects,
    session::Session,
};

pub fn describe_input(input: &Input) -> String {
    let list = |arms: &[Input], between| arms.iter().map(describe_input).join(between);
    match input {
        Input { pfs: Some(pfs), .. } => format!("{}/{}:{}", pfs.project, pfs.repo, pfs.glob),
        Input { cron: Some(cron), .. } => format!("{}:{}", cron.name, cron.spec),
        Input { cross, .. } if !cross.is_empty() => format!("({})", list(cross, " ⨯ ")),
        Input { union, .. } if !union.is_empty() => format!("({})", list(union, " ∪ ")),
        Input { join, .. } if !join.is_empty() => format!("({})", list(join, " ⋈ ")),
        Input { group, .. } => format!("(Group: {})", list(group, ", ")),
    }
}

fn last_job(info: &PipelineInfo) -> String {
    if info.last_job_state() == JobState::Unknown {
        "-".into()
    } else {
        output::state(info.last_job_state().as_str_name())
    }
}

pub fn states(info: &PipelineInfo) -> String {
    format!("{} / {}", output::state(info.state().as_str_name()), last_job(info))
}

/// Describe a pipeline. NAME^ is its previous version
#[derive(Args)]
pub struct Inspect {
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = InspectPipelineRequest {
            pipeline: Some(Pipeline::new(project, &self.name)),
            details: true,
        };
        self.format.fields(&client.call(client.pps().inspect_pipeline(request))?, |info| {
            let details = info.details.clone().unwrap_or_default();
            vec![
                ("Name", info.pipeline.clone().unwrap_or_default().name),
                ("Description", details.description),
                ("Version", info.version.to_string()),
                ("Created", self.format.time(details.created_at)),
                ("State", output::state(info.state().as_str_name())),
                ("Reason", info.reason.clone()),
                ("Last Job", last_job(info)),
                ("Recent Error", details.recent_error),
                ("Image ID", info.image_id.clone()),
                (
                    "Workers Available",
                    format!("{}/{}", details.workers_available, details.workers_requested),
                ),
                ("Stopped", info.stopped.to_string()),
                ("Input", details.input.iter().map(describe_input).collect()),
                ("Output Branch", details.output_branch),
                (
                    "Service",
                    details
                        .service
                        .or(details.spout.and_then(|spout| spout.service))
                        .filter(|service| !service.ip.is_empty())
                        .map(|service| {
                            format!(
                                "{}:{}",
                                service.ip,
                                if service.external_port == 0 {
                                    service.internal_port
                                } else {
                                    service.external_port
                                }
                            )
                        })
                        .unwrap_or_default(),
                ),
                ("Metadata", output::pairs(&info.metadata)),
                ("User Spec", pretty(&info.user_spec_json)),
                ("Effective Spec", pretty(&info.effective_spec_json)),
            ]
        })
    }
}

/// Reads `none`, `all` or a number of older versions, as the API counts them.
pub fn parse_history(text: &str) -> Result<i64> {
    Ok(match text {
        "none" => 0,
        "all" => -1,
        number => number
            .parse::<u32>()
            .map_err(|_| anyhow::anyhow!("expected none, all or a number"))?
            .into(),
    })
}

/// A datum's ID alone would fill a table's cell.
fn without_ids(reason: &str) -> String {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    reason.split(' ').filter(|word| !is_id(word)).join(" ")
}

fn parse_state(text: &str) -> Result<PipelineState> {
    PipelineState::from_str_name(&format!(
        "PIPELINE_{}",
        text.to_uppercase().trim_start_matches("PIPELINE_")
    ))
    .ok_or_else(|| anyhow::anyhow!("expected running, standby, paused, crashing or failure"))
}

/// List pipelines

#[derive(Args)]
pub struct List {
    name: Option<String>,
    /// Older versions to include: none, all or a number
    #[arg(long, default_value = "none", value_parser = parse_history)]
    history: i64,
    /// Print the specs, in a form that creates the pipelines again
    #[arg(short, long, conflicts_with = "raw")]
    spec: bool,
    /// Only pipelines in these states
    #[arg(long, value_parser = parse_state, value_delimiter = ',')]
    state: Vec<PipelineState>,
    /// The versions that this commit set was made with
    #[arg(short, long, value_name = "ID")]
    commit: Option<String>,
    #[command(flatten)]
    projects: Projects,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let pipeline = self.name.map(|name| Pipeline::new(project, &name));
        let request = ListPipelineRequest {
            pipeline,
            history: self.history,
            details: true,
            commit_set: self.commit.map(|id| pfs::CommitSet { id }),
            projects: self.projects.list(project),
            ..Default::default()
        };
        let pipelines = client
            .stream(client.pps().list_pipeline(request))?
            .filter_ok(|info| self.state.is_empty() || self.state.contains(&info.state()));
        if self.spec {
            return self.format.lines("", pipelines, |out, info| {
                Ok(write!(
                    out,
                    "{}",
                    self.format.document(&serde_json::from_str(&info.user_spec_json)?)?
                )?)
            });
        }
        let header = [
            "PROJECT",
            "NAME",
            "VERSION",
            "INPUT",
            "CREATED",
            "STATE / LAST JOB",
            "ALERTS",
            "DESCRIPTION",
        ];
        self.format.table(header, pipelines, |info| {
            let state = states(&info);
            let (pipeline, details) =
                (info.pipeline.unwrap_or_default(), info.details.unwrap_or_default());
            let input = details.input.iter().map(describe_input).collect();
            let alert = if info.reason.is_empty() {
                without_ids(&details.recent_error)
            } else {
                info.reason
            };
            let created = self.format.time(details.created_at);
            [
                pipeline.project_name().into(),
                pipeline.name,
                info.version.to_string(),
                input,
                created,
                state,
                alert,
                details.description,
            ]
        })
    }
}

/// Resume a stopped pipeline, with one job over its current inputs
#[derive(Args)]
pub struct Start {
    name: String,
}

impl Start {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        Ok(client.call(client.pps().start_pipeline(StartPipelineRequest {
            pipeline: Some(Pipeline::new(project, &self.name)),
        }))?)
    }
}

/// Kill a pipeline's jobs, and open no new ones
#[derive(Args)]
pub struct Stop {
    name: String,
}

impl Stop {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        Ok(client.call(client.pps().stop_pipeline(StopPipelineRequest {
            pipeline: Some(Pipeline::new(project, &self.name)),
            must_exist: true,
        }))?)
    }
}

/// Delete a pipeline, its jobs and its output
#[derive(Args)]
pub struct Delete {
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    name: Option<String>,
    /// Even if other pipelines read its output
    #[arg(short, long)]
    force: bool,
    /// Keep the output as a plain repo
    #[arg(long)]
    keep_repo: bool,
    /// Every pipeline of the project
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    projects: Projects,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let Self { force, keep_repo, .. } = self;
        match &self.name {
            Some(name) => {
                let pipeline = Some(Pipeline::new(project, name));
                client.call(client.pps().delete_pipeline(DeletePipelineRequest {
                    pipeline,
                    force,
                    keep_repo,
                    must_exist: true,
                    all: false,
                }))?;
            }
            None => {
                let request = DeletePipelinesRequest {
                    projects: self.projects.list(project),
                    force,
                    keep_repo,
                    all: self.projects.all_projects,
                };
                client.call(client.pps().delete_pipelines(request))?;
            }
        }
        Ok(())
    }
}

/// Give a pipeline a new version with the same spec, which runs the datums that have no result
#[derive(Args)]
pub struct Rerun {
    name: String,
    /// Run every datum again
    #[arg(long)]
    reprocess: bool,
}

impl Rerun {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        Ok(client.call(client.pps().rerun_pipeline(RerunPipelineRequest {
            pipeline: Some(Pipeline::new(project, &self.name)),
            reprocess: self.reprocess,
        }))?)
    }
}

/// Tick a pipeline's cron inputs now
#[derive(Args)]
pub struct RunCron {
    name: String,
}

impl RunCron {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        Ok(client.call(
            client
                .pps()
                .run_cron(RunCronRequest { pipeline: Some(Pipeline::new(project, &self.name)) }),
        )?)
    }
}

/// List the pipelines that cannot work, or whose workers have been up for too long
#[derive(Args)]
pub struct CheckStatus {
    #[command(flatten)]
    projects: Projects,
    #[command(flatten)]
    format: Format,
}

impl CheckStatus {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let context = self.projects.list(project).pop().map_or(
            check_status_request::Context::All(true),
            check_status_request::Context::Project,
        );
        let alerts = client
            .stream(client.pps().check_status(CheckStatusRequest { context: Some(context) }))?;
        self.format.table(["PROJECT", "PIPELINE", "ALERT"], alerts, |status| {
            [
                status.project.unwrap_or_default().name,
                status.pipeline.unwrap_or_default().name,
                status.alerts.join("; "),
            ]
        })
    }
}
