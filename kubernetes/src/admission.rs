//! Creates pods in namespaces whose admission rules refuse the values that Tusk chooses.
//!
//! A LimitRange can refuse Tusk's default resources, and OpenShift refuses its user ID. Reading such
//! rules would need more permissions and would miss webhooks, so a pod has several variants, and the
//! first that the cluster admits is created. Values from the pipeline's spec are the same in all.

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::PatchParams};
use serde_json::{Value, json};

use crate::{
    cluster::{CallError, call, named},
    pod,
};

const INIT_CONTAINER: &str = "/spec/initContainers/0";
const USER_CONTAINER: &str = "/spec/containers/0";

/// Pods that differ only in values that Tusk chose, in order of preference.
#[derive(Clone, Default)]
pub struct PodVariants(Vec<Value>);

impl PodVariants {
    /// Returns the variants of `worker`, which fall back to the namespace's default resources.
    pub fn for_worker(worker: Value) -> Self {
        let mut with_namespace_resources = worker.clone();
        for pointer in [INIT_CONTAINER, USER_CONTAINER] {
            let container = get_container(&mut with_namespace_resources, pointer);
            if container["resources"] == pod::get_default_resources() {
                container["resources"] = json!({});
            }
        }
        Self::with_assigned_user_ids(vec![worker, with_namespace_resources], &[INIT_CONTAINER])
    }

    /// Returns the variants of the image probe for `worker`, which fall back to the namespace's
    /// default resources, and then to the worker's CPU and memory.
    pub fn for_probe(worker: &Value, pull_policy: &str) -> Self {
        let probe = pod::probe(worker, pull_policy);
        let with_resources = |resources: Value| {
            let mut variant = probe.clone();
            for pointer in [INIT_CONTAINER, USER_CONTAINER] {
                get_container(&mut variant, pointer)["resources"] = resources.clone();
            }
            variant
        };
        let worker_resources = select_cpu_and_memory(&worker["spec"]["containers"][0]["resources"]);
        let pods = vec![probe.clone(), with_resources(json!({})), with_resources(worker_resources)];
        Self::with_assigned_user_ids(pods, &[INIT_CONTAINER, USER_CONTAINER])
    }

    /// Follows each of `pods` with a copy in which the cluster assigns the user IDs of `containers`.
    fn with_assigned_user_ids(pods: Vec<Value>, containers: &[&str]) -> Self {
        let mut variants = Vec::new();
        for mut pod in pods.into_iter().unique() {
            variants.push(pod.clone());
            for pointer in containers {
                let context = &mut get_container(&mut pod, pointer)["securityContext"];
                if let Some(context) = context.as_object_mut() {
                    context.remove("runAsUser");
                    context.remove("runAsGroup");
                }
            }
            variants.push(pod);
        }
        Self(variants)
    }

    pub fn get_preferred(&self) -> &Value {
        &self.0[0]
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.0.iter_mut()
    }

    /// Applies the first variant that the cluster admits, under `name`.
    ///
    /// If all are refused, returns the last refusal, which is the least likely to be about a value
    /// that Tusk chose.
    pub async fn apply(
        self,
        pods: &Api<Pod>,
        name: &str,
        parameters: &PatchParams,
    ) -> Result<(), CallError> {
        let mut result = Ok(());
        for variant in self.0 {
            result = call(pods.patch(name, parameters, &named(name, variant))).await.map(drop);
            if !result.as_ref().is_err_and(is_admission_refusal) {
                break;
            }
        }
        result
    }
}

fn get_container<'a>(pod: &'a mut Value, pointer: &str) -> &'a mut Value {
    pod.pointer_mut(pointer).expect("every pod has the init container and the user container")
}

/// Returns `resources` without devices and disk, so that a probe waits for neither.
fn select_cpu_and_memory(resources: &Value) -> Value {
    let mut selected = json!({});
    for (bound, resource) in itertools::iproduct!(["requests", "limits"], ["cpu", "memory"]) {
        if let Some(amount) = resources[bound].get(resource) {
            selected[bound][resource] = amount.clone();
        }
    }
    selected
}

/// Returns whether another variant could be admitted. A full quota is a reason to wait instead.
fn is_admission_refusal(error: &CallError) -> bool {
    let CallError::Refused(status) = error else { return false };
    matches!(status.code, 400 | 403 | 422) && !status.message.contains("exceeded quota")
}
