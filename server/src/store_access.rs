//! Decides how a starting server opens a store that another server may be using.

use tusk_pfs::{journal::has_foreign_writer, objects::Objects};

use crate::{Folder, StartError};

#[derive(Clone, Copy, PartialEq)]
pub enum StoreAccess {
    /// Fences any other server.
    TakeOver,
    /// Fails if the store was not closed cleanly, unless its last server had this state directory.
    UnlessInUse,
    /// Reads the store, and keeps all writes in memory.
    DryRun,
}

pub fn open_store(
    folder: &Folder,
    location: &str,
    access: StoreAccess,
) -> Result<Objects, StartError> {
    if access == StoreAccess::DryRun {
        return Ok(Objects::open_overlay(location)?);
    }
    let objects = Objects::open(location)?;
    if access == StoreAccess::UnlessInUse
        && has_foreign_writer(&objects, &folder.path, folder.is_last_store(location))?
    {
        return Err(StartError::StoreInUse(location.into()));
    }
    Ok(objects)
}
