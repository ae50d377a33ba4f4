use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use tusk_proto::pps::*;

use crate::{output::Format, session::Session, spec_file::read_text};

/// Store a secret, for specs to name in `transform.secrets`
#[derive(Args)]
#[command(
    after_help = r#"The file is a Kubernetes Secret: {"metadata": {"name": "database"}, "stringData": {"password": "…"}}"#
)]
pub struct Create {
    /// In JSON or YAML, or - for stdin
    #[arg(short, long, default_value = "-")]
    file: PathBuf,
}

impl Create {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        Ok(client.call(
            client.pps().create_secret(CreateSecretRequest {
                file: read_text(&self.file, 2 << 20)?.into(),
            }),
        )?)
    }
}

/// Describe a secret, without its values
#[derive(Args)]
pub struct Inspect {
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let info = client.call(client.pps().inspect_secret(InspectSecretRequest {
            secret: Some(Secret { name: self.name.clone() }),
        }))?;
        self.format.fields(&info, |info| {
            vec![
                ("Name", self.name),
                ("Type", info.r#type.clone()),
                ("Created", self.format.time(info.creation_timestamp)),
            ]
        })
    }
}

/// List the secrets
#[derive(Args)]
pub struct List {
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let secrets =
            client.call(client.pps().list_secret(()))?.secret_info.into_iter().map(anyhow::Ok);
        self.format.table(["NAME", "TYPE", "CREATED"], secrets, |info| {
            [
                info.secret.unwrap_or_default().name,
                info.r#type,
                self.format.time(info.creation_timestamp),
            ]
        })
    }
}

/// Delete a secret
#[derive(Args)]
pub struct Delete {
    name: String,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        Ok(client.call(
            client
                .pps()
                .delete_secret(DeleteSecretRequest { secret: Some(Secret { name: self.name }) }),
        )?)
    }
}
