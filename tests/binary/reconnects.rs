//! Commands that wait or follow, behind a proxy with an idle timeout and across a server restart.

use std::{process::Child, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    harness::{COPY, Tusk, input, spec},
    server_proxy::ServerProxy,
};

/// A command that runs through a proxy with an idle timeout, with its stdout in the file `stdout`.
struct ProxiedCommand {
    proxy: ServerProxy,
    child: Child,
}

impl ProxiedCommand {
    /// Returns after the first idle timeout.
    fn start(tusk: &Tusk, command: &str) -> Self {
        let proxy = ServerProxy::start(tusk);
        proxy.set_idle_timeout(Duration::from_secs(2));
        let child = tusk.spawn(&proxy.wrap_script(&format!("exec {command} >stdout")));
        proxy.wait_for_closed_connection();
        Self { proxy, child }
    }

    fn restart_server(&self, tusk: &mut Tusk, signal: Signal) {
        tusk.stop(signal);
        tusk.serve("");
        self.proxy.set_server(tusk);
    }

    #[track_caller]
    fn assert_succeeds(mut self) {
        assert!(self.child.wait().unwrap().success());
    }

    /// Waits until stdout has `text`, or the command has ended.
    #[track_caller]
    fn wait_for_output(&self, tusk: &Tusk, text: &str) {
        let pid = self.child.id();
        tusk.until(&format!("grep -q {text} stdout || grep -q '^State:.Z' /proc/{pid}/status"));
    }
}

impl Drop for ProxiedCommand {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), Signal::KILL).unwrap();
            self.child.wait().unwrap();
        }
    }
}

/// Returns a server whose pipeline `p` has a job that waits for the open commit `r@master`.
fn create_waiting_job() -> Tusk {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.ok("tusk start commit r@master");
    tusk.put("r@master:/a", "1");
    tusk
}

#[test]
fn every_form_of_wait_survives_an_idle_timeout_and_a_restart() {
    for (target, signal) in
        [("commit p@master", Signal::TERM), ("job p@ID", Signal::KILL), ("job ID", Signal::TERM)]
    {
        let mut tusk = create_waiting_job();
        let target = target.replace("ID", &tusk.head("p@master"));
        let command = ProxiedCommand::start(&tusk, &format!("tusk wait {target}"));

        command.restart_server(&mut tusk, signal);
        tusk.ok("tusk finish commit r@master");

        command.assert_succeeds();
        assert_eq!(tusk.files("p@master"), "a=1");
    }
}

#[test]
fn wait_commit_keeps_its_commit_when_the_branch_moves_during_an_outage() {
    let mut tusk = create_waiting_job();
    let expected_id = tusk.head("r@master");
    let command = ProxiedCommand::start(&tusk, "tusk wait commit r@master");

    tusk.stop(Signal::TERM);
    tusk.serve("");
    tusk.ok("tusk finish commit r@master; tusk start commit r@master");
    command.proxy.set_server(&tusk);

    command.assert_succeeds();
    assert!(tusk.ok("head -n 1 stdout").ends_with(&expected_id));
}

#[test]
fn a_server_that_was_never_reachable_fails_immediately() {
    let mut tusk = create_waiting_job();
    let job_id = tusk.head("p@master");
    let proxy = ServerProxy::start(&tusk);
    tusk.stop(Signal::TERM);

    let wait_job = format!("wait job p@{job_id}");
    for command in ["wait commit p@master", &wait_job, "subscribe commit r", "logs -f -p p"] {
        tusk.fails(&proxy.wrap_script(&format!("tusk {command}")), &["cannot reach"]);
    }
}

#[test]
fn rpc_timeout_still_ends_a_wait() {
    let tusk = create_waiting_job();
    tusk.fails("tusk wait commit p@master --rpc-timeout 300ms", &["Timeout expired"]);
}

#[test]
fn subscribe_commit_prints_each_commit_once_across_reconnects() {
    let mut tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    let mut expected_ids = Vec::new();
    for content in ["1", "2"] {
        tusk.put("r@master:/a", content);
        expected_ids.push(tusk.head("r@master"));
    }
    let command = ProxiedCommand::start(&tusk, "tusk subscribe commit r");

    // The stream cannot resume after a commit that no longer exists.
    tusk.ok("tusk delete commit r@master");
    command.restart_server(&mut tusk, Signal::TERM);
    tusk.put("r@master:/a", "3");
    expected_ids.push(tusk.head("r@master"));

    command.wait_for_output(&tusk, &expected_ids[2]);
    assert_eq!(tusk.ok("tail -n +2 stdout | cut -f 3"), expected_ids.join("\n"));
}

#[test]
fn followed_logs_print_each_line_once_across_reconnects() {
    for (flags, expected_output) in
        [("", "old\nsame\nsame\nnew\nsame\nend"), ("--tail 1", "same\nnew\nsame\nend")]
    {
        let mut tusk = Tusk::with_pipeline(r#"cat "$in""#, "");
        tusk.put("r@master:/a", "old\nsame\nsame\n");
        tusk.job("p");
        let command = ProxiedCommand::start(&tusk, &format!("tusk logs -f -p p {flags}"));

        command.restart_server(&mut tusk, Signal::TERM);
        tusk.put("r@master:/b", "new\nsame\nend\n");

        command.wait_for_output(&tusk, "end");
        assert_eq!(tusk.ok("cat stdout"), expected_output);
    }
}

#[test]
fn run_completes_after_the_server_that_it_joined_stops() {
    let mut tusk = Tusk::on_folder();
    tusk.serve("");
    let script =
        format!("touch @HERE@/started; until [ -e @HERE@/go ]; do sleep 0.02; done; {COPY}");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), &tusk.expand(&script), ""));
    tusk.write("data/a", "1");
    let mut run = tusk.spawn("exec tusk run -f p.yaml --in r=data --out p=out --dir server");
    tusk.until("test -e started");

    tusk.stop(Signal::TERM);
    tusk.write("go", "");

    assert!(run.wait().unwrap().success());
    assert_eq!(tusk.folder("out"), "a=1");
}
