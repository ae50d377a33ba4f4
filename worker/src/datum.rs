//! Takes a datum through its tries.

use std::{
    convert::Infallible,
    fs::{self, File},
    net::{TcpListener, TcpStream},
    path::Path,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::FutureExt;
use tusk_client::{
    Error as FileError, pieces,
    walk::{Walk, is_executable},
};
use tusk_proto::{
    DATA_FOLDER, on_loopback,
    pps::{DatumState, ProcessStats},
    v1::{Outcome, Piece, RunDatum, Stamina, order, piece::Action, report},
};

use crate::{
    batching::Batching,
    buckets::Buckets,
    disk::{Disk, OUTPUT_FOLDER},
    environment::{self, DotenvText, add},
    link::{Broken, Link},
    log::Secrets,
    pipes::{Pipes, SPLIT_FILE_REASON},
    probe::Probe,
    process::{Environment, Program},
    read_monitor::{self, ReadMonitor},
    relay,
    sandbox::Sandbox,
    scratch::ScratchSpace,
    standing::{RunOutcome, Standing},
};

/// How often an idle worker tells the server of the room on its disk.
const IDLE_REPORT: Duration = Duration::from_secs(2);
/// Long enough for the last reports to leave first.
const TIDY_DELAY: Duration = Duration::from_millis(20);
const RESTART_DELAYS: [Duration; 2] = [Duration::from_millis(125), Duration::from_secs(16)];
const RESTORE_BATCH: usize = 4096;
const STREAMED_INPUTS_HINT: &str = "to avoid that, list the inputs that the code reads for each datum in `transform.streamed_inputs`";

#[derive(Default)]
struct Spent {
    times: [Duration; 3],
    download_bytes: u64,
    upload_bytes: u64,
}

const DOWNLOAD: usize = 0;
const PROCESS: usize = 1;
const UPLOAD: usize = 2;

pub struct Runner<'a> {
    sandbox: &'a Sandbox,
    disk: Disk,
    scratch_space: &'a mut ScratchSpace,
    link: &'a mut Link,
    main: Program,
    on_error: Option<Program>,
    standing: Option<Standing<'a>>,
    read_monitor: ReadMonitor,
    /// Whether reads show in access times, once that has been probed.
    has_access_times: Option<bool>,
    tries: u64,
    stamina: Stamina,
    port: Option<u16>,
    /// The paths of the next datum's pipes.
    lazy: Vec<String>,
    /// The paths of the running datum's `lazy` files that are downloaded, because pipes would split them.
    downloaded_lazy_paths: Vec<String>,
    pipes: Pipes,
    empty_inputs: Vec<String>,
    buckets: Buckets,
    /// What is the same for all datums of the job.
    env: Environment,
    /// The variables that only the running datum has.
    datum_variables: Environment,
    dotenv_text: DotenvText,
    job: String,
    spent: Spent,
    memory_kills: Option<u64>,
    /// Whether code has run since the disk was last put in order.
    is_untidy: bool,
    /// Whether code has run since the scratch space was last reset.
    is_scratch_used: bool,
}

impl<'a> Runner<'a> {
    pub fn new(
        sandbox: &'a Sandbox,
        scratch_space: &'a mut ScratchSpace,
        link: &'a mut Link,
        relay_port: u16,
        batching: &'a Batching,
    ) -> Result<Self> {
        let setup = link.setup().clone();
        let port = match setup.port {
            Some(0) => Some(TcpListener::bind("0.0.0.0:0")?.local_addr()?.port()),
            port => port.map(|port| port as u16),
        };
        let mut own = relay::announce(sandbox, relay_port, &setup)?;
        own.insert("PPS_POD_NAME".into(), link.name().into());
        own.extend(port.map(|port| ("PORT".into(), port.to_string().into())));
        let buckets = Buckets::new(&setup, relay_port);
        own.extend(buckets.variables());
        let (env, stamina) = (environment::of_worker(sandbox, &setup, own), setup.stamina());
        setup
            .secret_files
            .iter()
            .try_for_each(|(path, bytes)| fs::write(path, bytes))
            .context("cannot write a secret")?;
        let transform = setup.transform.unwrap_or_default();
        let folder = sandbox.working_folder(&transform);
        let secrets = Rc::new(Secrets::of(&transform, &env, [link.token(), &setup.code_token]));
        let public_variables =
            environment::select_public_variables(&env, sandbox, &transform, &secrets);
        let program = |name: &str, words: &[String], lines: &[String]| {
            let stdin = (!lines.is_empty()).then(|| sandbox.root.join(name));
            stdin.as_ref().map_or(Ok(()), |path| fs::write(path, lines.join("\n") + "\n"))?;
            anyhow::Ok(Program {
                words: words.into(),
                stdin,
                folder: folder.clone(),
                accepted_codes: transform.accept_return_code.clone(),
                timeout: setup.datum_timeout.map(Duration::try_from).transpose()?,
                secrets: secrets.clone(),
            })
        };
        let main = program("stdin", &transform.cmd, &transform.stdin)?;
        let on_error = (!transform.err_cmd.is_empty())
            .then(|| program("err_stdin", &transform.err_cmd, &transform.err_stdin))
            .transpose()?;

        Ok(Self {
            sandbox,
            disk: Disk::new(sandbox, link.laid_out()),
            scratch_space,
            link,
            job: String::new(),
            memory_kills: sandbox.memory_kills(),
            main,
            on_error,
            standing: Standing::of(&transform, batching, sandbox.root.clone()),
            read_monitor: ReadMonitor::default(),
            has_access_times: None,
            tries: setup.tries,
            stamina,
            port,
            lazy: Vec::new(),
            downloaded_lazy_paths: Vec::new(),
            pipes: Pipes::default(),
            empty_inputs: setup.empty_inputs,
            buckets,
            env,
            datum_variables: Environment::new(),
            dotenv_text: DotenvText::new(public_variables),
            spent: Spent::default(),
            is_untidy: true,
            is_scratch_used: true,
        })
    }

    pub async fn work(mut self) -> Result<Infallible> {
        loop {
            let order = match self.link.order().now_or_never() {
                Some(order) => order,
                None => self.idle().await,
            };
            self.obey(order?).await?;
        }
    }

    /// Sends all reports, and waits for the next order.
    async fn idle(&mut self) -> Result<order::Body> {
        loop {
            self.link.flush().await?;
            let patience = if self.is_untidy { TIDY_DELAY } else { IDLE_REPORT };
            if let Ok(order) = tokio::time::timeout(patience, self.link.order()).await {
                return order;
            }
            self.tidy()?;
        }
    }

    async fn obey(&mut self, order: order::Body) -> Result<()> {
        match order {
            order::Body::Session(_) | order::Body::Setup(_) => {
                bail!("the server sent a second set-up")
            }
            order::Body::Job(job) => {
                self.dotenv_text.set_job_variables(job.env.clone());
                add(&mut self.env, job.env);
                self.job = job.id;
            }
            order::Body::File(piece) if piece.action() == Action::Pipe => {
                self.lazy.push(piece.path)
            }
            order::Body::File(piece) => {
                self.tidy()?;
                let started = Instant::now();
                self.spent.download_bytes += piece.data.len() as u64;
                self.disk.apply(piece).context("cannot lay out a datum")?;
                self.spent.times[DOWNLOAD] += started.elapsed();
            }
            order::Body::Run(datum) => self.run(datum).await?,
        }
        Ok(())
    }

    async fn run(&mut self, datum: RunDatum) -> Result<()> {
        self.link.running = Some((self.job.clone(), datum.id.clone()));
        self.read_monitor.set_datum(&datum);
        if let Some(standing) = &mut self.standing {
            standing.set_retained_inputs(datum.retained_inputs_hash);
        }

        self.datum_variables.clear();
        add(&mut self.datum_variables, datum.env);
        for (name, path) in datum.paths {
            self.datum_variables.insert(name.into(), self.sandbox.data.join(path).into());
        }
        let mut env = self.env.clone();
        env.extend(self.datum_variables.clone());

        let (state, reason) = match self.stamina {
            Stamina::ForEachTry => self.take_tries(&datum.id, &mut env).await?,
            _ => self
                .keep_running(&datum.id, &env)
                .await
                .map(|()| (DatumState::Success, String::new()))?,
        };
        self.remove_lazy_files()?;
        self.link.running = None;
        let Spent { times, download_bytes, upload_bytes } = std::mem::take(&mut self.spent);
        let [download_time, process_time, upload_time] = times.map(|time| time.try_into().ok());
        let stats = ProcessStats {
            download_time,
            process_time,
            upload_time,
            download_bytes: download_bytes as i64,
            upload_bytes: upload_bytes as i64,
        };
        self.link
            .push(report::Body::Outcome(Outcome {
                state: state.into(),
                reason,
                stats: Some(stats),
                outlet: self.buckets.outlet(),
            }))
            .await
    }

    async fn take_tries(
        &mut self,
        id: &Bytes,
        env: &mut Environment,
    ) -> Result<(DatumState, String)> {
        let (mut state, mut reason) = (DatumState::Failed, String::new());
        for number in 1..=self.tries {
            env.extend(self.buckets.next_try());
            let fault = match self.run_once(id, env).await? {
                None => self.send_output().await?,
                fault => fault,
            };
            let Some(fault) = fault else { return Ok((DatumState::Success, String::new())) };
            let which = if self.tries > 1 {
                format!("try {number} of {}", self.tries)
            } else {
                "the try".into()
            };
            self.link.log(format!("{which} failed: {fault}"), false).await?;
            reason = fault;
            if let Some(on_error) = &self.on_error {
                self.standing.iter_mut().for_each(Standing::stop);
                let mut failure = on_error.run(env, self.link, &mut self.pipes, None).await?;
                if failure.is_none() && self.pipes.may_split_file() {
                    failure = Some(SPLIT_FILE_REASON.into());
                }
                match failure {
                    Some(fault) => self.link.log(format!("err_cmd failed: {fault}"), false).await?,
                    None => state = DatumState::Recovered,
                }
            }
        }
        Ok((state, reason))
    }

    /// Starts a service's or spout's command again when it ends, ever more slowly while it ends at once.
    async fn keep_running(&mut self, id: &Bytes, env: &Environment) -> Result<()> {
        let mut delay = RESTART_DELAYS[0];
        loop {
            let started = Instant::now();
            let why = match self.run_once(id, env).await? {
                None if self.stamina == Stamina::UntilSuccess => return Ok(()),
                fault => fault.unwrap_or("exit status 0".into()),
            };
            delay = if started.elapsed() > RESTART_DELAYS[1] {
                RESTART_DELAYS[0]
            } else {
                (delay * 2).min(RESTART_DELAYS[1])
            };
            self.link
                .log(format!("the command ended: {why}; it starts again in {delay:?}"), false)
                .await?;
            self.link.push(report::Body::Setback(why)).await?;
            self.link.flush().await?;
            tokio::time::sleep(delay).await;
        }
    }

    /// Put off until the disk is needed or the worker is idle, since a job may be waiting for the last outcome.
    fn tidy(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_untidy) {
            self.disk.tidy().context("cannot clean up after the code")?;
        }
        // A persistent process keeps its temporary files.
        if self.is_scratch_used && !self.has_persistent_process() {
            self.scratch_space.reset()?;
            self.is_scratch_used = false;
        }
        Ok(())
    }

    fn has_persistent_process(&self) -> bool {
        self.standing.as_ref().is_some_and(Standing::is_running)
    }

    fn stop_persistent_process(&mut self) {
        if let Some(standing) = &mut self.standing {
            standing.stop();
        }
    }

    /// Makes one try. Returns why the command failed, if it did.
    async fn run_once(&mut self, id: &Bytes, env: &Environment) -> Result<Option<String>> {
        loop {
            self.check_persistent_process().await?;
            self.tidy()?;
            let failure = self.prepare(id).await?;
            self.is_untidy = true;
            if failure.is_some() {
                return Ok(failure);
            }
            if self.pipes.may_split_file() {
                self.download_lazy_files("the worker cannot watch their pipes with inotify")
                    .await?;
                continue;
            }

            let outcome = self.run_command(env).await?;
            if self.pipes.may_split_file() {
                self.stop_persistent_process();
                self.download_lazy_files(SPLIT_FILE_REASON).await?;
                continue;
            }
            match outcome {
                RunOutcome::Discarded => {}
                _ if self.reject_stale_answer().await? => {}
                RunOutcome::Succeeded => return Ok(None),
                RunOutcome::Failed(reason) => return Ok(Some(reason)),
            }
        }
    }

    /// Stops the persistent process if it has exited, or if its answer could not be validated.
    async fn check_persistent_process(&mut self) -> Result<()> {
        if let Some(standing) = &mut self.standing {
            standing.stop_if_exited();
        }

        if self.has_persistent_process()
            && let Some(name) = self.read_monitor.find_changed_input()
        {
            let data_directory = &self.sandbox.data;
            let has_access_times = *self.has_access_times.get_or_insert_with(|| {
                read_monitor::probe_access_times(data_directory).unwrap_or(false)
            });
            if !has_access_times {
                let message = format!(
                    "the process starts again for another match of the input {name}, because the \
                     file system records no reads (noatime); {STREAMED_INPUTS_HINT}"
                );
                self.link.log(message, false).await?;
                self.stop_persistent_process();
            }
        }

        if !self.has_persistent_process() {
            self.read_monitor.forget_process();
            self.dotenv_text.forget_process();
        }
        Ok(())
    }

    /// Stops a persistent process that may have answered from an earlier datum's input. Returns
    /// whether it did, in which case the datum must run again.
    async fn reject_stale_answer(&mut self) -> Result<bool> {
        let stale_input = self.read_monitor.find_stale_input(|name| {
            let prefix = format!("{DATA_FOLDER}/{name}/");
            let mut counts = self.disk.count_reads(&prefix);
            self.pipes.count_reads(&prefix, &mut counts);
            counts
        });
        let Some(name) = stale_input else { return Ok(false) };

        self.stop_persistent_process();
        let message = format!(
            "the input {name} changed and the process did not read it as it had before, so the \
             datum runs again in a new process; {STREAMED_INPUTS_HINT}"
        );
        self.link.log(message, false).await?;
        Ok(true)
    }

    /// Makes the next run of the datum get its `lazy` files as regular files.
    async fn download_lazy_files(&mut self, reason: &str) -> Result<()> {
        self.downloaded_lazy_paths = std::mem::take(&mut self.lazy);
        for path in &self.downloaded_lazy_paths {
            self.disk.mark_missing(path.clone());
        }
        self.link
            .log(format!("the datum runs with its `lazy` files downloaded: {reason}"), false)
            .await
    }

    /// The server does not count `lazy` files as being on the disk, so it never deletes them.
    fn remove_lazy_files(&mut self) -> Result<()> {
        self.lazy.clear();
        self.pipes.clear();
        for path in std::mem::take(&mut self.downloaded_lazy_paths) {
            self.tidy()?;
            self.disk.apply(Piece::delete(path))?;
        }
        Ok(())
    }

    async fn run_command(&mut self, env: &Environment) -> Result<RunOutcome> {
        let started = Instant::now();
        // The probe would take that other process for the command.
        if let Some(port) = self.port.filter(|_| self.sandbox.shares_network)
            && TcpStream::connect(&on_loopback(port)[..]).is_ok()
        {
            return Ok(RunOutcome::Failed(format!(
                "another process listens on port {port}; choose another `internal_port`, or leave it out and listen on $PORT"
            )));
        }
        let probe = (self.stamina != Stamina::ForEachTry).then(|| Probe::new(self.port));
        self.is_scratch_used = true;
        let outcome = match &mut self.standing {
            Some(standing) => {
                standing.run(&self.main, [&self.env, env], self.link, &mut self.pipes).await?
            }
            None => RunOutcome::from_failure(
                self.main.run(env, self.link, &mut self.pipes, probe).await?,
            ),
        };
        self.spent.times[PROCESS] += started.elapsed();
        if let RunOutcome::Failed(fault) = outcome {
            let before = std::mem::replace(&mut self.memory_kills, self.sandbox.memory_kills());
            let cause = if self.memory_kills > before {
                ": it ran out of memory; raise resource_limits.memory"
            } else {
                ""
            };
            return Ok(RunOutcome::Failed(fault + cause));
        }
        Ok(outcome)
    }

    /// Returns why the output cannot be stored, if it cannot.
    async fn send_output(&mut self) -> Result<Option<String>> {
        let started = Instant::now();
        let mut uploaded = Ok(false);
        while let Ok(false) = uploaded {
            uploaded = self.upload().await;
        }
        self.spent.times[UPLOAD] += started.elapsed();
        let Err(error) = uploaded else { return Ok(None) };
        let fault = error.downcast::<FileError>()?;
        self.link.push(report::Body::DiscardOutput(true)).await?;
        Ok(Some(format!("its output cannot be stored: {fault}")))
    }

    /// Fetches again what earlier code altered, and writes `.env`.
    async fn prepare(&mut self, id: &Bytes) -> Result<Option<String>> {
        self.pipes.clear();
        for paths in self.disk.settle()?.chunks(RESTORE_BATCH) {
            let mut files = self.link.files(id.clone(), paths.into());
            while let Some(order) = files.next().await.map_err(|_| Broken::Stream)? {
                let order::Body::File(piece) = order else {
                    bail!("the server sent an order among files")
                };
                self.spent.download_bytes += piece.data.len() as u64;
                self.disk.apply(piece)?;
            }
        }
        if !self.disk.settle()?.is_empty() {
            return Ok(Some(self.disk.take_failure().unwrap_or("an input is missing".into())));
        }
        let lazy_paths = self.lazy.iter().map(|path| (path.clone(), self.disk.at(path))).collect();
        let dotenv_text = self.dotenv_text.format_text(&self.datum_variables);
        let written = self
            .pipes
            .lay_out(id.clone(), lazy_paths)
            .and_then(|()| self.buckets.lay_out(&self.sandbox.data))
            .and_then(|()| self.disk.write_dotenv(&dotenv_text));
        Ok(written.err().map(|why| format!("cannot lay out the datum: {why}")))
    }

    /// Fails with a `FileError` if the fault is in the output. Returns false if the stream was
    /// replaced on the way, so that all has to be sent again.
    async fn upload(&mut self) -> Result<bool> {
        let session = self.link.session();
        let folder = self.sandbox.data.join(&OUTPUT_FOLDER[DATA_FOLDER.len() + 1..]);
        for file in Walk::of_output(&folder)? {
            let file = file?;
            let (path, size) = (folder.join(&file.relative), file.metadata.len());
            let first = Piece {
                path: file.relative,
                executable: is_executable(&file.metadata),
                ..Piece::default()
            };
            if let Some(source) = (size == 0).then(|| self.empty_input_at(&path)).flatten() {
                self.link
                    .push(report::Body::Output(Piece {
                        action: Action::Link.into(),
                        source,
                        ..first
                    }))
                    .await?;
                if self.link.session() != session {
                    return Ok(false);
                }
                continue;
            }
            if !file.metadata.is_file() {
                continue;
            }
            for piece in pieces(first, open_output(&path, size)?, size) {
                let piece = piece.map_err(FileError::reading(&path))?;
                self.spent.upload_bytes += piece.data.len() as u64;
                self.link.push(report::Body::Output(piece)).await?;
                if self.link.session() != session {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// The layout's path of the `empty_files` or `lazy` input that a link leads to.
    fn empty_input_at(&self, path: &Path) -> Option<String> {
        let target = (!self.empty_inputs.is_empty()).then(|| path.canonicalize().ok())??;
        // In a namespace the data is also beside the working directory.
        let inside = target
            .strip_prefix(&self.sandbox.data)
            .or_else(|_| target.strip_prefix(&self.sandbox.data_beside_code))
            .ok()?;
        self.empty_inputs
            .iter()
            .any(|name| inside.starts_with(name))
            .then(|| format!("{DATA_FOLDER}/{}", inside.display()))
    }
}

/// The worker and the code have one user, and so can read the same, but for the worker's own files
/// in `/proc`. Those claim to be empty.
fn open_output(path: &Path, size: u64) -> Result<File, FileError> {
    let file = File::open(path).map_err(FileError::reading(path))?;
    #[cfg(target_os = "linux")]
    if size == 0
        && rustix::fs::fstatfs(&file)
            .is_ok_and(|system| system.f_type == rustix::fs::PROC_SUPER_MAGIC)
    {
        return Err(FileError::Invalid(format!(
            "{} is a link into /proc; copy the file instead",
            path.display()
        )));
    }
    Ok(file)
}
