//! Reads spec files, and sends their specs with their code.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tusk_client::{Error, Submission, ignore_rules::IgnorePatterns, walk::Walk};
use tusk_pps::spec::{self, Spec};
use tusk_proto::v1::Piece;
use tusk_remote::{Fetched, Policy};

use crate::{defaults, ignore_flags::ExclusionReport, session::Session};

/// Reads UTF-8, or UTF-16 with a byte order mark, from a file or from stdin if the path is `-`.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(Error::reading(path))?)
    };
    let mut bytes = Vec::new();
    source
        .take(max_bytes.saturating_add(1))
        .read_to_end(&mut bytes)
        .map_err(Error::reading(path))?;
    ensure!(
        bytes.len() as u64 <= max_bytes,
        "{} is over the limit of {} MiB",
        path.display(),
        max_bytes >> 20
    );
    decode(path, &bytes)
}

fn decode(path: &Path, bytes: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "{} is not UTF-8 text; save it as UTF-8", path.display());
    Ok(text.into())
}

/// A spec file or template, which may also be on the web.
pub fn read_source(path: &Path) -> Result<String> {
    let Some(url) =
        path.to_str().filter(|url| url.starts_with("http://") || url.starts_with("https://"))
    else {
        return read_text(path, spec::MAX_FILE_BYTES as u64);
    };
    // This is the user's own machine, so nothing is out of bounds.
    let (anywhere, mut bytes) = (
        Policy {
            allowed_networks: vec!["0.0.0.0/0".parse()?, "::/0".parse()?],
            ..Policy::default()
        },
        Vec::new(),
    );
    Arc::new(anywhere).fetch(url, false, |fetched| {
        if let Fetched::Data(data) = fetched {
            bytes.extend(data);
        }
        if bytes.len() > spec::MAX_FILE_BYTES {
            Err(tusk_pfs::Error::Invalid(format!("{url} is too large for a spec")))
        } else {
            Ok(())
        }
    })?;
    decode(path, &bytes)
}

pub struct LocalSpec {
    pub spec: Spec,
    /// The folder that `transform.code` names.
    pub code: Option<PathBuf>,
    /// The `--include` and `--exclude` patterns of the command that loaded the spec.
    pub ignore_patterns: IgnorePatterns,
}

/// What a spec lacks may be in the server's defaults, which are asked for only then.
pub fn parse_specs(text: &str, session: Option<&Session>) -> Result<Vec<Spec>> {
    let over_defaults = |error| {
        let Some((client, active)) = session.and_then(|session| session.open().ok()) else {
            return Err(error);
        };

        spec::parse_over(text, &|project| {
            let mut merged = json!({});
            let levels = [None, Some(if project.is_empty() { active } else { project })]
                .into_iter()
                .flat_map(|level| defaults::get(client, level));
            levels
                .flat_map(|json| spec::parse_defaults(&json))
                .for_each(|level| json_patch::merge(&mut merged, &level));
            merged
        })
    };
    Ok(spec::parse(text).or_else(over_defaults)?)
}

pub fn parse(path: &Path, text: &str, session: Option<&Session>) -> Result<Vec<LocalSpec>> {
    let name = if path == Path::new("-") { "stdin".into() } else { path.display().to_string() };
    let with_code = |spec: Spec| {
        let code = spec
            .request
            .transform
            .as_ref()
            .map(|transform| &transform.code)
            .filter(|code| !code.is_empty());
        let code = code.map(|code| path.parent().unwrap_or(path).join(code));
        if let Some(code) = code.as_ref().filter(|code| !code.is_dir() || name.contains("://")) {
            bail!(
                "{name}: `transform.code`: {} is not a folder; the path starts at the spec file's folder, which must be on this machine",
                code.display()
            );
        }
        Ok(LocalSpec { spec, code, ignore_patterns: IgnorePatterns::default() })
    };
    parse_specs(text, session).context(name.clone())?.into_iter().map(with_code).collect()
}

pub fn load(paths: &[PathBuf], session: Option<&Session>) -> Result<Vec<LocalSpec>> {
    let mut all: Vec<LocalSpec> = Vec::new();
    for path in paths {
        for local in parse(path, &read_source(path)?, session)? {
            ensure!(
                all.iter().all(|other| other.spec.request.pipeline != local.spec.request.pipeline),
                "{}: another spec file has the pipeline {} too",
                path.display(),
                local.name()
            );
            all.push(local);
        }
    }
    Ok(all)
}

impl LocalSpec {
    pub fn name(&self) -> &str {
        self.spec.request.pipeline.as_ref().map_or("", |pipeline| &pipeline.name)
    }

    /// `project` is for a spec that names none.
    pub fn json(&self, project: &str) -> String {
        let mut written = self.spec.written.clone();
        if written["pipeline"]["project"]["name"].as_str().is_none_or(str::is_empty) {
            written["pipeline"]["project"] = json!({ "name": project });
        }
        written.to_string()
    }

    /// Sends the spec, and the code that `walk_code` lists in its `transform.code` directory.
    pub fn send(
        &self,
        submission: &mut Submission,
        project: &str,
        walk_code: impl Fn(&Path) -> tusk_client::Result<Walk>,
        report: &mut ExclusionReport,
    ) -> Result<()> {
        submission.spec(self.json(project))?;
        if let Some(code) = &self.code {
            let mut walk = walk_code(code)?;
            submission.folder(&Piece::default(), &mut walk)?;
            report.add_source(code, &walk.excluded);
        }
        Ok(())
    }
}
