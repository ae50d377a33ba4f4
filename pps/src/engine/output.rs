//! The working output tree, and the owner map that it is derived from.

use itertools::Itertools;
use tusk_pfs::{
    Pfs, Result,
    blobs::{Source, Writer},
    map::{self, Editor, Map, Row},
    sorter::Sorter,
    tree::{self, Tree, TreeEditor},
};

use super::{Engine, State, Task, datum_id};
use crate::datum::{Datum, DatumId, Stage, Verdict};

/// An owner key is the path, a zero byte and the datum ID, so a path's owners lie together.
const OWNER_SUFFIX: usize = 33;

pub(super) fn owners_of(path: &str) -> Vec<u8> {
    [path.as_bytes(), &[0]].concat()
}

/// The datum that wrote a file.
pub fn owner(source: &dyn Source, owners: Map, path: &str) -> Result<Option<DatumId>> {
    map::scan(source, owners, &owners_of(path))
        .next()
        .map(|row| Ok(datum_id(&row?.key)))
        .transpose()
}

pub struct OutputEdits<'a> {
    pfs: &'a Pfs,
    writer: &'a Writer,
    owners: Sorter,
}

impl<'a> OutputEdits<'a> {
    pub fn new(pfs: &'a Pfs, writer: &'a Writer) -> Self {
        Self { pfs, writer, owners: pfs.sorter() }
    }

    pub fn replace(&mut self, datum: DatumId, old: Tree, new: Tree) -> Result<()> {
        for change in
            tree::diff(self.writer, "/", old, new).filter_ok(|change| !change.is_directory())
        {
            let change = change?;
            let key = [&owners_of(&change.path)[..], &datum.0].concat();
            match change.new.and_then(tree::Item::file) {
                Some(file) => self.owners.push(&key, &file)?,
                None => self.owners.push(&key, &())?,
            }
        }
        Ok(())
    }

    pub fn apply(self, state: &mut State) -> Result<()> {
        let Self { pfs, writer, owners } = self;
        let owners = map::apply(writer, state.owners, owners)?;
        let paths = map::diff(writer, state.owners, owners, b"")
            .map_ok(|change| change.key().slice(..change.key().len() - OWNER_SUFFIX))
            .dedup_by(|a, b| matches!((a, b), (Ok(a), Ok(b)) if a == b));

        let (mut clashes, mut duplicates) = (pfs.sorter(), pfs.sorter());
        let mut note_clash = |path: String| clashes.push(path.as_bytes(), &true);
        let mut output = TreeEditor::new(writer, state.output)?.on_clash(&mut note_clash);
        for path in paths {
            let path = String::from_utf8_lossy(&path?).into_owned();
            let mut claims = map::scan(writer, owners, &owners_of(&path));
            output.set(&path, claims.next().map(|row| row?.decode()).transpose()?)?;
            if claims.next().transpose()?.is_some() {
                duplicates.push(path.as_bytes(), &true)?;
            }
        }
        (state.owners, state.output) = (owners, output.finish()?);
        state.suspects =
            map::apply(writer, map::apply(writer, state.suspects, clashes)?, duplicates)?;
        Ok(())
    }
}

impl Engine<'_> {
    /// Why the working output cannot be published, if it cannot. Every task must have been tried.
    pub fn fault(&self, state: &mut State, failed: u64) -> Result<Option<String>> {
        if failed > 0 {
            for row in map::scan(self.writer, state.unresolved, b"") {
                let Task { id, entries, .. } = row?.decode()?;
                if let Some(Datum { stage: Stage::Ran(run), .. }) = self.datum(state.datums, id)?
                    && run.verdict == Verdict::Failed
                {
                    let others = if failed > 1 {
                        format!("; {} more failed", failed - 1)
                    } else {
                        String::new()
                    };
                    return Ok(Some(format!(
                        "datum {id} failed ({}): {}{others}",
                        self.inputs.describe(&entries),
                        run.reason
                    )));
                }
            }
        }

        let mut cleared = Editor::new(self.writer, state.suspects)?;
        let mut collision = None;
        for suspect in map::scan(self.writer, state.suspects, b"") {
            let path = suspect?.key;
            collision = self.collision(state, &String::from_utf8_lossy(&path))?;
            if collision.is_some() {
                break;
            }
            cleared.take(&path)?;
        }
        state.suspects = cleared.finish()?;
        Ok(collision)
    }

    pub(super) fn datum(&self, datums: Map, id: DatumId) -> Result<Option<Datum>> {
        map::get(self.writer, datums, &id.0)?.map(|row| row.decode()).transpose()
    }

    pub(super) fn collision(&self, state: &State, path: &str) -> Result<Option<String>> {
        let claims = |prefix: &[u8]| {
            map::scan(self.writer, state.owners, prefix).take(2).collect::<Result<Vec<_>>>()
        };
        let (files, below) = (claims(&owners_of(path))?, claims(format!("{path}/").as_bytes())?);
        let (kind, first, second) = match (&files[..], &below[..]) {
            ([first, second], _) => ("duplicate path output by different datums", first, second),
            ([file], [inside, ..]) => ("file / directory path collision", file, inside),
            _ => return Ok(None),
        };
        let describe = |claim: &Row| {
            let id = datum_id(&claim.key);
            let entries =
                self.datum(state.datums, id)?.map(|datum| datum.entries).unwrap_or_default();
            Ok::<_, tusk_pfs::Error>(format!("datum {id} ({})", self.inputs.describe(&entries)))
        };
        Ok(Some(format!(
            "{kind} ({path}): {} and {} both write it; give each datum's output a path of its own",
            describe(first)?,
            describe(second)?
        )))
    }
}
