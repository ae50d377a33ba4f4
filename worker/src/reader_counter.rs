//! Counts how often each named pipe of a `lazy` input is opened.
//!
//! Two readers of one pipe would each get a part of the file. A pipe does not tell its writer how
//! many readers it has, but inotify reports each open and each close.

#[cfg(target_os = "linux")]
pub use linux::ReaderCounter;
#[cfg(not(target_os = "linux"))]
pub use unsupported::ReaderCounter;

#[cfg(target_os = "linux")]
mod linux {
    use std::{collections::HashMap, io, mem::MaybeUninit, os::fd::OwnedFd, path::Path};

    use rustix::{
        fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags},
        io::Errno,
    };

    const EVENTS: WatchFlags = WatchFlags::OPEN.union(WatchFlags::CLOSE_NOWRITE);

    #[derive(Default)]
    struct PipeUse {
        is_served: bool,
        /// Includes the worker's own open.
        open_count: u32,
        reader_close_count: u32,
    }

    impl PipeUse {
        /// A reader of a pipe that was never served did not block, and saw an empty file.
        fn has_unserved_reader(&self) -> bool {
            let expected_open_count = if self.is_served { 2 } else { 0 };
            self.open_count > expected_open_count || self.reader_close_count > 1
        }
    }

    #[derive(Default)]
    pub struct ReaderCounter {
        /// Kept across datums, because closing an instance takes milliseconds.
        inotify: Option<OwnedFd>,
        /// By watch descriptor.
        pipes: HashMap<i32, PipeUse>,
        has_unserved_reader: bool,
    }

    impl ReaderCounter {
        fn add_watch(&mut self, path: &Path) -> io::Result<i32> {
            let instance = match &mut self.inotify {
                Some(instance) => instance,
                none => none.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
            };
            Ok(inotify::add_watch(&*instance, path, EVENTS)?)
        }

        /// Watches a directory of pipes. inotify merges an event with an identical one before it,
        /// and the directory's copy of each event separates them.
        pub fn watch_directory(&mut self, path: &Path) -> io::Result<()> {
            self.add_watch(path).map(drop)
        }

        /// Returns the pipe's watch descriptor.
        pub fn watch_pipe(&mut self, path: &Path) -> io::Result<i32> {
            let descriptor = self.add_watch(path)?;
            self.pipes.insert(descriptor, PipeUse::default());
            Ok(descriptor)
        }

        /// Records that the worker has opened the pipe for writing.
        pub fn mark_served(&mut self, descriptor: i32) {
            self.pipes.entry(descriptor).or_default().is_served = true;
        }

        /// Forgets all pipes.
        pub fn reset(&mut self) {
            self.pipes.clear();
            self.has_unserved_reader();
            self.has_unserved_reader = false;
        }

        /// Returns whether a reader may have received less than its whole file.
        pub fn has_unserved_reader(&mut self) -> bool {
            let Some(instance) = &self.inotify else { return false };
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = Reader::new(instance, &mut buffer);
            loop {
                let event = match events.next() {
                    Ok(event) => event,
                    Err(error) => return self.has_unserved_reader || error != Errno::AGAIN,
                };
                let flags = event.events();
                self.has_unserved_reader |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
                if let Some(pipe) = self.pipes.get_mut(&event.wd()) {
                    pipe.open_count += u32::from(flags.contains(ReadFlags::OPEN));
                    pipe.reader_close_count += u32::from(flags.contains(ReadFlags::CLOSE_NOWRITE));
                    self.has_unserved_reader |= pipe.has_unserved_reader();
                }
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod unsupported {
    use std::{io, path::Path};

    #[derive(Default)]
    pub struct ReaderCounter {}

    impl ReaderCounter {
        pub fn watch_directory(&mut self, _: &Path) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }

        pub fn watch_pipe(&mut self, _: &Path) -> io::Result<i32> {
            Err(io::ErrorKind::Unsupported.into())
        }

        pub fn mark_served(&mut self, _: i32) {}

        pub fn reset(&mut self) {}

        pub fn has_unserved_reader(&mut self) -> bool {
            false
        }
    }
}
