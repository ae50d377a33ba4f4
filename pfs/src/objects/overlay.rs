//! A copy-on-write view of a store, for dry runs.
//!
//! The manifest and the journal are copied to memory, so records that a running server adds later
//! do not collide with the view's own. Packs are immutable, and are read from the store on demand.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, memory::InMemory, path::Path,
};
use url::Url;

use super::{CONCURRENT_REQUESTS, Objects, numbered};
use crate::{Error, Result, blobs::packs::PACKS, journal::JOURNAL, marker::MARKER};

const MAX_COPY_ATTEMPTS: usize = 5;

impl Objects {
    /// Opens the store at `location` so that all writes and deletes go to memory. A local store
    /// that does not exist appears empty, and is not created.
    pub fn open_overlay(location: &str) -> Result<Self> {
        if is_missing_directory(location) {
            return Self::new(Arc::new(InMemory::new()));
        }
        let base = Self::open(location)?;
        for _ in 0..MAX_COPY_ATTEMPTS {
            let memory = Arc::new(InMemory::new());
            if base.copy_mutable_objects(&Self::new(memory.clone())?)? {
                return Self::new(Arc::new(Overlay { base: base.store.clone(), memory }));
            }
        }
        Err(Error::Storage(
            "the store's journal changes too quickly to be copied; try again".into(),
        ))
    }

    /// Returns false if a checkpoint has deleted a journal record during the copy.
    fn copy_mutable_objects(&self, destination: &Self) -> Result<bool> {
        if let Some(manifest) = self.get(MARKER)? {
            destination.put(MARKER, vec![manifest])?;
        }
        let names = self.list(JOURNAL, 0)?.into_keys().map(|number| numbered(JOURNAL, number));
        let names: Vec<_> = names.collect();
        let requests = stream::iter(&names).map(|name| self.fetch(name, None));
        let records: Vec<_> = self.wait(requests.buffered(CONCURRENT_REQUESTS).try_collect())?;

        for (name, record) in names.iter().zip(records) {
            let Some(record) = record else { return Ok(false) };
            destination.put(name, vec![record])?;
        }
        Ok(true)
    }
}

fn is_missing_directory(location: &str) -> bool {
    if !location.contains("://") {
        return !std::path::Path::new(location).exists();
    }
    let Ok(url) = Url::parse(location) else { return false };
    url.scheme() == "file" && url.to_file_path().is_ok_and(|path| !path.exists())
}

#[derive(Debug)]
struct Overlay {
    base: Arc<dyn ObjectStore>,
    memory: Arc<InMemory>,
}

impl fmt::Display for Overlay {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Overlay({})", self.base)
    }
}

fn is_pack_path(path: &Path) -> bool {
    path.prefix_matches(&PACKS.into())
}

#[async_trait]
impl ObjectStore for Overlay {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        self.memory.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        self.memory.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        match self.memory.get_opts(path, options.clone()).await {
            Err(object_store::Error::NotFound { .. }) if is_pack_path(path) => {
                self.base.get_opts(path, options).await
            }
            result => result,
        }
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        self.memory.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        let own_objects = self.memory.list(prefix);
        if prefix.is_some_and(is_pack_path) {
            own_objects.chain(self.base.list(prefix)).boxed()
        } else {
            own_objects
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        let mut listing = self.memory.list_with_delimiter(prefix).await?;
        if prefix.is_some_and(is_pack_path) {
            listing.objects.extend(self.base.list_with_delimiter(prefix).await?.objects);
        }
        Ok(listing)
    }

    async fn copy_opts(
        &self,
        from: &Path,
        to: &Path,
        options: CopyOptions,
    ) -> object_store::Result<()> {
        self.memory.copy_opts(from, to, options).await
    }
}
