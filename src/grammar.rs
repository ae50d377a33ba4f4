//! The command line: `tusk <verb> <noun>`, as in pachctl.

use std::ffi::OsString;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::{
    auth, branch, cluster, commit, config, datum, debug, defaults, diff, draw, file, help, job,
    lineage, logs, merge, metadata, pipeline, plan, project, put, repo, run, secret, serve,
    session::{Flags, Session},
    specs, transaction, upkeep, worker,
};

/// Versioned data pipelines that run only what changed
#[derive(Parser)]
#[command(
    name = "tusk",
    version,
    after_help = "Start with `tusk run --help`, or with `tusk serve` and then `tusk create repo NAME`."
)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
    #[command(subcommand)]
    command: Command,
}

/// Declares a set of subcommands, each of which is a type with a `run` method.
macro_rules! commands {
    ($($set:ident { $($(#[$attribute:meta])* $name:ident($arguments:ty)),* $(,)? })*) => {$(
        #[derive(Subcommand)]
        #[allow(clippy::large_enum_variant, reason = "a process has one")]
        enum $set {
            $($(#[$attribute])* $name($arguments)),*
        }

        impl $set {
            fn run(self, session: &Session) -> Result<()> {
                match self {
                    $(Self::$name(command) => command.run(session)),*
                }
            }
        }
    )*};
}

commands! {
    Command {
        Run(run::Run),
        Serve(serve::Serve),
        Apply(specs::Apply),
        /// Create a project, repo, branch, pipeline or secret, or defaults
        #[command(subcommand)] Create(Create),
        /// Change a project, repo or pipeline, or defaults
        #[command(subcommand)] Update(Update),
        /// Describe one thing
        #[command(subcommand)] Inspect(Inspect),
        /// List things
        #[command(subcommand)] List(List),
        /// Delete things
        #[command(subcommand)] Delete(Delete),
        /// Take a commit out of the history, and keep its data
        #[command(subcommand)] Squash(Squash),
        /// Start a commit, pipeline or transaction
        #[command(subcommand)] Start(Start),
        /// Finish a commit or transaction
        #[command(subcommand)] Finish(Finish),
        /// Stop a pipeline or job, or leave a transaction
        #[command(subcommand)] Stop(Stop),
        /// Wait for a commit or job
        #[command(subcommand)] Wait(Wait),
        /// Upload files
        #[command(subcommand)] Put(Put),
        /// Download files
        #[command(subcommand)] Get(Get),
        /// Find files by a pattern
        #[command(subcommand)] Glob(Glob),
        /// Copy files between commits
        #[command(subcommand)] Copy(Copy),
        /// Compare files between commits
        #[command(subcommand)] Diff(Diff),
        /// Edit a pipeline's spec, or metadata
        #[command(subcommand)]
        Edit(Edit),
        /// Check a spec file, with no server
        #[command(subcommand)]
        Validate(Validate),
        /// Run a pipeline or some of its datums again
        #[command(subcommand)]
        Rerun(Rerun),
        /// Restart a running datum
        #[command(subcommand)]
        Restart(Restart),
        /// Go back into a transaction
        #[command(subcommand)]
        Resume(Resume),
        /// Draw the pipelines
        #[command(subcommand)]
        Draw(Draw),
        /// Look for pipelines that need attention
        #[command(subcommand)]
        Check(Check),
        /// Follow a repo's commits
        #[command(subcommand)]
        Subscribe(Subscribe),
        /// Find the commits that changed a file
        #[command(subcommand)]
        Find(Find),
        Why(lineage::Why),
        Impact(lineage::Impact),
        Plan(plan::Plan),
        Verify(lineage::Verify),
        /// Bring one branch's changes into another
        #[command(subcommand)]
        Merge(Merge),
        /// Undo a commit with a new one
        #[command(subcommand)]
        Revert(Revert),
        /// Run a datum on this machine
        #[command(subcommand)]
        Debug(Debug),
        /// For code with `datum_batching`
        #[command(subcommand)]
        Next(Next),
        Console(cluster::Console),
        Logs(logs::Logs),
        Gc(upkeep::Gc),
        Fsck(upkeep::Fsck),
        Backup(upkeep::Backup),
        Restore(upkeep::Restore),
        Connect(config::Connect),
        /// Tokens and access
#[command(subcommand)]
        Auth(Auth),
        /// Manage the config file's contexts
        #[command(subcommand)] Config(Config),
        Version(config::Version),
        Completion(Completion),
        Schema(specs::Schema),
        #[command(name = tusk_script::COMMAND, hide = true)]
        Evaluate(worker::Evaluate),
        #[command(hide = true)] Bootstrap(worker::Bootstrap),
        #[command(hide = true)] Worker(worker::Worker),
    }
    Create {
        Project(project::Create),
        Repo(repo::Create),
        Branch(branch::Create),
        Pipeline(specs::Create),
        Secret(secret::Create),
        Defaults(defaults::Set),
    }
    Update {
        Project(project::Update),
        Repo(repo::Update),
        Pipeline(specs::Update),
        Defaults(defaults::Set),
    }
    Inspect {
        Repo(repo::Inspect), Branch(branch::Inspect), Commit(commit::Inspect), File(file::Inspect),
        Pipeline(pipeline::Inspect), Job(job::Inspect), Datum(datum::Inspect), Project(project::Inspect),
        Transaction(transaction::Inspect),
        Secret(secret::Inspect),
        Defaults(defaults::Inspect),
        Cluster(cluster::Inspect),
        Counters(cluster::Counters),
    }
    List {
        Repo(repo::List), Branch(branch::List), Commit(commit::List), File(file::List),
        Pipeline(pipeline::List), Job(job::List), Datum(datum::List),
        Project(project::List),
        Transaction(transaction::List),
        Secret(secret::List),
    }
    Delete {
        Repo(repo::Delete), Branch(branch::Delete), Commit(commit::Delete), File(file::Delete),
        Pipeline(pipeline::Delete),
        Job(job::Delete),
        Project(project::Delete),
        Transaction(transaction::Delete),
        Secret(secret::Delete),
        Defaults(defaults::Delete),
        All(cluster::DeleteAll), #[command(name = "commitV2", hide = true)] CommitV2(commit::Delete),
    }
    Start { Commit(commit::Start), Pipeline(pipeline::Start), Transaction(transaction::Start) }
    Finish { Commit(commit::Finish), Transaction(transaction::Finish) }
    Stop { Pipeline(pipeline::Stop), Job(job::Stop), Transaction(transaction::Stop) }
    Wait { Commit(commit::Wait), Job(job::Wait) }
    Put { File(put::Put) }
    Get { File(file::Get) }
    Edit { Pipeline(specs::Edit), Metadata(metadata::Edit) }
    Validate { Pipeline(specs::Validate) }
    Rerun { Pipeline(pipeline::Rerun), Datum(datum::Rerun) }
    Restart { Datum(datum::Restart) }
    Resume { Transaction(transaction::Resume) }
    Draw { Pipeline(draw::Draw) }
    Check { Status(pipeline::CheckStatus) }
    Subscribe { Commit(commit::Subscribe) }
    Find { Commit(commit::Find) }
    Merge { Branch(merge::Merge) }
    Revert { Commit(merge::Revert) }
    Debug { Datum(debug::Debug) }
    Next { Datum(worker::Next) }
    Glob { File(file::Glob) }
    Copy { File(file::Copy) }
    Diff { File(diff::Diff) }
    Squash { Commit(commit::Squash), #[command(name = "commitV2", hide = true)] CommitV2(commit::Squash) }
    Auth {
        Whoami(auth::Whoami), S3Keys(auth::S3Keys), GetRobotToken(auth::GetRobotToken), UseAuthToken(auth::UseToken), Logout(auth::Logout),
        Revoke(auth::Revoke), RotateRootToken(auth::RotateRootToken),
        Get(auth::Get), Set(auth::Set), Check(auth::Check), RolesForPermission(auth::RolesForPermission),
    }
    Config {
        /// Show the active context's name, or a context
        #[command(subcommand)] Get(ConfigGet),
        /// Choose the active context, or write a context
        #[command(subcommand)] Set(ConfigSet),
        /// Change a context
        #[command(subcommand)] Update(ConfigUpdate),
        /// Delete a context
        #[command(subcommand)] Delete(ConfigDelete),
        /// List the contexts
        #[command(subcommand)] List(ConfigList),
    }
    ConfigGet { ActiveContext(config::GetActive), Context(config::Get) }
    ConfigSet { ActiveContext(config::SetActive), Context(config::Set) }
    ConfigUpdate { Context(config::Update) }
    ConfigDelete { Context(config::Delete) }
    ConfigList { Context(config::List) }
}

/// Rewrites `put-file` as `put file`, and `list repos` as `list repo`.
fn respell(mut words: Vec<OsString>) -> Vec<OsString> {
    let mut at = 1;
    while let Some(flag) =
        words.get(at).and_then(|word| word.to_str()).filter(|word| word.starts_with('-'))
    {
        at += if ["--project", "--rpc-timeout"].contains(&flag) { 2 } else { 1 };
    }
    if let Some((verb, noun)) = words
        .get(at)
        .and_then(|word| word.to_str()?.split_once('-'))
        .filter(|(verb, _)| Command::has_subcommand(verb))
    {
        let split = [verb.into(), noun.into()];
        words.splice(at..=at, split);
    }
    let singular = words.get(at + 1).and_then(|noun| {
        let noun = noun.to_str()?;
        let takes_noun =
            !["auth", "backup", "connect", "help", "restore", "why", "impact", "verify"]
                .contains(&words[at].to_str()?);
        [noun.strip_suffix("es"), noun.strip_suffix('s')]
            .into_iter()
            .flatten()
            .find(|noun| takes_noun && List::has_subcommand(noun))
            .map(OsString::from)
    });
    singular.into_iter().for_each(|noun| words[at + 1] = noun);
    words
}

/// Print a script that makes a shell complete Tusk's commands
#[derive(Args)]
struct Completion {
    shell: clap_complete::Shell,
}

impl Completion {
    fn run(self, _: &Session) -> Result<()> {
        // Into memory first, since the generator panics on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "tusk", &mut script);
        crate::output::say(String::from_utf8_lossy(&script))
    }
}

pub fn run() -> Result<()> {
    let words = respell(std::env::args_os().collect());
    match Cli::try_parse_from(&words) {
        Ok(Cli { flags, command }) => command.run(&Session::new(flags)),
        // Scripts written for pachctl expect status 1, where clap would give 2.
        Err(error) if error.use_stderr() => {
            anyhow::bail!("{}", error.render().to_string().trim_end())
        }
        Err(_) => Ok(help::with_examples(Cli::command(), "tusk")
            .try_get_matches_from(words)
            .err()
            .map_or(Ok(()), |help| help.print())?),
    }
}

#[test]
fn each_command_has_an_example_that_parses() {
    fn check(command: &clap::Command) {
        let is_leaf = !command.is_subcommand_required_set() && !command.is_hide_set();
        assert!(
            !is_leaf
                || command
                    .get_after_help()
                    .is_some_and(|help| help.to_string().contains("Example")),
            "{command}"
        );
        command.get_subcommands().for_each(check);
    }
    Cli::command().debug_assert();
    check(&help::with_examples(Cli::command(), "tusk"));
    for line in help::EXAMPLES.lines() {
        let words = help::own_part(line)
            .split(' ')
            .take_while(|word| !["#", "<", ">", "|", ""].contains(word));
        Cli::try_parse_from(words).map(drop).unwrap_or_else(|why| panic!("{line}: {why}"));
    }
}
