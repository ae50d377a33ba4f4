//! Reads local files so that the content is one version of the file, or the read fails.

use std::{
    fs::{File, Metadata},
    io::{self, Seek},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use tusk_proto::{BATCH_BYTES, v1::Piece};

use crate::{Error, Result, pieces, stamp::Stamp};

/// An open file whose modification can be detected with [`Self::check_unchanged`].
pub struct StableFile {
    file: File,
    path: PathBuf,
    initial_metadata: Metadata,
}

impl StableFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::from_file(open_file(path)?, path)
    }

    fn from_file(mut file: File, path: &Path) -> Result<Self> {
        let initial_metadata = file.metadata().map_err(Error::reading(path))?;
        if initial_metadata.is_file() {
            Stamp::of(&initial_metadata).wait_until_reliable();
            // A long `write` call sets the timestamps only as it starts. `SEEK_DATA` takes the
            // inode's lock on local file systems, and so returns only after such a call has ended.
            if rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(0)).is_ok() {
                file.rewind().map_err(Error::reading(path))?;
            }
        }
        Ok(Self { file, path: path.into(), initial_metadata })
    }

    pub fn as_file(&self) -> &File {
        &self.file
    }

    /// Fails if the file was modified since it was opened. A pipe or device always passes.
    pub fn check_unchanged(&self) -> Result<()> {
        let initial = &self.initial_metadata;
        let current = self.file.metadata().map_err(Error::reading(&self.path))?;
        // Replacing a file by a rename changes its ctime, but not the content that is being read.
        let has_only_link_count_changed = current.nlink() != initial.nlink()
            && current.len() == initial.len()
            && current.modified().ok() == initial.modified().ok();
        if !initial.is_file()
            || Stamp::of(&current) == Stamp::of(initial)
            || has_only_link_count_changed
        {
            return Ok(());
        }
        Err(Error::Changed { path: self.path.clone() })
    }
}

fn open_file(path: &Path) -> Result<File> {
    File::open(path).map_err(Error::reading_listed(path))
}

/// Passes the content of the file at `path` to `emit`, as pieces of which `first` is the model for
/// the first. `metadata` is the result of an earlier `stat` of `path`.
pub fn read_pieces(
    first: Piece,
    path: &Path,
    metadata: &Metadata,
    mut emit: impl FnMut(Piece) -> Result<()>,
) -> Result<()> {
    let file = open_file(path)?;
    if let Some(content) = read_small_file(&file, metadata).map_err(Error::reading(path))? {
        return emit(Piece { data: content.into(), ..first });
    }

    let file = StableFile::from_file(file, path)?;
    for piece in pieces(first, file.as_file(), file.initial_metadata.len()) {
        let piece = piece.map_err(Error::reading(path))?;
        file.check_unchanged()?;
        emit(piece)?;
    }
    Ok(())
}

/// Reads a file that fits in one piece with one `pread` and one `fstat`, and without waiting.
/// Returns `None` if the file is larger, or does not match `metadata` after the read.
fn read_small_file(file: &File, metadata: &Metadata) -> io::Result<Option<Vec<u8>>> {
    if !metadata.is_file() || metadata.len() >= BATCH_BYTES as u64 {
        return Ok(None);
    }
    let read_content = || {
        // The additional byte reveals a file that is longer than `metadata` says.
        let mut content = vec![0; metadata.len() as usize + 1];
        let byte_count = file.read_at(&mut content, 0)?;
        content.truncate(byte_count);
        io::Result::Ok(content)
    };

    let stamp = Stamp::of(metadata);
    let is_racy = stamp.is_racy();
    let content = read_content()?;
    let is_unchanged = content.len() as u64 == metadata.len()
        && (!is_racy || read_content()? == content)
        && Stamp::of(&file.metadata()?) == stamp;
    Ok(is_unchanged.then_some(content))
}
