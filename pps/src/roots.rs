//! What the store has to keep for pipelines, and what becomes of a job when its commit goes.

use tusk_format::Content;
use tusk_pfs::{Hooks, Result, Root, Values, journal::parse, map::Map};

use crate::{
    Job,
    datum::Datum,
    engine::{Finished, State},
    job,
};

/// A `Datum` leads to its output. Its inputs are their commits' to keep.
const DATUM: u8 = 0;
/// A batch of `Finished`.
const RESULTS: u8 = 1;

pub const HOOKS: Hooks =
    Hooks { opened: job::open, removed: job::remove, roots_of_row, roots_of_value };

pub(crate) fn datums(map: Map) -> Root {
    Root::Map(map, Values::Hooked(DATUM))
}

pub(crate) fn results(batch: Content) -> Root {
    Root::Value(batch, Values::Hooked(RESULTS))
}

fn roots_of_row(key: &str, json: &[u8]) -> Result<Vec<Root>> {
    Ok(match key.split('/').next().unwrap_or_default() {
        "job" => parse::<Job>(key, json)?.roots(),
        "state" => parse::<State>(key, json)?.roots(),
        "result" => vec![results(parse(key, json)?)],
        "log" => vec![Root::Content(parse(key, json)?)],
        // A version's code is also a commit of its spec repo.
        _ => Vec::new(),
    })
}

fn roots_of_value(kind: u8, value: &[u8]) -> Result<Vec<Root>> {
    Ok(match kind {
        DATUM => vec![Root::files(tusk_format::decode::<Datum>(value)?.stage.placed())],
        _ => tusk_format::decode::<Vec<Finished>>(value)?
            .iter()
            .map(|result| Root::files(result.run.output))
            .collect(),
    })
}
