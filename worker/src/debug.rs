//! Enters a datum that lies in a folder, as a worker would.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use prost::Message;
use tusk_proto::v1::{DatumRun, Setup};

use crate::{
    environment::{self, dotenv},
    log::Secrets,
    sandbox::Sandbox,
    stream,
};

/// Holds a `DatumRun`.
pub const RECIPE_FILE: &str = "recipe";

/// Becomes `words`, or if there are none the pipeline's command.
pub fn debug(folder: &Path, is_in_image: bool, words: &[String]) -> Result<()> {
    let run = DatumRun::decode(&fs::read(folder.join(RECIPE_FILE))?[..])?;
    let sandbox =
        if is_in_image { Sandbox::in_image(folder)? } else { Sandbox::enter(folder, &[])? };
    let transform = run.transform.unwrap_or_default();
    let own = transform
        .secrets
        .iter()
        .map(|secret| secret.env_var.as_str())
        .chain(["TERM"])
        .filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    let secret_env = own.collect::<std::collections::BTreeMap<_, _>>();
    let setup = Setup { transform: Some(transform.clone()), env: run.env, ..Setup::default() };
    let paths =
        || run.paths.iter().map(|(name, path)| (name.into(), sandbox.data.join(path).into()));
    let mut env =
        environment::of_worker(&sandbox, &Setup { secret_env, ..setup }, paths().collect());
    // Without the secrets, since the directory stays.
    let secrets = Secrets::of(&transform, &env, ["", ""]);
    let mut shown = environment::select_public_variables(&env, &sandbox, &transform, &secrets);
    shown.extend(paths());
    fs::write(sandbox.data.join(".env"), dotenv(&shown))?;
    if transform.datum_stream {
        let datums = sandbox.root.join("datums");
        fs::write(&datums, stream::line(&shown)?)?;
        env.extend([
            ("TUSK_DATUMS".into(), datums.into()),
            ("TUSK_RESULTS".into(), sandbox.root.join("results").into()),
        ]);
    }

    let stdin = sandbox.root.join("stdin");
    fs::write(&stdin, transform.stdin.iter().flat_map(|line| [line, "\n"]).collect::<String>())?;
    let (words, stdin) = if words.is_empty() {
        (&transform.cmd[..], fs::File::open(stdin)?.into())
    } else {
        (words, Stdio::inherit())
    };
    let failure = Command::new(&words[0])
        .args(&words[1..])
        .env_clear()
        .envs(env)
        .current_dir(sandbox.working_folder(&transform))
        .stdin(stdin)
        .exec();
    Err(failure).with_context(|| format!("cannot run `{}`", words[0]))
}
