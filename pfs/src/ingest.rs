//! Turns a stream of files into stored content, hashing and compressing on all cores.

use bytes::Bytes;
use rayon::prelude::*;
use tusk_format::{Content, chunker::Chunker, content::ContentBuilder};

use crate::{
    Result,
    blobs::{PARALLEL_BYTES, Writer},
};

const BATCH_BYTES: usize = 2 << 20;
const BATCH_FILES: usize = 4096;

/// Each file carries a label of the caller's, and comes back with it in the order of `end` calls.
pub struct Ingest<'a, T> {
    writer: &'a Writer,
    chunker: Chunker,
    builder: ContentBuilder,
    chunks: Vec<Bytes>,
    bytes: usize,
    /// The labels, each with the number of chunks that came before its end.
    ends: Vec<(usize, T)>,
    /// Whether chunks are only hashed, and not stored.
    pub(crate) discards_chunks: bool,
}

impl<'a, T> Ingest<'a, T> {
    pub fn new(writer: &'a Writer) -> Self {
        let (chunker, builder, chunks, ends) = Default::default();
        Self { writer, chunker, builder, chunks, bytes: 0, ends, discards_chunks: false }
    }

    /// Adds bytes to the current file.
    pub fn push(&mut self, data: Bytes) {
        self.bytes += data.len();
        self.chunker.push(data, &mut |chunk| self.chunks.push(chunk));
    }

    /// Ends the current file.
    pub fn end(&mut self, label: T) {
        self.chunker.finish(&mut |chunk| self.chunks.push(chunk));
        self.ends.push((self.chunks.len(), label));
    }

    /// Whether enough has come in that the caller should `drain`.
    pub fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES || self.ends.len() >= BATCH_FILES
    }

    /// Stores what has come in, and returns the files that have ended.
    pub fn drain(&mut self) -> Result<Vec<(T, Content)>> {
        let Self { writer, builder, chunks, discards_chunks, .. } = self;
        let prepare = |chunk: Bytes| {
            if *discards_chunks {
                (Content::of_chunk(&chunk), None)
            } else {
                writer.prepare_chunk(chunk)
            }
        };
        let prepared: Vec<_> = if std::mem::take(&mut self.bytes) < PARALLEL_BYTES {
            chunks.drain(..).map(prepare).collect()
        } else {
            chunks.par_drain(..).map(prepare).collect()
        };

        let mut add_node = |hash, node| writer.add_node(hash, node);
        let mut ends = self.ends.drain(..).peekable();
        let mut files = Vec::with_capacity(ends.len());
        for (index, chunk) in prepared.into_iter().map(Some).chain([None]).enumerate() {
            while let Some((_, label)) = ends.next_if(|(end, _)| *end == index) {
                files.push((label, builder.finish(&mut add_node)));
            }
            if let Some((content, encoded)) = chunk {
                encoded.into_iter().for_each(|encoded| writer.add_encoded(content.hash, encoded));
                builder.push(content, &mut add_node);
            }
        }
        writer.check()?;
        Ok(files)
    }
}
