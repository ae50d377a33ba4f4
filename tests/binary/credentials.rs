//! The server's keys, a worker's token and a pipeline's grants reach only what their owner may.

mod authors;
mod cloud_keys;
mod pipeline_grants;
mod slow_transfers;

use crate::harness::{Tusk, input};

/// A container engine that has every image, and whose containers never connect.
const MOCK_ENGINE: &str = r#"#!/bin/sh
case $1 in image) echo sha256:0123;; run) exec cat >/dev/null;; esac
"#;

/// Returns a test directory in which robots can create pipelines, whose jobs never end. It has no
/// server yet.
fn create_mock_cluster() -> Tusk {
    let mut tusk = Tusk::on_folder();
    let engine_path = tusk.write("engine", MOCK_ENGINE);
    tusk.ok("chmod +x engine");
    tusk.env.push(("TUSK_CONTAINER_ENGINE", engine_path.display().to_string()));
    tusk
}

/// Lets the robot `name` create repos and pipelines, and returns a script prefix that logs in as it.
fn create_robot(tusk: &Tusk, name: &str) -> String {
    tusk.ok(&format!("tusk auth set project default projectWriter robot:{name}"));
    format!("export TUSK_TOKEN={};", tusk.ok(&format!("tusk auth get-robot-token {name} -q")))
}

/// Returns the spec of a container pipeline `p`. `extra_yaml` follows the keys of `transform`.
fn format_container_spec(input: &str, extra_yaml: &str) -> String {
    format!(
        "pipeline: {{name: p}}\ninput: {input}\ntransform:\n  image: mock\n  cmd: [cat]\n{extra_yaml}\n"
    )
}

/// Writes the spec of a container pipeline `p` over the repo `r` to `p.yaml`.
fn write_container_spec(tusk: &Tusk, extra_yaml: &str) {
    tusk.write("p.yaml", format_container_spec(&input("r", "/*"), extra_yaml));
}

/// Stops the server, edits its store as an earlier version might have left it, and starts it again.
fn edit_store(tusk: &mut Tusk, edit: impl FnOnce(&mut tusk_pfs::Transaction)) {
    tusk.stop(rustix::process::Signal::TERM);
    let index_directory = tusk.path().join("index");
    let pfs = tusk_pfs::Pfs::open(tusk.objects(), &index_directory, tusk_pps::HOOKS).unwrap();
    let run = |txn: &mut tusk_pfs::Transaction| {
        edit(txn);
        Ok::<_, tusk_pfs::Error>(())
    };
    pfs.transact(run).unwrap();
    pfs.journal.close();
    drop(pfs);
    tusk.serve("");
}
