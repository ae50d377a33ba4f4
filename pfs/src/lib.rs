//! Tusk's versioned file store.
//!
//! From the bottom up: [`objects`] is the object store, [`blobs`] packs chunks and nodes into it,
//! [`map`], [`content`] and [`tree`] are the immutable structures made of those, and [`journal`]
//! holds the mutable rows. [`Pfs`] builds repos, branches and commits from all of them.
//!
//! Every call blocks. Async callers run them on a blocking thread.

mod ancestry;
pub mod blobs;
mod branch;
mod changes;
mod commit;
pub mod content;
mod error;
mod file_set;
mod file_times;
pub mod glob;
pub mod ingest;
pub mod journal;
pub mod map;
mod marker;
mod merge;
mod merge_base;
mod names;
pub mod objects;
pub mod path;
mod project;
mod quantity;
mod removal;
mod repo;
mod resolve;
mod retention;
mod root;
mod schedule;
mod snapshot;
pub mod sorter;
mod store;
mod transaction;
pub mod tree;
mod trigger;
pub mod upkeep;
mod upload;
mod write;
mod write_times;

pub use branch::{Branch, Upstream};
pub use changes::{Changes, Staged};
pub use commit::{Commit, Origin, Pin};
pub use error::{Error, Result};
pub use file_set::{FILE_SETS, FileSet};
pub use file_times::{ChangeTime, FileTimes};
pub use merge::{MergeOptions, Merged, Side};
pub use names::{
    BranchKey, CommitId, CommitKey, DEFAULT_PROJECT, Metadata, RepoKey, Time, check_name,
    check_text,
};
pub use project::Project;
pub use quantity::Quantity;
pub use removal::Removal;
pub use repo::{Repo, attached_row};
pub use resolve::CommitRef;
pub use retention::Retention;
pub use root::{Root, Values};
pub use schedule::Schedule;
pub use snapshot::Snapshot;
pub use store::Pfs;
pub use transaction::{Hooks, Transaction};
pub use trigger::{TIMED_ROWS, Trigger};
pub use upload::Upload;
pub use write::Write;
