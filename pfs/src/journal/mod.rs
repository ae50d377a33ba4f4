//! The store's mutable state: ordered rows, changed in atomic transactions.
//!
//! Transactions run one at a time, each seeing those before it. One thread writes all that are
//! waiting as the next numbered record, and only then shows them to readers and answers their
//! callers. If the put fails, so does every transaction that could have seen its rows.

mod checkpoint;
mod index;
mod log;
mod ownership;
mod view;
mod watch;

use std::{
    mem::take,
    ops::Deref,
    path::Path,
    sync::{Arc, OnceLock},
    thread::JoinHandle,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, RwLock};
use serde::Serialize;
use tusk_format::record::Checkpoint;

use self::{checkpoint::Backlog, index::Index, log::Log, view::Rows, watch::Watchers};
pub(crate) use self::{
    checkpoint::Basis,
    log::{JOURNAL, pack_rows},
};
pub use self::{
    ownership::has_foreign_writer,
    view::{Order, View, parse},
    watch::Watch,
};
use crate::{
    Error, Result, Time,
    blobs::{
        Blobs, Sealed,
        packs::{PackRow, pack_key},
    },
};

/// How often an idle server looks whether another has taken the store.
const FENCE_CHECK: Duration = Duration::from_secs(5);

/// Watchers of this key hear when the journal closes.
pub const CLOSED: &str = "closed";

pub struct Journal {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    index: Index,
    blobs: Arc<Blobs>,
    backlog: Arc<Mutex<Backlog>>,
    checkpointing: Mutex<()>,
    /// Held for writing while a record is applied, so that a reader sees all of it or none.
    visible: RwLock<()>,
    queue: Mutex<Queue>,
    queued: Condvar,
    watchers: Arc<Watchers>,
}

#[derive(Default)]
struct Queue {
    next: Batch,
    writing: Option<Arc<Batch>>,
    clock: u64,
    closed: Option<Error>,
}

impl Queue {
    /// For all that is queued or being written.
    fn ticket(&self) -> Ticket {
        let last = if self.next.is_empty() { self.writing.as_deref() } else { Some(&self.next) };
        Ticket(last.map(|batch| batch.outcome.clone()))
    }
}

#[derive(Default)]
struct Batch {
    rows: Rows,
    sealed: Vec<Arc<Sealed>>,
    checkpoint: Option<Checkpoint>,
    outcome: Arc<OnceLock<Result<()>>>,
}

impl Batch {
    fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.sealed.is_empty() && self.checkpoint.is_none()
    }
}

/// A transaction that has its place in the order, but may not be durable yet.
#[must_use]
pub struct Ticket(Option<Arc<OnceLock<Result<()>>>>);

impl Ticket {
    pub fn wait(self) -> Result<()> {
        self.0.map_or(Ok(()), |outcome| outcome.wait().clone())
    }
}

pub struct Txn<'a> {
    view: View<'a>,
    sealed: Vec<Arc<Sealed>>,
    checkpoint: Option<Checkpoint>,
    clock: u64,
}

impl<'a> Deref for Txn<'a> {
    type Target = View<'a>;

    fn deref(&self) -> &View<'a> {
        &self.view
    }
}

impl Txn<'_> {
    pub fn put(&mut self, key: String, value: &impl Serialize) {
        let json = serde_json::to_vec(value).expect("rows have a JSON form");
        self.view.own.insert(key, Some(json.into()));
    }

    pub fn delete(&mut self, key: String) {
        self.view.own.insert(key, None);
    }

    pub fn delete_below(&mut self, prefix: &str) -> Result<()> {
        self.keys(prefix)?.into_iter().for_each(|key| self.delete(format!("{prefix}{key}")));
        Ok(())
    }

    /// Makes blobs durable together with the rows that name them.
    pub fn attach(&mut self, sealed: Arc<Sealed>) {
        sealed.packs.iter().for_each(|&pack| self.put(pack_key(pack), &PackRow::default()));
        if !(sealed.packs.is_empty() && sealed.inline().len() == 0) {
            self.sealed.push(sealed);
        }
    }

    /// A time later than any given before, even if the system clock went back.
    pub fn now(&mut self) -> Time {
        self.clock = Time::now().0.max(self.clock + 1);
        Time(self.clock)
    }
}

impl Journal {
    /// Brings the index in `folder` up to date, and takes the store from any other server.
    pub(crate) fn open(blobs: Arc<Blobs>, folder: &Path) -> Result<Self> {
        let (log, index) = Log::recover(blobs.clone(), folder)?;
        let shared = Arc::new(Shared {
            index,
            blobs,
            backlog: log.backlog.clone(),
            checkpointing: Mutex::default(),
            visible: RwLock::default(),
            queue: Queue { clock: log.clock, ..Queue::default() }.into(),
            queued: Condvar::new(),
            watchers: Arc::default(),
        });

        let writer = shared.clone();
        let thread = std::thread::Builder::new()
            .name("journal".into())
            .spawn(move || writer.write_all(log))?;
        // Processes that only read, or that end before a checkpoint lands, leave records behind too.
        shared.checkpoint_if_due();
        Ok(Self { shared, thread: Some(thread).into() })
    }

    /// Reads durable rows, which do not change meanwhile. Keep it short, and do not nest it.
    pub fn read<T>(&self, read: impl FnOnce(&View) -> T) -> T {
        let _stable = self.shared.visible.read();
        read(&View::new(&self.shared.index, [None, None]))
    }

    /// Reads what the next transaction would see, which may yet fail to become durable.
    pub(crate) fn peek<T>(&self, read: impl FnOnce(&View) -> T) -> T {
        read(&self.shared.view(&self.shared.queue.lock()))
    }

    /// Runs a transaction and queues its changes. An error from it changes nothing.
    pub fn submit<T, E: From<Error>>(
        &self,
        run: impl FnOnce(&mut Txn) -> Result<T, E>,
    ) -> Result<(T, Ticket), E> {
        self.shared.submit(run)
    }

    /// Writes a record. Once that has worked the store is up, this server still has it, and no write
    /// that seemed to fail before can land any more.
    pub fn probe(&self) -> Result<()> {
        let write = || {
            let ((), ticket) = self.submit(|txn| {
                txn.delete("probe".into());
                Ok::<_, Error>(())
            })?;
            ticket.wait()
        };
        // The first try may only have found such a write.
        write().or_else(|_| write())
    }

    /// Moves all rows and blobs so far into packs.
    pub(crate) fn checkpoint(&self, basis: Basis) -> Result<Checkpoint> {
        self.shared.checkpoint_now(basis)
    }

    /// The last record's number, if all since record `after` have changed only keys with these prefixes.
    pub(crate) fn last_record_if_only(&self, prefixes: &[&str], after: u64) -> Option<u64> {
        let backlog = self.shared.backlog.lock();
        let mut rows = backlog
            .records
            .iter()
            .filter(|record| record.number > after)
            .flat_map(|record| record.rows.iter());
        let is_quiet = backlog.checkpoint.number == after
            && rows.all(|(key, _)| prefixes.iter().any(|prefix| key.starts_with(prefix)));
        backlog.records.back().map(|record| record.number).filter(|_| is_quiet)
    }

    pub(crate) fn last_record(&self) -> u64 {
        self.shared.backlog.lock().records.back().map_or(0, |record| record.number)
    }

    /// Calls `notify` after each durable change to `key`, or to a key below it if it ends in `/`.
    pub fn watch(&self, key: String, notify: impl Fn() + Send + Sync + 'static) -> Watch {
        self.shared.watchers.add(key, Box::new(notify))
    }

    /// Tells the watchers of `key` of a change that is in no row.
    pub fn announce(&self, key: &str) {
        self.shared.watchers.notify([key].into_iter());
    }

    /// Why the journal takes no more transactions, if it does not.
    pub fn closed(&self) -> Option<Error> {
        self.shared.queue.lock().closed.clone()
    }

    /// Writes what is queued, and refuses all later transactions.
    pub fn close(&self) {
        self.shared
            .queue
            .lock()
            .closed
            .get_or_insert(Error::Closed("the server is stopping".into()));
        self.shared.queued.notify_one();
        if let Some(thread) = self.thread.lock().take() {
            thread.join().expect("the journal's thread does not panic");
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn view<'a>(&'a self, queue: &'a Queue) -> View<'a> {
        View::new(
            &self.index,
            [Some(&queue.next.rows), queue.writing.as_ref().map(|batch| &batch.rows)],
        )
    }

    fn submit<T, E: From<Error>>(
        &self,
        run: impl FnOnce(&mut Txn) -> Result<T, E>,
    ) -> Result<(T, Ticket), E> {
        let mut queue = self.queue.lock();
        queue.closed.clone().map_or(Ok(()), Err)?;
        let mut txn = Txn {
            view: self.view(&queue),
            sealed: Vec::new(),
            checkpoint: None,
            clock: queue.clock,
        };
        let value = match run(&mut txn) {
            Ok(value) => value,
            // A refusal holds only if the rows that it saw become durable.
            Err(error) => {
                let ticket = queue.ticket();
                drop(queue);
                return Err(ticket.wait().map_or_else(E::from, |()| error));
            }
        };
        let Txn { view: View { own, .. }, sealed, checkpoint, clock } = txn;

        queue.clock = clock;
        sealed.iter().for_each(|sealed| sealed.keep());
        queue.next.sealed.extend(sealed);
        queue.next.rows.extend(own);
        queue.next.checkpoint = checkpoint.or(queue.next.checkpoint);
        // Even a transaction that changed nothing depends on the rows that it saw.
        let ticket = queue.ticket();
        if !queue.next.is_empty() {
            self.queued.notify_one();
        }
        Ok((value, ticket))
    }

    fn write_all(self: Arc<Self>, mut log: Log) {
        let (mut checkpointer, mut is_well) = (None::<JoinHandle<()>>, true);
        loop {
            let mut queue = self.queue.lock();
            let idle = |queue: &mut Queue| queue.next.is_empty() && queue.closed.is_none();
            self.queued.wait_while_for(&mut queue, idle, FENCE_CHECK);
            if queue.next.is_empty() && queue.closed.is_some() {
                break;
            }
            let (batch, clock) = (Arc::new(take(&mut queue.next)), queue.clock);
            queue.writing = (!batch.is_empty()).then(|| batch.clone());
            drop(queue);

            let outcome =
                if batch.is_empty() { log.check(&self) } else { log.append(&self, &batch, clock) };
            let mut queue = self.queue.lock();
            queue.writing = None;
            if let Err(error) = &outcome {
                _ = take(&mut queue.next).outcome.set(outcome.clone());
                if matches!(error, Error::Closed(_)) {
                    queue.closed = Some(error.clone());
                }
            }
            drop(queue);
            is_well = outcome.is_ok() && (is_well || !batch.is_empty());
            _ = batch.outcome.set(outcome);

            if !batch.is_empty()
                && checkpointer.as_ref().is_none_or(JoinHandle::is_finished)
                && self.backlog.lock().is_due()
            {
                let shared = self.clone();
                checkpointer = Some(std::thread::spawn(move || shared.checkpoint_if_due()));
            }
        }
        checkpointer.into_iter().for_each(|thread| _ = thread.join());
        log.close(&self.index, is_well);
        self.watchers.notify([CLOSED].into_iter());
    }
}
