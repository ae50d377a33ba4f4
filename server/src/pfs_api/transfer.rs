//! The bytes of files: plain, as a tar archive, or sent to a URL.

use std::ops::Range;

use bytes::Bytes;
use tar::{EntryType, Header};
use tusk_format::Content;
use tusk_pfs::{Snapshot, content::Reader, tree::Item};
use tusk_pps::Window;
use tusk_proto::{BATCH_BYTES, pfs::GetFileRequest};

use super::files::{Reading, bounds};
use crate::{
    calls::{Call, Sink},
    failure::{Failure, Outcome},
};

const BLOCK_BYTES: usize = 512;

/// Gathers bytes into large messages.
struct Outlet<'a> {
    sink: &'a Sink<Bytes>,
    pieces: Vec<Bytes>,
    bytes: usize,
}

impl<'a> Outlet<'a> {
    fn new(sink: &'a Sink<Bytes>) -> Self {
        Self { sink, pieces: Vec::new(), bytes: 0 }
    }

    fn write(&mut self, piece: Bytes) -> Outcome<()> {
        self.bytes += piece.len();
        self.pieces.push(piece);
        if self.bytes < BATCH_BYTES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Outcome<()> {
        let pieces = std::mem::take(&mut self.pieces);
        if std::mem::take(&mut self.bytes) == 0 {
            Ok(())
        } else {
            self.sink.send(pieces.concat().into())
        }
    }
}

pub fn get(call: &Call, request: GetFileRequest, sink: &Sink<Bytes>) -> Outcome<()> {
    if !request.url.is_empty() {
        return export(call, request);
    }
    let offset =
        request.offset.try_into().map_err(|_| Failure::invalid("the offset cannot be negative"))?;
    let (reading, path) = Reading::open(call, request.file, Window::ALL)?;
    let (path, file) = reading.snapshot.one_file(&path, bounds(&request.path_range))?;
    if !reading.counts(&path)? {
        return Err(reading.snapshot.not_found(&path).into());
    }
    send_range(&reading.snapshot, &path, file.content, offset..u64::MAX, sink)
}

pub fn send_range(
    snapshot: &Snapshot,
    path: &str,
    content: Content,
    range: Range<u64>,
    sink: &Sink<Bytes>,
) -> Outcome<()> {
    let mut outlet = Outlet::new(sink);
    read_range(snapshot, path, content, range, |chunk| outlet.write(chunk))?;
    outlet.flush()
}

pub fn read_range(
    snapshot: &Snapshot,
    path: &str,
    content: Content,
    range: Range<u64>,
    mut emit: impl FnMut(Bytes) -> Outcome<()>,
) -> Outcome<()> {
    let mut reader = Reader::new(snapshot.source(), |_, chunk| emit(chunk));
    reader.part((), path, content, range)?;
    reader.flush()
}

/// Gives `emit` each match and all below it: a label first, and then the bytes.
fn read_matches<T>(
    call: &Call,
    request: GetFileRequest,
    mut label: impl FnMut(&str, Item) -> Option<T>,
    emit: impl FnMut(Option<T>, Bytes) -> Outcome<()>,
) -> Outcome<()> {
    let (reading, path) = Reading::open(call, request.file, Window::ALL)?;
    let mut reader = Reader::new(reading.snapshot.source(), emit);
    reading.snapshot.expand(&path, bounds(&request.path_range), |path, item| {
        match (reading.counts(&path)?.then(|| label(&path, item)).flatten(), item) {
            (Some(label), Item::File(file)) => reader.file(label, &path, file.content, 0),
            (Some(label), Item::Directory(_)) => reader.mark(label),
            (None, _) => Ok(()),
        }
    })?;
    reader.flush()
}

fn export(call: &Call, request: GetFileRequest) -> Outcome<()> {
    call.pfs.read(|view| call.authorize_url(view, &call.caller, &request.url))?;
    let mut export = call.settings.remote.export(&request.url)?;
    read_matches(
        call,
        request,
        |path, item| item.file().map(|_| path.to_owned()),
        |path, data| Ok(export.write(path.as_deref(), data)?),
    )?;
    Ok(export.flush()?)
}

/// The `tar` crate's builder refuses the absolute names that clients expect.
fn header(name: &[u8], kind: EntryType, size: u64, mode: u32) -> Vec<u8> {
    let mut header = Header::new_gnu();
    let (field, mut bytes) = (&mut header.as_old_mut().name, Vec::new());
    if name.len() > field.len() {
        bytes = [
            &self::header(b"././@LongLink", EntryType::GNULongName, name.len() as u64 + 1, 0),
            name,
            &[0],
        ]
        .concat();
        bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
    }
    field.iter_mut().zip(name).for_each(|(place, byte)| *place = *byte);
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    [&bytes, &header.as_bytes()[..]].concat()
}

pub fn get_tar(call: &Call, request: GetFileRequest, sink: &Sink<Bytes>) -> Outcome<()> {
    if !request.url.is_empty() {
        return export(call, request);
    }
    let (mut outlet, mut padding) = (Outlet::new(sink), 0);
    let label = |path: &str, item: Item| {
        let (kind, size) = item
            .file()
            .map_or((EntryType::Directory, 0), |file| (EntryType::Regular, file.content.size));
        let mode = if item.file().is_none_or(|file| file.executable) { 0o755 } else { 0o644 };
        let before = std::mem::replace(&mut padding, size.wrapping_neg() as usize % BLOCK_BYTES);
        Some([vec![0; before], header(path.as_bytes(), kind, size, mode)].concat())
    };
    read_matches(call, request, label, |header, data| {
        header.map(Bytes::from).into_iter().chain([data]).try_for_each(|piece| outlet.write(piece))
    })?;
    outlet.write(vec![0; padding + 2 * BLOCK_BYTES].into())?;
    outlet.flush()
}
