//! A loopback TCP proxy between the CLI and the server, which can pause or drop connections.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use crate::harness::Tusk;

const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default)]
struct ProxyState {
    server_address: String,
    /// Closes a connection on which the server has sent nothing for this long.
    idle_timeout: Option<Duration>,
    closed_connection_count: usize,
    forwarded_bytes: usize,
    /// Forwarding pauses while `forwarded_bytes` is at least this.
    byte_limit: Option<usize>,
}

impl ProxyState {
    fn is_paused(&self) -> bool {
        self.byte_limit.is_some_and(|limit| self.forwarded_bytes >= limit)
    }
}

#[derive(Clone)]
pub struct ServerProxy {
    address: String,
    state: Arc<Mutex<ProxyState>>,
    state_changed: Arc<Condvar>,
}

impl ServerProxy {
    pub fn start(tusk: &Tusk) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            state: Arc::default(),
            state_changed: Arc::default(),
        };
        proxy.set_server(tusk);

        let acceptor = proxy.clone();
        thread::spawn(move || {
            for client in listener.incoming() {
                acceptor.connect_client(client.unwrap());
            }
        });
        proxy
    }

    /// Returns a script in which `tusk` connects through the proxy.
    pub fn wrap_script(&self, script: &str) -> String {
        format!("export PACHD_ADDRESS=grpc://{}; {script}", self.address)
    }

    pub fn set_server(&self, tusk: &Tusk) {
        let address = tusk.address.trim_start_matches("grpc://").to_owned();
        self.update_state(|state| state.server_address = address);
    }

    pub fn set_idle_timeout(&self, timeout: Duration) {
        self.update_state(|state| state.idle_timeout = Some(timeout));
    }

    pub fn pause_after(&self, byte_count: usize) {
        self.update_state(|state| state.byte_limit = Some(state.forwarded_bytes + byte_count));
    }

    pub fn resume_forwarding(&self) {
        self.update_state(|state| state.byte_limit = None);
    }

    pub fn wait_until_paused(&self) {
        drop(self.wait_until(ProxyState::is_paused));
    }

    pub fn wait_for_closed_connection(&self) {
        let previous_count = self.state.lock().unwrap().closed_connection_count;
        drop(self.wait_until(|state| state.closed_connection_count > previous_count));
    }

    fn update_state(&self, update: impl FnOnce(&mut ProxyState)) {
        update(&mut self.state.lock().unwrap());
        self.state_changed.notify_all();
    }

    fn wait_until(&self, condition: impl Fn(&ProxyState) -> bool) -> MutexGuard<'_, ProxyState> {
        let state = self.state.lock().unwrap();
        let (state, result) = self
            .state_changed
            .wait_timeout_while(state, WAIT_TIMEOUT, |state| !condition(state))
            .unwrap();
        assert!(!result.timed_out(), "the proxy did not reach the expected state");
        state
    }

    fn connect_client(&self, client: TcpStream) {
        let state = self.state.lock().unwrap();
        let Ok(server) = TcpStream::connect(&state.server_address) else { return };
        server.set_read_timeout(state.idle_timeout).unwrap();
        let (client, server) = (Arc::new(client), Arc::new(server));

        let (proxy, source, destination) = (self.clone(), client.clone(), server.clone());
        thread::spawn(move || proxy.forward_bytes(&source, &destination));
        let proxy = self.clone();
        thread::spawn(move || {
            proxy.forward_bytes(&server, &client);
            proxy.update_state(|state| state.closed_connection_count += 1);
        });
    }

    fn forward_bytes(&self, mut source: &TcpStream, mut destination: &TcpStream) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(byte_count @ 1..) = source.read(&mut buffer) {
            drop(self.wait_until(|state| !state.is_paused()));
            if destination.write_all(&buffer[..byte_count]).is_err() {
                break;
            }
            self.update_state(|state| state.forwarded_bytes += byte_count);
        }
        source.shutdown(Shutdown::Both).ok();
        destination.shutdown(Shutdown::Both).ok();
    }
}
