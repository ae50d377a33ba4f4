//! Backups: copies of packs, and for each moment that was saved, the first record of a store.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use itertools::Itertools;
use tusk_format::{
    pack,
    record::{Checkpoint, Record},
};

use super::collect::LAST_ROW;
use crate::{
    Error, Pfs, Result, Time,
    blobs::packs::{PACKS, PackId, PackRow, pack_key, pack_name},
    journal::{Basis, JOURNAL, pack_rows},
    marker::{Marker, Role},
    objects::{Objects, numbered, side_by_side},
};

const SNAPSHOTS: &str = "snapshots";
const PACKS_AT_ONCE: usize = 6;
/// Successive backups to one destination read each copy there once within this period of 30 days.
const SCRUB_PERIOD_MICROS: u64 = 30 * 86_400_000_000;

/// The key of a row that a restore adds, and that the first server on the new store deletes.
pub const RESTORE_PENDING_ROW: &str = "restore-pending";

#[derive(Default)]
pub struct Copied {
    pub snapshot: Time,
    pub copied_bytes: u64,
    /// Of all the snapshot's packs, with those that were there already.
    pub total_bytes: u64,
    pub damaged_packs: u64,
}

pub struct Backup {
    objects: Objects,
    marker: Marker,
}

/// Copies the packs that `to` lacks, and those in `again`. `judge` hears of each whether it is sound
/// before it is copied, so that a copy that is cut off forgets no damage.
fn copy_packs(
    from: &Objects,
    to: &Objects,
    packs: &[PackId],
    again: &HashSet<PackId>,
    judge: impl Fn(PackId, bool) -> Result<()> + Sync,
    report: &mut Copied,
) -> Result<()> {
    let (sizes, present) = (from.list(PACKS, 0)?, to.list(PACKS, 0)?);
    report.total_bytes = packs.iter().filter_map(|pack| sizes.get(pack)).sum();
    // A pack that was cut short since it was copied must not replace its copy.
    let is_lacking = |pack| !present.contains_key(pack) || present.get(pack) < sizes.get(pack);
    let wanted = packs.iter().filter(|pack| is_lacking(pack) || again.contains(pack)).collect_vec();
    let copies = side_by_side(PACKS_AT_ONCE, &wanted, |&pack| {
        let bytes = from.get_if_readable(&pack_name(*pack))?;
        let is_sound = bytes.as_ref().is_some_and(|bytes| pack::verify(bytes).is_ok());
        judge(*pack, is_sound)?;
        let Some(bytes) = bytes.filter(|_| is_sound || is_lacking(pack)) else { return Ok(0) };
        to.check_room(bytes.len())?;
        to.put(&pack_name(*pack), vec![bytes.clone()])?;
        Ok(bytes.len() as u64)
    })?;
    report.copied_bytes = copies.iter().sum();
    Ok(())
}

/// Returns whether a check of the copy of `pack` falls due after `previous` and up to `now`.
///
/// A pack's ID is random and gives its offset within each period, so no state is stored.
fn is_scrub_due(pack: PackId, previous: Time, now: Time) -> bool {
    let offset = pack % SCRUB_PERIOD_MICROS;
    (previous.0 + offset) / SCRUB_PERIOD_MICROS != (now.0 + offset) / SCRUB_PERIOD_MICROS
}

impl Pfs {
    /// Fails unless `marker` is that of a backup of this store.
    fn check_backup_marker(&self, marker: &Marker) -> Result<()> {
        if marker.role != Role::Backup || marker.id != self.marker.id {
            return Err(Error::Refused(
                "that place holds a store, or the backups of another; choose an empty one".into(),
            ));
        }
        Ok(())
    }

    /// Saves the store as it is now. With `keep`, only so many snapshots stay, unless this one is damaged.
    /// Some of the copies that are there already are read, or with `verify` all, and replaced if they are damaged.
    pub fn back_up(&self, objects: Objects, keep: Option<usize>, verify: bool) -> Result<Copied> {
        let marker = Marker { role: Role::Backup, ..self.marker.clone() }.claim(&objects)?;
        self.check_backup_marker(&marker)?;
        let backup = Backup { objects, marker };

        let _alone = self.upkeep.lock();
        self.journal.probe()?;
        let rows = self.journal.checkpoint(Basis::Previous)?.rows;
        let snapshot = self.transact(|txn| Ok::<_, Error>(txn.now()))?;
        let packs = self
            .blobs
            .packs()
            .into_iter()
            .filter(|(_, pack)| pack.is_recorded())
            .map(|(id, _)| id)
            .sorted()
            .collect_vec();

        let mut report = Copied { snapshot, ..Copied::default() };
        let judge = |pack, is_sound: bool| {
            self.journal.closed().map_or(Ok(()), Err)?;
            if !is_sound {
                self.blobs.set_damaged(pack, true);
                self.record_damage([(pack, true)].into_iter())?;
            }
            Ok(())
        };
        let mut again = backup.damaged_copies()?;
        if verify {
            again.extend(backup.unsound(&packs)?);
        } else {
            // Copies in an archive storage class cannot be read, which must not prevent new backups.
            match backup.scrub_copies(&packs, snapshot) {
                Ok(corrupt_packs) => again.extend(corrupt_packs),
                Err(error) => tracing::warn!(%error, "cannot check the backup's earlier copies"),
            }
        }
        copy_packs(&self.blobs.objects, &backup.objects, &packs, &again, judge, &mut report)?;

        let damaged = self.damaged_packs();
        self.record_damage(damaged.iter().map(|&pack| (pack, true)))?;
        report.damaged_packs = damaged.len() as u64;

        let row = |pack: PackId| {
            let json = serde_json::to_vec(&PackRow { is_damaged: damaged.contains(&pack) })
                .expect("rows have a JSON form");
            (pack_key(pack), Some(json.into()))
        };
        let checkpoint = Checkpoint { number: 0, rows };
        let record = Record {
            number: 1,
            clock: snapshot.0,
            checkpoint,
            rows: packs.into_iter().map(row).collect(),
            ..Record::default()
        };
        // If the destination ignores create-only puts, another store may have replaced the marker.
        self.check_backup_marker(&backup.marker.clone().write_unless_present(&backup.objects)?)?;
        backup.objects.put(&numbered(SNAPSHOTS, snapshot.0), vec![record.encode().0])?;

        if let Some(keep) = keep.filter(|_| damaged.is_empty()) {
            // A server that has lost the store must not delete what the next one is copying.
            let listed = backup.objects.list(PACKS, 0)?;
            self.journal.probe()?;
            backup.prune(keep, listed.into_keys())?;
        }
        Ok(report)
    }
}

impl Backup {
    pub fn open(objects: Objects) -> Result<Self> {
        match Marker::read(&objects)? {
            Some(marker) if marker.role == Role::Backup => Ok(Self { objects, marker }),
            _ => Err(Error::Refused(
                "there is no backup at that place; give the one that `tusk backup` was given"
                    .into(),
            )),
        }
    }

    /// Oldest first.
    pub fn snapshots(&self) -> Result<Vec<Time>> {
        Ok(self.objects.list(SNAPSHOTS, 0)?.into_keys().map(Time).collect())
    }

    fn read(&self, snapshot: Time) -> Result<(Record, Vec<PackId>)> {
        let name = numbered(SNAPSHOTS, snapshot.0);
        let (record, _) = Record::decode(&self.objects.get_all(std::slice::from_ref(&name))?[0])
            .map_err(|why| Error::Damaged(format!("{name}: {why}")))?;
        let packs = pack_rows(&record)?.into_iter().map(|(pack, _)| pack).collect();
        Ok((record, packs))
    }

    /// The packs that were damaged at the last snapshot, and may have been put back since.
    fn damaged_copies(&self) -> Result<HashSet<PackId>> {
        let Some(&last) = self.snapshots()?.last() else { return Ok(HashSet::new()) };
        let rows = pack_rows(&self.read(last)?.0)?.into_iter();
        Ok(rows
            .filter(|(_, row)| row.as_ref().is_some_and(|row| row.is_damaged))
            .map(|(pack, _)| pack)
            .collect())
    }

    fn unsound(&self, packs: &[PackId]) -> Result<Vec<PackId>> {
        let found = side_by_side(PACKS_AT_ONCE, packs, |&pack| {
            let bytes = self.objects.get_if_readable(&pack_name(pack))?;
            Ok(bytes.is_none_or(|bytes| pack::verify(&bytes).is_err()).then_some(pack))
        })?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Reads the copies of those `packs` that have fallen due since the last snapshot, and returns the
    /// corrupt ones. If there is one, it reads all the others too.
    fn scrub_copies(&self, packs: &[PackId], now: Time) -> Result<Vec<PackId>> {
        let Some(&previous) = self.snapshots()?.last() else { return Ok(Vec::new()) };
        let copies = self.objects.list(PACKS, 0)?;
        let (due_packs, other_packs): (Vec<_>, Vec<_>) = packs
            .iter()
            .filter(|pack| copies.contains_key(pack))
            .partition(|pack| is_scrub_due(**pack, previous, now));

        let mut corrupt_packs = self.unsound(&due_packs)?;
        if !corrupt_packs.is_empty() {
            corrupt_packs.extend(self.unsound(&other_packs)?);
            tracing::warn!(
                pack_count = corrupt_packs.len(),
                "replacing corrupt copies in the backup"
            );
        }
        Ok(corrupt_packs)
    }

    fn prune(&self, keep: usize, packs: impl Iterator<Item = PackId>) -> Result<()> {
        let snapshots = self.snapshots()?;
        let (old, kept) = snapshots.split_at(snapshots.len().saturating_sub(keep.max(1)));
        let needed: HashSet<_> = kept
            .iter()
            .map(|&snapshot| self.read(snapshot).map(|(_, packs)| packs))
            .flatten_ok()
            .try_collect()?;
        self.objects
            .delete(old.iter().map(|snapshot| numbered(SNAPSHOTS, snapshot.0)).collect())?;
        self.objects.delete(packs.filter(|pack| !needed.contains(pack)).map(pack_name).collect())
    }

    /// Makes a store of the last snapshot that is not after `until`. It goes on where an earlier try ended.
    pub fn restore(&self, until: Option<Time>, store: &Objects) -> Result<Copied> {
        let snapshot = self
            .snapshots()?
            .into_iter()
            .rfind(|snapshot| until.is_none_or(|until| *snapshot <= until));
        let snapshot = snapshot.ok_or(Error::Refused(
            "the backup has no such snapshot; --list shows those that it has".into(),
        ))?;
        let (mut record, packs) = self.read(snapshot)?;
        record.rows.push((RESTORE_PENDING_ROW.into(), Some("true".into())));
        // Otherwise a collection is due at once, and retention removes commits that were just restored.
        record.rows.push((LAST_ROW.into(), None));

        // With an ID of its own, so that it takes neither the contexts, the pods nor the backups of one that lives on.
        let restored_from = Some(self.marker.id.clone());
        let new_marker =
            Marker { restored_from: restored_from.clone(), ..Marker::new(Role::Restoring) };
        let marker = new_marker.clone().claim(store)?;
        if marker.role != Role::Restoring
            || marker.restored_from != restored_from
            || !store.list(JOURNAL, 1)?.is_empty()
        {
            return Err(Error::Refused(
                "that place holds a store or a backup already; restore into an empty one".into(),
            ));
        }
        marker.check_create_only_puts(store, &new_marker.id)?;
        let mut report = Copied { snapshot, ..Copied::default() };
        let damaged = AtomicU64::new(0);
        let judge = |_, is_sound: bool| {
            damaged.fetch_add((!is_sound).into(), Relaxed);
            Ok(())
        };
        copy_packs(&self.objects, store, &packs, &HashSet::new(), judge, &mut report)?;
        report.damaged_packs = damaged.into_inner();
        store.put(&numbered(JOURNAL, record.number), vec![record.encode().0])?;
        Marker { role: Role::Store, ..marker }.overwrite(store)?;
        Ok(report)
    }
}
