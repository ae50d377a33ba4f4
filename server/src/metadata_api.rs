//! `metadata.API`

use tusk_auth::{Permission::*, Resource};
use tusk_pfs::{Error, Metadata, Transaction, journal::View};
use tusk_pps::Pipelines;
use tusk_proto::metadata::{
    edit::{Op, Target},
    *,
};

use crate::{
    calls::{Call, serve},
    failure::{Failure, Outcome},
    pickers,
};

const CLUSTER_ROW: &str = "metadata";
const MAX_BYTES: usize = 64 << 10;

serve!(api_server::Api {
    unary edit_metadata(EditMetadataRequest) -> EditMetadataResponse = |call, request| {
        call.pfs.transact(|txn| request.edits.into_iter().try_for_each(|edit| apply(call, txn, edit)))?;
        Ok(EditMetadataResponse {})
    };
});

pub fn of_cluster(view: &View) -> tusk_pfs::Result<Metadata> {
    Ok(view.get(CLUSTER_ROW)?.unwrap_or_default())
}

fn change(metadata: &mut Metadata, op: Option<Op>) -> Outcome<()> {
    match op.ok_or_else(|| Failure::invalid("an edit needs an op"))? {
        Op::Replace(replace) => *metadata = replace.replacement,
        Op::AddKey(edit::AddKey { key, .. }) if metadata.contains_key(&key) => {
            return Err(Error::Refused(format!(
                "the key {key:?} already exists; use `edit` to change it"
            ))
            .into());
        }
        Op::AddKey(edit::AddKey { key, value }) | Op::EditKey(edit::EditKey { key, value }) => {
            _ = metadata.insert(key, value)
        }
        Op::DeleteKey(edit::DeleteKey { key }) if key.is_empty() => {
            return Err(Failure::invalid("a key cannot be empty"));
        }
        Op::DeleteKey(edit::DeleteKey { key }) => _ = metadata.remove(&key),
    }
    match metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() {
        _ if metadata.contains_key("") => Err(Failure::invalid("a key cannot be empty")),
        bytes if bytes > MAX_BYTES => Err(Failure::invalid(format!(
            "a thing can have at most {} KiB of metadata",
            MAX_BYTES >> 10
        ))),
        _ => Ok(()),
    }
}

fn apply(call: &Call, txn: &mut Transaction, Edit { target, op }: Edit) -> Outcome<()> {
    let caller = &call.caller;
    match target.ok_or_else(|| Failure::invalid("an edit needs a target"))? {
        Target::Cluster(_) => {
            let mut metadata = caller
                .require_admin(txn, "edit the cluster's metadata")
                .and_then(|()| of_cluster(txn))?;
            change(&mut metadata, op).map(|()| txn.put(CLUSTER_ROW.into(), &metadata))
        }
        Target::Project(picker) => {
            let name = pickers::project(Some(&picker))?;
            let mut project = caller
                .require(txn, Resource::Project(name.clone()), ProjectModifyBindings)
                .and_then(|()| txn.project(&name))?;
            change(&mut project.metadata, op).map(|()| txn.put_project(&project))
        }
        Target::Repo(picker) => {
            let key = pickers::repo(Some(&picker))?;
            let mut repo = caller.require(txn, &key, RepoWrite).and_then(|()| txn.repo(&key))?;
            change(&mut repo.metadata, op).map(|()| txn.put_repo(&repo))
        }
        Target::Branch(picker) => {
            let key = pickers::branch(Some(&picker))?;
            let mut metadata = caller
                .require(txn, &key.repo, RepoCreateBranch)
                .and_then(|()| txn.branch(&key))?
                .metadata;
            change(&mut metadata, op)?;
            Ok(txn.edit_branch(&key, |branch| branch.metadata = metadata)?)
        }
        Target::Commit(picker) => {
            let mut commit =
                pickers::commit(txn, Some(&picker), &|repo| caller.require(txn, repo, RepoWrite))?;
            change(&mut commit.metadata, op).map(|()| txn.put_commit(&commit))
        }
        Target::Pipeline(picker) => {
            let key = pickers::pipeline(&picker)?;
            caller.require(txn, &key, RepoAddPipelineWriter)?;
            let mut pipeline = txn.pipeline(&key)?;
            change(&mut pipeline.metadata, op).map(|()| pipeline.save(txn))
        }
    }
}
