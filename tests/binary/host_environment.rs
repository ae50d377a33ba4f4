//! The host's programs, files and Python libraries as part of a result's key.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;

use crate::harness::{COPY, Tusk, input, spec};

const SITE_PACKAGES: &str = "venv/lib/python3.13/site-packages";

/// Writes an executable shell script.
fn write_script(tusk: &Tusk, path: &str, body: &str) {
    let path = tusk.write(path, format!("#!/bin/sh\n{}\n", tusk.expand(body)));
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// Writes `bin/tool`, which outputs `label` under the name of its datum.
fn write_tool(tusk: &Tusk, label: &str) {
    write_script(tusk, "bin/tool", &format!(r#"echo {label} >"$PFS/out/${{in##*/}}""#));
}

/// Returns a directory with `bin/tool` on `PATH`, and a `venv` that is not activated.
fn create_host() -> Tusk {
    let mut tusk = Tusk::new();
    tusk.prelude = "PATH=$PWD/bin:$PATH";
    write_tool(&tusk, "v1");
    tusk.write("venv/pyvenv.cfg", "include-system-site-packages = false\n");
    write_script(&tusk, "venv/bin/python", COPY);
    install_package(&tusk, "1.0");
    tusk
}

/// Replaces the package `lib`, and leaves the files that an installer would.
fn install_package(tusk: &Tusk, version: &str) {
    tusk.ok(&format!("rm -rf {SITE_PACKAGES}/lib {SITE_PACKAGES}/lib-*"));
    tusk.write(&format!("{SITE_PACKAGES}/lib/__init__.py"), version);
    let metadata = format!("lib-{version}.dist-info");
    let record = format!("lib/__init__.py,sha256={version},3\r\n{metadata}/RECORD,,\r\n");
    tusk.write(&format!("{SITE_PACKAGES}/{metadata}/RECORD"), record);
}

/// Writes `p.yaml` with `transform`, which is in YAML's flow style without its braces.
fn write_spec(tusk: &Tusk, transform: &str) {
    let input = input("r", "/*");
    let spec = format!("pipeline: {{name: p}}\ninput: {input}\ntransform: {{{transform}}}\n");
    tusk.write("p.yaml", tusk.expand(&spec));
}

/// Starts a server, and waits for the job of `p.yaml` over `/a` and `/b`.
fn start_pipeline(tusk: &mut Tusk) {
    tusk.serve("");
    tusk.ok(
        "mkdir d; echo a >d/a; echo b >d/b; tusk create repo r; tusk put file -r r@master:/ -f d",
    );
    tusk.ok("tusk create pipeline -f p.yaml");
    let job = tusk.job("p");
    assert_eq!(job.summary(), "success 2 processed", "{}", job.complaint);
}

fn start_tool_pipeline() -> Tusk {
    let mut tusk = create_host();
    write_spec(&tusk, "cmd: [tool]");
    start_pipeline(&mut tusk);
    tusk
}

/// Runs `p.yaml` over two files with `tusk run`, and returns its summary, such as `2 ran, 0 skipped`.
fn run_locally(tusk: &Tusk) -> String {
    let stdout = tusk.ok("mkdir -p d; echo a >d/a; echo b >d/b; tusk run -f p.yaml --in r=d");
    stdout.trim_start_matches("p: ").into()
}

/// Asserts that `tusk run` runs nothing again until `change` has run, and then everything.
#[track_caller]
fn assert_change_reruns(tusk: &Tusk, transform: &str, change: &str) {
    write_spec(tusk, transform);
    assert_eq!(run_locally(tusk), "2 ran, 0 skipped", "{transform}");
    assert_eq!(run_locally(tusk), "0 ran, 2 skipped", "{transform}");
    tusk.ok(change);
    assert_eq!(run_locally(tusk), "2 ran, 0 skipped", "{transform} after `{change}`");
}

#[test]
fn a_job_after_a_change_of_the_program_replaces_all_results() {
    let tusk = start_tool_pipeline();
    write_tool(&tusk, "v2");
    tusk.put("r@master:/c", "c");
    assert_eq!(tusk.job("p").summary(), "success 3 processed");
    assert_eq!(tusk.files("p@master"), "a=v2 b=v2 c=v2");
}

#[test]
fn an_earlier_environment_comes_from_the_cache() {
    let tusk = start_tool_pipeline();
    for (label, expected) in [("v2", "success 2 processed"), ("v1", "success 2 skipped")] {
        write_tool(&tusk, label);
        tusk.ok("tusk apply -f p.yaml");
        assert_eq!(tusk.job("p").summary(), expected);
        assert_eq!(tusk.files("p@master"), format!("a={label} b={label}"));
    }
}

#[test]
fn plan_apply_why_and_inspect_datum_show_the_environment() {
    let tusk = start_tool_pipeline();
    let get_fingerprint = || tusk.raw("tusk why p@master:/a")[0]["maker"]["environment"].clone();
    let old_fingerprint = get_fingerprint();
    write_tool(&tusk, "v2");

    let plan = tusk.ok("tusk plan -f p.yaml");
    assert!(plan.contains("~ environment: program tool\n  2 to run"), "{plan}");
    assert_eq!(tusk.ok("tusk apply -f p.yaml"), "p: environment changed (program tool)");
    let job_id = tusk.job("p").id;
    assert_eq!(tusk.ok("tusk apply -f p.yaml"), "p: unchanged");

    let fingerprint = get_fingerprint();
    assert_ne!(fingerprint, old_fingerprint);
    let why = tusk.ok("tusk why p@master:/a");
    assert!(why.contains(&format!("environment {:.12}", fingerprint.as_str().unwrap())), "{why}");
    let datums = tusk.raw(&format!("tusk list datum p@{job_id}"));
    let datum_id = datums[0]["datum"]["id"].as_str().unwrap();
    let details = tusk.ok(&format!("tusk inspect datum p@{job_id} {datum_id}"));
    assert!(details.contains("environment changed: program tool"), "{details}");
}

#[test]
fn a_program_counts_however_the_transform_reaches_it() {
    for transform in [
        "cmd: ['@HERE@/bin/tool']",
        "cmd: [env, A=1, tool]",
        r#"cmd: [sh, -c, 'x="$(tool)"']"#,
        "cmd: [sh], stdin: ['cd @HERE@', 'sh bin/tool']",
        "cmd: [sh, bin/tool], working_dir: '@HERE@'",
        "cmd: [sh, -c, '$DIRECTORY/tool'], env: {DIRECTORY: '@HERE@/bin'}",
        "cmd: ['@HERE@/wrapper']",
        "cmd: ['@HERE@/neighbour']",
        "cmd: ['@HERE@/interpreted']",
        "cmd: [sh, run], code: code",
    ] {
        let tusk = create_host();
        write_script(&tusk, "wrapper", "exec tool");
        write_script(&tusk, "neighbour", r#"sh "$(dirname "$0")/bin/tool""#);
        tusk.write("code/run", "tool\n");
        tusk.ok("echo '#!/usr/bin/env tool' >interpreted; chmod +x interpreted");
        assert_change_reruns(&tusk, transform, "echo '# changed' >>bin/tool");
    }
}

#[test]
fn a_data_file_that_the_command_names_counts() {
    for transform in ["cmd: [tool, '--config=@HERE@/config']", "cmd: [sh, -c, 'tool <~/config']"] {
        let tusk = create_host();
        tusk.write("config", "1");
        assert_change_reruns(&tusk, transform, "printf 2 >config");
    }
}

#[test]
fn a_program_that_comes_earlier_on_the_path_counts() {
    let mut tusk = create_host();
    tusk.prelude = "PATH=$PWD/first:$PWD/bin:$PATH";
    assert_change_reruns(&tusk, "cmd: [tool]", "mkdir first; cp venv/bin/python first/tool");
}

#[test]
fn an_upgrade_in_the_active_virtual_environment_counts() {
    let mut tusk = create_host();
    tusk.prelude = "PATH=$PWD/venv/bin:$PWD/bin:$PATH";
    write_spec(&tusk, "cmd: [tool]");
    run_locally(&tusk);
    install_package(&tusk, "2.0");
    let plan = tusk.ok("tusk run -f p.yaml --in r=d --dry-run");
    assert!(plan.contains("~ environment: Python package lib\n"), "{plan}");
    assert_eq!(run_locally(&tusk), "2 ran, 0 skipped");
}

#[test]
fn a_virtual_environment_that_the_command_names_counts() {
    for transform in [
        "cmd: ['@HERE@/venv/bin/python']",
        "cmd: [sh, -c, '. @HERE@/venv/bin/activate; tool']",
        "cmd: [python], env: {PATH: '@HERE@/venv/bin:$(PATH)'}",
    ] {
        let tusk = create_host();
        tusk.write("venv/bin/activate", "");
        let change = format!("cd {SITE_PACKAGES}; mv lib-1.0.dist-info lib-1.1.dist-info");
        assert_change_reruns(&tusk, transform, &change);
    }
}

#[test]
fn the_interpreter_behind_a_pyenv_shim_counts() {
    let tusk = create_host();
    write_script(&tusk, "pyenv/shims/python", COPY);
    write_script(&tusk, "pyenv/versions/3.12.1/bin/python", "exit 12");
    write_script(&tusk, "pyenv/versions/3.13.1/bin/python", "exit 13");
    tusk.write("pyenv/version", "3.12\n");
    assert_change_reruns(&tusk, "cmd: ['@HERE@/pyenv/shims/python']", "echo 3.13.1 >pyenv/version");
}

#[test]
fn the_sources_of_an_editable_install_count() {
    for (file_name, content) in [
        ("__editable__.helper-1.pth", "@HERE@/project\n"),
        ("__editable___helper_1_finder.py", "MAPPING = {'helper': '@HERE@/project/helper'}\n"),
    ] {
        let tusk = create_host();
        tusk.write(&format!("{SITE_PACKAGES}/{file_name}"), tusk.expand(content));
        tusk.write("project/helper/__init__.py", "");
        tusk.write("project/helper/text/clean.py", "1");
        let transform = "cmd: ['@HERE@/venv/bin/python']";
        assert_change_reruns(&tusk, transform, "printf 2 >project/helper/text/clean.py");
    }
}

#[test]
fn a_script_depends_on_the_modules_that_it_imports_and_not_on_its_neighbours() {
    let tusk = create_host();
    tusk.write("main.py", "import os, first\n");
    tusk.write("first.py", "from second import value\n");
    tusk.write("second.py", "value = 1\n");
    let transform = "cmd: [sh, -c, '@HERE@/venv/bin/python @HERE@/main.py']";
    assert_change_reruns(&tusk, transform, "echo 'value = 2' >second.py");
    tusk.write("other.py", "");
    assert_eq!(run_locally(&tusk), "0 ran, 2 skipped");
}

#[test]
fn a_touch_a_reinstall_and_bytecode_run_nothing_again() {
    let tusk = create_host();
    tusk.write(&format!("{SITE_PACKAGES}/helper.pth"), tusk.expand("@HERE@/project\n"));
    tusk.write("project/helper/__init__.py", "1");
    write_spec(&tusk, "cmd: ['@HERE@/venv/bin/python']");
    run_locally(&tusk);

    tusk.ok("touch venv/bin/python project/helper/__init__.py");
    install_package(&tusk, "1.0");
    for directory in [SITE_PACKAGES, "project/helper"] {
        tusk.write(&format!("{directory}/__pycache__/module.cpython-313.pyc"), "bytecode");
    }
    tusk.write("project/data/table.csv", "1");
    assert_eq!(run_locally(&tusk), "0 ran, 2 skipped");
    tusk.ok("rm -r .tusk/host-environments");
    assert_eq!(run_locally(&tusk), "0 ran, 2 skipped");
}

#[test]
fn files_that_the_code_creates_or_appends_to_run_nothing_again() {
    let mut tusk = create_host();
    let body = format!(r#"echo run >>"$1"; echo run >>"$2"; echo $$ >"$3"; {COPY}"#);
    write_script(&tusk, "bin/tool", &body);
    tusk.write("old", "start\n");
    tusk.write("counter", "0");
    let script = "echo $(($(cat ~/counter) + 1)) >~/counter; tool ~/new ~/old ~/pid";
    write_spec(&tusk, &format!("cmd: [sh, -c, '{script}']"));
    start_pipeline(&mut tusk);

    tusk.put("r@master:/c", "c");
    assert_eq!(tusk.job("p").summary(), "success 1 processed 2 skipped");
    assert_eq!(tusk.ok("tusk apply -f p.yaml"), "p: unchanged");
}

#[test]
fn a_file_that_the_code_created_once_counts_when_a_user_edits_it() {
    let mut tusk = create_host();
    let body = r#"[ -e "$1" ] || echo v1 >"$1"; cp "$1" "$PFS/out/${in##*/}""#;
    write_script(&tusk, "bin/tool", body);
    write_spec(&tusk, "cmd: [tool, '@HERE@/model']");
    start_pipeline(&mut tusk);

    tusk.ok("echo v2 >model; tusk apply -f p.yaml");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "a=v2 b=v2");
}

#[test]
fn a_default_that_the_shell_creates_if_missing_counts() {
    for create in ["echo v1 >~/config", "cp ~/default ~/config"] {
        let tusk = create_host();
        tusk.write("default", "v1");
        let transform = format!("cmd: [sh, -c, '[ -e ~/config ] || {create}; tool <~/config']");
        assert_change_reruns(&tusk, &transform, "echo v2 >config");
    }
}

/// Writes `bin/tool`, which appends to the file in its first argument.
fn write_logging_tool(tusk: &Tusk) {
    write_script(tusk, "bin/tool", &format!(r#"echo run >>"$1"; {COPY}"#));
}

#[test]
fn an_edit_between_jobs_of_a_file_that_the_code_writes_reruns_once() {
    let tusk = create_host();
    write_logging_tool(&tusk);
    assert_change_reruns(&tusk, "cmd: [tool, '@HERE@/state']", "echo edit >>state");
    assert_eq!(run_locally(&tusk), "0 ran, 2 skipped");
}

#[test]
fn pipelines_that_append_to_one_log_do_not_rerun_each_other() {
    let mut tusk = create_host();
    write_logging_tool(&tusk);
    write_spec(&tusk, "cmd: [tool, '@HERE@/shared.log']");
    start_pipeline(&mut tusk);
    tusk.ok("sed 's/name: p}/name: q}/' p.yaml >q.yaml; tusk create pipeline -f q.yaml");
    tusk.job("q");
    let script = format!("echo run >>~/shared.log; {COPY}");
    tusk.write("s.yaml", spec("s", &input("r", "/*"), &script, ""));
    tusk.ok("tusk create pipeline -f s.yaml");
    tusk.job("s");

    tusk.put("r@master:/c", "c");
    for name in ["p", "q", "s"] {
        assert_eq!(tusk.job(name).summary(), "success 1 processed 2 skipped", "{name}");
    }
    assert_eq!(tusk.ok("tusk apply -f p.yaml"), "p: unchanged");

    tusk.ok("echo edit >>shared.log; tusk apply -f p.yaml");
    assert_eq!(tusk.job("p").summary(), "success 3 processed");
    assert_eq!(tusk.ok("tusk apply -f q.yaml").split(" (").next(), Some("q: environment changed"));
    assert_eq!(tusk.job("q").summary(), "success 3 processed");
    assert_eq!(tusk.ok("tusk apply -f p.yaml"), "p: unchanged");
}

#[test]
fn a_job_that_writes_a_log_keeps_its_results_when_the_server_stops() {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut tusk = create_host();
        let block = r#"if [ "${in##*/}" = c ] && mkdir ~/once; then sleep 20; fi"#;
        write_script(&tusk, "bin/tool", &format!(r#"echo run >>"$1"; {block}; {COPY}"#));
        write_spec(&tusk, "cmd: [tool, '@HERE@/run.log']");
        start_pipeline(&mut tusk);
        tusk.put("r@master:/c", "c");
        tusk.until("[ -d once ]");

        tusk.stop(signal);
        tusk.serve("");
        assert_eq!(tusk.job("p").summary(), "success 1 processed 2 skipped");
    }
}

#[test]
fn appends_by_a_user_during_a_job_reach_all_datums() {
    let mut tusk = create_host();
    let script = r#"if [ "${in##*/}" = c ]; then
for step in 1 2; do if mkdir ~/step$step; then cat ~/gates/$step; break; fi; done; fi
cat ~/words >"$PFS/out/${in##*/}""#;
    tusk.ok("mkdir gates; mkfifo gates/1 gates/2; printf 1 >words");
    write_script(&tusk, "bin/tool", script);
    write_spec(&tusk, "cmd: [tool]");
    start_pipeline(&mut tusk);

    tusk.put("r@master:/c", "c");
    tusk.ok("exec 3>gates/1; printf 2 >>words");
    tusk.ok("exec 3>gates/2; printf 3 >>words");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "a=123 b=123 c=123");

    tusk.ok("printf 4 >>words; tusk apply -f p.yaml");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "a=1234 b=1234 c=1234");
}

#[test]
fn a_file_in_a_variable_or_with_the_name_of_a_log_counts() {
    for transform in
        ["cmd: [tool], env: {EVENTS: '@HERE@/old.log'}", "cmd: [tool, '@HERE@/old.log']"]
    {
        let tusk = create_host();
        tusk.write("old.log", "1");
        assert_change_reruns(&tusk, transform, "printf 2 >old.log");
    }
}

#[test]
fn a_python_path_that_the_command_sets_counts() {
    for assignment in [
        "PYTHONPATH=@HERE@/lib",
        "export PYTHONPATH=$PYTHONPATH:@HERE@/lib;",
        "export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}@HERE@/lib;",
    ] {
        let mut tusk = create_host();
        tusk.prelude = "PATH=$PWD/venv/bin:$PATH";
        tusk.write("lib/helper.py", "1");
        let transform = format!(r#"cmd: [sh], stdin: ['{assignment} python -c "import helper"']"#);
        assert_change_reruns(&tusk, &transform, "printf 2 >lib/helper.py");
    }
}

/// Runs `code/main.py` with the whole directory on `PYTHONPATH`.
const PROJECT_TRANSFORM: &str =
    "cmd: ['@HERE@/venv/bin/python', main.py], code: code, env: {PYTHONPATH: '@HERE@'}";

#[test]
fn data_beside_the_modules_of_an_imported_namespace_package_counts() {
    let tusk = create_host();
    tusk.write(
        "code/main.py",
        "from util import text
",
    );
    tusk.write("util/text.py", "");
    tusk.write("util/words.txt", "1");
    assert_change_reruns(&tusk, PROJECT_TRANSFORM, "printf 2 >util/words.txt");
}

#[test]
fn only_the_imported_modules_of_a_project_count() {
    let tusk = create_host();
    tusk.write(
        "code/main.py",
        "import package
",
    );
    tusk.write(
        "package/__init__.py",
        "import settings
",
    );
    tusk.write("settings.py", "1");
    assert_change_reruns(&tusk, PROJECT_TRANSFORM, "printf 2 >settings.py");

    for path in ["scratch.py", "tests/__init__.py", "out/a.py", "d/c.py"] {
        tusk.write(
            path,
            "import importlib
",
        );
    }
    assert_eq!(run_locally(&tusk), "1 ran, 2 skipped");
}

#[test]
fn all_modules_of_a_project_count_if_the_code_imports_dynamically() {
    let tusk = create_host();
    tusk.write(
        "code/main.py",
        "import importlib
importlib.import_module(name)
",
    );
    tusk.write("plugins/first.py", "1");
    assert_change_reruns(&tusk, PROJECT_TRANSFORM, "printf 2 >plugins/first.py");
}

#[test]
fn a_file_that_the_code_keeps_rewriting_is_left_out_of_later_jobs() {
    let mut tusk = create_host();
    write_script(&tusk, "bin/tool", &format!(r#"echo $$ >"$1"; {COPY}"#));
    tusk.write("state", "initial");
    write_spec(&tusk, "cmd: [tool, '@HERE@/state']");
    start_pipeline(&mut tusk);
    tusk.put("r@master:/c", "c");
    assert_eq!(tusk.job("p").summary(), "success 1 processed 2 skipped");
}

#[test]
fn a_change_during_a_job_reaches_all_datums_and_leaves_no_false_cache_entry() {
    let mut tusk = create_host();
    let script = r#"if [ "${in##*/}" = c ] && mkdir ~/once; then cat ~/gate; fi; cat ~/label >"$PFS/out/${in##*/}""#;
    tusk.ok("mkfifo gate; echo v1 >label");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), script, ""));
    start_pipeline(&mut tusk);

    tusk.put("r@master:/c", "c");
    tusk.ok("exec 3>gate; echo v2 >label");
    assert_eq!(tusk.job("p").summary(), "success 3 processed");
    assert_eq!(tusk.files("p@master"), "a=v2 b=v2 c=v2");

    tusk.ok("echo v1 >label; tusk apply -f p.yaml");
    assert_eq!(tusk.job("p").summary(), "success 1 processed 2 skipped");
    assert_eq!(tusk.files("p@master"), "a=v1 b=v1 c=v1");
}

#[test]
fn a_job_that_resumes_in_another_environment_replaces_its_earlier_results() {
    let mut tusk = create_host();
    let script = r#"if [ "${in##*/}" = d ] && mkdir ~/once; then sleep 600; fi; tool"#;
    tusk.write("p.yaml", spec("p", &input("r", "/*"), script, ""));
    start_pipeline(&mut tusk);
    tusk.ok("echo 2 >d/c; echo 2 >d/d; tusk put file -r r@master:/ -f d");
    tusk.until("[ -d once ]");

    tusk.stop(Signal::TERM);
    write_tool(&tusk, "v2");
    tusk.serve("");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "a=v2 b=v2 c=v2 d=v2");
}

#[test]
fn code_that_keeps_changing_its_own_program_fails_the_job() {
    let tusk = create_host();
    write_script(&tusk, "bin/tool", r#"echo '#' >>"$0""#);
    write_spec(&tusk, "cmd: [tool]");
    tusk.write("d/a", "a");
    tusk.fails("tusk run -f p.yaml --in r=d", &["environment changed 5 times", "program tool"]);
}

#[test]
fn a_persistent_process_restarts_after_a_change() {
    let mut tusk = create_host();
    let script = r#"label=$(cat ~/label); while tusk next datum; do . "$PFS/.env"; echo $label >"$PFS/out/${in##*/}"; done"#;
    tusk.write("label", "v1");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), script, "  datum_batching: true"));
    start_pipeline(&mut tusk);

    tusk.write("label", "v2");
    tusk.put("r@master:/c", "c");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "a=v2 b=v2 c=v2");
}

#[test]
fn an_update_to_another_program_keeps_old_output_until_the_environment_changes() {
    let tusk = start_tool_pipeline();
    write_spec(&tusk, "cmd: ['@HERE@/venv/bin/python']");
    tusk.ok("tusk update pipeline -f p.yaml");
    assert_eq!(tusk.job("p").summary(), "success 2 skipped");

    install_package(&tusk, "2.0");
    tusk.put("r@master:/c", "c");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "a=a b=b c=c");
}
