//! A service's external port on the server's own machine. While no process listens, connections wait.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use socket2::{SockRef, Socket};
use tusk_pfs::RepoKey;
use tusk_proto::pps::Service;

use super::{DRAIN, Front, Target, sockets::TunnelRegistry};

const HOLD: Duration = Duration::from_secs(60);
const REDIAL_DELAY: Duration = Duration::from_millis(25);
/// While new connections wait, an old one that owes no answer and is silent this long counts as done.
const QUIET: Duration = Duration::from_secs(5);
const COPY_BYTES: usize = 64 << 10;

/// The fixed `internal_port` of each service on the host's network.
static CLAIMED: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

/// Since when a connection has been silent, unless the client has spoken last.
type Answered = Mutex<Option<Instant>>;

#[derive(Default)]
struct Route {
    target: Option<Target>,
    /// The connections to the target, by the order in which they were made.
    open: BTreeMap<u64, Arc<Answered>>,
    dialled: u64,
    is_closed: bool,
}

/// How the server connects to a service's processes.
pub enum Backend {
    /// They listen on the host's own network.
    Loopback,
    /// Each listens in a container with a private network.
    Tunnel { tunnels: Arc<TunnelRegistry>, pipeline: RepoKey },
}

impl Backend {
    fn connect(&self, target: Target) -> io::Result<Socket> {
        match self {
            Self::Loopback => {
                Ok(TcpStream::connect(&tusk_proto::on_loopback(target.port)[..])?.into())
            }
            Self::Tunnel { tunnels, pipeline } => {
                let tunnel = tunnels.find_tunnel(&pipeline.commit(target.post));
                Ok(tunnel.ok_or(io::ErrorKind::NotConnected)?.connect(target.port)?.into())
            }
        }
    }
}

struct Shared {
    backend: Backend,
    route: Mutex<Route>,
    changed: Condvar,
}

pub struct Forwarder {
    address: SocketAddr,
    /// The fixed port of the host on which the code listens, or 0 if there is none.
    internal_port: u16,
    shared: Arc<Shared>,
    /// None if the code itself listens on the external port.
    acceptor: Option<JoinHandle<()>>,
}

impl Forwarder {
    pub fn new(ip: IpAddr, service: &Service, backend: Backend) -> Result<Self, String> {
        let (internal, external) = (service.internal_port as u16, service.external_port as u16);
        let address = SocketAddr::new(ip, if external == 0 { internal } else { external });
        let internal = match backend {
            Backend::Loopback => internal,
            Backend::Tunnel { .. } => 0,
        };
        let shared = Arc::new(Shared { backend, route: Mutex::default(), changed: Condvar::new() });
        let listener = (address.port() != internal).then(|| TcpListener::bind(address)).transpose();
        let listener = listener.map_err(|why| {
            format!("cannot listen on {address}: {why}; choose another `external_port`")
        })?;
        if internal != 0 && !CLAIMED.lock().insert(internal) {
            return Err(format!(
                "another service has the port {internal}; choose another `internal_port`, or leave it out and listen on $PORT"
            ));
        }
        let own = shared.clone();
        let acceptor = listener.map(|listener| {
            std::thread::spawn(move || {
                for client in listener.incoming().take_while(|_| !own.route.lock().is_closed) {
                    let own = own.clone();
                    // Either can fail for want of files or threads, which the next connection may have again.
                    if client
                        .and_then(|client| {
                            std::thread::Builder::new()
                                .spawn(move || own.serve(&SockRef::from(&client)))
                        })
                        .is_err()
                    {
                        std::thread::sleep(REDIAL_DELAY);
                    }
                }
            })
        });
        Ok(Self { address, internal_port: internal, shared, acceptor })
    }
}

/// Passes bytes on until their end, and tells `note` of each lot.
fn copy(mut from: &Socket, mut to: &Socket, note: impl Fn()) {
    to.set_tcp_nodelay(true).ok();
    let mut buffer = vec![0; COPY_BYTES];
    let mut pass_on = || {
        while let len @ 1.. = from.read(&mut buffer)? {
            note();
            to.write_all(&buffer[..len])?;
        }
        io::Result::Ok(Shutdown::Write)
    };
    let direction = pass_on().unwrap_or(Shutdown::Both);
    to.shutdown(direction).ok();
}

impl Shared {
    fn serve(&self, client: &Socket) {
        let (deadline, answered, mut route) =
            (Instant::now() + HOLD, Arc::new(Mutex::new(Some(Instant::now()))), self.route.lock());
        while Instant::now() < deadline && !route.is_closed {
            if let Some(target) = route.target {
                route.dialled += 1;
                let number = route.dialled;
                route.open.insert(number, answered.clone());
                let served = MutexGuard::unlocked(&mut route, || {
                    let server = self.backend.connect(target)?;
                    std::thread::scope(|scope| {
                        // `scope.spawn` would panic at the thread limit, and so let clients end the server.
                        std::thread::Builder::new().spawn_scoped(scope, || {
                            copy(client, &server, || *answered.lock() = None)
                        })?;
                        copy(&server, client, || *answered.lock() = Some(Instant::now()));
                        // The client may keep its side open.
                        self.route.lock().open.remove(&number);
                        io::Result::Ok(())
                    })
                });
                route.open.remove(&number);
                if served.is_ok() {
                    return;
                }
            }
            self.changed.wait_for(&mut route, REDIAL_DELAY);
        }
    }
}

impl Front for Forwarder {
    fn allows_overlap(&self) -> bool {
        self.internal_port == 0
    }

    fn lead_to(&mut self, target: Option<Target>) -> Result<String, String> {
        let (deadline, mut route) = (Instant::now() + DRAIN, self.shared.route.lock());
        let last_old = route.dialled;
        route.target = target;
        self.shared.changed.notify_all();
        let is_busy = |answered: &Answered| {
            target.is_some() || answered.lock().is_none_or(|at| at.elapsed() < QUIET)
        };
        while Instant::now() < deadline
            && route.open.range(..=last_old).any(|(_, answered)| is_busy(answered))
        {
            self.shared.changed.wait_for(&mut route, REDIAL_DELAY);
        }
        Ok(self.address.ip().to_string())
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        CLAIMED.lock().remove(&self.internal_port);
        self.shared.route.lock().is_closed = true;
        // Only a connection wakes the thread that holds the port.
        if let Some(acceptor) = self.acceptor.take()
            && TcpStream::connect(self.address).is_ok()
        {
            acceptor.join().ok();
        }
    }
}
