//! Paths in a repo. A stored path starts with `/`, and a directory's also ends with one.

use crate::{Error, Result};

/// The limits of common file systems, so that every stored file can be laid out on one.
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 3072;

pub fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|name| !name.is_empty())
}

/// Adds the leading slash, and drops repeated and trailing ones. The root is the empty string.
pub fn clean(path: &str) -> String {
    let mut cleaned = String::with_capacity(path.len() + 1);
    cleaned.extend(names(path).flat_map(|name| ["/", name]));
    cleaned
}

/// Cleans a path that will be written to or deleted, and checks it.
pub fn checked(path: &str) -> Result<String> {
    let refuse = |why: &str| {
        let shown: String = path.chars().take(200).collect();
        Err(Error::Invalid(format!("path {shown:?} is invalid: {why}")))
    };
    if path.len() > MAX_PATH_BYTES {
        refuse(&format!("it is longer than {MAX_PATH_BYTES} bytes"))
    } else if path.chars().any(char::is_control) {
        refuse("control characters are not allowed in path")
    } else if names(path).any(|name| name == "." || name == "..") {
        refuse("relative file paths are not allowed; leave out `.` and `..`")
    } else if names(path).any(|name| name.len() > MAX_NAME_BYTES) {
        refuse(&format!("a name in it is longer than {MAX_NAME_BYTES} bytes"))
    } else {
        Ok(clean(path))
    }
}

/// The same for the path of a file.
pub fn checked_file(path: &str) -> Result<String> {
    if path.is_empty() || path.ends_with('/') {
        return Err(Error::Invalid(format!(
            "path {path:?} names a directory; add the file's name"
        )));
    }
    checked(path)
}

/// The directories above a clean path, without the root and without trailing slashes.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').skip(1).map(|(at, _)| &path[..at])
}
