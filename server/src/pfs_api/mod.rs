//! `pfs_v2.API`

pub mod branches;
pub mod commits;
mod file_sets;
mod files;
mod projects;
pub mod repos;
mod transfer;
mod walks;
mod writes;

use bytes::Bytes;
use tonic::Streaming;
use tusk_pfs::Removal;
use tusk_proto::{pfs::*, transaction::TransactionRequest};

pub use self::{
    transfer::{read_range, send_range},
    writes::fetch_into,
};
use crate::{
    calls::{Replies, serve},
    transactions::{perform, refuse_in_transaction},
};

/// A handler for a request that can be queued in a transaction.
macro_rules! queued {
    ($field:ident, $answer:expr) => {
        |call, request| {
            perform(call, TransactionRequest { $field: Some(request), ..Default::default() })
                .map($answer)
        }
    };
}
pub(crate) use queued;

serve!(api_server::Api {
    unary create_project(CreateProjectRequest) -> () = projects::create;
    unary inspect_project(InspectProjectRequest) -> ProjectInfo = |call, request| projects::inspect(call, &request.project);
    unary inspect_project_v2(InspectProjectV2Request) -> InspectProjectV2Response = projects::inspect_with_defaults;
    rows list_project(ListProjectRequest) -> Replies<ProjectInfo> as ListProjectStream = projects::list;
    unary delete_project(DeleteProjectRequest) -> () = projects::delete;
    unary repos_summary(ReposSummaryRequest) -> ReposSummaryResponse = projects::summarize;
    unary delete_all(()) -> () = projects::delete_all;
    unary activate_auth(ActivateAuthRequest) -> ActivateAuthResponse = projects::open_default;
    rows fsck(FsckRequest) -> Replies<FsckResponse> as FsckStream = crate::upkeep::check;

    unary create_repo(CreateRepoRequest) -> () = queued!(create_repo, drop);
    unary inspect_repo(InspectRepoRequest) -> RepoInfo = repos::inspect;
    rows list_repo(ListRepoRequest) -> Replies<RepoInfo> as ListRepoStream = repos::list;
    unary delete_repo(DeleteRepoRequest) -> DeleteRepoResponse =
        queued!(delete_repo, |done| DeleteRepoResponse { deleted: done.has_deleted });
    unary delete_repos(DeleteReposRequest) -> DeleteReposResponse = repos::delete_many;

    unary create_branch(CreateBranchRequest) -> () = queued!(create_branch, drop);
    unary inspect_branch(InspectBranchRequest) -> BranchInfo = branches::inspect;
    rows list_branch(ListBranchRequest) -> Replies<BranchInfo> as ListBranchStream = branches::list;
    unary delete_branch(DeleteBranchRequest) -> () = queued!(delete_branch, drop);

    unary start_commit(StartCommitRequest) -> Commit = queued!(start_commit, |done| done.commit.unwrap_or_default());
    unary finish_commit(FinishCommitRequest) -> () = commits::finish;
    unary clear_commit(ClearCommitRequest) -> () = commits::clear;
    waits inspect_commit(InspectCommitRequest) -> CommitInfo = commits::inspect;
    rows list_commit(ListCommitRequest) -> Replies<CommitInfo> as ListCommitStream = commits::list;
    rows subscribe_commit(SubscribeCommitRequest) -> Replies<CommitInfo> as SubscribeCommitStream = walks::subscribe;
    rows find_commits(FindCommitsRequest) -> Replies<FindCommitsResponse> as FindCommitsStream = walks::find;
    waits inspect_commit_set(InspectCommitSetRequest) -> Replies<CommitInfo> as InspectCommitSetStream = commits::inspect_set;
    rows list_commit_set(ListCommitSetRequest) -> Replies<CommitSetInfo> as ListCommitSetStream = commits::list_sets;
    unary squash_commit(SquashCommitRequest) -> SquashCommitResponse =
        |call, request| commits::remove(call, &request.commit, request.recursive, Removal::Squash).map(|()| SquashCommitResponse {});
    unary drop_commit(DropCommitRequest) -> DropCommitResponse =
        |call, request| commits::remove(call, &request.commit, request.recursive, Removal::Drop).map(|()| DropCommitResponse {});
    unary squash_commit_set(SquashCommitSetRequest) -> () = queued!(squash_commit_set, drop);
    unary drop_commit_set(DropCommitSetRequest) -> () = |call, request| {
        refuse_in_transaction(call)?;
        call.pfs.transact(|txn| commits::remove_set(call, txn, &request.commit_set, Removal::Drop))
    };

    rows walk_commit_provenance(WalkCommitProvenanceRequest) -> Replies<CommitInfo> as WalkCommitProvenanceStream =
        |call, walk, sink| walks::commits(call, &walk.start, [walk.max_commits, walk.max_depth], walks::Way::Up, sink);
    rows walk_commit_subvenance(WalkCommitSubvenanceRequest) -> Replies<CommitInfo> as WalkCommitSubvenanceStream =
        |call, walk, sink| walks::commits(call, &walk.start, [walk.max_commits, walk.max_depth], walks::Way::Down, sink);
    rows walk_branch_provenance(WalkBranchProvenanceRequest) -> Replies<BranchInfo> as WalkBranchProvenanceStream =
        |call, walk, sink| walks::branches(call, &walk.start, [walk.max_branches, walk.max_depth], walks::Way::Up, sink);
    rows walk_branch_subvenance(WalkBranchSubvenanceRequest) -> Replies<BranchInfo> as WalkBranchSubvenanceStream =
        |call, walk, sink| walks::branches(call, &walk.start, [walk.max_branches, walk.max_depth], walks::Way::Down, sink);

    waits modify_file(Streaming<ModifyFileRequest>) -> () = writes::modify;
    batches get_file(GetFileRequest) -> Replies<Bytes> as GetFileStream = transfer::get;
    batches get_file_tar(GetFileRequest) -> Replies<Bytes> as GetFileTARStream = transfer::get_tar;
    unary inspect_file(InspectFileRequest) -> FileInfo = files::inspect;
    rows list_file(ListFileRequest) -> Replies<FileInfo> as ListFileStream = files::list;
    rows walk_file(WalkFileRequest) -> Replies<FileInfo> as WalkFileStream = files::walk;
    rows glob_file(GlobFileRequest) -> Replies<FileInfo> as GlobFileStream = files::glob;
    rows diff_file(DiffFileRequest) -> Replies<DiffFileResponse> as DiffFileStream = files::diff;

    waits create_file_set(Streaming<ModifyFileRequest>) -> CreateFileSetResponse = file_sets::create;
    unary get_file_set(GetFileSetRequest) -> CreateFileSetResponse = file_sets::get;
    unary add_file_set(AddFileSetRequest) -> () = file_sets::add;
    unary renew_file_set(RenewFileSetRequest) -> () = file_sets::renew;
    unary compose_file_set(ComposeFileSetRequest) -> CreateFileSetResponse = file_sets::compose;
    unary shard_file_set(ShardFileSetRequest) -> ShardFileSetResponse = file_sets::shard;
});
