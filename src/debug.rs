//! `debug datum`

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use itertools::Itertools;
use prost::Message;
use tusk_client::{Client, FolderWriter};
use tusk_proto::{
    CODE_FOLDER, DATA_FOLDER,
    pfs::{File, FileType, WalkFileRequest},
    pps::Datum,
    v1::{DatumRun, datum_run::Input},
};

use crate::{output, progress::Meter, reference::Reference, session::Session};

/// Lay out a datum's inputs, code and variables on this machine, and open a shell there
#[derive(Args)]
pub struct Debug {
    #[arg(value_name = "PIPELINE@JOB")]
    job: Reference,
    datum: String,
    /// Run the pipeline's command instead of a shell
    #[arg(long, conflicts_with_all = ["command", "raw"])]
    run: bool,
    /// A new or empty folder, which stays [default: debug-DATUM]
    #[arg(long, value_parser = crate::local_path::create_local_path_parser())]
    dir: Option<PathBuf>,
    /// Do without the image that it ran in
    #[arg(long)]
    host: bool,
    /// The program that runs the image [default: docker if it answers, or else podman]
    #[arg(long, value_name = "PROGRAM", env = "TUSK_CONTAINER_ENGINE")]
    container_engine: Option<PathBuf>,
    /// Only print what the code was given, as JSON
    #[arg(long)]
    raw: bool,
    /// Run this instead of a shell
    #[arg(last = true)]
    command: Vec<String>,
}

fn lay_out(client: &Client, run: &DatumRun, dir: &Path) -> Result<()> {
    let meter = Meter::new("downloaded", true);
    let progress = |files, bytes| meter.add(files, bytes);
    [dir.join(CODE_FOLDER), dir.join(DATA_FOLDER).join("out")]
        .iter()
        .try_for_each(fs::create_dir_all)?;
    client.download(
        &run.code.clone().unwrap_or_default(),
        vec!["/".into()],
        "/",
        &dir.join(CODE_FOLDER),
        &progress,
    )?;
    let place = |input: &Input| {
        (
            input.name.clone(),
            input.file.clone().and_then(|file| file.commit).unwrap_or_default(),
            input.is_empty,
        )
    };
    for ((name, commit, is_empty), inputs) in
        run.inputs.iter().into_group_map_by(|input| place(input))
    {
        let (folder, files) = (
            dir.join(DATA_FOLDER).join(name),
            inputs.into_iter().filter_map(|input| input.file.clone()),
        );
        if !is_empty {
            client.download(
                &commit,
                files.map(|File { path, .. }| path).collect(),
                "/",
                &folder,
                &progress,
            )?;
            continue;
        }
        let mut writer = FolderWriter::new(&folder);
        for file in files {
            for info in client
                .stream(
                    client
                        .pfs()
                        .walk_file(WalkFileRequest { file: Some(file), ..Default::default() }),
                )?
                .filter_ok(|info| info.file_type() == FileType::File)
            {
                writer.start(info?.path().trim_start_matches('/').as_ref(), false)?;
            }
        }
        writer.finish()?;
    }
    Ok(fs::write(dir.join(tusk_worker::RECIPE_FILE), run.encode_to_vec())?)
}

impl Debug {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let run = client.call(client.tusk().inspect_run(Datum {
            job: Some(self.job.resolved_job(client, project)?),
            id: self.datum.clone(),
        }))?;
        if self.raw {
            return output::Format::raw_if(true).fields(&run, |_| Vec::new());
        }
        let dir =
            std::path::absolute(self.dir.unwrap_or(format!("debug-{:.8}", self.datum).into()))?;
        ensure!(
            fs::read_dir(&dir).map_or(true, |mut entries| entries.next().is_none()),
            "{} is not empty; remove it, or choose another --dir",
            dir.display()
        );
        let (program, transform) =
            (std::env::current_exe()?, run.transform.clone().unwrap_or_default());
        ensure!(
            !(self.run && transform.datum_batching),
            "with `datum_batching` the command asks a worker for its datums, and there is none here; leave out --run for a shell"
        );
        let mut command =
            match run.maker.as_ref().filter(|maker| !maker.image_id.is_empty() && !self.host) {
                Some(maker) => {
                    let containers =
                        tusk_pps::runner::Containers::new(self.container_engine, program);
                    containers
                        .visit(
                            &maker.image_id,
                            &dir,
                            transform.secrets.iter().map(|secret| &secret.env_var),
                        )
                        .map_err(anyhow::Error::msg)
                        .context("cannot use its image; --host does without")?
                }
                None => {
                    let mut command = Command::new(program);
                    command.arg("worker").arg("--scratch").arg(&dir);
                    command
                }
            };
        lay_out(client, &run, &dir).context("cannot lay out the datum")?;
        output::note(format_args!(
            "The datum is in {0}, and its output goes to {0}/pfs/out.",
            dir.display()
        ));
        for secret in &transform.secrets {
            output::note(format_args!(
                "The secret {} stays on the server{}.",
                secret.name,
                if secret.env_var.is_empty() {
                    String::new()
                } else {
                    format!("; ${} is your own", secret.env_var)
                }
            ));
        }
        let words = match self.command {
            words if self.run || !words.is_empty() => words,
            _ => vec!["sh".into()],
        };
        Err(command.args(["--debug", "--"]).args(words).exec().into())
    }
}
