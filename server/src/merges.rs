use tusk_auth::Permission::*;
use tusk_pfs::{Commit, CommitRef, MergeOptions, check_name};
use tusk_proto::{pfs, v1::*};

use crate::{calls::Call, failure::Outcome, keys, transactions::refuse_in_transaction};

fn resolve(call: &Call, commit: &Option<pfs::Commit>) -> Outcome<(CommitRef, Commit)> {
    refuse_in_transaction(call)?;
    let reference = call.commit(commit, RepoWrite)?;
    Ok(call.pfs.read(|view| view.resolve(&reference)).map(|commit| (reference, commit))?)
}

fn options(call: &Call, prefer: Side, description: String, default: String) -> MergeOptions {
    let prefer = match prefer {
        Side::Neither => None,
        Side::Ours => Some(tusk_pfs::Side::Ours),
        Side::Theirs => Some(tusk_pfs::Side::Theirs),
    };
    MergeOptions {
        prefer,
        description: if description.is_empty() { default } else { description },
        author: call.caller.name(),
    }
}

fn merged(
    tusk_pfs::Merged { commit, changed_files, conflict_count, conflicts }: tusk_pfs::Merged,
) -> Merged {
    Merged { commit: commit.as_ref().map(keys::commit), changed_files, conflict_count, conflicts }
}

pub fn merge(call: &Call, request: MergeRequest) -> Outcome<Merged> {
    let (named, source) = resolve(call, &request.source)?;
    check_name(&request.into)?;
    let options = options(
        call,
        request.prefer(),
        request.description,
        format!("Merge {} into {}", named.name, request.into),
    );
    Ok(merged(call.pfs.merge(
        source,
        &named.repo.branch(&request.into),
        !request.no_base,
        &options,
    )?))
}

pub fn revert(call: &Call, request: RevertRequest) -> Outcome<Merged> {
    let (named, commit) = resolve(call, &request.commit)?;
    let in_name =
        named.name.split(['^', '~', '.']).next().filter(|base| !tusk_proto::is_commit_id(base));
    let branch = Some(request.branch.as_str())
        .filter(|branch| !branch.is_empty())
        .or(in_name)
        .unwrap_or(&commit.branch);
    check_name(branch)?;
    let (branch, options) = (
        named.repo.branch(branch),
        options(
            call,
            request.prefer(),
            request.description.clone(),
            format!("Revert {}", commit.key.id),
        ),
    );
    Ok(merged(call.pfs.revert(commit, &branch, &options)?))
}
