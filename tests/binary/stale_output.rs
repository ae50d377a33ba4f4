//! Reads of a commit whose job has not succeeded, which holds an earlier job's files.

use crate::harness::{COPY, Tusk};

/// Returns a server and the ID of the job of `p` that succeeded. A datum `/bad` fails, and `/slow` hangs.
fn run_first_job() -> (Tusk, String) {
    let script = format!("case $in in */bad) exit 1;; */slow) sleep 600;; esac; {COPY}");
    let tusk = Tusk::with_pipeline(&script, "datum_tries: 1");
    tusk.put("r@master:/a", "old");
    let job_id = tusk.job("p").id;
    (tusk, job_id)
}

fn capture_stderr(tusk: &Tusk, command: &str) -> String {
    tusk.ok(&format!("{command} 2>&1 >/dev/null"))
}

#[test]
fn each_read_of_a_failed_jobs_commit_names_the_job_that_made_the_files() {
    let (tusk, good_id) = run_first_job();
    tusk.put("r@master:/bad", "1");
    tusk.put("r@master:/a", "new");
    let failed_id = tusk.job("p").id;
    tusk.ok("tusk create repo copy");

    let expected = format!(
        "Job p@{failed_id} did not succeed, so these are the files of p@{good_id}, the last job that succeeded."
    );
    for command in [
        format!("tusk get file p@{failed_id}:/a"),
        format!("tusk get file -r p@{failed_id}:/ -o got"),
        format!("tusk list file p@{failed_id}"),
        format!("tusk glob file 'p@{failed_id}:/*'"),
        format!("tusk inspect file p@{failed_id}:/a"),
        format!("tusk diff file p@{failed_id} p@{good_id}"),
        format!("tusk diff file p@{good_id} p@{failed_id}"),
        format!("tusk copy file p@{failed_id}:/a copy@master:/a"),
        "tusk get file p@master:/a".into(),
    ] {
        assert_eq!(capture_stderr(&tusk, &command), expected, "{command}");
    }
    assert_eq!(tusk.ok(&format!("tusk get file p@{failed_id}:/a")), "old");
}

#[test]
fn a_read_of_a_running_jobs_commit_says_that_it_has_not_ended() {
    let (tusk, good_id) = run_first_job();
    tusk.put("r@master:/slow", "1");
    let notice = capture_stderr(&tusk, "tusk get file p@master:/a");
    assert!(notice.contains("has not ended") && notice.contains(&good_id), "{notice}");
}

#[test]
fn a_notice_names_no_commit_that_has_other_files() {
    let (tusk, first_id) = run_first_job();
    tusk.put("r@master:/a", "second");
    let second_id = tusk.job("p").id;
    tusk.put("r@master:/bad", "1");
    tusk.job("p");
    tusk.ok(&format!("tusk squash commit {second_id}"));

    let notice = capture_stderr(&tusk, "tusk get file p@master:/a");
    assert!(notice.contains("did not succeed") && !notice.contains(&first_id), "{notice}");
}

#[test]
fn reads_of_other_commits_print_no_notice() {
    let (tusk, _) = run_first_job();
    assert_eq!(capture_stderr(&tusk, "tusk get file p@master:/a"), "");
    tusk.ok("tusk start commit r@master");
    assert_eq!(capture_stderr(&tusk, "tusk get file r@master:/a"), "");
}
