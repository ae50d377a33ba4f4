//! How stored structures lead to each other, which is what a collection follows.

use serde::{Deserialize, Serialize};
use tusk_format::Content;

use crate::{
    Branch, Commit, FileSet, Hooks, Result,
    changes::Operation,
    journal::parse,
    map::Map,
    tree::{File, Item, Tree},
};

/// A stored structure, and how far to follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Root {
    Content(Content),
    Map(Map, Values),
    /// Content whose bytes are one value.
    Value(Content, Values),
}

/// What a value leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Values {
    Nothing,
    /// It is an item of a directory.
    Files,
    /// The same, but only subdirectories count, and no file's bytes.
    Names,
    /// It is a change in a file set.
    Operations,
    /// [`Hooks::roots_of_value`] knows. The number is below 4.
    Hooked(u8),
}

impl Root {
    pub fn files(tree: Tree) -> Self {
        Self::Map(tree, Values::Files)
    }

    /// Enough of a tree to list it and to compare it with another.
    pub fn names(tree: Tree) -> Self {
        Self::Map(tree, Values::Names)
    }

    pub(crate) fn of_row(hooks: &Hooks, key: &str, json: &[u8]) -> Result<Vec<Self>> {
        Ok(match key.split('/').next().unwrap_or_default() {
            "commit" => {
                let commit = parse::<Commit>(key, json)?;
                let time_maps = commit.file_times.into_iter().chain(commit.write_times);
                let time_roots = time_maps.map(|times| Self::Map(times, Values::Nothing));
                commit.tree.map(Self::files).into_iter().chain(time_roots).collect()
            }
            "branch" => vec![Self::files(parse::<Branch>(key, json)?.published)],
            "edit" => Vec::from_iter(
                parse::<Option<File>>(key, json)?.map(|file| Self::Content(file.content)),
            ),
            "part" => vec![Self::Content(parse(key, json)?)],
            "fileset" => parse::<FileSet>(key, json)?.roots().collect(),
            _ => (hooks.roots_of_row)(key, json)?,
        })
    }
}

impl Values {
    /// One node can be met as part of several kinds of map, and is followed once for each.
    pub(crate) fn bit(self) -> u8 {
        match self {
            Self::Nothing => 1,
            Self::Files => 2,
            Self::Names => 4,
            Self::Operations => 8,
            Self::Hooked(number) => 16 << number,
        }
    }

    pub(crate) fn roots(self, hooks: &Hooks, value: &[u8]) -> Result<Vec<Root>> {
        Ok(match self {
            Self::Nothing => Vec::new(),
            Self::Operations => match tusk_format::decode(value)? {
                Operation::Write { file, .. } => vec![Root::Content(file.content)],
                Operation::CopyDirectory { tree, .. } => vec![Root::files(tree)],
                Operation::Delete | Operation::DeleteDirectory => Vec::new(),
            },
            Self::Hooked(number) => (hooks.roots_of_value)(number, value)?,
            Self::Files | Self::Names => match tusk_format::decode(value)? {
                Item::Directory(tree) => vec![Root::Map(tree, self)],
                Item::File(file) => {
                    Vec::from_iter((self == Self::Files).then_some(Root::Content(file.content)))
                }
            },
        })
    }
}
