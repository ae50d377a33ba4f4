//! Content-defined chunking. Boundaries depend on the bytes alone, not on how they arrive.

use std::mem::take;

use bytes::{Buf, Bytes, BytesMut};
use fastcdc::v2020::{FastCDC, Normalization};

/// Bytes up to here are not scanned, so a small file is one chunk at no cost.
pub const MIN_CHUNK: usize = 32 << 10;
const AVERAGE_CHUNK: usize = 64 << 10;
pub const MAX_CHUNK: usize = 256 << 10;

/// The length of the first chunk of `data`, if further bytes could not change it.
fn first_cut(data: &[u8]) -> Option<usize> {
    if data.len() <= MIN_CHUNK {
        return None;
    }
    let scanner =
        FastCDC::with_level(data, MIN_CHUNK, AVERAGE_CHUNK, MAX_CHUNK, Normalization::Level2);
    let (_, cut) = scanner.cut(0, data.len());
    (cut < data.len() || cut == MAX_CHUNK).then_some(cut)
}

/// Most chunks end before this, so a chunk that spans two pushes is first joined up to here.
const LIKELY_END: usize = 104 << 10;

/// Cuts a stream into chunks. Only a chunk that spans two pushes is copied.
#[derive(Default)]
pub struct Chunker {
    /// The bytes since the last boundary, while they are all of one push.
    open: Bytes,
    /// The same once they are of several. At most one of the two is not empty.
    joined: BytesMut,
}

impl Chunker {
    pub fn push(&mut self, mut data: Bytes, emit: &mut impl FnMut(Bytes)) {
        while self.held() > 0 {
            let goal = if self.held() < LIKELY_END { LIKELY_END } else { MAX_CHUNK };
            let taken = data.len().min(goal - self.held());
            self.joined.reserve(self.open.len() + taken);
            self.joined.extend_from_slice(&take(&mut self.open));
            self.joined.extend_from_slice(&data[..taken]);
            if self.joined.len() < goal {
                return;
            }
            self.scan_joined(emit);
            // What is left over need not be kept if it all came from `data`.
            let returned =
                if self.joined.len() <= taken { take(&mut self.joined).len() } else { 0 };
            data.advance(taken - returned);
        }
        self.open = data;
        while let Some(cut) = first_cut(&self.open) {
            emit(self.open.split_to(cut));
        }
    }

    /// Emits every chunk that is already certain. `push` puts that off, to scan each byte about once.
    pub fn scan_joined(&mut self, emit: &mut impl FnMut(Bytes)) {
        while let Some(cut) = first_cut(&self.joined) {
            emit(self.joined.split_to(cut).freeze());
        }
    }

    /// How many bytes have not been emitted.
    pub fn held(&self) -> usize {
        self.open.len() + self.joined.len()
    }

    /// Ends the file, and leaves the chunker ready for another.
    pub fn finish(&mut self, emit: &mut impl FnMut(Bytes)) {
        self.scan_joined(emit);
        [take(&mut self.open), take(&mut self.joined).freeze()]
            .into_iter()
            .filter(|last| !last.is_empty())
            .for_each(emit);
    }
}
