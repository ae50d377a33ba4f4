//! Stands in for many workers, over the real worker protocol. Each answers a datum at once, with an
//! output of noise as large as its input. It takes the server's address, and on stdin the workers'
//! token and then their names.

use std::io::stdin;

use anyhow::{Context, Result};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tokio::{
    runtime::{Builder, Handle},
    sync::mpsc,
    task::JoinSet,
};
use tonic::codegen::tokio_stream::wrappers::ReceiverStream;
use tusk_client::{Address, Service, service};
use tusk_proto::{
    BATCH_BYTES, MAX_MESSAGE_BYTES,
    pps::DatumState,
    v1::{
        Hello, Outcome, Piece, PulseRequest, Report, Reports, order, report,
        workers_client::WorkersClient,
    },
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn message(bodies: impl IntoIterator<Item = report::Body>) -> Reports {
    let reports = bodies.into_iter().map(|body| Report { body: Some(body) }).collect();
    Reports { reports, room_bytes: u64::MAX, hello: None }
}

async fn pulse(mut api: WorkersClient<Service>, session: u64) {
    while api.pulse(PulseRequest { session }).await.is_ok_and(|answer| !answer.get_ref().is_over) {}
}

async fn work(server: Address, token: String, name: String, side: Handle) -> Result<()> {
    let api = || {
        anyhow::Ok(
            WorkersClient::new(service(&server, &token)?)
                .max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
    };
    let (sender, reports) = mpsc::channel(1);
    sender.send(Reports { hello: Some(Hello { name, ..Hello::default() }), ..message([]) }).await?;
    let mut orders = api()?.work(ReceiverStream::new(reports)).await?.into_inner();
    let (mut input_bytes, mut noise) = (0, SmallRng::seed_from_u64(rand::random()));
    while let Some(batch) = orders.message().await? {
        let mut bodies = Vec::new();
        for order in batch.orders.into_iter().filter_map(|order| order.body) {
            match order {
                order::Body::Session(number) => {
                    let _on_side = side.enter();
                    side.spawn(pulse(api()?, number));
                }
                order::Body::File(piece) => input_bytes += piece.data.len(),
                order::Body::Run(mut datum) => {
                    let mut path =
                        datum.paths.remove("in").context("the input must be named `in`")?;
                    while !path.is_empty() || input_bytes > 0 {
                        let mut data = vec![0; input_bytes.min(BATCH_BYTES)];
                        noise.fill_bytes(&mut data);
                        input_bytes -= data.len();
                        let piece = Piece {
                            path: std::mem::take(&mut path),
                            data: data.into(),
                            ..Piece::default()
                        };
                        bodies.push(report::Body::Output(piece));
                        if input_bytes > 0 {
                            sender.send(message(bodies.drain(..))).await?;
                        }
                    }
                    bodies.push(report::Body::Outcome(Outcome {
                        state: DatumState::Success.into(),
                        ..Outcome::default()
                    }));
                }
                order::Body::Setup(_) | order::Body::Job(_) => {}
            }
        }
        sender.send(message(bodies)).await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let server: Address = std::env::args().nth(1).context("give the server's address")?.parse()?;
    let mut lines = stdin().lines();
    let token = lines.next().context("stdin holds no token")??;
    // As in a real worker, the pulse has a thread that no data keeps busy.
    let side =
        Box::leak(Box::new(Builder::new_multi_thread().worker_threads(1).enable_all().build()?));
    let mut workers = JoinSet::new();
    for name in lines {
        workers.spawn(work(server.clone(), token.clone(), name?, side.handle().clone()));
    }
    // One that ends would make the figures those of fewer workers.
    workers.join_next().await.context("stdin holds no names")???;
    anyhow::bail!("the server ended a worker's session")
}
