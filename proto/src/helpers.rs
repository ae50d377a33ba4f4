//! Constructors and accessors that save callers from nested `Option`s.

use crate::{pfs, pps, v1};

pub const DEFAULT_PROJECT: &str = "default";
pub const USER_REPO: &str = "user";

/// Clients tell an ID from a branch name by this shape: a UUIDv4 without dashes.
pub fn is_commit_id(text: &str) -> bool {
    let hex = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.len() == 32 && text.as_bytes()[12] == b'4' && text.bytes().all(hex)
}

fn project_name(project: &Option<pfs::Project>) -> &str {
    match project {
        Some(project) if !project.name.is_empty() => &project.name,
        _ => DEFAULT_PROJECT,
    }
}

impl pfs::Project {
    pub fn new(name: &str) -> Self {
        Self { name: name.into() }
    }
}

impl pfs::Repo {
    pub fn new(project: &str, name: &str, kind: &str) -> Self {
        Self { name: name.into(), r#type: kind.into(), project: Some(pfs::Project::new(project)) }
    }

    pub fn project_name(&self) -> &str {
        project_name(&self.project)
    }

    pub fn kind(&self) -> &str {
        if self.r#type.is_empty() { USER_REPO } else { &self.r#type }
    }

    pub fn branch(&self, name: &str) -> pfs::Branch {
        pfs::Branch { repo: Some(self.clone()), name: name.into() }
    }

    pub fn commit(&self, id: &str) -> pfs::Commit {
        pfs::Commit { repo: Some(self.clone()), id: id.into(), branch: None }
    }
}

impl pfs::Branch {
    pub fn head(&self) -> pfs::Commit {
        pfs::Commit { repo: self.repo.clone(), id: String::new(), branch: Some(self.clone()) }
    }
}

impl pfs::Commit {
    pub fn file(&self, path: &str) -> pfs::File {
        pfs::File { commit: Some(self.clone()), path: path.into(), datum: String::new() }
    }
}

impl pfs::FileInfo {
    pub fn path(&self) -> &str {
        self.file.as_ref().map_or("", |file| &file.path)
    }
}

impl pps::Pipeline {
    pub fn new(project: &str, name: &str) -> Self {
        Self { project: Some(pfs::Project::new(project)), name: name.into() }
    }

    pub fn project_name(&self) -> &str {
        project_name(&self.project)
    }

    pub fn job(&self, id: &str) -> pps::Job {
        pps::Job { pipeline: Some(self.clone()), id: id.into() }
    }

    pub fn output_repo(&self) -> pfs::Repo {
        pfs::Repo::new(self.project_name(), &self.name, USER_REPO)
    }
}

impl pps::JobState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::JobSuccess | Self::JobFailure | Self::JobKilled | Self::JobUnrunnable)
    }
}

impl v1::Piece {
    pub fn delete(path: String) -> Self {
        Self { path, action: v1::piece::Action::Delete.into(), ..Self::default() }
    }

    /// About how many bytes the piece adds to a message.
    pub fn weight(&self) -> usize {
        self.path.len() + self.data.len() + 16
    }
}

impl pps::Input {
    pub fn arms(&self) -> impl Iterator<Item = &Self> {
        [&self.cross, &self.union, &self.join, &self.group].into_iter().flatten()
    }

    /// Those of its `pfs` and `cron` inputs, at any depth.
    pub fn leaves(&self) -> Vec<&Self> {
        if self.pfs.is_some() || self.cron.is_some() {
            vec![self]
        } else {
            self.arms().flat_map(Self::leaves).collect()
        }
    }
}

impl pps::CreatePipelineRequest {
    /// Its own, or its spout's.
    pub fn exposed_service(&self) -> Option<&pps::Service> {
        self.service.as_ref().or(self.spout.as_ref().and_then(|spout| spout.service.as_ref()))
    }

    /// Whether its command is meant to keep running.
    pub fn is_resident(&self) -> bool {
        self.service.is_some() || self.spout.is_some()
    }

    pub fn egress_url(&self) -> Option<&str> {
        let egress = self.egress.as_ref()?;
        Some(if let Some(pps::egress::Target::ObjectStorage(storage)) = &egress.target {
            &storage.url
        } else {
            &egress.url
        })
    }
}
