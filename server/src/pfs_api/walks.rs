//! Calls that go from commit to commit, or from branch to branch.

use std::{
    collections::HashSet,
    hash::Hash,
    time::{Duration, Instant},
};

use itertools::Itertools;
use tonic::Status;
use tusk_auth::Permission::*;
use tusk_pfs::{Pin, journal::View};
use tusk_proto::pfs::{find_commits_response::Result as Found, *};

use super::{
    branches::branch_info,
    commits::{commit_info, is_wanted, optional},
};
use crate::{
    calls::{Call, Sink},
    failure::Outcome,
    keys, pickers,
};

/// How many are sent, and how many steps are taken, unless the request says otherwise.
const LIMITS: [u64; 2] = [10_000, 1000];

#[derive(Clone, Copy)]
pub enum Way {
    Up,
    Down,
}

/// Nearest first, without the starts.
fn walk<K: Clone + Eq + Hash>(
    mut level: Vec<K>,
    limits: [u64; 2],
    links: impl Fn(&K, usize) -> Outcome<Vec<K>>,
    mut visit: impl FnMut(&K) -> Outcome<()>,
) -> Outcome<()> {
    let [count, depth] =
        [0, 1].map(|at| if limits[at] == 0 { LIMITS[at] } else { limits[at] } as usize);
    let mut seen = HashSet::new();
    for _ in 0..depth {
        for key in std::mem::take(&mut level) {
            for linked in links(&key, count)? {
                if seen.len() < count && seen.insert(linked.clone()) {
                    visit(&linked)?;
                    level.push(linked);
                }
            }
        }
        if level.is_empty() || seen.len() == count {
            break;
        }
    }
    Ok(())
}

pub fn commits(
    call: &Call,
    starts: &[CommitPicker],
    limits: [u64; 2],
    way: Way,
    sink: &Sink<CommitInfo>,
) -> Outcome<()> {
    let pick = |view: &View, start| {
        pickers::commit(view, Some(start), &|repo| {
            call.caller.require(view, repo, RepoInspectCommit)
        })
        .map(|commit| commit.key)
    };
    let links = |key: &_, most| {
        call.pfs.read(|view| {
            let linked = match way {
                Way::Up => view.commit(key)?.provenance.iter().map(Pin::commit).collect(),
                Way::Down => view.readers(key, most)?,
            };
            Ok(linked
                .into_iter()
                .filter(|key| {
                    call.reads_in(view, &key.repo) && matches!(view.find_commit(key), Ok(Some(_)))
                })
                .collect())
        })
    };
    let starts =
        starts.iter().map(|start| call.pfs.read(|view| pick(view, start))).try_collect()?;
    walk(starts, limits, links, |key| {
        sink.send(call.pfs.read(|view| commit_info(view, &view.commit(key)?))?)
    })
}

pub fn branches(
    call: &Call,
    starts: &[BranchPicker],
    limits: [u64; 2],
    way: Way,
    sink: &Sink<BranchInfo>,
) -> Outcome<()> {
    let pick = |start| {
        pickers::branch(Some(start))
            .and_then(|key| call.require(&key.repo, RepoListBranch).map(|()| key))
    };
    let links = |key: &_, _| {
        let branch = call.pfs.read(|view| view.branch(key))?;
        let linked = match way {
            Way::Up => branch.provenance,
            Way::Down => branch.subvenance,
        };
        Ok(linked.into_iter().filter(|key| call.reads(&key.repo)).collect())
    };
    walk(starts.iter().map(pick).try_collect()?, limits, links, |key| {
        sink.send(call.pfs.read(|view| branch_info(view, view.branch(key)?))?)
    })
}

pub fn subscribe(
    call: &Call,
    request: SubscribeCommitRequest,
    sink: &Sink<CommitInfo>,
) -> Outcome<()> {
    let repo = call.repo(&request.repo, RepoListCommit)?;
    let mut after =
        call.pfs.read(|view| optional(call, view, &request.from))?.map(|from| from.started);
    let has_state = |view: &View, commit: &tusk_pfs::Commit| match request.state() {
        CommitState::Finishing | CommitState::Finished => commit.finished.is_some(),
        CommitState::Ready => commit
            .provenance
            .iter()
            .all(|pin| view.commit(&pin.commit()).map_or(true, |input| input.finished.is_some())),
        _ => true,
    };
    let watched =
        if request.state() == CommitState::Ready { "commit/".into() } else { repo.watch_key() };
    call.follow([watched, "repo/".into()], sink, || {
        loop {
            let next = call.pfs.read(|view| {
                call.caller.require(view, &repo, RepoListCommit).and(view.repo(&repo))?;
                let Some(commit) = view.next_commit(&repo, after)? else { return Ok(None) };
                match (request.branch.is_empty() || request.branch == commit.branch)
                    && is_wanted(&commit, request.origin_kind(), request.all)
                {
                    true if !has_state(view, &commit) => Ok(None),
                    is_sent => is_sent
                        .then(|| commit_info(view, &commit))
                        .transpose()
                        .map(|info| Some((commit.started, info))),
                }
            });
            let Some((started, info)) = next? else { return Ok(true) };
            after = Some(started);
            info.map_or(Ok(()), |info| sink.send(info))?;
        }
    })
}

pub fn find(
    call: &Call,
    request: FindCommitsRequest,
    sink: &Sink<FindCommitsResponse>,
) -> Outcome<()> {
    /// The last message has this long to arrive before the client's deadline.
    const MARGIN: Duration = Duration::from_millis(100);
    let mut newer = call.stored_snapshot(&request.start)?;
    if newer.commit.finished.is_none() {
        return Err(Status::unavailable(format!("commit {} not finished", newer.commit.key)).into());
    }
    let file = |snapshot: &tusk_pfs::Snapshot| {
        snapshot.find(&request.file_path).map(|found| found.and_then(|(_, item)| item.file()))
    };
    let (mut found, mut after) = (0, file(&newer)?);
    for commits_searched in 1.. {
        let send =
            |result| sink.send(FindCommitsResponse { result: Some(result), commits_searched });
        let older = newer
            .commit
            .parent_key()
            .map(|parent| call.pfs.snapshot(&(&parent).into()))
            .transpose()?;
        let before = older.as_ref().map(file).transpose()?.flatten();
        if std::mem::replace(&mut after, before) != before {
            send(Found::FoundCommit(keys::commit(&newer.commit.key)))?;
            found += 1;
        }
        match older.filter(|_| {
            (request.limit == 0 || found < request.limit)
                && call.deadline.is_none_or(|deadline| Instant::now() + MARGIN < deadline)
        }) {
            Some(older) => newer = older,
            None => return send(Found::LastSearchedCommit(keys::commit(&newer.commit.key))),
        }
    }
    Ok(())
}
