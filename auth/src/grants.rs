//! Who has which roles on the cluster, a project or a repo.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use itertools::Itertools;
use tusk_pfs::{Error, RepoKey, Result, Transaction, attached_row, journal::View};
use tusk_proto::auth::ResourceType;

use crate::{EVERYONE, Permission, ROLES, ROOT, Role};

const MAX_SUBJECT_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq)]
pub enum Resource {
    Cluster,
    Project(String),
    Repo(RepoKey),
}

/// The names of each subject's roles.
pub type Grants = BTreeMap<String, BTreeSet<String>>;

/// A pipeline's other repos go by the grants of its output.
impl From<&RepoKey> for Resource {
    fn from(key: &RepoKey) -> Self {
        Self::Repo(RepoKey::user(&key.project, &key.name))
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cluster => f.write_str("the cluster"),
            Self::Project(name) => write!(f, "project {name}"),
            Self::Repo(key) => write!(f, "repo {key}"),
        }
    }
}

impl Resource {
    pub fn kind(&self) -> ResourceType {
        match self {
            Self::Cluster => ResourceType::Cluster,
            Self::Project(_) => ResourceType::Project,
            Self::Repo(_) => ResourceType::Repo,
        }
    }

    /// Returns the permission that is required to change this resource's grants.
    pub fn get_grant_permission(&self) -> Permission {
        match self {
            Self::Cluster => Permission::ClusterModifyBindings,
            Self::Project(_) => Permission::ProjectModifyBindings,
            Self::Repo(_) => Permission::RepoModifyBindings,
        }
    }

    /// It, and those whose grants reach it.
    pub(crate) fn and_above(&self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self.clone()), |below| match below {
            Self::Cluster => None,
            Self::Project(_) => Some(Self::Cluster),
            Self::Repo(key) => Some(Self::Project(key.project.clone())),
        })
    }

    fn row(&self) -> String {
        match self {
            Self::Cluster => "grants".into(),
            Self::Project(name) => format!("about/{name}/grants"),
            Self::Repo(key) => attached_row(key, "grants"),
        }
    }

    pub fn check_exists(&self, view: &View) -> Result<()> {
        match self {
            Self::Cluster => Ok(()),
            Self::Project(name) => view.project(name).map(drop),
            Self::Repo(key) => view.repo(key).map(drop),
        }
    }
}

pub fn on(view: &View, resource: &Resource) -> Result<Grants> {
    Ok(view.get(&resource.row())?.unwrap_or_default())
}

pub fn check_subject(subject: &str) -> Result<()> {
    let is_named = |(kind, name): (&str, &str)| {
        ["robot", "pipeline", "user", "group"].contains(&kind) && !name.is_empty()
    };
    let is_plain = subject.len() <= MAX_SUBJECT_BYTES
        && !subject.contains(|next: char| next.is_control() || next.is_whitespace());
    if is_plain
        && ([ROOT, EVERYONE].contains(&subject) || subject.split_once(':').is_some_and(is_named))
    {
        return Ok(());
    }
    let shown: String = subject.chars().take(MAX_SUBJECT_BYTES).collect();
    Err(Error::Invalid(format!(
        "{shown:?} is no subject; write robot:NAME, pipeline:PROJECT/NAME or {EVERYONE}, with no spaces"
    )))
}

/// Replaces the subject's roles on the resource.
pub fn set(
    txn: &mut Transaction,
    resource: &Resource,
    subject: &str,
    roles: BTreeSet<String>,
) -> Result<()> {
    resource.check_exists(txn)?;
    check_subject(subject)?;
    let fits = |role: &&Role| role.binds_to.contains(&resource.kind());
    if let Some(wrong) = roles.iter().find(|name| Role::named(name).filter(fits).is_none()) {
        let known = ROLES.iter().filter(fits).map(|role| role.name).join(", ");
        return Err(Error::Invalid(format!(
            "{wrong:?} is no role on {resource}; those are {known}"
        )));
    }
    let mut grants = on(txn, resource)?;
    grants.insert(subject.into(), roles);
    grants.retain(|_, roles| !roles.is_empty());
    if grants.is_empty() {
        txn.delete(resource.row())
    } else {
        txn.put(resource.row(), &grants)
    }
    Ok(())
}

/// Adds a role to those that the subject has on the resource.
pub fn add(txn: &mut Transaction, resource: &Resource, subject: &str, role: &str) -> Result<()> {
    let mut roles = on(txn, resource)?.remove(subject).unwrap_or_default();
    roles.insert(role.into());
    set(txn, resource, subject, roles)
}

pub fn delete_all(txn: &mut Transaction) -> Result<()> {
    txn.delete(Resource::Cluster.row());
    txn.keys("about/")?
        .into_iter()
        .filter(|key| key.ends_with("/grants"))
        .for_each(|key| txn.delete(format!("about/{key}")));
    Ok(())
}
