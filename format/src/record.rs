//! A journal record: one atomic change of the store's metadata.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Hash, Malformed, node::Map};

const MAGIC: &[u8; 8] = b"TUSKREC1";

/// Every row as it stood after record `number`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub number: u64,
    pub rows: Map,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub number: u64,
    /// Drawn at each start of a server, so that it knows its own records. 0 in a server's last record.
    pub writer: u64,
    /// Set in a claim that follows a server which may still be running.
    pub is_fence: bool,
    /// The last time that was handed out, in microseconds since 1970.
    pub clock: u64,
    pub checkpoint: Checkpoint,
    /// Keys and their new values. `None` deletes.
    pub rows: Vec<(String, Option<Bytes>)>,
    /// Chunks and nodes that were too few for a pack of their own.
    pub blobs: Vec<(Hash, Bytes)>,
}

impl Record {
    /// Returns the bytes and their checksum.
    pub fn encode(&self) -> (Bytes, Hash) {
        let body = crate::encode(self);
        let checksum = Hash::of_chunk(&body);
        ([MAGIC, &checksum.0[..], &body].concat().into(), checksum)
    }

    pub fn decode(bytes: &[u8]) -> Result<(Self, Hash), Malformed> {
        match bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk) {
            Some((checksum, body)) if Hash::of_chunk(body).0 == *checksum => {
                Ok((crate::decode(body)?, Hash(*checksum)))
            }
            _ => Err(Malformed("its checksum does not match")),
        }
    }
}
