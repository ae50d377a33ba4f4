//! The pipelines, as trees that grow from their sources.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use clap::Args;
use itertools::Itertools;
use tusk_proto::pps::*;

use crate::{output, pipeline::states, repo::Projects, session::Session};

/// Show which pipelines read which repos
#[derive(Args)]
pub struct Draw {
    /// As they were for this commit set
    #[arg(short, long, value_name = "ID")]
    commit: Option<String>,
    #[command(flatten)]
    projects: Projects,
}

#[derive(Default)]
struct Graph {
    readers: BTreeMap<String, BTreeSet<String>>,
    states: BTreeMap<String, String>,
    drawn: BTreeSet<String>,
}

impl Graph {
    fn draw(&mut self, name: &str, stem: &str, indent: &str) -> Result<()> {
        if !self.drawn.insert(name.into()) {
            return output::say(format_args!("{stem}{name} (as above)"));
        }
        output::say(format_args!(
            "{stem}{name}{}",
            self.states.get(name).map(|state| format!(" [{state}]")).unwrap_or_default()
        ))?;
        let readers = self.readers.remove(name).unwrap_or_default();
        for reader in &readers {
            let (stem, below) = if Some(reader) == readers.last() {
                ("└─▶ ", "    ")
            } else {
                ("├─▶ ", "│   ")
            };
            self.draw(reader, &format!("{indent}{stem}"), &format!("{indent}{below}"))?;
        }
        Ok(())
    }
}

impl Draw {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, active) = session.open()?;
        let request = ListPipelineRequest {
            projects: self.projects.list(active),
            commit_set: self.commit.map(|id| tusk_proto::pfs::CommitSet { id }),
            ..Default::default()
        };
        let name = |project: &str, name: &str| {
            if project == active { name.to_owned() } else { format!("{project}/{name}") }
        };
        let mut graph = Graph::default();
        for info in client.stream(client.pps().list_pipeline(request))? {
            let info = info?;
            let own = info
                .pipeline
                .iter()
                .map(|pipeline| name(pipeline.project_name(), &pipeline.name))
                .join("");
            for leaf in
                info.details.iter().flat_map(|details| &details.input).flat_map(Input::leaves)
            {
                let repo = leaf
                    .pfs
                    .iter()
                    .map(|pfs| name(&pfs.project, &pfs.repo))
                    .chain(leaf.cron.iter().map(|cron| name(&cron.project, &cron.repo)))
                    .join("");
                graph.readers.entry(repo).or_default().insert(own.clone());
            }
            graph.states.insert(own, states(&info));
        }
        let is_source =
            |name: &&String| !graph.readers.values().any(|readers| readers.contains(*name));
        let sources = graph
            .readers
            .keys()
            .chain(graph.states.keys())
            .filter(is_source)
            .unique()
            .cloned()
            .collect_vec();
        sources.iter().try_for_each(|source| graph.draw(source, "", ""))
    }
}
