//! The one secret that a server keeps outside its store.

use serde::Serialize;
use tusk_format::Hash;

#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(secret: &str) -> Self {
        Self(blake3::derive_key("tusk 2027-01 server key", secret.as_bytes()))
    }

    /// A secret for one purpose and subject, which tells nothing of any other.
    pub fn derive(&self, purpose: &str, subject: &impl Serialize) -> Hash {
        Hash(blake3::keyed_hash(&self.0, &tusk_format::encode(&(purpose, subject))).into())
    }
}
