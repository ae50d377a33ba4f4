use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use itertools::Itertools;
use tusk_proto::pps::*;

use crate::{
    output::{self, Format},
    reference::{Reference, commit_name},
    session::Session,
    spec_file,
};

pub fn files(info: &DatumInfo) -> String {
    let name = |file: &tusk_proto::pfs::File| {
        format!("{}:{}", file.commit.iter().map(commit_name).join(""), file.path)
    };
    info.data.iter().flat_map(|data| &data.file).map(name).join(", ")
}

fn time(time: Option<prost_types::Duration>) -> Option<Duration> {
    time?.try_into().ok()
}

fn total_time(info: &DatumInfo) -> String {
    output::duration(info.stats.map(|stats| {
        [stats.download_time, stats.process_time, stats.upload_time]
            .into_iter()
            .filter_map(time)
            .sum()
    }))
}

/// List a job's datums, or those that a spec would have now
#[derive(Args)]
pub struct List {
    #[arg(value_name = "PIPELINE@ID", required_unless_present = "file", conflicts_with = "file")]
    job: Option<Reference>,
    /// A file whose first spec's input is to be listed
    #[arg(short, long, value_name = "SPEC")]
    file: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn input_of(path: &Path, active: &str) -> Result<Input> {
    fn fill(input: &mut Input, project: &str) {
        input
            .pfs
            .iter_mut()
            .filter(|pfs| pfs.project.is_empty())
            .for_each(|pfs| pfs.project = project.into());
        [&mut input.cross, &mut input.union, &mut input.join, &mut input.group]
            .into_iter()
            .flatten()
            .for_each(|arm| fill(arm, project));
    }
    let spec = tusk_pps::spec::parse_unchecked(&spec_file::read_source(path)?)?
        .into_iter()
        .next()
        .unwrap_or_default();
    let project = spec.pipeline.and_then(|pipeline| pipeline.project).unwrap_or_default().name;
    let mut input = spec.input.with_context(|| format!("{} has no `input`", path.display()))?;
    fill(&mut input, if project.is_empty() { active } else { &project });
    Ok(input)
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let (job, input) = (
            self.job.map(|job| job.job(project)).transpose()?,
            self.file.map(|path| input_of(&path, project)).transpose()?,
        );
        let datums = client.stream(client.pps().list_datum(ListDatumRequest {
            job,
            input,
            ..Default::default()
        }))?;
        self.format.table(["ID", "FILES", "STATUS", "TIME"], datums, |info| {
            [
                info.datum.clone().unwrap_or_default().id,
                files(&info),
                output::state(info.state().as_str_name()),
                total_time(&info),
            ]
        })
    }
}

/// Describe a datum of a job
#[derive(Args)]
pub struct Inspect {
    #[arg(value_name = "PIPELINE@ID")]
    job: Reference,
    datum: String,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = InspectDatumRequest {
            datum: Some(Datum { job: Some(self.job.job(project)?), id: self.datum }),
        };
        self.format.fields(&client.call(client.pps().inspect_datum(request))?, |info| {
            let (datum, stats) =
                (info.datum.clone().unwrap_or_default(), info.stats.unwrap_or_default());
            vec![
                ("ID", datum.id),
                ("Job ID", datum.job.unwrap_or_default().id),
                ("State", output::state(info.state().as_str_name())),
                ("Reason", info.reason.clone()),
                ("Ran Because", info.cause.clone()),
                ("Image ID", info.image_id.clone()),
                ("Data Downloaded", output::size(stats.download_bytes)),
                ("Data Uploaded", output::size(stats.upload_bytes)),
                ("Total Time", total_time(info)),
                ("Process Time", output::duration(time(stats.process_time))),
                ("Inputs", files(info)),
            ]
        })
    }
}

/// Kill the code of running datums, and start them again. That costs no try
#[derive(Args)]
pub struct Restart {
    #[arg(value_name = "PIPELINE@ID")]
    job: Reference,
    /// Only the datums that have all of these input paths
    #[arg(value_name = "PATH", value_delimiter = ',')]
    paths: Vec<String>,
}

impl Restart {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        Ok(client.call(client.pps().restart_datum(RestartDatumRequest {
            job: Some(self.job.job(project)?),
            data_filters: self.paths,
        }))?)
    }
}

/// Open a job in which these datums run again, whatever the cache holds
#[derive(Args)]
pub struct Rerun {
    pipeline: String,
    /// A file or directory in any input, or NAME:PATH in one
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<String>,
    #[command(flatten)]
    format: Format,
}

impl Rerun {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let answer =
            client.call(client.tusk().rerun_datums(tusk_proto::v1::RerunDatumsRequest {
                pipeline: Some(Pipeline::new(project, &self.pipeline)),
                paths: self.paths,
            }))?;
        self.format.fields(&answer, |answer| {
            vec![
                ("Job", answer.job.iter().map(crate::reference::job_name).collect()),
                ("Datums", answer.datums.to_string()),
            ]
        })
    }
}
