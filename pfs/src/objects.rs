//! Blocking calls on the object store: a folder, S3, GCS or Azure.

mod backup_settings;
pub mod http;
mod overlay;

use std::{
    collections::BTreeMap,
    fs::File,
    io::ErrorKind,
    ops::Range,
    path::PathBuf,
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{
    GetOptions, ObjectStore, ObjectStoreExt, PutMode, aws::AmazonS3Builder,
    azure::MicrosoftAzureBuilder, client::ReqwestConnector, gcp::GoogleCloudStorageBuilder,
    local::LocalFileSystem, path::Path, prefix::PrefixStore,
};
use quick_cache::sync::Cache;
use rustix::{buffer::spare_capacity, io::Errno};
use tokio::{
    runtime::{Handle, Runtime},
    task::JoinHandle,
};
use url::Url;

use self::{
    backup_settings::read_backup_settings,
    http::{InactivityTimeoutConnector, get_retry_config, is_outage},
};
use crate::{Error, Result};

const CONCURRENT_REQUESTS: usize = 32;
/// Limits a request whose failure does no harm, so that an outage does not delay a shutdown.
const BEST_EFFORT_TIMEOUT: Duration = Duration::from_secs(5);
const OPEN_FILES: usize = 128;
/// Packs leave this much of a folder's disk free, so that on a full disk the journal, its index and
/// its checkpoints still work, and with them a collection.
const DISK_RESERVE: u64 = 24 << 20;

pub struct Objects {
    store: Arc<dyn ObjectStore>,
    folder: Option<Folder>,
    /// Our own, so that callers who fill another runtime's blocking pool cannot starve the store.
    runtime: Option<Runtime>,
    pub(crate) reads: AtomicU64,
    pub(crate) writes: AtomicU64,
}

/// Lets reads of a folder store skip the open and the change of thread.
struct Folder {
    root: PathBuf,
    files: Cache<String, Arc<File>>,
}

/// Builds the bucket at `$url` from `$builder` and the parsed `$settings`. The providers' builders
/// have the same methods, but no common trait.
macro_rules! build_bucket {
    ($builder:expr, $settings:expr, $url:expr) => {{
        let mut builder = $builder;
        for (key, value) in $settings {
            builder = builder.with_config(key, value);
        }
        let connector = InactivityTimeoutConnector(ReqwestConnector::default());
        let builder = builder.with_http_connector(connector).with_retry(get_retry_config());
        Some(Box::new(builder.with_url($url.as_str()).build()?))
    }};
}

/// The whole bucket that an `s3`, `gs` or `az` URL is in. `settings` come before the environment's.
pub fn bucket(
    url: &Url,
    settings: &[(String, String)],
) -> object_store::Result<Option<Box<dyn ObjectStore>>> {
    Ok(match url.scheme() {
        "s3" => build_bucket!(AmazonS3Builder::from_env(), parse_keys(settings), url),
        "gs" => build_bucket!(GoogleCloudStorageBuilder::from_env(), parse_keys(settings), url),
        "az" => build_bucket!(MicrosoftAzureBuilder::from_env(), parse_keys(settings), url),
        _ => None,
    })
}

/// Returns those of `settings` whose name is a key of type `K`.
fn parse_keys<K: FromStr>(settings: &[(String, String)]) -> impl Iterator<Item = (K, &String)> {
    settings.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value)))
}

/// As [`bucket`], with the settings for backups.
fn open_backup_bucket(url: &Url) -> Result<Option<Box<dyn ObjectStore>>> {
    Ok(match url.scheme() {
        "s3" => build_bucket!(AmazonS3Builder::new(), read_backup_settings()?, url),
        "gs" => build_bucket!(GoogleCloudStorageBuilder::new(), read_backup_settings()?, url),
        "az" => build_bucket!(MicrosoftAzureBuilder::new(), read_backup_settings()?, url),
        _ => None,
    })
}

impl Objects {
    /// Opens a folder path or a `file`, `s3`, `gs` or `az` URL. Cloud settings and keys come from
    /// each provider's usual environment variables.
    pub fn open(location: &str) -> Result<Self> {
        Self::open_with(location, |url| Ok(bucket(url, &[])?))
    }

    /// The same, but variables with the prefix `TUSK_BACKUP_` replace the store's.
    pub fn open_backup(location: &str) -> Result<Self> {
        Self::open_with(location, open_backup_bucket)
    }

    fn open_with(
        location: &str,
        open_bucket: impl FnOnce(&Url) -> Result<Option<Box<dyn ObjectStore>>>,
    ) -> Result<Self> {
        if !location.contains("://") {
            return Self::in_folder(location.into());
        }
        // The location is not repeated, since it may hold a password.
        let invalid = |why: &str| {
            Error::Invalid(format!(
                "the store's address {why}; give a folder, s3://BUCKET/PREFIX, gs://… or az://…"
            ))
        };
        let url = Url::parse(location).map_err(|_| invalid("is not a URL"))?;
        if url.password().is_some() || url.query().is_some() {
            return Err(invalid("has a password or a query, where keys belong in variables"));
        }
        if url.scheme() == "file" {
            return Self::in_folder(url.to_file_path().map_err(|()| invalid("is no path"))?);
        }
        let bucket = open_bucket(&url)?.ok_or_else(|| invalid("has an unknown scheme"))?;
        let prefix = Path::from_url_path(url.path()).map_err(|_| invalid("has a bad prefix"))?;
        Self::new(Arc::new(PrefixStore::new(bucket, prefix)))
    }

    pub fn new(store: Arc<dyn ObjectStore>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("objects")
            .enable_all()
            .build()?;
        Ok(Self { store, folder: None, runtime: Some(runtime), reads: 0.into(), writes: 0.into() })
    }

    fn in_folder(root: PathBuf) -> Result<Self> {
        std::fs::create_dir_all(&root).map_err(|error| {
            Error::Storage(format!("cannot make the store's folder {}: {error}", root.display()))
        })?;
        let mut objects =
            Self::new(Arc::new(LocalFileSystem::new_with_prefix(&root)?.with_fsync(true)))?;
        objects.folder = Some(Folder { root, files: Cache::new(OPEN_FILES) });
        Ok(objects)
    }

    /// Whether a request costs so little that fetching ahead does not pay.
    pub fn is_local(&self) -> bool {
        self.folder.is_some()
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("only drop takes the runtime")
    }

    fn wait<T>(&self, request: impl Future<Output = T>) -> T {
        // Outside any runtime, a folder store works on the calling thread, which saves two hand-overs.
        if self.is_local() && Handle::try_current().is_err() {
            return futures::executor::block_on(request);
        }
        self.runtime().block_on(request)
    }

    /// Refuses a large object that would fill a folder store's disk.
    pub(crate) fn check_room(&self, size: usize) -> Result<()> {
        let Some(Folder { root, .. }) = &self.folder else { return Ok(()) };
        let disk = rustix::fs::statvfs(root).map_err(std::io::Error::from)?;
        if disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < size as u64 + DISK_RESERVE {
            return Err(Error::Storage(format!(
                "No space left on device that holds {}; free some space and try again",
                root.display()
            )));
        }
        Ok(())
    }

    pub fn put(&self, name: &str, pieces: Vec<Bytes>) -> Result<()> {
        self.writes.fetch_add(1, Relaxed);
        self.wait(self.store.put(&name.into(), pieces.into_iter().collect()))?;
        Ok(())
    }

    /// Returns the result of `request`, or `None` if a bucket takes over `BEST_EFFORT_TIMEOUT`.
    fn wait_with_timeout<T>(&self, request: impl Future<Output = T>) -> Option<T> {
        if self.is_local() {
            return Some(self.wait(request));
        }
        self.wait(async { tokio::time::timeout(BEST_EFFORT_TIMEOUT, request).await.ok() })
    }

    /// As [`Self::get`], but returns `None` on a failure, and does not wait for an outage to end.
    pub(crate) fn get_best_effort(&self, name: &str) -> Option<Bytes> {
        self.wait_with_timeout(self.fetch(name, None))?.ok()?
    }

    /// As [`Self::create`], but ignores the result, and does not wait for an outage to end.
    pub(crate) fn create_best_effort(&self, name: &str, bytes: Bytes) {
        self.writes.fetch_add(1, Relaxed);
        self.wait_with_timeout(self.store.put_opts(
            &name.into(),
            bytes.into(),
            PutMode::Create.into(),
        ));
    }

    /// Writes an object unless it exists. Returns whether it wrote. It also returns `false` if an
    /// attempt whose response was lost wrote the object, and the retry found it.
    pub fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        self.writes.fetch_add(1, Relaxed);
        match self.wait(self.store.put_opts(&name.into(), bytes.into(), PutMode::Create.into())) {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    fn fetch(
        &self,
        name: &str,
        range: Option<Range<u64>>,
    ) -> impl Future<Output = Result<Option<Bytes>>> + use<> {
        let (store, path) = (self.store.clone(), Path::from(name));
        async move {
            let error = match store
                .get_opts(
                    &path,
                    GetOptions { range: range.clone().map(Into::into), ..Default::default() },
                )
                .await
            {
                Ok(object) => return Ok(Some(object.bytes().await?)),
                Err(object_store::Error::NotFound { .. }) => return Ok(None),
                Err(error) if is_outage(&error) => return Err(error.into()),
                Err(error) => error,
            };
            // Each store has its own error for a range that starts beyond the end.
            match range {
                Some(range) if store.head(&path).await?.size <= range.start => {
                    Err(cut_short(path.as_ref()))
                }
                _ => Err(error.into()),
            }
        }
    }

    fn fetch_existing(
        &self,
        name: &str,
        range: Option<Range<u64>>,
    ) -> impl Future<Output = Result<Bytes>> + use<> {
        self.reads.fetch_add(1, Relaxed);
        let (request, name) = (self.fetch(name, range), name.to_owned());
        async move { request.await?.ok_or_else(|| missing(&name)) }
    }

    pub fn get(&self, name: &str) -> Result<Option<Bytes>> {
        self.wait(self.fetch(name, None))
    }

    /// `None` if it is missing, or the disk cannot read it.
    pub(crate) fn get_if_readable(&self, name: &str) -> Result<Option<Bytes>> {
        let Some(folder) = &self.folder else { return self.get(name) };
        match std::fs::read(folder.root.join(name)).map_err(|error| read_error(name, error)) {
            Err(Error::Damaged(_)) => Ok(None),
            read => Ok(Some(read?.into())),
        }
    }

    pub fn get_all(&self, names: &[String]) -> Result<Vec<Bytes>> {
        let requests = stream::iter(names).map(|name| self.fetch_existing(name, None));
        self.wait(requests.buffered(CONCURRENT_REQUESTS).try_collect())
    }

    /// Starts to read parts of objects side by side. A remote part is short if its object ends first.
    pub fn request_ranges(&self, parts: Vec<(String, Range<u64>)>) -> Ranges<'_> {
        if self.folder.is_some() || parts.is_empty() {
            self.reads.fetch_add(parts.len() as u64, Relaxed);
            let read = |folder: &Folder| {
                parts.iter().map(|(name, range)| folder.read(name, range)).collect()
            };
            return Ranges::Read(self.folder.as_ref().map(read).unwrap_or_default());
        }
        let requests: Vec<_> = parts
            .into_iter()
            .map(|(name, range)| self.fetch_existing(&name, Some(range)))
            .collect();
        Ranges::Reading(
            self,
            self.runtime().spawn(stream::iter(requests).buffered(CONCURRENT_REQUESTS).collect()),
        )
    }

    /// The last `len` bytes. Azure has no suffix ranges, so this asks for the size first.
    pub fn get_end(&self, name: &str, len: usize) -> Result<Bytes> {
        self.wait(async {
            let size = match self.store.head(&name.into()).await {
                Err(object_store::Error::NotFound { .. }) => return Err(missing(name)),
                other => other?.size,
            };
            if size == 0 {
                return Ok(Bytes::new());
            }
            self.fetch_existing(name, Some(size.saturating_sub(len as u64)..size)).await
        })
    }

    /// The sizes of a folder's objects by the numbers that name them, from beyond `after`.
    pub fn list(&self, folder: &str, after: u64) -> Result<BTreeMap<u64, u64>> {
        let listing =
            self.store.list_with_offset(Some(&folder.into()), &numbered(folder, after).into());
        let sizes = listing.try_filter_map(|object| async move {
            Ok(object
                .location
                .filename()
                .and_then(parse_number)
                .map(|number| (number, object.size)))
        });
        Ok(self.wait(sizes.try_collect())?)
    }

    /// Whether it is a folder that holds more than a new disk does, and than a try to write `name` leaves.
    pub(crate) fn has_files_but(&self, name: &str) -> bool {
        let entries =
            self.folder.iter().flat_map(|own| std::fs::read_dir(&own.root)).flatten().flatten();
        entries
            .map(|entry| entry.file_name())
            .any(|found| found != "lost+found" && !found.to_string_lossy().starts_with(name))
    }

    /// The files that puts to a folder store have left half written, each with its number and size.
    pub(crate) fn list_partial(&self, folder: &str) -> Vec<(u64, PathBuf, u64)> {
        let entries = self
            .folder
            .iter()
            .flat_map(|own| std::fs::read_dir(own.root.join(folder)))
            .flatten()
            .flatten();
        let partial = |entry: std::fs::DirEntry| {
            let number = parse_number(entry.file_name().to_str()?.split_once('#')?.0)?;
            Some((number, entry.path(), entry.metadata().ok()?.len()))
        };
        entries.filter_map(partial).collect()
    }

    /// Tries every name, even after a failure.
    pub fn delete(&self, names: Vec<String>) -> Result<()> {
        let paths = stream::iter(names.clone()).map(|name| Ok(Path::from(name))).boxed();
        let outcome =
            self.wait(self.store.delete_stream(paths).fold(Ok(()), async |outcome, deleted| {
                match deleted {
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => outcome,
                    Err(error) => Err(error.into()),
                }
            }));
        // An open file would keep its space.
        self.forget(&names);
        outcome
    }

    /// Makes the next read of these objects open them again.
    pub(crate) fn forget(&self, names: &[String]) {
        if let Some(folder) = &self.folder {
            names.iter().for_each(|name| drop(folder.files.remove(name)));
        }
    }

    /// Deletes garbage. A failure only leaves it for the next collection, so it is not returned.
    pub(crate) fn discard(&self, names: Vec<String>) {
        if let Err(error) = self.delete(names) {
            tracing::warn!("cannot delete an unused object: {error}");
        }
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        // A plain drop would panic inside an async task.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Folder {
    fn read(&self, name: &str, range: &Range<u64>) -> Result<Bytes> {
        let read = || {
            let file = self
                .files
                .get_or_insert_with(name, || File::open(self.root.join(name)).map(Arc::new))?;
            let len = (range.end - range.start) as usize;
            let mut bytes = Vec::with_capacity(len);
            while bytes.len() < len {
                let offset = range.start + bytes.len() as u64;
                if rustix::io::pread(&file, spare_capacity(&mut bytes), offset)? == 0 {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(bytes.into())
        };
        read().map_err(|error| read_error(name, error))
    }
}

fn read_error(name: &str, error: std::io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => missing(name),
        ErrorKind::UnexpectedEof => cut_short(name),
        _ if Errno::from_io_error(&error) == Some(Errno::IO) => {
            Error::Damaged(format!("{name}: {error}"))
        }
        _ => error.into(),
    }
}

pub enum Ranges<'a> {
    Read(Vec<Result<Bytes>>),
    Reading(&'a Objects, JoinHandle<Vec<Result<Bytes>>>),
}

impl Ranges<'_> {
    pub fn wait(self) -> Vec<Result<Bytes>> {
        match self {
            Self::Read(parts) => parts,
            Self::Reading(objects, task) => objects.wait(task).expect("a read does not panic"),
        }
    }
}

/// The name of an object that is known by a number. Names sort as their numbers do.
pub fn numbered(folder: &str, number: u64) -> String {
    format!("{folder}/{number:016x}")
}

pub(crate) fn parse_number(name: &str) -> Option<u64> {
    u64::from_str_radix(name, 16).ok().filter(|_| name.len() == 16)
}

/// Runs `work` on each item with a few threads, for work that mostly waits for the store.
pub(crate) fn side_by_side<I: Sync, T: Send>(
    threads: usize,
    items: &[I],
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let own = std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed)));
        own.map(&work).collect::<Result<Vec<T>>>().inspect_err(|_| next.store(items.len(), Relaxed))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..threads.min(items.len())).map(|_| scope.spawn(take_turns)).collect();
        let outcomes =
            threads.into_iter().map(|thread| thread.join().expect("the work does not panic"));
        itertools::Itertools::flatten_ok(outcomes).collect()
    })
}

fn missing(name: &str) -> Error {
    Error::Damaged(format!("{name} is missing from the object store"))
}

fn cut_short(name: &str) -> Error {
    Error::Damaged(format!("{name} is cut short"))
}
