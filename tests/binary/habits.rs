//! The smaller commands and flags that pachctl's users expect.

use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn templates_are_rendered_with_imports_and_specs_are_edited_and_run_again() {
    let tusk = Tusk::serving();
    tusk.write("t/lib.libsonnet", r#"{copy(name): {pipeline: {name: name}, input: {pfs: {repo: "r", glob: "/*"}}, transform: {cmd: ["sh", "-c", "echo old >$PFS/out/x"]}}}"#);
    tusk.write("t/main.jsonnet", r#"function(names) [(import "lib.libsonnet").copy(name) for name in std.split(names, ",")]"#);
    tusk.fails("tusk validate pipeline --jsonnet t/main.jsonnet", &["names", "cannot render"]);
    tusk.ok("tusk validate pipeline --jsonnet t/main.jsonnet --arg names=p");
    tusk.ok("tusk create repo r; echo | tusk put file r@master:/a; tusk create pipeline --jsonnet t/main.jsonnet --arg names=p,q");
    tusk.job("q");

    assert!(tusk.ok("tusk edit pipeline p --editor true").contains("unchanged"));
    let said = tusk.fails(
        "TMPDIR=$PWD EDITOR='sed -i s/glob/glub/' tusk edit pipeline p -o yaml",
        &["did you mean `glob`"],
    );
    tusk.ok(&format!(
        "grep glub {}",
        said.split("kept in ").nth(1).unwrap().split(':').next().unwrap()
    ));
    tusk.fails(
        r#"TMPDIR=$PWD EDITOR='sed -i s/\"p\"/\"z\"/' tusk edit pipeline p"#,
        &["keeps its name"],
    );
    tusk.ok("EDITOR='sed -i s/old/new/' tusk edit pipeline p --reprocess; tusk rerun pipeline q");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master"), tusk.job("q").summary()),
        ("success 1 processed".into(), "x=new".into(), "success 1 skipped".into())
    );
    tusk.ok("tusk rerun pipeline q --reprocess; tusk stop pipeline p; tusk list pipeline --state paused | grep -c default | grep 1");
    assert_eq!(tusk.job("q").summary(), "success 1 processed");
}

#[test]
fn a_datum_is_restarted_while_its_log_is_followed() {
    let script = format!(
        "echo >>@HERE@/runs; echo run $(wc -l <@HERE@/runs); [ $(wc -l <@HERE@/runs) = 5 ] || sleep 600; {COPY}"
    );
    let tusk = Tusk::with_pipeline(&script, "datum_tries: 1");
    tusk.put("r@master:/a", "1");
    let job = format!("p@{}", tusk.head("p@master"));
    let mut follower = tusk.spawn(&format!("tusk logs -f -j {job} --inputs /a >followed"));
    for run in 1..5 {
        tusk.until(&format!("grep -qs 'run {run}' followed"));
        tusk.fails(&format!("tusk restart datum {job} /b"), &["could not be found for job ID"]);
        tusk.ok(&format!("tusk restart datum {job} /a"));
    }
    assert!(follower.wait().unwrap().success());
    assert_eq!(
        (tusk.job("p").summary(), tusk.ok("wc -l <followed"), tusk.ok("tusk logs -p p --tail 1")),
        ("success 1 processed".into(), "5".into(), "run 5".into())
    );

    tusk.ok(&format!("tusk delete job {job}; tusk gc"));
    tusk.fails(&format!("tusk inspect job {job}"), &["not found"]);
    tusk.ok("echo 1 >runs; seq 4 >runs");
    tusk.put("r@master:/b", "2");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 processed 1 skipped".into(), "a=1 b=2".into())
    );
}

#[test]
fn archives_are_unpacked_downloads_resume_and_changes_are_found() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; mkdir -p d/s; echo 1 >d/.a; seq 3 >d/s/b; tar czf d.tgz -C d .; tusk put file --untar r@master:/x -f d.tgz");
    let first = tusk.head("r@master");
    assert_eq!(tusk.files("r@master"), "x/.a=1 x/s/b=1\n2\n3");
    tusk.ok(
        "echo 1 >part; tusk get file r@master:/x/s/b -o part --retry; cmp part d/s/b; echo 7 >part",
    );
    tusk.fails("tusk get file r@master:/x/s/b -o part --retry", &["other bytes"]);
    tusk.fails(
        "head -c 60 d.tgz >cut.tgz; tusk put file --untar r@master -f cut.tgz",
        &["cannot unpack"],
    );

    tusk.put("r@master:/other", "1");
    tusk.ok("tusk delete file r@master:/x/.a");
    assert_eq!(
        tusk.ok("tusk find commit r@master:x/.a"),
        format!("r@{}\nr@{first}", tusk.head("r@master"))
    );
}

#[test]
fn the_cli_is_quiet_on_a_closed_pipe_and_helps_shells_and_editors() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; seq 999999 | tusk put file r@master:/a; ln -s $(command -v tusk) pachctl");
    for command in [
        "completion bash",
        "completion zsh",
        "completion fish",
        "schema",
        "get file r@master:/a",
        "list repos",
        "put file --help",
    ] {
        assert_eq!(
            tusk.ok(&format!(
                "{{ ./pachctl {command} 2>said; echo $? >status; }} | true; cat said status"
            )),
            "0",
            "{command}"
        );
        assert!(!tusk.ok(&format!("tusk {command}")).contains('\x1b'));
    }
    tusk.ok("tusk find commit --help | grep -A1 Examples: | grep 'tusk find commit images'");
    tusk.ok(&format!(
        "tusk schema | cmp - '{}/docs/pipeline.schema.json'",
        env!("CARGO_MANIFEST_DIR")
    ));
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, "datum_set_spec: {number: 5}"));
    assert!(
        tusk.ok("PACHD_ADDRESS=127.0.0.1:1 tusk validate pipeline -f p.yaml 2>&1")
            .contains("has no effect")
    );
}

#[test]
fn listed_specs_are_applied_again_in_either_form() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.create(&spec("q", &input("p", "/"), COPY, ""));
    for form in ["json", "yaml"] {
        assert_eq!(
            tusk.ok(&format!(
                "tusk list pipeline --spec -o {form} | tusk apply | grep -c unchanged"
            )),
            "2"
        );
    }
    assert_eq!(tusk.ok("tusk list commit p.meta --raw; tusk list branch p.meta --raw"), "");
}

#[test]
fn a_script_saved_with_crlf_is_named_as_the_cause() {
    let tusk = Tusk::new();
    tusk.write("code/go", "#!/bin/sh\r\ntrue\r\n");
    tusk.write("d/a", "");
    tusk.write("p.yaml", "{pipeline: {name: p}, input: {pfs: {repo: r, glob: /*}}, transform: {code: code, cmd: [./go]}}");
    tusk.fails("chmod +x code/go; tusk run -f p.yaml --in r=d", &["CRLF"]);
}
