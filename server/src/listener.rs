//! The main port has gRPC, the console, the health check and the metrics. The gateway has its own.

use std::{os::unix::net::UnixStream, time::Duration};

use axum::{
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
    routing::get,
};
use axum::{
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use futures::{StreamExt, TryStreamExt, future::ready};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Code, Status,
    codec::CompressionEncoding,
    service::{Routes, interceptor::InterceptedService},
    transport::server::{Router, TcpIncoming},
};
use tonic_health::{
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tusk_proto::{
    DESCRIPTORS, FRAME_BYTES, MAX_MESSAGE_BYTES, WINDOW_BYTES, admin_v2, auth, enterprise_v2,
    identity_v2, logs, metadata, pfs, pps, transaction, v1, versionpb_v2,
};

use crate::{
    auth_api::NOT_ACTIVATED,
    calls::Api,
    console,
    failure::Failure,
    gate::Gate,
    metrics::{self, Metrics},
    s3::{self, Gateway},
};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 4096;

/// An unknown method or service gets a bare code otherwise.
async fn explain_unsupported(
    State(is_open): State<bool>,
    request: Request,
    next: Next,
) -> Response {
    let uri = request.uri().clone();
    // To any other client, gRPC's refusal looks like success.
    if !request
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
    {
        return (StatusCode::NOT_FOUND, "There is no such page.\n").into_response();
    }
    let response = next.run(request).await;
    let headers = response.headers();
    if headers
        .get(Status::GRPC_STATUS)
        .is_none_or(|code| Code::from_bytes(code.as_bytes()) != Code::Unimplemented)
        || headers.contains_key(Status::GRPC_MESSAGE)
    {
        return response;
    }
    match uri.path().trim_start_matches('/') {
        method if is_open && method.starts_with("auth_v2.") => {
            Status::unimplemented(NOT_ACTIVATED).into_http()
        }
        method => Status::from(Failure::unsupported(method)).into_http(),
    }
}

/// Responds to `/healthz`. No listener accepts connections before the server is ready.
async fn check_health(State(api): State<Api>) -> (StatusCode, &'static str) {
    if api.0.is_stopping() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

pub fn routes(api: Api, gate: Gate, metrics: Metrics, health_reporter: HealthReporter) -> Routes {
    macro_rules! service {
        ($server:path) => {
            <$server>::new(api.clone())
                .accept_compressed(CompressionEncoding::Gzip)
                .max_decoding_message_size(MAX_MESSAGE_BYTES)
        };
    }
    macro_rules! gated {
        ($server:path) => {
            InterceptedService::new(service!($server), gate.clone())
        };
    }
    let health = HealthServer::new(HealthService::from_health_reporter(health_reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
    };
    let valid = "the build script writes valid descriptors";
    let grpc = Routes::new(health)
        .add_service(reflection().build_v1().expect(valid))
        .add_service(reflection().build_v1alpha().expect(valid))
        .add_service(InterceptedService::new(
            service!(admin_v2::api_server::ApiServer<Api>),
            gate.clone().ajar(),
        ))
        .add_service(service!(versionpb_v2::api_server::ApiServer<Api>))
        .add_service(service!(enterprise_v2::api_server::ApiServer<Api>))
        // Workers have tokens of their own, which this service checks.
        .add_service(service!(v1::workers_server::WorkersServer<Api>))
        .add_service(gated!(auth::api_server::ApiServer<Api>))
        .add_service(gated!(identity_v2::api_server::ApiServer<Api>))
        .add_service(gated!(logs::api_server::ApiServer<Api>))
        .add_service(gated!(metadata::api_server::ApiServer<Api>))
        .add_service(gated!(pfs::api_server::ApiServer<Api>))
        .add_service(gated!(pps::api_server::ApiServer<Api>))
        .add_service(gated!(transaction::api_server::ApiServer<Api>))
        .add_service(gated!(v1::api_server::ApiServer<Api>));
    let measured = grpc
        .into_axum_router()
        .route_layer(middleware::from_fn_with_state(metrics.clone(), metrics::measure_call))
        .layer(middleware::from_fn_with_state(gate.is_open, explain_unsupported));
    let gateway = Gateway::new(api.clone(), gate.clone());
    let http = measured
        .route("/healthz", get(check_health).with_state(api.clone()))
        .route("/metrics", get(metrics::scrape).with_state((metrics, gate.clone())))
        .merge(console::routes(api, gate))
        .layer(middleware::from_fn_with_state(gateway, s3::take_signed));
    http.into()
}

fn build_router(routes: Routes) -> Router {
    tonic::transport::Server::builder()
        .accept_http1(true)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
        .http2_keepalive_timeout(Some(Duration::from_secs(120)))
        .add_routes(routes)
}

/// Serves `routes` on the Unix sockets that are mounted into containers. These need no TLS.
pub async fn serve_containers(routes: Routes, connections: UnboundedReceiver<UnixStream>) {
    let incoming = UnboundedReceiverStream::new(connections).map(|stream| {
        stream.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(stream)
    });
    build_router(routes)
        .serve_with_incoming(incoming)
        .await
        .expect("the listener for containers has failed");
}

pub async fn serve(routes: Routes, incoming: TcpIncoming, tls: Option<TlsAcceptor>) {
    let router = build_router(routes);
    let incoming = incoming.with_nodelay(Some(true));
    let served = match tls {
        None => router.serve_with_incoming(incoming).await,
        Some(tls) => {
            // A handshake that fails or stalls is that client's own affair.
            let shake = |connection| {
                let handshake = tokio::time::timeout(HANDSHAKE_PATIENCE, tls.accept(connection));
                async { Ok(handshake.await.ok().and_then(Result::ok)) }
            };
            let secured = incoming
                .map_ok(shake)
                .try_buffer_unordered(MAX_HANDSHAKES)
                .filter_map(|done| ready(done.transpose()));
            router.serve_with_incoming(secured).await
        }
    };
    served.expect("the listener has failed");
}
