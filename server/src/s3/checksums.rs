//! Verifies the checksum of a whole object that a client states when it completes a multipart upload.

use base64::{Engine, prelude::BASE64_STANDARD};
use s3s::{
    crypto::{Checksum, Crc32, Crc32c, Crc64Nvme, Sha1, Sha256},
    dto::CompleteMultipartUploadInput,
    s3_error,
};
use tusk_format::Content;
use tusk_pfs::{Error, blobs::Source, content::Reader};

use super::Answer;

/// Checks each checksum in `input` against `parts`, which are read only if there is one.
pub fn verify_object_checksums(
    source: &dyn Source,
    parts: &[Content],
    input: &CompleteMultipartUploadInput,
) -> Answer<()> {
    verify_checksum::<Crc32>(source, parts, input.checksum_crc32.as_deref())?;
    verify_checksum::<Crc32c>(source, parts, input.checksum_crc32c.as_deref())?;
    verify_checksum::<Crc64Nvme>(source, parts, input.checksum_crc64nvme.as_deref())?;
    verify_checksum::<Sha1>(source, parts, input.checksum_sha1.as_deref())?;
    verify_checksum::<Sha256>(source, parts, input.checksum_sha256.as_deref())
}

/// Accepts both of S3's checksum types: of the object's bytes, and of its parts' checksums. The
/// latter may end in `-` and the part count.
fn verify_checksum<C: Checksum>(
    source: &dyn Source,
    parts: &[Content],
    expected: Option<&str>,
) -> Answer<()> {
    let Some(expected) = expected else { return Ok(()) };

    let mut full_object_hasher = C::new();
    let mut composite_hasher = C::new();
    for part in parts {
        let mut part_hasher = C::new();
        let mut reader = Reader::new(source, |_, chunk| {
            full_object_hasher.update(&chunk);
            part_hasher.update(&chunk);
            Ok::<_, Error>(())
        });
        reader.file((), "a part", *part, 0)?;
        reader.flush()?;
        drop(reader);
        composite_hasher.update(part_hasher.finalize().as_ref());
    }

    let expected_digest = expected.split('-').next().unwrap_or_default();
    let digests = [full_object_hasher.finalize(), composite_hasher.finalize()];
    if digests.iter().any(|digest| BASE64_STANDARD.encode(digest) == expected_digest) {
        return Ok(());
    }
    Err(s3_error!(BadDigest, "the parts do not match the object's checksum {expected}").into())
}
