//! Runners start workers. A worker dials the server by itself, so that is all that a runner does.

mod container;
mod forward;
mod gpus;
mod host;
mod local;
mod sockets;

use serde::{Deserialize, Serialize};
use tusk_pfs::{CommitId, CommitKey, RepoKey};
use tusk_proto::pps::{CreatePipelineRequest, Service};

pub use self::{
    container::Containers,
    gpus::Gpus,
    local::{Choice, LocalRunner, LocalSettings},
    sockets::ConnectionHandler,
};
use crate::{Version, spec::SpecError};
pub use crate::{run::News, secrets::Values as SecretValues};

/// What a spec with no image gets where a worker needs one.
const DEFAULT_IMAGE: &str = "ubuntu:20.04";
/// Where a worker in an image finds the `tusk` binary, and has its own files.
pub const BIN_FOLDER: &str = "/pach-bin";
pub const SCRATCH_FOLDER: &str = "/.tusk";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    Host,
    Container,
    Cluster,
}

/// What a tag stood for when a pipeline version first needed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// An ID from one kind of runner means nothing to another.
    pub place: Place,
    pub id: String,
}

pub fn image_name(spec: &CreatePipelineRequest) -> &str {
    let name = spec.transform.as_ref().map(|transform| transform.image.as_str());
    name.filter(|name| !name.is_empty()).unwrap_or(DEFAULT_IMAGE)
}

/// How workers reach the server.
#[derive(Clone)]
pub struct Dial {
    pub address: String,
    /// The certificate to trust, in PEM, if the server speaks TLS.
    pub certificate: Option<String>,
}

/// All that the workers of one pipeline version have in common.
pub struct Charter<'a> {
    /// The pipeline, with the job that a service's workers are for, or else the version's spec commit.
    pub post: &'a CommitKey,
    pub version: &'a Version,
    pub token: &'a str,
}

pub struct Adopted {
    pub name: String,
    pub is_running: bool,
    pub obstacle: Option<String>,
}

/// How a worker ended without being stopped.
#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// Why it died.
    Crashed(String),
    /// Something outside took it away.
    Removed,
}

/// Hears what is in the way, if anything is, at least once a second. Returns whether to go on.
pub type Patience<'a> = &'a mut dyn FnMut(Option<&str>) -> bool;

pub trait Runner: Send + Sync {
    fn place(&self, spec: &CreatePipelineRequest) -> Place;

    /// Refuses a spec that the workers could not run as it is written. Returns notes on the keys
    /// that have no effect here.
    fn check(&self, spec: &CreatePipelineRequest) -> Result<Vec<String>, SpecError>;

    /// The ID that the spec's image has now. The error is the last thing that was in the way.
    fn resolve_image(
        &self,
        spec: &CreatePipelineRequest,
        patience: Patience,
    ) -> Result<String, String>;

    fn fleet(&self, charter: Charter, news: News) -> Result<Box<dyn Fleet>, String>;

    fn front(
        &self,
        _pipeline: &RepoKey,
        _version: &Version,
        _service: &Service,
    ) -> Result<Box<dyn Front>, String> {
        Err("this runner has no ports".into())
    }

    /// While the result lives, what the pipeline's workers give up is kept for its next ones.
    fn keep_resources(&self, _pipeline: &RepoKey) -> Box<dyn Send> {
        Box::new(())
    }

    /// Puts a secret, with its type, where the runner's workers get it from, or with `None` removes it.
    fn mirror_secret(
        &self,
        _name: &str,
        _secret: Option<(&str, &SecretValues)>,
    ) -> Result<(), String> {
        Ok(())
    }

    /// Called once each stored pipeline has its fleet. Workers that none has adopted can go.
    fn sweep(&self) {}

    /// Called when the server stops. Workers that can wait for the next one are not stopped after it.
    fn leave(&self) {}
}

/// The workers of one pipeline version. Its owner stops each of them before dropping it.
pub trait Fleet: Send {
    /// Takes over the workers that an earlier server left.
    fn adopt(&mut self) -> Vec<Adopted> {
        Vec::new()
    }

    /// Sets aside what `wanted` workers need beside the `present` ones, and returns for how many there is enough.
    fn reserve(&mut self, wanted: u64, _present: u64) -> u64 {
        wanted
    }

    /// What `reserve` was short of.
    fn shortage(&self) -> String {
        String::new()
    }

    /// Whether its workers hold something that others may come to wait for.
    fn is_shared(&self) -> bool {
        false
    }

    /// Whether others do wait for it.
    fn should_yield(&mut self) -> bool {
        false
    }

    /// What becomes of the worker, a failure to start included, is told through the fleet's [`News`].
    fn start(&mut self, name: &str);

    /// Ends a worker and all that it started. `is_lost` says that its machine has fallen silent.
    fn stop(&mut self, name: &str, is_lost: bool);
}

/// How long the requests to a service's old process may go on.
pub const DRAIN: std::time::Duration = std::time::Duration::from_secs(30);

/// The process that is to answer a service's requests.
#[derive(Clone, Copy, PartialEq)]
pub struct Target {
    pub post: CommitId,
    pub port: u16,
}

/// A service's external port. Dropping it closes that.
pub trait Front: Send {
    /// Whether two of the service's processes can listen at once.
    fn allows_overlap(&self) -> bool;

    /// Returns the address, once the requests to the earlier target have had time to end.
    fn lead_to(&mut self, target: Option<Target>) -> Result<String, String>;
}
