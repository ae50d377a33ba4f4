//! Tusk's server: gRPC, the S3 gateway and the console.
//! Each handler decodes a request, calls a library, and encodes the answer.

mod access;
mod admin_api;
mod auth_api;
mod calls;
mod console;
mod failure;
mod folder;
mod gate;
mod keys;
mod lineage;
mod listener;
mod logs_api;
mod merges;
mod metadata_api;
mod metrics;
mod panics;
mod pfs_api;
mod pickers;
mod pps_api;
mod runtimes;
mod s3;
mod server;
mod store_access;
mod submit;
mod tls;
mod transactions;
mod tusk_api;
mod upkeep;
mod worker_api;

pub use admin_api::version;
pub use folder::{Endpoint, Folder};
pub use panics::{install_panic_hook, run_with_fatal_panics};
pub use runtimes::Runtimes;
pub use server::{Config, Server, StartError, Workers};
pub use store_access::StoreAccess;
pub use tls::TlsFiles;
