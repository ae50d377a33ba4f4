//! Tusk on Kubernetes: a runner whose workers are pods, and the controller of the `Pipeline` resource.
//!
//! `pod` says what a worker's pod looks like, and `plan` what to do about the pods that there are.
//! Neither does any I/O. `reconcile` watches and acts.

mod admission;
mod auth_secret;
mod cluster;
mod condition;
mod image;
mod plan;
mod pod;
mod reconcile;
mod resources;
mod runner;
mod service;
mod service_name;

pub use auth_secret::ensure_auth_secret;
pub use cluster::Cluster;
pub use resources::follow_resources;
pub use runner::KubernetesRunner;

#[derive(Clone, Default)]
pub struct Settings {
    /// The default is the server's own, or that of the kubeconfig's context.
    pub namespace: Option<String>,
    /// Holds a static `/usr/local/bin/tusk`.
    pub worker_image: String,
    /// Unless set, a tag is looked up in its registry, and on the node if that fails.
    pub pull_policy: Option<String>,
    pub pull_secrets: Vec<String>,
    /// Workers run as this account, and go when it does.
    pub service_account: Option<String>,
    /// Secrets, volume claims and service accounts that no pipeline may use, being the server's own.
    pub private: Vec<String>,
}
