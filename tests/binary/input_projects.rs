//! Inputs from repos that have the same name in several projects.

use crate::harness::{COPY, Tusk, spec};

const UNION: &str =
    "{union: [{pfs: {project: a, repo: r, glob: /*}}, {pfs: {project: b, repo: r, glob: /*}}]}";
/// Names its output for the input's content.
const NAME_BY_CONTENT: &str = r#"echo "${r##*/}" >"$PFS/out/$(cat "$r")""#;

fn start_server() -> Tusk {
    let tusk = Tusk::serving();
    tusk.ok(
        "for name in a b; do tusk create project $name; tusk create repo r --project $name; done",
    );
    tusk
}

fn put_file(tusk: &Tusk, project: &str, path: &str, content: &str) {
    tusk.ok(&format!("printf {content} | tusk put file r@master:{path} --project {project}"));
}

fn list_datum_ids(tusk: &Tusk, pipeline: &str) -> String {
    let job_id = tusk.job(pipeline).id;
    tusk.ok(&format!("tusk list datum {pipeline}@{job_id} | awk 'NR > 1 {{ print $1 }}'"))
}

#[test]
fn a_union_processes_the_same_path_of_two_projects() {
    let tusk = start_server();
    put_file(&tusk, "a", "/x", "A");
    put_file(&tusk, "b", "/x", "B");
    tusk.create(&spec("p", UNION, NAME_BY_CONTENT, ""));
    assert_eq!(tusk.job("p").summary(), "success 2 processed");
    assert_eq!(tusk.files("p@master"), "A=x B=x");
    assert!(tusk.ok("tusk why p@master:/B").contains("← b/r@"));
    assert!(tusk.ok("tusk impact r@master:/x --project b").ends_with(":/B"));
}

#[test]
fn deleting_a_path_in_one_project_keeps_the_other_projects_output() {
    for (project, expected) in [("a", "B=x"), ("b", "A=x")] {
        let tusk = start_server();
        tusk.create(&spec("p", UNION, NAME_BY_CONTENT, ""));
        put_file(&tusk, "a", "/x", "A");
        put_file(&tusk, "b", "/x", "B");
        tusk.ok(&format!("tusk delete file r@master:/x --project {project}"));
        tusk.job("p");
        assert_eq!(tusk.files("p@master"), expected);
    }
}

#[test]
fn a_datum_id_has_no_project_unless_two_datums_would_share_it() {
    let tusk = start_server();
    put_file(&tusk, "a", "/x", "A");
    put_file(&tusk, "b", "/y", "B");
    tusk.ok("tusk create repo r");
    put_file(&tusk, "default", "/x", "A");
    put_file(&tusk, "default", "/y", "B");
    tusk.create(&spec("both", UNION, NAME_BY_CONTENT, ""));
    tusk.create(&spec("own", "{pfs: {repo: r, glob: /*}}", NAME_BY_CONTENT, ""));
    assert_eq!(list_datum_ids(&tusk, "both"), list_datum_ids(&tusk, "own"));
}

#[test]
fn a_group_fails_when_one_input_would_hide_the_files_of_another() {
    let tusk = start_server();
    put_file(&tusk, "a", "/x", "A");
    put_file(&tusk, "b", "/y", "B");
    tusk.create(&spec("p", &format!("{{group: [{UNION}]}}"), r#"cp "$PFS"/r/* "$PFS/out""#, ""));
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "x=A y=B");

    put_file(&tusk, "b", "/x", "B");
    tusk.job("p").assert_says(&["a/r@master:/x", "b/r@master:/x", "another `name`"]);
}

#[test]
fn a_pipeline_cannot_replace_the_trigger_of_its_namesake_in_another_project() {
    let tusk = start_server();
    for commit_count in [1, 5] {
        let input = format!(
            "{{pfs: {{project: a, repo: r, name: in, glob: /*, trigger: {{commits: {commit_count}}}}}}}"
        );
        tusk.write(&format!("{commit_count}.yaml"), spec("p", &input, COPY, ""));
    }
    tusk.ok("tusk create pipeline -f 1.yaml");
    tusk.fails("tusk create pipeline -f 5.yaml --project b", &["p-trigger-1", "own `branch`"]);

    put_file(&tusk, "a", "/x", "A");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "x=A");
}

#[test]
fn two_pipelines_share_a_cron_repo_only_if_the_spec_names_it() {
    let tusk = start_server();
    let write_spec = |keys: &str| {
        let input = format!("{{cron: {{name: in, project: a, spec: '@never'{keys}}}}}");
        tusk.write("p.yaml", spec("p", &input, COPY, ""));
    };
    write_spec("");
    tusk.ok("tusk create pipeline -f p.yaml; tusk update pipeline -f p.yaml");
    tusk.fails("tusk create pipeline -f p.yaml --project b", &["a/p_in", "set `cron.repo`"]);
    write_spec(", repo: p_in");
    tusk.ok("tusk create pipeline -f p.yaml --project b");
}
