//! Ties the grants of a `pipeline:PROJECT/NAME` subject to one pipeline, although names are reused.
//!
//! A grant is deleted with its pipeline. A grant to a name that no pipeline has is *pending*, and
//! takes effect only if whoever creates the pipeline could have made that grant.

use std::collections::BTreeSet;

use tusk_pfs::{RepoKey, Result, Transaction, journal::View};

use crate::{Caller, Resource, grants};

const SUBJECT_PREFIX: &str = "pipeline:";
/// Has a row for each subject with pending grants.
const PENDING_ROWS: &str = "pending-grants/";

/// Returns the subject that names `pipeline` in role bindings.
pub fn format_subject(pipeline: &RepoKey) -> String {
    format!("{SUBJECT_PREFIX}{pipeline}")
}

/// Returns the pipeline that `subject` names, or `None` for any other kind of subject.
pub fn parse_subject(subject: &str) -> Option<RepoKey> {
    let (project, name) = subject.strip_prefix(SUBJECT_PREFIX)?.split_once('/')?;
    Some(RepoKey::user(project, name))
}

fn format_pending_row(pipeline: &RepoKey) -> String {
    format!("{PENDING_ROWS}{}", format_subject(pipeline))
}

fn is_pending(view: &View, pipeline: &RepoKey) -> Result<bool> {
    Ok(view.get::<bool>(&format_pending_row(pipeline))?.is_some())
}

/// Records that `pipeline` has grants but does not exist yet.
pub fn mark_pending(txn: &mut Transaction, pipeline: &RepoKey) {
    txn.put(format_pending_row(pipeline), &true);
}

/// Returns each pipeline that has a role on a resource, with that resource.
fn list_grants(view: &View) -> Result<Vec<(RepoKey, Resource)>> {
    let projects = view.projects()?.into_iter().map(|project| Resource::Project(project.name));
    let repo_keys = view.repos()?.into_iter().map(|repo| repo.key);
    let repos = repo_keys.filter(RepoKey::is_user).map(Resource::Repo);

    let mut pipeline_grants = Vec::new();
    for resource in [Resource::Cluster].into_iter().chain(projects).chain(repos) {
        let subjects = grants::on(view, &resource)?.into_keys();
        for pipeline in subjects.filter_map(|subject| parse_subject(&subject)) {
            pipeline_grants.push((pipeline, resource.clone()));
        }
    }
    Ok(pipeline_grants)
}

fn delete_grant(txn: &mut Transaction, pipeline: &RepoKey, resource: &Resource) -> Result<()> {
    grants::set(txn, resource, &format_subject(pipeline), BTreeSet::new())
}

/// Resolves the pending grants of `pipeline`, which `creator` has just created: deletes those that
/// `creator` could not have made, and returns their resources.
pub fn resolve_pending(
    txn: &mut Transaction,
    pipeline: &RepoKey,
    creator: &Caller,
) -> Result<Vec<Resource>> {
    if !is_pending(txn, pipeline)? {
        return Ok(Vec::new());
    }
    txn.delete(format_pending_row(pipeline));

    let mut denied_resources = Vec::new();
    for (grantee, resource) in list_grants(txn)? {
        if grantee == *pipeline
            && !creator.can(txn, resource.clone(), resource.get_grant_permission())?
        {
            delete_grant(txn, pipeline, &resource)?;
            denied_resources.push(resource);
        }
    }
    Ok(denied_resources)
}

/// Deletes the grants of every pipeline that is not in `existing_pipelines`, except pending ones.
/// Returns whether it deleted any.
pub fn delete_stale(txn: &mut Transaction, existing_pipelines: &BTreeSet<RepoKey>) -> Result<bool> {
    let mut unused_pending_subjects = BTreeSet::from_iter(txn.keys(PENDING_ROWS)?);
    let mut has_deleted = false;
    for (pipeline, resource) in list_grants(txn)? {
        if is_pending(txn, &pipeline)? {
            unused_pending_subjects.remove(&format_subject(&pipeline));
        } else if !existing_pipelines.contains(&pipeline) {
            delete_grant(txn, &pipeline, &resource)?;
            has_deleted = true;
        }
    }

    for subject in unused_pending_subjects {
        txn.delete(format!("{PENDING_ROWS}{subject}"));
    }
    Ok(has_deleted)
}
