//! What specs start from, in the cluster or in a project.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use tusk_client::Client;
use tusk_pps::spec;
use tusk_proto::{pfs::Project, pps::*};

use crate::{output, session::Session, spec_file::read_text};

/// No project means the cluster.
pub fn get(client: &Client, project: Option<&str>) -> Result<String> {
    Ok(match project.map(Project::new) {
        None => {
            client
                .call(client.pps().get_cluster_defaults(GetClusterDefaultsRequest {}))?
                .cluster_defaults_json
        }
        project => {
            client
                .call(client.pps().get_project_defaults(GetProjectDefaultsRequest { project }))?
                .project_defaults_json
        }
    })
}

#[derive(Args)]
struct Level {
    /// The cluster's defaults, instead of those of --project
    #[arg(long)]
    cluster: bool,
}

impl Level {
    fn project<'a>(&self, session: &'a Session) -> Result<Option<&'a str>> {
        ensure!(
            self.cluster != session.flags.project.is_some(),
            "give either --cluster or --project NAME"
        );
        Ok(session.flags.project.as_deref())
    }
}

#[derive(Args)]
struct Change {
    #[command(flatten)]
    level: Level,
    /// Update the pipelines whose specs change with them, and list those
    #[arg(long)]
    regenerate: bool,
    /// Run those pipelines' datums again
    #[arg(long, requires = "regenerate")]
    reprocess: bool,
    /// Change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Change {
    fn send(self, session: &Session, json: String) -> Result<()> {
        let ((client, _), Self { level, regenerate, reprocess, dry_run }) = (session.open()?, self);
        let affected = match level.project(session)?.map(Project::new) {
            None => {
                client
                    .call(client.pps().set_cluster_defaults(SetClusterDefaultsRequest {
                        regenerate,
                        reprocess,
                        dry_run,
                        cluster_defaults_json: json,
                    }))?
                    .affected_pipelines
            }
            project => {
                client
                    .call(client.pps().set_project_defaults(SetProjectDefaultsRequest {
                        project,
                        regenerate,
                        reprocess,
                        dry_run,
                        project_defaults_json: json,
                    }))?
                    .affected_pipelines
            }
        };
        affected.iter().try_for_each(|pipeline| {
            output::say(format_args!("{}/{}", pipeline.project_name(), pipeline.name))
        })
    }
}

/// Replace the defaults for specs
#[derive(Args)]
#[command(
    after_help = "The file has part of a spec below one key, as in: create_pipeline_request: {datum_tries: 1}"
)]
pub struct Set {
    /// In JSON or YAML, or - for stdin
    #[arg(short, long, default_value = "-")]
    file: PathBuf,
    #[command(flatten)]
    change: Change,
}

impl Set {
    pub fn run(self, session: &Session) -> Result<()> {
        let json = spec::defaults_json(&read_text(&self.file, spec::MAX_FILE_BYTES as u64)?)
            .with_context(|| self.file.display().to_string())?;
        self.change.send(session, json)
    }
}

/// Remove the defaults for specs
#[derive(Args)]
pub struct Delete {
    #[command(flatten)]
    change: Change,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        self.change.send(session, "{}".into())
    }
}

/// Print the defaults for specs
#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    level: Level,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        output::say(get(session.open()?.0, self.level.project(session)?)?)
    }
}
