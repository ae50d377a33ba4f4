use std::time::Duration;

use tonic::{Status, Streaming};
use tusk_auth::Permission::*;
use tusk_pfs::{
    Changes, Error, Staged, Write,
    blobs::Writer,
    tree::{self, Item},
};
use tusk_proto::pfs::{get_file_set_request::FileSetType, *};

use super::writes::{land, stage};
use crate::{
    calls::{Call, incoming},
    failure::Outcome,
};

fn lifetime(seconds: i64) -> Duration {
    Duration::from_secs(seconds.max(0) as u64)
}

fn store(
    call: &Call,
    writer: &Writer,
    changes: &Staged,
    lifetime: Option<Duration>,
) -> Outcome<CreateFileSetResponse> {
    Ok(CreateFileSetResponse {
        file_set_id: call
            .pfs
            .create_file_set(writer, changes, call.caller.name(), lifetime)?
            .to_string(),
    })
}

fn layered(call: &Call, writer: &Writer, ids: &[String]) -> Outcome<Staged> {
    let mut changes = Changes::new(&call.pfs, writer);
    for id in ids {
        changes.add_file_set(&call.file_set(id, &writer.hold)?)?;
    }
    Ok(changes.finish()?)
}

pub async fn create(
    call: Call,
    messages: Streaming<ModifyFileRequest>,
) -> Result<CreateFileSetResponse, Status> {
    let messages = incoming(messages);
    call.run(|call| {
        // It takes space, and is of no use to someone who can write nowhere.
        let can_write = |view: &tusk_pfs::journal::View| {
            Ok::<_, Error>(
                view.repos()?
                    .iter()
                    .any(|repo| call.caller.can(view, &repo.key, RepoWrite).unwrap_or(false)),
            )
        };
        if !call.pfs.read(can_write)? {
            call.require(tusk_auth::Resource::Cluster, RepoWrite)?;
        }
        let writer = call.pfs.writer();
        store(call, &writer, &stage(call, &writer, messages)?, None)
    })
    .await
}

pub fn get(call: &Call, request: GetFileSetRequest) -> Outcome<CreateFileSetResponse> {
    let (snapshot, writer) = (call.stored_snapshot(&request.commit)?, call.pfs.writer());
    let mut changes = Changes::new(&call.pfs, &writer);
    match request.r#type() {
        FileSetType::Diff => changes.add_difference(&call.pfs, &snapshot)?,
        FileSetType::Total if snapshot.tree.is_empty() => {}
        FileSetType::Total => changes.copy_from(&snapshot, "/", "/", false)?,
    }
    store(call, &writer, &changes.finish()?, None)
}

pub fn add(call: &Call, request: AddFileSetRequest) -> Outcome<()> {
    let (target, writer) = (call.commit(&request.commit, RepoWrite)?, call.pfs.writer());
    land(call, &writer, Write::new(target, layered(call, &writer, &[request.file_set_id])?))
}

pub fn renew(call: &Call, request: RenewFileSetRequest) -> Outcome<()> {
    let hold = call.pfs.hold();
    let set = call.file_set(&request.file_set_id, &hold)?;
    Ok(call.pfs.transact(|txn| txn.renew_file_set(set, lifetime(request.ttl_seconds)))?)
}

pub fn compose(call: &Call, request: ComposeFileSetRequest) -> Outcome<CreateFileSetResponse> {
    let writer = call.pfs.writer();
    store(
        call,
        &writer,
        &layered(call, &writer, &request.file_set_ids)?,
        (request.ttl_seconds != 0).then(|| lifetime(request.ttl_seconds)),
    )
}

pub fn shard(call: &Call, request: ShardFileSetRequest) -> Outcome<ShardFileSetResponse> {
    let hold = call.pfs.hold();
    let snapshot = call.pfs.file_set_snapshot(call.file_set(&request.file_set_id, &hold)?, hold);
    let or = |given: i64, default: u64| {
        u64::try_from(given).ok().filter(|given| *given > 0).unwrap_or(default)
    };
    let (most_files, most_bytes) =
        (or(request.num_files, 1_000_000), or(request.size_bytes, 1_000_000_000));
    let (mut cuts, mut files, mut bytes) = (vec![String::new()], 0, 0);
    for file in tree::files(snapshot.source(), "/", Item::Directory(snapshot.tree)) {
        let (path, file) = file?;
        if files >= most_files || bytes >= most_bytes {
            cuts.push(path);
            (files, bytes) = (0, 0);
        }
        (files, bytes) = (files + 1, bytes + file.content.size);
    }
    cuts.push(String::new());
    Ok(ShardFileSetResponse {
        shards: cuts
            .windows(2)
            .map(|pair| PathRange { lower: pair[0].clone(), upper: pair[1].clone() })
            .collect(),
    })
}
