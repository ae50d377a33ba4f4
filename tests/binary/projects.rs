//! Projects, transactions, triggers, metadata and defaults.

use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn projects_keep_equal_names_apart_and_read_each_other() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.ok("tusk create project b -d first; tusk update project b -d second; tusk create repo r --project b");
    tusk.ok(
        "echo other | tusk put file r@master:/x --project b; echo own | tusk put file r@master:/x",
    );
    tusk.write(
        "b.yaml",
        spec("p", "{pfs: {repo: p, project: default, name: in, glob: /*}}", COPY, ""),
    );
    tusk.ok("tusk config update context --project b; tusk create pipeline -f b.yaml");
    tusk.job("p");
    assert_eq!([tusk.files("p@master"), tusk.files("r@master")], ["x=own", "x=other"]);
    assert_eq!(
        tusk.ok("tusk draw pipeline -A"),
        "default/r\n└─▶ default/p [running / success]\n    └─▶ p [running / success]"
    );
    tusk.ok("tusk list project | grep '^\\* *b .*second'; tusk copy file r@master:/x r@master:/y --src-project default");
    tusk.ok("tusk diff file r@master r@master --old-project default | grep '^+other'");

    tusk.fails("tusk create project b", &["already exists"]);
    tusk.fails("tusk delete project b", &["nothing was deleted"]);
    tusk.write(
        "outside.yaml",
        spec("outside", "{pfs: {project: b, repo: r, glob: /}}", "true", ""),
    );
    tusk.ok("tusk create pipeline -f outside.yaml --project default");
    let repos = tusk.raw("tusk list repo -A").len();
    tusk.fails("echo y | tusk delete project b", &["--force"]);
    assert_eq!(tusk.raw("tusk list repo -A").len(), repos);
    tusk.ok("tusk delete pipeline outside --project default");
    tusk.ok("echo y | tusk delete project b");
    tusk.fails("tusk inspect repo r", &["project \"b\" not found"]);
    tusk.ok("echo y | tusk delete all");
    assert_eq!((tusk.raw("tusk list repo -A").len(), tusk.raw("tusk list project").len()), (0, 1));
}

#[test]
fn a_transaction_gives_one_job_outlives_the_server_and_lands_whole() {
    let mut tusk = Tusk::serving();
    tusk.write(
        "p.yaml",
        spec(
            "p",
            "{cross: [{pfs: {repo: a, glob: /*}}, {pfs: {repo: b, glob: /*}}]}",
            r#"cat "$a" "$b" >"$PFS/out/x""#,
            "",
        ),
    );
    tusk.ok("tusk start transaction; tusk create repo a; tusk create repo b; tusk create pipeline -f p.yaml 2>&1 | grep 'Added to transaction'");
    tusk.fails("tusk create repo a", &["error running request 4 of 4", "already exists"]);
    assert!(tusk.raw("tusk list repo").is_empty());
    tusk.stop(rustix::process::Signal::KILL);
    tusk.serve("");
    tusk.ok("tusk finish transaction; tusk start transaction");

    let id = tusk.ok("tusk start commit a@master");
    assert_eq!(tusk.ok("tusk start commit b@master"), id);
    tusk.fails(&format!("tusk delete commit {id}"), &["cannot be part of a transaction"]);
    tusk.ok(&format!("tusk stop transaction; tusk resume transaction {id}; tusk inspect transaction | grep -c start_commit | grep 2; tusk finish transaction"));
    tusk.put("a@master:/1", "one");
    tusk.put("b@master:/2", "two");
    tusk.ok("tusk start transaction; tusk finish commit a@master; tusk finish commit b@master; tusk finish transaction");
    assert_eq!((tusk.job("p").id, tusk.files("p@master")), (id, "x=onetwo".into()));
    assert_eq!(
        (tusk.raw("tusk list job -p p").len(), tusk.raw("tusk list job -i a@master").len()),
        (2, 1)
    );

    let stale = tusk.ok("tusk start transaction >&2; tusk create repo c; tusk create repo d; tusk stop transaction | cut -d' ' -f4");
    tusk.ok("tusk create repo d");
    tusk.fails(&format!("tusk finish transaction {stale}"), &["request 2 of 2"]);
    tusk.fails("tusk inspect repo c", &["not found"]);
    tusk.ok(&format!("tusk delete transaction {stale}"));
    assert!(tusk.raw("tusk list transaction").is_empty());
}

#[test]
fn triggers_defer_work_until_enough_has_happened() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    tusk.create(&spec(
        "p",
        "{pfs: {repo: r, name: in, glob: /*, trigger: {commits: 2}}}",
        COPY,
        "",
    ));
    tusk.ok("tusk create branch r@big --trigger p-trigger-1 --trigger-size 5; tusk list branch r | grep 'p-trigger-1 on Size(5)'");
    let after = |name: &str| {
        tusk.put(&format!("r@master:/{name}"), "xx");
        tusk.job("p");
        [tusk.files("p@master"), tusk.files("r@big")].map(|files| files.matches('=').count())
    };
    assert_eq!(["a", "b", "c", "d"].map(after), [[0, 0], [2, 0], [2, 0], [4, 4]]);
    assert_ne!(tusk.head("p@master"), tusk.head("r@master"));

    tusk.fails("tusk create branch r@master --trigger big --trigger-commits 1", &["loop"]);
    tusk.fails("tusk delete branch r@big", &["trigger"]);
    tusk.ok("tusk create branch r@big --trigger ''; tusk delete branch r@big");
    tusk.ok("tusk create branch r@timed --trigger master --trigger-cron '@every 1s'");
    tusk.until("tusk inspect file r@timed:/d");
}

#[test]
fn metadata_edits_land_together_and_are_shown() {
    let tusk = Tusk::with_pipeline(COPY, "");
    let things = [
        ("cluster", "."),
        ("project", "default"),
        ("repo", "r"),
        ("branch", "r@master"),
        ("commit", "r@master"),
        ("pipeline", "p"),
    ];
    for (kind, name) in things {
        let (edit, shown) = (
            format!("{kind} {name}"),
            format!("tusk inspect {kind} {} | grep Metadata", name.trim_matches('.')),
        );
        tusk.ok(&format!(
            "tusk edit metadata {edit} replace 'a=1;b=2' {edit} add c=3=4 {edit} delete a"
        ));
        tusk.fails(
            &format!("tusk edit metadata {edit} edit b=9 {edit} add c=5"),
            &["already exists"],
        );
        assert_eq!(tusk.ok(&shown), "Metadata: b=2, c=3=4");
    }
    tusk.fails("tusk edit metadata repo default/r add =1", &["cannot be empty"]);
}

#[test]
fn defaults_merge_below_specs_and_regenerate_on_request() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; echo | tusk put file r@master:/a");
    tusk.write("cluster.yaml", r#"createPipelineRequest: {datumTries: 1, transform: {cmd: [sh, -c, 'echo $A$B$C >$PFS/out/x'], env: {A: a, B: a}}}"#);
    tusk.ok("tusk create defaults --cluster -f cluster.yaml");
    let project = |value, flags| {
        tusk.ok(&format!("echo 'create_pipeline_request: {{transform: {{env: {{B: {value}}}}}}}' | tusk update defaults --project default {flags}"))
    };
    project("b", "");
    tusk.create(&format!(
        "{{pipeline: {{name: p}}, input: {}, datum_tries: null, transform: {{env: {{C: c}}}}}}",
        input("r", "/")
    ));
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "x=abc");
    assert_eq!(tusk.raw("tusk inspect pipeline p")[0]["details"]["datum_tries"], "3");

    assert_eq!(
        [
            project("b", "--regenerate"),
            project("x", "--regenerate --dry-run"),
            project("y", "--regenerate --reprocess")
        ],
        ["", "default/p", "default/p"]
    );
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "x=ayc");
    tusk.fails(
        "tusk delete defaults --cluster --regenerate",
        &["default/p cannot have these defaults", "no transform.cmd"],
    );

    let owner = format!(
        "TUSK_TOKEN={} tusk update defaults --project default",
        tusk.ok(
            "tusk auth set project default projectOwner robot:o; tusk auth get-robot-token o -q"
        )
    );
    tusk.fails(
        &format!("{owner} -f cluster.yaml"),
        &["only a clusterAdmin may give `transform` a default"],
    );
    tusk.ok(&format!(
        "echo 'create_pipeline_request: {{datum_timeout: 1h}}' | {owner} --regenerate --reprocess"
    ));
    assert_eq!(tusk.job("p").summary(), "success 1 processed");
}
