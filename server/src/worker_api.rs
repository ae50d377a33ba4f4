//! Connects a worker's streams to its session.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures::{StreamExt, executor::block_on, future::ready};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tusk_pps::{Desk, Session};
use tusk_proto::{
    MISSED_PULSES, PULSE,
    v1::{Orders, PulseRequest, PulseResponse, Reports, RestoreRequest, workers_server::Workers},
};

use crate::{
    calls::{Api, BATCHES_AHEAD, Replies, Reply},
    gate, run_with_fatal_panics,
};

impl Api {
    fn desk<T>(&self, request: &Request<T>) -> Result<Arc<Desk>, Status> {
        self.0.desk(gate::secret_in(request)?).ok_or_else(|| self.turn_away(gate::bad_token()))
    }

    /// A worker takes a refusal as final, but the next server may well want it.
    fn turn_away(&self, refusal: Status) -> Status {
        if self.0.is_stopping() { Status::unavailable("the server is stopping") } else { refusal }
    }
}

/// Counts its own ticks and not the clock's, so that a server that was suspended blames no worker.
async fn watch_pulse(session: Arc<Session>) {
    let mut missed = 0;
    while tokio::time::timeout(PULSE, session.over.cancelled()).await.is_err() {
        missed = if session.has_pulse.swap(false, Relaxed) { 0 } else { missed + 1 };
        if missed == MISSED_PULSES {
            session.give_up();
        }
    }
}

#[tonic::async_trait]
impl Workers for Api {
    type WorkStream = Replies<Orders>;
    type RestoreStream = Replies<Orders>;

    async fn work(&self, request: Request<Streaming<Reports>>) -> Reply<Replies<Orders>> {
        let (desk, mut reports) = (self.desk(&request)?, request.into_inner());
        let Some(Reports { hello: Some(hello), room_bytes, .. }) = reports.message().await? else {
            return Err(Status::invalid_argument("the first message must be a hello"));
        };
        let session = run_with_fatal_panics(|| desk.connect(hello, room_bytes));
        let session = session.ok_or_else(|| {
            self.turn_away(Status::permission_denied("it has no use for this worker any more"))
        })?;
        tokio::spawn(watch_pulse(session.clone()));

        // Neither thread outlives the session, though a dead node's connection may.
        let (orders, stream) = mpsc::channel(1);
        let feeder = session.clone();
        std::thread::spawn(move || {
            feeder.feed(|batch| {
                matches!(
                    block_on(feeder.over.run_until_cancelled(orders.send(Ok(batch)))),
                    Some(Ok(()))
                )
            })
        });
        let reports = reports
            .take_until(session.over.clone().cancelled_owned())
            .take_while(|next| ready(next.is_ok()));
        std::thread::spawn(move || {
            session.collect(futures::executor::block_on_stream(Box::pin(reports)).flatten())
        });
        Ok(Response::new(ReceiverStream::new(stream).boxed()))
    }

    async fn restore(&self, request: Request<RestoreRequest>) -> Reply<Replies<Orders>> {
        let (desk, request) = (self.desk(&request)?, request.into_inner());
        let session =
            desk.session(request.session).ok_or_else(|| Status::aborted("the session is over"))?;
        Ok(Response::new(
            self.call_by(desk.caller.clone()).replies(BATCHES_AHEAD, move |_, sink| {
                Ok(session.restore(&request, |batch| sink.send(batch).is_ok())?)
            }),
        ))
    }

    async fn pulse(&self, request: Request<PulseRequest>) -> Reply<PulseResponse> {
        let mut is_over = true;
        if let Some(session) = self.desk(&request)?.session(request.get_ref().session) {
            session.has_pulse.store(true, Relaxed);
            is_over = tokio::time::timeout(PULSE, session.over.cancelled()).await.is_ok();
        }
        Ok(Response::new(PulseResponse { is_over }))
    }
}
