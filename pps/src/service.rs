use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use parking_lot::Mutex;
use tusk_auth::{Caller, Permission};
use tusk_pfs::{Commit, CommitKey, Pfs, RepoKey, Transaction, Write, blobs::Writer};
use tusk_proto::v1::{Forecast, Setup, submit_options::Mode};
use tusk_remote::Policy;

use crate::{
    Applied, ApplyOptions, Error, Key, Pipeline, Pipelines, Proposal, Result, apply,
    environment::{self, HostInspector},
    forecast::{self, Opened},
    image, job, pipeline,
    run::{Board, Desk, Desks, Driver, Turns},
    runner::{Place, Runner},
    spec::SpecError,
};

pub struct Settings {
    /// A job with more datums than this fails before any runs.
    pub max_datums: u64,
    /// Runs only the pipelines that are applied while this process lives, and those upstream of them,
    /// and only their newest jobs.
    pub on_demand: bool,
    pub key: Key,
    /// Before a job whose storage has failed starts again. Later delays are longer.
    pub retry_delay: Duration,
    /// Which URLs the server may use for users.
    pub remote: Arc<Policy>,
}

/// A pipeline's board, and its driver's thread.
type Driving = (Arc<Board>, JoinHandle<()>);

/// The pipelines of one store, and the threads that run their jobs.
pub struct Pps {
    pub pfs: Arc<Pfs>,
    pub(crate) runner: Box<dyn Runner>,
    pub settings: Settings,
    pub(crate) host_inspector: HostInspector,
    pub(crate) desks: Desks,
    pub(crate) turns: Arc<Turns>,
    is_stopping: AtomicBool,
    pub(crate) drivers: Mutex<HashMap<RepoKey, Driving>>,
    clock: Mutex<Option<Driving>>,
}

/// How a dry run leaves its transaction.
enum Abort {
    Failed(Error),
    DryRun(Vec<Applied>, Vec<Opened>),
}

pub struct Submitted {
    pub written: Vec<Commit>,
    pub applied: Vec<Applied>,
    pub forecasts: Vec<Forecast>,
}

impl From<tusk_pfs::Error> for Abort {
    fn from(error: tusk_pfs::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl Pps {
    /// `pfs` must have been opened with [`crate::HOOKS`]. Unfinished jobs go on at once.
    pub fn start(pfs: Arc<Pfs>, runner: Box<dyn Runner>, settings: Settings) -> Result<Arc<Self>> {
        let (desks, turns, drivers, is_stopping, clock) = Default::default();
        let host_inspector =
            HostInspector::new(pfs.get_local_directory().join("host-environments"));
        let pps = Arc::new(Self {
            pfs,
            runner,
            settings,
            host_inspector,
            desks,
            turns,
            drivers,
            is_stopping,
            clock,
        });
        pps.stop_pipelines_after_restore()?;
        pps.enforce_access_at_startup()?;
        if !pps.settings.on_demand {
            pps.pfs
                .read(|view| view.pipelines())?
                .iter()
                .for_each(|pipeline| pps.drive(&pipeline.key));
            let (own, alarm) = (pps.clone(), Arc::new(Board::default()));
            *pps.clock.lock() = Some((
                alarm.clone(),
                std::thread::spawn(move || {
                    own.mirror_secrets().unwrap_or_else(
                        |error| tracing::warn!(%error, "cannot use the stored secrets"),
                    );
                    own.keep_time(&alarm)
                }),
            ));
        }
        pps.runner.sweep();
        Ok(pps)
    }

    fn drive(self: &Arc<Self>, key: &RepoKey) {
        self.drivers.lock().entry(key.clone()).or_insert_with(|| {
            let board = Arc::new(Board::default());
            let driver = Driver::new(self.clone(), key.clone(), board.clone());
            (board, std::thread::spawn(move || driver.run()))
        });
    }

    /// Logs what running jobs have done, stops the workers that are not pods, and closes the store.
    pub fn shut_down(&self) {
        self.is_stopping.store(true, Relaxed);
        self.runner.leave();
        let drivers = std::mem::take(&mut *self.drivers.lock());
        let threads = Vec::from_iter(drivers.into_values().chain(self.clock.lock().take()));
        threads.iter().for_each(|(board, _)| board.stop());
        threads.into_iter().for_each(|(_, thread)| _ = thread.join());
        self.pfs.journal.close();
    }

    /// The checks of specs that cannot be made in a transaction.
    pub fn prepare(
        &self,
        caller: &Caller,
        proposals: &mut [Proposal],
        options: &ApplyOptions,
    ) -> Result<()> {
        for proposal in &mut *proposals {
            // Also before the transaction, since the runner's checks tell of the cluster and start pods.
            self.pfs.read(|view| self.authorize(view, caller, proposal))?;
            let spec = &proposal.spec.request;
            let place = self.runner.place(spec);
            if self.settings.on_demand && spec.is_resident() {
                return Err(Error::refused(format!(
                    "{} never ends, so it needs a server; use `tusk serve` and `tusk apply`",
                    proposal.key()
                )));
            }
            spec.egress_url()
                .map(|url| self.settings.remote.export(url))
                .transpose()
                .map_err(|why| SpecError::new("egress", why))?;
            self.hand_over_secrets(proposal.transform(), place, &mut Setup::default())?;
            proposal.runs_on_host = place == Place::Host;
            proposal.environment_changes =
                environment::format_changes(&self.list_environment_changes(&proposal.key())?);
            proposal.spec.notes.extend(self.runner.check(spec)?);
        }
        if options.mode() == Mode::Apply {
            image::look_for_moved_tags(self, proposals)?;
        }
        Ok(())
    }

    /// Comes between [`Self::prepare`] and [`Self::activate`].
    pub fn apply_in(
        &self,
        txn: &mut Transaction,
        caller: &Caller,
        proposals: &[Proposal],
        options: &ApplyOptions,
    ) -> Result<Vec<Applied>> {
        proposals.iter().try_for_each(|proposal| self.authorize(txn, caller, proposal))?;
        let mut all_applied = apply::apply(txn, caller, proposals, options)?;
        for (proposal, applied) in proposals.iter().zip(&mut all_applied) {
            self.record_author(txn, caller, proposal, applied)?;
        }
        Ok(all_applied)
    }

    pub fn activate(self: &Arc<Self>, applied: &[Applied]) -> Result<()> {
        for Applied { pipeline, version, change, .. } in applied {
            tracing::info!(pipeline = %pipeline.key, version = version.number, change = change.as_str_name(), "spec applied");
            self.drive(&pipeline.key);
            if self.settings.on_demand {
                self.upstream(&pipeline.key.branch(&version.spec.output_branch))?
                    .iter()
                    .for_each(|key| self.drive(key));
            }
        }
        Ok(())
    }

    /// Lands file changes and specs together. `writer` holds the content of both.
    pub fn submit(
        self: &Arc<Self>,
        caller: &Caller,
        writer: &Writer,
        writes: &[Write],
        mut proposals: Vec<Proposal>,
        options: &ApplyOptions,
    ) -> Result<Submitted> {
        self.prepare(caller, &mut proposals, options)?;
        let landed = self.pfs.write(writer, writes, |txn, _| {
            caller.own_new_repos(txn)?;
            writes.iter().try_for_each(|write| {
                caller.require(txn, &write.target.repo, Permission::RepoWrite)
            })?;
            let mut applied =
                self.apply_in(txn, caller, &proposals, options).map_err(Abort::Failed)?;
            apply::open_jobs(txn, &mut applied, self.settings.on_demand).map_err(Abort::Failed)?;
            if !options.dry_run {
                return Ok(applied);
            }
            let opened = options
                .plan
                .then(|| forecast::opened(txn, caller, writer))
                .transpose()
                .map_err(Abort::Failed)?;
            Err(Abort::DryRun(applied, opened.unwrap_or_default()))
        });
        match landed {
            Ok((written, applied)) => self.activate(&applied).map(|()| Submitted {
                written,
                applied,
                forecasts: Vec::new(),
            }),
            Err(Abort::DryRun(applied, opened)) => Ok(Submitted {
                written: Vec::new(),
                applied,
                forecasts: self.forecast(writer, opened)?,
            }),
            Err(Abort::Failed(error)) => Err(error),
        }
    }

    fn upstream(&self, output: &tusk_pfs::BranchKey) -> Result<Vec<RepoKey>> {
        self.pfs.read(|view| {
            let branches = view.reachable(output, |branch| branch.provenance)?;
            branches
                .iter()
                .filter_map(|branch| view.find_pipeline(&branch.repo).transpose())
                .map(|pipeline| Ok(pipeline?.key))
                .collect()
        })
    }

    pub fn set_stopped(&self, caller: &Caller, key: &RepoKey, stopped: bool) -> Result<()> {
        self.pfs.transact(|txn| {
            if !stopped {
                let version = txn.version(key, txn.pipeline(key)?.version)?;
                // An input may have been deleted meanwhile, and its name taken by someone else.
                for input in version.input_repos()? {
                    caller.require(txn, &input, Permission::RepoAddPipelineReader)?;
                }
                self.require_author_access(txn, key, &version)?;
            }
            pipeline::set_stopped(txn, key, stopped)
        })
    }

    /// Deletes the pipelines that `selects` picks, all or none, and returns them.
    pub fn delete(
        &self,
        caller: &Caller,
        selects: impl Fn(&RepoKey) -> bool,
        force: bool,
        keep_repo: bool,
    ) -> Result<Vec<Pipeline>> {
        self.pfs.transact(|txn| {
            let deleted = pipeline::delete_chosen(txn, caller, selects, force, keep_repo)?;
            self.delete_access_rows(txn, &deleted)?;
            Ok(deleted)
        })
    }

    /// With its pipelines and repos.
    pub fn delete_project(&self, caller: &Caller, name: &str, force: bool) -> Result<()> {
        self.pfs.transact(|txn| {
            caller.require(
                txn,
                tusk_auth::Resource::Project(name.into()),
                Permission::ProjectDelete,
            )?;
            let deleted =
                pipeline::delete_chosen(txn, caller, |key| key.project == name, force, false)?;
            let repos: Vec<_> = txn
                .repos()?
                .into_iter()
                .map(|repo| repo.key)
                .filter(|key| key.project == name)
                .collect();
            repos.iter().try_for_each(|key| caller.require(txn, key, Permission::RepoDelete))?;
            txn.delete_repos(&repos, force)?;
            txn.delete_project(name)?;
            self.delete_access_rows(txn, &deleted)
        })
    }

    /// Its commit stays.
    pub fn delete_job(&self, key: &CommitKey) -> Result<()> {
        self.pfs.transact(|txn| {
            job::stop(txn, key, "job deleted")?;
            let commit = txn.commit(key)?;
            Ok(job::remove(txn, &commit)?)
        })
    }

    pub(crate) fn board(&self, pipeline: &RepoKey) -> Option<Arc<Board>> {
        self.drivers.lock().get(pipeline).map(|(board, _)| board.clone())
    }

    /// The one that has the workers. A service or spout has one for each process that it runs.
    pub(crate) fn working_board(&self, pipeline: &RepoKey) -> Arc<Board> {
        let own = self.board(pipeline).unwrap_or_default();
        let delegate = own.lock().delegate.clone();
        delegate.unwrap_or(own)
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    /// The desk of the workers that were given this token.
    pub fn desk(&self, token: &str) -> Option<Arc<Desk>> {
        self.desks.find(token).filter(|desk| desk.code_token() != token)
    }

    /// Whose code was given this token.
    pub fn holder(&self, token: &str) -> Option<Caller> {
        Some(self.desks.find(token)?.caller.clone())
    }
}
