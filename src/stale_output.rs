//! Tells the user when a job's commit shows an earlier job's files.
//!
//! A commit whose job has failed, or is still running, holds the last good output.

use anyhow::Result;
use tusk_client::Client;
use tusk_proto::pfs::{Commit, CommitInfo, File, InspectCommitRequest, InspectFileRequest};

use crate::{output, reference::commit_name};

/// How many ancestors are searched for the commit that made the files.
const MAX_ANCESTORS: usize = 200;

/// Prints a notice on stderr if `file` lies in a job's commit that has no output of its own.
pub fn print_notice(client: &Client, file: &File) {
    // The read that follows reports a missing commit or a lost connection.
    if let Ok(Some(notice)) = build_notice(client, file.commit.clone()) {
        output::note(notice);
    }
}

fn inspect_commit(client: &Client, commit: Option<Commit>) -> Result<CommitInfo> {
    Ok(client.call(client.pfs().inspect_commit(InspectCommitRequest { commit, wait: 0 }))?)
}

fn is_successful(info: &CommitInfo) -> bool {
    info.finished.is_some() && info.error.is_empty()
}

/// Returns the hash of all files of `commit`, or `None` if it has none.
fn find_root_hash(client: &Client, commit: &Commit) -> Result<Option<Vec<u8>>> {
    let request = InspectFileRequest { file: Some(commit.file("/")) };
    Ok(client.find(client.pfs().inspect_file(request))?.map(|info| info.hash.to_vec()))
}

fn build_notice(client: &Client, commit: Option<Commit>) -> Result<Option<String>> {
    let info = inspect_commit(client, commit)?;
    // Each job reads its pipeline's spec repo, and nothing else does.
    let mut upstream_repos = info.direct_provenance.iter().flat_map(|commit| &commit.repo);
    let is_job_commit = upstream_repos.any(|repo| repo.kind() == "spec");
    let commit = info.commit.clone().unwrap_or_default();
    let is_output_repo = commit.repo.iter().any(|repo| repo.kind() == tusk_proto::USER_REPO);
    if !is_job_commit || !is_output_repo || is_successful(&info) {
        return Ok(None);
    }

    let outcome = if info.finished.is_some() { "did not succeed" } else { "has not ended" };
    let root_hash = find_root_hash(client, &commit)?;
    let origin = match find_successful_ancestor(client, info)? {
        Some(ancestor) if find_root_hash(client, &ancestor)? == root_hash => {
            format!(
                "these are the files of {}, the last job that succeeded",
                commit_name(&ancestor)
            )
        }
        _ if root_hash.is_none() => "it has no files".into(),
        _ => "these are the files of the last job that succeeded".into(),
    };
    Ok(Some(format!("Job {} {outcome}, so {origin}.", commit_name(&commit))))
}

fn find_successful_ancestor(client: &Client, mut info: CommitInfo) -> Result<Option<Commit>> {
    for _ in 0..MAX_ANCESTORS {
        let Some(parent) = info.parent_commit else { break };
        info = inspect_commit(client, Some(parent))?;
        if is_successful(&info) {
            return Ok(info.commit);
        }
    }
    Ok(None)
}
