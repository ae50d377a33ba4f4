//! Prints messages: as tables and fields for people, or with `--raw` for programs.

use std::{
    collections::BTreeMap,
    fmt::Display,
    io::{self, BufWriter, IsTerminal, StdoutLock, Write},
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use itertools::Itertools;
use prost::Name;
use prost_types::Timestamp;
use tabwriter::TabWriter;
use tusk_proto::{
    json::{self, Keys},
    pfs::AuthInfo,
};

/// A table is aligned, and its header repeated, this many rows at a time.
const PAGE_ROWS: usize = 50;

#[derive(Clone, Copy, ValueEnum)]
pub enum Encoding {
    Json,
    Yaml,
}

#[derive(Args, Default)]
pub struct Format {
    /// Print the API's messages as JSON
    #[arg(long)]
    pub raw: bool,
    /// The encoding for --raw
    #[arg(short, long, value_enum, requires = "raw")]
    output: Option<Encoding>,
    /// Print times in full, instead of how long ago
    #[arg(long)]
    full_timestamps: bool,
    /// Accepted for pachctl's sake: Tusk starts no pager
    #[arg(long, hide = true)]
    no_pager: bool,
}

pub fn stdout() -> BufWriter<StdoutLock<'static>> {
    BufWriter::with_capacity(64 << 10, io::stdout().lock())
}

pub fn say(line: impl Display) -> Result<()> {
    even_if_unread(writeln!(io::stdout(), "{line}").map_err(Into::into))
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// For a command that has more to do, or an exit status to give, though nobody reads its output.
pub fn even_if_unread(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

/// For stderr. If that is closed, there is nobody to tell.
pub fn note(line: impl Display) {
    writeln!(io::stderr(), "{line}").ok();
}

/// Keeps users' text from breaking a table or steering the terminal.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Asks on a terminal, or reads the answer from a pipe.
pub fn confirm(question: &str) -> Result<()> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    let how = if io::stdin().is_terminal() { "" } else { "; pipe in `y` to go ahead" };
    ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "nothing was deleted{how}"
    );
    Ok(())
}

impl Format {
    pub fn raw_if(raw: bool) -> Self {
        Self { raw, ..Self::default() }
    }

    fn write_raw(&self, out: &mut impl Write, message: &impl Name) -> Result<()> {
        Ok(write!(out, "{}", self.document(&json::to_json(message, Keys::Snake)?)?)?)
    }

    pub fn document(&self, value: &serde_json::Value) -> Result<String> {
        Ok(match self.output {
            Some(Encoding::Yaml) => format!("---\n{}", serde_saphyr::to_string(value)?),
            _ => format!("{value:#}\n"),
        })
    }

    /// Prints `Key: value` lines, leaving out those with no value.
    pub fn fields<M: Name>(
        &self,
        message: &M,
        fields: impl FnOnce(&M) -> Vec<(&'static str, String)>,
    ) -> Result<()> {
        let mut out = stdout();
        if self.raw {
            self.write_raw(&mut out, message)?;
        } else {
            for (key, value) in fields(message).into_iter().filter(|(_, value)| !value.is_empty()) {
                writeln!(out, "{key}: {}", value.lines().map(one_line).join("\n"))?;
            }
        }
        Ok(out.flush()?)
    }

    /// A column with no header is left out.
    pub fn table<M: Name, E, const N: usize>(
        &self,
        header: [&str; N],
        messages: impl Iterator<Item = Result<M, E>>,
        row: impl Fn(M) -> [String; N],
    ) -> Result<()>
    where
        anyhow::Error: From<E>,
    {
        if self.raw {
            return self.lines("", messages, |_, _| Ok(()));
        }
        let mut messages = messages.peekable();
        loop {
            let mut page = TabWriter::new(stdout()).padding(1);
            let rows: Vec<_> = messages.by_ref().take(PAGE_ROWS).map_ok(&row).try_collect()?;
            for row in [header.map(String::from)].iter().chain(&rows) {
                writeln!(
                    page,
                    "{}",
                    row.iter()
                        .zip(header)
                        .filter(|(_, header)| !header.is_empty())
                        .map(|(cell, _)| one_line(cell))
                        .join("\t")
                        .trim_end()
                )?;
            }
            page.flush()?;
            if messages.peek().is_none() {
                return Ok(());
            }
        }
    }

    /// Prints a header and then what `write` makes of each message, with no alignment.
    pub fn lines<M: Name, E>(
        &self,
        header: &str,
        messages: impl Iterator<Item = Result<M, E>>,
        mut write: impl FnMut(&mut dyn Write, M) -> Result<()>,
    ) -> Result<()>
    where
        anyhow::Error: From<E>,
    {
        let (mut out, mut messages) = (stdout(), messages.peekable());
        if !self.raw && !header.is_empty() && !matches!(messages.peek(), Some(Err(_))) {
            writeln!(out, "{header}")?;
        }
        for message in messages {
            if self.raw { self.write_raw(&mut out, &message?)? } else { write(&mut out, message?)? }
        }
        Ok(out.flush()?)
    }

    pub fn time(&self, time: Option<Timestamp>) -> String {
        match time.and_then(|time| SystemTime::try_from(time).ok()) {
            None => "-".into(),
            Some(_) if self.full_timestamps => full_time(time),
            Some(time) => {
                format!("{} ago", indicatif::HumanDuration(time.elapsed().unwrap_or_default()))
            }
        }
    }
}

pub fn full_time(time: Option<Timestamp>) -> String {
    time.map_or("-".into(), |time| Timestamp { nanos: 0, ..time }.to_string())
}

pub fn between(start: Option<Timestamp>, end: Option<Timestamp>) -> Option<Duration> {
    SystemTime::try_from(end?).ok()?.duration_since(start?.try_into().ok()?).ok()
}

pub fn duration(duration: Option<Duration>) -> String {
    match duration {
        None => "-".into(),
        Some(long) if long.as_secs() >= 60 => {
            humantime::format_duration(Duration::from_secs(long.as_secs())).to_string()
        }
        Some(short) => format!("{short:.1?}"),
    }
}

/// As in `0B` and `1.5KiB`.
pub fn size(bytes: i64) -> String {
    let text = indicatif::BinaryBytes(bytes.unsigned_abs()).to_string();
    let (number, unit) = text.split_once(' ').unwrap_or((&text, ""));
    let number = if number.contains('.') {
        number.trim_end_matches('0').trim_end_matches('.')
    } else {
        number
    };
    format!("{number}{unit}")
}

/// An enum value's name in lower case, without its prefix.
pub fn state(name: &str) -> String {
    name.trim_start_matches("JOB_").trim_start_matches("PIPELINE_").to_lowercase()
}

pub fn count(number: impl TryInto<u64> + Display + Copy, noun: &str) -> String {
    format!(
        "{number} {noun}{}",
        if number.try_into().is_ok_and(|number| number == 1) { "" } else { "s" }
    )
}

/// Eight cells, for the parts of a set that have succeeded, have failed, and have not ended.
pub fn bar(succeeded: usize, failed: usize, total: usize) -> String {
    let cells = |parts: usize| parts * 8 / total.max(1);
    let (good, ended) = (cells(succeeded), cells(succeeded + failed));
    ["▇".repeat(good), "✗".repeat(ended - good), "·".repeat(8 - ended)].concat()
}

/// Stdout without the standard library's search for line ends, for bulk data.
pub fn unbuffered_stdout() -> io::Result<std::fs::File> {
    Ok(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?.into())
}

pub fn pairs(metadata: &BTreeMap<String, String>) -> String {
    metadata.iter().map(|(key, value)| format!("{key}={value}")).join(", ")
}

pub fn or_dash(text: String) -> String {
    if text.is_empty() { "-".into() } else { text }
}

pub fn pretty(json: &str) -> String {
    serde_json::from_str::<serde_json::Value>(json)
        .map_or(json.into(), |value| format!("{value:#}"))
}

/// The header of a column that only a server with tokens has.
pub fn access_column(info: Option<&AuthInfo>) -> &'static str {
    info.map_or("", |_| "ACCESS_LEVEL")
}

pub fn roles(info: &Option<AuthInfo>) -> String {
    format!("[{}]", info.iter().flat_map(|info| &info.roles).join(" "))
}
