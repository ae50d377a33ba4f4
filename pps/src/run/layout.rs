//! The files that a datum puts on a worker's disk, and the way from one datum's to the next's.

use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};
use tusk_format::Content;
use tusk_pfs::{
    Result,
    blobs::{Hold, Source},
    tree::{self, Change, File, Item},
};
use tusk_proto::{CODE_FOLDER, DATA_FOLDER};

use super::work::Context;
use crate::{datum::Entry, input::Mode};

#[derive(PartialEq)]
struct Placed {
    path: String,
    item: Item,
    mode: Mode,
}

/// In path order, with nothing inside another item.
#[derive(Default)]
pub struct Layout {
    items: Vec<Placed>,
    _hold: Option<Arc<Hold>>,
}

fn as_laid_out(file: File, mode: Mode) -> File {
    if mode == Mode::Empty { File { content: Content::empty(), ..file } } else { file }
}

pub enum Step {
    /// Of a directory, if the path ends in `/`.
    Delete(String),
    Write(String, File),
    /// It lasts for one datum.
    Pipe(String),
}

impl Layout {
    pub fn of(context: &Context, entries: &[Entry]) -> Self {
        let on_disk =
            entries.iter().filter(|entry| context.inputs.leaf(entry).mode != Mode::Bucket);
        let inputs = on_disk.map(|entry| {
            let leaf = context.inputs.leaf(entry);
            Placed {
                path: format!("{DATA_FOLDER}/{}{}", leaf.name, entry.path),
                item: entry.item,
                mode: leaf.mode,
            }
        });
        let code = Item::of_tree(context.version.code).map(|item| Placed {
            path: format!("{CODE_FOLDER}/"),
            item,
            mode: Mode::Whole,
        });
        let mut all = inputs.chain(code).sorted_by(|a, b| a.path.cmp(&b.path)).collect_vec();
        all.dedup_by(|next, kept| {
            next.path == kept.path
                || (kept.path.ends_with('/') && next.path.starts_with(&kept.path))
        });
        Self { items: all, _hold: Some(context.laid_out.clone()) }
    }

    pub fn size(&self) -> u64 {
        self.items
            .iter()
            .filter(|placed| placed.mode == Mode::Whole)
            .map(|placed| placed.item.size())
            .sum()
    }

    /// The file at a path of the layout: as it is stored, and as it is laid out.
    pub fn file(&self, source: &dyn Source, path: &str) -> Result<Option<[File; 2]>> {
        let Some(placed) =
            self.items[..self.items.partition_point(|placed| placed.path.as_str() <= path)].last()
        else {
            return Ok(None);
        };
        let file = match (placed.item, path.strip_prefix(&placed.path)) {
            (Item::File(file), Some("")) => Some(file),
            (Item::Directory(tree), Some(below)) => tree::file(source, tree, below)?,
            _ => None,
        };
        Ok(file.map(|file| [file, as_laid_out(file, placed.mode)]))
    }

    fn on_disk(&self) -> impl Iterator<Item = &Placed> {
        self.items.iter().filter(|placed| placed.mode != Mode::Lazy)
    }

    /// All deletes come before all writes, because a path may change from file to directory.
    pub fn steps_to<E: From<tusk_pfs::Error>>(
        &self,
        next: &Self,
        source: &dyn Source,
        mut take: impl FnMut(Step) -> Result<(), E>,
    ) -> Result<(), E> {
        let pairs = || {
            self.on_disk().merge_join_by(next.on_disk(), |old, new| {
                (&old.path, old.mode).cmp(&(&new.path, new.mode))
            })
        };
        for pair in pairs() {
            match pair {
                EitherOrBoth::Left(old) => take(Step::Delete(old.path.clone()))?,
                EitherOrBoth::Both(old, new) => {
                    let mut deleted = None::<String>;
                    for change in tree::diff(source, &old.path, old.item.tree(), new.item.tree())
                        .filter_ok(|change| change.new.is_none())
                    {
                        let Change { path, .. } = change?;
                        if !deleted
                            .as_ref()
                            .is_some_and(|above| above.ends_with('/') && path.starts_with(above))
                        {
                            take(Step::Delete(deleted.insert(path).clone()))?;
                        }
                    }
                }
                EitherOrBoth::Right(_) => {}
            }
        }
        for pair in pairs() {
            let (old, Some(new)) = pair.left_and_right() else { continue };
            if let Some(file) = new.item.file().filter(|_| old != Some(new)) {
                take(Step::Write(new.path.clone(), as_laid_out(file, new.mode)))?;
            }
            for change in tree::diff(
                source,
                &new.path,
                old.map(|old| old.item.tree()).unwrap_or_default(),
                new.item.tree(),
            ) {
                if let Change { path, new: Some(Item::File(file)), .. } = change? {
                    take(Step::Write(path, as_laid_out(file, new.mode)))?;
                }
            }
        }
        let lazy = next.items.iter().filter(|placed| placed.mode == Mode::Lazy);
        lazy.flat_map(|placed| tree::files(source, &placed.path, placed.item))
            .try_for_each(|file| take(Step::Pipe(file?.0)))
    }
}
