use anyhow::Result;
use clap::Args;
use itertools::Itertools;
use tusk_proto::pfs::*;

use crate::{
    output::{self, Format},
    session::Session,
};

#[derive(Args)]
struct Described {
    name: String,
    #[arg(short, long, default_value = "", hide_default_value = true)]
    description: String,
}

impl Described {
    fn send(self, session: &Session, update: bool) -> Result<()> {
        let (client, _) = session.open()?;
        Ok(client.call(client.pfs().create_project(CreateProjectRequest {
            project: Some(Project::new(&self.name)),
            description: self.description,
            update,
        }))?)
    }
}

/// Create a project, which has repos, pipelines and roles of its own
#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    described: Described,
}

impl Create {
    pub fn run(self, session: &Session) -> Result<()> {
        self.described.send(session, false)
    }
}

/// Replace a project's description
#[derive(Args)]
pub struct Update {
    #[command(flatten)]
    described: Described,
}

impl Update {
    pub fn run(self, session: &Session) -> Result<()> {
        self.described.send(session, true)
    }
}

/// Describe a project
#[derive(Args)]
pub struct Inspect {
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let answer = client.call(client.pfs().inspect_project_v2(InspectProjectV2Request {
            project: Some(Project::new(&self.name)),
        }))?;
        self.format.fields(&answer.info.unwrap_or_default(), |info| {
            vec![
                ("Name", self.name),
                ("Description", info.description.clone()),
                ("Created at", self.format.time(info.created_at)),
                ("Created by", info.created_by.clone()),
                ("Metadata", output::pairs(&info.metadata)),
                ("Defaults", output::pretty(&answer.defaults_json)),
            ]
        })
    }
}

/// List projects
#[derive(Args)]
pub struct List {
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, active) = session.open()?;
        let projects: Vec<_> =
            client.stream(client.pfs().list_project(ListProjectRequest {}))?.try_collect()?;
        let header = [
            "ACTIVE",
            "PROJECT",
            output::access_column(projects.first().and_then(|info| info.auth_info.as_ref())),
            "CREATED",
            "DESCRIPTION",
        ];
        self.format.table(header, projects.into_iter().map(anyhow::Ok), |info| {
            let name = info.project.unwrap_or_default().name;
            [
                if name == active { "*" } else { "" }.into(),
                name,
                output::roles(&info.auth_info),
                self.format.time(info.created_at),
                info.description,
            ]
        })
    }
}

/// Delete a project and, after asking, its pipelines and repos
#[derive(Args)]
pub struct Delete {
    name: String,
    /// Even if other projects read its repos
    #[arg(short, long)]
    force: bool,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let ((client, _), force, projects) =
            (session.open()?, self.force, vec![Project::new(&self.name)]);
        anyhow::ensure!(!self.name.is_empty(), "name the project");
        let request =
            ListRepoRequest { r#type: tusk_proto::USER_REPO.into(), projects, page: None };
        let repos: Vec<_> = client.stream(client.pfs().list_repo(request))?.try_collect()?;
        if !repos.is_empty() {
            output::confirm(&format!(
                "Delete project {} with its pipelines and {}?",
                self.name,
                output::count(repos.len(), "repo")
            ))?;
        }
        Ok(client.call(client.tusk().delete_whole_project(DeleteProjectRequest {
            project: Some(Project::new(&self.name)),
            force,
        }))?)
    }
}
