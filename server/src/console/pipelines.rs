//! One pipeline.

use axum::response::Redirect;
use itertools::Itertools;
use maud::{Markup, html};
use tusk_auth::Permission::*;
use tusk_pfs::journal::Order;
use tusk_pps::{Error, Job, Pipelines, Version};

use super::{
    Ask,
    chrome::{Page, card, empty, facts, pager, table},
    jobs,
    project::state_of,
    words::*,
};
use crate::failure::{Failure, Outcome};

const CHARTED: usize = 30;
const LISTED: usize = 5;
const VERSIONS: u64 = 10;

/// Oldest first.
fn chart(jobs: &[Job]) -> Markup {
    const HEIGHT: f64 = 96.0;
    let longest = jobs.iter().filter_map(job_time).max().unwrap_or_default();
    html! {
        figure.chart {
            figcaption.muted { "Time of each job, oldest first. The longest took " (span(longest)) "." }
            svg viewBox={ "0 0 " (CHARTED * 10) " " (HEIGHT) } preserveAspectRatio="none" {
                @for (at, job) in jobs.iter().rev().enumerate() {
                    @let time = job_time(job).unwrap_or_default();
                    @let height = (HEIGHT * time.div_duration_f64(longest)).max(2.0);
                    a class=(job.state.name()) href=(job_link(&job.key)) {
                        title { (short(job.key.id)) ": " (job.state.name()) ", " (span(time)) }
                        rect x=(at * 10) y=(HEIGHT - height) width="8" height=(height) {}
                    }
                }
            }
        }
    }
}

fn written(version: &Version) -> String {
    let yaml = serde_json::from_str::<serde_json::Value>(&version.user_json)
        .ok()
        .and_then(|spec| serde_saphyr::to_string(&spec).ok());
    yaml.unwrap_or_else(|| version.user_json.clone())
}

pub fn show(ask: &Ask) -> Outcome<Page> {
    let (call, key) = (&ask.call, ask.repo()?);
    call.require(&key, RepoRead)?;
    let (pipeline, version, versions) = call.pfs.read(|view| {
        let pipeline = view.pipeline(&key)?;
        let version = view.version(&key, ask.options.version.unwrap_or(pipeline.version))?;
        let newest = pipeline.version.min(version.number + VERSIONS / 2);
        let versions: Vec<_> = (1..=newest)
            .rev()
            .take(VERSIONS as usize)
            .map(|number| view.version(&key, number))
            .try_collect()?;
        Ok::<_, Error>((pipeline, version, versions))
    })?;
    let (status, here) = (call.status(&key)?, pipeline_link(&key));
    let recent: Vec<_> = call
        .jobs_of(&key, None, Order::Descending)?
        .take(CHARTED)
        .map(|job| call.live(job?))
        .try_collect()?;
    let running = recent.iter().rfind(|job| !job.has_ended());
    let busy = running
        .filter(|job| call.authorize_details(&call.caller, &job.key).is_ok())
        .map(|job| call.busy_workers(&job.key))
        .unwrap_or_default();
    let waiting = [Some(&status.reason), running.map(|job| &job.reason)]
        .into_iter()
        .flatten()
        .chain(&status.alerts)
        .filter(|why| !why.is_empty())
        .dedup();
    let inputs = version.input_repos()?;
    let action = |name: &str, label: &str| html! { form method="post" action={ (here) "/" (name) } { button { (label) } } };
    let body = html! {
        div #live data-live {
            div.heading {
                div { p.kind { "Pipeline" } h1 { (key.name) " " (badge(&state_of(&status))) } p.muted { (version.spec.description) } }
                div.row {
                    a.button href=(repo_link(&key)) { "Output files" }
                    @if call.require(&key, RepoAddPipelineWriter).is_ok() {
                        @if pipeline.stopped { (action("start", "Start")) } @else { (action("rerun", "Rerun")) (action("stop", "Stop")) }
                    }
                }
            }
            @for why in waiting { p.notice { (why) } }
            @if let Some(job) = recent.first().filter(|job| job.has_ended() && !job.reason.is_empty()) {
                p.notice.failure { a href=(job_link(&job.key)) { "The last job" } " did not succeed: " (brief(&job.reason)) }
            }
            (facts([
                ("Version", html! { (pipeline.version) }),
                ("Inputs", html! { @for input in inputs.iter().unique() { a href=(repo_link(input)) { (input.name) } " " } @if inputs.is_empty() { "none" } }),
                ("Workers", html! { (status.workers_connected) " of " (status.workers_requested) }),
                ("Datums waiting", html! { (number(status.backlog)) }),
            ]))
            @if !busy.is_empty() {
                (card("Workers", html! {}, table(&["Worker", "Running"], html! {
                    @for busy in busy.iter().sorted_by_key(|busy| &busy.worker).take(super::PAGE) {
                        tr { td.mono { (busy.worker) } td.mono { (busy.files.iter().take(4).map(|(path, _)| path).join(", ")) } }
                    }
                })))
            }
            (card("Recent jobs", html! {}, html! {
                @if recent.is_empty() { (empty("No jobs", "Each commit to an input starts one. A spout has none.", "")) } @else {
                    (chart(&recent))
                    (jobs::listing(ask, &recent[..recent.len().min(LISTED)])?)
                    (pager(Some(format!("{here}/jobs")), "All jobs"))
                }
            }))
        }
        (card("Spec", html! {
            nav.tabs aria-label="Versions" {
                @for other in &versions {
                    a href={ (here) "?version=" (other.number) } aria-current=[(other.number == version.number).then_some("page")] { "v" (other.number) }
                }
            }
        }, html! {
            pre.text tabindex="0" { (written(&version)) }
            footer.muted { "Applied " (ago(version.created)) @if !version.created_by.is_empty() { " by " (version.created_by) } }
        }))
    };
    ask.page(&key.name, body)
}

pub fn act(ask: &Ask) -> Outcome<Redirect> {
    let (call, key) = (&ask.call, ask.repo()?);
    call.require(&key, RepoAddPipelineWriter)?;
    match ask.names.id.as_str() {
        "start" => call.set_stopped(&call.caller, &key, false)?,
        "stop" => call.set_stopped(&call.caller, &key, true)?,
        "rerun" => call.rerun(&call.caller, &key, false)?,
        _ => return Err(Failure::invalid("a pipeline can be started, stopped or rerun")),
    }
    Ok(Redirect::to(&pipeline_link(&key)))
}
