//! `/metrics`, for Prometheus.

use std::{sync::Arc, time::Instant};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use prometheus_client::{
    encoding::text,
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tonic::{Code, Status};
use tusk_kubernetes::Cluster;
use tusk_pps::{Pipelines, Pps};

use crate::gate::Gate;

type Labels = Vec<(&'static str, String)>;

#[derive(Clone)]
pub struct Metrics {
    pps: Arc<Pps>,
    cluster: Option<Cluster>,
    calls: Family<Labels, Histogram>,
}

/// A family of metrics, which is filled after it is registered.
fn family<M>(registry: &mut Registry, name: &str, help: &str) -> Family<Labels, M>
where
    M: Default,
    Family<Labels, M>: prometheus_client::registry::Metric,
{
    let family = Family::default();
    registry.register(name, help, family.clone());
    family
}

impl Metrics {
    pub fn new(pps: Arc<Pps>, cluster: Option<Cluster>) -> Self {
        Self {
            pps,
            cluster,
            calls: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 4.0, 8))
            }),
        }
    }

    /// Built for each scrape, so that a deleted pipeline leaves no series behind.
    fn text(&self) -> tusk_pps::Result<String> {
        let mut registry = Registry::with_prefix("tusk");
        registry.register(
            "call_seconds",
            "Time until a gRPC call's answer begins",
            self.calls.clone(),
        );
        let [reads, writes, nodes] = self.pps.pfs.blobs.counters();
        registry.register("store_reads", "Gets from the object store", ConstCounter::new(reads));
        registry.register("store_writes", "Puts to the object store", ConstCounter::new(writes));
        registry.register("nodes_read", "Visits to tree nodes", ConstCounter::new(nodes));
        if let Some(cluster) = &self.cluster {
            registry.register(
                "kubernetes_calls",
                "Calls to the Kubernetes API",
                ConstCounter::new(cluster.requests()),
            );
        }
        self.add_pipelines(&mut registry)?;
        let mut page = String::new();
        text::encode(&mut page, &registry).expect("writing to a String cannot fail");
        Ok(page)
    }

    fn add_pipelines(&self, registry: &mut Registry) -> tusk_pps::Result<()> {
        let states =
            family::<Gauge>(registry, "pipeline_state", "1 for the state that a pipeline is in");
        let workers = family::<Gauge>(
            registry,
            "workers",
            "Workers that are requested, and that are connected",
        );
        let backlog = family::<Gauge>(
            registry,
            "backlog_datums",
            "Datums of the running job that have no result yet",
        );
        let starts = family::<Counter>(registry, "workers_started", "Workers that were started");
        let losses =
            family::<Counter>(registry, "workers_lost", "Workers that ended without being stopped");
        let jobs = family::<Counter>(registry, "jobs", "Jobs that have ended");
        let job_time =
            family::<Counter<f64>>(registry, "job_seconds", "Time that ended jobs have run");
        let datums = family::<Counter>(registry, "datums", "Datums by outcome");
        let bytes = family::<Counter>(
            registry,
            "worker_bytes",
            "Bytes of files that workers have downloaded and uploaded",
        );
        for pipeline in self.pps.pfs.read(|view| view.pipelines())? {
            // It may have been deleted meanwhile.
            let Ok(status) = self.pps.status(&pipeline.key) else { continue };
            let own = vec![("project", pipeline.key.project), ("pipeline", pipeline.key.name)];
            let with = |label, value: &str| [own.clone(), vec![(label, value.to_owned())]].concat();
            let (tally, done) = (&status.tally, status.tally.datums);
            states.get_or_create(&with("state", &status.state_name())).set(1);
            workers.get_or_create(&with("state", "requested")).set(status.workers_requested as i64);
            workers.get_or_create(&with("state", "connected")).set(status.workers_connected as i64);
            backlog.get_or_create(&own).set(status.backlog as i64);
            starts.get_or_create(&own).inc_by(tally.workers_started);
            losses.get_or_create(&own).inc_by(tally.workers_lost);
            job_time.get_or_create(&own).inc_by(tally.job_time.as_secs_f64());
            for (state, count) in &tally.jobs {
                jobs.get_or_create(&with("state", &state.name())).inc_by(*count);
            }
            for (state, count) in [
                ("processed", done.processed),
                ("skipped", done.skipped),
                ("recovered", done.recovered),
                ("failed", done.failed),
            ] {
                datums.get_or_create(&with("state", state)).inc_by(count);
            }
            for (direction, count) in
                [("download", done.stats.download_bytes), ("upload", done.stats.upload_bytes)]
            {
                bytes.get_or_create(&with("direction", direction)).inc_by(count);
            }
        }
        Ok(())
    }
}

pub async fn measure_call(
    State(metrics): State<Metrics>,
    request: Request,
    next: Next,
) -> Response {
    let (uri, started) = (request.uri().clone(), Instant::now());
    let response = next.run(request).await;
    let code = response
        .headers()
        .get(Status::GRPC_STATUS)
        .map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    // Anyone can make up a method's name, and each would be a series for good.
    let method = if matches!(code, Code::Unimplemented | Code::Unauthenticated) {
        "other"
    } else {
        &uri.path()[1..]
    };
    let labels = vec![("method", method.into()), ("code", format!("{code:?}"))];
    metrics.calls.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
    response
}

pub async fn scrape(
    State((metrics, gate)): State<(Metrics, Gate)>,
    headers: HeaderMap,
) -> Response {
    let bearer = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    if !gate.may_scrape(bearer.unwrap_or_default()) {
        let help = "send the metrics token or a clusterAdmin's as `Authorization: Bearer TOKEN`\n";
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], help)
            .into_response();
    }
    match tokio::task::spawn_blocking(move || metrics.text()).await {
        Ok(Ok(page)) => (
            [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            page,
        )
            .into_response(),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "cannot read the store's index\n").into_response(),
    }
}
