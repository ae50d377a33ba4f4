//! Keeps a folder in an object store equal to the output, by sending what differs.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tusk_pfs::{
    Pfs, Result, Root, Values,
    blobs::Writer,
    content::Reader,
    map::{self, Map},
    tree::{self, Tree},
};
use tusk_remote::Policy;

/// The folder at `url` holds `files`, except perhaps at the paths in `owed`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Egress {
    url: String,
    files: Tree,
    owed: Map,
    /// A new one, as `--reprocess` brings, has all files sent again.
    #[serde(default)]
    salt: String,
}

impl Egress {
    pub fn roots(&self) -> [Root; 2] {
        [Root::files(self.files), Root::Map(self.owed, Values::Nothing)]
    }

    /// Makes the next job send all files, because the target may no longer hold `files`.
    pub fn invalidate(&mut self) {
        self.salt.clear();
    }

    /// This must be durable before anything is sent, or a path that was sent and then reverted would
    /// stay wrong. Returns whether there is anything to send.
    pub fn aim(
        &mut self,
        pfs: &Pfs,
        writer: &Writer,
        url: &str,
        salt: &str,
        output: Tree,
    ) -> Result<bool> {
        if self.url.trim_end_matches('/') != url.trim_end_matches('/') {
            *self = Self { url: url.into(), salt: salt.into(), ..Self::default() };
        }
        let is_anew = std::mem::replace(&mut self.salt, salt.into()) != salt;
        let mut paths = pfs.sorter();
        for before in is_anew.then(Tree::default).into_iter().chain([self.files]) {
            for change in
                tree::diff(writer, "/", before, output).filter_ok(|change| !change.is_directory())
            {
                paths.push(change?.path.as_bytes(), &true)?;
            }
        }
        (self.files, self.owed) = (output, map::apply(writer, self.owed, paths)?);
        Ok(!self.owed.is_empty())
    }

    pub fn send(
        &mut self,
        writer: &Writer,
        policy: &Arc<Policy>,
        go_on: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let owed = || {
            map::scan(writer, self.owed, b"").map(|row| {
                let path = String::from_utf8_lossy(&row?.key).into_owned();
                go_on().and(tree::file(writer, self.files, &path)).map(|file| (path, file))
            })
        };
        let mut export = policy.export(&self.url)?;
        // Deletes come first, because in a real folder a path cannot be both a file and a directory.
        owed()
            .filter_ok(|(_, file)| file.is_none())
            .try_for_each(|gone| export.delete(&gone?.0))?;
        export.flush()?;
        let mut reader = Reader::new(writer, |path: Option<String>, data| {
            go_on().and(export.write(path.as_deref(), data))
        });
        for found in owed() {
            if let (path, Some(file)) = found? {
                reader.file(path.clone(), &path, file.content, 0)?;
            }
        }
        reader.flush()?;
        drop(reader);
        export.flush()?;
        self.owed = Map::default();
        Ok(())
    }
}
