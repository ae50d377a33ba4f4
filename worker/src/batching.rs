//! `datum_batching`: the code requests each datum with a gRPC call.
//!
//! A call ends a datum, so only the worker's own code may make one. `tusk next datum` proves that
//! with a token from its environment. Pachyderm's SDK sends none, so its connection is traced to a
//! process, which must be a descendant of the worker.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use rustix::process::Pid;
use tokio::{
    net::TcpListener,
    sync::{Mutex, mpsc, oneshot},
};
use tonic::{Request, Response, Status, transport::Server};
use tusk_client::Client;
use tusk_proto::{
    TOKEN_HEADER, WORKER_PORT_VARIABLE,
    worker::{
        NextDatumRequest, NextDatumResponse,
        worker_server::{Worker, WorkerServer},
    },
};

use crate::peer::find_peer_process;

pub const TOKEN_VARIABLE: &str = "TUSK_BATCHING_TOKEN";
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A `NextDatum` call that waits for its response.
pub struct Call {
    /// Why the previous datum failed. Empty if it succeeded.
    pub error: String,
    /// The process that runs the loop: the caller, or the parent of `tusk next datum`.
    pub loop_pid: Pid,
    /// Takes the variables of the next datum.
    pub response: oneshot::Sender<Vec<String>>,
}

pub struct Batching {
    pub port: u16,
    pub token: String,
    calls: Mutex<mpsc::Receiver<Call>>,
    is_enabled: Arc<AtomicBool>,
}

/// Serves one connection.
#[derive(Clone)]
struct Service {
    calls: mpsc::Sender<Call>,
    is_enabled: Arc<AtomicBool>,
    token: String,
    peer_pid: OnceLock<Option<Pid>>,
}

impl Service {
    /// Returns the process that runs the loop, or `None` if the caller is not the worker's code.
    fn authenticate(&self, request: &Request<NextDatumRequest>) -> Option<Pid> {
        let header = request.metadata().get(TOKEN_HEADER).and_then(|value| value.to_str().ok());
        if let Some((token, parent_pid)) = header.and_then(|header| header.split_once(':'))
            && token == self.token
        {
            return Pid::from_raw(parent_pid.parse::<u32>().ok()?.try_into().ok()?);
        }

        *self.peer_pid.get_or_init(|| match (request.remote_addr()?, request.local_addr()?) {
            (SocketAddr::V4(client), SocketAddr::V4(server)) => {
                tokio::task::block_in_place(|| find_peer_process(client, server))
            }
            _ => None,
        })
    }
}

#[tonic::async_trait]
impl Worker for Service {
    async fn next_datum(
        &self,
        request: Request<NextDatumRequest>,
    ) -> Result<Response<NextDatumResponse>, Status> {
        if !self.is_enabled.load(Relaxed) {
            return Err(Status::failed_precondition(
                "datum batching not enabled; set `transform.datum_batching: true`",
            ));
        }
        let Some(loop_pid) = self.authenticate(&request) else {
            return Err(Status::permission_denied(
                "only a process that this worker started may call NextDatum",
            ));
        };

        let (response, variables) = oneshot::channel();
        self.calls.send(Call { error: request.into_inner().error, loop_pid, response }).await.ok();
        let env = variables.await.map_err(|_| Status::aborted("the process is being stopped"))?;
        Ok(Response::new(NextDatumResponse { env }))
    }
}

async fn accept_connections(listener: TcpListener, template: Service) {
    loop {
        let Ok((connection, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        connection.set_nodelay(true).ok();
        let incoming = tokio_stream::once(io::Result::Ok(connection));
        let service = WorkerServer::new(template.clone());
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
    }
}

impl Batching {
    pub async fn start() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let token = format!("{:032x}", rand::random::<u128>());
        let is_enabled = Arc::<AtomicBool>::default();
        let (sender, receiver) = mpsc::channel(1);

        let template = Service {
            calls: sender,
            is_enabled: is_enabled.clone(),
            token: token.clone(),
            peer_pid: OnceLock::new(),
        };
        tokio::spawn(accept_connections(listener, template));
        Ok(Self { port, token, calls: receiver.into(), is_enabled })
    }

    /// Accepts the calls of a new process, and drops those of an earlier one.
    pub async fn open(&self) {
        self.is_enabled.store(true, Relaxed);
        while self.calls.lock().await.try_recv().is_ok() {}
    }

    pub async fn receive_call(&self) -> Call {
        self.calls.lock().await.recv().await.expect("the service lives as long as the worker")
    }

    pub async fn has_queued_call(&self) -> bool {
        !self.calls.lock().await.is_empty()
    }
}

/// Calls `NextDatum` on behalf of the parent process. `error` is why the previous datum failed.
pub fn request_next_datum(error: String) -> anyhow::Result<()> {
    let port = std::env::var(WORKER_PORT_VARIABLE)
        .context("this command is for a pipeline's code, with `transform.datum_batching: true`")?;
    let token = std::env::var(TOKEN_VARIABLE).unwrap_or_default();
    let credential = format!("{token}:{}", std::os::unix::process::parent_id());

    let client = Client::new(format!("127.0.0.1:{port}").parse()?, &credential)?;
    Ok(client.next_datum(error)?)
}
