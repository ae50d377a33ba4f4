use serde::{Deserialize, Serialize};

use crate::{
    DEFAULT_PROJECT, Error, Metadata, Result, Time, Transaction, check_name, check_text,
    journal::View,
};

const ROWS: &str = "project/";
const MAX_NAME_LENGTH: usize = 51;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Project {
    pub name: String,
    pub description: String,
    /// Unset for the default project that a store starts with.
    pub created: Option<Time>,
    pub created_by: String,
    pub metadata: Metadata,
}

impl View<'_> {
    /// The default project needs no row to exist, and a `null` one to be gone.
    pub fn find_project(&self, name: &str) -> Result<Option<Project>> {
        let implied = || {
            (name == DEFAULT_PROJECT).then(|| Project { name: name.into(), ..Project::default() })
        };
        Ok(self.get(&format!("{ROWS}{name}"))?.unwrap_or_else(implied))
    }

    pub fn project(&self, name: &str) -> Result<Project> {
        self.find_project(name)?.ok_or_else(|| Error::ProjectNotFound(name.into()))
    }

    /// Oldest first.
    pub fn projects(&self) -> Result<Vec<Project>> {
        let stored = self
            .values::<Option<Project>>(ROWS)?
            .into_iter()
            .flatten()
            .filter(|project| project.name != DEFAULT_PROJECT);
        let mut projects = Vec::from_iter(stored.chain(self.find_project(DEFAULT_PROJECT)?));
        projects.sort_by_key(|project| project.created);
        Ok(projects)
    }
}

impl Transaction<'_, '_> {
    pub fn create_project(&mut self, name: &str, description: &str) -> Result<()> {
        check_name(name)?;
        if name.len() > MAX_NAME_LENGTH || !name.starts_with(char::is_alphanumeric) {
            return Err(Error::Invalid(format!(
                "a project's name must start with a letter or digit, and have at most {MAX_NAME_LENGTH} characters"
            )));
        }
        if self.find_project(name)?.is_some() {
            return Err(Error::Exists(format!("project {name:?}")));
        }
        let (created, created_by) = (Some(self.now()), self.actor.clone());
        self.put_project(&Project {
            name: name.into(),
            description: check_text(description)?.into(),
            created,
            created_by,
            metadata: Metadata::new(),
        });
        Ok(())
    }

    pub fn put_project(&mut self, project: &Project) {
        self.put(format!("{ROWS}{}", project.name), project);
    }

    pub fn delete_project(&mut self, name: &str) -> Result<()> {
        self.project(name)?;
        if let Some(repo) = self.repos()?.iter().find(|repo| repo.key.project == name) {
            return Err(Error::Refused(format!(
                "cannot delete project {name:?} while it has repos such as {}; delete its pipelines and repos first",
                repo.key
            )));
        }
        match name {
            DEFAULT_PROJECT => self.put(format!("{ROWS}{name}"), &None::<Project>),
            _ => self.delete(format!("{ROWS}{name}")),
        }
        self.delete_below(&format!("about/{name}/"))
    }
}
