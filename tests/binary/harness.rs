use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::mpsc,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;
use tusk_client::Client;
use tusk_pfs::objects::Objects;

/// Only a test that hangs gets near this.
const PATIENCE: Duration = Duration::from_secs(180);

/// Copies each datum of the input `in` to the same path in the output.
pub const COPY: &str = r#"cp -R "$PFS/in/." "$PFS/out/""#;

/// Returns the binary under test: `TUSK_TEST_BINARY` if it is set, or else the one that Cargo built.
pub fn get_binary_path() -> PathBuf {
    match std::env::var_os("TUSK_TEST_BINARY") {
        Some(path) => path.into(),
        None => env!("CARGO_BIN_EXE_tusk").into(),
    }
}

/// A folder to work in, with its own config file, and perhaps a server.
pub struct Tusk {
    folder: TempDir,
    pub env: Vec<(&'static str, String)>,
    /// Runs before each script, the server's too.
    pub prelude: &'static str,
    server: Option<Child>,
    /// A folder, or a prefix of the bucket in `TUSK_TEST_BUCKET`.
    pub store: String,
    pub address: String,
}

/// A one-pipeline spec that runs `script` in a shell. `more` is further top-level YAML.
pub fn spec(name: &str, input: &str, script: &str, more: &str) -> String {
    let script = Value::from(script);
    format!(
        "pipeline: {{name: {name}}}\ninput: {input}\ntransform:\n  cmd: [sh, -ec, {script}]\n{more}\n"
    )
}

/// A `pfs` input with the name `in`.
pub fn input(repo: &str, glob: &str) -> String {
    format!("{{pfs: {{repo: {repo}, name: in, glob: '{glob}'}}}}")
}

impl Tusk {
    pub fn new() -> Self {
        // User code has a /tmp of its own, and these tests talk to it through files.
        let folder = tempfile::Builder::new().prefix("tusk-test-").tempdir_in("/var/tmp").unwrap();
        let store = match std::env::var("TUSK_TEST_BUCKET") {
            Ok(bucket) => format!("s3://{bucket}/{}", folder.path().file_name().unwrap().display()),
            Err(_) => format!("{}/server/store", folder.path().display()),
        };
        // All must be set: without keys, a cloud client would ask the instance metadata address.
        let settings = [
            "AWS_ENDPOINT_URL",
            "AWS_REGION",
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_ALLOW_HTTP",
        ];
        let env = settings
            .into_iter()
            .filter(|_| store.contains("://"))
            .map(|name| (name, std::env::var(name).expect(name)))
            .collect();
        Self { folder, env, prelude: "", server: None, store, address: String::new() }
    }

    /// For a test that is about the folder store.
    pub fn on_folder() -> Self {
        let mut tusk = Self::new();
        tusk.store = tusk.expand("@HERE@/server/store");
        tusk
    }

    pub fn objects(&self) -> Objects {
        Objects::open(&self.store).unwrap()
    }

    pub fn stored_bytes(&self) -> u64 {
        ["packs", "journal"]
            .iter()
            .flat_map(|folder| self.objects().list(folder, 0).unwrap().into_values())
            .sum()
    }

    pub fn server_id(&self) -> u32 {
        self.server.as_ref().unwrap().id()
    }

    /// Starts a script, which the caller ends or waits for.
    pub fn spawn(&self, script: &str) -> Child {
        self.shell(script).spawn().unwrap()
    }

    pub fn serving() -> Self {
        let mut tusk = Self::new();
        tusk.serve("");
        tusk
    }

    /// A server with the repo `r` and the pipeline `p`, which has a datum for each top-level entry.
    pub fn with_pipeline(script: &str, more: &str) -> Self {
        let tusk = Self::serving();
        tusk.ok("tusk create repo r");
        tusk.create(&spec("p", &input("r", "/*"), &tusk.expand(script), more));
        tusk
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Replaces `@HERE@` with the test's folder.
    pub fn expand(&self, text: &str) -> String {
        text.replace("@HERE@", self.path().to_str().unwrap())
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn shell(&self, script: &str) -> Command {
        let path = format!(
            "{}:{}",
            get_binary_path().parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        let mut command = Command::new("sh");
        command
            .args(["-ec", &format!("{}\n{script}", self.prelude)])
            .current_dir(self.path())
            .env_clear()
            .process_group(0)
            .stdin(Stdio::null());
        command
            .env("PATH", path)
            .env("HOME", self.path())
            .env("PACH_CONFIG", self.path().join("config.json"));
        command.envs(std::env::var("TUSK_NO_NAMESPACE").map(|value| ("TUSK_NO_NAMESPACE", value)));
        // So that no test asks a Docker daemon that the machine may have.
        command.env("TUSK_CONTAINER_ENGINE", "no-such-engine");
        command.envs(self.env.iter().cloned());
        command
    }

    /// Starts the server, and returns when it listens.
    pub fn serve(&mut self, flags: &str) {
        let has_keys = self.env.iter().any(|(name, _)| *name == "AWS_ACCESS_KEY_ID");
        assert!(has_keys || !self.store.contains("://"), "a bucket needs the test keys");
        let mut server = self.shell(&format!(
            "exec tusk serve --dir server --listen 127.0.0.1:0 --store {} {flags}",
            self.store
        ));
        let mut server = server.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(server.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok)
            .inspect(|line| eprintln!("server: {line}"));
        self.server = Some(server);
        self.address = lines
            .find_map(|line| Some(line.strip_prefix("Tusk is listening on ")?.into()))
            .expect("the server starts");
        std::thread::spawn(move || lines.count());
    }

    /// Signals the server, waits for it, and says whether it exited with success.
    pub fn stop(&mut self, signal: Signal) -> bool {
        kill_process(Pid::from_child(self.server.as_ref().unwrap()), signal).unwrap();
        self.wait_for_server()
    }

    pub fn wait_for_server(&mut self) -> bool {
        self.server.take().unwrap().wait().unwrap().success()
    }

    pub fn client(&self) -> Client {
        let config: Value = serde_json::from_str(&self.ok("cat config.json")).unwrap();
        Client::new(
            self.address.parse().unwrap(),
            config["v2"]["contexts"]["local"]["session_token"].as_str().unwrap(),
        )
        .unwrap()
    }

    pub fn output(&self, script: &str) -> Output {
        let child =
            self.shell(script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (group, (done, outcome)) = (Pid::from_child(&child), mpsc::channel());
        std::thread::spawn(move || done.send(child.wait_with_output().unwrap()));
        outcome.recv_timeout(PATIENCE).unwrap_or_else(|_| {
            kill_process_group(group, Signal::KILL).unwrap();
            panic!("`{script}` hangs")
        })
    }

    /// Runs a script that must succeed, and returns its stdout without the last line end.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        let Output { status, stdout, stderr } = self.output(script);
        assert!(status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap().trim_end_matches('\n').into()
    }

    /// Runs a script that must exit with 1 and say each of `fragments`. Returns its stderr.
    #[track_caller]
    pub fn fails(&self, script: &str, fragments: &[&str]) -> String {
        let Output { status, stderr, .. } = self.output(script);
        let said = String::from_utf8_lossy(&stderr).into_owned();
        assert_eq!(status.code(), Some(1), "`{script}` should fail, and said: {said}");
        fragments.iter().for_each(|fragment| {
            assert!(said.contains(fragment), "`{script}` should say {fragment:?}, and said: {said}")
        });
        said
    }

    #[track_caller]
    pub fn raw(&self, command: &str) -> Vec<Value> {
        serde_json::Deserializer::from_str(&self.ok(&format!("{command} --raw")))
            .into_iter()
            .map(Result::unwrap)
            .collect()
    }

    #[track_caller]
    pub fn put(&self, file: &str, text: &str) {
        self.ok(&format!("printf %s '{text}' | tusk put file '{file}'"));
    }

    #[track_caller]
    pub fn create(&self, specs: &str) {
        self.write("spec.yaml", specs);
        self.ok("tusk create pipeline -f spec.yaml");
    }

    #[track_caller]
    pub fn head(&self, branch: &str) -> String {
        self.raw(&format!("tusk inspect commit {branch}"))[0]["commit"]["id"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Runs a script until it succeeds, for states that no call waits for.
    #[track_caller]
    pub fn until(&self, script: &str) {
        self.ok(&format!("until {script}; do sleep 0.02; done"));
    }

    /// Waits for the pipeline's newest job.
    #[track_caller]
    pub fn job(&self, pipeline: &str) -> Job {
        let id = self.head(&format!("{pipeline}@master"));
        let output = self.output(&format!("tusk wait job {pipeline}@{id} --raw"));
        let info: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(output.status.success(), info["state"] == "JOB_SUCCESS");
        Job { id, info, complaint: String::from_utf8(output.stderr).unwrap() }
    }

    /// Each file of a commit as `path=content`, in order and divided by spaces.
    #[track_caller]
    pub fn files(&self, commit: &str) -> String {
        self.ok(&format!("rm -rf .got; tusk get file -r '{commit}:/' -o .got"));
        self.folder(".got")
    }

    /// The same for a local folder.
    pub fn folder(&self, folder: &str) -> String {
        let root = self.path().join(folder);
        let files = walkdir::WalkDir::new(&root)
            .into_iter()
            .map(Result::unwrap)
            .filter(|entry| entry.file_type().is_file());
        let mut files: Vec<_> = files
            .map(|file| {
                format!(
                    "{}={}",
                    file.path().strip_prefix(&root).unwrap().display(),
                    fs::read_to_string(file.path()).unwrap().trim_end()
                )
            })
            .collect();
        files.sort();
        files.join(" ")
    }
}

impl Drop for Tusk {
    fn drop(&mut self) {
        if self.server.is_some() {
            self.stop(Signal::TERM);
        }
    }
}

pub struct Job {
    pub id: String,
    pub info: Value,
    /// What `wait job` wrote to stderr.
    pub complaint: String,
}

impl Job {
    /// The state, then the counts that are not zero, as in `success 1 processed 2 skipped`.
    pub fn summary(&self) -> String {
        let state = self.info["state"].as_str().unwrap().trim_start_matches("JOB_").to_lowercase();
        ["processed", "skipped", "recovered", "failed"].iter().fold(state, |text, kind| match self
            .info[format!("data_{kind}")]
        .as_str()
        {
            Some(count) => format!("{text} {count} {kind}"),
            None => text,
        })
    }

    #[track_caller]
    pub fn assert_says(&self, fragments: &[&str]) {
        fragments.iter().for_each(|fragment| {
            assert!(self.complaint.contains(fragment), "{fragment:?} is not in: {}", self.complaint)
        });
    }
}
