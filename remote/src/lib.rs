//! Reads and writes the URLs that users name. The server does that with its own place in the network
//! and its own keys, so a [`Policy`] stands before every request.
//!
//! Every call blocks.

mod credentials;
mod export;
mod fetch;
mod http;
mod policy;

use std::{
    path::PathBuf,
    sync::{Arc, LazyLock},
};

use object_store::{ObjectStore, local::LocalFileSystem, path::Path};
use tokio::runtime::Runtime;
use tusk_pfs::{Error, Result};
use url::Url;

pub use self::{credentials::AllowedBucket, export::Export, fetch::Fetched, policy::Policy};

const CONCURRENT_REQUESTS: usize = 16;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread()
        .thread_name("remote")
        .enable_all()
        .build()
        .expect("a thread can start")
});

/// Without the password and the query, which may be a signature.
fn shown(url: &Url) -> String {
    format!("{}://{}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPath])
}

/// It is not `Error::Storage`, since the store itself is well.
fn failed(url: &Url, error: &dyn std::error::Error) -> Error {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let hint = match url.scheme() {
        "minio" => {
            "; the request was anonymous, because the server's credentials go only to the host in its AWS_ENDPOINT_URL"
        }
        _ => "",
    };
    Error::Refused(format!("cannot use {}: {cause}{hint}", shown(url)))
}

/// A key, or a folder of keys, in an object store or on the server's disk.
struct Place {
    url: Url,
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    policy: Arc<Policy>,
}

impl Place {
    fn open(policy: &Arc<Policy>, url: Url) -> Result<Self> {
        let invalid = |why: &str| Error::Invalid(format!("the URL {} {why}", shown(&url)));
        let mut path = url.path();
        let store: object_store::Result<Arc<dyn ObjectStore>> = match url.scheme() {
            "file" => {
                Ok(Arc::new(LocalFileSystem::new().with_automatic_cleanup(true).with_fsync(true)))
            }
            "minio" => {
                let bucket;
                (bucket, path) = path
                    .get(1..)
                    .map(|rest| rest.split_once('/').unwrap_or((rest, "")))
                    .ok_or_else(|| invalid("names no bucket"))?;
                http::open_anonymous_bucket(policy, url.authority(), bucket)
            }
            _ => tusk_pfs::objects::bucket(&url, &[])
                .map(|store| store.map(Arc::from))
                .transpose()
                .ok_or_else(|| invalid("names no object store"))?,
        };
        let prefix = Path::from_url_path(path).map_err(|_| invalid("has a bad path"))?;
        Ok(Self {
            store: store.map_err(|error| failed(&url, &error))?,
            prefix,
            policy: policy.clone(),
            url,
        })
    }

    /// Each key is checked by itself, since a folder can hold a store, or a link to anywhere.
    fn check(&self, key: &Path) -> Result<()> {
        let checked = match self.url.scheme() {
            "file" => self.policy.check_file(&PathBuf::from("/").join(key.as_ref())),
            _ => self.policy.check_key(&self.url, key.as_ref()),
        };
        checked.map_err(Error::Denied)
    }
}
