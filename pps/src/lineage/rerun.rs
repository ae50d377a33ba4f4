//! Running single datums again: on the server, or on the user's machine.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;
use tusk_auth::Caller;
use tusk_pfs::{CommitKey, RepoKey, journal::Order};

use super::{Maker, impact::without};
use crate::{
    DatumFile, DatumView, Datums, Error, JobState, Jobs, Pipelines, Pps, Result, input::Mode,
    run::variables,
};

/// They are listed in the job's row.
const MAX_FORCED: usize = 10_000;
/// PyTorch's usual one.
const DEBUG_PORT: u16 = 29_500;

/// All that a datum's code was given.
pub struct Recipe {
    pub maker: Maker,
    /// Each with whether its files were laid out empty.
    pub inputs: Vec<(DatumFile, bool)>,
    pub env: BTreeMap<String, String>,
    pub paths: BTreeMap<String, String>,
}

impl Pps {
    pub fn recipe(
        self: &Arc<Self>,
        caller: &Caller,
        job: &CommitKey,
        datum: &str,
    ) -> Result<Recipe> {
        let datums = self.datums(job)?;
        let now = datums.get(datum)?;
        let (maker, then) = self.maker(job, &now)?;
        then.iter().try_for_each(|_| self.authorize_details(caller, &maker.job))?;
        // The asked job has the same files in other commits, unless it has them by reference.
        let is_equal = now.entries.iter().all(|entry| !datums.inputs.leaf(entry).is_reference);
        let is_stored = |(datum, _): &(DatumView, Datums)| {
            self.pfs.read(|view| datum.files.iter().all(|file| view.commit(&file.commit).is_ok()))
        };
        let found = then.into_iter().chain(is_equal.then_some((now, datums))).find(is_stored);
        let Some(((datum, datums), version)) = found.zip(maker.version.as_ref()) else {
            return Err(Error::refused(format!(
                "job {}, which ran this datum, or one of its input commits was squashed or has expired; `tusk rerun datum` runs it again",
                maker.job
            )));
        };
        let mut order =
            variables::of_datum(&datums.inputs, &datums.pins, datum.id, &datum.entries)?;
        order.env.extend(
            variables::of_version(&job.repo, version)
                .into_iter()
                .chain(variables::of_job(maker.job.id)),
        );
        if version.spec.gang > 0 {
            order.env.extend(variables::of_rank(0, 1, "127.0.0.1", DEBUG_PORT));
        }
        let is_empty =
            datum.entries.iter().map(|entry| datums.inputs.leaf(entry).mode == Mode::Empty);
        Ok(Recipe {
            inputs: datum.files.iter().cloned().zip(is_empty).collect(),
            env: order.env,
            paths: order.paths,
            maker,
        })
    }

    /// Each of `paths` is one in any input, or `NAME:PATH`. Returns the new job, and how many datums it is to run.
    pub fn rerun_datums(
        self: &Arc<Self>,
        caller: &Caller,
        key: &RepoKey,
        paths: &[String],
    ) -> Result<(CommitKey, usize)> {
        let last = self
            .jobs_of(key, None, Order::Descending)?
            .filter_ok(|job| job.state == JobState::Success)
            .next()
            .transpose()?;
        let last = last.ok_or_else(|| {
            Error::refused(format!(
                "no job of {key} has succeeded; `tusk rerun pipeline` runs the datums that failed"
            ))
        })?;
        self.authorize_details(caller, &last.key)?;
        let (datums, mut forced) = (self.datums(&last.key)?, BTreeSet::new());
        for given in paths {
            let (name, path) = given
                .split_once(':')
                .filter(|(name, _)| datums.inputs.leaves.iter().any(|leaf| leaf.name == *name))
                .map_or((None, given.as_str()), |(name, path)| (Some(name), path));
            let (ids, _) = self.dependents(&datums, &datums.writer, |leaf, tree| {
                if name.is_none_or(|name| name == leaf.name) {
                    without(self, &datums.writer, tree, path)
                } else {
                    Ok(tree)
                }
            })?;
            if ids.is_empty() {
                return Err(tusk_pfs::Error::NotFound(format!(
                    "a datum with the input {given} in job {}, the last that succeeded,",
                    last.key
                ))
                .into());
            }
            forced.extend(ids);
        }
        if !(1..=MAX_FORCED).contains(&forced.len()) {
            return Err(Error::refused(format!(
                "that is {} datums, and from 1 to {MAX_FORCED} can be named; `tusk rerun pipeline --reprocess` runs all",
                forced.len()
            )));
        }
        self.pfs.transact(|txn| {
            let version = txn.version(key, txn.pipeline(key)?.version)?;
            txn.actor = caller.name();
            txn.refresh(key.branch(&version.spec.output_branch));
            txn.propagate()?;
            let mut job = txn.find_job(&key.commit(txn.id))?.ok_or_else(|| {
                Error::refused(format!("pipeline {key} is stopped; start it first"))
            })?;
            job.forced = forced;
            job.save(txn);
            Ok((job.key, job.forced.len()))
        })
    }
}
