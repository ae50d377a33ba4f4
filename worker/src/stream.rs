//! `datum_stream`: the code reads datums from one named pipe, and answers on another.
//!
//! An answer alone does not end a datum, because the code may still write output or a second
//! answer. Once the code has read a datum's line, the worker therefore sends one space, which
//! starts the next line. Code that has read that space is blocked on the rest of the line, so all
//! that it has written belongs to the current datum.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Duration,
};

use rustix::{
    fs::{CWD, FileType, Mode, OFlags, mknodat},
    io::ioctl_fionread,
};
use tokio::net::unix::pipe;

use crate::process::Environment;

const MAX_ANSWER_BYTES: usize = 16 << 10;
/// Bounds the wait where the system does not report that a pipe has become empty.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub fn line(env: &Environment) -> io::Result<String> {
    let env: BTreeMap<_, _> =
        env.iter().map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy())).collect();
    Ok(serde_json::to_string(&env)? + "\n")
}

pub struct Stream {
    datums: pipe::Sender,
    /// Not registered with the runtime, so that an answer alone does not wake the worker.
    results: File,
    /// What the code has written to `results` for the current datum, without leading whitespace.
    answer_text: Vec<u8>,
    datum_id: String,
}

/// Creates the named pipe `directory/variable`, and adds its path to `env`.
fn create_pipe(directory: &Path, variable: &str, env: &mut Environment) -> io::Result<File> {
    let path = directory.join(variable);
    fs::remove_file(&path).ok();
    mknodat(CWD, &path, FileType::Fifo, Mode::from_raw_mode(0o600), 0)?;
    env.insert(variable.into(), path.clone().into());

    // Both ways, so that the code may open and close it at any time and in any order.
    let nonblocking = OFlags::NONBLOCK.bits() as i32;
    File::options().read(true).write(true).custom_flags(nonblocking).open(path)
}

impl Stream {
    /// Creates new pipes in `directory`, and adds their variables to `env`.
    pub fn open(directory: &Path, env: &mut Environment) -> io::Result<Self> {
        let datums = create_pipe(directory, "TUSK_DATUMS", env)?;
        // A pipe with a single buffer becomes writable exactly when it becomes empty.
        // SAFETY: the descriptor is open, and the command takes an integer.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&datums), libc::F_SETPIPE_SZ, 1)
        };

        Ok(Self {
            datums: pipe::Sender::from_file(datums)?,
            results: create_pipe(directory, "TUSK_RESULTS", env)?,
            answer_text: Vec::new(),
            datum_id: String::new(),
        })
    }

    /// Sends a datum's variables, and returns once the code has read them.
    pub async fn send_datum(&mut self, env: &Environment) -> io::Result<()> {
        self.read_results()?;
        let is_first_datum = self.datum_id.is_empty();
        if !is_first_datum && !self.answer_text.is_empty() {
            return Err(create_protocol_error("it wrote more than one line for a datum"));
        }

        let datum_id = env.get(std::ffi::OsStr::new("PACH_DATUM_ID"));
        self.datum_id = datum_id.map(|id| id.to_string_lossy().into()).unwrap_or_default();
        self.write_and_drain(line(env)?.as_bytes()).await
    }

    /// Returns once the code has answered and has begun to read the next line.
    pub async fn wait_for_completion(&mut self) -> io::Result<()> {
        self.write_and_drain(b" ").await?;
        self.read_results()?;
        if self.has_answer() {
            return Ok(());
        }

        // The code reads ahead, in another thread or an event loop.
        let results = pipe::Receiver::from_file(self.results.try_clone()?)?;
        while !self.has_answer() {
            results.readable().await?;
            results.try_io(clear_readiness).ok();
            self.read_results()?;
        }
        Ok(())
    }

    /// Returns the error that the code reported, which is empty for `ok`, or `None` if it has not answered.
    pub fn take_answer(&mut self) -> io::Result<Option<String>> {
        if !self.has_answer() {
            return Ok(None);
        }
        parse_answer(&std::mem::take(&mut self.answer_text), &self.datum_id).map(Some)
    }

    fn has_answer(&self) -> bool {
        self.answer_text.contains(&b'\n') || self.answer_text.len() >= MAX_ANSWER_BYTES
    }

    /// Reads all that the code has written so far, and keeps up to `MAX_ANSWER_BYTES`.
    pub fn read_results(&mut self) -> io::Result<()> {
        let mut buffer = [0; 4096];
        loop {
            let byte_count = match self.results.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                result => result?,
            };
            let mut text = &buffer[..byte_count];
            if self.answer_text.is_empty() {
                text = text.trim_ascii_start();
            }
            self.answer_text.extend(text);
            self.answer_text.truncate(MAX_ANSWER_BYTES);
            if byte_count < buffer.len() {
                return Ok(());
            }
        }
    }

    /// Writes `bytes` to the empty datum pipe, and returns once the code has read them all.
    async fn write_and_drain(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let byte_count = rustix::io::write(&self.datums, bytes)?;
            bytes = &bytes[byte_count..];

            while self.has_unread_bytes() {
                let wait = tokio::time::timeout(POLL_INTERVAL, self.datums.writable());
                if let Ok(readiness) = wait.await {
                    readiness?;
                    self.datums.try_io(clear_readiness).ok();
                    continue;
                }
                // An error text that fills its pipe would block the code.
                self.read_results()?;
            }
        }
        Ok(())
    }

    pub fn has_unread_bytes(&self) -> bool {
        ioctl_fionread(&self.datums).is_ok_and(|byte_count| byte_count > 0)
    }
}

/// Passed to `try_io`, makes the next wait for readiness last until the pipe's next event.
fn clear_readiness() -> io::Result<()> {
    Err(ErrorKind::WouldBlock.into())
}

fn create_protocol_error(reason: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("$TUSK_RESULTS takes one answer for each datum, but {reason}"))
}

/// Returns the error in `text`, which is empty for `ok` and for `ok DATUM_ID`.
fn parse_answer(text: &[u8], datum_id: &str) -> io::Result<String> {
    let text = String::from_utf8_lossy(text);
    let Some((first_line, other_lines)) = text.split_once('\n') else {
        return Err(create_protocol_error(format_args!(
            "its answer is longer than {MAX_ANSWER_BYTES} bytes"
        )));
    };

    let is_datum_id =
        |word: &str| word.len() == datum_id.len() && word.bytes().all(|b| b.is_ascii_hexdigit());
    let answered_id = match first_line.trim().split_once(' ') {
        None if first_line.trim() == "ok" => datum_id,
        Some(("ok", word)) if is_datum_id(word) => word,
        // The text of an exception often has several lines.
        _ => return Ok(text.trim().into()),
    };

    if answered_id != datum_id {
        return Err(create_protocol_error(format_args!(
            "it answered for datum {answered_id} while datum {datum_id} was running"
        )));
    }
    if !other_lines.trim().is_empty() {
        return Err(create_protocol_error("it wrote more than one line for a datum"));
    }
    Ok(String::new())
}
