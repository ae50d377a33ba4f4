//! Starts and stops the whole server.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::server::TcpIncoming;
use tonic_health::{ServingStatus, server::HealthReporter};
use tusk_auth::{Caller, tokens};
use tusk_kubernetes::{Cluster, KubernetesRunner};
use tusk_pfs::{Pfs, journal::CLOSED};
use tusk_pps::{
    Key, Pps, Settings,
    runner::{Choice, Dial, Gpus, LocalRunner, LocalSettings, Runner},
};

use tusk_remote::Policy;

use crate::{
    Endpoint, Folder, Runtimes,
    calls::Api,
    gate::Gate,
    listener,
    metrics::Metrics,
    s3::Gateway,
    store_access::{StoreAccess, open_store},
    tls::{self, TlsFiles},
    upkeep,
};

const RETRY_DELAY: Duration = Duration::from_millis(250);

pub struct Config {
    /// A folder or a URL. The default is `store` in the server's folder.
    pub store: Option<String>,
    pub store_access: StoreAccess,
    pub listen: SocketAddr,
    /// Where the S3 gateway listens, if it has a port of its own.
    pub s3_listener: Option<std::net::TcpListener>,
    pub no_auth: bool,
    pub tls: Option<TlsFiles>,
    /// The default is kept in the server's folder.
    pub secrets_key: Option<String>,
    pub metrics_token: Option<String>,
    pub workers: Workers,
    pub max_datums: u64,
    /// The server adds its own places to it.
    pub remote: Policy,
    /// The least time between collections that start by themselves, if any do.
    pub gc_interval: Option<Duration>,
    /// See [`Settings::on_demand`].
    pub on_demand: bool,
}

pub enum Workers {
    Local {
        choice: Choice,
        container_engine: Option<PathBuf>,
        gpus: Option<Vec<String>>,
    },
    Pods {
        settings: tusk_kubernetes::Settings,
        /// The host and port at which pods reach the server. The default is where it listens.
        address: Option<String>,
        follows_resources: bool,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {0}: {1}; choose another address with --listen")]
    Listen(SocketAddr, io::Error),
    #[error(
        "--no-auth lets any caller run code, so it needs a loopback address, and {0} is not one"
    )]
    OpenToAll(SocketAddr),
    #[error(
        "pods cannot reach the server at {0}; give --listen an address that they can, or add --worker-address HOST:PORT"
    )]
    HiddenFromPods(SocketAddr),
    #[error("cannot find a cluster: {0}; set KUBECONFIG, or choose another --runner")]
    NoCluster(Box<dyn std::error::Error + Send + Sync>),
    #[error(
        "{0} was last used with another store; add `--store {1}`, or `--store {0}/store` for its own"
    )]
    OtherStore(PathBuf, String),
    #[error(
        "the store {0} is in use by a server with another --dir, or that server crashed; use that \
         server or its --dir, or add --take-over, which stops the server if it is running"
    )]
    StoreInUse(String),
    #[error("cannot start the server: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] tusk_pfs::Error),
    #[error(transparent)]
    Pipelines(#[from] tusk_pps::Error),
}

/// Dropping it stops the workers, logs what they had done, and closes the store.
pub struct Server {
    pub endpoint: Endpoint,
    pps: Arc<Pps>,
    gc_interval: Option<Duration>,
    runtimes: Option<Runtimes>,
    /// Accept loops that have not started. Until they do, connections wait in the sockets' backlogs.
    pending_listeners: Mutex<Vec<BoxFuture<'static, ()>>>,
    health_reporter: HealthReporter,
    folder: Folder,
}

impl Server {
    /// Opens the store and starts its pipelines. An `on_demand` server accepts connections at once. Any
    /// other does so from [`Self::run_until_stopped`] on, so that its root token can be set first.
    pub fn start(folder: Folder, config: Config) -> Result<Self, StartError> {
        let Config {
            store,
            store_access,
            listen,
            s3_listener,
            no_auth,
            tls,
            secrets_key,
            metrics_token,
            workers,
            max_datums,
            mut remote,
            gc_interval,
            on_demand,
        } = config;
        let addresses =
            [Some(listen), s3_listener.as_ref().map(|listener| listener.local_addr()).transpose()?];
        if let Some(open) =
            addresses.into_iter().flatten().find(|address| no_auth && !address.ip().is_loopback())
        {
            return Err(StartError::OpenToAll(open));
        }
        if matches!(workers, Workers::Pods { address: None, .. })
            && dialable(listen).ip().is_loopback()
        {
            return Err(StartError::HiddenFromPods(listen));
        }
        allow_many_connections();
        let runtimes = Runtimes::new()?;
        // The port comes first, so that a server that cannot listen takes the store from nobody.
        let incoming = runtimes
            .requests
            .block_on(async { TcpIncoming::bind(listen) })
            .map_err(|error| StartError::Listen(listen, error))?;
        let (ip, bound) = (listen.ip(), dialable(incoming.local_addr()?));
        let key = Key::new(&secrets_key.map_or_else(|| folder.key(), Ok)?);
        let (tls, certificate) = tls.map(|files| tls::acceptor(files, &key)).transpose()?.unzip();
        let dial = |address: &str| Dial {
            address: format!("grpc{}://{address}", if tls.is_some() { "s" } else { "" }),
            certificate: certificate.clone(),
        };
        let endpoint = Endpoint {
            address: dial(&bound.to_string()).address,
            token: tokens::draw(),
            certificate: certificate.clone(),
        };
        let cluster = match &workers {
            Workers::Pods { settings, .. } => Some(
                runtimes
                    .background
                    .block_on(Cluster::new(settings.namespace.clone()))
                    .map_err(StartError::NoCluster)?,
            ),
            Workers::Local { .. } => None,
        };

        if let Some(last) = folder.last_store().filter(|_| store.is_none()) {
            return Err(StartError::OtherStore(folder.settings_path.clone(), last));
        }
        let store = store.unwrap_or_else(|| folder.own_store().to_string_lossy().into());
        let objects = open_store(&folder, &store, store_access)?;
        let pfs = Arc::new(Pfs::open(objects, &folder.path, tusk_pps::HOOKS)?);
        folder.note_store(&store)?;

        remote.own_bucket = store.parse().ok();
        remote.own_folders = [&folder.path, Path::new(store.trim_start_matches("file://"))]
            .into_iter()
            .filter_map(|own| own.canonicalize().ok())
            .collect();
        let follows_resources = matches!(workers, Workers::Pods { follows_resources: true, .. });
        let (container_sender, container_connections) = tokio::sync::mpsc::unbounded_channel();
        let runner: Box<dyn Runner> = match workers {
            Workers::Local { choice, container_engine, gpus } => {
                Box::new(LocalRunner::new(LocalSettings {
                    choice,
                    container_engine,
                    program: std::env::current_exe()?,
                    dial: dial(&bound.to_string()),
                    connection_handler: Arc::new(move |stream| _ = container_sender.send(stream)),
                    ip,
                    directory: folder.path.join("tusk-workers"),
                    gpus: Gpus::new(gpus),
                }))
            }
            Workers::Pods { settings, address, .. } => {
                let (cluster, dial) = (
                    cluster.as_ref().expect("pods have a cluster"),
                    dial(&address.unwrap_or(bound.to_string())),
                );
                Box::new(runtimes.background.block_on(KubernetesRunner::start(
                    cluster,
                    settings,
                    dial,
                    pfs.id(),
                )))
            }
        };
        let pps = Pps::start(
            pfs,
            runner,
            Settings {
                max_datums,
                on_demand,
                key,
                retry_delay: RETRY_DELAY,
                remote: remote.into(),
            },
        )?;
        let gate = Gate::new(pps.clone(), &endpoint.token, metrics_token.as_deref(), no_auth);
        if let Some(cluster) = cluster.clone().filter(|_| follows_resources) {
            runtimes.background.spawn(tusk_kubernetes::follow_resources(cluster, pps.clone()));
        }
        let api = Api(pps.clone(), Arc::default());
        let mut listeners = Vec::new();
        if let Some(port) = s3_listener {
            port.set_nonblocking(true)?;
            let port =
                runtimes.requests.block_on(async { tokio::net::TcpListener::from_std(port) })?;
            let routes = Gateway::new(api.clone(), gate.clone()).routes();
            listeners.push(listener::serve(routes, port.into(), tls.clone()).boxed());
        }
        let health_reporter = HealthReporter::new();
        let metrics = Metrics::new(pps.clone(), cluster);
        let routes = listener::routes(api, gate, metrics, health_reporter.clone());
        listeners.push(listener::serve_containers(routes.clone(), container_connections).boxed());
        listeners.push(listener::serve(routes, incoming, tls).boxed());

        let server = Self {
            endpoint,
            pps,
            gc_interval,
            runtimes: Some(runtimes),
            pending_listeners: listeners.into(),
            health_reporter,
            folder,
        };
        if on_demand {
            server.accept_connections()?;
        }
        Ok(server)
    }

    fn get_runtimes(&self) -> &Runtimes {
        self.runtimes.as_ref().expect("only drop takes the runtimes")
    }

    /// Starts the listeners, and writes the endpoint to the server's directory.
    fn accept_connections(&self) -> io::Result<()> {
        for accept_loop in self.pending_listeners.lock().drain(..) {
            self.get_runtimes().spawn_listener(accept_loop);
        }
        self.folder.advertise(&self.endpoint)
    }

    pub fn restored_from(&self) -> Option<&str> {
        self.pps.pfs.restored_from()
    }

    pub fn store_id(&self) -> &str {
        self.pps.pfs.id()
    }

    /// A token for a store that has none yet. It counts once it is given to `set_root_token`.
    pub fn draw_root_token(&self) -> Result<Option<String>, StartError> {
        Ok(self.pps.pfs.read(tokens::root)?.is_none().then(tokens::draw))
    }

    pub fn set_root_token(&self, token: &str) -> Result<(), StartError> {
        Ok(self.pps.pfs.transact(|txn| tokens::set_root(txn, token))?)
    }

    /// For a server that is too short-lived to do so in the background.
    pub fn collect_if_due(&self) {
        self.gc_interval
            .into_iter()
            .for_each(|interval| _ = upkeep::collect_if_due(&self.pps.pfs, interval));
    }

    /// Accepts connections, calls `ready`, then waits for SIGINT or SIGTERM. Fails
    /// if the store is lost to another server.
    pub fn run_until_stopped(&self, ready: impl FnOnce()) -> Result<(), StartError> {
        let call = Api(self.pps.clone(), Arc::default()).call_by(Caller::Root);
        self.get_runtimes().background.block_on(async {
            let (mut interrupt, mut terminate) =
                (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
            self.accept_connections()?;
            ready();
            self.gc_interval.into_iter().for_each(|interval| {
                _ = tokio::spawn(upkeep::collect_regularly(self.pps.pfs.clone(), interval))
            });
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = call.wait_for(CLOSED.into(), |_| Ok(None::<()>)) => {}
            }
            self.pps.pfs.journal.closed().map_or(Ok(()), |why| Err(why.into()))
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.folder.withdraw();
        futures::executor::block_on(
            self.health_reporter.set_service_status("", ServingStatus::NotServing),
        );
        self.pps.shut_down();
        if let Some(runtimes) = self.runtimes.take() {
            runtimes.shut_down();
        }
    }
}

fn dialable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    address
}

/// Each worker has two, and the usual soft limit is 1,024 open files.
fn allow_many_connections() {
    const WANTED: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|current| current < WANTED) {
        setrlimit(
            Resource::Nofile,
            Rlimit { current: Some(maximum.unwrap_or(WANTED).min(WANTED)), maximum },
        )
        .ok();
    }
}
