//! What a change would do.

use std::io::Write;

use anyhow::Result;
use clap::Args;
use itertools::Itertools;
use tusk_proto::v1::{pipeline_result::Change, submit_options::Mode, *};

use crate::{
    output::{self, Format, one_line},
    session::Session,
    specs::{self, Sources},
};

/// Show what `apply` would change and run, and change nothing
#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    sources: Sources,
    /// As `apply --reprocess` would
    #[arg(long)]
    reprocess: bool,
    #[command(flatten)]
    format: Format,
}

impl Plan {
    pub fn run(self, session: &Session) -> Result<()> {
        let options = SubmitOptions {
            mode: Mode::Apply.into(),
            reprocess: self.reprocess,
            dry_run: true,
            plan: true,
            retry: false,
        };
        print(&self.format, specs::send(session, &self.sources.load(Some(session))?, options)?)
    }
}

fn yaml(json: &str) -> Result<String> {
    Ok(serde_saphyr::to_string(&serde_json::from_str::<serde_json::Value>(json)?)?)
}

fn write_change(out: &mut dyn Write, name: &str, result: &PipelineResult) -> Result<()> {
    let environment_note = format!("  ~ environment: {}", one_line(&result.environment_changes));
    let is_environment_changed = !result.environment_changes.is_empty();
    match result.change() {
        Change::Unchanged if is_environment_changed => {
            return Ok(writeln!(out, "{name}: its environment has changed\n{environment_note}")?);
        }
        Change::Unchanged => return Ok(writeln!(out, "{name}: unchanged")?),
        Change::Created => return Ok(writeln!(out, "{name}: would be created")?),
        Change::Updated => writeln!(out, "{name}: would be updated to version {}", result.version)?,
    }
    if is_environment_changed {
        writeln!(out, "{environment_note}")?;
    }
    let (old, new) = (yaml(&result.old_spec_json)?, yaml(&result.effective_spec_json)?);
    let diff =
        similar::TextDiff::from_lines(&old, &new).unified_diff().context_radius(1).to_string();
    let code = result.changed_code.iter().map(|path| format!("~ code {path}"));
    Ok(diff
        .lines()
        .filter(|line| !line.starts_with("@@"))
        .map(String::from)
        .chain(code)
        .try_for_each(|line| writeln!(out, "  {}", one_line(&line)))?)
}

fn describe(forecast: &Forecast) -> String {
    let Forecast { to_run, from_cache, unchanged, removed, .. } = forecast;
    let time = match forecast.estimate.and_then(|estimate| estimate.try_into().ok()) {
        _ if *to_run == 0 => String::new(),
        None => "; no datum has been timed yet".into(),
        time => format!("; about {}", output::duration(time)),
    };
    match (forecast.unknown.as_str(), forecast.failure.as_str()) {
        ("", "") => format!(
            "{to_run} to run, {from_cache} from the cache, {unchanged} unchanged, {removed} removed{time}"
        ),
        ("", why) => format!("its job would not succeed: {why}"),
        (why, _) => format!("its datums cannot be counted yet: {why}"),
    }
}

pub fn print(format: &Format, response: SubmitResponse) -> Result<()> {
    format.lines(
        "",
        [anyhow::Ok(response)].into_iter(),
        |out, SubmitResponse { pipelines, forecasts, .. }| {
            for pipeline in forecasts
                .iter()
                .map(|forecast| &forecast.pipeline)
                .chain(pipelines.iter().map(|result| &result.pipeline))
                .unique()
            {
                let name = pipeline.clone().unwrap_or_default().name;
                let result = pipelines.iter().find(|result| result.pipeline == *pipeline);
                match result {
                    Some(result) => write_change(out, &name, result)?,
                    None => writeln!(out, "{name}: downstream")?,
                }
                let forecast = forecasts.iter().find(|forecast| forecast.pipeline == *pipeline);
                let description = match (forecast, result) {
                    (Some(forecast), _) => describe(forecast),
                    (None, Some(result)) if !result.job_id.is_empty() && !result.job_ended => {
                        format!("job {} is unfinished, and would continue", result.job_id)
                    }
                    (None, _) => "no new job".into(),
                };
                writeln!(out, "  {}", one_line(&description))?;
            }
            Ok(())
        },
    )
}
