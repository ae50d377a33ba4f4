use itertools::Itertools;
use tusk_auth::{Permission::*, Resource};
use tusk_pfs::{Transaction, journal::View};
use tusk_pps::META;
use tusk_proto::{USER_REPO, pfs::*};

use crate::{
    auth_api::auth_info,
    calls::{Call, Sink, limit},
    failure::{Failure, Outcome},
    keys,
};

pub fn create(call: &Call, txn: &mut Transaction, request: &CreateRepoRequest) -> Outcome<()> {
    let key = keys::repo_key(&request.repo)?;
    if !key.is_user() {
        return Err(Failure::invalid(format!(
            "name ({}.{}) invalid: only alphanumeric characters, underscores, and dashes are allowed",
            key.name, key.kind
        )));
    }
    if request.update {
        call.caller.require_or_create(txn, &key, RepoWrite)?;
        txn.update_repo(&key, &request.description)?;
    } else {
        call.caller.require(txn, Resource::Project(key.project.clone()), ProjectCreateRepo)?;
        txn.create_repo(&key, &request.description)?;
    }
    Ok(call.caller.own_new_repos(txn)?)
}

/// The view of a pipeline's datums, which has no row of its own.
fn meta_repo(output: &tusk_pfs::Repo) -> Option<tusk_pfs::Repo> {
    let has_jobs = output.key.is_user() && output.managed_branch.is_some() && !output.is_fed;
    has_jobs.then(|| tusk_pfs::Repo {
        key: output.key.of_kind(META),
        description: format!("Datums of pipeline {}.", output.key),
        metadata: Default::default(),
        ..output.clone()
    })
}

fn repo_info(call: &Call, view: &View, repo: tusk_pfs::Repo) -> Outcome<RepoInfo> {
    let tusk_pfs::Retention { commits, days } = repo.retention;
    let branches =
        if call.reads_in(view, &repo.key) { view.branches(&repo.key)? } else { Vec::new() };
    Ok(RepoInfo {
        repo: Some(keys::repo(&repo.key)),
        created: keys::timestamp(repo.created),
        size_bytes_upper_bound: view.repo_size(&repo.key)? as i64,
        auth_info: auth_info(view, &call.caller, &(&repo.key).into())?,
        retention: commits.or(days).map(|_| Retention { commits, days }),
        branches: branches.iter().map(|branch| keys::branch(&branch.key)).collect(),
        description: repo.description,
        metadata: repo.metadata,
        details: None,
    })
}

pub fn inspect(call: &Call, request: InspectRepoRequest) -> Outcome<RepoInfo> {
    let key = keys::repo_key(&request.repo)?;
    let info = call.pfs.read(|view| {
        if !call.caller.can_see(view, &key)? {
            call.caller.require(view, &key, RepoRead)?;
        }
        repo_info(call, view, stored_or_meta(view, &key)?)
    })?;
    Ok(RepoInfo {
        details: Some(repo_info::Details { size_bytes: info.size_bytes_upper_bound }),
        ..info
    })
}

pub fn list(call: &Call, request: ListRepoRequest, sink: &Sink<RepoInfo>) -> Outcome<()> {
    let mut repos = call
        .pfs
        .read(|view| view.repos())?
        .into_iter()
        .flat_map(|repo| meta_repo(&repo).into_iter().chain([repo]))
        .collect_vec();
    repos.retain(|repo| {
        keys::in_projects(&request.projects, &repo.key)
            && (request.r#type.is_empty() || request.r#type == repo.key.kind)
            && call.pfs.read(|view| call.caller.can_see(view, &repo.key)).unwrap_or(false)
    });
    let page = request.page.unwrap_or_default();
    let page =
        repos.chunks(limit(page.page_size)).nth(page.page_index as usize).unwrap_or_default();
    page.iter()
        .try_for_each(|repo| sink.send(call.pfs.read(|view| repo_info(call, view, repo.clone()))?))
}

/// As in Pachyderm, a repo that the caller may not delete counts as missing.
pub fn delete(call: &Call, txn: &mut Transaction, request: &DeleteRepoRequest) -> Outcome<bool> {
    let key = keys::repo_key(&request.repo)?;
    Ok(call.caller.can(txn, &key, RepoDelete)?
        && !txn.delete_repos(&[key], request.force)?.is_empty())
}

pub fn delete_many(call: &Call, request: DeleteReposRequest) -> Outcome<DeleteReposResponse> {
    let deleted = call.pfs.transact(|txn| {
        let all = txn.repos()?.into_iter().map(|repo| repo.key);
        let chosen = all.filter(|key| {
            request.all
                || (!request.projects.is_empty() && keys::in_projects(&request.projects, key))
        });
        let chosen =
            chosen.filter(|key| call.caller.can_see(txn, key).unwrap_or(false)).collect_vec();
        chosen.iter().try_for_each(|key| call.caller.require(txn, key, RepoDelete))?;
        txn.delete_repos(&chosen, request.force)
    })?;
    Ok(DeleteReposResponse { repos: deleted.iter().map(keys::repo).collect() })
}

pub fn stored_or_meta(view: &View, key: &tusk_pfs::RepoKey) -> Outcome<tusk_pfs::Repo> {
    let meta = (key.kind == META)
        .then(|| view.find_repo(&key.of_kind(USER_REPO)))
        .transpose()?
        .flatten()
        .as_ref()
        .and_then(meta_repo);
    Ok(meta.map_or_else(|| view.repo(key), Ok)?)
}
