use std::{collections::HashMap, ops::Range, sync::Arc};

use bytes::Bytes;
use tusk_format::{Hash, chunker::MAX_CHUNK};

/// With the uploads in flight, a writer holds at most five times this.
const PACK_BYTES: usize = 16 << 20;
/// What a blob costs in memory beyond its bytes, so that tiny blobs fill a bundle too.
const OVERHEAD: usize = 160;

/// Blobs in memory, back to back as they will lie in a pack.
#[derive(Default)]
pub struct Bundle {
    bytes: Vec<u8>,
    hashes: Vec<Hash>,
    ranges: HashMap<Hash, Range<usize>>,
}

/// Lets an upload use a bundle's bytes where they are.
struct Shared(Arc<Bundle>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl Bundle {
    pub fn add(&mut self, hash: Hash, kind: u8, bytes: &[u8]) {
        let start = self.bytes.len();
        if start > MAX_CHUNK {
            // One step to the full size, since each step of growth copies. Untouched pages cost nothing.
            self.bytes.reserve_exact((PACK_BYTES + 2 * MAX_CHUNK).saturating_sub(start));
        }
        self.ranges.entry(hash).or_insert_with(|| {
            self.bytes.push(kind);
            self.bytes.extend_from_slice(bytes);
            self.hashes.push(hash);
            start..self.bytes.len()
        });
    }

    pub fn append(&mut self, other: &Self) {
        other.blobs().for_each(|(hash, blob)| self.add(hash, blob[0], &blob[1..]));
    }

    pub fn contains(&self, hash: &Hash) -> bool {
        self.ranges.contains_key(hash)
    }

    pub fn get(&self, hash: &Hash) -> Option<Bytes> {
        self.ranges.get(hash).map(|range| Bytes::copy_from_slice(&self.bytes[range.clone()]))
    }

    pub fn blobs(&self) -> impl ExactSizeIterator<Item = (Hash, &[u8])> {
        self.hashes.iter().map(|hash| (*hash, &self.bytes[self.ranges[hash].clone()]))
    }

    pub fn bytes(self: &Arc<Self>) -> Bytes {
        Bytes::from_owner(Shared(self.clone()))
    }

    pub fn size(&self) -> usize {
        self.bytes.len() + self.hashes.len() * OVERHEAD
    }

    pub fn is_full(&self) -> bool {
        self.size() >= PACK_BYTES
    }
}
