//! Tusk's gRPC API: the generated messages and services, and their JSON form.

mod helpers;
pub mod json;

pub use helpers::{DEFAULT_PROJECT, USER_REPO, is_commit_id};

macro_rules! generated {
    ($module:ident, $package:tt) => {
        #[allow(clippy::all, reason = "generated code")]
        pub mod $module {
            tonic::include_proto!($package);
        }
    };
}

generated!(admin_v2, "admin_v2");
generated!(auth_v2, "auth_v2");
generated!(enterprise_v2, "enterprise_v2");
generated!(identity_v2, "identity_v2");
generated!(logs, "logs");
generated!(metadata, "metadata");
generated!(transaction_v2, "transaction_v2");
generated!(pfs_v2, "pfs_v2");
generated!(pps_v2, "pps_v2");
generated!(worker, "pachyderm.worker");
generated!(versionpb_v2, "versionpb_v2");

pub mod tusk {
    generated!(v1, "tusk.v1");
}

pub use {auth_v2 as auth, pfs_v2 as pfs, pps_v2 as pps, transaction_v2 as transaction, tusk::v1};

/// The largest message of Pachyderm's API, in either direction.
pub const MAX_MESSAGE_BYTES: usize = 20 << 20;

/// The request header that carries the caller's token.
pub const TOKEN_HEADER: &str = "authn-token";

/// The one that names the transaction in which to queue a request.
pub const TRANSACTION_HEADER: &str = "pach-transaction";

/// Precedes a token's hash in an S3 access key, which so reveals nothing of its secret.
pub const S3_KEY_PREFIX: &str = "TUSK";

/// The encoded `FileDescriptorSet` of the whole API.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The two folders of a worker's layout: inputs and output, and `transform.code`.
pub const DATA_FOLDER: &str = "pfs";
pub const CODE_FOLDER: &str = "code";

/// A batch of pieces is sent once it has about this many bytes.
pub const BATCH_BYTES: usize = 1 << 20;

/// The variable in which a runner hands a worker its token.
pub const WORKER_TOKEN_VARIABLE: &str = "TUSK_WORKER_TOKEN";
/// The same for the certificate that a server with TLS shows to its own workers.
pub const WORKER_CERTIFICATE_VARIABLE: &str = "TUSK_WORKER_CERTIFICATE";
/// The variable that gives code the port of `pachyderm.worker.Worker`.
pub const WORKER_PORT_VARIABLE: &str = "PPS_WORKER_GRPC_PORT";
/// If set, workers do without namespaces even where the system has them.
pub const NO_NAMESPACE_VARIABLE: &str = "TUSK_NO_NAMESPACE";
/// The name in that certificate. Nobody looks it up.
pub const OWN_TLS_NAME: &str = "tusk.invalid";
/// The server answers a pulse after at most this long.
pub const PULSE: std::time::Duration = std::time::Duration::from_secs(1);
/// Either side of a session gives the other up after this many pulses' time of silence.
pub const MISSED_PULSES: u32 = 6;

/// How much of a stream may be on its way, which is what lets both ends work at once.
pub const WINDOW_BYTES: u32 = 4 << 20;
/// HTTP/2's default of 16 KiB costs a system call for each.
pub const FRAME_BYTES: u32 = 1 << 20;

/// Whether code on the host gets this variable of the server's.
pub fn is_inherited(name: &str) -> bool {
    ["PATH", "HOME", "LANG", "LANGUAGE"].contains(&name) || name.starts_with("LC_")
}

/// Where a process may be that listens on `localhost`.
pub fn on_loopback(port: u16) -> [std::net::SocketAddr; 2] {
    [(std::net::Ipv4Addr::LOCALHOST, port).into(), (std::net::Ipv6Addr::LOCALHOST, port).into()]
}
