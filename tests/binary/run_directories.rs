//! `tusk run` keeps inputs, code, outputs and the user's own files apart.

use std::collections::BTreeSet;

use rand::{SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::harness::{COPY, Tusk, input, spec};

const RUN: &str = "tusk run -f p.yaml --in r=data --out p=out";

/// Returns a directory with `data/a`, `data/sub/b`, and specs in which `p` copies `r`, and `q` `p`.
fn create_project() -> Tusk {
    let tusk = Tusk::on_folder();
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    tusk.write("q.yaml", spec("q", &input("p", "/*"), COPY, ""));
    tusk.write("data/a", "1");
    tusk.write("data/sub/b", "2");
    tusk
}

#[test]
fn an_output_file_is_never_written_into_an_input() {
    let tusk = create_project();
    let script = r#"mkdir "$PFS/out/sub"; echo new | tee "$PFS/out/first" >"$PFS/out/sub/b""#;
    tusk.write("p.yaml", spec("p", &input("r", "/"), script, ""));
    tusk.ok("ln -s data link");

    for flags in ["--out p=data", "--out p=link", "--out p=data --overwrite"] {
        let command = format!("tusk run -f p.yaml --in r=data/sub {flags}");
        tusk.fails(&command, &["sub/b", "an input directory"]);
        assert_eq!(tusk.folder("data"), "a=1 sub/b=2");
    }
}

#[test]
fn an_output_file_is_never_written_into_code_state_or_another_output() {
    let tusk = create_project();
    tusk.write("code.yaml", spec("p", &input("r", "/*"), COPY, "  code: out/sub"));
    tusk.ok("mkdir -p out/sub");

    tusk.fails("tusk run -f code.yaml --in r=data --out p=out", &["a code directory"]);
    tusk.fails(&format!("{RUN} -f q.yaml --out q=out/sub"), &["an output directory"]);
    assert_eq!(tusk.folder("out"), "");
    tusk.fails(&format!("{RUN} --dir out/sub"), &["Tusk's state"]);
}

#[test]
fn an_output_directory_may_contain_the_input() {
    let tusk = create_project();
    let run = "tusk run -f p.yaml --in r=data --out p=.";
    tusk.ok(&format!("{run}; echo 3 >data/a; {run}"));
    assert_eq!(tusk.ok("cat a sub/b"), "3\n2");
}

#[test]
fn a_file_of_the_user_at_an_output_path_stops_all_writes() {
    let tusk = create_project();
    tusk.write("second/sub/b", "mine");
    let run = format!("{RUN} -f q.yaml --out q=second");

    tusk.fails(&run, &["no record of writing, in second/sub/b", "--overwrite"]);
    assert_eq!(tusk.ok("test ! -e out; find second -type f -exec cat {} +"), "mine");

    tusk.ok(&format!("{run} --overwrite"));
    assert_eq!(tusk.folder("second"), "a=1 sub/b=2");
}

#[test]
fn an_edited_output_file_is_not_replaced() {
    let tusk = create_project();
    // The edit keeps the size, and directly follows the write.
    tusk.ok(&format!("{RUN}; printf 9 1<>out/a; rm data/sub/b"));
    tusk.fails(RUN, &["edited after Tusk wrote it, in out/a", "--overwrite"]);
    assert_eq!(tusk.folder("out"), "a=9 sub/b=2");
}

#[test]
fn a_path_that_is_obstructed_by_the_users_files_stops_all_writes() {
    for (setup, obstruction) in [
        ("mkdir -p out/sub/b; echo mine >out/sub/b/c", "out/sub/b"),
        ("mkdir out; echo mine >out/sub", "out/sub"),
        ("mkdir out other; ln -s ../other out/sub", "out/sub"),
    ] {
        let tusk = create_project();
        tusk.ok(setup);
        let files_before = tusk.folder("out");
        tusk.fails(&format!("{RUN} --overwrite"), &[obstruction]);
        assert_eq!(tusk.folder("out"), files_before);
    }
}

#[test]
fn output_files_and_directories_can_swap_types() {
    let tusk = create_project();
    tusk.ok(&format!(
        "{RUN}; rm -r data/*; mkdir data/a; echo 3 >data/a/c; echo 4 >data/sub; {RUN}"
    ));
    assert_eq!(tusk.folder("out"), "a/c=3 sub=4");
}

#[test]
fn one_directory_cannot_have_two_roles_under_different_names() {
    let tusk = create_project();
    tusk.ok("mkdir real; ln -s real link; ln -s data data-link");
    for outputs in ["p=real/new q=link/new", "p=new q=other/../new", "p=data-link", "p=.tusk"] {
        let command = format!("tusk run -f p.yaml -f q.yaml --in r=data --out {outputs}");
        tusk.fails(&command, &["of its own"]);
    }
    tusk.fails("tusk run -f p.yaml --in r=data --out p=.tusk/store", &["inside Tusk's state"]);
    tusk.ok("test ! -e .tusk");
}

#[test]
fn outputs_are_updated_after_the_state_directory_is_deleted() {
    let tusk = create_project();
    tusk.ok(&format!("{RUN}; rm -r .tusk data/sub; echo 3 >data/a; {RUN}"));
    assert_eq!(tusk.folder("out"), "a=3");
}

#[test]
fn identical_outputs_are_adopted_after_all_records_are_deleted() {
    let tusk = create_project();
    tusk.ok(&format!("{RUN}; rm -rf .tusk .cache; {RUN}; echo 3 >data/a; {RUN}"));
    assert_eq!(tusk.folder("out"), "a=3 sub/b=2");
}

#[test]
fn outputs_are_updated_after_the_project_is_moved() {
    let tusk = create_project();
    tusk.ok(&format!("{RUN}; mkdir moved; mv .tusk data out p.yaml moved"));
    tusk.ok(&format!("cd moved; echo 3 >data/a; {RUN}"));
    assert_eq!(tusk.folder("moved/out"), "a=3 sub/b=2");
}

/// Like [`create_project`], with the project in the subdirectory `project`.
fn create_movable_project() -> Tusk {
    let tusk = create_project();
    tusk.ok("mkdir project; mv data p.yaml project");
    tusk
}

#[test]
fn stale_outputs_are_removed_after_the_project_is_moved_or_copied() {
    for (command, output) in [("mv", "out"), ("cp -R", "out"), ("mv", "data/out")] {
        let tusk = create_movable_project();
        let run = format!("tusk run -f p.yaml --in r=data --out p={output}");
        tusk.ok(&format!("cd project; {run}; cd ..; {command} project new"));

        tusk.ok(&format!("cd new; rm -r data/sub; {run}"));

        assert_eq!(tusk.folder(&format!("new/{output}")), "a=1");
        if command != "mv" {
            assert_eq!(tusk.folder("project/out"), "a=1 sub/b=2");
        }
    }
}

#[test]
fn a_renamed_output_directory_is_updated_after_many_other_runs() {
    let tusk = create_project();
    tusk.ok(&format!("{RUN}; mv out results; echo 3 >data/sub/b; {RUN}; rm -r data/sub"));
    tusk.ok(&format!("for index in $(seq 2 11); do echo $index >data/a; {RUN}; done"));

    tusk.ok("tusk run -f p.yaml --in r=data --out p=results");

    assert_eq!(tusk.folder("results"), "a=11");
}

#[test]
fn stale_outputs_are_removed_after_the_project_is_moved_back() {
    let tusk = create_movable_project();
    tusk.ok(&format!("cd project; {RUN}; cd ..; mv project new; cd new; echo 3 >data/c; {RUN}"));
    tusk.ok(&format!("mv new project; cd project; rm data/c; {RUN}"));
    assert_eq!(tusk.folder("project/out"), "a=1 sub/b=2");
}

#[test]
fn edited_and_added_files_stay_in_a_renamed_output_directory() {
    let tusk = create_project();
    tusk.ok(&format!("{RUN}; mv out results; printf 9 >results/sub/b; printf 2 >results/mine"));
    tusk.ok("rm -r data/sub; tusk run -f p.yaml --in r=data --out p=results");
    assert_eq!(tusk.folder("results"), "a=1 mine=2 sub/b=9");
}

#[test]
fn an_earlier_output_directory_is_not_input_after_the_project_is_moved() {
    let tusk = create_movable_project();
    tusk.ok("cd project; tusk run -f p.yaml --in r=data --out p=data/result");
    tusk.ok(&format!("mv project new; cd new; {RUN}"));
    assert_eq!(tusk.folder("new/out"), "a=1 sub/b=2");
}

#[test]
fn a_directory_of_code_is_not_taken_for_an_output_directory() {
    let tusk = create_project();
    tusk.write("src/a.sh", "true");
    let run = "tusk run -f p.yaml --in r=data --out p=src";

    tusk.write("p.yaml", spec("p", &input("r", "/*"), "sh src/a.sh", "  code: ."));
    tusk.fails(run, &["Excluded from the code: src, which has src/a.sh"]);

    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, "  code: ."));
    tusk.fails(run, &["src/a.sh is inside a code directory"]);
    assert_eq!(tusk.folder("src"), "a.sh=true");
}

#[test]
fn an_ignored_output_directory_inside_the_code_may_have_other_files() {
    let tusk = create_project();
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, "  code: ."));
    tusk.write(".gitignore", "out/");
    tusk.write("out/notes", "mine");
    tusk.ok(RUN);
    assert_eq!(tusk.folder("out"), "a=1 notes=mine sub/b=2");
}

#[test]
fn a_run_works_without_a_writable_cache() {
    let tusk = create_project();
    tusk.ok(&format!("touch .cache; {RUN}; echo 3 >data/a; rm -r data/sub; {RUN}"));
    assert_eq!(tusk.folder("out"), "a=3");
}

#[test]
fn an_earlier_output_directory_is_not_input() {
    for flags in ["", "--dir other-state"] {
        let tusk = create_project();
        tusk.ok("tusk run -f p.yaml --in r=data --out p=data/result");

        let notes = tusk.ok(&format!("{RUN} {flags} 2>&1"));

        assert!(notes.contains("Excluded from data: result/"), "{notes}");
        assert_eq!(tusk.folder("out"), "a=1 sub/b=2");
    }
}

#[test]
fn an_earlier_output_directory_is_input_if_it_is_named_included_or_reused() {
    let tusk = create_project();
    tusk.ok("tusk run -f p.yaml --in r=data --out p=data/result");

    tusk.ok(&format!("{RUN} --include result"));
    assert_eq!(tusk.folder("out"), "a=1 result/a=1 result/sub/b=2 sub/b=2");

    tusk.ok("tusk run -f p.yaml --in r=data/result --out p=out");
    assert_eq!(tusk.folder("out"), "a=1 sub/b=2");

    tusk.ok(&format!("rm -r data/result/*; echo 3 >data/result/c; {RUN}"));
    assert_eq!(tusk.folder("out"), "a=1 result/c=3 sub/b=2");
}

#[test]
fn earlier_inputs_and_outputs_are_not_code() {
    let tusk = create_project();
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, "  code: ."));
    tusk.ok(RUN);
    assert_eq!(tusk.ok("tusk run -f p.yaml"), "p: 0 ran, 2 skipped");
}

#[test]
fn code_and_other_state_directories_are_not_input() {
    let tusk = create_project();
    tusk.write("data/code/main.py", "");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, "  code: data/code"));
    tusk.ok("tusk run -f p.yaml --in r=data --dir data/state --store data/store");

    tusk.ok(RUN);

    assert_eq!(tusk.folder("out"), "a=1 sub/b=2");
}

#[test]
fn a_directory_of_input_data_is_not_taken_for_an_output_directory() {
    let tusk = create_project();
    tusk.fails("tusk run -f p.yaml --in r=data --out p=data/sub", &["data/sub/b", "was not read"]);

    tusk.ok(RUN);
    tusk.fails("tusk run -f p.yaml --out p=data", &["input files of an earlier run"]);
    assert_eq!(tusk.folder("data"), "a=1 sub/b=2");
}

#[test]
fn a_url_is_refused_where_a_local_path_would_be_created() {
    let tusk = create_project();
    let files_before = tusk.ok("find .");
    for arguments in [
        "run -f p.yaml --in r=data --out p=s3://bucket/x",
        "run -f p.yaml --in r=data --out p=gs:/bucket/x",
        "run -f p.yaml --in r=s3://bucket/x",
        "run -f p.yaml --in r=data --dir s3://bucket/x",
        "gc --dir s3://bucket/x",
        "debug datum p@master datum --dir s3://bucket/x",
    ] {
        tusk.fails(&format!("tusk {arguments}"), &["expected a local path, not a URL"]);
    }
    for arguments in [
        "run -f p.yaml --in r=data --store s3:/bucket/x",
        "get file r@master:/a -o s3:/bucket/x",
        "backup s3:/bucket/x",
        "restore data --store s3:/bucket/x",
    ] {
        tusk.fails(&format!("tusk {arguments}"), &["two slashes"]);
    }
    assert_eq!(tusk.ok("find ."), files_before);
}

#[test]
fn a_glob_without_a_match_does_not_empty_an_output_directory() {
    for output in ["p", "q"] {
        let tusk = create_project();
        let run = format!("tusk run -f p.yaml -f q.yaml --in r=data --out {output}=out");
        tusk.ok(&run);
        tusk.write("p.yaml", spec("p", &input("r", "/*.typo"), COPY, ""));

        for _ in 0..2 {
            tusk.fails(&run, &["pipeline p", "/*.typo", "2 files", "--allow-empty"]);
            assert_eq!(tusk.folder("out"), "a=1 sub/b=2");
        }

        tusk.ok(&format!("{run} --allow-empty"));
        assert_eq!(tusk.folder("out"), "");
    }
}

#[test]
fn a_union_fails_only_if_no_glob_matches_one_of_its_repos() {
    let tusk = create_project();
    tusk.write("more/c", "3");
    let run_union = |second_glob: &str| {
        let operands = [input("r", "/*"), input("r", "/*.none"), input("s", second_glob)];
        let union = format!("{{union: [{}]}}", operands.join(", "));
        tusk.write("p.yaml", spec("p", &union, COPY, ""));
        format!("{RUN} --in s=more")
    };
    tusk.ok(&format!("{0}; rm data/a; {0}", run_union("/*")));

    tusk.fails(&run_union("/*.typo"), &["/*.typo", "input s"]);

    assert_eq!(tusk.folder("out"), "c=3 sub/b=2");
}

/// Writes a file below `root`, and first removes any file or directory that obstructs its path.
fn replace_path(tusk: &Tusk, root: &str, path: &str, content: &str) {
    let top_level = path.split('/').next().unwrap();
    tusk.ok(&format!(
        "mkdir -p {root}; cd {root}; test -d {top_level} || rm -f {top_level}; rm -rf {path}"
    ));
    tusk.write(&format!("{root}/{path}"), content);
}

#[test]
fn random_edits_never_lose_a_file_of_the_user() {
    const PATHS: [&str; 5] = ["a", "a/x", "b", "sub", "sub/b"];
    let tusk = create_project();
    let mut rng = StdRng::seed_from_u64(7);
    let list_files = |directory| -> BTreeSet<String> {
        tusk.folder(directory).split_whitespace().map(String::from).collect()
    };
    let mut refusal_count = 0;
    tusk.ok(RUN);

    for step in 10..40 {
        replace_path(&tusk, "data", PATHS.choose(&mut rng).unwrap(), &format!("data{step}"));
        if step % 3 == 0 {
            replace_path(&tusk, "out", PATHS.choose(&mut rng).unwrap(), &format!("user{step}"));
        }
        let files_before = list_files("out");

        let output = tusk.output(RUN);

        if output.status.success() {
            let mut expected_files = list_files("data");
            expected_files.extend(files_before.into_iter().filter(|file| file.contains("=user")));
            assert_eq!(list_files("out"), expected_files, "step {step}");
        } else {
            assert!(files_before.iter().any(|file| file.contains("=user")), "{output:?}");
            assert_eq!(list_files("out"), files_before, "step {step}");
            refusal_count += 1;
            tusk.ok("grep -rl user out | xargs rm; find out -mindepth 1 -type d -empty -delete");
        }
    }
    assert!(refusal_count > 0);
}
