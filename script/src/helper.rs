//! The helper process, and the server's end of it. They exchange lines of JSON.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    process::{Child, ChildStdout, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::{Value, json};

use crate::{jq, jsonnet};

/// The subcommand of the binary that calls [`serve`].
pub const COMMAND: &str = "evaluate";
const MAX_MEMORY: u64 = 1 << 30;
/// The binary's allocator would otherwise reserve all of that at once.
const SMALL_ARENAS: (&str, &str) = ("MIMALLOC_ARENA_RESERVE", "32MiB");
const MAX_ANSWER_BYTES: u64 = 16 << 20;
/// For one template, or for a filter on one item.
const MAX_TIME: Duration = Duration::from_secs(5);

pub struct Helper {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Helper {
    fn start() -> Result<Self, String> {
        let spawn = || {
            Command::new(std::env::current_exe()?)
                .arg(COMMAND)
                .env_clear()
                .envs([SMALL_ARENAS])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
        };
        let mut child = spawn().map_err(|why| format!("cannot start a process for it: {why}"))?;
        Ok(Self { answers: BufReader::new(child.stdout.take().expect("stdout is piped")), child })
    }

    fn ask(&mut self, question: &Value) -> Result<String, String> {
        let mut answer = String::new();
        let sent = self
            .child
            .stdin
            .as_mut()
            .expect("stdin is piped")
            .write_all(format!("{question}\n").as_bytes());
        if sent
            .and_then(|()| self.answers.by_ref().take(MAX_ANSWER_BYTES).read_line(&mut answer))
            .is_ok()
            && answer.ends_with('\n')
        {
            return Ok(answer.trim_end().into());
        }
        self.child.kill().ok();
        let mut said = String::new();
        self.child.stderr.take().map(|mut stderr| stderr.read_to_string(&mut said));
        Err(match said.trim() {
            // The message would tell whether the server has such a file.
            said if said.contains("import") => {
                "it is invalid, or has an import, which only the tusk CLI resolves".into()
            }
            said if said.is_empty() || said.contains("memory allocation") => {
                "it needs too much memory, or gives too much".into()
            }
            said => said.into(),
        })
    }

    pub fn render(template: &str, arguments: &BTreeMap<String, String>) -> Result<String, String> {
        Self::start()?.ask(&json!({"template": template, "arguments": arguments}))
    }

    pub fn filter(code: &str) -> Result<Self, String> {
        let mut helper = Self::start()?;
        helper.ask(&code.into()).map(|_| helper)
    }

    pub fn keeps(&mut self, item: &Value) -> Result<bool, String> {
        Ok(self.ask(item)? == "true")
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// Ends the process if one piece of work takes too long. The count is odd during work.
fn watch(count: &AtomicU64) {
    loop {
        let before = count.load(Relaxed);
        std::thread::sleep(MAX_TIME);
        if before % 2 == 1 && count.load(Relaxed) == before {
            // The work may hold stderr's lock, or have filled its pipe.
            rustix::fs::fcntl_setfl(io::stderr(), rustix::fs::OFlags::NONBLOCK).ok();
            rustix::io::write(
                io::stderr(),
                format!("it takes longer than {MAX_TIME:?}").as_bytes(),
            )
            .ok();
            std::process::abort();
        }
    }
}

/// The first line is a template with its arguments, or a filter. Each further one is an item to test.
pub fn serve() -> Result<(), String> {
    for (resource, limit) in
        [(Resource::Data, MAX_MEMORY), (Resource::Nofile, 0), (Resource::Core, 0)]
    {
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })
            .map_err(|why| why.to_string())?;
    }
    let count = Arc::new(AtomicU64::new(1));
    let watched = count.clone();
    std::thread::spawn(move || watch(&watched));
    let answer = |text: &dyn std::fmt::Display| {
        count.fetch_add(1, Relaxed);
        writeln!(io::stdout(), "{text}").map_err(|why| why.to_string())
    };

    let mut lines = io::stdin().lines().map_while(Result::ok);
    let first: Value =
        serde_json::from_str(&lines.next().unwrap_or_default()).map_err(|why| why.to_string())?;
    let Some(code) = first.as_str() else {
        let arguments = serde_json::from_value(first["arguments"].clone()).unwrap_or_default();
        return answer(
            &jsonnet::render(
                "template",
                first["template"].as_str().unwrap_or_default(),
                &arguments,
                None,
            )
            .unwrap_or_else(|| std::process::exit(1)),
        );
    };
    let keeps = jq::compile(code)?;
    answer(&true)?;
    lines.try_for_each(|line| {
        count.fetch_add(1, Relaxed);
        answer(&keeps(&line)?)
    })
}
