//! Reading, writing and deleting single objects.

use std::time::SystemTime;

use bytes::Bytes;
use s3s::{
    dto::{self, *},
    s3_error,
};
use sync_wrapper::SyncStream;
use tusk_auth::Permission::RepoWrite;
use tusk_format::Content;
use tusk_pfs::{
    Root, Snapshot,
    blobs::Writer,
    tree::{self, File},
};

use super::{
    Answer,
    body::Upload,
    bucket::{Place, Visit, path_of},
    refusal,
    times::{get_last_modified, is_unmodified_since},
};
use crate::{
    calls::BATCHES_AHEAD,
    pfs_api::{read_range, send_range},
};

/// Less than this is read before the answer starts, which saves a thread.
const SMALL_BYTES: u64 = 256 << 10;
const MAX_DELETES: usize = 1000;
const CONTENT_TYPE: &str = "application/octet-stream";

pub fn etag(content: Content) -> ETag {
    ETag::Strong(content.hash.to_string())
}

fn matches(condition: &ETagCondition, file: File) -> bool {
    condition.as_etag().is_none_or(|wanted| wanted.weak_cmp(&etag(file.content)))
}

/// An object that has met a request's conditions.
pub struct Found {
    pub snapshot: Snapshot,
    pub path: String,
    pub file: File,
    pub modified: Timestamp,
}

impl Found {
    /// The conditions are those that must hold, and then those that must not.
    fn new(
        visit: &Visit,
        snapshot: Snapshot,
        key: &str,
        tags: [&Option<ETagCondition>; 2],
        times: [&Option<Timestamp>; 2],
    ) -> Answer<Self> {
        let path = path_of(key).map_err(|_| s3_error!(NoSuchKey))?;
        let file = tree::file(snapshot.source(), snapshot.tree, &path)?
            .ok_or_else(|| s3_error!(NoSuchKey, "{} has no file {path}", snapshot.commit.key))?;
        let change_time = visit.call.pfs.load_file_times(&snapshot)?.get(&path, file)?;
        let modified = get_last_modified(change_time);
        let is_same = |side: usize| {
            tags[side]
                .as_ref()
                .map(|tag| matches(tag, file))
                .or(times[side].as_ref().map(|date| is_unmodified_since(change_time, date)))
        };
        match (is_same(0), is_same(1)) {
            (Some(false), _) => Err(s3_error!(PreconditionFailed).into()),
            (_, Some(true)) => Err(s3_error!(NotModified).into()),
            _ => Ok(Self { snapshot, path, file, modified }),
        }
    }

    /// The writer holds it from here on.
    pub fn source(
        visit: &Visit,
        writer: &Writer,
        source: &CopySource,
        tags: [&Option<ETagCondition>; 2],
        times: [&Option<Timestamp>; 2],
    ) -> Answer<Self> {
        let CopySource::Bucket { key, version_id, .. } = source else {
            return Err(s3_error!(NotImplemented).into());
        };
        // See `copies`.
        let (bucket, key) = key
            .trim_start_matches('/')
            .split_once('/')
            .ok_or_else(|| s3_error!(InvalidArgument, "the source of a copy is BUCKET/KEY"))?;
        let found = Self::new(visit, visit.read(bucket, version_id.as_deref())?, key, tags, times)
            .map_err(|fault| match fault.0.code() {
                s3s::S3ErrorCode::NotModified => s3_error!(PreconditionFailed).into(),
                _ => fault,
            })?;
        writer.hold.keep(Root::Content(found.file.content));
        Ok(found)
    }

    /// The bytes that are asked for, and the header that says which.
    pub fn span(
        &self,
        range: Option<dto::Range>,
    ) -> Answer<(std::ops::Range<u64>, Option<String>)> {
        let size = self.file.content.size;
        let Some(range) = range else { return Ok((0..size, None)) };
        let span = range.check(size).map_err(s3s::S3Error::from)?;
        Ok((
            span.clone(),
            Some(format!("bytes {}-{}/{size}", span.start, span.end.saturating_sub(1))),
        ))
    }
}

/// Refuses a read of any part but the first, because a stored object has only one.
fn check_part_number(part_number: Option<PartNumber>) -> Answer<()> {
    match part_number {
        None | Some(1) => Ok(()),
        Some(number) => {
            Err(s3_error!(InvalidRange, "the object has one part, and no part {number}").into())
        }
    }
}

/// The two calls have the same fields, in different types.
macro_rules! describe {
    ($visit:ident, $input:ident, $output:ident) => {{
        check_part_number($input.part_number)?;
        let snapshot = $visit.read(&$input.bucket, $input.version_id.as_deref())?;
        let found = Found::new(
            $visit,
            snapshot,
            &$input.key,
            [&$input.if_match, &$input.if_none_match],
            [&$input.if_unmodified_since, &$input.if_modified_since],
        )?;
        let (span, content_range) = found.span($input.range)?;
        let output = $output {
            accept_ranges: Some("bytes".into()),
            content_length: Some((span.end - span.start) as i64),
            content_range,
            content_type: Some(CONTENT_TYPE.into()),
            e_tag: Some(etag(found.file.content)),
            last_modified: Some(found.modified.clone()),
            version_id: Some(found.snapshot.commit.key.id.to_string()),
            ..Default::default()
        };
        (output, found, span)
    }};
}

pub fn head(visit: &Visit, input: HeadObjectInput) -> Answer<HeadObjectOutput> {
    Ok(describe!(visit, input, HeadObjectOutput).0)
}

pub fn get(visit: &Visit, input: GetObjectInput) -> Answer<GetObjectOutput> {
    let (output, Found { snapshot, path, file, .. }, span) =
        describe!(visit, input, GetObjectOutput);
    let body = if span.end - span.start < SMALL_BYTES {
        let mut bytes = Vec::new();
        read_range(&snapshot, &path, file.content, span, |chunk| {
            bytes.extend_from_slice(&chunk);
            Ok(())
        })?;
        s3s::Body::from(Bytes::from(bytes)).into()
    } else {
        let batches = visit.call.clone().replies(BATCHES_AHEAD, move |_, sink| {
            send_range(&snapshot, &path, file.content, span, sink)
        });
        StreamingBlob::wrap(SyncStream::new(batches))
    };
    Ok(GetObjectOutput { body: Some(body), ..output })
}

/// Writes or deletes one file, if what is there meets `If-Match` and `If-None-Match`.
pub fn replace(
    visit: &Visit,
    place: &Place,
    writer: &Writer,
    change: (String, Option<File>),
    [wanted, unwanted]: [Option<ETagCondition>; 2],
) -> Answer<Option<String>> {
    let condition = |old: Option<File>| {
        let is = |tag: &ETagCondition| old.is_some_and(|old| matches(tag, old));
        match wanted.as_ref().is_none_or(is) && !unwanted.as_ref().is_some_and(is) {
            true => Ok(()),
            false => Err(s3_error!(PreconditionFailed).into()),
        }
    };
    visit.write(
        place,
        writer,
        &[change],
        (wanted.is_some() || unwanted.is_some()).then_some(&condition),
    )
}

pub fn put(visit: &Visit, input: PutObjectInput, body: Upload) -> Answer<PutObjectOutput> {
    let (place, writer) = (visit.place(&input.bucket, RepoWrite)?, visit.call.pfs.writer());
    let path = path_of(input.key.strip_suffix('/').unwrap_or(&input.key))?;
    let content = body.store(&writer)?;
    let version_id = match input.key.ends_with('/') {
        // A folder's marker.
        true if content.size == 0 => None,
        true => {
            return Err(refusal(
                "InvalidFilePath",
                "a key that ends in a slash is a folder, and can have no content",
            ));
        }
        false => replace(
            visit,
            &place,
            &writer,
            (path, Some(File { content, executable: false })),
            [input.if_match, input.if_none_match],
        )?,
    };
    Ok(PutObjectOutput { e_tag: Some(etag(content)), version_id, ..Default::default() })
}

pub fn copy(visit: &Visit, input: CopyObjectInput) -> Answer<CopyObjectOutput> {
    let (place, writer) = (visit.place(&input.bucket, RepoWrite)?, visit.call.pfs.writer());
    let tags = [&input.copy_source_if_match, &input.copy_source_if_none_match];
    let Found { file, .. } = Found::source(
        visit,
        &writer,
        &input.copy_source,
        tags,
        [&input.copy_source_if_unmodified_since, &input.copy_source_if_modified_since],
    )?;
    let version_id = replace(
        visit,
        &place,
        &writer,
        (path_of(&input.key)?, Some(file)),
        visit.copy_conditions.clone(),
    )?;
    let result = CopyObjectResult {
        e_tag: Some(etag(file.content)),
        last_modified: Some(SystemTime::now().into()),
        ..Default::default()
    };
    Ok(CopyObjectOutput { copy_object_result: Some(result), version_id, ..Default::default() })
}

/// The deletes that would change something, so that the others make no commit.
fn deletes<'a>(
    visit: &Visit,
    place: &Place,
    objects: impl Iterator<Item = (&'a String, &'a Option<String>)>,
) -> Answer<Vec<(String, Option<File>)>> {
    let (snapshot, mut deletes) = (visit.snapshot(place)?, Vec::new());
    for (key, version) in objects {
        if version.as_ref().is_some_and(|version| version != "null") {
            return Err(s3_error!(
                NotImplemented,
                "a version is a commit, and stays; `tusk squash commit` removes one"
            )
            .into());
        }
        if let Ok(path) = path_of(key)
            && tree::file(snapshot.source(), snapshot.tree, &path)?.is_some()
        {
            deletes.push((path, None));
        }
    }
    Ok(deletes)
}

pub fn delete(visit: &Visit, input: DeleteObjectInput) -> Answer<DeleteObjectOutput> {
    let place = visit.place(&input.bucket, RepoWrite)?;
    if let Some(change) =
        deletes(visit, &place, [(&input.key, &input.version_id)].into_iter())?.pop()
    {
        replace(visit, &place, &visit.call.pfs.writer(), change, [input.if_match, None])?;
    }
    Ok(Default::default())
}

pub fn delete_many(visit: &Visit, input: DeleteObjectsInput) -> Answer<DeleteObjectsOutput> {
    let (place, Delete { objects, quiet }) = (visit.place(&input.bucket, RepoWrite)?, input.delete);
    let has_condition = |object: &ObjectIdentifier| {
        object.e_tag.is_some() || object.last_modified_time.is_some() || object.size.is_some()
    };
    if objects.len() > MAX_DELETES || objects.iter().any(has_condition) {
        return Err(s3_error!(
            MalformedXML,
            "one request can delete up to {MAX_DELETES} keys, with no conditions"
        )
        .into());
    }
    let changes =
        deletes(visit, &place, objects.iter().map(|object| (&object.key, &object.version_id)))?;
    if !changes.is_empty() {
        visit.write(&place, &visit.call.pfs.writer(), &changes, None)?;
    }
    let deleted = objects
        .into_iter()
        .map(|object| DeletedObject { key: Some(object.key), ..Default::default() });
    Ok(DeleteObjectsOutput {
        deleted: (quiet != Some(true)).then(|| deleted.collect()),
        ..Default::default()
    })
}
