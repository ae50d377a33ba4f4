//! What all pages have around them.

use axum::{
    http::StatusCode,
    response::{Html, IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, html};
use tonic::{Code, Status};

use super::Ask;
use crate::failure::Outcome;

pub type Page = Html<String>;

pub fn document(title: &str, body: Markup) -> Page {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Tusk" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/console.css";
                script src="/console.js" defer {}
            }
            body { (body) }
        }
    };
    Html(page.into_string())
}

fn brand(link: &str) -> Markup {
    html! { a.brand href=(link) { img src="/icon.svg" alt="" width="24" height="24"; "Tusk" } }
}

/// A page that belongs to no project.
pub fn lone(status: StatusCode, title: &str, body: Markup) -> Response {
    (status, document(title, html! { main.lone { (brand("/")) section.card.padded { (body) } } }))
        .into_response()
}

pub fn failure(status: &Status) -> Response {
    let (code, title) = match status.code() {
        Code::NotFound => (StatusCode::NOT_FOUND, "Not found"),
        Code::PermissionDenied => (StatusCode::FORBIDDEN, "Not allowed"),
        Code::InvalidArgument | Code::FailedPrecondition => {
            (StatusCode::BAD_REQUEST, "That cannot be done")
        }
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "The server has failed"),
    };
    lone(
        code,
        title,
        html! { h1 { (title) } p { (status.message()) } a href="/" { "Back to the overview" } },
    )
}

impl Ask {
    pub(super) fn page(&self, title: &str, body: Markup) -> Outcome<Page> {
        let (own, user) = (&self.names.project, self.call.caller.name());
        let projects = self.call.pfs.read(|view| view.project(own).and(view.projects()))?;
        let home = format!("/projects/{own}");
        let current = |name: &str| {
            (self.names.name.is_empty() && (title == "Jobs") == (name == "Jobs")).then_some("page")
        };
        let body = html! {
            a.skip href="#main" { "Skip to the content" }
            header.top {
                (brand(&home))
                details.menu {
                    summary aria-label="Project" { (own) }
                    ul { @for project in &projects { li { a href={ "/projects/" (project.name) } { (project.name) } } } }
                }
                nav aria-label="Sections" {
                    a href=(home) aria-current=[current("Overview")] { "Overview" }
                    a href={ (home) "/jobs" } aria-current=[current("Jobs")] { "Jobs" }
                }
                div.account {
                    button.quiet #theme type="button" aria-label="Switch between light and dark" { "◐" }
                    @if !user.is_empty() {
                        span.muted.wide { (user) }
                        form method="post" action="/logout" { button.quiet { "Log out" } }
                    }
                }
            }
            p.notice.failure #offline role="alert" hidden { "The server does not answer, so this page may be out of date." }
            main #main { (body) }
        };
        Ok(document(title, body))
    }
}

/// Says that there is nothing here, and which command changes that.
pub fn empty(what: &str, advice: &str, commands: &str) -> Markup {
    html! { div.empty { h3 { (what) } p.muted { (advice) } @if !commands.is_empty() { pre { (commands) } } } }
}

pub fn card(title: &str, aside: Markup, body: Markup) -> Markup {
    html! { section.card { header { h2 { (title) } (aside) } (body) } }
}

pub fn table(heads: &[&str], rows: Markup) -> Markup {
    html! { div.scroll { table { thead { tr { @for head in heads { th scope="col" { (head) } } } } tbody { (rows) } } } }
}

pub fn pager(next: Option<String>, label: &str) -> Markup {
    html! { @if let Some(next) = next { footer { a.button rel="next" href=(next) { (label) } } } }
}

pub fn facts(facts: impl IntoIterator<Item = (&'static str, Markup)>) -> Markup {
    html! { dl.facts { @for (name, value) in facts { div { dt { (name) } dd { (value) } } } } }
}
