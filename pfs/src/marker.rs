//! `tusk.json`, which says what a bucket or folder holds. It is read before anything is written.

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Time, objects::Objects};

pub(crate) const MARKER: &str = "tusk.json";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Store,
    Backup,
    /// A restore has begun here, and has not ended.
    Restoring,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Marker {
    pub format: u32,
    pub id: String,
    pub created: Time,
    pub role: Role,
    /// The ID of the store whose backup it was made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_from: Option<String>,
}

impl Marker {
    pub fn new(role: Role) -> Self {
        let id = uuid::Uuid::new_v4().simple().to_string();
        Self { format: tusk_format::VERSION, id, created: Time::now(), role, restored_from: None }
    }

    /// As [`Self::write_unless_present`], but not among someone's own files.
    pub fn claim(self, objects: &Objects) -> Result<Self> {
        if Self::read(objects)?.is_none() && objects.has_files_but(MARKER) {
            return Err(Error::Refused(
                "that folder has other files; choose a new or empty one".into(),
            ));
        }
        self.write_unless_present(objects)
    }

    pub fn read(objects: &Objects) -> Result<Option<Self>> {
        let Some(json) = objects.get(MARKER)? else { return Ok(None) };
        let damaged = |error| Error::Damaged(format!("{MARKER}: {error}"));
        let marker: serde_json::Value = serde_json::from_slice(&json).map_err(damaged)?;
        if marker["format"] != tusk_format::VERSION {
            return Err(Error::Refused(format!(
                "the store has format {}, and this Tusk reads format {}; upgrade Tusk",
                marker["format"],
                tusk_format::VERSION
            )));
        }
        serde_json::from_value(marker).map_err(damaged)
    }

    fn json(&self) -> bytes::Bytes {
        serde_json::to_vec(self).expect("the marker has a JSON form").into()
    }

    /// Returns the marker that is there afterwards.
    pub fn write_unless_present(self, objects: &Objects) -> Result<Self> {
        loop {
            if let Some(found) = Self::read(objects)? {
                return Ok(found);
            }
            if objects.create(MARKER, self.json())? {
                return Ok(self);
            }
        }
    }

    pub fn overwrite(&self, objects: &Objects) -> Result<()> {
        objects.put(MARKER, vec![self.json()])
    }

    /// Fails if `objects` ignores the condition of a create-only put, on which fencing relies.
    ///
    /// The probe is a put of the stored marker's own bytes, so it changes nothing in either case.
    /// `new_id` is the ID of a marker that the caller may have just written, which a failure deletes.
    pub fn check_create_only_puts(&self, objects: &Objects, new_id: &str) -> Result<()> {
        // In a directory, the put is a `link`, which the kernel refuses for an existing name.
        if objects.is_local() {
            return Ok(());
        }
        let json = objects.get_all(&[MARKER.into()])?.remove(0);
        if !objects.create(MARKER, json)? {
            return Ok(());
        }
        if self.id == new_id {
            objects.discard(vec![MARKER.into()]);
        }
        Err(Error::Refused(
            "the bucket ignores create-only puts (If-None-Match), so two servers could corrupt a store in it; \
             upgrade the object store, or copy the store's objects to one that supports conditional writes".into(),
        ))
    }

    /// The marker of a store that can be served, which is a new one if there is none.
    pub fn of_store(objects: &Objects) -> Result<Self> {
        let new_marker = Self::new(Role::Store);
        let marker = new_marker.clone().write_unless_present(objects)?;
        match marker.role {
            Role::Store => {
                marker.check_create_only_puts(objects, &new_marker.id)?;
                Ok(marker)
            }
            Role::Backup => Err(Error::Refused(
                "this is a backup and not a store; make a store of it with `tusk restore`".into(),
            )),
            Role::Restoring => Err(Error::Refused(
                "a restore into this store did not end; run `tusk restore` again".into(),
            )),
        }
    }
}
