//! What a pod's status means, in words for someone who has no kubectl.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodStatus};
use tusk_pps::runner::Ending;

use crate::pod::{TEMPLATE_LABEL, USER_CONTAINER};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Starting,
    HeldUp(String),
    Running,
    Ended(Ending),
}

/// All that is kept of a pod.
#[derive(Clone, Default)]
pub struct Seen {
    pub condition: Condition,
    pub template: String,
    pub node: Option<String>,
    pub image_id: Option<String>,
    pub lacks_image: bool,
    /// Whether its node has answered for it.
    pub is_taken_on: bool,
    pub has_sandbox: bool,
}

const IMAGE_TROUBLES: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
];

fn text(text: &Option<String>) -> &str {
    text.as_deref().unwrap_or_default().trim()
}

fn is_out_of_memory(reason: &str, message: &str) -> bool {
    reason == "OOMKilled" || message.contains("OOM-killed")
}

pub fn explain(reason: &str, message: &str) -> String {
    match is_out_of_memory(reason, message) {
        true => "it was killed for running out of memory (OOMKilled); raise resource_limits.memory"
            .into(),
        false => format!("{reason}: {message}"),
    }
}

fn death(container: &ContainerStatus, end: &ContainerStateTerminated) -> String {
    let (reason, message) = (text(&end.reason), text(&end.message));
    if is_out_of_memory(reason, message) {
        return explain(reason, message);
    }
    let last_words = message.lines().last().unwrap_or(reason);
    format!("its container `{}` ended with status {}: {last_words}", container.name, end.exit_code)
}

fn containers(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
}

/// The reason and the message of the first container that waits for something that is wrong.
fn obstacle(status: &PodStatus) -> Option<(&str, &str)> {
    let waiting =
        containers(status).filter_map(|container| container.state.as_ref()?.waiting.as_ref());
    let mut reasons = waiting.map(|waiting| (text(&waiting.reason), text(&waiting.message)));
    reasons.find(|(reason, _)| !["", "ContainerCreating", "PodInitializing"].contains(reason))
}

fn condition(pod: &Pod, status: &PodStatus) -> Condition {
    let find = |kind: &str, value: &str| {
        status
            .conditions
            .iter()
            .flatten()
            .find(|found| found.type_ == kind && found.status == value)
    };
    let has_failed = status.phase.as_deref() == Some("Failed");
    let dead = containers(status).find_map(|container| {
        let end = container.state.as_ref()?.terminated.as_ref()?;
        (container.name == USER_CONTAINER || (has_failed && end.exit_code != 0))
            .then(|| death(container, end))
    });
    if pod.metadata.deletion_timestamp.is_some() {
        Condition::Ended(Ending::Removed)
    } else if has_failed && status.reason.is_some() {
        Condition::Ended(Ending::Crashed(format!(
            "{}: {}",
            text(&status.reason),
            text(&status.message)
        )))
    } else if let Some(why) = dead.or(has_failed.then(|| "its pod failed".into())) {
        Condition::Ended(Ending::Crashed(why))
    } else if let Some(unscheduled) = find("PodScheduled", "False") {
        // What follows is the scheduler's account of why it evicts nothing.
        let why = text(&unscheduled.message).split(" preemption:").next().unwrap_or_default();
        Condition::HeldUp(format!("no node has room for it: {why}"))
    } else if let Some((reason, message)) = obstacle(status) {
        Condition::HeldUp(explain(reason, message))
    } else if status.phase.as_deref() == Some("Running") {
        Condition::Running
    } else {
        Condition::Starting
    }
}

impl Seen {
    pub fn of(pod: &Pod) -> Self {
        let status = pod.status.clone().unwrap_or_default();
        let image_id = containers(&status)
            .find(|container| container.name == USER_CONTAINER)
            .map(|container| &container.image_id);
        Self {
            condition: condition(pod, &status),
            template: pod
                .metadata
                .labels
                .iter()
                .find_map(|labels| labels.get(TEMPLATE_LABEL))
                .cloned()
                .unwrap_or_default(),
            node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
            // Some runtimes put a scheme in front.
            image_id: image_id
                .and_then(|id| id.rsplit("://").next())
                .filter(|id| !id.is_empty())
                .map(Into::into),
            is_taken_on: status.start_time.is_some(),
            has_sandbox: status.pod_ip.is_some(),
            lacks_image: obstacle(&status)
                .is_some_and(|(reason, _)| IMAGE_TROUBLES.contains(&reason)),
        }
    }
}
