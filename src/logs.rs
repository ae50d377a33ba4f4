use std::{io::Write, time::Duration};

use anyhow::Result;
use clap::Args;
use tusk_proto::{
    json::{self, Keys},
    pps::{Datum, GetLogsRequest, Pipeline},
};

use crate::{output, reference::Reference, session::Session};

/// Print what a pipeline's code wrote to stdout and stderr
#[derive(Args)]
pub struct Logs {
    /// The logs of all of this pipeline's jobs
    #[arg(short, long, required_unless_present = "job", conflicts_with = "job")]
    pipeline: Option<String>,
    /// The logs of one job
    #[arg(short, long, value_name = "PIPELINE@ID")]
    job: Option<Reference>,
    /// Only this datum's lines. For a skipped datum, those of the run that made its output
    #[arg(long)]
    datum: Option<String>,
    /// Only lines of datums that have all of these input paths
    #[arg(long, value_delimiter = ',', value_name = "PATH")]
    inputs: Vec<String>,
    /// Only lines newer than this, such as 2h
    #[arg(long, value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Go on with new lines, for a job until it ends
    #[arg(short, long)]
    follow: bool,
    /// Begin with only the last N lines
    #[arg(short, long, value_name = "N")]
    tail: Option<u32>,
    /// The server's lines about each job, instead of the code's
    #[arg(long)]
    master: bool,
    /// The workers' own lines too
    #[arg(long)]
    worker: bool,
    /// Print each line as JSON
    #[arg(long)]
    raw: bool,
}

impl Logs {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = GetLogsRequest {
            pipeline: self.pipeline.map(|name| Pipeline::new(project, &name)),
            job: self.job.map(|job| job.job(project)).transpose()?,
            datum: self.datum.map(|id| Datum { job: None, id }),
            data_filters: self.inputs,
            master: self.master,
            follow: self.follow,
            tail: self.tail.unwrap_or_default().into(),
            since: self.since.map(TryInto::try_into).transpose()?,
            ..Default::default()
        };
        let mut out = output::stdout();
        let lines: Box<dyn Iterator<Item = _>> = if self.follow {
            Box::new(client.follow_logs(request)?)
        } else {
            Box::new(client.stream(client.pps().get_logs(request))?)
        };
        for line in lines {
            let line = line?;
            if self.raw {
                writeln!(out, "{}", json::to_json(&line, Keys::Camel)?)?;
            } else if line.user || self.master || self.worker {
                writeln!(out, "{}", line.message)?;
            }
            if self.follow {
                out.flush()?;
            }
        }
        Ok(out.flush()?)
    }
}
