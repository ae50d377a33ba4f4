//! Sends files and specs to the server, many small files to a message.

use std::{
    fs::Metadata,
    io::{self, Read},
    mem::take,
    path::Path,
};

use tokio::{sync::mpsc, task::JoinHandle};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, codec::CompressionEncoding};
use tusk_proto::{
    BATCH_BYTES,
    v1::{
        Piece, Pieces, SubmitOptions, SubmitRequest, SubmitResponse, Target, submit_request::Body,
    },
};

use crate::{
    Client, Error, Progress, Result,
    stable_read::read_pieces,
    walk::{LocalFile, Walk, is_executable},
};

/// Cuts a file into pieces, of which `first` is the model for the first. `size` is only a hint.
pub fn pieces(
    first: Piece,
    mut reader: impl Read,
    size: u64,
) -> impl Iterator<Item = io::Result<Piece>> {
    let (mut next, mut expected) = (Some(first), size);
    std::iter::from_fn(move || {
        let piece = next.take()?;
        // One spare byte lets the read find the end without growing the buffer.
        let mut data = Vec::with_capacity(expected.min(BATCH_BYTES as u64) as usize + 1);
        Some(reader.by_ref().take(BATCH_BYTES as u64).read_to_end(&mut data).map(|len| {
            expected = expected.saturating_sub(len as u64);
            next = (len == BATCH_BYTES).then(Piece::default);
            Piece { data: data.into(), ..piece }
        }))
    })
}

/// One atomic change of the server. If it is dropped before `finish`, nothing changes.
pub struct Submission<'a> {
    pub(crate) client: &'a Client,
    pub(crate) progress: Progress<'a>,
    messages: mpsc::Sender<SubmitRequest>,
    answer: Answer,
    batch: Vec<Piece>,
    batch_bytes: usize,
    pub(crate) targets: usize,
    pub(crate) is_dry_run: bool,
}

impl Client {
    pub fn submit<'a>(
        &'a self,
        options: SubmitOptions,
        compress: bool,
        progress: Progress<'a>,
    ) -> Result<Submission<'a>> {
        let (messages, stream) = mpsc::channel(4);
        let mut api = if compress {
            self.tusk().send_compressed(CompressionEncoding::Gzip)
        } else {
            self.tusk()
        };
        let answer =
            self.runtime.spawn(async move { api.submit(ReceiverStream::new(stream)).await });
        let mut submission = Submission {
            client: self,
            progress,
            messages,
            answer,
            batch: Vec::new(),
            batch_bytes: 0,
            targets: 0,
            is_dry_run: options.dry_run,
        };
        submission.send(Body::Options(options))?;
        Ok(submission)
    }
}

type Answer = JoinHandle<Result<Response<SubmitResponse>, Status>>;

fn wait_for(client: &Client, answer: &mut Answer) -> Result<SubmitResponse> {
    client.call(async { answer.await.expect("the call does not panic") })
}

impl Submission<'_> {
    fn send(&mut self, body: Body) -> Result<()> {
        if self.answer.is_finished()
            || self.messages.blocking_send(SubmitRequest { body: Some(body) }).is_err()
        {
            return Err(wait_for(self.client, &mut self.answer)
                .err()
                .unwrap_or(Error::Invalid("the server answered too early".into())));
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let pieces = take(&mut self.batch);
        self.batch_bytes = 0;
        if pieces.is_empty() { Ok(()) } else { self.send(Body::Files(Pieces { pieces })) }
    }

    /// The files that follow go to this commit or branch.
    pub fn target(&mut self, target: Target) -> Result<()> {
        self.targets += 1;
        self.flush()?;
        self.send(Body::Target(target))
    }

    /// The files that follow are this spec's code.
    pub fn spec(&mut self, json: String) -> Result<()> {
        self.flush()?;
        self.send(Body::Spec(json))
    }

    pub fn piece(&mut self, piece: Piece) -> Result<()> {
        (self.progress)(u64::from(!piece.path.is_empty()), piece.data.len() as u64);
        self.batch_bytes += piece.weight();
        self.batch.push(piece);
        if self.batch_bytes >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    /// Sends what `reader` gives. `name` is what errors call it.
    pub fn reader(
        &mut self,
        first: Piece,
        reader: impl Read,
        name: &Path,
        size: u64,
    ) -> Result<()> {
        pieces(first, reader, size)
            .try_for_each(|piece| self.piece(piece.map_err(Error::reading(name))?))
    }

    /// Sends the file at `path`, which had `metadata`. Fails if it changes while it is read.
    pub fn send_file(&mut self, first: Piece, path: &Path, metadata: &Metadata) -> Result<()> {
        let first = Piece { executable: is_executable(metadata), ..first };
        read_pieces(first, path, metadata, |piece| self.piece(piece))
    }

    /// Sends each file of a walk, as `first` with the file's relative path added to its own.
    pub fn folder(&mut self, first: &Piece, walk: &mut Walk) -> Result<()> {
        let root = walk.root.clone();
        for file in walk {
            let LocalFile { relative, metadata } = file?;
            let first = Piece { path: format!("{}/{relative}", first.path), ..first.clone() };
            self.send_file(first, &root.join(relative), &metadata)?;
        }
        Ok(())
    }

    /// Returns once the change is durable.
    pub fn finish(mut self) -> Result<SubmitResponse> {
        self.flush()?;
        self.send(Body::End(true))?;
        let Self { client, messages, mut answer, .. } = self;
        drop(messages);
        wait_for(client, &mut answer)
    }
}
