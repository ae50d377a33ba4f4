//! `lazy` inputs: named pipes that stream a file each time that the code opens one.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use bytes::Bytes;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tokio::{io::AsyncWriteExt, net::unix::pipe, task::JoinSet};
use tusk_proto::v1::order;

use crate::{
    link::{Files, Link},
    read_monitor::ReadCounts,
    reader_counter::ReaderCounter,
};

const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(25)];

pub const SPLIT_FILE_REASON: &str =
    "a `lazy` file was opened twice at once, or without blocking, which a pipe cannot serve";

struct LazyFile {
    layout_path: String,
    disk_path: PathBuf,
    /// Identifies the pipe that is now at `disk_path` to the `ReaderCounter`.
    watch_descriptor: i32,
    was_opened: bool,
}

#[derive(Default)]
pub struct Pipes {
    datum: Bytes,
    files: Vec<LazyFile>,
    readers: ReaderCounter,
    /// Set if a pipe could not be watched, as when the inotify limits are reached.
    is_unwatched: bool,
    /// Code mostly reads in order, so the search starts after the last that was opened.
    next: usize,
    pause: Duration,
    /// One that fails keeps its pipe open, so that the code never takes a part for the whole.
    streams: JoinSet<Option<(String, pipe::Sender)>>,
}

async fn stream(
    mut files: Files,
    path: String,
    mut pipe: pipe::Sender,
) -> Option<(String, pipe::Sender)> {
    loop {
        match files.next().await {
            Ok(None) => return None,
            Err(why) => return Some((format!("cannot stream /{path}: {why}"), pipe)),
            Ok(Some(order::Body::File(piece))) => pipe.write_all(&piece.data).await.ok()?,
            Ok(Some(_)) => {}
        }
    }
}

impl Pipes {
    /// Creates a pipe for each of `paths`, which are pairs of a layout path and a disk path.
    pub fn lay_out(&mut self, datum: Bytes, paths: Vec<(String, PathBuf)>) -> io::Result<()> {
        self.clear();
        self.datum = datum;
        for (layout_path, disk_path) in paths {
            let previous_directory = self.files.last().and_then(|file| file.disk_path.parent());
            if let Some(directory) = disk_path.parent()
                && Some(directory) != previous_directory
            {
                fs::create_dir_all(directory)?;
                self.is_unwatched |= self.readers.watch_directory(directory).is_err();
            }
            let watch_descriptor = self.create_pipe(&disk_path)?;
            self.files.push(LazyFile {
                layout_path,
                disk_path,
                watch_descriptor,
                was_opened: false,
            });
        }
        Ok(())
    }

    /// Forgets the pipes, and ends their streams.
    pub fn clear(&mut self) {
        let mut readers = std::mem::take(&mut self.readers);
        readers.reset();
        *self = Self { readers, ..Self::default() };
    }

    /// Puts a new pipe at `path`, and returns its watch descriptor.
    fn create_pipe(&mut self, path: &Path) -> io::Result<i32> {
        // Made beside it and renamed, so that the path is never missing.
        let temporary_path = path.with_file_name(".tusk-pipe");
        mknodat(CWD, &temporary_path, FileType::Fifo, Mode::from_raw_mode(0o644), 0)?;
        let watch_descriptor = self.readers.watch_pipe(&temporary_path);
        self.is_unwatched |= watch_descriptor.is_err();
        fs::rename(temporary_path, path)?;
        Ok(watch_descriptor.unwrap_or_default())
    }

    /// Returns whether a reader may get, or may have got, only a part of its file.
    pub fn may_split_file(&mut self) -> bool {
        !self.files.is_empty() && (self.is_unwatched || self.readers.has_unserved_reader())
    }

    /// Adds the files whose layout paths start with `prefix` to `counts`.
    pub fn count_reads(&self, prefix: &str, counts: &mut ReadCounts) {
        for file in self.files.iter().filter(|file| file.layout_path.starts_with(prefix)) {
            counts.add_file(file.was_opened);
        }
    }

    /// Returns when it is time to look for readers, or with the reason why a stream has failed.
    pub async fn due(&mut self) -> Result<(), String> {
        tokio::select! {
         () = tokio::time::sleep(self.pause), if !self.files.is_empty() => {
          if self.may_split_file() {
           return Err(SPLIT_FILE_REASON.into());
          }
          Ok(())
         }
         Some(Ok(ended)) = self.streams.join_next() => {
          self.pause = Duration::ZERO;
          ended.map_or(Ok(()), |(why, pipe)| {
           self.streams.spawn(async move { std::future::pending::<()>().await; Some((String::new(), pipe)) });
           Err(why)
          })
         }
         else => std::future::pending().await,
        }
    }

    /// Nothing tells of a reader that waits in `open`, but the writing end opens only if there is one.
    pub fn serve(&mut self, link: &Link) -> io::Result<()> {
        let (started, count) = (Instant::now(), self.files.len());
        let opened = (self.next..self.next + count).find_map(|at| {
            Some((
                at % count,
                pipe::OpenOptions::new().open_sender(&self.files[at % count].disk_path).ok()?,
            ))
        });
        let Some((at, pipe)) = opened else {
            self.pause = (self.pause * 2).clamp(PAUSES[0], PAUSES[1]).max(started.elapsed() * 4);
            return Ok(());
        };
        self.readers.mark_served(self.files[at].watch_descriptor);
        self.files[at].watch_descriptor = self.create_pipe(&self.files[at].disk_path.clone())?;
        self.files[at].was_opened = true;
        let path = &self.files[at].layout_path;
        self.streams.spawn(stream(
            link.files(self.datum.clone(), vec![path.clone()]),
            path.clone(),
            pipe,
        ));
        (self.next, self.pause) = (at + 1, PAUSES[0]);
        Ok(())
    }
}
