//! The connection to the Kubernetes API.

use std::{
    error::Error,
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{Stream, StreamExt};
use kube::{
    Api, Client, Config, Resource,
    api::{Patch, PatchParams},
    client::ClientBuilder,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::util::MapRequestLayer;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const REWATCH_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Cluster {
    pub(crate) client: Client,
    requests: Arc<AtomicU64>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("cannot reach the cluster: {0}")]
    Unreachable(String),
}

impl Cluster {
    /// Reads the kubeconfig, or the pod's service account. It makes no call yet.
    pub async fn new(namespace: Option<String>) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let mut config = Config::infer().await?;
        config.default_namespace = namespace.unwrap_or(config.default_namespace);
        // The reconciler tries again by itself, and meanwhile tells users what is in the way.
        config.default_retry = false;
        let requests = Arc::new(AtomicU64::default());
        let counter = requests.clone();
        let count = MapRequestLayer::new(move |request| {
            counter.fetch_add(1, Relaxed);
            request
        });
        Ok(Self { client: ClientBuilder::try_from(config)?.with_layer(&count).build(), requests })
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }
}

pub(crate) async fn call<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, CallError> {
    match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(CallError::Refused(status)),
        Ok(Err(error)) => {
            let cause =
                std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last();
            Err(CallError::Unreachable(cause.unwrap_or(&error).to_string()))
        }
        Err(_) => Err(CallError::Unreachable("it does not answer".into())),
    }
}

/// For server-side apply.
pub(crate) fn as_tusk() -> PatchParams {
    PatchParams::apply("tusk").force()
}

/// The patch that applies an object under a name.
pub(crate) fn named(name: &str, mut object: Value) -> Patch<Value> {
    object["metadata"]["name"] = name.into();
    Patch::Apply(object)
}

/// A list and then the changes to it, for ever. After a gap that cannot be bridged comes a new list.
pub(crate) fn watch<K>(
    api: Api<K>,
    selection: watcher::Config,
) -> impl Stream<Item = Event<K>> + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    watcher::watcher(api, selection).filter_map(async |event| {
        if let Err(error) = &event {
            tracing::warn!(%error, "cannot watch the cluster");
            tokio::time::sleep(REWATCH_DELAY).await;
        }
        event.ok()
    })
}
