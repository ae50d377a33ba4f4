//! Recognizes the paths of credentials, and symlinks to them. docs/local-files.md lists the names.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Linux's limit for a chain of symlinks.
const MAX_LINK_DEPTH: usize = 40;

const HIDDEN_NAMES: [&str; 15] = [
    ".envrc",
    ".Renviron",
    ".netrc",
    ".pgpass",
    ".pypirc",
    ".npmrc",
    ".git-credentials",
    ".s3cfg",
    ".boto",
    ".ssh",
    ".gnupg",
    ".aws",
    ".azure",
    ".kube",
    ".pachyderm",
];
const SSH_KEY_NAMES: [&str; 4] = ["id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"];
const ENV_TEMPLATE_NAMES: [&str; 6] =
    [".env.example", ".env.sample", ".env.template", "example.env", "sample.env", "template.env"];
/// Directory and file names. The other files in these directories are ordinary configuration.
const NESTED_NAMES: [(&str, &str); 2] =
    [(".docker", "config.json"), (".streamlit", "secrets.toml")];

/// Returns whether `name`, in a directory named `parent_name`, is a credential in any letter case.
///
/// This runs for every file, so it does not allocate.
pub fn is_credential_name(parent_name: &str, name: &str) -> bool {
    let is_one_of = |names: &[&str]| names.iter().any(|other| name.eq_ignore_ascii_case(other));
    let is_nested_name = NESTED_NAMES.iter().any(|(directory, file)| {
        parent_name.eq_ignore_ascii_case(directory) && name.eq_ignore_ascii_case(file)
    });
    is_nested_name
        || is_one_of(&HIDDEN_NAMES)
        || is_one_of(&SSH_KEY_NAMES)
        || (is_env_file_name(name) && !is_one_of(&ENV_TEMPLATE_NAMES))
}

/// Matches `.env.*` and `*.env`.
fn is_env_file_name(name: &str) -> bool {
    let prefix = name.get(..".env.".len()).unwrap_or_default();
    let suffix = name.get(name.len().saturating_sub(".env".len())..).unwrap_or_default();
    prefix.eq_ignore_ascii_case(".env.") || suffix.eq_ignore_ascii_case(".env")
}

/// Returns whether the symlink `link`, below `canonical_root`, leads to or through a credential.
///
/// Each link of a chain is checked, since `.env` may itself be a link to a file of any name.
pub fn is_link_to_credential(link: &Path, canonical_root: &Path) -> bool {
    let mut path = link.to_path_buf();
    for _ in 0..MAX_LINK_DEPTH {
        let Ok(target) = fs::read_link(&path) else { break };
        path.pop();
        path.push(target);
        if has_credential_component(&path, canonical_root) {
            return true;
        }
        path = canonicalize_parent(&path).unwrap_or(path);
        if has_credential_component(&path, canonical_root) {
            return true;
        }
    }
    false
}

fn canonicalize_parent(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

/// Skips the leading components that `path` shares with `root`, which the user has named.
fn has_credential_component(path: &Path, root: &Path) -> bool {
    let shared_count = path.iter().zip(root).take_while(|(left, right)| left == right).count();
    let mut parent_name = "";
    for component in path.iter().skip(shared_count) {
        let name = component.to_str().unwrap_or_default();
        if is_credential_name(parent_name, name) {
            return true;
        }
        parent_name = name;
    }
    false
}
