//! `ListObjects`, in both versions, and `ListObjectVersions`.

use std::ops::Bound;

use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use s3s::dto::*;
use tusk_pfs::{path, tree};

use super::{Answer, bucket::Visit, objects::etag, refusal, times::get_last_modified};

const DEFAULT_KEYS: i32 = 1000;
const MAX_KEYS: i32 = 5000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// The last key is in `next_continuation_token` if there are more.
fn page(
    visit: &Visit,
    input: &ListObjectsV2Input,
    after: Option<&str>,
) -> Answer<ListObjectsV2Output> {
    let is_flat = match input.delimiter.as_deref().unwrap_or_default() {
        "" => true,
        "/" => false,
        _ => return Err(refusal("InvalidDelimiter", "the delimiter can only be /")),
    };
    let (snapshot, most) = (
        visit.read(&input.bucket, None)?,
        input.max_keys.unwrap_or(DEFAULT_KEYS).clamp(0, MAX_KEYS),
    );
    let (prefix, after) = (
        format!("/{}", input.prefix.as_deref().unwrap_or_default()),
        after.map(|key| format!("/{key}")),
    );
    let folder = &prefix[..=prefix.rfind('/').unwrap_or_default()];
    let is_plain = path::clean(folder) + "/" == folder;
    let directory =
        is_plain.then(|| tree::directory(snapshot.source(), snapshot.tree, folder)).transpose()?;
    let start = after
        .as_deref()
        .filter(|after| **after >= *prefix)
        .map_or(Bound::Included(&*prefix), Bound::Excluded);
    let mut found: Vec<_> = tree::walk(snapshot.source(), folder, directory.unwrap_or_default())
        .from(start)
        .entering(|_| is_flat)
        .take_while(|next| next.as_ref().map_or(true, |(path, _)| path.starts_with(&prefix)))
        .filter_ok(|(_, item)| !is_flat || item.file().is_some())
        .take(most as usize + 1)
        .try_collect()?;
    let is_truncated = found.split_off(found.len().min(most as usize)).len() == 1 && most > 0;

    let (mut objects, mut folders) = (Vec::new(), Vec::new());
    let mut file_times = visit.call.pfs.load_file_times(&snapshot)?;
    for (path, item) in &found {
        let key = Some(encoded(input, &path[1..]));
        match item.file() {
            Some(file) => objects.push(Object {
                key,
                size: Some(file.content.size as i64),
                e_tag: Some(etag(file.content)),
                last_modified: Some(get_last_modified(file_times.get(path, file)?)),
                storage_class: Some(ObjectStorageClass::from_static(ObjectStorageClass::STANDARD)),
                ..Default::default()
            }),
            None => folders.push(CommonPrefix { prefix: key }),
        }
    }
    Ok(ListObjectsV2Output {
        name: Some(input.bucket.clone()),
        prefix: Some(encoded(input, &prefix[1..])),
        max_keys: Some(most),
        key_count: Some(found.len() as i32),
        continuation_token: input.continuation_token.clone(),
        is_truncated: Some(is_truncated),
        next_continuation_token: found
            .last()
            .filter(|_| is_truncated)
            .map(|(path, _)| path[1..].into()),
        contents: Some(objects),
        common_prefixes: Some(folders),
        delimiter: input.delimiter.clone(),
        encoding_type: input.encoding_type.clone(),
        start_after: input.start_after.as_ref().map(|key| encoded(input, key)),
        request_charged: None,
    })
}

fn encoded(input: &ListObjectsV2Input, key: &str) -> String {
    input
        .encoding_type
        .as_ref()
        .map_or_else(|| key.into(), |_| utf8_percent_encode(key, ESCAPED).to_string())
}

pub fn first_version(visit: &Visit, input: ListObjectsInput) -> Answer<ListObjectsOutput> {
    let ListObjectsInput { bucket, delimiter, encoding_type, marker, max_keys, prefix, .. } = input;
    let input = ListObjectsV2Input {
        bucket,
        delimiter,
        encoding_type,
        max_keys,
        prefix,
        start_after: marker,
        ..Default::default()
    };
    let page = page(visit, &input, input.start_after.as_deref())?;
    Ok(ListObjectsOutput {
        name: page.name,
        prefix: page.prefix,
        marker: page.start_after,
        max_keys: page.max_keys,
        is_truncated: page.is_truncated,
        contents: page.contents,
        common_prefixes: page.common_prefixes,
        delimiter: page.delimiter,
        next_marker: page.next_continuation_token.map(|key| encoded(&input, &key)),
        encoding_type: page.encoding_type,
        request_charged: None,
    })
}

pub fn second_version(visit: &Visit, input: ListObjectsV2Input) -> Answer<ListObjectsV2Output> {
    // In hex, since clients differ in how they escape a token.
    let decode = |token: &String| String::from_utf8(hex::decode(token).ok()?).ok();
    let after = input
        .continuation_token
        .as_ref()
        .map(|token| {
            decode(token).ok_or_else(|| {
                refusal("InvalidArgument", "the continuation token is not one of this server's")
            })
        })
        .transpose()?;
    let page = page(visit, &input, after.as_deref().or(input.start_after.as_deref()))?;
    Ok(ListObjectsV2Output {
        next_continuation_token: page.next_continuation_token.map(hex::encode),
        ..page
    })
}

/// Only the files that are there now, as the version `null`, which is what clients delete to empty a bucket.
pub fn versions(visit: &Visit, input: ListObjectVersionsInput) -> Answer<ListObjectVersionsOutput> {
    let ListObjectVersionsInput {
        bucket,
        delimiter,
        encoding_type,
        key_marker: marker,
        max_keys,
        prefix,
        ..
    } = input;
    let page = first_version(
        visit,
        ListObjectsInput {
            bucket,
            delimiter,
            encoding_type,
            marker,
            max_keys,
            prefix,
            ..Default::default()
        },
    )?;
    let version = |Object { key, size, e_tag, last_modified, .. }| ObjectVersion {
        key,
        size,
        e_tag,
        last_modified,
        version_id: Some("null".into()),
        is_latest: Some(true),
        ..Default::default()
    };
    Ok(ListObjectVersionsOutput {
        name: page.name,
        prefix: page.prefix,
        key_marker: page.marker,
        max_keys: page.max_keys,
        is_truncated: page.is_truncated,
        versions: page.contents.map(|objects| objects.into_iter().map(version).collect()),
        common_prefixes: page.common_prefixes,
        delimiter: page.delimiter,
        next_version_id_marker: page.next_marker.as_ref().map(|_| "null".into()),
        next_key_marker: page.next_marker,
        encoding_type: page.encoding_type,
        ..Default::default()
    })
}
