//! The life of pipelines, and what runs again when.

use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn a_revert_of_data_or_code_runs_nothing() {
    let tusk = Tusk::with_pipeline(COPY, "");
    for (text, outcome) in
        [("1", "success 1 processed"), ("2", "success 1 processed"), ("1", "success 1 skipped")]
    {
        tusk.put("r@master:/a", text);
        assert_eq!(tusk.job("p").summary(), outcome);
    }
    tusk.write("new.yaml", spec("p", &input("r", "/*"), "echo new > $PFS/out/a", ""));
    tusk.ok("tusk update pipeline -f new.yaml");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 skipped".into(), "a=1".into())
    );
    tusk.ok("tusk apply -f new.yaml");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 processed".into(), "a=new".into())
    );
    tusk.ok("tusk apply -f spec.yaml");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 skipped".into(), "a=1".into())
    );
    assert_eq!(tusk.raw("tusk list pipeline p --history all").len(), 4);
}

#[test]
fn side_effects_are_never_taken_from_the_cache() {
    for (script, more) in [("true", ""), (COPY, "cache: false")] {
        let tusk = Tusk::with_pipeline(script, more);
        for text in ["1", "2", "1"] {
            tusk.put("r@master:/a", text);
            assert_eq!(tusk.job("p").summary(), "success 1 processed");
        }
        tusk.put("r@master:/b", "");
        assert_eq!(tusk.job("p").summary(), "success 1 processed 1 skipped");
    }
    let tusk = Tusk::with_pipeline(COPY, "reprocess_spec: every_job");
    tusk.put("r@master:/a", "");
    tusk.put("r@master:/b", "");
    assert_eq!(tusk.job("p").summary(), "success 2 processed");
}

#[test]
fn a_diamond_sees_one_commit_on_both_sides() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo a");
    let both = "{cross: [{pfs: {repo: b, glob: /n}}, {pfs: {repo: c, glob: /n}}]}";
    let specs = [
        spec("d", both, r#"cat "$b" "$c" > "$PFS/out/n""#, ""),
        spec("b", &input("a", "/"), COPY, ""),
        spec("c", &input("a", "/*"), COPY, ""),
    ];
    tusk.create(&specs.join("---\n"));
    tusk.ok("for n in 1 2 3 4 5; do printf $n | tusk put file a@master:/n; done");
    let id = tusk.head("a@master");
    assert_eq!(
        tusk.raw(&format!("tusk wait job {id}")).last().unwrap()["job"]["pipeline"]["name"],
        "d"
    );
    assert_eq!(tusk.raw("tusk list job -p d").len(), 6);
    for back in 0..5 {
        assert_eq!(
            tusk.files(&format!("d@{}", tusk.head(&format!("a@master^{back}")))),
            format!("n={0}{0}", 5 - back)
        );
    }
}

#[test]
fn a_failure_keeps_the_last_good_output_and_stops_what_is_downstream() {
    let tusk = Tusk::with_pipeline(
        &format!(
            r#"{COPY}; echo first; echo "last words" >&2; [ "$(cat "$in")" != bad ] || exit 7"#
        ),
        "",
    );
    tusk.create(&spec("next", &input("p", "/*"), COPY, ""));
    tusk.put("r@master:/a", "1");
    tusk.ok("mkdir d; echo 2 >d/a; echo bad >d/b; tusk put file -r r@master:/ -f d");
    let said = tusk.fails(
        "tusk wait commit next@master",
        &["in:/b", "exit status 7", "first\n    last words", "upstream pipelines failed: in"],
    );
    assert_eq!(said.matches("last words").count(), 1);
    assert_eq!(tusk.job("p").summary(), "failure 1 processed 1 failed");
    assert_eq!((tusk.files("p@master"), tusk.files("next@master")), ("a=1".into(), "a=1".into()));

    tusk.put("r@master:/b", "good");
    assert_eq!(tusk.job("p").summary(), "success 1 processed 1 skipped");
    tusk.job("next");
    assert_eq!(tusk.files("next@master"), "a=2 b=good");
}

#[test]
fn a_stopped_pipeline_opens_no_jobs_and_catches_up_with_one() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.job("p");
    tusk.ok("tusk stop pipeline p; tusk update pipeline -f spec.yaml");
    tusk.put("r@master:/a", "1");
    tusk.put("r@master:/b", "2");
    tusk.fails("echo | tusk put file p@master:/x", &["output branch"]);
    assert!(tusk.ok("tusk list pipeline").contains("paused / success"));
    tusk.ok("tusk start pipeline p");
    assert_eq!(tusk.job("p").summary(), "success 2 processed");
    assert_eq!(tusk.raw("tusk list job -p p --history all").len(), 2);
}

#[test]
fn deleting_a_pipeline_minds_its_readers() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.create(&spec("next", &input("p", "/*"), COPY, ""));
    tusk.put("r@master:/a", "1");
    tusk.fails("tusk create pipeline -f spec.yaml", &["pipeline \"default/next\" already exists"]);
    tusk.fails("tusk delete repo p -f", &["associated with a pipeline"]);
    tusk.fails("tusk delete pipeline p", &["next", "--force"]);
    tusk.put("r@master:/b", "2");
    tusk.job("next");
    tusk.ok("tusk delete pipeline next --keep-repo");
    tusk.put("next@master:/c", "3");
    assert_eq!(tusk.files("next@master"), "a=1 b=2 c=3");

    tusk.ok("tusk delete pipeline --all");
    assert_eq!((tusk.raw("tusk list repo --all").len(), tusk.raw("tusk list job").len()), (2, 0));
    tusk.create(&spec("p", &input("r", "/*"), COPY, ""));
    assert_eq!(tusk.job("p").summary(), "success 2 processed");
}

#[test]
fn code_ships_with_the_spec_and_is_versioned() {
    let tusk = Tusk::serving();
    tusk.write("project/p.yaml", "pipeline: {name: p}\ninput: {pfs: {repo: r, glob: /*}}\ntransform: {code: ./code, cmd: [./run.sh]}");
    tusk.write(
        "project/code/run.sh",
        "#!/bin/sh\ncat lib/word > \"$PFS/out/${r##*/}\"; echo spoilt > lib/word",
    );
    tusk.ok("chmod +x project/code/run.sh; mkdir project/code/lib d; touch d/a d/b; tusk create repo r; tusk put file -r r@master:/ -f d");
    for word in ["one", "two"] {
        tusk.ok(&format!("echo {word} > project/code/lib/word; tusk apply -f project/p.yaml; rm project/code/lib/word"));
        assert_eq!(tusk.job("p").summary(), "success 2 processed");
        assert_eq!(tusk.files("p@master"), format!("a={word} b={word}"));
    }
    assert_eq!(tusk.ok("tusk get file p.spec@master^:/lib/word"), "one");
}

#[test]
fn a_change_of_input_keeps_the_datums_that_stay() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.ok("mkdir d; echo 1 >d/a.x; echo 2 >d/b.y; tusk put file -r r@master:/ -f d; tusk wait commit p@master");
    tusk.write(
        "p.yaml",
        spec("p", &format!("{{union: [{}, {}]}}", input("r", "/*.x"), input("r", "/a*")), COPY, ""),
    );
    tusk.ok("tusk apply -f p.yaml");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 skipped".into(), "a.x=1".into())
    );
}

#[test]
fn two_branches_of_one_repo_can_be_crossed() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    let arms = "{cross: [{pfs: {repo: r, name: x, branch: x, glob: /*}}, {pfs: {repo: r, name: y, branch: y, glob: /*}}]}";
    tusk.create(&spec("p", arms, r#"cat "$x" "$y" > "$PFS/out/both""#, "output_branch: result"));
    tusk.put("r@x:/f", "X");
    tusk.put("r@y:/f", "Y");
    tusk.ok("tusk wait commit p@result");
    assert_eq!(tusk.files("p@result"), "both=XY");
}

#[test]
fn a_pipeline_that_lost_its_input_says_so_and_apply_mends_it() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.ok("tusk delete repo r --force");
    assert!(
        tusk.ok("tusk inspect pipeline p")
            .contains("State: failure\nReason: its input default/r@master was deleted")
    );
    tusk.ok("tusk create repo r; tusk apply -f spec.yaml");
    tusk.put("r@master:/a", "1");
    assert_eq!(tusk.job("p").summary(), "success 1 processed");
}

#[test]
fn an_update_in_mid_job_says_what_the_old_code_had_finished() {
    let tusk = Tusk::with_pipeline(&format!(r#"{COPY}; [ "${{in##*/}}" = a ] || sleep 600"#), "");
    tusk.ok("mkdir d; touch d/a d/b; tusk put file -r r@master:/ -f d");
    tusk.ok(&format!(
        "until tusk inspect job p@{} | grep -q 'Processed: 1'; do :; done",
        tusk.head("p@master")
    ));
    tusk.write("new.yaml", spec("p", &input("r", "/*"), COPY, ""));
    assert!(tusk.ok("tusk update pipeline -f new.yaml 2>&1").contains("kept for 1 datum,"));
    assert_eq!(tusk.job("p").summary(), "success 1 processed 1 skipped");
}

#[test]
fn the_last_good_output_is_that_of_the_last_job_to_succeed() {
    let tusk = Tusk::with_pipeline(
        &format!(r#"{COPY}; case "${{in##*/}}" in slow) cat @HERE@/gate;; bad) exit 1;; esac"#),
        "",
    );
    tusk.ok("mkfifo gate");
    tusk.put("r@master:/slow", "1");
    tusk.put("r@master:/queued", "2");
    tusk.ok(&format!("tusk stop job {}; echo >gate", tusk.head("p@master")));
    tusk.put("r@master:/bad", "3");
    assert_eq!(tusk.job("p").summary(), "failure 1 processed 1 skipped 1 failed");
    assert_eq!(tusk.files("p@master"), "slow=1");
}
