//! Pachyderm's roles.

use tusk_proto::auth::{
    Permission::{self, *},
    ResourceType::{self, Cluster, Project, Repo},
};

pub const ADMIN: &str = "clusterAdmin";

pub struct Role {
    pub name: &'static str,
    pub binds_to: &'static [ResourceType],
    permissions: &'static [&'static [Permission]],
}

pub(crate) const READ: &[Permission] = &[
    RepoRead,
    RepoInspectCommit,
    RepoListCommit,
    RepoListBranch,
    RepoListFile,
    RepoInspectFile,
    RepoAddPipelineReader,
    RepoRemovePipelineReader,
    PipelineListJob,
];
const WRITE: &[Permission] =
    &[RepoWrite, RepoDeleteCommit, RepoCreateBranch, RepoDeleteBranch, RepoAddPipelineWriter];
const OWN: &[Permission] = &[RepoModifyBindings, RepoDelete];
const FILL_PROJECT: &[Permission] = &[ProjectListRepo, ProjectCreateRepo];
const OWN_PROJECT: &[Permission] = &[ProjectDelete, ProjectModifyBindings, ProjectSetDefaults];

const fn role(
    name: &'static str,
    binds_to: &'static [ResourceType],
    permissions: &'static [&'static [Permission]],
) -> Role {
    Role { name, binds_to, permissions }
}

pub static ROLES: [Role; 18] = [
    role("repoReader", &[Cluster, Project, Repo], &[READ]),
    role("repoWriter", &[Cluster, Project, Repo], &[READ, WRITE]),
    role("repoOwner", &[Cluster, Project, Repo], &[READ, WRITE, OWN]),
    role("projectViewer", &[Cluster, Project], &[&[ProjectListRepo]]),
    role("projectWriter", &[Cluster, Project], &[FILL_PROJECT]),
    role("projectOwner", &[Cluster, Project], &[READ, WRITE, OWN, FILL_PROJECT, OWN_PROJECT]),
    role("projectCreator", &[Cluster], &[&[ProjectCreate]]),
    role(ADMIN, &[Cluster], &[]),
    role("robotUser", &[Cluster], &[&[ClusterAuthGetRobotToken]]),
    role(
        "secretAdmin",
        &[Cluster],
        &[&[ClusterCreateSecret, ClusterListSecrets, SecretInspect, SecretDelete]],
    ),
    role("debugger", &[Cluster], &[&[ClusterDebugDump, ClusterGetPachdLogs]]),
    // These are for services that Tusk does not have. Scripts can still grant them.
    role("pachdLogReader", &[Cluster], &[&[ClusterGetPachdLogs]]),
    role("lokiLogReader", &[Cluster], &[&[ClusterGetLokiLogs]]),
    role("licenseAdmin", &[Cluster], &[]),
    role("identityAdmin", &[Cluster], &[]),
    role("idpAdmin", &[Cluster], &[]),
    role("oidcAppAdmin", &[Cluster], &[]),
    role("jobAdmin", &[Cluster], &[&[JobSkipCtx]]),
];

impl Role {
    pub fn named(name: &str) -> Option<&'static Self> {
        ROLES.iter().find(|role| role.name == name)
    }

    pub fn grants(&self, permission: Permission) -> bool {
        self.name == ADMIN || self.permissions.iter().any(|some| some.contains(&permission))
    }

    pub fn permissions(&self) -> impl Iterator<Item = Permission> {
        every_permission().filter(|permission| self.grants(*permission))
    }
}

pub(crate) fn every_permission() -> impl Iterator<Item = Permission> {
    (1..=JobSkipCtx as i32).filter_map(|number| Permission::try_from(number).ok())
}
