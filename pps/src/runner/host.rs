//! Workers that are plain processes on the server's machine.

use std::{
    fs, io,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, geteuid, kill_process, waitid};
use tusk_proto::{NO_NAMESPACE_VARIABLE, is_inherited, pps::Transform};

use super::local::{Launcher, secret_folders};
use crate::spec::SpecError;

/// How long a worker gets to kill its code and exit, before the server does that for it.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Host {
    program: PathBuf,
    folder: PathBuf,
    has_namespaces: OnceLock<bool>,
}

struct Processes {
    host: Arc<Host>,
    user: String,
}

/// Whether the text has `/pfs` as the start of a path. `${PFS:-/pfs}` does not count.
fn spells_out_pfs(text: &str) -> bool {
    let in_name = |next: char| next.is_alphanumeric() || "_-.".contains(next);
    text.match_indices("/pfs").any(|(at, found)| {
        !text[..at].ends_with(|last| in_name(last) || last == '}')
            && !text[at + found.len()..].starts_with(in_name)
    })
}

/// Returns whether the child `pid` exited within `EXIT_TIMEOUT`. It stays unreaped.
fn wait_for_exit(pid: Pid) -> bool {
    const MIN_POLL_INTERVAL: Duration = Duration::from_micros(100);

    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let start_time = Instant::now();
    while let Ok(None) = waitid(WaitId::Pid(pid), options) {
        if start_time.elapsed() >= EXIT_TIMEOUT {
            return false;
        }
        std::thread::sleep(MIN_POLL_INTERVAL.max(start_time.elapsed() / 8));
    }
    true
}

impl Host {
    pub fn new(program: PathBuf, folder: PathBuf) -> Self {
        // The workers of a server that was killed leave their folders behind.
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            tusk_os::remove_tree(&entry.path()).ok();
        }
        Self { program, folder, has_namespaces: OnceLock::new() }
    }

    /// A command for a worker, which gets a new folder to work in.
    fn command(&self, name: &str) -> io::Result<Command> {
        let scratch = self.folder.join(name);
        fs::create_dir_all(&self.folder)?;
        std::os::unix::fs::DirBuilderExt::mode(&mut fs::DirBuilder::new(), 0o700)
            .create(&scratch)?;
        let mut command = Command::new(&self.program);
        // The server's other variables hold its keys.
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| {
            name.to_str().is_some_and(|name| is_inherited(name) || name == NO_NAMESPACE_VARIABLE)
        }));
        command.arg("worker").arg("--scratch").arg(scratch);
        Ok(command)
    }

    fn remove_scratch(&self, name: &str) {
        tusk_os::remove_tree(&self.folder.join(name)).ok();
    }

    fn has_namespaces(&self) -> bool {
        *self.has_namespaces.get_or_init(|| {
            let status = self
                .command("probe")
                .and_then(|mut command| command.arg("--probe").stderr(Stdio::null()).status());
            self.remove_scratch("probe");
            status.is_ok_and(|status| status.success())
        })
    }

    pub fn check(&self, transform: &Transform) -> Result<(), SpecError> {
        let Transform { cmd, stdin, err_cmd, err_stdin, env, working_dir, user, .. } = transform;
        let can_change_user = || geteuid().is_root() && self.has_namespaces();
        if !user.is_empty() && !can_change_user() {
            return Err(SpecError::new(
                "transform.user",
                "on the host, only a server that is root and has mount namespaces can change the user; remove the key",
            ));
        }
        if secret_folders(transform).next().is_some() && !self.has_namespaces() {
            return Err(SpecError::new(
                "transform.secrets",
                "this machine gives no mount namespaces, so there can be no `mount_path`; use an `env_var`",
            ));
        }
        let mut texts = [cmd, stdin, err_cmd, err_stdin]
            .into_iter()
            .flatten()
            .chain(env.values())
            .chain([working_dir]);
        if texts.any(|text| spells_out_pfs(text)) && !self.has_namespaces() {
            return Err(SpecError::new(
                "transform",
                "this machine gives no mount namespaces, so there is no /pfs; write $PFS instead, as in \"$PFS/out\"",
            ));
        }
        Ok(())
    }

    pub fn launcher(self: &Arc<Self>, transform: &Transform) -> Box<dyn Launcher> {
        Box::new(Processes { host: self.clone(), user: transform.user.clone() })
    }
}

impl Launcher for Processes {
    fn command(&mut self, name: &str, gpus: Option<&[&str]>) -> io::Result<Command> {
        let mut command = self.host.command(name)?;
        command
            .arg(format!("--user={}", self.user))
            .args(gpus.map(|ids| format!("--gpus={}", ids.join(","))));
        Ok(command)
    }

    fn kill(&mut self, _: &str, child: &mut Child) {
        let pid = Pid::from_child(child);
        // A worker whose stdin ends kills its code and exits. That needs neither `/proc` nor a
        // server that lives to see it.
        drop(child.stdin.take());
        kill_process(pid, Signal::CONT).ok();
        if wait_for_exit(pid) {
            return;
        }

        // Stopped first, it still is the parent of every process that its code left, and starts no more.
        kill_process(pid, Signal::STOP).ok();
        tusk_os::kill_descendants(pid);
        child.kill().ok();
    }

    fn clean_up(&mut self, name: &str) {
        self.host.remove_scratch(name);
    }
}
