//! A repo's heading, its commits, and what one of them changed.

use itertools::Itertools;
use maud::{Markup, html};
use tusk_auth::Permission::RepoRead;
use tusk_pfs::{Commit, CommitRef, Snapshot, journal::Order, tree};
use tusk_pps::Jobs;

use super::{
    Ask,
    chrome::{Page, card, empty, pager, table},
    first_page,
    words::*,
};
use crate::failure::Outcome;

/// The commit that is asked for, or else a branch's head, unless the repo has no branch.
pub fn snapshot(ask: &Ask) -> Outcome<Option<Snapshot>> {
    let (pfs, repo) = (&ask.call.pfs, ask.repo()?);
    ask.call.require(&repo, RepoRead)?;
    if !ask.options.at.is_empty() {
        return Ok(Some(pfs.finished_snapshot(&CommitRef { repo, name: ask.options.at.clone() })?));
    }
    let branches = pfs.read(|view| view.repo(&repo).and(view.branches(&repo)))?;
    let Some(branch) = branches.iter().min_by_key(|branch| branch.key.name != "master") else {
        return Ok(None);
    };
    Ok(Some(pfs.finished_snapshot(&CommitRef { repo, name: branch.key.name.clone() })?))
}

/// `view` is the end of the page's path.
pub fn page(ask: &Ask, view: &str, commit: Option<&Commit>, body: Markup) -> Outcome<Page> {
    let (pfs, key) = (&ask.call.pfs, ask.repo()?);
    let (repo, branches, here) =
        (pfs.read(|view| view.repo(&key))?, pfs.read(|view| view.branches(&key))?, repo_link(&key));
    let job =
        commit.map(|commit| pfs.read(|view| view.find_job(&commit.key))).transpose()?.flatten();
    let at = &ask.options.at;
    let body = html! {
        div.heading {
            div {
                p.kind { @if repo.managed_branch.is_some() { "Output of " a href=(pipeline_link(&key)) { (key.name) } } @else { "Repo" } }
                h1 { (key.name) }
                p.muted { (repo.description) }
            }
            nav.tabs aria-label="Views" {
                @for (path, name) in [("", "Files"), ("/commits", "Commits"), ("/changes", "Changes")] {
                    a href=(link(&format!("{here}{path}"), &[("at", at)])) aria-current=[(path == view).then_some("page")] { (name) }
                }
            }
        }
        @if let Some(commit) = commit {
            div.row.bar {
                details.menu {
                    summary aria-label="Branch" { (if branches.iter().any(|branch| branch.key.name == *at) { at } else { &commit.branch }) }
                    ul { @for branch in branches.iter().take(1000) { li { a href=(link(&here, &[("at", &branch.key.name)])) { (branch.key.name) } } } }
                }
                span { "Commit " a.mono href=(file_link(&commit.key, "/changes", "")) title=(commit.key.id) { (short(commit.key.id)) } }
                span.muted { (ago(commit.started)) }
                @if let Some(job) = &job { a href=(job_link(&job.key)) { "Its job" } }
                span { (commit.description) }
            }
            @if !commit.error.is_empty() { p.notice.failure { (brief(&commit.error)) } }
        }
        (body)
    };
    ask.page(&key.name, body)
}

pub fn no_files(ask: &Ask) -> Markup {
    let command = format!("tusk put file -r {}@master:/ -f ./folder", ask.names.name);
    let is_output = ask.repo().is_ok_and(|key| {
        ask.call.pfs.read(|view| view.repo(&key)).is_ok_and(|repo| repo.managed_branch.is_some())
    });
    html! {
        section.card {
            @if is_output { (empty("No files yet", "What the pipeline's code writes to /pfs/out appears here when a job succeeds.", "")) }
            @else { (empty("No files yet", "Each upload makes a commit.", &command)) }
        }
    }
}

pub fn commits(ask: &Ask) -> Outcome<Page> {
    let key = ask.repo()?;
    ask.call.require(&key, RepoRead)?;
    let (commits, has_more) =
        first_page(ask.call.pfs.history(&key, ask.before(), Order::Descending))?;
    let next =
        commits.last().filter(|_| has_more).map(|last| format!("?before={}", last.started.0));
    let rows = html! {
        @for commit in &commits {
            tr {
                td.mono { a href=(file_link(&commit.key, "/changes", "")) { (short(commit.key.id)) } }
                td { (commit.branch) }
                td { @if commit.finished.is_none() { (badge("open")) } @else if !commit.error.is_empty() { (badge("failure")) } " " (ago(commit.started)) }
                td { a href=(file_link(&commit.key, "", "")) { (size(commit.tree.unwrap_or_default().weight)) } }
                td.muted { (commit.created_by) }
                td.wrap { (commit.description) }
            }
        }
    };
    let listing = html! { section.card { (table(&["Commit", "Branch", "Made", "Files", "By", "Description"], rows)) (pager(next, "Older")) } };
    page(ask, "/commits", None, if commits.is_empty() { no_files(ask) } else { listing })
}

pub fn changes(ask: &Ask) -> Outcome<Page> {
    let Some(new) = snapshot(ask)? else { return page(ask, "/changes", None, no_files(ask)) };
    let old = new
        .commit
        .parent_key()
        .map(|parent| ask.call.pfs.snapshot(&(&parent).into()))
        .transpose()?;
    let diff = tree::diff(
        new.source(),
        "/",
        old.as_ref().map(|old| old.tree).unwrap_or_default(),
        new.tree,
    )
    .after(&ask.options.after);
    let (changes, has_more) = first_page(diff.filter_ok(|change| !change.is_directory()))?;
    let next = changes
        .last()
        .filter(|_| has_more)
        .map(|last| link("", &[("at", &new.commit.key.id.to_string()), ("after", &last.path)]));
    let rows = html! {
        @for change in &changes {
            @let side = old.as_ref().filter(|_| change.new.is_none()).unwrap_or(&new);
            tr {
                td.mono.wrap { a href=(file_link(&side.commit.key, "", &change.path)) { (change.path) } }
                td { (badge(match (change.old, change.new) { (None, _) => "added", (_, None) => "deleted", _ => "changed" })) }
                td { (change.old.iter().chain(&change.new).map(|item| size(item.size())).join(" → ")) }
            }
        }
    };
    let listing = if changes.is_empty() {
        empty("No changes", "This commit has the files of its parent.", "")
    } else {
        table(&["File", "Change", "Size"], rows)
    };
    page(
        ask,
        "/changes",
        Some(&new.commit),
        card("What this commit changed", html! {}, html! { (listing) (pager(next, "Next")) }),
    )
}
