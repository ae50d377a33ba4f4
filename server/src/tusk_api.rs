//! `tusk.v1.API`: Tusk's own calls.

use std::mem::take;

use itertools::Itertools;
use tonic::{Status, Streaming};
use tusk_auth::{Permission, Resource};
use tusk_pfs::{content::Reader, tree};
use tusk_pps::Window;
use tusk_proto::{
    BATCH_BYTES, pfs,
    v1::{
        self, FetchRequest, ManifestEntry, ManifestPage, Piece, Pieces, SubmitRequest,
        SubmitResponse,
    },
};

use crate::{
    calls::{Call, Replies, Sink, gathered, serve},
    failure::Outcome,
    lineage, merges, submit, upkeep,
};

const MANIFEST_PAGE: usize = 2048;

serve!(v1::api_server::Api {
    waits submit(Streaming<SubmitRequest>) -> SubmitResponse = submit;
    batches fetch(FetchRequest) -> Replies<Pieces> as FetchStream = fetch;
    batches manifest(pfs::File) -> Replies<ManifestPage> as ManifestStream = manifest;
    unary inspect_counters(()) -> v1::Counters = counters;
    unary set_retention(v1::SetRetentionRequest) -> () = set_retention;
    unary collect_garbage(v1::CollectGarbageRequest) -> v1::Collected = upkeep::collect_now;
    unary back_up(v1::BackUpRequest) -> v1::Snapshot = upkeep::back_up;
    rows why(v1::WhyRequest) -> Replies<v1::Origin> as WhyStream = lineage::why;
    rows impact(pfs::File) -> Replies<v1::Effect> as ImpactStream = lineage::impact;
    unary inspect_run(tusk_proto::pps::Datum) -> v1::DatumRun = lineage::inspect_run;
    unary rerun_datums(v1::RerunDatumsRequest) -> v1::RerunDatumsResponse = lineage::rerun;
    unary delete_whole_project(pfs::DeleteProjectRequest) -> () = delete_whole_project;
    rows verify(v1::VerifyRequest) -> Replies<v1::Verdict> as VerifyStream = lineage::verify;
    unary merge(v1::MergeRequest) -> v1::Merged = merges::merge;
    unary revert(v1::RevertRequest) -> v1::Merged = merges::revert;
    unary open_console(()) -> v1::ConsoleEntrance = crate::console::open;
    unary get_s3_keys(()) -> v1::S3Keys = crate::s3::keys;
});

async fn submit(call: Call, messages: Streaming<SubmitRequest>) -> Result<SubmitResponse, Status> {
    let (messages, _) = gathered(messages).await?;
    call.run(|call| submit::submit(call, messages)).await
}

fn delete_whole_project(call: &Call, request: pfs::DeleteProjectRequest) -> Outcome<()> {
    Ok(call.delete_project(
        &call.caller,
        &crate::keys::project_name(&request.project)?,
        request.force,
    )?)
}

fn counters(call: &Call, (): ()) -> Outcome<v1::Counters> {
    call.require(Resource::Cluster, Permission::ClusterDebugDump)?;
    let [store_reads, store_writes, nodes_read] = call.pfs.blobs.counters();
    Ok(v1::Counters { store_reads, store_writes, nodes_read })
}

fn set_retention(call: &Call, request: v1::SetRetentionRequest) -> Outcome<()> {
    let (key, pfs::Retention { commits, days }) =
        (call.repo(&request.repo, Permission::RepoDelete)?, request.retention.unwrap_or_default());
    Ok(call.pfs.transact(|txn| txn.set_retention(&key, tusk_pfs::Retention { commits, days }))?)
}

fn fetch(call: &Call, request: FetchRequest, sink: &Sink<Pieces>) -> Outcome<()> {
    let snapshot = call.snapshot(
        &request.commit,
        if let [only] = &request.paths[..] { only } else { "/" },
        Window::ALL,
    )?;
    let (mut pieces, mut bytes) = (Vec::new(), 0);
    let mut reader = Reader::new(snapshot.source(), |first: Option<Piece>, data| {
        let piece = Piece { data, ..first.unwrap_or_default() };
        bytes += piece.weight();
        pieces.push(piece);
        if bytes < BATCH_BYTES {
            return Ok(());
        }
        bytes = 0;
        sink.send(Pieces { pieces: take(&mut pieces) })
    });
    // An empty commit has no root to find, but fetching all of it is no mistake.
    for path in request.paths.iter().filter(|path| *path != "/" || !snapshot.tree.is_empty()) {
        let (path, item) = snapshot.item(path)?;
        for file in tree::files(snapshot.source(), &path, item) {
            let (path, file) = file?;
            reader.file(
                Piece { path: path.clone(), executable: file.executable, ..Piece::default() },
                &path,
                file.content,
                0,
            )?;
        }
    }
    reader.flush()?;
    drop(reader);
    sink.send(Pieces { pieces })
}

fn manifest(call: &Call, request: pfs::File, sink: &Sink<ManifestPage>) -> Outcome<()> {
    let snapshot = call.snapshot(&request.commit, &request.path, Window::ALL)?;
    let directory = tree::directory(snapshot.source(), snapshot.tree, &request.path)?;
    let entries = tree::files(snapshot.source(), "", tree::Item::Directory(directory)).map_ok(
        |(path, file)| ManifestEntry {
            path,
            size: file.content.size,
            hash: file.content.hash.0.to_vec().into(),
            executable: file.executable,
        },
    );
    for page in &entries.chunks(MANIFEST_PAGE) {
        sink.send(ManifestPage { entries: page.try_collect()? })?;
    }
    Ok(())
}
