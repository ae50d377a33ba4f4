//! `merge branch` and `revert commit`.

use anyhow::{Result, bail};
use clap::Args;
use itertools::Itertools;
use tusk_proto::v1::*;

use crate::{
    output::{self, Format, count},
    reference::{Reference, commit_name},
    session::Session,
};

#[derive(Args)]
struct Settling {
    /// Where both sides have changed a path, keep what the branch has
    #[arg(long, conflicts_with = "theirs")]
    ours: bool,
    /// Where both sides have changed a path, take what is coming in
    #[arg(long)]
    theirs: bool,
    /// The new commit's description
    #[arg(short, long, default_value = "", hide_default_value = true)]
    message: String,
    #[command(flatten)]
    format: Format,
}

impl Settling {
    fn prefer(&self) -> i32 {
        if self.ours {
            Side::Ours
        } else if self.theirs {
            Side::Theirs
        } else {
            Side::Neither
        }
        .into()
    }

    fn report(&self, merged: &Merged) -> Result<()> {
        let is_blocked = merged.conflict_count > 0 && !self.ours && !self.theirs;
        let more = Some(merged.conflict_count - merged.conflicts.len() as u64)
            .filter(|more| *more > 0)
            .map(|more| format!("and {more} more"));
        let printed = self.format.fields(merged, |merged| {
            vec![
                (
                    "Commit",
                    merged.commit.as_ref().map_or(
                        if is_blocked { "" } else { "none, since there is nothing to do" }.into(),
                        commit_name,
                    ),
                ),
                (
                    "Changed Files",
                    merged.commit.iter().map(|_| merged.changed_files.to_string()).collect(),
                ),
                (
                    if is_blocked { "Conflicts" } else { "Settled" },
                    merged
                        .conflicts
                        .iter()
                        .chain(&more)
                        .map(|path| format!("\n  {}", output::one_line(path)))
                        .join(""),
                ),
            ]
        });
        output::even_if_unread(printed)?;
        if is_blocked {
            bail!(
                "Both sides have changed {}, so nothing was done. Make them agree, or add --ours or --theirs.",
                count(merged.conflict_count, "path")
            );
        }
        Ok(())
    }
}

/// Bring one branch's changes into another, deletes included. No bytes move
#[derive(Args)]
pub struct Merge {
    #[arg(value_name = "REPO@SOURCE")]
    source: Reference,
    /// The branch that gets the new commit
    #[arg(long, value_name = "BRANCH")]
    into: String,
    /// Merge as if the two had nothing in common, which deletes no file
    #[arg(long)]
    no_base: bool,
    #[command(flatten)]
    settling: Settling,
}

impl Merge {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = MergeRequest {
            source: Some(self.source.commit(project)?),
            into: self.into,
            prefer: self.settling.prefer(),
            no_base: self.no_base,
            description: self.settling.message.clone(),
        };
        self.settling.report(&client.call(client.tusk().merge(request))?)
    }
}

/// Undo one commit's changes with a new commit
#[derive(Args)]
pub struct Revert {
    #[arg(value_name = "REPO@REF")]
    commit: Reference,
    /// The branch that gets the new commit [default: the one in REF, or else the commit's own]
    #[arg(long, default_value = "", hide_default_value = true)]
    branch: String,
    #[command(flatten)]
    settling: Settling,
}

impl Revert {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = RevertRequest {
            commit: Some(self.commit.commit(project)?),
            branch: self.branch,
            prefer: self.settling.prefer(),
            description: self.settling.message.clone(),
        };
        self.settling.report(&client.call(client.tusk().revert(request))?)
    }
}
