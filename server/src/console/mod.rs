//! The web console. Pages are rendered here, and a small script loads them and keeps them fresh.

mod chrome;
mod files;
mod graph;
mod jobs;
mod lineage;
mod login;
mod pipelines;
mod preview;
mod project;
mod repos;
mod words;

use axum::{
    Extension, Router,
    extract::{Path, Query, Request, State},
    http::{Method, StatusCode, header::*},
    middleware::{self, Next},
    response::{IntoResponse, Redirect, Response},
    routing::{MethodFilter, MethodRouter, get, on, post},
};
use serde::Deserialize;
use tusk_pfs::{RepoKey, Time, check_name};

pub use self::login::{Logins, open};
use crate::{
    calls::{Api, Call},
    failure::Outcome,
    gate::{self, Gate},
};

/// The rows of a table's page.
const PAGE: usize = 50;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

#[derive(Clone)]
struct Console {
    api: Api,
    gate: Gate,
}

/// What the path names.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    project: String,
    name: String,
    id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    at: String,
    path: String,
    after: String,
    before: Option<u64>,
    version: Option<u64>,
    state: Option<String>,
    datum: String,
    lines: String,
    focus: String,
}

/// A request for a page.
struct Ask {
    call: Call,
    names: Names,
    options: Options,
}

impl Ask {
    fn repo(&self) -> Outcome<RepoKey> {
        check_name(&self.names.name)?;
        Ok(RepoKey::user(&self.names.project, &self.names.name))
    }

    fn before(&self) -> Option<Time> {
        self.options.before.map(Time)
    }
}

/// The first `PAGE` items, and whether there are more.
fn first_page<T, E>(items: impl Iterator<Item = Result<T, E>>) -> Result<(Vec<T>, bool), E> {
    let mut page = items.take(PAGE + 1).collect::<Result<Vec<_>, E>>()?;
    let has_more = page.drain(PAGE.min(page.len())..).next().is_some();
    Ok((page, has_more))
}

fn handle<T: IntoResponse + Send + 'static>(
    method: MethodFilter,
    handler: fn(&Ask) -> Outcome<T>,
) -> MethodRouter<Console> {
    on(
        method,
        async move |Extension(call): Extension<Call>,
                    Path(names): Path<Names>,
                    Query(options): Query<Options>| {
            let ask = Ask { call: call.clone(), names, options };
            let answer = call
                .run(move |_| {
                    check_name(&ask.names.project).map_err(Into::into).and_then(|()| handler(&ask))
                })
                .await;
            answer.map_or_else(|status| chrome::failure(&status), IntoResponse::into_response)
        },
    )
}

/// Browsers name the page that a form comes from, and no page can forge that.
fn is_own_form(request: &Request) -> bool {
    let origin =
        request.headers().get(ORIGIN).and_then(|origin| origin.to_str().ok()?.split_once("://"));
    origin.zip(gate::authority(request)).is_some_and(|((_, origin), own)| own == origin)
}

async fn guard(State(console): State<Console>, request: Request, next: Next) -> Response {
    if console.gate.is_misaddressed(&request)
        || (request.method() == Method::POST && !is_own_form(&request))
    {
        return (
            StatusCode::FORBIDDEN,
            "This request does not come from the console's own address.\n",
        )
            .into_response();
    }
    let mut response = next.run(request).await;
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    for (name, value) in headers {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

pub fn routes(api: Api, gate: Gate) -> Router {
    let console = Console { api, gate };
    let page = |handler| handle::<chrome::Page>(MethodFilter::GET, handler);
    let asset =
        |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(async || Redirect::to("/projects/default")))
        .route("/projects/{project}", page(project::show))
        .route("/projects/{project}/jobs", page(jobs::of_project))
        .route("/projects/{project}/pipelines/{name}", page(pipelines::show))
        .route("/projects/{project}/pipelines/{name}/jobs", page(jobs::of_pipeline))
        .route("/projects/{project}/pipelines/{name}/jobs/{id}", page(jobs::show))
        .route(
            "/projects/{project}/pipelines/{name}/jobs/{id}/stop",
            handle(MethodFilter::POST, jobs::stop),
        )
        .route(
            "/projects/{project}/pipelines/{name}/{id}",
            handle(MethodFilter::POST, pipelines::act),
        )
        .route("/projects/{project}/repos/{name}", page(files::show))
        .route("/projects/{project}/repos/{name}/commits", page(repos::commits))
        .route("/projects/{project}/repos/{name}/changes", page(repos::changes))
        .route("/projects/{project}/repos/{name}/lineage", page(lineage::show))
        .route("/projects/{project}/repos/{name}/raw", handle(MethodFilter::GET, files::download))
        .route_layer(middleware::from_fn_with_state(console.clone(), login::admit))
        .route("/login", get(login::with_ticket).post(login::with_token))
        .route("/downloads", post(login::authorize_download))
        .route("/logout", post(login::leave))
        .route("/console.css", asset("text/css", include_str!("console.css")))
        .route("/console.js", asset("text/javascript", include_str!("console.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
        .route_layer(middleware::from_fn_with_state(console.clone(), guard))
        .with_state(console)
}
