//! Follows commits and logs across disconnects, and delivers each message once.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant, SystemTime},
};

use tonic::Code;
use tusk_proto::{
    pfs::{CommitInfo, SubscribeCommitRequest},
    pps::{GetLogsRequest, LogMessage},
};

use crate::{Client, Error, Result, connection::Messages, reconnect::Reconnector};

/// Log lines do not arrive in timestamp order, so a resumed stream starts this long before the
/// newest line received.
const LOG_REPLAY_WINDOW: Duration = Duration::from_secs(600);
/// Added to a resumed request's `since`, which the server evaluates later and on its own clock.
const CLOCK_MARGIN: Duration = Duration::from_secs(60);

fn convert_time(timestamp: Option<impl TryInto<SystemTime>>) -> SystemTime {
    timestamp.and_then(|timestamp| timestamp.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// The position in a server stream, from which the stream can be reopened.
trait Cursor {
    type Message;

    fn open_stream<'a>(&mut self, client: &'a Client) -> Result<Messages<'a, Self::Message>>;

    /// Advances past `message`. Returns false if the message must not be delivered again.
    fn advance(&mut self, message: &Self::Message) -> bool;

    /// Returns whether the cursor has changed so that reopening the stream can avoid `error`.
    fn recover(&mut self, _error: &Error) -> bool {
        false
    }
}

struct ResumingStream<'a, C: Cursor> {
    client: &'a Client,
    cursor: C,
    reconnector: Reconnector<'a>,
    messages: Option<Messages<'a, C::Message>>,
}

impl<'a, C: Cursor> ResumingStream<'a, C> {
    fn open(client: &'a Client, cursor: C) -> Result<Self> {
        // A proxy may withhold the response headers of a stream that has no message yet.
        client.check_connection()?;
        Ok(Self { client, cursor, reconnector: Reconnector::new(client), messages: None })
    }

    fn receive_message(&mut self) -> Result<Option<C::Message>> {
        let messages = match &mut self.messages {
            Some(messages) => messages,
            None => self.messages.insert(self.cursor.open_stream(self.client)?),
        };
        for message in messages {
            let message = message?;
            if self.cursor.advance(&message) {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}

impl<C: Cursor> Iterator for ResumingStream<'_, C> {
    type Item = Result<C::Message>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let error = match self.receive_message() {
                Ok(message) => return message.map(Ok),
                Err(error) => error,
            };
            self.messages = None;
            if !self.cursor.recover(&error)
                && let Err(error) = self.reconnector.wait_for_server(error)
            {
                return Some(Err(error));
            }
        }
    }
}

struct CommitCursor {
    request: SubscribeCommitRequest,
    /// Start time of the last commit delivered. A repo's commits have increasing start times.
    last_started: Option<SystemTime>,
}

impl Cursor for CommitCursor {
    type Message = CommitInfo;

    fn open_stream<'a>(&mut self, client: &'a Client) -> Result<Messages<'a, CommitInfo>> {
        client.stream(client.pfs().subscribe_commit(self.request.clone()))
    }

    fn advance(&mut self, info: &CommitInfo) -> bool {
        let started = Some(convert_time(info.started));
        if started <= self.last_started {
            return false;
        }
        self.last_started = started;
        self.request.from.clone_from(&info.commit);
        true
    }

    /// If the last commit delivered was deleted, the stream restarts from the first commit.
    fn recover(&mut self, error: &Error) -> bool {
        error.code() == Some(Code::NotFound)
            && self.last_started.is_some()
            && self.request.from.take().is_some()
    }
}

/// The number of log lines with each timestamp and hash.
type LineCounts = BTreeMap<(SystemTime, u64), u32>;

struct LogCursor {
    request: GetLogsRequest,
    is_opened: bool,
    start: Instant,
    /// The next resumed stream delivers no lines before this time.
    cutoff: Option<SystemTime>,
    /// The value of `cutoff` when the current stream was opened.
    replay_cutoff: Option<SystemTime>,
    /// The lines delivered since `cutoff`.
    delivered: LineCounts,
    last_delivery: Instant,
    /// The delivered lines that the resumed stream has yet to repeat.
    expected_repeats: LineCounts,
}

impl LogCursor {
    fn new(request: GetLogsRequest) -> Self {
        Self {
            request,
            is_opened: false,
            start: Instant::now(),
            cutoff: None,
            replay_cutoff: None,
            delivered: LineCounts::new(),
            last_delivery: Instant::now(),
            expected_repeats: LineCounts::new(),
        }
    }

    fn build_resume_request(&self) -> GetLogsRequest {
        let since = match self.cutoff {
            Some(cutoff) => {
                let cutoff_age = cutoff.elapsed().unwrap_or_default();
                Some(
                    cutoff_age.max(self.last_delivery.elapsed() + LOG_REPLAY_WINDOW) + CLOCK_MARGIN,
                )
            }
            None => self.get_requested_since().map(|since| since + self.start.elapsed()),
        };
        let since = since.and_then(|since| since.try_into().ok());
        GetLogsRequest { since, tail: 0, ..self.request.clone() }
    }

    fn get_requested_since(&self) -> Option<Duration> {
        Duration::try_from(self.request.since?).ok().filter(|since| !since.is_zero())
    }

    /// Moves `cutoff` forward for a line that is delivered, and forgets the lines before it.
    fn advance_cutoff(&mut self, line_time: SystemTime) {
        let omits_older_lines = self.request.tail > 0 || self.get_requested_since().is_some();
        if self.cutoff.is_none() && omits_older_lines {
            // Lines that were omitted can have the same timestamp as the first that was not.
            self.cutoff = Some(line_time + Duration::from_nanos(1));
        }
        self.cutoff = self.cutoff.max(line_time.checked_sub(LOG_REPLAY_WINDOW));
        while let Some(oldest) = self.delivered.first_entry()
            && Some(oldest.key().0) < self.cutoff
        {
            oldest.remove();
        }
    }
}

impl Cursor for LogCursor {
    type Message = LogMessage;

    fn open_stream<'a>(&mut self, client: &'a Client) -> Result<Messages<'a, LogMessage>> {
        let mut request = self.request.clone();
        if self.is_opened {
            request = self.build_resume_request();
            self.expected_repeats = self.delivered.clone();
            self.replay_cutoff = self.cutoff;
        }
        self.is_opened = true;
        client.stream(client.pps().get_logs(request))
    }

    fn advance(&mut self, line: &LogMessage) -> bool {
        let time = convert_time(line.ts);
        let mut hasher = DefaultHasher::new();
        (&line.job_id, &line.worker_id, &line.message).hash(&mut hasher);
        let key = (time, hasher.finish());

        if Some(time) < self.replay_cutoff {
            return false;
        }
        if let Some(count) = self.expected_repeats.get_mut(&key).filter(|count| **count > 0) {
            *count -= 1;
            return false;
        }
        *self.delivered.entry(key).or_default() += 1;
        self.last_delivery = Instant::now();
        self.advance_cutoff(time);
        true
    }
}

impl Client {
    /// Streams a repo's commits without end.
    pub fn follow_commits(
        &self,
        request: SubscribeCommitRequest,
    ) -> Result<impl Iterator<Item = Result<CommitInfo>>> {
        ResumingStream::open(self, CommitCursor { request, last_started: None })
    }

    /// Streams the log lines of a `request` that has `follow` set.
    pub fn follow_logs(
        &self,
        request: GetLogsRequest,
    ) -> Result<impl Iterator<Item = Result<LogMessage>>> {
        ResumingStream::open(self, LogCursor::new(request))
    }
}
