//! Chunks and nodes, found by hash.
//!
//! A blob moves one way: from a [`Writer`]'s buffer to a staged bundle, then into a journal record
//! (the tail) or a pack, and from the tail into a pack. Lookups go in the same order, so a blob that
//! moves during one is still found.

mod bundle;
pub(crate) mod hold;
mod index;
pub(crate) mod packs;
mod read;
pub(crate) mod run;
mod writer;

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use parking_lot::RwLock;
use quick_cache::{Weighter, sync::Cache};
use tusk_format::{Hash, node::Node, pack};

use self::{
    bundle::Bundle,
    hold::Holds,
    index::PackIndex,
    packs::{Pack, PackId, PackState, pack_name},
    run::Location,
};
pub use self::{
    hold::Hold,
    read::{Requested, Source},
    writer::{Sealed, Writer},
};
use crate::{Result, objects::Objects};

const NODE_CACHE_BYTES: u64 = 48 << 20;
const CACHED_BLOCKS: usize = 64;
/// Below this, handing work to other threads costs more than it saves.
pub(crate) const PARALLEL_BYTES: usize = 256 << 10;

#[derive(Clone)]
struct ByFootprint;

impl Weighter<Hash, Arc<Node>> for ByFootprint {
    fn weight(&self, _: &Hash, node: &Arc<Node>) -> u64 {
        node.footprint() as u64
    }
}

pub struct Blobs {
    pub(crate) objects: Arc<Objects>,
    pub(crate) index: PackIndex,
    pub(crate) holds: Holds,
    packs: RwLock<HashMap<PackId, Pack>>,
    staged: RwLock<Vec<Weak<Bundle>>>,
    /// The blobs of the records since the last checkpoint, with each one's record number.
    tail: RwLock<HashMap<Hash, (Bytes, u64)>>,
    nodes: Cache<Hash, Arc<Node>, ByFootprint>,
    blocks: Cache<(PackId, u64), Bytes>,
    nodes_read: AtomicU64,
    /// Each stream of reads has a clone, by which they are counted.
    pub(crate) streams: Arc<()>,
}

impl Blobs {
    /// Opens the store with no pack live. The journal says which are.
    pub(crate) fn open(objects: Arc<Objects>, index_folder: &Path) -> Result<Self> {
        Ok(Self {
            objects,
            index: PackIndex::open(index_folder)?,
            packs: RwLock::default(),
            holds: Holds::default(),
            staged: RwLock::default(),
            tail: RwLock::default(),
            nodes: Cache::with_weighter(8192, NODE_CACHE_BYTES, ByFootprint),
            blocks: Cache::new(CACHED_BLOCKS),
            nodes_read: 0.into(),
            streams: Arc::default(),
        })
    }

    /// Reads and writes of the object store, and visits to nodes, since the start.
    pub fn counters(&self) -> [u64; 3] {
        [&self.objects.reads, &self.objects.writes, &self.nodes_read]
            .map(|counter| counter.load(Relaxed))
    }

    pub(crate) fn locate(&self, hash: &Hash) -> Vec<Location> {
        // Locked first: a pack that is gone by now had its blobs indexed elsewhere before.
        let packs = self.packs.read();
        let mut locations = self.index.find(hash);
        locations.retain(|location| packs.contains_key(&location.pack));
        locations.sort_by_key(|location| !packs[&location.pack].is_reliable());
        locations
    }

    /// Whether it has a copy that is not known to be damaged.
    pub(crate) fn is_sound(&self, hash: &Hash) -> bool {
        let is_in_tail = self.tail.read().contains_key(hash);
        is_in_tail
            || self
                .locate(hash)
                .iter()
                .any(|location| self.pack(location.pack).is_some_and(|pack| !pack.is_damaged))
    }

    /// Whether a writer may leave this blob out, because it is durable or in a pack of its own. The
    /// writer's hold then keeps it.
    fn holds(&self, hash: &Hash, hold: &Hold) -> bool {
        let is_in = |location: &Location| match self.packs.read().get(&location.pack) {
            Some(pack) if pack.is_reliable() => {
                hold.keep_pack(location.pack);
                true
            }
            Some(pack) => pack.state == PackState::Staged && hold.has_pack(location.pack),
            None => false,
        };
        let is_in_tail = self.tail.read().contains_key(hash);
        is_in_tail || self.index.find(hash).iter().any(is_in)
    }

    /// Keeps a bundle readable for as long as someone holds it.
    fn stage(&self, bundle: Bundle) -> Arc<Bundle> {
        let bundle = Arc::new(bundle);
        let mut staged = self.staged.write();
        staged.retain(|bundle| bundle.strong_count() > 0);
        staged.push(Arc::downgrade(&bundle));
        bundle
    }

    fn upload(&self, pack: PackId, bundle: &Arc<Bundle>) -> Result<()> {
        let footer =
            pack::encode_footer(bundle.blobs().map(|(hash, blob)| (hash, blob.len() as u32)));
        let table = pack::decode_table(&footer)?;
        self.objects.put(&pack_name(pack), vec![bundle.bytes(), footer])?;

        self.index.add(pack, table)
    }

    fn discard(&self, packs: &[PackId]) {
        if !packs.is_empty() {
            packs.iter().for_each(|pack| _ = self.packs.write().remove(pack));
            let names = packs.iter().copied().map(pack_name).collect();
            // This runs in a drop, perhaps on an async thread, where waiting on a runtime would panic.
            std::thread::scope(|scope| _ = scope.spawn(|| self.objects.discard(names)));
        }
    }

    /// Makes the next reads see the store as it is.
    pub(crate) fn drop_caches(&self) {
        self.nodes.clear();
        self.blocks.clear();
        self.objects.forget(&Vec::from_iter(self.packs().into_keys().map(pack_name)));
    }

    pub(crate) fn extend_tail(&self, record: u64, blobs: Vec<(Hash, Bytes)>) {
        self.tail.write().extend(blobs.into_iter().map(|(hash, blob)| (hash, (blob, record))));
    }

    /// In the order of their records.
    pub(crate) fn tail(&self) -> Vec<(Hash, Bytes)> {
        let tail = self.tail.read();
        let mut blobs: Vec<_> = tail.iter().collect();
        blobs.sort_by_key(|(_, (_, number))| *number);
        blobs.into_iter().map(|(hash, (blob, _))| (*hash, blob.clone())).collect()
    }

    pub(crate) fn trim_tail(&self, record: u64) {
        self.tail.write().retain(|_, (_, number)| *number > record);
    }
}
