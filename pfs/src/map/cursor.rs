use std::sync::Arc;

use tusk_format::node::{Map, Node};

use super::Row;
use crate::{Result, blobs::Source};

/// A position in a map. It rests on a row or on a whole subtree, which is loaded only on `descend`.
pub struct Cursor<'a> {
    pub source: &'a dyn Source,
    /// From the root down, each with the index of its next entry. The last one has a next entry.
    path: Vec<(Arc<Node>, usize)>,
}

impl<'a> Cursor<'a> {
    pub fn new(source: &'a dyn Source, map: Map) -> Result<Self> {
        let path = if map.is_empty() { Vec::new() } else { vec![(source.node(&map.hash)?, 0)] };
        Ok(Self { source, path })
    }

    /// Rests before the first key that is not below `start`.
    pub fn at(source: &'a dyn Source, map: Map, start: &[u8]) -> Result<Self> {
        let mut cursor = Self::new(source, map)?;
        while let Some((node, index)) = cursor.path.last_mut().filter(|_| !start.is_empty()) {
            *index = node.position(start);
            if *index == node.entry_count() {
                cursor.path.clear();
            } else if node.level() == 0 {
                break;
            } else {
                cursor.descend()?;
            }
        }
        Ok(cursor)
    }

    /// The node and index of the current entry.
    pub fn peek(&self) -> Option<(&Node, usize)> {
        self.path.last().map(|(node, index)| (&**node, *index))
    }

    /// Whether nothing follows the current entry.
    pub fn is_last(&self) -> bool {
        matches!(&self.path[..], [(node, index)] if index + 1 == node.entry_count())
    }

    pub fn skip(&mut self) {
        if let Some((node, index)) = self.path.last_mut() {
            *index += 1;
            if *index == node.entry_count() {
                self.path.pop();
            }
        }
    }

    /// Moves from a subtree to its first entry.
    pub fn descend(&mut self) -> Result<()> {
        if let Some((node, index)) = self.peek() {
            let child = self.source.node(&node.child(index)?.hash)?;
            self.skip();
            self.path.push((child, 0));
        }
        Ok(())
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        while let Some((node, index)) = self.peek() {
            if node.level() == 0 {
                let row = Row::load(self.source, node, index)?;
                self.skip();
                return Ok(Some(row));
            }
            self.descend()?;
        }
        Ok(None)
    }
}
