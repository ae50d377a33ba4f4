//! When each file of an open commit was written.
//!
//! A commit can stay open for long, so neither its start nor its finish tells a client that syncs
//! by time whether its copy of a file is current. An edit log row therefore has the time of its
//! write, and each rebuild of the commit's tree adds to the map `Commit::write_times`, which has the
//! form of an [index](crate::file_times).

use serde::{Deserialize, Serialize};

use crate::{
    ChangeTime, Commit, Pfs, Result, Root, Time, Values,
    blobs::{Hold, Source, Writer},
    file_times::{IndexEdits, list_index_edits, push_index_edit},
    map::{self, Map},
    tree::{File, Tree},
};

/// The value of an edit log row for a write. It can also be read as a plain [`File`].
#[derive(Serialize, Deserialize)]
pub(crate) struct LoggedFile {
    #[serde(flatten)]
    pub file: File,
    #[serde(default)]
    pub written: Option<Time>,
}

/// An open commit's edit log. `None` is a delete.
pub(crate) type EditLog = [(String, Option<LoggedFile>)];

impl Commit {
    /// Keeps `write_times` from garbage collection for as long as `hold` lives.
    pub(crate) fn pin_write_times(&self, hold: &Hold) {
        if let Some(times) = self.write_times {
            hold.keep(Root::Map(times, Values::Nothing));
        }
    }
}

/// Returns when `path` was written, or else when the nearest directory above it was created.
pub(crate) fn find_write_time(
    source: &dyn Source,
    write_times: Map,
    path: &str,
) -> Result<Option<ChangeTime>> {
    let directories = path.rmatch_indices('/').map(|(slash_index, _)| &path[..=slash_index]);
    for key in std::iter::once(path).chain(directories) {
        if let Some(row) = map::get(source, write_times, key.as_bytes())? {
            return row.decode().map(Some);
        }
    }
    Ok(None)
}

/// Gives a commit's index `edits` the times of its writes, and adds an edit for each write, since a
/// new directory is otherwise one edit.
pub(crate) fn apply_write_times<'a>(
    source: &'a dyn Source,
    write_times: Map,
    edits: IndexEdits<'a>,
) -> IndexEdits<'a> {
    let retimed_edits = edits.map(move |edit| match edit? {
        (path, Some(commit_time)) => {
            let time = find_write_time(source, write_times, &path)?.unwrap_or(commit_time);
            Ok((path, Some(time)))
        }
        removal => Ok(removal),
    });
    let writes = map::scan(source, write_times, b"").map(|row| {
        let row = row?;
        Ok((String::from_utf8_lossy(&row.key).into_owned(), Some(row.decode()?)))
    });
    Box::new(retimed_edits.chain(writes))
}

impl Pfs {
    /// Returns the write times of `commit` after its `log` is folded into `folded_tree`, and a write
    /// then changes that to `new_tree`.
    pub(crate) fn update_write_times(
        &self,
        writer: &Writer,
        commit: &Commit,
        log: &EditLog,
        folded_tree: Tree,
        new_tree: Tree,
    ) -> Result<Map> {
        let mut edits = self.sorter();
        for (path, logged) in log {
            let time = logged.as_ref().and_then(|logged| logged.written).map(ChangeTime::at);
            push_index_edit(&mut edits, path, time)?;
        }
        if new_tree != folded_tree {
            let now = ChangeTime::at(Time::now());
            for edit in list_index_edits(writer, folded_tree, new_tree, now) {
                let (path, time) = edit?;
                push_index_edit(&mut edits, &path, time)?;
            }
        }
        map::apply(writer, commit.write_times.unwrap_or_default(), edits)
    }
}
