//! Stops the pipelines of a restored store that can affect anything outside it.
//!
//! The store that the backup was taken from may still be live, and has the same egress targets,
//! ports and secrets.

use tusk_pfs::{RepoKey, Transaction, journal::View, upkeep::RESTORE_PENDING_ROW};

use crate::{Pipelines, Pps, Result, Version, input::Inputs, job, pipeline};

/// Returns the key of the row that says why the restore has stopped `pipeline`.
pub(crate) fn format_restore_reason_row(pipeline: &RepoKey) -> String {
    format!("restored/{}/reason", pipeline.row())
}

/// Returns why the restore has stopped `pipeline`, unless it was started since.
pub(crate) fn find_restore_reason(view: &View, pipeline: &RepoKey) -> Result<Option<String>> {
    Ok(view.get(&format_restore_reason_row(pipeline))?)
}

/// Returns how `version` can affect something outside the store, as a predicate for a message.
fn find_external_effect(version: &Version) -> Option<&'static str> {
    let spec = &version.spec;
    // A stored spec that is no longer valid cannot run.
    let has_cron_input = Inputs::compile(spec)
        .is_ok_and(|inputs| inputs.leaves.iter().any(|leaf| leaf.cron.is_some()));

    if spec.egress.is_some() {
        Some("has an egress target")
    } else if spec.spout.is_some() {
        Some("is a spout")
    } else if spec.service.is_some() {
        Some("is a service")
    } else if has_cron_input {
        Some("has a cron input")
    } else if !version.transform().secrets.is_empty() {
        Some("uses secrets")
    } else {
        None
    }
}

/// Stops pipeline `key` because of `effect`, and records the reason.
fn stop_pipeline(txn: &mut Transaction, key: &RepoKey, effect: &str) -> Result<()> {
    let reason = format!(
        "stopped when the store was restored from a backup, because it {effect}; once the original \
         store no longer runs it, use `tusk start pipeline {} --project {}`",
        key.name, key.project
    );
    tracing::warn!(pipeline = %key, reason, "pipeline stopped");
    job::kill_all_but(txn, key, None, &reason)?;
    pipeline::set_stopped(txn, key, true)?;
    txn.put(format_restore_reason_row(key), &reason);
    Ok(())
}

/// Makes the next job of pipeline `key` send its whole output, since the original store may have
/// changed the egress target after the backup.
fn invalidate_egress(txn: &mut Transaction, key: &RepoKey) -> Result<()> {
    let mut state = pipeline::state(txn, key)?;
    state.egress.invalidate();
    txn.put(pipeline::state_row(key), &state);
    Ok(())
}

impl Pps {
    /// At the first start on a restored store, stops each pipeline with external effects. It must run
    /// before any pipeline does.
    pub(crate) fn stop_pipelines_after_restore(&self) -> Result<()> {
        if self.pfs.read(|view| view.get::<bool>(RESTORE_PENDING_ROW))?.is_none() {
            return Ok(());
        }
        self.pfs.transact(|txn| {
            for pipeline in txn.pipelines()? {
                let version = txn.version(&pipeline.key, pipeline.version)?;
                if version.spec.egress.is_some() {
                    invalidate_egress(txn, &pipeline.key)?;
                }
                if let Some(effect) = find_external_effect(&version) {
                    stop_pipeline(txn, &pipeline.key, effect)?;
                }
            }
            txn.delete(RESTORE_PENDING_ROW.into());
            Ok(())
        })
    }

    /// Returns whether a restore has stopped pipeline `key`, and nobody has started it since.
    pub fn is_stopped_by_restore(&self, key: &RepoKey) -> Result<bool> {
        Ok(self.pfs.read(|view| find_restore_reason(view, key))?.is_some())
    }
}
