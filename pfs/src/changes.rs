//! Changes to files, collected before the commit that they will land on is known.
//!
//! Content is stored as it arrives, and only the operations are kept, in a sorter. They fall into
//! layers: a run of operations on files, which can be applied in path order, or one on a directory.

use bytes::Bytes;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Pfs, Result, Root, Snapshot,
    blobs::Writer,
    content,
    ingest::Ingest,
    path,
    sorter::{Sorted, Sorter},
    tree::{self, File, Item, Tree, TreeEditor},
};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Operation {
    Write { file: File, append: bool },
    Delete,
    DeleteDirectory,
    CopyDirectory { tree: Tree, append: bool },
}

enum Label {
    /// Its content is what was pushed before it.
    Upload {
        executable: bool,
        append: bool,
    },
    Other(Operation),
}

pub struct Changes<'a> {
    pub(crate) writer: &'a Writer,
    ingest: Ingest<'a, (String, Label)>,
    /// The file that is taking data.
    open: Option<(String, Label)>,
    operations: Sorter,
    layer: u32,
}

/// Changes that are complete, and can be applied to any tree.
pub struct Staged {
    operations: Sorted,
    pub(crate) touches_directories: bool,
}

impl<'a> Changes<'a> {
    pub fn new(pfs: &Pfs, writer: &'a Writer) -> Self {
        Self { writer, ingest: Ingest::new(writer), open: None, operations: pfs.sorter(), layer: 0 }
    }

    /// Makes the data of all further files be hashed but not stored. The changes can then be
    /// planned against, but must never be committed.
    pub fn discard_content(&mut self) {
        self.ingest.discards_chunks = true;
    }

    /// Starts a file, which takes the `data` that follows.
    pub fn write(&mut self, path: &str, executable: bool, append: bool) -> Result<()> {
        let path = path::checked_file(path)?;
        if append && !executable && self.open.as_ref().is_some_and(|(open, _)| *open == path) {
            return Ok(());
        }
        self.close_file()?;
        self.open = Some((path, Label::Upload { executable, append }));
        Ok(())
    }

    pub fn data(&mut self, data: Bytes) -> Result<()> {
        if self.open.is_none() {
            return Err(Error::Invalid("file data came with no path".into()));
        }
        self.ingest.push(data);
        self.drain_if_full()
    }

    /// Deletes a file or, if the path ends in `/`, everything below a directory.
    pub fn delete(&mut self, path: &str) -> Result<()> {
        if path.ends_with('/') {
            self.add(path::checked(path)? + "/", Operation::DeleteDirectory)
        } else {
            self.add(path::checked_file(path)?, Operation::Delete)
        }
    }

    /// Puts a commit's file at `path`, or the files of one of its directories below it.
    pub fn copy_from(
        &mut self,
        snapshot: &Snapshot,
        source: &str,
        path: &str,
        append: bool,
    ) -> Result<()> {
        self.writer.hold.keep(Root::files(snapshot.tree));
        self.copy(path, snapshot.item(source)?.1, append)
    }

    /// The same for an item that the writer holds already.
    pub fn copy(&mut self, path: &str, item: Item, append: bool) -> Result<()> {
        match item {
            Item::File(file) => {
                self.add(path::checked_file(path)?, Operation::Write { file, append })
            }
            Item::Directory(tree) => {
                self.add(path::checked(path)? + "/", Operation::CopyDirectory { tree, append })
            }
        }
    }

    pub(crate) fn add(&mut self, path: String, operation: Operation) -> Result<()> {
        self.close_file()?;
        self.ingest.end((path, Label::Other(operation)));
        self.drain_if_full()
    }

    fn close_file(&mut self) -> Result<()> {
        self.open.take().into_iter().for_each(|file| self.ingest.end(file));
        self.drain_if_full()
    }

    fn drain_if_full(&mut self) -> Result<()> {
        if self.ingest.is_full() { self.drain() } else { Ok(()) }
    }

    fn drain(&mut self) -> Result<()> {
        for ((path, label), content) in self.ingest.drain()? {
            let operation = match label {
                Label::Upload { executable, append } => {
                    Operation::Write { file: File { content, executable }, append }
                }
                Label::Other(operation) => operation,
            };
            let own_layer = u32::from(path.ends_with('/'));
            let key = [&(self.layer + own_layer).to_be_bytes(), path.as_bytes()].concat();
            self.operations.push(&key, &operation)?;
            self.layer += 2 * own_layer;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Staged> {
        self.close_file()?;
        self.drain()?;
        Ok(Staged { operations: self.operations.finish()?, touches_directories: self.layer > 0 })
    }
}

impl Operation {
    /// What becomes of a file.
    pub(crate) fn on_file(self, writer: &Writer, old: Option<File>) -> Result<Option<File>> {
        Ok(match (self, old) {
            (Self::Write { file, append: true }, Some(old)) => Some(File {
                content: content::concat(writer, old.content, file.content)?,
                executable: old.executable || file.executable,
            }),
            (Self::Write { file, .. }, _) => Some(file),
            _ => None,
        })
    }
}

impl Staged {
    pub(crate) fn count(&self) -> u64 {
        self.operations.count()
    }

    /// Each operation with its layer and path.
    pub(crate) fn operations(&self) -> impl Iterator<Item = Result<(u32, String, Operation)>> {
        self.operations.pairs().map(|pair| {
            let (key, value) = pair?;
            let (layer, path) = key.split_first_chunk().expect("a key starts with its layer");
            Ok((
                u32::from_be_bytes(*layer),
                String::from_utf8_lossy(path).into(),
                tusk_format::decode(&value)?,
            ))
        })
    }

    pub fn apply(&self, writer: &Writer, mut tree: Tree) -> Result<Tree> {
        let mut operations = self.operations().peekable();
        while let Some((layer, path, operation)) = operations.next().transpose()? {
            tree = match operation {
                Operation::DeleteDirectory => set_directory(writer, tree, &path, Tree::default())?,
                Operation::CopyDirectory { tree: from, append } => {
                    copy_directory(writer, tree, &path, from, append)?
                }
                _ => edit(writer, tree, |editor| {
                    let rest = operations.peeking_take_while(
                        |next| !matches!(next, Ok((next, ..)) if *next != layer),
                    );
                    let mut all = [Ok((layer, path, operation))].into_iter().chain(rest).peekable();
                    while let Some((_, path, first)) = all.next().transpose()? {
                        editor.update(&path, |old| {
                            let mut file = first.on_file(writer, old)?;
                            while let Some(Ok((.., next))) = all
                                .next_if(|next| matches!(next, Ok((_, next, _)) if *next == path))
                            {
                                file = next.on_file(writer, file)?;
                            }
                            Ok(file)
                        })?;
                    }
                    Ok(())
                })?,
            };
        }
        Ok(tree)
    }
}

/// Edits a tree, and refuses to make a path both a file and a directory.
pub(crate) fn edit(
    writer: &Writer,
    tree: Tree,
    change: impl FnOnce(&mut TreeEditor) -> Result<()>,
) -> Result<Tree> {
    let mut refuse = |path| Err(Error::PathCollision(path));
    let mut editor = TreeEditor::new(writer, tree)?.on_clash(&mut refuse);
    change(&mut editor)?;
    editor.finish()
}

fn set_directory(writer: &Writer, root: Tree, path: &str, new: Tree) -> Result<Tree> {
    if path == "/" { Ok(new) } else { edit(writer, root, |editor| editor.set_directory(path, new)) }
}

fn copy_directory(
    writer: &Writer,
    root: Tree,
    path: &str,
    from: Tree,
    append: bool,
) -> Result<Tree> {
    let present = tree::directory(writer, root, path)?;
    if present.is_empty() {
        return set_directory(writer, root, path, from);
    }
    let unchanged = if append { Tree::default() } else { present };
    edit(writer, root, |editor| {
        for change in tree::diff(writer, path, unchanged, from) {
            let change = change?;
            if let Some(Item::File(file)) = change.new {
                editor.update(&change.path, |old| {
                    Operation::Write { file, append }.on_file(writer, old)
                })?;
            }
        }
        Ok(())
    })
}
