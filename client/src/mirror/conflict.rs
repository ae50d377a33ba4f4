//! Checks that writing a commit to a directory loses nothing.

use std::{
    collections::BTreeSet,
    fs::{self, Metadata},
    io::ErrorKind,
    path::Path,
};

use tusk_proto::pfs::Commit;

use super::{
    hash_file,
    ledger::{Entry, Ledger},
    pair_up,
};
use crate::{Client, Error, Result, stamp::Stamp, walk::is_executable};

/// How many earlier outputs are searched for the content of a file that no ledger accounts for.
const MAX_SEARCHED_COMMITS: usize = 8;

/// How the local path of an output file relates to that file.
pub enum LocalState {
    Absent,
    /// It has the output's content and executable bit. The stamp is `None` if it is racy.
    Current(Option<Stamp>),
    /// It can be replaced: Tusk wrote it, or it differs only in its mode.
    Outdated,
    /// It has content that Tusk did not write there, or is not a regular file.
    Foreign,
    /// It is a directory, or one of its ancestors is a file.
    Obstructed,
}

/// Compares the file at `path` with `output`. `known` is what Tusk last wrote there.
pub fn get_local_state(path: &Path, output: &Entry, known: Option<&Entry>) -> Result<LocalState> {
    let metadata = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(LocalState::Absent),
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            return Ok(LocalState::Obstructed);
        }
        result => result.map_err(Error::reading(path))?,
    };
    if metadata.is_dir() {
        return Ok(LocalState::Obstructed);
    }
    let has_size = |entry: &Entry| entry.size == metadata.len();
    if !metadata.is_file() || !(has_size(output) || known.is_some_and(has_size)) {
        return Ok(LocalState::Foreign);
    }

    let stamp = Stamp::of(&metadata).keep_if_reliable();
    let (hash, executable) = match known {
        Some(known) if stamp.is_some() && known.stamp == stamp => (known.hash, known.executable),
        _ => (hash_file(path, metadata.len())?, is_executable(&metadata)),
    };
    Ok(if hash == output.hash && executable == output.executable {
        LocalState::Current(stamp)
    } else if hash == output.hash || known.is_some_and(|known| known.hash == hash) {
        LocalState::Outdated
    } else {
        LocalState::Foreign
    })
}

/// Fails unless removing `removed_paths` from `root` makes room for a file at `relative_path`.
pub fn check_obstruction_is_removed(
    root: &Path,
    relative_path: &Path,
    removed_paths: &BTreeSet<&Path>,
) -> Result<()> {
    let obstruction = relative_path
        .ancestors()
        .find(|ancestor| root.join(ancestor).symlink_metadata().is_ok())
        .unwrap_or(relative_path);
    if is_removed(root, obstruction, removed_paths) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "cannot write the output file {}, because {} is in its way and holds data that Tusk did not \
         write; move that away, or choose another output directory",
        root.join(relative_path).display(),
        root.join(obstruction).display()
    )))
}

/// A directory is removed together with its last file, so an empty one stays.
fn is_removed(root: &Path, relative_path: &Path, removed_paths: &BTreeSet<&Path>) -> bool {
    let path = root.join(relative_path);
    if !path.symlink_metadata().as_ref().is_ok_and(Metadata::is_dir) {
        return removed_paths.contains(relative_path);
    }
    let mut children = fs::read_dir(path).into_iter().flatten().flatten().peekable();
    children.peek().is_some()
        && children
            .all(|child| is_removed(root, &relative_path.join(child.file_name()), removed_paths))
}

impl Client {
    /// Returns those of the sorted `paths` whose file below `root` has content that no recent
    /// ancestor of `commit` has at the same path. The others are earlier outputs, as in a project
    /// directory that was moved, and stay in the store's history if they are replaced.
    pub(super) fn find_unversioned_files(
        &self,
        commit: &Commit,
        root: &Path,
        mut paths: Vec<String>,
        ledger: &Ledger,
    ) -> Result<Vec<String>> {
        let mut commit = commit.clone();
        for _ in 0..MAX_SEARCHED_COMMITS {
            if paths.is_empty() {
                break;
            }
            let Some(ancestor) = self.find_previous_commit(&commit)? else { break };
            commit = ancestor;

            let listing = self.listing(&commit, "/", self.directory_hash(&commit, "/")?, ledger)?;
            let candidates = std::mem::take(&mut paths).into_iter().map(Ok);
            for pair in pair_up(candidates, listing, |path, entry| path.cmp(&entry.path)) {
                let (Some(path), entry) = pair? else { continue };
                let state = entry.map(|entry| get_local_state(&root.join(&path), &entry, None));
                if matches!(state.transpose()?, None | Some(LocalState::Foreign)) {
                    paths.push(path);
                }
            }
        }
        Ok(paths)
    }
}
