//! Tusk's client, which the CLI and the worker share.

mod address;
mod atomic_file;
pub mod config;
mod connection;
mod credential_paths;
mod download;
mod download_file;
mod error;
mod follow;
pub mod ignore_rules;
pub mod mirror;
mod reconnect;
mod resolve_path;
pub mod run_directories;
pub mod s3_keys;
mod signal_cleanup;
mod stable_read;
mod stamp;
mod tool_state;
pub mod unmatched_input;
mod upload;
pub mod walk;

pub use address::{Address, Trust};
pub use connection::{Client, Service, service};
pub use download::FolderWriter;
pub use error::{Error, Result};
pub use stable_read::StableFile;
pub use upload::{Submission, pieces};

/// Hears of each file and each run of bytes that is transferred or checked.
pub type Progress<'a> = &'a dyn Fn(u64, u64);
