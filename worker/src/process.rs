//! Runs one command, logs what it prints, and leaves none of its processes behind.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    ffi::OsString,
    fs::File,
    future::pending,
    io::{self, ErrorKind},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    pin::pin,
    process::Stdio,
    rc::Rc,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::Result;
use futures::future::OptionFuture;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process_group, wait, waitid,
};
use tokio::{net::unix::pipe, process::Child};

use crate::{
    link::Link,
    log::{Log, Secrets},
    pipes::Pipes,
    probe::Probe,
};

/// `Command` forks, which costs a datum a fifth of its time, unless this is in the binary. Its own
/// reference is weak, so a static link would leave it out.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
#[used]
static SPAWN_IN_FOLDER: unsafe extern "C" fn(
    *mut libc::posix_spawn_file_actions_t,
    *const libc::c_char,
) -> libc::c_int = libc::posix_spawn_file_actions_addchdir_np;

pub type Environment = BTreeMap<OsString, OsString>;

pub struct Program {
    pub words: Vec<String>,
    /// A file, so that the code may read it at any pace, or not at all.
    pub stdin: Option<PathBuf>,
    pub folder: PathBuf,
    pub accepted_codes: Vec<i64>,
    pub timeout: Option<Duration>,
    pub secrets: Rc<Secrets>,
}

/// Makes this process the leader of a session, by which the runner can find all of it, and the
/// parent of whatever its children orphan.
pub fn adopt_descendants() {
    rustix::process::setsid().ok();
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid())).ok();
}

/// Costs one system call when there are none.
pub fn kill_leftovers() {
    if wait(WaitOptions::NOHANG).is_ok() {
        tusk_os::kill_descendants(getpid());
        // A process that changed its user cannot be killed, so the wait for the dead has an end.
        for _ in 0..1000 {
            match wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Ok(None) => std::thread::sleep(Duration::from_millis(1)),
                Err(_) => break,
            }
        }
    }
}

/// Set while the worker kills the code on its way out, which is no failure of the code.
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The process group of the running command. Locked while a command is being started.
static RUNNING_GROUP: Mutex<Option<Pid>> = Mutex::new(None);

fn lock_running_group() -> MutexGuard<'static, Option<Pid>> {
    RUNNING_GROUP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Kills the code, and exits.
pub fn exit() -> ! {
    IS_EXITING.store(true, SeqCst);
    // Never unlocked, so that no further command starts.
    let running_group = lock_running_group();
    if let Some(group) = *running_group {
        kill_process_group(group, Signal::KILL).ok();
    }

    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let has_children = waitid(WaitId::All, options).is_ok();
    if has_children {
        tusk_os::kill_descendants(getpid());
    }
    std::process::exit(0)
}

/// Kills a command's process group when dropped.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            kill_process_group(group, Signal::KILL).ok();
            lock_running_group().take_if(|running_group| *running_group == group);
        }
    }
}

pub struct Process {
    child: Child,
    output: pipe::Receiver,
    group: Group,
    is_open: bool,
    was_killed: bool,
}

impl Process {
    /// Returns whether the worker ended the process, as it does after a timeout.
    pub fn was_killed(&self) -> bool {
        self.was_killed
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }
}

impl Program {
    fn spawn(&self, env: &Environment) -> io::Result<(Child, pipe::Receiver)> {
        if !self.folder.is_dir() {
            return Err(io::Error::other(format!(
                "the working directory {} does not exist",
                self.folder.display()
            )));
        }
        // With a bare name and a new PATH, `Command` would fork instead of using the cheaper posix_spawn.
        let program =
            which::which_in(&self.words[0], env.get(Path::new("PATH").as_os_str()), &self.folder)
                .map_err(|_| io::Error::other("it is not on the PATH, or is not executable"))?;
        let (reader, writer) = io::pipe()?;
        let child = tokio::process::Command::new(program)
            .arg0(&self.words[0])
            .args(&self.words[1..])
            .env_clear()
            .envs(env)
            .current_dir(&self.folder)
            .process_group(0)
            .stdin(
                self.stdin
                    .as_ref()
                    .map(File::open)
                    .transpose()?
                    .map_or_else(Stdio::null, Stdio::from),
            )
            .stdout(writer.try_clone()?)
            .stderr(writer).spawn().map_err(|error| match error.kind() {
 ErrorKind::NotFound => io::Error::other("the program in its `#!` line is missing, or that line ends in CRLF; save it with LF"),
 _ => error,
})?;
        Ok((child, pipe::Receiver::from_owned_fd(reader.into())?))
    }

    pub fn start(&self, env: &Environment) -> Result<Process, String> {
        let mut running_group = lock_running_group();
        let (child, output) =
            self.spawn(env).map_err(|why| format!("cannot run `{}`: {why}", self.words[0]))?;
        *running_group = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok(Process {
            group: Group(*running_group),
            child,
            output,
            is_open: true,
            was_killed: false,
        })
    }

    /// Returns why the command failed, if it did.
    pub async fn run(
        &self,
        env: &Environment,
        link: &mut Link,
        pipes: &mut Pipes,
        probe: Option<Probe>,
    ) -> Result<Option<String>> {
        let mut process = match self.start(env) {
            Ok(process) => process,
            Err(why) => return Ok(Some(why)),
        };
        let Err(fault) = self
            .watch(&mut process, link, pipes, probe, self.timeout, pending::<Infallible>())
            .await?;
        Ok(fault)
    }

    /// Looks after the process until `event` comes. If it ends first, the error says why it failed, if it did.
    pub async fn watch<T>(
        &self,
        Process { child, output, group, is_open, was_killed }: &mut Process,
        link: &mut Link,
        pipes: &mut Pipes,
        mut probe: Option<Probe>,
        limit: Option<Duration>,
        event: impl Future<Output = T>,
    ) -> Result<Result<T, Option<String>>> {
        let (mut timeout, mut event) =
            (pin!(tokio::time::sleep(limit.unwrap_or_default())), pin!(event));
        let (mut log, mut credited) = (Log::new(&self.secrets), link.time_offline());
        let end = loop {
            tokio::select! {
                // The event comes first, so that an answer counts even if the process ends right after it.
                biased;
                value = &mut event => break Ok(value),
                status = child.wait() => break Err(Ok(status?)),
                () = &mut timeout, if limit.is_some() => {
                    // While there is no server nobody reads the code's output, so that time does not count.
                    let offline = link.time_offline() - std::mem::replace(&mut credited, link.time_offline());
                    if offline.is_zero() {
                        break Err(Err(format!("timed out after {:?}, its datum_timeout", limit.unwrap_or_default())));
                    }
                    let deadline = timeout.deadline() + offline;
                    timeout.as_mut().reset(deadline);
                }
                () = link.until_due() => link.flush().await?,
                due = pipes.due() => match due {
                    Ok(()) => pipes.serve(link)?,
                    Err(why) => break Err(Err(why)),
                },
                Some(probe) = OptionFuture::from(probe.as_mut().map(Probe::wait)) => probe.look(link).await?,
                ready = output.readable(), if *is_open => match ready.and_then(|()| output.try_read_buf(log.buffer())) {
                    Ok(0) => *is_open = false,
                    Ok(_) => log.advance(link).await?,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error.into()),
                },
            }
        };
        if IS_EXITING.load(SeqCst) {
            pending::<()>().await;
        }
        if let Err(status) = &end {
            *group = Group(None);
            if status.is_err() {
                child.kill().await.ok();
                *was_killed = true;
            }
            kill_leftovers();
        }
        // Only what is there by now, since a process that stays may never stop printing.
        let mut unread = rustix::io::ioctl_fionread(&*output)? as usize;
        while unread > 0
            && let Ok(len @ 1..) =
                rustix::io::read(&*output, rustix::buffer::spare_capacity(log.buffer()))
        {
            unread = unread.saturating_sub(len);
            log.advance(link).await?;
        }
        log.finish(link).await?;
        Ok(end.map_err(|status| match status.map(|status| (status.code(), status.signal())) {
            Ok((Some(code), _)) if code == 0 || self.accepted_codes.contains(&code.into()) => None,
            Ok((Some(code), _)) => Some(format!("exit status {code}")),
            Ok((None, signal)) => Some(format!("killed by signal {}", signal.unwrap_or_default())),
            Err(why) => Some(why),
        }))
    }
}
