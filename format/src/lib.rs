//! Tusk's stored format, with no I/O. `docs/format.md` describes the bytes.
//!
//! Whatever changes a hash or a boundary here changes the format, and golden tests pin both.

pub mod blob;
pub mod chunker;
pub mod content;
mod hash;
pub mod node;
pub mod pack;
pub mod record;

pub use content::Content;
pub use hash::Hash;

/// The version that a new store is marked with.
pub const VERSION: u32 = 1;

/// Stored bytes are not what was written.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

impl From<postcard::Error> for Malformed {
    fn from(_: postcard::Error) -> Self {
        Self("a stored value does not decode")
    }
}

/// The compact encoding of values in nodes and records.
pub fn encode<T: serde::Serialize + ?Sized>(value: &T) -> Vec<u8> {
    postcard::to_extend(value, Vec::with_capacity(64)).expect("writing to a Vec cannot fail")
}

pub fn decode<'a, T: serde::Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Malformed> {
    Ok(postcard::from_bytes(bytes)?)
}
