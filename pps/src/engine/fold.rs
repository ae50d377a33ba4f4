use serde::{Deserialize, Serialize};
use tusk_format::Content;
use tusk_pfs::{
    Error, Pfs, Result,
    blobs::{Source, Writer},
    content,
    map::{self, Editor, Map},
    sorter::{Sorted, Sorter},
};

use super::{State, Task, datum_id, output::OutputEdits};
use crate::datum::{Datum, DatumId, Run, Stage, Verdict};

#[derive(Serialize, Deserialize)]
pub struct Finished {
    pub id: DatumId,
    pub run: Run,
}

impl Finished {
    /// Gathers logged batches of results and some that are not logged, as datum ID to `Run`.
    pub fn gather(
        pfs: &Pfs,
        source: &dyn Source,
        logged: &[Content],
        fresh: &[Self],
    ) -> Result<Sorter> {
        let mut sorter = pfs.sorter();
        let mut push = |batch: &[Self]| {
            batch.iter().try_for_each(|result| sorter.push(&result.id.0, &result.run))
        };
        for batch in logged {
            push(&tusk_format::decode::<Vec<Self>>(&content::read_all(source, *batch)?)?)?;
        }
        push(fresh)?;
        Ok(sorter)
    }
}

impl State {
    /// Takes in results of the job that planned last.
    pub fn fold(&mut self, pfs: &Pfs, writer: &Writer, results: &Sorted) -> Result<()> {
        let mut datums = Editor::new(writer, self.datums)?;
        let mut outputs = OutputEdits::new(pfs, writer);
        let mut unresolved = pfs.sorter();
        // When every task has a result, it is cheaper to list those that remain.
        let is_complete = results.count() == self.unresolved.count;

        for result in results.latest() {
            let (key, run) = result?;
            let (id, run): (_, Run) = (datum_id(&key), tusk_format::decode(&run)?);
            let row = datums
                .take(&key)?
                .ok_or_else(|| Error::Damaged(format!("datum {id} has a result but no record")))?;
            let Datum { entries, fingerprint, stage, cause } = row.decode()?;
            outputs.replace(id, stage.placed(), run.output)?;
            let task = Task { id, entries, tried: true };
            if run.verdict != Verdict::Success {
                unresolved.push(&task.key(), &task)?;
            } else if !is_complete {
                unresolved.push(&task.key(), &())?;
            }
            datums.fill(
                &Datum { entries: task.entries, fingerprint, stage: Stage::Ran(run), cause },
                0,
            )?;
        }
        self.datums = datums.finish()?;
        self.unresolved = map::apply(
            writer,
            if is_complete { Map::default() } else { self.unresolved },
            unresolved,
        )?;
        outputs.apply(self)
    }
}
