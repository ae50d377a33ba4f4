//! Finds every blob that rows lead to.
//!
//! The walk goes level by level, and sorts each level by where its nodes lie. So it reads packs
//! forwards in few requests, and a level of any size spills to disk.

use std::{
    collections::{BTreeMap, HashSet},
    mem::replace,
};

use bytes::Bytes;
use itertools::Itertools;
use tusk_format::{Hash, content::decode_list, node::Node};

use super::census::{Census, Marked};
use crate::{
    Error, Pfs, Result, Root, Values,
    blobs::{Source, run::Location},
    content,
    map::{self, Map},
    sorter::Sorter,
};

const NODES_AT_ONCE: usize = 2048;

/// A place in `Marker::owners`. What only a hold leads to has none: it may never have become durable.
type Owner = Option<u32>;

pub struct Marker<'a> {
    pfs: &'a Pfs,
    pub census: Census,
    /// The next level.
    frontier: Sorter,
    /// Held nodes that are in no pack, and were followed.
    unpacked: HashSet<Root>,
    /// The first two parts of the rows' keys, such as `commit/REPO`.
    owners: Vec<String>,
    /// How many blobs could not be found or followed, by the owner that led to each first.
    pub lost: BTreeMap<String, u64>,
}

fn hash_of(root: Root) -> Hash {
    match root {
        Root::Content(content) | Root::Value(content, _) => content.hash,
        Root::Map(map, _) => map.hash,
    }
}

impl<'a> Marker<'a> {
    pub fn new(pfs: &'a Pfs, census: Census) -> Self {
        let (unpacked, owners, lost) = Default::default();
        Self { pfs, census, frontier: pfs.sorter(), unpacked, owners, lost }
    }

    /// Marks a checkpoint's map, and all that the rows in it lead to whose keys pass the test.
    pub fn mark_rows(&mut self, rows: Map, counts: impl Fn(&str) -> bool) -> Result<()> {
        let owner = self.owner("journal");
        self.reach(Root::Map(rows, Values::Nothing), owner)?;
        for row in map::scan(&*self.pfs.blobs, rows, b"") {
            let row = row?;
            let key = String::from_utf8_lossy(&row.key);
            for root in Root::of_row(&self.pfs.hooks, &key, &row.value)?
                .into_iter()
                .filter(|_| counts(&key))
            {
                let owner = self.owner(&key.split('/').take(2).join("/"));
                self.reach(root, owner)?;
            }
        }
        self.drain()
    }

    pub fn mark_held(&mut self, roots: HashSet<Root>) -> Result<()> {
        roots.into_iter().try_for_each(|root| self.reach(root, None))?;
        self.drain()
    }

    fn owner(&mut self, name: &str) -> Owner {
        if self.owners.last().is_none_or(|last| last != name) {
            self.owners.push(name.into());
        }
        Some(self.owners.len() as u32 - 1)
    }

    fn lose(&mut self, owner: Owner) {
        if let Some(owner) = owner {
            *self.lost.entry(self.owners[owner as usize].clone()).or_default() += 1;
        }
    }

    fn reach(&mut self, root: Root, owner: Owner) -> Result<()> {
        let (values, has_parts) = match root {
            Root::Content(content) if content.size == 0 => return Ok(()),
            Root::Map(map, _) if map.is_empty() => return Ok(()),
            Root::Content(content) => (Values::Nothing, content.height > 0),
            Root::Map(_, values) => (values, true),
            Root::Value(content, values) => {
                self.reach(Root::Content(content), owner)?;
                (values, true)
            }
        };
        let Location { pack, offset, .. } = match self.census.mark(&hash_of(root), values.bit()) {
            Marked::Newly(location) if has_parts => location,
            Marked::Nowhere if owner.is_some() => {
                self.lose(owner);
                return Ok(());
            }
            Marked::Nowhere if has_parts && self.unpacked.insert(root) => Location::default(),
            _ => return Ok(()),
        };
        self.frontier
            .push(&[&pack.to_be_bytes()[..], &offset.to_be_bytes()].concat(), &(root, owner))
    }

    fn drain(&mut self) -> Result<()> {
        let source: &dyn Source = &*self.pfs.blobs;
        loop {
            let level = replace(&mut self.frontier, self.pfs.sorter()).finish()?;
            if level.count() == 0 {
                return Ok(());
            }
            for pairs in &level.pairs().chunks(NODES_AT_ONCE) {
                self.pfs.journal.closed().map_or(Ok(()), Err)?;
                let batch: Vec<(Root, Owner)> = pairs
                    .map(|pair| Ok::<_, Error>(tusk_format::decode(&pair?.1)?))
                    .try_collect()?;
                let nodes = batch.iter().filter(|(root, _)| !matches!(root, Root::Value(..)));
                let mut nodes = source
                    .request(nodes.map(|(root, _)| hash_of(*root)).collect())
                    .wait()
                    .into_iter();
                for (root, owner) in batch {
                    let bytes = match root {
                        Root::Value(content, _) => content::read_all(source, content),
                        _ => nodes.next().expect("each hash has an answer"),
                    };
                    match bytes.and_then(|bytes| self.follow(root, bytes, owner)) {
                        Err(Error::Damaged(_)) => self.lose(owner),
                        followed => followed?,
                    }
                }
            }
        }
    }

    fn follow(&mut self, root: Root, bytes: Bytes, owner: Owner) -> Result<()> {
        let values = match root {
            Root::Content(_) => {
                return decode_list(&bytes)?
                    .into_iter()
                    .try_for_each(|part| self.reach(Root::Content(part), owner));
            }
            Root::Value(_, values) => return self.follow_value(values, &bytes, owner),
            Root::Map(_, values) => values,
        };
        let node = Node::decode(bytes)?;
        (0..node.entry_count()).try_for_each(|index| match node.entry(index) {
            _ if node.level() > 0 => self.reach(Root::Map(node.child(index)?, values), owner),
            entry if entry.spilled => {
                self.reach(Root::Value(tusk_format::decode(entry.value)?, values), owner)
            }
            entry => self.follow_value(values, entry.value, owner),
        })
    }

    fn follow_value(&mut self, values: Values, value: &[u8], owner: Owner) -> Result<()> {
        values
            .roots(&self.pfs.hooks, value)?
            .into_iter()
            .try_for_each(|root| self.reach(root, owner))
    }
}
