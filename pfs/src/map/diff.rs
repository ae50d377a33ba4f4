use std::cmp::Ordering;

use bytes::Bytes;

use super::{Map, Row, cursor::Cursor};
use crate::{Result, blobs::Source};

/// A key whose row differs between two maps. At least one side is present.
#[derive(Debug, PartialEq)]
pub struct Change {
    pub old: Option<Row>,
    pub new: Option<Row>,
}

impl Change {
    pub fn key(&self) -> &Bytes {
        &self.new.as_ref().or(self.old.as_ref()).expect("a change has a side").key
    }
}

pub struct Diff<'a> {
    source: &'a dyn Source,
    /// Taken by the first step.
    maps: Option<[Map; 2]>,
    cursors: Option<[Cursor<'a>; 2]>,
    prefix: Vec<u8>,
    start: Vec<u8>,
}

/// The changes among keys that start with `prefix`, in key order. Shared subtrees are not read.
pub fn diff<'a>(source: &'a dyn Source, old: Map, new: Map, prefix: &[u8]) -> Diff<'a> {
    Diff {
        source,
        maps: (old != new).then_some([old, new]),
        cursors: None,
        prefix: prefix.into(),
        start: prefix.into(),
    }
}

impl Diff<'_> {
    /// Begins at a key, at the cost of finding it.
    pub fn from(self, start: &[u8]) -> Self {
        Self { start: start.into(), ..self }
    }

    fn step(&mut self) -> Result<Option<Change>> {
        if let Some(maps) = self.maps.take() {
            let [old, new] = maps.map(|map| Cursor::at(self.source, map, &self.start));
            self.cursors = Some([old?, new?]);
        }
        let Some([old, new]) = &mut self.cursors else { return Ok(None) };
        loop {
            let sides = [old.peek(), new.peek()];
            let [old_level, new_level] = sides.map(|side| side.map_or(0, |(node, _)| node.level()));
            let [old_entry, new_entry] =
                sides.map(|side| side.map(|(node, index)| node.entry(index)));
            if old_level == new_level && old_entry == new_entry {
                if !old_entry.is_some_and(|entry| entry.key.starts_with(&self.prefix)) {
                    return Ok(None);
                }
                old.skip();
                new.skip();
            } else if old_level > 0 || new_level > 0 {
                if old_level >= new_level {
                    old.descend()?;
                }
                if new_level >= old_level {
                    new.descend()?;
                }
            } else {
                let order = match (old_entry, new_entry) {
                    (Some(old), Some(new)) => old.key.cmp(new.key),
                    (Some(_), None) => Ordering::Less,
                    (None, _) => Ordering::Greater,
                };
                let change = Change {
                    old: if order.is_le() { old.next_row()? } else { None },
                    new: if order.is_ge() { new.next_row()? } else { None },
                };
                return Ok(change.key().starts_with(&self.prefix).then_some(change));
            }
        }
    }
}

impl Iterator for Diff<'_> {
    type Item = Result<Change>;

    fn next(&mut self) -> Option<Self::Item> {
        let step = self.step();
        if !matches!(step, Ok(Some(_))) {
            self.cursors = None;
        }
        step.transpose()
    }
}
