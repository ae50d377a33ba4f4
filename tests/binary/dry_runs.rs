//! A dry run writes nothing, and no short-lived command takes a store from a running server.

use rustix::process::Signal;

use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn a_dry_run_plans_an_input_whose_listing_exceeds_the_node_cache() {
    // The names alone are larger than the 48 MiB node cache.
    const FILE_COUNT: usize = 220_000;
    let tusk = Tusk::new();
    tusk.write("p.yaml", spec("p", &input("r", "/*/first"), COPY, ""));
    let padding = "n".repeat(240);
    for directory_index in 0..FILE_COUNT / 1000 {
        let first_file = tusk.write(&format!("data/{directory_index}/first"), "");
        for file_index in 1..1000 {
            let name = format!("{directory_index}-{file_index}-{padding}");
            std::fs::hard_link(&first_file, first_file.with_file_name(name)).unwrap();
        }
    }

    let plan = tusk.ok("tusk run -f p.yaml --in r=data --dry-run");

    assert!(plan.contains(&format!("{} to run", FILE_COUNT / 1000)), "{plan}");
}

const RUN: &str = "tusk run -f p.yaml --in r=data --out p=out";

fn create_project() -> Tusk {
    let tusk = Tusk::on_folder();
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    tusk.write("data/a", "1");
    tusk
}

/// Returns the path, size and modification time of everything below `directory`.
fn describe_tree(tusk: &Tusk, directory: &str) -> String {
    tusk.ok(&format!("find {directory} -printf '%p %s %T@\n' | sort"))
}

#[test]
fn a_first_dry_run_creates_no_state_directory_or_store() {
    let tusk = create_project();
    let tree_before = describe_tree(&tusk, ".");
    for flags in ["", "--store new-store", "--store file://$PWD/new-store"] {
        let plan = tusk.ok(&format!("{RUN} --dry-run {flags}"));
        assert!(plan.contains("1 to run"), "{plan}");
    }
    assert_eq!(describe_tree(&tusk, "."), tree_before);
}

#[test]
fn dry_runs_leave_an_existing_state_directory_unchanged() {
    let tusk = create_project();
    tusk.ok(&format!("{RUN}; tusk gc --dir .tusk; echo 2 >data/b"));
    let tree_before = describe_tree(&tusk, ".");

    let plan = tusk.ok(&format!("{RUN} --dry-run"));
    tusk.ok("tusk gc --dry-run --dir .tusk");

    assert!(plan.contains("1 to run, 0 from the cache, 1 unchanged"), "{plan}");
    assert_eq!(describe_tree(&tusk, "."), tree_before);
}

#[test]
fn a_dry_run_reads_the_store_of_a_running_server_without_fencing_it() {
    let mut tusk = create_project();
    tusk.serve("");
    tusk.ok(&format!("{RUN} --dir server; echo 2 >data/b"));

    let plan = tusk.ok(&format!("{RUN} --dry-run --store {}", tusk.store));

    assert!(plan.contains("1 to run, 0 from the cache, 1 unchanged"), "{plan}");
    tusk.ok("tusk create repo still-served");
}

#[test]
fn a_dry_run_through_a_running_server_stores_nothing() {
    let mut tusk = create_project();
    tusk.serve("--gc-interval 0s");
    tusk.ok("head -c 20000000 /dev/urandom >data/large");
    let tree_before = describe_tree(&tusk, "server/store");

    let plan = tusk.ok(&format!("{RUN} --dry-run --dir server"));

    assert!(plan.contains("2 to run"), "{plan}");
    assert_eq!(tusk.ok("tusk list repo --raw; test ! -e server/ledgers"), "");
    assert_eq!(describe_tree(&tusk, "server/store"), tree_before);
}

#[test]
fn run_refuses_a_store_that_a_server_is_using() {
    let mut tusk = create_project();
    tusk.serve("");

    tusk.fails(&format!("{RUN} --store {}", tusk.store), &["--take-over"]);

    tusk.ok("tusk create repo still-served");
}

#[test]
fn commands_refuse_their_own_store_once_a_server_has_taken_it() {
    let mut tusk = create_project();
    tusk.ok(RUN);
    tusk.store = tusk.expand("@HERE@/.tusk/store");
    tusk.serve("");

    for command in
        [RUN, "tusk gc --dir .tusk", "tusk fsck --dir .tusk", "tusk backup copy --dir .tusk"]
    {
        tusk.fails(command, &["--take-over"]);
    }

    tusk.ok("tusk create repo still-served");
}

#[test]
fn run_uses_a_store_that_was_closed_cleanly() {
    let mut tusk = create_project();
    tusk.serve("");
    tusk.stop(Signal::TERM);
    tusk.ok(&format!("{RUN} --store {}", tusk.store));
    assert_eq!(tusk.folder("out"), "a=1");
}

#[test]
fn run_recovers_a_crashed_store_from_its_state_directory_or_when_told_to() {
    for flags in ["--dir server", "--store server/store --take-over"] {
        let mut tusk = create_project();
        tusk.serve("");
        tusk.stop(Signal::KILL);
        tusk.fails(&format!("{RUN} --store server/store"), &["--take-over"]);

        tusk.ok(&format!("{RUN} {flags}"));

        assert_eq!(tusk.folder("out"), "a=1");
    }
}

#[test]
fn run_recovers_a_crashed_store_from_a_state_directory_without_writer_ids() {
    let mut tusk = create_project();
    tusk.serve("");
    tusk.stop(Signal::KILL);
    tusk.ok(&format!("rm -f server/writer-ids; {RUN} --dir server"));
    assert_eq!(tusk.folder("out"), "a=1");
}
