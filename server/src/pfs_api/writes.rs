//! `ModifyFile` streams.

use itertools::Itertools;
use tonic::{Status, Streaming};
use tusk_auth::Permission::*;
use tusk_pfs::{Changes, Staged, Write, blobs::Writer};
use tusk_proto::pfs::{add_file::Source, modify_file_request::Body, *};
use tusk_remote::Fetched;

use crate::{
    calls::{Call, gathered},
    failure::{Failure, Outcome},
};

pub trait Messages: Iterator<Item = Result<ModifyFileRequest, Status>> {}
impl<T: Iterator<Item = Result<ModifyFileRequest, Status>>> Messages for T {}

pub fn fetch_into(
    call: &Call,
    changes: &mut Changes,
    path: &str,
    url: &str,
    recursive: bool,
    append: bool,
) -> Outcome<()> {
    call.pfs.read(|view| call.authorize_url(view, &call.caller, url))?;
    Ok(call.settings.remote.fetch(url, recursive, |fetched| match fetched {
        Fetched::File("") => changes.write(path, false, append),
        Fetched::File(below) => changes.write(&format!("{path}/{below}"), false, append),
        Fetched::Data(data) => changes.data(data),
    })?)
}

/// Stores the content, and changes no commit yet.
pub fn stage(call: &Call, writer: &Writer, messages: impl Messages) -> Outcome<Staged> {
    let mut bodies = messages.filter_map_ok(|message| message.body).peekable();
    let mut changes = Changes::new(&call.pfs, writer);
    while let Some(body) = bodies.next().transpose()? {
        match body {
            Body::SetCommit(_) => {
                return Err(Failure::invalid(
                    "only the first message of ModifyFile can be set_commit",
                ));
            }
            Body::AddFile(AddFile { datum, .. })
            | Body::DeleteFile(DeleteFile { datum, .. })
            | Body::CopyFile(CopyFile { datum, .. })
                if !datum.is_empty() && datum != "default" =>
            {
                return Err(Failure::unsupported("writing under a datum tag"));
            }
            Body::AddFile(AddFile { path, source: Some(Source::Url(source)), .. }) => {
                fetch_into(call, &mut changes, &path, &source.url, source.recursive, true)?
            }
            Body::AddFile(AddFile { path, source, .. }) => {
                changes.write(&path, false, true)?;
                if let Some(Source::Raw(data)) = source {
                    changes.data(data)?;
                }
            }
            // Before a recursive import, clients delete its path to say "overwrite". They do not mean all that is there.
            Body::DeleteFile(DeleteFile { path, .. }) => match bodies.peek() {
                Some(Ok(Body::AddFile(AddFile {
                    path: next,
                    source: Some(Source::Url(source)),
                    ..
                }))) if *next == path && source.recursive => {
                    fetch_into(call, &mut changes, &path, &source.url, true, false)?;
                    bodies.next();
                }
                _ => changes.delete(&path)?,
            },
            Body::CopyFile(CopyFile { dst, src, append, .. }) => {
                let File { commit, path, .. } = src.unwrap_or_default();
                changes.copy_from(&call.stored_snapshot(&commit)?, &path, &dst, append)?;
            }
        }
    }
    Ok(changes.finish()?)
}

/// The upload may have outlasted the right to it.
pub fn land(call: &Call, writer: &Writer, write: Write) -> Outcome<()> {
    let repo = write.target.repo.clone();
    call.pfs.write(writer, &[Write { author: call.caller.name(), ..write }], |txn, _| {
        call.caller.require(txn, &repo, RepoWrite)
    })?;
    Ok(())
}

fn prepare(call: &Call, mut messages: impl Messages, is_short: bool) -> Outcome<(Writer, Write)> {
    let Some(Body::SetCommit(commit)) = messages.next().transpose()?.and_then(|first| first.body)
    else {
        return Err(Failure::invalid("the first message must be set_commit"));
    };
    let (target, writer) = (call.commit(&Some(commit), RepoWrite)?, call.pfs.writer());
    if !is_short {
        call.pfs.check_writable(&target, false)?;
    }
    stage(call, &writer, messages).map(|changes| (writer, Write::new(target, changes)))
}

pub async fn modify(call: Call, messages: Streaming<ModifyFileRequest>) -> Result<(), Status> {
    // tonic shows a cancelled stream as one that has ended. hyper does notice, and drops this future the
    // next time that it is pending, so it must be pending once between the stream's end and the write.
    let (messages, is_short) = gathered(messages).await?;
    if is_short {
        tokio::task::yield_now().await;
        return call
            .run(|call| {
                prepare(call, messages, true).and_then(|(writer, write)| land(call, &writer, write))
            })
            .await;
    }
    let (writer, write) = call.run(|call| prepare(call, messages, false)).await?;
    tokio::task::yield_now().await;
    call.run(move |call| land(call, &writer, write)).await
}
