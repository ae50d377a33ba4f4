//! Parts of a job's datums and log, found without reading the rest.

use std::sync::Arc;

use itertools::Itertools;
use tusk_auth::Caller;
use tusk_format::Content;
use tusk_pfs::{CommitKey, journal::Order, map};
use tusk_proto::pps::DatumState;

use crate::{
    DatumId, DatumView, Datums, Error, Jobs, LogEntry, Pps, Result,
    engine::Task,
    logs::{batch_name, log_rows},
    roots,
};

/// A page ends early after this many, since no index leads to the datums that were skipped.
const MAX_SEARCHED: usize = 1000;

/// A batch's number, and a line's in it.
pub type LogPlace = (u64, usize);

impl Datums {
    /// Up to `most` of those in one state, from beyond `after` in an order of their own, and where to go on.
    pub fn in_state(
        &self,
        state: DatumState,
        after: Option<DatumId>,
        most: usize,
    ) -> Result<(Vec<DatumView>, Option<DatumId>)> {
        let (job, source) =
            (self.job.as_ref().expect("a preview's datums have no state"), &*self.writer);
        let done = job.progress;
        let look_up = |id: Result<DatumId>| id.and_then(|id| self.find(id)).transpose();
        let count = match state {
            DatumState::Success => done.processed,
            DatumState::Skipped => done.skipped,
            DatumState::Failed => done.failed,
            DatumState::Recovered => done.recovered,
            _ => done
                .total
                .saturating_sub(done.processed + done.skipped + done.failed + done.recovered),
        };
        let candidates: Box<dyn Iterator<Item = Result<DatumView>>> = match state {
            // The parent's map differs in every datum that this job ran.
            DatumState::Success if job.has_ended() => {
                let before = self.pps.pfs.read(|view| {
                    let parent = view
                        .commit(&job.key)?
                        .parent_key()
                        .map(|parent| view.find_job(&parent))
                        .transpose()?;
                    let before = parent.flatten().map(|job| job.datums).unwrap_or_default();
                    source.hold.keep(roots::datums(before));
                    Ok::<_, Error>(before)
                })?;
                let changes =
                    map::diff(source, before, self.map, b"").from(&after.unwrap_or_default().0);
                let ids = changes.map(|change| Ok(crate::engine::datum_id(change?.key())));
                Box::new(ids.filter_map(look_up))
            }
            DatumState::Skipped => Box::new(self.list(after, Order::Ascending)),
            _ => {
                let start = after.map(|id| self.find(id)).transpose()?.flatten();
                let start = start
                    .map(|datum| Task { id: datum.id, entries: datum.entries, tried: false }.key());
                let tasks =
                    map::scan_in(source, job.unresolved, start.as_deref(), Order::Ascending);
                Box::new(tasks.map(|row| Ok(row?.decode::<Task>()?.id)).filter_map(look_up))
            }
        };
        let (mut page, mut last) = (Vec::new(), None);
        for (seen, datum) in candidates.filter_ok(|datum| Some(datum.id) != after).enumerate() {
            let datum = datum?;
            if page.len() as u64 == count {
                break;
            }
            if seen == MAX_SEARCHED || (page.len() == most && datum.state == state) {
                return Ok((page, last));
            }
            last = Some(datum.id);
            page.extend((datum.state == state).then_some(datum));
        }
        Ok((page, None))
    }
}

impl Pps {
    /// The last lines before a place, of a job or of one of its datums. Also returns the place of the
    /// first, if there may be more.
    pub fn last_lines(
        self: &Arc<Self>,
        caller: &Caller,
        job: &CommitKey,
        datum: Option<&DatumView>,
        before: Option<LogPlace>,
        count: usize,
    ) -> Result<(Vec<LogEntry>, Option<LogPlace>)> {
        self.authorize_details(caller, job)?;
        let (job, [first, last]) = match datum.and_then(|datum| datum.run.as_ref()) {
            Some(run) if let Some(range) = run.log_batches => (job.repo.commit(run.job), range),
            Some(_) => return Ok((Vec::new(), None)),
            None => (job.clone(), [0, u64::MAX]),
        };
        let (before, mut lines) = (before.unwrap_or((last, usize::MAX)), Vec::new());
        for batch in self.pfs.journal.scan::<Content>(
            log_rows(&job),
            before.0.checked_add(1).map(batch_name),
            Order::Descending,
        ) {
            let (name, _) = batch?;
            let Some(number) =
                u64::from_str_radix(&name, 16).ok().filter(|number| *number >= first)
            else {
                break;
            };
            for (at, line) in self.log_batch(&job, &name)?.into_iter().enumerate().rev() {
                if (number, at) < before && datum.is_none_or(|datum| line.datum == Some(datum.id)) {
                    if lines.len() == count {
                        return Ok((lines.into_iter().rev().collect(), Some((number, at + 1))));
                    }
                    lines.push(line);
                }
            }
        }
        Ok((lines.into_iter().rev().collect(), None))
    }
}
