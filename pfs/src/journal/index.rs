//! The current rows, in sled. It is never the only copy.

use std::{collections::BTreeMap, ops::Bound, path::Path};

use bytes::Bytes;
use tusk_format::Hash;

use super::Order;
use crate::Result;

/// Sorts before every row.
const APPLIED: &[u8] = b"\0applied";
const CACHE_BYTES: u64 = 16 << 20;

/// A record's number and checksum. The checksum ties the index to one history of one store.
pub type Position = (u64, Hash);

pub struct Index(sled::Db);

impl Index {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self(sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).open()?))
    }

    pub fn open_empty(folder: &Path) -> Result<Self> {
        if folder.exists() {
            std::fs::remove_dir_all(folder)?;
        }
        Self::open(folder)
    }

    pub fn applied(&self) -> Option<Position> {
        tusk_format::decode(&self.0.get(APPLIED).ok()??).ok()
    }

    pub fn apply<'a>(
        &self,
        rows: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
        position: Option<Position>,
    ) -> Result<()> {
        // A sled batch would write to the disk at once. This way an index that a crash has caught halfway has no
        // position, and is rebuilt.
        self.0.remove(APPLIED)?;
        for (key, value) in rows {
            match value {
                Some(value) => self.0.insert(key, value)?,
                None => self.0.remove(key)?,
            };
        }
        position
            .map(|position| self.0.insert(APPLIED, tusk_format::encode(&position)))
            .transpose()?;
        Ok(())
    }

    pub fn flush(&self) -> Result<()> {
        Ok(self.0.flush().map(drop)?)
    }

    pub fn get(&self, key: &str) -> Result<Option<sled::IVec>> {
        Ok(self.0.get(key)?)
    }

    pub fn range(
        &self,
        range: (Bound<String>, Bound<String>),
        order: Order,
        limit: usize,
    ) -> Result<BTreeMap<String, Bytes>> {
        let own = |row: sled::Result<(sled::IVec, sled::IVec)>| {
            let (key, value) = row?;
            Ok((String::from_utf8_lossy(&key).into_owned(), Bytes::from_owner(value)))
        };
        match order {
            Order::Ascending => self.0.range(range).take(limit).map(own).collect(),
            Order::Descending => self.0.range(range).rev().take(limit).map(own).collect(),
        }
    }
}
