use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use itertools::Itertools;
use tusk_proto::{pfs::*, pps::Pipeline};

use crate::{
    output::{self, Format},
    reference::{Reference, commit_name, project_name, repo_name},
    session::Session,
    waiting,
};

#[derive(Args)]
struct Message {
    /// What the commit is about
    #[arg(
        short,
        long,
        visible_alias = "description",
        default_value = "",
        hide_default_value = true
    )]
    message: String,
}

/// Open a commit, and print its ID. Writes to the branch go into it until it is finished
#[derive(Args)]
pub struct Start {
    #[arg(value_name = "REPO@BRANCH")]
    branch: Reference,
    /// The commit to build on [default: the branch's head]
    #[arg(short, long)]
    parent: Option<String>,
    #[command(flatten)]
    message: Message,
}

impl Start {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = StartCommitRequest {
            parent: self.parent.map(|parent| self.branch.sibling(project, &parent)).transpose()?,
            description: self.message.message,
            branch: Some(self.branch.branch(project)?),
        };
        output::say(session.queued(client.call(client.pfs().start_commit(request)))?.id)
    }
}

/// Close a commit, which lets the jobs that read it start
#[derive(Args)]
pub struct Finish {
    #[arg(value_name = "REPO@REF")]
    commit: Reference,
    /// Even if it is a job's output, which kills the job
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    message: Message,
}

impl Finish {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let commit = Some(self.commit.commit(project)?);
        let request = FinishCommitRequest {
            commit,
            description: self.message.message,
            error: String::new(),
            force: self.force,
        };
        session.queued(client.call(client.pfs().finish_commit(request)))
    }
}

fn print(format: &Format, info: &CommitInfo) -> Result<()> {
    format.fields(info, |info| {
        vec![
            ("Commit", info.commit.iter().map(commit_name).collect()),
            ("Description", info.description.clone()),
            ("Parent", info.parent_commit.clone().unwrap_or_default().id),
            ("Started", format.time(info.started)),
            ("Finished", format.time(info.finished)),
            ("Size", output::size(info.details.unwrap_or_default().size_bytes)),
            ("Provenance", info.direct_provenance.iter().map(commit_name).join(" ")),
            ("Error", info.error.clone()),
            ("Created by", info.created_by.clone()),
            ("Metadata", output::pairs(&info.metadata)),
        ]
    })
}

/// Describe a commit
#[derive(Args)]
pub struct Inspect {
    #[arg(value_name = "REPO@REF")]
    commit: Reference,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = InspectCommitRequest { commit: Some(self.commit.commit(project)?), wait: 0 };
        print(&self.format, &client.call(client.pfs().inspect_commit(request))?)
    }
}

/// Wait until a commit has finished, and fail if its job did
#[derive(Args)]
pub struct Wait {
    #[arg(value_name = "REPO@REF")]
    commit: Reference,
    #[command(flatten)]
    format: Format,
}

impl Wait {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let info = waiting::for_commit(client, self.commit.commit(project)?)?;
        output::even_if_unread(print(&self.format, &info))?;
        if info.error.is_empty() {
            return Ok(());
        }
        let commit = info.commit.unwrap_or_default();
        let job = Pipeline::new(project, &repo_name(&commit.repo)).job(&commit.id);
        match waiting::find_job(client, job)? {
            Some(job) => waiting::check_succeeded(client, &[job]),
            None => bail!("commit {} finished with an error: {}", commit_name(&commit), info.error),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Origin {
    User,
    Auto,
}

impl Origin {
    fn kind(self) -> OriginKind {
        match self {
            Self::User => OriginKind::User,
            Self::Auto => OriginKind::Auto,
        }
    }
}

const HEADER: [&str; 8] =
    ["PROJECT", "REPO", "COMMIT", "FINISHED", "SIZE", "ORIGIN", "CREATOR", "DESCRIPTION"];

fn row(format: &Format, info: CommitInfo) -> [String; 8] {
    let (origin, Commit { repo, id, .. }) = (
        info.origin.unwrap_or_default().kind().as_str_name().into(),
        info.commit.unwrap_or_default(),
    );
    let about =
        if info.error.is_empty() { info.description } else { format!("error: {}", info.error) };
    let size = info.finished.map_or("-".into(), |_| output::size(info.size_bytes_upper_bound));
    [
        project_name(&repo),
        repo_name(&repo),
        id,
        format.time(info.finished),
        size,
        origin,
        output::or_dash(info.created_by),
        about,
    ]
}

/// Print a repo's commits, and then each new one as it starts
#[derive(Args)]
pub struct Subscribe {
    #[arg(value_name = "REPO[@BRANCH]")]
    of: Reference,
    /// Begin after this commit
    #[arg(long, conflicts_with = "new")]
    from: Option<String>,
    /// Only commits that do not exist yet
    #[arg(long)]
    new: bool,
    /// Only commits that users made, or only those that Tusk made
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "all")]
    origin: Option<Origin>,
    /// Commits of every origin, which is the default
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    format: Format,
}

impl Subscribe {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let (repo, mut from) = (
            Some(self.of.repo(project)),
            self.from.map(|from| self.of.sibling(project, &from)).transpose()?,
        );
        if self.new {
            let newest = client
                .stream(client.pfs().list_commit(ListCommitRequest {
                    repo: repo.clone(),
                    number: 1,
                    ..Default::default()
                }))?
                .next();
            from = newest.transpose()?.and_then(|info| info.commit);
        }
        let request = SubscribeCommitRequest {
            repo,
            branch: self.of.name.unwrap_or_default(),
            from,
            origin_kind: self.origin.map(Origin::kind).unwrap_or_default().into(),
            ..Default::default()
        };
        let mut header = Some(HEADER.join("\t"));
        client.follow_commits(request)?.try_for_each(|info| {
            self.format.lines(
                &header.take().unwrap_or_default(),
                [info].into_iter(),
                |out, info| {
                    Ok(writeln!(
                        out,
                        "{}",
                        row(&self.format, info).map(|cell| output::one_line(&cell)).join("\t")
                    )?)
                },
            )
        })
    }
}

/// List the commits that added, changed or deleted a file, newest first
#[derive(Args)]
pub struct Find {
    #[arg(value_name = "REPO@REF:PATH")]
    file: Reference,
    /// At most this many
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    limit: u32,
    /// Search for at most this long
    #[arg(long, value_parser = crate::engine::parse_span)]
    timeout: Option<std::time::Duration>,
    /// Print the API's messages as JSON
    #[arg(long)]
    json: bool,
}

impl Find {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let File { commit, path, .. } = self.file.file(project)?;
        let mut request = tonic::Request::new(FindCommitsRequest {
            start: commit,
            file_path: path,
            limit: self.limit,
        });
        self.timeout.into_iter().for_each(|timeout| request.set_timeout(timeout));
        Format::raw_if(self.json).lines(
            "",
            client.stream(client.pfs().find_commits(request))?,
            |out, answer| {
                match answer.result {
                    Some(find_commits_response::Result::FoundCommit(commit)) => {
                        writeln!(out, "{}", commit_name(&commit))?
                    }
                    Some(find_commits_response::Result::LastSearchedCommit(last)) => {
                        output::note(format_args!(
                            "Searched {}, back to {}.",
                            output::count(answer.commits_searched, "commit"),
                            last.id
                        ))
                    }
                    None => {}
                }
                Ok(())
            },
        )
    }
}

/// List commit sets, or the commits of a set, a repo or a branch
#[derive(Args)]
pub struct List {
    #[arg(value_name = "ID | REPO[@REF]")]
    of: Option<Reference>,
    /// At most this many
    #[arg(short, long, default_value_t = 0, hide_default_value = true)]
    number: u32,
    /// Stop before this ancestor
    #[arg(short, long, requires = "of")]
    from: Option<String>,
    /// Only commits that users made, or only those that Tusk made
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "all")]
    origin: Option<Origin>,
    /// Commits of every origin, which is the default
    #[arg(long)]
    all: bool,
    /// List each set's commits
    #[arg(short = 'x', long)]
    expand: bool,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let Some(of) = &self.of else {
            let sets =
                client.stream(client.pfs().list_commit_set(ListCommitSetRequest {
                    project: Some(Project::new(project)),
                }))?;
            return if self.expand {
                self.commits(sets.map_ok(|set| set.commits).flatten_ok())
            } else {
                self.sets(sets)
            };
        };
        if let Some(id) = of.bare_id() {
            let request = InspectCommitSetRequest {
                commit_set: Some(CommitSet { id: id.into() }),
                wait: false,
            };
            return self.commits(client.stream(client.pfs().inspect_commit_set(request))?);
        }
        let request = ListCommitRequest {
            repo: Some(of.repo(project)),
            from: self.from.as_ref().map(|from| of.sibling(project, from)).transpose()?,
            to: of.name.as_ref().map(|_| of.commit(project)).transpose()?,
            number: self.number.into(),
            origin_kind: self.origin_kind().unwrap_or_default().into(),
            ..Default::default()
        };
        self.commits(client.stream(client.pfs().list_commit(request))?)
    }

    fn origin_kind(&self) -> Option<OriginKind> {
        self.origin.map(Origin::kind)
    }

    fn limit(&self) -> usize {
        if self.number == 0 { usize::MAX } else { self.number as usize }
    }

    fn commits(
        &self,
        commits: impl Iterator<Item = tusk_client::Result<CommitInfo>>,
    ) -> Result<()> {
        let commits = commits.filter_ok(|info| {
            self.origin_kind().is_none_or(|kind| kind == info.origin.unwrap_or_default().kind())
        });
        self.format.table(HEADER, commits.take(self.limit()), |info| row(&self.format, info))
    }

    fn sets(&self, sets: impl Iterator<Item = tusk_client::Result<CommitSetInfo>>) -> Result<()> {
        self.format.table(
            ["ID", "SUBCOMMITS", "PROGRESS", "CREATED", "MODIFIED"],
            sets.take(self.limit()),
            |CommitSetInfo { commit_set, commits }| {
                let id = commit_set.unwrap_or_default().id;
                let failed = commits.iter().filter(|info| !info.error.is_empty()).count();
                let finished = commits.iter().filter(|info| info.finished.is_some()).count();
                let created = commits
                    .iter()
                    .find(|info| info.commit.as_ref().is_some_and(|commit| commit.id == id))
                    .and_then(|info| info.started);
                let modified = commits
                    .iter()
                    .filter_map(|info| info.updated_at)
                    .max_by_key(|time| (time.seconds, time.nanos));
                [
                    id,
                    commits.len().to_string(),
                    output::bar(finished - failed, failed, commits.len()),
                    self.format.time(created),
                    self.format.time(modified),
                ]
            },
        )
    }
}

#[derive(Args)]
struct Removed {
    /// All commits with an ID, or one commit
    #[arg(value_name = "ID | REPO@REF")]
    commit: Reference,
    /// With one commit: also those that were made from it
    #[arg(short, long)]
    recursive: bool,
}

/// Take commits out of the history. Their changes live on in their children, and their jobs go
#[derive(Args)]
pub struct Squash {
    #[command(flatten)]
    removed: Removed,
}

impl Squash {
    pub fn run(self, session: &Session) -> Result<()> {
        let ((client, project), Removed { commit, recursive }) = (session.open()?, self.removed);
        match commit.bare_id().map(|id| Some(CommitSet { id: id.into() })) {
            Some(commit_set) => session.queued(
                client.call(client.pfs().squash_commit_set(SquashCommitSetRequest { commit_set })),
            )?,
            None => {
                _ = client.call(client.pfs().squash_commit(SquashCommitRequest {
                    commit: Some(commit.commit(project)?),
                    recursive,
                }))?
            }
        }
        Ok(())
    }
}

/// Delete commits that have no children, with their changes and their jobs
#[derive(Args)]
pub struct Delete {
    #[command(flatten)]
    removed: Removed,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let ((client, project), Removed { commit, recursive }) = (session.open()?, self.removed);
        match commit.bare_id().map(|id| Some(CommitSet { id: id.into() })) {
            Some(commit_set) => {
                client.call(client.pfs().drop_commit_set(DropCommitSetRequest { commit_set }))?
            }
            None => {
                _ = client.call(client.pfs().drop_commit(DropCommitRequest {
                    commit: Some(commit.commit(project)?),
                    recursive,
                }))?
            }
        }
        Ok(())
    }
}
