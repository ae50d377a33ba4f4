//! A chunk or node as it lies in a pack: one byte that says which, then the bytes.

use std::cell::RefCell;

use bytes::Bytes;
use zstd::bulk::{Compressor, Decompressor};

use crate::{Hash, Malformed, chunker::MAX_CHUNK};

const PLAIN_CHUNK: u8 = 0;
const ZSTD_CHUNK: u8 = 1;
const NODE: u8 = 2;

/// Level 3 takes twice the time for about the same size.
const ZSTD_LEVEL: i32 = 1;
/// Below this, zstd's own header eats the gain.
const MIN_COMPRESSED_INPUT: usize = 128;

thread_local! {
    static COMPRESSOR: RefCell<(Compressor<'static>, Vec<u8>)> = RefCell::new((
        Compressor::new(ZSTD_LEVEL).expect("zstd accepts the level"),
        Vec::with_capacity(zstd::compress_bound(MAX_CHUNK)),
    ));
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// A blob in its two parts, so that a chunk which does not compress is not copied to be tagged.
pub struct Encoded {
    pub kind: u8,
    pub bytes: Bytes,
}

impl Encoded {
    pub fn node(node: Bytes) -> Self {
        Self { kind: NODE, bytes: node }
    }

    /// Compresses the chunk if that saves a sixteenth or more.
    pub fn chunk(chunk: Bytes) -> Self {
        let compress = |(compressor, buffer): &mut (Compressor, Vec<u8>)| {
            buffer.clear();
            let size = compressor.compress_to_buffer(&chunk, buffer).ok()?;
            (size <= chunk.len() - chunk.len() / 16).then(|| Bytes::copy_from_slice(buffer))
        };
        match (chunk.len() >= MIN_COMPRESSED_INPUT)
            .then(|| COMPRESSOR.with_borrow_mut(compress))
            .flatten()
        {
            Some(frame) => Self { kind: ZSTD_CHUNK, bytes: frame },
            None => Self { kind: PLAIN_CHUNK, bytes: chunk },
        }
    }

    /// Takes a stored blob apart.
    pub fn stored(blob: &Bytes) -> Option<Self> {
        Some(Self { kind: *blob.first()?, bytes: blob.slice(1..) })
    }

    pub fn is_node(&self) -> bool {
        self.kind == NODE
    }
}

/// Returns the bytes that `hash` names, or an error if `blob` holds anything else.
pub fn decode(hash: &Hash, blob: &Bytes) -> Result<Bytes, Malformed> {
    let (bytes, found) = match blob.split_first() {
        Some((&PLAIN_CHUNK, chunk)) => (blob.slice(1..), Hash::of_chunk(chunk)),
        Some((&NODE, node)) => (blob.slice(1..), Hash::of_node(node)),
        Some((&ZSTD_CHUNK, frame)) => {
            let size = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten();
            let capacity = size.map_or(MAX_CHUNK, |size| MAX_CHUNK.min(size as usize));
            let chunk = DECOMPRESSOR
                .with_borrow_mut(|decompressor| decompressor.decompress(frame, capacity))
                .map_err(|_| Malformed("it does not decompress"))?;
            let found = Hash::of_chunk(&chunk);
            (chunk.into(), found)
        }
        _ => return Err(Malformed("its kind is unknown")),
    };
    if found == *hash { Ok(bytes) } else { Err(Malformed("its hash does not match")) }
}
