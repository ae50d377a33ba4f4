//! Repeats a long-running read after a proxy's idle timeout or a server restart has ended it.

use std::{
    sync::atomic::Ordering::Relaxed,
    thread::sleep,
    time::{Duration, Instant},
};

use tonic::{Code, Status};

use crate::{Client, Error, Result};

/// Maximum time that the server may be unreachable. Workers wait for a server equally long.
const MAX_OUTAGE: Duration = Duration::from_secs(3600);
const MIN_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(2);
/// A call that fails this often in a row, each time within [`MIN_DELAY`] and although the server
/// is reachable, is not failing because of its connection.
const MAX_IMMEDIATE_FAILURES: u32 = 50;

/// Recognizes a response that a proxy has truncated, or replaced with an HTTP 5xx page. tonic
/// reports these with no distinct code and no source.
pub(crate) fn describe_proxy_failure(status: &Status) -> Option<String> {
    if !matches!(status.code(), Code::Internal | Code::Unknown) {
        return None;
    }
    let message = status.message();
    if let Some((_, http_status)) = message.split_once("while receiving response with status: ")
        && http_status.starts_with('5')
    {
        return Some(format!("a proxy responded with {http_status}"));
    }
    if message.starts_with("protocol error: missing grpc-status trailer")
        || message.starts_with("Unexpected EOF decoding stream")
    {
        return Some("the response was truncated".into());
    }
    None
}

impl Error {
    /// Returns whether the call ended because of the connection, or because the server is stopping.
    pub fn is_disconnect(&self) -> bool {
        matches!(self, Self::Unreachable { .. }) || self.code() == Some(Code::Unavailable)
    }
}

/// The retry state of one call or stream.
pub(crate) struct Reconnector<'a> {
    client: &'a Client,
    attempt_start: Instant,
    immediate_failure_count: u32,
}

impl<'a> Reconnector<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, attempt_start: Instant::now(), immediate_failure_count: 0 }
    }

    /// Returns once the call that failed with `error` can be repeated. Fails with `error` if it is
    /// not a disconnect, if the client does not reconnect, or if the server has never answered.
    pub fn wait_for_server(&mut self, error: Error) -> Result<()> {
        let client = self.client;
        let Some(report_outage) = client.report_outage else { return Err(error) };
        if self.attempt_start.elapsed() < MIN_DELAY {
            self.immediate_failure_count += 1;
        } else {
            self.immediate_failure_count = 0;
        }
        if !error.is_disconnect()
            || !client.has_connected.load(Relaxed)
            || self.immediate_failure_count > MAX_IMMEDIATE_FAILURES
        {
            return Err(error);
        }

        let outage_start = Instant::now();
        let mut delay = MIN_DELAY;
        loop {
            sleep(delay);
            match client.check_connection() {
                Err(error) if outage_start.elapsed() >= client.timeout.unwrap_or(MAX_OUTAGE) => {
                    return Err(error);
                }
                Err(error) if delay == MIN_DELAY => report_outage(&error),
                Err(_) => {}
                Ok(()) => break,
            }
            delay = MAX_DELAY.min(2 * delay);
        }
        self.attempt_start = Instant::now();
        Ok(())
    }
}

impl Client {
    /// Makes waits and followed streams survive disconnects. `report_outage` is called each time
    /// that the server becomes unreachable.
    pub fn with_reconnect(mut self, report_outage: fn(&Error)) -> Self {
        self.report_outage = Some(report_outage);
        self
    }

    /// Runs the idempotent `call`, and repeats it after each disconnect until the client's timeout.
    pub fn retry_on_disconnect<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let mut reconnector = Reconnector::new(self);
        loop {
            match call() {
                Err(error) if self.timeout.is_none_or(|timeout| start.elapsed() < timeout) => {
                    reconnector.wait_for_server(error)?;
                }
                result => return result,
            }
        }
    }

    /// Fails if the server cannot be reached. Any response from it counts as success.
    pub(crate) fn check_connection(&self) -> Result<()> {
        match self.call(self.version().get_version(())) {
            Err(error) if error.is_disconnect() => Err(error),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_page_of_a_proxy_is_recognized() {
        let status = Status::internal(
            "protocol error: received message with invalid compression flag: 60 (valid flags are 0 \
             and 1) while receiving response with status: 504 Gateway Timeout",
        );
        let description = describe_proxy_failure(&status);
        assert_eq!(description.as_deref(), Some("a proxy responded with 504 Gateway Timeout"));
    }

    #[test]
    fn an_internal_error_of_the_server_is_not_a_proxy_failure() {
        assert_eq!(describe_proxy_failure(&Status::internal("the object store failed")), None);
    }
}
