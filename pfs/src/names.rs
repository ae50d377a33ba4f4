//! What things are called. Each key's `Display` is the form that messages use, and its `row` is the
//! form inside journal keys.

use std::{
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub const DEFAULT_PROJECT: &str = "default";
const USER: &str = "user";
const MAX_NAME_BYTES: usize = 255;

pub fn check_name(name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    if name.len() > MAX_NAME_BYTES {
        Err(Error::Invalid(format!("a name can be at most {MAX_NAME_BYTES} characters long")))
    } else if name.is_empty() || !name.bytes().all(allowed) {
        Err(Error::Invalid(format!(
            "name ({name}) invalid: only alphanumeric characters, underscores, and dashes are allowed"
        )))
    } else {
        Ok(())
    }
}

/// For free text that goes into a row, such as a description.
pub fn check_text(text: &str) -> Result<&str> {
    const MAX_BYTES: usize = 64 << 10;
    match text.len() {
        ..=MAX_BYTES => Ok(text),
        _ => Err(Error::Invalid(format!(
            "a description or reason can be at most {} KiB long",
            MAX_BYTES >> 10
        ))),
    }
}

/// Keys and values that users attach to a thing.
pub type Metadata = std::collections::BTreeMap<String, String>;

/// Microseconds since 1970, which is as fine as Python's clients can count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    pub fn row(self) -> String {
        format!("{:016x}", self.0)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64)
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        UNIX_EPOCH + Duration::from_micros(time.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RepoKey {
    pub project: String,
    pub name: String,
    /// `user`, or for a pipeline also `spec`, with its versions, and the view `meta`.
    pub kind: String,
}

impl RepoKey {
    pub fn user(project: &str, name: &str) -> Self {
        Self { project: project.into(), name: name.into(), kind: USER.into() }
    }

    /// The repo of the same name and another type.
    pub fn of_kind(&self, kind: &str) -> Self {
        Self { kind: kind.into(), ..self.clone() }
    }

    pub fn is_user(&self) -> bool {
        self.kind == USER
    }

    pub fn branch(&self, name: &str) -> BranchKey {
        BranchKey { repo: self.clone(), name: name.into() }
    }

    pub fn commit(&self, id: CommitId) -> CommitKey {
        CommitKey { repo: self.clone(), id }
    }

    /// The comma sorts before every character of a name, so repos list in order of name.
    pub fn row(&self) -> String {
        format!("{},{},{}", self.project, self.name, self.kind)
    }
}

impl fmt::Display for RepoKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.project, self.name)?;
        if self.is_user() { Ok(()) } else { write!(f, ".{}", self.kind) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BranchKey {
    pub repo: RepoKey,
    pub name: String,
}

impl fmt::Display for BranchKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.repo, self.name)
    }
}

/// Shared by all commits and jobs of one transaction.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct CommitId(#[serde(with = "uuid::serde::simple")] uuid::Uuid);

impl CommitId {
    /// When it was drawn, to the millisecond.
    pub(crate) fn time(self) -> Time {
        Time((self.0.as_u128() >> 80) as u64 * 1000)
    }

    /// Clients need the shape of a UUIDv4. The time comes first, so that new rows lie together and a
    /// checkpoint rewrites few nodes.
    pub fn generate() -> Self {
        let mut bytes: [u8; 16] = rand::random();
        bytes[..6].copy_from_slice(&(Time::now().0 / 1000).to_be_bytes()[2..]);
        Self(uuid::Builder::from_random_bytes(bytes).into_uuid())
    }

    pub fn parse(text: &str) -> Option<Self> {
        let id = Self(uuid::Uuid::try_parse(text).ok()?);
        (id.0.get_version_num() == 4 && id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for CommitId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.simple().fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CommitKey {
    pub repo: RepoKey,
    pub id: CommitId,
}

impl CommitKey {
    pub(crate) fn row(&self) -> String {
        format!("{}/{}", self.repo.row(), self.id)
    }

    /// The journal key that changes when the commit does.
    pub fn watch_key(&self) -> String {
        format!("commit/{}", self.row())
    }
}

impl fmt::Display for CommitKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.repo, self.id)
    }
}
