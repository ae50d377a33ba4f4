//! The runner: it says which pods it wants, and leaves the rest to the reconciler.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::ByteString;
use kube::{Api, ResourceExt, api::DeleteParams};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tusk_pfs::{CommitId, RepoKey};
use tusk_pps::{
    Version,
    runner::{
        Adopted, Charter, Dial, Fleet, Front, News, Patience, Place, Runner, SecretValues,
        image_name,
    },
    spec::SpecError,
};
use tusk_proto::pps::{CreatePipelineRequest, Service};

use crate::{
    Cluster, Settings,
    admission::PodVariants,
    cluster::{CallError, as_tusk, call, named},
    condition::Condition,
    image,
    plan::Step,
    pod::{Blueprint, STORE_LABEL, Site, TEMPLATE_LABEL},
    reconcile::Reconciler,
    service::Services,
};

/// A server that has no list of its pods after this long starts without, and later replaces them.
const LIST_PATIENCE: Duration = Duration::from_secs(5);

const TRIAL_NAME: &str = "tusk-dry-run";

pub struct KubernetesRunner {
    reconciler: Arc<Reconciler>,
    services: Arc<Services>,
    runtime: Handle,
}

struct Pods {
    reconciler: Arc<Reconciler>,
    pod: Arc<PodVariants>,
    token_key: String,
    news: News,
}

impl KubernetesRunner {
    pub async fn start(cluster: &Cluster, settings: Settings, dial: Dial, store_id: &str) -> Self {
        let reconciler =
            Reconciler::start(cluster, Site { settings, dial, store_id: store_id.into() });
        tokio::time::timeout(LIST_PATIENCE, reconciler.has_listed.notified()).await.ok();
        let (api, runtime) = (Api::default_namespaced(cluster.client.clone()), Handle::current());
        let services = Services {
            api,
            reconciler: reconciler.clone(),
            runtime: runtime.clone(),
            wanted: Default::default(),
            naming_lock: Default::default(),
        };
        Self { reconciler, services: services.into(), runtime }
    }

    /// The pod of a spec that has no version yet.
    fn sketch(&self, spec: &CreatePipelineRequest) -> Result<Value, SpecError> {
        let pipeline = spec.pipeline.clone().unwrap_or_default();
        let post =
            &RepoKey::user(pipeline.project_name(), &pipeline.name).commit(CommitId::generate());
        self.reconciler.site.worker(&Blueprint {
            post,
            version: 1,
            spec,
            image: image_name(spec),
            token_key: "none",
        })
    }

    /// Refuses only what the cluster says is wrong. If it cannot say, the pods will.
    async fn ask_cluster(&self, spec: &CreatePipelineRequest, pod: Value) -> Result<(), SpecError> {
        for (index, wanted) in
            spec.transform.iter().flat_map(|transform| &transform.secrets).enumerate()
        {
            let fault = |why| Err(SpecError::new(&format!("transform.secrets[{index}]"), why));
            match call(self.reconciler.secrets.get_opt(&wanted.name)).await {
                Ok(None) => {
                    return fault(format!(
                        "missing Kubernetes secret {}; create it first",
                        wanted.name
                    ));
                }
                Ok(Some(secret))
                    if !wanted.key.is_empty()
                        && !secret.data.iter().any(|data| data.contains_key(&wanted.key)) =>
                {
                    return fault(format!(
                        "missing key {} in the secret {}",
                        wanted.key, wanted.name
                    ));
                }
                _ => {}
            }
        }
        let variants = PodVariants::for_worker(pod);
        match variants.apply(&self.reconciler.pods, TRIAL_NAME, &as_tusk().dry_run()).await {
            Err(CallError::Refused(status))
                if status.is_invalid()
                    || status.code == 400
                    || status.message.contains("typed patch object") =>
            {
                Err(SpecError::new("", format!("Kubernetes refuses its pod: {}", status.message)))
            }
            _ => Ok(()),
        }
    }
}

impl Runner for KubernetesRunner {
    fn place(&self, _: &CreatePipelineRequest) -> Place {
        Place::Cluster
    }

    fn check(&self, spec: &CreatePipelineRequest) -> Result<Vec<String>, SpecError> {
        self.runtime.block_on(self.ask_cluster(spec, self.sketch(spec)?)).map(|()| Vec::new())
    }

    fn resolve_image(
        &self,
        spec: &CreatePipelineRequest,
        patience: Patience,
    ) -> Result<String, String> {
        let worker = self.sketch(spec).map_err(|why| why.to_string())?;
        image::resolve(&self.reconciler, &worker, image_name(spec), patience)
    }

    fn fleet(
        &self,
        Charter { post, version, token }: Charter,
        news: News,
    ) -> Result<Box<dyn Fleet>, String> {
        let image = &version.image.as_ref().ok_or("its image is not resolved")?.id;
        // Named after the token, so that no pod is adopted whose token came from another key.
        let token_key = tusk_format::Hash::of_chunk(token.as_bytes()).to_string()[..32].to_owned();
        let blueprint = Blueprint {
            post,
            version: version.number,
            spec: &version.spec,
            image,
            token_key: &token_key,
        };
        let pod = self.reconciler.site.worker(&blueprint).map_err(|why| why.to_string())?;
        let pod = PodVariants::for_worker(pod).into();
        self.reconciler.change(|state| state.tokens.insert(token_key.clone(), token.into()));
        Ok(Box::new(Pods { reconciler: self.reconciler.clone(), pod, token_key, news }))
    }

    fn sweep(&self) {
        self.reconciler.change(|state| state.is_in_charge = true);
        self.services.sweep();
    }

    fn front(
        &self,
        pipeline: &RepoKey,
        version: &Version,
        service: &Service,
    ) -> Result<Box<dyn Front>, String> {
        Ok(self.services.front(pipeline, version.number, service))
    }

    fn mirror_secret(
        &self,
        name: &str,
        secret: Option<(&str, &SecretValues)>,
    ) -> Result<(), String> {
        let Reconciler { site, secrets, .. } = &*self.reconciler;
        let mirror = async {
            let is_foreign = call(secrets.get_opt(name))
                .await?
                .is_some_and(|found| found.labels().get(STORE_LABEL) != Some(&site.store_id));
            match secret {
                _ if is_foreign || site.is_private(name) => return Ok(secret.is_none()),
                None => _ = call(secrets.delete_opt(name, &DeleteParams::default())).await?,
                Some((kind, values)) => {
                    let data = BTreeMap::from_iter(
                        values.iter().map(|(key, value)| (key, ByteString(value.clone()))),
                    );
                    let metadata = json!({"labels": {STORE_LABEL: site.store_id}, "ownerReferences": self.reconciler.look_up_owners().await?});
                    let object = json!({"apiVersion": "v1", "kind": "Secret", "type": kind, "metadata": metadata, "data": data});
                    call(secrets.patch(name, &as_tusk(), &named(name, object))).await?;
                }
            }
            Ok::<_, CallError>(true)
        };
        match self.runtime.block_on(mirror) {
            Ok(true) => Ok(()),
            Ok(false) => Err(format!(
                "a Kubernetes secret {name} already exists; name that in the spec, or choose another name"
            )),
            Err(why) => Err(format!("cannot put the secret {name} in the cluster: {why}")),
        }
    }

    fn leave(&self) {
        self.reconciler.change(|state| state.is_in_charge = false);
    }
}

impl Fleet for Pods {
    fn adopt(&mut self) -> Vec<Adopted> {
        let template = &self.pod.get_preferred()["metadata"]["labels"][TEMPLATE_LABEL];
        self.reconciler.change(|state| {
            // Once the server is in charge, a pod that is not wanted is on its way out.
            let own = state
                .seen
                .iter()
                .filter(|(_, pod)| !state.is_in_charge && *template == pod.template);
            let own: Vec<_> =
                own.map(|(name, pod)| (name.clone(), pod.condition.clone())).collect();
            let adopt = |(name, condition): (String, Condition)| {
                let obstacle = match &condition {
                    Condition::Ended(_) => return None,
                    Condition::HeldUp(why) => Some(why.clone()),
                    _ => None,
                };
                let is_running = condition == Condition::Running;
                state.want(&name, self.pod.clone(), Some(self.news.clone())).condition = condition;
                Some(Adopted { name, is_running, obstacle })
            };
            own.into_iter().filter_map(adopt).collect()
        })
    }

    fn start(&mut self, name: &str) {
        self.reconciler
            .change(|state| _ = state.want(name, self.pod.clone(), Some(self.news.clone())));
    }

    fn stop(&mut self, name: &str, is_lost: bool) {
        self.reconciler.change(|state| {
            let node = state.seen.get(name).and_then(|pod| pod.node.clone()).filter(|_| is_lost);
            state.suspects.extend(node.map(|node| (node, Instant::now())));
            state.unwant(name);
        });
    }
}

impl Drop for Pods {
    fn drop(&mut self) {
        self.reconciler.change(|state| {
            state.tokens.remove(&self.token_key);
            state.calls.remove(&Step::SaveTokens);
        });
    }
}
