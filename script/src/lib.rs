//! Runs users' Jsonnet templates and jq filters.
//!
//! Either language can loop for ever or fill all memory. So the server runs each in a [`Helper`]: a
//! process of its own binary that has limits, no variables and no way to open a file.

mod helper;
mod jq;
pub mod jsonnet;

pub use helper::{COMMAND, Helper, serve};
