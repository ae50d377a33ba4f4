//! A pipeline acts with the rights of its author: the subject that last submitted its spec.
//!
//! Invariant: the author of a pipeline that is not stopped may still create it. Every transaction
//! that removes a grant also stops the pipelines that would break this, so no later commit reaches
//! them, and jobs need no check of their own.

use std::collections::BTreeSet;

use tusk_auth::{Caller, EVERYONE, ROOT, Resource, grants, pipeline_grants, tokens};
use tusk_pfs::{Error as StoreError, RepoKey, Transaction, journal::View};
use tusk_proto::v1::pipeline_result::Change;

use crate::{Applied, Error, Pipeline, Pipelines, Pps, Proposal, Result, Version, job, pipeline};

fn format_author_prefix(pipeline: &RepoKey) -> String {
    format!("author/{}/", pipeline.row())
}

fn format_author_row(pipeline: &RepoKey, version_number: u64) -> String {
    format!("{}{version_number:016x}", format_author_prefix(pipeline))
}

/// Returns the author of `version`, which is empty if authentication was disabled.
fn get_author(view: &View, pipeline: &RepoKey, version: &Version) -> Result<String> {
    if let Some(author) = view.get(&format_author_row(pipeline, version.number))? {
        return Ok(author);
    }

    // Without the row, `created_by` may name someone who only reran an earlier version's spec.
    let mut author = version.created_by.clone();
    for number in (1..version.number).rev() {
        let earlier = view.version(pipeline, number)?;
        let has_same_spec = earlier.user_json == version.user_json && earlier.code == version.code;
        if !has_same_spec || earlier.is_by_admin != version.is_by_admin {
            break;
        }
        author = earlier.created_by;
    }
    Ok(author)
}

impl Pps {
    /// Returns which right the author of `version` has lost and how to recover, or `None` if the
    /// author has all the rights that `version` needs.
    pub(crate) fn explain_lost_access(
        &self,
        view: &View,
        pipeline: &RepoKey,
        version: &Version,
    ) -> Result<Option<String>> {
        let author = get_author(view, pipeline, version)?;
        if author.is_empty() || author == ROOT {
            return Ok(None);
        }
        match self.authorize_version(view, &Caller::Named(author), version) {
            Err(Error::Store(denial @ StoreError::Denied(_))) => Ok(Some(format!(
                "the pipeline's author has lost access: {denial}; restore that access, or apply \
                 the spec as someone who has it, and then start the pipeline"
            ))),
            // A stored spec that is no longer valid cannot run, and must not block a revocation.
            Ok(()) | Err(Error::Spec(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fails if the author of `version` has lost a right that it needs.
    pub(crate) fn require_author_access(
        &self,
        view: &View,
        pipeline: &RepoKey,
        version: &Version,
    ) -> Result<()> {
        match self.explain_lost_access(view, pipeline, version)? {
            Some(reason) => Err(Error::refused(format!("{pipeline} cannot run: {reason}"))),
            None => Ok(()),
        }
    }

    /// Records the author of the version that `caller` has applied from `proposal`, and resolves a
    /// new pipeline's pending grants.
    pub(crate) fn record_author(
        &self,
        txn: &mut Transaction,
        caller: &Caller,
        proposal: &Proposal,
        applied: &mut Applied,
    ) -> Result<()> {
        let key = &applied.pipeline.key;
        let version = &applied.version;
        let author_row = format_author_row(key, version.number);

        if let Some(renewed) = &proposal.renews {
            let author = get_author(txn, key, renewed)?;
            txn.put(author_row, &author);
            // New defaults can add an input.
            if !txn.pipeline(key)?.stopped {
                self.require_author_access(txn, key, version)?;
            }
        } else if applied.change != Change::Unchanged {
            txn.put(author_row, &caller.name());
        } else if self.explain_lost_access(txn, key, version)?.is_some() {
            let former_author = get_author(txn, key, version)?;
            applied.notes.push(format!(
                "its author is now {} instead of {former_author}, who keeps any role on its output; \
                 `tusk auth get repo {}` lists those",
                caller.name(),
                key.name
            ));
            txn.put(author_row, &caller.name());
        }

        if applied.change == Change::Created {
            for resource in pipeline_grants::resolve_pending(txn, key, caller)? {
                applied.notes.push(format!(
                    "an earlier grant to {} on {resource} was deleted, because {} may not grant \
                     roles there; an owner can grant it again",
                    pipeline_grants::format_subject(key),
                    caller.name()
                ));
            }
        }
        Ok(())
    }

    /// Stops each running pipeline whose author has lost a right that it needs. With
    /// `changed_subject`, checks only the pipelines that this subject's grants can affect.
    fn stop_unauthorized_pipelines(
        &self,
        txn: &mut Transaction,
        changed_subject: Option<&str>,
    ) -> Result<()> {
        for Pipeline { key, version: version_number, stopped, .. } in txn.pipelines()? {
            if stopped {
                continue;
            }
            let version = txn.version(&key, version_number)?;
            if let Some(subject) = changed_subject
                && subject != EVERYONE
                && subject != get_author(txn, &key, &version)?
            {
                continue;
            }
            if let Some(reason) = self.explain_lost_access(txn, &key, &version)? {
                tracing::warn!(pipeline = %key, reason, "pipeline stopped");
                job::kill_all_but(txn, &key, None, &reason)?;
                pipeline::set_stopped(txn, &key, true)?;
            }
        }
        Ok(())
    }

    /// Deletes the grants of pipelines that no longer exist. Returns whether there were any.
    fn delete_stale_grants(txn: &mut Transaction) -> Result<bool> {
        let existing_pipelines = txn.pipelines()?.into_iter().map(|pipeline| pipeline.key);
        Ok(pipeline_grants::delete_stale(txn, &existing_pipelines.collect())?)
    }

    /// Deletes the authors and the grants of `deleted_pipelines`.
    pub(crate) fn delete_access_rows(
        &self,
        txn: &mut Transaction,
        deleted_pipelines: &[Pipeline],
    ) -> Result<()> {
        for pipeline in deleted_pipelines {
            txn.delete_below(&format_author_prefix(&pipeline.key))?;
        }
        // With enough grants, a pipeline can be the author of another.
        if Self::delete_stale_grants(txn)? {
            self.stop_unauthorized_pipelines(txn, None)?;
        }
        Ok(())
    }

    /// Establishes the invariant for a store that another version or configuration has served.
    pub(crate) fn enforce_access_at_startup(&self) -> Result<()> {
        self.pfs.transact(|txn| {
            Self::delete_stale_grants(txn)?;
            // `tusk run` lacks the server's flags, and so cannot judge the server's pipelines.
            if self.settings.on_demand {
                return Ok(());
            }
            self.stop_unauthorized_pipelines(txn, None)
        })
    }

    /// Replaces the roles of `subject` on `resource`, and stops the pipelines that lose access.
    pub fn set_roles(
        &self,
        caller: &Caller,
        resource: &Resource,
        subject: &str,
        roles: BTreeSet<String>,
    ) -> Result<()> {
        self.pfs.transact(|txn| {
            caller.require(txn, resource.clone(), resource.get_grant_permission())?;
            if let Some(pipeline) = pipeline_grants::parse_subject(subject)
                && !roles.is_empty()
                && txn.find_pipeline(&pipeline)?.is_none()
            {
                pipeline_grants::mark_pending(txn, &pipeline);
            }

            let previous_roles = grants::on(txn, resource)?.remove(subject).unwrap_or_default();
            let removes_role = !previous_roles.is_subset(&roles);
            grants::set(txn, resource, subject, roles)?;
            if removes_role {
                self.stop_unauthorized_pipelines(txn, Some(subject))?;
            }
            Ok(())
        })
    }

    /// Deletes every robot token and every grant, and stops the pipelines that lose access.
    pub fn revoke_all_access(&self) -> Result<()> {
        self.pfs.transact(|txn| {
            tokens::revoke_all(txn, |_| true)?;
            grants::delete_all(txn)?;
            self.stop_unauthorized_pipelines(txn, None)
        })
    }
}
