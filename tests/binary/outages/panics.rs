//! What a panic does to the process. No input causes one, so each test runs itself as a child
//! process that installs the server's panic hook and then panics.

use std::{
    process::{Command, Output},
    time::Duration,
};

use tusk_pfs::{Pfs, RepoKey, objects::Objects};
use tusk_server::{Runtimes, install_panic_hook, run_with_fatal_panics};

/// Holds the child's temporary directory, which the parent removes.
const DIRECTORY_VARIABLE: &str = "TUSK_TEST_PANIC_DIRECTORY";
const PANIC_MESSAGE: &str = "injected panic";
/// A child that has not exited by then returns, so that its test fails.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

/// In the parent, runs the current test as a child and returns its output. In the child, runs
/// `scenario` and exits with 0.
fn run_in_child_process(scenario: impl FnOnce()) -> Output {
    if std::env::var_os(DIRECTORY_VARIABLE).is_some() {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        install_panic_hook();
        scenario();
        std::process::exit(0);
    }
    let directory = tempfile::tempdir().unwrap();
    let test_name = std::thread::current().name().unwrap().to_owned();
    Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &test_name, "--nocapture"])
        .env(DIRECTORY_VARIABLE, directory.path())
        .output()
        .unwrap()
}

fn open_store() -> Pfs {
    let directory = std::env::var(DIRECTORY_VARIABLE).unwrap();
    let objects = Objects::open(&format!("{directory}/store")).unwrap();
    Pfs::open(objects, directory.as_ref(), Default::default()).unwrap()
}

fn inject_panic() {
    panic!("{PANIC_MESSAGE}");
}

#[track_caller]
fn assert_outcome(output: &Output, expected_status: i32, expected_log: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(expected_status), "{stderr}");
    assert!(stderr.contains(PANIC_MESSAGE) && stderr.contains(expected_log), "{stderr}");
}

#[track_caller]
fn assert_fatal(output: &Output) {
    assert_outcome(output, 101, "exiting because a thread has panicked");
}

#[test]
fn a_panic_in_the_journal_thread_ends_the_process() {
    let output = run_in_child_process(|| {
        let pfs = open_store();
        let watch = pfs.journal.watch("repo/".into(), inject_panic);
        let _ticket = pfs.submit(|txn| txn.create_repo(&RepoKey::user("default", "r"), ""));
        std::thread::sleep(EXIT_TIMEOUT);
        std::mem::forget((watch, pfs));
    });

    assert_fatal(&output);
}

#[test]
fn a_panic_in_a_background_task_ends_the_process() {
    let output = run_in_child_process(|| {
        let runtime = Runtimes::new().unwrap().background;
        runtime.block_on(runtime.spawn(async { inject_panic() })).unwrap_err();
    });

    assert_fatal(&output);
}

#[test]
fn a_panic_in_an_accept_loop_ends_the_process() {
    let output = run_in_child_process(|| {
        let runtimes = Runtimes::new().unwrap();
        runtimes.spawn_listener(async { inject_panic() });
        std::thread::sleep(EXIT_TIMEOUT);
    });

    assert_fatal(&output);
}

#[test]
fn a_panic_in_a_handler_that_changes_shared_state_ends_the_process() {
    let output = run_in_child_process(|| {
        let runtime = Runtimes::new().unwrap().requests;
        runtime
            .block_on(runtime.spawn_blocking(|| run_with_fatal_panics(inject_panic)))
            .unwrap_err();
    });

    assert_fatal(&output);
}

#[test]
fn a_panic_in_a_handler_discards_its_transaction_and_later_requests_succeed() {
    let output = run_in_child_process(|| {
        let runtime = Runtimes::new().unwrap().requests;
        let pfs = std::sync::Arc::new(open_store());
        let handler_pfs = pfs.clone();
        let handler = runtime.spawn_blocking(move || {
            handler_pfs.transact(|txn| {
                let repo = txn.create_repo(&RepoKey::user("default", "r"), "");
                inject_panic();
                repo
            })
        });
        assert!(runtime.block_on(handler).is_err_and(|error| error.is_panic()));

        pfs.transact(|txn| txn.create_repo(&RepoKey::user("default", "r"), "")).unwrap();
    });

    assert_outcome(&output, 0, "its handler panicked");
}
