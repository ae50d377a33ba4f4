//! What a worker's pod looks like.

use std::{collections::BTreeMap, path::Path};

use itertools::Itertools;
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Map, Value, json};
use tusk_format::Hash;
use tusk_pfs::{CommitKey, Quantity};
use tusk_pps::{
    runner::{BIN_FOLDER, Dial, SCRATCH_FOLDER},
    spec::{PodPatches, SpecError},
};
use tusk_proto::{
    WORKER_CERTIFICATE_VARIABLE, WORKER_TOKEN_VARIABLE,
    pps::{CreatePipelineRequest, ResourceSpec, TaintEffect, Toleration, TolerationOperator},
};

use crate::{Settings, service_name::get_short_hash};

/// Marks the objects of one store's server, so that two in a namespace leave each other's alone.
pub const STORE_LABEL: &str = "tusk.dev/store";
/// The hash of all that the pod was made from. A pod with another is not adopted.
pub const TEMPLATE_LABEL: &str = "tusk.dev/template";
/// The job that a service's pod is for, or else the version's spec commit.
pub const POST_LABEL: &str = "tusk.dev/post";
pub const USER_CONTAINER: &str = "user";
const NOBODY: u32 = 65532;

/// What all pods of one server have in common.
pub struct Site {
    pub settings: Settings,
    pub dial: Dial,
    pub store_id: String,
}

pub struct Blueprint<'a> {
    pub post: &'a CommitKey,
    pub version: u64,
    pub spec: &'a CreatePipelineRequest,
    pub image: &'a str,
    /// The key of its token in the server's Secret.
    pub token_key: &'a str,
}

/// Leaves out the nulls and empty strings of an object.
fn sparse(mut object: Value) -> Value {
    object
        .as_object_mut()
        .into_iter()
        .for_each(|object| object.retain(|_, value| !value.is_null() && *value != ""));
    object
}

fn amounts(resources: &ResourceSpec) -> BTreeMap<String, String> {
    let size = |text: &str| text.parse::<Quantity>().ok().map(|size| size.text);
    let cpu =
        (resources.cpu > 0.0).then(|| format!("{}m", (resources.cpu * 1000.0).round().max(1.0)));
    let all = [
        ("cpu", cpu),
        ("memory", size(&resources.memory)),
        ("ephemeral-storage", size(&resources.disk)),
    ];
    all.into_iter().filter_map(|(name, amount)| Some((name.into(), amount?))).collect()
}

/// Returns the resources of a worker whose spec has none.
pub fn get_default_resources() -> Value {
    json!({"requests": {"cpu": "1", "memory": "256Mi", "ephemeral-storage": "1Gi"}})
}

fn resources(spec: &CreatePipelineRequest) -> Value {
    if spec.resource_requests.is_none() && spec.resource_limits.is_none() {
        return get_default_resources();
    }
    let given = [&spec.resource_requests, &spec.resource_limits];
    let [mut requests, mut limits] =
        given.map(|resources| resources.as_ref().map(amounts).unwrap_or_default());
    // Kubernetes takes a device only as a limit, with an equal request.
    for gpu in given
        .into_iter()
        .flatten()
        .flat_map(|resources| &resources.gpu)
        .filter(|gpu| gpu.number > 0)
    {
        requests.insert(gpu.r#type.clone(), gpu.number.to_string());
        limits.insert(gpu.r#type.clone(), gpu.number.to_string());
    }
    json!({"requests": requests, "limits": limits})
}

fn toleration(given: &Toleration) -> Value {
    let effect = match given.effect() {
        TaintEffect::AllEffects => "",
        TaintEffect::NoSchedule => "NoSchedule",
        TaintEffect::PreferNoSchedule => "PreferNoSchedule",
        TaintEffect::NoExecute => "NoExecute",
    };
    let operator = if given.operator() == TolerationOperator::Exists { "Exists" } else { "Equal" };
    sparse(
        json!({"key": given.key, "operator": operator, "value": given.value, "effect": effect, "tolerationSeconds": given.toleration_seconds}),
    )
}

/// What the "restricted" Pod Security Standard asks of a container.
fn unprivileged(user: u32, group: u32) -> Value {
    json!({
        "runAsUser": user, "runAsGroup": group, "runAsNonRoot": true, "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

/// The IDs, if they are given as numbers and the user is not root.
fn numeric_user(given: &str) -> Option<(u32, u32)> {
    let (user, group) = given.split_once(':').unwrap_or((given, given));
    Some((user.parse().ok().filter(|user| *user != 0)?, group.parse().ok()?))
}

/// Returns `name` as a label value, which must end with a letter or digit. Distinct names have
/// distinct values, so a selector matches the pods of one pipeline only.
pub fn format_label_value(name: &str) -> String {
    let trimmed = name.trim_matches(['-', '_']);
    if trimmed == name {
        return name.into();
    }
    format!("{trimmed}.{}", get_short_hash(name))
}

/// Mounts a `/dev/shm` that is bounded by the memory limit instead of the runtime's 64 MiB, unless
/// the spec's patches provide one.
fn add_shared_memory(pod_spec: &mut Value) {
    const PATH: &str = "/dev/shm";
    const VOLUME: &str = "tusk-shared-memory";

    if pod_spec["hostIPC"] == true {
        return;
    }
    let Some(mounts) = pod_spec["containers"][0]["volumeMounts"].as_array_mut() else { return };
    let is_shared_memory =
        |mount: &Value| mount["mountPath"].as_str().map(Path::new) == Some(Path::new(PATH));
    if mounts.iter().any(is_shared_memory) {
        return;
    }

    mounts.push(json!({"name": VOLUME, "mountPath": PATH}));
    if let Some(volumes) = pod_spec["volumes"].as_array_mut() {
        volumes.push(json!({"name": VOLUME, "emptyDir": {"medium": "Memory"}}));
    }
}

/// Makes the scheduler favour the nodes that a term selects.
fn prefer(pod: &mut Value, term: Value) {
    let preferred = &mut pod["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
    let before = preferred.as_array().cloned().unwrap_or_default();
    *preferred = before.into_iter().chain([json!({"weight": 100, "preference": term})]).collect();
}

/// Steers a pod away from nodes that seem to be down, though Kubernetes does not know it yet.
pub fn avoid<'a>(pod: &mut Value, nodes: impl Iterator<Item = &'a String>) {
    let fields: Vec<_> = nodes
        .map(|node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]}))
        .collect();
    if !fields.is_empty() {
        prefer(pod, json!({"matchFields": fields}));
    }
}

impl Site {
    /// The Secret that holds the workers' tokens.
    pub fn secret_name(&self) -> String {
        format!("tusk-workers-{}", &self.store_id[..12])
    }

    pub fn is_private(&self, name: &str) -> bool {
        self.settings.private.iter().any(|private| private == name)
            || ["tusk-workers-", "sh.helm.release."].iter().any(|prefix| name.starts_with(prefix))
    }

    /// The pod, without a name.
    pub fn worker(&self, blueprint: &Blueprint) -> Result<Value, SpecError> {
        let Blueprint { post: CommitKey { repo: pipeline, id }, version, spec, .. } = blueprint;
        let mut pod_spec = self.pod_spec(blueprint);
        let own = pod_spec.clone();
        PodPatches::of(spec)?.apply(&mut pod_spec)?;
        self.check(&pod_spec, &own, spec)?;
        add_shared_memory(&mut pod_spec);
        // Code gets a token for the Kubernetes API only with an account that its spec asked for.
        if pod_spec["serviceAccountName"] == own["serviceAccountName"]
            && pod_spec["automountServiceAccountToken"].is_null()
        {
            pod_spec["automountServiceAccountToken"] = false.into();
        }
        let metadata = spec.metadata.clone().unwrap_or_default();
        let mut pod = json!({
            "apiVersion": "v1", "kind": "Pod", "spec": pod_spec,
            "metadata": {"labels": metadata.labels, "annotations": metadata.annotations},
        });
        let labels = json!({
            "app": "pipeline", "suite": "pachyderm", "component": "worker", STORE_LABEL: self.store_id,
            "pipelineName": format_label_value(&pipeline.name),
            "pipelineProject": format_label_value(&pipeline.project),
            "pipelineVersion": version.to_string(), POST_LABEL: id.to_string(),
        });
        json_patch::merge(&mut pod["metadata"]["labels"], &labels);
        pod["metadata"]["labels"][TEMPLATE_LABEL] =
            Hash::of_chunk(pod.to_string().as_bytes()).to_string()[..32].into();
        Ok(pod)
    }

    fn pod_spec(&self, &Blueprint { spec, image, token_key, .. }: &Blueprint) -> Value {
        let Settings { worker_image, pull_policy, pull_secrets, service_account, .. } =
            &self.settings;
        let transform = spec.transform.clone().unwrap_or_default();
        let from_field =
            |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let from_secret = |name: &str, secret: &str, key: &str| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}});
        let mut env = vec![
            from_field("PPS_POD_NAME", "metadata.name"),
            from_field("PPS_WORKER_IP", "status.podIP"),
            from_field("PACH_NAMESPACE", "metadata.namespace"),
            from_secret(WORKER_TOKEN_VARIABLE, &self.secret_name(), token_key),
        ];
        env.extend(
            self.dial
                .certificate
                .iter()
                .map(|pem| json!({"name": WORKER_CERTIFICATE_VARIABLE, "value": pem})),
        );

        let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
        let mut mount = |name: &str, path: &str, kind: &str, source: Value| {
            volumes.push(json!({"name": name, kind: source}));
            mounts.push(json!({"name": name, "mountPath": path}));
        };
        mount("pach-bin", BIN_FOLDER, "emptyDir", json!({}));
        mount(
            "pfs",
            "/pfs",
            "emptyDir",
            sparse(json!({"medium": transform.memory_volume.then_some("Memory")})),
        );
        mount("scratch", SCRATCH_FOLDER, "emptyDir", json!({}));
        let numeric = numeric_user(&transform.user);
        if numeric.is_some() {
            mount("tmp", "/tmp", "emptyDir", json!({}));
        }
        for (index, secret) in transform.secrets.iter().enumerate() {
            if !secret.mount_path.is_empty() {
                mount(
                    &format!("secret-{index}"),
                    &secret.mount_path,
                    "secret",
                    json!({"secretName": secret.name}),
                );
            }
            env.extend(
                (!secret.env_var.is_empty())
                    .then(|| from_secret(&secret.env_var, &secret.name, &secret.key)),
            );
        }

        let (user, security) = match numeric {
            Some((user, group)) => ("", Some(unprivileged(user, group))),
            // Only the image knows what a name stands for, so the worker starts as root and looks.
            None => (
                transform.user.as_str(),
                (!transform.user.is_empty()).then(|| json!({"runAsUser": 0})),
            ),
        };
        let scheduling = spec.scheduling_spec.clone().unwrap_or_default();
        let pull_secrets = pull_secrets
            .iter()
            .chain(&transform.image_pull_secrets)
            .unique()
            .map(|name| json!({"name": name}));
        sparse(json!({
            "initContainers": [sparse(json!({
                "name": "init", "image": worker_image, "imagePullPolicy": pull_policy,
                "command": ["/usr/local/bin/tusk", "worker", "--install", "--scratch", BIN_FOLDER],
                "volumeMounts": [mounts[0]], "resources": resources(spec),
                "securityContext": unprivileged(NOBODY, NOBODY), "terminationMessagePolicy": "FallbackToLogsOnError",
            }))],
            "containers": [sparse(json!({
                "name": USER_CONTAINER, "image": image,
                // An ID never changes, so a node that has it need not ask.
                "imagePullPolicy": pull_policy.as_deref().filter(|policy| *policy == "Never").unwrap_or("IfNotPresent"),
                "command": [
                    format!("{BIN_FOLDER}/tusk"), "worker", "--in-image", "--name=$(PPS_POD_NAME)",
                    format!("--scratch={SCRATCH_FOLDER}"), format!("--server={}", self.dial.address),
                    format!("--user={}", user.replace('$', "$$")),
                ],
                "env": env, "volumeMounts": mounts, "resources": resources(spec),
                "securityContext": security, "terminationMessagePolicy": "FallbackToLogsOnError",
            }))],
            "volumes": volumes,
            "restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "enableServiceLinks": false,
            "securityContext": sparse(json!({"fsGroup": numeric.map(|(_, group)| group)})),
            "serviceAccountName": service_account,
            "imagePullSecrets": pull_secrets.collect::<Vec<_>>(),
            "nodeSelector": scheduling.node_selector, "priorityClassName": scheduling.priority_class_name,
            "tolerations": spec.tolerations.iter().map(toleration).collect::<Vec<_>>(),
        }))
    }

    /// Refuses a pod that would be no worker, or would reach what is the server's.
    fn check(
        &self,
        patched: &Value,
        own: &Value,
        spec: &CreatePipelineRequest,
    ) -> Result<(), SpecError> {
        let keys = [("pod_patch", &spec.pod_patch), ("pod_spec", &spec.pod_spec)];
        let key = keys
            .into_iter()
            .find(|(_, text)| !text.is_empty())
            .map_or("transform.secrets", |(key, _)| key);
        let fault = |why: String| Err(SpecError::new(key, why));
        let pod: PodSpec = serde_json::from_value(patched.clone())
            .map_err(|why| SpecError::new(key, format!("the result is no pod: {why}")))?;
        for fixed in [
            "/initContainers/0/command",
            "/containers/0/name",
            "/containers/0/image",
            "/containers/0/command",
            "/restartPolicy",
        ] {
            if patched.pointer(fixed) != own.pointer(fixed) {
                return fault(format!(
                    "it changes {fixed}, which the worker needs as it is; a list in `pod_spec` replaces the whole list, so add to one with `pod_patch`"
                ));
            }
        }
        let token = own["containers"][0]["env"]
            .as_array()
            .and_then(|env| env.iter().find(|entry| entry["name"] == WORKER_TOKEN_VARIABLE));
        if !patched["containers"][0]["env"]
            .as_array()
            .is_some_and(|env| env.iter().any(|entry| Some(entry) == token))
        {
            return fault(
                "it removes the worker's own variables; add to them at /containers/0/env/-".into(),
            );
        }
        let is_emptied = |path: &str| {
            ["/pfs", SCRATCH_FOLDER]
                .iter()
                .any(|folder| Path::new(path).starts_with(folder) && path != *folder)
        };
        if let Some(mount) = pod.containers[0]
            .volume_mounts
            .iter()
            .flatten()
            .find(|mount| is_emptied(&mount.mount_path))
        {
            return fault(format!(
                "{} is emptied between datums; mount it elsewhere",
                mount.mount_path
            ));
        }
        let mut used = objects_used(patched);
        used.iter().position(|name| *name == self.secret_name()).map(|own| used.remove(own));
        match used.iter().find(|name| self.is_private(name)) {
            Some(name) => fault(format!("{name} is the server's own, and no pipeline may use it")),
            None => Ok(()),
        }
    }
}

/// The names of the secrets, volume claims and accounts that a part of a pod refers to.
fn objects_used(part: &Value) -> Vec<&str> {
    match part {
        Value::Array(items) => items.iter().flat_map(objects_used).collect(),
        Value::Object(fields) => {
            let named = fields.iter().filter_map(|(field, value)| match field.as_str() {
                "secretName" | "claimName" | "serviceAccountName" | "serviceAccount" => {
                    value.as_str()
                }
                "secretKeyRef" | "secretRef" | "secret" => value["name"].as_str(),
                _ => None,
            });
            named.chain(fields.values().flat_map(objects_used)).collect()
        }
        _ => Vec::new(),
    }
}

/// A pod that makes a node find the worker's image, and runs nothing of it. It needs no more than a
/// corner of any node of the right kind, so that finding out does not wait for a GPU.
pub fn probe(worker: &Value, pull_policy: &str) -> Value {
    let spec = &worker["spec"];
    let corner =
        json!({"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "1", "memory": "128Mi"}});
    let mut init = spec["initContainers"][0].clone();
    init["resources"] = corner.clone();
    let selected = spec["nodeSelector"].as_object().cloned().unwrap_or_default();
    let (platform, wishes): (Map<_, _>, _) = selected
        .into_iter()
        .partition(|(key, _)| ["kubernetes.io/arch", "kubernetes.io/os"].contains(&key.as_str()));
    let mut pod = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"labels": {"component": "image-probe", STORE_LABEL: worker["metadata"]["labels"][STORE_LABEL]}},
        "spec": sparse(json!({
            // Some runtimes tell the image's ID only for a command that exists.
            "containers": [{
                "name": USER_CONTAINER, "image": spec["containers"][0]["image"], "imagePullPolicy": pull_policy,
                "command": [format!("{BIN_FOLDER}/tusk"), "--version"], "volumeMounts": init["volumeMounts"],
                "securityContext": unprivileged(NOBODY, NOBODY), "resources": corner,
            }],
            "initContainers": [init], "volumes": [{"name": "pach-bin", "emptyDir": {}}],
            "restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "automountServiceAccountToken": false,
            "serviceAccountName": spec["serviceAccountName"], "imagePullSecrets": spec["imagePullSecrets"],
            "nodeSelector": platform, "tolerations": spec["tolerations"],
        })),
    });
    let wishes = wishes
        .iter()
        .map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]}))
        .collect_vec();
    if !wishes.is_empty() {
        prefer(&mut pod, json!({"matchExpressions": wishes}));
    }
    pod
}
