//! Turns what code prints into log lines: no more than the limit, and with no secret in them.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::Result;
use tusk_proto::pps::Transform;

use crate::{link::Link, process::Environment};

/// A longer line is logged in parts.
pub const MAX_LINE_BYTES: usize = 64 << 10;
/// For one try, in each period. A line also counts for what it costs to store.
const MAX_LOG_BYTES: usize = 64 << 20;
const LINE_COST: usize = 64;
const PERIOD: Duration = Duration::from_secs(3600);
/// Past the limit this much of the end is still kept, since that is where errors are.
const LAST_BYTES: usize = 16 << 10;
/// Masking shorter text would garble logs, and give the secret away by where it does.
const MIN_SECRET_BYTES: usize = 6;

/// The lines of all secrets that the code is given, longest first.
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of(transform: &Transform, env: &Environment, tokens: [&str; 2]) -> Self {
        let variables = transform.secrets.iter().filter_map(|secret| {
            env.get(std::ffi::OsStr::new(&secret.env_var))?.clone().into_string().ok()
        });
        let files = transform
            .secrets
            .iter()
            .flat_map(|secret| fs::read_dir(&secret.mount_path))
            .flatten()
            .flatten();
        let texts = variables
            .chain(files.filter_map(|file| fs::read_to_string(file.path()).ok()))
            .chain(tokens.map(String::from));
        let mut lines: Vec<_> = texts
            .flat_map(|text| Vec::from_iter(text.lines().map(|line| line.trim().to_owned())))
            .collect();
        lines.retain(|line| line.len() >= MIN_SECRET_BYTES);
        lines.sort_by_key(|line| std::cmp::Reverse(line.len()));
        Self(lines)
    }

    pub fn mask(&self, line: &[u8]) -> String {
        let line = String::from_utf8_lossy(line).into_owned();
        self.0.iter().fold(line, |line, secret| {
            if line.contains(secret) { line.replace(secret, "***") } else { line }
        })
    }

    /// Where to cut a line that is too long, so that neither a character nor a secret is split.
    fn cut(&self, line: &[u8]) -> usize {
        let splits = |at: usize, secret: &String| {
            (at.saturating_sub(secret.len() - 1)..at)
                .any(|start| line[start..].starts_with(secret.as_bytes()))
        };
        let is_fine = |&at: &usize| {
            line[at] & 0xc0 != 0x80 && !self.0.iter().any(|secret| splits(at, secret))
        };
        (MAX_LINE_BYTES / 2..=MAX_LINE_BYTES).rfind(is_fine).unwrap_or(MAX_LINE_BYTES)
    }
}

/// What one run of a command prints.
pub struct Log<'a> {
    secrets: &'a Secrets,
    /// What is read and not logged yet.
    text: Vec<u8>,
    period_end: Instant,
    spent: usize,
    dropped: usize,
}

impl<'a> Log<'a> {
    pub fn new(secrets: &'a Secrets) -> Self {
        Self {
            secrets,
            text: Vec::new(),
            period_end: Instant::now() + PERIOD,
            spent: 0,
            dropped: 0,
        }
    }

    /// Has room for the next read.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        self.text.reserve(self.text.capacity().clamp(4096, MAX_LINE_BYTES));
        &mut self.text
    }

    /// Logs the whole lines that have been read.
    pub async fn advance(&mut self, link: &mut Link) -> Result<()> {
        if Instant::now() >= self.period_end {
            self.period_end = Instant::now() + PERIOD;
            self.start_afresh(link).await?;
        }
        if self.spent > MAX_LOG_BYTES {
            let excess = self.text.len().saturating_sub(LAST_BYTES);
            self.dropped += self.text.drain(..excess).len();
            return Ok(());
        }
        self.log_lines(link, false).await?;
        if self.spent > MAX_LOG_BYTES {
            link.log(format!("the log is over its limit of {} MiB an hour, so only its end is kept from here; write bulk data to the output", MAX_LOG_BYTES >> 20), true).await?;
        }
        Ok(())
    }

    async fn start_afresh(&mut self, link: &mut Link) -> Result<()> {
        if self.dropped > 0 {
            // The line that was cut may hold the rest of a secret.
            let partial = self
                .text
                .iter()
                .position(|&byte| byte == b'\n')
                .map_or(self.text.len(), |end| end + 1);
            link.log(
                format!(
                    "{} bytes of the log were left out",
                    self.dropped + self.text.drain(..partial).len()
                ),
                true,
            )
            .await?;
        }
        (self.spent, self.dropped) = (0, 0);
        Ok(())
    }

    pub async fn finish(mut self, link: &mut Link) -> Result<()> {
        self.start_afresh(link).await?;
        self.log_lines(link, true).await
    }

    async fn log_lines(&mut self, link: &mut Link, is_last: bool) -> Result<()> {
        // A cut waits until any secret across it has come whole.
        let enough = MAX_LINE_BYTES
            + if is_last { 0 } else { self.secrets.0.first().map_or(0, String::len) };
        let mut rest = &self.text[..];
        loop {
            let (line, after) =
                match rest.iter().take(MAX_LINE_BYTES).position(|&byte| byte == b'\n') {
                    Some(end) => (&rest[..end], &rest[end + 1..]),
                    None if rest.len() > enough => rest.split_at(self.secrets.cut(rest)),
                    None if is_last && !rest.is_empty() => (rest, &rest[..0]),
                    None => break,
                };
            self.spent += line.len() + LINE_COST;
            link.log(self.secrets.mask(line), true).await?;
            rest = after;
        }
        self.text.drain(..self.text.len() - rest.len());
        Ok(())
    }
}
