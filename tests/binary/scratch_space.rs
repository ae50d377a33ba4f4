//! Each attempt starts with empty temporary directories, and `$TUSK_CACHE` is kept. Whatever
//! trees code leaves are removed.

use std::{path::PathBuf, process::Command};

use rustix::process::Signal;

use crate::harness::{Tusk, input, spec};

const NAMESPACE_SETTINGS: [&str; 2] = ["", "1"];

/// Runs `script` on the datums `a`, `b` and `c` in one worker, and returns the output files.
fn run_three_datums(no_namespace: &str, script: &str, more: &str) -> String {
    let mut tusk = Tusk::new();
    tusk.env.push(("TUSK_NO_NAMESPACE", no_namespace.into()));
    tusk.serve("");
    tusk.ok("tusk create repo r; mkdir d; touch d/a d/b d/c; tusk put file -r r@master:/ -f d");
    tusk.ok("echo '{metadata: {name: db}, stringData: {key: hushhush}}' | tusk create secret");
    tusk.create(&spec("p", &input("r", "/*"), &tusk.expand(script), &tusk.expand(more)));

    let job = tusk.job("p");
    assert_eq!(job.summary(), "success 3 processed", "{}", job.complaint);
    tusk.files("p@master")
}

/// Returns a script that appends the datum's name to the file `path`, and outputs that file.
fn format_append_script(path: &str) -> String {
    format!(r#"printf %s "${{in##*/}}" >>"{path}"; cp "{path}" "$PFS/out/${{in##*/}}""#)
}

/// Returns whether workers get a `/pfs` and a `/tmp` of their own on this machine.
fn has_namespaces() -> bool {
    Tusk::new().output("tusk worker --probe --scratch probe").status.success()
}

#[test]
fn a_datum_does_not_see_the_temporary_files_of_earlier_datums() {
    for no_namespace in NAMESPACE_SETTINGS {
        let output = run_three_datums(no_namespace, &format_append_script("$TMPDIR/log"), "");
        assert_eq!(output, "a=a b=b c=c");
    }
}

#[test]
fn the_private_directories_of_a_namespace_are_emptied_except_for_secrets() {
    // Without namespaces these paths are the machine's, and `mount_path` is refused.
    let paths: &[&str] = match has_namespaces() {
        true => &["/tmp/log", "/tmp/keys/log", "/tusk-test-log"],
        false => &[],
    };
    for path in paths {
        let script = format!("grep -q hushhush /tmp/keys/db/key; {}", format_append_script(path));
        let secrets = "  secrets: [{name: db, mount_path: /tmp/keys/db}]";
        assert_eq!(run_three_datums("", &script, secrets), "a=a b=b c=c", "{path}");
    }
}

#[test]
fn the_cache_directory_is_kept_between_datums() {
    for no_namespace in NAMESPACE_SETTINGS {
        let script = format_append_script("${TUSK_CACHE:?}/log");
        assert_eq!(run_three_datums(no_namespace, &script, ""), "a=a b=ab c=abc");
    }
}

#[test]
fn err_cmd_sees_the_temporary_files_of_the_failed_attempt_and_the_retry_does_not() {
    let script =
        format!(r#"{}; [ -e "@HERE@/seen-${{in##*/}}" ]"#, format_append_script("$TMPDIR/log"));
    let err_cmd = r#"  err_cmd: [sh, -ec, 'cp "$TMPDIR/log" "@HERE@/seen-${in##*/}"']"#;
    assert_eq!(run_three_datums("", &script, err_cmd), "a=a b=b c=c");
}

#[test]
fn a_temporary_directory_that_was_replaced_by_a_link_is_restored_without_following_it() {
    let script = r#"mkdir -p @HERE@/own; [ ! -L "$TMPDIR" ]; touch "@HERE@/own/${in##*/}"
ls @HERE@/own | tr -d '\n' >"$PFS/out/${in##*/}"; rmdir "$TMPDIR"; ln -s @HERE@/own "$TMPDIR""#;
    assert_eq!(run_three_datums("1", script, "datum_tries: 1"), "a=a b=ab c=abc");
}

#[test]
fn temporary_files_last_as_long_as_a_persistent_process() {
    let script = format!(
        r#"while tusk next datum; do . "$PFS/.env"; {}
if [ "${{in##*/}}" = c ] && [ ! -e @HERE@/failed ]; then touch @HERE@/failed; exit 1; fi; done"#,
        format_append_script("$TMPDIR/log")
    );
    assert_eq!(run_three_datums("", &script, "  datum_batching: true"), "a=a b=ab c=c");
}

/// Defines `nest DIRECTORY N`, which creates a tree N thousand levels deep. Each step moves the
/// tree below 1,000 new levels, so that no path exceeds `PATH_MAX`.
const NEST: &str = r#"nest() (cd "$1"; levels=$(printf 'd/%.0s' $(seq 999)); mkdir top
for _ in $(seq $2); do mkdir -p "new/$levels"; mv top "new/$levels"; mv new top; done)"#;

/// Removes a test's directory with `rm`, because `TempDir` overflows its stack on a deep tree that
/// a failed test has left.
struct DeepTreeGuard(PathBuf);

impl Drop for DeepTreeGuard {
    fn drop(&mut self) {
        Command::new("rm").arg("-rf").arg(&self.0).status().ok();
    }
}

#[test]
fn deep_trees_are_removed_between_datums_and_with_the_pipeline() {
    let script = format!(
        r#"{NEST}
for directory in "$TMPDIR" . "$PFS"; do [ ! -e "$directory/top" ]; done
if [ "${{in##*/}}" = a ]; then nest "$TMPDIR" 3; nest . 3; nest "$PFS" 3; else nest "$TMPDIR" 3; nest "$TUSK_CACHE" 16; fi"#
    );
    let mut tusk = Tusk::with_pipeline(&script, "datum_tries: 1");
    let _guard = DeepTreeGuard(tusk.path().into());
    tusk.ok("mkdir d; touch d/a d/b; tusk put file -r r@master:/ -f d");
    assert_eq!(tusk.job("p").summary(), "success 2 processed");

    tusk.ok("tusk delete pipeline p");
    assert!(tusk.stop(Signal::TERM));
    assert_eq!(tusk.ok("ls server/tusk-workers"), "");
}

#[test]
fn a_deep_tree_that_a_killed_server_left_is_removed_at_start() {
    let mut tusk = Tusk::new();
    let _guard = DeepTreeGuard(tusk.path().into());
    tusk.ok(&format!("{NEST}; mkdir -p server/tusk-workers/old; nest server/tusk-workers/old 16"));
    tusk.serve("");
    assert_eq!(tusk.ok("ls server/tusk-workers"), "");
}

#[test]
fn an_output_that_is_too_deep_fails_its_datum() {
    let tusk = Tusk::with_pipeline(&format!(r#"{NEST}; nest "$PFS/out" 3"#), "datum_tries: 1");
    let _guard = DeepTreeGuard(tusk.path().into());
    tusk.put("r@master:/a", "");
    tusk.job("p").assert_says(&["its output cannot be stored"]);
}

#[test]
fn an_output_as_deep_as_a_path_may_be_is_stored_and_read_downstream() {
    let script = r#"directory="$PFS/out/$(printf 'd/%.0s' $(seq 1500))"; mkdir -p "$directory"; cp "$in" "$directory""#;
    let tusk = Tusk::with_pipeline(script, "datum_tries: 1");
    let script = r#"find "$PFS/in/" -type f -exec cat {} + >"$PFS/out/all""#;
    tusk.create(&spec("q", &input("p", "/"), script, "datum_tries: 1"));
    for content in ["1", "2"] {
        tusk.put("r@master:/a", content);
        assert_eq!(tusk.job("q").summary(), "success 1 processed");
        assert_eq!(tusk.files("q@master"), format!("all={content}"));
    }
    tusk.ok("tusk gc; tusk fsck; tusk delete file r@master:/a");
    assert!(tusk.job("q").summary().starts_with("success"));
}
