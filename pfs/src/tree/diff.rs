use itertools::Itertools;

use super::{Item, Tree};
use crate::{
    Result,
    blobs::Source,
    map::{self, Change as RowChange},
};

/// A path that differs between two trees. Both sides are files, or both are directories.
#[derive(Debug)]
pub struct Change {
    pub path: String,
    pub old: Option<Item>,
    pub new: Option<Item>,
}

impl Change {
    pub fn of_directory(path: &str, old: Tree, new: Tree) -> Self {
        Self { path: path.into(), old: Item::of_tree(old), new: Item::of_tree(new) }
    }

    pub fn is_directory(&self) -> bool {
        self.path.ends_with('/')
    }
}

type Rows<'a> = Box<dyn Iterator<Item = Result<RowChange>> + 'a>;

pub struct Diff<'a> {
    source: &'a dyn Source,
    roots: [Tree; 2],
    /// The open directories, each with its path.
    stack: Vec<(String, Rows<'a>)>,
    enters: Box<dyn Fn(&str) -> bool + 'a>,
    after: &'a str,
}

/// Every file and directory below `path` that differs, in path order. `old` and `new` are the
/// directories at `path`, which ends in `/` unless it is empty.
pub fn diff<'a>(source: &'a dyn Source, path: &str, old: Tree, new: Tree) -> Diff<'a> {
    let rows = Box::new(map::diff(source, old, new, b""));
    Diff {
        source,
        roots: [old, new],
        stack: vec![(path.into(), rows)],
        enters: Box::new(|_| true),
        after: "",
    }
}

/// The differences between two items, each given with its path, and all below them. Items at
/// different paths are never paired. `shallow` keeps to the items and their children.
pub fn compare(
    source: &dyn Source,
    old: Option<(String, Item)>,
    new: Option<(String, Item)>,
    shallow: bool,
) -> impl Iterator<Item = Result<Change>> {
    let tops = match (old, new) {
        (Some((path, old)), Some((same, new))) if path == same => {
            vec![Change { path, old: Some(old), new: Some(new) }]
        }
        (old, new) => {
            let added = new.map(|(path, item)| Change { path, old: None, new: Some(item) });
            let removed = old.map(|(path, item)| Change { path, old: Some(item), new: None });
            added.into_iter().chain(removed).sorted_by(|a, b| a.path.cmp(&b.path)).collect()
        }
    };
    tops.into_iter().filter(|top| top.old != top.new).flat_map(move |top| {
        let [old, new] = [top.old, top.new].map(|item| item.map(Item::tree).unwrap_or_default());
        let below = diff(source, &top.path, old, new).entering(move |_| !shallow);
        [Ok(top)].into_iter().chain(below)
    })
}

impl<'a> Diff<'a> {
    /// Keeps to the top-level names that start with `prefix`.
    pub fn named(mut self, prefix: &str) -> Self {
        let [old, new] = self.roots;
        self.stack[0].1 = Box::new(map::diff(self.source, old, new, prefix.as_bytes()));
        self
    }

    /// Begins beyond a path, at the cost of finding it.
    pub fn after(mut self, path: &'a str) -> Self {
        self.after = path;
        self.stack[0].1 = self.rows(&self.stack[0].0, self.roots);
        self
    }

    fn rows(&self, directory: &str, [old, new]: [Tree; 2]) -> Rows<'a> {
        let start =
            self.after.strip_prefix(directory).and_then(|rest| rest.split_inclusive('/').next());
        Box::new(map::diff(self.source, old, new, b"").from(start.unwrap_or_default().as_bytes()))
    }

    /// Looks inside only the directories whose path passes the test.
    pub fn entering(mut self, test: impl Fn(&str) -> bool + 'a) -> Self {
        self.enters = Box::new(test);
        self
    }

    fn step(&mut self) -> Result<Option<Change>> {
        while let Some((directory, rows)) = self.stack.last_mut() {
            let Some(row) = rows.next().transpose().map_err(|error| error.in_file(directory))?
            else {
                self.stack.pop();
                continue;
            };
            let path = [directory.as_str(), &String::from_utf8_lossy(row.key())].concat();
            let [old, new] = [row.old, row.new].map(|row| row.map(|row| row.decode()).transpose());
            let change = Change { path, old: old?, new: new? };
            if change.is_directory() && (self.enters)(&change.path) {
                let trees =
                    [change.old, change.new].map(|item| item.map(Item::tree).unwrap_or_default());
                self.stack.push((change.path.clone(), self.rows(&change.path, trees)));
            }
            if *change.path > *self.after {
                return Ok(Some(change));
            }
        }
        Ok(None)
    }
}

impl Iterator for Diff<'_> {
    type Item = Result<Change>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().transpose()
    }
}
