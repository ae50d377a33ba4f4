//! Downloads are complete or absent, and set modes the same way in all their forms.

use std::{os::unix::process::ExitStatusExt, process::Child};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    harness::{COPY, Tusk, input, spec},
    server_proxy::ServerProxy,
};

/// Returns a server whose repo `r` has the 16 MiB file `/large`.
fn serve_large_file() -> Tusk {
    let tusk = Tusk::serving();
    tusk.write("large", vec![b'x'; 16 << 20]);
    tusk.ok("tusk create repo r; tusk put file r@master -f large; mkdir out");
    tusk
}

/// Starts `command`, and returns once it has written part of a file below `directory` and stalls.
fn start_stalled_download(tusk: &Tusk, command: &str, directory: &str) -> (Child, ServerProxy) {
    let proxy = ServerProxy::start(tusk);
    proxy.pause_after(6 << 20);
    let child = tusk.spawn(&proxy.wrap_script(command));
    tusk.until(&format!("find {directory} -type f -size +1024k | grep -q ."));
    (child, proxy)
}

fn terminate_download(mut child: Child, signal: Signal) {
    kill_process(Pid::from_child(&child), signal).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
}

#[test]
fn a_signal_leaves_no_partial_or_temporary_file() {
    let tusk = serve_large_file();
    let commands = [
        "exec tusk get file r@master:/large -o out/large",
        "exec tusk get file -r r@master:/ -o out",
    ];
    for command in commands {
        for (setup, expected_files) in [("rm -f out/*", ""), ("echo old >out/large", "large=old")] {
            tusk.ok(setup);
            let (child, _proxy) = start_stalled_download(&tusk, command, "out");
            terminate_download(child, Signal::TERM);
            assert!(tusk.folder("out") == expected_files, "{command} after {setup}");
        }
    }
}

#[test]
fn sigint_leaves_no_partial_file() {
    let tusk = serve_large_file();
    // A test runner that was started in the background passes SIGINT on as ignored.
    let command = "exec env --default-signal=INT tusk get file r@master:/large -o out/large";
    let (child, _proxy) = start_stalled_download(&tusk, command, "out");
    terminate_download(child, Signal::INT);
    assert_eq!(tusk.ok("ls -A out"), "");
}

#[test]
fn an_ignored_signal_does_not_end_a_download() {
    let tusk = serve_large_file();
    let command = "trap '' HUP; exec tusk get file r@master:/large -o out/large";
    let (mut child, proxy) = start_stalled_download(&tusk, command, "out");

    kill_process(Pid::from_child(&child), Signal::HUP).unwrap();
    proxy.resume_forwarding();

    assert!(child.wait().unwrap().success());
    tusk.ok("cmp large out/large");
}

#[test]
fn an_interrupted_debug_datum_leaves_no_partial_input() {
    let tusk = serve_large_file();
    tusk.create(&spec("p", &input("r", "/*"), "true", ""));
    let job = format!("p@{}", tusk.job("p").id);
    let datum_id = tusk.raw(&format!("tusk list datum {job}"))[0]["datum"]["id"].to_string();

    let command = format!("exec tusk debug datum {job} {datum_id} --dir out -- true");
    let (child, _proxy) = start_stalled_download(&tusk, &command, "out");
    terminate_download(child, Signal::TERM);

    assert_eq!(tusk.ok("find out -type f"), "");
}

#[test]
fn a_lost_server_leaves_the_target_of_a_symlink_unchanged() {
    let mut tusk = serve_large_file();
    tusk.ok("echo old >out/target; ln -s out/target link");
    let command = "exec tusk get file r@master:/large -o link";
    let (mut child, proxy) = start_stalled_download(&tusk, command, "out");

    tusk.stop(Signal::KILL);
    proxy.resume_forwarding();
    // Socket buffers may hold the rest of the file.
    let expected_size = if child.wait().unwrap().success() { 16 << 20 } else { 4 };

    assert_eq!(tusk.ok("test -L link; ls -A out"), "target");
    assert_eq!(tusk.ok("wc -c <out/target"), expected_size.to_string());
}

#[test]
fn a_resumable_download_gets_its_name_only_when_complete() {
    let tusk = serve_large_file();
    let command = "exec tusk get file r@master:/large -o out/large --retry";
    let (child, _proxy) = start_stalled_download(&tusk, command, "out");
    terminate_download(child, Signal::TERM);
    assert_eq!(tusk.ok("ls -A out"), "large.tusk-partial");

    tusk.ok(command);

    assert_eq!(tusk.ok("cmp large out/large; ls -A out"), "large");
}

#[test]
fn a_resumable_download_does_not_append_to_an_unrelated_file() {
    let tusk = serve_large_file();
    tusk.write("out/large", "mine");
    tusk.fails("tusk get file r@master:/large -o out/large --retry", &["other bytes"]);
    assert!(tusk.folder("out") == "large=mine");
}

/// Returns a server whose repo `r` has the files of `data`: `plain` and the executable `script`.
fn serve_script_and_plain_file() -> Tusk {
    let tusk = Tusk::serving();
    tusk.ok("mkdir data; echo 1 >data/plain; echo 2 >data/script; chmod +x data/script");
    tusk.ok("tusk create repo r; tusk put file -r r@master:/ -f data");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    tusk
}

const DOWNLOAD_FORMS: [&str; 4] = [
    "tusk get file -r r@master:/ -o out",
    "for name in plain script; do tusk get file r@master:/$name -o out/$name; done",
    "for name in plain script; do tusk get file \"r@master:/$name*\" -o out/$name; done",
    "for name in plain script; do tusk get file r@master:/$name -o out/$name --retry; done",
];

#[test]
fn new_files_get_the_executable_bit_and_the_umask_in_all_forms() {
    let tusk = serve_script_and_plain_file();
    for command in DOWNLOAD_FORMS.into_iter().chain(["tusk run -f p.yaml --in r=data --out p=out"])
    {
        tusk.ok(&format!("rm -rf out; umask 027; {command}"));
        assert_eq!(tusk.ok("stat -c %a out/plain out/script"), "640\n750", "{command}");
    }
}

#[test]
fn replaced_files_keep_their_read_and_write_permissions_in_all_forms() {
    let tusk = serve_script_and_plain_file();
    for command in DOWNLOAD_FORMS {
        tusk.ok("rm -rf out; mkdir out; touch out/plain out/script");
        tusk.ok(&format!("chmod 775 out/plain; chmod 600 out/script; umask 022; {command}"));
        assert_eq!(tusk.ok("stat -c %a out/plain out/script"), "664\n700", "{command}");
    }
}

#[test]
fn devices_fifos_and_file_descriptors_are_written_through() {
    let tusk = serve_script_and_plain_file();
    let get = "tusk get file r@master:/plain -o";

    assert_eq!(tusk.ok(&format!("{get} /dev/stdout")), "1");
    assert_eq!(tusk.ok(&format!("{get} /dev/null; test -c /dev/null")), "");
    assert_eq!(tusk.ok(&format!("mkfifo fifo; cat fifo & {get} fifo; wait; test -p fifo")), "1");
    assert_eq!(tusk.ok(&format!("{get} /dev/fd/3 3>&1")), "1");

    tusk.ok(&format!("echo 0 >log; {get} /dev/stdout >>log; {get} /dev/fd/3 3>>log"));
    assert_eq!(tusk.ok("cat log"), "0\n1\n1");
}

#[test]
fn an_interrupted_run_leaves_no_partial_output_and_is_completed_by_the_next() {
    let tusk = serve_large_file();
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    let run = "exec tusk run -f p.yaml --out p=out --dir server";
    // The edited endpoint file makes the run join the server through the proxy.
    let edit_endpoint = r#"cp server/endpoint.json direct.json; sed -i "s|grpc://[0-9.:]*|$PACHD_ADDRESS|" server/endpoint.json"#;

    let (child, _proxy) = start_stalled_download(&tusk, &format!("{edit_endpoint}; {run}"), "out");
    terminate_download(child, Signal::TERM);
    assert_eq!(tusk.ok("ls -A out; find server/ledgers -name '.tusk-*'"), "");

    tusk.ok(&format!("cp direct.json server/endpoint.json; {run}"));
    tusk.ok("cmp large out/large");
}
