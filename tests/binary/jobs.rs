//! What user code sees, and how its runs end.

use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn code_gets_a_clean_environment_and_only_its_own_datum() {
    for namespace in ["", "1"] {
        let mut tusk = Tusk::new();
        tusk.env
            .extend([("TUSK_NO_NAMESPACE", namespace.into()), ("SERVERS_OWN", "secret".into())]);
        tusk.serve("");
        tusk.ok("tusk create repo logs; mkdir -p d/sub; echo 1 >d/a.txt; echo 2 >d/sub/b; tusk put file -r logs@master:/ -f d");
        let script = r#"env; echo "cwd:$(ls -A)"; echo "sees:$(cd "$PFS"; find logs out | sort | xargs)"; touch litter "$PFS/logs/litter"; unset ODD; . "$PFS/.env"; echo "odd:$ODD""#;
        tusk.create(&spec(
            "p",
            "{pfs: {repo: logs, glob: /*}}",
            script,
            r#"  env: {ODD: "it's $HOME `x` \"q\""}"#,
        ));
        let job = tusk.job("p");
        let logs = tusk.ok("tusk logs -p p");
        let expected = [
            "PACH_DATUM_ID=28faa371836cbd68ae84fb2a2037871ce4b6606d796a82acceb81f5542ebdc9d\n",
            &format!("PACH_JOB_ID={}\n", job.id),
            &format!("logs_COMMIT={}\n", tusk.head("logs@master")),
            "/pfs/logs/a.txt\n",
            "/pfs/logs/sub\n",
            "cwd:\nsees:logs logs/a.txt out\n",
            "cwd:\nsees:logs logs/sub logs/sub/b out\n",
            "odd:it's $HOME `x` \"q\"\n",
        ];
        expected.iter().for_each(|line| assert!(logs.contains(line), "{line:?} is not in {logs}"));
        assert!(
            !logs.contains("secret")
                && !logs.contains("AWS_")
                && logs.contains("PACH_TOKEN=***\n")
                && !logs.contains("WORKER_TOKEN"),
            "{logs}"
        );
    }
}

#[test]
fn a_spec_that_spells_out_pfs_runs_or_is_refused_with_the_way_out() {
    for namespace in ["", "1"] {
        let mut tusk = Tusk::new();
        tusk.env.extend([("TUSK_NO_NAMESPACE", namespace.into())]);
        tusk.write(
            "p.yaml",
            spec("p", &input("r", "/*"), r#"[ -z "$(ls -A /tmp)" ]; cp /pfs/in/a /pfs/out"#, ""),
        );
        let run = "mkdir d; echo 1 >d/a; tusk run -f p.yaml --in r=d --out p=out";
        if tusk.output("tusk worker --probe --scratch probe").status.success() {
            tusk.ok(run);
            assert_eq!((namespace, tusk.folder("out")), ("", "a=1".into()));
        } else {
            tusk.fails(run, &["no /pfs", "$PFS"]);
        }
    }
}

#[test]
fn inputs_that_code_alters_are_restored_for_the_next_datum() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo model; tusk create repo r; mkdir -p m/w d; echo M >m/w/a; echo N >m/w/b; echo O >m/w/c; touch d/1 d/2 d/3");
    tusk.ok("tusk put file -r model@master:/ -f m; tusk put file -r r@master:/ -f d");
    let arms = "{cross: [{pfs: {repo: model, glob: /}}, {pfs: {repo: r, glob: /*}}]}";
    let script = r#"cd "$model/w"; cat * | tr -d '\n' > "$PFS/out/${r##*/}"; echo X >a; rm b; mkdir b; echo Y >d; chmod 0 ."#;
    tusk.create(&spec("p", arms, script, ""));
    assert_eq!(tusk.job("p").summary(), "success 3 processed");
    assert_eq!(tusk.files("p@master"), "1=MNO 2=MNO 3=MNO");
}

#[test]
fn a_worker_lives_on_and_downloads_only_the_difference() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; head -c 100000 /dev/zero | tusk put file r@master:/large");
    tusk.create(&spec(
        "p",
        &input("r", "/"),
        r#"echo $PPID > "$PFS/out/worker"; cat "$in"/* >/dev/null"#,
        "",
    ));
    assert_eq!(tusk.job("p").info["stats"]["download_bytes"], "100000");
    let worker = tusk.files("p@master");
    tusk.put("r@master:/small", "123");
    assert_eq!(tusk.job("p").info["stats"]["download_bytes"], "3");
    assert_eq!(tusk.files("p@master"), worker);
}

#[test]
fn parallelism_is_the_number_of_workers() {
    // Each of the two datums waits for the other, so this ends only with two workers.
    let meet = r#"if [ "${in##*/}" = a ]; then echo >@HERE@/meet; else cat @HERE@/meet; fi"#;
    let both = "mkfifo meet; mkdir d; touch d/a d/b; tusk put file -r r@master:/ -f d";
    let tusk = Tusk::with_pipeline(meet, "parallelism_spec: {constant: 2}");
    tusk.ok(both);
    assert_eq!(tusk.job("p").summary(), "success 2 processed");

    let tusk = Tusk::with_pipeline("echo $PPID", "");
    tusk.ok(both);
    tusk.job("p");
    assert_eq!(tusk.ok("tusk logs -p p | uniq | wc -l").trim(), "1");
}

#[test]
fn each_try_starts_afresh_and_accepted_codes_are_success() {
    let script = format!(
        r#"[ -z "$(ls "$PFS/out")" ]; {COPY}; rm "$in"; echo >>"$TUSK_CACHE/tries"; [ $(wc -l <"$TUSK_CACHE/tries") -eq 3 ]; exit 42"#
    );
    let tusk = Tusk::with_pipeline(
        &script,
        "  accept_return_code: [42]\n  err_cmd: [sh]\n  err_stdin: [echo handled]",
    );
    tusk.put("r@master:/a", "1");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 processed".into(), "a=1".into())
    );
    assert_eq!(tusk.ok("tusk logs -p p"), "handled\nhandled");
}

#[test]
fn a_datum_that_always_kills_its_worker_fails_alone() {
    let tusk =
        Tusk::with_pipeline(&format!(r#"[ "${{in##*/}}" != 15 ] || kill -9 $PPID; {COPY}"#), "");
    tusk.ok(
        "mkdir d; for n in $(seq 10 39); do touch d/$n; done; tusk put file -r r@master:/ -f d",
    );
    let job = tusk.job("p");
    assert_eq!(job.summary(), "failure 29 processed 1 failed");
    job.assert_says(&["in:/15", "worker died"]);
}

#[test]
fn a_missing_program_or_a_bad_output_name_fails_the_datum() {
    let tusk = Tusk::with_pipeline(r#"touch "$PFS/out/$(printf 'a\tb')""#, "");
    tusk.create("pipeline: {name: q}\ninput: {pfs: {repo: r, glob: /*}}\ntransform: {cmd: [no-such-program]}");
    tusk.put("r@master:/a", "");
    tusk.job("p").assert_says(&[r"a\tb", "not allowed in path"]);
    tusk.job("q").assert_says(&["cannot run `no-such-program`"]);
}

#[test]
fn a_stopped_job_is_killed_and_its_finished_datums_are_kept() {
    let script =
        format!(r#"{COPY}; if [ "$(cat "$in")" = slow ]; then exec 3>@HERE@/alive; sleep 600; fi"#);
    let tusk = Tusk::with_pipeline(&script, "");
    tusk.ok("mkfifo alive; mkdir d; echo 1 >d/a; echo slow >d/b; tusk put file -r r@master:/ -f d");
    let id = tusk.head("p@master");
    tusk.ok(&format!("exec 3<alive; tusk stop job {id}; cat <&3"));
    tusk.job("p").assert_says(&["(killed): job stopped"]);
    tusk.put("r@master:/b", "2");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 processed 1 skipped".into(), "a=1 b=2".into())
    );
}

#[test]
fn a_job_that_runs_too_long_is_killed() {
    let tusk = Tusk::with_pipeline("sleep 600", "job_timeout: 500ms");
    tusk.put("r@master:/a", "");
    tusk.job("p").assert_says(&["(killed): job timed out"]);
}

#[test]
fn a_waiting_job_says_what_it_waits_for() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.job("p");
    let id = tusk.ok("tusk start commit r@master");
    assert!(
        tusk.ok(&format!("tusk inspect job p@{id}"))
            .contains(&format!("Reason: waiting for commit default/r@{id} to finish"))
    );
    tusk.fails("tusk finish commit p@master", &["--force"]);
}

#[test]
fn logs_are_kept_by_datum_and_a_skipped_one_shows_its_own_run() {
    let tusk = Tusk::with_pipeline(r#"cat "$in"; head -c 200000 /dev/zero | tr '\0' x >&2"#, "");
    tusk.put("r@master:/a", "said A\n");
    let first = tusk.job("p").id;
    tusk.put("r@master:/b", "said B\n");
    let id = tusk.job("p").id;
    assert_eq!(tusk.ok("tusk logs -p p | grep said"), "said A\nsaid B");
    assert_eq!(tusk.ok(&format!("tusk logs -j p@{id} | tr -dc x | wc -c")).trim(), "200000");
    assert_eq!(tusk.ok("tusk logs -p p --inputs /b | grep said"), "said B");

    let datums = tusk.raw(&format!("tusk list datum p@{id}"));
    let skipped = &datums.iter().find(|datum| datum["state"] == "SKIPPED").unwrap()["datum"];
    assert_eq!((datums.len(), &skipped["job"]["id"]), (2, &first.into()));
    let datum = skipped["id"].as_str().unwrap();
    assert_eq!(tusk.ok(&format!("tusk logs -j p@{id} --datum {datum} | grep said")), "said A");
    assert!(tusk.ok(&format!("tusk inspect datum p@{id} {datum}")).contains("State: skipped"));
}

#[test]
fn a_product_over_the_limit_fails_at_once_with_its_count() {
    let mut tusk = Tusk::new();
    tusk.serve("--max-datums 1000");
    tusk.ok("tusk create repo r; mkdir d; cd d; touch $(seq 300); tusk put file -r r@master -f .");
    let arms = ["a", "b", "c"]
        .map(|name| format!("{{pfs: {{repo: r, name: {name}, glob: /*}}}}"))
        .join(", ");
    for kind in ["cross", "join"] {
        tusk.create(&spec(kind, &format!("{{{kind}: [{arms}]}}"), "true", ""));
        tusk.job(kind).assert_says(&["27000000 datums", "--max-datums"]);
    }
}

#[test]
fn a_job_can_time_out_while_it_plans() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; mkdir d; cd d; touch $(seq 400); tusk put file -r r@master -f .");
    let arms = ["a", "b", "c"]
        .map(|name| format!("{{pfs: {{repo: r, name: {name}, glob: /*}}}}"))
        .join(", ");
    tusk.create(&spec("p", &format!("{{cross: [{arms}]}}"), "true", "job_timeout: 200ms"));
    tusk.job("p").assert_says(&["job timed out"]);
}
