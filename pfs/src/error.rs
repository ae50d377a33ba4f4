use crate::{BranchKey, CommitId, CommitKey, CommitRef, RepoKey};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Pachyderm's clients search for parts of these texts, so reword them with care.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("project {0:?} not found")]
    ProjectNotFound(String),
    #[error("repo {0} not found")]
    RepoNotFound(RepoKey),
    #[error("branch {:?} not found in repo {}", .0.name, .0.repo)]
    BranchNotFound(BranchKey),
    #[error("commit {0} not found")]
    CommitNotFound(CommitKey),
    #[error("commit {0} not found: invalid offset, the history is not that long")]
    AncestorNotFound(String),
    #[error("no commits found for commitset {0}")]
    CommitSetNotFound(CommitId),
    #[error("file {path} not found in repo {} at commit {}", .commit.repo, .commit.id)]
    FileNotFound { path: String, commit: Box<CommitKey> },
    #[error("{0} not found")]
    NotFound(String),
    #[error("{0} already exists")]
    Exists(String),
    #[error("repo {0} already exists")]
    RepoExists(RepoKey),
    #[error("commit {0} has already finished")]
    CommitFinished(CommitKey),
    #[error("parent commit {0} has not been finished")]
    ParentOpen(CommitKey),
    #[error("cannot start a commit on an output branch: {0} is made from other branches")]
    OutputBranch(BranchKey),
    #[error("file / directory path collision: {0} would be both a file and a directory")]
    PathCollision(String),
    #[error("someone else changed {0} meanwhile; try again")]
    Conflict(CommitRef),
    /// The request is wrong whatever the store holds.
    #[error("{0}")]
    Invalid(String),
    /// The request does not fit what the store holds now.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Denied(String),
    #[error("stored data is damaged: {0}")]
    Damaged(String),
    /// The object store or the server's disk failed. Trying again may work.
    #[error("{0}")]
    Storage(String),
    /// This server will never write again.
    #[error("{0}")]
    Closed(String),
}

impl Error {
    /// Names the file whose content could not be read.
    pub fn in_file(self, path: &str) -> Self {
        match self {
            Self::Damaged(cause) => Self::Damaged(format!("file {path}: {cause}")),
            other => other,
        }
    }
}

impl From<tusk_format::Malformed> for Error {
    fn from(error: tusk_format::Malformed) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Storage(format!("the server's disk failed: {error}"))
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Storage(format!("the object store failed: {error}"))
    }
}

impl From<sled::Error> for Error {
    fn from(error: sled::Error) -> Self {
        Self::Storage(format!(
            "the index on the server's disk failed: {error}; if the disk is sound, stop the server and delete its `sled` folder, which the next start rebuilds"
        ))
    }
}
