//! Sorts more key-value pairs than fit in memory. Pairs with equal keys keep their order.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use bytes::{Buf, Bytes};
use itertools::Itertools;
use serde::Serialize;

use crate::Result;

const MEMORY_BYTES: usize = 16 << 20;
/// Reading holds one block of each run.
const BLOCK_BYTES: usize = 32 << 10;

pub type Pair = (Bytes, Bytes);

pub struct Sorter {
    folder: Arc<Path>,
    limit: usize,
    /// Each pair is the two lengths, the key and the value.
    pairs: Vec<u8>,
    starts: Vec<usize>,
    spill: Option<BufWriter<File>>,
    spilled: u64,
    /// The end of each block of each run. The runs lie back to back.
    runs: Vec<Vec<u64>>,
    count: u64,
}

/// The sorted pairs, which can be read any number of times.
pub struct Sorted {
    pairs: Bytes,
    starts: Vec<usize>,
    spill: Option<File>,
    runs: Vec<Vec<u64>>,
    count: u64,
}

/// The key of the pair at the start of `bytes`, and the length of the whole pair.
fn measure(mut bytes: &[u8]) -> (&[u8], usize) {
    let (key, value) = (bytes.get_u32_le() as usize, bytes.get_u32_le() as usize);
    (&bytes[..key], 8 + key + value)
}

fn split_pair(bytes: &mut Bytes) -> Pair {
    let (key, value) = (bytes.get_u32_le() as usize, bytes.get_u32_le() as usize);
    (bytes.split_to(key), bytes.split_to(value))
}

impl Sorter {
    /// What does not fit in memory goes to a nameless file in `folder`.
    pub fn new(folder: Arc<Path>) -> Self {
        Self::with_memory(folder, MEMORY_BYTES)
    }

    pub fn with_memory(folder: Arc<Path>, limit: usize) -> Self {
        let (pairs, starts, runs) = Default::default();
        Self { folder, limit, pairs, starts, spill: None, spilled: 0, runs, count: 0 }
    }

    pub fn push(&mut self, key: &[u8], value: &(impl Serialize + ?Sized)) -> Result<()> {
        let start = self.pairs.len();
        self.starts.push(start);
        self.pairs.extend((key.len() as u64).to_le_bytes());
        self.pairs.extend(key);
        postcard::to_io(value, &mut self.pairs).expect("writing to a Vec cannot fail");
        let value_len = (self.pairs.len() - start - 8 - key.len()) as u32;
        self.pairs[start + 4..start + 8].copy_from_slice(&value_len.to_le_bytes());
        self.count += 1;
        if self.pairs.len() >= self.limit {
            self.spill()?;
        }
        Ok(())
    }

    fn sort(&mut self) {
        self.starts.sort_by_key(|&start| measure(&self.pairs[start..]).0);
    }

    fn spill(&mut self) -> io::Result<()> {
        self.sort();
        let file = match &mut self.spill {
            Some(file) => file,
            none => none
                .insert(BufWriter::with_capacity(256 << 10, tempfile::tempfile_in(&self.folder)?)),
        };
        let mut ends = vec![self.spilled];
        for (index, &start) in self.starts.iter().enumerate() {
            let len = measure(&self.pairs[start..]).1;
            file.write_all(&self.pairs[start..start + len])?;
            self.spilled += len as u64;
            if index + 1 == self.starts.len()
                || self.spilled - ends[ends.len() - 1] >= BLOCK_BYTES as u64
            {
                ends.push(self.spilled);
            }
        }
        self.runs.push(ends);
        self.pairs.clear();
        self.starts.clear();
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sorted> {
        if self.spill.is_some() {
            // Several sorted sets are read at once, so a large one gives its memory back.
            self.spill()?;
            (self.pairs, self.starts) = Default::default();
        }
        self.sort();
        let spill = self.spill.map(BufWriter::into_inner).transpose().map_err(io::Error::from)?;
        Ok(Sorted {
            pairs: self.pairs.into(),
            starts: self.starts,
            spill,
            runs: self.runs,
            count: self.count,
        })
    }
}

impl Sorted {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn pairs(&self) -> Box<dyn Iterator<Item = Result<Pair>> + '_> {
        let Some(file) = &self.spill else {
            return Box::new(
                self.starts.iter().map(|&start| Ok(split_pair(&mut self.pairs.slice(start..)))),
            );
        };
        let runs = self
            .runs
            .iter()
            .enumerate()
            .map(|(run, ends)| read_run(file, ends).map(move |pair| (pair, run)));
        let merged = runs.kmerge_by(|(a, a_run), (b, b_run)| match (a, b) {
            (Ok((a, _)), Ok((b, _))) => (a, a_run) < (b, b_run),
            _ => a.is_err(),
        });
        Box::new(merged.map(|(pair, _)| pair))
    }

    /// The pairs with only the last of each key.
    pub fn latest(&self) -> impl Iterator<Item = Result<Pair>> {
        self.pairs().peekable().batching(|pairs| {
            let mut last = pairs.next()?;
            while let Some(later) =
                pairs.next_if(|next| matches!((&last, next), (Ok((a, _)), Ok((b, _))) if a == b))
            {
                last = later;
            }
            Some(last)
        })
    }
}

fn read_run(file: &File, ends: &[u64]) -> impl Iterator<Item = Result<Pair>> {
    let blocks = ends.windows(2).map(|ends| {
        let mut block = vec![0; (ends[1] - ends[0]) as usize];
        file.read_exact_at(&mut block, ends[0])?;
        let mut block = Bytes::from(block);
        Ok(std::iter::from_fn(move || (!block.is_empty()).then(|| split_pair(&mut block))))
    });
    blocks.flatten_ok()
}
