//! Looks up the results of earlier runs.

use std::collections::HashMap;

use tusk_format::Hash;
use tusk_pfs::{
    CommitId, Result,
    map::{self, Editor, Map},
};

use super::{Engine, State};
use crate::{
    Job,
    datum::{DatumId, Run},
    roots,
};

const MIN_PRUNED: u64 = 1024;

pub fn cache_key(id: DatumId, fingerprint: Hash, digest: Hash) -> Vec<u8> {
    // The ID comes first, so that a pass in ID order reads the cache in order too.
    [id.0, Hash::of_value(&(fingerprint, digest)).0].concat()
}

pub struct Cache<'a> {
    engine: &'a Engine<'a>,
    /// Whether each job that was asked about is still there.
    jobs: HashMap<CommitId, bool>,
}

impl<'a> Cache<'a> {
    pub fn new(engine: &'a Engine<'a>) -> Self {
        Self { engine, jobs: HashMap::new() }
    }

    /// If so, the writer holds the run's output from here on.
    fn counts(&mut self, run: &Run) -> Result<bool> {
        if let Some(known) = self.jobs.get(&run.job) {
            return Ok(*known);
        }
        let Engine { pfs, writer, pipeline, .. } = self.engine;
        let job = pfs.read(|view| {
            let job = view.get::<Job>(&Job::watch_key(&pipeline.commit(run.job)));
            job.inspect(|job| {
                job.iter().for_each(|job| writer.hold.keep(roots::datums(job.datums)))
            })
        })?;
        Ok(*self.jobs.entry(run.job).or_insert(job.is_some()))
    }

    pub fn find(
        &mut self,
        cache: Map,
        id: DatumId,
        fingerprint: Hash,
        digest: Hash,
    ) -> Result<Option<Run>> {
        let Engine { writer, version, .. } = *self.engine;
        if cache.is_empty() || !version.caches() {
            return Ok(None);
        }
        let Some(row) = map::get(writer, cache, &cache_key(id, fingerprint, digest))? else {
            return Ok(None);
        };
        let run = row.decode()?;
        Ok(self.counts(&run)?.then_some(run))
    }

    /// Only once the cache has doubled, so that the cost follows what was added.
    pub fn prune(&mut self, state: &mut State) -> Result<()> {
        if state.cache.count < MIN_PRUNED.max(2 * state.pruned_cache) {
            return Ok(());
        }
        let writer = self.engine.writer;
        let mut editor = Editor::new(writer, state.cache)?;
        for row in map::scan(writer, state.cache, b"") {
            let row = row?;
            if !self.counts(&row.decode()?)? {
                editor.take(&row.key)?;
            }
        }
        state.cache = editor.finish()?;
        state.pruned_cache = state.cache.count;
        Ok(())
    }
}
