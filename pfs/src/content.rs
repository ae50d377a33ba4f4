//! Reading and joining the bytes of files.

use std::{collections::VecDeque, mem::take, ops::Range, sync::Arc};

use bytes::Bytes;
use tusk_format::{
    Content,
    chunker::Chunker,
    content::{ContentBuilder, decode_list},
};

use crate::{
    Error, Result,
    blobs::{Requested, Source, Writer},
    ingest::Ingest,
};

const BATCH_CHUNKS: usize = 4096;

/// The chunks of a file from the one that holds `offset`, each with its position in the file.
pub(crate) fn chunks(
    source: &dyn Source,
    content: Content,
    offset: u64,
) -> impl Iterator<Item = Result<(u64, Content)>> {
    let (mut stack, mut position) = (vec![content], 0);
    std::iter::from_fn(move || {
        loop {
            let part = stack.pop()?;
            if part.size == 0 || position + part.size <= offset {
                position += part.size;
            } else if part.height == 0 {
                position += part.size;
                return Some(Ok((position - part.size, part)));
            } else {
                match parts(source, part) {
                    Ok(parts) => stack.extend(parts.into_iter().rev()),
                    Err(error) => return Some(Err(error)),
                }
            }
        }
    })
}

fn parts(source: &dyn Source, list: Content) -> Result<Vec<Content>> {
    Ok(decode_list(&source.read(&list.hash)?)?)
}

/// Reads content that is known to fit in memory.
pub fn read_all(source: &dyn Source, content: Content) -> Result<Bytes> {
    let hashes =
        chunks(source, content, 0).map(|chunk| Ok(chunk?.1.hash)).collect::<Result<Vec<_>>>()?;
    match hashes[..] {
        [only] => source.read(&only),
        _ => Ok(source
            .request(hashes)
            .wait()
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .concat()
            .into()),
    }
}

pub fn write_all(writer: &Writer, bytes: Bytes) -> Result<Content> {
    let mut ingest = Ingest::new(writer);
    ingest.push(bytes);
    ingest.end(());
    Ok(ingest.drain()?.remove(0).1)
}

/// The content that `first` followed by `second` would have had if written in one go. Only the
/// chunks around the seam are read.
pub fn concat(writer: &Writer, first: Content, second: Content) -> Result<Content> {
    if first.size == 0 || second.size == 0 {
        return Ok(if first.size == 0 { second } else { first });
    }
    let source: &dyn Source = writer;
    let mut add_node = |hash, node: Vec<u8>| writer.add_node(hash, node);
    let mut builder = ContentBuilder::default();
    let mut last = first;
    while last.height > 0 {
        let mut parts = parts(source, last)?;
        last = parts.pop().ok_or(Error::Damaged("a list of chunks is empty".into()))?;
        parts.into_iter().for_each(|part| builder.push(part, &mut add_node));
    }

    let store = |cut: &mut Vec<Bytes>, builder: &mut ContentBuilder| {
        for (content, encoded) in cut.drain(..).map(|chunk| writer.prepare_chunk(chunk)) {
            encoded.into_iter().for_each(|encoded| writer.add_encoded(content.hash, encoded));
            builder.push(content, &mut |hash, node| writer.add_node(hash, node));
        }
    };
    let (mut chunker, mut cut) = (Chunker::default(), Vec::new());
    chunker.push(source.read(&last.hash)?, &mut |chunk| cut.push(chunk));
    let mut rest = chunks(source, second, 0);
    for chunk in rest.by_ref() {
        let (_, chunk) = chunk?;
        chunker.push(source.read(&chunk.hash)?, &mut |chunk| cut.push(chunk));
        chunker.scan_joined(&mut |chunk| cut.push(chunk));
        store(&mut cut, &mut builder);
        if chunker.held() as u64 == chunk.size {
            // A new boundary fell on an old one, so all later ones do too.
            break;
        }
    }
    chunker.finish(&mut |chunk| cut.push(chunk));
    store(&mut cut, &mut builder);
    for chunk in rest {
        builder.push(chunk?.1, &mut add_node);
    }
    Ok(builder.finish(&mut add_node))
}

/// Reads many files as one stream, in batches, so that neighbours in a pack share a request.
///
/// `emit` gets each chunk in order. The first of a file comes with the file's label, and a file with
/// nothing to read is one empty chunk.
pub struct Reader<'a, T, F> {
    source: &'a dyn Source,
    emit: F,
    wanted: Vec<Wanted<T>>,
    bytes: u64,
    requested: VecDeque<(Vec<Wanted<T>>, Requested<'a>)>,
    _counted: Arc<()>,
}

struct Wanted<T> {
    label: Option<T>,
    /// The chunk, which of its bytes count, and its file's path for errors.
    chunk: Option<(Content, Range<usize>, Arc<str>)>,
}

impl<'a, T, E: From<Error>, F: FnMut(Option<T>, Bytes) -> Result<(), E>> Reader<'a, T, F> {
    pub fn new(source: &'a dyn Source, emit: F) -> Self {
        Self {
            source,
            emit,
            wanted: Vec::new(),
            bytes: 0,
            requested: VecDeque::new(),
            _counted: source.blobs().streams.clone(),
        }
    }

    pub fn file(&mut self, label: T, path: &str, content: Content, offset: u64) -> Result<(), E> {
        self.part(label, path, content, offset..u64::MAX)
    }

    pub fn part(
        &mut self,
        label: T,
        path: &str,
        content: Content,
        range: Range<u64>,
    ) -> Result<(), E> {
        let (mut label, path) = (Some(label), Arc::<str>::from(path));
        for chunk in chunks(self.source, content, range.start) {
            let (position, chunk) = chunk.map_err(|error| error.in_file(&path))?;
            if position >= range.end {
                break;
            }
            self.bytes += chunk.size;
            let kept = range.start.saturating_sub(position) as usize
                ..chunk.size.min(range.end - position) as usize;
            self.want(Wanted { label: label.take(), chunk: Some((chunk, kept, path.clone())) })?;
        }
        label.map_or(Ok(()), |label| self.mark(label))
    }

    /// Puts a label with no bytes into the stream.
    pub fn mark(&mut self, label: T) -> Result<(), E> {
        self.want(Wanted { label: Some(label), chunk: None })
    }

    fn want(&mut self, wanted: Wanted<T>) -> Result<(), E> {
        let (batch_bytes, batches_ahead) = self.source.blobs().read_ahead();
        self.wanted.push(wanted);
        if self.bytes >= batch_bytes || self.wanted.len() >= BATCH_CHUNKS {
            self.advance(batches_ahead)
        } else {
            Ok(())
        }
    }

    pub fn flush(&mut self) -> Result<(), E> {
        self.advance(0)
    }

    /// Requests what is wanted, and emits all but the newest `ahead` batches.
    fn advance(&mut self, ahead: usize) -> Result<(), E> {
        let hashes =
            self.wanted.iter().filter_map(|wanted| Some(wanted.chunk.as_ref()?.0.hash)).collect();
        self.requested.push_back((take(&mut self.wanted), self.source.request(hashes)));
        self.bytes = 0;
        for (wanted, requested) in
            self.requested.drain(..self.requested.len().saturating_sub(ahead))
        {
            let mut read = requested.wait().into_iter();
            for Wanted { label, chunk } in wanted {
                let bytes = match chunk {
                    Some((_, kept, path)) => {
                        let bytes = read.next().expect("each hash has an answer");
                        bytes.map_err(|error| error.in_file(&path))?.slice(kept)
                    }
                    None => Bytes::new(),
                };
                (self.emit)(label, bytes)?;
            }
        }
        Ok(())
    }
}
