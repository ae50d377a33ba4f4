//! What the jobs of a change would do, worked out by the code that plans real ones.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use itertools::Itertools;
use tusk_auth::{Caller, Permission::RepoRead};
use tusk_format::Content;
use tusk_pfs::{
    Branch, BranchKey, CommitKey, RepoKey, Root, Transaction, blobs::Writer, journal::Order,
    tree::Tree,
};
use tusk_proto::{pps::Pipeline, v1::Forecast};

use crate::{
    Jobs, Pipelines, Pps, Result, Version,
    engine::{Engine, Finished, State},
    environment::EnvironmentRecord,
    input::Inputs,
    pipeline, roots,
};

/// How far back to look for datums that were timed.
const TIMED_JOBS: usize = 50;

enum Files {
    Known(Tree),
    /// Those of a job that the same change opens.
    OfJob(CommitKey),
    Open(CommitKey),
    Failed(CommitKey),
}

/// A job that a dry run has opened, with all that its plan needs.
pub(crate) struct Opened {
    key: CommitKey,
    version: Version,
    inputs: Inputs,
    files: Vec<Files>,
    state: State,
    environment_record: EnvironmentRecord,
    logged: Vec<Content>,
    is_behind: bool,
    is_visible: bool,
    /// The pipelines that its output may open a job of through a trigger.
    triggers: Vec<RepoKey>,
}

fn triggered_by(txn: &Transaction, caller: &Caller, output: BranchKey) -> Result<Vec<RepoKey>> {
    let next = |branch: Branch| {
        branch
            .triggered
            .iter()
            .map(|name| branch.key.repo.branch(name))
            .chain(branch.subvenance)
            .collect()
    };
    let mut pipelines = Vec::new();
    for name in txn.branch(&output)?.triggered {
        for BranchKey { repo, .. } in txn.reachable(&output.repo.branch(&name), next)? {
            if repo != output.repo && caller.can(txn, &repo, RepoRead)? {
                pipelines.push(repo);
            }
        }
    }
    Ok(pipelines)
}

/// The writer holds all of it from here on.
pub(crate) fn opened(txn: &Transaction, caller: &Caller, writer: &Writer) -> Result<Vec<Opened>> {
    let describe = |key: CommitKey, number| {
        let (version, pins) = (txn.version(&key.repo, number)?, txn.commit(&key)?.provenance);
        let (inputs, mut files) = (Inputs::compile(&version.spec)?, Vec::new());
        for leaf in &inputs.leaves {
            let pin = pins
                .iter()
                .find(|pin| pin.branch == leaf.branch)
                .ok_or_else(|| crate::Error::refused(pipeline::lost_input(&leaf.branch)))?;
            let commit = txn.commit(&pin.commit())?;
            files.push(match commit.finished.and(commit.tree) {
                _ if !commit.error.is_empty() => Files::Failed(commit.key),
                Some(tree) => {
                    writer.hold.keep(Root::files(tree));
                    Files::Known(tree)
                }
                None if pin.id == txn.id => Files::OfJob(commit.key),
                None => Files::Open(commit.key),
            });
        }
        let (state, logged): (_, Vec<_>) =
            (pipeline::state(txn, &key.repo)?, txn.values(&pipeline::result_rows(&key.repo))?);
        state
            .roots()
            .into_iter()
            .chain(logged.iter().copied().map(roots::results))
            .for_each(|root| writer.hold.keep(root));
        let is_behind = txn.next_job(&key.repo)?.is_some_and(|next| next.key != key);
        let is_visible = version
            .input_repos()?
            .iter()
            .chain([&key.repo])
            .all(|repo| caller.can(txn, repo, RepoRead).unwrap_or(false));
        let triggers = triggered_by(txn, caller, key.repo.branch(&version.spec.output_branch))?;
        let environment_record = EnvironmentRecord::load(txn, &key.repo)?;
        Ok(Opened {
            key,
            version,
            inputs,
            files,
            state,
            environment_record,
            logged,
            is_behind,
            is_visible,
            triggers,
        })
    };
    txn.job_set(txn.id)?.into_iter().map(|job| describe(job.key, job.version)).collect()
}

impl Pps {
    /// The mean time of a datum in the last job that ran any.
    fn pace(&self, pipeline: &RepoKey) -> Option<Duration> {
        let timed = self
            .jobs_of(pipeline, None, Order::Descending)
            .ok()?
            .take(TIMED_JOBS)
            .flatten()
            .find(|job| job.progress.processed > 0)?
            .progress;
        Some(
            timed
                .stats
                .elapsed()
                .div_f64((timed.processed + timed.failed + timed.recovered) as f64),
        )
    }

    /// A job that has nothing to run has a known output, so the forecast reaches past it.
    pub(crate) fn forecast(&self, writer: &Writer, jobs: Vec<Opened>) -> Result<Vec<Forecast>> {
        let (pfs, mut outputs, mut forecasts) = (&*self.pfs, HashMap::new(), Vec::new());
        let undecided = jobs.iter().flat_map(|job| job.triggers.clone()).unique().collect_vec();
        for Opened {
            key,
            version,
            inputs,
            files,
            mut state,
            mut environment_record,
            logged,
            is_behind,
            is_visible,
            ..
        } in jobs.into_iter().filter(|job| !undecided.contains(&job.key.repo))
        {
            let mut forecast = Forecast {
                pipeline: Some(Pipeline::new(&key.repo.project, &key.repo.name)),
                ..Forecast::default()
            };
            let trees = files.iter().map(|files| match files {
                Files::Known(tree) => Ok(*tree),
                Files::OfJob(job) => outputs
                    .get(job)
                    .copied()
                    .ok_or_else(|| format!("it depends on what {} makes", job.repo.name)),
                Files::Open(commit) => Err(format!("it waits for commit {commit} to finish")),
                Files::Failed(commit) => {
                    forecast.failure = format!("its input {commit} has an error");
                    Err(String::new())
                }
            });
            match trees.try_collect::<_, Vec<_>, _>() {
                Err(why) => forecast.unknown = why,
                Ok(_) if is_behind => {
                    forecast.unknown = "it depends on earlier jobs that have not ended".into()
                }
                Ok(trees) => {
                    let engine = Engine {
                        pfs,
                        writer,
                        pipeline: &key.repo,
                        version: &version,
                        inputs: &inputs,
                        go_on: &|| Ok(()),
                    };
                    if !logged.is_empty() {
                        state.fold(
                            pfs,
                            writer,
                            &Finished::gather(pfs, writer, &logged, &[])?.finish()?,
                        )?;
                    }
                    let environment = self.inspect_environment(
                        &key.repo,
                        &version,
                        &mut environment_record,
                        writer,
                    )?;
                    environment_record.enter_environment(&mut state, &version, environment);
                    match engine.plan(
                        &mut state,
                        key.id,
                        &trees,
                        &BTreeSet::new(),
                        self.settings.max_datums,
                    ) {
                        Err(tusk_pfs::Error::Refused(why)) => forecast.failure = why,
                        planned => {
                            let (planned, to_run) = (planned?, state.unresolved.count);
                            let estimate = self.pace(&key.repo).and_then(|pace| {
                                pace.mul_f64(
                                    to_run.div_ceil(version.workers() / version.workers_per_datum())
                                        as f64,
                                )
                                .try_into()
                                .ok()
                            });
                            forecast = Forecast {
                                to_run,
                                from_cache: planned.from_cache,
                                unchanged: state.datums.count - to_run - planned.from_cache,
                                removed: planned.removed,
                                estimate,
                                ..forecast
                            };
                            if to_run == 0 {
                                forecast.failure = engine.fault(&mut state, 0)?.unwrap_or_default();
                                outputs.extend(
                                    forecast.failure.is_empty().then_some((key, state.output)),
                                );
                            }
                        }
                    }
                }
            }
            forecasts.extend(is_visible.then_some(forecast));
        }
        forecasts.extend(undecided.iter().map(|key| Forecast {
            pipeline: Some(Pipeline::new(&key.project, &key.name)),
            unknown: "it depends on whether a trigger fires".into(),
            ..Forecast::default()
        }));
        Ok(forecasts)
    }
}
