//! Collects new blobs and uploads them as packs.
//!
//! Nothing written here counts until a journal record carries the [`Sealed`] result. Packs that
//! never reach a record are deleted again.

use std::{
    collections::{HashSet, VecDeque},
    mem::take,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tusk_format::{Content, Hash, blob::Encoded};

use super::{
    Blobs, Hold, Source,
    bundle::Bundle,
    packs::{Pack, PackId},
};
use crate::{Error, Result};

const UPLOADS_IN_FLIGHT: usize = 3;
/// Up to this much rides inside the journal record, so that a small change costs one put.
const INLINE_BYTES: usize = 256 << 10;

pub struct Writer {
    blobs: Arc<Blobs>,
    /// Keeps the packs that it wrote or relies on. Its user adds the structures that it builds on.
    pub hold: Hold,
    /// Whether it may use the last of a disk.
    pub(crate) is_essential: bool,
    is_dry_run: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    chunks: Bundle,
    /// Never in a pack with chunks: a listing reads no file data, and damage to data leaves the
    /// names of its files, so that an upload can heal them.
    nodes: Bundle,
    uploads: VecDeque<(Arc<Bundle>, JoinHandle<Result<()>>)>,
    packs: HashSet<PackId>,
    /// Once an upload has failed, blobs are missing, so nothing may be sealed.
    failure: Option<Error>,
    /// In a dry run, everything that was sealed, which no journal record will retain.
    retained: Vec<Arc<Sealed>>,
}

/// Blobs that are ready for a journal record.
pub struct Sealed {
    blobs: Arc<Blobs>,
    pub(crate) packs: Vec<PackId>,
    inline: Arc<Bundle>,
    kept: AtomicBool,
}

impl Source for Writer {
    fn blobs(&self) -> &Blobs {
        &self.blobs
    }

    fn buffered(&self, hash: &Hash) -> Option<Bytes> {
        let state = self.state.lock();
        state.nodes.get(hash).or_else(|| state.chunks.get(hash))
    }
}

impl Writer {
    pub fn new(blobs: Arc<Blobs>) -> Self {
        Self {
            hold: blobs.holds.open(true),
            blobs,
            is_essential: false,
            is_dry_run: false,
            state: Mutex::default(),
        }
    }

    /// Creates a writer for a transaction that will be aborted. Its blobs stay readable until it is
    /// dropped, and it uploads only full packs.
    pub fn for_dry_run(blobs: Arc<Blobs>) -> Self {
        let mut writer = Self::new(blobs);
        writer.is_dry_run = true;
        writer
    }

    fn has_in_memory(&self, hash: &Hash) -> bool {
        let state = self.state.lock();
        let uploading = state.uploads.iter().map(|(bundle, _)| &**bundle);
        [&state.chunks, &state.nodes]
            .into_iter()
            .chain(uploading)
            .any(|bundle| bundle.contains(hash))
    }

    fn holds(&self, hash: &Hash) -> bool {
        self.has_in_memory(hash) || self.blobs.holds(hash, &self.hold)
    }

    /// Whether the next seal will carry the blob.
    pub(crate) fn has_unsealed(&self, hash: &Hash) -> bool {
        self.has_in_memory(hash)
            || self
                .blobs
                .locate(hash)
                .iter()
                .any(|location| self.state.lock().packs.contains(&location.pack))
    }

    /// Hashes a chunk, and encodes it if it is new. Any number of threads can do this at once.
    pub(crate) fn prepare_chunk(&self, chunk: Bytes) -> (Content, Option<Encoded>) {
        let content = Content::of_chunk(&chunk);
        (content, (!self.holds(&content.hash)).then(|| Encoded::chunk(chunk)))
    }

    pub(crate) fn add_node(&self, hash: Hash, node: Vec<u8>) {
        if !self.holds(&hash) {
            self.add_encoded(hash, Encoded::node(node.into()));
        }
    }

    pub(crate) fn add_encoded(&self, hash: Hash, encoded: Encoded) {
        let mut state = self.state.lock();
        let bundle = if encoded.is_node() { &mut state.nodes } else { &mut state.chunks };
        bundle.add(hash, encoded.kind, &encoded.bytes);
        if bundle.is_full() {
            let full = take(bundle);
            self.upload(&mut state, full);
        }
    }

    fn upload(&self, state: &mut State, bundle: Bundle) {
        state.wait_for_uploads(UPLOADS_IN_FLIGHT - 1);
        if !self.is_essential
            && let Err(error) =
                self.blobs.objects.check_room(bundle.size() * (state.uploads.len() + 1))
        {
            state.failure.get_or_insert(error);
        }
        if state.failure.is_some() {
            return;
        }
        let (pack, bundle) = (rand::random_range(1..=u64::MAX), self.blobs.stage(bundle));
        let (blobs, sent) = (self.blobs.clone(), bundle.clone());
        // Known before it is in the store, so that no collection takes it for an orphan.
        self.blobs.packs.write().insert(pack, Pack::STAGED);
        self.hold.keep_pack(pack);
        state.packs.insert(pack);
        state.uploads.push_back((bundle, std::thread::spawn(move || blobs.upload(pack, &sent))));
    }

    /// Reports an upload that has failed, so that a long write can stop early.
    pub fn check(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Takes all that was written so far. The writer can go on, provided that the result is recorded.
    pub fn seal(&self) -> Result<Arc<Sealed>> {
        if !self.is_dry_run {
            return self.seal_inlining(INLINE_BYTES);
        }
        let sealed = self.seal_inlining(usize::MAX)?;
        self.state.lock().retained.push(sealed.clone());
        Ok(sealed)
    }

    pub(crate) fn seal_inlining(&self, limit: usize) -> Result<Arc<Sealed>> {
        let mut state = self.state.lock();
        let mut rest = Bundle::default();
        for bundle in [take(&mut state.nodes), take(&mut state.chunks)] {
            if rest.size() + bundle.size() > limit {
                self.upload(&mut state, bundle)
            } else {
                rest.append(&bundle)
            }
        }
        state.wait_for_uploads(0);
        state.failure.clone().map_or(Ok(()), Err)?;
        Ok(Arc::new(Sealed {
            blobs: self.blobs.clone(),
            packs: state.packs.drain().collect(),
            inline: self.blobs.stage(rest),
            kept: AtomicBool::new(false),
        }))
    }
}

impl State {
    fn wait_for_uploads(&mut self, leave: usize) {
        while self.uploads.len() > leave
            || self.uploads.front().is_some_and(|(_, upload)| upload.is_finished())
        {
            let (_bundle, upload) = self.uploads.pop_front().expect("the loop checked");
            if let Err(error) = upload.join().expect("an upload does not panic") {
                self.failure.get_or_insert(error);
            }
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        state.wait_for_uploads(0);
        self.blobs.discard(&Vec::from_iter(state.packs.drain()));
    }
}

impl Sealed {
    pub(crate) fn inline(&self) -> impl ExactSizeIterator<Item = (Hash, Bytes)> {
        self.inline.blobs().map(|(hash, blob)| (hash, Bytes::copy_from_slice(blob)))
    }

    /// From here on a record may name the packs, even if its put seems to fail.
    pub(crate) fn keep(&self) {
        self.kept.store(true, Ordering::Relaxed);
    }
}

impl Drop for Sealed {
    fn drop(&mut self) {
        if *self.kept.get_mut() {
            self.blobs.doubt(&self.packs)
        } else {
            self.blobs.discard(&self.packs)
        }
    }
}
