//! What a bucket's name stands for, and the calls on buckets.

use std::time::SystemTime;

use s3s::{dto::*, s3_error};
use tusk_auth::Permission::{self, *};
use tusk_pfs::{
    BranchKey, Changes, CommitId, CommitRef, DEFAULT_PROJECT, Error, RepoKey, Snapshot, Write,
    blobs::Writer,
    check_name, path,
    tree::{self, File, Item, Tree},
};
use tusk_pps::{JobBucket, Outlet};

use super::{Answer, Fault, refusal, times};
use crate::calls::Call;

#[derive(Clone)]
pub struct Visit {
    pub call: Call,
    /// For a pipeline's code, its token and its outlet.
    pub job: Option<(String, String)>,
    /// A copy's `If-Match` and `If-None-Match`, which `s3s` leaves out.
    pub copy_conditions: [Option<ETagCondition>; 2],
}

pub enum Place {
    Commit(CommitRef),
    Outlet(Outlet),
}

/// Looks at the file that a write would replace.
pub type Condition<'a> = Option<&'a dyn Fn(Option<File>) -> Answer<()>>;

/// `[COMMIT.][BRANCH.]REPO[.PROJECT]`
fn parse(name: &str) -> Answer<(BranchKey, Option<&str>)> {
    let mut parts: Vec<_> = name.split('.').collect();
    let id = (parts.len() > 1 && CommitId::parse(parts[0]).is_some()).then(|| parts.remove(0));
    let is_valid = parts.iter().all(|part| check_name(part).is_ok());
    let (branch, repo, project) = match parts[..] {
        [repo] if is_valid => ("master", repo, DEFAULT_PROJECT),
        [branch, repo] if is_valid => (branch, repo, DEFAULT_PROJECT),
        [branch, repo, project] if is_valid => (branch, repo, project),
        _ => {
            return Err(s3_error!(
                InvalidBucketName,
                "a bucket is [COMMIT.][BRANCH.]REPO[.PROJECT]"
            )
            .into());
        }
    };
    Ok((RepoKey::user(project, repo).branch(branch), id))
}

/// Refuses a key that would come back as another.
pub fn path_of(key: &str) -> Answer<String> {
    match path::checked_file(key) {
        Ok(path) if path[1..] == *key => Ok(path),
        Ok(_) => {
            Err(refusal("InvalidFilePath", "a key cannot start with a slash, or have two in a row"))
        }
        Err(why) => Err(refusal("InvalidFilePath", why)),
    }
}

impl Visit {
    pub fn place(&self, bucket: &str, permission: Permission) -> Answer<Place> {
        let (reference, branch) = match self
            .job
            .as_ref()
            .and_then(|(token, outlet)| self.call.job_bucket(token, outlet, bucket))
        {
            Some(JobBucket::Output(outlet)) => return Ok(Place::Outlet(outlet)),
            Some(JobBucket::Input(commit)) => (CommitRef::from(&commit), None),
            None => parse(bucket).map(|(branch, id)| {
                (
                    CommitRef {
                        repo: branch.repo.clone(),
                        name: id.unwrap_or(&branch.name).into(),
                    },
                    Some(branch),
                )
            })?,
        };
        self.call.require(&reference.repo, permission)?;
        branch.map(|branch| self.call.pfs.read(|view| view.branch(&branch))).transpose()?;
        Ok(Place::Commit(reference))
    }

    pub fn snapshot(&self, place: &Place) -> Answer<Snapshot> {
        Ok(match place {
            Place::Commit(reference) => self.call.pfs.finished_snapshot(reference)?,
            Place::Outlet(outlet) => outlet.snapshot(&self.call.pfs)?,
        })
    }

    /// A version is a commit of the bucket's repo.
    pub fn read(&self, bucket: &str, version: Option<&str>) -> Answer<Snapshot> {
        match (self.place(bucket, RepoRead)?, version.filter(|version| *version != "null")) {
            (Place::Commit(CommitRef { repo, .. }), Some(version)) => {
                let missing = || s3_error!(NoSuchVersion, "{repo} has no commit {version}");
                match self
                    .call
                    .pfs
                    .snapshot(&(&repo.commit(CommitId::parse(version).ok_or_else(missing)?)).into())
                {
                    Err(Error::CommitNotFound(_)) => Err(missing().into()),
                    found => Ok(found?),
                }
            }
            (place, _) => self.snapshot(&place),
        }
    }

    /// Sets or deletes files in one step, and returns the commit's ID. A condition is about the first.
    pub fn write(
        &self,
        place: &Place,
        writer: &Writer,
        files: &[(String, Option<File>)],
        condition: Condition,
    ) -> Answer<Option<String>> {
        let Self { call, .. } = self;
        let stage = || {
            let mut changes = Changes::new(&call.pfs, writer);
            for (path, file) in files {
                match file {
                    Some(file) => changes.copy(path, Item::File(*file), false)?,
                    None => changes.delete(path)?,
                }
            }
            changes.finish()
        };
        let check = |tree: Tree| {
            condition.map_or(Ok(()), |condition| condition(tree::file(writer, tree, &files[0].0)?))
        };
        let target = match place {
            Place::Outlet(outlet) => {
                return outlet.write(&call.pfs, writer, &stage()?, check).map(|()| None);
            }
            Place::Commit(target) => target,
        };
        loop {
            let mut write = Write {
                author: call.caller.name(),
                is_optional: true,
                ..Write::new(target.clone(), stage()?)
            };
            if condition.is_some() {
                // It lands only if the directory is still as the condition saw it.
                let (snapshot, directory) =
                    (self.snapshot(place)?, files[0].0.rsplit_once('/').unwrap_or_default().0);
                check(snapshot.tree)?;
                write.mirror = Some((
                    directory.into(),
                    tree::directory(writer, snapshot.tree, directory)?.hash,
                ));
            }
            match call
                .pfs
                .write(writer, &[write], |txn, _| call.caller.require(txn, &target.repo, RepoWrite))
            {
                Err(Error::Conflict(_))
                    if condition.is_some() && self.snapshot(place)?.commit.error.is_empty() => {}
                written => {
                    let commit = written?.0.remove(0);
                    times::record_write(&call.pfs, &commit.key);
                    return Ok(Some(commit.key.id.to_string()));
                }
            }
        }
    }
}

pub fn list(Visit { call, .. }: &Visit, _: ListBucketsInput) -> Answer<ListBucketsOutput> {
    let mut buckets = Vec::new();
    for repo in call
        .pfs
        .read(|view| view.repos())?
        .iter()
        .filter(|repo| repo.key.is_user() && call.reads(&repo.key))
    {
        buckets.extend(call.pfs.read(|view| view.branches(&repo.key))?.iter().map(|branch| {
            Bucket {
                name: Some(format!("{}.{}.{}", branch.key.name, repo.key.name, repo.key.project)),
                creation_date: Some(SystemTime::from(branch.created).into()),
                ..Default::default()
            }
        }));
    }
    Ok(ListBucketsOutput { buckets: Some(buckets), ..Default::default() })
}

fn branch_of(name: &str) -> Answer<BranchKey> {
    match parse(name)? {
        (branch, None) => Ok(branch),
        _ => Err(s3_error!(InvalidBucketName, "only a branch can be created or deleted").into()),
    }
}

pub fn create(visit: &Visit, input: CreateBucketInput) -> Answer<CreateBucketOutput> {
    // Clients make sure of a bucket before they write to it.
    if visit.place(&input.bucket, RepoRead).is_ok() {
        return Err(s3_error!(BucketAlreadyOwnedByYou).into());
    }
    let (Visit { call, .. }, branch) = (visit, branch_of(&input.bucket)?);
    call.pfs.transact(|txn| {
        call.caller.require_or_create(txn, &branch.repo, RepoCreateBranch)?;
        txn.actor = call.caller.name();
        if txn.find_repo(&branch.repo)?.is_none() {
            txn.create_repo(&branch.repo, "")?;
        }
        call.caller.own_new_repos(txn).and_then(|()| txn.ensure_branch(&branch))
    })?;
    Ok(Default::default())
}

/// The repo goes with its last branch only if it has no history.
pub fn delete(visit: &Visit, input: DeleteBucketInput) -> Answer<DeleteBucketOutput> {
    let (Visit { call, .. }, branch) = (visit, branch_of(&input.bucket)?);
    let Snapshot { commit, tree, .. } = visit.read(&input.bucket, None)?;
    call.pfs.transact::<_, Fault>(|txn| {
        call.caller.require(txn, &branch.repo, RepoDeleteBranch)?;
        if !tree.is_empty() || txn.head(&branch)? != commit {
            return Err(s3_error!(BucketNotEmpty).into());
        }
        txn.delete_branch(&branch, false)?;
        let is_only = txn.next_commit(&branch.repo, None)?.as_ref() == Some(&commit)
            && txn.next_commit(&branch.repo, Some(commit.started))?.is_none();
        if is_only
            && txn.branches(&branch.repo)?.is_empty()
            && call.caller.can(txn, &branch.repo, RepoDelete)?
        {
            txn.delete_repos(std::slice::from_ref(&branch.repo), false)?;
        }
        Ok(Default::default())
    })
}

pub fn location(visit: &Visit, input: GetBucketLocationInput) -> Answer<GetBucketLocationOutput> {
    visit.place(&input.bucket, RepoRead)?;
    Ok(GetBucketLocationOutput {
        location_constraint: Some(BucketLocationConstraint::from_static("PACHYDERM")),
    })
}

pub fn versioning(
    visit: &Visit,
    input: GetBucketVersioningInput,
) -> Answer<GetBucketVersioningOutput> {
    visit.place(&input.bucket, RepoRead)?;
    Ok(GetBucketVersioningOutput {
        status: Some(BucketVersioningStatus::from_static(BucketVersioningStatus::ENABLED)),
        ..Default::default()
    })
}
