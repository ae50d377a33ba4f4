use std::collections::BTreeSet;

use tusk_format::Hash;
use tusk_pfs::{
    CommitId, Result,
    map::{self, Editor, Map},
    sorter::Sorted,
    tree::Tree,
};

use super::{
    Engine, State, Task,
    cache::{Cache, cache_key},
    datum_id,
    output::OutputEdits,
};
use crate::{
    datum::{Cause, Datum, DatumId, Entries, Entry, Run, Stage},
    input::{Operators, Updater},
};

/// What a plan has found, beside what is in the state.
#[derive(Default)]
pub struct Planned {
    pub from_cache: u64,
    pub removed: u64,
}

impl Engine<'_> {
    /// Takes the state to `trees`, the files of each input. The `forced` datums are to run in any case.
    pub fn plan(
        &self,
        state: &mut State,
        job: CommitId,
        trees: &[Tree],
        forced: &BTreeSet<DatumId>,
        max_datums: u64,
    ) -> Result<Planned> {
        let (is_reprocessed, mut planned) = (state.salt != self.version.salt, Planned::default());
        let candidates = self.candidates(state, trees, forced, max_datums)?;
        let is_environment_changed = std::mem::take(&mut state.is_environment_changed);
        let digest = state.compute_result_digest(self.version.digest);
        // Whether a successful run still stands for a datum whose inputs have not changed.
        let keeps_other_digests = !self.version.declarative && !is_environment_changed;
        let keeps = |run: &Run| {
            !self.version.runs_every_job() && (keeps_other_digests || run.digest == digest)
        };
        let (old_cache, mut earlier) = (state.cache, Cache::new(self));
        let mut datums = Editor::new(self.writer, state.datums)?;
        let mut cache = Editor::new(self.writer, old_cache)?;
        let mut unresolved = self.pfs.sorter();
        let mut outputs = OutputEdits::new(self.pfs, self.writer);

        for candidate in candidates.latest() {
            (self.go_on)()?;
            let (key, entries) = candidate?;
            let id = datum_id(&key);
            let is_forced = forced.contains(&id);
            let old: Option<Datum> = datums.take(&key)?.map(|row| row.decode()).transpose()?;
            let placed = old.as_ref().map(|old| old.stage.placed()).unwrap_or_default();
            let success =
                old.as_ref().and_then(|old| Some((old.fingerprint, old.stage.success()?)));
            let new = match tusk_format::decode::<Option<Entries>>(&entries)? {
                Some(entries) => {
                    self.inputs.check_no_overlap(&entries)?;
                    Some((self.inputs.fingerprint(&self.version.salt, &entries)?, entries))
                }
                None => None,
            };

            if let Some((fingerprint, run)) = success {
                if let Some((_, entries)) =
                    new.as_ref().filter(|(new, _)| *new == fingerprint && keeps(run) && !is_forced)
                {
                    datums.fill(
                        &Datum {
                            entries: entries.clone(),
                            fingerprint,
                            stage: Stage::Ran(run.clone()),
                            cause: old.as_ref().map_or(Cause::New, |old| old.cause),
                        },
                        0,
                    )?;
                    continue;
                }
                state.count_run(run.digest, -1);
                // A run with no output did its work elsewhere, so bringing it back would skip that work.
                if self.version.caches() && !run.output.is_empty() && !is_forced {
                    cache.take(&cache_key(id, fingerprint, run.digest))?;
                    cache.fill(run, 0)?;
                }
            }
            let Some((fingerprint, entries)) = new else {
                outputs.replace(id, placed, Tree::default())?;
                planned.removed += u64::from(old.is_some());
                continue;
            };
            let cause = match &old {
                None => Cause::New,
                _ if is_forced => Cause::Forced,
                _ if is_reprocessed => Cause::Reprocessed,
                Some(old) => self.cause(old, fingerprint, &entries, is_environment_changed),
            };
            if is_forced {
                cache.take(&cache_key(id, fingerprint, digest))?;
            }
            let (entries, stage) =
                match earlier.find(old_cache, id, fingerprint, digest)?.filter(|_| !is_forced) {
                    Some(run) => {
                        planned.from_cache += 1;
                        outputs.replace(id, placed, run.output)?;
                        state.count_run(run.digest, 1);
                        (entries, Stage::Ran(run))
                    }
                    None => {
                        let task = Task { id, entries, tried: false };
                        unresolved.push(&task.key(), &task)?;
                        (task.entries, Stage::Pending { placed })
                    }
                };
            datums.fill(&Datum { entries, fingerprint, stage, cause }, 0)?;
        }

        (state.datums, state.cache) = (datums.finish()?, cache.finish()?);
        earlier.prune(state)?;
        state.unresolved = map::apply(self.writer, Map::default(), unresolved)?;
        state.job = Some(job);
        outputs.apply(state)?;
        self.requeue_stale_collisions(state)?;
        Ok(planned)
    }

    fn cause(
        &self,
        old: &Datum,
        fingerprint: Hash,
        entries: &Entries,
        is_environment_changed: bool,
    ) -> Cause {
        let has_changed = |(new, old): (&Entry, &Entry)| {
            new.item != old.item && !self.inputs.leaf(new).is_reference
        };
        match &old.stage {
            // If no entry has changed, the spec's keys or kinds of input have.
            _ if fingerprint != old.fingerprint => entries
                .iter()
                .zip(&old.entries)
                .position(has_changed)
                .map_or(Cause::Code, |at| Cause::Input(at as u32)),
            Stage::Pending { .. } => old.cause,
            stage if stage.success().is_none() => Cause::Retried,
            _ if self.version.runs_every_job() => Cause::EveryJob,
            _ if is_environment_changed => Cause::Environment,
            _ => Cause::Code,
        }
    }

    /// Updates the operators, and lists the datums that need a look: each ID with its entries, or
    /// with none if it is gone.
    fn candidates(
        &self,
        state: &mut State,
        trees: &[Tree],
        forced: &BTreeSet<DatumId>,
        max_datums: u64,
    ) -> Result<Sorted> {
        let Self { pfs, writer, version, inputs, go_on, .. } = *self;
        let updater = Updater { pfs, writer, inputs, trees, max_datums, go_on };
        let same_inputs = state.inputs == inputs.hash();
        let mut old = if same_inputs { state.operators.clone() } else { Operators::default() };
        state.operators = updater.update(&old)?;

        let reviews_all = !same_inputs
            || state.salt != version.salt
            || state.is_environment_changed
            || version.runs_every_job()
            || (version.declarative && state.made_by_other_code(version.digest) > 0);
        (state.inputs, state.salt) = (inputs.hash(), version.salt.clone());

        let mut candidates = pfs.sorter();
        if reviews_all {
            old = Operators::default();
            for row in map::scan(writer, state.datums, b"") {
                candidates.push(&row?.key, &None::<Entries>)?;
            }
        } else {
            for row in map::scan(writer, state.unresolved, b"") {
                let task: Task = row?.decode()?;
                candidates.push(&task.id.0, &Some(task.entries))?;
            }
            for id in forced {
                self.datum(state.datums, *id)?
                    .map_or(Ok(()), |datum| candidates.push(&id.0, &Some(datum.entries)))?;
            }
        }
        updater.changed_datums(&old, &state.operators, |id, entries| {
            candidates.push(&id.0, &entries)
        })?;
        candidates.finish()
    }
}
