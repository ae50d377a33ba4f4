//! The Kubernetes Service in front of a pipeline's port.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::runtime::Handle;
use tusk_pfs::{CommitId, RepoKey};
use tusk_pps::runner::{DRAIN, Front, Target};
use tusk_proto::pps::Service;

use crate::{
    cluster::{CallError, as_tusk, call, named},
    pod::{POST_LABEL, STORE_LABEL, format_label_value},
    reconcile::Reconciler,
    service_name::ServiceNames,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_DELAY: Duration = Duration::from_secs(5);

const PROJECT_LABEL: &str = "pipelineProject";
const PIPELINE_LABEL: &str = "pipelineName";

pub struct Services {
    pub api: Api<v1::Service>,
    pub reconciler: Arc<Reconciler>,
    pub runtime: Handle,
    pub wanted: Mutex<HashSet<ServiceKey>>,
    /// Held from the choice of a name until its Service exists, so that no two pipelines take it.
    pub naming_lock: tokio::sync::Mutex<()>,
}

/// A Service's name, with the label values of the pipeline that it belongs to.
#[derive(PartialEq, Eq, Hash)]
pub struct ServiceKey {
    name: String,
    project: String,
    pipeline: String,
}

impl ServiceKey {
    fn new(name: &str, pipeline: &RepoKey) -> Self {
        Self {
            name: name.into(),
            project: format_label_value(&pipeline.project),
            pipeline: format_label_value(&pipeline.name),
        }
    }

    fn from_service(service: &impl ResourceExt) -> Self {
        let get_label = |label| service.labels().get(label).cloned().unwrap_or_default();
        Self {
            name: service.name_any(),
            project: get_label(PROJECT_LABEL),
            pipeline: get_label(PIPELINE_LABEL),
        }
    }
}

struct Exposed {
    services: Arc<Services>,
    names: ServiceNames,
    pipeline: RepoKey,
    ports: Service,
    target: Option<Target>,
}

impl Services {
    pub fn front(
        self: &Arc<Self>,
        pipeline: &RepoKey,
        version: u64,
        ports: &Service,
    ) -> Box<dyn Front> {
        let names = ServiceNames::new(&self.reconciler.site.store_id, pipeline, version);
        self.wanted.lock().extend(names.iter().map(|name| ServiceKey::new(name, pipeline)));
        Box::new(Exposed {
            services: self.clone(),
            names,
            pipeline: pipeline.clone(),
            ports: ports.clone(),
            target: None,
        })
    }

    async fn delete_unwanted(&self) -> Result<(), CallError> {
        let own = ListParams::default()
            .labels(&format!("{STORE_LABEL}={}", self.reconciler.site.store_id));
        for service in call(self.api.list_metadata(&own)).await? {
            let key = ServiceKey::from_service(&service);
            if self.reconciler.state.lock().is_in_charge && !self.wanted.lock().contains(&key) {
                call(self.api.delete_opt(&key.name, &DeleteParams::default())).await?;
            }
        }
        Ok(())
    }

    /// Reads a Service by a list call, since the server's role has no `get` on Services.
    async fn find_service(&self, name: &str) -> Result<Option<v1::Service>, CallError> {
        let selection = ListParams::default().fields(&format!("metadata.name={name}"));
        Ok(call(self.api.list(&selection)).await?.items.pop())
    }

    /// Returns the plain name, unless it is invalid or another's, or the unique one is in use already.
    async fn choose_name<'a>(
        &self,
        names: &'a ServiceNames,
        pipeline: &RepoKey,
    ) -> Result<&'a str, CallError> {
        let Some(plain) = &names.plain else { return Ok(&names.unique) };
        if self.find_service(&names.unique).await?.is_some() {
            return Ok(&names.unique);
        }
        let Some(existing) = self.find_service(plain).await? else { return Ok(plain) };

        let is_own = existing.labels().get(STORE_LABEL) == Some(&self.reconciler.site.store_id)
            && ServiceKey::from_service(&existing) == ServiceKey::new(plain, pipeline);
        Ok(if is_own { plain } else { &names.unique })
    }

    /// A process can listen before its node has reported the pod, and until then a Service would lead nowhere.
    async fn await_ready(&self, pipeline: &RepoKey, post: CommitId) -> Result<(), CallError> {
        let (own, deadline) = (
            ListParams::default().labels(&format!(
                "{STORE_LABEL}={},{POST_LABEL}={post},{PROJECT_LABEL}={},{PIPELINE_LABEL}={}",
                self.reconciler.site.store_id,
                format_label_value(&pipeline.project),
                format_label_value(&pipeline.name)
            )),
            Instant::now() + DRAIN,
        );
        let is_ready = |pod: &v1::Pod| {
            let mut conditions =
                pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
            conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
        };
        while Instant::now() < deadline
            && !call(self.reconciler.pods.list(&own)).await?.iter().any(is_ready)
        {
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    }

    /// Deletes the Services that no pipeline has, once the cluster can be reached.
    pub fn sweep(self: &Arc<Self>) {
        let own = self.clone();
        self.runtime.spawn(async move {
            while let Err(CallError::Unreachable(_)) = own.delete_unwanted().await {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        });
    }
}

impl Front for Exposed {
    fn allows_overlap(&self) -> bool {
        true
    }

    fn lead_to(&mut self, target: Option<Target>) -> Result<String, String> {
        let (Some(Target { post, port }), Services { api, reconciler, runtime, .. }) =
            (target, &*self.services)
        else {
            return Ok(String::new());
        };
        let kind =
            Some(self.ports.r#type.as_str()).filter(|kind| !kind.is_empty()).unwrap_or("NodePort");
        let external = Some(self.ports.external_port).filter(|port| *port != 0);
        let labels = json!({
            STORE_LABEL: reconciler.site.store_id,
            PROJECT_LABEL: format_label_value(&self.pipeline.project),
            PIPELINE_LABEL: format_label_value(&self.pipeline.name),
        });
        let mut selector = labels.clone();
        selector[POST_LABEL] = post.to_string().into();
        let is_move = self.target.is_some_and(|old| old.post != post);
        let apply = async {
            if is_move {
                self.services.await_ready(&self.pipeline, post).await?;
            }
            let port = json!({"name": "user-port", "port": external.unwrap_or(port.into()), "targetPort": port, "nodePort": external.filter(|_| kind == "NodePort")});
            let service = json!({
                "apiVersion": "v1", "kind": "Service",
                "metadata": {"labels": labels, "ownerReferences": reconciler.look_up_owners().await?},
                "spec": {"type": kind, "selector": selector, "ports": [port]},
            });
            let _naming = self.services.naming_lock.lock().await;
            // The last version's may still have the node port.
            self.services.delete_unwanted().await?;
            let name = self.services.choose_name(&self.names, &self.pipeline).await?;
            call(api.patch(name, &as_tusk(), &named(name, service))).await
        };
        let service =
            runtime.block_on(apply).map_err(|why| format!("cannot make its Service: {why}"))?;
        self.target = target;
        if is_move {
            std::thread::sleep(DRAIN);
        }
        Ok(service.spec.and_then(|spec| spec.cluster_ip).unwrap_or_default())
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        for name in self.names.iter() {
            self.services.wanted.lock().remove(&ServiceKey::new(name, &self.pipeline));
        }
        self.services.sweep();
    }
}
