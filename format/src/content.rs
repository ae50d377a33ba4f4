//! A file's bytes as a tree of chunks.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Hash, Malformed, chunker::Chunker};

/// Tells a list of chunks from a map node, whose first byte is a small level.
const LIST_TAG: u8 = 0xff;
const MIN_PARTS: usize = 16;
const MAX_PARTS: usize = 256;

/// Names a run of bytes: one chunk at height 0, and otherwise a list of lower parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub hash: Hash,
    pub size: u64,
    pub height: u8,
}

impl Content {
    pub fn of_chunk(chunk: &[u8]) -> Self {
        Self { hash: Hash::of_chunk(chunk), size: chunk.len() as u64, height: 0 }
    }

    /// No bytes. Nothing is stored for it.
    pub fn empty() -> Self {
        Self::of_chunk(&[])
    }
}

pub fn decode_list(node: &[u8]) -> Result<Vec<Content>, Malformed> {
    match node.split_first() {
        Some((&LIST_TAG, parts)) => crate::decode(parts),
        _ => Err(Malformed("a list of chunks was expected")),
    }
}

/// Builds the tree over a file's chunks. Lists end where a part's hash says so, which keeps an
/// insertion from changing any list but those above it.
#[derive(Default)]
pub struct ContentBuilder {
    open: Vec<Vec<Content>>,
}

impl ContentBuilder {
    /// Adds the next part. A part above height 0 must start where a list would.
    pub fn push(&mut self, part: Content, store: &mut impl FnMut(Hash, Vec<u8>)) {
        let height = usize::from(part.height);
        if self.open.len() <= height {
            self.open.resize_with(height + 1, Vec::new);
        }
        let list = &mut self.open[height];
        list.push(part);
        if list.len() >= MAX_PARTS || (list.len() >= MIN_PARTS && part.hash.0[31] < 8) {
            self.close(height, store);
        }
    }

    fn close(&mut self, height: usize, store: &mut impl FnMut(Hash, Vec<u8>)) {
        let parts = std::mem::take(&mut self.open[height]);
        let node = [vec![LIST_TAG], crate::encode(&parts)].concat();
        let hash = Hash::of_node(&node);
        store(hash, node);
        let size = parts.iter().map(|part| part.size).sum();
        self.push(Content { hash, size, height: height as u8 + 1 }, store);
    }

    /// Ends the file, and leaves the builder ready for another.
    pub fn finish(&mut self, store: &mut impl FnMut(Hash, Vec<u8>)) -> Content {
        while let Some(lowest) = self.open.iter().position(|list| !list.is_empty()) {
            if self.open.iter().map(Vec::len).sum::<usize>() == 1 {
                return self.open[lowest].remove(0);
            }
            self.close(lowest, store);
        }
        Content::empty()
    }
}

/// Computes the name that a store would give to a stream of bytes.
#[derive(Default)]
pub struct ContentHasher {
    chunker: Chunker,
    builder: ContentBuilder,
}

impl ContentHasher {
    pub fn update(&mut self, data: Bytes) {
        let Self { chunker, builder } = self;
        chunker.push(data, &mut |chunk| builder.push(Content::of_chunk(&chunk), &mut |_, _| ()));
    }

    pub fn finish(&mut self) -> Content {
        let Self { chunker, builder } = self;
        chunker.finish(&mut |chunk| builder.push(Content::of_chunk(&chunk), &mut |_, _| ()));
        builder.finish(&mut |_, _| ())
    }
}
