//! The way out of an error, in terms of commands, which the libraries do not know.

use tonic::Code;
use tusk_client::Error;

const BY_MESSAGE: &[(&str, &str)] = &[
    (
        "has already finished",
        "A finished commit never changes. Name its branch to make a new commit.",
    ),
    ("has not been finished", "Finish it with `tusk finish commit REPO@BRANCH`."),
    (
        "output branch",
        "Only its pipeline writes there. Change the pipeline's input, or use another branch.",
    ),
    (
        "path collision",
        "Delete what is in the way with `tusk delete file`, or choose another path.",
    ),
    ("not authorized", "An owner or a clusterAdmin gives roles with `tusk auth set`."),
    (
        "stored data is damaged",
        "`tusk fsck` names all that is damaged. Putting a file again heals it.",
    ),
    ("base commit", "`tusk wait commit REPO@BRANCH` waits until the branch is up to date."),
];

const BY_CAUSE: &[(&str, &str)] = &[
    (
        "CaUsedAsEndEntity",
        "The server's certificate is an authority's. Make it with `-addext basicConstraints=CA:FALSE`.",
    ),
    ("UnknownIssuer", "Trust the server's certificate with `tusk connect ADDRESS --ca FILE`."),
    ("not valid for name", "Connect by a name that the server's certificate has."),
    ("corrupt message", "The server may speak no TLS: try grpc:// in `tusk connect`."),
    ("broken pipe", "The server has stopped, or wants TLS: try grpcs:// in `tusk connect`."),
];

pub fn for_error(error: &anyhow::Error) -> Option<&'static str> {
    let status = match error.downcast_ref::<Error>()? {
        Error::Unreachable { cause, .. } => {
            let known = BY_CAUSE.iter().find(|(fragment, _)| cause.contains(fragment));
            return known.map(|(_, hint)| *hint).or(Some(
                "Start one with `tusk serve`, point to another with `tusk connect ADDRESS`, or run \
                 pipelines with no server with `tusk run`.",
            ));
        }
        Error::Server(status) => status,
        _ => return None,
    };
    let message = status.message();
    match status.code() {
        Code::Unauthenticated => Some(
            "`tusk serve` saves its root token in a context: pick it from `tusk config list context` \
             with `tusk config set active-context NAME`, or put the token in TUSK_TOKEN. \
             Starting the server with TUSK_ROOT_TOKEN sets a new one.",
        ),
        Code::NotFound if message.starts_with("repo ") => {
            Some("`tusk list repo` shows the repos, and `tusk create repo NAME` makes one.")
        }
        Code::AlreadyExists if message.starts_with("pipeline ") => {
            Some("Change it with `tusk apply` or `tusk update pipeline`.")
        }
        _ => BY_MESSAGE
            .iter()
            .find(|(fragment, _)| message.contains(fragment))
            .map(|(_, hint)| *hint),
    }
}
