//! Writes streams of pieces as local files.

use std::{
    io::{self, Write},
    mem::take,
    path::{Component, Path, PathBuf},
    sync::mpsc::{Receiver, SyncSender, sync_channel},
};

use bytes::Bytes;
use tusk_proto::{
    pfs::Commit,
    v1::{FetchRequest, Piece, Pieces},
};

use crate::{
    Client, Error, Progress, Result,
    atomic_file::{AtomicFile, write_file},
};

const WRITERS: usize = 3;
/// Each run holds on to a message of about 1 MiB.
const QUEUED_RUNS: usize = 8;

/// Writes files below one folder. A file that is not written to its end leaves no trace, and the
/// file that it was to replace stays as it was.
pub struct FolderWriter {
    root: PathBuf,
    /// The last directory that was found to be inside the root.
    checked: PathBuf,
    open: Option<OpenFile>,
}

/// A file is created only when its second piece or its end arrives, so that a small file needs no
/// temporary name.
struct OpenFile {
    path: PathBuf,
    executable: bool,
    first_piece: Bytes,
    file: Option<AtomicFile>,
}

impl OpenFile {
    fn write(&mut self, data: Bytes) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None if self.first_piece.is_empty() => {
                self.first_piece = data;
                return Ok(());
            }
            None => {
                let file = self.file.insert(AtomicFile::create(&self.path, self.executable)?);
                file.write_all(&take(&mut self.first_piece))?;
                file
            }
        };
        file.write_all(&data)
    }
}

/// Refuses a directory below `root` that a link would lead elsewhere.
pub(crate) fn check_no_link(root: &Path, directory: &Path) -> Result<()> {
    let mut parts = directory
        .ancestors()
        .filter(|part| !part.as_os_str().is_empty())
        .map(|part| root.join(part));
    match parts.find(|part| part.is_symlink()) {
        Some(link) => Err(Error::Invalid(format!(
            "{} is a link, and a download does not follow one out of its folder; remove it",
            link.display()
        ))),
        None => Ok(()),
    }
}

impl FolderWriter {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), checked: PathBuf::new(), open: None }
    }

    /// Starts a file. `relative` cannot lead out of the folder.
    pub fn start(&mut self, relative: &Path, executable: bool) -> Result<()> {
        self.finish()?;
        if !relative.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::Invalid(format!("the server sent the unsafe path {relative:?}")));
        }
        if let Some(directory) = relative.parent().filter(|directory| *directory != self.checked) {
            check_no_link(&self.root, directory)?;
            directory.clone_into(&mut self.checked);
        }
        let path = self.root.join(relative);
        self.open = Some(OpenFile { path, executable, first_piece: Bytes::new(), file: None });
        Ok(())
    }

    pub fn write(&mut self, data: Bytes) -> Result<()> {
        let open = self
            .open
            .as_mut()
            .ok_or_else(|| Error::Invalid("the server sent data with no path".into()))?;
        open.write(data).map_err(Error::writing(&open.path))
    }

    /// Completes the file that is being written, if there is one, and returns its path.
    pub fn finish(&mut self) -> Result<Option<PathBuf>> {
        let Some(OpenFile { path, executable, first_piece, file }) = self.open.take() else {
            return Ok(None);
        };
        match file {
            Some(file) => file.commit(),
            None => write_file(&path, executable, &first_piece),
        }
        .map_err(Error::writing(&path))?;
        Ok(Some(path))
    }
}

/// Receives the path of each file directly after the file is complete, on a writer thread.
type WriteObserver<'a> = &'a (dyn Fn(PathBuf) + Sync);

impl Client {
    /// Writes the files at or below `paths` into `folder`, each under its path without `prefix`.
    pub fn download(
        &self,
        commit: &Commit,
        paths: Vec<String>,
        prefix: &str,
        folder: &Path,
        progress: Progress,
    ) -> Result<()> {
        self.download_with_observer(commit, paths, prefix, folder, progress, &drop)
    }

    pub(crate) fn download_with_observer(
        &self,
        commit: &Commit,
        paths: Vec<String>,
        prefix: &str,
        folder: &Path,
        progress: Progress,
        observer: WriteObserver,
    ) -> Result<()> {
        let request = FetchRequest { commit: Some(commit.clone()), paths };
        let messages = self.stream(self.tusk().fetch(request))?;
        std::thread::scope(|scope| {
            let (lanes, threads): (Vec<_>, Vec<_>) = (0..WRITERS)
                .map(|_| {
                    let (lane, runs) = sync_channel(QUEUED_RUNS);
                    (lane, scope.spawn(move || write_all(runs, prefix, folder, observer)))
                })
                .unzip();
            let dealt = deal(messages, lanes, progress);
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a writer does not panic"))
                .and(dealt)
        })
    }
}

/// Pieces of one directory's files. `None` says that the stream has ended whole.
type Run = Option<Vec<Piece>>;

/// Gives each directory to the next writer in turn, since a file system creates one file at a time
/// in each. It stops early if a writer does.
fn deal(
    messages: impl Iterator<Item = Result<Pieces>>,
    lanes: Vec<SyncSender<Run>>,
    progress: Progress,
) -> Result<()> {
    let (mut lane, mut directory) = (0, String::new());
    for message in messages {
        let mut lane_of = |piece: &Piece| {
            progress(u64::from(!piece.path.is_empty()), piece.data.len() as u64);
            if let Some((parent, _)) =
                piece.path.rsplit_once('/').filter(|(parent, _)| *parent != directory)
            {
                (lane, directory) = ((lane + 1) % lanes.len(), parent.into());
            }
            lane
        };
        let mut runs = vec![Vec::new(); lanes.len()];
        message?.pieces.into_iter().for_each(|piece| runs[lane_of(&piece)].push(piece));
        if lanes
            .iter()
            .zip(runs)
            .any(|(lane, run)| !run.is_empty() && lane.send(Some(run)).is_err())
        {
            return Ok(());
        }
    }
    lanes.iter().for_each(|lane| _ = lane.send(None));
    Ok(())
}

fn write_all(
    runs: Receiver<Run>,
    prefix: &str,
    folder: &Path,
    observer: WriteObserver,
) -> Result<()> {
    let mut writer = FolderWriter::new(folder);
    for run in runs {
        let Some(pieces) = run else {
            writer.finish()?.into_iter().for_each(observer);
            break;
        };
        for Piece { path, data, executable, .. } in pieces {
            if !path.is_empty() {
                writer.finish()?.into_iter().for_each(observer);
                writer.start(path.strip_prefix(prefix).unwrap_or(&path).as_ref(), executable)?;
            }
            writer.write(data)?;
        }
    }
    Ok(())
}
