//! One server's view of a shared object store, which fails in every way that a real one can.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use object_store::{memory::InMemory, path::Path, *};
use parking_lot::Mutex;
use rand::{RngExt, rngs::StdRng};

#[derive(Debug, Default)]
pub struct Bucket {
    pub objects: Arc<InMemory>,
    /// Puts that timed out and are still on their way. They can outlive their server.
    late: Mutex<Vec<(Path, PutPayload, PutOptions)>>,
}

#[derive(Debug)]
pub struct Weather {
    pub rng: StdRng,
    pub fault_rate: f64,
    /// Counts down with each write, twice: before it takes effect, and after. At 0 the server is dead.
    pub fuse: u64,
    pub faults: u64,
}

#[derive(Clone, Debug)]
pub struct Faulty {
    pub bucket: Arc<Bucket>,
    pub weather: Arc<Mutex<Weather>>,
}

fn failure() -> Error {
    Error::Generic { store: "faulty", source: "it timed out".into() }
}

impl Faulty {
    pub fn is_dead(&self) -> bool {
        self.weather.lock().fuse == 0
    }

    fn strikes(&self) -> bool {
        let weather = &mut *self.weather.lock();
        let strikes = weather.rng.random_bool(weather.fault_rate);
        weather.faults += u64::from(strikes);
        strikes
    }

    /// Comes before each request, and after each write.
    async fn hazard(&self, is_write: bool) -> Result<()> {
        if self.strikes() {
            let stall = self.weather.lock().rng.random_range(0..6);
            tokio::time::sleep(Duration::from_millis(stall)).await;
        }
        let late = self.bucket.late.lock().pop_if(|_| self.weather.lock().rng.random_bool(0.2));
        if let Some((path, payload, options)) = late {
            self.bucket.objects.put_opts(&path, payload, options).await.ok();
        }
        if is_write {
            let mut weather = self.weather.lock();
            weather.fuse = weather.fuse.saturating_sub(1);
        }
        if self.is_dead() || self.strikes() { Err(failure()) } else { Ok(()) }
    }
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("faulty")
    }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.hazard(true).await?;
        if self.strikes() {
            self.bucket.late.lock().push((path.clone(), payload, options));
            return Err(failure());
        }
        if self.strikes() {
            // The answer was lost, and the client tried again by itself.
            self.bucket.objects.put_opts(path, payload.clone(), options.clone()).await.ok();
        }
        let result = self.bucket.objects.put_opts(path, payload, options).await;
        self.hazard(true).await.and(result)
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.hazard(false).await?;
        self.bucket.objects.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let delete = async |(this, path): (Self, Result<Path>)| {
            let path = path?;
            this.hazard(true).await?;
            this.bucket.objects.delete(&path).await?;
            this.hazard(true).await.map(|()| path)
        };
        stream::repeat(self.clone()).zip(paths).then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (this, prefix) = (self.clone(), prefix.cloned());
        let listing = async move {
            match this.hazard(false).await {
                Ok(()) => this.bucket.objects.list(prefix.as_ref()),
                Err(error) => stream::iter([Err(error)]).boxed(),
            }
        };
        stream::once(listing).flatten().boxed()
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("Tusk makes no such request")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        unreachable!("Tusk makes no such request")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("Tusk makes no such request")
    }
}
