use serde::{Deserialize, Serialize};

use crate::{
    Error, Metadata, RepoKey, Result, Retention, Time, Transaction, check_name, check_text,
    journal::View,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Repo {
    pub key: RepoKey,
    pub created: Time,
    pub description: String,
    /// Set if the repo belongs to a pipeline: the branch that only the pipeline commits to.
    pub managed_branch: Option<String>,
    /// Whether that pipeline is a spout, which commits as users do.
    #[serde(default)]
    pub is_fed: bool,
    pub retention: Retention,
    #[serde(default)]
    pub metadata: Metadata,
    /// Whether the `merged/` rows index all of its commits.
    #[serde(default)]
    pub has_merge_index: bool,
}

fn row(key: &RepoKey) -> String {
    format!("repo/{}", key.row())
}

/// The key of another library's row about a repo. The row goes when the repo does.
pub fn attached_row(repo: &RepoKey, name: &str) -> String {
    format!("about/{}/{name}", repo.row())
}

impl View<'_> {
    pub fn find_repo(&self, key: &RepoKey) -> Result<Option<Repo>> {
        self.get(&row(key))
    }

    pub fn repo(&self, key: &RepoKey) -> Result<Repo> {
        self.find_repo(key)?.ok_or_else(|| {
            self.project(&key.project).err().unwrap_or_else(|| Error::RepoNotFound(key.clone()))
        })
    }

    /// In order of project, then name.
    pub fn repos(&self) -> Result<Vec<Repo>> {
        self.values("repo/")
    }

    /// The size of the newest finished commit on `master`.
    pub fn repo_size(&self, key: &RepoKey) -> Result<u64> {
        let head = self.find_branch(&key.branch("master"))?.and_then(|branch| branch.head);
        Ok(self.last_good_tree(key, head)?.weight)
    }
}

impl Transaction<'_, '_> {
    pub fn create_repo(&mut self, key: &RepoKey, description: &str) -> Result<Repo> {
        self.project(&key.project)?;
        check_name(&key.name)?;
        if key.name == crate::FILE_SETS {
            return Err(Error::Invalid("the name __filesets__ is reserved".into()));
        }
        if self.find_repo(key)?.is_some() {
            return Err(Error::RepoExists(key.clone()));
        }
        let repo = Repo {
            key: key.clone(),
            created: self.now(),
            description: check_text(description)?.into(),
            managed_branch: None,
            is_fed: false,
            metadata: Metadata::new(),
            retention: Retention::default(),
            has_merge_index: true,
        };
        self.put_repo(&repo);
        self.created_repos.push(key.clone());
        Ok(repo)
    }

    /// Creates the repo, or replaces its description.
    pub fn update_repo(&mut self, key: &RepoKey, description: &str) -> Result<()> {
        match self.find_repo(key)? {
            Some(repo) => {
                self.put_repo(&Repo { description: check_text(description)?.into(), ..repo })
            }
            None => _ = self.create_repo(key, description)?,
        }
        Ok(())
    }

    pub fn put_repo(&mut self, repo: &Repo) {
        self.put(row(&repo.key), repo);
    }

    /// Deletes repos, which may depend on each other. Returns those that existed.
    pub fn delete_repos(&mut self, keys: &[RepoKey], force: bool) -> Result<Vec<RepoKey>> {
        let mut deleted = Vec::new();
        for key in keys {
            let Some(repo) = self.find_repo(key)? else { continue };
            if repo.managed_branch.is_some() {
                return Err(Error::Refused(format!(
                    "cannot delete a repo associated with a pipeline; delete the pipeline {} instead",
                    key.name
                )));
            }
            for branch in self.branches(key)? {
                self.set_trigger(&branch.key, None)?;
            }
            for branch in self.branches(key)? {
                let only_read_here =
                    branch.subvenance.iter().all(|reader| keys.contains(&reader.repo));
                self.delete_branch(&branch.key, force || only_read_here)?;
            }
            self.delete_commits(key)?;
            self.delete_below(&attached_row(key, ""))?;
            self.delete(row(key));
            deleted.push(key.clone());
        }
        Ok(deleted)
    }
}
