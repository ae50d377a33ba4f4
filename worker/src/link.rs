//! The worker's session with the server. Reports are gathered, so that short datums share a
//! message. If the stream breaks while code runs, another is opened and the code goes on.

use std::{
    cell::Cell,
    collections::VecDeque,
    mem::take,
    net::{IpAddr, ToSocketAddrs},
    path::PathBuf,
    rc::Rc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, bail};
use bytes::Bytes;
use tokio::{
    runtime::Handle,
    sync::mpsc,
    time::{Instant, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Code, Status, Streaming};
use tusk_client::{Address, Service};
use tusk_proto::{
    BATCH_BYTES, MAX_MESSAGE_BYTES, MISSED_PULSES, PULSE,
    v1::{
        Hello, LogLine, Orders, PulseRequest, Report, Reports, RestoreRequest, Setup, order,
        report::Body, workers_client::WorkersClient,
    },
};

use crate::{Options, sandbox::Sandbox};

/// The longest that a report waits for company.
const MAX_DELAY: Duration = Duration::from_millis(15);
const REDIAL_DELAY: Duration = Duration::from_millis(500);
/// A server that was never reached probably has another address. One that was may be restarting.
const FIRST_PATIENCE: Duration = Duration::from_secs(20);
const LATER_PATIENCE: Duration = Duration::from_secs(3600);

/// The worker has lost its datums, and starts again with an empty disk.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the session with the server is over")]
pub enum Broken {
    Stream,
    /// The next session is open already.
    Replaced,
}

struct Dialer {
    server: Address,
    token: String,
    name: String,
    /// Where the other ranks of a gang reach this worker.
    peer_address: String,
    /// Where the pulse runs.
    side: Handle,
    data: PathBuf,
    laid_out: Rc<Cell<u64>>,
}

struct Session {
    number: u64,
    api: WorkersClient<Service>,
    sender: mpsc::Sender<Reports>,
    orders: Streaming<Orders>,
    setup: Setup,
    over: CancellationToken,
    _ends_pulse: DropGuard,
}

pub struct Link {
    dialer: Dialer,
    session: Session,
    /// Orders that have arrived and are not obeyed yet.
    orders: VecDeque<order::Body>,
    reports: Vec<Report>,
    bytes: usize,
    due: Option<Instant>,
    time_offline: Duration,
    /// The job and the ID of the datum that is on the disk and has no outcome yet.
    pub running: Option<(String, Bytes)>,
}

pub struct Files {
    api: WorkersClient<Service>,
    over: CancellationToken,
    request: RestoreRequest,
    stream: Option<Streaming<Orders>>,
    orders: VecDeque<order::Body>,
}

impl Files {
    pub async fn next(&mut self) -> Result<Option<order::Body>, Status> {
        let next = async {
            let stream = match &mut self.stream {
                Some(stream) => stream,
                none => none.insert(self.api.restore(take(&mut self.request)).await?.into_inner()),
            };
            while self.orders.is_empty()
                && let Some(message) = stream.message().await?
            {
                self.orders.extend(message.orders.into_iter().filter_map(|order| order.body));
            }
            Ok(self.orders.pop_front())
        };
        self.over
            .run_until_cancelled(next)
            .await
            .unwrap_or_else(|| Err(Status::aborted("the session is over")))
    }
}

/// Ends `over` when the server ends the session, or stops answering.
async fn pulse(mut api: WorkersClient<Service>, session: u64, over: CancellationToken) {
    let beats = async {
        while let Ok(Ok(answer)) =
            timeout(PULSE * MISSED_PULSES, api.pulse(PulseRequest { session })).await
            && !answer.get_ref().is_over
        {}
    };
    over.run_until_cancelled(beats).await;
    over.cancel();
}

/// Returns the IP address at which other workers reach this one.
fn find_peer_address(has_private_network: bool) -> String {
    if let Ok(pod_address) = std::env::var("PPS_WORKER_IP") {
        return pod_address;
    }
    if has_private_network && let Some(container_address) = resolve_host_name() {
        return container_address.to_string();
    }
    "127.0.0.1".into()
}

/// Container engines map the container's host name to its address in `/etc/hosts`.
fn resolve_host_name() -> Option<IpAddr> {
    let host_name = std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?;
    let addresses = (host_name.trim(), 0).to_socket_addrs().ok()?;
    addresses.map(|address| address.ip()).find(|ip| !ip.is_loopback())
}

impl Dialer {
    fn api(&self) -> Result<WorkersClient<Service>, Status> {
        let service = tusk_client::service(&self.server, &self.token)
            .map_err(|why| Status::invalid_argument(why.to_string()))?;
        Ok(WorkersClient::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    /// Each message tells the server how much room the disk has.
    fn message(&self, reports: Vec<Report>) -> Result<Reports> {
        let disk = rustix::fs::statvfs(&self.data)?;
        Ok(Reports {
            reports,
            room_bytes: disk.f_bavail * disk.f_frsize + self.laid_out.get(),
            hello: None,
        })
    }

    async fn dial(&self, hello: Reports) -> Result<Session, Status> {
        let silence = || Status::unavailable("it does not answer");
        let only_order = |message: Option<Orders>| message?.orders.pop()?.body;
        let (mut api, (sender, reports)) = (self.api()?, mpsc::channel(4));
        sender.send(hello).await.ok();
        let opening = async {
            let mut orders = api.work(ReceiverStream::new(reports)).await?.into_inner();
            Ok::<_, Status>((only_order(orders.message().await?), orders))
        };
        let (Some(order::Body::Session(number)), mut orders) =
            timeout(PULSE * MISSED_PULSES, opening).await.map_err(|_| silence())??
        else {
            return Err(silence());
        };
        let (over, on_side) = (CancellationToken::new(), self.side.enter());
        self.side.spawn(pulse(self.api()?, number, over.clone()));
        drop(on_side);
        let _ends_pulse = over.clone().drop_guard();
        match only_order(over.run_until_cancelled(orders.message()).await.ok_or_else(silence)??) {
            Some(order::Body::Setup(setup)) => {
                Ok(Session { number, api, sender, orders, setup, over, _ends_pulse })
            }
            _ => Err(silence()),
        }
    }

    async fn connect(
        &self,
        running: Option<(String, Bytes)>,
        patience: Duration,
    ) -> Result<Session> {
        let (job_id, datum_id) = running.unwrap_or_default();
        let (hello, deadline) = (
            Some(Hello {
                name: self.name.clone(),
                job_id,
                datum_id,
                address: self.peer_address.clone(),
            }),
            Instant::now() + patience,
        );
        loop {
            let status = match self
                .dial(Reports { hello: hello.clone(), ..self.message(Vec::new())? })
                .await
            {
                Ok(session) => return Ok(session),
                Err(status) => status,
            };
            let is_final = matches!(
                status.code(),
                Code::Unauthenticated | Code::PermissionDenied | Code::InvalidArgument
            );
            if is_final || Instant::now() >= deadline {
                let cause = std::iter::successors(std::error::Error::source(&status), |&error| {
                    error.source()
                })
                .last();
                bail!(
                    "cannot work for the server at {}: {}",
                    self.server,
                    cause.map_or(status.message().into(), ToString::to_string)
                );
            }
            tokio::time::sleep(REDIAL_DELAY).await;
        }
    }
}

impl Link {
    pub async fn open(options: &Options<'_>, sandbox: &Sandbox, side: Handle) -> Result<Self> {
        let (server, token, name) =
            (options.server.clone(), options.token.clone(), options.name.clone());
        let dialer = Dialer {
            server,
            token,
            name,
            peer_address: find_peer_address(options.has_private_network),
            side,
            data: sandbox.data.clone(),
            laid_out: Rc::default(),
        };
        let session = dialer.connect(None, FIRST_PATIENCE).await?;
        let (orders, reports, bytes, due, time_offline, running) = Default::default();
        Ok(Self { dialer, session, orders, reports, bytes, due, time_offline, running })
    }

    pub fn name(&self) -> &str {
        &self.dialer.name
    }

    pub fn token(&self) -> &str {
        &self.dialer.token
    }

    /// Changes when the stream is replaced. The server has then forgotten any output that it got.
    pub fn session(&self) -> u64 {
        self.session.number
    }

    pub fn time_offline(&self) -> Duration {
        self.time_offline
    }

    pub fn setup(&self) -> &Setup {
        &self.session.setup
    }

    /// Where the disk keeps the size of the inputs, which a new datum can have too.
    pub fn laid_out(&self) -> Rc<Cell<u64>> {
        self.dialer.laid_out.clone()
    }

    pub async fn start_over(&mut self) -> Result<()> {
        self.running = None;
        self.reconnect().await.map(drop)
    }

    /// Returns whether the running datum is still this worker's.
    async fn reconnect(&mut self) -> Result<bool> {
        let lost = Instant::now();
        self.session = self.dialer.connect(self.running.clone(), LATER_PATIENCE).await?;
        self.time_offline += lost.elapsed();
        let is_resumed = self.session.setup.resumed;
        let last_outcome =
            self.reports.iter().rposition(|report| matches!(report.body, Some(Body::Outcome(_))));
        self.reports.drain(..last_outcome.map_or(0, |at| at + 1));
        self.reports.retain(|report| is_resumed && matches!(report.body, Some(Body::Log(_))));
        if is_resumed {
            let text =
                "the connection to the server broke; lines from just before may be missing".into();
            self.reports.push(Report {
                body: Some(Body::Log(LogLine {
                    time: Some(SystemTime::now().into()),
                    text,
                    user: false,
                })),
            });
        } else {
            self.running = None;
        }
        self.orders.clear();
        Ok(is_resumed)
    }

    /// Nothing is lost if this is dropped before it is done.
    pub async fn order(&mut self) -> Result<order::Body> {
        loop {
            if let Some(order) = self.orders.pop_front() {
                return Ok(order);
            }
            let Some(Ok(Some(message))) =
                self.session.over.run_until_cancelled(self.session.orders.message()).await
            else {
                bail!(Broken::Stream);
            };
            self.orders.extend(message.orders.into_iter().filter_map(|order| order.body));
        }
    }

    /// The orders that write these files of a datum.
    pub fn files(&self, datum_id: Bytes, paths: Vec<String>) -> Files {
        let Session { api, over, number, .. } = &self.session;
        Files {
            api: api.clone(),
            over: over.clone(),
            request: RestoreRequest { datum_id, paths, session: *number },
            stream: None,
            orders: VecDeque::new(),
        }
    }

    pub async fn push(&mut self, body: Body) -> Result<()> {
        self.bytes += match &body {
            Body::Log(line) => line.text.len() + 64,
            Body::Output(piece) => piece.weight(),
            _ => 64,
        };
        self.reports.push(Report { body: Some(body) });
        self.due.get_or_insert_with(|| Instant::now() + MAX_DELAY);
        if self.bytes >= BATCH_BYTES { self.flush().await } else { Ok(()) }
    }

    pub async fn log(&mut self, text: String, user: bool) -> Result<()> {
        self.push(Body::Log(LogLine { time: Some(SystemTime::now().into()), text, user })).await
    }

    pub async fn flush(&mut self) -> Result<()> {
        (self.bytes, self.due) = (0, None);
        loop {
            if let Some(Ok(permit)) =
                self.session.over.run_until_cancelled(self.session.sender.reserve()).await
            {
                permit.send(self.dialer.message(take(&mut self.reports))?);
                return Ok(());
            }
            if !self.reconnect().await? {
                bail!(Broken::Replaced);
            }
        }
    }

    /// Returns when it is time to flush, which is also what mends a broken stream.
    pub async fn until_due(&self) {
        tokio::select! {
            () = self.session.sender.closed() => {}
            () = self.session.over.cancelled() => {}
            () = tokio::time::sleep_until(self.due.unwrap_or_else(Instant::now)), if self.due.is_some() => {}
        }
    }
}
