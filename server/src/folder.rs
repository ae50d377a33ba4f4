//! The server's own folder, which one process at a time holds.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use tusk_auth::tokens;

const ENDPOINT: &str = "endpoint.json";
const KEY: &str = "secrets.key";
const LOCK: &str = "tusk.lock";
const LAST_STORE: &str = "last-store";

/// How another process that can read the folder reaches the server that holds it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: String,
    pub token: String,
    /// The certificate to trust there, if the server speaks TLS.
    pub certificate: Option<String>,
}

impl Endpoint {
    pub fn of(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(ENDPOINT)).ok()?).ok()
    }

    /// Like [`Self::of`], but ignores the endpoint that a crashed server has left. Writes nothing.
    pub fn find_running_server(folder: &Path) -> Option<Self> {
        let endpoint = Self::of(folder)?;
        match File::open(folder.join(LOCK)).ok()?.try_lock_shared() {
            Err(TryLockError::WouldBlock) => Some(endpoint),
            _ => None,
        }
    }
}

pub struct Folder {
    pub path: PathBuf,
    /// Where the default store, the secrets key and the last store's location are read. It differs
    /// from `path` only in a dry run.
    pub(crate) settings_path: PathBuf,
    _lock: File,
    _temporary_directory: Option<TempDir>,
}

impl Folder {
    /// Returns `None` if another process holds the folder.
    pub fn lock(path: &Path) -> io::Result<Option<Self>> {
        if !path.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            fs::write(path.join(".gitignore"), "*\n")?;
        }
        let lock = File::options().create(true).append(true).open(path.join(LOCK))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let path = path.canonicalize()?;
        let folder =
            Self { settings_path: path.clone(), path, _lock: lock, _temporary_directory: None };
        folder.withdraw();
        Ok(Some(folder))
    }

    /// Returns a temporary directory with the settings of `state_directory`, which need not exist
    /// and is not written to.
    pub fn create_for_dry_run(state_directory: &Path) -> io::Result<Self> {
        let temporary_directory = tempfile::Builder::new().prefix("tusk-dry-run-").tempdir()?;
        let folder = Self::lock(&temporary_directory.path().join("state"))?;
        let mut folder = folder.expect("no other process has a new directory");
        folder.settings_path = std::path::absolute(state_directory)?;
        folder._temporary_directory = Some(temporary_directory);
        Ok(folder)
    }

    /// Makes a file with mode 0600, in one step.
    fn write(&self, name: &str, bytes: &[u8], is_durable: bool) -> io::Result<()> {
        let file = tempfile::NamedTempFile::new_in(&self.path)?;
        fs::write(&file, bytes)?;
        if is_durable {
            file.as_file().sync_all()?;
        }
        file.persist(self.path.join(name))?;
        Ok(())
    }

    /// The secrets key of a server that is given none. The first start draws it.
    pub(crate) fn key(&self) -> io::Result<String> {
        let key_path = self.settings_path.join(KEY);
        if key_path.exists() {
            return Ok(fs::read_to_string(key_path)?.trim().into());
        }
        let key = [tokens::draw(), tokens::draw()].concat();
        self.write(KEY, key.as_bytes(), true)?;
        Ok(key)
    }

    pub(crate) fn own_store(&self) -> PathBuf {
        self.settings_path.join("store")
    }

    /// Unless it was the folder's own.
    pub(crate) fn last_store(&self) -> Option<String> {
        fs::read_to_string(self.settings_path.join(LAST_STORE))
            .ok()
            .filter(|store| !store.is_empty())
    }

    /// Returns the canonical location of `store`, or `None` if it is the folder's own.
    fn resolve_other_store(&self, store: &str) -> Option<String> {
        let real = Path::new(store).canonicalize().unwrap_or(store.into());
        (self.own_store().canonicalize().ok().as_ref() != Some(&real))
            .then(|| real.to_string_lossy().into_owned())
    }

    /// Returns whether a server has used this folder before, and the last one used `store`.
    pub(crate) fn is_last_store(&self, store: &str) -> bool {
        self.path.join("sled").exists() && self.resolve_other_store(store) == self.last_store()
    }

    pub(crate) fn note_store(&self, store: &str) -> io::Result<()> {
        let other = self.resolve_other_store(store);
        if other == self.last_store() {
            return Ok(());
        }
        self.write(LAST_STORE, other.unwrap_or_default().as_bytes(), false)
    }

    pub(crate) fn advertise(&self, endpoint: &Endpoint) -> io::Result<()> {
        self.write(ENDPOINT, &serde_json::to_vec(endpoint)?, false)
    }

    pub(crate) fn withdraw(&self) {
        fs::remove_file(self.path.join(ENDPOINT)).ok();
    }
}
