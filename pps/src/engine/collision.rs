//! Resolves output collisions in which the output of earlier code takes part.
//!
//! `update pipeline` keeps the output of unchanged datums. If such output collides, no job could
//! succeed until the inputs change, so those datums run again with the current code.

use tusk_pfs::{
    Result,
    map::{self, Editor},
};

use super::{Engine, State, Task, datum_id, output::owners_of};
use crate::datum::{Cause, Datum, Stage};

impl Engine<'_> {
    /// Makes each datum pending whose output collides and was made by other code. Returns their count.
    pub fn requeue_stale_collisions(&self, state: &mut State) -> Result<u64> {
        let digest = state.compute_result_digest(self.version.digest);
        if state.suspects.is_empty() || state.made_by_other_code(self.version.digest) == 0 {
            return Ok(0);
        }

        let mut colliding_ids = self.pfs.sorter();
        for suspect in map::scan(self.writer, state.suspects, b"") {
            (self.go_on)()?;
            let path = String::from_utf8_lossy(&suspect?.key).into_owned();
            if self.collision(state, &path)?.is_none() {
                continue;
            }
            for prefix in [owners_of(&path), format!("{path}/").into_bytes()] {
                for owner in map::scan(self.writer, state.owners, &prefix) {
                    colliding_ids.push(&datum_id(&owner?.key).0, &true)?;
                }
            }
        }

        let colliding_ids = colliding_ids.finish()?;
        let mut datums = Editor::new(self.writer, state.datums)?;
        let mut tasks = self.pfs.sorter();
        let mut requeued_count = 0;
        for colliding in colliding_ids.latest() {
            let id = datum_id(&colliding?.0);
            let Some(datum) = self.datum(state.datums, id)? else { continue };
            let Some(run) = datum.stage.success().filter(|run| run.digest != digest) else {
                continue;
            };
            state.count_run(run.digest, -1);
            let stage = Stage::Pending { placed: run.output };
            let task = Task { id, entries: datum.entries.clone(), tried: false };
            tasks.push(&task.key(), &task)?;
            datums.take(&id.0)?;
            datums.fill(&Datum { stage, cause: Cause::Code, ..datum }, 0)?;
            requeued_count += 1;
        }
        state.datums = datums.finish()?;
        state.unresolved = map::apply(self.writer, state.unresolved, tasks)?;
        Ok(requeued_count)
    }
}
