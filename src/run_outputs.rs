//! Writes the outputs of `tusk run`.

use std::{collections::HashMap, io::Write, path::Path};

use anyhow::{Context, Result, bail};
use tusk_client::{Client, run_directories::RunDirectories, unmatched_input::PipelineRun};
use tusk_proto::{pfs::Commit, pps::JobState, v1::FetchRequest};

use crate::{
    output::{self, count},
    progress::Meter,
    run::Binding,
};

/// Writes the output of each pipeline in `outputs` whose job in `runs` has succeeded. All outputs
/// are checked before the first is written.
pub fn write_outputs(
    client: &Client,
    directories: &RunDirectories,
    outputs: &[Binding],
    runs: &HashMap<&str, PipelineRun>,
    allow_empty: bool,
) -> Result<()> {
    let mut planned_outputs = Vec::new();
    for binding @ Binding { name, folder } in outputs {
        let run = runs.get(name.as_str());
        let Some(run) = run.filter(|run| run.job.state() == JobState::JobSuccess) else { continue };
        let commit = run.job.output_commit.clone().unwrap_or_default();
        if folder == Path::new("-") {
            planned_outputs.push((binding, commit, None));
            continue;
        }

        let pull = directories.build_pull(commit.clone(), run.is_new_job, folder)?;
        let plan =
            client.plan_pull(pull).with_context(|| format!("--out {name} is not written"))?;
        let removal_count = plan.get_removal_count();
        if removal_count > 0
            && !allow_empty
            && let Some(reason) = client.find_unmatched_input(name, runs)?
        {
            bail!(
                "--out {name} is not written: {reason}, so {} would be removed from {}; correct \
                 the spec, or add --allow-empty",
                count(removal_count, "file"),
                folder.display()
            );
        }
        planned_outputs.push((binding, commit, Some(plan)));
    }

    for (Binding { name, folder }, commit, plan) in planned_outputs {
        let Some(plan) = plan else {
            output::even_if_unread(print_files(client, name, commit))?;
            continue;
        };
        let meter = Meter::new("wrote", true);
        let pulled = client.execute_pull(plan, &|files, bytes| meter.add(files, bytes))?;
        drop(meter);
        output::say(format_args!(
            "{} has {} from {name} ({} written, {} removed)",
            folder.display(),
            count(pulled.files, "file"),
            pulled.written,
            pulled.removed
        ))?;
    }
    Ok(())
}

fn print_files(client: &Client, name: &str, commit: Commit) -> Result<()> {
    let mut out = output::stdout();
    for message in client.stream(
        client.tusk().fetch(FetchRequest { commit: Some(commit), paths: vec!["/".into()] }),
    )? {
        for piece in message?.pieces {
            if !piece.path.is_empty() {
                writeln!(out, "\n==> {name}:{} <==", piece.path)?;
            }
            out.write_all(&piece.data)?;
        }
    }
    Ok(out.flush()?)
}
