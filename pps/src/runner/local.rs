//! Runs each worker as a child of the server: a plain process, or a container engine's client.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
    net::IpAddr,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    thread::JoinHandle,
};

use rustix::process::{Pid, WaitId, WaitIdOptions, WaitIdStatus, waitid};
use tusk_pfs::RepoKey;
use tusk_proto::{
    WORKER_CERTIFICATE_VARIABLE, WORKER_TOKEN_VARIABLE,
    pps::{CreatePipelineRequest, ResourceSpec, Service, Transform},
};

use super::{
    Charter, Dial, Ending, Fleet, Front, News, Patience, Place, Runner,
    container::{ContainerResources, Containers, get_error_line},
    forward::{Backend, Forwarder},
    gpus::{self, Gpus, Held},
    host::Host,
    image_name,
    sockets::{ConnectionHandler, SocketListener, TunnelRegistry},
};
use crate::{Version, spec::SpecError};

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    /// A container for a spec that has an image.
    BySpec,
    Host,
    Container,
}

pub struct LocalRunner {
    choice: Choice,
    dial: Dial,
    /// Where services listen.
    ip: IpAddr,
    host: Arc<Host>,
    containers: Containers,
    gpus: Arc<Gpus>,
    directory: PathBuf,
    connection_handler: ConnectionHandler,
    tunnels: Arc<TunnelRegistry>,
}

/// Starts and kills one kind of child.
pub(super) trait Launcher: Send {
    /// A command that runs `tusk worker` with any arguments that are added. `gpus` is `None` if the machine has none.
    fn command(&mut self, name: &str, gpus: Option<&[&str]>) -> io::Result<Command>;

    /// Makes the child end, with all that it started.
    fn kill(&mut self, name: &str, child: &mut Child);

    /// Called once the child has ended.
    fn clean_up(&mut self, _name: &str) {}
}

pub struct LocalSettings {
    pub choice: Choice,
    pub container_engine: Option<PathBuf>,
    /// The `tusk` binary.
    pub program: PathBuf,
    /// How workers on the host reach the server.
    pub dial: Dial,
    /// Serves the API on a connection from a worker in a container.
    pub connection_handler: ConnectionHandler,
    /// Where services listen.
    pub ip: IpAddr,
    /// Contains the scratch directories of host workers, and the sockets of containers.
    pub directory: PathBuf,
    pub gpus: Gpus,
}

impl LocalRunner {
    pub fn new(settings: LocalSettings) -> Self {
        Self {
            choice: settings.choice,
            dial: settings.dial,
            ip: settings.ip,
            host: Host::new(settings.program.clone(), settings.directory.clone()).into(),
            containers: Containers::new(settings.container_engine, settings.program),
            gpus: settings.gpus.into(),
            directory: settings.directory,
            connection_handler: settings.connection_handler,
            tunnels: Arc::default(),
        }
    }

    fn has_private_network(&self, spec: &CreatePipelineRequest) -> bool {
        self.place(spec) == Place::Container && self.containers.has_private_network()
    }

    fn create_container_resources(&self, charter: &Charter) -> io::Result<ContainerResources> {
        let spec = &charter.version.spec;
        let server_socket =
            SocketListener::start(&self.directory, self.connection_handler.clone())?;
        let mut tunnel = None;
        if spec.exposed_service().is_some() && self.has_private_network(spec) {
            tunnel = Some(self.tunnels.open(charter.post, &self.directory)?);
        }
        Ok(ContainerResources { server_socket, tunnel, gpus: self.gpus.clone() })
    }
}

impl Runner for LocalRunner {
    fn place(&self, spec: &CreatePipelineRequest) -> Place {
        let has_image =
            spec.transform.as_ref().is_some_and(|transform| !transform.image.is_empty());
        match self.choice {
            Choice::Container => Place::Container,
            Choice::BySpec if has_image => Place::Container,
            _ => Place::Host,
        }
    }

    fn check(&self, spec: &CreatePipelineRequest) -> Result<Vec<String>, SpecError> {
        let transform = spec.transform.clone().unwrap_or_default();
        self.gpus.check(spec)?;
        // Without these the code would run, and could give another result.
        let needs_cluster =
            [("pod_spec", !spec.pod_spec.is_empty()), ("pod_patch", !spec.pod_patch.is_empty())];
        if let Some((key, _)) = needs_cluster.iter().find(|(_, is_set)| *is_set) {
            return Err(SpecError::new(
                key,
                "only the kubernetes runner supports this key; remove it to run on this machine",
            ));
        }
        let is_host = self.place(spec) == Place::Host;
        if is_host {
            self.host.check(&transform)?
        } else {
            self.containers.check()?
        }
        let has_amounts = |resources: &ResourceSpec| {
            ResourceSpec { gpu: None, ..resources.clone() } != ResourceSpec::default()
        };
        let unused = [
            ("resource_requests", spec.resource_requests.as_ref().is_some_and(has_amounts)),
            ("resource_limits", is_host && spec.resource_limits.as_ref().is_some_and(has_amounts)),
            (
                "resource_limits.disk",
                !is_host
                    && spec.resource_limits.as_ref().is_some_and(|limits| !limits.disk.is_empty()),
            ),
            ("scheduling_spec", spec.scheduling_spec.is_some()),
            ("tolerations", !spec.tolerations.is_empty()),
            ("metadata", spec.metadata.is_some()),
            ("transform.image_pull_secrets", !transform.image_pull_secrets.is_empty()),
            ("transform.memory_volume", is_host && transform.memory_volume),
        ];
        let runner = if is_host { "host" } else { "container" };
        let unused = unused.iter().filter(|(_, is_set)| *is_set);
        let mut notes: Vec<_> = unused
            .map(|(key, _)| format!("`{key}` has no effect on the {runner} runner"))
            .collect();
        // A service or a gang has its own reasons to name the loopback address.
        if !is_host && spec.exposed_service().is_none() && spec.gang <= 1 {
            notes.extend(self.containers.check_loopback_use(&transform));
        }
        Ok(notes)
    }

    fn resolve_image(
        &self,
        spec: &CreatePipelineRequest,
        patience: Patience,
    ) -> Result<String, String> {
        self.containers.resolve(image_name(spec), patience)
    }

    fn front(
        &self,
        pipeline: &RepoKey,
        version: &Version,
        service: &Service,
    ) -> Result<Box<dyn Front>, String> {
        let backend = if self.has_private_network(&version.spec) {
            Backend::Tunnel { tunnels: self.tunnels.clone(), pipeline: pipeline.clone() }
        } else {
            Backend::Loopback
        };
        Ok(Box::new(Forwarder::new(self.ip, service, backend)?))
    }

    fn keep_resources(&self, pipeline: &RepoKey) -> Box<dyn Send> {
        Box::new(self.gpus.keep_for(pipeline))
    }

    fn fleet(&self, charter: Charter, news: News) -> Result<Box<dyn Fleet>, String> {
        self.gpus.check(&charter.version.spec).map_err(|error| error.why)?;
        let launcher = match self.place(&charter.version.spec) {
            Place::Host => self.host.launcher(charter.version.transform()),
            _ => {
                let resources = self.create_container_resources(&charter).map_err(|error| {
                    format!(
                        "cannot create a Unix socket in {}: {error}; choose a --dir on a local disk",
                        self.directory.display()
                    )
                })?;
                self.containers.launcher(charter.version, resources)?
            }
        };
        Ok(Box::new(Children {
            pipeline: charter.post.repo.clone(),
            launcher,
            dial: self.dial.clone(),
            token: charter.token.into(),
            secret_flags: secret_folders(charter.version.transform())
                .map(|folder| format!("--secret-folder={folder}"))
                .collect(),
            news,
            running: HashMap::new(),
            gpus: self.gpus.clone(),
            gpus_each: gpus::per_worker(&charter.version.spec),
            gang: charter.version.workers_per_datum() as usize,
            reserved: Vec::new(),
            held: HashMap::new(),
            waiting: None,
        }))
    }
}

struct Children {
    pipeline: RepoKey,
    launcher: Box<dyn Launcher>,
    dial: Dial,
    token: String,
    secret_flags: Vec<String>,
    news: News,
    /// Each with the thread that watches it.
    running: HashMap<String, (Child, JoinHandle<()>)>,
    gpus: Arc<Gpus>,
    gpus_each: usize,
    gang: usize,
    /// For the workers that are about to start.
    reserved: Vec<Held>,
    held: HashMap<String, Vec<Held>>,
    waiting: Option<File>,
}

pub(super) fn secret_folders(transform: &Transform) -> impl Iterator<Item = &str> {
    itertools::Itertools::unique(
        transform
            .secrets
            .iter()
            .map(|secret| secret.mount_path.trim_end_matches('/'))
            .filter(|path| !path.is_empty()),
    )
}

fn describe(status: Option<WaitIdStatus>) -> String {
    const KILLED_IN_CONTAINER: i32 = 128 + 9;
    match status.map(|status| (status.exit_status(), status.terminating_signal())) {
        Some((Some(KILLED_IN_CONTAINER), _) | (_, Some(9))) => {
            "it was killed, perhaps for running out of memory".into()
        }
        Some((Some(code), _)) => format!("it ended with exit status {code}"),
        Some((_, Some(signal))) => format!("it was killed by signal {signal}"),
        _ => "it ended".into(),
    }
}

impl Children {
    fn spawn(&mut self, name: &str) -> io::Result<(Child, JoinHandle<()>)> {
        let held =
            self.held.entry(name.into()).or_insert(self.reserved.drain(..self.gpus_each).collect());
        let ids: Vec<_> = held.iter().map(|gpu| gpu.id.as_str()).collect();
        let mut child = self
            .launcher
            .command(name, self.gpus.are_known().then_some(&ids))?
            .args(["--server", &self.dial.address, "--name", name, "--attached"])
            .args(&self.secret_flags)
            .env(WORKER_TOKEN_VARIABLE, &self.token)
            .env(WORKER_CERTIFICATE_VARIABLE, self.dial.certificate.as_deref().unwrap_or_default())
            // The worker ends when this pipe does, and so with the server, however that dies.
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let (pid, mut stderr) =
            (Pid::from_child(&child), child.stderr.take().expect("stderr is piped"));
        let (news, name) = (self.news.clone(), name.to_owned());
        let watcher = std::thread::spawn(move || {
            let mut said = Vec::new();
            stderr.read_to_end(&mut said).ok();
            // The child stays unreaped until `stop`, so that its ID is nobody else's meanwhile.
            let status = waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            tusk_os::kill_session(pid);
            let last_words = get_error_line(&said);
            news.ended(
                &name,
                Ending::Crashed(last_words.unwrap_or_else(|| describe(status.ok().flatten()))),
            );
        });
        Ok((child, watcher))
    }
}

impl Fleet for Children {
    fn reserve(&mut self, wanted: u64, present: u64) -> u64 {
        let (each, gang, present) = (self.gpus_each, self.gang, present as usize);
        if each == 0 {
            return wanted;
        }
        let in_whole_gangs =
            |free: usize| ((present + free / each) / gang * gang).saturating_sub(present) * each;
        self.reserved = if wanted == 0 {
            Vec::new()
        } else {
            self.gpus.take(&self.pipeline, wanted as usize * each, in_whole_gangs)
        };
        let granted = (self.reserved.len() / each) as u64;
        self.waiting = (granted < wanted).then(|| self.gpus.wait()).flatten();
        granted
    }

    fn shortage(&self) -> String {
        format!(
            "waiting for free GPUs: a datum needs {} of the {} here",
            self.gpus_each * self.gang,
            self.gpus.ids().len()
        )
    }

    fn is_shared(&self) -> bool {
        self.gpus_each > 0
    }

    fn should_yield(&mut self) -> bool {
        self.is_shared() && self.waiting.is_none() && self.gpus.are_awaited()
    }

    fn start(&mut self, name: &str) {
        match self.spawn(name) {
            Ok(running) => _ = self.running.insert(name.into(), running),
            Err(error) => self.news.ended(name, Ending::Crashed(error.to_string())),
        }
    }

    fn stop(&mut self, name: &str, _: bool) {
        if let Some((mut child, watcher)) = self.running.remove(name) {
            self.launcher.kill(name, &mut child);
            watcher.join().ok();
            child.wait().ok();
        }
        self.gpus.release(&self.pipeline, self.held.remove(name).unwrap_or_default());
        self.launcher.clean_up(name);
    }
}
