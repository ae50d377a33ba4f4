//! The rules for the keys that say what a worker gets and where it runs.

use serde_json::Value;
use tusk_pfs::Quantity;
use tusk_proto::pps::{CreatePipelineRequest, ResourceSpec, SecretMount, TolerationOperator};

use super::{SpecError, check::require};

/// `pod_spec` and `pod_patch`.
pub struct PodPatches {
    merge: Option<Value>,
    operations: json_patch::Patch,
}

impl PodPatches {
    pub fn of(spec: &CreatePipelineRequest) -> Result<Self, SpecError> {
        fn given(text: &str) -> Option<&str> {
            Some(text).filter(|text| !text.trim().is_empty())
        }
        let merge = given(&spec.pod_spec).map(serde_json::from_str).transpose();
        let merge = merge
            .map_err(|why| SpecError::new("pod_spec", format!("it is not a JSON object: {why}")))?;
        let operations = given(&spec.pod_patch).map(serde_json::from_str).transpose();
        let operations = operations.map_err(|why| {
            SpecError::new("pod_patch", format!("it is not a list of JSON Patch operations: {why}"))
        })?;
        Ok(Self { merge: merge.map(Value::Object), operations: operations.unwrap_or_default() })
    }

    /// Returns the operations that change the variables of the user's container.
    pub fn list_variable_operations(&self) -> Vec<&json_patch::PatchOperation> {
        // This prefix also covers `envFrom`.
        const VARIABLES_PATH: &str = "/containers/0/env";
        let is_about_variables = |operation: &&json_patch::PatchOperation| {
            operation.path().as_str().starts_with(VARIABLES_PATH)
        };
        self.operations.iter().filter(is_about_variables).collect()
    }

    pub fn apply(&self, pod_spec: &mut Value) -> Result<(), SpecError> {
        // Each copy can double the document.
        const MAX_COPIES: usize = 8;
        let copies = self
            .operations
            .iter()
            .filter(|operation| matches!(operation, json_patch::PatchOperation::Copy(_)));
        require(
            copies.count() <= MAX_COPIES,
            "pod_patch",
            format!("it can have at most {MAX_COPIES} `copy` operations"),
        )?;
        self.merge.iter().for_each(|merge| json_patch::merge(pod_spec, merge));
        json_patch::patch(pod_spec, &self.operations)
            .map_err(|why| SpecError::new("pod_patch", format!("it does not apply: {why}")))
    }
}

pub fn check(spec: &CreatePipelineRequest) -> Result<Vec<String>, SpecError> {
    let mut notes = Vec::new();
    for (key, resources) in
        [("resource_requests", &spec.resource_requests), ("resource_limits", &spec.resource_limits)]
    {
        resources.iter().try_for_each(|resources| check_resources(key, resources, &mut notes))?;
    }
    let sidecar =
        [("requests", &spec.sidecar_resource_requests), ("limits", &spec.sidecar_resource_limits)];
    for (kind, _) in sidecar.iter().filter(|(_, resources)| resources.is_some()) {
        notes.push(format!(
            "`sidecar_resource_{kind}` has no effect, since workers have no sidecar"
        ));
    }
    for (index, toleration) in spec.tolerations.iter().enumerate() {
        let has_operator = toleration.operator() != TolerationOperator::Empty;
        require(
            has_operator,
            &format!("tolerations[{index}].operator"),
            "it must be `EQUAL` or `EXISTS`",
        )?;
    }
    for (index, secret) in
        spec.transform.iter().flat_map(|transform| &transform.secrets).enumerate()
    {
        let (at, SecretMount { name, key, mount_path, env_var }) =
            (format!("transform.secrets[{index}]"), secret);
        let is_name = |next: char| next.is_ascii_alphanumeric() || "-.".contains(next);
        require(
            name.starts_with(char::is_alphanumeric) && name.chars().all(is_name),
            &at,
            "it needs the `name` of a secret",
        )?;
        require(
            !mount_path.is_empty() || !env_var.is_empty(),
            &at,
            "it needs a `mount_path`, or an `env_var` with a `key`",
        )?;
        require(
            env_var.is_empty() || !key.is_empty(),
            &at,
            "an `env_var` needs the `key` that it is to hold",
        )?;
        let is_plain = |name: &str| {
            !name.is_empty()
                && name != ".."
                && name.chars().all(|next| next.is_alphanumeric() || "-_.".contains(next))
        };
        let is_usable = mount_path.trim_end_matches('/').strip_prefix('/').is_some_and(|path| {
            path.split('/').all(is_plain)
                && !matches!(path.split('/').next(), Some("pfs" | ".tusk" | "pach-bin" | "proc"))
        });
        require(
            mount_path.is_empty() || is_usable,
            &at,
            "a `mount_path` is a full path outside /pfs, such as /secrets/db",
        )?;
    }
    PodPatches::of(spec)?;
    Ok(notes)
}

fn check_resources(
    key: &str,
    resources: &ResourceSpec,
    notes: &mut Vec<String>,
) -> Result<(), SpecError> {
    let sizes = [("memory", &resources.memory), ("disk", &resources.disk)];
    for (field, written) in sizes.into_iter().filter(|(_, written)| !written.is_empty()) {
        let key = format!("{key}.{field}");
        let read: Quantity = written.parse().map_err(|why| SpecError::new(&key, why))?;
        notes.extend(
            (read.text != *written).then(|| format!("`{key}`: {written} is read as {}", read.text)),
        );
    }
    let has_type =
        resources.gpu.as_ref().is_none_or(|gpu| gpu.number == 0 || !gpu.r#type.is_empty());
    require(has_type, &format!("{key}.gpu"), "it needs a `type`, such as `nvidia.com/gpu`")
}
