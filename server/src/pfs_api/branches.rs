use itertools::Itertools;
use tusk_auth::Permission::*;
use tusk_pfs::{BranchKey, Transaction, Upstream, journal::View};
use tusk_proto::pfs::*;

use crate::{
    calls::{Call, Sink},
    failure::{Failure, Outcome},
    keys,
};

/// A trigger that is left out stays, and one that watches no branch removes it.
pub fn create(call: &Call, txn: &mut Transaction, request: &CreateBranchRequest) -> Outcome<()> {
    let key = keys::branch_key(request.branch.as_ref())?;
    call.caller.require(txn, &key.repo, RepoCreateBranch)?;
    let head = super::commits::optional(call, txn, &request.head)?;
    let unfollowed: Vec<_> = request
        .branch_propagation_specs
        .iter()
        .filter(|spec| spec.propagation_spec.is_some_and(|spec| spec.never))
        .map(|spec| keys::branch_key(spec.branch.as_ref()))
        .try_collect()?;
    let upstream = |branch| {
        let branch = keys::branch_key(Some(branch))?;
        call.caller.require(txn, &branch.repo, RepoAddPipelineReader)?;
        Ok::<_, Failure>(Upstream { is_followed: !unfollowed.contains(&branch), branch })
    };
    let provenance: Vec<_> = request.provenance.iter().map(upstream).try_collect()?;
    let trigger = request
        .trigger
        .clone()
        .map(|trigger| (trigger != Trigger::default()).then(|| tusk_pps::trigger(trigger)));
    if trigger == Some(None) && txn.find_branch(&key)?.is_some() {
        txn.set_trigger(&key, None)?;
    }
    txn.create_branch(&key, head.as_ref().map(|head| &head.key), &provenance)?;
    Ok(trigger.map_or(Ok(()), |trigger| txn.set_trigger(&key, trigger))?)
}

pub fn branch_info(view: &View, branch: tusk_pfs::Branch) -> Outcome<BranchInfo> {
    let list = |branches: &[BranchKey]| branches.iter().map(keys::branch).collect();
    let trigger = |tusk_pfs::Trigger { branch, all, size, commits, rate_limit_spec, cron_spec }| {
        Trigger { branch, all, size, commits: commits as i64, rate_limit_spec, cron_spec }
    };
    let never = |key| BranchPropagationSpec {
        branch: Some(keys::branch(key)),
        propagation_spec: Some(PropagationSpec { never: true }),
    };
    Ok(BranchInfo {
        branch: Some(keys::branch(&branch.key)),
        head: branch.head.map(|id| keys::commit(&branch.key.repo.commit(id))),
        provenance: list(&view.reachable(&branch.key, |branch| branch.provenance)?),
        subvenance: list(&view.reachable(&branch.key, |branch| branch.subvenance)?),
        direct_provenance: list(&branch.provenance),
        created_at: keys::timestamp(branch.created),
        updated_at: keys::timestamp(branch.updated),
        branch_propagation_specs: branch.unfollowed.iter().map(never).collect(),
        trigger: branch.trigger.map(trigger),
        metadata: branch.metadata,
        created_by: branch.created_by,
    })
}

pub fn inspect(call: &Call, request: InspectBranchRequest) -> Outcome<BranchInfo> {
    let key = call.branch(request.branch.as_ref(), RepoListBranch)?;
    call.pfs.read(|view| branch_info(view, view.branch(&key)?))
}

pub fn list(call: &Call, request: ListBranchRequest, sink: &Sink<BranchInfo>) -> Outcome<()> {
    let key = call.repo(&request.repo, RepoListBranch)?;
    let mut infos: Vec<_> = call.pfs.read(|view| {
        super::repos::stored_or_meta(view, &key)?;
        view.branches(&key)?
            .into_iter()
            .map(|branch| branch_info(view, branch))
            .try_collect::<_, _, Failure>()
    })?;
    if request.reverse {
        infos.reverse();
    }
    infos.into_iter().try_for_each(|info| sink.send(info))
}

pub fn delete(call: &Call, txn: &mut Transaction, request: &DeleteBranchRequest) -> Outcome<()> {
    let key = keys::branch_key(request.branch.as_ref())?;
    call.caller.require(txn, &key.repo, RepoDeleteBranch)?;
    Ok(txn.delete_branch(&key, request.force)?)
}
