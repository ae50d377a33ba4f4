//! Files that arrive in numbered parts, and belong to no commit until they are whole.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tusk_format::Content;

use crate::{CommitId, Error, Result, Root, Time, Transaction, blobs::Hold, journal::View};

const ROWS: &str = "upload/";
const LIFETIME: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Serialize, Deserialize)]
pub struct Upload {
    pub id: CommitId,
    pub owner: String,
    pub bucket: String,
    pub key: String,
    pub created: Time,
}

impl Upload {
    fn part_rows(&self) -> String {
        format!("part/{}/", self.id)
    }
}

impl View<'_> {
    pub fn upload(&self, id: &str) -> Result<Upload> {
        self.get(&format!("{ROWS}{id}"))?.ok_or_else(|| Error::NotFound(format!("upload {id:?}")))
    }

    pub fn uploads(&self) -> Result<Vec<Upload>> {
        self.values(ROWS)
    }

    /// In order of their numbers. The hold keeps them from here on.
    pub fn parts(&self, upload: &Upload, hold: &Hold) -> Result<Vec<(u16, Content)>> {
        let parts = self.all::<Content>(&upload.part_rows())?;
        parts.iter().for_each(|(_, content)| hold.keep(Root::Content(*content)));
        Ok(parts
            .into_iter()
            .map(|(number, content)| (number.parse().unwrap_or_default(), content))
            .collect())
    }
}

impl Transaction<'_, '_> {
    pub fn start_upload(&mut self, owner: String, bucket: String, key: String) -> CommitId {
        let upload = Upload { id: self.id, owner, bucket, key, created: self.now() };
        self.put(format!("{ROWS}{}", upload.id), &upload);
        upload.id
    }

    pub fn put_part(&mut self, upload: &Upload, number: u16, content: Content) -> Result<()> {
        self.upload(&upload.id.to_string())?;
        self.put(format!("{}{number:05}", upload.part_rows()), &content);
        Ok(())
    }

    pub fn delete_upload(&mut self, upload: &Upload) -> Result<()> {
        self.delete(format!("{ROWS}{}", upload.id));
        self.delete_below(&upload.part_rows())
    }

    pub(crate) fn delete_expired_uploads(&mut self) -> Result<()> {
        let oldest = Time::from(SystemTime::now() - LIFETIME);
        self.uploads()?
            .iter()
            .filter(|upload| upload.created < oldest)
            .try_for_each(|upload| self.delete_upload(upload))
    }
}
