//! The file in which a mirror remembers a folder: a header, then its entries in path order.

use std::{
    fs::{File, Permissions},
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tusk_format::Hash;

use crate::{Error, Result, atomic_file::AtomicFile, stamp::Stamp};

const MAGIC: &[u8; 8] = b"TUSKLED1";
/// The magic, the directory's hash and the file's length.
const HEADER_BYTES: usize = 48;
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub size: u64,
    pub hash: Hash,
    pub executable: bool,
    pub stamp: Option<Stamp>,
}

pub struct Ledger {
    path: PathBuf,
    file: Option<Arc<File>>,
    /// The hash of the directory that the entries make.
    pub directory: Hash,
}

/// Lets several readers share one open file, which stays the same even if another process replaces it.
struct Cursor(Arc<File>, u64);

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&len| self.1 += len as u64)
    }
}

/// Returns the part of a ledger's file name that identifies its directory.
pub fn hash_path(canonical_directory: &Path) -> String {
    Hash::of_chunk(canonical_directory.as_os_str().as_bytes()).to_string()
}

impl Ledger {
    /// The ledger that `ledgers` holds for a folder. One that is missing or cut short is empty.
    pub fn open(ledgers: &Path, folder: &Path, direction: &str) -> Result<Self> {
        let folder = folder.canonicalize().map_err(Error::reading(folder))?;
        Ok(Self::open_file(ledgers.join(format!("{}.{direction}", hash_path(&folder)))))
    }

    pub fn open_file(path: PathBuf) -> Self {
        let open = || {
            let (file, mut header) = (File::open(&path).ok()?, [0; HEADER_BYTES]);
            file.read_exact_at(&mut header, 0).ok()?;
            let (directory, len) = header.strip_prefix(MAGIC)?.split_first_chunk()?;
            (len == file.metadata().ok()?.len().to_le_bytes())
                .then(|| (Arc::new(file), Hash(*directory)))
        };
        let (file, directory) = open().unzip();
        Self { path, file, directory: directory.unwrap_or_default() }
    }

    pub fn exists(&self) -> bool {
        self.file.is_some()
    }

    pub fn entries(&self) -> impl Iterator<Item = Result<Entry>> + use<> {
        let mut reader = self
            .file
            .clone()
            .map(|file| BufReader::with_capacity(BUFFER_BYTES, Cursor(file, HEADER_BYTES as u64)));
        let (path, mut bytes) = (self.path.clone(), Vec::new());
        let mut read = move |reader: &mut BufReader<Cursor>| {
            if reader.fill_buf()?.is_empty() {
                return Ok(None);
            }
            let mut len = [0; 2];
            reader.read_exact(&mut len)?;
            bytes.resize(u16::from_le_bytes(len).into(), 0);
            reader.read_exact(&mut bytes)?;
            tusk_format::decode(&bytes)
                .map(Some)
                .map_err(|_| io::Error::other("it is damaged; delete it"))
        };
        std::iter::from_fn(move || {
            read(reader.as_mut()?).map_err(Error::reading(&path)).transpose()
        })
    }

    /// Starts the ledger that will replace this one.
    pub fn rewrite(&self) -> Result<NewLedger> {
        let start = || {
            let file = AtomicFile::create(&self.path, false)?;
            // A ledger has the names and hashes of files that may be private.
            file.as_file().set_permissions(Permissions::from_mode(0o600)).ok();
            let mut file = BufWriter::with_capacity(BUFFER_BYTES, file);
            file.write_all(&[0; HEADER_BYTES])?;
            Ok(NewLedger {
                path: self.path.clone(),
                file,
                old_directory: self.directory,
                differs: false,
            })
        };
        start().map_err(Error::writing(&self.path))
    }
}

pub struct NewLedger {
    path: PathBuf,
    file: BufWriter<AtomicFile>,
    old_directory: Hash,
    /// Whether a stamp differs from the old ledger's.
    pub differs: bool,
}

impl NewLedger {
    pub fn push(&mut self, entry: &Entry) -> Result<()> {
        let bytes = tusk_format::encode(entry);
        let written = self
            .file
            .write_all(&(bytes.len() as u16).to_le_bytes())
            .and_then(|()| self.file.write_all(&bytes));
        written.map_err(Error::writing(&self.path))
    }

    pub fn save(self, directory: Hash) -> Result<()> {
        if !self.differs && directory == self.old_directory {
            return Ok(());
        }
        let save = || {
            let file = self.file.into_inner()?;
            let len = file.as_file().metadata()?.len();
            file.as_file()
                .write_all_at(&[MAGIC, &directory.0[..], &len.to_le_bytes()].concat(), 0)?;
            file.as_file().sync_data()?;
            file.commit()
        };
        save().map_err(Error::writing(&self.path))
    }
}
