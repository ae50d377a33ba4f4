//! The Unix sockets that connect containers on a private network with the server.
//!
//! The server listens on both, and a container mounts them read-only. So nothing that user code
//! writes can redirect a connection that the server makes.

use std::{
    collections::HashMap,
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    sync::{Arc, Weak, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;
use socket2::SockRef;
use tempfile::TempDir;
use tusk_pfs::CommitKey;

/// Time to wait after `accept` fails, as it does when no file descriptor is free.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// Maximum time for a worker to offer a tunnel connection, and then to connect it to its port.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(5);
/// A worker offers one connection at a time. The others are those of workers that have exited.
const MAX_IDLE_CONNECTIONS: usize = 64;

/// Takes each connection that a [`SocketListener`] accepts.
pub type ConnectionHandler = Arc<dyn Fn(UnixStream) + Send + Sync>;

/// Listens on a socket file that only the server's user can reach, except through a mount.
pub struct SocketListener {
    listener: Arc<UnixListener>,
    acceptor: Option<JoinHandle<()>>,
    directory: TempDir,
}

impl SocketListener {
    const FILE_NAME: &str = "socket";

    pub fn start(parent_directory: &Path, handler: ConnectionHandler) -> io::Result<Self> {
        fs::create_dir_all(parent_directory)?;
        let directory = tempfile::Builder::new()
            .prefix("socket-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent_directory)?;

        // A socket address has at most 107 bytes, which the directory's own path can exceed.
        let handle = File::open(directory.path())?;
        let short_path = format!("/proc/self/fd/{}/{}", handle.as_raw_fd(), Self::FILE_NAME);
        let listener = Arc::new(UnixListener::bind(&short_path)?);
        // The worker connects as the pipeline's user, which can be any.
        fs::set_permissions(&short_path, Permissions::from_mode(0o666))?;

        let acceptor = {
            let listener = listener.clone();
            thread::Builder::new().spawn(move || accept_until_shutdown(&listener, &handler))?
        };
        Ok(Self { listener, acceptor: Some(acceptor), directory })
    }

    pub fn get_path(&self) -> PathBuf {
        self.directory.path().join(Self::FILE_NAME)
    }
}

fn accept_until_shutdown(listener: &UnixListener, handler: &ConnectionHandler) {
    for connection in listener.incoming() {
        match connection {
            Ok(stream) => handler(stream),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(ACCEPT_RETRY_DELAY),
        }
    }
}

impl Drop for SocketListener {
    fn drop(&mut self) {
        // On Linux this makes a blocked `accept` return EINVAL.
        let is_shut_down =
            SockRef::from(&*self.listener).shutdown(std::net::Shutdown::Both).is_ok();
        if is_shut_down && let Some(acceptor) = self.acceptor.take() {
            acceptor.join().ok();
        }
    }
}

/// A reverse tunnel to the loopback ports of a service's container.
///
/// The worker keeps one idle connection open. The server writes a port number to it (two bytes, big
/// endian), and the worker answers with one byte once it has connected to that port.
pub struct Tunnel {
    listener: SocketListener,
    idle_connections: Mutex<mpsc::Receiver<UnixStream>>,
}

impl Tunnel {
    fn open(parent_directory: &Path) -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(MAX_IDLE_CONNECTIONS);
        let handler = Arc::new(move |stream| _ = sender.try_send(stream));
        let listener = SocketListener::start(parent_directory, handler)?;
        Ok(Self { listener, idle_connections: Mutex::new(receiver) })
    }

    pub fn get_path(&self) -> PathBuf {
        self.listener.get_path()
    }

    /// Connects to `port` in the container. After a failure the caller can try again.
    pub fn connect(&self, port: u16) -> io::Result<UnixStream> {
        let idle_connections =
            self.idle_connections.try_lock_for(TUNNEL_TIMEOUT).ok_or(io::ErrorKind::TimedOut)?;
        let mut stream = idle_connections.recv_timeout(TUNNEL_TIMEOUT).map_err(io::Error::other)?;
        drop(idle_connections);

        stream.set_read_timeout(Some(TUNNEL_TIMEOUT))?;
        stream.write_all(&port.to_be_bytes())?;
        stream.read_exact(&mut [0])?;
        stream.set_read_timeout(None)?;
        Ok(stream)
    }
}

/// The tunnel of each worker pool that has one.
#[derive(Default)]
pub struct TunnelRegistry(Mutex<HashMap<CommitKey, Weak<Tunnel>>>);

impl TunnelRegistry {
    /// Opens the tunnel of `pool`, which stays registered until the result is dropped.
    pub fn open(&self, pool: &CommitKey, parent_directory: &Path) -> io::Result<Arc<Tunnel>> {
        let tunnel = Arc::new(Tunnel::open(parent_directory)?);
        let mut tunnels = self.0.lock();
        tunnels.retain(|_, tunnel| tunnel.strong_count() > 0);
        tunnels.insert(pool.clone(), Arc::downgrade(&tunnel));
        Ok(tunnel)
    }

    pub fn find_tunnel(&self, pool: &CommitKey) -> Option<Arc<Tunnel>> {
        self.0.lock().get(pool)?.upgrade()
    }
}
