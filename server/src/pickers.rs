//! The structured names that newer calls use.

use tusk_pfs::{BranchKey, Commit, CommitRef, RepoKey, journal::View};
use tusk_proto::{
    pfs::{self, branch_picker, commit_picker::Picker, project_picker, repo_picker},
    pps,
};

use crate::{
    failure::{Failure, Outcome},
    keys,
};

fn missing(what: &str) -> Failure {
    Failure::invalid(format!("must pick a {what}"))
}

pub fn project(picker: Option<&pfs::ProjectPicker>) -> Outcome<String> {
    keys::project_name(
        &picker
            .and_then(|picker| picker.picker.as_ref())
            .map(|project_picker::Picker::Name(name)| pfs::Project::new(name)),
    )
}

pub fn repo(picker: Option<&pfs::RepoPicker>) -> Outcome<RepoKey> {
    let repo_picker::Picker::Name(picked) =
        picker.and_then(|picker| picker.picker.as_ref()).ok_or_else(|| missing("repo"))?;
    keys::repo_key(&Some(pfs::Repo::new(
        &project(picked.project.as_ref())?,
        &picked.name,
        &picked.r#type,
    )))
}

pub fn branch(picker: Option<&pfs::BranchPicker>) -> Outcome<BranchKey> {
    let branch_picker::Picker::Name(picked) =
        picker.and_then(|picker| picker.picker.as_ref()).ok_or_else(|| missing("branch"))?;
    keys::branch_key(Some(&keys::repo(&repo(picked.repo.as_ref())?).branch(&picked.name)))
}

pub fn pipeline(picker: &pps::PipelinePicker) -> Outcome<RepoKey> {
    let pps::pipeline_picker::Picker::Name(picked) =
        picker.picker.as_ref().ok_or_else(|| missing("pipeline"))?;
    keys::pipeline_key(&Some(pps::Pipeline::new(&project(picked.project.as_ref())?, &picked.name)))
}

/// `check` hears of the repo before anything in it is read.
pub fn commit(
    view: &View,
    picker: Option<&pfs::CommitPicker>,
    check: &dyn Fn(&RepoKey) -> tusk_pfs::Result<()>,
) -> Outcome<Commit> {
    let on =
        |key: BranchKey, suffix: String| CommitRef { repo: key.repo, name: key.name + &suffix };
    let reference =
        match picker.and_then(|picker| picker.picker.as_ref()).ok_or_else(|| missing("commit"))? {
            Picker::BranchHead(head) => on(branch(Some(head))?, String::new()),
            Picker::BranchRoot(root) => {
                on(branch(root.branch.as_ref())?, format!(".{}", u64::from(root.offset) + 1))
            }
            Picker::Id(picked) => {
                let key = repo(picked.repo.as_ref())?.commit(keys::commit_id(&picked.id)?);
                return Ok(check(&key.repo).and_then(|()| view.commit(&key))?);
            }
            Picker::Ancestor(ancestor) => {
                let start = commit(view, ancestor.start.as_deref(), check)?.key;
                CommitRef { name: format!("{}^{}", start.id, ancestor.offset), repo: start.repo }
            }
        };
    Ok(check(&reference.repo).and_then(|()| view.resolve(&reference))?)
}
