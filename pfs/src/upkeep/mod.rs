//! Collection, checks and backups. They run beside reads and writes, and one at a time.
//!
//! Each starts from a checkpoint, which is an exact copy of all rows whose blobs are all in packs.

mod backup;
mod census;
mod check;
mod collect;
mod mark;
mod repack;
mod sweep;

pub use self::{
    backup::{Backup, Copied, RESTORE_PENDING_ROW},
    check::Checked,
    collect::{Collected, Effort},
};
