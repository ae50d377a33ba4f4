//! Watches the server's pods, and takes the steps that `plan` decides on.

use std::{
    collections::BTreeMap,
    mem::take,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{self, Pod, Secret, ServiceAccount};
use kube::{
    Api, ResourceExt,
    api::DeleteParams,
    runtime::watcher::{Config, Event},
};
use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::{
    Cluster,
    cluster::{CallError, as_tusk, call, named, watch},
    condition::{Seen, explain},
    plan::{State, Step, decide},
    pod::{self, STORE_LABEL, Site},
};

const CONCURRENT_CALLS: usize = 16;
/// By then Kubernetes has noticed by itself that a node is down.
const SUSPICION: Duration = Duration::from_secs(90);

pub struct Reconciler {
    pub site: Site,
    pub pods: Api<Pod>,
    pub secrets: Api<Secret>,
    accounts: Api<ServiceAccount>,
    /// The `ownerReferences` of all that the server makes, as of the last save of the tokens.
    owners: Mutex<Value>,
    pub state: Mutex<State>,
    /// For threads that wait on `state`.
    pub changed: Condvar,
    has_work: Notify,
    pub has_listed: Notify,
}

impl Reconciler {
    pub fn start(cluster: &Cluster, site: Site) -> Arc<Self> {
        let client = || cluster.client.clone();
        let (pods, secrets, accounts) = (
            Api::default_namespaced(client()),
            Api::default_namespaced(client()),
            Api::default_namespaced(client()),
        );
        let (owners, state, changed, has_work, has_listed) = Default::default();
        let this = Arc::new(Self {
            site,
            pods,
            secrets,
            accounts,
            owners,
            state,
            changed,
            has_work,
            has_listed,
        });
        tokio::spawn(this.clone().observe());
        tokio::spawn(this.clone().hear_warnings(Api::default_namespaced(client())));
        tokio::spawn(this.clone().act());
        this
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let value = change(&mut self.state.lock());
        self.changed.notify_all();
        self.has_work.notify_one();
        value
    }

    async fn observe(self: Arc<Self>) {
        let own = Config::default().labels(&format!("{STORE_LABEL}={}", self.site.store_id));
        let mut events = pin!(watch(self.pods.clone(), own));
        let mut listed = BTreeMap::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(pod) => _ = listed.insert(pod.name_any(), Seen::of(&pod)),
                Event::InitDone => {
                    self.change(|state| state.observe_all(take(&mut listed)));
                    self.has_listed.notify_one();
                }
                Event::Apply(pod) => {
                    self.change(|state| state.observe(&pod.name_any(), Some(Seen::of(&pod))))
                }
                Event::Delete(pod) => self.change(|state| state.observe(&pod.name_any(), None)),
            }
        }
    }

    /// A pod's status does not say that its sandbox or one of its volumes fails. Only events do.
    async fn hear_warnings(self: Arc<Self>, api: Api<v1::Event>) {
        // The status tells of these three, and the search for an image goes by that.
        let about_pods = "type=Warning,involvedObject.kind=Pod,reason!=FailedScheduling,reason!=Failed,reason!=BackOff";
        let mut events = pin!(watch(api, Config::default().fields(about_pods)));
        while let Some(event) = events.next().await {
            if let Event::Apply(event) | Event::InitApply(event) = event {
                let pod = event.involved_object.name.unwrap_or_default();
                self.change(|state| {
                    state.warn(
                        &pod,
                        explain(
                            &event.reason.unwrap_or_default(),
                            &event.message.unwrap_or_default(),
                        ),
                    )
                });
            }
        }
    }

    async fn act(self: Arc<Self>) {
        loop {
            let abandon_at = self.state.lock().abandon_unanswered(Instant::now());
            let (mut steps, retry_at) = decide(&self.state.lock(), Instant::now());
            if steps.is_empty() {
                match retry_at.into_iter().chain(abandon_at).min() {
                    Some(at) => {
                        _ = tokio::time::timeout_at(at.into(), self.has_work.notified()).await
                    }
                    None => self.has_work.notified().await,
                }
                continue;
            }
            // A pod cannot start without its token, and someone may have deleted the Secret.
            let needs_tokens = steps.iter().any(|step| !matches!(step, Step::Delete(_)));
            let saved = if needs_tokens { self.take(Step::SaveTokens).await } else { Ok(()) };
            steps.retain(|step| *step != Step::SaveTokens);
            let each = async |step: Step| match (&step, &saved) {
                (Step::Create(_), Err(_)) => {
                    self.change(|state| state.note_call(step, saved.clone(), Instant::now()))
                }
                _ => _ = self.take(step).await,
            };
            stream::iter(steps).for_each_concurrent(CONCURRENT_CALLS, each).await;
        }
    }

    async fn take(&self, step: Step) -> Result<(), String> {
        let tokens = (step == Step::SaveTokens).then(|| self.state.lock().tokens.clone());
        let outcome = match &step {
            Step::SaveTokens => self.save_tokens(tokens.iter().flatten().collect()).await,
            Step::Delete(name) => {
                call(self.pods.delete_opt(name, &DeleteParams::default().grace_period(0)))
                    .await
                    .map(drop)
            }
            Step::Create(name) => self.create(name).await,
        };
        let outcome = outcome
            .map_err(|error| error.to_string())
            .inspect_err(|error| tracing::warn!(?step, error, "a call to the cluster failed"));
        self.change(|state| {
            // Tokens that changed meanwhile are still to be saved.
            if tokens.is_none_or(|saved| saved == state.tokens) {
                state.note_call(step, outcome.clone(), Instant::now());
            }
        });
        outcome
    }

    pub async fn look_up_owners(&self) -> Result<Value, CallError> {
        let Some(name) = &self.site.settings.service_account else { return Ok(Value::Null) };
        let uid = call(self.accounts.get_metadata(name)).await?.uid();
        // Without a controller, `kubectl drain` would refuse the pod's node.
        Ok(
            json!([{"apiVersion": "v1", "kind": "ServiceAccount", "name": name, "uid": uid, "controller": true}]),
        )
    }

    async fn save_tokens(&self, tokens: BTreeMap<&String, &String>) -> Result<(), CallError> {
        let (name, owners) = (self.site.secret_name(), self.look_up_owners().await?);
        self.owners.lock().clone_from(&owners);
        if tokens.is_empty() {
            return call(self.secrets.delete_opt(&name, &DeleteParams::default())).await.map(drop);
        }
        // Server-side apply drops a key that is left out of `data`, but not one left out of `stringData`.
        let data: BTreeMap<_, _> = tokens
            .into_iter()
            .map(|(key, token)| (key, k8s_openapi::ByteString(token.as_bytes().into())))
            .collect();
        let metadata =
            json!({"labels": {STORE_LABEL: self.site.store_id}, "ownerReferences": owners});
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data});
        call(self.secrets.patch(&name, &as_tusk(), &named(&name, secret))).await.map(drop)
    }

    async fn create(&self, name: &str) -> Result<(), CallError> {
        let variants = self.state.lock().wanted.get(name).map(|wanted| wanted.pod.clone());
        let Some(mut variants) = variants.map(Arc::unwrap_or_clone) else { return Ok(()) };
        let owners = self.owners.lock().clone();
        self.change(|state| {
            state.suspects.retain(|_, since| since.elapsed() < SUSPICION);
            for pod in variants.iter_mut() {
                pod["metadata"]["ownerReferences"] = owners.clone();
                pod::avoid(pod, state.suspects.keys());
            }
        });
        variants.apply(&self.pods, name, &as_tusk()).await
    }
}
