//! The nodes of the ordered map.
//!
//! A node is its level, then its entries in key order. Level 0 holds the map's own entries. Above
//! it, each entry stands for a child: the child's last key, its sum of weights, and its hash and count.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Hash, Malformed};

/// With a one in 16 chance of a boundary after that, a node has about 32 entries.
const MIN_ENTRIES: usize = 16;
const BOUNDARY_CHANCE_IN_256: u8 = 16;
const MAX_NODE_BYTES: usize = 16 << 10;
/// A longer value is stored as content of its own, so that nodes stay small.
pub const MAX_INLINE_VALUE: usize = 2 << 10;

/// Names a map, or a subtree of one. The default is the empty map, for which nothing is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Map {
    pub hash: Hash,
    pub count: u64,
    pub weight: u64,
}

impl Map {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub weight: u64,
    /// Whether `value` is the encoded `Content` that holds the real value.
    pub spilled: bool,
    pub value: &'a [u8],
}

struct Slot {
    key: Range<u32>,
    value: Range<u32>,
    weight: u64,
    spilled: bool,
}

pub struct Node {
    bytes: Bytes,
    slots: Vec<Slot>,
}

impl Node {
    pub fn decode(bytes: Bytes) -> Result<Self, Malformed> {
        let mut slots = Vec::with_capacity(48);
        let mut rest = bytes.get(1..).ok_or(Malformed("a map node is empty"))?;
        let range = |part: &[u8]| {
            let start = (part.as_ptr().addr() - bytes.as_ptr().addr()) as u32;
            start..start + part.len() as u32
        };
        while !rest.is_empty() {
            let ((key, weight, spilled, value), after) = postcard::take_from_bytes(rest)?;
            slots.push(Slot { key: range(key), value: range(value), weight, spilled });
            rest = after;
        }
        if slots.is_empty() {
            return Err(Malformed("a map node has no entries"));
        }
        Ok(Self { bytes, slots })
    }

    pub fn level(&self) -> usize {
        self.bytes[0].into()
    }

    pub fn entry_count(&self) -> usize {
        self.slots.len()
    }

    /// The memory that the decoded node takes.
    pub fn footprint(&self) -> usize {
        self.bytes.len() + self.slots.capacity() * size_of::<Slot>() + 128
    }

    fn part(&self, range: &Range<u32>) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }

    pub fn entry(&self, index: usize) -> Entry<'_> {
        let Slot { key, value, weight, spilled } = &self.slots[index];
        Entry { key: self.part(key), weight: *weight, spilled: *spilled, value: self.part(value) }
    }

    /// Shares the memory of a key or value of this node.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.bytes.slice_ref(part)
    }

    /// The index of the first entry whose key is not below `key`.
    pub fn position(&self, key: &[u8]) -> usize {
        self.slots.partition_point(|slot| self.part(&slot.key) < key)
    }

    pub fn child(&self, index: usize) -> Result<Map, Malformed> {
        let entry = self.entry(index);
        let (hash, count) = entry.value.split_first_chunk().ok_or(Malformed("a link is short"))?;
        Ok(Map { hash: Hash(*hash), count: crate::decode(count)?, weight: entry.weight })
    }
}

/// Writes `&[u8]` in one piece, where serde would go byte by byte.
struct Raw<'a>(&'a [u8]);

impl Serialize for Raw<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// The node that is being filled at one level.
pub struct NodeBuilder {
    bytes: Vec<u8>,
    entries: usize,
    count: u64,
    weight: u64,
    last_key: Vec<u8>,
}

/// A finished node, and what its parent says of it.
pub struct Built {
    pub bytes: Vec<u8>,
    pub map: Map,
    pub last_key: Vec<u8>,
}

impl NodeBuilder {
    pub fn new(level: usize) -> Self {
        Self { bytes: vec![level as u8], entries: 0, count: 0, weight: 0, last_key: Vec::new() }
    }

    pub fn entry_count(&self) -> usize {
        self.entries
    }

    /// Adds an entry that stands for `count` entries of the map. Returns whether the node ends here.
    pub fn push(&mut self, entry: Entry, count: u64) -> bool {
        let fields = (Raw(entry.key), entry.weight, entry.spilled, Raw(entry.value));
        postcard::to_io(&fields, &mut self.bytes).expect("writing to a Vec cannot fail");
        self.entries += 1;
        self.count += count;
        self.weight += entry.weight;
        entry.key.clone_into(&mut self.last_key);

        let level = usize::from(self.bytes[0]);
        let key_ends_node = || Hash::of_chunk(entry.key).0[level % 32] < BOUNDARY_CHANCE_IN_256;
        (self.entries >= 2 && self.bytes.len() >= MAX_NODE_BYTES)
            || (self.entries >= MIN_ENTRIES && key_ends_node())
    }

    pub fn push_child(&mut self, last_key: &[u8], child: Map) -> bool {
        let value = crate::encode(&(child.hash, child.count));
        self.push(
            Entry { key: last_key, weight: child.weight, spilled: false, value: &value },
            child.count,
        )
    }

    /// Ends the node, and starts the next one at the same level.
    pub fn take(&mut self) -> Built {
        let Self { bytes, count, weight, last_key, .. } =
            std::mem::replace(self, Self::new(self.bytes[0].into()));
        Built { map: Map { hash: Hash::of_node(&bytes), count, weight }, bytes, last_key }
    }
}
