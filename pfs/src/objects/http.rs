//! Timeouts and retries for HTTP requests to a bucket.
//!
//! A request times out on inactivity, however long it takes in all. The HTTP client cannot do this
//! alone: its total timeout covers both bodies, and its read timeout covers the whole upload.
//!
//! | Phase | Limit |
//! |---|---|
//! | Sending the body | `TCP_USER_TIMEOUT`, which `reqwest` sets to 30 s without progress |
//! | Waiting for the response | The inactivity timeout, from when the body is in the socket's buffer |
//! | Receiving the body | The inactivity timeout, for each frame |

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use object_store::{
    BackoffConfig, ClientConfigKey, ClientOptions, PutPayload, RetryConfig, RetryError,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
        HttpResponse, HttpResponseBody, HttpService,
    },
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Linux's default limit for a socket's send buffer.
const SEND_BUFFER_BYTES: usize = 4 << 20;
/// A send buffer is assumed to drain by at least this much within one inactivity timeout.
const DRAINED_BYTES_PER_TIMEOUT: usize = 2 << 20;
const MIN_WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Returns the retry policy for buckets: about a minute of attempts that fail at once, or three
/// minutes of attempts that time out.
pub fn get_retry_config() -> RetryConfig {
    // Each delay is random, up to `base` times the one before. With the default base of 2, delays
    // stay near `init_backoff`, and all retries can be over within seconds.
    let backoff = BackoffConfig {
        init_backoff: Duration::from_millis(100),
        max_backoff: Duration::from_secs(2),
        base: 10.0,
    };
    RetryConfig { backoff, max_retries: 32, retry_timeout: Duration::from_secs(180) }
}

/// Returns whether `error` says that the bucket was unreachable or failing through all retries.
pub(super) fn is_outage(error: &object_store::Error) -> bool {
    let error: &dyn std::error::Error = error;
    std::iter::successors(Some(error), |error| error.source())
        .filter_map(|error| error.downcast_ref::<RetryError>())
        .any(|error| error.status().is_none_or(|status| status.is_server_error()))
}

/// Wraps a connector, so that the `timeout` of its `ClientOptions` limits inactivity instead of a
/// request's total time. The inner connector's clients must set no timeout of their own.
///
/// A request that times out or is interrupted is retried whatever its method. A create-only put
/// can therefore collide with its own first attempt, and its caller must allow for that.
#[derive(Debug)]
pub struct InactivityTimeoutConnector<C>(pub C);

impl<C: HttpConnector> HttpConnector for InactivityTimeoutConnector<C> {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let timeout_text = options.get_config_value(&ClientConfigKey::Timeout).unwrap_or_default();
        let timeout = humantime::parse_duration(&timeout_text).map_err(|error| {
            let source =
                format!("the timeout {timeout_text:?} is not a duration such as 30s: {error}");
            object_store::Error::Generic { store: "HTTP client", source: source.into() }
        })?;
        let client = self.0.connect(&options.clone().with_timeout_disabled())?;
        Ok(HttpClient::new(InactivityTimeoutService { client, timeout, last_warning: None.into() }))
    }
}

#[derive(Debug)]
struct InactivityTimeoutService {
    client: HttpClient,
    timeout: Duration,
    last_warning: Mutex<Option<Instant>>,
}

#[async_trait]
impl HttpService for InactivityTimeoutService {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let error = match self.send_request(request).await {
            Ok(response) => return Ok(response.map(|body| limit_inactivity(body, self.timeout))),
            Err(error) => error,
        };

        self.log_failure(&host, &error);
        match error.kind() {
            // `object_store` retries these two kinds only for idempotent requests.
            HttpErrorKind::Timeout | HttpErrorKind::Interrupted => {
                Err(HttpError::new(HttpErrorKind::Request, error))
            }
            _ => Err(error),
        }
    }
}

impl InactivityTimeoutService {
    async fn send_request(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (parts, body) = request.into_parts();
        let buffered_bytes = body.content_length().min(SEND_BUFFER_BYTES);
        let response_timeout =
            self.timeout.mul_f64(1.0 + buffered_bytes as f64 / DRAINED_BYTES_PER_TIMEOUT as f64);
        let (body, body_released) = track_release(body).await?;

        let wait_for_timeout = async {
            body_released.await.ok();
            tokio::time::sleep(response_timeout).await;
        };
        tokio::select! {
            biased;
            response = self.client.execute(HttpRequest::from_parts(parts, body)) => response,
            () = wait_for_timeout => Err(build_timeout_error(response_timeout)),
        }
    }

    /// Logs `error`, unless another was logged within `MIN_WARNING_INTERVAL`.
    fn log_failure(&self, host: &str, error: &HttpError) {
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|time| time.elapsed() >= MIN_WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            tracing::warn!(host, %error, "an attempt to reach a bucket has failed");
        }
    }
}

/// A part of a request body. Dropping the last part of a body closes the channel.
struct TrackedChunk {
    bytes: Bytes,
    _sender: Arc<oneshot::Sender<()>>,
}

impl AsRef<[u8]> for TrackedChunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Returns `body`, and a channel that closes when the HTTP client has written and dropped all of it.
async fn track_release(
    mut body: HttpRequestBody,
) -> Result<(HttpRequestBody, oneshot::Receiver<()>), HttpError> {
    let (sender, receiver) = oneshot::channel();
    // The client keeps a contiguous body, such as a token request's, to follow redirects.
    if body.as_bytes().is_some() {
        return Ok((body, receiver));
    }

    let sender = Arc::new(sender);
    let mut chunks = Vec::new();
    while let Some(frame) = body.frame().await {
        if let Ok(bytes) = frame?.into_data() {
            chunks.push(Bytes::from_owner(TrackedChunk { bytes, _sender: sender.clone() }));
        }
    }
    Ok((PutPayload::from_iter(chunks).into(), receiver))
}

/// Returns a body that fails if no frame of `body` arrives within `timeout` of being polled for.
fn limit_inactivity(body: HttpResponseBody, timeout: Duration) -> HttpResponseBody {
    let frames = stream::try_unfold(body, move |mut body| async move {
        let next_frame = tokio::time::timeout(timeout, body.frame()).await;
        let frame = next_frame.map_err(|_| build_timeout_error(timeout))?.transpose()?;
        Ok(frame.map(|frame| (frame, body)))
    });
    HttpResponseBody::new(StreamBody::new(frames))
}

fn build_timeout_error(timeout: Duration) -> HttpError {
    HttpError::new_boxed(
        HttpErrorKind::Timeout,
        format!("no data received for {timeout:.1?}").into(),
    )
}
