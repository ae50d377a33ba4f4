//! Writes a local file so that its path has either the complete new content or its previous state,
//! also after an error or a termination signal.
//!
//! A new file has mode 0666, or 0777 if it is executable, less the umask. A file that replaces
//! another keeps that file's read and write permissions.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use crate::signal_cleanup::{
    defer_termination, register_temporary_file, unregister_temporary_file,
};

pub const TEMPORARY_PREFIX: &str = ".tusk-";
#[cfg(target_os = "linux")]
const WRITEBACK_BYTES: u64 = 8 << 20;

/// A temporary file that [`Self::commit`] renames to its final path. Dropping it removes it.
pub struct AtomicFile {
    file: File,
    path: PathBuf,
    /// `None` once the file is committed.
    temporary_path: Option<PathBuf>,
    written_bytes: u64,
}

impl AtomicFile {
    /// Also creates the missing parent directories of `path`.
    pub fn create(path: &Path, executable: bool) -> io::Result<Self> {
        let name = format!("{TEMPORARY_PREFIX}{}", uuid::Uuid::new_v4().simple());
        let temporary_path = path.with_file_name(name);

        let _guard = defer_termination();
        let file = create_replacement(&temporary_path, path, executable)?;
        register_temporary_file(&temporary_path);
        Ok(Self { file, path: path.into(), temporary_path: Some(temporary_path), written_bytes: 0 })
    }

    pub fn as_file(&self) -> &File {
        &self.file
    }

    pub fn commit(mut self) -> io::Result<()> {
        let temporary_path = self.temporary_path.as_ref().expect("only commit clears the path");
        let _guard = defer_termination();
        fs::rename(temporary_path, &self.path)?;
        unregister_temporary_file(temporary_path);
        self.temporary_path = None;
        Ok(())
    }

    /// Starts writeback of each completed range, so that the disk works while more data arrives.
    /// Pages that are still dirty stay in the page cache.
    #[cfg(target_os = "linux")]
    fn start_writeback(&self, last_write_bytes: u64) {
        if self.written_bytes % WRITEBACK_BYTES < last_write_bytes {
            let offset = (self.written_bytes / WRITEBACK_BYTES - 1) * WRITEBACK_BYTES;
            let length = WRITEBACK_BYTES.try_into().ok();
            rustix::fs::fadvise(&self.file, offset, length, rustix::fs::Advice::DontNeed).ok();
        }
    }
}

impl Write for AtomicFile {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let byte_count = self.file.write(data)?;
        self.written_bytes += byte_count as u64;
        #[cfg(target_os = "linux")]
        self.start_writeback(byte_count as u64);
        Ok(byte_count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        if let Some(temporary_path) = &self.temporary_path {
            fs::remove_file(temporary_path).ok();
            unregister_temporary_file(temporary_path);
        }
    }
}

/// Writes a file whose content is in memory. A new file is written in place while signals are
/// deferred, which saves a rename for each of many small files.
pub fn write_file(path: &Path, executable: bool, content: &[u8]) -> io::Result<()> {
    let guard = defer_termination();
    match create_new_file(path, get_default_mode(executable)) {
        Ok(mut file) => file.write_all(content).inspect_err(|_| {
            fs::remove_file(path).ok();
        }),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            drop(guard);
            let mut file = AtomicFile::create(path, executable)?;
            file.write_all(content)?;
            file.commit()
        }
        Err(error) => Err(error),
    }
}

/// Creates `temporary_path` with the mode that the file at `final_path` is to have.
pub fn create_replacement(
    temporary_path: &Path,
    final_path: &Path,
    executable: bool,
) -> io::Result<File> {
    let Some(replaced) = fs::symlink_metadata(final_path).ok().filter(fs::Metadata::is_file) else {
        return create_new_file(temporary_path, get_default_mode(executable));
    };

    let mut mode = replaced.mode() & 0o666;
    if executable {
        mode |= (mode & 0o444) >> 2;
    }
    let file = create_new_file(temporary_path, mode)?;
    // This undoes the umask. It fails on file systems that store no modes.
    file.set_permissions(Permissions::from_mode(mode)).ok();
    Ok(file)
}

fn get_default_mode(executable: bool) -> u32 {
    if executable { 0o777 } else { 0o666 }
}

fn create_new_file(path: &Path, mode: u32) -> io::Result<File> {
    let create = || File::options().write(true).create_new(true).mode(mode).open(path);
    match create() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            fs::create_dir_all(path.parent().ok_or(error)?)?;
            create()
        }
        result => result,
    }
}
