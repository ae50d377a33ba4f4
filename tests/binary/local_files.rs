//! Uploads of local files that change while they are read.

use crate::{
    harness::{Tusk, input, spec},
    server_proxy::ServerProxy,
};

/// Exceeds what the client and the sockets buffer.
const LARGE_FILE_BYTES: usize = 48 << 20;
const REWRITE: &str = "tr a b <data/large 1<>data/large";

fn serve_with_large_local_file() -> Tusk {
    let tusk = Tusk::serving();
    tusk.write("data/large", vec![b'a'; LARGE_FILE_BYTES]);
    tusk.write("data/small", "1");
    tusk.ok("tusk create repo r");
    tusk
}

/// Runs `change` while `command` is stalled in the middle of its first large file. Returns whether
/// `command` succeeded. Its stderr is in the file `stderr`.
fn change_during_upload(tusk: &Tusk, command: &str, change: &str) -> bool {
    let proxy = ServerProxy::start(tusk);
    proxy.pause_after(2 << 20);
    let mut child = tusk.spawn(&proxy.wrap_script(&format!("{command} 2>stderr")));
    proxy.wait_until_paused();
    tusk.ok(change);
    proxy.resume_forwarding();
    child.wait().unwrap().success()
}

#[track_caller]
fn assert_upload_fails(command: &str, change: &str, expected_path: &str) {
    let tusk = serve_with_large_local_file();
    tusk.ok("tar cf data.tar data");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), "true", ""));
    tusk.write("code.yaml", spec("p", &input("r", "/*"), "true", "  code: data"));

    assert!(
        !change_during_upload(&tusk, command, change),
        "`{command}` succeeded after `{change}`"
    );

    let stderr = tusk.ok("cat stderr");
    assert!(stderr.contains(&format!("{expected_path} was changed or removed")), "{stderr}");
    assert_eq!(tusk.ok("tusk list commit r --raw; tusk list pipeline --raw"), "");
}

#[test]
fn put_fails_if_a_file_is_rewritten() {
    for flags in ["-f data/large", "-a -f data/large", "-r -f data", "-r --sync -f data"] {
        assert_upload_fails(&format!("tusk put file r@master {flags}"), REWRITE, "data/large");
    }
}

#[test]
fn put_fails_if_a_file_grows_or_shrinks() {
    for change in ["echo more >>data/large", "truncate -s 100 data/large"] {
        assert_upload_fails("tusk put file r@master -f data/large", change, "data/large");
    }
}

#[test]
fn put_fails_if_a_rewrite_restores_the_modification_time() {
    let change = format!("touch -r data/large time; {REWRITE}; touch -r time data/large");
    assert_upload_fails("tusk put file r@master -f data/large", &change, "data/large");
}

#[test]
fn put_fails_if_a_listed_file_vanishes() {
    let command = "tusk put file -r --sync r@master -f data";
    assert_upload_fails(command, "mv data/small data/renamed", "data/small");
}

#[test]
fn untar_fails_if_the_archive_is_rewritten() {
    let change = "printf b | dd of=data.tar bs=1 seek=40000000 conv=notrunc";
    assert_upload_fails("tusk put file --untar r@master -f data.tar", change, "data.tar");
}

#[test]
fn apply_fails_if_a_code_file_is_rewritten() {
    assert_upload_fails("tusk apply -f code.yaml", REWRITE, "data/large");
}

#[test]
fn run_fails_if_an_input_file_is_rewritten() {
    // The edited endpoint file makes the run join the server through the proxy.
    let command = r#"sed -i "s|grpc://[0-9.:]*|$PACHD_ADDRESS|" server/endpoint.json
        tusk run -f p.yaml --in r=data --dir server"#;
    assert_upload_fails(command, REWRITE, "data/large");
}

#[test]
fn a_file_that_is_replaced_by_a_rename_is_put_in_its_old_version() {
    let tusk = serve_with_large_local_file();
    tusk.ok("cp data/large original");

    let change = "echo new >replacement; mv replacement data/large";
    assert!(change_during_upload(&tusk, "tusk put file r@master -f data/large", change));

    tusk.ok("tusk get file r@master:/large | cmp - original");
}

#[test]
fn sources_without_a_meaningful_size_are_read_to_their_end() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; echo piped | tusk put file r@master:/pipe -f /dev/stdin");
    tusk.ok("tusk put file r@master:/version -f /proc/version");

    assert_eq!(tusk.ok("tusk get file r@master:/pipe"), "piped");
    assert_eq!(tusk.ok("tusk get file r@master:/version"), tusk.ok("cat /proc/version"));
}

#[test]
fn sync_sees_every_one_of_rapid_edits_that_keep_the_size() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; mkdir data");
    tusk.ok(r#"for number in $(seq 10 40); do
        echo $number 1<>data/file
        tusk put file -r --sync r@master:/ -f data
        test "$(tusk get file r@master:/file)" = $number
    done"#);
    assert_eq!(tusk.raw("tusk list commit r").len(), 31);
}
