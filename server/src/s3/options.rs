//! Finds request options whose guarantee the gateway does not provide, so that they are refused
//! instead of ignored.
//!
//! A write may have only the `x-amz-` options that are listed here, which also covers those that S3
//! adds in future.

use axum::{extract::Request, http::Method};

const AMZ_PREFIX: &str = "x-amz-";

/// Options for the signature or the transport, or that restrict nothing.
const NEUTRAL_OPTIONS: &[&str] = &[
    "algorithm",
    "api-version",
    "bypass-governance-retention",
    "cf-id",
    "checksum-algorithm",
    "checksum-mode",
    "checksum-type",
    "content-sha256",
    "credential",
    "date",
    "decoded-content-length",
    "expires",
    "metadata-directive",
    "region-set",
    "request-payer",
    "sdk-checksum-algorithm",
    "security-token",
    "signature",
    "signedheaders",
    "tagging-directive",
    "te",
    "trailer",
    "user-agent",
];
/// Prefixes of the options that are implemented, but only as headers.
const HEADER_ONLY_PREFIXES: &[&str] = &["checksum-", "copy-source", "mp-object-size"];
/// Values that ask for what the gateway does anyway.
const DEFAULT_VALUES: &[(&str, &str)] = &[
    ("acl", "private"),
    ("acl", "bucket-owner-full-control"),
    ("acl", "bucket-owner-read"),
    ("bucket-object-lock-enabled", "false"),
    ("object-lock-legal-hold", "OFF"),
    ("object-ownership", "BucketOwnerEnforced"),
    ("server-side-encryption-bucket-key-enabled", "false"),
    ("storage-class", "STANDARD"),
];
/// Standard headers that a write would ignore.
const IGNORED_WRITE_HEADERS: &[&str] =
    &["content-range", "if-modified-since", "if-unmodified-since"];

#[derive(Clone, Copy, PartialEq)]
enum Location {
    Header,
    Query,
}

/// Returns whether the gateway provides what the option `name`, in lower case, asks for.
fn is_supported(method: &Method, location: Location, name: &str, value: &str) -> bool {
    let is_read = [Method::GET, Method::HEAD].contains(method);
    let Some(option) = name.strip_prefix(AMZ_PREFIX) else {
        let is_conditional_delete = method == Method::DELETE && name == "if-none-match";
        return is_read || !(IGNORED_WRITE_HEADERS.contains(&name) || is_conditional_delete);
    };

    let is_default = |(default_option, default_value): &(&str, &str)| {
        option == *default_option && value.eq_ignore_ascii_case(default_value)
    };
    if value.is_empty() || DEFAULT_VALUES.iter().any(is_default) {
        return true;
    }
    if option.contains("server-side-encryption") || option == "expected-bucket-owner" {
        return false;
    }
    let is_implemented = location == Location::Header
        && HEADER_ONLY_PREFIXES.iter().any(|prefix| option.starts_with(prefix));
    // rclone sends metadata with every put.
    is_read || is_implemented || NEUTRAL_OPTIONS.contains(&option) || option.starts_with("meta-")
}

fn get_advice(name: &str) -> &'static str {
    if name.contains("encryption") {
        "Tusk does not encrypt files; encrypt them before the upload, or encrypt the store's bucket"
    } else if name.contains("-lock") {
        "Tusk has no object locks; a finished commit never changes"
    } else if name.ends_with("-acl") || name.contains("-grant-") {
        "access is by repo; grant it with `tusk auth set`"
    } else {
        "send the request without it"
    }
}

/// Returns the error message for the first unsupported header or query parameter of `request`.
pub fn find_unsupported_option(request: &Request, query: &[(String, String)]) -> Option<String> {
    let headers = request.headers().iter().map(|(name, value)| {
        (Location::Header, name.as_str(), String::from_utf8_lossy(value.as_bytes()))
    });
    let parameters =
        query.iter().map(|(name, value)| (Location::Query, name.as_str(), value.as_str().into()));
    let (_, name, _) = headers
        .chain(parameters)
        .find(|(location, name, value)| !is_supported(request.method(), *location, name, value))?;
    Some(format!("{name} is not supported: {}", get_advice(name)))
}
