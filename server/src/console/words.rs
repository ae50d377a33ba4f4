//! How things are named and linked on pages.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use maud::{Markup, html};
use regex::Regex;
use tusk_pfs::{CommitKey, RepoKey, Time};
use tusk_pps::{Job, Progress};

/// Leaves out the options that are empty.
pub fn link(path: &str, options: &[(&str, &str)]) -> String {
    let given: Vec<_> = options.iter().filter(|(_, value)| !value.is_empty()).collect();
    format!("{path}?{}", serde_urlencoded::to_string(given).unwrap_or_default())
        .trim_end_matches('?')
        .into()
}

pub fn repo_link(repo: &RepoKey) -> String {
    format!("/projects/{}/repos/{}", repo.project, repo.name)
}

/// `view` is empty for the file itself.
pub fn file_link(commit: &CommitKey, view: &str, path: &str) -> String {
    link(&(repo_link(&commit.repo) + view), &[("at", &commit.id.to_string()), ("path", path)])
}

pub fn pipeline_link(pipeline: &RepoKey) -> String {
    format!("/projects/{}/pipelines/{}", pipeline.project, pipeline.name)
}

pub fn job_link(job: &CommitKey) -> String {
    format!("{}/jobs/{}", pipeline_link(&job.repo), job.id)
}

/// The end of an ID, since IDs start with their time and so look alike.
pub fn short(id: impl ToString) -> String {
    let id = id.to_string();
    id[id.len().saturating_sub(8)..].into()
}

/// Shortens the IDs in a message.
pub fn brief(text: &str) -> String {
    static ID: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(datum |@)(?:[0-9a-f]{56}|[0-9a-f]{24})([0-9a-f]{8})\b").expect("it is valid")
    });
    ID.replace_all(text, "$1$2").into()
}

pub fn size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

pub fn number(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

pub fn span(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{} ms", time.as_millis()),
        1..60 => format!("{:.1} s", time.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

pub fn ago(time: Time) -> Markup {
    let (exact, age) = (
        humantime::format_rfc3339_seconds(time.into()),
        SystemTime::from(time).elapsed().unwrap_or_default(),
    );
    html! {
        time datetime=(exact) title=(exact) {
            @if age.as_secs() < 60 { "just now" } @else { (indicatif::HumanDuration(age)) " ago" }
        }
    }
}

pub fn job_time(job: &Job) -> Option<Duration> {
    Some(Duration::from_micros(
        job.finished.unwrap_or_else(Time::now).0.saturating_sub(job.started?.0),
    ))
}

pub fn badge(state: &str) -> Markup {
    html! { span class={ "badge " (state) } { (state) } }
}

pub fn done(progress: Progress) -> u64 {
    progress.processed + progress.skipped + progress.failed + progress.recovered
}

pub fn progress(job: &Job) -> Markup {
    let (done, total) = (done(job.progress), job.progress.total);
    html! {
        span.progress {
            progress class=(job.state.name()) value=(done) max=(total.max(1)) aria-label="Datums done" {}
            (number(done)) " / " (number(total))
        }
    }
}
