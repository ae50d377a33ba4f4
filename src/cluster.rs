//! Commands about the server as a whole.

use anyhow::Result;
use clap::Args;
use tusk_proto::{admin_v2::InspectClusterRequest, transaction::DeleteAllRequest};

use crate::{
    output::{self, Format},
    session::Session,
    transaction,
};

/// Describe the server
#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let info = client.call(client.admin().inspect_cluster(InspectClusterRequest::default()))?;
        self.format.fields(&info, |info| {
            vec![("ID", info.id.clone()), ("Metadata", output::pairs(&info.metadata))]
        })
    }
}

/// Delete all pipelines, repos, projects, secrets and transactions, after asking
#[derive(Args)]
pub struct DeleteAll;

impl DeleteAll {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        output::confirm("Delete all pipelines, repos and their history, in all projects?")?;
        client.call(client.pps().delete_all(()))?;
        client.call(client.pfs().delete_all(()))?;
        client.call(client.transactions().delete_all(DeleteAllRequest {}))?;
        session.transaction()?.map_or(Ok(()), |_| transaction::make_active(""))
    }
}

/// Show how much work the server has done since it started
#[derive(Args)]
pub struct Counters {
    #[command(flatten)]
    format: Format,
}

impl Counters {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        self.format.fields(&client.call(client.tusk().inspect_counters(()))?, |counters| {
            vec![
                ("Store Reads", counters.store_reads.to_string()),
                ("Store Writes", counters.store_writes.to_string()),
                ("Nodes Read", counters.nodes_read.to_string()),
            ]
        })
    }
}

/// Open the web console in a browser, logged in
#[derive(Args)]
pub struct Console {
    /// Only print the address, which logs in once and within a minute
    #[arg(long)]
    print: bool,
}

impl Console {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        tusk_pfs::check_name(project)?;
        let path = client.call(client.tusk().open_console(()))?.path;
        let url = format!(
            "{}{path}&project={project}",
            client.address().to_string().replacen("grpc", "http", 1)
        );
        output::say(&url)?;
        if !self.print && open::that_detached(&url).is_err() {
            output::note("No browser starts here. Open that address within a minute.");
        }
        Ok(())
    }
}
