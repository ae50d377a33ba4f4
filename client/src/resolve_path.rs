use std::path::{Component, Path, PathBuf};

use crate::{Error, Result};

/// Returns the canonical path that `path` has, or will have once its missing directories exist.
pub fn resolve_path(path: &Path) -> Result<PathBuf> {
    if let Ok(canonical_path) = path.canonicalize() {
        return Ok(canonical_path);
    }
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path).map_err(Error::reading(path))?.components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    Ok(resolved)
}
