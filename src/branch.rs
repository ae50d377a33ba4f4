use anyhow::{Result, ensure};
use clap::Args;
use itertools::Itertools;
use tusk_proto::pfs::*;

use crate::{
    output::{self, Format},
    reference::{Reference, branch_name, commit_name},
    session::Session,
};

/// Create a branch, or move one
#[derive(Args)]
pub struct Create {
    #[arg(value_name = "REPO@BRANCH")]
    branch: Reference,
    /// The commit or branch to point at
    #[arg(long)]
    head: Option<String>,
    /// A branch whose commits each open a commit on this one
    #[arg(short, long, value_name = "REPO@BRANCH", value_delimiter = ',')]
    provenance: Vec<Reference>,
    /// Move this branch to that one's head when a condition holds. An empty name removes the trigger
    #[arg(short, long, value_name = "BRANCH")]
    trigger: Option<String>,
    /// When the data has grown by this much, such as 1G
    #[arg(long, value_name = "SIZE", requires = "trigger")]
    trigger_size: Option<String>,
    /// When there are this many new commits
    #[arg(long, value_name = "N", requires = "trigger")]
    trigger_commits: Option<u32>,
    /// By the clock instead, such as @hourly
    #[arg(long, value_name = "SPEC", requires = "trigger", conflicts_with_all = ["trigger_size", "trigger_commits"])]
    trigger_cron: Option<String>,
    /// Only when all conditions hold
    #[arg(long, requires = "trigger")]
    trigger_all: bool,
}

fn describe_trigger(
    Trigger { branch, all, rate_limit_spec, size, commits, cron_spec }: &Trigger,
) -> String {
    let commits = if *commits > 0 { commits.to_string() } else { String::new() };
    let conditions = [
        ("Cron", cron_spec),
        ("RateLimit", rate_limit_spec),
        ("Size", size),
        ("Commits", &commits),
    ]
    .into_iter()
    .filter(|(_, value)| !value.is_empty());
    format!(
        "{branch} on {}",
        conditions.map(|(name, value)| format!("{name}({value})")).join(if *all {
            " and "
        } else {
            " or "
        })
    )
}

impl Create {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = CreateBranchRequest {
            branch: Some(self.branch.branch(project)?),
            head: self.head.map(|head| self.branch.sibling(project, &head)).transpose()?,
            provenance: self
                .provenance
                .iter()
                .map(|branch| branch.branch(project))
                .try_collect()?,
            trigger: self.trigger.map(|branch| Trigger {
                branch,
                all: self.trigger_all,
                size: self.trigger_size.unwrap_or_default(),
                commits: self.trigger_commits.unwrap_or_default().into(),
                cron_spec: self.trigger_cron.unwrap_or_default(),
                ..Default::default()
            }),
            ..Default::default()
        };
        let can_fire = |trigger: &Trigger| {
            *trigger != Trigger { branch: trigger.branch.clone(), ..Default::default() }
        };
        ensure!(
            request
                .trigger
                .as_ref()
                .is_none_or(|trigger| trigger.branch.is_empty() || can_fire(trigger)),
            "the trigger would never fire; add --trigger-size, --trigger-commits or --trigger-cron"
        );
        session.queued(client.call(client.pfs().create_branch(request)))
    }
}

/// Describe a branch
#[derive(Args)]
pub struct Inspect {
    #[arg(value_name = "REPO@BRANCH")]
    branch: Reference,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let info =
            client.call(client.pfs().inspect_branch(InspectBranchRequest {
                branch: Some(self.branch.branch(project)?),
            }))?;
        self.format.fields(&info, |info| {
            vec![
                ("Name", info.branch.iter().map(branch_name).collect()),
                ("Head Commit", info.head.iter().map(commit_name).collect()),
                ("Provenance", info.provenance.iter().map(branch_name).join(" ")),
                ("Trigger", info.trigger.iter().map(describe_trigger).collect()),
                ("Created by", info.created_by.clone()),
                ("Created at", self.format.time(info.created_at)),
                ("Metadata", output::pairs(&info.metadata)),
            ]
        })
    }
}

/// List a repo's branches
#[derive(Args)]
pub struct List {
    repo: Reference,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let branches = client.stream(client.pfs().list_branch(ListBranchRequest {
            repo: Some(self.repo.only_repo(project)?),
            reverse: false,
        }))?;
        self.format.table(["BRANCH", "HEAD", "TRIGGER", "CREATOR", "CREATED"], branches, |info| {
            [
                info.branch.unwrap_or_default().name,
                info.head.unwrap_or_default().id,
                output::or_dash(info.trigger.iter().map(describe_trigger).collect()),
                output::or_dash(info.created_by),
                output::full_time(info.created_at),
            ]
        })
    }
}

/// Delete a branch, and keep its commits
#[derive(Args)]
pub struct Delete {
    #[arg(value_name = "REPO@BRANCH")]
    branch: Reference,
    /// Even if pipelines or other branches read it
    #[arg(short, long)]
    force: bool,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        session.queued(client.call(client.pfs().delete_branch(DeleteBranchRequest {
            branch: Some(self.branch.branch(project)?),
            force: self.force,
        })))
    }
}
