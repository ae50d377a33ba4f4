//! `why`, `impact`, `plan`, `debug`, `rerun datum` and `verify`.

use crate::harness::{COPY, Tusk, input, spec};

const TOTAL: &str = r#"cat "$in"/* >"$PFS/out/total""#;

/// `p` copies each of r's files a to g, and `q` joins them into one.
fn chain() -> Tusk {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.create(&spec("q", &input("p", "/"), TOTAL, ""));
    tusk.ok("mkdir d; for f in a b c d e f g; do printf $f >d/$f; done; tusk put file -r r@master:/ -f d; tusk wait commit q@master");
    tusk
}

fn datum_of(tusk: &Tusk, file: &str) -> String {
    tusk.raw(&format!("tusk why {file}"))[0]["maker"]["datum"]["id"].as_str().unwrap().into()
}

#[test]
fn why_names_the_job_that_really_ran_and_impact_follows_forward() {
    let tusk = chain();
    let first = tusk.head("r@master");
    tusk.put("r@master:/b", "B");
    let second = tusk.job("q").id;

    let tree = tusk.ok("tusk why q@master:/total");
    for line in [
        format!("made by q v1 in job {second}"),
        format!("← p@{second}:/a (1B)\n          made by p v1 in job {first}"),
        format!("← r@{first}:/a (1B, as in)"),
        format!("← r@{second}:/b (1B, as in)"),
        "… more files (2B); --all lists them".into(),
    ] {
        assert!(tree.contains(&line), "{line} is not in {tree}");
    }
    assert_eq!(tusk.ok("tusk why q@master:/total --all | grep -c '← r@'"), "7");
    assert!(!tusk.ok("tusk why q@master^:/total --all").contains(&second));
    assert_eq!(
        tusk.ok("tusk impact r@master:/a | awk 'NR > 1 { print $2 }'"),
        format!("p@{second}:/a\nq@{second}:/total")
    );
    assert!(tusk.ok("tusk impact r@master^:/b").contains(&format!("q@{first}:/total")));
    tusk.fails("tusk why q@master:/none", &["/none", "not found"]);
    tusk.fails("tusk impact r@master:/none", &["/none", "not found"]);

    tusk.ok(&format!("tusk squash commit {first}"));
    tusk.fails("tusk why p@master:/a", &["not whole"]);
    tusk.ok("tusk why p@master:/b");
}

#[test]
fn lineage_stops_at_what_the_caller_may_not_read() {
    let tusk = chain();
    tusk.ok("tusk auth set repo q repoReader robot:x; tusk auth set repo p repoReader robot:x; tusk auth get-robot-token x -q >token");
    let said = tusk.output("TUSK_TOKEN=$(cat token) tusk why q@master:/total");
    let tree = String::from_utf8(said.stdout).unwrap();
    assert!(
        !said.status.success() && tree.contains("! you may not read") && !tree.contains("← r@"),
        "{tree}"
    );
}

#[test]
fn a_plan_counts_what_apply_then_does_and_changes_nothing() {
    let tusk = chain();
    let head = tusk.head("q@master");
    tusk.write("new.yaml", spec("p", &input("r", "/[a-c]"), COPY, ""));
    let plan = tusk.ok("tusk plan -f new.yaml");
    for line in [
        "p: would be updated to version 2",
        "/[a-c]",
        "0 to run, 0 from the cache, 3 unchanged, 4 removed",
        "q: downstream\n  1 to run",
    ] {
        assert!(plan.contains(line), "{line} is not in {plan}");
    }
    tusk.write("new.yaml", spec("p", &input("r", "/*"), &format!("{COPY}; true"), ""));
    let plan = tusk.ok("tusk plan -f new.yaml");
    assert!(
        plan.contains("7 to run")
            && plan.contains("; about ")
            && plan.contains("depends on what p makes"),
        "{plan}"
    );
    assert_eq!(tusk.head("q@master"), head);

    tusk.ok("tusk apply -f new.yaml");
    assert_eq!(tusk.job("p").summary(), "success 7 processed");
    let cause = |file: &str| {
        let job = tusk.job("p").id;
        tusk.ok(&format!("tusk inspect datum p@{job} {}", datum_of(&tusk, file)))
    };
    assert!(cause("p@master:/a").contains("code"), "{}", cause("p@master:/a"));
    tusk.put("r@master:/a", "A");
    assert!(cause("p@master:/a").contains("changed"), "{}", cause("p@master:/a"));
}

#[test]
fn a_dry_run_counts_changed_inputs_and_stores_none() {
    let tusk = Tusk::new();
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    let run = "tusk run -f p.yaml --in r=d --out p=got";
    tusk.ok(&format!("mkdir d; echo 1 >d/a; echo 2 >d/b; {run}; echo 3 >d/b"));
    for _ in 0..2 {
        let plan = tusk.ok(&format!("{run} --dry-run"));
        assert!(plan.contains("1 to run, 0 from the cache, 1 unchanged"), "{plan}");
    }
    assert_eq!(tusk.folder("got"), "a=1 b=2");
}

#[test]
fn a_failed_datum_is_laid_out_as_it_ran() {
    let tusk = Tusk::with_pipeline(
        r#"echo "$PACH_JOB_ID $(cat "$in")" >"$PFS/out/seen"; exit 3"#,
        "datum_tries: 1",
    );
    tusk.put("r@master:/a", "old");
    let job = tusk.job("p").id;
    let datum = tusk.raw(&format!("tusk list datum p@{job}"))[0]["datum"]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    tusk.put("r@master:/a", "new");
    let debug = format!("tusk debug datum p@{job} {datum}");
    assert_eq!(tusk.output(&format!("{debug} --run --dir here")).status.code(), Some(3));
    assert_eq!(tusk.folder("here/pfs/out"), format!("seen={job} old"));
    assert_eq!(tusk.ok(&format!("echo 'cat \"$in\"' | {debug}")), "old");
    tusk.fails(&format!("{debug} --dir here"), &["not empty"]);
    tusk.fails(&format!("tusk debug datum p@{job} {}", "0".repeat(64)), &["not found"]);
}

#[test]
fn verify_finds_what_is_not_reproducible_and_a_rerun_publishes_it() {
    let tusk = Tusk::with_pipeline(r#"cat "$in" "@HERE@/${in##*/}" >"$PFS/out/${in##*/}""#, "");
    tusk.create(&spec("q", &input("p", "/"), TOTAL, ""));
    tusk.ok("printf 1 >a; printf 2 >b; tusk put file r@master:/ -f a -f b");
    let job = tusk.job("q").id;
    tusk.ok(&format!("tusk verify p@{job}; tusk verify p@{job} --sample 1; printf 3 >b"));
    tusk.fails(
        &format!("tusk verify p@{job} >found"),
        &["Of 2 datums, 1 gave the same output, 1 did not"],
    );
    assert!(tusk.ok("cat found").ends_with("/b differs"));
    assert_eq!((tusk.head("p@master"), tusk.files("q@master")), (job, "total=1122".into()));

    tusk.ok("tusk rerun datum p /b");
    assert_eq!(tusk.job("p").summary(), "success 1 processed 1 skipped");
    tusk.job("q");
    assert_eq!(tusk.files("q@master"), "total=1123");
    tusk.fails("tusk rerun datum p /none", &["/none", "not found"]);
}

#[test]
fn an_answer_that_is_not_whole_never_passes_for_one() {
    let tusk =
        Tusk::with_pipeline(&format!(r#"[ "$in" != "$PFS/in/bad" ]; {COPY}"#), "datum_tries: 1");
    tusk.put("r@master:/a", "1");
    tusk.job("p");
    tusk.ok("tusk create branch p@side --head master; echo | tusk put file p@side:/own");
    assert!(tusk.ok("tusk why p@side:/a").contains("← r@"));
    assert_eq!(tusk.ok("tusk why p@side:/own | wc -l"), "1");

    tusk.put("r@master:/bad", "1");
    tusk.job("p");
    tusk.fails("tusk verify p@master", &["has not succeeded"]);
    tusk.ok("tusk stop pipeline p; tusk delete file r@master:/bad");
    tusk.fails("tusk impact r@master:/a", &["1 gap"]);

    tusk.create(&spec(
        "q",
        &input("r", "/*"),
        r#"echo $PACH_DATUM_ID $$ $(date +%N) >"$PFS/out/x""#,
        "",
    ));
    tusk.job("q");
    assert_eq!(tusk.ok("(tusk verify q@master 2>&- || echo $? >status) | true; cat status"), "1");
}

#[test]
fn triggers_are_planned_applied_followed_and_left_out_of_a_run() {
    let (tusk, alone) = (Tusk::serving(), Tusk::new());
    let triggered =
        |repo| format!("{{pfs: {{repo: {repo}, name: in, glob: /*, trigger: {{commits: 2}}}}}}");
    let specs = [
        spec("p", &input("r", "/*"), COPY, ""),
        spec("q", &triggered("p"), COPY, ""),
        spec("t", &triggered("r"), COPY, ""),
    ]
    .join("---\n");
    tusk.write("all.yaml", &specs);
    tusk.ok("tusk create repo r");
    assert!(tusk.ok("tusk plan -f all.yaml").contains(
        "q: would be created\n  its datums cannot be counted yet: it depends on whether a trigger"
    ));
    tusk.ok(
        "tusk apply -f all.yaml; for name in a b; do echo | tusk put file r@master:/$name; done",
    );
    assert_eq!(tusk.job("t").summary(), "success 2 processed");
    assert!(tusk.ok("tusk impact r@master^:/a || true").contains("t: it has no successful job"));

    let first = [
        spec("u", &input("r", "/*"), COPY, ""),
        spec("v", &triggered("u").replace('2', "1"), COPY, ""),
    ];
    tusk.create(&first.join("---\n"));
    tusk.job("u");
    assert_eq!(tusk.job("v").summary(), "success 2 processed");

    alone.write("all.yaml", &specs);
    alone.write("d/a", "1");
    alone.ok("tusk run -f all.yaml --in r=d --out q=q t=t");
    assert_eq!([alone.folder("q"), alone.folder("t")], ["a=1"; 2]);
}

#[test]
fn expired_history_is_not_reverted_and_a_datum_is_still_laid_out() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.ok("for name in a b c; do echo $name | tusk put file r@master:/$name; done");
    tusk.job("p");
    let datum = datum_of(&tusk, "p@master:/a");
    tusk.ok("tusk update repo r --keep-commits 2; tusk gc");
    tusk.fails("tusk revert commit r@master^", &["squashed or has expired"]);
    assert_eq!(tusk.files("r@master"), "a=a b=b c=c");
    tusk.ok(&format!("tusk debug datum p@master {datum} --dir here --run"));
    assert_eq!(tusk.folder("here/pfs/out"), "a=a");
}

#[test]
fn streams_and_gangs_are_debugged_as_one_process() {
    let tusk = Tusk::with_pipeline(r#"echo $RANK/$WORLD_SIZE >"$PFS/out/x$RANK""#, "gang: 2");
    let stream = r#"while read -r line; do echo "$line" | grep -c in/a >"$PFS/out/x0"; echo ok >"$TUSK_RESULTS"; done <"$TUSK_DATUMS""#;
    tusk.create(&spec("q", &input("r", "/*"), stream, "  datum_stream: true"));
    tusk.put("r@master:/a", "1");
    for (name, output) in [("p", "x0=0/1"), ("q", "x0=1")] {
        tusk.job(name);
        let datum = datum_of(&tusk, &format!("{name}@master:/x0"));
        tusk.ok(&format!("tusk debug datum {name}@master {datum} --dir {name} --run"));
        assert_eq!(tusk.folder(&format!("{name}/pfs/out")), output);
    }
}
