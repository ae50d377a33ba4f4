//! Output collisions after `update pipeline`, which keeps the old code's output.

use crate::harness::{COPY, Tusk, input, spec};

/// Creates the pipeline `p` with `script`, and waits for its job over the files `names`.
fn run_old_code(script: &str, names: &str) -> Tusk {
    let tusk = Tusk::with_pipeline(script, "");
    tusk.ok(&format!(
        "mkdir d; for name in {names}; do echo $name >d/$name; done; tusk put file -r r@master:/ -f d"
    ));
    tusk.job("p");
    tusk
}

fn update_pipeline(tusk: &Tusk, script: &str) {
    tusk.write("new.yaml", spec("p", &input("r", "/*"), script, ""));
    tusk.ok("tusk update pipeline -f new.yaml");
}

#[test]
fn only_datums_with_a_duplicate_path_run_with_the_new_code() {
    let script = r#"case $in in */c) echo old >"$PFS/out/c";; *) echo >"$PFS/out/same";; esac"#;
    let tusk = run_old_code(script, "a b c");
    tusk.job("p").assert_says(&["duplicate path"]);

    update_pipeline(&tusk, COPY);
    assert_eq!(tusk.job("p").summary(), "success 2 processed 1 skipped");
    assert_eq!(tusk.files("p@master"), "a=a b=b c=old");
}

#[test]
fn a_file_and_a_directory_of_one_path_run_with_the_new_code() {
    let script = r#"cd "$PFS/out"; case $in in */a) echo >x;; *) mkdir x; cp "$in" x;; esac"#;
    let tusk = run_old_code(script, "a b c");
    tusk.job("p").assert_says(&["file / directory path collision"]);

    update_pipeline(&tusk, COPY);
    assert_eq!(tusk.job("p").summary(), "success 3 processed");
    assert_eq!(tusk.files("p@master"), "a=a b=b c=c");
}

#[test]
fn kept_output_that_collides_with_a_new_datum_is_replaced_in_the_same_job() {
    let tusk = run_old_code(r#"echo old >"$PFS/out/b""#, "a");
    update_pipeline(&tusk, COPY);
    assert_eq!(tusk.job("p").summary(), "success 1 skipped");

    tusk.put("r@master:/b", "b");
    assert_eq!(tusk.job("p").summary(), "success 2 processed");
    assert_eq!(tusk.files("p@master"), "a=a b=b");
}

#[test]
fn a_collision_that_the_new_code_also_has_fails_the_job() {
    let tusk = run_old_code(r#"echo old >"$PFS/out/same""#, "a b");
    update_pipeline(&tusk, r#"echo new >"$PFS/out/same""#);
    assert_eq!(tusk.job("p").summary(), "failure 2 processed");
    tusk.ok("tusk rerun pipeline p");
    assert_eq!(tusk.job("p").summary(), "failure 2 skipped");
}
