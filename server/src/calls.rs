//! Runs the libraries' blocking calls for async handlers.

use std::{
    ops::Deref,
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt};
use prost::Message;
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tusk_auth::Caller;
use tusk_pfs::journal::{CLOSED, Order, View, Watch};
use tusk_pps::Pps;
use tusk_proto::TRANSACTION_HEADER;

use crate::{console::Logins, failure::Outcome, gate::Credential};

pub type Reply<T> = Result<Response<T>, Status>;
pub type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

type Streamer<R, T> = fn(&Call, R, &Sink<T>) -> Outcome<()>;

/// How many messages of a stream may wait for the client.
const ROWS_AHEAD: usize = 64;
pub const BATCHES_AHEAD: usize = 2;

/// What every service has behind it.
#[derive(Clone)]
pub struct Api(pub Arc<Pps>, pub Arc<Logins>);

pub struct Sink<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Sink<T> {
    pub fn is_open(&self) -> bool {
        !self.0.is_closed()
    }

    pub fn send(&self, message: T) -> Outcome<()> {
        self.0
            .blocking_send(Ok(message))
            .map_err(|_| Status::cancelled("the client has gone").into())
    }
}

/// The messages of a client's stream, for a blocking thread.
pub fn incoming<T>(mut stream: Streaming<T>) -> impl Iterator<Item = Result<T, Status>> {
    let runtime = Handle::current();
    std::iter::from_fn(move || runtime.block_on(stream.message()).transpose())
}

/// The same, but a short stream is read to its end first, so that the thread never sleeps on it. Also
/// says whether it was short.
pub async fn gathered<T: Message>(
    mut stream: Streaming<T>,
) -> Result<(impl Iterator<Item = Result<T, Status>>, bool), Status> {
    const SHORT_BYTES: usize = 64 << 10;
    let (mut first, mut bytes) = (Vec::new(), 0);
    while bytes < SHORT_BYTES
        && let Some(message) = stream.message().await?
    {
        bytes += message.encoded_len() + size_of::<T>();
        first.push(Ok(message));
    }
    let is_short = bytes < SHORT_BYTES;
    Ok((
        first.into_iter().chain((!is_short).then(|| incoming(stream)).into_iter().flatten()),
        is_short,
    ))
}

/// Implements a service. Each line names the method of [`Api`] that runs the handler.
macro_rules! serve {
    ($service:path { $($kind:ident $name:ident($request:ty) -> $response:ty $(as $stream:ident)? = $handler:expr;)* }) => {
        #[tonic::async_trait]
        impl $service for crate::calls::Api {
            $(
                $(type $stream = $response;)?
                async fn $name(&self, request: tonic::Request<$request>) -> crate::calls::Reply<$response> {
                    self.$kind(request, $handler).await
                }
            )*
        }
    };
}
pub(crate) use serve;

/// The server, and who is asking.
#[derive(Clone)]
pub struct Call {
    pps: Arc<Pps>,
    pub caller: Caller,
    pub credential: Option<Credential>,
    pub logins: Arc<Logins>,
    /// The one that the request is to be queued in.
    pub transaction: Option<String>,
    pub deadline: Option<Instant>,
}

fn timeout(header: &str) -> Option<Duration> {
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let nanoseconds = [3_600_000_000_000, 60_000_000_000, 1_000_000_000, 1_000_000, 1000, 1]
        ["HMSmun".find(unit)?];
    Some(Duration::from_nanos(count.parse::<u64>().ok()?.saturating_mul(nanoseconds)))
}

impl Deref for Call {
    type Target = Arc<Pps>;

    fn deref(&self) -> &Arc<Pps> {
        &self.pps
    }
}

impl Api {
    pub fn call_by(&self, caller: Caller) -> Call {
        Call {
            pps: self.0.clone(),
            caller,
            credential: None,
            logins: self.1.clone(),
            transaction: None,
            deadline: None,
        }
    }

    pub fn open<R>(&self, request: Request<R>) -> (Call, R) {
        let (headers, mut extensions, message) = request.into_parts();
        let header = |name| headers.get(name)?.to_str().ok().filter(|value| !value.is_empty());
        let call = Call {
            credential: extensions.remove(),
            transaction: header(TRANSACTION_HEADER).map(String::from),
            deadline: header("grpc-timeout")
                .and_then(|header| Instant::now().checked_add(timeout(header)?)),
            ..self.call_by(extensions.remove().expect("the gate names every caller"))
        };
        (call, message)
    }

    pub async fn unary<R: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<R>,
        handler: fn(&Call, R) -> Outcome<T>,
    ) -> Reply<T> {
        let (call, request) = self.open(request);
        call.run(move |call| handler(call, request)).await.map(Response::new)
    }

    /// For a handler that waits without a thread.
    pub async fn waits<R, T, F: Future<Output = Result<T, Status>>>(
        &self,
        request: Request<R>,
        handler: impl FnOnce(Call, R) -> F,
    ) -> Reply<T> {
        let (call, request) = self.open(request);
        handler(call, request).await.map(Response::new)
    }

    pub async fn rows<R: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<R>,
        handler: Streamer<R, T>,
    ) -> Reply<Replies<T>> {
        self.stream(request, ROWS_AHEAD, handler)
    }

    pub async fn batches<R: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<R>,
        handler: Streamer<R, T>,
    ) -> Reply<Replies<T>> {
        self.stream(request, BATCHES_AHEAD, handler)
    }

    fn stream<R: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<R>,
        ahead: usize,
        handler: Streamer<R, T>,
    ) -> Reply<Replies<T>> {
        let (call, request) = self.open(request);
        Ok(Response::new(call.replies(ahead, move |call, sink| handler(call, request, sink))))
    }
}

impl Call {
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Outcome<T> + Send + 'static,
    ) -> Result<T, Status> {
        let call = self.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&call)).await;
        Ok(outcome.map_err(|error| Status::internal(error.to_string()))??)
    }

    pub fn replies<T: Send + 'static>(
        self,
        ahead: usize,
        work: impl FnOnce(&Self, &Sink<T>) -> Outcome<()> + Send + 'static,
    ) -> Replies<T> {
        let (sender, receiver) = mpsc::channel(ahead);
        let sink = Sink(sender.clone());
        tokio::spawn(async move {
            // A panic ends up here too, so a stream that was cut short never looks whole.
            if let Err(status) = self.run(move |call| work(call, &sink)).await {
                sender.send(Err(status)).await.ok();
            }
        });
        ReceiverStream::new(receiver).boxed()
    }

    fn watch(&self, keys: impl IntoIterator<Item = String>) -> (Arc<Notify>, Vec<Watch>) {
        let changed = Arc::new(Notify::new());
        let watch = |key| {
            let changed = changed.clone();
            self.pfs.journal.watch(key, move || changed.notify_one())
        };
        let watches = keys.into_iter().chain([CLOSED.into()]).map(watch).collect();
        (changed, watches)
    }

    /// Calls `step` now and after each change below the keys, until it returns false or the client goes.
    pub fn follow<T>(
        &self,
        keys: impl IntoIterator<Item = String>,
        sink: &Sink<T>,
        mut step: impl FnMut() -> Outcome<bool>,
    ) -> Outcome<()> {
        let (changed, _watches) = self.watch(keys);
        while step()? && sink.is_open() {
            self.pfs.journal.closed().map_or(Ok(()), Err)?;
            Handle::current().block_on(async {
                tokio::select! { () = changed.notified() => {} () = sink.0.closed() => {} }
            });
        }
        Ok(())
    }

    /// Looks again each time the row at `key` changes, until `look` finds something. It holds no
    /// thread meanwhile.
    pub async fn wait_for<T>(
        &self,
        key: String,
        look: impl Fn(&View) -> Outcome<Option<T>>,
    ) -> Result<T, Status> {
        let (journal, (changed, _watches)) = (&self.pfs.journal, self.watch([key]));
        loop {
            if let Some(found) = journal.read(&look)? {
                return Ok(found);
            }
            if let Some(closed) = journal.closed() {
                return Err(crate::failure::Failure::from(closed).into());
            }
            changed.notified().await;
        }
    }
}

/// A count in a request, where 0 means no limit.
pub fn limit(number: i64) -> usize {
    usize::try_from(number).ok().filter(|&number| number > 0).unwrap_or(usize::MAX)
}

/// Listings of history are newest first, unless they are reversed.
pub fn by_age(reverse: bool) -> Order {
    if reverse { Order::Ascending } else { Order::Descending }
}

pub fn by_name(reverse: bool) -> Order {
    by_age(!reverse)
}
