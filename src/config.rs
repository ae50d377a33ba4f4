//! `connect`, `config` and `version`.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use tusk_client::{
    Address, Error,
    config::{Config, Context},
};
use tusk_proto::versionpb_v2;

use crate::{
    output::{self, Format},
    session::Session,
    spec_file::read_text,
};

/// Point later commands at a server
#[derive(Args)]
pub struct Connect {
    /// As in grpc://localhost:30650
    address: String,
    /// The name of the context [default: the address]
    #[arg(long)]
    alias: Option<String>,
    /// Trust the certificates in this PEM file, instead of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

impl Connect {
    pub fn run(self, _: &Session) -> Result<()> {
        let address: Address = self.address.parse()?;
        let authorities = self.ca.map(|path| read_text(&path, 1 << 20)).transpose()?;
        let name = self.alias.unwrap_or(self.address);
        Config::edit(|config| {
            let token = config.token_for(&address).unwrap_or_default();
            let context = config.v2.contexts.entry(name.clone()).or_default();
            if !context.session_token.is_empty() && context.session_token != token {
                return Err(Error::Invalid(format!(
                    "context {name:?} holds the token of another server; choose another --alias"
                )));
            }
            (context.pachd_address, context.session_token) = (address.to_string(), token);
            authorities.iter().for_each(|pem| context.trust(pem));
            config.v2.active_context.clone_from(&name);
            Ok(())
        })?;
        output::say(format_args!("Context {name:?} is active."))
    }
}

/// Print the active context's name
#[derive(Args)]
pub struct GetActive;

impl GetActive {
    pub fn run(self, _: &Session) -> Result<()> {
        let name = Config::load()?.active_name();
        ensure!(
            !name.is_empty(),
            "no context is active; `tusk serve` or `tusk connect ADDRESS` makes one"
        );
        output::say(name)
    }
}

/// Make a context the active one
#[derive(Args)]
pub struct SetActive {
    name: String,
}

impl SetActive {
    pub fn run(self, _: &Session) -> Result<()> {
        Ok(Config::edit(|config| {
            config.context(&self.name)?;
            config.v2.active_context = self.name;
            Ok(())
        })?)
    }
}

/// Print a context as JSON, with its token
#[derive(Args)]
pub struct Get {
    name: String,
}

impl Get {
    pub fn run(self, _: &Session) -> Result<()> {
        output::say(serde_json::to_string_pretty(Config::load()?.context(&self.name)?)?)
    }
}

/// Write a context from JSON on stdin
#[derive(Args)]
pub struct Set {
    name: String,
    /// Replace a context of that name
    #[arg(long)]
    overwrite: bool,
}

impl Set {
    pub fn run(self, _: &Session) -> Result<()> {
        let context: Context = serde_json::from_str(&read_text("-".as_ref(), 1 << 20)?)
            .context("stdin is not a context in JSON")?;
        if !context.pachd_address.is_empty() {
            context.pachd_address.parse::<Address>()?;
        }
        Ok(Config::edit(|config| match config.v2.contexts.insert(self.name.clone(), context) {
            Some(_) if !self.overwrite => Err(Error::Invalid(format!(
                "context {:?} already exists; add --overwrite",
                self.name
            ))),
            _ => Ok(()),
        })?)
    }
}

/// Change a context's address, or with --project its project
#[derive(Args)]
pub struct Update {
    /// [default: the active context]
    name: Option<String>,
    #[arg(long)]
    pachd_address: Option<Address>,
    /// The certificates to trust: PEM, in base64
    #[arg(long)]
    server_cas: Option<String>,
}

impl Update {
    pub fn run(self, session: &Session) -> Result<()> {
        Ok(Config::edit(|config| {
            let name = self.name.unwrap_or_else(|| config.active_name());
            let context = config.context(&name)?;
            self.pachd_address
                .into_iter()
                .for_each(|address| context.pachd_address = address.to_string());
            self.server_cas.into_iter().for_each(|authorities| context.server_cas = authorities);
            session.flags.project.iter().for_each(|project| context.project.clone_from(project));
            Ok(())
        })?)
    }
}

/// Delete a context, and the token in it
#[derive(Args)]
pub struct Delete {
    name: String,
}

impl Delete {
    pub fn run(self, _: &Session) -> Result<()> {
        Ok(Config::edit(|config| {
            config.context(&self.name)?;
            if config.v2.active_context == self.name {
                return Err(Error::Invalid(
                    "cannot delete the active context; make another one active first".into(),
                ));
            }
            config.v2.contexts.remove(&self.name);
            Ok(())
        })?)
    }
}

/// List the contexts
#[derive(Args)]
pub struct List;

impl List {
    pub fn run(self, _: &Session) -> Result<()> {
        let config = Config::load()?;
        output::say("ACTIVE\tNAME")?;
        config.v2.contexts.keys().try_for_each(|name| {
            output::say(format_args!(
                "{}\t{name}",
                if *name == config.active_name() { "*" } else { "" }
            ))
        })
    }
}

/// Print the versions of this program and of the server
#[derive(Args)]
pub struct Version {
    /// Do not ask the server
    #[arg(long)]
    client_only: bool,
    #[command(flatten)]
    format: Format,
}

impl Version {
    pub fn run(self, session: &Session) -> Result<()> {
        let text = |version: &versionpb_v2::Version| {
            format!("{}.{}.{}{}", version.major, version.minor, version.micro, version.additional)
        };
        let own = [Ok(tusk_server::version())].into_iter();
        if self.client_only {
            return self.format.lines::<_, Error>("", own, |out, version| {
                Ok(writeln!(out, "{}", text(&version))?)
            });
        }
        let (client, _) = session.open()?;
        let mut components = ["tusk", "server"].into_iter();
        let versions =
            own.chain(std::iter::once_with(|| client.call(client.version().get_version(()))));
        self.format.lines("COMPONENT VERSION", versions, |out, version| {
            Ok(writeln!(out, "{:9} {}", components.next().unwrap_or_default(), text(&version))?)
        })
    }
}
