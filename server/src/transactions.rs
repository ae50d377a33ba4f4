//! `transaction_v2.API`, and the one way in which the requests that it can queue are run.

use base64::{Engine, prelude::BASE64_STANDARD};
use itertools::Itertools;
use prost::Message;
use serde::{Deserialize, Serialize};
use tonic::Code;
use tusk_auth::Permission::RepoWrite;
use tusk_pfs::{CommitId, Error, Removal, Time, journal::View};
use tusk_pps::{Applied, ApplyOptions, Proposal};
use tusk_proto::{pfs, transaction::*};

use crate::{
    calls::{Call, serve},
    failure::{Failure, Outcome},
    keys,
    pfs_api::{branches, commits, repos},
    pps_api::proposal,
};

const ROWS: &str = "transaction/";
/// Each request that is queued tries all those before it again.
const MAX_REQUESTS: usize = 2048;
const MAX_BYTES: usize = 16 << 20;

serve!(api_server::Api {
    unary batch_transaction(BatchTransactionRequest) -> TransactionInfo =
        |call, batch| Open::new(call, batch.requests).finish(call, |_| Ok(()));
    unary start_transaction(StartTransactionRequest) -> Transaction = start;
    unary inspect_transaction(InspectTransactionRequest) -> TransactionInfo =
        |call, request| Ok(call.pfs.read(|view| find(call, view, &request.transaction))?.info());
    unary list_transaction(ListTransactionRequest) -> TransactionInfos = list;
    unary finish_transaction(FinishTransactionRequest) -> TransactionInfo = finish;
    unary delete_transaction(DeleteTransactionRequest) -> () =
        |call, request| call.pfs.transact(|txn| find(call, txn, &request.transaction).map(|open| txn.delete(open.row())));
    unary delete_all(DeleteAllRequest) -> () = |call, _| {
        call.require_admin("delete everything")?;
        Ok(call.pfs.transact(|txn| txn.delete_below(ROWS))?)
    };
});

#[derive(Default)]
pub struct Done {
    pub commit: Option<pfs::Commit>,
    pub has_deleted: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Open {
    id: CommitId,
    owner: String,
    started: Time,
    /// A `TransactionInfo` with the requests and responses, in base64.
    queued: String,
}

/// How a trial leaves its transaction.
enum Abort {
    Failed(Failure),
    Tried(Vec<Done>),
}

impl From<Error> for Abort {
    fn from(error: Error) -> Self {
        Self::Failed(error.into())
    }
}

fn run_one(
    call: &Call,
    txn: &mut tusk_pfs::Transaction,
    request: &TransactionRequest,
) -> Outcome<Done> {
    let TransactionRequest {
        create_repo,
        delete_repo,
        start_commit,
        finish_commit,
        squash_commit_set,
        create_branch,
        delete_branch,
        update_job_state,
        stop_job,
        create_pipeline_v2: _,
    } = request;
    if update_job_state.is_some() {
        return Err(Failure::unsupported("UpdateJobState"));
    }
    create_repo.iter().try_for_each(|request| repos::create(call, txn, request))?;
    let has_deleted =
        delete_repo.as_ref().map_or(Ok(false), |request| repos::delete(call, txn, request))?;
    let commit =
        start_commit.as_ref().map(|request| commits::start(call, txn, request)).transpose()?;
    finish_commit.iter().try_for_each(|request| commits::finish_in(call, txn, request))?;
    squash_commit_set.iter().try_for_each(|request| {
        commits::remove_set(call, txn, &request.commit_set, Removal::Squash)
    })?;
    create_branch.iter().try_for_each(|request| branches::create(call, txn, request))?;
    delete_branch.iter().try_for_each(|request| branches::delete(call, txn, request))?;
    if let Some(request) = stop_job {
        let job = keys::job_key(&request.job)?;
        call.caller.require(txn, &job.repo, RepoWrite)?;
        tusk_pps::stop_job(txn, &job, &request.reason)?;
    }
    Ok(Done { commit, has_deleted })
}

type Also<'a> = &'a dyn Fn(&mut tusk_pfs::Transaction) -> Outcome<()>;

/// Runs the requests and then `also`, all or none. Without `also` it only tries them.
fn run(
    call: &Call,
    id: Option<CommitId>,
    requests: &[TransactionRequest],
    also: Option<Also>,
) -> Outcome<Vec<Done>> {
    const FOLDS: usize = 8;
    if requests.len() > MAX_REQUESTS
        || requests.iter().map(Message::encoded_len).sum::<usize>() > MAX_BYTES
    {
        return Err(Failure::invalid(format!(
            "a transaction can have at most {MAX_REQUESTS} requests, of {} MiB in all",
            MAX_BYTES >> 20
        )));
    }
    let numbered = |at: usize| {
        move |failure: Failure| {
            if id.is_some() {
                failure.within(&format!("error running request {} of {}", at + 1, requests.len()))
            } else {
                failure
            }
        }
    };
    let prepare = |(at, request): (usize, &TransactionRequest)| {
        request
            .create_pipeline_v2
            .as_ref()
            .map(|request| {
                let (mut proposals, options) =
                    proposal(call, request).map(|(proposal, options)| ([proposal], options))?;
                // While more are queued, only the newest needs the runner's checks.
                if also.is_some() || at + 1 == requests.len() {
                    call.prepare(&call.caller, &mut proposals, &options)?;
                }
                Ok((proposals, options))
            })
            .transpose()
            .map_err(numbered(at))
    };
    let specs: Vec<Option<([Proposal; 1], ApplyOptions)>> =
        requests.iter().enumerate().map(prepare).try_collect()?;
    for squash in requests.iter().filter_map(|request| request.squash_commit_set.as_ref()) {
        commits::preserve_file_times_of_set(call, &squash.commit_set)?;
    }
    let attempt = || {
        call.pfs.transact(|txn| {
            (txn.id, txn.actor) = (id.unwrap_or(txn.id), call.caller.name());
            let (mut done, mut applied) = (Vec::new(), Vec::<Applied>::new());
            for (at, (request, spec)) in requests.iter().zip(&specs).enumerate() {
                let fail = |failure| Abort::Failed(numbered(at)(failure));
                done.push(run_one(call, txn, request).map_err(fail)?);
                if let Some((proposals, options)) = spec {
                    applied.extend(
                        call.apply_in(txn, &call.caller, proposals, options)
                            .map_err(|error| fail(error.into()))?,
                    );
                }
            }
            txn.propagate()?;
            match also {
                Some(also) => also(txn).map(|()| (done, applied)).map_err(Abort::Failed),
                None => Err(Abort::Tried(done)),
            }
        })
    };
    for tries in 1.. {
        match attempt() {
            Ok((done, applied)) => return Ok(call.activate(&applied).map(|()| done)?),
            Err(Abort::Tried(done)) => return Ok(done),
            // A commit that is to be finished has an edit log, which a read folds.
            Err(Abort::Failed(failure)) if failure.code() == Code::Aborted && tries < FOLDS => {
                requests
                    .iter()
                    .filter_map(|request| request.finish_commit.as_ref())
                    .for_each(|finish| _ = call.stored_snapshot(&finish.commit));
            }
            Err(Abort::Failed(failure)) => return Err(failure),
        }
    }
    unreachable!("the last try returns")
}

impl Open {
    fn new(call: &Call, requests: Vec<TransactionRequest>) -> Self {
        Self {
            id: CommitId::generate(),
            owner: call.caller.name(),
            started: Time::now(),
            queued: String::new(),
        }
        .with(requests, &[])
    }

    fn with(&self, requests: Vec<TransactionRequest>, done: &[Done]) -> Self {
        let responses =
            done.iter().map(|done| TransactionResponse { commit: done.commit.clone() }).collect();
        Self {
            queued: BASE64_STANDARD.encode(
                TransactionInfo { requests, responses, ..Default::default() }.encode_to_vec(),
            ),
            ..self.clone()
        }
    }

    fn row(&self) -> String {
        format!("{ROWS}{}", self.id)
    }

    fn info(&self) -> TransactionInfo {
        let queued =
            TransactionInfo::decode(&BASE64_STANDARD.decode(&self.queued).unwrap_or_default()[..])
                .unwrap_or_default();
        TransactionInfo {
            transaction: Some(Transaction { id: self.id.to_string() }),
            started: keys::timestamp(self.started),
            version: queued.requests.len() as u64,
            ..queued
        }
    }

    fn check_unchanged(&self, view: &View) -> Outcome<()> {
        match view.get(&self.row())?.as_ref() == Some(self) {
            true => Ok(()),
            false => Err(Error::Refused(format!(
                "transaction {} has changed meanwhile; try again",
                self.id
            ))
            .into()),
        }
    }

    fn finish(
        &self,
        call: &Call,
        also: impl Fn(&mut tusk_pfs::Transaction) -> Outcome<()>,
    ) -> Outcome<TransactionInfo> {
        let requests = self.info().requests;
        let done = run(call, Some(self.id), &requests, Some(&also))?;
        Ok(self.with(requests, &done).info())
    }
}

/// Its requests run with the rights of whoever finishes it, so nobody else can add to it.
fn find(call: &Call, view: &View, transaction: &Option<Transaction>) -> Outcome<Open> {
    let id = transaction.as_ref().map_or("", |transaction| &transaction.id);
    match view.get::<Open>(&format!("{ROWS}{id}"))? {
        Some(open) if call.caller.is_owner(view, &open.owner, open.started)? => Ok(open),
        _ => Err(Error::NotFound(format!("transaction {id}")).into()),
    }
}

fn start(call: &Call, _: StartTransactionRequest) -> Outcome<Transaction> {
    let open = Open::new(call, Vec::new());
    call.pfs.transact(|txn| {
        txn.put(open.row(), &open);
        Ok(Transaction { id: open.id.to_string() })
    })
}

fn list(call: &Call, _: ListTransactionRequest) -> Outcome<TransactionInfos> {
    call.pfs.read(|view| {
        let mut transaction_info = Vec::new();
        for open in view.values::<Open>(ROWS)? {
            if call.caller.is_owner(view, &open.owner, open.started)? {
                transaction_info.push(open.info());
            }
        }
        Ok(TransactionInfos { transaction_info })
    })
}

fn finish(call: &Call, request: FinishTransactionRequest) -> Outcome<TransactionInfo> {
    let open = call.pfs.read(|view| find(call, view, &request.transaction))?;
    open.finish(call, |txn| open.check_unchanged(txn).map(|()| txn.delete(open.row())))
}

/// Runs the request, or queues it if the call names a transaction.
pub fn perform(call: &Call, request: TransactionRequest) -> Outcome<Done> {
    let Some(id) = call.transaction.clone() else {
        return Ok(run(call, None, &[request], Some(&|_| Ok(())))?.remove(0));
    };
    let transaction = Some(Transaction { id });
    loop {
        let open = call.pfs.read(|view| find(call, view, &transaction))?;
        let requests = [open.info().requests, vec![request.clone()]].concat();
        let mut done = run(call, Some(open.id), &requests, None)?;
        let longer = open.with(requests, &done);
        if call.pfs.transact(|txn| {
            Ok::<_, Failure>(
                open.check_unchanged(txn).map(|()| txn.put(open.row(), &longer)).is_ok(),
            )
        })? {
            return Ok(Done { has_deleted: true, ..done.pop().unwrap_or_default() });
        }
    }
}

pub fn refuse_in_transaction(call: &Call) -> Outcome<()> {
    call.transaction.as_ref().map_or(Ok(()), |_| {
        Err(Failure::invalid("this cannot be part of a transaction; finish or stop that first"))
    })
}
