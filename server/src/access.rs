//! Decodes the names in a request. Each decoder wants the permission that the call needs on the
//! thing, so that no handler comes by a key without a check.

use tusk_auth::{Permission, Resource};
use tusk_pfs::{
    BranchKey, CommitKey, CommitRef, FILE_SETS, FileSet, RepoKey, Snapshot, blobs::Hold,
    journal::View,
};
use tusk_pps::{META, Window};
use tusk_proto::{pfs, pps};

use crate::{
    calls::Call,
    failure::{Failure, Outcome},
    keys,
};

impl Call {
    pub fn require(&self, resource: impl Into<Resource>, permission: Permission) -> Outcome<()> {
        Ok(self.pfs.read(|view| self.caller.require(view, resource, permission))?)
    }

    pub fn require_admin(&self, deed: &str) -> Outcome<()> {
        Ok(self.pfs.read(|view| self.caller.require_admin(view, deed))?)
    }

    /// For listings, which leave out the rest.
    pub fn reads(&self, repo: &RepoKey) -> bool {
        self.pfs.read(|view| self.reads_in(view, repo))
    }

    pub fn reads_in(&self, view: &View, repo: &RepoKey) -> bool {
        self.caller.can(view, repo, Permission::RepoRead).unwrap_or(false)
    }

    pub fn repo(&self, repo: &Option<pfs::Repo>, permission: Permission) -> Outcome<RepoKey> {
        let key = keys::repo_key(repo)?;
        self.require(&key, permission).map(|()| key)
    }

    pub fn branch(
        &self,
        branch: Option<&pfs::Branch>,
        permission: Permission,
    ) -> Outcome<BranchKey> {
        let key = keys::branch_key(branch)?;
        self.require(&key.repo, permission).map(|()| key)
    }

    pub fn commit(
        &self,
        commit: &Option<pfs::Commit>,
        permission: Permission,
    ) -> Outcome<CommitRef> {
        let reference = keys::commit_ref(commit)?;
        self.require(&reference.repo, permission).map(|()| reference)
    }

    /// Only its maker and admins may use a file set. The hold keeps it from here on.
    pub fn file_set(&self, id: &str, hold: &Hold) -> Outcome<FileSet> {
        let set = self.pfs.read(|view| view.file_set(id, hold))?;
        if !self.pfs.read(|view| self.caller.is_owner(view, &set.owner, set.created))? {
            self.require_admin("use another's file set")?;
        }
        Ok(set)
    }

    /// Files that are in the store, and so can be copied.
    pub fn stored_snapshot(&self, commit: &Option<pfs::Commit>) -> Outcome<Snapshot> {
        let reference = keys::commit_ref(commit)?;
        if reference.repo.name == FILE_SETS {
            let hold = self.pfs.hold();
            return Ok(self.pfs.file_set_snapshot(self.file_set(&reference.name, &hold)?, hold));
        }
        if reference.repo.kind == META {
            return Err(Failure::unsupported("a copy or a diff out of a meta repo"));
        }
        self.require(&reference.repo, Permission::RepoRead)?;
        Ok(self.pfs.snapshot(&reference)?)
    }

    /// For a read at or below `path`.
    pub fn snapshot(
        &self,
        commit: &Option<pfs::Commit>,
        path: &str,
        window: Window,
    ) -> Outcome<Snapshot> {
        let (reference, is_meta) = keys::behind_meta(keys::commit_ref(commit)?);
        if !is_meta {
            return self.stored_snapshot(commit);
        }
        self.require(&reference.repo, Permission::RepoRead)?;
        let job = self.pfs.read(|view| view.resolve(&reference))?.key;
        self.authorize_details(&self.caller, &job)?;
        Ok(self.meta_snapshot(&(&job).into(), path, window)?)
    }

    pub fn pipeline(
        &self,
        pipeline: &Option<pps::Pipeline>,
        permission: Permission,
    ) -> Outcome<RepoKey> {
        let key = keys::pipeline_key(pipeline)?;
        self.require(&key, permission).map(|()| key)
    }

    pub fn job(&self, job: &Option<pps::Job>, permission: Permission) -> Outcome<CommitKey> {
        let key = keys::job_key(job)?;
        self.require(&key.repo, permission).map(|()| key)
    }

    /// For its logs and datums.
    pub fn job_in_detail(&self, job: &Option<pps::Job>) -> Outcome<CommitKey> {
        let key = keys::job_key(job)?;
        self.authorize_details(&self.caller, &key)?;
        Ok(key)
    }
}
