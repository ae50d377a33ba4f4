//! Listings of files.

use std::ops::Bound;

use itertools::Itertools;
use tusk_pfs::{
    Snapshot,
    glob::Glob,
    tree::{self, Item},
};
use tusk_pps::{Owners, Window};
use tusk_proto::pfs::*;

use crate::{
    calls::{Call, Sink, by_name, limit},
    failure::{Failure, Outcome},
    keys,
};

/// A commit that is being read.
pub struct Reading {
    pub snapshot: Snapshot,
    commit: Commit,
    owners: Option<Owners>,
    /// If not empty, only this datum's files count.
    tag: String,
}

impl Reading {
    fn new(call: &Call, snapshot: Snapshot, tag: String) -> Outcome<Self> {
        Ok(Self {
            commit: keys::commit(&snapshot.commit.key),
            owners: call.owners(&snapshot.commit.key)?,
            snapshot,
            tag,
        })
    }

    /// Also returns the request's path.
    pub fn open(call: &Call, file: Option<File>, window: Window) -> Outcome<(Self, String)> {
        let File { commit, path, datum } = file.unwrap_or_default();
        Ok((Self::new(call, call.snapshot(&commit, &path, window)?, datum)?, path))
    }

    fn datum_of(&self, path: &str) -> Outcome<String> {
        let owner = self
            .owners
            .as_ref()
            .map(|owners| owners.of(self.snapshot.source(), path))
            .transpose()?
            .flatten();
        Ok(owner.map_or("default".into(), |id| id.to_string()))
    }

    pub fn counts(&self, path: &str) -> Outcome<bool> {
        Ok(self.tag.is_empty() || path.ends_with('/') || self.datum_of(path)? == self.tag)
    }

    fn describe(&self, (path, item): (String, Item)) -> Outcome<Option<FileInfo>> {
        let datum = if path.ends_with('/') { String::new() } else { self.datum_of(&path)? };
        let counts = datum.is_empty() || self.tag.is_empty() || datum == self.tag;
        Ok(counts.then(|| {
            keys::file_info(
                File { commit: Some(self.commit.clone()), path, datum },
                self.snapshot.commit.finished,
                item,
            )
        }))
    }

    fn send(
        &self,
        items: impl Iterator<Item = tusk_pfs::Result<(String, Item)>>,
        number: i64,
        sink: &Sink<FileInfo>,
    ) -> Outcome<()> {
        items
            .filter_map(|found| {
                found.map_err(Failure::from).and_then(|found| self.describe(found)).transpose()
            })
            .take(limit(number))
            .try_for_each(|info| sink.send(info?))
    }
}

pub fn bounds(range: &Option<PathRange>) -> [&str; 2] {
    range.as_ref().map_or(["", ""], |range| [&range.lower, &range.upper])
}

fn beyond(marker: &Option<File>) -> Bound<&str> {
    marker
        .as_ref()
        .filter(|marker| !marker.path.is_empty())
        .map_or(Bound::Unbounded, |marker| Bound::Excluded(&marker.path))
}

pub fn inspect(call: &Call, request: InspectFileRequest) -> Outcome<FileInfo> {
    let (reading, path) = Reading::open(call, request.file, Window::ALL)?;
    Ok(reading
        .describe(reading.snapshot.item(&path)?)?
        .ok_or_else(|| reading.snapshot.not_found(&path))?)
}

pub fn list(call: &Call, request: ListFileRequest, sink: &Sink<FileInfo>) -> Outcome<()> {
    let (order, marker) = (by_name(request.reverse), &request.pagination_marker);
    let is_root =
        request.file.as_ref().is_none_or(|file| tusk_pfs::path::clean(&file.path).is_empty());
    let window = Window {
        after: marker.as_ref().and_then(|marker| Window::datum_in(&marker.path)),
        order,
        count: limit(request.number),
    };
    let (reading, path) =
        Reading::open(call, request.file, if is_root { Window::ALL } else { window })?;
    let Some((path, item)) = reading.snapshot.find(&path)? else { return Ok(()) };
    let children = tree::walk(reading.snapshot.source(), &path, item.tree())
        .from(beyond(marker))
        .in_order(order)
        .entering(|_| false);
    let own = item.file().filter(|_| children.includes(&path)).map(|_| Ok((path.clone(), item)));
    reading.send(own.into_iter().chain(children), request.number, sink)
}

pub fn walk(call: &Call, request: WalkFileRequest, sink: &Sink<FileInfo>) -> Outcome<()> {
    let (reading, path) = Reading::open(call, request.file, Window::ALL)?;
    if reading.snapshot.tree.is_empty() && tusk_pfs::path::clean(&path).is_empty() {
        return Ok(());
    }
    let (path, item) = reading.snapshot.item(&path)?;
    let below = tree::walk(reading.snapshot.source(), &path, item.tree())
        .from(beyond(&request.pagination_marker))
        .in_order(by_name(request.reverse));
    let mut own = below.includes(&path).then(|| Ok((path.clone(), item)));
    reading.send(
        own.take_if(|_| !request.reverse).into_iter().chain(below).chain(own),
        request.number,
        sink,
    )
}

pub fn glob(call: &Call, request: GlobFileRequest, sink: &Sink<FileInfo>) -> Outcome<()> {
    let glob = Glob::new(&request.pattern)?;
    let reading = Reading::new(
        call,
        call.snapshot(&request.commit, &request.pattern, Window::ALL)?,
        String::new(),
    )?;
    reading.send(reading.snapshot.glob(&glob, bounds(&request.path_range)), 0, sink)
}

pub fn diff(call: &Call, request: DiffFileRequest, sink: &Sink<DiffFileResponse>) -> Outcome<()> {
    let open = |File { commit, path, datum }| {
        Ok::<_, Failure>((Reading::new(call, call.stored_snapshot(&commit)?, datum)?, path))
    };
    let (new, new_path) = open(request.new_file.unwrap_or_default())?;
    let parent =
        new.snapshot.commit.parent_key().map(|parent| keys::commit(&parent).file(&new_path));
    let old = request
        .old_file
        .filter(|file| keys::given(&file.commit))
        .or(parent)
        .map(open)
        .transpose()?;
    let old_item = old.as_ref().map(|(old, path)| old.snapshot.find(path)).transpose()?.flatten();
    let old = old.as_ref().map_or(&new, |(old, _)| old);
    for change in tree::compare(
        new.snapshot.source(),
        old_item,
        new.snapshot.find(&new_path)?,
        request.shallow,
    ) {
        let change = change?;
        let [old_file, new_file] = [(old, change.old), (&new, change.new)].map(|(side, item)| {
            item.into_iter()
                .map(|item| side.describe((change.path.clone(), item)))
                .flatten_ok()
                .next()
                .transpose()
        });
        Some(DiffFileResponse { old_file: old_file?, new_file: new_file? })
            .filter(|pair| *pair != Default::default())
            .map_or(Ok(()), |pair| sink.send(pair))?;
    }
    Ok(())
}
