//! A project's DAG, pipelines and repos.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use maud::{Markup, html};
use tusk_pfs::{Repo, RepoKey};
use tusk_pps::{Error, Pipelines, Status};

use super::{
    Ask, PAGE,
    chrome::{Page, card, empty, pager, table},
    graph::{Graph, Node},
    words::*,
};
use crate::failure::Outcome;

struct Member {
    repo: Repo,
    size: u64,
    /// For a pipeline.
    status: Option<Status>,
    inputs: Vec<RepoKey>,
}

/// A pipeline that is well shows its last job's state.
pub fn state_of(status: &Status) -> String {
    match (status.state_name(), &status.last_job) {
        (state, Some(job)) if ["running", "standby"].contains(&&*state) => job.state.name(),
        (state, _) => state,
    }
}

impl Member {
    fn link(&self) -> String {
        if self.status.is_some() {
            pipeline_link(&self.repo.key)
        } else {
            repo_link(&self.repo.key)
        }
    }

    fn node(&self) -> Node {
        let node =
            Node { title: self.repo.key.name.clone(), link: Some(self.link()), ..Node::default() };
        let Some(status) = &self.status else {
            return Node {
                detail: format!("repo · {}", size(self.size)),
                look: "repo".into(),
                ..node
            };
        };
        let (state, job) = (state_of(status), status.last_job.as_ref());
        let counts = job
            .filter(|job| job.progress.total > 0)
            .map(|job| (done(job.progress), job.progress.total));
        Node {
            detail: counts
                .iter()
                .map(|(done, total)| format!(" · {} / {}", number(*done), number(*total)))
                .fold(state.clone(), |text, counts| text + &counts),
            progress: counts
                .filter(|_| job.is_some_and(|job| !job.has_ended()))
                .map(|(done, total)| done as f64 / total as f64),
            look: state,
            ..node
        }
    }
}

fn members(Ask { call, names, .. }: &Ask) -> Outcome<BTreeMap<RepoKey, Member>> {
    let mut members = BTreeMap::new();
    let repos = call.pfs.read(|view| view.repos())?.into_iter();
    for repo in repos.filter(|repo| {
        repo.key.project == names.project && repo.key.is_user() && call.reads(&repo.key)
    }) {
        let key = repo.key.clone();
        let (size, version) = call.pfs.read(|view| {
            let version = view
                .find_pipeline(&key)?
                .map(|pipeline| view.version(&key, pipeline.version))
                .transpose()?;
            Ok::<_, Error>((view.repo_size(&key)?, version))
        })?;
        let status = version.as_ref().and_then(|_| call.status(&key).ok());
        members.insert(
            key,
            Member {
                repo,
                size,
                status,
                inputs: version
                    .map(|version| version.input_repos())
                    .transpose()?
                    .unwrap_or_default(),
            },
        );
    }
    Ok(members)
}

/// Those whose name has the text, with all that is upstream or downstream of them.
fn around<'a>(members: &'a BTreeMap<RepoKey, Member>, text: &str) -> BTreeSet<&'a RepoKey> {
    let edges = members
        .iter()
        .flat_map(|(key, member)| member.inputs.iter().map(move |input| [input, key]))
        .collect_vec();
    let reach = |[from, to]: [usize; 2]| {
        let mut next = members
            .keys()
            .filter(|key| key.name.to_lowercase().contains(&text.trim().to_lowercase()))
            .collect_vec();
        let mut reached = BTreeSet::new();
        while let Some(key) = next.pop() {
            if reached.insert(key) {
                next.extend(edges.iter().filter(|edge| edge[from] == key).map(|edge| edge[to]));
            }
        }
        reached
    };
    &reach([0, 1]) | &reach([1, 0])
}

fn draw(members: &BTreeMap<RepoKey, Member>, shown: &BTreeSet<&RepoKey>) -> Markup {
    let mut graph = Graph::default();
    let elsewhere = |key: &RepoKey| Node {
        title: key.to_string(),
        detail: "input".into(),
        link: Some(repo_link(key)),
        look: "repo".into(),
        progress: None,
    };
    let places: BTreeMap<_, _> = shown
        .iter()
        .map(|key| (*key, graph.add(members.get(key).map_or_else(|| elsewhere(key), Member::node))))
        .collect();
    for (key, place) in &places {
        members
            .get(key)
            .into_iter()
            .flat_map(|member| &member.inputs)
            .filter_map(|input| places.get(input))
            .for_each(|input| graph.join(*input, *place));
    }
    graph.draw("The project's repos and pipelines")
}

fn row(member: &Member) -> Markup {
    let job = member.status.as_ref().and_then(|status| status.last_job.as_ref());
    html! {
        tr {
            td { a.strong href=(member.link()) { (member.repo.key.name) } }
            td { @if let Some(status) = &member.status { (badge(&state_of(status))) } @else { span.muted { "repo" } } }
            td { @if let Some(job) = job { a href=(job_link(&job.key)) { (ago(job.created)) } } }
            td { @if let Some(job) = job { (progress(job)) } }
            td { a href=(repo_link(&member.repo.key)) { (size(member.size)) } }
        }
    }
}

pub fn show(ask: &Ask) -> Outcome<Page> {
    let (members, focus, project) = (members(ask)?, &ask.options.focus, &ask.names.project);
    let shown = around(&members, focus);
    let rest = members
        .values()
        .filter(|member| {
            shown.contains(&member.repo.key) && member.repo.key.name > ask.options.after
        })
        .collect_vec();
    let next = rest
        .get(PAGE)
        .map(|_| link("", &[("focus", focus), ("after", &rest[PAGE - 1].repo.key.name)]));
    let failing = members
        .values()
        .filter(|member| {
            member
                .status
                .as_ref()
                .is_some_and(|status| ["failure", "crashing"].contains(&&*state_of(status)))
        })
        .collect_vec();
    let pipelines = members.values().filter(|member| member.status.is_some()).count();
    let body = html! {
        div.heading {
            div { p.kind { "Project" } h1 { (project) } }
            @if !members.is_empty() {
                form.row role="search" {
                    input type="search" name="focus" value=(focus) placeholder="Focus on a name" aria-label="Focus on a repo or pipeline";
                    button { "Focus" }
                }
            }
        }
        div #live data-live {
            @if !failing.is_empty() {
                p.notice.failure { "Failing: " @for member in failing.iter().take(PAGE) { a href=(member.link()) { (member.repo.key.name) } " " } }
            }
            @if members.is_empty() {
                section.card { (empty("Nothing here yet", "Put some files in a repo, and give them a pipeline.",
                    "tusk create repo photos\ntusk put file -r photos@master:/ -f ./photos\ntusk apply -f pipeline.yaml")) }
            } @else if shown.is_empty() {
                section.card { (empty("No name matches", "Clear the search to see the whole project.", "")) }
            } @else {
                (card("DAG", html! { span.muted { "Pipelines: " (pipelines) " · Source repos: " (members.len() - pipelines) } }, draw(&members, &shown)))
                (card("Pipelines and repos", html! {}, html! {
                    (table(&["Name", "State", "Last job", "Datums", "Files"], html! { @for member in rest.iter().take(PAGE) { (row(member)) } }))
                    (pager(next, "Next"))
                }))
            }
        }
    };
    ask.page(project, body)
}
