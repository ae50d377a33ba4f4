//! The flags that `serve` and `run` share, and the start of the server that both have.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;
use tusk_client::{Address, Client, Error, Trust};
use tusk_pps::runner::Choice;
use tusk_server::{Config, Endpoint, Folder, Server, StoreAccess, Workers};

const KEY_VARIABLE: &str = "TUSK_SECRETS_KEY";
const MIN_KEY_LENGTH: usize = 32;
/// How long a process that holds the folder may take to start or stop its server.
const JOIN_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Runner {
    /// Pods for a server in a cluster; elsewhere a container for a spec with an image, and otherwise the host
    Auto,
    /// Processes on this machine, even for a spec with an image, which is not used
    Host,
    /// Docker or Podman containers
    Container,
    /// Pods
    Kubernetes,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct Engine {
    /// Where data lives: a folder, s3://BUCKET/PREFIX, gs://… or az://… [default: DIR/store]
    #[arg(long, value_name = "URL", value_parser = crate::local_path::parse_store_location)]
    store: Option<String>,
    /// Where workers run
    #[arg(long, value_enum, default_value = "auto")]
    pub runner: Runner,
    /// The program that runs containers [default: docker if it answers, or else podman]
    #[arg(long, value_name = "PROGRAM", env = "TUSK_CONTAINER_ENGINE")]
    container_engine: Option<PathBuf>,
    /// The GPUs that workers may get, by index or UUID, as in 0,1 [default: CUDA_VISIBLE_DEVICES, or else all]
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = |id: &str| tusk_pfs::check_name(id).map(|()| id.to_owned()))]
    gpus: Option<Vec<String>>,
    /// Fail a job at once if it has more datums than this
    #[arg(long, default_value_t = 100_000_000, value_name = "N")]
    max_datums: u64,
    /// The least time between collections of garbage that start by themselves. 0s is never
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = parse_span)]
    gc_interval: Duration,
    /// Let users' URLs reach these loopback or private addresses, as in 10.1.0.0/16
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = parse_network)]
    allow_network: Vec<IpNet>,
    /// Let users' file:// URLs read and write below this folder of the server's
    #[arg(long, value_name = "FOLDER", value_parser = |path: &str| std::fs::canonicalize(path))]
    allow_folder: Vec<PathBuf>,
    /// The form of the server's own log, on stderr
    #[arg(long, value_enum, default_value = "text")]
    pub log_format: LogFormat,
    /// error, warn, info or debug [default: warn, or with JSON info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
}

/// The flag of the commands that start a short-lived server.
#[derive(Args)]
pub struct TakeOverFlag {
    /// Use the store even if a server with another --dir is using it, or crashed. A running one stops
    #[arg(long)]
    take_over: bool,
}

impl TakeOverFlag {
    pub fn get_store_access(&self, is_dry_run: bool) -> StoreAccess {
        if is_dry_run {
            StoreAccess::DryRun
        } else if self.take_over {
            StoreAccess::TakeOver
        } else {
            StoreAccess::UnlessInUse
        }
    }
}

/// Such as `90s` or `30d`.
pub fn parse_span(text: &str) -> Result<Duration> {
    let span = humantime::parse_duration(text)?;
    ensure!(span <= Duration::from_secs(100 * 365 * 86_400), "it can be at most 100 years");
    Ok(span)
}

fn parse_network(text: &str) -> Result<IpNet> {
    Ok(text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from))?)
}

fn is_server_gone(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(Error::is_disconnect)
}

/// Secrets come in variables, since anyone on the machine can read a command line.
pub fn secret(variable: &str) -> Option<String> {
    Some(std::env::var(variable).ok()?.trim().to_owned()).filter(|secret| !secret.is_empty())
}

impl Engine {
    /// Returns the value of `--store`, if that is a local directory.
    pub fn get_store_directory(&self) -> Option<&Path> {
        let store = self.store.as_deref()?.trim_start_matches("file://");
        if store.contains("://") { None } else { Some(Path::new(store)) }
    }

    /// For a server whose workers are on this machine.
    pub fn config(&self, listen: SocketAddr) -> Result<Config> {
        let secrets_key = secret(KEY_VARIABLE);
        ensure!(
            secrets_key.as_ref().is_none_or(|key| key.len() >= MIN_KEY_LENGTH),
            "{KEY_VARIABLE} needs at least {MIN_KEY_LENGTH} characters; `openssl rand -hex 32` makes one"
        );
        let choice = match self.runner {
            Runner::Host => Choice::Host,
            Runner::Container => Choice::Container,
            Runner::Auto | Runner::Kubernetes => Choice::BySpec,
        };
        Ok(Config {
            store: self.store.clone(),
            store_access: StoreAccess::TakeOver,
            listen,
            s3_listener: None,
            no_auth: false,
            tls: None,
            secrets_key,
            metrics_token: secret("TUSK_METRICS_TOKEN"),
            workers: Workers::Local {
                choice,
                container_engine: self.container_engine.clone(),
                gpus: self.gpus.clone(),
            },
            max_datums: self.max_datums,
            remote: tusk_remote::Policy {
                allowed_networks: self.allow_network.clone(),
                allowed_folders: self.allow_folder.clone(),
                ..Default::default()
            },
            gc_interval: Some(self.gc_interval).filter(|interval| !interval.is_zero()),
            on_demand: false,
        })
    }

    fn start_log(&self) {
        use tracing_subscriber::{filter::Targets, fmt::layer, prelude::*};
        let is_json = self.log_format == LogFormat::Json;
        let level =
            self.log_level.unwrap_or(if is_json { LevelFilter::INFO } else { LevelFilter::WARN });
        // Libraries can log whole requests, with their secrets, at the finer levels.
        let filter =
            Targets::new().with_target("tusk", level).with_default(level.min(LevelFilter::WARN));
        let lines = layer().with_writer(std::io::stderr).with_ansi(false);
        let lines = if is_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
        tracing_subscriber::registry().with(lines).with(filter).try_init().ok();
    }

    /// Runs `work` against a server inside this process, or against the one that holds the folder.
    pub fn with_server(
        &self,
        dir: &Path,
        store_access: StoreAccess,
        work: impl Fn(&Client) -> Result<()>,
    ) -> Result<()> {
        let work_at = |endpoint: &Endpoint| {
            let trust = Trust::Own(endpoint.certificate.clone().unwrap_or_default());
            work(&Client::new(
                endpoint.address.parse::<Address>()?.trusting(trust),
                &endpoint.token,
            )?)
        };
        let build_config = || {
            let config = self.config(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
            anyhow::Ok(Config { on_demand: true, store_access, ..config })
        };
        if store_access == StoreAccess::DryRun {
            match Endpoint::find_running_server(dir).as_ref().map(work_at) {
                Some(Err(error)) if is_server_gone(&error) => {}
                Some(outcome) => return outcome,
                None => {}
            }
            self.start_log();
            let folder =
                Folder::create_for_dry_run(dir).context("cannot create a temporary directory")?;
            let server = Server::start(folder, build_config()?)?;
            return work_at(&server.endpoint);
        }

        let mut waiting_since = Instant::now();
        loop {
            if let Some(server) = self.start(dir, build_config()?)? {
                return work_at(&server.endpoint).inspect(|()| server.collect_if_due());
            }
            let started = Instant::now();
            // The holder may be another run, which takes its server along when it ends.
            match Endpoint::of(dir).as_ref().map(work_at) {
                Some(Err(error)) if is_server_gone(&error) => waiting_since += started.elapsed(),
                Some(outcome) => return outcome,
                None => {}
            }
            ensure!(
                waiting_since.elapsed() < JOIN_PATIENCE,
                "another process holds {} and does not answer; stop it",
                dir.display()
            );
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// For a server that runs no pipeline, and collects only when it is asked to.
    pub fn for_upkeep() -> Self {
        let (runner, log_format) = (Runner::Host, LogFormat::Text);
        Self {
            store: None,
            runner,
            container_engine: None,
            gpus: None,
            max_datums: 0,
            allow_network: Vec::new(),
            allow_folder: Vec::new(),
            gc_interval: Duration::ZERO,
            log_format,
            log_level: None,
        }
    }

    /// Returns `None` if another process holds the folder.
    pub fn start(&self, dir: &Path, config: Config) -> Result<Option<Server>> {
        self.start_log();
        let folder = Folder::lock(dir)
            .with_context(|| format!("cannot use the folder {}", dir.display()))?;
        Ok(folder.map(|folder| Server::start(folder, config)).transpose()?)
    }
}
