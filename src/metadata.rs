use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use tusk_client::Client;
use tusk_proto::{
    metadata::{self as api, edit::*},
    pfs::*,
    pps,
};

use crate::{reference::Reference, session::Session};

/// Change the keys and values that are attached to things, all or none
#[derive(Args)]
#[command(
    override_usage = "tusk edit metadata (TYPE [PROJECT/]NAME OP DATA)...",
    after_help = "TYPE is cluster (whose NAME is .), project, repo, branch, commit or pipeline.\nOP DATA is `add k=v`, `edit k=v`, `delete k`, or `replace` with JSON or `k=v;k2=v2`."
)]
pub struct Edit {
    #[arg(required = true, hide = true)]
    words: Vec<String>,
}

fn project(name: &str) -> ProjectPicker {
    ProjectPicker { picker: Some(project_picker::Picker::Name(name.into())) }
}

fn repo(repo: Repo) -> RepoPicker {
    RepoPicker {
        picker: Some(repo_picker::Picker::Name(repo_picker::RepoName {
            project: Some(project(repo.project_name())),
            name: repo.name,
            r#type: repo.r#type,
        })),
    }
}

fn target(client: &Client, active: &str, kind: &str, name: &str) -> Result<Target> {
    let (own, rest) = name.split_once('/').unwrap_or((active, name));
    let reference = || rest.parse::<Reference>();
    Ok(match kind {
        "cluster" => Target::Cluster(api::ClusterPicker {}),
        "project" => Target::Project(project(name)),
        "repo" => Target::Repo(repo(reference()?.only_repo(own)?)),
        "branch" => {
            let branch = reference()?.branch(own)?;
            Target::Branch(BranchPicker {
                picker: Some(branch_picker::Picker::Name(branch_picker::BranchName {
                    repo: branch.repo.map(repo),
                    name: branch.name,
                })),
            })
        }
        "commit" => {
            let commit = client
                .call(client.pfs().inspect_commit(InspectCommitRequest {
                    commit: Some(reference()?.commit(own)?),
                    wait: 0,
                }))?
                .commit
                .unwrap_or_default();
            Target::Commit(CommitPicker {
                picker: Some(commit_picker::Picker::Id(commit_picker::CommitByGlobalId {
                    repo: commit.repo.map(repo),
                    id: commit.id,
                })),
            })
        }
        "pipeline" => Target::Pipeline(pps::PipelinePicker {
            picker: Some(pps::pipeline_picker::Picker::Name(pps::pipeline_picker::PipelineName {
                project: Some(project(own)),
                name: rest.into(),
            })),
        }),
        _ => bail!(
            "{kind:?} has no metadata; write cluster, project, repo, branch, commit or pipeline"
        ),
    })
}

fn op(verb: &str, data: &str) -> Result<Op> {
    let pair = |text: &str| {
        text.split_once('=')
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .with_context(|| format!("{text:?} is not KEY=VALUE"))
    };
    Ok(match verb {
        "add" => pair(data).map(|(key, value)| Op::AddKey(AddKey { key, value }))?,
        "edit" => pair(data).map(|(key, value)| Op::EditKey(EditKey { key, value }))?,
        "delete" => Op::DeleteKey(DeleteKey { key: data.into() }),
        "replace" if data.is_empty() => {
            bail!("`replace` has no data; to remove all metadata, write `replace '{{}}'`")
        }
        "replace" if data.starts_with('{') => Op::Replace(Replace {
            replacement: serde_json::from_str(data)
                .context("the JSON must be an object of strings")?,
        }),
        "replace" => Op::Replace(Replace {
            replacement: data.split_terminator(';').map(pair).try_collect()?,
        }),
        _ => bail!("{verb:?} is no edit; write add, edit, delete or replace"),
    })
}

impl Edit {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, active) = session.open()?;
        ensure!(
            self.words.len().is_multiple_of(4),
            "each edit has four words, as in `repo images add owner=vision`"
        );
        let edit = |(kind, name, verb, data): (&String, &String, &String, &String)| {
            anyhow::Ok(api::Edit {
                op: Some(op(verb, data)?),
                target: Some(target(client, active, kind, name)?),
            })
        };
        let edits = self.words.iter().tuples().map(edit).try_collect()?;
        Ok(client
            .call(client.metadata().edit_metadata(api::EditMetadataRequest { edits }))
            .map(drop)?)
    }
}
