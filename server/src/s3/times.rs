//! Objects' modification times, in S3's terms.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use s3s::dto::Timestamp;
use tusk_pfs::{ChangeTime, CommitKey, Pfs, Time};

/// File times are indexed after this many writes, so that a listing after many puts is not slower.
const WRITES_PER_INDEX_UPDATE: u64 = 128;

/// HTTP dates have whole seconds, and clients send them back in conditions.
fn truncate_to_seconds(time: Time) -> Timestamp {
    (SystemTime::UNIX_EPOCH + Duration::from_secs(time.0 / 1_000_000)).into()
}

/// Returns the `Last-Modified` date of an object that changed at `time`.
///
/// A sync skips a local file that is older than this date, so the date must not be later than the
/// write. Listings show its milliseconds, which distinguish the writes of one second.
pub fn get_last_modified(time: ChangeTime) -> Timestamp {
    SystemTime::from(time.earliest).into()
}

/// Returns whether an object that changed at `time` is unmodified since `date`.
pub fn is_unmodified_since(time: ChangeTime, date: &Timestamp) -> bool {
    match time.latest {
        Some(latest) => {
            truncate_to_seconds(latest) <= *date || truncate_to_seconds(time.earliest) == *date
        }
        None => truncate_to_seconds(Time::now()) < *date,
    }
}

/// Counts a write to the commit `key`, and regularly indexes its file times in the background.
pub fn record_write(pfs: &Arc<Pfs>, key: &CommitKey) {
    static WRITE_COUNT: AtomicU64 = AtomicU64::new(1);
    if !WRITE_COUNT.fetch_add(1, Relaxed).is_multiple_of(WRITES_PER_INDEX_UPDATE) {
        return;
    }
    let pfs = pfs.clone();
    let key = key.clone();
    tokio::task::spawn_blocking(move || {
        if let Err(error) = pfs.index_file_times(&key) {
            tracing::debug!(%error, commit = %key, "cannot index file times; the next read will");
        }
    });
}
