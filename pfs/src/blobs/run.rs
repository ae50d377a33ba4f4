//! One sorted file of the pack index.
//!
//! The file is its 48-byte rows in hash order, the IDs of the packs that it covers, then the number
//! of rows and the number of packs.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use memmap2::Mmap;
use tusk_format::Hash;

use super::packs::PackId;

const ROW_BYTES: usize = 48;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub pack: PackId,
    pub offset: u32,
    pub len: u32,
}

impl Location {
    pub fn range(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.len)
    }
}

pub type Row = (Hash, Location);

pub struct Run {
    pub path: PathBuf,
    map: Bytes,
    len: usize,
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the caller checked the length")
}

/// Returns the number of rows.
fn encode(
    out: &mut impl Write,
    rows: impl Iterator<Item = Row>,
    packs: &[PackId],
) -> io::Result<usize> {
    let mut count = 0;
    for (hash, Location { pack, offset, len }) in rows {
        for part in [&hash.0[..], &pack.to_le_bytes(), &offset.to_le_bytes(), &len.to_le_bytes()] {
            out.write_all(part)?;
        }
        count += 1;
    }
    for number in packs.iter().chain(&[count, packs.len() as u64]) {
        out.write_all(&number.to_le_bytes())?;
    }
    Ok(count as usize)
}

impl Run {
    pub fn in_memory(rows: impl Iterator<Item = Row>) -> Self {
        let mut bytes = Vec::new();
        let len = encode(&mut bytes, rows, &[]).expect("writing to a Vec cannot fail");
        Self { path: PathBuf::new(), map: bytes.into(), len }
    }

    pub fn write(
        folder: &Path,
        rows: impl Iterator<Item = Row>,
        packs: &[PackId],
    ) -> io::Result<Self> {
        let mut file =
            BufWriter::with_capacity(256 << 10, tempfile::NamedTempFile::new_in(folder)?);
        encode(&mut file, rows, packs)?;
        let file = file.into_inner()?;
        file.as_file().sync_data()?;
        let path = folder.join(format!("{:016x}.run", rand::random::<u64>()));
        file.persist(&path)?;
        Self::open(path)
    }

    pub fn open(path: PathBuf) -> io::Result<Self> {
        // SAFETY: a run is never written again once it has its name, and the folder is locked.
        let map = unsafe { Mmap::map(&File::open(&path)?)? };
        let end = map.len().checked_sub(16).ok_or(io::ErrorKind::InvalidData)?;
        let [rows, packs] =
            [end, end + 8].map(|at| u128::from(u64::from_le_bytes(field(&map, at))));
        if rows * ROW_BYTES as u128 + packs * 8 != end as u128 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { path, map: Bytes::from_owner(map), len: rows as usize })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn packs(&self) -> impl Iterator<Item = PackId> {
        let ids = &self.map[self.len * ROW_BYTES..self.map.len() - 16];
        ids.as_chunks().0.iter().map(|id| u64::from_le_bytes(*id))
    }

    fn row(&self, index: usize) -> Row {
        let at = index * ROW_BYTES;
        let location = Location {
            pack: u64::from_le_bytes(field(&self.map, at + 32)),
            offset: u32::from_le_bytes(field(&self.map, at + 40)),
            len: u32::from_le_bytes(field(&self.map, at + 44)),
        };
        (Hash(field(&self.map, at)), location)
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        (0..self.len).map(|index| self.row(index))
    }

    /// The locations of a hash, each with its row's number.
    pub fn find(&self, hash: &Hash) -> impl Iterator<Item = (usize, Location)> {
        // Hashes are uniform, so a row lies within a few standard deviations of its share of the file.
        let rows = self.map[..self.len * ROW_BYTES].as_chunks::<ROW_BYTES>().0;
        let below = |row: &[u8; ROW_BYTES]| row[..32] < hash.0[..];
        let guess = ((u128::from(hash.prefix()) * self.len as u128) >> 64) as usize;
        let spread = self.len.isqrt() * 2;
        let mut window = guess.saturating_sub(spread)..(guess + spread).min(self.len);
        if window.start > 0 && !below(&rows[window.start - 1]) {
            window.start = 0;
        }
        if rows.get(window.end).is_some_and(below) {
            window.end = self.len;
        }
        let first = window.start + rows[window].partition_point(below);
        (first..self.len).map(|index| (index, self.row(index))).map_while(
            move |(index, (found, location))| (found == *hash).then_some((index, location)),
        )
    }
}
