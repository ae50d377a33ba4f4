//! The `Pipeline` resource: its spec is applied, and its status follows the pipeline.
//!
//! The store remembers which resource made which pipeline. So one that is deleted while the server
//! is down is still noticed, and no finalizer holds up the deletion of a namespace.

use std::{
    collections::BTreeMap,
    mem::take,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher::Event,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tusk_pfs::RepoKey;
use tusk_pps::{ApplyOptions, Error, Pps, Result, spec};
use tusk_proto::v1::submit_options::Mode;

use crate::{
    Cluster,
    cluster::{as_tusk, call, named, watch},
};

const ROWS: &str = "resource/";
/// Statuses are written at most this often, however many jobs run.
const STATUS_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// The resource's spec that was applied last.
#[derive(Serialize, Deserialize)]
struct Applied {
    pipeline: RepoKey,
    revision: Revision,
}

/// A resource's UID and generation.
type Revision = (Option<String>, Option<i64>);
type Resources = BTreeMap<String, DynamicObject>;

fn revision(resource: &DynamicObject) -> Revision {
    (resource.uid(), resource.metadata.generation)
}

struct Refusal {
    revision: Revision,
    why: String,
    /// How many repos there were. One more may be the input that it lacked.
    repos: usize,
    when: Instant,
}

struct Controller {
    pps: Arc<Pps>,
    refusals: BTreeMap<String, Refusal>,
}

/// Runs for as long as the server does.
pub async fn follow_resources(cluster: Cluster, pps: Arc<Pps>) {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("tusk.dev", "v1", "Pipeline"));
    let api = Api::<DynamicObject>::default_namespaced_with(cluster.client, &kind);
    let (resources, changed) = (Mutex::new(None::<Resources>), Arc::new(Notify::new()));
    let notify = {
        let changed = changed.clone();
        move || changed.notify_one()
    };
    let _watches =
        (pps.watch_statuses(notify.clone()), pps.pfs.journal.watch("repo/".into(), notify));

    let observe = async {
        let (mut events, mut listed) =
            (pin!(watch(api.clone(), Default::default())), Resources::new());
        while let Some(event) = events.next().await {
            let mut resources = resources.lock();
            match (event, resources.as_mut()) {
                (Event::Init, _) => listed.clear(),
                (Event::InitApply(resource), _) => _ = listed.insert(resource.name_any(), resource),
                (Event::InitDone, _) => *resources = Some(take(&mut listed)),
                (Event::Apply(resource), Some(all)) => {
                    _ = all.insert(resource.name_any(), resource)
                }
                (Event::Delete(resource), Some(all)) => _ = all.remove(&resource.name_any()),
                (_, None) => {}
            }
            changed.notify_one();
        }
    };
    let act = async {
        let controller = Arc::new(Mutex::new(Controller { pps, refusals: BTreeMap::new() }));
        loop {
            tokio::time::timeout(RETRY_INTERVAL, changed.notified()).await.ok();
            let (Some(resources), controller) = (resources.lock().clone(), controller.clone())
            else {
                continue;
            };
            let Ok(statuses) =
                tokio::task::spawn_blocking(move || controller.lock().reconcile(&resources)).await
            else {
                return;
            };
            for (name, status) in statuses
                .inspect_err(|error| tracing::warn!(%error, "cannot apply the Pipeline resources"))
                .unwrap_or_default()
            {
                let patch = named(
                    &name,
                    json!({"apiVersion": kind.api_version, "kind": kind.kind, "status": status}),
                );
                if let Err(error) = call(api.patch_status(&name, &as_tusk(), &patch)).await {
                    tracing::warn!(resource = name, %error, "cannot write a status");
                }
            }
            tokio::time::sleep(STATUS_INTERVAL).await;
        }
    };
    tokio::join!(observe, act);
}

impl Controller {
    /// Returns the statuses that have to be written.
    fn reconcile(&mut self, resources: &Resources) -> Result<Vec<(String, Value)>> {
        let pfs = self.pps.pfs.clone();
        for (name, applied) in pfs.read(|view| view.all::<Applied>(ROWS))? {
            if !resources.contains_key(&name) {
                self.stop(&applied.pipeline)?;
                self.remember(&name, None)?;
            }
        }
        let count_repos = || pfs.read(|view| view.repos()).map(|repos| repos.len());
        // One resource's pipeline may be the input that another lacked.
        loop {
            let repos = count_repos()?;
            self.refusals.retain(|name, refusal| {
                let is_same = resources
                    .get(name)
                    .is_some_and(|resource| revision(resource) == refusal.revision);
                is_same && refusal.repos == repos && refusal.when.elapsed() < RETRY_INTERVAL
            });
            for (name, resource) in resources {
                if !self.refusals.contains_key(name)
                    && let Err(error) = self.apply(name, resource)
                {
                    let refusal = Refusal {
                        revision: revision(resource),
                        why: error.to_string(),
                        repos,
                        when: Instant::now(),
                    };
                    self.refusals.insert(name.clone(), refusal);
                }
            }
            if self.refusals.is_empty() || count_repos()? == repos {
                break;
            }
        }
        let statuses =
            resources.iter().map(|(name, resource)| (name.clone(), self.status(name, resource)));
        Ok(statuses.filter(|(name, status)| resources[name].data["status"] != *status).collect())
    }

    fn applied(&self, name: &str) -> Result<Option<Applied>> {
        Ok(self.pps.pfs.read(|view| view.get(&format!("{ROWS}{name}")))?)
    }

    fn remember(&self, name: &str, applied: Option<Applied>) -> Result<()> {
        self.pps.pfs.transact(|txn| {
            match &applied {
                Some(applied) => txn.put(format!("{ROWS}{name}"), applied),
                None => txn.delete(format!("{ROWS}{name}")),
            }
            Ok(())
        })
    }

    fn stop(&self, pipeline: &RepoKey) -> Result<()> {
        match self.pps.set_stopped(&tusk_auth::Caller::Root, pipeline, true) {
            Err(Error::PipelineNotFound(_)) => Ok(()),
            stopped => stopped,
        }
    }

    /// Does nothing for a revision that was applied before, so that a restart undoes no `tusk stop`.
    fn apply(&self, name: &str, resource: &DynamicObject) -> Result<()> {
        let before = self.applied(name)?;
        if before.as_ref().is_some_and(|before| before.revision == revision(resource)) {
            return Ok(());
        }
        let mut written = json!({"pipeline": {"name": name}});
        json_patch::merge(&mut written, &resource.data["spec"]);
        let proposal = self.pps.propose(written.to_string())?;
        let spec = &proposal.spec;
        if spec.request.dry_run || spec.request.reprocess {
            return Err(
                spec::SpecError::new("", "a resource cannot set `dry_run` or `reprocess`").into()
            );
        }

        let pipeline = proposal.key();
        let others = self.pps.pfs.read(|view| view.all::<Applied>(ROWS))?;
        if let Some((other, _)) =
            others.iter().find(|(other, applied)| other != name && applied.pipeline == pipeline)
        {
            return Err(spec::SpecError::new(
                "pipeline.name",
                format!("the resource {other} has this pipeline already"),
            )
            .into());
        }
        // In another cluster every resource is new, which is no reason to start a restored pipeline.
        let retry = !self.pps.is_stopped_by_restore(&pipeline)?;
        let options = ApplyOptions { mode: Mode::Apply.into(), retry, ..ApplyOptions::default() };
        self.pps.submit(
            &tusk_auth::Caller::Root,
            &self.pps.pfs.writer(),
            &[],
            vec![proposal],
            &options,
        )?;
        before
            .filter(|before| before.pipeline != pipeline)
            .map_or(Ok(()), |before| self.stop(&before.pipeline))?;
        self.remember(name, Some(Applied { pipeline, revision: revision(resource) }))
    }

    fn status(&self, name: &str, resource: &DynamicObject) -> Value {
        let pipeline = self.applied(name).and_then(|applied| {
            applied.map(|applied| self.pps.status(&applied.pipeline)).transpose()
        });
        let (mut state, mut reason, mut last_job) =
            ("failure".to_owned(), String::new(), String::new());
        match pipeline {
            Ok(Some(status)) => {
                let job = status.last_job.as_ref();
                state = status.state_name();
                last_job = job.map(|job| job.state.name()).unwrap_or_default();
                reason = job
                    .filter(|_| status.reason.is_empty())
                    .map_or(status.reason.clone(), |job| job.reason.clone());
            }
            Ok(None) => {}
            Err(error) => reason = error.to_string(),
        }
        if let Some(refusal) = self.refusals.get(name) {
            (state, reason) = ("refused".into(), refusal.why.clone());
        }
        json!({"state": state, "lastJob": last_job, "reason": reason, "observedGeneration": resource.metadata.generation})
    }
}
