//! The numbered records in the object store.
//!
//! A record is made with a create-only put, so of two servers only one can write the next. A
//! starting server writes an empty record, its claim. Unless the server before said farewell, the
//! claim is a fence: however long that server has stalled, it will write the claim's number next, or
//! the one before if it missed the answer to its last put. So those two are emptied but never deleted.

use std::{path::Path, sync::Arc};

use bytes::Bytes;
use itertools::Itertools;
use parking_lot::Mutex;
use tusk_format::{Hash, record::Record};

use super::{
    Batch, Shared, View,
    checkpoint::{Backlog, Recent},
    index::Index,
    ownership::register_writer_id,
    view::parse,
};
use crate::{
    Error, Result,
    blobs::{
        Blobs,
        packs::{PACK_ROWS, PACKS, PackId, PackRow},
    },
    map,
    objects::{numbered, parse_number},
};

pub const JOURNAL: &str = "journal";
const CLAIM_TRIES: usize = 20;
/// The writer of a record after which its server writes no other.
pub(super) const NOBODY: u64 = 0;

pub(super) fn decode(number: u64, bytes: &[u8]) -> Result<(Record, Hash)> {
    Record::decode(bytes).map_err(|why| {
        Error::Damaged(format!(
            "{}: {why}; restore the store from a backup",
            numbered(JOURNAL, number)
        ))
    })
}

/// The packs that a record adds, changes or retires.
pub fn pack_rows(record: &Record) -> Result<Vec<(PackId, Option<PackRow>)>> {
    let rows = record
        .rows
        .iter()
        .filter_map(|(key, value)| Some((parse_number(key.strip_prefix(PACK_ROWS)?)?, key, value)));
    rows.map(|(pack, key, value)| {
        Ok((pack, value.as_ref().map(|json| parse(key, json)).transpose()?))
    })
    .collect()
}

pub struct Log {
    blobs: Arc<Blobs>,
    pub backlog: Arc<Mutex<Backlog>>,
    writer: u64,
    last: u64,
    pub clock: u64,
}

impl Log {
    pub fn recover(blobs: Arc<Blobs>, folder: &Path) -> Result<(Self, Index)> {
        let mut log = Self {
            blobs,
            backlog: Arc::default(),
            writer: register_writer_id(folder),
            last: 0,
            clock: 0,
        };
        let claim = log.claim()?;
        let numbers = claim.checkpoint.number.max(1)..=claim.number;
        let names = numbers.clone().map(|number| numbered(JOURNAL, number)).collect_vec();
        let records: Vec<_> = numbers
            .zip(log.blobs.objects.get_all(&names)?)
            .map(|(number, bytes)| decode(number, &bytes))
            .try_collect()?;

        let positions =
            records.iter().map(|(record, checksum)| (record.number, *checksum)).collect_vec();
        let usable = Index::open(folder).ok().and_then(|index| {
            let (applied, _) = index.applied().filter(|applied| positions.contains(applied))?;
            Some((index, applied))
        });
        records.into_iter().for_each(|(record, _)| _ = log.remember(record));
        let (index, applied) = match usable {
            Some(usable) => usable,
            None => (log.load_checkpoint(claim.checkpoint.rows, folder)?, claim.checkpoint.number),
        };
        for (recent, position) in log
            .backlog
            .lock()
            .records
            .iter()
            .zip(positions)
            .filter(|(recent, _)| recent.number > applied)
        {
            index.apply(as_bytes(&recent.rows), Some(position))?;
        }

        let live = View::new(&index, [None, None]).all(PACK_ROWS)?;
        log.blobs.set_live(
            live.into_iter().filter_map(|(name, row)| Some((parse_number(&name)?, row))).collect(),
        )?;
        Ok((log, index))
    }

    fn claim(&self) -> Result<Record> {
        let objects = &self.blobs.objects;
        let newest = |after| {
            Ok::<_, Error>(
                objects.list(JOURNAL, after)?.pop_last().map_or(after, |(number, _)| number),
            )
        };
        let mut last = newest(0)?;
        // A collection would take every pack for an orphan.
        if last == 0 && !objects.list(PACKS, 0)?.is_empty() && newest(0)? == 0 {
            return Err(Error::Damaged(format!(
                "the store has packs but no {JOURNAL}; put that back, or restore a backup"
            )));
        }
        for _ in 0..CLAIM_TRIES {
            let before = match objects.get(&numbered(JOURNAL, last))? {
                // A running server has moved on, and emptied it.
                Some(bytes) if bytes.is_empty() && newest(last)? > last => Record::default(),
                Some(bytes) => decode(last, &bytes)?.0,
                None => Record::default(),
            };
            let Record { number, writer, clock, checkpoint, .. } = before;
            let claim = Record {
                number: last + 1,
                writer: self.writer,
                is_fence: writer != NOBODY,
                clock,
                checkpoint,
                ..Record::default()
            };
            let created = number == last
                && objects.create(&numbered(JOURNAL, claim.number), claim.encode().0)?;
            // If this start stalled, its number may be one that was used and deleted meanwhile.
            last = newest(last)?;
            if created && last == claim.number {
                return Ok(claim);
            }
        }
        Err(Error::Storage("another server is writing to this store; stop it first".into()))
    }

    fn load_checkpoint(&self, rows: map::Map, folder: &Path) -> Result<Index> {
        let index = Index::open_empty(folder)?;
        if !rows.is_empty() {
            // The list of live packs is itself in the checkpoint, so until then any pack will do.
            self.blobs.set_live(
                self.blobs
                    .objects
                    .list(PACKS, 0)?
                    .into_keys()
                    .map(|pack| (pack, PackRow::default()))
                    .collect(),
            )?;
            for rows in &map::scan(&*self.blobs, rows, b"").chunks(1024) {
                let rows: Vec<_> = rows.try_collect()?;
                index.apply(rows.iter().map(|row| (&row.key[..], Some(&row.value[..]))), None)?;
            }
        }
        Ok(index)
    }

    /// Also returns whether the record brings a new checkpoint.
    fn remember(&mut self, record: Record) -> (Recent, bool) {
        let Record { number, is_fence, clock, checkpoint, rows, blobs, .. } = record;
        let values = rows.iter().filter_map(|(_, value)| value.as_ref());
        let bytes = values.chain(blobs.iter().map(|(_, blob)| blob)).map(Bytes::len).sum();
        self.blobs.extend_tail(number, blobs);

        let (mut backlog, recent) =
            (self.backlog.lock(), Recent { number, rows: rows.into(), is_fence, bytes });
        backlog.records.push_back(recent.clone());
        let is_new = checkpoint.number > backlog.checkpoint.number;
        if is_new {
            self.blobs.trim_tail(checkpoint.number);
            backlog.records.retain(|recent| recent.number >= checkpoint.number);
        }
        (self.last, self.clock, backlog.checkpoint) = (number, clock, checkpoint);
        (recent, is_new)
    }

    /// Shows a durable record to readers: its new packs and blobs first, then the rows that name them.
    fn apply(&mut self, shared: &Shared, record: Record, checksum: Hash) -> Result<()> {
        let packs = pack_rows(&record)?;
        packs.iter().for_each(|&(pack, row)| self.blobs.note_row(pack, row));
        let visible = shared.visible.write();
        let (Recent { rows, .. }, has_checkpoint) = self.remember(record);
        if has_checkpoint {
            self.blobs.holds.give_to_writers(&packs.iter().map(|(pack, _)| *pack).collect_vec());
        }
        shared
            .index
            .apply(as_bytes(&rows), Some((self.last, checksum)))
            .map_err(|error| Error::Closed(error.to_string()))?;
        drop(visible);
        shared.watchers.notify(rows.iter().map(|(key, _)| key.as_str()));
        Ok(())
    }

    fn next_record(&self) -> Record {
        Record {
            number: self.last + 1,
            writer: self.writer,
            clock: self.clock,
            checkpoint: self.backlog.lock().checkpoint,
            ..Record::default()
        }
    }

    pub fn append(&mut self, shared: &Shared, batch: &Batch, clock: u64) -> Result<()> {
        let next = self.next_record();
        let record = Record {
            clock,
            checkpoint: batch.checkpoint.unwrap_or(next.checkpoint),
            rows: batch.rows.iter().map(|(key, value)| (key.clone(), value.clone())).collect(),
            blobs: batch.sealed.iter().flat_map(|sealed| sealed.inline()).collect(),
            ..next
        };
        let (bytes, checksum) = record.encode();
        let name = numbered(JOURNAL, record.number);
        if self.blobs.objects.create(&name, bytes.clone())? {
            return self.apply(shared, record, checksum);
        }
        match self.blobs.objects.get(&name)? {
            // The put timed out after it took effect, and collided with its own retry.
            Some(found) if found == bytes => self.apply(shared, record, checksum),
            Some(found) => self.meet(shared, &found),
            None => Err(Error::Storage(format!("the object store would not create {name}"))),
        }
    }

    /// Looks for a next record that this server does not know of.
    pub fn check(&mut self, shared: &Shared) -> Result<()> {
        match self.blobs.objects.get_best_effort(&numbered(JOURNAL, self.last + 1)) {
            Some(found) => self.meet(shared, &found),
            // An outage does no harm while there is nothing to write.
            None => Ok(()),
        }
    }

    /// Deals with an unexpected record. Whatever is queued was decided without it, and so fails.
    fn meet(&mut self, shared: &Shared, found: &[u8]) -> Result<()> {
        let record = (!found.is_empty()).then(|| decode(self.last + 1, found)).transpose()?;
        let Some((record, checksum)) = record.filter(|(record, _)| record.writer == self.writer)
        else {
            return Err(Error::Closed("another server has taken over this store".into()));
        };
        self.apply(shared, record, checksum)?;
        Err(Error::Storage("an earlier write that seemed to fail has landed; try again".into()))
    }

    /// `is_well` says that the last write worked, so that one more is unlikely to hold up the stop.
    pub fn close(self, index: &Index, is_well: bool) {
        if is_well {
            let farewell = Record { writer: NOBODY, ..self.next_record() };
            self.blobs
                .objects
                .create_best_effort(&numbered(JOURNAL, farewell.number), farewell.encode().0);
        }
        if let Err(error) = self.blobs.index.flush().and(index.flush()) {
            tracing::warn!("cannot save the indexes; the next start will rebuild them: {error}");
        }
    }
}

fn as_bytes(rows: &[(String, Option<Bytes>)]) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
    rows.iter().map(|(key, value)| (key.as_bytes(), value.as_deref()))
}
