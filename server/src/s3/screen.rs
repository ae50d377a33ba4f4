//! Looks at a request before `s3s` does, which would take some for others.

use axum::{
    extract::Request,
    http::{HeaderValue, Method, StatusCode, header::AUTHORIZATION},
    response::Response,
};
use itertools::Itertools;

use super::{Handler, options::find_unsupported_option, parse_key_id, turn_away};

const SIGNATURES: [&str; 2] = ["X-Amz-Signature", "Signature"];
/// Any other names a call that `s3s` may not know, and would run as a plain put or delete.
const WRITE_OPTIONS: [&str; 9] = [
    "awsaccesskeyid",
    "content-md5",
    "content-type",
    "expires",
    "partnumber",
    "signature",
    "uploadid",
    "versionid",
    "x-id",
];
const CHECKSUM_HEADERS: [&str; 8] =
    ["algorithm", "crc32", "crc32c", "crc64nvme", "mode", "sha1", "sha256", "type"];

/// Each option of the query, with its name.
fn options(request: &Request) -> impl Iterator<Item = (&str, &str)> {
    let all =
        request.uri().query().unwrap_or_default().split('&').filter(|option| !option.is_empty());
    all.map(|option| (option.split_once('=').map_or(option, |(name, _)| name), option))
}

fn has(request: &Request, name: &str, start: &str) -> bool {
    let starts =
        |value: &HeaderValue| value.as_bytes().to_ascii_lowercase().starts_with(start.as_bytes());
    request.headers().get(name).is_some_and(starts)
}

pub fn is_signed(request: &Request) -> bool {
    has(request, "authorization", "aws")
        || options(request).any(|(name, _)| SIGNATURES.contains(&name))
}

/// What the request asks for that would otherwise be ignored.
fn unsupported(request: &Request) -> Option<&'static str> {
    let is_known = |name: String| {
        WRITE_OPTIONS.contains(&&*name)
            || (name.starts_with("x-amz-") && !name.starts_with("x-amz-copy-source"))
    };
    let trailer = request.headers().get("x-amz-trailer").and_then(|name| name.to_str().ok());
    let names = request.headers().keys().map(|name| name.as_str()).chain(trailer);
    let mut checksums = names.filter_map(|name| name.strip_prefix("x-amz-checksum-"));
    if [Method::PUT, Method::DELETE].contains(request.method())
        && !options(request).all(|(name, _)| is_known(name.to_lowercase()))
    {
        Some("this call is not supported")
    } else if checksums.any(|kind| !CHECKSUM_HEADERS.contains(&kind)) {
        Some("use a checksum of CRC32, CRC32C, CRC64NVME, SHA1 or SHA256")
    } else {
        // The library would read such a form into memory.
        (request.method() == Method::POST && has(request, "content-type", "multipart/form-data"))
            .then_some("upload with PUT")
    }
}

/// With `--no-auth` any keys will do. But chunks are decoded only while they are checked, and a job's buckets go by its key.
fn drop_signature(handler: &Handler, request: &mut Request) {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let words =
        header.into_iter().chain(request.uri().query()).flat_map(|text| text.split([' ', '=']));
    let is_jobs = words
        .filter_map(|word| word.split(['/', ':', '%', '&']).next())
        .any(|key| handler.find_job_credentials(key).is_some());
    if is_jobs || has(request, "x-amz-content-sha256", "streaming") {
        return;
    }
    let rest = options(request)
        .filter(|(name, _)| !SIGNATURES.contains(name))
        .map(|(_, option)| option)
        .join("&");
    if let Ok(uri) = format!("{}?{rest}", request.uri().path()).parse() {
        *request.uri_mut() = uri;
    }
    request.headers_mut().remove(AUTHORIZATION);
}

/// Returns the decoded query parameters of `request`, with their names in lower case.
fn parse_query(request: &Request) -> Vec<(String, String)> {
    let query = request.uri().query().unwrap_or_default();
    let mut parameters: Vec<(String, String)> =
        serde_urlencoded::from_str(query).unwrap_or_default();
    for (name, _) in &mut parameters {
        name.make_ascii_lowercase();
    }
    parameters
}

/// Returns whether `query` is presigned with an access key that is also a secret.
fn is_presigned_with_token(query: &[(String, String)]) -> bool {
    query.iter().any(|(name, credential)| {
        let key_id = credential.split(['/', '.']).next().unwrap_or_default();
        ["x-amz-credential", "awsaccesskeyid"].contains(&name.as_str())
            && parse_key_id(key_id).is_none()
    })
}

/// Returns the answer to a request that is to go no further.
pub fn screen(handler: &Handler, request: &mut Request) -> Option<Response> {
    let gate = &handler.gate;
    if gate.is_misaddressed(request) || (gate.is_open && has(request, "origin", "")) {
        return Some(turn_away(
            StatusCode::FORBIDDEN,
            "AccessDenied",
            "with --no-auth, only programs on this machine are served",
        ));
    }
    let query = parse_query(request);
    if gate.is_open {
        drop_signature(handler, request);
    } else if is_presigned_with_token(&query) {
        return Some(turn_away(
            StatusCode::FORBIDDEN,
            "AccessDenied",
            "a presigned URL shows its access key, so that cannot be a token; presign with the keys \
             from `tusk auth s3-keys`, and revoke the token if this URL was shared",
        ));
    }
    let reason = unsupported(request)
        .map(String::from)
        .or_else(|| find_unsupported_option(request, &query))?;
    Some(turn_away(StatusCode::NOT_IMPLEMENTED, "NotImplemented", &reason))
}
