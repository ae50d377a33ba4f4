//! Tusk's pipelines.
//!
//! [`spec`] reads what users write. `input` turns changes of files into changes of datums, and
//! `engine` turns those into work and results into output; neither knows of workers. `run` drives
//! jobs through them and feeds the workers that a [`runner`] starts.
//!
//! As in `tusk_pfs`, every call blocks.

mod access;
mod apply;
mod author;
mod clock;
mod datum;
mod defaults;
mod engine;
mod environment;
mod error;
mod forecast;
mod image;
mod input;
mod job;
mod key;
mod lineage;
mod listing;
mod logs;
mod meta;
mod pages;
mod pipeline;
mod restore;
mod roots;
mod run;
pub mod runner;
mod secrets;
mod service;
pub mod spec;
mod status;

pub use apply::{Applied, ApplyOptions, Proposal};
pub use datum::{DatumId, Stats};
pub use defaults::{Defaults, Regeneration, defaults};
pub use error::{Error, Result};
pub use input::trigger;
pub use job::{Job, JobState, Jobs, Progress, stop as stop_job};
pub use key::Key;
pub use lineage::{Effect, Maker, Origin, Recipe};
pub use listing::{DatumFile, DatumView, Datums, Owners};
pub use logs::{LogEntry, LogFilter, LogReader};
pub use meta::{META, Window};
pub use pages::LogPlace;
pub use pipeline::{Pipeline, Pipelines, Version};
pub use roots::HOOKS;
pub use run::{Desk, JobBucket, Outlet, Session, Tally, Verified};
pub use secrets::Secret;
pub use service::{Pps, Settings, Submitted};
pub use status::{Busy, Status};
