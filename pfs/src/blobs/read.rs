//! Reads blobs, in few requests.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use rayon::prelude::*;
use tusk_format::{Hash, blob, node::Node};

use super::{
    Blobs, PARALLEL_BYTES,
    packs::{PackId, pack_name},
    run::Location,
};
use crate::{Error, Result, objects::Ranges};

/// Small reads of a remote pack fetch a whole block, since the next one likely wants a neighbour.
const BLOCK_BYTES: u64 = 512 << 10;
/// All streams of reads share this much.
const READ_AHEAD_BYTES: u64 = 256 << 20;
/// Longer reads are split, so that they run side by side.
const MAX_RANGE_BYTES: u64 = 4 << 20;

/// Where reads go: the store, or a writer that also sees its own blobs.
pub trait Source: Sync {
    fn blobs(&self) -> &Blobs;

    fn buffered(&self, _hash: &Hash) -> Option<Bytes> {
        None
    }
}

impl Source for Blobs {
    fn blobs(&self) -> &Blobs {
        self
    }
}

/// Every read checks the hash.
impl dyn Source + '_ {
    fn in_memory(&self, hash: &Hash) -> Option<Bytes> {
        let blobs = self.blobs();
        self.buffered(hash)
            .or_else(|| blobs.staged.read().iter().find_map(|bundle| bundle.upgrade()?.get(hash)))
            .or_else(|| blobs.tail.read().get(hash).map(|(blob, _)| blob.clone()))
    }

    /// Tries each copy of the blob in turn.
    pub fn read(&self, hash: &Hash) -> Result<Bytes> {
        if let Some(stored) = self.in_memory(hash) {
            return Ok(blob::decode(hash, &stored)?);
        }
        let blobs = self.blobs();
        loop {
            let mut failure = Error::Damaged(format!("no pack holds blob {hash}"));
            let locations = blobs.locate(hash);
            for &location in &locations {
                match blobs.read_at(hash, location) {
                    Ok(bytes) => return Ok(bytes),
                    // A copy that may be sound counts for more than one that is not.
                    Err(_) if matches!(failure, Error::Storage(_)) => {}
                    Err(error) => failure = error,
                }
            }
            // Otherwise a collection has moved the blob meanwhile.
            if locations.iter().all(|location| blobs.pack(location.pack).is_some()) {
                return Err(failure);
            }
        }
    }

    pub fn node(&self, hash: &Hash) -> Result<Arc<Node>> {
        let Blobs { nodes, nodes_read, .. } = self.blobs();
        nodes_read.fetch_add(1, Relaxed);
        if let Some(node) = nodes.get(hash) {
            return Ok(node);
        }
        // A copy, so that the cache holds on to no larger buffer than it counts.
        let node = Arc::new(Node::decode(Bytes::copy_from_slice(&self.read(hash)?))?);
        nodes.insert(*hash, node.clone());
        Ok(node)
    }

    /// Starts to read many blobs, with one request for each run of neighbours.
    pub fn request(&self, hashes: Vec<Hash>) -> Requested<'_> {
        let blobs = self.blobs();
        let mut stored: Vec<_> = hashes.iter().map(|hash| self.in_memory(hash)).collect();
        let mut packed: Vec<_> = (0..hashes.len())
            .filter(|&at| stored[at].is_none())
            .filter_map(|at| Some((*blobs.locate(&hashes[at]).first()?, at)))
            .collect();
        packed.sort_unstable();

        let is_local = blobs.objects.is_local();
        let mut runs = blobs.merge(packed);
        if !is_local && runs.len() <= 2 {
            for run in runs.extract_if(.., |run| run.range.end - run.range.start < BLOCK_BYTES / 4)
            {
                run.blobs
                    .into_iter()
                    .for_each(|(location, at)| stored[at] = blobs.fetch(location).ok());
            }
        }
        let answers = blobs.request_runs(&runs);
        Requested { source: self, hashes, stored, runs, answers }
    }
}

/// Neighbours in one pack, each with its place among the hashes that were asked for.
struct Run {
    pack: PackId,
    range: Range<u64>,
    blobs: Vec<(Location, usize)>,
}

/// Gives each blob of the runs its stored bytes, if those came.
fn deal(runs: Vec<Run>, answers: Ranges, stored: &mut [Option<Bytes>]) {
    for (run, answer) in runs.into_iter().zip(answers.wait()) {
        for (location, at) in run.blobs {
            stored[at] = answer
                .as_ref()
                .ok()
                .and_then(|bytes| part_of(bytes, run.range.start, location.range()));
        }
    }
}

/// Blobs that are on their way.
pub struct Requested<'a> {
    source: &'a dyn Source,
    hashes: Vec<Hash>,
    stored: Vec<Option<Bytes>>,
    runs: Vec<Run>,
    answers: Ranges<'a>,
}

impl Requested<'_> {
    pub fn wait(self) -> Vec<Result<Bytes>> {
        let Self { source, hashes, mut stored, runs, answers } = self;
        deal(runs, answers, &mut stored);
        // A blob that did not come whole is read alone, which tries its other copies and says why.
        let decode = |(hash, stored): (&Hash, &Option<Bytes>)| {
            let decoded = stored.as_ref().and_then(|stored| blob::decode(hash, stored).ok());
            decoded.map_or_else(|| source.read(hash), Ok)
        };
        if stored.iter().flatten().map(Bytes::len).sum::<usize>() < PARALLEL_BYTES {
            hashes.iter().zip(&stored).map(decode).collect()
        } else {
            hashes.par_iter().zip(&stored).map(decode).collect()
        }
    }
}

impl Blobs {
    /// How many bytes a stream of reads should ask for at once, and how many such requests ahead.
    pub(crate) fn read_ahead(&self) -> (u64, usize) {
        let (most, ahead) = if self.objects.is_local() { (2 << 20, 0) } else { (8 << 20, 4) };
        let share = READ_AHEAD_BYTES / (Arc::strong_count(&self.streams) * (ahead + 1)) as u64;
        (share.clamp(256 << 10, most), ahead)
    }

    fn merge(&self, sorted: Vec<(Location, usize)>) -> Vec<Run> {
        let max_gap = if self.objects.is_local() { 4 << 10 } else { 128 << 10 };
        let mut runs: Vec<Run> = Vec::new();
        for (location, at) in sorted {
            let range = location.range();
            match runs.last_mut() {
                Some(run)
                    if run.pack == location.pack
                        && range.start <= run.range.end + max_gap
                        && range.end - run.range.start <= MAX_RANGE_BYTES =>
                {
                    run.range.end = range.end;
                    run.blobs.push((location, at));
                }
                _ => runs.push(Run { pack: location.pack, range, blobs: vec![(location, at)] }),
            }
        }
        runs
    }

    fn request_runs(&self, runs: &[Run]) -> Ranges<'_> {
        self.objects.request_ranges(
            runs.iter().map(|run| (pack_name(run.pack), run.range.clone())).collect(),
        )
    }

    /// The unchecked bytes at locations that are in order, where a first try gets them.
    pub(crate) fn fetch_stored(
        &self,
        locations: impl ExactSizeIterator<Item = Location>,
    ) -> Vec<Option<Bytes>> {
        let mut stored = vec![None; locations.len()];
        let runs = self.merge(locations.zip(0..).collect());
        let answers = self.request_runs(&runs);
        deal(runs, answers, &mut stored);
        stored
    }

    /// Reads one copy of a blob, and remembers if it is damaged.
    pub(crate) fn read_at(&self, hash: &Hash, location: Location) -> Result<Bytes> {
        let damaged =
            |why| Error::Damaged(format!("blob {hash} in {}: {why}", pack_name(location.pack)));
        let read =
            self.fetch(location).and_then(|stored| blob::decode(hash, &stored).map_err(damaged));
        if let Err(Error::Damaged(_)) = read {
            self.set_damaged(location.pack, true);
        }
        read
    }

    pub(crate) fn fetch(&self, location: Location) -> Result<Bytes> {
        let get = |range| {
            self.objects.request_ranges(vec![(pack_name(location.pack), range)]).wait().remove(0)
        };
        let range = location.range();
        let start = range.start - range.start % BLOCK_BYTES;
        if self.objects.is_local() || range.end > start + BLOCK_BYTES {
            return get(range);
        }
        let key = (location.pack, start);
        let block = self.blocks.get_or_insert_with(&key, || get(start..start + BLOCK_BYTES))?;
        Ok(part_of(&block, start, range).unwrap_or_default())
    }
}

/// The part `range` of a pack, out of `bytes`, which begin at `start`.
fn part_of(bytes: &Bytes, start: u64, range: Range<u64>) -> Option<Bytes> {
    let (from, to) = ((range.start - start) as usize, (range.end - start) as usize);
    (to <= bytes.len()).then(|| bytes.slice(from..to))
}
