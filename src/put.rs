//! `put file`, and where each source lands.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use tusk_client::{
    Error, StableFile, Submission,
    ignore_rules::{ContentKind, ExcludedPaths, IgnorePatterns, IgnoreRules},
    mirror::{Push, get_cache_directory},
    walk::Walk,
};
use tusk_proto::v1::{Piece, SubmitOptions, Target, piece::Action};

use crate::{
    ignore_flags::{ExclusionReport, IgnoreFlags},
    progress::Meter,
    reference::Reference,
    session::Session,
    spec_file::read_text,
};

/// Upload files or folders as one commit
#[derive(Args)]
pub struct Put {
    #[arg(value_name = "REPO@BRANCH[:PATH]")]
    target: Reference,
    /// A file, a folder or a URL for the server to fetch, or several with commas between [default: stdin]
    #[arg(short, long = "file", value_name = "SOURCE")]
    files: Vec<String>,
    /// A file that lists sources, one to a line
    #[arg(short, long, value_name = "LIST")]
    input_file: Option<PathBuf>,
    /// Upload folders with everything below them
    #[arg(short, long)]
    recursive: bool,
    /// Make the directory equal to the folder: remove what it lacks, and read only changed files
    #[arg(long, requires = "recursive", conflicts_with = "append")]
    sync: bool,
    /// Append to files that exist, instead of replacing them
    #[arg(short, long)]
    append: bool,
    /// Keep each source's whole path, not only its name
    #[arg(long)]
    full_path: bool,
    /// Unpack each .tar, .tar.gz or .tgz file below the path
    #[arg(long, conflicts_with = "sync")]
    untar: bool,
    #[command(flatten)]
    ignore: IgnoreFlags,
    /// Compress on the wire, which pays on a slow network
    #[arg(short, long)]
    compress: bool,
    /// Show progress on a terminal
    #[arg(long, default_value_t = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    progress: std::primitive::bool,
    /// Accepted for pachctl's sake, where it has no effect either
    #[arg(short, long, hide = true)]
    parallelism: Option<u32>,
}

impl Put {
    pub fn run(self, session: &Session) -> Result<()> {
        let mut report = ExclusionReport::default();
        self.upload_sources(session, &mut report)?;
        report.print_notes();
        Ok(())
    }

    fn upload_sources(&self, session: &Session, report: &mut ExclusionReport) -> Result<()> {
        let sources = self.sources()?;
        let patterns = self.ignore.compile_patterns()?;
        let (client, project) = session.open()?;
        let commit = self.target.containing_commit(project)?;
        let meter = Meter::new("uploaded", self.progress);
        let progress = |files, bytes| meter.add(files, bytes);
        let mut submission = client.submit(SubmitOptions::default(), self.compress, &progress)?;

        if self.sync {
            let Some(folder) = sources.iter().exactly_one().ok().filter(|source| {
                !Path::new(source).is_file() && *source != "-" && !source.contains("://")
            }) else {
                bail!("--sync takes exactly one folder, as in `-f ./data`");
            };
            let (directory, ledgers) =
                (self.destination(folder, true, true), get_cache_directory()?);
            let rules = IgnoreRules::new(ContentKind::Data, &patterns);
            let mut walk =
                Walk::new(folder.as_ref(), rules)?.leaving_out(std::slice::from_ref(&ledgers));
            let pushed = submission.mirror(
                Push { commit, directory: &directory, create_repo: false, ledgers: &ledgers },
                &mut walk,
            )?;
            report.add_source(folder.as_ref(), &walk.excluded);
            report.removed_file_count = pushed.removed_excluded_count;
            return Ok(pushed.remember(&submission.finish()?)?);
        }
        submission.target(Target { commit: Some(commit), ..Target::default() })?;
        let mut files = std::collections::HashMap::new();
        for source in &sources {
            let path = self.send(&mut submission, source, sources.len() == 1, &patterns, report)?;
            if let Some(other) = path
                .clone()
                .and_then(|path| files.insert(path, source))
                .filter(|other| !self.append && *other != source)
            {
                bail!(
                    "{other} and {source} would both become {}; add --full-path",
                    path.unwrap_or_default()
                );
            }
        }
        Ok(submission.finish().map(drop)?)
    }

    fn sources(&self) -> Result<Vec<String>> {
        let split = |list: &String| {
            if Path::new(list).exists()
                || (list.contains("://") && list.matches("://").count() == 1)
            {
                vec![list.clone()]
            } else {
                list.split(',').map(String::from).collect()
            }
        };
        let mut sources = self.files.iter().flat_map(split).collect_vec();
        match &self.input_file {
            Some(list) => sources.extend(
                read_text(list, u64::MAX)?
                    .lines()
                    .filter(|line| !line.trim().is_empty())
                    .map(String::from),
            ),
            None if sources.is_empty() => sources.push("-".into()),
            None => {}
        }
        Ok(sources)
    }

    /// The path that a source gets, with no trailing slash. The rules are pachctl's.
    fn destination(&self, source: &str, is_folder: bool, is_only: bool) -> String {
        let given = self.target.path.as_deref().unwrap_or_default();
        let source = Path::new(source);
        let names = source.components().filter(|part| matches!(part, Component::Normal(_)));
        let own = match (self.full_path, is_folder) {
            (_, false) if is_only && !given.is_empty() && !given.ends_with('/') => Vec::new(),
            (true, _) => names.map(Component::as_os_str).collect(),
            (false, true) if is_only && !given.is_empty() => Vec::new(),
            (false, _) => source.file_name().into_iter().collect(),
        };
        own.iter().fold(given.trim_end_matches('/').into(), |path: String, name| {
            format!("{path}/{}", name.to_string_lossy())
        })
    }

    /// Returns the path that the source got, if it is one file.
    fn send(
        &self,
        submission: &mut Submission,
        source: &str,
        is_only: bool,
        patterns: &IgnorePatterns,
        report: &mut ExclusionReport,
    ) -> Result<Option<String>> {
        let action = if self.append { Action::Append } else { Action::Write };
        let piece = |path: String| Piece { path, action: action.into(), ..Piece::default() };
        if source == "-" {
            let path = self
                .target
                .path
                .clone()
                .filter(|path| !path.is_empty() && !path.ends_with('/') && !self.recursive);
            let path = path.context("name a source with -f, or give the file's path to upload stdin, as in REPO@master:/file.txt")?;
            submission.reader(
                piece(path.clone()),
                io::stdin().lock(),
                "stdin".as_ref(),
                u64::MAX,
            )?;
            return Ok(Some(path));
        }
        if let Some((scheme, rest)) = source.split_once("://") {
            let own = rest
                .split(['?', '#'])
                .next()
                .and_then(|rest| rest.split_once('/'))
                .unwrap_or_default()
                .1;
            let recursive = self.recursive && !scheme.starts_with("http");
            ensure!(
                !recursive || self.ignore.exclude.is_empty(),
                "--exclude applies to local directories and archives, not to the objects below a URL"
            );
            let path = self.destination(own, recursive, is_only);
            ensure!(
                recursive || !path.is_empty(),
                "the URL ends in no file's name; give the path, as in REPO@master:/page.html"
            );
            submission.piece(Piece { source: source.into(), recursive, ..piece(path.clone()) })?;
            return Ok((!recursive).then_some(path));
        }
        let local = Path::new(source);
        let metadata = fs::metadata(local).map_err(Error::reading(local))?;
        let path = self.destination(source, metadata.is_dir(), is_only);
        let rules = IgnoreRules::new(ContentKind::Data, patterns);
        if metadata.is_dir() {
            ensure!(self.recursive, "{source} is a folder; add -r to upload everything below it");
            let mut walk = Walk::new(local, rules)?;
            submission.folder(&piece(path), &mut walk)?;
            report.add_source(local, &walk.excluded);
            return Ok(None);
        }
        if self.untar
            && [".tar", ".tar.gz", ".tgz"]
                .iter()
                .any(|ending| source.to_lowercase().ends_with(ending))
        {
            let first = piece(self.target.path.clone().unwrap_or_default());
            let file = StableFile::open(local)?;
            let result = send_archive(submission, &file, local, first, &rules);
            file.check_unchanged()?;
            report.add_source(local, &result.with_context(|| format!("cannot unpack {source}"))?);
            return Ok(None);
        }
        submission.send_file(piece(path.clone()), local, &metadata)?;
        Ok(Some(path))
    }
}

/// Sends each member that `rules` do not exclude as `first`, with its name added to that one's path.
fn send_archive(
    submission: &mut Submission,
    file: &StableFile,
    archive: &Path,
    first: Piece,
    rules: &IgnoreRules,
) -> Result<ExcludedPaths> {
    let mut excluded = ExcludedPaths::default();
    let file = io::BufReader::new(file.as_file());
    let is_plain = archive.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("tar"));
    let bytes: Box<dyn io::Read> = if is_plain {
        Box::new(file)
    } else {
        Box::new(flate2::bufread::MultiGzDecoder::new(file))
    };
    for entry in tar::Archive::new(bytes).entries()? {
        let entry = entry?;
        let (name, kind, size) = (
            String::from_utf8(entry.path_bytes().into())?,
            entry.header().entry_type(),
            entry.size(),
        );
        if kind.is_dir() || kind.is_pax_global_extensions() {
            continue;
        }
        let member_path = name.split('/').filter(|part| !matches!(*part, "" | ".")).join("/");
        if let Some(prefix) = rules.find_excluded_prefix(&member_path) {
            excluded.record(prefix);
            continue;
        }
        ensure!(
            kind.is_file() || kind.is_gnu_sparse(),
            "{name} is a link or a device; pack with `tar --dereference --hard-dereference`"
        );
        let path = format!("{}/{member_path}", first.path);
        submission.reader(
            Piece { path, executable: entry.header().mode()? & 0o100 != 0, ..first.clone() },
            entry,
            archive,
            size,
        )?;
    }
    Ok(excluded)
}
