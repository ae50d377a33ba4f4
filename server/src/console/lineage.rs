//! A picture of where a file comes from, and of what was made from it.

use std::{collections::HashMap, path::Path};

use maud::html;
use tusk_pfs::{CommitKey, Snapshot};
use tusk_pps::{Effect, Error};

use super::{
    Ask,
    chrome::Page,
    files::{self, name_of, trail},
    graph::{Graph, Node},
    repos,
    words::*,
};
use crate::failure::Outcome;

const FAN_IN: usize = 4;
/// In each direction.
const MAX_STEPS: usize = 100;
/// Most files of a large output are not drawn, but each takes time.
const MAX_EFFECTS: usize = 5000;

enum Halt {
    Full,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

#[derive(Default)]
struct Picture {
    graph: Graph,
    files: HashMap<(CommitKey, String), usize>,
    /// What the picture lacks.
    gaps: Vec<String>,
}

fn step(steps: &mut usize) -> Result<(), Halt> {
    *steps += 1;
    if *steps > MAX_STEPS { Err(Halt::Full) } else { Ok(()) }
}

impl Picture {
    fn file(&mut self, commit: &CommitKey, path: &str) -> usize {
        *self.files.entry((commit.clone(), path.into())).or_insert_with(|| {
            self.graph.add(Node {
                title: name_of(path).into(),
                detail: format!("{}@{}", commit.repo.name, short(commit.id)),
                link: Some(file_link(commit, "", path)),
                look: "repo".into(),
                progress: None,
            })
        })
    }

    fn job(&mut self, job: &CommitKey, detail: String, datum: &str) -> usize {
        let link = Some(link(&job_link(job), &[("datum", datum)]));
        self.graph.add(Node {
            title: job.repo.name.clone(),
            detail,
            link,
            look: "step".into(),
            progress: None,
        })
    }

    fn note(&mut self, walked: Result<(), Halt>, command: &str) -> Outcome<()> {
        match walked {
            Err(Halt::Failed(error)) => return Err(error.into()),
            Err(Halt::Full) => {
                self.gaps.push(format!("This is only the start. `tusk {command}` lists all."))
            }
            Ok(()) => {}
        }
        Ok(())
    }

    fn add_sources(
        &mut self,
        Ask { call, .. }: &Ask,
        snapshot: &Snapshot,
        path: &str,
    ) -> Outcome<()> {
        // At each depth, the node that the next deeper ones lead to.
        let (mut targets, mut makers, mut steps) = (Vec::new(), HashMap::new(), 0);
        let walked = call.why(&call.caller, snapshot, path, FAN_IN, &mut |origin| {
            step(&mut steps)?;
            targets.truncate(origin.depth as usize);
            let node = match &origin.file {
                Some(file) => self.file(&file.commit, &file.path),
                None => self.graph.add(Node {
                    title: "more files".into(),
                    detail: size(origin.size),
                    look: "more".into(),
                    ..Node::default()
                }),
            };
            targets.last().into_iter().for_each(|target| self.graph.join(node, *target));
            let maker = origin.maker.map(|maker| {
                let detail = format!(
                    "job {}{}",
                    short(maker.job.id),
                    maker
                        .version
                        .map(|version| format!(" · v{}", version.number))
                        .unwrap_or_default()
                );
                *makers
                    .entry((maker.job.clone(), maker.datum))
                    .or_insert_with(|| self.job(&maker.job, detail, &maker.datum.to_string()))
            });
            maker.into_iter().for_each(|maker| self.graph.join(maker, node));
            targets.push(maker.unwrap_or(node));
            self.gaps.extend(Some(origin.gap).filter(|gap| !gap.is_empty()));
            Ok(())
        });
        self.note(walked, "why --all")
    }

    fn add_results(
        &mut self,
        Ask { call, .. }: &Ask,
        snapshot: &Snapshot,
        path: &str,
    ) -> Outcome<()> {
        let start = self.file(&snapshot.commit.key, path);
        // The nodes of each commit, with their paths unless they stand for the rest.
        let mut made =
            HashMap::from([(snapshot.commit.key.clone(), vec![(start, Some(path.to_owned()))])]);
        let (mut jobs, most, mut effects) =
            (HashMap::new(), self.graph.nodes.len() + MAX_STEPS, 0..MAX_EFFECTS);
        let walked = call.impact(&call.caller, snapshot, path, &mut |effect| {
            effects.next().filter(|_| self.graph.nodes.len() < most).ok_or(Halt::Full)?;
            match effect {
                Effect::Gap(repo, why) => self.gaps.push(format!("{}: {why}", repo.name)),
                Effect::Read { job, input, path } => {
                    let job = *jobs.entry(job).or_insert_with_key(|job| {
                        self.job(job, format!("job {}", short(job.id)), "")
                    });
                    let files = made.get(&input).map_or(&[][..], Vec::as_slice);
                    let is_read = |file: &str| {
                        Path::new(file).starts_with(&path) || Path::new(&path).starts_with(file)
                    };
                    let mut read = files
                        .iter()
                        .filter(|(_, file)| file.as_deref().is_some_and(is_read))
                        .peekable();
                    let rest = files.last().filter(|_| read.peek().is_none());
                    read.chain(rest).for_each(|(file, _)| self.graph.join(*file, job));
                }
                Effect::File { commit, path, .. } => {
                    let own = made.entry(commit.clone()).or_default();
                    own.extend(match own.len() {
                        ..FAN_IN => Some((self.file(&commit, &path), Some(path))),
                        FAN_IN => Some((
                            self.graph.add(Node {
                                title: "more files".into(),
                                detail: commit.repo.name.clone(),
                                look: "more".into(),
                                ..Node::default()
                            }),
                            None,
                        )),
                        _ => None,
                    });
                    if let Some((job, (file, _))) = jobs.get(&commit).zip(own.last()) {
                        self.graph.join(*job, *file);
                    }
                }
            }
            Ok(())
        });
        self.graph.nodes[start].look = "repo focus".into();
        self.note(walked, "impact")
    }
}

pub fn show(ask: &Ask) -> Outcome<Page> {
    let ((snapshot, path, _), mut picture) = (files::find(ask)?, Picture::default());
    picture.add_sources(ask, &snapshot, &path)?;
    picture.add_results(ask, &snapshot, &path)?;
    picture.gaps.dedup();
    let body = html! {
        @for gap in &picture.gaps { p.notice { (brief(gap)) } }
        section.card {
            header { (trail(&snapshot.commit.key, &path)) span.muted { "Lineage, from the sources on the left to the results on the right" } }
            (picture.graph.draw("Lineage"))
            @if picture.graph.nodes.len() == 1 && picture.gaps.is_empty() { footer.muted { "This is a source, and no pipeline has made anything from it." } }
        }
    };
    repos::page(ask, "/lineage", Some(&snapshot.commit), body)
}
