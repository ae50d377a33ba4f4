use std::{collections::HashSet, fs, path::Path, sync::Arc};

use parking_lot::{Condvar, Mutex};

use crate::{
    Error, Hooks, RepoKey, Result, Time, Transaction,
    blobs::{Blobs, Hold, Writer},
    journal::{Journal, Ticket, View},
    marker::Marker,
    objects::Objects,
    sorter::Sorter,
};

pub struct Pfs {
    pub journal: Journal,
    pub blobs: Arc<Blobs>,
    pub(crate) marker: Marker,
    scratch: Arc<Path>,
    pub(crate) hooks: Hooks,
    /// Held by a collection, check or backup. It has the record after which nothing was left to collect.
    pub(crate) upkeep: Mutex<Option<u64>>,
    locked: Mutex<HashSet<RepoKey>>,
    unlocked: Condvar,
}

/// While this is held, nobody else builds a tree for these repos.
pub(crate) struct RepoLock<'a> {
    pfs: &'a Pfs,
    repos: Vec<RepoKey>,
}

impl Drop for RepoLock<'_> {
    fn drop(&mut self) {
        self.pfs.locked.lock().retain(|repo| !self.repos.contains(repo));
        self.pfs.unlocked.notify_all();
    }
}

impl Pfs {
    /// `folder` holds the indexes and scratch files, and must not be in use by another process.
    pub fn open(objects: Objects, folder: &Path, hooks: Hooks) -> Result<Self> {
        let marker = Marker::of_store(&objects)?;
        fs::create_dir_all(folder)?;
        let blobs = Arc::new(Blobs::open(objects.into(), &folder.join("pack-index"))?);
        let journal = Journal::open(blobs.clone(), &folder.join("sled"))?;
        let (upkeep, locked, unlocked) = Default::default();
        Ok(Self { journal, blobs, marker, scratch: folder.into(), hooks, upkeep, locked, unlocked })
    }

    /// Tells this store from all others.
    pub fn id(&self) -> &str {
        &self.marker.id
    }

    pub fn restored_from(&self) -> Option<&str> {
        self.marker.restored_from.as_deref()
    }

    pub fn created(&self) -> Time {
        self.marker.created
    }

    pub fn writer(&self) -> Writer {
        Writer::new(self.blobs.clone())
    }

    pub fn hold(&self) -> Hold {
        self.blobs.holds.open(false)
    }

    /// Returns the local directory for indexes and caches.
    pub fn get_local_directory(&self) -> &Path {
        &self.scratch
    }

    pub fn sorter(&self) -> Sorter {
        Sorter::new(self.scratch.clone())
    }

    /// See [`Journal::read`].
    pub fn read<T>(&self, read: impl FnOnce(&View) -> T) -> T {
        self.journal.read(read)
    }

    /// Runs a transaction, opens the commits downstream of it, and returns once all is durable.
    pub fn transact<T, E: From<Error>>(
        &self,
        run: impl FnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let (value, ticket) = self.submit(run)?;
        ticket.wait()?;
        Ok(value)
    }

    /// The same without the wait.
    pub fn submit<T, E: From<Error>>(
        &self,
        run: impl FnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<(T, Ticket), E> {
        self.journal.submit(|txn| {
            let mut transaction = Transaction::new(txn, self.hooks);
            let value = run(&mut transaction)?;
            transaction.propagate()?;
            transaction.run_triggers()?;
            Ok(value)
        })
    }

    pub(crate) fn lock(&self, repos: Vec<RepoKey>) -> RepoLock<'_> {
        let mut locked = self.locked.lock();
        self.unlocked
            .wait_while(&mut locked, |locked| repos.iter().any(|repo| locked.contains(repo)));
        locked.extend(repos.iter().cloned());
        RepoLock { pfs: self, repos }
    }
}
