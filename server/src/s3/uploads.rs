//! Multipart uploads. Each part is stored as it arrives, and joining them reads only the seams.

use std::{collections::HashMap, time::SystemTime};

use itertools::Itertools;
use s3s::{
    dto::{self, *},
    s3_error,
};
use tusk_auth::Permission::RepoWrite;
use tusk_format::Content;
use tusk_pfs::{Error, Upload, blobs::Writer, content, ingest::Ingest, tree::File};

use super::{
    Answer, body,
    bucket::{Place, Visit, path_of},
    checksums::verify_object_checksums,
    objects::{Found, etag, replace},
};
use crate::pfs_api::read_range;

const MAX_PARTS: u16 = 10_000;
const MIN_PART_BYTES: u64 = 5 << 20;
const PAGE: i32 = 1000;

fn is_own(visit: &Visit, upload: &Upload) -> Answer<bool> {
    let call = &visit.call;
    Ok(call.pfs.read(|view| call.caller.is_owner(view, &upload.owner, upload.created))?)
}

/// Only its owner finds it.
fn find(visit: &Visit, bucket: &str, key: &str, id: &str) -> Answer<(Place, Upload)> {
    let place = visit.place(bucket, RepoWrite)?;
    match visit.call.pfs.read(|view| view.upload(id)) {
        Ok(upload)
            if (&*upload.bucket, &*upload.key) == (bucket, key) && is_own(visit, &upload)? =>
        {
            Ok((place, upload))
        }
        Ok(_) | Err(Error::NotFound(_)) => Err(s3_error!(NoSuchUpload).into()),
        Err(error) => Err(error.into()),
    }
}

pub fn create(
    visit: &Visit,
    input: CreateMultipartUploadInput,
) -> Answer<CreateMultipartUploadOutput> {
    let (Visit { call, .. }, CreateMultipartUploadInput { bucket, key, .. }) = (visit, input);
    path_of(&key)?;
    if let Place::Commit(target) = visit.place(&bucket, RepoWrite)? {
        call.pfs.check_writable(&target, false)?;
    }
    let id = call.pfs.transact(|txn| {
        Ok::<_, Error>(txn.start_upload(call.caller.name(), bucket.clone(), key.clone()))
    })?;
    Ok(CreateMultipartUploadOutput {
        bucket: Some(bucket),
        key: Some(key),
        upload_id: Some(id.to_string()),
        ..Default::default()
    })
}

fn keep_part(
    visit: &Visit,
    upload: &Upload,
    number: i32,
    store: impl FnOnce(&Writer) -> Answer<Content>,
) -> Answer<ETag> {
    let number = u16::try_from(number).ok().filter(|number| (1..=MAX_PARTS).contains(number));
    let number = number
        .ok_or_else(|| s3_error!(InvalidArgument, "parts have numbers from 1 to {MAX_PARTS}"))?;
    let writer = visit.call.pfs.writer();
    let (content, sealed) = (store(&writer)?, writer.seal()?);
    let kept = visit.call.pfs.transact(|txn| {
        txn.attach(sealed);
        txn.put_part(upload, number, content)
    });
    match kept {
        Err(Error::NotFound(_)) => Err(s3_error!(NoSuchUpload).into()),
        kept => Ok(kept.map(|()| etag(content))?),
    }
}

pub fn put_part(
    visit: &Visit,
    input: UploadPartInput,
    body: body::Upload,
) -> Answer<UploadPartOutput> {
    let (_, upload) = find(visit, &input.bucket, &input.key, &input.upload_id)?;
    let e_tag = Some(keep_part(visit, &upload, input.part_number, |writer| body.store(writer))?);
    Ok(UploadPartOutput { e_tag, ..Default::default() })
}

pub fn copy_part(visit: &Visit, input: UploadPartCopyInput) -> Answer<UploadPartCopyOutput> {
    let (_, upload) = find(visit, &input.bucket, &input.key, &input.upload_id)?;
    let e_tag = keep_part(visit, &upload, input.part_number, |writer| {
        let tags = [&input.copy_source_if_match, &input.copy_source_if_none_match];
        let found = Found::source(
            visit,
            writer,
            &input.copy_source,
            tags,
            [&input.copy_source_if_unmodified_since, &input.copy_source_if_modified_since],
        )?;
        let range = input
            .copy_source_range
            .as_deref()
            .map(dto::Range::parse)
            .transpose()
            .map_err(|_| s3_error!(InvalidRange))?;
        let mut ingest = Ingest::new(writer);
        read_range(
            &found.snapshot,
            &found.path,
            found.file.content,
            found.span(range)?.0,
            |chunk| {
                ingest.push(chunk);
                Ok(if ingest.is_full() { ingest.drain().map(drop) } else { Ok(()) }?)
            },
        )?;
        ingest.end(());
        Ok(ingest.drain()?.remove(0).1)
    })?;
    let result = CopyPartResult {
        e_tag: Some(e_tag),
        last_modified: Some(SystemTime::now().into()),
        ..Default::default()
    };
    Ok(UploadPartCopyOutput { copy_part_result: Some(result), ..Default::default() })
}

pub fn complete(
    visit: &Visit,
    mut input: CompleteMultipartUploadInput,
) -> Answer<CompleteMultipartUploadOutput> {
    let ((place, upload), pfs) =
        (find(visit, &input.bucket, &input.key, &input.upload_id)?, &visit.call.pfs);
    let writer = pfs.writer();
    let stored: HashMap<_, _> =
        pfs.read(|view| view.parts(&upload, &writer.hold))?.into_iter().collect();
    let named = input.multipart_upload.take().and_then(|upload| upload.parts).unwrap_or_default();
    if named.is_empty()
        || !named.iter().tuple_windows().all(|(one, next)| one.part_number < next.part_number)
    {
        return Err(s3_error!(InvalidPartOrder, "name at least one part, in rising order").into());
    }
    let mut whole = Content::empty();
    let mut parts = Vec::new();
    for (at, CompletedPart { part_number, e_tag, .. }) in named.iter().enumerate() {
        let part = part_number.and_then(|number| stored.get(&number.try_into().ok()?));
        let part = *part
            .filter(|part| e_tag.as_ref().is_none_or(|tag| tag.weak_cmp(&etag(**part))))
            .ok_or_else(|| s3_error!(InvalidPart))?;
        if at + 1 < named.len() && part.size < MIN_PART_BYTES {
            return Err(s3_error!(EntityTooSmall, "each part but the last needs 5 MiB").into());
        }
        whole = content::concat(&writer, whole, part)?;
        parts.push(part);
    }
    verify_object_checksums(&writer, &parts, &input)?;
    if input.mpu_object_size.is_some_and(|size| size as u64 != whole.size) {
        return Err(s3_error!(
            InvalidRequest,
            "the parts have {} bytes, which is not the size that is stated",
            whole.size
        )
        .into());
    }
    let change = (path_of(&input.key)?, Some(File { content: whole, executable: false }));
    let version_id =
        replace(visit, &place, &writer, change, [input.if_match, input.if_none_match])?;
    pfs.transact(|txn| txn.delete_upload(&upload))?;
    Ok(CompleteMultipartUploadOutput {
        bucket: Some(input.bucket),
        key: Some(input.key),
        e_tag: Some(etag(whole)),
        version_id,
        ..Default::default()
    })
}

pub fn abort(
    visit: &Visit,
    input: AbortMultipartUploadInput,
) -> Answer<AbortMultipartUploadOutput> {
    let (_, upload) = find(visit, &input.bucket, &input.key, &input.upload_id)?;
    visit.call.pfs.transact(|txn| txn.delete_upload(&upload))?;
    Ok(Default::default())
}

/// Also says whether more follow.
fn page<T>(items: impl Iterator<Item = T>, most: Option<i32>) -> (Vec<T>, Option<bool>) {
    let mut items = items.peekable();
    (
        items.by_ref().take(most.unwrap_or(PAGE).clamp(1, PAGE) as usize).collect(),
        Some(items.peek().is_some()),
    )
}

pub fn list_parts(visit: &Visit, input: ListPartsInput) -> Answer<ListPartsOutput> {
    let ((_, upload), pfs) =
        (find(visit, &input.bucket, &input.key, &input.upload_id)?, &visit.call.pfs);
    let hold = pfs.hold();
    let parts =
        pfs.read(|view| view.parts(&upload, &hold))?.into_iter().map(|(number, content)| Part {
            part_number: Some(number.into()),
            size: Some(content.size as i64),
            e_tag: Some(etag(content)),
            last_modified: Some(SystemTime::from(upload.created).into()),
            ..Default::default()
        });
    let (parts, is_truncated) =
        page(parts.filter(|part| part.part_number > input.part_number_marker), input.max_parts);
    Ok(ListPartsOutput {
        bucket: Some(input.bucket),
        key: Some(input.key),
        upload_id: Some(input.upload_id),
        next_part_number_marker: parts.last().and_then(|part| part.part_number),
        parts: Some(parts),
        is_truncated,
        ..Default::default()
    })
}

pub fn list(visit: &Visit, input: ListMultipartUploadsInput) -> Answer<ListMultipartUploadsOutput> {
    visit.place(&input.bucket, RepoWrite)?;
    let prefix = input.prefix.unwrap_or_default();
    let marker = (input.key_marker, input.upload_id_marker.or(Some(char::MAX.into())));
    let mut own_uploads = Vec::new();
    for upload in visit.call.pfs.read(|view| view.uploads())? {
        let is_selected = upload.bucket == input.bucket && upload.key.starts_with(&prefix);
        if is_selected && is_own(visit, &upload)? {
            own_uploads.push(upload);
        }
    }
    let uploads = own_uploads
        .into_iter()
        .map(|upload| ((Some(upload.key), Some(upload.id.to_string())), upload.created))
        .filter(|(place, _)| *place > marker)
        .sorted()
        .map(|((key, upload_id), created)| MultipartUpload {
            key,
            upload_id,
            initiated: Some(SystemTime::from(created).into()),
            ..Default::default()
        });
    let (uploads, is_truncated) = page(uploads, input.max_uploads);
    Ok(ListMultipartUploadsOutput {
        bucket: Some(input.bucket),
        next_key_marker: uploads.last().and_then(|upload| upload.key.clone()),
        next_upload_id_marker: uploads.last().and_then(|upload| upload.upload_id.clone()),
        uploads: Some(uploads),
        is_truncated,
        ..Default::default()
    })
}
