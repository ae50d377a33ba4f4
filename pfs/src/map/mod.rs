//! The ordered map: a B-tree whose node boundaries come from its keys' hashes.
//!
//! Equal contents have equal roots, however they were reached. So two maps share every subtree in
//! which they agree, and an edit or a diff costs as much as the change.

mod cursor;
mod diff;
mod edit;

use bytes::Bytes;
use serde::de::DeserializeOwned;
pub use tusk_format::node::Map;
use tusk_format::node::{Entry, Node};

use self::cursor::Cursor;
pub use self::{
    diff::{Change, diff},
    edit::Editor,
};
use crate::{
    Result,
    blobs::{Source, Writer},
    content,
    journal::Order,
    sorter::Sorter,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub key: Bytes,
    pub value: Bytes,
    /// The map's root carries the sum of these.
    pub weight: u64,
}

impl Row {
    fn load(source: &dyn Source, node: &Node, index: usize) -> Result<Self> {
        let Entry { key, weight, spilled, value } = node.entry(index);
        let value = if spilled {
            content::read_all(source, tusk_format::decode(value)?)?
        } else {
            node.share(value)
        };
        Ok(Self { key: node.share(key), value, weight })
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(tusk_format::decode(&self.value)?)
    }
}

pub fn get(source: &dyn Source, mut map: Map, key: &[u8]) -> Result<Option<Row>> {
    while !map.is_empty() {
        let node = source.node(&map.hash)?;
        let index = node.position(key);
        if index == node.entry_count() {
            break;
        }
        if node.level() == 0 {
            return (node.entry(index).key == key)
                .then(|| Row::load(source, &node, index))
                .transpose();
        }
        map = node.child(index)?;
    }
    Ok(None)
}

/// The rows from `start` on, in key order.
pub fn scan_from<'a>(
    source: &'a dyn Source,
    map: Map,
    start: &[u8],
) -> impl Iterator<Item = Result<Row>> + use<'a> {
    let mut cursor = Some(Cursor::at(source, map, start));
    std::iter::from_fn(move || {
        let step = cursor.take()?.and_then(|mut open| {
            let row = open.next_row()?;
            cursor = Some(Ok(open));
            Ok(row)
        });
        step.transpose()
    })
}

/// The rows from `start` on, or all, in either order.
pub fn scan_in<'a>(
    source: &'a dyn Source,
    map: Map,
    start: Option<&[u8]>,
    order: Order,
) -> Box<dyn Iterator<Item = Result<Row>> + 'a> {
    if order == Order::Ascending {
        return Box::new(scan_from(source, map, start.unwrap_or_default()));
    }
    // Each node with the number of its entries that are still to come.
    let (start, mut path, mut below) =
        (start.map(<[u8]>::to_vec), Vec::new(), Some(map).filter(|map| !map.is_empty()));
    let mut step = move || loop {
        if let Some(map) = below.take() {
            let node = source.node(&map.hash)?;
            let at = start.as_ref().map_or(node.entry_count(), |start| node.position(start));
            let is_wanted = at < node.entry_count()
                && (node.level() > 0 || Some(node.entry(at).key) == start.as_deref());
            path.push((node, at + usize::from(is_wanted)));
        }
        let Some((node, left)) = path.pop() else { return Ok(None) };
        let Some(index) = left.checked_sub(1) else { continue };
        path.push((node.clone(), index));
        if node.level() == 0 {
            return Row::load(source, &node, index).map(Some);
        }
        below = Some(node.child(index)?);
    };
    Box::new(std::iter::from_fn(move || step().transpose()))
}

/// The rows whose keys start with `prefix`, in key order.
pub fn scan<'a>(
    source: &'a dyn Source,
    map: Map,
    prefix: &[u8],
) -> impl Iterator<Item = Result<Row>> + use<'a> {
    let wanted = prefix.to_vec();
    scan_from(source, map, prefix)
        .take_while(move |row| row.as_ref().map_or(true, |row| row.key.starts_with(&wanted)))
}

/// How many keys start with `prefix`, at the cost of two lookups.
pub fn count(source: &dyn Source, map: Map, prefix: &[u8]) -> Result<u64> {
    let through = count_while(source, map, |key| key < prefix || key.starts_with(prefix))?;
    Ok(through - count_while(source, map, |key| key < prefix)?)
}

/// Counts the leading keys for which `holds` is true.
fn count_while(source: &dyn Source, mut map: Map, holds: impl Fn(&[u8]) -> bool) -> Result<u64> {
    let mut count = 0;
    while !map.is_empty() {
        let node = source.node(&map.hash)?;
        let leading = (0..node.entry_count()).take_while(|&at| holds(node.entry(at).key)).count();
        if node.level() == 0 {
            return Ok(count + leading as u64);
        }
        for index in 0..leading {
            count += node.child(index)?.count;
        }
        map = if leading < node.entry_count() { node.child(leading)? } else { Map::default() };
    }
    Ok(count)
}

/// Applies unordered edits. The last value pushed for a key counts, and `()` removes the key.
pub fn apply(writer: &Writer, map: Map, edits: Sorter) -> Result<Map> {
    let mut editor = Editor::new(writer, map)?;
    for edit in edits.finish()?.latest() {
        let (key, value) = edit?;
        editor.set(&key, Some(&value[..]).filter(|value| !value.is_empty()))?;
    }
    editor.finish()
}
