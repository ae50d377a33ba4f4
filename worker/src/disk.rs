//! The files that the worker has laid out, and their repair after the user's code has run.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Metadata, OpenOptions, Permissions},
    io::{self, ErrorKind, Seek, Write},
    mem::take,
    ops::Bound,
    os::unix::fs::{DirEntryExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use tusk_os::remove_tree;
use tusk_proto::{
    CODE_FOLDER, DATA_FOLDER,
    v1::{Piece, piece::Action},
};

use crate::{
    read_monitor::{ReadCounts, backdate_file, is_read},
    sandbox::Sandbox,
};

pub const OUTPUT_FOLDER: &str = "pfs/out";
const DOTENV: &str = "pfs/.env";
const MAX_SPARE_BYTES: u64 = 64 << 10;
/// How far timestamps are set back, so that a change shows even within one tick of the file system's clock.
pub const BACKDATING: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    size: u64,
    identity: (u64, u32),
    times: [i64; 4],
}

impl Stamp {
    pub fn of(found: &Metadata) -> Self {
        let times = [found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec()];
        Self { size: found.len(), identity: (found.ino(), found.mode()), times }
    }
}

pub struct Disk {
    root: PathBuf,
    data: PathBuf,
    /// The size of `files`.
    bytes: Rc<Cell<u64>>,
    /// Each file that is as the server sent it, with the number of the last check that saw it.
    files: BTreeMap<String, (Stamp, u64)>,
    checks: u64,
    /// Files that the server counts on, but that are not on the disk.
    missing: BTreeSet<String>,
    /// Why the last of them could not be written.
    failure: Option<String>,
    open: Option<(String, File)>,
    /// Directories that a delete may have left empty.
    thinned: BTreeSet<String>,
    /// A deleted file that is still there, and whether it is executable. Renaming it to be the next
    /// file costs a fraction of freeing one inode and finding another.
    spare: Option<(PathBuf, bool)>,
    /// `.env`, which is written in place for the same reason, and its inode.
    dotenv: Option<(File, u64)>,
}

/// Returns the range of exactly the paths that start with `directory`, which must end in `/`.
fn below(directory: &str) -> (Bound<String>, Bound<String>) {
    debug_assert!(directory.ends_with('/'));
    // `0` is the character after `/`.
    let end = format!("{}0", &directory[..directory.len() - 1]);
    (Bound::Included(directory.into()), Bound::Excluded(end))
}

/// Undoes a `chmod` that keeps the worker from listing or changing the directory at `path`.
fn restore_access(path: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.mode() & 0o700 != 0o700 {
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

impl Disk {
    /// Whatever lies there counts as left by code, and goes with the first `tidy`.
    pub fn new(sandbox: &Sandbox, bytes: Rc<Cell<u64>>) -> Self {
        let (root, data) = (sandbox.root.clone(), sandbox.data_beside_code.clone());
        let (files, checks, missing, failure, open, thinned, spare, dotenv) = Default::default();
        bytes.set(0);
        Self { root, data, bytes, files, checks, missing, failure, open, thinned, spare, dotenv }
    }

    /// Where a path of the layout is on the disk.
    pub fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        match path.as_ref().strip_prefix(DATA_FOLDER) {
            Ok(below) => self.data.components().chain(below.components()).collect(),
            Err(_) => self.root.join(path),
        }
    }

    /// A file that cannot be written counts as missing, which fails only the datums that need it.
    pub fn apply(&mut self, piece: Piece) -> io::Result<()> {
        if !piece.path.is_empty() {
            self.close();
            self.delete(&piece.path)?;
            if piece.action() == Action::Delete {
                return Ok(());
            }
            match self.create(&piece.path, piece.executable) {
                Ok(file) => self.open = Some((piece.path, file)),
                Err(error) => self.lose(piece.path, &error),
            }
        }
        if let Some((path, mut file)) = self.open.take() {
            match file.write_all(&piece.data) {
                Ok(()) => self.open = Some((path, file)),
                Err(error) => self.lose(path, &error),
            }
        }
        Ok(())
    }

    fn create(&mut self, path: &str, executable: bool) -> io::Result<File> {
        let path = self.at(path);
        if self
            .spare
            .as_ref()
            .is_some_and(|(spare, same)| *same == executable && fs::rename(spare, &path).is_ok())
        {
            self.spare = None;
            // `close` cuts it to its new length. Truncating to nothing would make ext4 flush it.
            return OpenOptions::new().write(true).open(path);
        }
        self.drop_spare()?;
        let create = || {
            OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(if executable { 0o755 } else { 0o644 })
                .open(&path)
        };
        create().or_else(|error| {
            match error.kind() {
                ErrorKind::NotFound => fs::create_dir_all(path.parent().ok_or(error)?)?,
                // A directory that deletes have emptied.
                ErrorKind::AlreadyExists => remove_tree(&path)?,
                _ => return Err(error),
            }
            create()
        })
    }

    fn drop_spare(&mut self) -> io::Result<()> {
        self.spare.take().map_or(Ok(()), |(spare, _)| fs::remove_file(spare))
    }

    pub fn write_dotenv(&mut self, text: &str) -> io::Result<()> {
        let path = self.at(DOTENV);
        let (file, _) = match &mut self.dotenv {
            Some(kept) => kept,
            none => {
                let file = File::create(path)?;
                let inode = file.metadata()?.ino();
                none.insert((file, inode))
            }
        };
        file.write_all_at(text.as_bytes(), 0)?;
        file.set_len(text.len() as u64)
    }

    /// Makes `settle` return `path`, which the server has not sent.
    pub fn mark_missing(&mut self, path: String) {
        self.missing.insert(path);
    }

    /// Counts the files whose layout paths start with `prefix`. One that the code removed was used.
    pub fn count_reads(&self, prefix: &str) -> ReadCounts {
        let mut counts = ReadCounts::default();
        for (path, _) in self.files.range(below(prefix)) {
            let is_unread = fs::metadata(self.at(path)).is_ok_and(|metadata| !is_read(&metadata));
            counts.add_file(!is_unread);
        }
        counts
    }

    fn lose(&mut self, path: String, error: &io::Error) {
        fs::remove_file(self.at(&path)).ok();
        self.failure = Some(format!("cannot write /{path}: {error}"));
        self.missing.insert(path);
    }

    fn close(&mut self) {
        let Some((path, mut file)) = self.open.take() else { return };
        let cut = file.stream_position().and_then(|len| file.set_len(len));
        let dated = cut.and_then(|()| backdate_file(&file));
        match dated.and_then(|()| file.metadata()) {
            Ok(written) => {
                self.bytes.update(|bytes| bytes + written.len());
                self.files.insert(path, (Stamp::of(&written), self.checks));
            }
            Err(error) => self.lose(path, &error),
        }
    }

    fn delete(&mut self, path: &str) -> io::Result<()> {
        let name = path.trim_end_matches('/');
        let size = if name.len() < path.len() {
            self.missing.extract_if(below(path), |_| true).for_each(drop);
            self.drop_spare()?;
            remove_tree(&self.at(name))?;
            self.files.extract_if(below(path), |_, _| true).map(|(_, (stamp, _))| stamp.size).sum()
        } else if let Some((stamp, _)) = self.files.remove(path) {
            self.drop_spare()?;
            self.spare = Some((self.at(path), stamp.identity.1 & 0o100 != 0));
            if stamp.size > MAX_SPARE_BYTES {
                self.drop_spare()?;
            }
            stamp.size
        } else if self.missing.remove(path) {
            0
        } else {
            return Ok(());
        };
        self.bytes.update(|bytes| bytes - size);
        self.thinned.extend(name.rsplit_once('/').map(|(parent, _)| parent.into()));
        Ok(())
    }

    fn is_needed(&self, directory: &str) -> bool {
        [CODE_FOLDER, DATA_FOLDER, OUTPUT_FOLDER].contains(&directory)
            || self.files.range(below(&format!("{directory}/"))).next().is_some()
    }

    /// Ends a run of pieces, and returns the files that are still to be fetched.
    pub fn settle(&mut self) -> io::Result<Vec<String>> {
        self.close();
        self.drop_spare()?;
        for directory in take(&mut self.thinned).iter().rev() {
            let upward = std::iter::successors(Some(directory.as_str()), |path| {
                Some(path.rsplit_once('/')?.0)
            });
            for unused in upward.take_while(|directory| !self.is_needed(directory)) {
                fs::remove_dir(self.at(unused)).ok();
            }
        }
        Ok(self.missing.iter().cloned().collect())
    }

    pub fn take_failure(&mut self) -> Option<String> {
        self.failure.take()
    }

    /// Removes whatever the code made or altered, and leaves an empty output folder.
    pub fn tidy(&mut self) -> io::Result<()> {
        self.checks += 1;
        let mut seen = Seen::default();
        for folder in [DATA_FOLDER, CODE_FOLDER] {
            let path = self.at(folder);
            match fs::symlink_metadata(&path) {
                Ok(metadata) if metadata.is_dir() => restore_access(&path, &metadata)?,
                _ => {
                    remove_tree(&path)?;
                    fs::create_dir(&path)?;
                }
            }
            self.check(folder, &mut seen)?;
        }
        if seen.files < self.files.len() {
            for (path, (stamp, _)) in
                self.files.extract_if(.., |_, (_, check)| *check != self.checks)
            {
                self.bytes.update(|bytes| bytes - stamp.size);
                self.missing.insert(path);
            }
        }
        self.dotenv.take_if(|_| !seen.dotenv);
        if seen.output { Ok(()) } else { fs::create_dir(self.at(OUTPUT_FOLDER)) }
    }

    fn check(&mut self, directory: &str, seen: &mut Seen) -> io::Result<()> {
        seen.output |= directory == OUTPUT_FOLDER;
        for entry in fs::read_dir(self.at(directory))? {
            let entry = entry?;
            let path = [directory, "/", &entry.file_name().to_string_lossy()].concat();
            if entry.file_type()?.is_dir() {
                if !self.is_needed(&path) {
                    remove_tree(&entry.path())?;
                    continue;
                }
                restore_access(&entry.path(), &entry.metadata()?)?;
                self.check(&path, seen)?;
            } else if let Some((stamp, check)) = self.files.get_mut(&path)
                && *stamp == Stamp::of(&entry.metadata()?)
            {
                (*check, seen.files) = (self.checks, seen.files + 1);
            } else if path == DOTENV
                && self.dotenv.as_ref().is_some_and(|(_, inode)| *inode == entry.ino())
            {
                seen.dotenv = true;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Seen {
    files: usize,
    output: bool,
    dotenv: bool,
}
