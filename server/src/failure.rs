//! Gives each error of the libraries its gRPC code.

use tonic::{Code, Status};
use tusk_pfs::Error as StoreError;
use tusk_pps::Error as PipelineError;

pub type Outcome<T> = Result<T, Failure>;

pub struct Failure(Box<Status>);

impl Failure {
    pub fn invalid(why: impl Into<String>) -> Self {
        Status::invalid_argument(why).into()
    }

    pub fn unsupported(what: &str) -> Self {
        Status::unimplemented(format!(
            "{what} is not supported by Tusk; docs/pachyderm.md lists what is left out"
        ))
        .into()
    }

    pub fn code(&self) -> Code {
        self.0.code()
    }

    pub fn message(&self) -> &str {
        self.0.message()
    }

    pub fn within(self, context: &str) -> Self {
        Status::new(self.0.code(), format!("{context}: {}", self.0.message())).into()
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(status.into())
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        // The message travels in a header, and clients refuse large ones.
        const MAX_MESSAGE_BYTES: usize = 2500;
        let message = failure.0.message();
        Status::new(failure.0.code(), &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)])
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        use StoreError::*;
        let code = match error {
            ProjectNotFound(_)
            | RepoNotFound(_)
            | BranchNotFound(_)
            | CommitNotFound(_)
            | AncestorNotFound(_)
            | CommitSetNotFound(_)
            | FileNotFound { .. }
            | NotFound(_) => Code::NotFound,
            RepoExists(_) | Exists(_) => Code::AlreadyExists,
            CommitFinished(_) | ParentOpen(_) | OutputBranch(_) | PathCollision(_) | Refused(_) => {
                Code::FailedPrecondition
            }
            Denied(_) => Code::PermissionDenied,
            Conflict(_) => Code::Aborted,
            Invalid(_) => Code::InvalidArgument,
            Damaged(_) => Code::DataLoss,
            Storage(_) => Code::Internal,
            Closed(_) => Code::Unavailable,
        };
        Status::new(code, error.to_string()).into()
    }
}

impl From<PipelineError> for Failure {
    fn from(error: PipelineError) -> Self {
        let code = match error {
            PipelineError::Store(error) => return error.into(),
            PipelineError::PipelineNotFound(_)
            | PipelineError::JobNotFound(_)
            | PipelineError::DatumNotFound(..) => Code::NotFound,
            PipelineError::PipelineExists(_) => Code::AlreadyExists,
            PipelineError::Spec(_) => Code::InvalidArgument,
        };
        Status::new(code, error.to_string()).into()
    }
}
