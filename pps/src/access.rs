//! What a caller needs in order to run a spec, and to see what a job has read.

use tusk_auth::{Caller, Permission, Resource};
use tusk_pfs::{CommitKey, journal::View};
use tusk_proto::pps::CreatePipelineRequest;

use crate::{Jobs, Pipelines, Pps, Proposal, Result, Version, input::Inputs, runner::Place, spec};

/// Checks that `caller` may use the inputs of `spec`.
fn authorize_inputs(view: &View, caller: &Caller, spec: &CreatePipelineRequest) -> Result<()> {
    for leaf in Inputs::compile(spec)?.leaves {
        let repo = &leaf.branch.repo;
        // A missing one is either made by this change, and so the caller's, or makes it fail.
        if view.find_repo(repo)?.is_none() {
            continue;
        }
        caller.require(view, repo, Permission::RepoAddPipelineReader)?;
        if leaf.trigger.is_some() {
            caller.require(view, repo, Permission::RepoCreateBranch)?;
        }
        if leaf.cron.is_some() {
            caller.require(view, repo, Permission::RepoWrite)?;
        }
    }
    Ok(())
}

fn authorize_host_runner(view: &View, caller: &Caller) -> Result<()> {
    Ok(caller
        .require_admin(view, "run code on the server's own machine; give the spec an image")?)
}

impl Pps {
    /// Checks that `caller` may create or update a pipeline from `proposal`.
    pub fn authorize(&self, view: &View, caller: &Caller, proposal: &Proposal) -> Result<()> {
        let spec = &proposal.spec.request;
        caller.require_or_create(view, &proposal.key(), Permission::RepoAddPipelineWriter)?;
        authorize_inputs(view, caller, spec)?;
        if proposal.renews.is_some() {
            return Ok(());
        }
        if self.runner.place(spec) == Place::Host {
            authorize_host_runner(view, caller)?;
        }
        self.authorize_privileged_keys(view, caller, &proposal.json)
    }

    /// Checks that `author` has the rights with which the stored `version` runs.
    pub(crate) fn authorize_version(
        &self,
        view: &View,
        author: &Caller,
        version: &Version,
    ) -> Result<()> {
        authorize_inputs(view, author, &version.spec)?;
        // Any other version is refused when its workers start.
        if version.is_by_admin && self.runner.place(&version.spec) == Place::Host {
            authorize_host_runner(view, author)?;
        }
        self.authorize_privileged_keys(view, author, &version.user_json)
    }

    /// Checks the keys of `user_json` that need a cluster role. Values that come from the defaults
    /// are not checked, because only an admin can put these keys there.
    fn authorize_privileged_keys(
        &self,
        view: &View,
        caller: &Caller,
        user_json: &str,
    ) -> Result<()> {
        if caller.is_admin(view)? {
            return Ok(());
        }
        for spec in spec::parse_unchecked(user_json)? {
            if !spec.pod_spec.is_empty() || !spec.pod_patch.is_empty() {
                caller.require_admin(
                    view,
                    "use `pod_spec` or `pod_patch`, which can reach the nodes",
                )?;
            }
            if let Some(transform) = &spec.transform
                && !(transform.secrets.is_empty() && transform.image_pull_secrets.is_empty())
            {
                caller.require(view, Resource::Cluster, Permission::SecretInspect)?;
            }
            if let Some(url) = spec.egress_url() {
                self.authorize_url(view, caller, url)?;
            }
        }
        Ok(())
    }

    /// Checks that the server may read or write `url` on behalf of `caller`.
    pub fn authorize_url(&self, view: &View, caller: &Caller, url: &str) -> Result<()> {
        let Some(restricted_url) = self.settings.remote.find_restricted_url(url) else {
            return Ok(());
        };
        let action = format!(
            "use the server's credentials for {restricted_url}; the operator can allow it for \
             everyone with `tusk serve --allow-bucket`"
        );
        Ok(caller.require_admin(view, &action)?)
    }

    /// Logs and datums tell of a job's inputs, so they need the right to read those too.
    pub fn authorize_details(&self, caller: &Caller, job: &CommitKey) -> Result<()> {
        self.pfs.read(|view| {
            caller.require(view, &job.repo, Permission::RepoRead)?;
            let inputs = view.version(&job.repo, view.job(job)?.version)?.input_repos()?;
            Ok(inputs
                .iter()
                .try_for_each(|input| caller.require(view, input, Permission::RepoRead))?)
        })
    }
}
