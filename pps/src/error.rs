use tusk_pfs::{CommitKey, RepoKey};

use crate::spec::SpecError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("pipeline \"{0}\" not found")]
    PipelineNotFound(RepoKey),
    #[error("pipeline \"{0}\" already exists")]
    PipelineExists(RepoKey),
    #[error("job {0} not found")]
    JobNotFound(CommitKey),
    #[error("datum {0} not found in job {1}")]
    DatumNotFound(String, Box<CommitKey>),
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error(transparent)]
    Store(#[from] tusk_pfs::Error),
}

impl Error {
    pub(crate) fn refused(why: String) -> Self {
        tusk_pfs::Error::Refused(why).into()
    }
}
