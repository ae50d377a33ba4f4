//! Where the workers of one pipeline version come in.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tusk_auth::Caller;
use tusk_format::Hash;
use tusk_pfs::{CommitId, CommitKey, Pfs, Quantity, RepoKey};
use tusk_proto::v1::{Hello, Setup, Stamina};

use super::{Board, Session, Turns, temporary_directories::list_private_directories, variables};
use crate::{
    Pps, Result, Version,
    input::{Inputs, Mode},
    runner::Place,
};

pub struct Desk {
    pub(super) pfs: Arc<Pfs>,
    pub(super) board: Arc<Board>,
    pub(super) turns: Arc<Turns>,
    pub pipeline: RepoKey,
    pub(super) post: CommitId,
    /// What its token may do beyond working.
    pub caller: Caller,
    pub(super) setup: Setup,
    /// A try cannot outlast its session if the server keeps a part of it: a bucket, or a gang.
    pub(super) can_resume: bool,
    /// What a job's log says of where its workers run.
    pub(super) whereabouts: String,
    /// A worker sees the node's free space, and not the limit at which its pod is evicted.
    pub(super) max_room: u64,
}

/// The desks of all pipelines, by the hash of each one's token.
#[derive(Default)]
pub struct Desks(Mutex<HashMap<Hash, Arc<Desk>>>);

impl Desks {
    pub fn find(&self, token: &str) -> Option<Arc<Desk>> {
        self.find_by_hash(Hash::of_chunk(token.as_bytes()))
    }

    pub fn find_by_hash(&self, token_hash: Hash) -> Option<Arc<Desk>> {
        self.0.lock().get(&token_hash).cloned()
    }
}

/// The token counts until this is dropped.
pub struct OpenDesk {
    pps: Arc<Pps>,
    pub token: String,
    hashes: [Hash; 2],
}

impl OpenDesk {
    pub fn new(
        pps: &Arc<Pps>,
        board: &Arc<Board>,
        post: &CommitKey,
        version: &Version,
    ) -> Result<Self> {
        let (pipeline, spec, place) = (&post.repo, &version.spec, pps.runner.place(&version.spec));
        // Derived, so that the next server knows the tokens that this one gave to its pods.
        let [token, code_token] = ["worker token", "code token"].map(|purpose| {
            pps.settings.key.derive(purpose, &(pps.pfs.id(), pipeline, post.id)).to_string()
        });
        let hashes = [&token, &code_token].map(|token| Hash::of_chunk(token.as_bytes()));
        let leaves = Inputs::compile(spec)?.leaves;
        let named = |modes: &[Mode]| {
            leaves
                .iter()
                .filter(|leaf| modes.contains(&leaf.mode))
                .map(|leaf| leaf.name.clone())
                .collect()
        };
        let stamina = match (&spec.service, &spec.spout) {
            (Some(_), _) => Stamina::ForEver,
            (_, Some(_)) => Stamina::UntilSuccess,
            _ => Stamina::ForEachTry,
        };
        let mut setup = Setup {
            transform: spec.transform.clone(),
            tries: if spec.gang > 0 { 1 } else { spec.datum_tries as u64 },
            datum_timeout: spec.datum_timeout.filter(|_| !spec.is_resident()),
            env: variables::of_version(pipeline, version),
            empty_inputs: named(&[Mode::Empty, Mode::Lazy]),
            s3_inputs: named(&[Mode::Bucket]),
            s3_out: spec.s3_out,
            image_temporary_directories: list_private_directories(spec),
            stamina: stamina.into(),
            port: spec.exposed_service().map(|service| service.internal_port as u32),
            code_token,
            ..Setup::default()
        };
        pps.hand_over_secrets(version.transform(), place, &mut setup)?;
        let whereabouts = version
            .image
            .as_ref()
            .map_or("on the host".into(), |image| format!("in the image {}", image.id));
        let disk_limit = version
            .spec
            .resource_limits
            .as_ref()
            .and_then(|limits| limits.disk.parse::<Quantity>().ok());
        let is_on_node_disk = place == Place::Cluster && !version.transform().memory_volume;
        let max_room = disk_limit.filter(|_| is_on_node_disk).map_or(u64::MAX, |limit| limit.bytes);
        let desk = Desk {
            max_room,
            can_resume: !spec.s3_out && spec.gang == 0,
            pfs: pps.pfs.clone(),
            board: board.clone(),
            turns: pps.turns.clone(),
            pipeline: pipeline.clone(),
            post: post.id,
            caller: Caller::Pipeline {
                output: pipeline.branch(&version.spec.output_branch),
                inputs: version.input_repos()?,
                spec_commit: pipeline.of_kind("spec").commit(version.spec_commit),
            },
            setup,
            whereabouts,
        };
        let desk = Arc::new(desk);
        pps.desks.0.lock().extend(hashes.map(|hash| (hash, desk.clone())));
        Ok(Self { pps: pps.clone(), token, hashes })
    }
}

impl Drop for OpenDesk {
    fn drop(&mut self) {
        self.hashes.iter().for_each(|hash| _ = self.pps.desks.0.lock().remove(hash));
    }
}

impl Desk {
    /// It opens the API, but no session.
    pub(crate) fn code_token(&self) -> &str {
        &self.setup.code_token
    }

    /// Opens a session in place of the worker's last one, unless the worker is off the roster.
    pub fn connect(self: Arc<Self>, hello: Hello, room_bytes: u64) -> Option<Arc<Session>> {
        let board = self.board.clone();
        let mut posted = board.lock();
        let earlier = posted.roster.members.get(&hello.name)?.session;
        earlier.into_iter().for_each(|earlier| posted.dismiss(earlier));

        let is_resuming = !hello.datum_id.is_empty();
        let session = Arc::new(Session::new(self, hello, room_bytes));
        posted.roster.seat(session.clone());
        posted.roster.resuming.extend(is_resuming.then_some(session.number));
        drop(posted);
        board.poke();
        tracing::info!(pipeline = %session.desk.pipeline, worker = session.name, "worker connected");
        Some(session)
    }

    pub fn session(&self, number: u64) -> Option<Arc<Session>> {
        self.board.lock().roster.sessions.get(&number).cloned()
    }
}
