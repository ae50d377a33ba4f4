use std::collections::BTreeSet;

use itertools::Itertools;
use tusk_format::Hash;
use tusk_pfs::{BranchKey, CommitKey, Error, RepoKey, Result, Time, Transaction, journal::View};

use crate::{
    EVERYONE, Permission, ROLES, ROOT, Resource, Role, grants, pipeline_grants,
    roles::{ADMIN, READ, every_permission},
    tokens::{self, Token},
};

#[derive(Clone)]
pub enum Caller {
    /// The server wants no token.
    Anyone,
    Root,
    Robot {
        token: Token,
        hash: Hash,
    },
    /// A worker, which can read the pipeline's inputs and write its output.
    Pipeline {
        output: BranchKey,
        /// The input repos of the worker's pipeline version.
        inputs: Vec<RepoKey>,
        /// Exists exactly as long as the pipeline does, which distinguishes that pipeline from a
        /// later one of the same name.
        spec_commit: CommitKey,
    },
    /// Whoever has this name, for asking what they could do.
    Named(String),
}

fn is_given(roles: &BTreeSet<String>, permission: Permission) -> bool {
    roles.iter().filter_map(|name| Role::named(name)).any(|role| role.grants(permission))
}

/// A spout makes its own commits, and has to be able to drop one that it could not finish.
const HISTORY: &[Permission] =
    &[Permission::RepoCreateBranch, Permission::RepoDeleteBranch, Permission::RepoDeleteCommit];

impl Caller {
    pub fn name(&self) -> String {
        match self {
            Self::Anyone => String::new(),
            Self::Root => ROOT.into(),
            Self::Robot { token, .. } => token.subject.clone(),
            Self::Pipeline { output, .. } => pipeline_grants::format_subject(&output.repo),
            Self::Named(name) => name.clone(),
        }
    }

    /// Returns whether the caller is the `owner` of a transaction, file set or upload that was
    /// created at `created`. A pipeline does not own those of a deleted pipeline of its name.
    pub fn is_owner(&self, view: &View, owner: &str, created: Time) -> Result<bool> {
        if self.name() != owner {
            return Ok(false);
        }
        let Self::Pipeline { spec_commit, .. } = self else { return Ok(true) };
        let spec_repo = view.find_repo(&spec_commit.repo)?;
        Ok(spec_repo.is_some_and(|repo| repo.created <= created))
    }

    /// With those that it has on what is above the resource.
    pub fn roles(&self, view: &View, resource: &Resource) -> Result<BTreeSet<String>> {
        let name = self.name();
        match self {
            _ if name.is_empty() || name == ROOT => return Ok([ADMIN.into()].into()),
            // A call that is running loses its rights with its token.
            Self::Robot { hash, .. } if tokens::valid_robot(view, *hash)?.is_none() => {
                return Ok(BTreeSet::new());
            }
            Self::Pipeline { spec_commit, .. } if view.find_commit(spec_commit)?.is_none() => {
                return Ok(BTreeSet::new());
            }
            _ => {}
        }
        let mut roles = BTreeSet::new();
        for resource in resource.and_above() {
            let mut grants = grants::on(view, &resource)?;
            roles.extend(grants.remove(&name).unwrap_or_default());
            roles.extend(
                grants
                    .remove(EVERYONE)
                    .filter(|_| !name.starts_with("pipeline:"))
                    .unwrap_or_default(),
            );
        }
        Ok(roles)
    }

    /// What it may do there by being a worker.
    fn by_trade(&self, view: &View, resource: &Resource) -> Result<Vec<Permission>> {
        let (Self::Pipeline { output, inputs, spec_commit }, Resource::Repo(repo)) =
            (self, resource)
        else {
            return Ok(Vec::new());
        };
        if view.find_commit(spec_commit)?.is_none() {
            return Ok(Vec::new());
        }
        if *repo == output.repo {
            let is_spout = view.find_repo(repo)?.is_some_and(|repo| repo.is_fed);
            return Ok(
                [READ, &[Permission::RepoWrite], if is_spout { HISTORY } else { &[] }].concat()
            );
        }
        // The name alone could be that of someone else's new repo. The provenance alone could have
        // repos that this version's author was never checked for.
        let provenance =
            view.find_branch(output)?.map(|branch| branch.provenance).unwrap_or_default();
        let is_input = inputs.contains(repo) && provenance.iter().any(|input| input.repo == *repo);
        Ok(if is_input { READ.into() } else { Vec::new() })
    }

    pub fn permissions(&self, view: &View, resource: &Resource) -> Result<Vec<Permission>> {
        let (roles, own) = (self.roles(view, resource)?, self.by_trade(view, resource)?);
        Ok(every_permission()
            .filter(|permission| own.contains(permission) || is_given(&roles, *permission))
            .collect())
    }

    pub fn can(
        &self,
        view: &View,
        resource: impl Into<Resource>,
        permission: Permission,
    ) -> Result<bool> {
        let resource = resource.into();
        Ok(matches!(self, Self::Anyone | Self::Root)
            || self.by_trade(view, &resource)?.contains(&permission)
            || is_given(&self.roles(view, &resource)?, permission))
    }

    /// Whether it may know that the repo exists.
    pub fn can_see(&self, view: &View, repo: &RepoKey) -> Result<bool> {
        Ok(self.can(view, repo, Permission::ProjectListRepo)?
            || self.can(view, repo, Permission::RepoRead)?)
    }

    pub fn require(
        &self,
        view: &View,
        resource: impl Into<Resource>,
        permission: Permission,
    ) -> Result<()> {
        let resource = resource.into();
        if self.can(view, resource.clone(), permission)? {
            return Ok(());
        }
        if self.can(view, resource.clone(), Permission::ProjectListRepo)? {
            resource.check_exists(view)?;
        }
        let fitting = ROLES
            .iter()
            .filter(|role| role.grants(permission) && role.binds_to.contains(&resource.kind()));
        Err(self.denied(&format!(
            "it needs {} on {resource}, which comes with the role {}",
            permission.as_str_name(),
            fitting.map(|role| role.name).join(" or ")
        )))
    }

    pub fn is_admin(&self, view: &View) -> Result<bool> {
        Ok(self.roles(view, &Resource::Cluster)?.contains(ADMIN))
    }

    /// `deed` completes "only a clusterAdmin may".
    pub fn require_admin(&self, view: &View, deed: &str) -> Result<()> {
        if self.is_admin(view)? {
            Ok(())
        } else {
            Err(self.denied(&format!("only a {ADMIN} may {deed}")))
        }
    }

    fn denied(&self, why: &str) -> Error {
        Error::Denied(format!("{} is not authorized to perform this operation: {why}", self.name()))
    }

    /// Checks that it may make the repos that the transaction has made so far, and gives them to it.
    pub fn own_new_repos(&self, txn: &mut Transaction) -> Result<()> {
        for repo in std::mem::take(&mut txn.created_repos).iter().filter(|repo| repo.is_user()) {
            self.require(
                txn,
                Resource::Project(repo.project.clone()),
                Permission::ProjectCreateRepo,
            )?;
            if !matches!(self, Self::Anyone) && txn.find_repo(repo)?.is_some() {
                grants::add(txn, &repo.into(), &self.name(), "repoOwner")?;
            }
        }
        Ok(())
    }

    /// For a write that makes the repo if it is missing.
    pub fn require_or_create(
        &self,
        view: &View,
        repo: &RepoKey,
        permission: Permission,
    ) -> Result<()> {
        match view.find_repo(repo)? {
            Some(_) => self.require(view, repo, permission),
            None => self.require(
                view,
                Resource::Project(repo.project.clone()),
                Permission::ProjectCreateRepo,
            ),
        }
    }
}
