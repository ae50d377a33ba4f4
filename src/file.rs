//! File commands, but for `put` and `diff`.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use clap::Args;
use tusk_client::{Client, Error, Progress};
use tusk_proto::pfs::{modify_file_request::Body, *};

use crate::{
    local_path::create_path_or_url_parser,
    output::{self, Format},
    progress::Meter,
    reference::Reference,
    session::Session,
    stale_output,
};

fn inspect(client: &Client, file: File) -> Result<FileInfo> {
    Ok(client.call(client.pfs().inspect_file(InspectFileRequest { file: Some(file) }))?)
}

fn modify(client: &Client, commit: Option<Commit>, change: Body) -> Result<()> {
    let messages =
        [commit.map(Body::SetCommit), Some(change)].map(|body| ModifyFileRequest { body });
    Ok(client.call(client.pfs().modify_file(tonic::codegen::tokio_stream::iter(messages)))?)
}

fn print_all(
    format: &Format,
    files: impl Iterator<Item = tusk_client::Result<FileInfo>>,
) -> Result<()> {
    format.lines("SIZE\tNAME", files, |out, info| {
        Ok(writeln!(out, "{}\t{}", output::size(info.size_bytes), info.path())?)
    })
}

/// Download a file, or with -r a directory
#[derive(Args)]
pub struct Get {
    #[arg(value_name = "REPO@REF:PATH")]
    file: Reference,
    /// The file to write, with -r the folder, or a bucket's URL for the server to write below [default: stdout]
    #[arg(short, long, value_parser = create_path_or_url_parser())]
    output: Option<PathBuf>,
    /// Download everything below the path into the folder given by -o
    #[arg(short, long, requires = "output")]
    recursive: bool,
    /// Skip this many bytes
    #[arg(long, default_value_t = 0, hide_default_value = true, conflicts_with = "recursive")]
    offset: i64,
    /// Keep an interrupted download in OUTPUT.tusk-partial, and resume from that file
    #[arg(long, requires = "output", conflicts_with_all = ["recursive", "offset"])]
    retry: bool,
    /// Show progress on a terminal
    #[arg(long, default_value_t = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    progress: std::primitive::bool,
}

impl Get {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let file = self.file.file(project)?;
        stale_output::print_notice(client, &file);
        let meter = Meter::new("downloaded", self.progress && self.output.is_some());
        let progress = |files, bytes| meter.add(files, bytes);
        let Some(path) = self.output.as_deref().filter(|path| *path != Path::new("-")) else {
            return self.print_file(client, file, &progress);
        };

        if path.to_string_lossy().contains("://") {
            ensure!(
                self.offset == 0 && !self.retry,
                "--offset and --retry need a local file as the output, not a URL"
            );
            let url = path.to_string_lossy().into();
            let request = GetFileRequest { file: Some(file), url, ..Default::default() };
            for message in client.stream(client.pfs().get_file(request))? {
                message?;
            }
            return Ok(());
        }
        if self.recursive {
            return get_tree(client, file, path, &meter);
        }
        // Reopening this path would lose the file offset of a redirected stdout.
        if path == Path::new("/dev/stdout") {
            return self.print_file(client, file, &progress);
        }
        let result = if self.retry {
            client.resume_download(file, path, &progress)
        } else {
            client.download_file(file, self.offset, path, &progress)
        };
        result.map_err(|error| suggest_recursive_flag(error.into()))
    }

    fn print_file(&self, client: &Client, file: File, progress: Progress) -> Result<()> {
        let mut stdout = output::unbuffered_stdout()?;
        client
            .read_file(file, self.offset, progress, |data| Ok(stdout.write_all(data)?))
            .map_err(suggest_recursive_flag)
    }
}

/// Replaces the server's advice for API clients with the CLI's equivalent.
fn suggest_recursive_flag(error: anyhow::Error) -> anyhow::Error {
    match error.to_string().strip_suffix("Use GetFileTAR instead") {
        Some(reason) => {
            anyhow::anyhow!("{reason}Name one file, or download a directory with `-r -o FOLDER`.")
        }
        None => error,
    }
}

fn get_tree(client: &Client, file: File, folder: &Path, meter: &Meter) -> Result<()> {
    let is_root = file.path.trim_matches('/').is_empty();
    let File { commit, path, .. } = if is_root {
        File { path: "/".into(), ..file }
    } else {
        inspect(client, file)?.file.unwrap_or_default()
    };
    let prefix = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
    client.download(
        &commit.unwrap_or_default(),
        vec![path.clone()],
        prefix,
        folder,
        &|files, bytes| meter.add(files, bytes),
    )?;
    Ok(fs::create_dir_all(folder).map_err(Error::writing(folder))?)
}

/// Describe a file or directory
#[derive(Args)]
pub struct Inspect {
    #[arg(value_name = "REPO@REF:PATH")]
    file: Reference,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let file = self.file.file(project)?;
        stale_output::print_notice(client, &file);
        self.format.fields(&inspect(client, file)?, |info| {
            vec![
                ("Path", info.path().into()),
                ("Datum", info.file.clone().unwrap_or_default().datum),
                ("Type", output::state(info.file_type().as_str_name())),
                ("Size", output::size(info.size_bytes)),
                ("Hash", hex::encode(&info.hash)),
            ]
        })
    }
}

/// List a directory
#[derive(Args)]
pub struct List {
    #[arg(value_name = "REPO@REF[:PATH]")]
    file: Reference,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let file = self.file.file(project)?;
        stale_output::print_notice(client, &file);
        let request = ListFileRequest { file: Some(file), ..Default::default() };
        print_all(&self.format, client.stream(client.pfs().list_file(request))?)
    }
}

/// List the files and directories that match a pattern
#[derive(Args)]
pub struct Glob {
    #[arg(value_name = "REPO@REF:PATTERN")]
    pattern: Reference,
    #[command(flatten)]
    format: Format,
}

impl Glob {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let pattern = self.pattern.file(project)?;
        stale_output::print_notice(client, &pattern);
        let File { commit, path, .. } = pattern;
        print_all(
            &self.format,
            client.stream(client.pfs().glob_file(GlobFileRequest {
                commit,
                pattern: path,
                path_range: None,
            }))?,
        )
    }
}

/// Copy a file or a directory's files. No bytes move
#[derive(Args)]
pub struct Copy {
    #[arg(value_name = "REPO@REF:PATH")]
    source: Reference,
    #[arg(value_name = "REPO@BRANCH:PATH")]
    destination: Reference,
    /// Append to files that exist, instead of replacing them
    #[arg(short, long)]
    append: bool,
    /// [default: --project]
    #[arg(long, value_name = "NAME")]
    src_project: Option<String>,
    /// [default: --project]
    #[arg(long, value_name = "NAME")]
    dest_project: Option<String>,
}

impl Copy {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let (source, File { commit, mut path, .. }) = (
            self.source.file(self.src_project.as_deref().unwrap_or(project))?,
            self.destination.file(self.dest_project.as_deref().unwrap_or(project))?,
        );
        stale_output::print_notice(client, &source);
        if path.is_empty() || path.ends_with('/') {
            // A directory's stored path ends in a slash, so only a file adds its name.
            path.extend([
                "/",
                inspect(client, source.clone())?.path().rsplit('/').next().unwrap_or_default(),
            ]);
        }
        modify(
            client,
            commit,
            Body::CopyFile(CopyFile {
                dst: path,
                datum: String::new(),
                src: Some(source),
                append: self.append,
            }),
        )
    }
}

/// Delete a file, or with -r or a final slash a directory. Older commits keep it
#[derive(Args)]
pub struct Delete {
    #[arg(value_name = "REPO@BRANCH:PATH")]
    file: Reference,
    /// Delete a directory and everything below it
    #[arg(short, long)]
    recursive: bool,
}

impl Delete {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let file = self.file.file(project)?;
        ensure!(!file.path.is_empty(), "there is no path to delete; write REPO@BRANCH:PATH");
        let is_root = file.path.trim_matches('/').is_empty();
        let path =
            if is_root { "/".into() } else { inspect(client, file.clone())?.path().to_owned() };
        ensure!(
            self.recursive || file.path.ends_with('/') || !path.ends_with('/'),
            "{path} is a directory; add -r to delete everything below it"
        );
        modify(client, file.commit, Body::DeleteFile(DeleteFile { path, datum: String::new() }))
    }
}
