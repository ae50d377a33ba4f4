//! A pack: blobs back to back, a table of their hashes and lengths, and a trailer.

use bytes::{BufMut, Bytes, BytesMut};

use crate::{Hash, Malformed};

const MAGIC: &[u8; 8] = b"TUSKPAK1";
pub const ROW_BYTES: usize = 36;
/// The table's hash, its number of rows, and the magic.
pub const TRAILER_BYTES: usize = 32 + 4 + 8;

/// Where a blob lies in its pack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub offset: u32,
    pub len: u32,
}

fn extents(rows: impl Iterator<Item = (Hash, u32)>) -> Result<Vec<(Hash, Extent)>, Malformed> {
    let mut end = 0u32;
    rows.map(|(hash, len)| {
        let offset = end;
        end = end.checked_add(len).ok_or(Malformed("a pack's table is longer than any pack"))?;
        Ok((hash, Extent { offset, len }))
    })
    .collect()
}

/// The table and trailer that follow blobs with these hashes and lengths.
pub fn encode_footer(blobs: impl ExactSizeIterator<Item = (Hash, u32)>) -> Bytes {
    let count = blobs.len();
    let mut footer = BytesMut::with_capacity(count * ROW_BYTES + TRAILER_BYTES);
    for (hash, len) in blobs {
        footer.put_slice(&hash.0);
        footer.put_u32_le(len);
    }
    let checksum = Hash::of_chunk(&footer);
    footer.put_slice(&checksum.0);
    footer.put_u32_le(count as u32);
    footer.put_slice(MAGIC);
    footer.freeze()
}

/// Given the end of a pack, says how many of its last bytes `decode_table` needs.
pub fn footer_len(end: &[u8]) -> Result<usize, Malformed> {
    let rows = end
        .strip_suffix(MAGIC)
        .and_then(<[u8]>::last_chunk)
        .ok_or(Malformed("a pack does not end in its trailer"))?;
    Ok(u32::from_le_bytes(*rows) as usize * ROW_BYTES + TRAILER_BYTES)
}

pub fn decode_table(end: &[u8]) -> Result<Vec<(Hash, Extent)>, Malformed> {
    let start = end.len().checked_sub(footer_len(end)?).ok_or(Malformed("a pack is too short"))?;
    let (table, trailer) = end[start..].split_at(end.len() - start - TRAILER_BYTES);
    if Hash::of_chunk(table).0 != trailer[..32] {
        return Err(Malformed("a pack's table does not match its hash"));
    }
    extents(
        table
            .as_chunks::<ROW_BYTES>()
            .0
            .iter()
            .map(|[hash @ .., a, b, c, d]| (Hash(*hash), u32::from_le_bytes([*a, *b, *c, *d]))),
    )
}

/// Checks a whole pack, every blob included, and returns its table.
pub fn verify(pack: &Bytes) -> Result<Vec<(Hash, Extent)>, Malformed> {
    let table = decode_table(pack)?;
    for (hash, Extent { offset, len }) in &table {
        let range = *offset as usize..(offset + len) as usize;
        if range.end > pack.len() {
            return Err(Malformed("a pack is shorter than its table says"));
        }
        crate::blob::decode(hash, &pack.slice(range))?;
    }
    Ok(table)
}
