//! Ticks cron inputs, and the triggers that go by the clock.
//!
//! A cron input gets a file for each tick that it has missed. With `overwrite`, and for a trigger,
//! only the last missed tick counts.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};
use tusk_pfs::{
    BranchKey, Changes, CommitRef, RepoKey, Schedule, TIMED_ROWS, Time, Transaction, Write,
    journal::View,
};
use tusk_proto::pps::{CreatePipelineRequest, CronInput};

use crate::{Error, Pipeline, Pipelines, Pps, Result, input::Inputs, run::Board, spec::SpecError};

const ROWS: &str = "cron/";
/// A machine that sleeps does not count that time, so the wall clock is looked at this often.
const MAX_SLEEP: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// A longer backlog takes several commits, so that other schedules get their turn in between. A
/// `start` that has more ticks behind it is refused as a probable mistake.
const MAX_TICKS_PER_COMMIT: usize = 100_000;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Cron {
    pipeline: RepoKey,
    branch: BranchKey,
    spec: String,
    overwrite: bool,
    last: Time,
}

fn rows(pipeline: &RepoKey) -> String {
    format!("{ROWS}{}/", pipeline.row())
}

impl Cron {
    fn row(&self) -> String {
        format!("{}{}/{}", rows(&self.pipeline), self.branch.repo.row(), self.spec)
    }

    /// Not while its pipeline is stopped, or once the repo is no longer the one that it was given.
    fn is_connected(&self, view: &View) -> tusk_pfs::Result<bool> {
        Ok(view.find_branch(&self.branch)?.is_some_and(|branch| {
            branch.subvenance.iter().any(|reader| reader.repo == self.pipeline)
        }))
    }
}

/// Sets up the cron inputs of a new version, and makes their repos.
pub(crate) fn wind(
    txn: &mut Transaction,
    pipeline: &mut Pipeline,
    spec: &CreatePipelineRequest,
) -> Result<()> {
    let before: Vec<Cron> = txn.values(&rows(&pipeline.key))?;
    txn.delete_below(&rows(&pipeline.key))?;
    for leaf in Inputs::compile(spec)?.leaves {
        let (Some(input), repo) = (leaf.cron, &leaf.branch.repo) else { continue };
        if txn.find_repo(repo)?.is_none() {
            let made = txn.create_repo(repo, &format!("Ticks for pipeline {}.", pipeline.key))?;
            pipeline.cron_repos.push((made.key, made.created));
        }
        let previous = before.iter().filter(|cron| cron.branch == leaf.branch).collect::<Vec<_>>();
        if previous.is_empty() && has_default_repo(spec, &input) {
            check_repo_is_unused(txn, &pipeline.key, &leaf.branch)?;
        }
        let last = get_last_tick(&input, &previous)?;
        let cron = Cron {
            pipeline: pipeline.key.clone(),
            branch: leaf.branch,
            spec: input.spec,
            overwrite: input.overwrite,
            last,
        };
        txn.put(cron.row(), &cron);
    }
    Ok(())
}

/// Returns whether `spec` leaves the repo of its cron input `input` to the default.
fn has_default_repo(spec: &CreatePipelineRequest, input: &CronInput) -> bool {
    let leaves = spec.input.iter().flat_map(|input| input.leaves());
    leaves.flat_map(|leaf| &leaf.cron).any(|cron| cron.name == input.name && cron.repo.is_empty())
}

/// Refuses a default repo that another pipeline ticks. `PIPELINE_NAME` has no project in it, and is
/// the same for the pipelines `a` and `a_b` with the inputs `b_c` and `c`.
fn check_repo_is_unused(view: &View, pipeline: &RepoKey, branch: &BranchKey) -> Result<()> {
    let crons: Vec<Cron> = view.values(ROWS)?;
    if crons.iter().any(|cron| cron.branch == *branch && cron.pipeline != *pipeline) {
        let reason = format!(
            "the default cron repo {} has the ticks of another pipeline; set `cron.repo`",
            branch.repo
        );
        return Err(SpecError::new("input", reason).into());
    }
    Ok(())
}

/// Returns the time after which `input` ticks. `previous` has the previous version's rows for its repo.
fn get_last_tick(input: &CronInput, previous: &[&Cron]) -> Result<Time> {
    let start = input
        .start
        .and_then(|start| SystemTime::try_from(start).ok())
        .map(Time::from)
        .filter(|start| start.0 > 0);
    // An unchanged schedule goes on where it was, so that an update loses no missed tick.
    if let Some(unchanged) = previous.iter().find(|cron| cron.spec == input.spec) {
        return Ok(unchanged.last.max(start.unwrap_or_default()));
    }

    let now = Time::now();
    let Some(start) = start else { return Ok(now) };
    let last = previous.iter().map(|cron| cron.last).fold(start, Time::max);
    let schedule: Schedule = input.spec.parse()?;
    if !input.overwrite && schedule.list_ticks(last, now).nth(MAX_TICKS_PER_COMMIT).is_some() {
        let reason = format!(
            "cron input {} has missed more than {MAX_TICKS_PER_COMMIT} ticks since {}, and each \
             would be a datum; set a later `start`, remove `start`, or set `overwrite: true`",
            input.name,
            humantime::format_rfc3339_seconds(last.into())
        );
        return Err(SpecError::new("input", reason).into());
    }
    Ok(last)
}

impl Pps {
    /// Commits an empty file for each of `times`, named for it. `also` can refuse the commit.
    fn tick(
        &self,
        cron: &Cron,
        times: &[Time],
        mut also: impl FnMut(&mut Transaction) -> Result<()>,
    ) -> Result<()> {
        let writer = self.pfs.writer();
        let mut changes = Changes::new(&self.pfs, &writer);
        if cron.overwrite {
            changes.delete("/")?;
        }
        for time in times {
            let name = humantime::format_rfc3339_seconds((*time).into()).to_string();
            changes.write(&name, false, false)?;
        }
        let target = CommitRef { repo: cron.branch.repo.clone(), name: cron.branch.name.clone() };
        let write = Write {
            author: format!("pipeline:{}", cron.pipeline),
            ..Write::new(target, changes.finish()?)
        };
        self.pfs
            .write(&writer, &[write], |txn, _| match cron.is_connected(txn)? {
                true => also(txn),
                false if txn.pipeline(&cron.pipeline)?.stopped => Err(Error::refused(format!(
                    "pipeline {} is stopped; start it with `tusk start pipeline {}`",
                    cron.pipeline, cron.pipeline.name
                ))),
                false => Err(Error::refused(format!(
                    "the cron repo {} of pipeline {} was deleted; restore the input with `tusk \
                     update pipeline -f SPEC`",
                    cron.branch.repo, cron.pipeline
                ))),
            })
            .map(drop)
    }

    pub fn run_cron(&self, key: &RepoKey) -> Result<()> {
        let crons: Vec<Cron> =
            self.pfs.read(|view| view.pipeline(key).and_then(|_| Ok(view.values(&rows(key))?)))?;
        if crons.is_empty() {
            return Err(Error::refused(format!("pipeline doesn't have a cron input: {key}")));
        }
        crons.iter().try_for_each(|cron| self.tick(cron, &[Time::now()], |_| Ok(())))
    }

    /// Calls `tick` with the due ticks and the last of them, if there are any. `only_latest` leaves
    /// out the earlier ones. Returns when the schedule is next due.
    fn tick_if_due(
        &self,
        spec: &str,
        last: Time,
        only_latest: bool,
        tick: impl FnOnce(&[Time], Time) -> Result<()>,
    ) -> Option<Time> {
        let schedule: Schedule = spec.parse().ok()?;
        let now = Time::now();
        let due_ticks = if only_latest {
            Vec::from_iter(schedule.latest(last, now))
        } else {
            schedule.list_ticks(last, now).take(MAX_TICKS_PER_COMMIT).collect()
        };
        let Some(&due) = due_ticks.last() else { return schedule.next_after(last) };
        match tick(&due_ticks, due) {
            Ok(()) => schedule.next_after(due),
            Err(error) => {
                tracing::warn!(%error, spec, "a tick has failed, and will be tried again");
                Some((SystemTime::now() + RETRY_DELAY).into())
            }
        }
    }

    fn tick_all(&self) -> Result<Option<Time>> {
        let mut next = Vec::new();
        for cron in self.pfs.read(|view| view.values::<Cron>(ROWS))? {
            let advance =
                |txn: &mut Transaction, last| match txn.get(&cron.row())?.as_ref() == Some(&cron) {
                    true => {
                        txn.put(cron.row(), &Cron { last, ..cron.clone() });
                        Ok(())
                    }
                    false => Err(Error::refused(format!("pipeline {} has changed", cron.pipeline))),
                };
            if self.pfs.read(|view| cron.is_connected(view))? {
                next.extend(self.tick_if_due(
                    &cron.spec,
                    cron.last,
                    cron.overwrite,
                    |ticks, due| self.tick(&cron, ticks, |txn| advance(txn, due)),
                ));
            }
        }
        for (key, last) in self.pfs.read(|view| view.values::<(BranchKey, Time)>(TIMED_ROWS))? {
            let trigger = self
                .pfs
                .read(|view| view.find_branch(&key))?
                .and_then(|branch| branch.trigger)
                .unwrap_or_default();
            next.extend(self.tick_if_due(&trigger.cron_spec, last, true, |_, due| {
                Ok(self.pfs.transact(|txn| txn.tick_trigger(&key, due))?)
            }));
        }
        Ok(next.into_iter().min())
    }

    pub(crate) fn keep_time(&self, alarm: &Arc<Board>) {
        let _watches =
            [ROWS, TIMED_ROWS, "pipeline/"].map(|key| alarm.watch(&self.pfs, key.into()));
        while !alarm.lock().stopping {
            let wait = match self.tick_all() {
                Ok(next) => next.map(|next| {
                    SystemTime::from(next)
                        .duration_since(SystemTime::now())
                        .unwrap_or_default()
                        .min(MAX_SLEEP)
                }),
                Err(_) => Some(RETRY_DELAY),
            };
            alarm.wait_for_poke(wait.map(|wait| Instant::now() + wait));
        }
    }
}
