//! The history of jobs, and one job with its datums and log.

use axum::response::Redirect;
use itertools::Itertools;
use maud::{Markup, html};
use tusk_auth::Permission::*;
use tusk_pfs::{CommitKey, journal::Order};
use tusk_pps::{DatumView, Datums, Job, Jobs, Pipelines};
use tusk_proto::pps::DatumState;

use super::{
    Ask,
    chrome::{Page, card, empty, facts, pager, table},
    first_page,
    words::*,
};
use crate::{failure::Outcome, keys};

const LINES: usize = 200;
const SHOWN_INPUTS: usize = 4;

fn parameters(ask: &Ask, job: &Job) -> Outcome<Markup> {
    let version = ask.call.pfs.read(|view| view.version(&job.key.repo, job.version))?;
    Ok(html! {
        a href={ (pipeline_link(&job.key.repo)) "?version=" (job.version) } { "v" (job.version) }
        @for (name, value) in &version.transform().env { " " code.chip title=(value) { (name) "=" (value) } }
    })
}

pub fn listing(ask: &Ask, jobs: &[Job]) -> Outcome<Markup> {
    Ok(table(
        &["Job", "Pipeline", "State", "Started", "Took", "Datums", "Parameters"],
        html! {
            @for job in jobs {
                tr {
                    td.mono { a href=(job_link(&job.key)) { (short(job.key.id)) } }
                    td { a href=(pipeline_link(&job.key.repo)) { (job.key.repo.name) } }
                    td title=(job.reason) { (badge(&job.state.name())) }
                    td { (ago(job.started.unwrap_or(job.created))) }
                    td { (job_time(job).map(span).unwrap_or_default()) }
                    td { (progress(job)) }
                    td.wrap { (parameters(ask, job)?) }
                }
            }
        },
    ))
}

fn history(ask: &Ask, jobs: impl Iterator<Item = tusk_pps::Result<Job>>) -> Outcome<Page> {
    let (jobs, has_more) = first_page(jobs.map(|job| ask.call.live(job?)))?;
    let next = jobs.last().filter(|_| has_more).map(|last| format!("?before={}", last.created.0));
    let body = html! {
        div.heading { div { p.kind { (ask.names.project) " " (ask.names.name) } h1 { "Jobs" } } }
        section.card #live data-live {
            @if jobs.is_empty() {
                (empty("No jobs yet", "A pipeline runs a job for each commit to its inputs.", "tusk apply -f pipeline.yaml"))
            } @else { (listing(ask, &jobs)?) (pager(next, "Older")) }
        }
    };
    ask.page("Jobs", body)
}

pub fn of_project(ask: &Ask) -> Outcome<Page> {
    let pipelines =
        ask.call.pfs.read(|view| view.pipelines())?.into_iter().map(|pipeline| pipeline.key);
    let own = pipelines.filter(|key| key.project == ask.names.project && ask.call.reads(key));
    history(ask, ask.call.jobs_among(own, ask.before(), Order::Descending))
}

pub fn of_pipeline(ask: &Ask) -> Outcome<Page> {
    ask.call.require(&ask.repo()?, RepoRead)?;
    history(ask, ask.call.jobs_of(&ask.repo()?, ask.before(), Order::Descending)?)
}

fn state_name(state: DatumState) -> String {
    state.as_str_name().to_lowercase().replace("starting", "waiting")
}

fn inputs(datum: &DatumView) -> String {
    let shown =
        datum.files.iter().take(SHOWN_INPUTS).map(|file| format!("{}:{}", file.input, file.path));
    shown.chain((datum.files.len() > SHOWN_INPUTS).then(|| "…".into())).join(", ")
}

fn log(ask: &Ask, job: &CommitKey, datum: Option<&DatumView>, state: &str) -> Outcome<Markup> {
    let before = ask
        .options
        .lines
        .split_once('.')
        .and_then(|(batch, line)| Some((batch.parse().ok()?, line.parse().ok()?)));
    let (lines, earlier) = ask.call.last_lines(&ask.call.caller, job, datum, before, LINES)?;
    let id = datum.map(|datum| datum.id.to_string()).unwrap_or_default();
    let earlier = earlier.map(|(batch, line)| {
        link("", &[("state", state), ("datum", &id), ("lines", &format!("{batch}.{line}"))])
    });
    let whole = html! { @if datum.is_some() { a href="?state=all" { "The whole job's log" } } };
    Ok(card(
        if datum.is_some() { "Datum" } else { "Log" },
        whole,
        html! {
            @if let Some(datum) = datum {
                div.padded {
                    p { (badge(&state_name(datum.state))) " " strong { (datum.reason) } }
                    p {
                        @for file in datum.files.iter().take(super::PAGE) { a.mono href=(file_link(&file.commit, "", &file.path)) { (file.input) ":" (file.path) } " " }
                        span.muted { "· " (datum.cause) }
                    }
                    pre { "tusk debug datum " (job.repo.name) "@" (job.id) " " (id) @if job.repo.project != tusk_pfs::DEFAULT_PROJECT { " --project " (job.repo.project) } }
                }
            }
            @if lines.is_empty() { (empty("No lines", "What the code prints appears here as it runs.", "")) } @else {
                div.log #log tabindex="0" role="log" {
                    @for line in &lines {
                        div.own[!line.user] { time { (humantime::format_rfc3339_seconds(line.time.into()).to_string()[11..19].to_owned()) } span { (line.text) } }
                    }
                }
            }
            (pager(earlier, "Earlier lines"))
        },
    ))
}

/// The log and the datums. A job with failures opens on the first.
fn details(ask: &Ask, job: &Job, datums: &Datums) -> Outcome<Markup> {
    let (options, counts) = (&ask.options, job.progress);
    let opens_on_failure = options.state.is_none() && options.datum.is_empty() && counts.failed > 0;
    let wanted =
        options.state.as_deref().unwrap_or(if opens_on_failure { "failed" } else { "all" });
    let states = [
        (DatumState::Failed, counts.failed),
        (DatumState::Success, counts.processed),
        (DatumState::Skipped, counts.skipped),
        (DatumState::Recovered, counts.recovered),
        (DatumState::Starting, counts.total.saturating_sub(done(counts))),
    ];
    let after = options.after.parse().ok();
    let (page, last) = match states.iter().find(|(state, _)| state_name(*state) == wanted) {
        Some((state, _)) => datums.in_state(*state, after, super::PAGE)?,
        None => {
            let (page, has_more) = first_page(datums.list(after, Order::Ascending))?;
            let last = page.last().filter(|_| has_more).map(|last| last.id);
            (page, last)
        }
    };
    let chosen = (!options.datum.is_empty()).then(|| datums.get(&options.datum)).transpose()?;
    let chosen = chosen.as_ref().or(page.first().filter(|_| opens_on_failure));
    let next = last.map(|last| link("", &[("state", wanted), ("after", &last.to_string())]));
    let tabs = [("all".into(), counts.total)]
        .into_iter()
        .chain(states.map(|(state, count)| (state_name(state), count)));
    Ok(html! {
        (log(ask, &job.key, chosen, wanted)?)
        (card("Datums", html! {
            nav.tabs aria-label="States" {
                @for (name, count) in tabs.filter(|(name, count)| *count > 0 || name == wanted) {
                    a href={ "?state=" (name) } aria-current=[(name == wanted).then_some("page")] { (name) " " (number(count)) }
                }
            }
        }, html! {
            @if page.is_empty() && next.is_some() { (empty("None among these datums", "The next page searches on.", "")) }
            @else if page.is_empty() { (empty("No datums", "None is in this state, or the input's glob matches no file.", "")) } @else {
                (table(&["Inputs", "State", "Took", "Why it ran"], html! {
                    @for datum in &page {
                        tr.chosen[chosen.is_some_and(|chosen| chosen.id == datum.id)] {
                            td.mono.wrap { a href=(link("", &[("state", wanted), ("after", &options.after), ("datum", &datum.id.to_string())])) { (inputs(datum)) } }
                            td { (badge(&state_name(datum.state))) }
                            td { (datum.stats.map(|stats| span(stats.elapsed())).unwrap_or_default()) }
                            td.muted.wrap { (datum.cause) }
                        }
                    }
                }))
            }
            (pager(next, "Next"))
        }))
    })
}

pub fn show(ask: &Ask) -> Outcome<Page> {
    let (call, key) = (&ask.call, ask.repo()?.commit(keys::commit_id(&ask.names.id)?));
    call.require(&key.repo, RepoRead)?;
    let job = call.live(call.pfs.read(|view| view.job(&key))?)?;
    let pins = call.pfs.read(|view| view.commit(&key))?.provenance;
    let body = html! {
        div #live data-live[!job.has_ended()] {
            div.heading {
                div {
                    p.kind { "Job of " a href=(pipeline_link(&key.repo)) { (key.repo.name) } }
                    h1 { (short(key.id)) " " (badge(&job.state.name())) }
                    p.muted.mono { (key.id) }
                }
                div.row {
                    a.button href=(file_link(&key, "", "")) { "Output files" }
                    @if !job.has_ended() && call.require(&key.repo, RepoWrite).is_ok() {
                        form method="post" action={ (job_link(&key)) "/stop" } { button { "Stop" } }
                    }
                }
            }
            @if !job.reason.is_empty() { p.notice.failure[job.has_ended()] { (brief(&job.reason)) } }
            (facts([
                ("Datums", progress(&job)),
                ("Started", job.started.map_or(html! { "not yet" }, ago)),
                ("Took", html! { (job_time(&job).map_or("–".into(), span)) }),
                ("Inputs", html! {
                    @for pin in pins.iter().filter(|pin| pin.branch.repo.is_user()) { a href=(file_link(&pin.commit(), "", "")) { (pin.branch.repo.name) "@" (short(pin.id)) } " " }
                }),
                ("Parameters", parameters(ask, &job)?),
            ]))
            @match call.authorize_details(&call.caller, &key) {
                Ok(()) => (details(ask, &job, &call.datums(&key)?)?),
                Err(_) => p.notice { "Datums and logs are for those who may read the job's inputs." },
            }
        }
    };
    ask.page(&format!("{} job {}", key.repo.name, short(key.id)), body)
}

pub fn stop(ask: &Ask) -> Outcome<Redirect> {
    let key = ask.repo()?.commit(keys::commit_id(&ask.names.id)?);
    ask.call.require(&key.repo, RepoWrite)?;
    ask.call.pfs.transact(|txn| tusk_pps::stop_job(txn, &key, ""))?;
    Ok(Redirect::to(&job_link(&key)))
}
