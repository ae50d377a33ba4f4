//! Workers that are threads, on the server's real sessions.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock, Weak, mpsc},
    thread::JoinHandle,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tusk_pps::{
    Pps,
    runner::{Charter, Fleet, News, Patience, Place, Runner},
    spec::SpecError,
};
use tusk_proto::{
    pps::{CreatePipelineRequest, DatumState},
    v1::{Hello, LogLine, Outcome, Piece, Report, Reports, order, piece::Action, report},
};

/// What the code makes of a file. Some outputs share their chunks with an input.
pub fn transform(bytes: &[u8]) -> Vec<u8> {
    if bytes.len().is_multiple_of(2) { bytes.into() } else { [b"made of ", bytes].concat() }
}

#[derive(Clone)]
pub struct Threads {
    pub pps: Arc<OnceLock<Weak<Pps>>>,
    pub seed: u64,
    pub death_rate: f64,
}

struct Crew {
    threads: Threads,
    token: String,
    running: HashMap<String, JoinHandle<()>>,
}

impl Runner for Threads {
    fn place(&self, _: &CreatePipelineRequest) -> Place {
        Place::Host
    }

    fn check(&self, _: &CreatePipelineRequest) -> Result<Vec<String>, SpecError> {
        Ok(Vec::new())
    }

    fn resolve_image(&self, _: &CreatePipelineRequest, _: Patience) -> Result<String, String> {
        unreachable!("the host has no images")
    }

    fn fleet(&self, charter: Charter, _: News) -> Result<Box<dyn Fleet>, String> {
        Ok(Box::new(Crew {
            threads: self.clone(),
            token: charter.token.into(),
            running: HashMap::new(),
        }))
    }
}

impl Fleet for Crew {
    fn start(&mut self, name: &str) {
        self.threads.seed += 1;
        let (threads, token, own_name) =
            (self.threads.clone(), self.token.clone(), name.to_owned());
        self.running
            .insert(name.into(), std::thread::spawn(move || threads.work(&token, &own_name)));
    }

    fn stop(&mut self, name: &str, _: bool) {
        self.running.remove(name).unwrap().join().unwrap();
    }
}

impl Threads {
    fn work(self, token: &str, name: &str) {
        let mut rng = StdRng::seed_from_u64(self.seed);
        let hello = || Hello { name: name.into(), ..Hello::default() };
        while let Some(session) =
            self.pps.wait().upgrade().and_then(|pps| pps.desk(token)?.connect(hello(), u64::MAX))
        {
            let ((sender, reports), mut disk) = (mpsc::channel(), Disk::default());
            std::thread::scope(|scope| {
                scope.spawn(|| session.collect(reports.into_iter()));
                session.feed(|batch| {
                    let bodies =
                        batch.orders.into_iter().flat_map(|order| disk.obey(order.body.unwrap()));
                    let reports = bodies.map(|body| Report { body: Some(body) }).collect();
                    !rng.random_bool(self.death_rate)
                        && sender
                            .send(Reports { reports, room_bytes: u64::MAX, hello: None })
                            .is_ok()
                });
                drop(sender);
            });
        }
    }
}

#[derive(Default)]
struct Disk {
    files: BTreeMap<String, Vec<u8>>,
    open: String,
}

impl Disk {
    fn obey(&mut self, order: order::Body) -> Vec<report::Body> {
        match order {
            order::Body::File(piece) if piece.action() == Action::Delete => {
                self.files.retain(|path, _| {
                    *path != piece.path
                        && !(piece.path.ends_with('/') && path.starts_with(&piece.path))
                });
            }
            order::Body::File(Piece { path, data, .. }) => {
                if !path.is_empty() {
                    self.files.insert(path.clone(), Vec::new());
                    self.open = path;
                }
                self.files.get_mut(&self.open).unwrap().extend_from_slice(&data);
            }
            order::Body::Run(_) => {
                let outputs = self.files.iter().map(|(path, bytes)| {
                    report::Body::Output(Piece {
                        path: path["pfs/in/".len()..].into(),
                        data: transform(bytes).into(),
                        ..Piece::default()
                    })
                });
                let line =
                    report::Body::Log(LogLine { time: None, text: "ran".into(), user: true });
                let outcome = report::Body::Outcome(Outcome {
                    state: DatumState::Success.into(),
                    ..Outcome::default()
                });
                return outputs.chain([line, outcome]).collect();
            }
            _ => {}
        }
        Vec::new()
    }
}
