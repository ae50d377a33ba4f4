//! `why`, `impact` and `verify`.

use std::num::NonZeroU64;

use anyhow::{Result, ensure};
use clap::Args;
use itertools::Itertools;
use tusk_proto::{pfs::File, v1::*};

use crate::{
    output::{self, Format, count, one_line},
    reference::{Reference, commit_name, project_name, repo_name},
    session::Session,
};

fn file_name(file: &File, active: &str) -> String {
    let commit = file.commit.clone().unwrap_or_default();
    let project = Some(project_name(&commit.repo))
        .filter(|project| project != active)
        .map(|project| project + "/");
    one_line(&format!("{}{}:{}", project.unwrap_or_default(), commit_name(&commit), file.path))
}

fn check_whole(gaps: usize) -> Result<()> {
    ensure!(gaps == 0, "This answer is not whole: it has {}, marked with `!`.", count(gaps, "gap"));
    Ok(())
}

/// Show what a file was made from, and by which code, back to the sources
#[derive(Args)]
pub struct Why {
    #[arg(value_name = "REPO@REF:PATH")]
    file: Reference,
    /// Follow this many of a datum's inputs, or of a directory's files
    #[arg(long, value_name = "N", default_value = "5")]
    fan_in: NonZeroU64,
    /// Follow them all
    #[arg(long, conflicts_with = "fan_in")]
    all: bool,
    #[command(flatten)]
    format: Format,
}

fn describe_maker(maker: &Maker) -> [String; 2] {
    let datum = maker.datum.clone().unwrap_or_default();
    let job = datum.job.unwrap_or_default();
    let (version, place) = match maker.pipeline_version {
        0 => Default::default(),
        number if !maker.environment.is_empty() => {
            (format!(" v{number}"), format!(", on the host, environment {:.12}", maker.environment))
        }
        number if maker.image_id.is_empty() => (format!(" v{number}"), ", on the host".into()),
        number => (format!(" v{number}"), format!(", image {} ({})", maker.image, maker.image_id)),
    };
    [
        format!(
            "made by {}{version} in job {}, code {:.12}{place}",
            job.pipeline.unwrap_or_default().name,
            job.id,
            maker.code_digest
        ),
        format!("datum {}", datum.id),
    ]
}

impl Why {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = WhyRequest {
            file: Some(self.file.file(project)?),
            fan_in: if self.all { 0 } else { self.fan_in.get() },
        };
        let mut gaps = 0;
        let nodes = client.stream(client.tusk().why(request))?.inspect(|node| {
            gaps += usize::from(node.as_ref().is_ok_and(|node| !node.gap.is_empty()))
        });
        self.format.lines("", nodes, |out, node| {
            let (indent, size) =
                ("    ".repeat(node.depth as usize), output::size(node.size_bytes as i64));
            let stem = indent.get(4..).map(|outer| format!("{outer}  ← ")).unwrap_or_default();
            let Some(file) = &node.file else {
                let more = if node.omitted > 0 {
                    count(node.omitted, "more input")
                } else {
                    "more files".into()
                };
                return Ok(writeln!(out, "{stem}… {more} ({size}); --all lists them")?);
            };
            let is_renamed = !node.input.is_empty()
                && file.commit.as_ref().is_some_and(|commit| repo_name(&commit.repo) != node.input);
            let remarks = [
                Some(size),
                is_renamed.then(|| format!("as {}", node.input)),
                node.is_repeat.then(|| "see above".into()),
            ];
            writeln!(
                out,
                "{stem}{} ({})",
                file_name(file, project),
                remarks.into_iter().flatten().join(", ")
            )?;
            let notes = node
                .maker
                .iter()
                .filter(|_| !node.is_repeat)
                .flat_map(describe_maker)
                .chain((!node.gap.is_empty()).then(|| format!("! {}", node.gap)));
            notes
                .into_iter()
                .try_for_each(|note| Ok(writeln!(out, "{indent}  {}", one_line(&note))?))
        })?;
        check_whole(gaps)
    }
}

/// List the files that were made from a file or directory, through all pipelines
#[derive(Args)]
pub struct Impact {
    #[arg(value_name = "REPO@REF:PATH")]
    file: Reference,
    #[command(flatten)]
    format: Format,
}

impl Impact {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let mut gaps = 0;
        let effects =
            client.stream(client.tusk().impact(self.file.file(project)?))?.inspect(|effect| {
                gaps += usize::from(effect.as_ref().is_ok_and(|effect| !effect.gap.is_empty()))
            });
        self.format.lines("SIZE\tNAME", effects, |out, Effect { file, size_bytes, gap }| {
            let file = file.unwrap_or_default();
            Ok(match gap.is_empty() {
                true => writeln!(
                    out,
                    "{}\t{}",
                    output::size(size_bytes as i64),
                    file_name(&file, project)
                ),
                false => {
                    writeln!(out, "!\t{}: {gap}", repo_name(&file.commit.unwrap_or_default().repo))
                }
            }?)
        })?;
        check_whole(gaps)
    }
}

/// Run a job's datums again without publishing, and name the outputs that differ
#[derive(Args)]
#[command(
    after_help = "The code really runs, so what it does beside writing its output happens again."
)]
pub struct Verify {
    #[arg(value_name = "PIPELINE@JOB")]
    job: Reference,
    /// Only this many datums, drawn at random
    #[arg(long, value_name = "N")]
    sample: Option<NonZeroU64>,
    #[command(flatten)]
    format: Format,
}

impl Verify {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = VerifyRequest {
            job: Some(self.job.resolved_job(client, project)?),
            sample: self.sample.map_or(0, u64::from),
        };
        let (meter, mut counts) = (crate::progress::Meter::new("", true), [0u64; 3]);
        let mut verdicts = client.stream(client.tusk().verify(request))?.inspect(|verdict| {
            let Ok(verdict) = verdict else { return };
            counts[if !verdict.unchecked.is_empty() {
                2
            } else {
                usize::from(verdict.differing_count > 0 || !verdict.failure.is_empty())
            }] += 1;
            meter.show(|| format!("checked {}", count(counts.iter().sum::<u64>(), "datum")));
        });
        let printed = self.format.lines("", verdicts.by_ref(), |out, verdict| {
            let more = verdict.differing_count - verdict.differing.len() as u64;
            let findings = verdict
                .differing
                .iter()
                .map(|path| format!("{path} differs"))
                .chain((more > 0).then(|| format!("{more} more differ")));
            let troubles = [("it failed", &verdict.failure), ("not checked", &verdict.unchecked)]
                .into_iter()
                .filter(|(_, why)| !why.is_empty());
            findings.chain(troubles.map(|(what, why)| format!("{what}: {why}"))).try_for_each(
                |finding| {
                    Ok(writeln!(out, "{}", one_line(&format!("{}: {finding}", verdict.inputs)))?)
                },
            )
        });
        output::even_if_unread(printed)?;
        verdicts.try_for_each(|verdict| verdict.map(drop))?;
        drop(meter);
        let [same, other, unchecked] = counts;
        ensure!(
            other + unchecked == 0,
            "Of {}, {same} gave the same output, {other} did not, and {unchecked} could not be checked.",
            count(same + other + unchecked, "datum")
        );
        output::note(format_args!("{} gave the same output.", count(same, "datum")));
        Ok(())
    }
}
