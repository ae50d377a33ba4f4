//! The `stat` fields by which a change to a local file is detected.

use std::{
    fs::Metadata,
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

/// Upper bound of the kernel's timestamp granularity.
const FINE_GRANULARITY: Duration = Duration::from_millis(12);
/// The granularity that is assumed if a timestamp has no fraction of a second, as on FAT.
const COARSE_GRANULARITY: Duration = Duration::from_secs(2);

/// What changes whenever a file's content does. A program can set the mtime back, but not the ctime.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Returns whether a write made now could leave the stamp unchanged, because it would get the
    /// same timestamp as the previous write.
    pub fn is_racy(&self) -> bool {
        !self.get_racy_duration().is_zero()
    }

    /// Returns `self` unless it is racy.
    pub fn keep_if_reliable(self) -> Option<Self> {
        if self.is_racy() { None } else { Some(self) }
    }

    /// Sleeps until the stamp is no longer racy, for at most the timestamp granularity.
    pub fn wait_until_reliable(&self) {
        std::thread::sleep(self.get_racy_duration());
    }

    fn get_racy_duration(&self) -> Duration {
        let (seconds, nanoseconds) = self.changed;
        let granularity = if nanoseconds == 0 { COARSE_GRANULARITY } else { FINE_GRANULARITY };
        let change_time = UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let remaining = (change_time + granularity).duration_since(SystemTime::now());
        remaining.unwrap_or_default().min(granularity)
    }
}
