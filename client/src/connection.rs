use std::{
    error::Error as _,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::runtime::Runtime;
use tonic::{
    Code, Request, Response, Status, Streaming,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};
use tusk_proto::{
    MAX_MESSAGE_BYTES, TOKEN_HEADER, TRANSACTION_HEADER, WINDOW_BYTES, admin_v2, auth, metadata,
    pfs, pps, transaction, v1, versionpb_v2, worker,
};

use crate::{Address, Error, Result, reconnect::describe_proxy_failure};

/// What each request carries beside its message.
#[derive(Clone, Default)]
pub struct Headers {
    token: Option<AsciiMetadataValue>,
    transaction: Option<AsciiMetadataValue>,
    timeout: Option<Duration>,
}

fn header(text: &str, what: &str) -> Result<Option<AsciiMetadataValue>> {
    (!text.is_empty())
        .then(|| text.trim().parse())
        .transpose()
        .map_err(|_| Error::Invalid(format!("the {what} has characters that no {what} has")))
}

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, value) in [(TOKEN_HEADER, &self.token), (TRANSACTION_HEADER, &self.transaction)]
        {
            value.iter().for_each(|value| _ = request.metadata_mut().insert(name, value.clone()));
        }
        self.timeout.into_iter().for_each(|timeout| request.set_timeout(timeout));
        Ok(request)
    }
}

pub type Service = InterceptedService<Channel, Headers>;

/// A connection that is made by the first call. It must be created inside a runtime.
pub fn service(address: &Address, token: &str) -> Result<Service> {
    service_with(address, Headers { token: header(token, "token")?, ..Headers::default() })
}

fn service_with(address: &Address, headers: Headers) -> Result<Service> {
    let channel = address
        .endpoint()?
        .connect_timeout(Duration::from_secs(10))
        .http2_keep_alive_interval(Duration::from_secs(20))
        .keep_alive_timeout(Duration::from_secs(60))
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES)
        .max_frame_size(tusk_proto::FRAME_BYTES)
        .connect_lazy();
    Ok(InterceptedService::new(channel, headers))
}

/// A blocking client. One thread behind it moves the bytes while the caller reads or writes files.
pub struct Client {
    pub(crate) runtime: Runtime,
    service: Service,
    address: Address,
    pub(crate) timeout: Option<Duration>,
    /// Whether any call has succeeded.
    pub(crate) has_connected: AtomicBool,
    /// Set if the client reconnects. See [`Self::with_reconnect`].
    pub(crate) report_outage: Option<fn(&Error)>,
}

impl Client {
    pub fn new(address: Address, token: &str) -> Result<Self> {
        Self::with(address, token, "", None)
    }

    /// The requests that can be are queued in the transaction, unless that is empty.
    pub fn with(
        address: Address,
        token: &str,
        transaction: &str,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let headers = Headers {
            token: header(token, "token")?,
            transaction: header(transaction, "transaction")?,
            timeout,
        };
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime =
            runtime.map_err(|why| Error::Invalid(format!("cannot start a thread: {why}")))?;
        let service = runtime.block_on(async { service_with(&address, headers) })?;
        Ok(Self {
            runtime,
            service,
            address,
            timeout,
            has_connected: false.into(),
            report_outage: None,
        })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn pfs(&self) -> pfs::api_client::ApiClient<Service> {
        pfs::api_client::ApiClient::new(self.service.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn pps(&self) -> pps::api_client::ApiClient<Service> {
        // A datum lists all of its entries, and a group's can be many.
        pps::api_client::ApiClient::new(self.service.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn tusk(&self) -> v1::api_client::ApiClient<Service> {
        v1::api_client::ApiClient::new(self.service.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn transactions(&self) -> transaction::api_client::ApiClient<Service> {
        transaction::api_client::ApiClient::new(self.service.clone())
            .max_decoding_message_size(usize::MAX)
    }

    pub fn metadata(&self) -> metadata::api_client::ApiClient<Service> {
        metadata::api_client::ApiClient::new(self.service.clone())
    }

    pub fn auth(&self) -> auth::api_client::ApiClient<Service> {
        auth::api_client::ApiClient::new(self.service.clone())
    }

    pub fn admin(&self) -> admin_v2::api_client::ApiClient<Service> {
        admin_v2::api_client::ApiClient::new(self.service.clone())
    }

    pub fn version(&self) -> versionpb_v2::api_client::ApiClient<Service> {
        versionpb_v2::api_client::ApiClient::new(self.service.clone())
    }

    /// For a client of a worker.
    pub fn next_datum(&self, error: String) -> Result<()> {
        self.call(
            worker::worker_client::WorkerClient::new(self.service.clone())
                .next_datum(worker::NextDatumRequest { error }),
        )
        .map(drop)
    }

    /// Tells a server's answer from a failure of the connection, which has a local cause.
    pub(crate) fn error(&self, status: Status) -> Error {
        let root_cause = std::iter::successors(status.source(), |&error| error.source()).last();
        match root_cause.map(ToString::to_string).or_else(|| describe_proxy_failure(&status)) {
            Some(cause) => Error::Unreachable { address: self.address.to_string(), cause },
            None => Error::Server(status.into()),
        }
    }

    pub fn call<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
        let response = self.runtime.block_on(call).map_err(|status| self.error(status))?;
        self.has_connected.store(true, Relaxed);
        Ok(response.into_inner())
    }

    /// The same, with `None` for something that was not found.
    pub fn find<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<Option<T>> {
        match self.call(call) {
            Err(error) if error.code() == Some(Code::NotFound) => Ok(None),
            other => other.map(Some),
        }
    }

    /// The same, with a call of `tick` a few times a second while the answer is awaited.
    pub fn call_ticking<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
        mut tick: impl FnMut(),
    ) -> Result<T> {
        let mut call = std::pin::pin!(call);
        loop {
            match self.runtime.block_on(async {
                tokio::time::timeout(Duration::from_millis(200), &mut call).await
            }) {
                Ok(answer) => return self.call(std::future::ready(answer)),
                Err(_) => tick(),
            }
        }
    }

    pub fn stream<T>(
        &self,
        call: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
    ) -> Result<Messages<'_, T>> {
        Ok(Messages { client: self, stream: self.call(call)? })
    }
}

pub struct Messages<'a, T> {
    client: &'a Client,
    stream: Streaming<T>,
}

impl<T> Iterator for Messages<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let message = self.client.runtime.block_on(self.stream.message());
        message.map_err(|status| self.client.error(status)).transpose()
    }
}
