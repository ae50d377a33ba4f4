use std::{
    io,
    path::{Path, PathBuf},
};

use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach a Tusk server at {address}: {cause}")]
    Unreachable { address: String, cause: String },
    #[error("{}", .0.message())]
    Server(Box<Status>),
    #[error("cannot {action} {}: {cause}", .path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "{} was changed or removed while it was being read; try again when nothing writes to it",
        .path.display()
    )]
    Changed { path: PathBuf },
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::File { action: "read", path: path.into(), cause }
    }

    /// Like [`Self::reading`], for a file that existed a moment ago.
    pub(crate) fn reading_listed(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| match cause.kind() {
            io::ErrorKind::NotFound => Self::Changed { path: path.into() },
            _ => Self::reading(path)(cause),
        }
    }

    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::File { action: "write", path: path.into(), cause }
    }

    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Server(status) => Some(status.code()),
            _ => None,
        }
    }
}
