//! Tells whether a store may be in use by a server with another state directory.
//!
//! Each journal record has the random ID of its writer, and a clean shutdown adds a record with
//! none. A state directory lists the IDs that its own servers have used.

use std::{fs, io::ErrorKind, path::Path};

use itertools::Itertools;

use super::log::{JOURNAL, NOBODY, decode};
use crate::{
    Result,
    objects::{Objects, numbered},
};

const WRITER_IDS_FILE: &str = "writer-ids";
/// A start that ends before its first record leaves an earlier ID as the store's last writer.
const MAX_WRITER_IDS: usize = 32;

/// Generates a writer ID, and lists it beside `index_directory` before any record has it.
pub(super) fn register_writer_id(index_directory: &Path) -> u64 {
    let writer_id = rand::random_range(1..=u64::MAX);
    let path = index_directory.with_file_name(WRITER_IDS_FILE);
    let previous_ids = fs::read_to_string(&path).unwrap_or_default();
    let text = format!("{writer_id}\n{}", previous_ids.lines().take(MAX_WRITER_IDS - 1).join("\n"));

    // A server must start on a full disk too. At worst, the next start after a crash is refused.
    let temporary_path = path.with_extension("new");
    if let Err(error) =
        fs::write(&temporary_path, text).and_then(|()| fs::rename(&temporary_path, &path))
    {
        tracing::warn!(%error, path = %path.display(), "cannot record the journal's writer ID");
    }
    writer_id
}

/// Returns whether the store's last writer is still running or has crashed, and did not use
/// `state_directory`. `was_last_store` says whether that directory was last used with this store.
pub fn has_foreign_writer(
    objects: &Objects,
    state_directory: &Path,
    was_last_store: bool,
) -> Result<bool> {
    let Some((number, _)) = objects.list(JOURNAL, 0)?.pop_last() else { return Ok(false) };
    // Only a running server's checkpoint deletes a record.
    let Some(bytes) = objects.get(&numbered(JOURNAL, number))? else { return Ok(true) };
    let writer_id = decode(number, &bytes)?.0.writer;
    if writer_id == NOBODY {
        return Ok(false);
    }

    match fs::read_to_string(state_directory.join(WRITER_IDS_FILE)) {
        Ok(own_ids) => Ok(!own_ids.lines().contains(&writer_id.to_string().as_str())),
        // Version 0.1.0 did not list its IDs.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(!was_last_store),
        Err(error) => Err(error.into()),
    }
}
