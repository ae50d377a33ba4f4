use std::ops::Bound;

use itertools::Itertools;

use super::{File, Item, Tree};
use crate::{
    Result,
    blobs::Source,
    journal::Order,
    map::{self, Row},
};

struct Level<'a> {
    path: String,
    tree: Tree,
    /// Opened by the first step, once the start and the order are known.
    rows: Option<Box<dyn Iterator<Item = Result<Row>> + 'a>>,
}

pub struct Walk<'a> {
    source: &'a dyn Source,
    stack: Vec<Level<'a>>,
    start: Bound<String>,
    order: Order,
    enters: Box<dyn Fn(&str) -> bool + 'a>,
}

/// Every file and directory below the directory `tree`, which is at `path`, in path order.
pub fn walk<'a>(source: &'a dyn Source, path: &str, tree: Tree) -> Walk<'a> {
    let top = Level { path: path.into(), tree, rows: None };
    Walk {
        source,
        stack: vec![top],
        start: Bound::Unbounded,
        order: Order::Ascending,
        enters: Box::new(|_| true),
    }
}

/// The item itself if it is a file, and otherwise every file below it.
pub fn files<'a>(
    source: &'a dyn Source,
    path: &str,
    item: Item,
) -> impl Iterator<Item = Result<(String, File)>> + use<'a> {
    let below =
        walk(source, path, item.tree()).filter_map_ok(|(path, item)| Some((path, item.file()?)));
    item.file().map(|file| Ok((path.to_owned(), file))).into_iter().chain(below)
}

impl<'a> Walk<'a> {
    /// Begins at a path, at the cost of finding it.
    pub fn from(mut self, start: Bound<&str>) -> Self {
        self.start = start.map(String::from);
        self
    }

    pub fn in_order(mut self, order: Order) -> Self {
        self.order = order;
        self
    }

    /// Looks inside only the directories whose path passes the test.
    pub fn entering(mut self, test: impl Fn(&str) -> bool + 'a) -> Self {
        self.enters = Box::new(test);
        self
    }

    /// Whether the path is not before the start.
    pub fn includes(&self, path: &str) -> bool {
        match &self.start {
            Bound::Unbounded => true,
            Bound::Included(start) if path == start => true,
            Bound::Included(start) | Bound::Excluded(start) => {
                if self.order == Order::Ascending {
                    path > start.as_str()
                } else {
                    path < start.as_str()
                }
            }
        }
    }

    fn open(&self, Level { path, tree, .. }: &Level) -> Box<dyn Iterator<Item = Result<Row>> + 'a> {
        let (Bound::Included(start) | Bound::Excluded(start)) = &self.start else {
            return map::scan_in(self.source, *tree, None, self.order);
        };
        match start.strip_prefix(path) {
            Some(rest) => map::scan_in(
                self.source,
                *tree,
                Some(rest.split_inclusive('/').next().unwrap_or_default().as_bytes()),
                self.order,
            ),
            None if self.includes(path) => map::scan_in(self.source, *tree, None, self.order),
            None => Box::new(std::iter::empty()),
        }
    }

    fn step(&mut self) -> Result<Option<(String, Item)>> {
        while let Some(mut level) = self.stack.pop() {
            let mut rows = level.rows.take().unwrap_or_else(|| self.open(&level));
            let Some(row) = rows.next().transpose().map_err(|error| error.in_file(&level.path))?
            else {
                // Backwards, a directory comes after what is in it.
                if self.order == Order::Descending
                    && !self.stack.is_empty()
                    && self.includes(&level.path)
                {
                    return Ok(Some((level.path, Item::Directory(level.tree))));
                }
                continue;
            };
            let (path, item): (_, Item) =
                ([level.path.as_str(), &String::from_utf8_lossy(&row.key)].concat(), row.decode()?);
            self.stack.push(Level { rows: Some(rows), ..level });
            let is_entered = path.ends_with('/') && (self.enters)(&path);
            if is_entered {
                self.stack.push(Level { path: path.clone(), tree: item.tree(), rows: None });
            }
            if self.includes(&path) && !(is_entered && self.order == Order::Descending) {
                return Ok(Some((path, item)));
            }
        }
        Ok(None)
    }
}

impl Iterator for Walk<'_> {
    type Item = Result<(String, Item)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().transpose()
    }
}
