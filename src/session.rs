use std::{cell::OnceCell, time::Duration};

use anyhow::Result;
use clap::Args;
use tusk_client::{Client, config::Config};

use crate::{engine::parse_span, output};

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Flags {
    /// The project to work in [default: the context's]
    #[arg(long, global = true)]
    pub project: Option<String>,
    /// Give up on a call to the server after this long
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_span)]
    rpc_timeout: Option<Duration>,
    /// Accepted for pachctl's sake: Tusk's tables have no colour
    #[arg(long, global = true, hide = true)]
    no_color: bool,
    /// Accepted for pachctl's sake
    #[arg(short, long, global = true, hide = true)]
    verbose: bool,
}

struct Connected {
    client: Client,
    project: String,
    transaction: String,
}

/// The server and project that commands go to. Nothing is read or dialled until a command asks.
pub struct Session {
    pub flags: Flags,
    connected: OnceCell<Connected>,
}

impl Session {
    pub fn new(flags: Flags) -> Self {
        Self { flags, connected: OnceCell::new() }
    }

    fn connect(&self) -> Result<&Connected> {
        if self.connected.get().is_none() {
            let to = Config::load()?.destination()?;
            let client = Client::with(
                to.address,
                &to.token,
                &to.transaction,
                self.flags.rpc_timeout.filter(|timeout| !timeout.is_zero()),
            )?
            .with_reconnect(|error| output::note(format_args!("{error}; reconnecting")));
            self.connected
                .set(Connected {
                    client,
                    project: self.flags.project.clone().unwrap_or(to.project),
                    transaction: to.transaction,
                })
                .ok();
        }
        Ok(self.connected.get().expect("it was just set"))
    }

    /// The client, and the name of the project.
    pub fn open(&self) -> Result<(&Client, &str)> {
        self.connect().map(|connected| (&connected.client, connected.project.as_str()))
    }

    pub fn transaction(&self) -> Result<Option<&str>> {
        Ok(Some(self.connect()?.transaction.as_str()).filter(|id| !id.is_empty()))
    }

    /// Passes on the answer to a request that a transaction queues, and says so if one has.
    pub fn queued<T>(&self, answer: tusk_client::Result<T>) -> Result<T> {
        let answer = answer?;
        self.transaction()?
            .into_iter()
            .for_each(|id| output::note(format_args!("Added to transaction: {id}")));
        Ok(answer)
    }
}
