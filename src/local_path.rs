//! Parsers for arguments that name something that Tusk creates on this machine.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::builder::{PathBufValueParser, TypedValueParser};

/// Returns what follows `SCHEME:/`, if `text` starts with that.
fn strip_url_scheme(text: &str) -> Option<&str> {
    let (scheme, rest) = text.split_once(":/")?;
    let is_scheme = scheme.starts_with(|character: char| character.is_ascii_alphabetic())
        && scheme
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "+-.".contains(character));
    is_scheme.then_some(rest)
}

/// A shell does not expand a tilde that follows `=`.
fn expand_tilde(path: PathBuf) -> Result<PathBuf> {
    match path.strip_prefix("~") {
        Ok(rest) => Ok(tusk_client::config::home()?.join(rest)),
        Err(_) => Ok(path),
    }
}

/// Refuses a URL, which would otherwise become a directory such as `s3:`.
pub fn parse_local_path(path: PathBuf) -> Result<PathBuf> {
    if strip_url_scheme(&path.to_string_lossy()).is_some() {
        bail!("expected a local path, not a URL; a local path of this form needs a leading ./");
    }
    expand_tilde(path)
}

/// Refuses a URL that has lost a slash, as by Python's `pathlib`.
fn parse_path_or_url(path: PathBuf) -> Result<PathBuf> {
    if strip_url_scheme(&path.to_string_lossy()).is_some_and(|rest| !rest.starts_with('/')) {
        bail!(
            "a URL needs two slashes after its scheme; a local path of this form needs a leading ./"
        );
    }
    expand_tilde(path)
}

pub fn create_local_path_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(parse_local_path)
}

pub fn create_path_or_url_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(parse_path_or_url)
}

/// Parses the location of a store or a backup: a directory or a URL.
pub fn parse_store_location(text: &str) -> Result<String> {
    Ok(parse_path_or_url(Path::new(text).into())?.to_string_lossy().into())
}
