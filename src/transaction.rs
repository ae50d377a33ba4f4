use anyhow::{Context, Result, bail};
use clap::Args;
use itertools::Itertools;
use tusk_client::config::Config;
use tusk_proto::{
    json::{self, Keys},
    transaction::*,
};

use crate::{
    output::{self, Format},
    session::Session,
};

pub fn make_active(id: &str) -> Result<()> {
    Ok(Config::edit(|config| {
        config.context(&config.active_name())?.active_transaction = id.into();
        Ok(())
    })?)
}

#[derive(Args)]
struct Named {
    /// [default: the active transaction]
    id: Option<String>,
}

impl Named {
    fn get(&self, session: &Session) -> Result<Transaction> {
        let id = self
            .id
            .as_deref()
            .or(session.transaction()?)
            .context("no transaction is active; `tusk start transaction` starts one")?;
        Ok(Transaction { id: id.into() })
    }

    fn leave(&self, session: &Session) -> Result<()> {
        if session.transaction()? == Some(&self.get(session)?.id) {
            make_active("")
        } else {
            Ok(())
        }
    }
}

/// Start a transaction. Until it is finished, it queues the commands that make commits, repos, branches and pipelines
#[derive(Args)]
pub struct Start;

impl Start {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        if let Some(id) = session.transaction()? {
            bail!("transaction {id} is active; finish, stop or delete it first");
        }
        let Transaction { id } =
            client.call(client.transactions().start_transaction(StartTransactionRequest {}))?;
        make_active(&id)?;
        output::say(format_args!("Started new transaction: {id}"))
    }
}

/// Run what a transaction has queued, all or nothing
#[derive(Args)]
pub struct Finish {
    #[command(flatten)]
    named: Named,
}

impl Finish {
    pub fn run(self, session: &Session) -> Result<()> {
        let ((client, _), transaction) = (session.open()?, self.named.get(session)?);
        let info =
            client.call(client.transactions().finish_transaction(FinishTransactionRequest {
                transaction: Some(transaction.clone()),
            }))?;
        self.named.leave(session)?;
        output::say(format_args!(
            "Completed transaction with {} requests: {}",
            info.requests.len(),
            transaction.id
        ))
    }
}

/// Stop queuing commands. The transaction stays
#[derive(Args)]
pub struct Stop;

impl Stop {
    pub fn run(self, session: &Session) -> Result<()> {
        let Transaction { id } = Named { id: None }.get(session)?;
        make_active("")?;
        output::say(format_args!("Cleared active transaction: {id}"))
    }
}

/// Queue commands in a transaction again
#[derive(Args)]
pub struct Resume {
    id: String,
}

impl Resume {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let info =
            client.call(client.transactions().inspect_transaction(InspectTransactionRequest {
                transaction: Some(Transaction { id: self.id.clone() }),
            }))?;
        make_active(&self.id)?;
        output::say(format_args!(
            "Resuming existing transaction with {} requests: {}",
            info.requests.len(),
            self.id
        ))
    }
}

/// Drop a transaction, and what it has queued
#[derive(Args)]
pub struct Delete {
    #[command(flatten)]
    named: Named,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let ((client, _), transaction) = (session.open()?, Some(self.named.get(session)?));
        let deleted = client.find(
            client.transactions().delete_transaction(DeleteTransactionRequest { transaction }),
        )?;
        self.named.leave(session)?;
        deleted.context("the transaction was not found")
    }
}

/// Show what a transaction has queued
#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    named: Named,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let ((client, _), transaction) = (session.open()?, self.named.get(session)?);
        let info =
            client.call(client.transactions().inspect_transaction(InspectTransactionRequest {
                transaction: Some(transaction.clone()),
            }))?;
        let requests = info
            .requests
            .iter()
            .map(|request| json::to_json(request, Keys::Snake).map(|json| format!("\n  {json}")))
            .process_results(|mut lines| lines.join(""))?;
        self.format.fields(&info, |info| {
            vec![
                ("ID", transaction.id),
                ("Started", self.format.time(info.started)),
                ("Requests", requests),
            ]
        })
    }
}

/// List your transactions
#[derive(Args)]
pub struct List {
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let all = client
            .call(client.transactions().list_transaction(ListTransactionRequest {}))?
            .transaction_info;
        self.format.table(
            ["TRANSACTION", "STARTED", "OPS"],
            all.into_iter().map(anyhow::Ok),
            |info| {
                [
                    info.transaction.unwrap_or_default().id,
                    self.format.time(info.started),
                    info.requests.len().to_string(),
                ]
            },
        )
    }
}
