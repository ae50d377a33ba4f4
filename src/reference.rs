//! `repo[.type][@ref[:path]]` and `pipeline@id`.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use tusk_proto::{USER_REPO, is_commit_id, pfs, pps};

#[derive(Clone)]
pub struct Reference {
    text: String,
    repo: String,
    pub name: Option<String>,
    pub path: Option<String>,
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (repo, rest) =
            text.split_once('@').map_or((text, None), |(repo, rest)| (repo, Some(rest)));
        let (name, path) = rest
            .map(|rest| {
                rest.split_once(':').map_or((rest, None), |(name, path)| (name, Some(path)))
            })
            .unzip();
        ensure!(
            !repo.is_empty() && name != Some(""),
            "expected REPO, REPO@BRANCH or REPO@BRANCH:PATH"
        );
        Ok(Self {
            text: text.into(),
            repo: repo.into(),
            name: name.map(Into::into),
            path: path.flatten().map(Into::into),
        })
    }
}

impl Reference {
    /// The reference if it is nothing but an ID.
    pub fn bare_id(&self) -> Option<&str> {
        is_commit_id(&self.text).then_some(&self.text)
    }

    pub fn repo(&self, project: &str) -> pfs::Repo {
        let (name, kind) = self.repo.split_once('.').unwrap_or((&self.repo, USER_REPO));
        pfs::Repo::new(project, name, kind)
    }

    /// For commands that would do more than was meant if they let a branch or a path pass.
    pub fn only_repo(&self, project: &str) -> Result<pfs::Repo> {
        ensure!(self.name.is_none(), "{:?} is more than a repo's name", self.text);
        Ok(self.repo(project))
    }

    fn name(&self) -> Result<&str> {
        match &self.name {
            Some(name) => Ok(name),
            None => bail!(
                "{:?} names no branch or commit; write REPO@master, or REPO@master:PATH",
                self.text
            ),
        }
    }

    fn check_no_path(&self) -> Result<()> {
        ensure!(self.path.is_none(), "{:?} has a path, and this command takes none", self.text);
        Ok(())
    }

    pub fn branch(&self, project: &str) -> Result<pfs::Branch> {
        self.check_no_path()?;
        Ok(self.repo(project).branch(self.name()?))
    }

    /// Another commit of the same repo, given with or without `REPO@`.
    pub fn sibling(&self, project: &str, text: &str) -> Result<pfs::Commit> {
        let full = if text.contains('@') { text.into() } else { format!("{}@{text}", self.repo) };
        full.parse::<Self>()?.commit(project)
    }

    pub fn commit(&self, project: &str) -> Result<pfs::Commit> {
        self.check_no_path()?;
        self.containing_commit(project)
    }

    pub fn containing_commit(&self, project: &str) -> Result<pfs::Commit> {
        let name = self.name()?;
        let (branch, id) = name.split_once('=').unwrap_or(("", name));
        let repo = self.repo(project);
        Ok(pfs::Commit {
            branch: (!branch.is_empty()).then(|| repo.branch(branch)),
            ..repo.commit(id)
        })
    }

    /// With no path, the root.
    pub fn file(&self, project: &str) -> Result<pfs::File> {
        Ok(self.containing_commit(project)?.file(self.path.as_deref().unwrap_or_default()))
    }

    /// The same, but a branch or an ancestor stands for its job too.
    pub fn resolved_job(&self, client: &tusk_client::Client, project: &str) -> Result<pps::Job> {
        self.job(project).or_else(|_| {
            let info = client.call(client.pfs().inspect_commit(pfs::InspectCommitRequest {
                commit: Some(self.commit(project)?),
                wait: 0,
            }))?;
            Ok(pps::Pipeline::new(project, &self.repo).job(&info.commit.unwrap_or_default().id))
        })
    }

    pub fn job(&self, project: &str) -> Result<pps::Job> {
        self.check_no_path()?;
        match &self.name {
            Some(id) if is_commit_id(id) => Ok(pps::Pipeline::new(project, &self.repo).job(id)),
            _ => bail!(
                "{:?} is not a job; write PIPELINE@ID, with an ID from `tusk list job -p PIPELINE`",
                self.text
            ),
        }
    }
}

pub fn repo_name(repo: &Option<pfs::Repo>) -> String {
    let repo = repo.clone().unwrap_or_default();
    if repo.kind() == USER_REPO { repo.name } else { format!("{}.{}", repo.name, repo.r#type) }
}

pub fn project_name(repo: &Option<pfs::Repo>) -> String {
    repo.clone().unwrap_or_default().project_name().into()
}

pub fn branch_name(branch: &pfs::Branch) -> String {
    format!("{}@{}", repo_name(&branch.repo), branch.name)
}

pub fn commit_name(commit: &pfs::Commit) -> String {
    format!("{}@{}", repo_name(&commit.repo), commit.id)
}

pub fn job_name(job: &pps::Job) -> String {
    format!("{}@{}", job.pipeline.as_ref().map_or("", |pipeline| &pipeline.name), job.id)
}
