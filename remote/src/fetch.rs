use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt, path::Path};
use tokio::{sync::mpsc, task::JoinHandle};
use tusk_pfs::{Error, Result};

use crate::{CONCURRENT_REQUESTS, Place, Policy, RUNTIME, failed, http, shown};

/// Objects up to this size are downloaded ahead of their turn. A larger one is requested only in
/// its turn, since a response that is left unread would time out.
const MAX_PREFETCH_BYTES: u64 = 1 << 20;

/// An object of a recursive import, with its download if that has started.
struct ListedObject {
    key: Path,
    prefetch: Option<JoinHandle<Result<Bytes>>>,
}

pub enum Fetched<'a> {
    /// Starts a file. This is its path below the URL, which is empty for the URL's own object.
    File(&'a str),
    Data(Bytes),
}

impl Policy {
    /// Reads one object or, with `recursive`, all that are below the URL in an object store.
    pub fn fetch(
        self: &Arc<Self>,
        url: &str,
        recursive: bool,
        mut take: impl FnMut(Fetched) -> Result<()>,
    ) -> Result<()> {
        let url = self.admit(url)?;
        if url.scheme().starts_with("http") {
            let failed = |error: reqwest::Error| failed(&url, &error.without_url());
            let mut response = RUNTIME
                .block_on(async {
                    http::client(self).get(url.clone()).send().await?.error_for_status()
                })
                .map_err(failed)?;
            take(Fetched::File(""))?;
            while let Some(data) = RUNTIME.block_on(response.chunk()).map_err(failed)? {
                take(Fetched::Data(data))?;
            }
            return Ok(());
        }

        let place = Arc::new(Place::open(self, url)?);
        let mut is_directory = false;
        if recursive {
            let (sender, mut receiver) = mpsc::channel(CONCURRENT_REQUESTS);
            let listing = RUNTIME.spawn(place.clone().list_objects(sender));
            while let Some(object) = RUNTIME.block_on(receiver.recv()) {
                is_directory = true;
                place.read_object(object, &mut take)?;
            }
            RUNTIME.block_on(listing).expect("a listing does not panic")?;
        }
        if is_directory {
            return Ok(());
        }
        place.check(&place.prefix)?;
        place.read_object(ListedObject { key: place.prefix.clone(), prefetch: None }, &mut take)
    }
}

impl Place {
    fn convert_error(&self, error: object_store::Error) -> Error {
        match error {
            object_store::Error::NotFound { .. } => Error::NotFound(shown(&self.url)),
            error => failed(&self.url, &error),
        }
    }

    /// Sends each object below the prefix to `sender`, until the receiver is dropped.
    async fn list_objects(self: Arc<Self>, sender: mpsc::Sender<ListedObject>) -> Result<()> {
        let mut listing = self.store.list(Some(&self.prefix));
        while let Some(ObjectMeta { location: key, size, .. }) =
            listing.try_next().await.map_err(|error| self.convert_error(error))?
        {
            self.check(&key)?;
            let Ok(permit) = sender.reserve().await else { break };
            let mut prefetch = None;
            if size <= MAX_PREFETCH_BYTES {
                prefetch = Some(RUNTIME.spawn(self.clone().download_object(key.clone())));
            }
            permit.send(ListedObject { key, prefetch });
        }
        Ok(())
    }

    async fn download_object(self: Arc<Self>, key: Path) -> Result<Bytes> {
        let response = self.store.get(&key).await.map_err(|error| self.convert_error(error))?;
        // The size in the listing is only the host's claim, and this download is held in memory.
        let mut body = response.into_stream();
        let mut content = Vec::new();
        while let Some(data) = body.try_next().await.map_err(|error| self.convert_error(error))? {
            content.extend_from_slice(&data);
            if content.len() as u64 > MAX_PREFETCH_BYTES {
                return Err(Error::Refused(format!(
                    "{key} has grown since {} was listed; import it again",
                    shown(&self.url)
                )));
            }
        }
        Ok(content.into())
    }

    /// Passes the relative path of `object` to `take`, and then its content.
    fn read_object(
        &self,
        object: ListedObject,
        take: &mut impl FnMut(Fetched) -> Result<()>,
    ) -> Result<()> {
        let relative_path = object.key.as_ref().strip_prefix(self.prefix.as_ref());
        let file = Fetched::File(relative_path.unwrap_or_default().trim_start_matches('/'));
        if let Some(prefetch) = object.prefetch {
            let content = RUNTIME.block_on(prefetch).expect("a download does not panic")?;
            take(file)?;
            return take(Fetched::Data(content));
        }

        let convert_error = |error| self.convert_error(error);
        let response = RUNTIME.block_on(self.store.get(&object.key)).map_err(convert_error)?;
        take(file)?;
        let mut body = response.into_stream();
        while let Some(data) = RUNTIME.block_on(body.try_next()).map_err(convert_error)? {
            take(Fetched::Data(data))?;
        }
        Ok(())
    }
}
