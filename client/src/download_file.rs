//! Downloads one file to a local path.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use tusk_proto::pfs::{
    self, FileInfo, FileType, GetFileRequest, GlobFileRequest, InspectFileRequest,
};

use crate::{
    Client, Error, Progress, Result,
    atomic_file::{AtomicFile, create_replacement},
    mirror::hash_file,
};

/// Suffix of the file in which a resumable download accumulates.
pub const PARTIAL_SUFFIX: &str = ".tusk-partial";
/// Same limit as Linux's.
const MAX_SYMLINK_DEPTH: usize = 40;

/// Returns the regular file, existing or not, that `path` names after following symlinks. Returns
/// `None` for anything that a rename must not replace: a device, a FIFO or an open file descriptor.
fn resolve_regular_file(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINK_DEPTH {
        let metadata = match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Some(path)),
            result => result?,
        };
        let parent = path.parent().unwrap_or(&path).canonicalize()?;
        if parent.starts_with("/proc") || parent == Path::new("/dev/fd") {
            return Ok(None);
        }
        if !metadata.is_symlink() {
            return Ok(metadata.is_file().then_some(path));
        }
        path = parent.join(path.read_link()?);
    }
    Err(rustix::io::Errno::LOOP.into())
}

impl Client {
    /// Passes the content of `file` from `offset` on to `write`, which is called at least once if
    /// the file exists. The file's path may be a glob that matches one file.
    pub fn read_file<E: From<Error>>(
        &self,
        file: pfs::File,
        offset: i64,
        progress: Progress,
        mut write: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let request = GetFileRequest { file: Some(file), offset, ..Default::default() };
        progress(1, 0);
        for data in self.stream(self.pfs().get_file(request))? {
            let data = data?;
            write(&data)?;
            progress(0, data.len() as u64);
        }
        write(&[])
    }

    /// Writes the content of `file` from `offset` on to `path`, atomically if that is a regular file.
    pub fn download_file(
        &self,
        file: pfs::File,
        offset: i64,
        path: &Path,
        progress: Progress,
    ) -> Result<()> {
        let info = self.resolve_file(file)?;
        let file = info.file.unwrap_or_default();

        let Some(target) = resolve_regular_file(path).map_err(Error::writing(path))? else {
            let mut sink = File::options().append(true).open(path).map_err(Error::writing(path))?;
            return self.read_file(file, offset, progress, |data| {
                sink.write_all(data).map_err(Error::writing(path))
            });
        };
        let mut sink =
            AtomicFile::create(&target, info.executable).map_err(Error::writing(path))?;
        self.read_file(file, offset, progress, |data| {
            sink.write_all(data).map_err(Error::writing(path))
        })?;
        sink.commit().map_err(Error::writing(path))
    }

    /// Downloads `file` into a partial file that survives interruptions, and renames that to `path`
    /// once its hash is verified. An existing file at `path` is taken as the start of the content.
    pub fn resume_download(&self, file: pfs::File, path: &Path, progress: Progress) -> Result<()> {
        let Some(target) = resolve_regular_file(path).map_err(Error::writing(path))? else {
            return self.download_file(file, 0, path, progress);
        };
        let info = self.resolve_file(file)?;
        let mut partial_path = target.clone();
        partial_path.as_mut_os_string().push(PARTIAL_SUFFIX);

        let is_resumed = partial_path.exists();
        let mut partial_file = if is_resumed {
            File::options().append(true).open(&partial_path)
        } else {
            create_partial_file(&partial_path, &target, info.executable)
        }
        .map_err(Error::writing(&partial_path))?;
        let offset = partial_file.metadata().map_err(Error::reading(&partial_path))?.len() as i64;
        if offset < info.size_bytes {
            self.read_file(info.file.unwrap_or_default(), offset, progress, |data| {
                partial_file.write_all(data).map_err(Error::writing(&partial_path))
            })?;
        }

        if hash_file(&partial_path, info.size_bytes as u64)?.0[..] == info.hash[..] {
            return fs::rename(&partial_path, &target).map_err(Error::writing(path));
        }
        fs::remove_file(&partial_path).map_err(Error::writing(&partial_path))?;
        Err(Error::Invalid(if is_resumed {
            format!(
                "{} began with other bytes than this file has, and was removed; download again",
                partial_path.display()
            )
        } else {
            format!(
                "{} begins with other bytes than this file has; omit --retry to replace it",
                path.display()
            )
        }))
    }

    /// Returns the one file that a path or glob names, in a commit that is given by its ID.
    fn resolve_file(&self, file: pfs::File) -> Result<FileInfo> {
        let request = InspectFileRequest { file: Some(file.clone()) };
        let exact_match = self.find(self.pfs().inspect_file(request))?;
        if let Some(info) = exact_match.filter(|info| info.file_type() == FileType::File) {
            return Ok(info);
        }

        // GetFile reports a directory, a missing file or an ambiguous glob as its first result.
        let request = GetFileRequest { file: Some(file.clone()), ..Default::default() };
        self.stream(self.pfs().get_file(request))?.next().transpose()?;

        let request =
            GlobFileRequest { commit: file.commit, pattern: file.path.clone(), path_range: None };
        let first_match = self.stream(self.pfs().glob_file(request))?.next().transpose()?;
        first_match.ok_or_else(|| Error::Invalid(format!("file {} not found", file.path)))
    }
}

/// Creates `partial_path` as a copy of `target`, or empty if `target` does not exist.
fn create_partial_file(partial_path: &Path, target: &Path, executable: bool) -> io::Result<File> {
    let mut partial_file = create_replacement(partial_path, target, executable)?;
    if target.exists() {
        io::copy(&mut File::open(target)?, &mut partial_file)?;
    }
    Ok(partial_file)
}
