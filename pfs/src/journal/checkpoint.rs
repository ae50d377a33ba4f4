//! Folds recent records into the map of all rows, and their blobs into a pack, so that they can go.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
};

use bytes::Bytes;
use tusk_format::{blob::Encoded, record::Checkpoint};

use super::{Order, Shared, log::JOURNAL};
use crate::{
    Error, Result,
    blobs::Writer,
    map::{Editor, Map},
    objects::numbered,
};

/// These two bound the replay at start-up, and the memory of the tail.
const CHECKPOINT_RECORDS: usize = 256;
const CHECKPOINT_BYTES: usize = 8 << 20;

/// A record that no checkpoint has replaced yet.
#[derive(Clone)]
pub struct Recent {
    pub number: u64,
    pub rows: Arc<[(String, Option<Bytes>)]>,
    pub is_fence: bool,
    pub bytes: usize,
}

#[derive(Clone, Default)]
pub struct Backlog {
    pub checkpoint: Checkpoint,
    /// From the checkpoint's own record on, which is kept so that an index can be checked against it.
    pub records: VecDeque<Recent>,
}

impl Backlog {
    pub fn is_due(&self) -> bool {
        let bytes: usize = self.records.iter().skip(1).map(|recent| recent.bytes).sum();
        self.records.len() > CHECKPOINT_RECORDS || bytes > CHECKPOINT_BYTES
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    /// The checkpoint before. The result is exactly the rows after its record.
    Previous,
    /// The server's own index, for when the checkpoint before may be damaged. The result can also
    /// have later changes, which a replay repeats to no harm.
    Index,
}

impl Shared {
    /// A failure loses nothing, and the next record brings another try.
    pub(super) fn checkpoint_if_due(&self) {
        let _alone = self.checkpointing.lock();
        if self.backlog.lock().is_due() {
            match self.write_checkpoint(&self.essential_writer(), Basis::Previous) {
                Ok(_) | Err(Error::Closed(_)) => {}
                Err(error) => tracing::warn!("cannot write a checkpoint: {error}"),
            }
        }
    }

    pub(super) fn checkpoint_now(&self, basis: Basis) -> Result<Checkpoint> {
        let (_alone, writer) = (self.checkpointing.lock(), self.essential_writer());
        let checkpoint = self.write_checkpoint(&writer, basis)?;
        // The caller marks this checkpoint itself, and can so free what is dead in its pack at once.
        writer.hold.renounce();
        Ok(checkpoint)
    }

    fn essential_writer(&self) -> Writer {
        let mut writer = Writer::new(self.blobs.clone());
        writer.is_essential = true;
        writer
    }

    fn write_checkpoint(&self, writer: &Writer, basis: Basis) -> Result<Checkpoint> {
        // With no record half applied, the index has at least these.
        let backlog = {
            let _stable = self.visible.read();
            self.backlog.lock().clone()
        };
        for (hash, blob) in self.blobs.tail() {
            Encoded::stored(&blob)
                .into_iter()
                .for_each(|encoded| writer.add_encoded(hash, encoded));
        }
        let rows = match basis {
            Basis::Previous => edited(writer, &backlog)?,
            Basis::Index => self.rebuilt(writer)?,
        };
        let checkpoint = Checkpoint {
            number: backlog.records.back().expect("the claim is a record").number,
            rows,
        };
        let sealed = writer.seal_inlining(0)?;
        let ((), ticket) = self.submit(|txn| {
            txn.attach(sealed);
            txn.checkpoint = Some(checkpoint);
            Ok::<_, Error>(())
        })?;
        ticket.wait()?;

        let pairs = backlog.records.iter().zip(backlog.records.iter().skip(1));
        let spent = pairs.filter(|(record, next)| !record.is_fence && !next.is_fence);
        self.blobs
            .objects
            .discard(spent.map(|(record, _)| numbered(JOURNAL, record.number)).collect());
        Ok(checkpoint)
    }

    fn rebuilt(&self, writer: &Writer) -> Result<Map> {
        let (mut rows, mut start) =
            (Editor::new(writer, Map::default())?, Bound::Included(" ".to_owned()));
        loop {
            let mut page = self.index.range((start, Bound::Unbounded), Order::Ascending, 1024)?;
            page.iter().try_for_each(|(key, value)| rows.set(key.as_bytes(), Some(value)))?;
            let Some((last, _)) = page.pop_last() else { return rows.finish() };
            start = Bound::Excluded(last);
        }
    }
}

fn edited(writer: &Writer, backlog: &Backlog) -> Result<Map> {
    let changes: BTreeMap<_, _> = backlog
        .records
        .iter()
        .flat_map(|record| record.rows.iter())
        .map(|(key, value)| (key, value))
        .collect();
    let mut rows = Editor::new(writer, backlog.checkpoint.rows)?;
    for (key, value) in changes {
        rows.set(key.as_bytes(), value.as_deref())?;
    }
    rows.finish()
}
