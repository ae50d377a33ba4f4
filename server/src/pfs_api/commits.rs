//! Commits and commit sets.

use futures::{StreamExt, stream};
use itertools::Itertools;
use tonic::Status;
use tusk_auth::Permission::*;
use tusk_pfs::{
    CommitKey, Error, Origin, Removal, Transaction,
    journal::{Order, View},
};
use tusk_pps::Jobs;
use tusk_proto::{pfs::*, transaction::TransactionRequest};

use crate::{
    calls::{Call, Replies, Sink, by_age, limit},
    failure::{Failure, Outcome},
    keys,
    transactions::{perform, refuse_in_transaction},
};

/// Whether it passes a request's filter on origins.
pub fn is_wanted(commit: &tusk_pfs::Commit, kind: OriginKind, all: bool) -> bool {
    all || [OriginKind::Unknown, origin(commit)].contains(&kind)
}

fn origin(commit: &tusk_pfs::Commit) -> OriginKind {
    match commit.origin {
        Origin::User => OriginKind::User,
        Origin::Auto => OriginKind::Auto,
    }
}

pub fn commit_info(view: &View, commit: &tusk_pfs::Commit) -> Outcome<CommitInfo> {
    let key = &commit.key;
    let size = commit.finished.and(commit.tree).map_or(0, |tree| tree.weight as i64);
    Ok(CommitInfo {
        commit: Some(keys::commit(key)),
        origin: Some(CommitOrigin { kind: origin(commit).into() }),
        description: commit.description.clone(),
        parent_commit: commit.parent_key().as_ref().map(keys::commit),
        child_commits: view
            .children(key)?
            .into_iter()
            .map(|id| keys::commit(&key.repo.commit(id)))
            .collect(),
        started: keys::timestamp(commit.started),
        finishing: keys::timestamp(commit.finished),
        finished: keys::timestamp(commit.finished),
        direct_provenance: commit
            .provenance
            .iter()
            .map(|pin| keys::commit(&pin.commit()))
            .collect(),
        error: commit.error.clone(),
        size_bytes_upper_bound: size,
        details: Some(commit_info::Details { size_bytes: size, ..Default::default() }),
        created_at: keys::timestamp(commit.started),
        updated_at: keys::timestamp(commit.finished.unwrap_or(commit.started)),
        metadata: commit.metadata.clone(),
        created_by: commit.created_by.clone(),
        direct_subvenance: Vec::new(),
    })
}

/// For a field that may be left out, and is only read.
pub fn optional(
    call: &Call,
    view: &View,
    commit: &Option<Commit>,
) -> Outcome<Option<tusk_pfs::Commit>> {
    let Some(reference) = keys::given(commit).then(|| keys::commit_ref(commit)).transpose()? else {
        return Ok(None);
    };
    call.caller.require(view, &reference.repo, RepoRead)?;
    Ok(Some(view.resolve(&reference)?))
}

pub fn start(call: &Call, txn: &mut Transaction, request: &StartCommitRequest) -> Outcome<Commit> {
    let branch = keys::branch_key(request.branch.as_ref())?;
    call.caller.require(txn, &branch.repo, RepoWrite)?;
    let parent = optional(call, txn, &request.parent)?;
    Ok(keys::commit(&txn.start_commit(&branch, parent, &request.description)?.key))
}

pub fn finish_in(call: &Call, txn: &mut Transaction, request: &FinishCommitRequest) -> Outcome<()> {
    let reference = keys::commit_ref(&request.commit)?;
    call.caller.require(txn, &reference.repo, RepoWrite)?;
    let key = txn.resolve(&reference)?.key;
    match txn.find_job(&key)?.filter(|job| !job.has_ended()) {
        Some(_) if request.force => Ok(tusk_pps::stop_job(txn, &key, &request.error)?),
        Some(_) => Err(Error::Refused(format!(
            "commit {key} is a job's output; use --force to kill the job"
        ))
        .into()),
        None => Ok(txn.finish_commit(&key, &request.description, &request.error)?),
    }
}

pub fn finish(call: &Call, request: FinishCommitRequest) -> Outcome<()> {
    let reference = call.commit(&request.commit, RepoWrite)?;
    match call.pfs.read(|view| view.resolve(&reference)) {
        // This way its edit log is folded in the same record.
        Ok(commit) if commit.logged > 0 && call.transaction.is_none() => {
            Ok(call.pfs.finish_commit(&commit.key, &request.description, &request.error)?)
        }
        _ => {
            perform(call, TransactionRequest { finish_commit: Some(request), ..Default::default() })
                .map(drop)
        }
    }
}

pub fn clear(call: &Call, request: ClearCommitRequest) -> Outcome<()> {
    let reference = call.commit(&request.commit, RepoWrite)?;
    Ok(call.pfs.clear_commit(&call.pfs.read(|view| view.resolve(&reference))?.key)?)
}

async fn finished(call: &Call, key: &CommitKey) -> Result<CommitInfo, Status> {
    call.wait_for(key.watch_key(), |view| {
        let commit = view
            .find_commit(key)?
            .ok_or_else(|| Error::Refused(format!("commit {key} was deleted")))?;
        commit.finished.map(|_| commit_info(view, &commit)).transpose()
    })
    .await
}

pub async fn inspect(call: Call, request: InspectCommitRequest) -> Result<CommitInfo, Status> {
    let (reference, is_meta) = keys::behind_meta(call.commit(&request.commit, RepoInspectCommit)?);
    let commit = call.run(move |call| Ok(call.pfs.read(|view| view.resolve(&reference))?)).await?;
    let awaited = match request.wait() {
        CommitState::Finishing | CommitState::Finished => vec![commit.key.clone()],
        CommitState::Ready if commit.finished.is_none() => {
            commit.provenance.iter().map(tusk_pfs::Pin::commit).collect()
        }
        _ => Vec::new(),
    };
    for key in awaited {
        finished(&call, &key).await?;
    }
    // An input that never moves is read by every job, so lists leave this out, and here it has a limit.
    const MAX_READERS: usize = 10_000;
    let describe = move |view: &View| {
        let direct_subvenance =
            view.readers(&commit.key, MAX_READERS)?.iter().map(keys::commit).collect();
        Ok(CommitInfo { direct_subvenance, ..commit_info(view, &view.commit(&commit.key)?)? })
    };
    let mut info = call.run(move |call| call.pfs.read(describe)).await?;
    let own = info.commit.iter_mut().chain(&mut info.parent_commit).chain(&mut info.child_commits);
    own.flat_map(|commit| &mut commit.repo)
        .filter(|_| is_meta)
        .for_each(|repo| repo.r#type = tusk_pps::META.into());
    Ok(info)
}

pub fn list(call: &Call, request: ListCommitRequest, sink: &Sink<CommitInfo>) -> Outcome<()> {
    let pfs = &call.pfs;
    let resolve = |commit| pfs.read(|view| optional(call, view, commit));
    let order = by_age(request.reverse);
    let after = keys::time(request.started_time);
    let commits: Box<dyn Iterator<Item = tusk_pfs::Result<_>>> =
        match (resolve(&request.from)?, resolve(&request.to)?) {
            (_, Some(_)) if request.reverse => {
                return Err(Failure::invalid("cannot use `reverse` together with `to`"));
            }
            (from, Some(to)) => {
                let from = from.map(|from| from.key);
                Box::new(pfs.ancestry(to).take_while(move |commit| {
                    !commit.as_ref().is_ok_and(|commit| Some(&commit.key) == from.as_ref())
                }))
            }
            (Some(_), None) => {
                return Err(Failure::invalid(
                    "cannot use `from` without `to`; name a branch or commit, as in REPO@master",
                ));
            }
            (None, None) if keys::named(&request.repo).is_some() => {
                let repo = call.repo(&request.repo, RepoListCommit)?;
                pfs.read(|view| super::repos::stored_or_meta(view, &repo))?;
                Box::new(pfs.history(&repo, after, order))
            }
            (None, None) => Box::new(
                pfs.commit_sets(after, order)
                    .map(|id| pfs.read(|view| view.commit_set(id?)))
                    .flatten_ok()
                    .filter_ok(|commit| call.reads(&commit.key.repo)),
            ),
        };
    for commit in commits
        .filter_ok(|commit| is_wanted(commit, request.origin_kind(), request.all))
        .take(limit(request.number))
    {
        sink.send(pfs.read(|view| commit_info(view, &commit?))?)?;
    }
    Ok(())
}

fn set_infos(call: &Call, id: tusk_pfs::CommitId) -> Outcome<Vec<(CommitKey, CommitInfo)>> {
    call.pfs.read(|view| {
        view.commit_set_with_provenance(id)?
            .into_iter()
            .filter(|commit| call.reads_in(view, &commit.key.repo))
            .map(|commit| Ok((commit.key.clone(), commit_info(view, &commit)?)))
            .collect()
    })
}

pub async fn inspect_set(
    call: Call,
    request: InspectCommitSetRequest,
) -> Result<Replies<CommitInfo>, Status> {
    let id = keys::commit_id(&request.commit_set.unwrap_or_default().id)?;
    let mut commits = call.run(move |call| set_infos(call, id)).await?;
    if commits.is_empty() {
        return Err(Failure::from(Error::CommitSetNotFound(id)).into());
    }
    if !request.wait {
        return Ok(stream::iter(commits).map(|(_, info)| Ok(info)).boxed());
    }
    commits.sort_by_key(|(_, info)| info.finished.is_none());

    Ok(stream::iter(commits)
        .map(move |(key, _)| (call.clone(), key))
        .then(|(call, key)| async move { finished(&call, &key).await })
        .boxed())
}

pub fn list_sets(
    call: &Call,
    request: ListCommitSetRequest,
    sink: &Sink<CommitSetInfo>,
) -> Outcome<()> {
    for id in call.pfs.commit_sets(None, Order::Descending) {
        let id = id?;
        let (keys, commits): (Vec<_>, _) = set_infos(call, id)?.into_iter().unzip();
        if keys.iter().any(|key| keys::in_projects(request.project.as_slice(), &key.repo)) {
            sink.send(CommitSetInfo {
                commit_set: Some(CommitSet { id: id.to_string() }),
                commits,
            })?;
        }
    }
    Ok(())
}

pub fn remove(
    call: &Call,
    commit: &Option<Commit>,
    recursive: bool,
    removal: Removal,
) -> Outcome<()> {
    refuse_in_transaction(call)?;
    let reference = call.commit(commit, RepoDeleteCommit)?;
    let list_commits =
        |view: &View| view.removable_commits(&view.resolve(&reference)?.key, recursive);
    if removal == Removal::Squash {
        call.pfs.preserve_file_times(&call.pfs.read(list_commits)?)?;
    }
    Ok(call.pfs.transact(|txn| {
        let keys = list_commits(txn)?;
        keys.iter().try_for_each(|key| call.caller.require(txn, &key.repo, RepoDeleteCommit))?;
        txn.remove_commits(&keys, removal)
    })?)
}

/// Prepares for squashing `set`, which must happen outside the transaction.
pub fn preserve_file_times_of_set(call: &Call, set: &Option<CommitSet>) -> Outcome<()> {
    // The transaction reports an invalid ID, and a missing permission.
    let Some(id) = set.as_ref().and_then(|set| tusk_pfs::CommitId::parse(&set.id)) else {
        return Ok(());
    };
    let commits = call.pfs.read(|view| view.commit_set(id))?;
    let mut keys = commits.into_iter().map(|commit| commit.key).collect_vec();
    keys.retain(|key| call.reads(&key.repo));
    Ok(call.pfs.preserve_file_times(&keys)?)
}

pub fn remove_set(
    call: &Call,
    txn: &mut Transaction,
    set: &Option<CommitSet>,
    removal: Removal,
) -> Outcome<()> {
    let id = keys::commit_id(set.as_ref().map_or("", |set| &set.id))?;
    txn.commit_set(id)?
        .iter()
        .try_for_each(|commit| call.caller.require(txn, &commit.key.repo, RepoDeleteCommit))?;
    let keys = txn.removable_set(id)?;
    Ok(txn.remove_commits(&keys, removal)?)
}
