//! What specs start from: the cluster's defaults, and over those the project's.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tusk_auth::{Caller, Permission, Resource};
use tusk_pfs::{DEFAULT_PROJECT, RepoKey, Time, journal::View};
use tusk_proto::v1::submit_options::Mode;

use crate::{ApplyOptions, Error, Pipelines, Pps, Proposal, Result, Version, spec};

/// These decide what code runs and what it can reach, perhaps in an admin's own pipelines.
const FOR_ADMINS: [&str; 7] =
    ["transform", "input", "egress", "service", "spout", "pod_spec", "pod_patch"];

#[derive(Serialize, Deserialize)]
pub struct Defaults {
    /// As it was sent.
    pub json: String,
    pub created_by: String,
    pub created: Option<Time>,
    spec: Value,
}

pub struct Regeneration {
    pub reprocess: bool,
}

/// No project means the cluster.
fn row(project: Option<&str>) -> String {
    project.map_or("defaults".into(), |project| format!("about/{project}/defaults"))
}

pub fn defaults(view: &View, project: Option<&str>) -> Result<Defaults> {
    let none = || Defaults {
        json: "{}".into(),
        created_by: String::new(),
        created: None,
        spec: json!({}),
    };
    Ok(view.get(&row(project))?.unwrap_or_else(none))
}

/// `pending` stands in for a row that is about to be written.
fn propose(view: &View, json: String, pending: Option<(Option<&str>, &Value)>) -> Result<Proposal> {
    let failure = std::cell::Cell::new(None);
    let merged = |project: &str| {
        let mut merged = json!({});
        for level in [None, Some(if project.is_empty() { DEFAULT_PROJECT } else { project })] {
            match pending.filter(|(changed, _)| *changed == level).map_or_else(
                || defaults(view, level).map(|stored| stored.spec),
                |(_, spec)| Ok(spec.clone()),
            ) {
                Ok(spec) => json_patch::merge(&mut merged, &spec),
                Err(error) => failure.set(Some(error)),
            }
        }
        merged
    };
    let spec = spec::parse_request(&json, &merged);
    failure.take().map_or(Ok(()), Err)?;
    Ok(Proposal::new(spec?, json, None))
}

fn renewal(
    view: &View,
    version: Version,
    pending: Option<(Option<&str>, &Value)>,
) -> Result<Proposal> {
    let proposal = propose(view, version.user_json.clone(), pending)?;
    Ok(Proposal { renews: Some(version.into()), ..proposal })
}

fn update(reprocess: bool, dry_run: bool) -> ApplyOptions {
    ApplyOptions { mode: Mode::Update.into(), reprocess, dry_run, ..ApplyOptions::default() }
}

impl Pps {
    /// Reads a spec in JSON, and lays it over the defaults.
    pub fn propose(&self, json: String) -> Result<Proposal> {
        self.pfs.read(|view| propose(view, json, None))
    }

    /// Updates a pipeline with the spec that it was last given.
    pub fn rerun(self: &Arc<Self>, caller: &Caller, key: &RepoKey, reprocess: bool) -> Result<()> {
        let proposal = self
            .pfs
            .read(|view| renewal(view, view.version(key, view.pipeline(key)?.version)?, None))?;
        self.submit(caller, &self.pfs.writer(), &[], vec![proposal], &update(reprocess, false))
            .map(drop)
    }

    /// Returns the pipelines that are updated with them, which is none without a regeneration.
    pub fn set_defaults(
        self: &Arc<Self>,
        caller: &Caller,
        project: Option<&str>,
        json: String,
        regeneration: Option<Regeneration>,
        dry_run: bool,
    ) -> Result<Vec<RepoKey>> {
        let spec = spec::parse_defaults(&json)?;
        // The text is stored as it is, and clients parse what they get back as JSON.
        serde_json::from_str::<serde_json::Map<String, Value>>(&json).map_err(|error| {
            spec::SpecError::new("", format!("the defaults are not a JSON object: {error}"))
        })?;
        let mut proposals = self.pfs.read(|view| {
            match project {
                Some(project) => view.project(project).and(caller.require(
                    view,
                    Resource::Project(project.into()),
                    Permission::ProjectSetDefaults,
                ))?,
                None => caller.require_admin(view, "set the cluster's defaults")?,
            }
            if let Some(key) = FOR_ADMINS.iter().find(|key| spec.get(key).is_some()) {
                caller.require_admin(view, &format!("give `{key}` a default"))?;
            }
            let mut proposals = Vec::new();
            for pipeline in view.pipelines()?.iter().filter(|pipeline| {
                regeneration.is_some()
                    && project.is_none_or(|project| project == pipeline.key.project)
            }) {
                let version = view.version(&pipeline.key, pipeline.version)?;
                let (before, proposal) =
                    (version.spec.clone(), renewal(view, version, Some((project, &spec))));
                let proposal = proposal.map_err(|why| {
                    Error::refused(format!(
                        "pipeline {} cannot have these defaults: {why}",
                        pipeline.key
                    ))
                })?;
                proposals.extend((proposal.stored_spec() != before).then_some(proposal));
            }
            Ok::<_, Error>(proposals)
        })?;
        let affected = proposals.iter().map(Proposal::key).collect();
        let options =
            update(regeneration.is_some_and(|regeneration| regeneration.reprocess), dry_run);
        self.prepare(caller, &mut proposals, &options)?;
        if !dry_run {
            let applied = self.pfs.transact(|txn| {
                let created = Some(txn.now());
                txn.put(row(project), &Defaults { json, created_by: caller.name(), created, spec });
                self.apply_in(txn, caller, &proposals, &options)
            })?;
            self.activate(&applied)?;
        }
        Ok(affected)
    }
}
