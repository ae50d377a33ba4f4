//! Recognizes files and directories that hold tools' state, and so are not uploaded by default.
//! docs/local-files.md lists them.

use crate::{atomic_file::TEMPORARY_PREFIX, download_file::PARTIAL_SUFFIX};

/// Returns whether a file or directory is tool state because of its `name`.
///
/// This runs for every file, so it compares strings instead of matching globs.
pub fn is_tool_state_name(name: &str) -> bool {
    if !name.starts_with('.') {
        return is_visible_tool_state_name(name);
    }
    match name {
        // Version control.
        ".git" | ".hg" | ".svn" | ".bzr" | ".jj" | ".dvc" | ".tusk" => true,
        // Environments and caches.
        ".venv" | ".tox" | ".nox" | ".pixi" | ".direnv" | ".cache" | ".pytest_cache"
        | ".mypy_cache" | ".ruff_cache" | ".ipynb_checkpoints" | ".snakemake" | ".terraform" => {
            true
        }
        // Editors and operating systems.
        ".idea" | ".vscode" | ".DS_Store" | ".Trashes" | ".Spotlight-V100" | ".fseventsd" => true,
        _ => {
            let prefixes = ["._", ".#", ".~lock.", ".Trash-", TEMPORARY_PREFIX];
            let suffixes = [".swp", ".swo", "~", PARTIAL_SUFFIX];
            prefixes.iter().any(|prefix| name.starts_with(prefix))
                || suffixes.iter().any(|suffix| name.ends_with(suffix))
        }
    }
}

fn is_visible_tool_state_name(name: &str) -> bool {
    match name {
        "__pycache__" | "__MACOSX" | "Thumbs.db" | "desktop.ini" | "lost+found" => true,
        _ => {
            name.ends_with('~')
                || name.starts_with("~$")
                || (name.starts_with('#') && name.ends_with('#'))
                || name.ends_with(PARTIAL_SUFFIX)
        }
    }
}

/// Returns whether a directory is tool state because of its entries. `has_entry` is given a name,
/// which ends in `/` for a subdirectory.
pub fn is_tool_state_directory(has_entry: impl Fn(&str) -> bool) -> bool {
    let is_python_environment = has_entry("pyvenv.cfg") || has_entry("conda-meta/");
    let is_state_directory = has_entry("tusk.lock");
    let is_store = has_entry("tusk.json") && (has_entry("journal/") || has_entry("snapshots/"));
    is_python_environment || is_state_directory || is_store
}
