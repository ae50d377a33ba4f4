//! Between the API's names for things and the libraries' keys.

use std::time::SystemTime;

use prost_types::Timestamp;
use tusk_pfs::{BranchKey, CommitId, CommitKey, CommitRef, RepoKey, Time, check_name, tree::Item};
use tusk_proto::{pfs, pps};

use crate::failure::{Failure, Outcome};

/// The SDK sends a repo with no name where it means none.
pub fn named(repo: &Option<pfs::Repo>) -> Option<&pfs::Repo> {
    repo.as_ref().filter(|repo| !repo.name.is_empty())
}

pub fn project_name(project: &Option<pfs::Project>) -> Outcome<String> {
    let name = project
        .as_ref()
        .map(|project| project.name.as_str())
        .filter(|name| !name.is_empty())
        .unwrap_or(tusk_pfs::DEFAULT_PROJECT);
    Ok(check_name(name).map(|()| name.into())?)
}

pub fn repo_key(repo: &Option<pfs::Repo>) -> Outcome<RepoKey> {
    let repo = named(repo).ok_or_else(|| Failure::invalid("must specify a repo"))?;
    check_name(repo.project_name())?;
    check_name(&repo.name)?;
    check_name(repo.kind())?;
    Ok(RepoKey {
        project: repo.project_name().into(),
        name: repo.name.clone(),
        kind: repo.kind().into(),
    })
}

pub fn branch_key(branch: Option<&pfs::Branch>) -> Outcome<BranchKey> {
    let branch = branch
        .filter(|branch| !branch.name.is_empty())
        .ok_or_else(|| Failure::invalid("must specify a branch, as in REPO@master"))?;
    check_name(&branch.name)?;
    Ok(repo_key(&branch.repo)?.branch(&branch.name))
}

/// The SDK also sends an empty commit where it means none.
pub fn given(commit: &Option<pfs::Commit>) -> bool {
    commit.as_ref().is_some_and(|commit| {
        !commit.id.is_empty()
            || commit.branch.as_ref().is_some_and(|branch| !branch.name.is_empty())
    })
}

pub fn commit_ref(commit: &Option<pfs::Commit>) -> Outcome<CommitRef> {
    let Some(pfs::Commit { repo, id, branch }) = commit.as_ref().filter(|_| given(commit)) else {
        return Err(Failure::invalid("must specify a branch or a commit, as in REPO@master"));
    };
    let branch = branch.clone().unwrap_or_default();
    let repo = repo_key(if named(repo).is_some() { repo } else { &branch.repo })?;
    let name = if id.is_empty() || id.starts_with(['^', '~', '.']) {
        branch.name + id
    } else {
        id.clone()
    };
    Ok(CommitRef { repo, name })
}

/// A meta repo's commits are those of the output. Also says whether it was one.
pub fn behind_meta(reference: CommitRef) -> (CommitRef, bool) {
    match reference.repo.kind == tusk_pps::META {
        true => {
            (CommitRef { repo: reference.repo.of_kind(tusk_proto::USER_REPO), ..reference }, true)
        }
        false => (reference, false),
    }
}

pub fn commit_id(id: &str) -> Outcome<CommitId> {
    CommitId::parse(id).ok_or_else(|| {
        tonic::Status::not_found(format!("ID {id:?} not found: an ID has 32 hex digits")).into()
    })
}

pub fn pipeline_key(pipeline: &Option<pps::Pipeline>) -> Outcome<RepoKey> {
    let pipeline = pipeline
        .as_ref()
        .filter(|pipeline| !pipeline.name.is_empty())
        .ok_or_else(|| Failure::invalid("must specify a pipeline"))?;
    repo_key(&Some(pipeline.output_repo()))
}

pub fn job_key(job: &Option<pps::Job>) -> Outcome<CommitKey> {
    let job = job
        .as_ref()
        .filter(|job| !job.id.is_empty())
        .ok_or_else(|| Failure::invalid("must specify a job, as in PIPELINE@ID"))?;
    Ok(pipeline_key(&job.pipeline)?.commit(commit_id(&job.id)?))
}

/// An empty list of projects means all.
pub fn in_projects(projects: &[pfs::Project], key: &RepoKey) -> bool {
    let named = |project: &pfs::Project| {
        project.name == key.project
            || (project.name.is_empty() && key.project == tusk_pfs::DEFAULT_PROJECT)
    };
    projects.is_empty() || projects.iter().any(named)
}

pub fn repo(key: &RepoKey) -> pfs::Repo {
    pfs::Repo::new(&key.project, &key.name, &key.kind)
}

pub fn branch(key: &BranchKey) -> pfs::Branch {
    repo(&key.repo).branch(&key.name)
}

pub fn commit(key: &CommitKey) -> pfs::Commit {
    repo(&key.repo).commit(&key.id.to_string())
}

pub fn pipeline(key: &RepoKey) -> pps::Pipeline {
    pps::Pipeline::new(&key.project, &key.name)
}

pub fn job(key: &CommitKey) -> pps::Job {
    pipeline(&key.repo).job(&key.id.to_string())
}

pub fn timestamp(time: impl Into<Option<Time>>) -> Option<Timestamp> {
    time.into().map(|time| SystemTime::from(time).into())
}

/// The SDK sends the start of 1970 where it means no time.
pub fn time(timestamp: Option<Timestamp>) -> Option<Time> {
    Some(SystemTime::try_from(timestamp?).ok()?.into()).filter(|time| *time != Time::default())
}

pub fn file_info(file: pfs::File, committed: Option<Time>, item: Item) -> pfs::FileInfo {
    let file_type = if item.file().is_some() { pfs::FileType::File } else { pfs::FileType::Dir };
    pfs::FileInfo {
        file: Some(file),
        file_type: file_type.into(),
        committed: timestamp(committed),
        size_bytes: item.size() as i64,
        hash: item.hash().0.into(),
        executable: item.file().is_some_and(|file| file.executable),
    }
}
