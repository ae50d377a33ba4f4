//! The flags that select which local files are uploaded, and the report of what was excluded.

use std::path::Path;

use anyhow::Result;
use clap::Args;
use tusk_client::ignore_rules::{ExcludedPaths, IgnorePatterns};

use crate::output::{self, count, one_line};

#[derive(Args)]
pub struct IgnoreFlags {
    /// Do not upload files and directories that match this gitignore pattern
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Vec<String>,
    /// Upload what matches this gitignore pattern even if it is excluded, as .git and .env are by default
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
}

impl IgnoreFlags {
    pub fn compile_patterns(&self) -> Result<IgnorePatterns> {
        Ok(IgnorePatterns::new(&self.include, &self.exclude)?)
    }
}

/// Collects the notes about excluded files, which are printed after the progress display has ended.
#[derive(Default)]
pub struct ExclusionReport {
    lines: Vec<String>,
    /// How many files a mirror removes from its repo because they are excluded.
    pub removed_file_count: u64,
}

impl ExclusionReport {
    pub fn add_source(&mut self, source: &Path, excluded: &ExcludedPaths) {
        if excluded.count == 0 {
            return;
        }
        let mut line =
            format!("Excluded from {}: {}", source.display(), excluded.examples.join(", "));
        if excluded.count > excluded.examples.len() {
            line += &format!(" and {} more", excluded.count - excluded.examples.len());
        }
        if !self.lines.contains(&line) {
            self.lines.push(line);
        }
    }

    pub fn print_notes(&self) {
        for line in &self.lines {
            output::note(format_args!("{} (to upload: --include PATTERN)", one_line(line)));
        }
        if self.removed_file_count > 0 {
            output::note(format_args!(
                "The new commit omits {} that the previous commit has.",
                count(self.removed_file_count, "excluded file")
            ));
        }
    }
}
