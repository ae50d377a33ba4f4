//! Finds the ID that an image's tag stands for. Only a node can tell, since it alone has the
//! cluster's way to the registry, so this starts a pod of the image and reads its status.

use std::time::{Duration, Instant};

use serde_json::Value;
use tusk_pps::runner::{Ending, Patience};

use crate::{admission::PodVariants, condition::Condition, reconcile::Reconciler};

const TICK: Duration = Duration::from_secs(1);

const RETRY_DELAY: Duration = Duration::from_secs(10);

struct Probe<'a> {
    reconciler: &'a Reconciler,
    name: String,
    pull_policy: &'a str,
    started: Instant,
}

#[derive(PartialEq)]
struct Finding {
    id: Option<String>,
    lacks_image: bool,
    condition: Condition,
}

impl<'a> Probe<'a> {
    fn start(reconciler: &'a Reconciler, worker: &Value, pull_policy: &'a str) -> Self {
        let name = format!("tusk-image-{:016x}", rand::random::<u64>());
        let variants = PodVariants::for_probe(worker, pull_policy);
        reconciler.change(|state| _ = state.want(&name, variants.into(), None));
        Self { reconciler, name, pull_policy, started: Instant::now() }
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        self.reconciler.change(|state| state.unwant(&self.name));
    }
}

/// What the probes show, as soon as that differs from `before` or a tick has passed.
fn next_findings(reconciler: &Reconciler, probes: &[Probe], before: &[Finding]) -> Vec<Finding> {
    let (mut state, deadline) = (reconciler.state.lock(), Instant::now() + TICK);
    loop {
        let look = |probe: &Probe| {
            let pod = state.seen.get(&probe.name).cloned().unwrap_or_default();
            Finding {
                id: pod.image_id,
                lacks_image: pod.lacks_image,
                condition: state.wanted[&probe.name].condition.clone(),
            }
        };
        let findings: Vec<_> = probes.iter().map(look).collect();
        if findings != before || reconciler.changed.wait_until(&mut state, deadline).timed_out() {
            return findings;
        }
    }
}

/// A copy that was once pulled may be older than what the registry holds, so it cannot stand in for that.
fn is_from_registry(id: &str) -> bool {
    // containerd makes up such a name for an archive that it imports.
    id.contains('@') && !id.contains("/import-")
}

pub fn resolve(
    reconciler: &Reconciler,
    worker: &Value,
    image: &str,
    patience: Patience,
) -> Result<String, String> {
    let chosen = reconciler.site.settings.pull_policy.as_deref();
    let (mut probes, mut findings) =
        (vec![Probe::start(reconciler, worker, chosen.unwrap_or("Always"))], Vec::new());
    loop {
        findings = next_findings(reconciler, &probes, &findings);
        let from_node = findings.get(1).and_then(|finding| finding.id.clone());
        if let Some(id) =
            findings[0].id.clone().or(from_node.clone().filter(|id| !is_from_registry(id)))
        {
            return Ok(id);
        }
        // An image that was loaded onto the nodes is in no registry.
        if chosen.is_none() && probes.len() == 1 && findings[0].lacks_image {
            probes.push(Probe::start(reconciler, worker, "Never"));
            continue;
        }
        for (probe, finding) in probes.iter_mut().zip(&findings) {
            if matches!(finding.condition, Condition::Ended(_))
                && finding.id.is_none()
                && probe.started.elapsed() > RETRY_DELAY
            {
                *probe = Probe::start(reconciler, worker, probe.pull_policy);
            }
        }
        let is_pending = findings
            .iter()
            .any(|finding| matches!(finding.condition, Condition::Starting | Condition::Running));
        let obstacle = match &findings[0].condition {
            Condition::HeldUp(why) | Condition::Ended(Ending::Crashed(why)) if !is_pending => {
                let hint = if from_node.is_some() {
                    "; to take a node's older copy, set the image pull policy to IfNotPresent"
                } else {
                    ""
                };
                Some(format!("cannot get the image {image}: {why}{hint}"))
            }
            _ => None,
        };
        if !patience(obstacle.as_deref()) {
            return Err(obstacle.unwrap_or("it takes too long".into()));
        }
    }
}
