//! Builds a new map from an old one and changes in key order.
//!
//! The result must be the tree that building from nothing would give. So an old subtree is reused
//! only where that build would also start a node at its level and at each level below.

use serde::Serialize;
use tusk_format::node::{Built, Entry, MAX_INLINE_VALUE, Map, NodeBuilder};

use super::{Row, cursor::Cursor};
use crate::{Error, Result, blobs::Writer, content};

pub struct Editor<'a> {
    old: Cursor<'a>,
    base: Map,
    levels: Levels<'a>,
    last_key: Option<Vec<u8>>,
}

/// The open node of each level, leaves first.
struct Levels<'a> {
    writer: &'a Writer,
    open: Vec<NodeBuilder>,
    /// The subtree that was added last, which becomes the root if nothing else is open.
    last_child: Map,
}

impl<'a> Editor<'a> {
    pub fn new(writer: &'a Writer, base: Map) -> Result<Self> {
        let levels = Levels { writer, open: vec![NodeBuilder::new(0)], last_child: Map::default() };
        Ok(Self { old: Cursor::new(writer, base)?, base, levels, last_key: None })
    }

    /// Removes a key and returns its row. Each key must be greater than the one before.
    pub fn take(&mut self, key: &[u8]) -> Result<Option<Row>> {
        if self.last_key.as_deref().is_some_and(|last| last >= key) {
            let key = String::from_utf8_lossy(key);
            return Err(Error::Invalid(format!("{key} comes out of order")));
        }
        key.clone_into(self.last_key.get_or_insert_default());
        self.copy_until(Some(key))?;
        match self.old.peek() {
            Some((node, index)) if node.entry(index).key == key => self.old.next_row(),
            _ => Ok(None),
        }
    }

    /// Gives a value to the key that was taken last.
    pub fn fill_bytes(&mut self, value: &[u8], weight: u64) -> Result<()> {
        let key = self.last_key.as_deref().expect("a key is taken before it is filled");
        let spilled = value.len() > MAX_INLINE_VALUE;
        let pointer;
        let value = if spilled {
            pointer = tusk_format::encode(&content::write_all(
                self.levels.writer,
                value.to_vec().into(),
            )?);
            &pointer
        } else {
            value
        };
        self.levels.push_row(Entry { key, weight, spilled, value });
        Ok(())
    }

    pub fn fill(&mut self, value: &(impl Serialize + ?Sized), weight: u64) -> Result<()> {
        self.fill_bytes(&tusk_format::encode(value), weight)
    }

    /// Sets a key to bytes, or removes it.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.take(key)?;
        value.map_or(Ok(()), |value| self.fill_bytes(value, 0))
    }

    /// Carries over the old rows below `limit`, or all that are left.
    fn copy_until(&mut self, limit: Option<&[u8]>) -> Result<()> {
        while let Some((node, index)) = self.old.peek() {
            let (entry, level) = (node.entry(index), node.level());
            let is_below = limit.is_none_or(|limit| entry.key < limit);
            // The last subtree ends because the map does, so a greater key may belong inside it.
            let is_closed = limit.is_none() || !self.old.is_last();
            if level == 0 {
                if !is_below {
                    break;
                }
                self.levels.push_row(entry);
                self.old.skip();
            } else if is_below && is_closed && self.levels.are_empty_below(level) {
                self.levels.push_child(level, entry.key, node.child(index)?);
                self.old.skip();
            } else {
                self.old.descend()?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Map> {
        if self.last_key.is_none() {
            return Ok(self.base);
        }
        self.copy_until(None)?;
        self.levels.finish()
    }
}

impl Levels<'_> {
    fn are_empty_below(&self, level: usize) -> bool {
        self.open.iter().take(level).all(|node| node.entry_count() == 0)
    }

    fn push_row(&mut self, entry: Entry) {
        if self.open[0].push(entry, 1) {
            self.close(0);
        }
    }

    fn push_child(&mut self, level: usize, last_key: &[u8], child: Map) {
        while self.open.len() <= level {
            self.open.push(NodeBuilder::new(self.open.len()));
        }
        self.last_child = child;
        if self.open[level].push_child(last_key, child) {
            self.close(level);
        }
    }

    fn close(&mut self, level: usize) {
        let Built { bytes, map, last_key } = self.open[level].take();
        self.writer.add_node(map.hash, bytes);
        self.push_child(level + 1, &last_key, map);
    }

    fn finish(mut self) -> Result<Map> {
        while let Some(lowest) = self.open.iter().position(|node| node.entry_count() > 0) {
            if lowest > 0 && self.open.iter().map(NodeBuilder::entry_count).sum::<usize>() == 1 {
                return self.unwrap_root(lowest - 1);
            }
            self.close(lowest);
        }
        Ok(Map::default())
    }

    /// A root never has just one child, though a reused subtree may.
    fn unwrap_root(&self, level: usize) -> Result<Map> {
        let mut root = self.last_child;
        for _ in 0..level {
            let node = <dyn crate::blobs::Source>::node(self.writer, &root.hash)?;
            if node.entry_count() > 1 {
                break;
            }
            root = node.child(0)?;
        }
        Ok(root)
    }
}
