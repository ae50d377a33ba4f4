//! A commit's folders and files.

use std::ops::Bound;

use axum::{
    body::Body,
    http::header::*,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tusk_pfs::{
    CommitKey, Error, Snapshot, path,
    tree::{self, Item, Tree},
};

use super::{
    Ask,
    chrome::{Page, pager, table},
    first_page, preview, repos,
    words::*,
};
use crate::{
    calls::BATCHES_AHEAD,
    failure::{Failure, Outcome},
    pfs_api::send_range,
};

pub fn name_of(path: &str) -> &str {
    path::names(path).last().unwrap_or("/")
}

pub fn trail(commit: &CommitKey, path: &str) -> Markup {
    let path = path::clean(path);
    html! {
        nav.trail.mono aria-label="Path" {
            a href=(file_link(commit, "", "")) { (commit.repo.name) }
            @for above in path::ancestors(&path).chain((!path.is_empty()).then_some(&*path)) { " / " a href=(file_link(commit, "", above)) { (name_of(above)) } }
        }
    }
}

/// The file or folder that is asked for.
pub fn find(ask: &Ask) -> Outcome<(Snapshot, String, Item)> {
    let repo = ask.repo()?;
    let snapshot = repos::snapshot(ask)?.ok_or(Error::BranchNotFound(repo.branch("master")))?;
    let (path, item) = snapshot.item(&ask.options.path)?;
    Ok((snapshot, path, item))
}

fn folder(ask: &Ask, snapshot: &Snapshot, path: &str, tree: Tree) -> Outcome<Markup> {
    let walk = tree::walk(snapshot.source(), path, tree)
        .from(Bound::Excluded(&ask.options.after))
        .entering(|_| false);
    let ((children, has_more), commit) = (first_page(walk)?, &snapshot.commit.key);
    let next = children.last().filter(|_| has_more).map(|(last, _)| {
        link("", &[("at", &commit.id.to_string()), ("path", path), ("after", last)])
    });
    let rows = html! {
        @for (path, item) in &children {
            tr {
                td.mono.wrap { a href=(file_link(commit, "", path)) { (name_of(path)) @if item.file().is_none() { "/" } } }
                td { (size(item.size())) }
                td.end { a href=(file_link(commit, "/lineage", path)) { "Lineage" } }
            }
        }
    };
    Ok(html! { (table(&["Name", "Size", ""], rows)) (pager(next, "Next")) })
}

pub fn show(ask: &Ask) -> Outcome<Page> {
    let snapshot = match repos::snapshot(ask)? {
        Some(snapshot)
            if !snapshot.tree.is_empty() || !path::clean(&ask.options.path).is_empty() =>
        {
            snapshot
        }
        empty => {
            return repos::page(
                ask,
                "",
                empty.as_ref().map(|empty| &empty.commit),
                repos::no_files(ask),
            );
        }
    };
    let ((path, item), commit) = (snapshot.item(&ask.options.path)?, &snapshot.commit.key);
    let body = html! {
        section.card {
            header {
                (trail(commit, &path))
                div.row {
                    span.muted { (size(item.size())) }
                    @if item.file().is_some() {
                        a.button href=(file_link(commit, "/lineage", &path)) { "Lineage" }
                        a.button href=(file_link(commit, "/raw", &path)) { "Download" }
                    }
                }
            }
            @match item {
                Item::Directory(tree) => (folder(ask, &snapshot, &path, tree)?),
                Item::File(file) => (preview::of(&snapshot, &path, file.content)?),
            }
        }
    };
    repos::page(ask, "", Some(&snapshot.commit), body)
}

/// Always an attachment in a sandbox, so that a stored page or picture runs no script. An `img` still shows it.
pub fn download(ask: &Ask) -> Outcome<Response> {
    let (snapshot, path, item) = find(ask)?;
    let content = item
        .file()
        .ok_or_else(|| Failure::invalid("that is a folder; `tusk get file -r` downloads one"))?
        .content;
    let headers = [
        (CONTENT_TYPE, preview::image_type(&path).unwrap_or("application/octet-stream").into()),
        (CONTENT_LENGTH, content.size.to_string()),
        (
            CONTENT_DISPOSITION,
            format!(
                "attachment; filename*=UTF-8''{}",
                utf8_percent_encode(name_of(&path), NON_ALPHANUMERIC)
            ),
        ),
        (CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'; style-src 'unsafe-inline'".into()),
    ];
    let bytes = ask.call.clone().replies(BATCHES_AHEAD, move |_, sink| {
        send_range(&snapshot, &path, content, 0..content.size, sink)
    });
    Ok((headers, Body::from_stream(bytes)).into_response())
}
