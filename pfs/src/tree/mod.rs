//! Directory trees. A directory is a map from names to items, weighted by size.
//!
//! A subdirectory's key ends in `/`, so a walk visits full paths in byte order. A directory exists
//! only while a file is below it.

mod diff;
mod edit;
mod walk;

use serde::{Deserialize, Serialize};
use tusk_format::{Content, Hash};

pub use self::{
    diff::{Change, compare, diff},
    edit::TreeEditor,
    walk::{Walk, files, walk},
};
use crate::{
    Result,
    blobs::Source,
    map::{self, Map},
    path,
};

/// The root of a directory. Its weight is the size of all files below it.
pub type Tree = Map;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub content: Content,
    pub executable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Item {
    File(File),
    Directory(Tree),
}

impl Item {
    pub fn size(&self) -> u64 {
        match self {
            Self::File(file) => file.content.size,
            Self::Directory(tree) => tree.weight,
        }
    }

    pub fn hash(&self) -> Hash {
        match self {
            Self::File(file) => file.content.hash,
            Self::Directory(tree) => tree.hash,
        }
    }

    pub fn file(self) -> Option<File> {
        match self {
            Self::File(file) => Some(file),
            Self::Directory(_) => None,
        }
    }

    /// What is below the item, which for a file is nothing.
    pub fn tree(self) -> Tree {
        match self {
            Self::File(_) => Tree::default(),
            Self::Directory(tree) => tree,
        }
    }

    pub fn of_tree(tree: Tree) -> Option<Self> {
        (!tree.is_empty()).then_some(Self::Directory(tree))
    }
}

fn child(source: &dyn Source, directory: Tree, key: &str) -> Result<Option<Item>> {
    map::get(source, directory, key.as_bytes())?.map(|row| row.decode()).transpose()
}

/// The directory at `path`, which is empty if there is none.
pub fn directory(source: &dyn Source, root: Tree, path: &str) -> Result<Tree> {
    path::names(path).try_fold(root, |tree, name| {
        Ok(child(source, tree, &format!("{name}/"))?.map(Item::tree).unwrap_or_default())
    })
}

/// The file at a clean path.
pub fn file(source: &dyn Source, root: Tree, path: &str) -> Result<Option<File>> {
    let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
    Ok(child(source, directory(source, root, parent)?, name)?.and_then(Item::file))
}

/// The file or directory at `path`, with the path in its stored form.
pub fn find(source: &dyn Source, root: Tree, path: &str) -> Result<Option<(String, Item)>> {
    let path = path::clean(path);
    Ok(match file(source, root, &path)? {
        Some(file) => Some((path, Item::File(file))),
        None => Item::of_tree(directory(source, root, &path)?).map(|item| (path + "/", item)),
    })
}
