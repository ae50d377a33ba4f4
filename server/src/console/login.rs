//! Who is at a browser.
//!
//! A session stands for a token without being one, and ends with that token. It is never a cookie,
//! because browsers send cookies to every port of a host, including those of pipelines' services.
//! The console's script keeps it in local storage, which is per port, and sends it in a header.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use axum::{
    Form,
    extract::{Query, Request, State},
    http::{HeaderMap, Method, StatusCode},
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use maud::{Markup, html};
use parking_lot::Mutex;
use serde::Deserialize;
use tonic::Status;
use tusk_auth::{Caller, tokens};
use tusk_format::Hash;
use tusk_pfs::{DEFAULT_PROJECT, check_name};
use tusk_proto::v1::ConsoleEntrance;

use super::{Console, chrome};
use crate::{
    calls::Call,
    failure::{Failure, Outcome},
};

const SESSION_HEADER: &str = "tusk-session";
/// Precedes a download ticket, at the end of the URL that it is valid for.
const DOWNLOAD_TICKET_PARAMETER: &str = "&ticket=";
const TICKET_LIFETIME: Duration = Duration::from_secs(60);
const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// For each token. The oldest gives way.
const MAX_PASSES: usize = 256;

/// From the hash of each secret to its token's, and when it ends.
#[derive(Default)]
struct Passes(Mutex<HashMap<Hash, (Hash, Instant)>>);

fn hash_secret(secret: &str, scope: &str) -> Hash {
    Hash::of_value(&(secret, scope))
}

impl Passes {
    fn issue(&self, token: Hash, lifetime: Duration) -> String {
        self.issue_scoped(token, lifetime, "")
    }

    /// Returns a secret that stands for `token` only together with `scope`.
    fn issue_scoped(&self, token: Hash, lifetime: Duration, scope: &str) -> String {
        let (secret, now, mut passes) = (tokens::draw(), Instant::now(), self.0.lock());
        let own = || passes.values().filter(|(other, _)| *other == token).map(|(_, end)| *end);
        let oldest = own().min().filter(|_| own().count() >= MAX_PASSES);
        passes.retain(|_, (_, end)| *end > now && Some(*end) != oldest);
        passes.insert(hash_secret(&secret, scope), (token, now + lifetime));
        secret
    }

    fn token(&self, secret: &str, scope: &str) -> Option<Hash> {
        self.0
            .lock()
            .get(&hash_secret(secret, scope))
            .filter(|(_, end)| *end > Instant::now())
            .map(|(token, _)| *token)
    }

    fn take(&self, secret: &str) -> Option<Hash> {
        let token = self.token(secret, "");
        self.0.lock().remove(&hash_secret(secret, "")).and(token)
    }
}

#[derive(Default)]
pub struct Logins {
    tickets: Passes,
    sessions: Passes,
    download_tickets: Passes,
}

pub fn open(call: &Call, (): ()) -> Outcome<ConsoleEntrance> {
    let token = call.credential.ok_or_else(|| Failure::invalid("the call has no token"))?.0;
    Ok(ConsoleEntrance {
        path: format!("/login?ticket={}", call.logins.tickets.issue(token, TICKET_LIFETIME)),
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    ticket: String,
    token: String,
    project: String,
}

#[derive(Deserialize)]
pub struct DownloadRequest {
    /// The path and query that the browser will request.
    url: String,
}

fn get_session(headers: &HeaderMap) -> Option<&str> {
    headers.get(SESSION_HEADER)?.to_str().ok()
}

impl Console {
    /// Returns the hash of the token that the session in `headers` stands for.
    fn find_session_token(&self, headers: &HeaderMap) -> Option<Hash> {
        self.api.1.sessions.token(get_session(headers)?, "")
    }

    fn caller(&self, token: Option<Hash>) -> Option<Caller> {
        if self.gate.is_open { Some(Caller::Anyone) } else { self.gate.holder_of(token?).ok()? }
    }

    fn enter(&self, token: Option<Hash>, project: &str, complaint: &str) -> Response {
        if self.caller(token).is_none() {
            return form(complaint);
        }
        let session = self.api.1.sessions.issue(token.unwrap_or_default(), SESSION_LIFETIME);
        let project = check_name(project).map_or(DEFAULT_PROJECT, |()| project);
        let body = html! {
            p #session data-session=(session) data-location={ "/projects/" (project) } { "Logging in…" }
            (render_script_notice())
        };
        chrome::lone(StatusCode::OK, "Log in", body)
    }
}

fn form(complaint: &str) -> Response {
    let body = html! {
        h1 { "Log in" }
        @if !complaint.is_empty() { p.notice.failure role="alert" { (complaint) } }
        (render_script_notice())
        p { "This command opens the console, logged in:" }
        pre { "tusk console" }
        form method="post" action="/login" {
            label for="token" { "Or paste a token" }
            div.row {
                input #token type="password" name="token" autocomplete="off" required;
                button.primary { "Log in" }
            }
        }
    };
    chrome::lone(StatusCode::UNAUTHORIZED, "Log in", body)
}

fn render_script_notice() -> Markup {
    html! { noscript { p.notice.failure { "Logging in to the console needs JavaScript." } } }
}

/// The answer to a browser's own request, which cannot have the session header. The script
/// requests the same URL with the header, and shows that answer instead.
fn render_loader() -> Response {
    let body = html! { p #loader role="status" {} (render_script_notice()) };
    (StatusCode::UNAUTHORIZED, chrome::document("Loading", body)).into_response()
}

/// Identifies the caller by the session header or a download ticket, and runs the handler.
pub(super) async fn admit(
    State(console): State<Console>,
    mut request: Request,
    next: Next,
) -> Response {
    let url = request.uri().path_and_query().map_or("", |url| url.as_str());
    let download = url.rsplit_once(DOWNLOAD_TICKET_PARAMETER);
    let token = match download {
        Some((scope, ticket)) if request.method() == Method::GET => {
            console.api.1.download_tickets.token(ticket, scope)
        }
        _ => console.find_session_token(request.headers()),
    };

    let Some(caller) = console.caller(token) else {
        return if download.is_some() {
            let message = "This download link has expired. Download the file from its page again.";
            chrome::failure(&Status::permission_denied(message))
        } else if request.headers().contains_key(SESSION_HEADER) {
            form("")
        } else {
            render_loader()
        };
    };
    request.extensions_mut().insert(console.api.call_by(caller));
    next.run(request).await
}

/// Returns the requested URL with a ticket that authorizes it for a minute. Images and downloads
/// need one, since the browser requests them without the session header.
pub(super) async fn authorize_download(
    State(console): State<Console>,
    headers: HeaderMap,
    Form(DownloadRequest { url }): Form<DownloadRequest>,
) -> Response {
    let token = console.find_session_token(&headers);
    if console.caller(token).is_none() {
        return form("");
    }
    let tickets = &console.api.1.download_tickets;
    let ticket = tickets.issue_scoped(token.unwrap_or_default(), TICKET_LIFETIME, &url);
    format!("{url}{DOWNLOAD_TICKET_PARAMETER}{ticket}").into_response()
}

pub(super) async fn with_ticket(
    State(console): State<Console>,
    Query(entry): Query<Entry>,
) -> Response {
    let complaint = if entry.ticket.is_empty() {
        ""
    } else {
        "That link was used already, or is more than a minute old."
    };
    console.enter(console.api.1.tickets.take(&entry.ticket), &entry.project, complaint)
}

pub(super) async fn with_token(
    State(console): State<Console>,
    Form(entry): Form<Entry>,
) -> Response {
    console.enter(
        Some(tokens::hash(entry.token.trim())),
        &entry.project,
        "That token is unknown, or has expired.",
    )
}

pub(super) async fn leave(State(console): State<Console>, headers: HeaderMap) -> Redirect {
    console.api.1.sessions.take(get_session(&headers).unwrap_or_default());
    Redirect::to("/login")
}
