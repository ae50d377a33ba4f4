use std::io::Write;

use anyhow::Result;
use clap::Args;
use itertools::Itertools;
use tusk_client::Client;
use tusk_proto::pfs::*;

use crate::{
    output::{self, Format},
    reference::Reference,
    session::Session,
    stale_output,
};

/// Larger files are only said to differ, since a line diff holds both in memory.
const MAX_TEXT_BYTES: i64 = 8 << 20;

/// Show what changed between two commits
#[derive(Args)]
pub struct Diff {
    #[arg(value_name = "REPO@REF[:PATH]")]
    new: Reference,
    /// [default: the same path in the parent commit]
    #[arg(value_name = "OLD_REPO@REF[:PATH]")]
    old: Option<Reference>,
    /// List the paths, with + for the new side and - for the old
    #[arg(long)]
    name_only: bool,
    /// Do not look inside subdirectories
    #[arg(short, long)]
    shallow: bool,
    /// The old side's project [default: the same]
    #[arg(long, value_name = "NAME")]
    old_project: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Diff {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let old_file = self
            .old
            .as_ref()
            .map(|old| old.file(self.old_project.as_deref().unwrap_or(project)))
            .transpose()?;
        let request = DiffFileRequest {
            new_file: Some(self.new.file(project)?),
            old_file,
            shallow: self.shallow,
        };
        for file in request.new_file.iter().chain(&request.old_file) {
            stale_output::print_notice(client, file);
        }
        let changes = client.stream(client.pfs().diff_file(request))?;
        if !self.name_only {
            return self.format.lines("", changes, |out, change| write_patch(client, out, change));
        }
        self.format.lines(
            "OP\tSIZE\tNAME",
            changes,
            |out, DiffFileResponse { new_file, old_file }| {
                for (sign, info) in [('-', old_file), ('+', new_file)]
                    .into_iter()
                    .filter_map(|(sign, info)| Some((sign, info?)))
                {
                    writeln!(out, "{sign}\t{}\t{}", output::size(info.size_bytes), info.path())?;
                }
                Ok(())
            },
        )
    }
}

/// The file's text, which for a missing file is empty. `None` if it is large or not text.
fn text(client: &Client, info: &Option<FileInfo>) -> Result<Option<String>> {
    let Some(info) = info else { return Ok(Some(String::new())) };
    if info.size_bytes > MAX_TEXT_BYTES {
        return Ok(None);
    }
    let request = GetFileRequest { file: info.file.clone(), ..Default::default() };
    let bytes: Vec<_> = client.stream(client.pfs().get_file(request))?.try_collect()?;
    Ok(String::from_utf8(bytes.concat()).ok().filter(|text| !text.contains('\0')))
}

fn write_patch(
    client: &Client,
    out: &mut dyn Write,
    DiffFileResponse { new_file, old_file }: DiffFileResponse,
) -> Result<()> {
    if new_file.iter().chain(&old_file).any(|info| info.file_type() == FileType::Dir) {
        return Ok(());
    }
    let [old_name, new_name] = [("a", &old_file), ("b", &new_file)].map(|(side, info)| {
        info.as_ref().map_or("/dev/null".into(), |info| format!("{side}{}", info.path()))
    });
    match (text(client, &old_file)?, text(client, &new_file)?) {
        (Some(old), Some(new)) => {
            let diff = similar::TextDiff::configure()
                .timeout(std::time::Duration::from_secs(2))
                .diff_lines(&old, &new);
            write!(out, "--- {old_name}\n+++ {new_name}\n{}", diff.unified_diff())?;
        }
        _ => writeln!(out, "Files {old_name} and {new_name} differ")?,
    }
    Ok(())
}
