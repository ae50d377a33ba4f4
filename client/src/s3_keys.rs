//! The keys with which a pipeline's code signs its requests to the S3 gateway.

use tusk_format::Hash;
use tusk_proto::S3_KEY_PREFIX;

/// Returns the access key whose secret is `code_token`, for the job output named `outlet`. A
/// presigned URL shows the access key, so that has only the token's hash.
pub fn format_job_access_key(code_token: &str, outlet: &str) -> String {
    format!("{S3_KEY_PREFIX}{}.{outlet}", Hash::of_chunk(code_token.as_bytes()))
}
