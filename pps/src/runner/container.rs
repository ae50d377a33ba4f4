//! Workers in Docker or Podman containers, through the command line that the two share.

use std::{
    ffi::OsString,
    io::{self, IsTerminal, Read, Seek},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
use parking_lot::Mutex;
use tusk_pfs::Quantity;
use tusk_proto::{WORKER_CERTIFICATE_VARIABLE, WORKER_TOKEN_VARIABLE, pps::Transform};

use super::{
    BIN_FOLDER, Patience, SCRATCH_FOLDER,
    gpus::Gpus,
    local::{Launcher, secret_folders},
    sockets::{SocketListener, Tunnel},
};
use crate::{Version, spec::SpecError};

const NO_ENGINE: &str = "this needs Docker or Podman on Linux, and neither answers; start one, or start Tusk \
                         with `--runner host` to run the command on this machine without its image";

const NETWORK_VARIABLE: &str = "TUSK_CONTAINER_NETWORK";
/// In Docker and Podman, with or without root, this reaches other containers but not the host's loopback.
const DEFAULT_NETWORK: &str = "bridge";
const SERVER_SOCKET: &str = "server.sock";
const TUNNEL_SOCKET: &str = "tunnel.sock";

pub struct Containers {
    candidates: Vec<PathBuf>,
    /// The first candidate that answered. Until one has, each use looks again.
    engine: Mutex<Option<PathBuf>>,
    program: PathBuf,
    /// The engine's network that containers join.
    network: String,
}

/// What the containers of one worker pool get from the server.
pub(super) struct ContainerResources {
    pub server_socket: SocketListener,
    /// Set for a pipeline that serves a port on a private network.
    pub tunnel: Option<Arc<Tunnel>>,
    pub gpus: Arc<Gpus>,
}

struct Runs {
    engine: PathBuf,
    /// What follows `run` and the container's name.
    arguments: Vec<OsString>,
    resources: ContainerResources,
}

/// What the command printed, or its last complaint.
fn output(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output().map_err(|error| error.to_string())?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).trim().into()),
        false => Err(get_error_line(&output.stderr).unwrap_or_default()),
    }
}

/// Returns the last line of `stderr` that is not part of Docker's usage hint.
pub(super) fn get_error_line(stderr: &[u8]) -> Option<String> {
    let is_usage_hint = |line: &str| {
        let has_hint_prefix = line.starts_with("See '") || line.starts_with("Run '");
        line.starts_with("Usage:") || (has_hint_prefix && line.contains(" --help'"))
    };
    let text = String::from_utf8_lossy(stderr);
    let mut lines = text.lines().map(str::trim);
    lines.rfind(|line| !line.is_empty() && !is_usage_hint(line)).map(String::from)
}

/// Returns the flag that sizes `/dev/shm`, which is 64 MiB otherwise: to `memory_limit`, or else to
/// half of the machine's memory, as on the host.
fn format_shared_memory_flag(memory_limit: Option<u64>) -> Option<String> {
    let bytes = match memory_limit {
        Some(bytes) => bytes,
        None => read_total_memory_bytes()? / 2,
    };
    Some(format!("--shm-size={bytes}"))
}

fn read_total_memory_bytes() -> Option<u64> {
    let memory_info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let total = memory_info.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    let kibibytes: u64 = total.trim_end_matches("kB").trim().parse().ok()?;
    Some(kibibytes << 10)
}

/// The shared objects in `ldd`'s output, each with the name by which it is sought. The loader has none.
fn shared_objects(listing: &str) -> impl Iterator<Item = (Option<&str>, &str)> {
    listing.lines().filter_map(|line| {
        let (object, _address) = line.trim().rsplit_once(" (")?;
        let (name, path) =
            object.split_once(" => ").map_or((None, object), |(name, path)| (Some(name), path));
        path.starts_with('/').then_some((name.filter(|name| !name.starts_with('/')), path))
    })
}

fn bind(source: &Path, target: &str) -> [OsString; 2] {
    // The value is CSV, so the quotes keep a comma in the path from ending it.
    let source = source.to_string_lossy().replace('"', "\"\"");
    ["--mount".into(), format!("type=bind,\"source={source}\",target={target}").into()]
}

fn read_only_mount(source: &Path, name: &str) -> [OsString; 2] {
    bind(source, &format!("{BIN_FOLDER}/{name},readonly"))
}

impl Containers {
    pub fn new(engine: Option<PathBuf>, program: PathBuf) -> Self {
        let candidates =
            engine.map_or_else(|| vec!["docker".into(), "podman".into()], |engine| vec![engine]);
        let network = std::env::var(NETWORK_VARIABLE).ok().filter(|network| !network.is_empty());
        let network = network.unwrap_or_else(|| DEFAULT_NETWORK.into());
        Self { candidates, engine: Mutex::default(), program, network }
    }

    /// Returns whether each container has a loopback interface and ports of its own.
    pub(super) fn has_private_network(&self) -> bool {
        self.network != "host"
    }

    /// Returns a note if `transform` seems to expect the host's services on its loopback address.
    pub(super) fn check_loopback_use(&self, transform: &Transform) -> Option<String> {
        let mut texts = transform.cmd.iter().chain(&transform.stdin).chain(transform.env.values());
        let names_loopback =
            texts.any(|text| text.contains("localhost") || text.contains("127.0.0.1"));
        if !(names_loopback && self.has_private_network()) {
            return None;
        }
        Some(format!(
            "in a container, localhost is the container itself; to reach this machine's, start \
             Tusk with {NETWORK_VARIABLE}=host"
        ))
    }

    fn engine(&self) -> Result<PathBuf, &'static str> {
        let mut engine = self.engine.lock();
        // The container runs this very binary, which so has to be a Linux one.
        if engine.is_none() && cfg!(target_os = "linux") {
            *engine = self
                .candidates
                .iter()
                .find(|engine| output(Command::new(engine).arg("version")).is_ok())
                .cloned();
        }
        engine.clone().ok_or(NO_ENGINE)
    }

    pub fn check(&self) -> Result<(), SpecError> {
        self.engine().map(drop).map_err(|why| SpecError::new("transform.image", why))
    }

    fn inspect(&self, image: &str, field: &str) -> Result<String, String> {
        output(Command::new(self.engine()?).args([
            "image",
            "inspect",
            "--format",
            &format!("{{{{.{field}}}}}"),
            "--",
            image,
        ]))
    }

    /// As `docker run` does, this pulls only an image that the engine lacks.
    pub fn resolve(&self, image: &str, patience: Patience) -> Result<String, String> {
        let engine = self.engine()?;
        self.inspect(image, "Id").or_else(|_| {
            pull(&engine, image, patience)
                .map_err(|why| format!("cannot pull the image {image}: {why}"))?;
            self.inspect(image, "Id")
        })
    }

    pub(super) fn launcher(
        &self,
        version: &Version,
        resources: ContainerResources,
    ) -> Result<Box<dyn Launcher>, String> {
        let image = &version.image.as_ref().ok_or("its image is not resolved")?.id;
        let transform = version.transform();
        let user = match transform.user.as_str() {
            "" => self.inspect(image, "Config.User")?,
            user => user.into(),
        };
        let data =
            if transform.memory_volume { ["--tmpfs", "/pfs:exec"] } else { ["--volume", "/pfs"] };
        // The worker starts as root, to make its volumes the user's, and then becomes the user.
        let mut arguments: Vec<OsString> = [
            &[
                "--rm",
                "--interactive",
                "--pull=never",
                &format!("--network={}", self.network),
                "--user=0",
                "--log-driver=none",
            ][..],
            &["--security-opt=label=disable", "--no-healthcheck", "--volume", SCRATCH_FOLDER],
            &["--env", WORKER_TOKEN_VARIABLE, "--env", WORKER_CERTIFICATE_VARIABLE],
            &data,
        ]
        .concat()
        .into_iter()
        .map(Into::into)
        .collect();
        arguments
            .extend(secret_folders(transform).map(|folder| format!("--tmpfs={folder}").into()));
        let limits = version.spec.resource_limits.clone().unwrap_or_default();
        arguments.extend((limits.cpu > 0.0).then(|| format!("--cpus={}", limits.cpu).into()));
        let memory_limit = limits.memory.parse::<Quantity>().ok().map(|memory| memory.bytes);
        let memory_limit = memory_limit.filter(|bytes| *bytes > 0);
        if let Some(bytes) = memory_limit {
            arguments
                .extend(["memory", "memory-swap"].map(|flag| format!("--{flag}={bytes}").into()));
        }
        arguments.extend(format_shared_memory_flag(memory_limit).map(Into::into));

        let mut worker_flags =
            vec![format!("--user={user}"), format!("--server-socket={BIN_FOLDER}/{SERVER_SOCKET}")];
        arguments.extend(read_only_mount(&resources.server_socket.get_path(), SERVER_SOCKET));
        if let Some(tunnel) = &resources.tunnel {
            arguments.extend(read_only_mount(&tunnel.get_path(), TUNNEL_SOCKET));
            worker_flags.push(format!("--tunnel-socket={BIN_FOLDER}/{TUNNEL_SOCKET}"));
        }
        if self.has_private_network() {
            worker_flags.push("--private-network".into());
        }

        arguments.extend(self.worker_in(image));
        arguments.extend(worker_flags.into_iter().map(Into::into));
        Ok(Box::new(Runs { engine: self.engine()?, arguments, resources }))
    }

    /// The last arguments of `run`, which start `tusk worker` in an image.
    fn worker_in(&self, image: &str) -> Vec<OsString> {
        // A binary that is not static brings its own loader and libraries, so the image needs none.
        let listing = output(Command::new("ldd").arg(&self.program)).unwrap_or_default();
        let mut words = vec![format!("{BIN_FOLDER}/tusk")];
        let mut arguments = Vec::from(read_only_mount(&self.program, "tusk"));
        for (name, path) in shared_objects(&listing) {
            arguments.extend(read_only_mount(path.as_ref(), name.unwrap_or("ld.so")));
            if name.is_none() {
                words.splice(
                    ..0,
                    [format!("{BIN_FOLDER}/ld.so"), "--library-path".into(), BIN_FOLDER.into()],
                );
            }
        }
        let entrypoint = format!("--entrypoint={}", words.remove(0));
        let worker = ["worker".into(), "--in-image".into(), format!("--scratch={SCRATCH_FOLDER}")];
        arguments.extend(
            [entrypoint, image.into()].into_iter().chain(words).chain(worker).map(Into::into),
        );
        arguments
    }

    /// A command that starts `tusk worker` in an image, on a folder of the user's and with some of their variables.
    pub fn visit<'a>(
        &self,
        image: &str,
        folder: &Path,
        variables: impl Iterator<Item = &'a String>,
    ) -> Result<Command, String> {
        let image = self.resolve(image.rsplit("://").next().unwrap_or(image), &mut |_| true)?;
        let mut command = Command::new(self.engine()?);
        command
            .args([
                "run",
                "--rm",
                "--interactive",
                &format!("--network={}", self.network),
                "--user=0",
                "--security-opt=label=disable",
            ])
            .args(io::stdin().is_terminal().then_some("--tty"));
        command
            .args(format_shared_memory_flag(None))
            .args(bind(folder, SCRATCH_FOLDER))
            .args(bind(&folder.join("pfs"), "/pfs"))
            .args(variables.filter(|name| !name.is_empty()).map(|name| format!("--env={name}")));
        command.args(self.worker_in(&image));
        Ok(command)
    }
}

fn pull(engine: &Path, image: &str, patience: Patience) -> io::Result<()> {
    let mut complaints = tempfile::tempfile()?;
    let mut child = Command::new(engine)
        .args(["pull", "--quiet", "--", image])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(complaints.try_clone()?)
        .spawn()?;
    while child.try_wait()?.is_none() && patience(None) {
        std::thread::sleep(Duration::from_millis(50));
    }
    child.kill().ok();
    if child.wait()?.success() {
        return Ok(());
    }
    let mut said = Vec::new();
    complaints.rewind()?;
    complaints.read_to_end(&mut said)?;
    Err(io::Error::other(get_error_line(&said).unwrap_or_default()))
}

impl Launcher for Runs {
    fn command(&mut self, name: &str, gpus: Option<&[&str]>) -> io::Result<Command> {
        let devices = match gpus.unwrap_or_default() {
            [] => Vec::new(),
            ids if self.engine.ends_with("podman") => {
                ids.iter().map(|id| format!("--device=nvidia.com/gpu={id}")).collect()
            }
            ids => {
                // Docker's daemon can number the GPUs differently, as it does outside a Slurm job.
                let mut uuids = ids.iter().map(|id| self.resources.gpus.get_uuid(id));
                vec![format!("--gpus=\"device={}\"", uuids.join(","))]
            }
        };
        let mut command = Command::new(&self.engine);
        // Out of the terminal's reach, so that Ctrl-C is the server's to handle.
        command
            .args(["run", "--name", &format!("tusk-{name}")])
            .args(devices)
            .args(&self.arguments)
            .process_group(0);
        Ok(command)
    }

    fn kill(&mut self, name: &str, child: &mut Child) {
        // The closed pipe ends a container that is too young to be found by its name.
        drop(child.stdin.take());
        output(Command::new(&self.engine).args(["kill", &format!("tusk-{name}")])).ok();
    }
}
