//! `tusk run`

use crate::harness::{COPY, Tusk, input, spec};

const RUN: &str = "tusk run -f p.yaml --in r=d --out p=out";

fn with_copier() -> Tusk {
    let tusk = Tusk::on_folder();
    tusk.write(
        "p.yaml",
        spec("p", &input("r", "/*"), &format!(r#"! grep -rq bad "$in" || exit 3; {COPY}"#), ""),
    );
    tusk.ok("mkdir -p d/s; echo 1 >d/a; echo 2 >d/s/b");
    tusk
}

#[test]
fn the_example_does_just_the_work_that_an_edit_needs() {
    for namespace in ["", "1"] {
        let mut tusk = Tusk::new();
        tusk.env.push(("TUSK_NO_NAMESPACE", namespace.into()));
        tusk.ok(&format!("cp -R '{}/examples/wordcount/.' .", env!("CARGO_MANIFEST_DIR")));
        let run = |edit: &str| {
            tusk.ok(&format!("{edit}; tusk run -f pipelines.yaml --in texts=texts --out top=-"))
        };
        let report = |counts: [&str; 3], top: &str| {
            format!(
                "count: {}\ntotal: {}\ntop: {}\n\n==> top:/top.txt <==\n{top}",
                counts[0], counts[1], counts[2]
            )
        };
        let (ran, skipped) = ("1 ran, 0 skipped", "0 ran, 1 skipped");
        let top = "8 the\n6 a\n6 tusk\n4 of\n3 and";

        assert_eq!(run("true"), report(["3 ran, 0 skipped", ran, ran], top));
        assert_eq!(run("touch texts/*"), report(["0 ran, 3 skipped", skipped, skipped], top));
        assert_eq!(
            run("echo '# a remark' >>total/total.sh"),
            report(["0 ran, 3 skipped", ran, skipped], top)
        );
        let more = "9 tusk\n8 the\n6 a\n4 of\n3 and";
        assert_eq!(
            run("cp texts/walrus.txt old; echo tusk tusk tusk >>texts/walrus.txt"),
            report(["1 ran, 2 skipped", ran, ran], more)
        );
        assert_eq!(
            run("mv old texts/walrus.txt"),
            report(["0 ran, 3 skipped", skipped, skipped], top)
        );
    }
}

#[test]
fn an_output_folder_loses_only_files_that_tusk_wrote() {
    let tusk = with_copier();
    tusk.ok(&format!("echo 3 >d/c; {RUN}; echo mine >out/mine; echo edited >out/c"));
    tusk.ok(&format!("rm -r d/s d/c; echo 4 >d/s; rm out/a; {RUN}"));
    assert_eq!(tusk.folder("out"), "a=1 c=edited mine=mine s=4");
    assert!(tusk.ok(RUN).ends_with("out has 2 files from p (0 written, 0 removed)"));
    tusk.ok(&format!("rm d/*; {RUN}"));
    assert_eq!(tusk.folder("out"), "c=edited mine=mine");
}

#[test]
fn a_failed_run_leaves_the_output_and_tries_again_next_time() {
    let tusk = with_copier();
    tusk.ok(&format!("{RUN}; echo bad >d/a; echo 5 >d/new"));
    for report in ["p: 1 ran, 1 skipped, 1 failed", "p: 0 ran, 2 skipped, 1 failed"] {
        tusk.fails(&format!("{RUN} >&2"), &[report, "in:/a", "exit status 3"]);
        assert_eq!(tusk.folder("out"), "a=1 s/b=2");
    }
    assert!(tusk.ok(&format!("echo 1 >d/a; {RUN}")).starts_with("p: 0 ran, 3 skipped"));
    assert_eq!(tusk.folder("out"), "a=1 new=5 s/b=2");
}

#[test]
fn state_and_output_inside_an_input_are_not_input() {
    let tusk = with_copier();
    let run = "cd d; tusk run -f ../p.yaml --in r=. --out p=result";
    assert!(tusk.ok(run).starts_with("p: 2 ran"));
    assert!(tusk.ok(run).starts_with("p: 0 ran, 2 skipped"));
}

#[test]
fn runs_share_a_folder_with_each_other_and_with_a_server() {
    let mut tusk = with_copier();
    tusk.ok("for n in 1 2 3; do tusk run -f p.yaml --in r=d --out p=out$n --dir server & pids=\"$pids $!\"; done; for pid in $pids; do wait $pid; done");
    assert_eq!(tusk.folder("out3"), "a=1 s/b=2");
    tusk.serve("");
    assert!(
        tusk.ok(&format!("echo 3 >d/a; {RUN} --dir server -j 7"))
            .starts_with("p: 1 ran, 1 skipped")
    );
    assert_eq!(tusk.raw("tusk inspect pipeline p")[0]["parallelism"], "7");
}

#[test]
fn a_pipeline_that_left_the_spec_file_no_longer_runs() {
    let tusk = with_copier();
    tusk.write(
        "extra.yaml",
        spec("extra", &input("r", "/"), &tusk.expand("echo >>@HERE@/ran"), ""),
    );
    tusk.ok(&format!("{RUN} -f extra.yaml; echo 9 >d/a; {RUN}"));
    assert_eq!(tusk.ok("wc -l <ran").trim(), "1");
}

#[test]
fn mistakes_in_the_command_are_named() {
    let tusk = with_copier();
    tusk.fails("tusk run -f p.yaml --in typo=d", &["no spec reads", "they read r"]);
    tusk.fails("tusk run -f p.yaml --in r=nope", &["cannot read nope"]);
    tusk.fails("tusk run -f p.yaml --in r=d --out q=out", &["the pipelines are p"]);
    tusk.fails("tusk run -f p.yaml --in r=d --out p=./d", &["folder of its own"]);
    tusk.fails("tusk run -f p.yaml --in d", &["NAME=FOLDER"]);
    tusk.ok("! test -e .tusk");
    tusk.fails("tusk run -f p.yaml", &["repo default/r not found", "--in"]);
}

#[test]
fn an_interrupted_run_is_not_finished_once_its_input_has_changed() {
    let tusk = with_copier();
    let script =
        format!(r#"{COPY}; if [ "${{in##*/}}" = slow ]; then echo >@HERE@/started; sleep 600; fi"#);
    tusk.write("p.yaml", spec("p", &input("r", "/*"), &tusk.expand(&script), ""));
    tusk.ok(&format!("mkfifo started; touch d/slow; {RUN} & cat started; kill $!"));
    tusk.ok(&format!("rm d/slow; {RUN}"));
    assert_eq!(tusk.folder("out"), "a=1 s/b=2");
}

#[test]
fn a_closed_stdout_hides_neither_the_output_nor_a_failure() {
    let tusk = with_copier();
    let unread = "mkfifo pipe; true <pipe & exec >pipe; wait; rm pipe";
    tusk.ok(&format!("{unread}; {RUN}"));
    assert_eq!(tusk.folder("out"), "a=1 s/b=2");
    tusk.fails(&format!("{unread}; echo bad >d/a; {RUN}"), &["exit status 3"]);
}

#[test]
fn an_input_directory_does_not_pass_for_a_repo_of_another_project() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create project b; tusk create repo r --project b");
    tusk.write("d/a", "new");
    tusk.write("p.yaml", spec("p", "{pfs: {project: b, repo: r, name: in, glob: /*}}", COPY, ""));
    tusk.fails("tusk run --dir server -f p.yaml --in r=d", &["--in r: no spec reads that repo"]);
}

#[test]
fn an_output_name_that_several_projects_share_is_refused() {
    let tusk = Tusk::new();
    let specs = ["p", "p, project: {name: b}"].map(|name| spec(name, &input("r", "/*"), COPY, ""));
    tusk.write("p.yaml", specs.join("---\n"));
    tusk.write("d/a", "1");
    tusk.fails("tusk run -f p.yaml --in r=d --out p=out", &["--out p: several projects"]);
}

#[test]
fn a_dry_run_reports_the_unfinished_job_of_an_interrupted_run() {
    let tusk = with_copier();
    let script = tusk.expand("if [ -p @HERE@/started ]; then echo >@HERE@/started; sleep 600; fi");
    tusk.write("p.yaml", spec("p", &input("r", "/"), &script, ""));
    tusk.ok(&format!("mkfifo started; {RUN} & cat started; kill $!; wait; rm started"));

    let plan = tusk.ok(&format!("{RUN} --dry-run"));
    assert!(plan.contains("is unfinished"), "{plan}");

    tusk.ok(RUN);
    assert_eq!(tusk.ok(&format!("{RUN} --dry-run")), "p: unchanged\n  no new job");
}
