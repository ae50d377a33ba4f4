//! Collections, checks and backups: on request, and the first also by itself.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tusk_auth::{Permission, Resource, tokens};
use tusk_pfs::{
    Pfs, Result,
    objects::Objects,
    upkeep::{Checked, Collected, Effort},
};
use tusk_proto::{
    pfs::{FsckRequest, FsckResponse},
    v1,
};

use crate::{
    calls::{Call, Sink},
    failure::{Failure, Outcome},
    keys, run_with_fatal_panics,
};

fn collect(pfs: &Pfs, effort: Effort) -> Result<Collected> {
    if effort != Effort::DryRun {
        pfs.transact(|txn| tokens::revoke_all(txn, |_| false))?;
    }
    let report = run_with_fatal_panics(|| pfs.collect(effort))?;
    let Collected { freed_bytes, stored_bytes, expired_commits, damaged_packs, .. } = report;
    if effort != Effort::DryRun && stored_bytes > 0 {
        tracing::info!(freed_bytes, stored_bytes, expired_commits, "garbage collected");
    }
    if damaged_packs > 0 {
        tracing::warn!(damaged_packs, "the store is damaged; `tusk fsck` names the files");
    }
    Ok(report)
}

/// Returns how long to wait before the next look.
pub fn collect_if_due(pfs: &Pfs, interval: Duration) -> Duration {
    let outcome =
        pfs.next_collection(interval).and_then(|due| match due.duration_since(SystemTime::now()) {
            Ok(wait) => Ok(wait),
            Err(_) => collect(pfs, Effort::Routine).map(|_| interval),
        });
    outcome.unwrap_or_else(|error| {
        if pfs.journal.closed().is_none() {
            tracing::warn!(%error, "cannot collect garbage");
        }
        interval
    })
}

pub async fn collect_regularly(pfs: Arc<Pfs>, interval: Duration) {
    loop {
        let pfs = pfs.clone();
        let wait = tokio::task::spawn_blocking(move || collect_if_due(&pfs, interval)).await;
        tokio::time::sleep(wait.unwrap_or(interval)).await;
    }
}

pub fn collect_now(call: &Call, request: v1::CollectGarbageRequest) -> Outcome<v1::Collected> {
    call.require_admin("collect garbage")?;
    let Collected {
        freed_bytes,
        stored_bytes,
        held_bytes,
        copied_bytes,
        removed_packs,
        damaged_packs,
        expired_commits,
    } = collect(&call.pfs, if request.dry_run { Effort::DryRun } else { Effort::Thorough })?;
    Ok(v1::Collected {
        freed_bytes,
        stored_bytes,
        held_bytes,
        copied_bytes,
        removed_packs,
        damaged_packs,
        expired_commits,
    })
}

/// There is nothing more for `fix` to do, and no output can outlive its datum as a zombie.
pub fn check(call: &Call, _: FsckRequest, sink: &Sink<FsckResponse>) -> Outcome<()> {
    call.require_admin("check the store")?;
    call.pfs.check(&mut |finding| {
        sink.send(match finding {
            Checked::Mended(fix) => FsckResponse { fix, error: String::new() },
            Checked::Damaged(error) => FsckResponse { fix: String::new(), error },
        })
    })
}

pub fn back_up(
    call: &Call,
    v1::BackUpRequest { url, keep, verify }: v1::BackUpRequest,
) -> Outcome<v1::Snapshot> {
    call.require(Resource::Cluster, Permission::ClusterSnapshotter)?;
    if !url.contains("://") && !url.starts_with('/') {
        return Err(Failure::invalid("a backup needs a bucket's URL, or a folder's full path"));
    }
    let real = Path::new(url.trim_start_matches("file://"))
        .ancestors()
        .find_map(|above| above.canonicalize().ok());
    if real.is_some_and(|real| {
        call.settings.remote.own_folders.iter().any(|own| real.starts_with(own))
    }) {
        return Err(Failure::invalid(
            "a backup there would be lost with the store; choose a place outside it and --dir",
        ));
    }
    let copied = call.pfs.back_up(
        Objects::open_backup(&url)?,
        (keep > 0).then_some(keep as usize),
        verify,
    )?;
    Ok(v1::Snapshot {
        time: keys::timestamp(copied.snapshot),
        copied_bytes: copied.copied_bytes,
        total_bytes: copied.total_bytes,
        damaged_packs: copied.damaged_packs,
    })
}
