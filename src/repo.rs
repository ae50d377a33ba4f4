use anyhow::{Result, ensure};
use clap::Args;
use itertools::Itertools;
use tusk_proto::{USER_REPO, pfs::*, v1::SetRetentionRequest};

use crate::{
    output::{self, Format},
    reference::{Reference, project_name, repo_name},
    session::Session,
};

#[derive(Args)]
struct Described {
    name: String,
    #[arg(short, long)]
    description: Option<String>,
    /// Let collections remove commits beyond the newest N, unless --keep-days covers them
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    keep_commits: Option<u64>,
    /// Let collections remove commits older than D days, unless --keep-commits covers them
    #[arg(long, value_name = "D")]
    keep_days: Option<u64>,
    /// Keep every commit, which is the default
    #[arg(long, conflicts_with_all = ["keep_commits", "keep_days"])]
    keep_all: bool,
}

impl Described {
    fn send(self, session: &Session, update: bool) -> Result<()> {
        let (client, project) = session.open()?;
        let (repo, retention) = (
            Some(Repo::new(project, &self.name, USER_REPO)),
            Retention { commits: self.keep_commits, days: self.keep_days },
        );
        let sets_retention = self.keep_all || retention != Retention::default();
        ensure!(
            !sets_retention || session.transaction()?.is_none(),
            "a retention rule cannot be part of a transaction; finish or stop that first"
        );
        if !update || !sets_retention || self.description.is_some() {
            let request = CreateRepoRequest {
                repo: repo.clone(),
                description: self.description.unwrap_or_default(),
                update,
            };
            session.queued(client.call(client.pfs().create_repo(request)))?;
        }
        if sets_retention {
            // Dropping the half that is not named would let the next collection remove what that protects.
            let old = client
                .call(client.pfs().inspect_repo(InspectRepoRequest { repo: repo.clone() }))?
                .retention;
            let old = old.filter(|_| !self.keep_all).unwrap_or_default();
            let retention = Retention {
                commits: retention.commits.or(old.commits),
                days: retention.days.or(old.days),
            };
            client.call(
                client
                    .tusk()
                    .set_retention(SetRetentionRequest { repo, retention: Some(retention) }),
            )?;
        }
        Ok(())
    }
}

fn describe_retention(Retention { commits, days }: Retention) -> String {
    let limits = [(commits, "commit"), (days, "day")].into_iter();
    limits
        .filter_map(|(number, unit)| Some(format!("the last {}", output::count(number?, unit))))
        .join(", and ")
}

/// Create an empty repo
#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    repo: Described,
}

impl Create {
    pub fn run(self, session: &Session) -> Result<()> {
        self.repo.send(session, false)
    }
}

/// Change a repo's description, or its retention rule
#[derive(Args)]
pub struct Update {
    #[command(flatten)]
    repo: Described,
}

impl Update {
    pub fn run(self, session: &Session) -> Result<()> {
        self.repo.send(session, true)
    }
}

/// Describe a repo
#[derive(Args)]
pub struct Inspect {
    repo: Reference,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let info = client.call(
            client
                .pfs()
                .inspect_repo(InspectRepoRequest { repo: Some(self.repo.only_repo(project)?) }),
        )?;
        self.format.fields(&info, |info| {
            vec![
                ("Name", repo_name(&info.repo)),
                ("Description", info.description.clone()),
                ("Created", self.format.time(info.created)),
                (
                    "Size of HEAD on master",
                    output::size(info.details.unwrap_or_default().size_bytes),
                ),
                ("Keeps", info.retention.map(describe_retention).unwrap_or_default()),
                ("Metadata", output::pairs(&info.metadata)),
                ("Roles", info.auth_info.iter().flat_map(|info| &info.roles).join(" ")),
            ]
        })
    }
}

#[derive(Args)]
pub struct Projects {
    /// In all projects
    #[arg(short = 'A', long)]
    pub all_projects: bool,
}

impl Projects {
    /// As a request takes them, where none means all.
    pub fn list(&self, project: &str) -> Vec<Project> {
        if self.all_projects { Vec::new() } else { vec![Project::new(project)] }
    }
}

/// List repos
#[derive(Args)]
pub struct List {
    /// Include pipelines' spec and meta repos
    #[arg(long)]
    all: bool,
    /// Only repos of this type
    #[arg(long = "type", default_value = USER_REPO, conflicts_with = "all")]
    kind: String,
    #[command(flatten)]
    projects: Projects,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = ListRepoRequest {
            r#type: if self.all { String::new() } else { self.kind },
            projects: self.projects.list(project),
            page: None,
        };
        let mut repos = client.stream(client.pfs().list_repo(request))?.peekable();
        let access = output::access_column(
            repos.peek().and_then(|first| first.as_ref().ok()?.auth_info.as_ref()),
        );
        self.format.table(
            ["PROJECT", "NAME", "CREATED", "SIZE (MASTER)", access, "DESCRIPTION"],
            repos,
            |info| {
                let size = format!("≤ {}", output::size(info.size_bytes_upper_bound));
                [
                    project_name(&info.repo),
                    repo_name(&info.repo),
                    self.format.time(info.created),
                    size,
                    output::roles(&info.auth_info),
                    info.description,
                ]
            },
        )
    }
}

/// Delete a repo and its whole history
#[derive(Args)]
pub struct Delete {
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    repo: Option<Reference>,
    /// Even if pipelines or other branches read it
    #[arg(short, long)]
    force: bool,
    /// Every repo of the project, after asking
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    projects: Projects,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let Some(repo) = self.repo else {
            output::confirm("Delete all repos and their history?")?;
            let request = DeleteReposRequest {
                projects: self.projects.list(project),
                force: self.force,
                all: self.projects.all_projects,
            };
            let deleted = client.call(client.pfs().delete_repos(request))?.repos;
            output::note(format_args!("Deleted {}.", output::count(deleted.len(), "repo")));
            return Ok(());
        };
        let repo = Some(repo.only_repo(project)?);
        let answer = session.queued(client.call(
            client.pfs().delete_repo(DeleteRepoRequest { repo: repo.clone(), force: self.force }),
        ))?;
        ensure!(
            answer.deleted,
            "No repo deleted. Repo {project}/{} not found, or you are not its owner.",
            repo_name(&repo)
        );
        if session.transaction()?.is_none() {
            output::note("Repo deleted.");
        }
        Ok(())
    }
}
