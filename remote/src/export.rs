use std::{io::ErrorKind, sync::Arc};

use bytes::Bytes;
use object_store::{ObjectStoreExt, buffered::BufWriter, path::Path};
use tokio::{io::AsyncWriteExt, task::JoinSet};
use tusk_pfs::{Error, Result};

use crate::{CONCURRENT_REQUESTS, Place, Policy, RUNTIME, failed};

/// A larger file goes up in parts.
const PART_BYTES: usize = 8 << 20;

/// Writes files below a URL, several at a time.
pub struct Export {
    place: Place,
    open: Option<BufWriter>,
    requests: JoinSet<std::io::Result<()>>,
}

impl Policy {
    pub fn export(self: &Arc<Self>, url: &str) -> Result<Export> {
        Ok(Export {
            place: Place::open(self, self.admit(url)?)?,
            open: None,
            requests: JoinSet::new(),
        })
    }
}

/// In a real folder, a file may be in the way of the path, or a directory at it.
fn holds_no_file(error: &object_store::Error) -> bool {
    let mut causes =
        std::iter::successors(std::error::Error::source(error), |&cause| cause.source())
            .filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    matches!(error, object_store::Error::NotFound { .. })
        || causes
            .any(|cause| matches!(cause.kind(), ErrorKind::NotADirectory | ErrorKind::IsADirectory))
}

impl Export {
    fn key(&self, path: &str) -> Result<Path> {
        let key = Path::parse(format!("{}{path}", self.place.prefix))
            .map_err(|why| Error::Invalid(why.to_string()))?;
        self.place.check(&key).map(|()| key)
    }

    fn wait_for_all_but(&mut self, running: usize) -> Result<()> {
        while self.requests.len() > running
            && let Some(outcome) = RUNTIME.block_on(self.requests.join_next())
        {
            outcome
                .expect("a request does not panic")
                .map_err(|error| failed(&self.place.url, &error))?;
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        if let Some(mut file) = self.open.take() {
            self.requests.spawn_on(async move { file.shutdown().await }, RUNTIME.handle());
        }
        self.wait_for_all_but(CONCURRENT_REQUESTS)
    }

    /// With a path, which starts with `/`, it begins a file. Without, it continues the last.
    pub fn write(&mut self, path: Option<&str>, data: Bytes) -> Result<()> {
        if let Some(path) = path {
            self.close()?;
            self.open = Some(
                BufWriter::with_capacity(self.place.store.clone(), self.key(path)?, PART_BYTES)
                    .with_max_concurrency(4),
            );
        }
        let file = self.open.as_mut().expect("the first piece has a path");
        RUNTIME.block_on(file.put(data)).map_err(|error| failed(&self.place.url, &error))
    }

    /// A missing file is fine.
    pub fn delete(&mut self, path: &str) -> Result<()> {
        let (store, key) = (self.place.store.clone(), self.key(path)?);
        let request = async move {
            match store.delete(&key).await {
                Err(error) if holds_no_file(&error) => Ok(()),
                deleted => Ok(deleted?),
            }
        };
        self.requests.spawn_on(request, RUNTIME.handle());
        self.wait_for_all_but(CONCURRENT_REQUESTS)
    }

    /// Returns once all that was asked for is done.
    pub fn flush(&mut self) -> Result<()> {
        self.close()?;
        self.wait_for_all_but(0)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if let Some(mut unfinished) = self.open.take() {
            RUNTIME.spawn(async move { unfinished.abort().await });
        }
    }
}
